from prometheus_client.parser import text_string_to_metric_families

from tests.http.scripted import END, until
from tests.http.sites import site_api


async def scrape(api):
    async with api.session.get(api.url + "/metrics") as response:
        families = text_string_to_metric_families(await response.text())
        return {sample.name.removeprefix("llamacpp:"): sample.value for each in families for sample in each.samples}


async def test_counters_sum_finished_and_open_requests():
    async with site_api() as api:
        api.engine.cached = 4
        api.engine.writes("abc", END)
        await api.complete(prompt=[5] * 10)
        api.engine.writes("de")
        async with api.open("/v1/completions", prompt=[5] * 20, stream=True) as response:
            await response.content.readuntil(b'"e"')
            generation = api.engine.generations[1]
            generation.drafted, generation.drafts_accepted = 3, 1
            during = await scrape(api)
        await until(lambda: generation.finish)
        for figures in (during, await scrape(api)):
            assert (figures["prompt_tokens_total"], figures["prompt_tokens_cached_total"]) == (22, 8)
            assert figures["tokens_predicted_total"] == 6
            assert figures["spec_decode_num_draft_tokens_total"] == 3
            assert figures["spec_decode_num_accepted_tokens_total"] == 1


async def test_rates_leave_out_the_first_token_and_prompts_that_were_given_up():
    async with site_api() as api:
        for script, times in (("abcde", (10, 12, 14)), ("", (10, 5, 5))):
            api.engine.writes(script)
            async with api.open("/v1/completions", prompt=[5] * 100, stream=True) as response:
                if script:
                    await response.content.readuntil(b'"e"')
                generation = api.engine.generations[-1]
                generation.admitted_at, generation.first_token_at, generation.last_token_at = times
        figures = await scrape(api)
    assert (figures["prompt_seconds_total"], figures["tokens_predicted_seconds_total"]) == (2, 2)
    assert (figures["prompt_tokens_seconds"], figures["predicted_tokens_seconds"]) == (50, 2)


async def test_the_hit_rate_is_absent_until_there_is_one():
    async with site_api() as api:
        assert "strata_expert_hit_ratio" not in await scrape(api)
        api.engine.expert_hit_rate = 0.0
        assert (await scrape(api))["strata_expert_hit_ratio"] == 0


async def test_health_fails_while_the_engine_is_stuck():
    async with site_api() as api:
        for api.engine.stuck, status in (False, 200), (True, 503), (False, 200):
            assert (await api.get("/health"))[0] == status

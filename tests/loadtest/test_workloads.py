import asyncio
from itertools import pairwise

import pytest
from msgspec.structs import replace

from strata.loadtest import WORKLOADS, Server, Workload, measure
from tests.chat import families
from tests.http.agents import engine_for_families
from tests.http.scripted import scripted_api, until
from tests.loadtest.fake import serving, words

AGENT = Workload(10, 4, form="messages", system_tokens=100, turns=3)


def run(fake, workload, requests, clients=1):
    return measure(Server(fake.url), workload, clients, requests, warm_up=False)


async def test_turns_grow_under_a_shared_system_prompt():
    async with serving() as fake:
        await run(fake, AGENT, 6)
    chats = [body["messages"] for body in fake.bodies]
    assert [len(words(chat)) for chat in chats] == [110, 124, 138] * 2
    for before, after in pairwise(chats[:3]):
        assert after[:-1] == [*before, {"role": "assistant", "content": " w0 w1 w2 w3"}]
    assert chats[0][0] == chats[3][0] and chats[0][1] != chats[3][1]
    sessions = [headers["X-Session-ID"] for headers in fake.headers]
    assert sessions == [sessions[0]] * 3 + [sessions[3]] * 3 and sessions[0] != sessions[3]


@pytest.mark.parametrize(
    ("remembers", "side_share", "recomputed"),
    [
        (99, 0, 0),
        (0, 0, (0 + 110 + 124) + (100 + 110 + 124)),
        (1, 1, (0 + 110 + 124) + (100 + 110 + 124)),  # each side request pushes the conversation out
        (2, 1, 0),
        (None, 0, None),
    ],
)
async def test_recomputed_tokens(remembers, side_share, recomputed):
    async with serving(remembers=remembers) as fake:
        level = await run(fake, replace(AGENT, side_share=side_share), 6 * (1 + side_share))
    assert level.recomputed_tokens == recomputed


async def test_a_cancel_closes_the_connection_and_the_conversation_goes_on():
    async def before_token(body, index, write):
        if index == 1:
            await asyncio.Future()

    async with serving() as fake:
        fake.before_token = before_token
        level = await run(fake, replace(AGENT, max_tokens=2, cancel_share=1), 3)
        await until(lambda: fake.left == 3)
    assert (level.errors, level.cancelled, level.output_tokens, level.prompt_per_second) == ([], 3, 3, None)
    assert [message["content"] for message in fake.bodies[2]["messages"][2::2]] == [" w0", " w0"]


@pytest.mark.parametrize("name", ["chat", "long", "agent"])
async def test_a_seed_repeats_all_but_the_start(name):
    async with serving() as fake:
        for _ in range(2):
            await run(fake, replace(WORKLOADS[name], max_tokens=6), 12)
    for one, other in zip(fake.bodies[:12], fake.bodies[12:], strict=True):
        first, second = words(one.pop("messages")), words(other.pop("messages"))
        assert first[:8] != second[:8] and first[8:] == second[8:] and one == other


async def test_shares_and_spread_are_as_asked():
    workload = Workload(20, 8, form="messages", spread=0.5, side_share=0.25, cancel_share=0.5)
    async with serving() as fake:
        level = await run(fake, workload, 250, clients=4)
    lengths = [len(words(body["messages"])) for body in fake.bodies]
    assert set(lengths) == {*range(10, 31), 128}
    assert 30 < lengths.count(128) < 70 and 75 < level.cancelled < 125  # of 50 and 100


async def test_reasoning_is_timed_and_sent_back():
    async with scripted_api(engine_for_families(), families.renderer("deepseek")) as api:
        api.engine.writes(*families.TOKENIZER.encode("ab</think>cd"))
        level = await measure(Server(api.url), Workload(4, 5, form="messages", turns=2), 1, 2, warm_up=False)
    assert (level.errors, level.output_tokens) == ([], 10)
    assert "<think>ab</think>cd" in families.TOKENIZER.decode(api.engine.request.prompt)

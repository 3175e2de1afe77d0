"""The real program, with a runner process for each stage of a layer split."""

import shutil
import subprocess

import psutil
import pytest
import torch

from tests.backends import HAS_GPU
from tests.http.scripted import Api, events
from tests.http.test_metrics import scrape
from tests.models.test_families import transformers_logits
from tests.server.test_operations import health_becomes, read_on
from tests.server.test_server import COMMAND, LONG, PROMPT, started

FLAGS = "-t", "1", "-cram", "16", "-c", "4096"
DEVICES = ["cpu", *["cuda"] * HAS_GPU]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen35moe")[1]


def stages_of(program):
    return sorted(psutil.Process(program.pid).children(), key=lambda child: (child.create_time(), child.pid))


async def ask(api, prompt):
    reply = await api.complete(prompt=prompt, max_tokens=12, seed=1, ignore_eos=True, logprobs=0)
    return reply["timings"]["cache_n"], reply["choices"][0]["logprobs"]["token_logprobs"]


def files_in(folder):
    return {file.name: file.read_bytes() for file in (folder / "strata-cache").iterdir()}


@pytest.mark.parametrize("device", DEVICES)
async def test_three_stages_give_the_replies_and_the_files_of_one(model, session, tmp_path, device):
    short, long = [5, *PROMPT * 5], [6, *PROMPT * 13]
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["figs", "plums"]}}}

    async def use(program):
        program.log_until("ready")
        api = Api(program.url, session)
        replies = [await ask(api, prompt) for prompt in (short, long, [*short, 9])]
        await api.post("/slots/0?action=save", filename="kept.bin")
        scored = await api.complete(prompt=[7, *PROMPT], max_tokens=0, echo=True, logprobs=1)
        chat = await api.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "hi"}],
            response_format=schema,
            seed=1,
            reasoning_effort="none",
        )
        return api, [replies, scored["choices"][0]["logprobs"], chat["choices"][0]["message"]]

    one, three = tmp_path / "one", tmp_path / "three"
    flags = *FLAGS, "--mtp", "2", "--deterministic"
    with started(model, *flags, "--device", device, "--slot-save-path", one) as program:
        _, expected = await use(program)
    split = "--device", ",".join([device] * 3), "-ts", "1,2,1"
    with started(model, *flags, *split, "--slot-save-path", three) as program:
        api, actual = await use(program)
        metrics = await scrape(api)
        stages = stages_of(program)
    assert actual == expected and expected[0][2][0] > 300
    assert files_in(three) == files_in(one) and len(files_in(one)) > 15
    assert not any(stage.is_running() for stage in stages)
    assert [metrics[f"strata_stage_layers {stage}"] for stage in range(3)] == [1, 2, 1]
    for name in "strata_stage_busy_seconds_total", "strata_runner_process_resident_memory_bytes":
        assert all(metrics[f"{name} {stage}"] > 0 for stage in range(3))

    # Other cuts read what one stage wrote, whether by itself or as a saved slot.
    for file in (one / "strata-cache").glob("*-3??.state"):
        file.unlink()
    with started(model, *flags, "--device", f"{device},{device}", "--slot-save-path", one) as program:
        program.log_until("ready")
        api = Api(program.url, session)
        await api.post("/slots/0?action=restore", filename="kept.bin")
        replies = [await ask(api, prompt) for prompt in (long, [*short, 9])]
    for (cached, logprobs), (_, fresh), least in zip(replies, expected[0][1:], (900, 300), strict=True):
        assert cached > least and logprobs == pytest.approx(fresh, abs=2e-2)


@pytest.mark.parametrize("device", DEVICES)
async def test_two_stages_with_offloaded_experts_follow_transformers(tiny, session, device):
    """Residual streams and n-grams cross the cut. A GPU streams experts for the prompt, and then shares them out."""
    reference, path = tiny("qwen4exp")
    offloading = "--vram", "3", "--expert-share", "0.5", "--hybrid-rows", "64", "--pcie-frac", "0.5", "--prefetch", "2"
    split = "--device", f"{device},{device}", "-ts", "1,1"
    with started(path, *FLAGS, *split, *offloading, "--mtp", "2", "--expert-profile-save", "none") as program:
        program.log_until("ready")
        api = Api(program.url, session)
        reply = await api.post("/completion", prompt=PROMPT, n_predict=24, n_probs=1, seed=1, ignore_eos=True)
        metrics = await scrape(api)
    tokens = [each["id"] for each in reply["completion_probabilities"]]
    actual = torch.tensor([each["logprob"] for each in reply["completion_probabilities"]])
    logprobs = transformers_logits(reference, PROMPT + tokens)[len(PROMPT) - 1 : -1].log_softmax(-1)
    errors = (actual - logprobs[range(24), tokens]).abs()
    assert errors.median() < (0.3 if device == "cuda" else 0.02), errors
    if device == "cuda":
        for stage in range(2):
            assert metrics[f"strata_stage_expert_routes_total {stage} ram"] > 0
            assert 0 < metrics[f"strata_stage_vram_bytes {stage}"] <= 3 << 30


async def test_streams_outlive_a_killed_stage_and_a_hung_one(model, session):
    # The bias leaves no near tie for a recomputed state to tip.
    body = {**LONG, "n": 1, "temperature": 0, "logit_bias": {"40": 100}, "stream": True}
    with started(model, *FLAGS, "--device", "cpu,cpu", "--mtp", "0", "--step-timeout", "4") as program:
        program.log_until("ready")
        api = Api(program.url, session)
        for fault, stage, cause in (
            ("kill", 0, r"stage 0 \(cpu\).*SIGKILL"),
            ("suspend", 1, "no progress"),
        ):
            async with api.open("/v1/completions", **body) as response:
                first = events((await response.content.readuntil(b"\n\n")).decode())
                lost = stages_of(program)
                getattr(lost[stage], fault)()
                await health_becomes(api, 503)
                *chunks, done = first + await read_on(response)
            text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
            assert (done, text) == ("[DONE]", (await api.post("/detokenize", tokens=[40]))["content"] * 900)
            assert program.log_until(cause) and not any(each.is_running() for each in lost)
            assert fault == "kill" or program.log_until(r"stage 1 \(cpu\).*not to answer")
            assert program.log_until("with 1 requests to go on with")
        for stage in stages_of(program):
            stage.suspend()
        program.kill()
        program.communicate(timeout=60)  # Its pipes stay open for as long as a stage lives.


def test_a_stage_that_cannot_start_gives_its_own_cause(tiny, tmp_path):
    draft = shutil.copy(tiny("llama")[1], tmp_path / "draft.gguf")  # Only the last stage reads it.
    command = [*COMMAND, "-m", tiny("qwen35moe")[1], "-md", draft, "--device", "cpu,cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "stage 1 (cpu): draft.gguf: it has no MTP block" in line

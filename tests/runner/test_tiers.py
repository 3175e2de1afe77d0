"""Whole models whose experts lie partly in the file or pass through the staging ring, and whose KV borrows VRAM."""

import asyncio
import gc
import os
import shutil
from dataclasses import replace

import msgspec
import pytest
import torch

from strata.errors import RunnerError
from strata.experts.offloaded import OffloadedExperts
from strata.messages import Admission, Copy, Move, RunnerOptions, Sampling, Span, Step
from strata.runner import build, heartbeat
from strata.scheduler.request import Request
from tests.backends import HAS_GPU, open_backend
from tests.driver import NO_PROFILE, Session, divergences, launch, read
from tests.models.test_families import text, transformers_logits

SMALL = "granitemoe-odd"
COUNTS = [1, 4, 1, 1, 12, 2, 80, 1, 1, 8, 1]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="too slow to interpret")


def start(path, kernels, least_ram=False, base_pages=None, workspace=0, **flags):
    """Start a runner on a changed plan, since a tiny model fits any machine."""
    defaults = {"context": 2048, "slots": 4, "cache_ram": 64, "mtp": 0, "threads": 2, **NO_PROFILE}
    loaded = build.load(RunnerOptions(str(path), **defaults | flags), open_backend(kernels))
    plan, ready = build.plan_memory(loaded)
    plan = replace(plan, workspace=workspace)
    if least_ram:
        plan = replace(plan, experts=replace(plan.experts, ram=0, file=1))
    if base_pages:
        plan, ready = replace(plan, base_pages=base_pages), msgspec.structs.replace(ready, base_pages=base_pages)
    runner = build.allocate(loaded, plan, ready)
    if base_pages:
        pages = len(runner.memory.pages)
        runner.ready = msgspec.structs.replace(runner.ready, pages=pages, context=min(ready.context, 64 * pages))
    runner.experts.load()
    return runner


@pytest.mark.parametrize(
    "variant",
    [SMALL, "qwen35moe-deep", "nemotron-deep", "deepseek4-deep", "qwen4exp-deep", "gpt-oss-deep", "gemma4-deep"],
)
def test_a_cpu_that_reads_experts_from_the_file_gives_the_same_bits(tiny, variant):
    path, tokens = tiny(variant)[1], text(sum(COUNTS))
    runner = start(path, "cpu", least_ram=True)
    assert torch.equal(read(runner, tokens, COUNTS)[0], read(start(path, "cpu"), tokens, COUNTS)[0])
    stats = runner.experts.stats()
    assert stats.file_routes > 0 and stats.ram_routes > 0 and stats.file_bytes > 0 and not stats.vram_bytes


def test_drafts_and_batches_are_the_same_with_experts_in_the_file(tiny):
    path = tiny("qwen35moe-deep")[1]
    requests = [Request(text(9 + seed, seed), 12, Sampling(seed=seed)) for seed in range(3)]
    replies = [Session(start(path, "cpu", least_ram, mtp=2)).generate(*requests) for least_ram in (False, True)]
    assert [each.tokens for each in replies[0]] == [each.tokens for each in replies[1]]


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_truncated_file_stops_the_runner_with_its_name(tiny, tmp_path, kernels):
    path = shutil.copy(tiny(SMALL)[1], tmp_path / "model.gguf")
    runner = start(path, kernels, least_ram=True, expert_share=0.0)
    os.truncate(path, 100)
    with pytest.raises(RunnerError, match=r"cannot read experts from .*model\.gguf: it has been truncated"):
        read(runner, text(4), [4])


PATHS = {
    "split": {"pcie_frac": 0.5, "prefetch": 2},
    "streamed": {"hybrid_rows": 0},
    "frozen": {"hybrid_rows": 4, "deterministic": True},
}


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "staged"])
@pytest.mark.parametrize("variant", [SMALL, pytest.param("qwen35moe-deep", marks=needs_gpu)])
def test_all_three_tiers_together_equal_transformers(tiny, variant, pinned, path, monkeypatch):
    if not pinned:
        monkeypatch.setattr(OffloadedExperts, "_pin_ram", lambda self: False)
    model, file = tiny(variant)
    counts = COUNTS if HAS_GPU else [1, 1]
    tokens = text(sum(counts))
    runner = start(file, "gpu", least_ram=True, expert_share=0.3, **PATHS[path])
    logits, positions = read(runner, tokens, counts)
    limit = 5e-5 if variant == SMALL else 3e-3
    assert divergences(transformers_logits(model, tokens)[positions], logits).median() < limit
    stats = runner.experts.stats()
    assert stats.bytes_read > 0 and (runner.experts.staging is None) == pinned
    assert stats.bytes_uploaded > 0 or path == "frozen"


@pytest.mark.gpu
def test_kv_borrows_expert_slots_and_gives_them_back(tiny):
    """The same tokens run in a page of the base, then in a borrowed one, and then in the base again."""
    model, file = tiny(SMALL)
    runner = start(file, "gpu", base_pages=1, expert_share=1.0, pcie_frac=1.0)
    most, tokens = len(runner.memory.pages), text(2)
    expected = transformers_logits(model, tokens)[-1:]
    in_vram = []
    for page, limit in [(0, None), (most - 1, most), (0, 1)]:
        spans = [Span(0, 0, len(tokens), tokens, True, [page])]
        step = Step([Admission(0, Sampling(), [], [], [])], [Copy(Move.CLEAR_STATE, 0, 0)], spans, page_limit=limit)
        outputs, logits = launch(runner, step)
        outputs.outcomes()
        assert divergences(expected, logits[:1]).item() < 5e-5
        in_vram.append(runner.experts.placement.occupancy()[0].vram)
    assert most > 1 and in_vram[0] == 15 and in_vram[1] < 8 < in_vram[2]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("least_ram", [False, True])
@pytest.mark.parametrize("variant", ["qwen35moe-deep", "deepseek4-deep"])
def test_replies_agree_while_the_pool_grows(tiny, variant, least_ram):
    file = tiny(variant)[1]
    requests = [Request(text(length, length), 1, Sampling(temperature=0)) for length in (20, 250, 30, 200, 40, 120)]
    flags = {"expert_share": 0.8, "hybrid_rows": 16, "pcie_frac": 0.5}
    growing = start(file, "gpu", least_ram, base_pages=1, **flags)
    logits = [
        torch.cat([torch.stack(each.logits) for each in Session(runner, max_rows=100).generate(*requests)])
        for runner in (start(file, "gpu", **flags), growing)
    ]
    assert growing.memory.page_limit > 1 and divergences(*logits).median() < 3e-3


@pytest.mark.gpu
def test_a_step_borrows_its_buffers_from_the_slots_and_the_experts_return(tiny):
    model, file = tiny(SMALL)
    runner, tokens = start(file, "gpu", workspace=1 << 24, expert_share=0.3, pcie_frac=1.0), text(2)
    placement, arena = runner.experts.placement, runner.loan.arena
    base_slots = placement.occupancy()[0].vram
    runner.loan.give_back()
    for layer in range(3):
        placement.observe(layer, [[0, 1, 2, 3, 4]])
    runner.experts.seed()
    assert base_slots < placement.occupancy()[0].vram == 15
    with runner.buffers_for(as_graph=False):
        held = runner.kernels.empty(8).fill_(torch.nan)
    runner.loan.give_back()
    assert arena.expert_memory()[0][:1024].view(torch.float32).isnan().any()
    assert placement.occupancy()[0].vram <= base_slots and arena.buffer_bytes == 0  # A tensor still lies there.
    del held
    assert divergences(transformers_logits(model, tokens)[-1], read(runner, tokens, [2])[0][0]) < 5e-5
    gc.collect()  # Triton's interpreter keeps a kernel's arguments in cycles.
    assert not arena.workspace.in_use


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("least_ram", [False, True])
@pytest.mark.parametrize("variant", ["qwen35moe-deep", "deepseek4-deep"])
def test_long_and_short_steps_take_turns_with_the_workspace(tiny, variant, least_ram):
    (model, file), counts = tiny(variant), [300, 1, 1, 4, 270, 1, 30, 1]
    runner = start(file, "gpu", least_ram, workspace=1 << 26, expert_share=0.4, hybrid_rows=280, pcie_frac=0.5)
    base_slots, tokens = runner.experts.stats().vram_bytes, text(sum(counts))
    logits, positions = read(runner, tokens, counts)
    assert divergences(transformers_logits(model, tokens)[positions], logits).median() < 3e-3
    assert runner.experts.stats().vram_bytes > base_slots


async def test_the_heartbeat_beats_only_while_work_gets_done(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0)
    counts, beats, ended = iter([0, 0, 1, 1, 1, 5, 5]), [], asyncio.Event()
    loop = asyncio.get_running_loop()

    def progress():
        count = next(counts, None)
        if count is None:
            monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 1e6)
            loop.call_soon_threadsafe(ended.set)
            return 5
        return count

    heartbeat.start_heartbeat(progress, lambda: beats.append(1))
    await ended.wait()
    assert len(beats) == 2

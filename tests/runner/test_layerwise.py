"""Layerwise prefill on whole models: it gives what chunk after chunk gives, with fewer uploads."""

import pytest
import torch
from msgspec.structs import replace

from strata.messages import Place, Sampling
from strata.runner import layerwise
from strata.runner.layerwise import LayerwisePrefill
from strata.runner.memory.arena import Region, VramArena
from strata.runner.memory.loan import BufferLoan
from strata.scheduler.request import Request
from tests.backends import HAS_GPU
from tests.driver import Session, divergences, start
from tests.models.test_families import ALL, WIDE, assert_follows, text, tolerance, transformers_logits

SAMPLING = Sampling(temperature=3.0)
MIXTURES = [variant for variant in WIDE if variant != "llama"]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="too slow to interpret")


def loan_from_elsewhere(runner, workspace=0):
    """Tiny experts have too few bytes for the buffers of long chunks, so these come from an arena of their own."""
    region = Region(workspace + (1 << 26), workspace + 256, 256, workspace)
    arena = VramArena(runner.ready.pages, 256, [region], runner.kernels.device)
    return BufferLoan(runner.kernels, arena, resize_slots=lambda: arena.pages.fill_(255))  # As floats, these are NaNs.


class ResidentLayers:
    """Resident experts as a layerwise prefill's store, so that every family can run one on the CPU."""

    def __init__(self, runner):
        self.store = runner.experts
        self.layers_summed = 0

    def begin_layer(self, index):
        pass

    def sum_layer(self, index, chunks, sums):
        self.layers_summed += 1
        for rows, total in zip(chunks, sums, strict=True):
            total += self.store.start(index, rows)()

    def seed(self):
        pass


@pytest.fixture
def on_cpu(monkeypatch):
    """`on_cpu(path, chunk_rows)` gives a runner with a layerwise prefill, and its store."""
    monkeypatch.setattr(layerwise, "ACTIVATION_BYTES", 6)  # The CPU keeps float32 and int8.

    def make(path, chunk_rows, **options):
        runner = start(path, "cpu", **options)
        if not runner.forward.model.experts:
            pytest.skip("a dense model has no experts to upload")
        store = ResidentLayers(runner)
        loan = loan_from_elsewhere(runner)
        runner.layerwise = LayerwisePrefill(runner.forward, runner.shapes, runner.memory, store, loan)
        runner.ready = replace(runner.ready, max_rows=chunk_rows, layerwise=runner.layerwise.offer(200))
        return runner, store

    return make


def checkpoints_of(session):
    pool = session.runner.memory.pools[Place.CHECKPOINT]
    return {each.position: pool[each.number] for each in session.scheduler.cache.checkpoints.values()}


@pytest.mark.parametrize("variant", ALL)
def test_every_family_gives_the_bits_and_checkpoints_of_ordinary_steps(tiny, on_cpu, variant):
    model, path = tiny(variant)
    runner, store = on_cpu(path, chunk_rows=64, mtp=1)
    sessions = Session(runner), Session(start(path, "cpu", mtp=1), max_rows=64)
    prompt = text(230)
    for request in Request(prompt, 12, SAMPLING, marks=(50, 140)), Request(prompt[:140] + text(9, 1), 12, SAMPLING):
        actual, expected = (session.generate(request)[0] for session in sessions)
        assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))
    assert actual.cached == 140 and store.layers_summed == runner.ready.layerwise.num_segments - 1
    assert_follows(model, actual, tolerance(variant, "cpu"))
    saved, expected_saved = map(checkpoints_of, sessions)
    assert not runner.ready.recurrent or all(torch.equal(saved[at], expected_saved[at]) for at in (50, 140, 226))


@pytest.mark.parametrize("variant", MIXTURES)
def test_prompts_share_chunks_while_another_request_decodes_between_the_layers(tiny, on_cpu, variant):
    model, path = tiny(variant)
    runner, store = on_cpu(path, chunk_rows=100, mtp=2)
    requests = [Request(text(length, length), reply, SAMPLING) for length, reply in ((5, 60), (90, 12), (250, 12))]
    for generation in Session(runner).generate(*requests):
        assert_follows(model, generation, tolerance(variant, "cpu"))
    assert store.layers_summed == 2 * (runner.ready.layerwise.num_segments - 1)


def offloaded(path, chunk_rows, layerwise_rows=4096, **options):
    """A runner that streams its experts in every step."""
    options = {"threads": 2, "expert_share": 0.7, "hybrid_rows": 0, **options}
    runner = start(path, "gpu", layerwise_rows=layerwise_rows, **options)
    runner.ready = replace(runner.ready, max_rows=chunk_rows, min_chunk_rows=chunk_rows)
    return runner


def lend_from_elsewhere(runner):
    runner.loan = runner.layerwise.loan = loan_from_elsewhere(runner, workspace=1 << 26)
    runner.ready = replace(runner.ready, layerwise=runner.layerwise.offer(4096))


@pytest.mark.gpu
def test_the_slots_lend_the_buffers_and_get_them_back(tiny, monkeypatch):
    """Without a GPU, this interprets the kernels against the real dispatcher."""
    monkeypatch.setattr(layerwise, "CHUNK_PADDING_ROWS", 8)
    monkeypatch.setattr("strata.scheduler.layerwise.CHUNK_PADDING_ROWS", 8)
    model, path = tiny("granitemoe-odd")
    runner, prompt = offloaded(path, chunk_rows=2, layerwise_rows=4), text(5)
    session, placement = Session(runner), runner.experts.placement
    resized = []
    monkeypatch.setattr(placement, "resize", lambda *args, do=placement.resize: (resized.append(args[1]), do(*args)))
    (generation,) = session.generate(Request(prompt, 1, SAMPLING))
    assert divergences(transformers_logits(model, prompt)[-1], generation.logits[0]) < 5e-5
    assert session.rows == 1  # All others were in the layerwise prefill.
    lent, restored = resized
    assert lent.start > 0 and restored == range(lent.stop) and placement.occupancy()[0].vram == lent.stop


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("variant", MIXTURES)
def test_every_family_follows_transformers_on_a_gpu_with_fewer_uploads(tiny, variant):
    model, path = tiny(variant)
    runners = offloaded(path, chunk_rows=100), offloaded(path, chunk_rows=100, layerwise_rows=0)
    lend_from_elsewhere(runners[0])
    prompt, uploads = text(600), []
    for runner in runners:
        session = Session(runner)
        generations = session.generate(Request(prompt, 12, SAMPLING, marks=(130, 140)))
        uploads.append(runner.experts.placement.statistics().streamed)
        generations += session.generate(Request(prompt[:140] + text(9, 1), 12, SAMPLING))
        for generation in generations:
            assert_follows(model, generation, tolerance(variant, "gpu"))
        assert generations[1].cached == 140
    assert runners[0].loan.arena.buffer_bytes is None  # No tensor has stayed in the workspace.
    assert uploads[0] < uploads[1]

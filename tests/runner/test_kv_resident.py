"""KV in RAM gives the bits and the files of KV in VRAM, and the plan uses it only where it pays."""

import logging
import random
from dataclasses import replace
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch

from strata.errors import StrataError
from strata.experts.division import Divider
from strata.experts.pools import ExpertPool, SlotLayout
from strata.kernels.pinned import NoRoom
from strata.kernels.reference import ReferenceKernels
from strata.kernels.types import Activations
from strata.messages import Admission, Copy, File, Move, Place, RunnerOptions, Sampling, Span, Step, Transfer
from strata.models.state import Paged
from strata.runner import build
from strata.runner.memory.plan import GIB, IndexedKv, Needs, Ram, TooLittleVram, Vram, make_plan
from strata.runner.memory.report import describe, on_device
from strata.runner.warmup import compile_kernels, warm_up
from strata.scheduler.request import Request
from tests.backends import HAS_GPU, open_backend
from tests.driver import Session, launch, start
from tests.runner.local import ask, running
from tests.tiny_flash import with_block

pytestmark = pytest.mark.gpu
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="the interpreter would take too long")

TOKENS = random.Random(0).choices(range(3, 320), k=2000)
NAME = "a" * 32 + ".page"
MIB = 1 << 20


class OnlyAttentionInterpreted(ReferenceKernels):
    """A whole model takes the interpreter many seconds for each row, and only attention knows where KV lies."""

    has_vram = True
    captures_graphs = False

    def __init__(self):
        super().__init__()
        self.gpu = open_backend("gpu")
        self.gpu.tiles.context_splits = lambda *_: 1

    def paged_attention(self, *arguments):
        return Activations(self.gpu.paged_attention(*arguments).values.float())


def quick_backend():
    return "gpu" if HAS_GPU else OnlyAttentionInterpreted()


def twins(path, kv_resident=64, **options):
    """Return a runner with KV in VRAM, and one with KV in RAM."""
    pair = [start(path, quick_backend(), kv_resident=tokens, **options) for tokens in (0, kv_resident)]
    assert [bool(runner.memory.kv_in_ram) for runner in pair] == [False, True]
    return pair


def page_bytes(runner, page):
    torch.get_device_module(runner.kernels.device).synchronize()
    return torch.cat([piece.cpu() for piece in runner.memory.pools[Place.PAGE].pieces(page)])


def transfer(runner, load, page, place=Place.PAGE, identity=""):
    answers = SimpleQueue()
    runner.disk.report = answers.put
    files = [File(NAME, [(place, page)])]
    runner.launch(Step([], [], [], transfers=[Transfer(0, load, files, identity=identity)]))
    assert answers.get(timeout=60).failed == []


def run_span(runner, page, position, count, copies=()):
    """Run some tokens of a new sequence that has only this page, and return the logits."""
    span = Span(0, position, count, TOKENS[position : position + count], True, [page])
    step = Step([Admission(0, Sampling(), [], [], [])], [Copy(Move.CLEAR_STATE, 0, 0), *copies], [span])
    outputs, logits = launch(runner, step)
    outputs.outcomes()
    return logits


def test_moves_and_loads_replace_what_is_cached(tiny, tmp_path, monkeypatch):
    # Only a real GPU would be given host pages.
    monkeypatch.setattr(build, "make_plan", lambda *given: replace(make_plan(*given), host_pages=2))

    def script(runner):
        yield run_span(runner, 1, 0, 5)
        transfer(runner, load=False, page=1)
        yield run_span(runner, 2, 45, 1)
        yield run_span(runner, 2, 45, 1, [Copy(Move.COPY_PAGE, 1, 2)])
        yield run_span(runner, 2, 45, 1, [Copy(Move.SPILL_PAGE, 2, 1), Copy(Move.CLEAR_PAGE, 0, 2)])
        yield run_span(runner, 2, 45, 1, [Copy(Move.FETCH_PAGE, 1, 2)])
        yield run_span(runner, 3, 45, 1)
        transfer(runner, load=True, page=3)
        yield run_span(runner, 3, 45, 1)
        transfer(runner, load=False, page=1, place=Place.HOST_PAGE)
        yield torch.tensor(list((runner.disk.folder / NAME).read_bytes()))

    pair = twins(tiny("qwen4exp-odd")[1], 256, context=256, slot_save_path=str(tmp_path))
    expected, actual = (list(script(runner)) for runner in pair)
    assert [torch.equal(*results) for results in zip(actual, expected, strict=True)] == [True] * 8
    assert not torch.equal(expected[1], expected[2]), "the page's earlier tokens must matter"


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_files_are_the_same_and_open_either_way(tiny, tmp_path, kv_bits):
    path = tiny("qwen4exp")[1]
    options = {"context": 256, "slot_save_path": str(tmp_path), "kv_bits": kv_bits, **with_block(path)}
    plain, split = twins(path, mtp=2, **options)
    assert plain.disk.contents == split.disk.contents
    content = torch.randint(256, (len(page_bytes(plain, 1)),), dtype=torch.uint8)
    plain.memory.pages[1].copy_(content)
    transfer(plain, load=False, page=1)
    written = (plain.disk.folder / NAME).read_bytes()

    transfer(split, load=True, page=2)
    for ours, theirs in zip(split.forward.model.states, plain.forward.model.states, strict=True):
        if isinstance(ours, Paged):
            assert torch.equal(ours.tensor[2].cpu().view(torch.uint8), theirs.tensor[1].cpu().view(torch.uint8))
    (plain.disk.folder / NAME).unlink()
    transfer(split, load=False, page=2)
    assert (plain.disk.folder / NAME).read_bytes() == written

    # A runner without the MTP block drops that block's bytes, and one with it starts them from zeros.
    without_block = start(path, quick_backend(), kv_resident=64, mtp=0, **options)
    transfer(without_block, load=True, page=0, identity=plain.disk.contents.identity)
    transfer(without_block, load=False, page=0)
    transfer(split, load=True, page=2, identity=without_block.disk.contents.identity)
    content[len(page_bytes(without_block, 0)) :] = 0
    assert torch.equal(page_bytes(split, 2), content)


def test_only_the_index_lies_beside_the_expert_slots(tiny):
    options = {"context": 256, "expert_share": 0.5, "threads": 2}
    plain, split = (start(tiny("qwen4exp-odd")[1], "gpu", kv_resident=tokens, **options) for tokens in (0, 64))
    keys_and_values = 64 * 2 * 24 * 2
    assert split.loan.arena.page_bytes == plain.loan.arena.page_bytes - keys_and_values
    assert split.memory.kv_in_ram.memory.shape == (4, keys_and_values)


def assert_same_replies(pair, rounds, max_rows=None):
    """Run each round's requests together. Return the second runner's generations."""
    sessions = [Session(runner, max_rows) for runner in pair]
    expected, actual = ([each for requests in rounds for each in session.generate(*requests)] for session in sessions)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.cached) == (theirs.tokens, theirs.cached)
        assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    return actual


def test_drafts_have_equal_bits(tiny, caplog):
    path = tiny("qwen4exp-odd")[1]
    pair = twins(path, context=256, mtp=2, **with_block(path))
    (reply,) = assert_same_replies(pair, [[Request(TOKENS[:34], 6, Sampling(seed=1))]])
    assert reply.drafted > 0
    with caplog.at_level(logging.INFO):
        pair[1].log_block_hit_rate()
    hits, reads = pair[1].memory.kv_in_ram.hits_and_reads()
    assert 0 < hits < reads and f"of the {reads} blocks" in caplog.text


def test_a_batch_that_shares_a_cached_prefix_has_equal_bits(tiny):
    pair = twins(tiny("qwen4exp-odd")[1], context=512)
    first = Request(TOKENS[:40], 2, Sampling(seed=1))
    later = [Request([*TOKENS[:40], token], 2, Sampling(seed=token)) for token in (5, 6)]
    replies = assert_same_replies(pair, [[first], later])
    assert all(reply.cached >= 32 for reply in replies[1:])


@needs_gpu
@pytest.mark.parametrize(("kv_bits", "mtp", "kv_resident"), [(16, 0, 64), (16, 3, 512), (8, 3, 64), (8, 0, 4096)])
def test_batches_reuse_and_preemption_have_equal_bits(tiny, kv_bits, mtp, kv_resident):
    path = tiny("qwen4exp")[1]
    pair = twins(path, kv_resident, context=1024, kv_bits=kv_bits, mtp=mtp, **with_block(path))

    def request(first, length, count):
        return Request(TOKENS[first : first + length], count, Sampling(seed=first))

    crowd = [request(first, 200, 150) for first in (300, 600, 900, 1200)]  # They outgrow the pool together.
    rounds = [[request(0, 290, 20)], [request(0, 330, 20)], crowd, [request(0, 400, 20)]]
    replies = assert_same_replies(pair, rounds, max_rows=128)
    assert replies[1].cached > 0


@needs_gpu
@pytest.mark.parametrize("experts", [{}, {"expert_share": 0.5, "deterministic": True, "threads": 2}])
def test_a_warmed_up_runner_has_equal_bits(tiny, experts):
    path = tiny("qwen4exp")[1]
    pair = twins(path, 128, context=1024, slots=2, mtp=2, **with_block(path), **experts)
    for runner in pair:
        compile_kernels(runner)
        warm_up(runner)
    pair[1].ready = pair[0].ready  # It has a measured time, by which the scheduler sizes steps.
    assert_same_replies(pair, [[Request(TOKENS[:500], 40, Sampling(seed=1))]], max_rows=512)


@needs_gpu
@pytest.mark.parametrize(("first", "second"), [(0, 64), (64, 0)])
async def test_a_conversation_goes_on_from_the_other_kind_of_runner(tiny, tmp_path, first, second):
    path = tiny("qwen4exp")[1]
    async with running(path, "gpu", kv_resident=0) as engine:
        await ask(engine, TOKENS[:300], 1)
        _, expected = await ask(engine, TOKENS[:340])
    async with running(path, "gpu", kv_resident=first, slot_save_path=str(tmp_path)) as engine:
        await ask(engine, TOKENS[:300], 1)
    async with running(path, "gpu", kv_resident=second, slot_save_path=str(tmp_path)) as engine:
        cached, reply = await ask(engine, TOKENS[:340])
    assert cached >= 296
    assert [(each.id, each.logprob) for each in reply] == [
        (each.id, pytest.approx(each.logprob, abs=0.05)) for each in expected
    ]


@pytest.mark.parametrize(
    ("variant", "device", "cause"), [("qwen4exp-odd", "cpu", "a GPU"), ("llama-odd", "gpu", "model")]
)
def test_the_flag_is_ignored_where_it_cannot_work(tiny, caplog, variant, device, cause):
    assert start(tiny(variant)[1], device, kv_resident=64).memory.kv_in_ram is None
    assert "--kv-resident is ignored" in caplog.text and cause in caplog.text


def test_ram_that_cannot_be_pinned_is_an_error_only_with_the_flag(tiny, monkeypatch, caplog):
    def refuse(*_):
        raise NoRoom("CUDA could not pin it")

    def prefer_ram(options, *more):
        return make_plan(options if options.kv_resident == 0 else RunnerOptions("x", kv_resident=64), *more)

    monkeypatch.setattr(build, "pinned_pages", refuse)
    with pytest.raises(StrataError, match=r"--kv-resident .* could not pin"):
        start(tiny("qwen4exp-odd")[1], "gpu", kv_resident=64)
    monkeypatch.setattr(build, "make_plan", prefer_ram)
    assert start(tiny("qwen4exp-odd")[1], "gpu").memory.kv_in_ram is None
    assert "KV stays in VRAM" in caplog.text


def test_kv_that_can_neither_be_pinned_nor_fit_suggests_the_other_cards(tiny, monkeypatch):
    def fits_only_in_ram(options, *more):
        if options.kv_resident == 0:
            raise TooLittleVram("the KV does not fit")
        return make_plan(RunnerOptions("x", kv_resident=64), *more)

    monkeypatch.setattr(build, "pinned_pages", Mock(side_effect=NoRoom("CUDA could not pin it")))
    monkeypatch.setattr(build, "make_plan", fits_only_in_ram)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StrataError, match=r"the KV does not fit\. --device all"):
        start(tiny("qwen4exp-odd")[1], "gpu")


# These are about Flash-Next's sizes: 262,144 tokens take 6 GiB of keys and values, and 0.25 GiB for the index.
SLOT = SlotLayout([(1024, 1024)])
NEEDS = Needs(
    page=1600 << 10,
    seq_slot=64 * MIB,
    experts=Divider([ExpertPool(list(range(48)), SLOT, SLOT, [512] * 48)], frozen=False),  # 24 GiB.
    trained_context=262144,
    indexed_kv=IndexedKv(page=1536 << 10, largest_layer=128 << 10),
)


def planned(vram_gib, ram_gib=64, needs=NEEDS, **flags):
    """Return a plan and what it was made from. 4.5 GiB of VRAM and 2 of RAM are taken before KV and the experts."""
    vram = Vram(int(vram_gib * GIB), runtime=GIB, dense=2 * GIB, buffers=GIB)
    given = RunnerOptions("x.gguf", **flags), needs, vram, Ram(int(ram_gib * GIB), GIB, GIB)
    return make_plan(*given, has_vram=True), *given


@pytest.mark.parametrize(
    ("vram_gib", "flags", "cached_tokens"),
    [
        (80, {}, 0),
        (24, {}, 0),  # The trained context can be borrowed from the expert slots.
        (10, {}, 32768),
        (10, {"kv_resident": 0}, 0),
        (10, {"deterministic": True}, 0),
        (10, {"context": 262144}, 32768),  # It would not fit.
        (14, {"context": 262144}, 32768),  # It would leave the experts 3.25 of 8.72 GiB.
        (18, {"context": 262144}, 0),  # It leaves them 7.25 of 12.72 GiB.
        (10, {"context": 65536}, 0),
        (5.4, {"context": 32768}, 0),  # A cache of the whole pool would save nothing.
        (80, {"kv_resident": 1000}, 1024),
        (80, {"kv_resident": 32768, "context": 4096}, 4096),
    ],
)
def test_the_plan_puts_kv_in_ram_where_it_pays(vram_gib, flags, cached_tokens):
    plan, *_ = planned(vram_gib, **flags)
    assert plan.cached_pages * 64 == cached_tokens
    if cached_tokens:
        assert plan.pages * 64 == flags.get("context", 262144) and plan.base_pages is None


def test_the_plan_counts_and_shows_every_part():
    plan, options, needs, vram, ram = planned(10)
    assert plan.experts.vram == 4 * GIB
    assert sum(on_device(plan, options, needs, vram).values()) == 10 * GIB
    text = describe(plan, options, needs, vram, ram)
    assert "VRAM    0.25 GiB  KV's index, 262144 tokens" in text
    assert "VRAM    0.75 GiB  cached KV, 32768 tokens" in text
    assert "VRAM    0.50 GiB  staging one layer's KV" in text
    assert "RAM     6.00 GiB  KV, 262144 tokens" in text


def test_kv_takes_ram_before_duplicates_and_the_prefix_cache():
    plan, *_ = planned(10, ram_gib=30, context=262144)
    cache = plan.checkpoints * NEEDS.seq_slot + plan.host_pages * NEEDS.page
    assert plan.experts.file == 0 and plan.experts.ram + cache <= 22 * GIB


def test_a_default_context_sends_no_expert_to_the_file():
    plan, *_ = planned(10, ram_gib=28.5)
    assert plan.cached_pages and plan.pages * 64 < 262144 and plan.experts.file == 0
    assert planned(10, ram_gib=20)[0].cached_pages == 0


def test_a_model_without_indexed_attention_is_planned_as_before():
    needs = replace(NEEDS, indexed_kv=None)
    assert planned(10, needs=needs, kv_resident=4096)[0] == planned(10, kv_resident=0)[0]


@pytest.mark.parametrize(
    ("vram_gib", "ram_gib", "cause"),
    [(5, 64, r"0\.75 for cached KV, 32768 tokens"), (10, 7, r"6\.00 for 262144 tokens of KV in RAM.*lower -c")],
)
def test_what_cannot_fit_is_refused_with_numbers(vram_gib, ram_gib, cause):
    with pytest.raises(StrataError, match=cause):
        planned(vram_gib, ram_gib, context=262144, kv_resident=32768)

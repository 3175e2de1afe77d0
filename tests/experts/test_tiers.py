"""The three tiers with a real file, reader and dispatcher. The test takes the GPU's place, and keeps VRAM as bytes."""

import errno
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from strata.errors import RunnerError, StrataError
from strata.experts.dispatcher import Dispatcher, RoutedLayer
from strata.experts.division import Divider, stream_parts
from strata.experts.layer import Experts
from strata.experts.pools import find_pools
from strata.experts.profile import ProfileFiles
from strata.experts.ram import StagingRing
from strata.experts.store import ExpertPlan
from strata.experts.tiered import TieredExperts
from strata.kernels.cpu import CpuKernels
from strata.kernels.mailbox import (
    ELSEWHERE,
    FAILED,
    NO_PREDICTION,
    PREDICTED_FOR_READS,
    PREDICTED_FOR_UPLOADS,
    ROUTE,
    STREAM,
    STREAM_ROUTED,
    UPLOAD,
    Mailbox,
)
from strata.kernels.specs import RELU2, SWIGLU
from strata.kernels.types import Activations
from strata.messages import RunnerOptions
from strata.weights.mapped import MappedFile
from strata.weights.stored import ModelFile
from strata.weights.stored import QuantType as Q
from tests.driver import NO_PROFILE
from tests.experts.test_dispatcher import eventually, listed
from tests.kernels.weights import random_weight

WIDTH, TOP_K, MAX_ROWS = 64, 3, 12
SIZES = [24, 70, 24, 24, 70, 24, 70, 24, 70, 70]  # The layers of 24 experts form one pool, and those of 70 another.


def write_model(path):
    """Return layers whose stacks lie at odd offsets of a file. The first pool's gate and up are one fused tensor."""
    tensors = []
    for seed, size in enumerate(SIZES):
        first = (Q.Q8_0, size, 64, WIDTH) if size == 24 else (Q.Q4_0, size, 32, WIDTH)
        tensors += [random_weight(*first, seed=seed), random_weight(Q.Q5_0, size, WIDTH, 32, seed=seed)]
    path.write_bytes(b"".join(bytes(34) + tensor.data.tobytes() for tensor in tensors))
    mapped, start, stored = np.frombuffer(MappedFile.open(path), np.uint8), 0, []
    for tensor in tensors:
        start += 34 + tensor.data.nbytes
        stored.append(replace(tensor, data=mapped[start - tensor.data.nbytes : start].reshape(tensor.data.shape)))
    layers = []
    for size, first, down in zip(SIZES, stored[::2], stored[1::2], strict=True):
        if size == 24:
            gate, up = (replace(first, shape=(size, 32, WIDTH), data=half) for half in np.split(first.data, 2, 1))
            layers.append(Experts([gate, up, down], SWIGLU, TOP_K, None))
        else:
            layers.append(Experts([first, down], RELU2, TOP_K, None))
    return layers


class Gpu(TieredExperts):
    """It believes only the mailbox, and puts off each prefetch for as long as a GPU may."""

    def __init__(self, folder, vram, ram, staged=False, frozen=False):
        """`vram` and `ram` are shares of all experts."""
        self.path = folder / "model"
        layers = write_model(self.path)
        self.expected = [[np.array(stored.data) for stored in layer.stored] for layer in layers]
        divider = Divider(find_pools(layers), frozen)
        plan = ExpertPlan(int(vram * divider.vram_bytes), int(ram * divider.ram_bytes))
        options = RunnerOptions("model", deterministic=frozen, **NO_PROFILE)
        super().__init__(layers, plan, options, ProfileFiles(options, ModelFile(self.path, {}, {})))
        self.file_bytes = divider.file_bytes(self.divisions)
        self.vram = [[None] * division.vram_slots for division in self.divisions]
        self.staging = StagingRing(layers, self.pools, torch.device("cpu")) if staged else None
        self.mailbox = Mailbox.allocate(MAX_ROWS, TOP_K, WIDTH, max(SIZES), pinned=False)
        routed = [RoutedLayer(own, TOP_K, self.next_layer_follows(i)) for i, own in enumerate(self.cpu_weights)]
        staging = self.staging.memory if staged else None
        self.dispatcher = Dispatcher(CpuKernels(1), routed, self.placement, self.mailbox, staging)
        self.cpu = CpuKernels(1)
        self.put_off = []
        self.load()
        self.dispatcher.wake()

    def start(self, index, rows):
        raise AssertionError("the test drives the mailbox itself")

    def fill_vram(self, index):
        while ((table := self.placement.fill_vram(index)) >= UPLOAD).any():
            sources = self.placement.ram_slots(index).numpy()
            uploads = [(expert, sources[expert], table[expert] - UPLOAD) for expert in np.flatnonzero(table >= UPLOAD)]
            self.upload(index, uploads, self.ram.weights)

    def upload(self, index, uploads, memory=None):
        stacks = (memory or (self.staging or self.ram).weights)[index].matrices
        for _, source, slot in uploads:
            self.vram[self.pool_of[index]][slot] = [stack.data[source].numpy().copy() for stack in stacks]

    def assert_in_vram(self, index, slots):
        for expert in np.flatnonzero(slots >= 0):
            found = self.vram[self.pool_of[index]][slots[expert] & ~UPLOAD]
            assert all(np.array_equal(a, b[expert]) for a, b in zip(found, self.expected[index], strict=True))

    def ask(self, *request, **contents):
        for name, values in {"request": np.array(request), **contents}.items():
            getattr(self.mailbox, name).numpy()[: values.size] = values.ravel()
        self.mailbox.asked[0] += 1
        self.await_flag(self.mailbox.planned)
        return self.mailbox.slots[: SIZES[request[1]]].numpy().copy(), listed(self.mailbox.uploads)

    def await_flag(self, flag):
        eventually(lambda: flag[0] == self.mailbox.asked[0] or self.mailbox.progress[0] == FAILED, pause=0)
        if self.dispatcher.error():
            raise RunnerError(self.dispatcher.error())

    def route(self, index, ids, predicted=None, purpose=PREDICTED_FOR_UPLOADS):
        x, weights = torch.randn(len(ids), WIDTH), torch.rand(ids.shape)
        contents = {"ids": ids, "x": x.numpy(), "weights": weights.numpy()}
        if predicted is None:
            purpose = NO_PREDICTION
        else:
            contents["predicted"] = predicted
        slots, uploads = self.ask(ROUTE, index, len(ids), purpose, **contents)
        cpu_has_routes = bool(self.mailbox.cpu_routes[0])
        if cpu_has_routes:
            self.await_flag(self.mailbox.done)
        while self.put_off:
            self.upload(*self.put_off.pop())
        self.upload(index, uploads)
        if purpose == PREDICTED_FOR_UPLOADS:
            self.put_off.append((index + 1, listed(self.mailbox.prefetches)))
        self.assert_in_vram(index, slots)

        missed = torch.from_numpy(np.where(slots[ids] == ELSEWHERE, ids, -1).astype(np.int32))
        plain = self.layers[index].weights_in([torch.from_numpy(stack) for stack in self.expected[index]])
        expected = self.cpu.experts(Activations(x), missed, weights, plain).flatten()
        assert self.mailbox.cpu_routes[0] == (missed >= 0).sum()
        if cpu_has_routes:
            assert torch.equal(self.mailbox.out[: len(expected)], expected)

    def stream(self, index, routed=None):
        max_part = self.divisions[self.pool_of[index]].max_part
        if self.staging:
            max_part = min(max_part, self.staging.capacity(self.pools[self.pool_of[index]]))
        before = None
        for part in stream_parts(SIZES[index], max_part):
            kind, flags = (STREAM, {}) if routed is None else (STREAM_ROUTED, {"ids": routed})
            slots, uploads = self.ask(kind, index, part.start, part.stop, **flags)
            needed = [expert for expert in part if routed is None or routed[expert]]
            assert np.flatnonzero(slots >= 0).tolist() == needed
            self.upload(index, uploads)
            self.assert_in_vram(index, slots)
            if before is not None:
                self.assert_in_vram(index, before)
            before = slots

    def decode(self, choose, rows=1):
        for index in range(len(SIZES)):
            self.route(index, choose(index, rows))

    def lend(self, pool, slots):
        """The pool keeps this range of slots, and the others lose their bytes."""
        self.placement.resize(pool, slots)
        held = self.vram[pool] + [None] * slots.stop
        self.vram[pool] = [held[slot] if slot in slots else None for slot in range(slots.stop)]

    def seed(self, ids):
        for index, each in enumerate(ids):
            self.placement.observe(index, each)
        self.placement.choose_seeds()
        for index in range(len(SIZES)):
            self.fill_vram(index)

    def assert_every_expert_has_a_home(self):
        """Each RAM slot has one owner and that owner's bytes. All others are in the file."""
        self.dispatcher.close()  # It reads ahead after it has answered.
        for pool, division, held in zip(self.pools, self.divisions, self.placement.occupancy(), strict=True):
            owners = []
            for index in pool.layers:
                ram_slots = self.placement.ram_slots(index).tolist()
                for expert in np.flatnonzero(np.array(ram_slots) >= 0):
                    self.placement.wait_for(index, expert)
                    owners.append(ram_slots[expert])
                    for stack, expected in zip(self.ram.weights[index].matrices, self.expected[index], strict=True):
                        assert np.array_equal(stack.data[ram_slots[expert]], expected[expert])
            assert len(set(owners)) == len(owners) == held.ram <= division.ram_slots


@pytest.fixture
def open_gpu(tmp_path):
    opened = []

    def open_one(*shares, **flags):
        opened.append(Gpu(tmp_path, *shares, **flags))
        return opened[-1]

    yield open_one
    for gpu in opened:
        gpu.dispatcher.close()


def chooser(seed, favourites=1):
    """Return a function that draws a layer's ids. With -1, the highest are the popular ones."""
    rng = np.random.default_rng(seed)

    def choose(index, rows):
        popularity = np.arange(1.0, 1 + SIZES[index])[::favourites] ** -2
        return np.argsort(-np.log(popularity) - rng.gumbel(size=(rows, SIZES[index])))[:, :TOP_K].astype(np.int32)

    return choose


@pytest.mark.parametrize("flags", [{}, {"staged": True}, {"frozen": True}], ids=["plain", "staged", "frozen"])
@pytest.mark.parametrize(("vram", "ram"), [(0.4, 1), (0.4, 0.7), (0.3, 0.45), (0.8, 0)])
def test_random_traffic_always_finds_the_right_bytes(open_gpu, vram, ram, flags, monkeypatch):
    monkeypatch.setattr("strata.experts.ram.STAGING_BYTES", 100_000)
    gpu, rng = open_gpu(vram, ram, **flags), np.random.default_rng(0)
    for step in range(16):
        choose = chooser(step, favourites=1 if step % 8 < 4 else -1)
        gpu.placement.upload_share, gpu.placement.prefetch = rng.choice([0.3, 1]), int(rng.integers(4))
        if not flags.get("frozen") and rng.random() < 0.3:
            pool = int(rng.integers(2))
            slots = gpu.divisions[pool].vram_slots
            kept = int(rng.integers(slots // 4, slots + 1))
            first = int(rng.integers(slots - kept + 1))
            gpu.lend(pool, range(first, first + kept))
        if rng.random() < 0.3:
            for index, size in enumerate(SIZES):
                gpu.stream(index, (rng.random(size) < 0.8).astype(np.int32) if index % 2 else None)
            continue
        rows, purpose = int(rng.integers(1, MAX_ROWS)), rng.choice([PREDICTED_FOR_UPLOADS, PREDICTED_FOR_READS])
        for index in range(len(SIZES)):
            predicted = choose(index + 1, rows) if index + 1 < len(SIZES) else None
            gpu.route(index, choose(index, rows), predicted, purpose)
    gpu.assert_every_expert_has_a_home()
    assert (gpu.stats().bytes_read > 0) == (ram < 1 and (gpu.file_bytes > 0 or not flags.get("frozen")))


def test_no_step_waits_for_the_file_where_vram_and_ram_hold_all_experts_together(open_gpu):
    gpu, choose = open_gpu(0.4, 0.7), chooser(0, favourites=-1)
    gpu.placement.upload_share = 0.5
    for index in range(len(SIZES)):
        gpu.stream(index)
    assert gpu.file_bytes == gpu.stats().bytes_read == 0
    for _ in range(5):
        gpu.decode(choose, rows=4)
    assert gpu.stats().file_bytes == 0 and gpu.stats().ram_bytes < 0.71 * Divider(gpu.pools, False).ram_bytes


@pytest.mark.parametrize("ram", [1, 0.8])
def test_seeds_fill_the_slots_that_were_lent_with_the_prompts_experts(open_gpu, ram):
    """Without a profile, VRAM starts with the lowest ids, and this prompt favours the highest."""
    gpu, choose = open_gpu(0.4, ram), chooser(0, favourites=-1)
    for pool, division in enumerate(gpu.divisions):
        gpu.lend(pool, range(division.vram_slots // 3, division.vram_slots))
        gpu.lend(pool, range(division.vram_slots))
    gpu.seed([choose(index, 256) for index in range(len(SIZES))])
    assert gpu.stats().bytes_read == gpu.placement.statistics().routes == 0
    assert [each.vram for each in gpu.placement.occupancy()] == [each.vram_slots for each in gpu.divisions]
    gpu.decode(choose, rows=8)
    totals = gpu.placement.statistics()
    assert totals.hits > 0.85 * totals.routes
    gpu.assert_every_expert_has_a_home()


def test_the_fixed_part_follows_the_routing(open_gpu):
    """Without a profile, VRAM starts with the lowest ids. An eighth of it can cache, which alone gives few hits."""
    gpu, choose = open_gpu(0.4, 0.655), chooser(0, favourites=-1)
    gpu.placement.upload_share = 1
    for _ in range(60):
        gpu.decode(choose, rows=4)
    before = gpu.placement.statistics()
    for _ in range(5):
        gpu.decode(choose, rows=4)
    after = gpu.placement.statistics()
    assert after.hits - before.hits > 0.85 * (after.routes - before.routes)


def lend_workspace(gpu, lent, size=30):
    """Each pool has a workspace of so many slots, before those of the plan."""
    for pool, division in enumerate(gpu.divisions):
        gpu.placement.set_workspace(pool, size)
        gpu.lend(pool, range(size if lent else 0, size + division.vram_slots))


def test_a_prompt_that_takes_the_workspace_sends_no_expert_to_the_file(open_gpu):
    """The experts that decoding favours are missing at first, so they are uploaded into the workspace."""
    gpu, choose = open_gpu(0.4, 0.655), chooser(0, favourites=-1)
    gpu.placement.upload_share = 1
    lend_workspace(gpu, lent=True)
    gpu.reset()
    lend_workspace(gpu, lent=False)
    for _ in range(20):
        gpu.decode(choose, rows=4)
    gpu.assert_every_expert_has_a_home()
    assert gpu.stats().bytes_read > 0  # The fixed part has followed the routing.
    lend_workspace(gpu, lent=True)
    assert gpu.stats().file_bytes == 0


def test_too_little_ram_drops_its_copies_of_the_workspace_before_other_experts(open_gpu):
    gpu, rng = open_gpu(0, 0), np.random.default_rng(0)
    gpu.placement.upload_share = 1
    lend_workspace(gpu, lent=False, size=300)
    for _ in range(12):
        gpu.decode(lambda index, rows: rng.random((rows, SIZES[index])).argsort()[:, :TOP_K].astype(np.int32), rows=11)
    gpu.assert_every_expert_has_a_home()
    assert all(held.vram > held.ram for held in gpu.placement.occupancy())


def test_ram_follows_the_routing(open_gpu):
    gpu, choose = open_gpu(0, 0.45), chooser(0, favourites=-1)
    gpu.decode(choose, rows=4)
    assert gpu.stats().file_routes > 0.8 * 4 * TOP_K * len(SIZES)
    for _ in range(20):
        gpu.decode(choose, rows=4)
    before = gpu.stats().file_routes
    gpu.decode(choose, rows=4)
    assert gpu.stats().file_routes - before < 0.15 * 4 * TOP_K * len(SIZES)


def test_a_predicted_expert_is_read_before_its_layer_asks(open_gpu):
    gpu, last = open_gpu(0, 0.45), np.array([[67, 68, 69]], np.int32)
    gpu.route(0, np.array([[0, 1, 2]], np.int32), last, PREDICTED_FOR_READS)
    for expert in last[0]:
        gpu.placement.wait_for(1, expert)
    gpu.route(1, last)
    assert gpu.stats().bytes_read == 3 * sum(stack[0].nbytes for stack in gpu.expected[1])
    assert gpu.stats().file_routes == 0


@pytest.mark.parametrize("staged", [False, True])
def test_a_streamed_step_reads_little_more_than_what_only_the_file_has(open_gpu, staged):
    gpu = open_gpu(0.3, 0.45, staged=staged)
    for _ in range(3):
        before = gpu.stats().bytes_read
        for index in range(len(SIZES)):
            gpu.stream(index)
        assert 0.8 * gpu.file_bytes < gpu.stats().bytes_read - before < 1.3 * gpu.file_bytes


def test_lent_slots_come_back_and_spare_the_file_again(open_gpu):
    gpu, rng = open_gpu(0.5, 0.65), np.random.default_rng(0)
    gpu.placement.upload_share = 1
    for pool, division in enumerate(gpu.divisions):
        gpu.lend(pool, range(division.vram_slots // 4))
    assert gpu.stats().file_bytes > 0
    for pool, division in enumerate(gpu.divisions):
        gpu.lend(pool, range(division.vram_slots))
    for _ in range(20):
        gpu.decode(lambda index, rows: rng.random((rows, SIZES[index])).argsort()[:, :TOP_K].astype(np.int32), rows=11)
    assert gpu.stats().file_bytes == 0


def test_a_reset_reads_only_what_has_moved(open_gpu):
    gpu = open_gpu(0.4, 0.7)
    before = gpu.reader.bytes_read()
    gpu.reset()
    assert gpu.reader.bytes_read() == before


def truncate(path):
    os.truncate(path, 1000)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.utime(path, ns=(1, 1))


@pytest.mark.parametrize(("damage", "cause"), [(truncate, "been truncated"), (overwrite, "changed since")])
def test_a_damaged_file_is_an_error_and_never_gives_wrong_weights(open_gpu, damage, cause):
    gpu = open_gpu(0, 0.45)
    damage(gpu.path)
    with pytest.raises(RunnerError, match=f"cannot read experts from {gpu.path}: it has {cause}"):
        gpu.route(1, np.array([[67, 68, 69]], np.int32))
    assert gpu.mailbox.done[0] == 0


def test_a_file_that_is_replaced_is_still_read_as_it_was_loaded(open_gpu):
    gpu = open_gpu(0, 0.45)
    gpu.path.unlink()
    gpu.path.write_bytes(bytes(100))
    gpu.route(1, np.array([[67, 68, 69]], np.int32))
    assert gpu.stats().file_routes == 3


def test_a_file_that_is_replaced_during_the_start_is_refused(open_gpu, tmp_path, monkeypatch):
    real_open = os.open
    (tmp_path / "other").write_bytes(bytes(100))
    monkeypatch.setattr(os, "open", lambda path, flags: real_open(Path(path).with_name("other"), flags))
    with pytest.raises(StrataError, match="was replaced while it was being loaded"):
        open_gpu(0, 0.45)


def test_a_file_system_without_direct_reads_serves_too(open_gpu, monkeypatch):
    real_open, tried = os.open, []

    def without_direct_reads(path, flags):
        tried.append(bool(flags & os.O_DIRECT))
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    monkeypatch.setattr(os, "open", without_direct_reads)
    gpu = open_gpu(0, 0.45)
    gpu.decode(chooser(0, favourites=-1), rows=4)
    assert tried == [True, False] and gpu.stats().file_routes > 0

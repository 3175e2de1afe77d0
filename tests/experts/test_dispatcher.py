"""The dispatcher, with the test in the GPU's place."""

import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from strata.experts.dispatcher import Dispatcher, RoutedLayer
from strata.kernels.cpu import CpuKernels
from strata.kernels.mailbox import ELSEWHERE, FAILED, ROUTE, STREAM, STREAM_ROUTED, UPLOAD, Mailbox
from strata.kernels.reference import ReferenceKernels
from strata.kernels.specs import RELU2, SWIGLU
from strata.kernels.types import Activations, ExpertWeights
from strata.weights.stored import QuantType as Q
from tests.experts.test_placement import fill, placement_of
from tests.kernels.weights import random_weight

REFERENCE, ROWS, WIDTH, USED, LAYERS = ReferenceKernels(), 4, 256, [3, 2], [(8, 0), (6, 1)]


def eventually(condition, pause=0.001):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def listed(words):
    """Return a list of uploads as rows of expert, source and slot."""
    return words[1 : 1 + 3 * words[0]].view(-1, 3).tolist()


def uploads_in(slots):
    """Without a reader, an expert lies in RAM under its own number."""
    return [[expert, expert, slots[expert] - UPLOAD] for expert in np.flatnonzero(slots >= UPLOAD)]


def make_layers(kernels):
    """The first has gate and up cut from one tensor."""
    shapes = (Q.Q4_K, 8, 128, WIDTH), (Q.Q5_0, 8, WIDTH, 64), (Q.Q6_K, 6, 96, WIDTH), (Q.Q8_0, 6, WIDTH, 96)
    fused, down, *second = (kernels.load_matrices(random_weight(*shape))[0] for shape in shapes)
    gate, up = (replace(fused, data=half) for half in fused.data.chunk(2, 1))
    return [ExpertWeights(gate, up, down, SWIGLU), ExpertWeights(None, *second, RELU2)]


def routed(layers):
    return [RoutedLayer(layer, top_k) for layer, top_k in zip(layers, USED, strict=True)]


def make_mailbox():
    mailbox = Mailbox.allocate(ROWS, 3, WIDTH, 8, pinned=False)
    flags = {name: getattr(mailbox, name)[:1] for name in ("asked", "planned", "done", "progress")}
    return replace(mailbox, **flags, slots=mailbox.slots[:8])


def make_placement():
    placement = placement_of(LAYERS, [4, 4])
    fill(placement)
    placement.upload_share, placement.prefetch = 0.3, 1
    return placement


class Gpu:
    def __init__(self):
        kernels, self.mailbox, self.placement = CpuKernels(2), make_mailbox(), make_placement()
        self.dispatcher = Dispatcher(kernels, routed(make_layers(kernels)), self.placement, self.mailbox)

    def ring(self, *request, **contents):
        for name, tensor in {"request": torch.tensor(request), **contents}.items():
            getattr(self.mailbox, name)[: tensor.numel()] = tensor.flatten()
        self.mailbox.asked.add_(1)

    def wait(self, flag):
        eventually(lambda: flag.item() == self.mailbox.asked.item())


@pytest.fixture
def gpu():
    gpu = Gpu()
    gpu.dispatcher.wake()
    yield gpu
    gpu.dispatcher.close()


def test_plans_are_the_placements_and_results_the_references(gpu):
    torch.manual_seed(0)
    twin, layers, m = make_placement(), make_layers(REFERENCE), gpu.mailbox
    for step in range(24):
        rows = 1 + step % ROWS
        choices = [torch.rand(rows, count).topk(k).indices.int() for (count, _), k in zip(LAYERS, USED, strict=True)]
        choices[1][1::2, 0] = -1
        for layer, ids in enumerate(choices):
            x, weights, predicting = torch.randn(rows, WIDTH), torch.rand(ids.shape), layer == 0 and step % 2
            gpu.ring(ROUTE, layer, rows, predicting, ids=ids, weights=weights, x=x, predicted=choices[1])
            slots, prefetch_slots = twin.route(layer, ids.numpy(), choices[1].numpy() if predicting else None)
            gpu.wait(m.planned)
            assert np.array_equal(m.slots[: len(slots)], slots)
            assert listed(m.uploads) == uploads_in(slots) and listed(m.prefetches) == uploads_in(prefetch_slots)
            missed = ids.where(torch.from_numpy(slots)[ids] == ELSEWHERE, -1)
            assert m.cpu_routes[0] == (missed >= 0).sum()
            if m.cpu_routes[0]:
                gpu.wait(m.done)
                expected = REFERENCE.experts(Activations(x), missed, weights, layers[layer]).sum(1).flatten()
                assert (m.out[: rows * WIDTH] - expected).norm() <= 0.03 * expected.norm()
        part, routed = (0, step % 7, step % 7 + 2), torch.arange(8) % 3
        gpu.ring(STREAM_ROUTED if step % 2 else STREAM, *part, ids=routed)
        gpu.wait(m.planned)
        assert np.array_equal(m.slots, twin.stream(*part, routed.numpy() if step % 2 else None))
        assert listed(m.uploads) == uploads_in(m.slots.numpy()) and not listed(m.prefetches)
    assert gpu.placement.statistics() == twin.statistics() and twin.statistics().computed > 0
    assert gpu.dispatcher.seconds() > 0 and gpu.dispatcher.error() is None


def test_without_misses_the_plan_says_that_no_result_is_to_come(gpu):
    gpu.ring(ROUTE, 0, 1, 0, ids=torch.tensor([0, 1, -1]), cpu_routes=torch.tensor([3]))
    gpu.wait(gpu.mailbox.planned)
    assert gpu.mailbox.cpu_routes[0] == 0 and gpu.dispatcher.seconds() == 0


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ((7, 0, 1, 0), "kind 7"),
        ((ROUTE, 2, 1, 0), "no layer 2"),
        ((ROUTE, 0, ROWS + 1, 0), "5 rows"),
        ((ROUTE, 0, -1, 0), "-1 rows"),
        ((ROUTE, 1, 1, 0), "layer 1 has no expert 7"),
        ((ROUTE, 0, 1, 1), "layer 1 has no expert 9"),
        ((STREAM, 0, 0, 9), "no experts 0 to 9"),
        ((STREAM, 0, 0, 8), "too few slots"),
    ],
)
def test_a_bad_request_is_reported_and_not_answered(gpu, bad, cause):
    gpu.ring(*bad, ids=torch.tensor([7]), predicted=torch.tensor([9]))
    eventually(gpu.dispatcher.error)
    assert cause in gpu.dispatcher.error() and gpu.mailbox.planned == gpu.mailbox.done == 0
    eventually(lambda: gpu.mailbox.progress == FAILED)


def test_what_does_not_match_is_refused():
    kernels, mailbox = CpuKernels(1), make_mailbox()
    layers = make_layers(kernels)
    with pytest.raises(ValueError, match="other layers"):
        Dispatcher(kernels, routed(layers[::-1]), make_placement(), mailbox)
    with pytest.raises(ValueError, match="too small"):
        Dispatcher(kernels, routed(layers), make_placement(), replace(mailbox, slots=mailbox.slots[:7]))


def test_threads_spin_while_a_step_is_in_flight_and_otherwise_sleep():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def all_are(status):
        return lambda: all(thread.status() == status for thread in ours)

    make_layers(CpuKernels(1))  # libraries start their own threads
    others, gpu = threads(), Gpu()
    ours = [psutil.Process(thread) for thread in threads() - others]
    assert len(ours) == 2
    eventually(all_are(psutil.STATUS_SLEEPING))
    gpu.ring(ROUTE, 0, 1, 0, ids=torch.tensor([5, 6, 7]))
    gpu.dispatcher.wake(), gpu.dispatcher.wake(), gpu.dispatcher.rest()
    gpu.wait(gpu.mailbox.done)
    time.sleep(0.05)
    eventually(all_are(psutil.STATUS_RUNNING))
    gpu.dispatcher.rest()
    eventually(all_are(psutil.STATUS_SLEEPING))
    with pytest.raises(RuntimeError, match="needs a wake"):
        gpu.dispatcher.rest()
    del gpu
    eventually(lambda: not threads() & {thread.pid for thread in ours})


def test_nothing_is_answered_after_close(gpu):
    gpu.dispatcher.close()
    gpu.ring(ROUTE, 0, 1, 0)
    gpu.dispatcher.wake()
    time.sleep(0.02)
    assert gpu.mailbox.planned == 0 and gpu.dispatcher.error() is None

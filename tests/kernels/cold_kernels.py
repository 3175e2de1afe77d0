"""Find the kernels that steps need and warm-up leaves out, without a GPU: python -m tests.kernels.cold_kernels FILE...

Torch's meta device stands in for the GPU, so reading a value on the host raises an error, and a tensor that was left on
the CPU shows. Nothing is compiled and no weight is read. It prints the faults of each file as JSON.
"""

import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import triton

from strata.experts.resident import ResidentExperts
from strata.kernels.gpu import GpuKernels, backend
from strata.kernels.gpu.matmul.matvec import MAX_GRID_AXIS
from strata.kernels.gpu.runtime.offline import compile_for
from strata.kernels.types import padded_row
from strata.messages import RunnerOptions, Span
from strata.runner import build, shapes, warmup
from strata.runner.inputs import Shape
from strata.runner.layerwise import LayerwisePrefill
from strata.runner.memory import state
from strata.runner.memory.arena import Region, VramArena
from strata.runner.memory.plan import Plan, pages_for
from tests.cards import CARDS

ARCH = 90
CONTEXT = 262144
RANDOM_STEPS = 60
META = torch.device("meta")


class GpuShapes(shapes.Shapes):
    def __init__(self, *given):
        super().__init__(*given)
        self.on_gpu = True
        self.max_rows = shapes.GPU_ROWS


def no_upload(stored, device):
    row_bytes = padded_row(stored.data.shape[-1], stored.type)
    return torch.empty(*stored.shape[:-1], row_bytes, dtype=torch.uint8, device=device)


def no_zeros(count, entry_bytes, device):
    return torch.empty(count, entry_bytes, dtype=torch.uint8, device=device)


def load(path):
    """Return as much of a runner as compiling needs."""
    kernels = GpuKernels(META, CARDS[ARCH])
    options = RunnerOptions(path, context=CONTEXT)
    with (
        patch.object(backend, "upload", no_upload),
        patch.object(state, "zeros", no_zeros),
        patch.object(build, "Shapes", GpuShapes),
        patch.object(torch.Tensor, "item", lambda tensor: 0.5),  # Loading may read a value, but a step may not.
    ):
        loaded = build.load(options, kernels)
        state.StateMemory(loaded.states, Plan(pages_for(CONTEXT)), options.num_slots, META)
        ResidentExperts.from_file(loaded.forward.model.experts, kernels).bind()
    ready = SimpleNamespace(max_rows=loaded.shapes.max_rows, max_drafts=loaded.shapes.max_drafts)
    layerwise = None
    if loaded.forward.model.experts:
        arena = VramArena(1, 1 << 20, [Region(1 << 30, 1, 1)], META)
        loan = Mock(arena=arena, borrow=arena.lend_buffers)
        layerwise = LayerwisePrefill(loaded.forward, loaded.shapes, memory=None, experts=Mock(), loan=loan)
    return SimpleNamespace(**vars(loaded), kernels=kernels, ready=ready, samples=True, layerwise=layerwise)


def random_spans(rng, sizes):
    """Return a step that the scheduler could make: decode rows within their limit, and then prefill chunks."""
    count = rng.randint(1, sizes.slots)
    decoding = rng.randint(0, count)
    drafts = min(rng.choice([0, 1, 3, sizes.max_drafts]), sizes.max_decode_rows // max(1, decoding) - 1)
    longest = (sizes.max_rows - sizes.max_decode_rows) // count
    chunks = sorted(round(longest ** rng.random()) for _ in range(count - decoding))
    spans = [Span(slot, 0, 1 + drafts, [], True, [], drafts) for slot in range(decoding)]
    return spans + [Span(slot, 0, rows, [1] * rows, True, []) for slot, rows in enumerate(chunks, decoding)]


def tensors_in(value):
    if isinstance(value, tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, torch.Tensor) else []


def faults_of(path):
    runner = load(path)
    variants = set()
    faults = set()

    def note_launch(kernel, *args, grid, warmup, **options):
        name = kernel.fn.__name__
        bind = kernel.device_caches[ARCH][-1]
        _, specialization, settings = bind(*args, **options)  # Triton compiles a kernel once for each of these.
        variants.add((name, str(specialization), str(settings)))
        if not all(tensor.is_meta for tensor in tensors_in((*args, *options.values()))):
            faults.add(f"{name} gets a tensor on the CPU")
        if max(grid[1:], default=0) > MAX_GRID_AXIS:
            faults.add(f"{name} has the grid {grid}")

    rng = random.Random(0)
    steps = [random_spans(rng, runner.shapes) for _ in range(RANDOM_STEPS)]
    with patch.object(triton.JITFunction, "run", note_launch), runner.kernels.launch.in_mode("compile"):
        warmup._call_every_kernel(runner)
        warmup._call_layerwise_kernels(runner)
        warm = variants.copy()
        for shape in {runner.shapes.choose(Shape.exact(spans)).shape for spans in steps}:
            runner.forward(shape)
            if runner.layerwise and not shape.verifies:  # This also fails if a chunk overruns its buffer.
                runner.layerwise.call_every_kernel(shape)
    assert warm
    return sorted(faults | {f"{name} is not compiled at warm-up" for name, _, _ in variants - warm})


if __name__ == "__main__":
    compile_for(ARCH)
    print(json.dumps({Path(path).name: faults_of(path) for path in sys.argv[1:]}))

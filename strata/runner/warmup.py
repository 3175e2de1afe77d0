"""Compiles, loads and captures all that a step can need on a GPU, so that no request waits for it."""

import ctypes
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import product

from msgspec.structs import replace

from strata.kernels.ops.checked import checking
from strata.kernels.types import PAGE_TOKENS
from strata.messages import Admission, Sampling, Span, Step
from strata.runner.forward import Sampled
from strata.runner.inputs import Shape
from strata.runner.outputs import Outputs, log_probabilities
from strata.runner.runner import Runner
from strata.runner.shapes import Launch


class RandomSteps:
    """Times steps of random tokens, in a sequence slot and in pages that no request has yet."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.max_rows = min(runner.ready.max_rows, runner.ready.context, runner.memory.page_limit * PAGE_TOKENS)

    def time_step(self, rows: int, seed: int) -> float:
        tokens = random.Random(seed).choices(range(self.runner.ready.vocab), k=rows)
        pages = list(range(-(-rows // PAGE_TOKENS)))
        admission = Admission(seq_slot=0, sampling=Sampling(), stop_tokens=[], prompt=[], reply=[])
        span = Span(seq_slot=0, start=0, count=rows, tokens=tokens, sample=True, new_pages=pages)
        began = time.perf_counter()
        self.runner.launch(Step([admission], [], [span])).outcomes()
        return time.perf_counter() - began

    def forget_graphs(self) -> None:
        self.runner.graphs.clear()


def compile_kernels(runner: Runner) -> None:
    """Compile all kernels that a step can need on a GPU. This runs none, so the experts need not be loaded yet."""
    if not runner.shapes.on_gpu:
        return

    def call_kernels() -> None:
        runner.experts.in_every_mode(partial(_call_every_kernel, runner))
        _call_layerwise_kernels(runner)  # It always streams, so it needs the same kernels in every mode.

    # The kernels trust their arguments, so each kind of call is checked once here.
    with checking(runner.kernels), runner.buffers_for(as_graph=False):
        runner.kernels.compile(call_kernels)
    ctypes.CDLL(None).malloc_trim(0)  # The compiler's threads have freed gigabytes, which the experts need.


def warm_up(runner: Runner) -> None:
    """Run every kind of step once, on padding rows. The CPU needs none of this."""
    if not runner.shapes.on_gpu:
        return
    ready = runner.ready
    launches = _all_launches(runner)
    runner.experts.calibrate(RandomSteps(runner))
    for launch in launches:
        dummy_run(runner, launch)
    if runner.drafter:
        one_row = runner.shapes.choose(Shape.padded(1, 1))
        for rows, depth in product(runner.drafter.graph_sizes, range(1, ready.max_drafts + 1)):
            dummy_run(runner, one_row, draft=partial(runner.drafter.run, [], rows, depth))
    if runner.images:
        runner.images.warm_up()

    smallest_eager = min((launch.shape for launch in launches if not launch.as_graph), default=launches[0].shape)
    launch_seconds = min(dummy_run(runner, Launch(smallest_eager, as_graph=False)) for _ in range(2))
    runner.ready = replace(ready, launch_seconds=launch_seconds)
    dummy_run(runner, launches[0])  # Capturing has emptied torch's cache, which the largest step fills again.
    runner.experts.reset()
    runner.memory.prepare_ram()  # This comes last, so that all else is pinned first where little can be.


def dummy_run(runner: Runner, launch: Launch, draft: Callable[[], None] | None = None) -> float:
    """Run a step that has only padding, and return the seconds that its launch took."""
    began = time.perf_counter()
    result = runner.run([], launch)
    seconds = time.perf_counter() - began
    if not isinstance(result, Sampled):
        runner.pass_on(result, [], launch).wait()
        return seconds
    outputs = Outputs(result, [], {})
    log_probabilities(*result)
    if draft:
        draft()
    runner.finish(outputs).outcomes()
    return seconds


def _all_launches(runner: Runner) -> list[Launch]:
    return runner.shapes.all_launches(runner.ready.max_rows, verifies=runner.ready.max_drafts > 0)


def _call_every_kernel(runner: Runner) -> None:
    for launch in _all_launches(runner):
        runner.forward(launch.shape)
        if launch.shape.verifies and not runner.samples:
            runner.forward.commit_later(launch.shape)
    if runner.drafter:
        depth = min(2, runner.ready.max_drafts)  # Deeper drafts need the same kernels as the second.
        for rows in runner.drafter.graph_sizes:
            runner.drafter.forward(rows, depth)


def _call_layerwise_kernels(runner: Runner) -> None:
    if runner.layerwise:
        for bits in range(runner.ready.max_rows.bit_length()):
            fewest_rows = (1 << bits) // 2 + 1  # Kernels are chosen by the next power of two.
            runner.layerwise.call_every_kernel(runner.shapes.of_chunk(fewest_rows))

"""Runs Steps on one device."""

import logging
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from strata.experts.arena import Arena
from strata.experts.slots import find_pools, total_bytes
from strata.kernels.cpu.memory import drop_pages
from strata.kernels.interface import PAGE_TOKENS, Kernels
from strata.messages import Admission, Ready, RunnerOptions, Sampling, Span, Step
from strata.models import load_model
from strata.runner import sequences
from strata.runner.inputs import Inputs, Shape, power_of_two
from strata.runner.memory import StateMemory, state_bytes
from strata.runner.outputs import Outputs
from strata.runner.plan import Needs, Plan, describe, make_plan
from strata.runner.vram import Meter
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile

if TYPE_CHECKING:  # these need Triton, which torch's CPU build lacks
    from strata.kernels.gpu import GpuKernels
    from strata.runner.offload import Offload

log = logging.getLogger(__name__)

GPU_ROWS, CPU_ROWS = 4096, 512  # of one step
GPU_RECORDED_ROWS, CPU_RECORDED_ROWS = 64, 16
SPARE_RAM = 2 << 30  # that a copy of the experts must leave, beside the cache's


class Runner:
    def __init__(self, options: RunnerOptions, kernels: Kernels) -> None:
        self.kernels, self.slots, device = kernels, options.slots, kernels.device
        self.on_gpu, file = device.type == "cuda", open_model(Path(options.model))
        if kernels.reads_file_layout:  # the CPU has no slots
            options = replace(options, expert_share=None)
        meter = Meter(file, options.vram, device) if self.on_gpu else None
        self.model = model = load_model(file, kernels)
        max_rows = max(GPU_ROWS if self.on_gpu else CPU_ROWS, power_of_two(self.slots))
        self.sequences = sequences.allocate(self.slots, model.vocab, device)
        self.inputs = Inputs(self.slots, max_rows, model.trained_context, device)
        self.logprobs: list[int | None] = [None] * self.slots
        self.recordings: dict[Shape, Callable[[], tuple[Tensor, Tensor]]] = {}
        self.offload: Offload | None = None

        vram, max_rows = meter.measure(self.working_bytes, max_rows) if meter else (None, max_rows)
        needs = Needs(*state_bytes(model.states), total_bytes(find_pools(model.experts)), model.trained_context)
        plan = make_plan(options, needs, vram)
        log.info("%s", describe(plan, options, needs, vram))
        self.ready = Ready(
            device=torch.cuda.get_device_name(device) if self.on_gpu else "cpu",
            vocab=model.vocab,
            trained_context=model.trained_context,
            context=min(model.trained_context, options.context or plan.pages * PAGE_TOKENS),
            slots=self.slots,
            page_tokens=PAGE_TOKENS,
            pages=plan.pages,
            max_rows=max(max_rows, power_of_two(self.slots)),
            recurrent=needs.slot > 0,
            checkpoints=plan.checkpoints,
            spare_pages=plan.spare_pages,
        )
        if not options.plan_only:
            self.place_experts(options, file, plan)
            self.memory = StateMemory(model.states, plan, self.slots, device)
            for tensor in file.tensors.values():
                drop_pages(tensor.data)

    def working_bytes(self, rows: int) -> int:
        """Of the largest step, tried on stand-ins for the state and the experts."""
        device = self.kernels.device
        StateMemory(self.model.states, Plan(pages=1), 1, device)
        for pool in find_pools(self.model.experts):
            for layer in (self.model.experts[index] for index in pool.layers):
                byte = torch.empty(1, dtype=torch.uint8, device=device)
                layer.settle(self.kernels, [byte.expand(layer.count, *shape) for shape in pool.shapes])
        spans = power_of_two(self.slots)
        shape = Shape(rows, spans, spans, spans - 1, min(rows, 8 * spans) - 1, rows)
        return cast("GpuKernels", self.kernels).working_bytes(partial(self.forward, shape))

    def place_experts(self, options: RunnerOptions, file: ModelFile, plan: Plan) -> None:
        layers, stored = self.model.experts, [tensor for layer in self.model.experts for tensor in layer.stored]
        spare = SPARE_RAM + (options.cache_ram << 20 if plan.checkpoints or plan.spare_pages else 0)
        if plan.expert_share is not None:
            from strata.runner.offload import Offload

            arena, gpu = Arena(stored, self.on_gpu, spare), cast("GpuKernels", self.kernels)
            self.offload = Offload(options, file, layers, gpu, arena, plan.expert_share, self.ready.max_rows)
            if self.offload.hybrid.streams:  # a chunk of any size then brings nearly all experts over
                self.ready = replace(self.ready, least_rows=self.ready.max_rows)
            return
        if self.kernels.reads_file_layout:
            stacks = iter(Arena(stored, False, spare).tensors)
        else:
            stacks = (self.kernels.place(tensor)[0].data for tensor in stored)
        for layer in layers:
            layer.settle(self.kernels, list(islice(stacks, len(layer.stored))))

    def warm_up(self) -> None:
        """Compiles, loads and records all that a step can need, on padding rows, so that no request waits for it."""
        if not self.on_gpu:
            return
        sizes = [1 << bits for bits in reversed(range(self.ready.max_rows.bit_length()))]
        choices = [self.choose_shape(Shape(rows, 2, 1, 1, 1, rows - 1)) for rows in sizes]

        def all_shapes() -> None:
            for shape, _ in choices:
                self.forward(shape)

        self.kernels.compile(partial(self.offload.in_every_mode, all_shapes) if self.offload else all_shapes)
        if self.offload:
            self.offload.tune(self.time_step, self.recordings.clear, min(self.ready.max_rows, self.ready.context))
        for shape, recorded in [*choices, choices[0]]:  # the largest again, as recording empties torch's cache
            self.run([], shape, recorded, [1]).tokens()
        if self.offload:
            self.offload.hybrid.fill(self.offload.counts)

    def time_step(self, rows: int, seed: int) -> float:
        """On random tokens, in a slot and pages that no sequence has yet."""
        tokens = random.Random(seed).choices(range(self.ready.vocab), k=rows)
        span = Span(0, 0, rows, tokens, True, list(range(-(-rows // PAGE_TOKENS))))
        began = time.perf_counter()
        self.launch(Step([Admission(0, Sampling(), [], [], [])], [], [span])).tokens()
        return time.perf_counter() - began

    def choose_shape(self, exact: Shape) -> tuple[Shape, bool]:
        """The shape to run, and whether as a recording. Padding is nearly free on a GPU, but not on the CPU."""
        if not self.on_gpu:
            return exact, self.kernels.reads_file_layout and exact.rows == exact.outputs <= CPU_RECORDED_ROWS
        if exact.rows <= max(GPU_RECORDED_ROWS, power_of_two(self.slots)):
            return Shape.padded(power_of_two(exact.rows), self.slots), True
        return exact._replace(outputs=power_of_two(max(1, exact.outputs))), False

    def forward(self, shape: Shape) -> tuple[Tensor, Tensor]:
        batch = self.inputs.batch(shape)
        self.kernels.feed(batch, self.sequences)
        logits = self.model(batch)
        return logits, self.kernels.sample(logits, batch, self.sequences)

    def run(self, spans: list[Span], shape: Shape, recorded: bool, logprobs: list[int | None]) -> Outputs:
        self.inputs.write(spans, shape)
        if recorded and shape not in self.recordings:
            self.recordings[shape] = self.kernels.record(partial(self.forward, shape))
        if self.offload:
            self.offload.hybrid.begin_step()
        logits, drawn = self.recordings[shape]() if recorded else self.forward(shape)
        return Outputs(logits, drawn, logprobs, self.offload.hybrid.end_step if self.offload else lambda: None)

    def launch(self, step: Step) -> Outputs:
        """On a GPU, returns while the step is still running."""
        for admission in step.admissions:
            sequences.admit(self.sequences, admission)
            self.inputs.page_counts[admission.slot] = 0
            self.logprobs[admission.slot] = admission.sampling.logprobs
        for copy in step.copies:
            self.memory.apply(copy)
        logprobs = [self.logprobs[span.slot] for span in step.spans if span.sample]
        return self.run(step.spans, *self.choose_shape(Shape.exact(step.spans)), logprobs)

    def save(self, closing: bool = False) -> None:
        if self.offload:
            self.offload.save(closing)

"""Runs Steps on one device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from strata.kernels.interface import PAGE_TOKENS, Kernels
from strata.messages import Ready, RunnerOptions, Step
from strata.models import load_model
from strata.runner import sequences
from strata.runner.inputs import Inputs, Shape, power_of_two
from strata.runner.memory import StateMemory
from strata.runner.outputs import Outputs
from strata.weights.reader import open_model

GPU_ROWS, CPU_ROWS = 4096, 512  # of one step
GPU_RECORDED_ROWS, CPU_RECORDED_ROWS = 64, 16


class Runner:
    def __init__(self, options: RunnerOptions, kernels: Kernels) -> None:
        self.kernels, self.slots, device = kernels, options.slots, kernels.device
        self.model = model = load_model(open_model(Path(options.model)), kernels)
        self.on_gpu = device.type == "cuda"
        self.sequences = sequences.allocate(self.slots, model.vocab, device)
        torch.cuda.empty_cache()
        self.memory = StateMemory(model.states, options, model.trained_context, device)
        plan, max_rows = self.memory.plan, max(GPU_ROWS if self.on_gpu else CPU_ROWS, power_of_two(self.slots))
        self.inputs = Inputs(self.slots, max_rows, model.trained_context, device)
        self.logprobs: list[int | None] = [None] * self.slots
        self.recordings: dict[Shape, Callable[[], tuple[Tensor, Tensor]]] = {}
        self.ready = Ready(
            device=torch.cuda.get_device_name(device) if self.on_gpu else "cpu",
            vocab=model.vocab,
            trained_context=model.trained_context,
            context=min(model.trained_context, options.context or plan.pages * PAGE_TOKENS),
            slots=self.slots,
            page_tokens=PAGE_TOKENS,
            pages=plan.pages,
            max_rows=max_rows,
            recurrent=self.memory.recurrent,
            checkpoints=plan.checkpoints,
            spare_pages=plan.spare_pages,
        )

    def warm_up(self) -> None:
        """Compiles, loads and records all that a step can need, on padding rows, so that no request waits for it."""
        if not self.on_gpu:
            return
        sizes = [1 << bits for bits in reversed(range(self.ready.max_rows.bit_length()))]
        choices = [self.choose_shape(Shape(rows, 2, 1, 1, 1, rows - 1)) for rows in sizes]
        self.kernels.compile(lambda: [self.forward(shape) for shape, _ in choices])
        for shape, recorded in choices:
            self.inputs.write([], shape)
            Outputs(*self.execute(shape, recorded), [1]).tokens()
        self.inputs.write([], choices[0][0])
        Outputs(*self.forward(choices[0][0]), []).tokens()  # recording emptied torch's cache of buffers

    def choose_shape(self, exact: Shape) -> tuple[Shape, bool]:
        """The shape to run, and whether as a recording. Padding is nearly free on a GPU, but not on the CPU."""
        if not self.on_gpu:
            return exact, exact.rows == exact.outputs <= CPU_RECORDED_ROWS
        if exact.rows <= max(GPU_RECORDED_ROWS, self.slots):
            return Shape.padded(power_of_two(exact.rows), self.slots), True
        return exact._replace(outputs=power_of_two(max(1, exact.outputs))), False

    def forward(self, shape: Shape) -> tuple[Tensor, Tensor]:
        batch = self.inputs.batch(shape)
        self.kernels.feed(batch, self.sequences)
        logits = self.model(batch)
        return logits, self.kernels.sample(logits, batch, self.sequences)

    def execute(self, shape: Shape, recorded: bool) -> tuple[Tensor, Tensor]:
        if not recorded:
            return self.forward(shape)
        if shape not in self.recordings:
            self.recordings[shape] = self.kernels.record(partial(self.forward, shape))
        return self.recordings[shape]()

    def launch(self, step: Step) -> Outputs:
        """On a GPU, returns while the step is still running."""
        for admission in step.admissions:
            sequences.admit(self.sequences, admission)
            self.inputs.page_counts[admission.slot] = 0
            self.logprobs[admission.slot] = admission.sampling.logprobs
        for copy in step.copies:
            self.memory.apply(copy)
        shape, recorded = self.choose_shape(Shape.exact(step.spans))
        self.inputs.write(step.spans, shape)
        return Outputs(*self.execute(shape, recorded), [self.logprobs[span.slot] for span in step.spans if span.sample])

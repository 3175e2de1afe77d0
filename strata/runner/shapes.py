"""The sizes in which steps run. A GPU pads small steps to a few shapes, each recorded once."""

from itertools import product

from strata.kernels.interface import WINDOW, Kernels
from strata.messages import MAX_DRAFTS, RunnerOptions
from strata.runner.inputs import Shape, power_of_two

GPU_ROWS, CPU_ROWS = 4096, 512  # of one step
GPU_RECORDED_ROWS, CPU_RECORDED_ROWS = 64, 32
AUTO_ROWS = 32  # beyond this many in a step, drafts seldom pay


class Shapes:
    def __init__(self, options: RunnerOptions, kernels: Kernels) -> None:
        self.slots, self.on_gpu, self.native = options.slots, kernels.device.type == "cuda", kernels.reads_file_layout
        self.drafts = MAX_DRAFTS if options.mtp is None else options.mtp
        rows = self.slots * (1 + self.drafts)
        self.window_rows = power_of_two(min(rows, max(self.slots, AUTO_ROWS)) if options.mtp is None else rows)
        self.recorded_rows = max(GPU_RECORDED_ROWS, self.window_rows)
        self.max_rows = max(GPU_ROWS if self.on_gpu else CPU_ROWS, self.window_rows)

    def choose(self, exact: Shape) -> tuple[Shape, bool]:
        """The shape to run, and whether as a recording. Padding is nearly free on a GPU, but not on the CPU."""
        if not self.on_gpu:
            return exact, self.native and exact.rows == exact.outputs <= CPU_RECORDED_ROWS
        if exact.rows <= (self.window_rows if exact.windows else self.recorded_rows):
            # One window alone is common enough to be spared the empty spans.
            slots = 1 if exact.windows and exact.spans == 1 and exact.rows <= WINDOW else self.slots
            return Shape.padded(power_of_two(exact.rows), slots, exact.windows), True
        return exact._replace(outputs=power_of_two(max(1, exact.outputs))), False

    def largest(self, rows: int) -> Shape:
        """The step of so many rows that needs the most memory."""
        spans = power_of_two(self.slots)
        return Shape(rows, spans, self.window_rows, spans - 1, min(rows, WINDOW * spans) - 1, rows, self.drafts > 0)

    def every(self, max_rows: int, windows: bool) -> list[tuple[Shape, bool]]:
        """All recordings, and enough other steps to need every kernel. The largest is first."""
        sizes = [1 << bits for bits in reversed(range(max_rows.bit_length()))]
        steps = (Shape(rows, 2, 1, 1, 1, rows - 1, windows and rows > 1) for rows in sizes)
        small = (Shape(rows, spans, 1, 1, 1, 1, each) for rows, spans, each in product(sizes, (1, 2), {False, windows}))
        recorded = (self.choose(shape) for shape in small if shape.rows > shape.windows)
        return list(dict.fromkeys([*map(self.choose, steps), *(each for each in recorded if each[1])]))

"""From a Step's spans to a Batch, at addresses that stay fixed for each shape."""

from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strata.kernels.interface import PAGE_TOKENS, WINDOW, Batch
from strata.messages import Admission, Placed, Span


class Shape(NamedTuple):
    """The sizes of a Batch, padding included."""

    rows: int
    spans: int
    outputs: int
    short_spans: int
    short_rows: int
    longest: int
    windows: bool = False

    @classmethod
    def exact(cls, spans: list[Span]) -> "Shape":
        counts, drafts = [span.count for span in spans], sum(span.drafts for span in spans)
        short = list(takewhile(lambda count: count <= WINDOW, counts))
        return cls(sum(counts), len(spans), len(spans) + drafts, len(short), sum(short), max(counts), drafts > 0)

    @classmethod
    def padded(cls, rows: int, slots: int, windows: bool = False) -> "Shape":
        """Holds any step of up to that many rows and spans."""
        spans = min(rows, power_of_two(slots))
        return cls(rows, spans, rows if windows else spans, spans, rows, rows, windows)

    def sections(self) -> list[slice]:
        """Of tokens, positions, slots, ranks, spans, outputs, draws and offsets in one buffer, aligned to 16 bytes."""
        sizes = [self.rows, self.rows, self.rows, self.rows, 2 * self.spans, self.outputs, self.outputs, 3 * self.rows]
        starts = accumulate((size + -size % 4 for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    @property
    def size(self) -> int:
        end = self.sections()[-1].stop
        return end + -end % 4


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def send(target: Tensor, values: np.ndarray | list[int] | list[float]) -> None:
    """Fills a tensor without waiting for the steps ahead. Torch keeps the staging memory until the copy has run."""
    staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    staged.numpy()[...] = values
    target.copy_(staged, non_blocking=True)


def lay_out(spans: list[Span], shape: Shape, rank: int = 0) -> np.ndarray:
    """`rank` is for the rows outside windows.

    The outputs are the draws, then the last row of each span that draws nothing: a NaN in its state would show there.
    """
    tokens, positions, slots, ranks, bounds, draws, probes = [], [], [], [], [], [], []  # type: ignore[var-annotated]
    for span in spans:
        bounds += (len(tokens), span.count)
        tokens += span.tokens or [-1] * span.count
        positions += range(span.start, span.start + span.count)
        slots += [span.slot] * span.count
        ranks += range(1, span.count + 1) if span.drafts else [rank] * span.count
        if span.sample:
            draws += range(len(tokens) - 1 - span.drafts, len(tokens))
        else:
            probes.append(len(tokens) - 1)
    sections, values = shape.sections(), np.zeros(shape.size, np.int32)
    values[sections[2]] = values[sections[5]] = values[sections[6]] = -1
    for section, numbers in zip(
        sections, (tokens, positions, slots, ranks, bounds, draws + probes, draws), strict=False
    ):
        values[section.start : section.start + len(numbers)] = numbers
    return values


def grid_offsets(pictures: list[Placed]) -> np.ndarray:
    """M-RoPE's offsets, up to the row after the last picture. All later rows have that row's.

    A picture's rows share one time, and count height and width from there. It advances the position by its longer side.
    """
    offsets, shift, end = np.zeros((pictures[-1].end + 1, 3), np.int32), 0, 0
    for each in pictures:
        offsets[end : each.start], end = shift, each.end
        grid = np.indices((1, each.rows, each.columns)).reshape(3, -1).T
        offsets[each.start : end] = shift + grid - np.arange(len(grid))[:, None]
        shift += max(each.rows, each.columns) - len(grid)
    offsets[end] = shift
    return offsets


class Inputs:
    def __init__(
        self, slots: int, max_rows: int, longest_sequence: int, device: torch.device, grid_positions: bool = False
    ) -> None:
        self.buffer = torch.zeros(Shape.padded(max_rows, slots, True).size, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(slots, -(-longest_sequence // PAGE_TOKENS), dtype=torch.int32, device=device)
        self.page_counts = [0] * slots
        self.grid_positions = grid_positions
        self.offsets: dict[int, np.ndarray] = {}  # of the slots that have any

    def admit(self, admission: Admission) -> None:
        self.page_counts[admission.slot] = 0
        self.offsets.pop(admission.slot, None)
        if self.grid_positions and admission.pictures:
            self.offsets[admission.slot] = grid_offsets(admission.pictures)

    def batch(self, shape: Shape, buffer: Tensor | None = None) -> Batch:
        buffer = self.buffer if buffer is None else buffer
        *rows, spans, outputs, _, offsets = (buffer[section] for section in shape.sections())
        hints = shape.short_spans, shape.short_rows, shape.longest, shape.windows
        grid = offsets.view(-1, 3) if self.grid_positions else None
        return Batch(*rows, spans.view(-1, 2), outputs, self.page_table, *hints, grid)  # type: ignore[call-arg, arg-type]

    def draws(self, shape: Shape) -> Tensor:
        """The batch's outputs, with padding for those that are not to be sampled."""
        return self.buffer[shape.sections()[6]]

    def lay_out(self, spans: list[Span], shape: Shape, rank: int = 0) -> np.ndarray:
        """With offsets. A span without tokens lies past the prompt, though only the device knows where."""
        values, row = lay_out(spans, shape, rank), 0
        for span in spans if self.offsets else ():
            if (known := self.offsets.get(span.slot)) is not None:
                rows = range(span.start, span.start + span.count) if span.tokens else len(known)
                values[shape.sections()[-1]].reshape(-1, 3)[row : row + span.count] = known.take(rows, 0, mode="clip")
            row += span.count
        return values

    def write(self, spans: list[Span], shape: Shape) -> None:
        for span in spans:
            if span.new_pages:
                held = self.page_counts[span.slot]
                self.page_counts[span.slot] += len(span.new_pages)
                send(self.page_table[span.slot, held : self.page_counts[span.slot]], span.new_pages)
        values = self.lay_out(spans, shape)
        send(self.buffer[: len(values)], values)

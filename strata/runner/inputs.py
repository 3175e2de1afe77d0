"""From a Step's spans to a Batch, at addresses that stay fixed for each shape."""

from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strata.kernels.interface import PAGE_TOKENS, Batch
from strata.messages import Span

SHORT_SPAN = 8


class Shape(NamedTuple):
    """The sizes of a Batch, padding included."""

    rows: int
    spans: int
    outputs: int
    short_spans: int
    short_rows: int
    longest: int

    @classmethod
    def exact(cls, spans: list[Span]) -> "Shape":
        counts = [span.count for span in spans]
        short = list(takewhile(lambda count: count <= SHORT_SPAN, counts))
        return cls(sum(counts), len(spans), sum(span.sample for span in spans), len(short), sum(short), max(counts))

    @classmethod
    def padded(cls, rows: int, slots: int) -> "Shape":
        """Holds any step of up to that many rows."""
        spans = min(rows, power_of_two(slots))
        return cls(rows, spans, spans, spans, rows, rows)

    def sections(self) -> list[slice]:
        """Of tokens, positions, slots, spans and outputs in one buffer, each aligned to 16 bytes."""
        sizes = [self.rows, self.rows, self.rows, 2 * self.spans, self.outputs]
        starts = accumulate((size + -size % 4 for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def send(target: Tensor, values: np.ndarray | list[int] | list[float]) -> None:
    """Fills a tensor without waiting for the steps ahead. Torch keeps the staging memory until the copy has run."""
    staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    staged.numpy()[...] = values
    target.copy_(staged, non_blocking=True)


class Inputs:
    def __init__(self, slots: int, max_rows: int, longest_sequence: int, device: torch.device) -> None:
        self.buffer = torch.zeros(Shape.padded(max_rows, slots).sections()[-1].stop, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(slots, -(-longest_sequence // PAGE_TOKENS), dtype=torch.int32, device=device)
        self.page_counts = [0] * slots

    def batch(self, shape: Shape) -> Batch:
        tokens, positions, slots, spans, outputs = (self.buffer[section] for section in shape.sections())
        hints = shape.short_spans, shape.short_rows, shape.longest
        return Batch(tokens, positions, slots, spans.view(-1, 2), outputs, self.page_table, *hints)

    def write(self, spans: list[Span], shape: Shape) -> None:
        tokens, positions, slots, bounds, outputs = [], [], [], [], []  # type: ignore[var-annotated]
        for span in spans:
            bounds += (len(tokens), span.count)
            tokens += span.tokens or (-1,)
            positions += range(span.start, span.start + span.count)
            slots += [span.slot] * span.count
            if span.sample:
                outputs.append(len(tokens) - 1)
            if span.new_pages:
                held = self.page_counts[span.slot]
                self.page_counts[span.slot] += len(span.new_pages)
                send(self.page_table[span.slot, held : self.page_counts[span.slot]], span.new_pages)
        sections = shape.sections()
        values = np.zeros(sections[-1].stop, np.int32)
        values[sections[2]] = values[sections[4]] = -1
        for section, numbers in zip(sections, (tokens, positions, slots, bounds, outputs), strict=True):
            values[section.start : section.start + len(numbers)] = numbers
        send(self.buffer[: len(values)], values)

"""Turns a Step's spans into a Batch, at addresses that stay fixed for each shape."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strata.kernels.types import MAX_VERIFY_ROWS, PAGE_TOKENS, Batch
from strata.messages import Admission, ImagePlacement, Span

ALIGNED_WORDS = 4  # Each field starts on 16 bytes, since Triton compiles a kernel anew for another alignment.
MROPE_AXES = 3


class Shape(NamedTuple):
    """The sizes of a Batch, padding included."""

    rows: int
    spans: int
    outputs: int
    short_spans: int
    short_rows: int
    max_span_rows: int
    verifies: bool = False

    @classmethod
    def exact(cls, spans: list[Span]) -> "Shape":
        counts = [span.count for span in spans]
        num_drafts = sum(span.num_drafts for span in spans)
        short_counts = list(takewhile(lambda count: count <= MAX_VERIFY_ROWS, counts))
        return cls(
            rows=sum(counts),
            spans=len(spans),
            outputs=len(spans) + num_drafts,
            short_spans=len(short_counts),
            short_rows=sum(short_counts),
            max_span_rows=max(counts),
            verifies=num_drafts > 0,
        )

    @classmethod
    def padded(cls, rows: int, slots: int, verifies: bool = False) -> "Shape":
        """Return a shape that holds any step of up to so many rows and sequences."""
        spans = min(rows, power_of_two(slots))
        return cls(
            rows=rows,
            spans=spans,
            outputs=rows if verifies else spans,
            short_spans=spans,
            short_rows=rows,
            max_span_rows=rows,
            verifies=verifies,
        )

    @classmethod
    def one_chunk(cls, rows: int) -> "Shape":
        """Return a shape that holds one prefill chunk of up to so many rows, which is no short span."""
        return cls(rows=rows, spans=1, outputs=1, short_spans=0, short_rows=0, max_span_rows=rows)


class Layout(NamedTuple):
    """Where the fields of a Batch lie in one int32 buffer, which reaches the device in one copy."""

    tokens: slice
    positions: slice
    seq_slots: slice
    verify_ranks: slice
    spans: slice
    output_rows: slice
    sampled_rows: slice
    mrope_offsets: slice

    @property
    def size(self) -> int:
        return _aligned(self.mrope_offsets.stop)


@lru_cache
def layout_of(shape: Shape) -> Layout:
    rows = shape.rows
    sizes = [rows, rows, rows, rows, 2 * shape.spans, shape.outputs, shape.outputs, MROPE_AXES * rows]
    starts = accumulate(map(_aligned, sizes), initial=0)
    return Layout(*(slice(start, start + size) for start, size in zip(starts, sizes, strict=False)))


def _aligned(words: int) -> int:
    return words + -words % ALIGNED_WORDS


def power_of_two(count: int) -> int:
    """Round up to a power of two."""
    return 1 << (count - 1).bit_length()


def send(target: Tensor, values: np.ndarray | list[int] | list[float]) -> None:
    """Fill a tensor without waiting for the steps ahead. Torch keeps the staging memory until the copy has run."""
    staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    staged.numpy()[...] = values
    target.copy_(staged, non_blocking=True)


def pack_spans(spans: list[Span], shape: Shape, verify_rank: int = 0) -> np.ndarray:
    """Return the buffer for these spans, without M-RoPE's offsets. `verify_rank` goes to rows outside verify spans.

    The output rows are those that are sampled, and then the last row of each span that samples nothing. A NaN in such
    a span's state shows in that row's logits.
    """
    tokens: list[int] = []
    positions: list[int] = []
    seq_slots: list[int] = []
    verify_ranks: list[int] = []
    span_bounds: list[int] = []
    sampled_rows: list[int] = []
    probed_rows: list[int] = []
    for span in spans:
        span_bounds += [len(tokens), span.count]
        tokens += span.tokens or [-1] * span.count
        positions += range(span.start, span.start + span.count)
        seq_slots += [span.seq_slot] * span.count
        verify_ranks += range(1, span.count + 1) if span.num_drafts else [verify_rank] * span.count
        last_row = len(tokens) - 1
        if span.sample:
            sampled_rows += range(last_row - span.num_drafts, last_row + 1)
        else:
            probed_rows.append(last_row)

    layout = layout_of(shape)
    buffer = np.zeros(layout.size, np.int32)

    def fill(field: slice, numbers: list[int], padding: int = 0) -> None:
        end = field.start + len(numbers)
        buffer[field.start : end] = numbers
        buffer[end : field.stop] = padding

    fill(layout.tokens, tokens)
    fill(layout.positions, positions)
    fill(layout.seq_slots, seq_slots, padding=-1)
    fill(layout.verify_ranks, verify_ranks)
    fill(layout.spans, span_bounds)
    fill(layout.output_rows, sampled_rows + probed_rows, padding=-1)
    fill(layout.sampled_rows, sampled_rows, padding=-1)
    return buffer


def mrope_offsets(images: list[ImagePlacement]) -> np.ndarray:
    """Return what M-RoPE adds to each position, up to the row after the last image. All later rows have that row's.

    An image's rows share one time, and count height and width from there. It advances the position by its longer side.
    """
    offsets = np.zeros((images[-1].end + 1, MROPE_AXES), np.int32)
    shift = 0
    text_start = 0
    for image in images:
        offsets[text_start : image.start] = shift
        grid = np.indices((1, image.rows, image.columns)).reshape(MROPE_AXES, -1).T
        offsets[image.start : image.end] = shift + grid - np.arange(len(grid))[:, None]
        shift += max(image.rows, image.columns) - len(grid)
        text_start = image.end
    offsets[text_start] = shift
    return offsets


class Inputs:
    """The device's buffer for the current step, and the page table of every sequence slot."""

    def __init__(self, slots: int, max_rows: int, max_position: int, device: torch.device, mrope: bool = False) -> None:
        largest = layout_of(Shape.padded(max_rows, slots, verifies=True))
        self.buffer = torch.zeros(largest.size, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(slots, -(-max_position // PAGE_TOKENS), dtype=torch.int32, device=device)
        self.page_counts = [0] * slots
        self.mrope = mrope
        self.offsets: dict[int, np.ndarray] = {}  # M-RoPE's, for the sequence slots that have images.

    def admit(self, admission: Admission) -> None:
        self.page_counts[admission.seq_slot] = 0
        self.offsets.pop(admission.seq_slot, None)
        if self.mrope and admission.images:
            self.offsets[admission.seq_slot] = mrope_offsets(admission.images)

    def batch(self, shape: Shape, buffer: Tensor | None = None) -> Batch:
        """Return views of the step's buffer, or of another one."""
        buffer = self.buffer if buffer is None else buffer
        layout = layout_of(shape)
        return Batch(
            tokens=buffer[layout.tokens],
            positions=buffer[layout.positions],
            seq_slots=buffer[layout.seq_slots],
            verify_ranks=buffer[layout.verify_ranks],
            spans=buffer[layout.spans].view(-1, 2),
            output_rows=buffer[layout.output_rows],
            page_table=self.page_table,
            short_spans=shape.short_spans,
            short_rows=shape.short_rows,
            max_span_rows=shape.max_span_rows,
            verifies=shape.verifies,
            mrope_offsets=buffer[layout.mrope_offsets].view(-1, MROPE_AXES) if self.mrope else None,
        )

    def sampled_rows(self, shape: Shape) -> Tensor:
        """Return the batch's output rows, with padding for those that are not to be sampled."""
        return self.buffer[layout_of(shape).sampled_rows]

    def pack(self, spans: list[Span], shape: Shape, verify_rank: int = 0) -> np.ndarray:
        """Return the buffer for these spans."""
        buffer = pack_spans(spans, shape, verify_rank)
        if self.offsets:
            self._write_offsets(spans, buffer[layout_of(shape).mrope_offsets].reshape(-1, MROPE_AXES))
        return buffer

    def _write_offsets(self, spans: list[Span], target: np.ndarray) -> None:
        row = 0
        for span in spans:
            offsets = self.offsets.get(span.seq_slot)
            if offsets is not None:
                # A span without tokens lies past the prompt, though only the device knows where.
                positions = range(span.start, span.start + span.count) if span.tokens else len(offsets)
                target[row : row + span.count] = offsets.take(positions, 0, mode="clip")
            row += span.count

    def write(self, spans: list[Span], shape: Shape, page_rows: Sequence[int]) -> None:
        """Send the spans and their new pages to the device. `page_rows` has the place of each page in its memory."""
        self._write_pages(spans, page_rows)
        buffer = self.pack(spans, shape)
        send(self.buffer[: len(buffer)], buffer)

    def write_apart(self, spans: list[Span], shape: Shape, page_rows: Sequence[int]) -> Batch:
        """Do as `write` does, but into a buffer of the batch's own, which later steps leave alone."""
        self._write_pages(spans, page_rows)
        buffer = self.buffer.new_empty(layout_of(shape).size)
        send(buffer, self.pack(spans, shape))
        return self.batch(shape, buffer)

    def _write_pages(self, spans: list[Span], page_rows: Sequence[int]) -> None:
        for span in spans:
            if span.new_pages:
                start = self.page_counts[span.seq_slot]
                end = start + len(span.new_pages)
                send(self.page_table[span.seq_slot, start:end], [page_rows[page] for page in span.new_pages])
                self.page_counts[span.seq_slot] = end

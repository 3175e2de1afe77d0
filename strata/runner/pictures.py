"""Encodes pictures a few stages at a time, and hands a step the rows that stand for them."""

from math import isqrt

import torch
from torch import Tensor

from strata.messages import Admission, Encoding, Picture, Placed, Span
from strata.vision import Encoder

KEPT_PICTURES = 2  # of the largest size


class Pictures:
    def __init__(self, encoder: Encoder, width: int) -> None:
        self.encoder, self.capacity = encoder, KEPT_PICTURES * encoder.most_tokens
        self.planned_bytes = encoder.working_bytes() + self.capacity * width * torch.float32.itemsize
        self.encoded: dict[int, Tensor] = {}
        self.placed: dict[int, list[Placed]] = {}  # by slot

    def warm_up(self) -> None:
        """Loads the libraries' kernels, which would otherwise hold up the streams at the first picture."""
        side = min(16, isqrt(self.encoder.most_tokens))
        list(self.encoder.encode(Picture(0, 1, 1, bytes(3), side, side)))

    def admit(self, admission: Admission) -> None:
        self.placed[admission.slot] = admission.pictures

    def advance(self, encoding: Encoding) -> None:
        if encoding.picture:
            self.key, self.work = encoding.picture.key, self.encoder.encode(encoding.picture)
        for key in encoding.forget:
            del self.encoded[key]
        try:
            for _ in range(encoding.stages):
                next(self.work)
        except StopIteration as done:
            self.encoded[self.key] = done.value

    def rows(self, spans: list[Span]) -> tuple[tuple[int, Tensor], ...]:
        """For `Batch.pictures`."""
        pieces, row = [], 0
        for span in spans:
            for placed in self.placed[span.slot] if span.tokens else ():
                start, end = max(placed.start, span.start), min(placed.end, span.start + span.count)
                if start < end:
                    rows = self.encoded[placed.key][start - placed.start : end - placed.start]
                    pieces.append((row + start - span.start, rows))
            row += span.count
        return tuple(pieces)

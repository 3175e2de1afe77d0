"""The pinned memory through which the GPU and the dispatcher's thread talk, inside a step and without Python.

The GPU fills a request and then writes its number, counting from 1, to `asked`. The dispatcher writes that number to
`planned` once the plan is ready, and for ROUTE to `done` once `out` is. One request is open at a time, and one that
leaves the CPU no routes is over with its plan. The GPU reads across PCIe, so a plan is as short as it can be.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

# A request is (ROUTE, layer, rows, what `predicted` is for) or (STREAM, layer, first expert, one past the last).
# STREAM_ROUTED is like STREAM, but uploads only the experts whose entry in `ids` is not 0.
ROUTE = 0
STREAM = 1
STREAM_ROUTED = 2
REQUEST_WORDS = 4

NO_PREDICTION = 0
PREDICTED_FOR_UPLOADS = 1  # The predicted experts are prefetched into VRAM, and read from the file if need be.
PREDICTED_FOR_READS = 2  # They are only read from the file.

# An entry of `slots` is an expert slot, perhaps with the bit UPLOAD, or one of the negative values.
UPLOAD = 1 << 30  # The expert is not there yet, so the GPU copies it in before using it.
ELSEWHERE = -1  # The CPU computes it, or no row uses it.
LATER = -2  # It is outside the range of a STREAM request, or not routed.

FAILED = -1  # As `progress`, this says that no answer will come.

FLOAT_FIELDS = ("weights", "x", "out")
MIN_WORDS = 64  # This gives each field cache lines of its own.


class Upload(NamedTuple):
    """A list of uploads is their count, and then the words of each."""

    expert: int
    source: int  # Its slot in pinned memory.
    slot: int  # Its expert slot.


def list_words(num_uploads: int) -> int:
    """Return the room for a list of so many uploads. The GPU reads MIN_WORDS before it knows the count."""
    return max(MIN_WORDS, 1 + len(Upload._fields) * num_uploads)


@dataclass(frozen=True)
class Mailbox:
    """The tensors are flat, int32 unless they are among FLOAT_FIELDS, and long enough for any layer."""

    asked: Tensor
    request: Tensor
    ids: Tensor  # (rows, top_k) of the layer, where -1 is no expert.
    weights: Tensor  # (rows, top_k)
    predicted: Tensor  # (rows, top_k) of the next layer: what its router makes of this layer's input, best first.
    x: Tensor  # (rows, hidden_size)

    planned: Tensor
    slots: Tensor  # An entry for each expert of the layer.
    uploads: Tensor  # This lists those that have UPLOAD.
    prefetches: Tensor  # This lists the next layer's experts that are to be uploaded ahead of time.
    cpu_routes: Tensor  # So many routes went ELSEWHERE.

    done: Tensor
    late: Tensor  # The GPU notes here whether it had to wait for the last `done`.
    out: Tensor  # (rows, hidden_size): the weighted sum over the routes that went ELSEWHERE, if any did.

    progress: Tensor  # It changes while the dispatcher waits for the file and bytes arrive, so the GPU goes on waiting.

    @classmethod
    def allocate(cls, rows: int, top_k: int, hidden_size: int, num_experts: int, pinned: bool) -> "Mailbox":
        """Each argument is the largest of any layer or request."""
        table_size = 2 * num_experts  # The GPU reads up to the next power of two.
        sizes = {
            "ids": max(rows * top_k, table_size),
            "weights": rows * top_k,
            "predicted": rows * top_k,
            "x": rows * hidden_size,
            "out": rows * hidden_size,
            "slots": table_size,
            "uploads": list_words(num_experts),
            "prefetches": list_words(num_experts),
        }

        def zeros(name: str) -> Tensor:
            dtype = torch.float32 if name in FLOAT_FIELDS else torch.int32
            return torch.zeros(max(MIN_WORDS, sizes.get(name, 0)), dtype=dtype, pin_memory=pinned)

        return cls(*(zeros(field.name) for field in fields(cls)))

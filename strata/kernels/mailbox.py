"""The pinned memory through which the GPU and the dispatcher's thread talk, inside a step and without Python.

The GPU fills a request and then writes its number, counting from 1, to `asked`. The dispatcher writes that number to
`planned` once `slots` and `early` are ready, and for ROUTE to `done` once `out` is. One request is open at a time.
"""

from dataclasses import dataclass

from torch import Tensor

# Requests: (ROUTE, layer, rows, guesses) or (STREAM, layer, first expert, one past the last).
# STREAM_ROUTED is like STREAM, but uploads only the experts whose entry in `ids` is not 0.
ROUTE, STREAM, STREAM_ROUTED = 0, 1, 2

# An entry of `slots` is a slot, perhaps with the bit UPLOAD, or one of the negative values.
UPLOAD = 1 << 30  # the expert is not there yet: the GPU copies it in before using it
ELSEWHERE = -1  # the CPU computes it, or no row uses it
LATER = -2  # outside the range of a STREAM request, or not routed


@dataclass(frozen=True)
class Mailbox:
    """Flat tensors, int32 unless said, each long enough for any layer and on cache lines of its own."""

    asked: Tensor
    request: Tensor
    ids: Tensor  # (rows, used) of the layer; -1 is no expert
    weights: Tensor  # float32, likewise
    guesses: Tensor  # (rows, used) of the next layer: what its router makes of this layer's input, best first
    x: Tensor  # float32 (rows, width)

    planned: Tensor
    slots: Tensor  # for each expert of the layer, in the layer's pool
    early: Tensor  # for each expert of the next layer: a slot with UPLOAD to fill ahead of time, or ELSEWHERE

    done: Tensor
    late: Tensor  # from the GPU: whether it had to wait for the last `done`
    out: Tensor  # float32 (rows, width): the weighted sum over the routes that went ELSEWHERE

"""Norming and turning whole heads that a program holds."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.gpu.quick import constant, next_power_of_2
from strata.kernels.interface import Heads


class Geometry(NamedTuple):
    """Heads, as kernels take them."""

    frequencies: Tensor | None
    axes: Tensor | None
    norms: Tensor | None
    eps: tl.constexpr
    scale: tl.constexpr
    queries: tl.constexpr
    size: tl.constexpr
    channels: tl.constexpr  # the size, padded
    pairs: tl.constexpr
    adjacent: tl.constexpr


def geometry(h: Heads) -> Geometry:
    sizes = (
        h.queries,
        h.size,
        max(16, next_power_of_2(h.size)),
        0 if h.frequencies is None else len(h.frequencies),
    )
    return Geometry(h.frequencies, h.axes, h.norms, *map(constant, (h.eps, h.scale, *sizes, h.adjacent_pairs)))


@triton.jit
def angles(pair: tl.tensor, turning: tl.tensor, position: tl.tensor, offsets: tl.tensor, H: tl.tuple) -> tl.tensor:
    """`offsets` are the row's own, or None."""
    if offsets is not None and H.axes is not None:
        position += tl.load(offsets + tl.load(H.axes + pair, turning, 0))
    return position * tl.load(H.frequencies + pair, turning, 0.0)


@triton.jit
def turn(x: tl.tensor, position: tl.tensor, offsets: tl.tensor, H: tl.tuple) -> tl.tensor:
    """(heads, H.channels)."""
    if H.adjacent:
        pair = tl.arange(0, H.channels // 2)[None, :]
        angle = angles(pair, pair < H.pairs, position, offsets, H)
        a, b = tl.split(tl.reshape(x, (x.shape[0], H.channels // 2, 2)))
        cos, sin = tl.cos(angle), tl.sin(angle)
        x = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)
    else:
        channel = tl.arange(0, H.channels)[None, :]
        angle, leading = angles(channel % H.pairs, channel < 2 * H.pairs, position, offsets, H), channel < H.pairs
        other = tl.gather(x, tl.broadcast_to(tl.where(leading, channel + H.pairs, channel - H.pairs), x.shape), 1)
        x = x * tl.cos(angle) + tl.where(leading, -other, other) * tl.sin(angle)
    return x


@triton.jit
def normed(x: tl.tensor, weight: tl.tensor, H: tl.tuple) -> tl.tensor:
    channel = tl.arange(0, H.channels)[None, :]
    shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / H.size + H.eps)
    return x * shrink * tl.load(weight + channel, channel < H.size, 0.0)


@triton.jit
def load_queries(row: tl.tensor, head: tl.tensor, position: tl.tensor, offsets: tl.tensor, H: tl.tuple) -> tl.tensor:
    """Normed and turned. Heads past the last are zeros."""
    channel = tl.arange(0, H.channels)[None, :]
    q = tl.load(row + head[:, None] * H.size + channel, (head < H.queries)[:, None] & (channel < H.size), 0.0)
    if H.norms is not None:
        q = normed(q, H.norms, H)
    return turn(q, position, offsets, H)

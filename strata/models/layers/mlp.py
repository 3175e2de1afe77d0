"""The dense feed-forward layer."""

import math

from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch
from strata.models.layers.decoder import Layer
from strata.models.loader import Loader


class Mlp(Layer):
    def __init__(
        self, load: Loader, prefix: str, width: int, activation: Activation, suffix: str = "", limit: float = math.inf
    ) -> None:
        gate, up, down = (f"{prefix}ffn_{name}{suffix}.weight" for name in ("gate", "up", "down"))
        inner = load.stored(up, None, width).shape[0]
        self.kernels, self.activation, self.limit = load.kernels, activation, limit
        self.first = load.matrix(width, dict.fromkeys((gate, up) if activation.gated else (up,), inner))
        self.down = load.matrix(inner, {down: width})

    def __call__(self, x: Activations, batch: Batch, gates: Tensor | None = None) -> tuple[Tensor, ...]:
        inner = self.kernels.activate(self.kernels.linear(x, self.first), self.activation, gates, self.limit)
        return (self.kernels.linear(inner, self.down),)

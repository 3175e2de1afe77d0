"""Routed experts. A family declares them and routes to them; where they live is decided here."""

from torch import Tensor

from strata.kernels.interface import Activation, Activations, ExpertWeights, Kernels
from strata.weights.stored import StoredTensor


class Experts:
    """All resident on the layer's device."""

    def __init__(
        self, kernels: Kernels, gate: StoredTensor | None, up: StoredTensor, down: StoredTensor, activation: Activation
    ) -> None:
        self.kernels = kernels
        placed_gate = None if gate is None else kernels.place(gate)[0]
        self.weights = ExpertWeights(placed_gate, kernels.place(up)[0], kernels.place(down)[0], activation)

    def __call__(self, x: Activations, ids: Tensor, weights: Tensor) -> Tensor:
        """(rows, parts, width), with the parts still to be added up."""
        return self.kernels.experts(x, ids, weights, self.weights)

"""The pre-norm residual stack."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from strata.kernels.interface import Activations, Batch, Sequences, Tentative
from strata.models.loader import Count, Loader
from strata.models.state import State


class Layer(ABC):
    states: tuple[State, ...] = ()

    @abstractmethod
    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        """What to add to the residual."""

    def tentative(self) -> list[Tentative]:
        """The state that windows leave for `commit` to advance."""
        return []


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Decoder:
    def __init__(self, load: Loader, layers: list[tuple[str, Layer]], eps: float, scales: Scales | None = None) -> None:
        """Each layer comes with the name of the norm before it."""
        width = load.config.get("embedding_length", Count)
        table = load.stored("token_embd.weight", None, width)
        self.kernels, self.eps, self.scales = load.kernels, eps, scales or Scales()
        self.vocab, self.trained_context = table.shape[0], load.config.get("context_length", Count)
        tied = not load.has("output.weight")
        self.head = load.matrix(width, {"token_embd.weight" if tied else "output.weight": self.vocab})
        self.embedding = self.head[0] if tied else load.kernels.place_table(table)
        self.layers = [(load.floats(norm, width), layer) for norm, layer in layers]
        self.final_norm = load.floats("output_norm.weight", width) * self.scales.logits
        self.width, self.experts = width, load.experts
        self.states = [state for _, layer in layers for state in layer.states]

    def __call__(self, batch: Batch) -> tuple[Tensor, Callable[[], Activations]]:
        """The logits of `batch.outputs`, and a function that gives the head's input for all rows."""
        kernels, scale = self.kernels, self.scales.residual
        residual = kernels.embed(self.embedding, batch.tokens, self.scales.embedding)
        for first, rows in batch.pictures:  # such a step is never recorded
            residual[first : first + len(rows)] = rows
        updates: tuple[Tensor, ...] = ()
        for norm, layer in self.layers:
            updates = layer(kernels.norm(residual, norm, self.eps, updates, scale), batch)
        hidden = partial(kernels.norm, residual, self.final_norm, self.eps, updates, scale)
        return kernels.linear(hidden(batch.outputs), self.head), hidden

    def commit(self, batch: Batch, sequences: Sequences) -> None:
        """Advances the state by the rows of each window that were accepted."""
        if layers := [each for _, layer in self.layers for each in layer.tentative()]:
            self.kernels.commit(layers, batch, sequences)

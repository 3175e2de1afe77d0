"""How a layer reads the residual, and how its output gets back in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from strata.kernels.interface import Activations, Batch, Kernels
from strata.models.loader import Count, Loader
from strata.models.state import State

MAX_STREAMS = 8


@dataclass
class Flow:
    """The residual, and the last layer's output, which the next read adds to it."""

    residual: Tensor  # (rows, width), or (rows, streams, width)
    updates: tuple[Tensor, ...] = ()
    shares: Tensor | None = None  # how several streams take the updates
    fetched: Callable[[], Tensor] | None = None  # table rows that are on their way to a later layer


class Connection(ABC):
    states: tuple[State, ...] = ()
    streams = 1

    def begin(self, flow: Flow, batch: Batch) -> None:  # noqa: B027
        """Before the first layer."""

    @abstractmethod
    def __call__(self, flow: Flow, batch: Batch, pick: Tensor | None = None) -> Activations:
        """A layer's input. With `pick`, only those rows, and the flow stays as it was."""

    def hidden(self, flow: Flow, x: Activations) -> Activations:
        """What an MTP block takes of the last connection, which gave x."""
        return x


@dataclass
class PreNorm(Connection):
    kernels: Kernels
    weight: Tensor
    eps: float
    scale: float = 1.0  # of the updates
    centred: bool = False

    def __call__(self, flow: Flow, batch: Batch, pick: Tensor | None = None) -> Activations:
        return self.kernels.norm(flow.residual, self.weight, self.eps, flow.updates, self.scale, pick, self.centred)


class HyperConnection(Connection):
    """The residual is several streams. Each layer learns how to read them as one, and how to write to them."""

    norm: Tensor  # (streams, width)
    together = False  # one RMS over all streams

    def __init__(self, load: Loader, eps: float) -> None:
        self.kernels, self.eps = load.kernels, eps
        self.width = load.config.get("embedding_length", Count)
        self.streams = load.count("hyper_connection.count", MAX_STREAMS)

    @abstractmethod
    def read(self, streams: Tensor, normed: Activations) -> tuple[Activations, Tensor]:
        """The layer's input, and the shares for its output."""

    def __call__(self, flow: Flow, batch: Batch, pick: Tensor | None = None) -> Activations:
        streams, normed = self.kernels.merge(
            flow.residual, self.norm, self.eps, self.together, flow.updates, flow.shares, pick
        )
        x, shares = self.read(streams, normed)
        if pick is None:
            flow.residual, flow.shares = streams, shares
        return x

    def hidden(self, flow: Flow, x: Activations) -> Activations:
        return Activations(flow.residual.flatten(1))

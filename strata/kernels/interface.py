"""The operations that models are written in. `reference.py` defines what each one computes.

Tensors are contiguous, and float32 or int32 unless said otherwise. No operation reads a tensor's values in Python,
so that a whole step can be recorded and replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import torch
from torch import Tensor

from strata.weights.stored import QuantType, StoredTensor

T = TypeVar("T")

PAGE_TOKENS = 64
CONVOLUTION_TAPS = 4


def padded_row(size: int) -> int:
    """The bytes that a row of weights takes on a GPU."""
    return size + -size % 16


@dataclass(frozen=True)
class Weight:
    """A matrix, or a stack of them, still quantised."""

    type: QuantType
    width: int  # inputs
    data: Tensor  # uint8 (..., outputs, bytes in a row), in the back end's layout

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]


@dataclass(frozen=True)
class Activations:
    """The input of a matrix product. A back end may attach the forms that its products read."""

    values: Tensor  # (rows, width)
    packed: tuple[Tensor, ...] = ()


class Activation(IntEnum):
    SWIGLU = 0  # silu(gate) * up
    RELU2 = 1  # max(up, 0)²
    IDENTITY = 2

    @property
    def gated(self) -> bool:
        return self is Activation.SWIGLU


@dataclass(frozen=True)
class ExpertWeights:
    gate: Weight | None  # (experts, inner, width); only with a gated activation
    up: Weight
    down: Weight  # (experts, width, inner)
    activation: Activation

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


@dataclass(frozen=True)
class Heads:
    """The geometry of one attention layer."""

    queries: int
    keys: int  # KV heads
    size: int
    scale: float
    frequencies: Tensor | None  # pair i of a head turns by position * frequencies[i]; later channels stay
    adjacent_pairs: bool = True  # pair i is channels (2i, 2i + 1), and otherwise (i, i + len(frequencies))
    norms: Tensor | None = None  # (2, size): weights of an RMS norm on each query, and each key, before they turn
    eps: float = 0.0
    gated: bool = False  # each query is followed by `size` more values, whose sigmoids scale its result


@dataclass(frozen=True)
class Routing:
    experts: int
    used: int
    sigmoid: bool = False  # an expert's score is the sigmoid of its logit, and otherwise its softmax
    bias: Tensor | None = None  # added to sigmoid scores for choosing, but not for weighting
    normalised: bool = True  # the chosen scores are divided by their sum; always so with softmax
    scale: float = 1.0


@dataclass(frozen=True)
class Recurrence:
    """Mamba-2 or gated DeltaNet: each head keeps a decaying sum of value-key outer products, and reads it by a query.

    A row of input is the gate (heads * value_size), the convolution's channels, and a step size for each head.
    Mamba-2's channels are values, keys, queries. DeltaNet's are queries, keys, values, and its row ends with a
    writing strength for each head.
    """

    delta_rule: bool
    heads: int
    groups: int  # of keys and queries. Mamba-2's head h uses group h // (heads / groups), DeltaNet's h % groups
    key_size: int
    value_size: int
    taps: Tensor  # (CONVOLUTION_TAPS, channels); the last is the current token's
    tap_bias: Tensor | None
    step_bias: Tensor  # (heads,)
    rates: Tensor  # (heads,), negative: a head decays by exp(rate * softplus(step + step_bias))
    skip: Tensor | None  # (heads,): Mamba-2 adds this much of a value to the output
    norm: Tensor  # (heads * value_size,). Mamba-2 gates, then norms each group; DeltaNet norms each head, then gates
    eps: float

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.key_size


@dataclass(frozen=True)
class Batch:
    """The rows of a step. A span's rows are consecutive; the rows of one span have rising positions."""

    tokens: Tensor  # (rows,); -1 until `feed` has put the slot's last sampled token there
    positions: Tensor  # (rows,)
    slots: Tensor  # (rows,); -1 marks padding, which must change no state
    spans: Tensor  # (spans, 2): first row and count; padding has the count 0
    outputs: Tensor  # (outputs,): the rows whose logits are wanted; -1 marks padding
    page_table: Tensor  # (slots, pages of the longest sequence)
    short_spans: int  # the first spans are short, and hold the first `short_rows` rows: a hint for choosing kernels
    short_rows: int
    longest: int  # no span has more rows


@dataclass(frozen=True)
class Sequences:
    """What the device remembers of the sequence in each slot, so that a step need not wait for the host."""

    tokens: Tensor  # (slots,): the last one sampled
    lengths: Tensor  # (slots,): that token's position
    ended: Tensor  # (slots,): 1 if that token is a stop token
    stop_tokens: Tensor  # (slots, any); unused places hold -1
    seeds: Tensor  # (slots,): the bits of an unsigned number
    top_k: Tensor  # (slots,); 0 is off
    settings: Tensor  # (slots, 6): temperature, top-p, min-p, then the repeat, presence and frequency penalties
    counts: Tensor  # (slots, vocab): twice a token's count in the reply, plus 1 if it is in the prompt
    bias: Tensor  # (slots, vocab)


class Kernels(ABC):
    device: torch.device
    reads_file_layout = True  # so a Weight may also be made from the file's bytes, without `place`

    @abstractmethod
    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        """Loads matrices that share an input. Neighbours of one type may be joined into one Weight."""

    def place_table(self, stored: StoredTensor) -> Weight:
        """Loads a matrix that only `embed` reads, a few rows at a time."""
        return self.place(stored)[0]

    def compile(self, steps: Callable[[], object]) -> None:  # noqa: B027
        """Readies the kernels that `steps` would run, without running them. Most back ends have nothing to do."""

    @abstractmethod
    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Notes the operations that `step` calls, without running them, and returns a function that runs them.

        That function returns what `step` did: the same tensors, filled anew, and valid until any recording runs.
        Tensors made outside `step` must outlive the recording.
        """

    @abstractmethod
    def feed(self, batch: Batch, sequences: Sequences) -> None:
        """Completes the rows whose token is -1 from their slots; turns those of ended sequences into padding."""

    @abstractmethod
    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        """(rows, width)."""

    @abstractmethod
    def norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        updates: tuple[Tensor, ...] = (),
        scale: float = 1.0,
        pick: Tensor | None = None,
    ) -> Activations:
        """Adds `scale` times the updates to the residual in place, and returns the RMS norm of the sum.

        An update is (rows, width), or (rows, parts, width) with parts still to be added up.
        With `pick`, only those rows are returned, -1 giving any finite row, and the residual is left as it was.
        """

    @abstractmethod
    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        """(rows, outputs of all weights, side by side)."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gates: Tensor | None = None) -> Activations:
        """A gated activation reads the gate from the first half of each row. x may be in parts, like an update.

        With `gates` (rows, any), each row is scaled by the sigmoid of its last column there.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch) -> Activations:
        """Turns queries and keys, stores keys and values, and attends causally. May overwrite `qkv`.

        `pages` is float16 (pages, 2 * heads.keys * PAGE_TOKENS * heads.size), with any stride between pages and the
        back end's own order inside one. Places never written hold finite values. Padding rows give finite values.
        """

    @abstractmethod
    def recur(self, x: Tensor, layer: Recurrence, history: Tensor, memory: Tensor, batch: Batch) -> Activations:
        """Convolution, recurrence, gate and norm. Advances the state of each span's slot. Padding gives finite values.

        `history` is (slots, (CONVOLUTION_TAPS - 1) * channels) and `memory` (slots, heads * value_size * key_size),
        with any stride between slots and the back end's own order inside one.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's experts, best first, and their weights. Padding gets the id -1. Extra columns are ignored."""

    @abstractmethod
    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
        """The weighted outputs of each row's experts, as (rows, parts, width) for `norm`. The id -1 adds nothing."""

    @abstractmethod
    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> Tensor:
        """Draws a token for each of `batch.outputs`, -1 for padding, and notes it in `sequences`."""

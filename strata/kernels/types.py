"""The weights, activations, batches and states that operations work on. A "row" is one token of a step."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from strata.kernels.specs import ActivationSpec, RecurrenceSpec
from strata.messages import MAX_DRAFTS, MAX_MATCH
from strata.weights.stored import QuantType, StoredTensor

T = TypeVar("T")

PAGE_TOKENS = 64  # The tokens in one page of the KV cache.
MAX_VERIFY_ROWS = 1 + MAX_DRAFTS  # The most rows that a verify span may have.
NAN_TOKEN = -2  # Sampling gives this token for logits that hold a NaN.
MATCH_LENGTHS = range(2, MAX_MATCH + 1)  # The lengths of match that `prompt_lookup` tells apart.

GPU_ROW_ALIGNMENT = 16  # In bytes.
NVFP4_SCALE_BYTES = 4


def padded_row(size: int, type: QuantType | None = None) -> int:
    """Return the bytes that a row of weights takes on a GPU. There, each NVFP4 row ends with its matrix's scale."""
    if type == QuantType.NVFP4:
        size += NVFP4_SCALE_BYTES
    return size + -size % GPU_ROW_ALIGNMENT


def window_ring_length(sliding_window: int) -> int:
    """Return the tokens that the ring of `window_attention` holds: the window and a verify span, in whole pages."""
    tokens = sliding_window + MAX_VERIFY_ROWS
    return tokens + -tokens % PAGE_TOKENS


@dataclass(frozen=True)
class Weight:
    """A matrix, or a stack of matrices, that is still quantised."""

    type: QuantType
    in_features: int
    data: Tensor  # uint8 (..., out_features, bytes in a row), in the back end's own layout.
    scale: Tensor | None = None  # As in StoredTensor. A GPU's products read the copies in the rows instead.

    @staticmethod
    def of(stored: StoredTensor, data: Tensor) -> "Weight":
        """Describe a stored tensor whose bytes now lie in `data`."""
        scale = None if stored.scale is None else torch.tensor(stored.scale, device=data.device)
        return Weight(stored.type, stored.shape[-1], data, scale)

    @property
    def out_features(self) -> int:
        return self.data.shape[-2]


@dataclass(frozen=True)
class Activations:
    """The input of a matrix product."""

    values: Tensor  # (rows, in_features). On a GPU they are float16 if there are many rows.
    packed: tuple[Tensor, ...] = ()  # A back end may attach the quantised forms that its products read.


class ExpertBiases(NamedTuple):
    """What each expert adds to its products. They are indexed by the expert's id, whichever slot it is in."""

    gate: Tensor | None = None  # (experts, inner_size)
    up: Tensor | None = None  # (experts, inner_size)
    down: Tensor | None = None  # (experts, hidden_size)

    def to(self, device: torch.device) -> "ExpertBiases":
        return ExpertBiases(*(None if bias is None else bias.to(device) for bias in self))


NO_BIASES = ExpertBiases()


@dataclass(frozen=True)
class ExpertWeights:
    """The matrices of a layer's routed experts."""

    gate: Weight | None  # It is shaped like `up`, and exists only with a gated activation.
    up: Weight  # (experts, inner_size, hidden_size)
    down: Weight  # (experts, hidden_size, inner_size)
    activation: ActivationSpec
    # On the CPU, the stacks may be slots of RAM. This then has each expert's slot, which may change between steps.
    slots: Tensor | None = None
    biases: ExpertBiases = NO_BIASES

    @property
    def num_experts(self) -> int:
        return len(self.up.data if self.slots is None else self.slots)

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


class RecentRows(NamedTuple):
    """A row of values for each of a sequence's last tokens. Both tensors are strided, and have the same dtype.

    The ring is MAX_VERIFY_ROWS longer than its readers reach, so rejected drafts overwrite nothing that counts.
    """

    fresh: Tensor  # (rows, size): the values of this step.
    ring: Tensor  # (seq_slots, length, size): the values of earlier steps. Position p lies at p % length.


class BlockCache(NamedTuple):
    """The VRAM of a layer whose keys and values lie in pinned RAM. Only a GPU has this.

    Blocks are numbered through all pages: block b is block b % blocks_per_page of page b // blocks_per_page. It can be
    cached in any slot of set b % sets.
    """

    slots: Tensor  # (sets, ways, the size of a block), in the pages' dtype. `ways` is a power of two.
    tags: Tensor  # (sets, ways): the block in each slot, or -1.
    ages: Tensor  # (sets, ways): the steps since each slot was read.
    stale: Tensor  # int8 (pages, blocks_per_page). Whatever writes to a block in RAM must set this to 1.
    wanted: Tensor  # int8 (sets, blocks of a set): flags for the kernels, which are all 0 between operations.
    counts: Tensor  # int64 (sets, 2): the blocks that were found in the cache, and all that were read.
    staging: Tensor  # It is shaped like the pages, and takes the blocks that a step reads. Layers may share it.


class KeyBlocks(NamedTuple):
    """One pooled key for each complete block of tokens. A key lies in the page of its block's last token."""

    block_size: int  # In tokens.
    pages: Tensor  # float16 (pages, ceil(PAGE_TOKENS / block_size) * head_dim), with any stride between pages.
    selected: Tensor | None = None  # The result of `select_blocks`. With None, a row sees all blocks.
    cache: BlockCache | None = None  # With this, the pages of keys and values lie in pinned RAM.


class RecurrentState(NamedTuple):
    """A recurrent layer's spec and state, as `recurrent_scan` took them."""

    spec: RecurrenceSpec
    conv_state: Tensor
    ssm_state: Tensor
    journal: Tensor


@dataclass(frozen=True)
class Batch:
    """The rows of a step. They come in spans: consecutive rows of one sequence, with rising positions.

    A verify span is a short span that checks drafts. It has the last sampled token and then the drafts, and all its
    rows are outputs.
    """

    tokens: Tensor  # (rows,). A token is -1 until `feed_tokens` has put the last sampled token, or a draft, there.
    positions: Tensor  # (rows,)
    seq_slots: Tensor  # (rows,). The slot -1 marks padding, which must change no state.
    verify_ranks: Tensor  # (rows,): 0 outside verify spans, 1 for the first row of one, and k + 1 for its k-th draft.
    spans: Tensor  # (spans, 2): each span's first row and its number of rows, which is 0 for padding.
    output_rows: Tensor  # (outputs,): the rows whose logits are wanted. The row -1 marks padding.
    page_table: Tensor  # (seq_slots, pages of the longest sequence)
    # As a hint for choosing kernels, the first `short_spans` spans are short, and hold the first `short_rows` rows.
    short_spans: int
    short_rows: int
    max_span_rows: int  # No span has more rows.
    verifies: bool = False  # Whether there may be verify spans.
    mrope_offsets: Tensor | None = None  # (rows, 3): what M-RoPE adds to a position for time, height and width.
    images: tuple[tuple[int, Tensor], ...] = ()  # Each has a first row, and what replaces the embeddings from there.


@dataclass(frozen=True)
class Sequences:
    """What the device remembers of the sequence in each slot, so that a step need not wait for the host."""

    last_tokens: Tensor  # (seq_slots,): the token that was sampled last.
    lengths: Tensor  # (seq_slots,): the position of that token.
    ended: Tensor  # (seq_slots,): 1 if that token is a stop token.
    stop_tokens: Tensor  # (seq_slots, any). Unused places hold -1.
    seeds: Tensor  # (seq_slots,): the bits of an unsigned number.
    top_k: Tensor  # (seq_slots,). The value 0 turns top-k off.
    settings: Tensor  # (seq_slots, 6): temperature, top-p, min-p, then the repeat, presence and frequency penalties.
    repeat_last_n: Tensor  # (seq_slots,): the repeat penalty applies to so many of the latest tokens.
    counts: Tensor  # (seq_slots, vocab): a token's count in the reply.
    last_used: Tensor  # (seq_slots, vocab): one more than a token's latest position in the sequence, or 0 for none.
    bias: Tensor  # (seq_slots, vocab): what is added to the logits.
    num_accepted: Tensor  # (seq_slots,): the tokens that the last span gave, and so the rows of it that count.
    # (seq_slots, MAX_VERIFY_ROWS): drafts of the next tokens, or -1 for none. The last column is their match's length.
    draft_tokens: Tensor
    history: Tensor  # (seq_slots, longest sequence + 1): all tokens, for `prompt_lookup`. Without it, (seq_slots, 0).
    masked: Tensor  # (seq_slots,): 1 if `masks` apply.
    masks: Tensor  # (seq_slots, MAX_VERIFY_ROWS, vocab / 32): a bit for each token that may follow each row of a span.
    # What sampling changes is views of this, so that one copy takes it to another stage of a layer split: last_tokens,
    # lengths, ended, num_accepted and draft_tokens.
    sampled: Tensor

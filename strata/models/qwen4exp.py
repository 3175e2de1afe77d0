"""`qwen4exp` (Qwen3.8-Flash-Next): Qwen3.6's layers on several residual streams, with n-grams and sparse attention."""

import logging

import torch
from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Blocks, Pooling
from strata.models.layers.attention import MAX_BLOCK_TOKENS, MAX_CHOSEN, MAX_HEAD_SIZE, MAX_HEADS, Attention
from strata.models.layers.decoder import Decoder, Layer
from strata.models.layers.mtp import Mtp
from strata.models.layers.ngrams import WithNgrams
from strata.models.layers.residual import Connection, HyperConnection
from strata.models.loader import Count, Loader, Positive, Size
from strata.models.qwen35 import attention, attention_heads, delta_net, feed_forward, turned_heads
from strata.models.state import Paged, Ring

log = logging.getLogger(__name__)

BLOCK_TOKENS = 4  # of every published model


class Gated(HyperConnection):
    """A low-rank network gates each value of each stream."""

    def __init__(self, load: Loader, prefix: str, eps: float, writes: bool = True) -> None:
        super().__init__(load, eps)
        self.rank, wide = load.config.get("hyper_connection.low_rank", Count), self.streams * self.width
        # All three readers of the norm divide by the number of streams.
        self.norm = load.floats(f"{prefix}_norm.weight", self.streams, self.width) / self.streams
        outputs = {f"{prefix}_down.weight": self.rank} | ({f"{prefix}_inject.weight": self.streams} if writes else {})
        load.split(f"{prefix}_down_inject.weight", outputs)
        self.down, self.up = load.matrix(wide, outputs), load.matrix(self.rank, {f"{prefix}_up.weight": wide})

    def read(self, streams: Tensor, normed: Activations) -> tuple[Activations, Tensor]:
        kernels = self.kernels
        low = kernels.linear(normed, self.down)
        gates = kernels.linear(kernels.activate(low[:, : self.rank], Activation.SILU), self.up)
        return kernels.blend(normed, gates, self.streams), low[:, self.rank :]


class SparseAttention(Attention):
    """An indexer scores blocks of tokens by their mean keys, and each row attends to its best ones."""

    def __init__(self, load: Loader, prefix: str, width: int, eps: float, tokens: int) -> None:
        super().__init__(load, prefix, width, attention_heads(load, prefix, eps))
        queries = load.count("attention.indexer.head_count", MAX_HEADS)
        size = load.count("attention.indexer.key_length", MAX_HEAD_SIZE)
        budget = load.count("attention.indexer.top_k", MAX_CHOSEN * tokens)
        load.require(
            tokens <= MAX_BLOCK_TOKENS and budget % tokens == 0, f"blocks of {tokens} do not fit {budget} tokens"
        )
        self.tokens, self.count = tokens, budget // tokens
        self.indexer = turned_heads(load, queries, 1, size, prefix + "indexer.{}_norm.weight", eps)
        self.pooling = Pooling(load.floats(f"{prefix}indexer.k_norm.weight", size))
        outputs = {f"{prefix}indexer.q_proj.weight": queries * size, f"{prefix}indexer.k_proj.weight": size}
        self.projections = load.matrix(width, outputs)
        self.keys = Paged(size, torch.float16, tokens)
        self.open_keys, self.open_offsets = Ring(tokens - 1, size), Ring(tokens - 1, 3, torch.int32)
        self.states += self.keys, self.open_keys, self.open_offsets

    def index(self, x: Activations, batch: Batch) -> Tensor:
        """Stores the keys of the blocks that these rows complete, and returns the indexer's queries."""
        kernels, size = self.kernels, self.indexer.size
        both = kernels.linear(x, self.projections)
        keys = self.open_keys.before(both[:, -size:])
        offsets = None if batch.offsets is None else self.open_offsets.before(batch.offsets)
        kernels.pool(keys, self.pooling, self.indexer, Blocks(self.tokens, self.keys.tensor), batch, offsets)
        for recent in filter(None, (keys, offsets)):
            kernels.remember(recent, batch)
        return both[:, :-size]

    def __call__(self, x: Activations, batch: Batch, blocks: Blocks | None = None) -> tuple[Tensor, ...]:
        blocks = Blocks(self.tokens, self.keys.tensor)
        chosen = self.kernels.select(self.index(x, batch), None, self.indexer, blocks, self.count, batch)
        return super().__call__(x, batch, blocks._replace(chosen=chosen))

    def store(self, x: Activations, batch: Batch) -> None:
        self.index(x, batch)
        super().store(x, batch)


def mixer(load: Loader, index: int, width: int, eps: float) -> Layer:
    prefix = f"blk.{index}."
    if load.has(f"{prefix}ssm_a"):
        return delta_net(load, prefix, width, eps, sigmoid_gate=True)
    tokens = load.per_layer("attention.compress_ratios", index, 0)
    if not tokens and not load.has(f"{prefix}indexer.q_proj.weight"):
        return attention(load, prefix, width, eps)
    if not tokens:  # one version of llama.cpp's converter wrote this, and dense attention would be another model
        log.warning("block %d has an indexer but no block size; using %d", index, BLOCK_TOKENS)
    return SparseAttention(load, prefix, width, eps, tokens or BLOCK_TOKENS)


def block(load: Loader, index: int, eps: float, ngrams: bool = False) -> list[tuple[Connection, Layer]]:
    prefix = f"blk.{index}."
    first, second = (Gated(load, f"{prefix}hc_{name}", eps) for name in ("attn", "ffn"))
    return [
        (WithNgrams(load, prefix, first) if ngrams else first, mixer(load, index, first.width, eps)),
        (second, feed_forward(load, prefix, first.width)),
    ]


def qwen4exp(load: Loader) -> Decoder:
    eps = load.config.get("attention.layer_norm_rms_epsilon", Positive)
    with_ngrams = load.config.get("ple.layers", list[Size], [])
    load.require(len(with_ngrams) <= 1, f"n-gram embeddings in {len(with_ngrams)} layers are not supported")
    layers = [each for index in range(load.trunk_layers()) for each in block(load, index, eps, index in with_ngrams)]
    return Decoder(load, layers, Gated(load, "output_hc", eps, writes=False), eps)


def qwen4exp_mtp(load: Loader, index: int, trunk: Decoder) -> Mtp:
    """The hidden row is normed stream by stream, as in llama.cpp; vLLM norms it whole. That moves only acceptance."""
    final = Gated(load, f"blk.{index}.nextn.hc_head", trunk.eps, writes=False)
    return Mtp(load, f"blk.{index}.", trunk, block(load, index, trunk.eps), final)

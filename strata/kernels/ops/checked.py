"""Checks of the tensors that operations are given. Kernels trust them, so a wrong one would corrupt memory silently.

The checks read only dtypes, devices, shapes and strides, so they also work while a graph is captured or compiled.
They take longer than a launch does, so they are for tests and dummy runs, and not for steps that are timed.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor

from strata.kernels.ops import Kernels
from strata.kernels.specs import (
    CONV_KERNEL_SIZE,
    ActivationSpec,
    AttentionSpec,
    HyperConnectionSpec,
    NgramSpec,
    PoolingSpec,
    RecurrenceSpec,
    RoutingSpec,
)
from strata.kernels.types import (
    MAX_VERIFY_ROWS,
    PAGE_TOKENS,
    Activations,
    Batch,
    BlockCache,
    ExpertWeights,
    KeyBlocks,
    RecentRows,
    RecurrentState,
    Sequences,
    Weight,
    window_ring_length,
)

ANY = None  # In a shape, this allows any size.
Shape = tuple[int | None, ...]


class PreconditionError(ValueError):
    """An operation was given a tensor that it cannot take. That is a fault in Strata, and not in the user's input."""


@contextmanager
def checking(kernels: Kernels) -> Iterator[None]:
    """Check the arguments of this back end's operations while the context lasts.

    Only outermost calls are checked, since a back end may call its own operations with tensors in its private forms.
    """
    thread = threading.local()

    def checked(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        check = getattr(Preconditions(name, kernels), name)
        signature = inspect.signature(operation)

        @wraps(operation)
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(thread, "in_operation", False):
                return operation(*args, **kwargs)
            # Back ends name their parameters differently, so the check takes them all by position.
            arguments = signature.bind(*args, **kwargs)
            arguments.apply_defaults()
            check(*arguments.args)
            thread.in_operation = True
            try:
                return operation(*args, **kwargs)
            finally:
                thread.in_operation = False

        return call

    shadowed = {name: value for name, value in vars(kernels).items() if name in CHECKED_OPS}
    wrappers = {name: checked(name, getattr(kernels, name)) for name in CHECKED_OPS}
    vars(kernels).update(wrappers)
    try:
        yield
    finally:
        for name in CHECKED_OPS:
            delattr(kernels, name)
        vars(kernels).update(shadowed)


class Layout(Enum):
    """What is asked of a tensor's strides."""

    CONTIGUOUS = auto()
    STRIDED = auto()  # Only the last axis must be contiguous.
    FREE = auto()


class ArgumentChecks:
    """Checks of the kinds of argument that several operations take."""

    def __init__(self, operation: str, kernels: Kernels) -> None:
        self.operation = operation
        self.kernels = kernels

    def require(self, condition: bool, name: str, problem: str) -> None:
        if not condition:
            self.refuse(name, problem)

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise PreconditionError(f"{self.operation}: {name} {problem}")

    def tensor(
        self,
        name: str,
        tensor: Tensor | None,
        shape: Shape,
        dtype: torch.dtype = torch.float32,
        layout: Layout = Layout.CONTIGUOUS,
        may_be_on_host: bool = False,
    ) -> None:
        """Check one tensor, unless it is None. A start checks 100,000, so only a fault gets its message formatted."""
        if tensor is None:
            return
        if tensor.dtype != dtype:
            self.refuse(name, f"is {tensor.dtype}, but should be {dtype}")

        device = self.kernels.device
        on_device = tensor.device == device or (device.index is None and tensor.device.type == device.type)
        if not on_device and not (may_be_on_host and tensor.is_cpu):
            self.refuse(name, f"is on {tensor.device}, but should be on {device}")

        fits = tensor.ndim == len(shape)
        fits = fits and all(wanted in (ANY, size) for wanted, size in zip(shape, tensor.shape, strict=True))
        if not fits:
            wanted_shape = str(shape).replace("None", "any")
            self.refuse(name, f"has the shape {tuple(tensor.shape)}, but should have {wanted_shape}")

        if layout is Layout.CONTIGUOUS and not tensor.is_contiguous():
            self.refuse(name, f"has the strides {tensor.stride()}, but should be contiguous")
        if layout is Layout.STRIDED and tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            self.refuse(name, f"has the strides {tensor.stride()}, but the last should be 1")

    def ints(self, name: str, tensor: Tensor | None, shape: Shape) -> None:
        self.tensor(name, tensor, shape, torch.int32)

    def strided(self, name: str, tensor: Tensor | None, shape: Shape, dtype: torch.dtype = torch.float32) -> None:
        self.tensor(name, tensor, shape, dtype, Layout.STRIDED)

    def activations(self, name: str, x: Activations, shape: Shape) -> None:
        """Check the input of a product, which a GPU keeps in float16 if it has many rows."""
        is_half = self.kernels.has_vram and x.values.dtype == torch.float16
        self.tensor(name, x.values, shape, torch.float16 if is_half else torch.float32)

    def matrix(self, name: str, weight: Weight, may_be_on_host: bool = False) -> None:
        """Check a single matrix. Its rows may be padded."""
        self.tensor(name, weight.data, (ANY, ANY), torch.uint8, Layout.STRIDED, may_be_on_host)

    def stack(self, name: str, weight: Weight, out_features: int | None, in_features: int) -> None:
        """Check a stack of matrices. It may be a pool of expert slots, or a stand-in whose strides are all 0."""
        self.tensor(name, weight.data, (ANY, out_features, ANY), torch.uint8, Layout.FREE)
        self.require(weight.in_features == in_features, name, f"takes {weight.in_features} inputs, not {in_features}")

    def updates(self, updates: tuple[Tensor, ...], rows: int, hidden_size: int) -> None:
        for index, update in enumerate(updates):
            shape = (rows, ANY, hidden_size) if update.ndim == 3 else (rows, hidden_size)
            self.tensor(f"updates[{index}]", update, shape)

    def recent(self, name: str, recent: RecentRows, rows: int, size: int | None, dtype: torch.dtype) -> None:
        self.strided(f"{name}.fresh", recent.fresh, (rows, size), dtype)
        self.strided(f"{name}.ring", recent.ring, (ANY, ANY, recent.fresh.shape[1]), dtype)

    def attention_spec(self, spec: AttentionSpec) -> None:
        self.tensor("spec.rope_frequencies", spec.rope_frequencies, (ANY,))
        self.tensor("spec.qk_norms", spec.qk_norms, (2, spec.head_dim))
        self.ints("spec.mrope_axes", spec.mrope_axes, (ANY,))
        self.tensor("spec.sinks", spec.sinks, (ANY,))

    def qkv(self, qkv: Tensor, spec: AttentionSpec, batch: Batch) -> int:
        """Check the input of grouped-query attention, and return the size of one token's keys and values."""
        self.attention_spec(spec)
        query_size = spec.num_heads * spec.head_dim * (2 if spec.gated else 1)
        kv_size = 2 * spec.num_kv_heads * spec.head_dim
        self.tensor("qkv", qkv, (self.batch(batch), query_size + kv_size))
        return kv_size

    def key_blocks(self, blocks: KeyBlocks | None, rows: int, head_dim: int | None) -> None:
        """Check pooled keys. `head_dim` is None where the operation reads only the selection, and not the keys."""
        if blocks is None:
            return
        keys_per_page = -(-PAGE_TOKENS // blocks.block_size)
        page_size = ANY if head_dim is None else keys_per_page * head_dim
        self.strided("blocks.pages", blocks.pages, (ANY, page_size), torch.float16)
        self.ints("blocks.selected", blocks.selected, (rows, ANY))

    def block_cache(self, cache: BlockCache, pages: Tensor, block_size: int) -> None:
        self.require(self.kernels.has_vram, "blocks.cache", "needs a GPU")
        self.require(PAGE_TOKENS % block_size == 0, "blocks.cache", "cannot hold blocks that straddle pages")
        blocks_per_page = PAGE_TOKENS // block_size
        self.ints("blocks.cache.tags", cache.tags, (ANY, ANY))
        sets, ways = cache.tags.shape
        self.ints("blocks.cache.ages", cache.ages, (sets, ways))
        self.tensor("blocks.cache.slots", cache.slots, (sets, ways, pages.shape[1] // blocks_per_page), pages.dtype)
        self.tensor("blocks.cache.stale", cache.stale, (len(pages), blocks_per_page), torch.int8)
        self.tensor("blocks.cache.wanted", cache.wanted, (sets, -(-cache.stale.numel() // sets)), torch.int8)
        self.tensor("blocks.cache.counts", cache.counts, (sets, 2), torch.int64)
        self.strided("blocks.cache.staging", cache.staging, tuple(pages.shape), pages.dtype)

    def recurrent_state(
        self, spec: RecurrenceSpec, conv_state: Tensor, ssm_state: Tensor, journal: Tensor | None
    ) -> None:
        self.tensor("spec.conv_weight", spec.conv_weight, (CONV_KERNEL_SIZE, spec.conv_channels))
        for name in ("conv_bias", "dt_bias", "decay_rates", "skip", "norm"):
            self.tensor(f"spec.{name}", getattr(spec, name), (ANY,))
        self.strided("conv_state", conv_state, (ANY, (CONV_KERNEL_SIZE - 1) * spec.conv_channels))
        self.strided("ssm_state", ssm_state, (ANY, spec.inner_size * spec.key_dim))
        self.strided("journal", journal, (ANY, ANY))
        if journal is not None:
            self.require(journal.shape[1] % spec.journal_row == 0, "journal", "does not hold a whole number of rows")

    def batch(self, batch: Batch) -> int:
        """Check a batch, and return its number of rows."""
        rows = len(batch.tokens)
        for name in ("tokens", "positions", "seq_slots", "verify_ranks"):
            self.ints(f"batch.{name}", getattr(batch, name), (rows,))
        self.ints("batch.spans", batch.spans, (ANY, 2))
        self.ints("batch.output_rows", batch.output_rows, (ANY,))
        self.ints("batch.page_table", batch.page_table, (ANY, ANY))
        self.ints("batch.mrope_offsets", batch.mrope_offsets, (rows, 3))
        return rows

    def sequences(self, sequences: Sequences) -> None:
        slots = len(sequences.last_tokens)
        for name in ("last_tokens", "lengths", "ended", "seeds", "top_k", "repeat_last_n", "num_accepted", "masked"):
            self.ints(f"sequences.{name}", getattr(sequences, name), (slots,))
        self.tensor("sequences.settings", sequences.settings, (slots, 6))
        self.tensor("sequences.bias", sequences.bias, (slots, ANY))
        vocab = sequences.bias.shape[1]
        self.ints("sequences.counts", sequences.counts, (slots, vocab))
        self.ints("sequences.last_used", sequences.last_used, (slots, vocab))
        self.ints("sequences.stop_tokens", sequences.stop_tokens, (slots, ANY))
        self.ints("sequences.draft_tokens", sequences.draft_tokens, (slots, MAX_VERIFY_ROWS))
        self.ints("sequences.history", sequences.history, (slots, ANY))
        self.ints("sequences.masks", sequences.masks, (slots, MAX_VERIFY_ROWS, -(-vocab // 32)))


class Preconditions(ArgumentChecks):
    """For each operation of a step, a method of the same name and parameters that checks its arguments."""

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> None:
        self.matrix("table", table, may_be_on_host=True)
        self.ints("tokens", tokens, (ANY,))

    def fetch_rows(self, table: Weight, ids: Tensor) -> None:
        self.matrix("table", table, may_be_on_host=True)
        self.ints("ids", ids, (ANY,))

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> None:
        for index, weight in enumerate(weights):
            self.matrix(f"weights[{index}]", weight)
            self.activations("x", x, (ANY, weight.in_features))

    def grouped_linear(self, xs: Sequence[Activations], weights: tuple[Weight, ...]) -> None:
        self.require(len(xs) == len(weights), "xs", f"has {len(xs)} inputs for {len(weights)} weights")
        for index, (x, weight) in enumerate(zip(xs, weights, strict=True)):
            self.matrix(f"weights[{index}]", weight)
            self.activations(f"xs[{index}]", x, (len(xs[0].values), weight.in_features))

    def linear_by_head(self, x: Tensor, stack: Weight) -> None:
        self.tensor("stack", stack.data, (ANY, ANY, ANY), torch.uint8)
        self.tensor("x", x, (ANY, len(stack.data) * stack.in_features))

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        self.tensor("x", x, (ANY, ANY))
        self.tensor("bias", bias, (x.shape[1],))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.tensor("x", x, (ANY, ANY))

    def activate(self, x: Tensor, activation: ActivationSpec, gates: Tensor | None) -> None:
        if x.ndim == 3:
            self.tensor("x", x, (ANY, ANY, ANY))
        else:  # A GPU may read the rows from `fetch_rows` in pinned RAM.
            self.tensor("x", x, (ANY, ANY), layout=Layout.STRIDED, may_be_on_host=True)
        self.require(not activation.gated or x.shape[-1] % 2 == 0, "x", "cannot be halved into gate and up")
        self.tensor("gates", gates, (len(x), ANY))

    def add_rms_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        updates: tuple[Tensor, ...],
        scale: float,
        pick: Tensor | None,
        centred: bool,
    ) -> None:
        self.strided("residual", residual, (ANY, ANY))
        rows, hidden_size = residual.shape
        self.tensor("weight", weight, (hidden_size,))
        self.updates(updates, rows, hidden_size)
        self.ints("pick", pick, (ANY,))

    def add_post_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        updates: tuple[Tensor, ...],
        update_norms: Tensor | None,
        scale: float,
    ) -> None:
        self.tensor("residual", residual, (ANY, ANY))
        rows, hidden_size = residual.shape
        self.tensor("weight", weight, (hidden_size,))
        self.updates(updates, rows, hidden_size)
        self.tensor("update_norms", update_norms, (len(updates), hidden_size))

    def hc_merge(
        self,
        streams: Tensor,
        weight: Tensor,
        eps: float,
        together: bool,
        updates: tuple[Tensor, ...],
        shares: Tensor | None,
        pick: Tensor | None,
    ) -> None:
        self.tensor("weight", weight, (ANY, ANY))
        hc_mult, hidden_size = weight.shape
        rows = len(streams)
        self.tensor("streams", streams, (rows, hc_mult, hidden_size) if streams.ndim == 3 else (rows, hidden_size))
        self.updates(updates, rows, hidden_size)
        self.strided("shares", shares, (rows, ANY))
        if updates:
            fits = shares is not None and shares.shape[1] in (hc_mult, hc_mult + hc_mult**2)
            self.require(fits, "shares", f"does not say how {hc_mult} streams take the updates")
        self.ints("pick", pick, (ANY,))

    def hc_blend(self, normed: Activations, gates: Tensor, hc_mult: int) -> None:
        self.activations("normed", normed, (ANY, ANY))
        self.tensor("gates", gates, tuple(normed.values.shape))
        self.require(gates.shape[1] % hc_mult == 0, "normed", f"cannot be cut into {hc_mult} streams")

    def hc_collapse(
        self, streams: Tensor, logits: Tensor, spec: HyperConnectionSpec, weight: Tensor, eps: float
    ) -> None:
        self.tensor("streams", streams, (ANY, ANY, ANY))
        rows, hc_mult, hidden_size = streams.shape
        num_logits = 2 * hc_mult + hc_mult**2 if spec.iterations else hc_mult
        self.tensor("logits", logits, (rows, num_logits))
        self.tensor("spec.scales", spec.scales, (num_logits,))
        self.tensor("spec.bias", spec.bias, (num_logits,))
        self.tensor("weight", weight, (hidden_size,))

    def hash_ngrams(self, tokens: RecentRows, spec: NgramSpec, batch: Batch) -> None:
        self.recent("tokens", tokens, self.batch(batch), 1, torch.int32)
        self.tensor("spec.multipliers", spec.multipliers, (ANY,), torch.int64)
        self.ints("spec.sizes", spec.sizes, (ANY,))
        self.ints("spec.starts", spec.starts, (ANY,))

    def gate_ngram_values(self, pairs: Tensor, queries: Activations, norms: Tensor, eps: float) -> None:
        self.tensor("norms", norms, (2, ANY, ANY))
        _, hc_mult, hidden_size = norms.shape
        self.tensor("pairs", pairs, (ANY, (hc_mult + 1) * hidden_size))
        self.activations("queries", queries, (len(pairs), hc_mult * hidden_size))

    def add_dilated_conv(
        self, streams: Tensor, x: Tensor, normed: RecentRows, conv_weight: Tensor, dilation: int, batch: Batch
    ) -> None:
        rows = self.batch(batch)
        self.tensor("streams", streams, (rows, ANY, ANY) if streams.ndim == 3 else (rows, ANY))
        channels = streams.shape[1:].numel()
        self.strided("x", x, (rows, channels))
        self.recent("normed", normed, rows, channels, torch.float32)
        self.tensor("conv_weight", conv_weight, (ANY, channels))

    def write_ring(self, recent: RecentRows, batch: Batch) -> None:
        self.recent("recent", recent, self.batch(batch), ANY, recent.ring.dtype)

    def mtp_input_norm(
        self, x: Tensor, hidden: Activations | None, last_hidden: Tensor, norms: Tensor, eps: float, batch: Batch
    ) -> None:
        rows = self.batch(batch)
        self.tensor("x", x, (rows, ANY))
        self.tensor("norms", norms, (ANY, x.shape[1]))
        size = (len(norms) - 1) * x.shape[1]
        self.strided("last_hidden", last_hidden, (ANY, size))
        if hidden is not None:
            self.activations("hidden", hidden, (rows, size))

    def store_last_hidden(self, hidden: Activations, target: Tensor, batch: Batch, sequences: Sequences) -> None:
        self.activations("hidden", hidden, (self.batch(batch), ANY))
        self.strided("target", target, (ANY, hidden.values.shape[1]))
        self.sequences(sequences)

    def paged_attention(
        self, qkv: Tensor, spec: AttentionSpec, pages: Tensor, batch: Batch, blocks: KeyBlocks | None
    ) -> None:
        kv_size = self.qkv(qkv, spec, batch)
        self.require(not spec.sliding_window, "spec", "has a sliding window")
        cache = blocks.cache if blocks else None
        dtype = torch.int8 if pages.dtype == torch.int8 else torch.float16
        page_size = PAGE_TOKENS * kv_size * 17 // 16 if dtype == torch.int8 else PAGE_TOKENS * kv_size
        self.tensor("pages", pages, (ANY, page_size), dtype, Layout.STRIDED, may_be_on_host=cache is not None)
        self.key_blocks(blocks, len(qkv), None)
        if blocks and cache:
            self.block_cache(cache, pages, blocks.block_size)

    def window_attention(self, qkv: Tensor, spec: AttentionSpec, ring: Tensor, batch: Batch) -> None:
        kv_size = self.qkv(qkv, spec, batch)
        self.require(spec.sliding_window > 0, "spec", "needs a sliding window")
        self.strided("ring", ring, (ANY, window_ring_length(spec.sliding_window), kv_size), torch.float16)
        self.require(ring.stride(1) == kv_size, "ring", "has gaps inside a slot")

    def pool_blocks(
        self,
        x: RecentRows,
        pooling: PoolingSpec,
        spec: AttentionSpec,
        blocks: KeyBlocks,
        batch: Batch,
        offsets: RecentRows | None,
    ) -> None:
        rows = self.batch(batch)
        self.attention_spec(spec)
        self.tensor("pooling.norm", pooling.norm, (spec.head_dim,))
        self.tensor("pooling.layer_norm_bias", pooling.layer_norm_bias, (spec.head_dim,))
        self.tensor("pooling.bias", pooling.bias, (blocks.block_size, ANY))
        size = spec.head_dim if pooling.bias is None else 2 * pooling.bias.shape[1]
        self.recent("x", x, rows, size, torch.float32)
        self.key_blocks(blocks, rows, spec.head_dim)
        if offsets is not None:
            self.recent("offsets", offsets, rows, 3, torch.int32)

    def select_blocks(
        self, queries: Tensor, weights: Tensor | None, spec: AttentionSpec, blocks: KeyBlocks, count: int, batch: Batch
    ) -> None:
        rows = self.batch(batch)
        self.attention_spec(spec)
        self.strided("queries", queries, (rows, spec.num_heads * spec.head_dim))
        self.strided("weights", weights, (rows, spec.num_heads))
        self.key_blocks(blocks, rows, spec.head_dim)

    def latent_attention(
        self, queries: Tensor, keys: Tensor, spec: AttentionSpec, ring: Tensor, blocks: KeyBlocks | None, batch: Batch
    ) -> None:
        rows = self.batch(batch)
        self.attention_spec(spec)
        self.require(spec.sinks is not None and spec.sliding_window > 0, "spec", "needs sinks and a sliding window")
        self.strided("queries", queries, (rows, spec.num_heads * spec.head_dim))
        self.strided("keys", keys, (rows, spec.head_dim))
        self.strided("ring", ring, (ANY, ANY, spec.head_dim), torch.float16)
        self.key_blocks(blocks, rows, spec.head_dim)

    def store_latents(self, latents: Activations, pages: Tensor, batch: Batch) -> None:
        self.activations("latents", latents, (self.batch(batch), ANY))
        self.strided("pages", pages, (ANY, PAGE_TOKENS * latents.values.shape[1]), torch.float16)

    def paged_latent_attention(
        self, queries: Tensor, spec: AttentionSpec, pages: Tensor, blocks: KeyBlocks, batch: Batch
    ) -> None:
        rows = self.batch(batch)
        is_plain = spec.qk_norms is None and spec.rope_frequencies is None and spec.sinks is None
        self.require(is_plain and not spec.sliding_window, "spec", "has norms, RoPE, sinks or a sliding window")
        self.tensor("queries", queries, (rows, spec.num_heads * spec.head_dim))
        self.strided("pages", pages, (ANY, PAGE_TOKENS * spec.head_dim), torch.float16)
        self.require(blocks.selected is not None, "blocks", "has no selection")
        self.key_blocks(blocks, rows, None)

    def recurrent_scan(
        self,
        x: Tensor,
        spec: RecurrenceSpec,
        conv_state: Tensor,
        ssm_state: Tensor,
        batch: Batch,
        journal: Tensor | None,
    ) -> None:
        self.tensor("x", x, (self.batch(batch), spec.input_size))
        self.recurrent_state(spec, conv_state, ssm_state, journal)

    def commit_states(self, layers: Sequence[RecurrentState], batch: Batch, sequences: Sequences) -> None:
        self.batch(batch)
        self.sequences(sequences)
        for layer in layers:
            self.recurrent_state(layer.spec, layer.conv_state, layer.ssm_state, layer.journal)

    def route(self, logits: Tensor, spec: RoutingSpec, batch: Batch) -> None:
        self.tensor("logits", logits, (self.batch(batch), ANY))
        self.require(logits.shape[1] >= spec.num_experts, "logits", f"has fewer than {spec.num_experts} columns")
        self.tensor("spec.bias", spec.bias, (spec.num_experts,))
        self.tensor("spec.expert_scales", spec.expert_scales, (spec.num_experts,))
        self.ints("spec.hash_table", spec.hash_table, (ANY, spec.top_k))

    def experts(self, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights, *_: object) -> None:
        """A GPU takes more arguments for pools of expert slots. Iterating over those starts uploads, so they pass."""
        self.activations("x", x, (ANY, ANY))
        rows, hidden_size = x.values.shape
        self.ints("ids", ids, (rows, ANY))
        self.tensor("weights", weights, tuple(ids.shape))
        self.stack("experts.up", experts.up, ANY, hidden_size)
        inner_size = experts.up.out_features
        self.stack("experts.down", experts.down, ANY, inner_size)
        self.require(
            (experts.gate is not None) == experts.activation.gated, "experts.gate", "does not fit the activation"
        )
        if experts.gate is not None:
            self.stack("experts.gate", experts.gate, inner_size, hidden_size)
        self.tensor("experts.biases.gate", experts.biases.gate, (ANY, inner_size))
        self.tensor("experts.biases.up", experts.biases.up, (ANY, inner_size))
        self.tensor("experts.biases.down", experts.biases.down, (ANY, experts.down.out_features))

    def feed_tokens(self, batch: Batch, sequences: Sequences) -> None:
        self.batch(batch)
        self.sequences(sequences)

    def sample(self, logits: Tensor, batch: Batch, sequences: Sequences) -> None:
        self.batch(batch)
        self.sequences(sequences)
        self.tensor("logits", logits, (len(batch.output_rows), sequences.bias.shape[1]))

    def sample_draft(self, logits: Tensor, ids: Tensor, batch: Batch, sequences: Sequences) -> None:
        self.sequences(sequences)
        self.ints("ids", ids, (ANY,))
        self.tensor("logits", logits, (self.batch(batch), len(ids)))

    def prompt_lookup(self, batch: Batch, sequences: Sequences) -> None:
        self.batch(batch)
        self.sequences(sequences)


CHECKED_OPS = tuple(name for name in vars(Preconditions) if not name.startswith("_"))

"""`deepseek4` (DeepSeek V4-Flash): latent attention over a window and compressed blocks, on mixed residual streams."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from strata.kernels.interface import (
    Activation,
    Activations,
    Batch,
    Blocks,
    Heads,
    Latent,
    Mixing,
    Pooling,
    Recent,
    Routing,
    Score,
)
from strata.models.layers.attention import MAX_BLOCK_TOKENS, MAX_CHOSEN, MAX_HEAD_SIZE, MAX_HEADS
from strata.models.layers.decoder import Decoder, Layer
from strata.models.layers.mlp import Mlp
from strata.models.layers.moe import Router, load_experts
from strata.models.layers.mtp import Mtp
from strata.models.layers.residual import Connection, HyperConnection
from strata.models.loader import Count, Loader, Positive, Size
from strata.models.state import Paged, Ring
from strata.weights.stored import QuantType

INDEXED = 4  # blocks of so many tokens overlap, and an indexer chooses among them
MAX_LATENT_SIZE, MAX_WINDOW, MAX_ITERATIONS = 512, 4096, 100
ROOT_SOFTPLUS = 4  # as `expert_gating_func`


class Mixed(HyperConnection):
    """A layer reads a weighted sum of the streams, which a doubly stochastic matrix then mixes."""

    together = True

    def __init__(self, load: Loader, prefix: str, norm: str, eps: float, writes: bool = True) -> None:
        super().__init__(load, eps)
        sizes = [self.streams, self.streams, self.streams**2] if writes else [self.streams]
        self.weight = load.floats(norm, self.width)
        self.logits = load.matrix(self.streams * self.width, {f"{prefix}_fn.weight": sum(sizes)})
        self.norm = self.weight.new_ones(self.streams, self.width)
        scales = load.floats(f"{prefix}_scale.weight", len(sizes))
        self.mixing = Mixing(
            scales=torch.cat([scale.expand(size) for scale, size in zip(scales, sizes, strict=True)]),
            bias=load.floats(f"{prefix}_base.weight", sum(sizes)),
            eps=load.config.get("hyper_connection.epsilon", Positive),
            iterations=load.count("hyper_connection.sinkhorn_iterations", MAX_ITERATIONS) if writes else 0,
        )

    def read(self, streams: Tensor, normed: Activations) -> tuple[Activations, Tensor]:
        logits = self.kernels.linear(normed, self.logits)
        return self.kernels.collapse(streams, logits, self.mixing, self.weight, self.eps)


def frequencies(load: Loader, size: int, compressed: bool) -> Tensor:
    """Only a head's last channels turn. Layers with compressed blocks have their own base, and YaRN."""
    config, turned = load.config, load.count("rope.dimension_count", size)
    load.require(turned % 2 == size % 2 == 0, f"{turned} rope dimensions do not fit heads of {size}")
    base = config.get("attention.compress_rope_freq_base" if compressed else "rope.freq_base", Positive)
    scaling, pair = config.get("rope.scaling.type", str, "none"), torch.arange(turned // 2).double()
    load.require(
        scaling in ("none", "yarn") and base > 1, f"the rope scaling {scaling!r} at base {base} is not supported"
    )
    rates = base ** (-2 * pair / turned)
    if compressed and scaling == "yarn":
        length = config.get("rope.scaling.original_context_length", Count)
        turns = (
            config.get("rope.scaling.yarn_beta_fast", Positive, 32),
            config.get("rope.scaling.yarn_beta_slow", Positive, 1),
        )
        low, high = (turned * math.log(length / (2 * math.pi * each)) / (2 * math.log(base)) for each in turns)
        low, high = max(math.floor(low), 0), min(math.ceil(high), turned - 1)
        slowed = ((pair - low) / max(high - low, 1e-3)).clamp(0, 1)
        rates *= 1 - slowed + slowed / config.get("rope.scaling.factor", Positive)
    return torch.cat([torch.zeros((size - turned) // 2), rates.float()]).to(load.kernels.device)


class Compressor:
    """Makes a key of each block of tokens."""

    def __init__(self, load: Loader, prefix: str, tokens: int, heads: Heads) -> None:
        values = heads.size * (2 if tokens == INDEXED else 1)
        self.tokens, self.heads, self.width = tokens, heads, 2 * values
        self.outputs = {f"{prefix}_compressor_{name}.weight": values for name in ("kv", "gate")}
        norm, bias = (f"{prefix}_compressor_{name}.weight" for name in ("norm", "ape"))
        self.pooling = Pooling(load.floats(norm, heads.size), load.floats(bias, tokens, values))
        self.keys = Paged(heads.size, torch.float16, tokens)

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.tokens, self.keys.tensor)


class LatentAttention(Layer):
    def __init__(self, load: Loader, index: int, width: int, eps: float) -> None:
        prefix, self.kernels, self.eps = f"blk.{index}.", load.kernels, eps
        tokens = load.per_layer("attention.compress_ratios", index)
        load.require(tokens <= MAX_BLOCK_TOKENS, f"blocks of {tokens} tokens are over the limit of {MAX_BLOCK_TOKENS}")
        count, size = load.count("attention.head_count", MAX_HEADS), load.count("attention.key_length", MAX_LATENT_SIZE)
        rank, groups, group_rank = (
            load.config.get(f"attention.{key}", Count)
            for key in ("q_lora_rank", "output_group_count", "output_lora_rank")
        )
        load.require(count % groups == 0, f"{groups} groups do not divide {count} heads")
        key_norm, self.query_norm = (
            load.floats(f"{prefix}attn_{name}_a_norm.weight", each) for name, each in (("kv", size), ("q", rank))
        )
        norms = torch.stack([torch.ones_like(key_norm), key_norm])
        heads = Heads(count, 1, size, size**-0.5, frequencies(load, size, tokens > 0), norms=norms, eps=eps)
        window = load.count("attention.sliding_window", MAX_WINDOW)
        self.latent = Latent(heads, load.floats(f"{prefix}attn_sinks.weight", count), window, groups)

        inputs = {f"{prefix}attn_q_a.weight": rank, f"{prefix}attn_kv.weight": size}
        queries = {f"{prefix}attn_q_b.weight": count * size}
        self.compressors = [Compressor(load, f"{prefix}attn", tokens, heads)] if tokens else []
        if tokens == INDEXED:
            scorers = load.count("attention.indexer.head_count", MAX_HEADS)
            key_size = load.count("attention.indexer.key_length", MAX_HEAD_SIZE)
            indexer = Heads(scorers, 1, key_size, 1.0, frequencies(load, key_size, True), eps=eps)
            self.compressors.append(Compressor(load, f"{prefix}indexer", tokens, indexer))
            self.chosen = load.count("attention.indexer.top_k", MAX_CHOSEN)
            inputs[f"{prefix}indexer.proj.weight"] = scorers
            queries[f"{prefix}indexer.attn_q_b.weight"] = scorers * key_size
        pending = sum(each.width for each in self.compressors)
        self.columns = [rank, size, sum(inputs.values()) - rank - size, pending]
        for compressor in self.compressors:
            inputs |= compressor.outputs
        self.inputs, self.queries = load.matrix(width, inputs), load.matrix(rank, queries)

        parts = {f"{prefix}attn_output_a.{group}": group_rank for group in range(groups)}
        load.stored(f"{prefix}attn_output_a.weight", groups * group_rank, count // groups * size)
        load.split(f"{prefix}attn_output_a.weight", parts)
        self.groups = tuple(load.matrix(count // groups * size, {name: group_rank})[0] for name in parts)
        self.output = load.matrix(groups * group_rank, {f"{prefix}attn_output_b.weight": width})
        self.window, self.pending = (
            Ring(window - 1, size, torch.float16),
            Ring(tokens * (1 + (tokens == INDEXED)), pending),
        )
        self.states = (self.window, *(each.keys for each in self.compressors), *[self.pending] * bool(tokens))

    def compress(self, pending: Tensor, batch: Batch) -> None:
        recent, start = self.pending.before(pending), 0
        for each in self.compressors:
            own = Recent(*(tensor[..., start : start + each.width] for tensor in recent))
            self.kernels.pool(own, each.pooling, each.heads, each.blocks, batch)
            start += each.width
        self.kernels.remember(recent, batch)

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        kernels, heads, blocks = self.kernels, self.latent.heads, None
        low, keys, weights, pending = kernels.linear(x, self.inputs).split(self.columns, 1)
        queries = kernels.linear(kernels.norm(low, self.query_norm, self.eps), self.queries)
        queries, scoring = queries.tensor_split([heads.queries * heads.size], 1)
        if self.compressors:
            self.compress(pending, batch)
            blocks = self.compressors[0].blocks
            for indexer in self.compressors[1:]:
                chosen = kernels.select(scoring, weights, indexer.heads, indexer.blocks, self.chosen, batch)
                blocks = blocks._replace(chosen=chosen)
        groups = kernels.attend_latent(queries, keys, self.latent, self.window.tensor, blocks, batch)
        return (
            kernels.linear(
                kernels.activate(kernels.linear_apart(groups, self.groups), Activation.IDENTITY), self.output
            ),
        )

    def store(self, x: Activations, batch: Batch) -> None:
        _, keys, _, pending = self.kernels.linear(x, self.inputs).split(self.columns, 1)
        if self.compressors:
            self.compress(pending, batch)
        silent = replace(self.latent, heads=replace(self.latent.heads, queries=0))
        self.kernels.attend_latent(keys[:, :0], keys, silent, self.window.tensor, None, batch)


def expert_table(load: Loader, name: str, count: int, used: int) -> Tensor:
    vocab = load.stored("token_embd.weight", None, None).shape[0]
    table = load.stored(name, vocab, used)
    load.require(table.type == QuantType.I32, f"the tensor {name} must be of type I32, not {table.type.name}")
    ids = table.data.view(np.int32)
    load.require(
        bool(ids.min() >= 0 and ids.max() < count), f"the tensor {name} names experts outside 0 to {count - 1}"
    )
    return torch.tensor(ids, device=load.kernels.device)


class Moe(Layer):
    """In the first layers, a token's id decides its experts."""

    def __init__(self, load: Loader, index: int, width: int) -> None:
        prefix, config = f"blk.{index}.", load.config
        count, used = config.get("expert_count", Count), config.get("expert_used_count", Count)
        gating = config.get("expert_gating_func", int, ROOT_SOFTPLUS)
        load.require(gating == ROOT_SOFTPLUS, f"the expert gating function {gating} is not supported")
        hashed = index < config.get("hash_layer_count", Size)
        routing = Routing(
            count,
            used,
            Score.ROOT_SOFTPLUS,
            bias=None if hashed else load.floats(f"{prefix}exp_probs_b.bias", count),
            normalised=config.get("expert_weights_norm", bool),
            scale=config.get("expert_weights_scale", float),
            table=expert_table(load, f"{prefix}ffn_gate_tid2eid.weight", count, used) if hashed else None,
        )
        load.unused.pop(f"{prefix}exp_probs_b_vl.bias", None)  # for the rows of pictures
        limit = load.per_layer("swiglu_clamp_exp", index, kind=float)
        shared_limit = load.per_layer("swiglu_clamp_shexp", index, limit, float)
        limit, shared_limit = (each if each > 0 else math.inf for each in (limit, shared_limit))
        self.router = Router(load, prefix, width, routing)
        self.experts = load_experts(load, prefix, self.router, width, Activation.SWIGLU, limit)
        self.shared = Mlp(load, prefix, width, Activation.SWIGLU, "_shexp", shared_limit)

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        ids, weights, _ = self.router(x, batch)
        finish = self.experts.start(x, ids, weights, x, batch)
        shared = self.shared(x, batch)
        return finish(), *shared


def block(load: Loader, index: int, eps: float) -> list[tuple[Connection, Layer]]:
    first, second = (
        Mixed(load, f"blk.{index}.hc_{name}", f"blk.{index}.{name}_norm.weight", eps) for name in ("attn", "ffn")
    )
    return [(first, LatentAttention(load, index, first.width, eps)), (second, Moe(load, index, first.width))]


def deepseek4(load: Loader) -> Decoder:
    eps = load.config.get("attention.layer_norm_rms_epsilon", Positive)
    layers = [each for index in range(load.trunk_layers()) for each in block(load, index, eps)]
    return Decoder(load, layers, Mixed(load, "output_hc", "output_norm.weight", eps, writes=False), eps)


def deepseek4_mtp(load: Loader, index: int, trunk: Decoder) -> Mtp:
    """In the block's file, `output_hc` is the block's own."""
    norm = f"blk.{index}.nextn.shared_head_norm.weight"
    final = Mixed(load, "output_hc", norm if load.has(norm) else "output_norm.weight", trunk.eps, writes=False)
    return Mtp(load, f"blk.{index}.", trunk, block(load, index, trunk.eps), final)

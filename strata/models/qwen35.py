"""`qwen35` and `qwen35moe` (Qwen3.5 and 3.6): gated DeltaNet and gated attention, each followed by a feed-forward."""

from dataclasses import replace

import torch
from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Heads, Recurrence, Routing
from strata.models.layers.attention import Attention, rope_frequencies
from strata.models.layers.decoder import Decoder, Layer, pre_norm_decoder
from strata.models.layers.mlp import Mlp
from strata.models.layers.moe import Router, load_experts
from strata.models.layers.mtp import Mtp, pre_norm_mtp
from strata.models.layers.recurrent import Recurrent, load_taps
from strata.models.loader import Count, Loader, Positive, Size


def delta_net(load: Loader, prefix: str, width: int, eps: float, sigmoid_gate: bool = False) -> Layer:
    size, groups, heads = (
        load.config.get(f"ssm.{key}", Count) for key in ("state_size", "group_count", "time_step_rank")
    )
    inner, channels = heads * size, (heads + 2 * groups) * size
    qkv, gate, alpha, beta = (f"{prefix}{name}.weight" for name in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"))
    load.split(f"{prefix}attn_qkv_gate.weight", {qkv: channels, gate: inner})
    load.split(f"{prefix}ssm_beta_alpha.weight", {beta: heads, alpha: heads})
    recurrence = Recurrence(
        delta_rule=True,
        heads=heads,
        groups=groups,
        key_size=size,
        value_size=size,
        taps=load_taps(load, prefix, channels),
        tap_bias=None,
        step_bias=load.floats(f"{prefix}ssm_dt.bias", heads),
        rates=load.floats(f"{prefix}ssm_a", heads),
        skip=None,
        norm=load.floats(f"{prefix}ssm_norm.weight", size).repeat(heads),
        eps=eps,
        sigmoid_gate=sigmoid_gate,
    )
    return Recurrent(load, prefix, width, recurrence, {gate: inner, qkv: channels, alpha: heads, beta: heads})


def rope_axes(load: Loader, pairs: int) -> Tensor:
    """M-RoPE deals its pairs out in turn to time, height and width, until a section is used up."""
    sections = [*load.config.get("rope.dimension_sections", list[Size], []), 0, 0, 0]
    axes = [pair % 3 * (pair < 3 * sections[pair % 3]) for pair in range(pairs)]
    return torch.tensor(axes, dtype=torch.int32, device=load.kernels.device)


def turned_heads(load: Loader, queries: int, keys: int, size: int, norms: str, eps: float) -> Heads:
    """`norms` is the name of two tensors, with {} for q and k."""
    frequencies = rope_frequencies(load, size)
    weights = torch.stack([load.floats(norms.format(name), size) for name in "qk"])
    axes = rope_axes(load, len(frequencies))
    return Heads(queries, keys, size, size**-0.5, frequencies, adjacent_pairs=False, norms=weights, eps=eps, axes=axes)


def attention_heads(load: Loader, prefix: str, eps: float) -> Heads:
    queries, keys, size = (
        load.config.get(f"attention.{key}", Count) for key in ("head_count", "head_count_kv", "key_length")
    )
    return replace(turned_heads(load, queries, keys, size, prefix + "attn_{}_norm.weight", eps), gated=True)


def attention(load: Loader, prefix: str, width: int, eps: float) -> Attention:
    return Attention(load, prefix, width, attention_heads(load, prefix, eps))


class Moe(Layer):
    def __init__(self, load: Loader, prefix: str, width: int) -> None:
        routing = Routing(load.config.get("expert_count", Count), load.config.get("expert_used_count", Count))
        # The shared expert's gate is one more row of the router.
        self.router = Router(load, prefix, width, routing, load.row(f"{prefix}ffn_gate_inp_shexp.weight", width))
        self.experts = load_experts(load, prefix, self.router, width, Activation.SWIGLU)
        self.shared = Mlp(load, prefix, width, Activation.SWIGLU, "_shexp")

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        ids, weights, logits = self.router(x, batch)
        finish = self.experts.start(x, ids, weights, x, batch)
        shared = self.shared(x, batch, gates=logits)
        return finish(), *shared


def feed_forward(load: Loader, prefix: str, width: int) -> Layer:
    routed = load.has(f"{prefix}ffn_gate_inp.weight")
    return Moe(load, prefix, width) if routed else Mlp(load, prefix, width, Activation.SWIGLU)


def qwen35(load: Loader) -> Decoder:
    width, eps = (
        load.config.get("embedding_length", Count),
        load.config.get("attention.layer_norm_rms_epsilon", Positive),
    )
    layers: list[tuple[str, Layer]] = []
    for index in range(load.trunk_layers()):
        prefix = f"blk.{index}."
        # This tensor tells a layer's kind under either way of declaring it; `attn_qkv` does not.
        mixer = (delta_net if load.has(f"{prefix}ssm_a") else attention)(load, prefix, width, eps)
        layers.append((f"{prefix}attn_norm.weight", mixer))
        layers.append((f"{prefix}post_attention_norm.weight", feed_forward(load, prefix, width)))
    return pre_norm_decoder(load, layers, eps)


def qwen35_mtp(load: Loader, index: int, trunk: Decoder) -> Mtp:
    prefix, width = f"blk.{index}.", trunk.width
    return pre_norm_mtp(
        load, prefix, trunk, attention(load, prefix, width, trunk.eps), feed_forward(load, prefix, width)
    )

"""`qwen35` and `qwen35moe` (Qwen3.5 and 3.6): gated DeltaNet and gated attention, each followed by a feed-forward."""

import torch
from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Heads, Recurrence, Routing
from strata.models.layers.attention import Attention, rope_frequencies
from strata.models.layers.decoder import Decoder, Layer
from strata.models.layers.mlp import Mlp
from strata.models.layers.moe import Router, load_experts
from strata.models.layers.mtp import Mtp
from strata.models.layers.recurrent import Recurrent, load_taps
from strata.models.loader import Count, Loader, Positive


def delta_net(load: Loader, prefix: str, width: int, eps: float) -> Layer:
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
    )
    return Recurrent(load, prefix, width, recurrence, {gate: inner, qkv: channels, alpha: heads, beta: heads})


def attention(load: Loader, prefix: str, width: int, eps: float) -> Attention:
    """M-RoPE deals its pairs out to three axes. Text has the same position on each, so every pair turns by that."""
    queries, keys, size = (
        load.config.get(f"attention.{key}", Count) for key in ("head_count", "head_count_kv", "key_length")
    )
    norms = torch.stack([load.floats(f"{prefix}attn_{name}_norm.weight", size) for name in "qk"])
    frequencies = rope_frequencies(load, size)
    heads = Heads(queries, keys, size, size**-0.5, frequencies, adjacent_pairs=False, norms=norms, eps=eps, gated=True)
    return Attention(load, prefix, width, heads)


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
    return Decoder(load, layers, eps)


def qwen35_mtp(load: Loader, index: int, trunk: Decoder) -> Mtp:
    prefix, width = f"blk.{index}.", trunk.width
    return Mtp(load, prefix, trunk, attention(load, prefix, width, trunk.eps), feed_forward(load, prefix, width))

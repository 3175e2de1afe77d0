"""`nemotron_h` and `nemotron_h_moe`: each layer is one of Mamba-2, attention without positions, experts or an MLP."""

from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Heads, Recurrence, Routing, Score
from strata.models.layers.attention import Attention
from strata.models.layers.decoder import Decoder, Layer, pre_norm_decoder
from strata.models.layers.mlp import Mlp
from strata.models.layers.moe import Router, load_experts
from strata.models.layers.mtp import Mtp, pre_norm_mtp
from strata.models.layers.recurrent import Recurrent, load_taps
from strata.models.loader import Count, Loader, Positive, Size


def mamba(load: Loader, prefix: str, width: int, eps: float) -> Layer:
    keys = ("inner_size", "state_size", "group_count", "time_step_rank")
    inner, state, groups, heads = (load.config.get(f"ssm.{key}", Count) for key in keys)
    load.require(inner % heads == 0, f"{heads} Mamba heads do not divide the inner size {inner}")
    channels, bias = inner + 2 * groups * state, f"{prefix}ssm_conv1d.bias"
    recurrence = Recurrence(
        delta_rule=False,
        heads=heads,
        groups=groups,
        key_size=state,
        value_size=inner // heads,
        taps=load_taps(load, prefix, channels),
        tap_bias=load.floats(bias, channels) if load.has(bias) else None,
        step_bias=load.floats(f"{prefix}ssm_dt.bias", heads),
        rates=load.floats(f"{prefix}ssm_a", heads),
        skip=load.floats(f"{prefix}ssm_d", heads),
        norm=load.floats(f"{prefix}ssm_norm.weight", inner),
        eps=eps,
    )
    return Recurrent(load, prefix, width, recurrence, {f"{prefix}ssm_in.weight": inner + channels + heads})


class Moe(Layer):
    """The routed experts may work in a narrower, latent space. The router and the shared expert never do."""

    def __init__(self, load: Loader, prefix: str, width: int, used: int) -> None:
        config = load.config
        count = load.stored(f"{prefix}ffn_gate_inp.weight", None, width).shape[0]  # `expert_count` is only the largest
        load.require(config.get("expert_group_count", int, 1) <= 1, "routing by groups of experts is not supported")
        routing = Routing(
            count,
            used,
            score=Score.SIGMOID,
            bias=load.floats(f"{prefix}exp_probs_b.bias", count),
            normalised=config.get("expert_weights_norm", bool, False),
            scale=config.get("expert_weights_scale", float, 0.0) or 1.0,
        )
        self.kernels, self.router = load.kernels, Router(load, prefix, width, routing)
        latent = config.get("moe_latent_size", Size, 0)
        self.narrow = load.matrix(width, {f"{prefix}ffn_latent_down.weight": latent}) if latent else ()
        self.widen = load.matrix(latent, {f"{prefix}ffn_latent_up.weight": width}) if latent else ()
        self.experts = load_experts(load, prefix, self.router, latent or width, Activation.RELU2)
        self.shared = Mlp(load, prefix, width, Activation.RELU2, "_shexp")

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        kernels = self.kernels
        ids, weights, _ = self.router(x, batch)
        latent = kernels.activate(kernels.linear(x, self.narrow), Activation.IDENTITY) if self.narrow else x
        finish = self.experts.start(latent, ids, weights, x, batch)
        shared, routed = self.shared(x, batch), finish()
        if self.widen:
            routed = kernels.linear(kernels.activate(routed, Activation.IDENTITY), self.widen)
        return routed, *shared


def feed_forward(load: Loader, index: int, width: int) -> Layer:
    prefix = f"blk.{index}."
    if load.has(f"{prefix}ffn_gate_inp.weight"):
        return Moe(load, prefix, width, load.per_layer("expert_used_count", index))
    return Mlp(load, prefix, width, Activation.RELU2)


def attention(load: Loader, index: int, width: int) -> Attention:
    queries, keys = (load.per_layer(f"attention.{key}", index) for key in ("head_count", "head_count_kv"))
    size = load.config.get("attention.key_length", Count)
    load.require(queries > 0 and keys > 0, f"block {index} has no attention heads")
    return Attention(load, f"blk.{index}.", width, Heads(queries, keys, size, size**-0.5, frequencies=None))


def nemotron_h(load: Loader) -> Decoder:
    config, layers = load.config, []
    width = config.get("embedding_length", Count)
    eps = config.get("attention.layer_norm_rms_epsilon", Positive, None)
    eps = eps or config.get("attention.layer_norm_epsilon", Positive)
    for index in range(load.trunk_layers()):
        prefix = f"blk.{index}."
        layer: Layer
        if load.per_layer("feed_forward_length", index):
            layer = feed_forward(load, index, width)
        elif load.per_layer("attention.head_count_kv", index):
            layer = attention(load, index, width)
        else:
            layer = mamba(load, prefix, width, eps)
        layers.append((f"{prefix}attn_norm.weight", layer))
    return pre_norm_decoder(load, layers, eps)


def nemotron_h_mtp(load: Loader, index: int, trunk: Decoder) -> Mtp:
    """The last norm is centred in llama.cpp and not in vLLM. The choice moves only the acceptance rate."""
    layers = attention(load, index, trunk.width), feed_forward(load, index, trunk.width)
    return pre_norm_mtp(load, f"blk.{index}.", trunk, *layers, centred=True)

"""`llama` and `granitemoe`: Granite is a Llama with four scale factors, and either may have experts."""

from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Heads, Routing
from strata.models.layers.attention import Attention, rope_frequencies
from strata.models.layers.decoder import Decoder, Layer, Scales, pre_norm_decoder
from strata.models.layers.mlp import Mlp
from strata.models.layers.moe import Router, load_experts
from strata.models.loader import Count, Loader, Positive


class Moe(Layer):
    def __init__(self, load: Loader, prefix: str, width: int) -> None:
        routing = Routing(load.config.get("expert_count", Count), load.config.get("expert_used_count", Count))
        self.router = Router(load, prefix, width, routing)
        self.experts = load_experts(load, prefix, self.router, width, Activation.SWIGLU)

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, ...]:
        ids, weights, _ = self.router(x, batch)
        return (self.experts.start(x, ids, weights, x, batch)(),)


def llama(load: Loader) -> Decoder:
    config = load.config
    width, queries = config.get("embedding_length", Count), config.get("attention.head_count", Count)
    size = config.get("attention.key_length", Count, max(1, width // queries))
    keys, scale = config.get("attention.head_count_kv", Count, queries), config.get("attention.scale", float, 0.0)
    heads = Heads(queries, keys, size, scale or size**-0.5, rope_frequencies(load, size))
    layers: list[tuple[str, Layer]] = []
    for index in range(config.get("block_count", Count)):
        prefix = f"blk.{index}."
        layers.append((f"{prefix}attn_norm.weight", Attention(load, prefix, width, heads)))
        routed = load.has(f"{prefix}ffn_gate_inp.weight")
        feed_forward = Moe(load, prefix, width) if routed else Mlp(load, prefix, width, Activation.SWIGLU)
        layers.append((f"{prefix}ffn_norm.weight", feed_forward))
    embedding, residual, logits = (
        config.get(f"{name}_scale", float, 0.0) or 1.0 for name in ("embedding", "residual", "logit")
    )
    eps = config.get("attention.layer_norm_rms_epsilon", Positive)
    return pre_norm_decoder(load, layers, eps, Scales(embedding, residual, 1 / logits))

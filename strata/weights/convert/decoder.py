"""What Llama and its descendants share: embeddings, norms and rotary attention."""

import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.family import Family, block
from strata.weights.convert.keys import Positive, Size, require
from strata.weights.convert.weight import NamedWeights, Weight
from strata.weights.metadata import Metadata


class Decoder(Family):
    """A family adds its keys in `describe`, and its feed-forward tensors in `feed_forward`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        self.layers = config.get("num_hidden_layers", Size)
        self.inner = config.get("intermediate_size", Size)
        require(config, hidden_act="silu")

        # transformers 5 gathers under `rope_parameters` what used to be `rope_scaling` and `rope_theta`.
        rope = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
        self.rope = Metadata(rope, source="the rope scaling in config.json")
        self.rope_base = self.rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10000.0))
        self.rope_type = self.rope.get("rope_type", str, self.rope.get("type", str, "default"))
        if self.rope_type not in ("default", "llama3"):
            raise StrataError(f"the rope scaling {self.rope_type!r} is not supported, only llama3")
        if any(keys.get("partial_rotary_factor", float, 1) != 1 for keys in (config, self.rope)):
            raise StrataError("a partial_rotary_factor other than 1 is not supported")

    def describe(self, writer: GGUFWriter, mtp: int) -> None:
        super().describe(writer, mtp)
        writer.add_block_count(self.layers)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_layer_norm_rms_eps(self.config.get("rms_norm_eps", Positive, 1e-6))
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)

    def weights(self) -> NamedWeights:
        yield "token_embd.weight", self.take("model.embed_tokens.weight", self.vocab_size, self.width)
        if self.rope_type == "llama3":
            yield "rope_freqs.weight", Weight.of(self._llama3_rope_divisors())
        for index in range(self.layers):
            yield from block(index, self._layer(f"model.layers.{index}."))
        yield "output_norm.weight", self.take("model.norm.weight", self.width)
        yield from self.head()

    def feed_forward(self, layer: str) -> NamedWeights:
        raise NotImplementedError

    def _layer(self, layer: str) -> NamedWeights:
        yield "attn_norm", self.take(layer + "input_layernorm.weight", self.width)
        yield from self.paired_attention(layer + "self_attn.")
        self.checkpoint.remaining.pop(layer + "self_attn.rotary_emb.inv_freq", None)  # follows from the base
        yield "ffn_norm", self.take(layer + "post_attention_layernorm.weight", self.width)
        yield from self.feed_forward(layer)

    def _llama3_rope_divisors(self) -> np.ndarray:
        """Pairs that turn often within the trained context keep their rate; those that turn rarely are slowed."""
        factor, low, high, context = (
            self.rope.get(key, Positive)
            for key in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        )
        turns = context / (2 * np.pi) * self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        return 1 / np.interp(turns, [low, high], [1 / factor, 1])

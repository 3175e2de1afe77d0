"""What Llama and its descendants share: embeddings, norms and rotary attention."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, Weight
from strata.weights.metadata import Metadata

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]
NamedWeights = Iterator[tuple[str, Weight]]


class Decoder:
    """A family adds its keys in `describe`, and its feed-forward tensors in `feed_forward`."""

    architecture: str

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.take = checkpoint, checkpoint.take
        self.config = config = checkpoint.config
        self.vocab_size = config.get("vocab_size", Size)
        self.layers = config.get("num_hidden_layers", Size)
        self.width = config.get("hidden_size", Size)
        self.inner = config.get("intermediate_size", Size)
        self.heads = config.get("num_attention_heads", Size)
        self.kv_heads = config.get("num_key_value_heads", Size, self.heads)
        self.head_size = config.get("head_dim", Size, self.width // self.heads)
        if self.head_size % 2:
            raise StrataError(f"the odd head size {self.head_size} is not supported")
        if (activation := config.get("hidden_act", str, "silu")) != "silu":
            raise StrataError(f"the activation {activation!r} is not supported, only silu")

        # transformers 5 gathers under `rope_parameters` what used to be `rope_scaling` and `rope_theta`.
        rope = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
        self.rope = Metadata(rope, source="the rope scaling in config.json")
        self.rope_base = self.rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10000.0))
        self.rope_type = self.rope.get("rope_type", str, self.rope.get("type", str, "default"))
        if self.rope_type not in ("default", "llama3"):
            raise StrataError(f"the rope scaling {self.rope_type!r} is not supported, only llama3")
        if any(keys.get("partial_rotary_factor", float, 1) != 1 for keys in (config, self.rope)):
            raise StrataError("a partial_rotary_factor other than 1 is not supported")

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_block_count(self.layers)
        writer.add_context_length(self.config.get("max_position_embeddings", Size, 2048))
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.config.get("rms_norm_eps", Positive, 1e-6))
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)

    def weights(self) -> NamedWeights:
        yield "token_embd.weight", self.take("model.embed_tokens.weight", self.vocab_size, self.width)
        if self.rope_type == "llama3":
            yield "rope_freqs.weight", Weight.of(self._llama3_rope_divisors())
        for index in range(self.layers):
            layer = f"model.layers.{index}."
            for name, weight in (
                ("attn_norm", self.take(layer + "input_layernorm.weight", self.width)),
                *self._attention(layer + "self_attn."),
                ("ffn_norm", self.take(layer + "post_attention_layernorm.weight", self.width)),
                *self.feed_forward(layer),
            ):
                yield f"blk.{index}.{name}.weight", weight
        yield "output_norm.weight", self.take("model.norm.weight", self.width)
        if "lm_head.weight" in self.checkpoint.remaining or not self.config.get("tie_word_embeddings", bool, False):
            yield "output.weight", self.take("lm_head.weight", self.vocab_size, self.width)

    def feed_forward(self, layer: str) -> NamedWeights:
        raise NotImplementedError

    def _attention(self, prefix: str) -> NamedWeights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield "attn_q", self._pair_up(self.take(prefix + "q_proj.weight", queries, self.width))
        yield "attn_k", self._pair_up(self.take(prefix + "k_proj.weight", keys, self.width))
        yield "attn_v", self.take(prefix + "v_proj.weight", keys, self.width)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.width, queries)
        self.checkpoint.remaining.pop(prefix + "rotary_emb.inv_freq", None)  # in old checkpoints; follows from the base

    def _pair_up(self, weight: Weight) -> Weight:
        """transformers rotates a head's value i with i + half, and a GGUF 2i with 2i + 1."""
        halves = weight.row_numbers().reshape(-1, 2, self.head_size // 2)
        return weight.select(halves.swapaxes(1, 2).reshape(-1))

    def _llama3_rope_divisors(self) -> np.ndarray:
        """Pairs that turn often within the trained context keep their rate; those that turn rarely are slowed."""
        factor, low, high, context = (
            self.rope.get(key, Positive)
            for key in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        )
        turns = context / (2 * np.pi) * self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        return 1 / np.interp(turns, [low, high], [1 / factor, 1])

"""What all families share: sizes, embeddings, attention projections and experts."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.keys import Size
from strata.weights.convert.quantised import Quantised
from strata.weights.convert.tower import Tower
from strata.weights.convert.weight import NamedWeights, Weight


class Family:
    """A family names its tensors in `weights`, and adds its keys in `describe`."""

    architecture: str
    tower: type[Tower] | None = None
    may_be_quantised = False
    chat_template: Path | None = None  # for checkpoints that have none
    has_mtp = False  # in the model's own file

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = config = checkpoint.config
        if config.get("quantization_config", dict, None) and not self.may_be_quantised:
            raise StrataError(f"{checkpoint.folder}: quantised checkpoints (quantization_config) are not supported")
        self.take = Quantised(checkpoint).take if self.may_be_quantised else checkpoint.take
        self.vocab_size = config.get("vocab_size", Size)
        self.width = config.get("hidden_size", Size)
        self.heads = config.get("num_attention_heads", Size)
        self.kv_heads = config.get("num_key_value_heads", Size, self.heads)
        head_size = config.get("attention_head_dim", Size, self.width // self.heads)
        self.head_size = config.get("head_dim", Size, head_size)
        if self.head_size % 2:
            raise StrataError(f"the odd head size {self.head_size} is not supported")

    def describe(self, writer: GGUFWriter, mtp: int) -> None:
        """`mtp` is the number of MTP blocks in the file."""
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.config.get("max_position_embeddings", Size, 2048))
        writer.add_embedding_length(self.width)
        writer.add_head_count(self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)

    def weights(self) -> NamedWeights:
        raise NotImplementedError

    def mtp_file(self) -> NamedWeights:
        """The tensors of an MTP block that is published as a file of its own."""
        yield from ()

    def head(self) -> NamedWeights:
        if "lm_head.weight" in self.checkpoint.remaining or not self.config.get("tie_word_embeddings", bool, False):
            yield "output.weight", self.take("lm_head.weight", self.vocab_size, self.width)

    def paired_attention(self, prefix: str) -> NamedWeights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield "attn_q", self._pair_up(self.take(prefix + "q_proj.weight", queries, self.width))
        yield "attn_k", self._pair_up(self.take(prefix + "k_proj.weight", keys, self.width))
        yield "attn_v", self.take(prefix + "v_proj.weight", keys, self.width)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.width, queries)

    def take_experts(self, prefix: str, matrix: str, count: int, *shape: int) -> Weight:
        """A checkpoint has one tensor for all experts, or one for each."""
        if prefix + matrix in self.checkpoint.remaining:
            return self.take(prefix + matrix, count, *shape)
        experts = [self.take(f"{prefix}{index}.{matrix}.weight", *shape) for index in range(count)]
        if any(expert.type != experts[0].type for expert in experts):
            raise StrataError(f"the tensors {prefix}*.{matrix}.weight are not all quantised alike")
        return Weight.stack(experts)

    def gated_experts(self, prefix: str, matrices: tuple[str, str, str], count: int, inner: int) -> NamedWeights:
        gate, up, down = matrices
        if prefix + "gate_up_proj" in self.checkpoint.remaining:
            fused = self.take(prefix + "gate_up_proj", count, 2 * inner, self.width)
            yield "ffn_gate_exps", fused.cut(0, inner)
            yield "ffn_up_exps", fused.cut(inner, 2 * inner)
        else:
            yield "ffn_gate_exps", self.take_experts(prefix, gate, count, inner, self.width)
            yield "ffn_up_exps", self.take_experts(prefix, up, count, inner, self.width)
        yield "ffn_down_exps", self.take_experts(prefix, down, count, self.width, inner)

    def _pair_up(self, weight: Weight) -> Weight:
        """transformers rotates a head's value i with i + half, and a GGUF 2i with 2i + 1."""
        halves = weight.row_numbers().reshape(-1, 2, self.head_size // 2)
        return weight.select(halves.swapaxes(1, 2).reshape(-1))


def block(index: int, weights: Iterable[tuple[str, Weight]]) -> NamedWeights:
    """The full names of a block's tensors."""
    for name, weight in weights:
        suffix = "" if name in ("ssm_a", "ssm_d") or name.endswith(".bias") else ".weight"
        yield f"blk.{index}.{name}{suffix}", weight
        if weight.factors:
            yield f"blk.{index}.{name}.scale", Weight.of(np.array(weight.factors))

"""What all families share: sizes, embeddings, attention projections and experts."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.keys import Size
from strata.weights.convert.quantised import QuantisedReader
from strata.weights.convert.tower import Tower
from strata.weights.convert.weight import NamedWeights, Weight


class Family:
    """The converter of one architecture. A subclass names its tensors in `weights`, and adds its keys in `describe`."""

    architecture: str
    tower: type[Tower] | None = None
    may_be_quantised = False
    chat_template: Path | None = None  # This is used for checkpoints that have none.
    tokenizer_model = "llama"  # This is the GGUF's name for the family's BPE, if that has byte fallback.
    visible_tokens: tuple[str, ...] = ()  # These become user-defined tokens, though the checkpoint calls them special.
    head_dim_key = "head_dim"  # This is the setting that gives the size of a KV head.
    has_mtp = False  # Whether the model's own file holds an MTP block.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        config = checkpoint.config
        self.config = config
        may_be_quantised = self.may_be_quantised or checkpoint.decodes_quantised
        if config.get("quantization_config", dict, None) and not may_be_quantised:
            raise StrataError(f"{checkpoint.folder}: quantised checkpoints (quantization_config) are not supported")
        self.take = QuantisedReader(checkpoint).take if self.may_be_quantised else checkpoint.take
        self.vocab_size = config.get("vocab_size", Size)
        self.hidden_size = config.get("hidden_size", Size)
        self.num_heads = config.get("num_attention_heads", Size)
        self.num_kv_heads = config.get("num_key_value_heads", Size, self.num_heads)
        default_head_dim = config.get("attention_head_dim", Size, self.hidden_size // self.num_heads)
        self.head_dim = config.get(self.head_dim_key, Size, default_head_dim)
        if self.head_dim % 2:
            raise StrataError(f"the odd head size {self.head_dim} is not supported")

    def describe(self, writer: GGUFWriter, num_mtp_layers: int) -> None:
        """Add the model's keys, for a file that holds `num_mtp_layers` MTP blocks."""
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.config.get("max_position_embeddings", Size, 2048))
        writer.add_embedding_length(self.hidden_size)
        writer.add_head_count(self.num_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)

    def weights(self) -> NamedWeights:
        """Yield the tensors of the model's file, under their GGUF names."""
        raise NotImplementedError

    def mtp_file(self) -> NamedWeights:
        """Yield the tensors of an MTP block that is published as a file of its own."""
        yield from ()

    def head(self, tied_by_default: bool = False) -> NamedWeights:
        """Yield the output matrix, unless it is tied to the embeddings."""
        is_tied = self.config.get("tie_word_embeddings", bool, tied_by_default)
        if "lm_head.weight" in self.checkpoint.remaining or not is_tied:
            yield "output.weight", self.take("lm_head.weight", self.vocab_size, self.hidden_size)

    def paired_attention(self, prefix: str) -> NamedWeights:
        """Yield the attention projections, with queries and keys reordered for RoPE on adjacent pairs."""
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        yield "attn_q", self._pair_up(self.take(prefix + "q_proj.weight", q_size, self.hidden_size))
        yield "attn_k", self._pair_up(self.take(prefix + "k_proj.weight", kv_size, self.hidden_size))
        yield "attn_v", self.take(prefix + "v_proj.weight", kv_size, self.hidden_size)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.hidden_size, q_size)

    def mlp(self, prefix: str, inner_size: int, suffix: str = "") -> NamedWeights:
        """Yield the matrices of a gated MLP. A shared expert has a `suffix` on its names."""
        parts = {"gate_proj": inner_size, "up_proj": inner_size}
        gate, up = self.take_parts(prefix, "gate_up_proj", parts, self.hidden_size)
        yield "ffn_gate" + suffix, gate
        yield "ffn_up" + suffix, up
        yield "ffn_down" + suffix, self.take(prefix + "down_proj.weight", self.hidden_size, inner_size)

    def take_parts(self, prefix: str, fused: str, parts: dict[str, int], *other_axes: int) -> list[Weight]:
        """Take the weights of modules with so many outputs each. They may lie one below the other in `fused`."""
        if f"{prefix}{fused}.weight" not in self.checkpoint.remaining:
            return [self.take(f"{prefix}{name}.weight", size, *other_axes) for name, size in parts.items()]
        whole = self.take(f"{prefix}{fused}.weight", sum(parts.values()), *other_axes)
        bounds = pairwise(accumulate(parts.values(), initial=0))
        return [whole.select(whole.row_numbers()[start:stop]) for start, stop in bounds]

    def take_experts(self, prefix: str, matrix: str, num_experts: int, *shape: int) -> Weight:
        """Take one matrix of all experts as a stack. A checkpoint has one tensor for all experts, or one for each."""
        if prefix + matrix in self.checkpoint.remaining:
            return self.take(prefix + matrix, num_experts, *shape)
        experts = [self.take(f"{prefix}{index}.{matrix}.weight", *shape) for index in range(num_experts)]
        if any(expert.type != experts[0].type for expert in experts):
            raise StrataError(f"the tensors {prefix}*.{matrix}.weight are not all quantised alike")
        return Weight.stack(experts)

    def gated_experts(
        self, prefix: str, matrices: tuple[str, str, str], num_experts: int, inner_size: int
    ) -> NamedWeights:
        """Yield the experts' gate, up and down stacks. `matrices` are the checkpoint's names for the three."""
        gate, up, down = matrices
        if prefix + "gate_up_proj" in self.checkpoint.remaining:
            fused = self.take(prefix + "gate_up_proj", num_experts, 2 * inner_size, self.hidden_size)
            yield "ffn_gate_exps", fused.cut(0, inner_size)
            yield "ffn_up_exps", fused.cut(inner_size, 2 * inner_size)
        else:
            yield "ffn_gate_exps", self.take_experts(prefix, gate, num_experts, inner_size, self.hidden_size)
            yield "ffn_up_exps", self.take_experts(prefix, up, num_experts, inner_size, self.hidden_size)
        yield "ffn_down_exps", self.take_experts(prefix, down, num_experts, self.hidden_size, inner_size)

    def _pair_up(self, weight: Weight) -> Weight:
        """Reorder each head's rows, since transformers rotates value i with i + half, and a GGUF 2i with 2i + 1."""
        halves = weight.row_numbers().reshape(-1, 2, self.head_dim // 2)
        return weight.select(halves.swapaxes(1, 2).reshape(-1))


def block(index: int, weights: Iterable[tuple[str, Weight]]) -> NamedWeights:
    """Yield a block's tensors under their full names, each followed by its NVFP4 factors if it has any."""
    for name, weight in weights:
        suffix = "" if name in ("ssm_a", "ssm_d") or name.endswith((".bias", ".scale")) else ".weight"
        yield f"blk.{index}.{name}{suffix}", weight
        if weight.factors:
            yield f"blk.{index}.{name}.scale", Weight.of(np.array(weight.factors))

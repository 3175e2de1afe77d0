"""Qwen3.5 and 3.6: gated DeltaNet or gated attention, then an MLP or routed experts."""

from typing import Literal

import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.family import Family, block
from strata.weights.convert.keys import Count, Positive, Size, require
from strata.weights.convert.qwen_vit import QwenVit
from strata.weights.convert.weight import NamedWeights, Weight
from strata.weights.metadata import Metadata


class Qwen35(Family):
    architecture = "qwen35"
    tower = QwenVit

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        self.layers = config.get("num_hidden_layers", Size)
        self.key_heads = config.get("linear_num_key_heads", Size)
        self.value_heads = config.get("linear_num_value_heads", Size)
        self.state_size = config.get("linear_key_head_dim", Size)
        self.taps = config.get("linear_conv_kernel_dim", Size)
        require(config, hidden_act="silu", linear_value_head_dim=self.state_size)
        if self.value_heads % self.key_heads:
            raise StrataError(f"{self.value_heads} value heads do not divide among {self.key_heads} key heads")

        kinds = list[Literal["linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"]]
        named = config.get("layer_types", kinds, [])
        self.kinds = [kind if kind == "linear_attention" else "full_attention" for kind in named]
        self.interval = config.get("full_attention_interval", Size, 4)
        if self.kinds and len(self.kinds) != self.layers:
            raise StrataError(f"layer_types names {len(self.kinds)} layers, but num_hidden_layers is {self.layers}")
        if "full_attention" in self.kinds:
            self.interval = self.kinds.index("full_attention") + 1
        self.rope = Metadata(config.get("rope_parameters", dict), source="the rope_parameters of config.json")
        if (rope_type := self.rope.get("rope_type", str, "default")) != "default":
            raise StrataError(f"the rope scaling {rope_type!r} is not supported")

        checkpoint.rename("model.language_model.", "model.")
        self.has_mtp = "mtp.fc.weight" in checkpoint.remaining

    def describe(self, writer: GGUFWriter, mtp: int) -> None:
        super().describe(writer, mtp)
        config = self.config
        writer.add_block_count(self.layers + mtp)
        if mtp:
            writer.add_nextn_predict_layers(mtp)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", Positive, 1e-6))
        rotated = self.rope.get("partial_rotary_factor", Positive, config.get("partial_rotary_factor", Positive, 0.25))
        writer.add_rope_dimension_count(int(self.head_size * min(rotated, 1)))
        writer.add_rope_freq_base(self.rope.get("rope_theta", Positive))
        sections = self.rope.get("mrope_section", tuple[Count, Count, Count], (11, 11, 10))
        writer.add_rope_dimension_sections([*sections, 0])
        writer.add_full_attention_interval(self.interval)
        recurrent = [self.is_recurrent(index) for index in range(self.layers)]
        if recurrent != [(index + 1) % self.interval != 0 for index in range(self.layers)]:
            writer.add_array(f"{self.architecture}.attention.recurrent_layers", recurrent + [False] * mtp)
        writer.add_ssm_conv_kernel(self.taps)
        writer.add_ssm_state_size(self.state_size)
        writer.add_ssm_group_count(self.key_heads)
        writer.add_ssm_time_step_rank(self.value_heads)
        writer.add_ssm_inner_size(self.value_heads * self.state_size)
        self.describe_feed_forward(writer)

    def weights(self) -> NamedWeights:
        yield "token_embd.weight", self.take("model.embed_tokens.weight", self.vocab_size, self.width)
        for index in range(self.layers):
            yield from block(index, self.layer(f"model.layers.{index}.", self.is_recurrent(index)))
        yield "output_norm.weight", self.norm("model.norm", self.width)
        yield from self.head()
        if self.has_mtp:
            yield from block(self.layers, self._mtp())

    def describe_feed_forward(self, writer: GGUFWriter) -> None:
        writer.add_feed_forward_length(self.config.get("intermediate_size", Size))

    def feed_forward(self, prefix: str) -> NamedWeights:
        return self.mlp(prefix, self.config.get("intermediate_size", Size))

    def mlp(self, prefix: str, inner: int, suffix: str = "") -> NamedWeights:
        yield "ffn_gate" + suffix, self.take(prefix + "gate_proj.weight", inner, self.width)
        yield "ffn_up" + suffix, self.take(prefix + "up_proj.weight", inner, self.width)
        yield "ffn_down" + suffix, self.take(prefix + "down_proj.weight", self.width, inner)

    def is_recurrent(self, index: int) -> bool:
        return self.kinds[index] == "linear_attention" if self.kinds else (index + 1) % self.interval != 0

    def norm(self, name: str, size: int) -> Weight:
        """The checkpoint stores each scale less one."""
        return Weight.of(self.take(name + ".weight", size).load() + 1)

    def layer(self, prefix: str, recurrent: bool) -> NamedWeights:
        yield "attn_norm", self.norm(prefix + "input_layernorm", self.width)
        yield from self.delta_net(prefix + "linear_attn.") if recurrent else self.attention(prefix + "self_attn.")
        yield "post_attention_norm", self.norm(prefix + "post_attention_layernorm", self.width)
        yield from self.feed_forward(prefix + "mlp.")

    def attention(self, prefix: str) -> NamedWeights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield "attn_q", self.take(prefix + "q_proj.weight", 2 * queries, self.width)  # each head's query, then its gate
        yield "attn_k", self.take(prefix + "k_proj.weight", keys, self.width)
        yield "attn_v", self.take(prefix + "v_proj.weight", keys, self.width)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.width, queries)
        yield "attn_q_norm", self.norm(prefix + "q_norm", self.head_size)
        yield "attn_k_norm", self.norm(prefix + "k_norm", self.head_size)

    def delta_net(self, prefix: str) -> NamedWeights:
        """transformers keeps the value heads of one key head together. In a GGUF, head j has key head j % key_heads."""
        count, size = self.value_heads, self.state_size
        unmoved, inner = 2 * self.key_heads * size, count * size
        qkv = self.take(prefix + "in_proj_qkv.weight", unmoved + inner, self.width)
        heads = np.arange(count).reshape(self.key_heads, -1).T.reshape(-1)
        values = np.arange(inner).reshape(count, size)[heads].reshape(-1)
        channels = np.concatenate([np.arange(unmoved), unmoved + values])
        yield "attn_qkv", qkv.select(channels)
        yield "attn_gate", self.take(prefix + "in_proj_z.weight", inner, self.width).select(values)
        yield "ssm_alpha", self.take(prefix + "in_proj_a.weight", count, self.width).select(heads)
        yield "ssm_beta", self.take(prefix + "in_proj_b.weight", count, self.width).select(heads)
        yield "ssm_a", Weight.of(-np.exp(self.take(prefix + "A_log", count).load()[heads]))
        yield "ssm_dt.bias", Weight.of(self.take(prefix + "dt_bias", count).load()[heads])
        yield "ssm_conv1d", self.take(prefix + "conv1d.weight", len(channels), 1, self.taps).select(channels)
        yield "ssm_norm", self.take(prefix + "norm.weight", size)
        yield "ssm_out", self.take(prefix + "out_proj.weight", self.width, inner).select_columns(values)

    def _mtp(self) -> NamedWeights:
        yield "nextn.enorm", self.norm("mtp.pre_fc_norm_embedding", self.width)
        yield "nextn.hnorm", self.norm("mtp.pre_fc_norm_hidden", self.width)
        yield "nextn.eh_proj", self.take("mtp.fc.weight", self.width, 2 * self.width)
        yield from self.layer("mtp.layers.0.", recurrent=False)
        yield "nextn.shared_head_norm", self.norm("mtp.norm", self.width)


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.experts = self.config.get("num_experts", Size)
        self.inner = self.config.get("moe_intermediate_size", Size)
        self.shared = self.config.get("shared_expert_intermediate_size", Size)

    def describe_feed_forward(self, writer: GGUFWriter) -> None:
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.config.get("num_experts_per_tok", Size))
        writer.add_expert_feed_forward_length(self.inner)
        writer.add_expert_shared_feed_forward_length(self.shared)

    def feed_forward(self, prefix: str) -> NamedWeights:
        yield "ffn_gate_inp", self.take(prefix + "gate.weight", self.experts, self.width)
        matrices = "gate_proj", "up_proj", "down_proj"
        yield from self.gated_experts(prefix + "experts.", matrices, self.experts, self.inner)
        yield "ffn_gate_inp_shexp", Weight.of(self.take(prefix + "shared_expert_gate.weight", 1, self.width).load()[0])
        yield from self.mlp(prefix + "shared_expert.", self.shared, "_shexp")

"""GLM-5.3-Flash: hyper-connections, Kimi Delta Attention or latent attention with an indexer, and experts."""

from typing import Literal

import numpy as np
from gguf import GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.family import Family, block
from strata.weights.convert.keys import Count, Positive, Size, add_keys, require
from strata.weights.convert.weight import NamedWeights, Weight
from strata.weights.metadata import Metadata

LayerType = Literal["linear_attention", "indexed_attention", "full_attention", "deepseek_sparse_attention"]
SIGMOID = 2  # This is GGUF's number for the router's function.
INDEXER_EPS = 1e-6  # transformers has no setting for the layer norm on the indexer's keys.
DEFAULT_DECAY_BOUND = -5.0


def transposed(stack: Weight) -> Weight:
    """Return a stack with each of its matrices transposed. They must be small enough to be read whole."""
    count, num_rows, num_columns = stack.shape

    def read(rows: np.ndarray) -> np.ndarray:
        matrices, columns = np.divmod(rows, num_columns)
        values = np.empty((len(rows), num_rows), np.float32)
        for matrix in np.unique(matrices):
            whole = stack.read(matrix * num_rows + np.arange(num_rows))
            values[matrices == matrix] = whole.T[columns[matrices == matrix]]
        return values

    return Weight((count, num_columns, num_rows), read)


class Glm5Next(Family):
    architecture = "glm5-next"
    may_be_quantised = True
    head_dim_key = "kv_lora_rank"  # To a GGUF, the latent is the one KV head.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        require(config, hidden_act="silu", qk_rope_head_dim=0, n_group=1, index_kpool_always_select_tail=True)
        self.num_layers = config.get("num_hidden_layers", Size)
        self.hc_mult = config.get("hc_mult", Size, 4)
        self.query_rank = config.get("q_lora_rank", Size)
        self.key_dim = config.get("qk_nope_head_dim", Size)
        self.value_dim = config.get("v_head_dim", Size)
        self.num_index_heads = config.get("index_n_heads", Size)
        self.index_head_dim = config.get("index_head_dim", Size)
        self.block_size = config.get("index_kpool", Size)
        self.num_experts = config.get("n_routed_experts", Size)
        self.num_shared_experts = config.get("n_shared_experts", Size, 1)
        self.expert_size = config.get("moe_intermediate_size", Size)
        self.dense_size = config.get("intermediate_size", Size)
        self._read_delta_settings()
        self._read_layer_kinds()

        checkpoint.rename("model.language_model.", "model.")
        checkpoint.rename_matches(r"\.(attn|ffn)_hc\.", r".hc_\1_")  # These are mlx-vlm's names.
        checkpoint.leave_out(("model.visual.",), "images are not supported for GLM")
        self.has_mtp = f"model.layers.{self.num_layers}.eh_proj.weight" in checkpoint.remaining

    def _read_delta_settings(self) -> None:
        """Read the settings of Kimi Delta Attention. The release nests them, and transformers also saves them flat."""
        config = self.config
        nested = Metadata(config.get("linear_attn_config", dict, {}), source="the linear_attn_config of config.json")
        self.delta_dim = nested.get("head_dim", Size, None) or config.get("linear_head_dim", Size)
        self.conv_kernel = nested.get("short_conv_kernel_size", Size, config.get("linear_conv_kernel_dim", Size, 4))
        num_heads = nested.get("num_heads", Size, None) or config.get("linear_num_heads", Size)
        if num_heads != self.num_heads:
            raise StrataError(f"{num_heads} recurrent heads beside {self.num_heads} of attention are not supported")
        self.decay_bound = nested.get("gate_lower_bound", float, config.get("linear_lower_bound", float, None))
        if self.decay_bound is None and config.get("linear_attn_config", dict, None):
            require(nested, safe_gate=True)
            self.decay_bound = DEFAULT_DECAY_BOUND
        if self.decay_bound is None or self.decay_bound >= 0:
            raise StrataError("decays without a negative linear_lower_bound are not supported")

    def _read_layer_kinds(self) -> None:
        config = self.config
        kinds = config.get("layer_types", list[LayerType])
        if len(kinds) != self.num_layers:
            raise StrataError(f"layer_types names {len(kinds)} layers, but num_hidden_layers is {self.num_layers}")
        self.attends = [kind != "linear_attention" for kind in kinds]
        indexers = config.get("indexer_types", list[str], [])
        if any(attends and indexer != "full" for attends, indexer in zip(self.attends, indexers, strict=False)):
            raise StrataError("layers that reuse another layer's selection (indexer_types) are not supported")
        mlps = config.get("mlp_layer_types", list[Literal["dense", "sparse"]], [])
        self.num_dense_layers = mlps.count("dense") if mlps else config.get("first_k_dense_replace", Count)
        if "sparse" in mlps[: self.num_dense_layers]:
            raise StrataError("dense layers after layers with experts (mlp_layer_types) are not supported")

    def describe(self, writer: GGUFWriter, num_mtp_layers: int) -> None:
        super().describe(writer, num_mtp_layers)
        config = self.config
        blocks = self.num_layers + num_mtp_layers
        clamps = [config.get("swiglu_limit", Positive, 10.0)] * blocks
        keys = {
            "block_count": blocks,
            "nextn_predict_layers": num_mtp_layers or None,
            "attention.head_count_kv": [int(attends) for attends in self.attends] + [1] * num_mtp_layers,
            "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", Positive, 1e-5),
            "attention.layer_norm_epsilon": INDEXER_EPS,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.head_dim,
            "attention.key_length_mla": self.key_dim,
            "attention.value_length_mla": self.value_dim,
            "attention.indexer.head_count": self.num_index_heads,
            "attention.indexer.key_length": self.index_head_dim,
            "attention.indexer.top_k": config.get("index_topk", Size),
            "attention.indexer.kpool": self.block_size,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": self.conv_kernel,
            "kda.head_dim": self.delta_dim,
            "kda.gate_lower_bound": self.decay_bound,
            "hyper_connection.count": self.hc_mult,
            "hyper_connection.sinkhorn_iterations": config.get("hc_sinkhorn_iters", Size, 20),
            "hyper_connection.epsilon": config.get("hc_eps", Positive, 1e-6),
            "leading_dense_block_count": self.num_dense_layers,
            "feed_forward_length": self.dense_size,
            "expert_count": self.num_experts,
            "expert_used_count": config.get("num_experts_per_tok", Size),
            "expert_shared_count": self.num_shared_experts,
            "expert_feed_forward_length": self.expert_size,
            "expert_gating_func": SIGMOID,
            "expert_weights_scale": config.get("routed_scaling_factor", Positive),
            "expert_weights_norm": config.get("norm_topk_prob", bool, True),
            "swiglu_clamp_exp": clamps,
            "swiglu_clamp_shexp": clamps,
        }
        add_keys(writer, keys)

    def weights(self) -> NamedWeights:
        yield "token_embd.weight", self.take("model.embed_tokens.weight", self.vocab_size, self.hidden_size)
        for index, attends in enumerate(self.attends):
            prefix = f"model.layers.{index}."
            yield from block(index, self._hyper_connections(prefix))
            yield from block(index, self._layer(prefix, attends, is_dense=index < self.num_dense_layers))
        yield "output_norm.weight", self.take("model.norm.weight", self.hidden_size)
        yield from self.head()
        if self.has_mtp:
            yield from block(self.num_layers, self._mtp(f"model.layers.{self.num_layers}."))

    def _hyper_connections(self, prefix: str) -> NamedWeights:
        num_logits = (2 + self.hc_mult) * self.hc_mult
        shapes = {"fn": (num_logits, self.hc_mult * self.hidden_size), "base": (num_logits,), "scale": (3,)}
        for layer in ("attn", "ffn"):
            for part, shape in shapes.items():
                name = f"hc_{layer}_{part}"
                yield name, self.take(prefix + name, *shape)

    def _layer(self, prefix: str, attends: bool, is_dense: bool) -> NamedWeights:
        yield "attn_norm", self.take(prefix + "input_layernorm.weight", self.hidden_size)
        if attends:
            yield from self._latent_attention(prefix + "self_attn.")
            yield from self._indexer(prefix + "self_attn.indexer.")
        else:
            yield from self._delta_attention(prefix + "self_attn.")
        yield "ffn_norm", self.take(prefix + "post_attention_layernorm.weight", self.hidden_size)
        if is_dense:
            yield from self.mlp(prefix + "mlp.", self.dense_size)
        else:
            yield from self._moe(prefix + "mlp.")

    def _delta_attention(self, prefix: str) -> NamedWeights:
        inner_size = self.num_heads * self.delta_dim
        sizes = {f"{part}_proj": inner_size for part in "qkv"}
        projections = self.take_parts(prefix, "qkv_proj", sizes, self.hidden_size)
        sizes = {f"{part}_conv1d": inner_size for part in "qkv"}
        convolutions = self.take_parts(prefix, "qkv_conv1d", sizes, 1, self.conv_kernel)
        for part, projection, convolution in zip("qkv", projections, convolutions, strict=True):
            yield f"attn_{part}", projection
            yield f"ssm_conv1d_{part}", convolution
        # f and g are the low-rank projections to the step sizes and to the gate.
        sizes = {"f_a_proj": self.delta_dim, "b_proj": self.num_heads, "g_a_proj": self.delta_dim}
        f_a, beta, g_a = self.take_parts(prefix, "fbg_a_proj", sizes, self.hidden_size)
        for part, first_factor in ("f", f_a), ("g", g_a):
            yield f"ssm_{part}_a", first_factor
            yield f"ssm_{part}_b", self.take(f"{prefix}{part}_b_proj.weight", inner_size, self.delta_dim)
        yield "ssm_beta", beta
        yield "ssm_a", Weight.of(-np.exp(self.take(prefix + "A_log", self.num_heads).load()))
        yield "ssm_dt.bias", self.take(prefix + "dt_bias", inner_size)
        yield "ssm_norm", self.take(prefix + "o_norm.weight", self.delta_dim)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.hidden_size, inner_size)

    def _latent_attention(self, prefix: str) -> NamedWeights:
        sizes = {"q_a_proj": self.query_rank, "kv_a_proj_with_mqa": self.head_dim}
        q_a, kv_a = self.take_parts(prefix, "qkv_a_proj", sizes, self.hidden_size)
        yield "attn_q_a", q_a
        yield "attn_q_a_norm", self.take(prefix + "q_a_layernorm.weight", self.query_rank)
        yield "attn_q_b", self.take(prefix + "q_b_proj.weight", self.num_heads * self.key_dim, self.query_rank)
        yield "attn_kv_a_mqa", kv_a
        yield "attn_kv_a_norm", self.take(prefix + "kv_a_layernorm.weight", self.head_dim)
        yield from self._head_matrices(prefix)
        yield "attn_output", self.take(prefix + "o_proj.weight", self.hidden_size, self.num_heads * self.value_dim)

    def _head_matrices(self, prefix: str) -> NamedWeights:
        """Yield each head's matrices from its query to the latent, and from the latent to its value."""
        if prefix + "embed_q.weight" in self.checkpoint.remaining:  # mlx-vlm has them as a GGUF does.
            yield "attn_k_b", self.take(prefix + "embed_q.weight", self.num_heads, self.head_dim, self.key_dim)
            yield "attn_v_b", self.take(prefix + "unembed_out.weight", self.num_heads, self.value_dim, self.head_dim)
            return
        # Each head has the rows of its key, and then those of its value.
        kv = self.take(prefix + "kv_b_proj.weight", self.num_heads * (self.key_dim + self.value_dim), self.head_dim)
        rows = kv.row_numbers().reshape(self.num_heads, -1)
        yield "attn_k_b", transposed(kv.select(rows[:, : self.key_dim]))
        yield "attn_v_b", kv.select(rows[:, self.key_dim :])

    def _indexer(self, prefix: str) -> NamedWeights:
        head_dim = self.index_head_dim
        yield "indexer.attn_q_b", self.take(prefix + "wq_b.weight", self.num_index_heads * head_dim, self.query_rank)
        yield "indexer.attn_k", self.take(prefix + "wk.weight", head_dim, self.hidden_size)
        yield "indexer.k_norm", self.take(prefix + "k_norm.weight", head_dim)
        yield "indexer.k_norm.bias", self.take(prefix + "k_norm.bias", head_dim)
        yield "indexer.proj", self.take(prefix + "weights_proj.weight", self.num_index_heads, self.hidden_size)
        yield "indexer_compressor_gate", self.take(prefix + "index_kpool_compress_gate", head_dim, self.hidden_size)
        yield "indexer_compressor_ape", self.take(prefix + "index_kpool_compress_ape", self.block_size, head_dim)

    def _moe(self, prefix: str) -> NamedWeights:
        yield "ffn_gate_inp", self.take(prefix + "gate.weight", self.num_experts, self.hidden_size)
        yield "exp_probs_b.bias", self.take(prefix + "gate.e_score_correction_bias", self.num_experts)
        matrices = "gate_proj", "up_proj", "down_proj"
        yield from self.gated_experts(prefix + "experts.", matrices, self.num_experts, self.expert_size)
        yield from self.mlp(prefix + "shared_experts.", self.num_shared_experts * self.expert_size, "_shexp")

    def _mtp(self, prefix: str) -> NamedWeights:
        # These are copies of the model's.
        self.checkpoint.leave_out((prefix + "embed_tokens.", prefix + "shared_head.head."))
        yield "nextn.eh_proj", self.take(prefix + "eh_proj.weight", self.hidden_size, 2 * self.hidden_size)
        yield "nextn.enorm", self.take(prefix + "enorm.weight", self.hidden_size)
        yield "nextn.hnorm", self.take(prefix + "hnorm.weight", self.hidden_size)
        yield from self._layer(prefix, attends=True, is_dense=False)
        if prefix + "shared_head.norm.weight" in self.checkpoint.remaining:
            yield "nextn.shared_head_norm", self.take(prefix + "shared_head.norm.weight", self.hidden_size)

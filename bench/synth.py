"""Write a GGUF with a published model's shapes and quant types, but random weights: for speed runs only.

    python bench/synth.py qwen36 qwen36.gguf   # 22 GB; --layers N for a shallower file
    python bench/synth.py qwen36 small.gguf --experts IQ3_S

Embeddings dominate the residual, so routing depends on the token alone. A direction common to all
embeddings makes some experts popular, calibrated so that the best static cache of `cached` of the
experts serves `hits` of the routes. There is no locality in time: feed varied tokens, since a repeated
token hits every cache. Next-layer routing is easier to predict here than in a trained model.
"""

import argparse

import numpy as np
from synth_file import RNG, File, Tensor, common_share

from strata.weights.stored import SUPPORTED_TYPES
from strata.weights.stored import QuantType as Q


def gated_experts(f: File, b: str, count: int, width: int, inner: int, up: Q, down: Q) -> None:
    f.matrix(b + "ffn_gate_inp", Q.F32, count, width)
    for name in ("gate", "up"):
        f.matrix(f"{b}ffn_{name}_exps", up, count, inner, width)
        f.matrix(f"{b}ffn_{name}_shexp", Q.Q8_0, inner, width)
    f.matrix(b + "ffn_down_exps", down, count, width, inner)
    f.matrix(b + "ffn_down_shexp", Q.Q8_0, width, inner)


def mtp_inputs(f: File, b: str, width: int) -> None:
    """The drafts of random weights are nearly all wrong. They show what drafting costs, not what it gains."""
    f.matrix(b + "nextn.eh_proj", Q.Q8_0, width, 2 * width)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        f.norm(f"{b}nextn.{name}", width)


def granite(path: str, layers: int = 24) -> File:
    """Granite 3.1 1B-A400M, types close to Q4_K_M; uniform routing."""
    f = File(path, "granitemoe", "refact", 49155, 1024, 0.0, {
        "block_count": layers, "feed_forward_length": 512, "attention.head_count": 16, "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1.5e6, "rope.dimension_count": 64,
        "expert_count": 32, "expert_used_count": 8, "attention.scale": 0.015625, "embedding_scale": 12.0,
        "residual_scale": 0.22, "logit_scale": 6.0,
    })  # fmt: skip
    f.norm("output_norm", 1024)
    for i in range(layers):
        b = f"blk.{i}."
        f.norm(b + "attn_norm", 1024)
        f.norm(b + "ffn_norm", 1024)
        for name, rows in (("q", 1024), ("k", 512), ("v", 512), ("output", 1024)):
            f.matrix(f"{b}attn_{name}", Q.Q4_K, rows, 1024)
        f.matrix(b + "ffn_gate_inp", Q.F32, 32, 1024)
        f.matrix(b + "ffn_gate_exps", Q.Q4_K, 32, 512, 1024)
        f.matrix(b + "ffn_up_exps", Q.Q4_K, 32, 512, 1024)
        f.matrix(b + "ffn_down_exps", Q.Q6_K if i % 2 else Q.Q4_K, 32, 1024, 512)
    return f


def nemotron(path: str, layers: int = 88) -> File:
    """Nemotron 3.5 Super 120B-A12B, types as in UD-Q4_K_XL."""
    kinds = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"[:layers]
    kinds = [*kinds, "*E"]  # the MTP block
    f = File(path, "nemotron_h_moe", "tekken", 131072, 4096, common_share(512, 22, 0.15, 0.34), {
        "block_count": layers + 1, "nextn_predict_layers": 1, "vocab_size": 131072,
        "feed_forward_length": [2688 * ("E" in k) for k in kinds],
        "attention.head_count": 32, "attention.head_count_kv": [2 * ("*" in k) for k in kinds],
        "attention.key_length": 128, "attention.value_length": 128, "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        "ssm.conv_kernel": 4, "ssm.inner_size": 8192, "ssm.state_size": 128, "ssm.group_count": 8,
        "ssm.time_step_rank": 128,
        "expert_count": 512, "expert_used_count": 22, "expert_feed_forward_length": 2688, "moe_latent_size": 1024,
        "expert_shared_feed_forward_length": 5376, "expert_shared_count": 1, "expert_weights_scale": 5.0,
        "expert_weights_norm": True, "expert_group_count": 1, "expert_group_used_count": 1,
    })  # fmt: skip
    f.norm("output_norm", 4096)
    for i, kind in enumerate(kinds):
        b = f"blk.{i}."
        f.norm(b + "attn_norm", 4096)
        if kind == "M":
            f.matrix(b + "ssm_in", Q.Q8_0, 18560, 4096)
            f.matrix(b + "ssm_out", Q.Q8_0, 4096, 8192)
            f.filled(b + "ssm_conv1d.weight", 0.4, 10240, 4)
            f.filled(b + "ssm_conv1d.bias", 0.0, 10240)
            f.filled(b + "ssm_dt.bias", -2.0, 128)
            f.filled(b + "ssm_a", -1.0, 128, 1)
            f.filled(b + "ssm_d", 1.0, 128, 1)
            f.norm(b + "ssm_norm", 8, 1024)
        if "*" in kind:
            for name, rows in (("q", 4096), ("k", 256), ("v", 256), ("output", 4096)):
                f.matrix(f"{b}attn_{name}", Q.Q8_0, rows, 4096)
        if "E" in kind:
            f.matrix(b + "ffn_gate_inp", Q.F32, 512, 4096)
            f.filled(b + "exp_probs_b.bias", 0.0, 512)
            f.matrix(b + "ffn_latent_down", Q.Q8_0, 1024, 4096)
            f.matrix(b + "ffn_latent_up", Q.Q8_0, 4096, 1024)
            f.matrix(b + "ffn_up_exps", Q.Q4_K, 512, 2688, 1024)
            f.matrix(b + "ffn_down_exps", Q.Q5_0, 512, 1024, 2688)
            f.matrix(b + "ffn_up_shexp", Q.Q8_0, 5376, 4096)
            f.matrix(b + "ffn_down_shexp", Q.Q8_0, 4096, 5376)
    f.norm(b + "post_attention_norm", 4096)
    mtp_inputs(f, b, 4096)
    return f


def qwen3(path: str, layers: int = 48) -> File:
    """Qwen3-30B-A3B and Qwen3-Coder-30B-A3B, with `qwen36`'s types and routing skew."""
    f = File(path, "qwen3moe", "qwen2", 151936, 2048, common_share(128, 8, 0.37, 0.75), {
        "block_count": layers, "feed_forward_length": 6144, "attention.head_count": 32, "attention.head_count_kv": 4,
        "attention.key_length": 128, "attention.value_length": 128, "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7, "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768,
    })  # fmt: skip
    f.norm("output_norm", 2048)
    for i in range(layers):
        b = f"blk.{i}."
        for name, size in (("attn_norm", 2048), ("ffn_norm", 2048), ("attn_q_norm", 128), ("attn_k_norm", 128)):
            f.norm(b + name, size)
        for name, rows in (("q", 4096), ("k", 512), ("v", 512)):
            f.matrix(f"{b}attn_{name}", Q.Q8_0, rows, 2048)
        f.matrix(b + "attn_output", Q.Q8_0, 2048, 4096)
        f.matrix(b + "ffn_gate_inp", Q.F32, 128, 2048)
        f.matrix(b + "ffn_gate_exps", Q.Q4_K, 128, 768, 2048)
        f.matrix(b + "ffn_up_exps", Q.Q4_K, 128, 768, 2048)
        f.matrix(b + "ffn_down_exps", Q.Q5_K, 128, 2048, 768)
    return f


def qwen_keys(layers: int, heads: int, value_heads: int, experts: int, used: int, inner: int) -> dict:
    return {
        "block_count": layers, "full_attention_interval": 4,
        "attention.head_count": heads, "attention.head_count_kv": 2,
        "attention.key_length": 256, "attention.value_length": 256, "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * 128, "expert_count": experts, "expert_used_count": used,
        "expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner,
    }  # fmt: skip


def qwen_mixer(f: File, i: int, attends: bool, width: int, heads: int, value_heads: int) -> None:
    b = f"blk.{i}."
    values = value_heads * 128
    if attends:
        for name, rows in (("q", heads * 512), ("k", 512), ("v", 512)):
            f.matrix(f"{b}attn_{name}", Q.Q8_0, rows, width)
        f.matrix(b + "attn_output", Q.Q8_0, width, heads * 256)
        f.norm(b + "attn_q_norm", 256)
        f.norm(b + "attn_k_norm", 256)
    else:
        inputs = {"attn_qkv": 4096 + values, "attn_gate": values}
        if f.writer.arch == "qwen3next":
            inputs |= {"ssm_ba": 2 * value_heads}
        else:
            inputs |= {"ssm_alpha": value_heads, "ssm_beta": value_heads}
        for name, rows in inputs.items():
            f.matrix(b + name, Q.Q8_0, rows, width)
        f.matrix(b + "ssm_out", Q.Q8_0, width, values)
        f.filled(b + "ssm_conv1d.weight", 0.4, 4096 + values, 4)
        f.filled(b + "ssm_dt.bias", -2.0, value_heads)
        f.filled(b + "ssm_a", -1.0, value_heads)
        f.norm(b + "ssm_norm", 128)
    f.matrix(b + "ffn_gate_inp_shexp", Q.F32, width)


def qwen36(path: str, layers: int = 40) -> File:
    """Qwen3.6-35B-A3B, types as in UD-Q4_K_XL."""
    f = File(
        path,
        "qwen35moe",
        "qwen35",
        248320,
        2048,
        common_share(256, 8, 0.37, 0.75),
        qwen_keys(layers + 1, 16, 32, 256, 8, 512) | {"nextn_predict_layers": 1},
    )
    f.norm("output_norm", 2048)
    for i in range(layers + 1):
        f.norm(f"blk.{i}.attn_norm", 2048)
        f.norm(f"blk.{i}.post_attention_norm", 2048)
        qwen_mixer(f, i, i % 4 == 3 or i == layers, 2048, 16, 32)
        gated_experts(f, f"blk.{i}.", 256, 2048, 512, Q.Q4_K, Q.Q5_K)
    mtp_inputs(f, f"blk.{layers}.", 2048)
    return f


def coder_next(path: str, layers: int = 48) -> File:
    """Qwen3-Coder-Next, with `qwen36`'s types and `flash_next`'s routing skew. 40 layers are about 40 GB."""
    keys = qwen_keys(layers, 16, 32, 512, 10, 512) | {"feed_forward_length": 5120, "rope.freq_base": 5e6}
    del keys["rope.dimension_sections"]
    f = File(path, "qwen3next", "qwen2", 151936, 2048, common_share(512, 10, 0.17, 0.64), keys)
    f.norm("output_norm", 2048)
    for i in range(layers):
        f.norm(f"blk.{i}.attn_norm", 2048)
        f.norm(f"blk.{i}.post_attention_norm", 2048)
        qwen_mixer(f, i, i % 4 == 3, 2048, 16, 32)
        gated_experts(f, f"blk.{i}.", 512, 2048, 512, Q.Q4_K, Q.Q5_K)
    return f


def flash_next(path: str, layers: int = 48) -> File:
    """Qwen3.8-Flash-Next, types as in UD-Q4_K_XL; the n-gram table is a twentieth of the real one."""
    rows = 1_000_003
    f = File(path, "qwen4exp", "qwen35", 248320, 2560, common_share(512, 10, 0.17, 0.64), {
        **qwen_keys(layers, 24, 48, 512, 10, 640), "hyper_connection.count": 4, "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4, "attention.indexer.key_length": 128, "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (i % 4 == 3) for i in range(layers)],
        "embedding_length_per_layer_input": 160, "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4, "ple.eos_token_id": 0, "ple.image_token_id": 1,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071]),
        "ple.head_vocab_sizes": np.full(16, rows), "ple.head_offsets": np.arange(16) * rows,
    })  # fmt: skip
    f.matrix("per_layer_token_embd", Q.IQ4_NL, 16 * rows, 160)
    f.matrix("blk.1.ple_key", Q.Q8_0, 10240, 2560)
    f.matrix("blk.1.ple_value", Q.Q8_0, 2560, 2560)
    f.matrix("blk.1.ple_conv1d", Q.F32, 10240, 4)
    for name in ("key", "query", "conv"):
        f.norm(f"blk.1.ple_norm_{name}", 10240)

    def streams(prefix: str) -> None:
        f.norm(prefix + "_norm", 10240)
        f.matrix(prefix + "_down", Q.Q8_0, 320, 10240)
        f.matrix(prefix + "_up", Q.Q8_0, 10240, 320)

    streams("output_hc")
    for i in range(layers):
        b = f"blk.{i}."
        for name in ("hc_attn", "hc_ffn"):
            streams(b + name)
            f.matrix(b + name + "_inject", Q.F32, 4, 10240)
        qwen_mixer(f, i, i % 4 == 3, 2560, 24, 48)
        if i % 4 == 3:
            for name, width in (("q", 512), ("k", 128)):
                f.matrix(f"{b}indexer.{name}_proj", Q.BF16, width, 2560)
                f.norm(f"{b}indexer.{name}_norm", 128)
        gated_experts(f, b, 512, 2560, 640, Q.Q4_K, Q.Q5_1)
    return f


def mixing_connection(f: File, prefix: str, outputs: int, scales: int) -> None:
    f.matrix(prefix + "_fn", Q.F32, outputs, 16384)
    f.filled(prefix + "_base.weight", 0.0, outputs)
    f.filled(prefix + "_scale.weight", 0.1, scales)


def deepseek4(path: str, layers: int = 43) -> File:
    """DeepSeek V4-Flash, with MXFP4 experts as released."""
    ratios = [0 if i < 2 else 128 if i % 2 else 4 for i in range(layers)]
    f = File(path, "deepseek4", "joyai-llm", 129280, 4096, common_share(256, 6, 0.11, 0.41), {
        "block_count": layers, "attention.head_count": 64, "attention.head_count_kv": 1, "attention.key_length": 512,
        "attention.value_length": 512, "attention.q_lora_rank": 1024, "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 128, "attention.output_group_count": 8, "attention.output_lora_rank": 1024,
        "attention.compress_ratios": [*ratios, 0], "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": 64, "attention.indexer.key_length": 128, "attention.indexer.top_k": 512,
        "rope.dimension_count": 64, "rope.freq_base": 1e4, "rope.scaling.type": "yarn", "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536, "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "expert_count": 256, "expert_used_count": 6, "expert_shared_count": 1, "expert_feed_forward_length": 2048,
        "expert_gating_func": 4, "expert_weights_scale": 1.5, "expert_weights_norm": True, "hash_layer_count": 3,
        "swiglu_clamp_exp": [10.0] * layers, "swiglu_clamp_shexp": [10.0] * layers, "embedding_length_out": 16384,
        "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20, "hyper_connection.epsilon": 1e-6,
    })  # fmt: skip

    def compressor(prefix: str, ratio: int, size: int) -> None:
        width = size * (2 if ratio == 4 else 1)
        f.matrix(prefix + "_compressor_kv", Q.BF16, width, 4096)
        f.matrix(prefix + "_compressor_gate", Q.BF16, width, 4096)
        f.matrix(prefix + "_compressor_ape", Q.F32, ratio, width)
        f.norm(prefix + "_compressor_norm", size)

    f.norm("output_norm", 4096)
    mixing_connection(f, "output_hc", 4, 1)
    for i, ratio in enumerate(ratios):
        b = f"blk.{i}."
        mixing_connection(f, b + "hc_attn", 24, 3)
        mixing_connection(f, b + "hc_ffn", 24, 3)
        for name, size in (
            ("attn_norm", 4096),
            ("ffn_norm", 4096),
            ("attn_q_a_norm", 1024),
            ("attn_kv_a_norm", 512),
            ("attn_sinks", 64),
        ):
            f.norm(b + name, size)
        for name, *shape in (
            ("q_a", 1024, 4096),
            ("q_b", 32768, 1024),
            ("kv", 512, 4096),
            ("output_a", 8192, 4096),
            ("output_b", 4096, 8192),
        ):
            f.matrix(f"{b}attn_{name}", Q.Q8_0, *shape)
        if ratio:
            compressor(b + "attn", ratio, 512)
        if ratio == 4:
            compressor(b + "indexer", 4, 128)
            f.matrix(b + "indexer.attn_q_b", Q.Q8_0, 8192, 1024)
            f.matrix(b + "indexer.proj", Q.BF16, 64, 4096)
        if i < 3:
            first = RNG.integers(256, size=(129280, 1))
            stride = 2 * RNG.integers(128, size=(129280, 1)) + 1
            distinct = first + np.arange(6) * stride
            f.array(b + "ffn_gate_tid2eid.weight", (distinct % 256).astype(np.int32))
        else:
            f.filled(b + "exp_probs_b.bias", 0.0, 256)
        gated_experts(f, b, 256, 4096, 2048, Q.MXFP4, Q.MXFP4)
    return f


def gpt_oss(path: str, layers: int = 36) -> File:
    """gpt-oss-120b, with MXFP4 experts as released and `qwen36`'s routing skew. 22 layers are about 40 GB."""
    f = File(path, "gpt-oss", "gpt-4o", 201088, 2880, common_share(128, 4, 0.37, 0.75), {
        "block_count": layers, "context_length": 131072, "feed_forward_length": 2880,
        "attention.head_count": 64, "attention.head_count_kv": 8, "attention.key_length": 64,
        "attention.value_length": 64, "attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 128,
        "rope.freq_base": 150000.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "expert_count": 128, "expert_used_count": 4, "expert_feed_forward_length": 2880,
    })  # fmt: skip
    f.norm("output_norm", 2880)
    for i in range(layers):
        b = f"blk.{i}."
        f.norm(b + "attn_norm", 2880)
        f.norm(b + "post_attention_norm", 2880)
        f.filled(b + "attn_sinks.weight", 1.0, 64)
        for name, kind, *shape in (
            ("attn_q", Q.Q8_0, 4096, 2880),
            ("attn_k", Q.Q8_0, 512, 2880),
            ("attn_v", Q.Q8_0, 512, 2880),
            ("attn_output", Q.Q8_0, 2880, 4096),
            ("ffn_gate_inp", Q.F32, 128, 2880),
            ("ffn_gate_exps", Q.MXFP4, 128, 2880, 2880),
            ("ffn_up_exps", Q.MXFP4, 128, 2880, 2880),
            ("ffn_down_exps", Q.MXFP4, 128, 2880, 2880),
        ):
            f.matrix(b + name, kind, *shape)
            f.tensors[f"{b}{name}.bias"] = Tensor(Q.F32, tuple(shape[:-1]))
    return f


def gemma4(path: str, layers: int = 30, dense: bool = False) -> File:
    """Gemma 4 26B-A4B with `qwen36`'s routing skew, or the dense 31B in Q4_K."""
    width, heads, inner = (5376, 32, 21504) if dense else (2816, 16, 2112)
    slides = [i % 6 != 5 for i in range(layers)]
    kv_heads = [heads // 2 if each else heads // 8 for each in slides]
    experts = {} if dense else {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 704}
    f = File(path, "gemma4", "qwen2", 262144, width, common_share(128, 8, 0.37, 0.75), {
        "block_count": layers, "feed_forward_length": inner, "embedding_length_per_layer_input": 0,
        "attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.key_length": 512, "attention.value_length": 512,
        "attention.key_length_swa": 256, "attention.value_length_swa": 256,
        "attention.sliding_window": 1024, "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "rope.dimension_count": 512, "rope.dimension_count_swa": 256,
        "final_logit_softcapping": 30.0, **experts,
    })  # fmt: skip
    del f.tensors["output.weight"]  # The head is tied.
    f.filled("output_norm.weight", 1e-4, width)  # With this, the large embeddings give logits under the cap.
    f.array("rope_freqs.weight", np.float32([1] * 64 + [1e30] * 192))
    kind = Q.Q4_K if dense else Q.Q8_0
    for i in range(layers):
        b = f"blk.{i}."
        head_dim = 256 if slides[i] else 512
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            f.norm(b + name, width)
        f.filled(b + "layer_output_scale.weight", 1.0, 1)
        f.filled(b + "attn_q_norm.weight", head_dim**-0.5, head_dim)
        f.norm(b + "attn_k_norm", head_dim)
        f.matrix(b + "attn_q", kind, heads * head_dim, width)
        for name in ("k", "v") if slides[i] else ("k",):
            f.matrix(f"{b}attn_{name}", kind, kv_heads[i] * head_dim, width)
        f.matrix(b + "attn_output", kind, width, heads * head_dim)
        f.matrix(b + "ffn_gate", kind, inner, width)
        f.matrix(b + "ffn_up", kind, inner, width)
        f.matrix(b + "ffn_down", kind, width, inner)
        if dense:
            continue
        for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
            f.norm(b + name, width)
        f.matrix(b + "ffn_gate_inp", Q.F32, 128, width)
        f.filled(b + "ffn_gate_inp.scale", width**0.5, width)
        f.matrix(b + "ffn_gate_up_exps", Q.Q4_K, 128, 1408, width)
        f.matrix(b + "ffn_down_exps", Q.Q5_0, 128, width, 704)
        f.filled(b + "ffn_down_exps.scale", 1.0, 128)
    return f


def gemma4_dense(path: str, layers: int = 60) -> File:
    return gemma4(path, layers, dense=True)


def glm_mixer(f: File, b: str, attends: bool) -> None:
    if not attends:
        for name in "qkv":
            f.matrix(f"{b}attn_{name}", Q.Q8_0, 8192, 4096)
            f.filled(f"{b}ssm_conv1d_{name}.weight", 0.4, 8192, 1, 4)
        for name in "fg":
            f.matrix(f"{b}ssm_{name}_a", Q.Q8_0, 128, 4096)
            f.matrix(f"{b}ssm_{name}_b", Q.Q8_0, 8192, 128)
        f.matrix(b + "ssm_beta", Q.Q8_0, 64, 4096)
        f.matrix(b + "attn_output", Q.Q8_0, 4096, 8192)
        f.filled(b + "ssm_dt.bias", -4.0, 8192)
        f.filled(b + "ssm_a", -1.0, 64)
        f.norm(b + "ssm_norm", 128)
        return
    for name, kind, *shape in (
        ("attn_q_a", Q.Q8_0, 1536, 4096),
        ("attn_q_b", Q.Q8_0, 16384, 1536),
        ("attn_kv_a_mqa", Q.Q8_0, 512, 4096),
        ("attn_k_b", Q.Q8_0, 64, 512, 256),
        ("attn_v_b", Q.Q8_0, 64, 256, 512),
        ("attn_output", Q.Q8_0, 4096, 16384),
        ("indexer.attn_q_b", Q.Q8_0, 4096, 1536),
        ("indexer.attn_k", Q.Q8_0, 128, 4096),
        ("indexer.proj", Q.BF16, 32, 4096),
        ("indexer_compressor_gate", Q.F32, 128, 4096),
        ("indexer_compressor_ape", Q.F32, 4, 128),
    ):
        f.matrix(b + name, kind, *shape)
    for name, size in (("attn_q_a_norm", 1536), ("attn_kv_a_norm", 512), ("indexer.k_norm", 128)):
        f.norm(b + name, size)
    f.filled(b + "indexer.k_norm.bias", 0.0, 128)


def glm5(path: str, layers: int = 45) -> File:
    """GLM-5.3-Flash, with experts in Q4_K and `deepseek4`'s routing skew. 11 layers are about 40 GB."""
    attends = [i % 4 == 3 for i in range(layers)] + [True]  # The last is the MTP block.
    clamps = [10.0] * (layers + 1)
    f = File(path, "glm5-next", "glm4", 154880, 4096, common_share(288, 8, 0.11, 0.41), {
        "block_count": layers + 1, "nextn_predict_layers": 1, "context_length": 1048576, "vocab_size": 154880,
        "attention.head_count": 64, "attention.head_count_kv": [int(each) for each in attends],
        "attention.key_length": 512, "attention.value_length": 512, "rope.dimension_count": 0,
        "attention.key_length_mla": 256, "attention.value_length_mla": 256,
        "attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512,
        "attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.head_count": 32, "attention.indexer.key_length": 128, "attention.indexer.top_k": 2048,
        "attention.indexer.kpool": 4, "ssm.conv_kernel": 4, "kda.head_dim": 128, "kda.gate_lower_bound": -5.0,
        "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20, "hyper_connection.epsilon": 1e-6,
        "leading_dense_block_count": min(3, layers), "feed_forward_length": 12288,
        "expert_count": 288, "expert_used_count": 8, "expert_shared_count": 1, "expert_feed_forward_length": 2048,
        "expert_gating_func": 2, "expert_weights_scale": 2.5, "expert_weights_norm": True,
        "swiglu_clamp_exp": clamps, "swiglu_clamp_shexp": clamps,
    })  # fmt: skip
    f.norm("output_norm", 4096)
    for i in range(layers + 1):
        b = f"blk.{i}."
        for name in ("attn", "ffn"):
            f.norm(f"{b}{name}_norm", 4096)
            if i < layers:
                mixing_connection(f, f"{b}hc_{name}", 24, 3)
        glm_mixer(f, b, attends[i])
        if i < min(3, layers):
            f.matrix(b + "ffn_gate", Q.Q8_0, 12288, 4096)
            f.matrix(b + "ffn_up", Q.Q8_0, 12288, 4096)
            f.matrix(b + "ffn_down", Q.Q8_0, 4096, 12288)
        else:
            f.filled(b + "exp_probs_b.bias", 0.0, 288)
            gated_experts(f, b, 288, 4096, 2048, Q.Q4_K, Q.Q4_K)
    mtp_inputs(f, f"blk.{layers}.", 4096)
    return f


if __name__ == "__main__":
    models = {
        "granite": granite,
        "nemotron": nemotron,
        "qwen3": qwen3,
        "coder-next": coder_next,
        "qwen36": qwen36,
        "flash-next": flash_next,
        "deepseek4": deepseek4,
        "gpt-oss": gpt_oss,
        "gemma4": gemma4,
        "gemma4-31b": gemma4_dense,
        "glm5": glm5,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=models)
    parser.add_argument("path")
    parser.add_argument("--layers", type=int)
    types = [kind.name for kind in SUPPORTED_TYPES]
    parser.add_argument("--experts", type=str.upper, choices=types, metavar="TYPE", help="of the routed experts")
    parser.add_argument("--empty", action="store_true", help="leave the weights as holes, which take no disk space")
    args = parser.parse_args()
    File.has_weights = not args.empty
    build = models[args.model]
    file = build(args.path, args.layers) if args.layers else build(args.path)
    if args.experts:
        file.retype_experts(Q[args.experts])
    file.write()

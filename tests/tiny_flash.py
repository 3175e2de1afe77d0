"""The DeepSeek V4-Flash and Qwen3.8-Flash-Next variants of tests/tiny.py.

Each has an MTP block in a file of its own. Within 150 tokens they pass their window, complete a slot of 128 tokens and
drop most blocks. Flash-Next's n-grams restart after the token `PLE_EOS`.
"""

import copy
import json

import safetensors.torch
import torch
import transformers

from tests.tiny_hybrids import qwen_config, randomise, spread_decay

PLE_EOS = 77


def mtp_file(path):
    return path.with_name("mtp-" + path.name)


def with_block(path):
    """The runner's options for the model's MTP file, if it has one."""
    return {"draft_model": str(mtp_file(path))} if mtp_file(path).exists() else {}


def _deepseek(ratios, width, attention, output, experts, window):
    return {
        "model_type": "deepseek_v4",
        "num_hidden_layers": len(ratios),
        "compress_ratios": ratios,
        "num_hash_layers": 1,
        "hidden_size": width,
        **dict(zip(("num_attention_heads", "head_dim", "qk_rope_head_dim", "q_lora_rank"), attention, strict=True)),
        **dict(zip(("o_groups", "o_lora_rank"), output, strict=True)),
        **dict(zip(("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"), experts, strict=True)),
        "sliding_window": window,
        "index_n_heads": 16,  # with few heads, many scores tie at 0
        "index_head_dim": 64,
        "index_topk": 8,
        "swiglu_limit": 1.5,
        "rope_theta": 500.0,
        "compress_rope_theta": 2000.0,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    }


def _flash_next(layers, interval, width, index_size, **sizes):
    return qwen_config(
        "qwen4_exp_text", layers, interval, width, **sizes, output_gate_type="sigmoid", eos_token_id=PLE_EOS,
        indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=index_size, indexer_budget=32,
        indexer_compress_ratio=4, ngram_vocab_size_base=101, split_ngram_parts=3,
    )  # fmt: skip


CONFIGS = {
    "deepseek4": _deepseek(
        [0, 4, 128, 4], 256, attention=(4, 128, 32, 256), output=(2, 128), experts=(8, 3, 256), window=32
    ),
    "deepseek4-odd": _deepseek(
        [0, 4, 128], 36, attention=(6, 24, 12, 20), output=(3, 10), experts=(5, 2, 20), window=16
    ),
    "qwen4exp": _flash_next(
        4, 2, 256, 64, attention=(4, 2, 128), delta_net=(2, 4, 128), rotated=0.25, sections=[6, 5, 5], num_experts=8,
        num_experts_per_tok=3, moe_intermediate_size=256, shared_expert_intermediate_size=256, hc_lowrank=32,
        ple_layer_ids=[3], heads_per_ngram=4,
    ),
    "qwen4exp-odd": _flash_next(
        3, 3, 36, 20, attention=(3, 1, 24), delta_net=(2, 6, 12), rotated=0.5, sections=[2, 2, 2], num_experts=5,
        num_experts_per_tok=2, moe_intermediate_size=20, shared_expert_intermediate_size=28, hc_lowrank=10,
        ple_layer_ids=[2], heads_per_ngram=2,
    ),
}  # fmt: skip


@torch.no_grad()
def random_model(variant, common, generator, logit_std, settings=None):
    config = transformers.AutoConfig.for_model(**common | copy.deepcopy(settings or CONFIGS[variant]))
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = common["eos_token_id"]
    qwen = variant.startswith("qwen")
    for name, weight in sorted(model.state_dict().items()):
        if name.endswith("tid2eid"):
            order = torch.rand(len(weight), config.n_routed_experts, generator=generator).argsort()
            weight.copy_(order[:, : weight.shape[1]])
        elif weight.is_floating_point():
            _randomise(name, weight, generator, qwen)
    for module in model.modules():
        if hasattr(module, "A_log"):
            spread_decay(module, generator)
    model.lm_head.weight *= logit_std * (2 if qwen else 1)  # Flash-Next ends in a sigmoid gate
    return model


def _randomise(name, weight, generator, qwen):
    if name.endswith(("base", "sinks", "sink", "position_bias", "ngram_embedding.weight")):
        return weight.normal_(generator=generator)
    return randomise(name, weight, generator, qwen)


def add_mtp(folder):
    """Random MTP weights under the publishers' names, shaped like the trunk's."""
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    width, qwen = config["hidden_size"], config["model_type"].startswith("qwen")

    def like(source, prefix):
        return {prefix + name.removeprefix(source): tensors[name].shape for name in tensors if name.startswith(source)}

    if qwen:
        layer = min(name for name in tensors if ".self_attn." in name).partition("self_attn.")[0]
        shapes = like(layer, "mtp.layers.0.") | like("model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
        shapes |= {f"mtp.fc_{name}.weight": (width, width) for name in ("embedding", "hidden")}
        shapes |= {"mtp.pre_fc_norm_embedding.weight": (width,), "mtp.pre_fc_norm_hidden.weight": (4 * width,)}
    else:
        shapes = like("model.layers.0.", "mtp.0.") | like("model.hc_head.hc_", "mtp.0.hc_head_")
        shapes = {name.replace("attn.norm.", "attn.kv_norm."): shapes[name] for name in shapes if "tid2eid" not in name}
        shapes |= {f"mtp.0.{name}_proj.weight": (width, width) for name in "eh"}
        shapes |= {f"mtp.0.{name}.weight": (width,) for name in ("enorm", "hnorm", "norm")}
        shapes["mtp.0.ffn.gate.bias"] = (config["n_routed_experts"],)
    generator = torch.Generator().manual_seed(0)
    tensors |= {name: _randomise(name, torch.empty(shapes[name]), generator, qwen) for name in sorted(shapes)}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})

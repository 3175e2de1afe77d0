"""mlx-vlm has the vision towers and the Flash families. Under its names and axes, they convert to the same tensors."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch

from strata.weights.convert import convert
from strata.weights.reader import open_model
from tests.weights.copies import Copy

QWEN_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.visual\.": "vision_tower.",
    r"\.shard_(\d+)\.": r".shards.\1.",
}
NAMES = {
    "qwen35-vl": QWEN_NAMES,
    "qwen4exp-vl": QWEN_NAMES,
    "nemotron-vl": {r"^mlp1\.": "mlp1.layers."},
    "glm5": {**QWEN_NAMES, r"\.hc_(attn|ffn)_": r".\1_hc."},
    "deepseek4-odd": {
        r"^head\.": "lm_head.",
        r"\.hc_head\.hc_": ".hc_head.",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"^": "language_model.",
    },
}
GLM_FUSIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "fbg_a_proj": ("f_a_proj", "b_proj", "g_a_proj"),
    "qkv_conv.conv": ("q_conv1d", "k_conv1d", "v_conv1d"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
FOLDED_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")


def as_mlx_vlm_saves(variant, checkpoint):
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in NAMES[variant].items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(("conv1d.weight", "patch_embed.proj.weight")):
            tensor = tensor.movedim(1, -1)
        if name.endswith("wo_a.weight"):
            tensor = tensor.unflatten(0, (checkpoint.config["o_groups"], -1))
        # It leaves the norms of Flash-Next as they are.
        if variant == "qwen35-vl" and name.removesuffix(".weight").endswith(FOLDED_NORMS):
            tensor = tensor + 1
        if "mtp." not in name:
            tensors[name] = tensor.contiguous()
    if variant == "deepseek4-odd":
        stack_experts(tensors, checkpoint.config["n_routed_experts"])
    if variant == "glm5":
        rearrange_glm(tensors, checkpoint.config["text_config"])
    return tensors


def rearrange_glm(tensors, config):
    stack_experts(tensors, config["n_routed_experts"])
    for fused, parts in GLM_FUSIONS.items():
        ending = f".{parts[0]}.weight"
        for first in [name for name in tensors if name.endswith(ending) and "switch_mlp" not in name]:
            prefix = first.removesuffix(ending)
            tensors[f"{prefix}.{fused}.weight"] = torch.cat([tensors.pop(f"{prefix}.{each}.weight") for each in parts])
    for name in [name for name in tensors if name.endswith("kv_b_proj.weight")]:
        heads = tensors.pop(name).unflatten(0, (config["num_attention_heads"], -1))
        keys, values = heads.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
        tensors[name.replace("kv_b_proj", "embed_q")] = keys.mT.contiguous()
        tensors[name.replace("kv_b_proj", "unembed_out")] = values.contiguous()


def stack_experts(tensors, count):
    for first in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(first.replace(".experts.0.", f".experts.{index}.")) for index in range(count)]
        tensors[first.replace(".experts.0.", ".switch_mlp.")] = torch.stack(experts)


@pytest.mark.parametrize("variant", NAMES)
def test_the_tensors_are_those_of_the_original(tiny, tmp_path, variant):
    checkpoint = Copy(tiny, variant, tmp_path)
    tensors = as_mlx_vlm_saves(variant, checkpoint)
    safetensors.torch.save_file(tensors, checkpoint.folder / "model.safetensors", {"format": "mlx"})
    original = checkpoint.original
    convert(checkpoint.folder, tmp_path / original.name, "f32")
    for file in [original.name, "mmproj-" + original.name] if variant.endswith("-vl") else [original.name]:
        expected = open_model(original.with_name(file)).tensors
        for name, tensor in open_model(tmp_path / file).tensors.items():
            np.testing.assert_allclose(tensor.values(), expected[name].values(), atol=1e-6, err_msg=name)

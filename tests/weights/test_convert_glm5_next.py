"""GLM-5.3-Flash: its release's settings and FP8 matrices, and what is refused."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch

from strata.errors import StrataError
from strata.models import load_model
from strata.weights.convert import convert, output
from strata.weights.reader import open_model
from strata.weights.variants import usable_tensors
from tests.backends import backend
from tests.driver import divergences, read, start
from tests.respell import Draft
from tests.tiny_glm import LAYERS
from tests.weights.test_convert_gpt_oss import copy_checkpoint
from tests.weights.test_convert_releases import base_fp8, nvfp4

FLAT_SETTINGS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def edit_text_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["text_config"])
    (folder / "config.json").write_text(json.dumps(config))


def test_the_settings_of_the_release_give_the_same_file(tiny, tmp_path, caplog):
    def as_released(config):
        config["linear_attn_config"] = {nested: config.pop(flat) for nested, flat in FLAT_SETTINGS.items()}
        config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
        config["layer_types"] = [kind.replace("indexed", "deepseek_sparse") for kind in config["layer_types"]]

    folder = copy_checkpoint(tiny, "glm5-odd", tmp_path)
    edit_text_config(folder, as_released)
    convert(folder, tmp_path / "m.gguf", "f32")
    assert (tmp_path / "m.gguf").read_bytes() == tiny("glm5-odd")[1].read_bytes()
    assert "images are not supported" in caplog.text


def test_an_fp8_matrix_is_cut_into_each_heads_keys_and_values(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "CHUNK_VALUES", 64 * 100)  # The rows that are written together then straddle heads.
    folder = copy_checkpoint(tiny, "glm5", tmp_path)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    module = f"{LAYERS}1.self_attn.kv_b_proj."
    quantised, decoded = base_fp8(module, tensors[module + "weight"])
    quantised[module + "weight_scale_inv"] = quantised.pop(module + "scale")
    safetensors.torch.save_file(tensors | quantised, folder / "model.safetensors")
    edit_text_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    convert(folder, tmp_path / "m.gguf", "f32")
    written = Draft(tmp_path / "m.gguf").tensors
    keys, values = decoded.view(2, -1, 256).split([64, 128], 1)
    assert np.array_equal(written["blk.1.attn_k_b.weight"], keys.mT)
    assert np.array_equal(written["blk.1.attn_v_b.weight"], values)


def test_a_dense_mlp_in_nvfp4_gives_what_its_decoded_weights_do(tiny, tmp_path):
    folder = copy_checkpoint(tiny, "glm5", tmp_path)
    quantised = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    decoded = dict(quantised)
    for matrix in ("gate", "up", "down"):
        module = f"{LAYERS}0.mlp.{matrix}_proj."
        packed, decoded[module + "weight"] = nvfp4(module, quantised[module + "weight"])
        quantised |= packed
    paths = tmp_path / "decoded.gguf", tmp_path / "quantised.gguf"
    for tensors, path in zip((decoded, quantised), paths, strict=True):
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        convert(folder, path, "f32")
    expected, actual = (usable_tensors(open_model(path), "glm5-next")["blk.0.ffn_up.weight"] for path in paths)
    assert actual.type.name == "NVFP4"
    np.testing.assert_allclose(actual.values(), expected.values(), rtol=1e-6)
    logits = [read(start(path, "cpu"), list(range(5, 15)), [1] * 10)[0] for path in paths]
    assert divergences(*logits).median() < 2e-3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("indexer_types", ["full"] * 7 + ["shared"] * 2),
        ("index_kpool_always_select_tail", False),
        ("linear_lower_bound", None),
        ("mlp_layer_types", ["sparse"] * 8 + ["dense"]),
        ("n_group", 5),
    ],
)
def test_checkpoints_of_other_kinds_are_refused_by_name(tiny, tmp_path, key, value):
    folder = copy_checkpoint(tiny, "glm5-odd", tmp_path)
    edit_text_config(folder, lambda config: config.update({key: value}))
    with pytest.raises(StrataError, match=key):
        convert(folder, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("attention.indexer.types", [True] * 7 + [False] * 2, "block 7 reuses another block's selection"),
        ("attention.indexer.kpool_select_tail", False, "kpool_select_tail"),
        ("attention.indexer.top_k", 30, "blocks of 4 do not fit 30 tokens"),
        ("kda.gate_lower_bound", 0.0, "kda.gate_lower_bound"),
        ("rope.dimension_count", 2, "with RoPE"),
        ("expert_gating_func", 1, "gating function 1"),
    ],
)
def test_files_of_other_kinds_are_refused_by_name(tiny, tmp_path, key, value, problem):
    draft = Draft(tiny("glm5-odd")[1])
    draft.keys[f"glm5-next.{key}"] = (value, gguf.GGUFValueType.get_type(value))
    with pytest.raises(StrataError, match=problem):
        load_model(open_model(draft.write(tmp_path / "m.gguf")), backend("cpu"))

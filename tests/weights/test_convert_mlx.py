"""MLX checkpoints of each family, which mlx-lm converted, against mlx-lm's own logits."""

import json
import logging
import re
import shutil

import numpy as np
import pytest

from strata.errors import StrataError
from strata.weights.convert import convert
from strata.weights.hub import resolve
from strata.weights.reader import open_model
from tests import tiny_mlx
from tests.driver import divergences, read, start
from tests.models.test_families import assert_same, text
from tests.tiny_mlx import mlx_lm, mx
from tests.weights.peer import llama_cpp_logits
from tests.weights.test_convert import edit, types

TOKENS = text(24)
SPANS = [9, 7, 5, 1, 1, 1]
SPAN_ENDS = np.cumsum(SPANS) - 1
BITS = (2, 3, 4, 5, 6, 8)


def mixed(path, module):
    """Give the modules all widths of codes, in groups of 32 or 64."""
    number = sum(path.encode())
    group_size = 64 if number % 4 and module.weight.shape[-1] % 64 == 0 else 32
    return {"bits": BITS[number % len(BITS)], "group_size": group_size}


RECIPES = {
    "bf16": {},
    "4bit": {"quantize": True, "q_bits": 4},
    "6bit": {"quantize": True, "q_bits": 6},
    "mixed": {"quantize": True, "q_group_size": 32, "quant_predicate": mixed},
    "mxfp4": {"quantize": True, "q_mode": "mxfp4"},
    "nvfp4": {"quantize": True, "q_mode": "nvfp4"},
}


@pytest.fixture
def made_by_mlx_lm(tiny, tmp_path):
    def make(variant, recipe):
        model, path = tiny(variant)
        source = tiny_mlx.publish(model, path.with_name(variant), tmp_path / "source")
        mlx_lm.convert(str(source), tmp_path / "mlx", dtype="bfloat16", **RECIPES[recipe])
        return tmp_path / "mlx"

    return make


def converted(folder, type="q8_0"):
    convert(folder, folder.parent / f"{type}.gguf", type)
    return folder.parent / f"{type}.gguf"


def our_logits(path, kernels):
    return read(start(path, kernels, context=64, slots=2), TOKENS, SPANS)[0]


def their_logits(folder):
    return tiny_mlx.logits(mlx_lm.utils.load_model(folder)[0], TOKENS)[SPAN_ENDS]


@pytest.mark.parametrize(
    ("variant", "recipe"),
    [
        ("llama", "mixed"),
        ("llama-odd", "bf16"),
        ("granitemoe", "mixed"),
        ("granitemoe", "nvfp4"),
        ("qwen3", "bf16"),
        ("qwen3moe", "4bit"),
        ("qwen3next", "4bit"),
        ("nemotron-latent", "mixed"),
        ("nemotron-nano", "nvfp4"),
        ("nemotron-dense", "bf16"),
        ("qwen35moe", "mixed"),
        ("qwen35moe", "mxfp4"),
        ("qwen35", "bf16"),
        ("gpt-oss", "mxfp4"),
        ("gemma4", "nvfp4"),
    ],
)
def test_logits_are_those_of_mlx_lm(made_by_mlx_lm, variant, recipe):
    """With `f32`, no weight is rounded. The reference back end rounds no activations either."""
    folder = made_by_mlx_lm(variant, recipe)
    assert_same(their_logits(folder), our_logits(converted(folder, "f32"), "reference"))


@pytest.mark.parametrize(
    ("recipe", "kept"), [("4bit", "Q4_1"), ("6bit", "Q8_0"), ("mxfp4", "MXFP4"), ("nvfp4", "NVFP4")]
)
def test_the_default_type_runs_natively_and_in_llama_cpp(made_by_mlx_lm, recipe, kept):
    folder = made_by_mlx_lm("llama", recipe)
    path = converted(folder)
    assert set(types(path).values()) == {kept, "F32"}
    expected = their_logits(folder)
    for actual in our_logits(path, "cpu"), llama_cpp_logits(path, TOKENS)[SPAN_ENDS]:
        assert divergences(expected, actual).mean() < 0.01


def test_reordered_heads_keep_their_codes_and_routers_become_floats(made_by_mlx_lm):
    found = types(converted(made_by_mlx_lm("qwen35moe", "4bit")))
    assert {found[f"blk.0.{name}"] for name in ("attn_qkv", "ssm_out", "ffn_gate_exps")} == {"Q4_1"}
    assert {found[f"blk.0.{name}"] for name in ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")} == {"F32"}


def test_the_log_tells_what_is_exact_and_what_the_rest_adds(made_by_mlx_lm, caplog):
    folder = made_by_mlx_lm("granitemoe", "4bit")  # mlx-lm gives some of its matrices 8 bits.
    with caplog.at_level(logging.INFO, "strata"):
        converted(folder)
    assert re.search(r"4-bit affine -> Q4_1, .* \(\+11%\), exact", caplog.text)
    assert re.search(r"8-bit affine -> F32, .* \(\+276%\), exact", caplog.text)
    assert re.search(r"8-bit affine -> Q8_0, .* \(\+0%\), adding an error of 0\.5\d%", caplog.text)


def test_neither_the_overrides_nor_the_mark_of_mlx_are_needed(made_by_mlx_lm):
    folder = made_by_mlx_lm("llama", "mixed")
    expected = converted(folder).read_bytes()
    edit(folder / "config.json", quantization={"group_size": 64, "bits": 4}, quantization_config=None)
    rewrite(folder, lambda tensors: None)
    assert converted(folder).read_bytes() == expected


def test_an_mtp_block_that_a_tool_kept_is_left_out(made_by_mlx_lm, caplog):
    folder = made_by_mlx_lm("qwen35moe", "4bit")
    expected = converted(folder).read_bytes()
    rewrite(folder, lambda tensors: tensors.update({"language_model.mtp.fc.weight": mx.ones((256, 512))}))
    assert converted(folder).read_bytes() == expected and "MTP block of an MLX checkpoint" in caplog.text


@pytest.mark.parametrize("has_index", [True, False])
def test_a_repository_whose_index_is_missing_or_that_of_the_original(made_by_mlx_lm, hub, has_index):
    folder = made_by_mlx_lm("llama", "4bit")
    expected = open_model(converted(folder)).tensors
    tensors = sorted(mx.load(str(folder / "model.safetensors")).items())
    for number in (1, 2):
        mx.save_safetensors(str(folder / f"model-0000{number}-of-00002.safetensors"), dict(tensors[number - 1 :: 2]))
    (folder / "model.safetensors").unlink()
    stale = {"weight_map": {name: "model-00001-of-00004.safetensors" for name, _ in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    actual = open_model(resolve("owner/repo")).tensors
    assert actual.keys() == expected.keys()
    assert all((actual[name].data == expected[name].data).all() for name in expected)

    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(
        StrataError, match=r"model-00001-of-00004\.safetensors: No such file" if has_index else "neither"
    ):
        converted(folder)


def rewrite(folder, change):
    """Change a checkpoint's tensors, and save them without metadata."""
    tensors = mx.load(shutil.move(folder / "model.safetensors", str(folder.parent / "old.safetensors")))
    change(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)


def test_what_cannot_be_converted_is_refused_by_name(made_by_mlx_lm, tmp_path):
    original = made_by_mlx_lm("llama", "4bit")
    up = "model.layers.1.mlp.up_proj."
    faults = {
        "up_proj.weight has 4-bit codes .* no matching biases": lambda t: t.pop(up + "biases"),
        "up_proj.weight is quantised, but its scales are missing": lambda t: t.pop(up + "scales"),
        "up_proj.weight has codes of the shape": lambda t: t.update({up + "weight": t[up + "weight"][:, :-1]}),
        r"scales of the shape \(511, 4\)": lambda t: t.update({up + "scales": t[up + "scales"][1:]}),
        "not supported, such as .*up_proj.shift": lambda t: t.update({up + "shift": mx.ones(512)}),
        "mode 'ternary'": {"quantization": {"mode": "ternary"}},
        "rope_traditional": {"rope_traditional": True},
        "config.json implies": {"intermediate_size": 256},
    }
    for number, (cause, fault) in enumerate(faults.items()):
        folder = shutil.copytree(original, tmp_path / str(number))
        if callable(fault):
            rewrite(folder, fault)
        else:
            edit(folder / "config.json", **fault)
        with pytest.raises(StrataError, match=cause):
            converted(folder)

"""Gemma 4: its published checkpoints and files, its tokenizer, and what is refused."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from strata.errors import StrataError
from strata.models import load_model
from strata.weights.convert import convert
from strata.weights.reader import open_model
from tests.backends import backend
from tests.driver import read, start
from tests.models.test_families import assert_same, text, transformers_logits
from tests.respell import Draft, fused_experts
from tests.weights.copies import Copy
from tests.weights.test_convert import edit
from tests.weights.test_convert_gpt_oss import copy_checkpoint

COUNTS = [26, 1, 1, 1, 1]
TOKENS = text(sum(COUNTS))


def test_a_published_checkpoint_gives_the_same_file_without_its_towers(tiny, tmp_path, caplog):
    folder = copy_checkpoint(tiny, "gemma4-odd", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 24, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": config}))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    tensors["model.vision_tower.std_bias"] = torch.ones(4)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    convert(folder, tmp_path / "m.gguf", "f32")
    assert (tmp_path / "m.gguf").read_bytes() == tiny("gemma4-odd")[1].read_bytes()
    assert "images and audio are not supported" in caplog.text


def test_a_file_with_fused_experts_equals_transformers(tiny, tmp_path):
    model, path = tiny("gemma4-odd")
    logits, positions = read(start(fused_experts(path, tmp_path / "m.gguf"), "cpu"), TOKENS, COUNTS)
    assert_same(transformers_logits(model, TOKENS)[positions], logits)


def test_suppressed_tokens_have_no_chance_and_the_others_keep_their_logits(tiny, tmp_path):
    folder = copy_checkpoint(tiny, "gemma4-dense", tmp_path)
    edit(folder / "generation_config.json", suppress_tokens=[0, 1])
    convert(folder, tmp_path / "m.gguf", "f32")
    logits, positions = read(start(tmp_path / "m.gguf", "cpu"), TOKENS, COUNTS)
    assert not logits.softmax(1)[:, :2].any() and logits.isfinite().all()
    assert_same(transformers_logits(tiny("gemma4-dense")[0], TOKENS)[positions, 2:], logits[:, 2:])


def test_llama_cpp_tokenizes_as_transformers_does(tiny, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    folder = copy_checkpoint(tiny, "gemma4-dense", tmp_path)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    # The order of the merges decides between "ab" and "bc".
    merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("▁", "▁")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"abc▁\n", "ab", "bc", "▁a", "▁▁"]
    tokenizer = transformers.GemmaTokenizer({token: id for id, token in enumerate(tokens)}, merges)
    tokenizer.add_tokens(["<|turn>", "<|tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    convert(folder, tmp_path / "m.gguf")

    sample = "abc ab<|turn>a   é\nbc<|tool_call> a"
    peer = llama_cpp.Llama(str(tmp_path / "m.gguf"), vocab_only=True, verbose=False)
    assert peer.tokenize(sample.encode(), add_bos=False, special=True) == tokenizer.encode(
        sample, add_special_tokens=False
    )
    keys = open_model(tmp_path / "m.gguf").metadata
    types = np.array(keys["tokenizer.ggml.token_type"])[tokenizer.convert_tokens_to_ids(["<|turn>", "<|tool_call>"])]
    assert keys["tokenizer.ggml.model"] == "gemma4"
    assert types.tolist() == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_kv_shared_layers", 1), ("hidden_size_per_layer_input", 8), ("use_bidirectional_attention", "all")],
)
def test_checkpoints_of_other_kinds_are_refused_by_name(tiny, tmp_path, key, value):
    folder = copy_checkpoint(tiny, "gemma4-odd", tmp_path)
    edit(folder / "config.json", **{key: value})
    with pytest.raises(StrataError, match=key):
        convert(folder, tmp_path / "m.gguf")


@pytest.mark.parametrize("key", ["attention.shared_kv_layers", "embedding_length_per_layer_input"])
def test_files_of_the_small_models_are_refused_by_name(tiny, tmp_path, key):
    draft = Draft(tiny("gemma4-odd")[1])
    draft.set(key, 1)
    with pytest.raises(StrataError, match=f"E2B and E4B are not supported: {key}"):
        load_model(open_model(draft.write(tmp_path / "m.gguf")), backend("cpu"))


def test_a_template_in_the_processors_file_is_kept(tiny, tmp_path):
    checkpoint = Copy(tiny, "gemma4-odd", tmp_path)
    template = checkpoint.folder / "chat_template.jinja"
    (checkpoint.folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert checkpoint.gives_the_same_file()

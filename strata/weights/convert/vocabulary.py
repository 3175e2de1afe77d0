"""A checkpoint's tokenizer and chat template, as GGUF keys."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, read_settings
from strata.weights.metadata import Metadata
from strata.weights.pretokenizers import DIGIT, GPT2_WORD, PRE_TOKENIZERS

SPACE = "▁"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
TURN_MARKER = re.compile(r"<[|｜].*[|｜]>")  # a control token, even where the checkpoint does not call it special

Json = dict[str, Any]


def add_vocabulary(writer: GGUFWriter, checkpoint: Checkpoint, size: int, default_template: Path | None) -> None:
    """`size` is the number of embeddings, up to which the vocabulary is filled with unused tokens."""
    path = checkpoint.folder / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except OSError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise StrataError(f"{path}: not a tokenizer: {error}") from None
    spec = json.loads(tokenizer.to_str())  # in today's form, however old the file
    model = spec["model"]
    if model["type"] != "BPE":
        raise StrataError(f"{path}: the tokenizer model {model['type']} is not supported, only BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise StrataError(f"{path}: a {key} is not supported")

    tokens, types = _tokens(spec, size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    if model["byte_fallback"]:
        _add_sentencepiece(writer, model, steps, tokens)
    else:
        _add_byte_level(writer, model, steps)
    settings = read_settings(checkpoint.folder / "tokenizer_config.json", required=False)
    _add_special_ids(writer, checkpoint, settings, tokenizer, size)
    _add_chat_template(writer, checkpoint.folder, settings, default_template)


def _tokens(spec: Json, size: int) -> tuple[list[str], list[TokenType]]:
    model = spec["model"]
    entries = {
        id: (token, TokenType.BYTE if model["byte_fallback"] and BYTE_TOKEN.fullmatch(token) else TokenType.NORMAL)
        for token, id in model["vocab"].items()
    }
    for added in spec["added_tokens"]:
        token = added["content"]
        for key in ("lstrip", "rstrip", "single_word"):
            if added[key]:
                raise StrataError(f"the added token {token!r} sets {key}, which a GGUF cannot express")
        type = TokenType.CONTROL if added["special"] or TURN_MARKER.fullmatch(token) else TokenType.USER_DEFINED
        entries[added["id"]] = token, TokenType.UNKNOWN if token == model["unk_token"] else type
    if (last := max(entries, default=0)) >= size:
        raise StrataError(f"the tokenizer has ids up to {last}, but the model has only {size} embeddings")
    filled = [entries.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]
    return [token for token, _ in filled], [type for _, type in filled]


def _steps(stage: Json | None) -> list[Json]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers", []) for step in _steps(inner)]


def _add_byte_level(writer: GGUFWriter, model: Json, steps: list[Json]) -> None:
    splits, nfc = [], False
    for step in steps:
        match step:
            case {"type": "NFC"}:
                nfc = True
            case {"type": "Digits", "individual_digits": True}:
                splits.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += [GPT2_WORD] if step["use_regex"] else []
            case _:
                raise StrataError(f"the tokenizer step {json.dumps(step)[:200]} is not supported")
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise StrataError("a tokenizer that is neither byte-level nor has byte fallback is not supported")
    wanted = tuple(splits), model["ignore_merges"]
    name = next((name for name, pre in PRE_TOKENIZERS.items() if (pre.splits, pre.ignore_merges) == wanted), None)
    if name is None:
        raise StrataError(f"the pre-tokenizer {splits} with ignore_merges={model['ignore_merges']} is not supported")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", nfc)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])


def _add_sentencepiece(writer: GGUFWriter, model: Json, steps: list[Json], tokens: list[str]) -> None:
    space_prefix = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": prefix} if prefix == SPACE:
                space_prefix = True
            case {"type": "Metaspace", "replacement": space, "split": False} if space == SPACE:
                space_prefix = step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": space} if space == SPACE:
                pass
            case _:
                raise StrataError(f"the tokenizer step {json.dumps(step)[:200]} is not supported")
    # A GGUF orders merges by the score of the token that they make.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    writer.add_add_space_prefix(space_prefix)


def _add_special_ids(
    writer: GGUFWriter, checkpoint: Checkpoint, settings: Metadata, tokenizer: tokenizers.Tokenizer, size: int
) -> None:
    generation = read_settings(checkpoint.folder / "generation_config.json", required=False)

    def candidates(role: str) -> list[int]:
        token = settings.get(f"{role}_token", str | dict, "")
        ids = [tokenizer.token_to_id(token if isinstance(token, str) else Metadata(token).get("content", str))]
        key, kind = f"{role}_token_id", int | list[int]
        value = generation.get(key, kind, checkpoint.config.get(key, kind, []))
        ids += value if isinstance(value, list) else [value]
        return [id for id in dict.fromkeys(ids) if id is not None and 0 <= id < size]

    bos = candidates("bos")[:1]
    for keys, ids in ((["bos"], bos), (["eos", "eot", "eom"], candidates("eos"))):
        for key, id in zip(keys, ids, strict=False):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id)
    tokenizer.no_padding()
    writer.add_add_bos_token(bool(bos) and settings.get("add_bos_token", bool, tokenizer.encode("").ids[:1] == bos))


def _add_chat_template(writer: GGUFWriter, folder: Path, settings: Metadata, default: Path | None) -> None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            writer.add_chat_template(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise StrataError(f"{path}: {error}") from None
    elif template := settings.get("chat_template", str | list[dict[str, str]], None):
        writer.add_chat_template(template)
    elif default:
        writer.add_chat_template(default.read_text(encoding="utf-8"))

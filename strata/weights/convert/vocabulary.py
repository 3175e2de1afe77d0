"""A checkpoint's tokenizer and chat template, as GGUF keys."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, read_settings
from strata.weights.convert.family import Family
from strata.weights.metadata import Metadata
from strata.weights.pretokenizers import DIGIT, GPT2_WORD, PRE_TOKENIZERS

SPACE = "▁"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Such a token is a control token, even where the checkpoint does not call it special.
TURN_MARKER = re.compile(r"<[|｜].*[|｜]>")

Json = dict[str, Any]


def add_vocabulary(writer: GGUFWriter, family: Family) -> None:
    """Add the tokenizer and the chat template. The vocabulary is filled with unused tokens up to the model's size."""
    checkpoint = family.checkpoint
    path = checkpoint.folder / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except OSError:
        raise
    # The library raises nothing narrower.
    except Exception as error:
        raise StrataError(f"{path}: not a tokenizer: {error}") from None
    spec = json.loads(tokenizer.to_str())  # This is in today's form, however old the file.
    model = spec["model"]
    if model["type"] != "BPE":
        raise StrataError(f"{path}: the tokenizer model {model['type']} is not supported, only BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise StrataError(f"{path}: a {key} is not supported")

    tokens, types = _tokens(spec, family.vocab_size, family.visible_tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    if model["byte_fallback"]:
        _add_sentencepiece(writer, family.tokenizer_model, model, steps, tokens)
    else:
        _add_byte_level(writer, model, steps)
    settings = read_settings(checkpoint.folder / "tokenizer_config.json", required=False)
    _add_special_ids(writer, checkpoint, settings, tokenizer, family.vocab_size)
    _add_chat_template(writer, checkpoint.folder, settings, family.chat_template)


def _tokens(spec: Json, vocab_size: int, visible_tokens: tuple[str, ...]) -> tuple[list[str], list[TokenType]]:
    """Return the text and the type of each token id."""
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
        is_control = (added["special"] or TURN_MARKER.fullmatch(token)) and token not in visible_tokens
        type = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        entries[added["id"]] = token, TokenType.UNKNOWN if token == model["unk_token"] else type
    last_id = max(entries, default=0)
    if last_id >= vocab_size:
        raise StrataError(f"the tokenizer has ids up to {last_id}, but the model has only {vocab_size} embeddings")
    filled = [entries.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(vocab_size)]
    return [token for token, _ in filled], [type for _, type in filled]


def _steps(stage: Json | None) -> list[Json]:
    """Flatten a normalizer or a pre-tokenizer into the list of its steps."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers", []) for step in _steps(inner)]


def _add_byte_level(writer: GGUFWriter, model: Json, steps: list[Json]) -> None:
    """Add a byte-level BPE, whose steps must be those of a pre-tokenizer that a GGUF can name."""
    splits = []
    nfc = False
    for step in steps:
        match step:
            case {"type": "NFC"}:
                nfc = True
            case {"type": "Digits", "individual_digits": True}:
                splits.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step["use_regex"]:
                    splits.append(GPT2_WORD)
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


def _add_sentencepiece(writer: GGUFWriter, kind: str, model: Json, steps: list[Json], tokens: list[str]) -> None:
    """Add a BPE with byte fallback, as GGUF's SentencePiece model of this `kind`."""
    space_prefix = False
    has_spaces = True
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": prefix} if prefix == SPACE:
                space_prefix = True
            case {"type": "Metaspace", "replacement": space, "split": False} if space == SPACE:
                space_prefix = step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": space} if space == SPACE:
                has_spaces = False
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if not has_spaces:
                pass
            case _:
                raise StrataError(f"the tokenizer step {json.dumps(step)[:200]} is not supported")
    writer.add_tokenizer_model(kind)
    writer.add_add_space_prefix(space_prefix)
    if kind == "gemma4":
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        return
    # The kind `llama` orders merges by the score of the token that they make.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])


def _add_special_ids(
    writer: GGUFWriter, checkpoint: Checkpoint, settings: Metadata, tokenizer: tokenizers.Tokenizer, vocab_size: int
) -> None:
    generation = read_settings(checkpoint.folder / "generation_config.json", required=False)

    def candidates(role: str) -> list[int]:
        """Return the valid ids that the settings give for "bos" or "eos", with the tokenizer's first."""
        token = settings.get(f"{role}_token", str | dict, "")
        text = token if isinstance(token, str) else Metadata(token).get("content", str)
        ids = [tokenizer.token_to_id(text)]
        key = f"{role}_token_id"
        from_config = checkpoint.config.get(key, int | list[int], [])
        value = generation.get(key, int | list[int], from_config)
        ids += value if isinstance(value, list) else [value]
        return [id for id in dict.fromkeys(ids) if id is not None and 0 <= id < vocab_size]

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
    elif template := settings.get("chat_template", str | list[dict[str, str]], None) or _processors_template(folder):
        writer.add_chat_template(template)
    elif default:
        writer.add_chat_template(default.read_text(encoding="utf-8"))


def _processors_template(folder: Path) -> str | None:
    """Return the chat template that a multimodal checkpoint may keep in a file of its own."""
    return read_settings(folder / "chat_template.json", required=False).get("chat_template", str, None)

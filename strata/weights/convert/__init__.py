"""Convert a safetensors checkpoint to a GGUF file that Strata and llama.cpp both read."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, read_settings
from strata.weights.convert.deepseek4 import DeepSeek4
from strata.weights.convert.family import Family
from strata.weights.convert.granitemoe import GraniteMoe
from strata.weights.convert.keys import Positive, Size, add_keys
from strata.weights.convert.llama import Llama
from strata.weights.convert.nemotron_h import NemotronH
from strata.weights.convert.output import write
from strata.weights.convert.qwen4exp import Qwen4Exp
from strata.weights.convert.qwen35 import Qwen35, Qwen35Moe
from strata.weights.convert.tower import Tower
from strata.weights.convert.vocabulary import add_vocabulary
from strata.weights.convert.weight import Weight
from strata.weights.stored import QuantType

log = logging.getLogger(__name__)

FAMILIES: dict[str, type[Family]] = {  # by the `model_type` of config.json
    "llama": Llama,
    "granitemoe": GraniteMoe,
    **dict.fromkeys(("nemotron_h", "nemotron_h_puzzle", "nemotron_h_omni"), NemotronH),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Qwen35),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), Qwen35Moe),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), Qwen4Exp),
    "deepseek_v4": DeepSeek4,
}
FILE_TYPES = {
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "f32": gguf.LlamaFileType.ALL_F32,
}
DEFAULT_TYPE = "q8_0"
PROJECTOR = "mmproj-"
SHARED_WITH_MTP = ("token_embd.weight", "output_norm.weight", "output.weight")

File = tuple[gguf.GGUFWriter, dict[str, Weight]]


def convert(folder: Path | str, out: Path | str, type: str = DEFAULT_TYPE, name: str | None = None) -> None:
    """`out` appears whole or not at all, after its companions. `name` is the model's, by default the folder's."""
    folder, out, type = Path(folder), Path(out), checked_type(type)
    check_output(out)
    try:
        files = _plan(Checkpoint(folder))
        with TemporaryDirectory(prefix=f".{out.name}.", suffix=".partial", dir=out.parent) as scratch:
            for prefix, (writer, weights) in files.items():
                own_type = "bf16" if prefix == PROJECTOR and type != "f32" else type
                writer.add_name(name or folder.resolve().name)
                writer.add_file_type(FILE_TYPES[own_type])
                writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
                write(writer, weights, QuantType[own_type.upper()], Path(scratch, prefix + out.name))
            for prefix in reversed(files):
                Path(scratch, prefix + out.name).replace(out.with_name(prefix + out.name))
    except OSError as error:
        raise StrataError(f"{error.filename or out}: {error.strerror or error}") from None


def _plan(checkpoint: Checkpoint) -> dict[str, File]:
    """The model's file and its companions, by the prefix of their names."""
    kind = family_of(checkpoint.config.get("model_type", str))
    projector = _projector(kind.tower, checkpoint.split_off(kind.tower.prefixes)) if kind.tower else None
    family = kind(checkpoint)
    weights, mtp = dict(family.weights()), dict(family.mtp_file())
    checkpoint.check_all_taken()
    files = {"": (_describe(family, int(family.has_mtp)), weights)}
    if mtp:
        files["mtp-"] = _describe(family, 1), {name: weights[name] for name in SHARED_WITH_MTP if name in weights} | mtp
    if projector:
        files[PROJECTOR] = projector
    return files


def _projector(kind: type[Tower], checkpoint: Checkpoint) -> File | None:
    """A tower that cannot be converted does not cost the text model."""
    if not checkpoint.remaining:
        return None
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    try:
        tower = kind(checkpoint)
        weights = dict(tower.weights())
        checkpoint.check_all_taken()
        add_keys(writer, tower.keys())
    except StrataError as error:
        log.warning("Leaving out the vision tower: %s", error)
        return None
    return writer, weights


def _describe(family: Family, mtp: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, family.architecture)
    family.describe(writer, mtp)
    _add_sampling(writer, family.checkpoint.folder)
    add_vocabulary(writer, family.checkpoint, family.vocab_size, family.chat_template)
    return writer


def check_output(out: Path) -> None:
    if out.suffix.lower() != ".gguf":  # a slip of the arguments must not overwrite the checkpoint
        raise StrataError(f"{out}: the output's name must end in .gguf")
    if os.path.isdir(out) or not os.path.isdir(out.parent):
        raise StrataError(f"{out}: the output must be a file in an existing folder")


def checked_type(type: str) -> str:
    if type.lower() not in FILE_TYPES:
        raise StrataError(f"a safetensors checkpoint converts to {', '.join(FILE_TYPES)}, not to {type!r}")
    return type.lower()


def family_of(model_type: str) -> type[Family]:
    if model_type not in FAMILIES:
        raise StrataError(f"the architecture {model_type!r} cannot be converted, only {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def _add_sampling(writer: gguf.GGUFWriter, folder: Path) -> None:
    """The publisher's settings become the defaults of requests."""
    settings = read_settings(folder / "generation_config.json", required=False)
    for key, add in (("temperature", writer.add_sampling_temp), ("top_p", writer.add_sampling_top_p)):
        if settings.get(key, float, 0):
            add(settings.get(key, Positive))
    if settings.get("top_k", int, 0) > 0:
        writer.add_sampling_top_k(settings.get("top_k", Size))

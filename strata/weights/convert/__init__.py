"""Convert a safetensors checkpoint to a GGUF file that Strata and llama.cpp both read."""

import os
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, Weight, read_settings
from strata.weights.convert.family import Family, Positive, Size
from strata.weights.convert.granitemoe import GraniteMoe
from strata.weights.convert.llama import Llama
from strata.weights.convert.nemotron_h import NemotronH
from strata.weights.convert.qwen35 import Qwen35, Qwen35Moe
from strata.weights.convert.vocabulary import add_vocabulary
from strata.weights.stored import QuantType

FAMILIES: dict[str, type[Family]] = {  # by the `model_type` of config.json
    "llama": Llama,
    "granitemoe": GraniteMoe,
    **dict.fromkeys(("nemotron_h", "nemotron_h_puzzle", "nemotron_h_omni"), NemotronH),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Qwen35),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), Qwen35Moe),
}
FILE_TYPES = {
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "f32": gguf.LlamaFileType.ALL_F32,
}
DEFAULT_TYPE = "q8_0"
# A rounded router picks other experts. The others are small, and no factors of a matrix product.
ALWAYS_F32 = ("ffn_gate_inp.weight", "ssm_a", "ssm_d", "ssm_conv1d.weight", "ssm_norm.weight")
CHUNK_VALUES = 1 << 20


def convert(folder: Path | str, out: Path | str, type: str = DEFAULT_TYPE, name: str | None = None) -> None:
    """`out` appears whole or not at all. `name` is the model's, by default the folder's."""
    folder, out, type = Path(folder), Path(out), checked_type(type)
    check_output(out)
    try:
        checkpoint = Checkpoint(folder)
        family = family_of(checkpoint.config.get("model_type", str))(checkpoint)
        weights = dict(family.weights())
        if left := checkpoint.remaining:
            raise StrataError(f"{folder}: {len(left)} tensors are not supported, such as {min(left)!r}")
        writer = gguf.GGUFWriter(None, family.architecture)
        writer.add_name(name or folder.resolve().name)
        writer.add_file_type(FILE_TYPES[type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        family.describe(writer)
        _add_sampling(writer, folder)
        add_vocabulary(writer, checkpoint, family.vocab_size)
        with TemporaryDirectory(prefix=f".{out.name}.", suffix=".partial", dir=out.parent) as scratch:
            partial = Path(scratch, out.name)
            _write(writer, weights, _choose_types(weights, QuantType[type.upper()]), partial)
            partial.replace(out)
    except OSError as error:
        raise StrataError(f"{error.filename or out}: {error.strerror or error}") from None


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


def _choose_types(weights: dict[str, Weight], wanted: QuantType) -> dict[str, QuantType]:
    head = "output.weight" if "output.weight" in weights else "token_embd.weight"

    def choose(name: str, shape: tuple[int, ...]) -> QuantType:
        if len(shape) == 1 or name.endswith(ALWAYS_F32):
            return QuantType.F32
        if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return QuantType.F16
        if name == head and wanted == QuantType.Q4_0:  # its errors go straight into the logits
            return QuantType.Q8_0
        return wanted

    return {name: choose(name, weight.shape) for name, weight in weights.items()}


def _write(writer: gguf.GGUFWriter, weights: dict[str, Weight], types: dict[str, QuantType], path: Path) -> None:
    total = 0
    for name, weight in weights.items():
        size = prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), size, raw_dtype=types[name])
        total += size
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    columns = TextColumn("{task.description}", markup=False), BarColumn(None), DownloadColumn(), TimeRemainingColumn()
    with path.open("ab") as file, Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Writing {path.name}", total=total)
        for name, weight in weights.items():
            writer.write_padding(file, file.tell())
            rows, step = weight.row_numbers().reshape(-1), max(1, CHUNK_VALUES // weight.shape[-1])
            for start in range(0, len(rows), step):
                chunk = gguf.quantize(weight.read(rows[start : start + step]), types[name])
                progress.advance(task, file.write(chunk.tobytes()))
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())

"""Choosing the tensors' types, and writing them a few rows at a time."""

import os
import re
from math import prod
from pathlib import Path

import gguf
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from strata.weights.convert.weight import Weight
from strata.weights.stored import QuantType

# A rounded router picks other experts. The others are small, and mix the streams or are no factors of a matrix product.
ALWAYS_F32 = re.compile(r"(ssm_a|ssm_d|(ffn_gate_inp|conv1d|ssm_norm|_fn|_inject|_ape)\.weight)$|^v\.\w+_embd")
# These choose and summarise what attention sees.
NEVER_QUANTISED = re.compile(r"compressor_|indexer\.(._)?proj")
CHUNK_VALUES = 1 << 20


def choose_types(weights: dict[str, Weight], wanted: QuantType) -> dict[str, QuantType]:
    head = "output.weight" if "output.weight" in weights else "token_embd.weight"

    def choose(name: str, weight: Weight) -> QuantType:
        if weight.type is not None:
            return weight.type
        if len(weight.shape) == 1 or ALWAYS_F32.search(name) or wanted == QuantType.F32:
            return QuantType.F32
        if NEVER_QUANTISED.search(name):
            return QuantType.BF16
        if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return QuantType.F16
        if name == head and wanted == QuantType.Q4_0:  # its errors go straight into the logits
            return QuantType.Q8_0
        return wanted

    return {name: choose(name, weight) for name, weight in weights.items()}


def write(writer: gguf.GGUFWriter, weights: dict[str, Weight], wanted: QuantType, path: Path) -> None:
    types, total = choose_types(weights, wanted), 0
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
            count, step = prod(weight.shape[:-1]), max(1, CHUNK_VALUES // weight.shape[-1])
            for start in range(0, count, step):
                chunk = weight.read(np.arange(start, min(start + step, count)))
                if weight.type is None:
                    chunk = gguf.quantize(chunk, types[name])
                progress.advance(task, file.write(chunk.tobytes()))
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())

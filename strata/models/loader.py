"""Hands a family the settings and tensors of its file, checking each, since kernels trust their shapes."""

import re
from dataclasses import replace
from math import prod
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor

from strata.errors import StrataError
from strata.experts.layer import Experts
from strata.kernels.interface import Kernels, Weight
from strata.weights.metadata import REQUIRED, Metadata
from strata.weights.stored import ModelFile, StoredTensor
from strata.weights.variants import usable_tensors

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]


class Loader:
    def __init__(self, file: ModelFile, kernels: Kernels, window: int = 1, kv_bits: int = 16) -> None:
        """`window` is the most rows that verifying takes."""
        self.file, self.kernels, self.window, self.kv_bits = file, kernels, window, kv_bits
        self.architecture = Metadata(file.metadata).get("general.architecture", str)
        self.config = Metadata(file.metadata, self.architecture, file.path.name)
        self.tensors = usable_tensors(file, self.architecture)
        self.unused = dict.fromkeys(self.tensors)
        self.experts: list[Experts] = []  # in the order in which a step uses them

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise StrataError(f"{self.file.path.name}: {problem}")

    def has(self, name: str) -> bool:
        return name in self.tensors

    def stored(self, name: str, *shape: int | None) -> StoredTensor:
        """None in the shape allows any size."""
        self.require(self.has(name), f"the tensor {name} is missing")
        tensor = self.tensors[name]
        fits = len(shape) == len(tensor.shape) and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        self.require(fits, f"the tensor {name} has the shape {tensor.shape}, but the metadata calls for {shape}")
        self.unused.pop(name, None)
        return tensor

    def split(self, fused: str, outputs: dict[str, int]) -> None:
        """If the file has these matrices as one, cuts it into its parts."""
        if self.has(fused):
            whole, start = self.tensors.pop(fused), 0
            self.unused.pop(fused, None)
            total = sum(outputs.values())
            self.require(whole.shape[-2:-1] == (total,), f"the tensor {fused} does not have {total} rows")
            for name, count in outputs.items():
                shape = (*whole.shape[:-2], count, whole.shape[-1])
                self.tensors[name] = replace(whole, shape=shape, data=whole.data[..., start : start + count, :])
                start += count

    def count(self, key: str, limit: int) -> int:
        value = self.config.get(key, Count)
        self.require(value <= limit, f"{key} is {value}, which is over the limit of {limit}")
        return value

    def per_layer(self, key: str, index: int, default: Any = REQUIRED, kind: Any = Size) -> Any:
        """A number that may be one for all layers, or a list."""
        value = self.config.get(key, kind | list[kind], default)
        self.require(not isinstance(value, list) or index < len(value), f"{key} has no entry for layer {index}")
        return value[index] if isinstance(value, list) else value

    def trunk_layers(self) -> int:
        """The blocks after these are for drafting, and need not be read, if the file has them at all."""
        blocks, drafting = self.config.get("block_count", Count), self.config.get("nextn_predict_layers", Size, 0)
        self.require(drafting < blocks, f"all {blocks} blocks are declared to be for drafting")
        first = [name for name in self.tensors if name.startswith(f"blk.{blocks - drafting}.")]
        if first and not any(
            ".nextn." in name for name in first
        ):  # some files keep the key, but do not count the block
            return blocks
        for name in list(self.unused):
            if (match := re.match(r"blk\.(\d{1,9})\.", name)) and blocks - drafting <= int(match[1]) < blocks:
                del self.unused[name]
        return blocks - drafting

    def matrix(self, width: int, outputs: dict[str, int]) -> tuple[Weight, ...]:
        """Projections of one input, by name."""
        return self.kernels.place(*(self.stored(name, count, width) for name, count in outputs.items()))

    def row(self, name: str, size: int) -> StoredTensor:
        """A small tensor as one row. Writers differ in the axes that they give these, so only the size must fit."""
        own = self.tensors[name].shape if self.has(name) else ()
        tensor = self.stored(name, *(own if prod(own) == size else (size,)))
        return replace(tensor, shape=(1, size), data=tensor.data.reshape(1, -1))

    def floats(self, name: str, *shape: int) -> Tensor:
        tensor = self.row(name, prod(shape))
        return torch.tensor(tensor.values(), device=self.kernels.device).view(shape)

    def finish(self) -> None:
        """A tensor that nothing reads would have changed the result."""
        for name in self.unused:
            self.require(False, f"the tensor {name} is not supported in a {self.architecture} model")

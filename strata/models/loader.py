"""Hands a family the settings and tensors of its file, checking each, since kernels trust their shapes."""

from math import prod
from typing import Annotated

import gguf
import torch
from msgspec import Meta
from torch import Tensor

from strata.errors import StrataError
from strata.kernels.interface import Kernels, Weight
from strata.weights.metadata import Metadata
from strata.weights.stored import ModelFile, StoredTensor

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]


class Loader:
    def __init__(self, file: ModelFile, kernels: Kernels) -> None:
        self.file, self.kernels = file, kernels
        self.architecture = Metadata(file.metadata).get("general.architecture", str)
        self.config = Metadata(file.metadata, self.architecture, file.path.name)
        self.unused = dict.fromkeys(file.tensors)

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise StrataError(f"{self.file.path.name}: {problem}")

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def stored(self, name: str, *shape: int | None) -> StoredTensor:
        """None in the shape allows any size."""
        self.require(self.has(name), f"the tensor {name} is missing")
        tensor = self.file.tensors[name]
        fits = len(shape) == len(tensor.shape) and all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        self.require(fits, f"the tensor {name} has the shape {tensor.shape}, but the metadata calls for {shape}")
        self.unused.pop(name, None)
        return tensor

    def matrix(self, width: int, outputs: dict[str, int]) -> tuple[Weight, ...]:
        """Projections of one input, by name."""
        return self.kernels.place(*(self.stored(name, count, width) for name, count in outputs.items()))

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor in float32. Writers differ in the axes that they give these, so only the size must fit."""
        own = self.file.tensors[name].shape if self.has(name) else ()
        tensor = self.stored(name, *(own if prod(own) == prod(shape) else shape))
        return torch.tensor(gguf.dequantize(tensor.data, tensor.type), device=self.kernels.device).view(shape)

    def finish(self) -> None:
        """A tensor that nothing reads would have changed the result."""
        for name in self.unused:
            self.require(False, f"the tensor {name} is not supported in a {self.architecture} model")

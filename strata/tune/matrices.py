"""The dense matrices that a model multiplies by, found by loading it onto a back end that keeps nothing."""

from itertools import groupby

import torch

from strata.kernels.gpu.choices import Matrix
from strata.kernels.interface import Weight
from strata.kernels.reference import ReferenceKernels
from strata.models import load_model
from strata.weights.stored import ModelFile, StoredTensor


class Survey(ReferenceKernels):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Matrix, tuple[StoredTensor, ...]] = {}

    def place(self, *stored: StoredTensor) -> tuple[Weight, ...]:
        for type, group in groupby(stored, lambda tensor: tensor.type):  # as the GPU joins them
            parts = tuple(group)
            self.found.setdefault(Matrix(type, sum(part.shape[0] for part in parts), parts[0].shape[1]), parts)
        return tuple(map(self.place_table, stored))

    def place_table(self, stored: StoredTensor) -> Weight:
        return Weight(stored.type, stored.shape[-1], torch.empty(stored.data.shape, dtype=torch.uint8, device="meta"))


def find_matrices(file: ModelFile) -> dict[Matrix, tuple[StoredTensor, ...]]:
    """One of each type and shape, as the tensors that are joined into it."""
    survey = Survey()
    load_model(file, survey)
    for name, tensor in file.tensors.items():
        if name.endswith(".nextn.eh_proj.weight") and len(tensor.shape) == 2:
            survey.place(tensor)
    return survey.found

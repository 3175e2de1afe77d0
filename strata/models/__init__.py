"""One file for each family."""

from collections.abc import Callable

from strata.kernels.interface import Kernels
from strata.models.layers.decoder import Decoder
from strata.models.llama import llama
from strata.models.loader import Loader
from strata.models.nemotron_h import nemotron_h
from strata.models.qwen35 import qwen35
from strata.weights.stored import ModelFile

FAMILIES: dict[str, Callable[[Loader], Decoder]] = {
    "llama": llama,
    "granitemoe": llama,
    "nemotron_h": nemotron_h,
    "nemotron_h_moe": nemotron_h,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
}


def load_model(file: ModelFile, kernels: Kernels) -> Decoder:
    load = Loader(file, kernels)
    known = ", ".join(FAMILIES)
    load.require(load.architecture in FAMILIES, f"the architecture {load.architecture!r} is not among: {known}")
    for key in file.metadata:
        load.require(
            not key.startswith("prism.hadamard."), f"weights with a Hadamard rotation ({key}) are not supported"
        )
    for name in file.tensors:  # `finish` would find these too, but only after a long load
        load.require(not name.endswith(".scale"), f"weights with a separate scale ({name}) are not supported")
    model = FAMILIES[load.architecture](load)
    load.finish()
    return model

"""One file for each family."""

from collections.abc import Callable

from strata.kernels.interface import Kernels
from strata.models.layers.decoder import Decoder
from strata.models.llama import llama
from strata.models.loader import Loader
from strata.weights.stored import ModelFile

FAMILIES: dict[str, Callable[[Loader], Decoder]] = {"llama": llama, "granitemoe": llama}


def load_model(file: ModelFile, kernels: Kernels) -> Decoder:
    load = Loader(file, kernels)
    known = ", ".join(FAMILIES)
    load.require(load.architecture in FAMILIES, f"the architecture {load.architecture!r} is not among: {known}")
    model = FAMILIES[load.architecture](load)
    load.finish()
    return model

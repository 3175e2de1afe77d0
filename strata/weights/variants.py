"""Files whose tensors do not mean just what their blocks say. Read as usual, they would give plausible nonsense."""

import re
from dataclasses import replace
from math import prod

import numpy as np

from strata.errors import StrataError
from strata.weights.stored import ModelFile, QuantType, StoredTensor

HADAMARD_KEYS = ("prism.hadamard.", "strata.had2.")
# By architecture: names of tensors that only the converters of early forks wrote.
FORK_NAMES = {
    "deepseek4": r"^hc_head_|\.(attn_kv_latent|attn_compress_|indexer\.compress_|exp_probs_b\.weight)",
    "qwen4exp": r"ple_ngram_embd\.\d",
}


def usable_tensors(file: ModelFile, architecture: str) -> dict[str, StoredTensor]:
    """Each matrix takes in its `.scale` tensor. `.input_scale` is for 4-bit activations, which Strata does not use."""

    def refusal(problem: str) -> StrataError:
        return StrataError(f"{file.path.name}: {problem}")

    for key in file.metadata:
        if key.startswith(HADAMARD_KEYS):
            raise refusal(f"weights with a Hadamard rotation ({key}) are not supported")
    tensors = {name: each for name, each in file.tensors.items() if not name.endswith((".scale", ".input_scale"))}
    for name, tensor in file.tensors.items():
        if architecture in FORK_NAMES and re.search(FORK_NAMES[architecture], name):
            raise refusal(f"the tensor {name} belongs to an early fork's layout; convert the model again")
        if not name.endswith(".scale"):
            continue
        owner = name.removesuffix("scale") + "weight"
        if owner not in tensors or tensors[owner].type != QuantType.NVFP4:
            raise refusal(f"a separate scale ({name}) is supported only for NVFP4 weights")
        stack = tensors[owner].shape[:-2]
        if prod(tensor.shape) != prod(stack) or not np.isfinite(scale := tensor.values()).all():
            raise refusal(f"the tensor {name} must hold one finite number for each of {prod(stack)} matrices")
        tensors[owner] = replace(tensors[owner], scale=scale.reshape(*stack, 1, 1))
    return tensors

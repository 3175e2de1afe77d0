"""Random weights of any type, with the values that `gguf` decodes from them."""

import gguf
import numpy as np

from strata.weights.stored import QuantType, StoredTensor

# Where a block keeps its float16 factors.
FACTORS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_weight(type, *shape, seed=0):
    """Values of about 1 / sqrt(width). Quantised blocks are random bytes, so every bit of the format matters."""
    rng = np.random.default_rng([seed, type, *shape])
    values, size = gguf.GGML_QUANT_SIZES[type]
    if values == 1:
        data = gguf.quantize(rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5, type).view(np.uint8)
        return StoredTensor(type, shape, data)
    blocks = rng.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    factors = {at: rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
               for at in FACTORS.get(type.name, (0,))}  # fmt: skip
    scale = 1.0
    for _ in range(2):
        for at, factor in factors.items():
            blocks[:, at : at + 2] = (factor * scale).astype(np.float16).view(np.uint8)
        scale = shape[-1] ** -0.5 / gguf.dequantize(blocks[:256], type).std()
    return StoredTensor(QuantType(type), shape, blocks.reshape(*shape[:-1], -1))

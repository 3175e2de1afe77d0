"""FP8 and FP4 matrices, as DeepSeek, OpenAI and NVIDIA's ModelOpt store them. Their scales say which is which."""

import re
from math import ceil

import numpy as np

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.keys import Size
from strata.weights.convert.weight import Weight
from strata.weights.metadata import Metadata
from strata.weights.stored import QuantType

# Only these matrices can stay in FP4, since others may have to be rearranged.
FEED_FORWARD = re.compile(r"\.experts\.\d+\.|\.(gate|up|down)_proj\.")
PACKED = ("I8", "U8")  # A byte holds two FP4 codes, the first in its low half.
MXFP4_BLOCK = 32  # This many values share a scale.
NVFP4_GROUP = 16  # This many values share a scale.
NVFP4_BLOCK = 64  # A GGUF stores four groups together.
E8M0_BIAS = 127


def _e4m3_values() -> np.ndarray:
    """Return the value of each of the 256 FP8 codes."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.ldexp(mantissa + 8.0 * (exponent > 0), exponent.clip(1) - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


E4M3 = _e4m3_values()


class QuantisedReader:
    """Takes tensors from a checkpoint that may hold quantised matrices."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        settings = Metadata(checkpoint.config.get("quantization_config", dict, {}), source="the quantization_config")
        self.tile = settings.get("weight_block_size", tuple[Size, Size], (128, 128))

    def take(self, name: str, *shape: int) -> Weight:
        """Take a tensor. FP8 is decoded, and FP4 keeps its codes and scales, in the blocks of a GGUF."""
        remaining = self.checkpoint.remaining
        module = name.removesuffix("weight")
        dtype = remaining[name].dtype if name in remaining and len(shape) == 2 else None
        scales = module + "weight_scale_inv" if module + "weight_scale_inv" in remaining else module + "scale"
        if dtype == "F8_E4M3":
            return self._fp8(name, scales, *shape)
        if dtype in PACKED and FEED_FORWARD.search(name):
            if module + "weight_scale_2" in remaining and shape[1] % NVFP4_BLOCK == 0:
                return self._nvfp4(module, *shape)
            if shape[1] % MXFP4_BLOCK == 0:
                return self._mxfp4(name, scales, *shape)
        return self.checkpoint.take(name, *shape)

    def _fp8(self, name: str, scales_name: str, out_features: int, in_features: int) -> Weight:
        tile_rows, tile_columns = self.tile
        codes = self.checkpoint.pop(name, (out_features, in_features), ["F8_E4M3"])
        scales = self.checkpoint.pop(
            scales_name, (ceil(out_features / tile_rows), ceil(in_features / tile_columns)), ["F32", "F8_E8M0"]
        )

        def read(rows: np.ndarray) -> np.ndarray:
            factors = scales.map()[rows // tile_rows]
            if scales.dtype == "F8_E8M0":
                factors = np.ldexp(np.float32(1), factors.astype(np.int32) - E8M0_BIAS)
            return E4M3[codes.map()[rows]] * factors[:, np.arange(in_features) // tile_columns]

        return Weight((out_features, in_features), read)

    def _mxfp4(self, name: str, scales_name: str, out_features: int, in_features: int) -> Weight:
        codes = self.checkpoint.pop(name, (out_features, in_features // 2), PACKED)
        scales = self.checkpoint.pop(scales_name, (out_features, in_features // MXFP4_BLOCK), ["F8_E8M0", "U8"])

        def read(rows: np.ndarray) -> np.ndarray:
            return fp4_blocks(scales.map()[rows], codes.map()[rows], groups=1)

        return Weight((out_features, in_features), read, QuantType.MXFP4)

    def _nvfp4(self, module: str, out_features: int, in_features: int) -> Weight:
        codes = self.checkpoint.pop(module + "weight", (out_features, in_features // 2), PACKED)
        scales = self.checkpoint.pop(module + "weight_scale", (out_features, in_features // NVFP4_GROUP), ["F8_E4M3"])
        scalar_shape = (1,) * len(self.checkpoint.remaining[module + "weight_scale_2"].shape)
        factor = self.checkpoint.pop(module + "weight_scale_2", scalar_shape, ["F32"]).map().item()
        self.checkpoint.remaining.pop(module + "input_scale", None)  # It is only for 4-bit activations.

        def read(rows: np.ndarray) -> np.ndarray:
            return fp4_blocks(scales.map()[rows], codes.map()[rows], groups=NVFP4_BLOCK // NVFP4_GROUP)

        return Weight((out_features, in_features), read, QuantType.NVFP4, factors=(factor,))


def take_mxfp4_stack(checkpoint: Checkpoint, name: str, count: int, out_features: int, in_features: int) -> Weight:
    """Take a stack of matrices as OpenAI stores it: the codes in `{name}_blocks`, and the scales in `{name}_scales`."""
    if in_features % MXFP4_BLOCK:
        raise StrataError(f"{checkpoint.folder}: the rows of {name} are not whole blocks of {MXFP4_BLOCK} weights")
    blocks_shape = count, out_features, in_features // MXFP4_BLOCK
    codes = checkpoint.pop(name + "_blocks", (*blocks_shape, MXFP4_BLOCK // 2), PACKED)
    scales = checkpoint.pop(name + "_scales", blocks_shape, ["F8_E8M0", "U8"])

    def read(rows: np.ndarray) -> np.ndarray:
        return fp4_blocks(scales.stored_rows(rows), codes.map().reshape(-1, in_features // 2)[rows], groups=1)

    return Weight((count, out_features, in_features), read, QuantType.MXFP4)


def fp4_blocks(scales: np.ndarray, codes: np.ndarray, groups: int) -> np.ndarray:
    """Repack rows of FP4 codes and their scales as GGUF blocks.

    A block is the scales of `groups` groups and then their codes, with each group's first half in the low nibbles.
    """
    first, second = np.ascontiguousarray(codes.reshape(scales.size, 2, -1).swapaxes(0, 1)).astype("<u2")
    paired = (first & 15) | (second & 15) << 4 | (first >> 4) << 8 | (second >> 4) << 12
    scales = scales.reshape(-1, groups)
    return np.hstack([scales, paired.view(np.uint8).reshape(len(scales), -1)]).reshape(len(codes), -1)

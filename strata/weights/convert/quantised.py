"""FP8 and FP4 matrices, as DeepSeek and NVIDIA's ModelOpt store them. Their scales say which is which."""

import re
from math import ceil

import numpy as np

from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.keys import Size
from strata.weights.convert.weight import Weight
from strata.weights.metadata import Metadata
from strata.weights.stored import QuantType

ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")
PACKED = ("I8", "U8")  # two FP4 codes in a byte, the first in its low half


def _e4m3_values() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.ldexp(mantissa + 8.0 * (exponent > 0), exponent.clip(1) - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


E4M3 = _e4m3_values()


class Quantised:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        settings = Metadata(checkpoint.config.get("quantization_config", dict, {}), source="the quantization_config")
        self.tile = settings.get("weight_block_size", tuple[Size, Size], (128, 128))

    def take(self, name: str, *shape: int) -> Weight:
        """FP8 is decoded. FP4 keeps its codes and scales, in the blocks of a GGUF."""
        found, module = self.checkpoint.remaining, name.removesuffix("weight")
        dtype = found[name].dtype if name in found and len(shape) == 2 else None
        scales = module + "weight_scale_inv" if module + "weight_scale_inv" in found else module + "scale"
        if dtype == "F8_E4M3":
            return self._fp8(name, scales, *shape)
        if dtype in PACKED and ROUTED_EXPERT.search(name):
            if module + "weight_scale_2" in found and shape[1] % 64 == 0:
                return self._nvfp4(module, *shape)
            if shape[1] % 32 == 0:
                return self._mxfp4(name, scales, *shape)
        return self.checkpoint.take(name, *shape)

    def _fp8(self, name: str, scales_name: str, height: int, width: int) -> Weight:
        tall, wide = self.tile
        codes = self.checkpoint.pop(name, (height, width), ["F8_E4M3"])
        scales = self.checkpoint.pop(scales_name, (ceil(height / tall), ceil(width / wide)), ["F32", "F8_E8M0"])

        def read(rows: np.ndarray) -> np.ndarray:
            factors = scales.map()[rows // tall]
            if scales.dtype == "F8_E8M0":
                factors = np.ldexp(np.float32(1), factors.astype(np.int32) - 127)
            return E4M3[codes.map()[rows]] * factors[:, np.arange(width) // wide]

        return Weight((height, width), read)

    def _mxfp4(self, name: str, scales_name: str, height: int, width: int) -> Weight:
        codes = self.checkpoint.pop(name, (height, width // 2), PACKED)
        scales = self.checkpoint.pop(scales_name, (height, width // 32), ["F8_E8M0", "U8"])
        return Weight((height, width), lambda rows: _blocks(scales.map()[rows], codes.map()[rows], 1), QuantType.MXFP4)

    def _nvfp4(self, module: str, height: int, width: int) -> Weight:
        codes = self.checkpoint.pop(module + "weight", (height, width // 2), PACKED)
        scales = self.checkpoint.pop(module + "weight_scale", (height, width // 16), ["F8_E4M3"])
        single = (1,) * len(self.checkpoint.remaining[module + "weight_scale_2"].shape)
        factor = self.checkpoint.pop(module + "weight_scale_2", single, ["F32"]).map().item()
        self.checkpoint.remaining.pop(module + "input_scale", None)  # for 4-bit activations
        return Weight(
            (height, width), lambda rows: _blocks(scales.map()[rows], codes.map()[rows], 4), QuantType.NVFP4, (factor,)
        )


def _blocks(scales: np.ndarray, codes: np.ndarray, groups: int) -> np.ndarray:
    """A block is the scales of some groups, then their codes: each group's first half in the low nibbles."""
    first, second = np.ascontiguousarray(codes.reshape(scales.size, 2, -1).swapaxes(0, 1)).astype("<u2")
    paired = (first & 15) | (second & 15) << 4 | (first >> 4) << 8 | (second >> 4) << 12
    scales = scales.reshape(-1, groups)
    return np.hstack([scales, paired.view(np.uint8).reshape(len(scales), -1)]).reshape(len(codes), -1)

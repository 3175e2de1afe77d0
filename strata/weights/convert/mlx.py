"""Checkpoints that mlx-lm or mlx-vlm wrote. Their changes to names, axes and norms are undone for all families here."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint, Location, has_shape
from strata.weights.convert.keys import require
from strata.weights.convert.mlx_quants import FLOAT_MODES, Scaling, quantised_weight
from strata.weights.convert.weight import Origin, Weight
from strata.weights.metadata import Metadata

MODES = ("affine", *FLOAT_MODES.values())
# These map MLX's names to those that the families read. The order matters.
RENAMES = {
    r"^language_model\.": "",
    r"^vision_tower\.": "model.visual.",
    r"^mlp1\.layers\.": "mlp1.",
    # `switch_mlp` holds one matrix of all experts as a stack.
    r"\.switch_mlp\.fc1\.": ".switch_mlp.up_proj.",
    r"\.switch_mlp\.fc2\.": ".switch_mlp.down_proj.",
    r"\.ffn\.switch_mlp\.gate_proj\.": ".ffn.switch_mlp.w1.",
    r"\.ffn\.switch_mlp\.up_proj\.": ".ffn.switch_mlp.w3.",
    r"\.switch_mlp\.(\w+)\.weight$": r".experts.\1",
    r"\.experts\.switch_glu\.(\w+)\.weight$": r".experts.\1",
    r"\.ngram_embedding\.shards\.": ".ngram_embedding.shard_",
    r"^model\.hc_head\.(fn|base|scale)$": r"hc_head_\1",
    r"\.qkv_conv\.conv\.": ".qkv_conv1d.",
}
# These families store such norms less one. MLX adds the one when it moves the axes of their convolutions.
SHIFTING_MODEL_TYPES = ("qwen3_5", "qwen3_next")
SHIFTED_NORM = re.compile(r"(^model\.norm|\.(input_layernorm|post_attention_layernorm|[qk]_norm))\.weight$")


def open_checkpoint(folder: Path) -> Checkpoint:
    """Open a checkpoint of transformers or of MLX. Not every tool that quantises for MLX marks its files."""
    checkpoint = Checkpoint(folder)
    if "mlx" in checkpoint.formats or _quantised_modules(checkpoint):
        return MlxCheckpoint(folder)
    return checkpoint


def _quantised_modules(checkpoint: Checkpoint) -> list[str]:
    """Return the prefix of each module whose weight is words of codes."""
    tensors = checkpoint.remaining
    modules = [name.removesuffix("scales") for name in tensors if name.endswith(".scales")]
    return [module for module in modules if module + "weight" in tensors and tensors[module + "weight"].dtype == "U32"]


class MlxCheckpoint(Checkpoint):
    """An MLX checkpoint that reads like the one that it was made from.

    What is particular to a tensor is filed under its location, since a family may yet rename it.
    """

    decodes_quantised = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        require(self.config, rope_traditional=False)
        settings = Metadata(self.config.get("quantization", dict, {}), source="the quantization of config.json")
        mode = settings.get("mode", str, "affine")
        if mode not in MODES:
            raise StrataError(f"MLX's quantization mode {mode!r} is not supported, only {', '.join(MODES)}")

        self._scalings = {
            self.remaining[module + "weight"]: self._pop_scaling(module) for module in _quantised_modules(self)
        }
        for pattern, replacement in RENAMES.items():
            self.rename_matches(pattern, replacement)
        # mlx-lm drops the block. The tools that keep it disagree on its norms, and nothing says which one was used.
        self.leave_out(("mtp.",), "the MTP block of an MLX checkpoint is not supported")

        self._channels_last = {location for name, location in self.remaining.items() if _has_moved(name, location)}
        has_moved_conv1d = any(len(location.shape) == 3 for location in self._channels_last)
        self._shifted: set[Location] = set()
        if has_moved_conv1d and self.config.get("model_type", str).startswith(SHIFTING_MODEL_TYPES):
            self._shifted = {location for name, location in self.remaining.items() if SHIFTED_NORM.search(name)}

    def take(self, name: str, *shape: int) -> Weight:
        location = self.remaining.get(name)
        if location in self._channels_last:
            out_channels, in_channels, *kernel = shape
            return Weight.of(np.moveaxis(super().take(name, out_channels, *kernel, in_channels).load(), -1, 1))
        if location in self._shifted:
            return Weight.of(super().take(name, *shape).load() - 1)
        # DeepSeek's grouped output projection has an axis for its groups.
        if location and name.endswith(".wo_a.weight") and len(location.shape) == 3:
            grouped = self._take_matrix(name, (location.shape[0], -1, shape[-1]))
            joined = grouped.select(grouped.row_numbers().reshape(-1))
            if not has_shape(joined.shape, shape):
                raise StrataError(f"{location.path}: {name} has {joined.shape[0]} rows, not {shape[0]}")
            return joined
        return self._take_matrix(name, shape)

    def _take_matrix(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Take a tensor that may be quantised."""
        location = self.remaining.get(name)
        if location in self._scalings:
            codes = self.pop(name, (*shape[:-1], -1), ["U32"])
            return quantised_weight(name, codes, self._scalings[codes], in_features=shape[-1])
        if location and location.dtype == "U32":
            raise StrataError(f"{location.path}: {name} is quantised, but its scales are missing")
        weight = super().take(name, *shape)
        # The log also tells what becomes of the matrices that a quantised checkpoint has left in floats.
        if location and self._scalings:
            return replace(weight, origin=Origin(location.dtype, location.bits))
        return weight

    def _pop_scaling(self, module: str) -> Scaling:
        pop = self.remaining.pop
        return Scaling(pop(module + "scales"), pop(module + "biases", None), pop(module + "global_scale", None))


def _has_moved(name: str, location: Location) -> bool:
    """Return whether a tensor is a convolution's kernel with its input channels last, where torch has them second."""
    if name.endswith("conv1d.weight"):
        return location.shape[2:] == (1,)
    return name.endswith("patch_embed.proj.weight") and location.shape[4:] == (3,)

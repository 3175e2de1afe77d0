"""What the vision towers share. A tower and its projector make a GGUF of their own, in llama.cpp's `clip` layout."""

from typing import Any

from strata.weights.convert.checkpoint import Checkpoint, read_settings
from strata.weights.convert.keys import Positive, Size
from strata.weights.convert.weight import NamedWeights
from strata.weights.metadata import Metadata

Colour = tuple[float, float, float]


class Tower:
    """A tower names its tensors in `weights`, and its further keys under `clip.vision.` in `vision_keys`."""

    projector_type: str
    prefixes: tuple[str, ...]  # of its tensors in a checkpoint
    mean: Colour  # these two hold where the checkpoint does not say
    std: Colour
    layers: int
    width: int
    inner: int
    heads: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.take = checkpoint, checkpoint.take
        self.config = Metadata(checkpoint.config.get("vision_config", dict), source="the vision_config of config.json")
        self.patch = self.config.get("patch_size", Size, 16)
        self.text_width = checkpoint.config.get("hidden_size", Size)
        nested = read_settings(checkpoint.folder / "processor_config.json", required=False)
        if settings := nested.get("image_processor", dict, None):
            self.processor = Metadata(settings, source="the image_processor of processor_config.json")
        else:
            self.processor = read_settings(checkpoint.folder / "preprocessor_config.json", required=False)

    def keys(self) -> dict[str, Any]:
        processor = self.processor
        vision = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": self.config.get("layer_norm_eps", Positive, 1e-6),
            "patch_size": self.patch,
            "projection_dim": self.text_width,
            "image_mean": list(processor.get("image_mean", Colour, processor.get("norm_mean", Colour, self.mean))),
            "image_std": list(processor.get("image_std", Colour, processor.get("norm_std", Colour, self.std))),
            **self.vision_keys(),
        }
        keys = {"projector_type": self.projector_type, "has_vision_encoder": True, "use_gelu": True}
        return keys | {"vision." + key: value for key, value in vision.items()}

    def vision_keys(self) -> dict[str, Any]:
        raise NotImplementedError

    def weights(self) -> NamedWeights:
        raise NotImplementedError

    def affine(self, name: str, source: str, *shape: int) -> NamedWeights:
        """A linear layer or a LayerNorm."""
        yield name + ".weight", self.take(source + ".weight", *shape)
        yield name + ".bias", self.take(source + ".bias", shape[0])

    def block(self, name: str, prefix: str) -> NamedWeights:
        width = self.width
        yield from self.affine(name + "ln1", prefix + "norm1", width)
        if prefix + "attn.qkv.weight" in self.checkpoint.remaining:
            yield from self.affine(name + "attn_qkv", prefix + "attn.qkv", 3 * width, width)
        else:
            for part in "qkv":
                yield from self.affine(f"{name}attn_{part}", f"{prefix}attn.{part}", width, width)
        yield from self.affine(name + "attn_out", prefix + "attn.proj", width, width)
        yield from self.affine(name + "ln2", prefix + "norm2", width)
        yield from self.affine(name + "ffn_up", prefix + "mlp.fc1", self.inner, width)
        yield from self.affine(name + "ffn_down", prefix + "mlp.fc2", width, self.inner)

"""One block of a vision transformer. A small picture is bound by launches, so it is ten kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from strata.models.loader import Count, Positive
from strata.vision.tower import Affine, Tower

Rotation = tuple[Tensor, Tensor]  # cosines, and sines that are negated in the first half of a head

# cuDNN's would be compiled for each new size, and the plain one takes memory by the square of the size.
ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Norm:
    def __init__(self, tower: Tower, name: str) -> None:
        self.affine = tower.affine(name, tower.width)
        self.epsilon = tower.config.get("vision.attention.layer_norm_epsilon", Positive)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], *self.affine, self.epsilon)


class Block:
    def __init__(self, tower: Tower, name: str, gelu: str) -> None:
        """`gelu` is torch's name for its approximation."""
        width, self.gelu = tower.width, gelu
        self.heads = tower.config.get("vision.attention.head_count", Count)
        tower.require(width % self.heads == 0, f"{self.heads} heads do not divide the width of {width}")
        self.attention_norm, self.mlp_norm = Norm(tower, f"{name}.ln1"), Norm(tower, f"{name}.ln2")
        if tower.has(f"{name}.attn_qkv.weight"):
            self.qkv = tower.affine(f"{name}.attn_qkv", 3 * width, width)
        else:
            parts = [tower.affine(f"{name}.attn_{part}", width, width) for part in "qkv"]
            biases = [weight.new_zeros(width) if bias is None else bias for weight, bias in parts]
            self.qkv = Affine(torch.cat([part.weight for part in parts]), torch.cat(biases))
        self.out = tower.affine(f"{name}.attn_out", width, width)
        self.up = tower.affine(f"{name}.ffn_up", -1, width)
        self.down = tower.affine(f"{name}.ffn_down", width, len(self.up.weight))
        for scale, (weight, bias) in ((f"{name}.ls1.weight", self.out), (f"{name}.ls2.weight", self.down)):
            if tower.has(scale):  # folded in, which saves a kernel
                factors = tower.values(scale, width, dtype=torch.float32)
                weight *= factors[:, None]
                if bias is not None:
                    bias *= factors

    def __call__(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        x = F.linear(self._attend(x, rotation), *self.out).add_(x)
        hidden = torch.ops.aten.gelu_(F.linear(self.mlp_norm(x), *self.up), approximate=self.gelu)
        return F.linear(hidden, *self.down).add_(x)

    def _attend(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        qkv = F.linear(self.attention_norm(x), *self.qkv).view(1, len(x), 3, self.heads, -1)
        if rotation:
            (cosines, sines), both = rotation, qkv[0, :, :2]
            both.copy_((both * cosines).addcmul_(both.roll(both.shape[-1] // 2, -1), sines))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        with sdpa_kernel(ATTENTIONS):
            mixed = F.scaled_dot_product_attention(queries, keys, values)
        return mixed.transpose(1, 2).reshape(x.shape)

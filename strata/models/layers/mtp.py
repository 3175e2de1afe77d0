"""The multi-token prediction block: from a token and the hidden row before it, the token after it."""

import torch
from torch import Tensor

from strata.kernels.interface import Activations, Batch, Sequences, Weight
from strata.models.layers.attention import Attention
from strata.models.layers.decoder import Decoder, Layer
from strata.models.loader import Loader
from strata.models.state import PerSequence, Scratch, State


class Mtp:
    def __init__(
        self,
        load: Loader,
        prefix: str,
        trunk: Decoder,
        attention: Attention,
        feed_forward: Layer,
        centred: bool = False,
    ) -> None:
        """With `centred`, the last norm takes out the mean."""
        self.kernels, self.eps, self.centred, width = load.kernels, trunk.eps, centred, trunk.width
        self.attention, self.feed_forward = attention, feed_forward
        embedding, head, norm = (
            f"{prefix}nextn.{name}.weight" for name in ("embed_tokens", "shared_head_head", "shared_head_norm")
        )
        self.embedding, self.head = trunk.embedding, trunk.head[0]
        if load.has(embedding):
            self.embedding = load.kernels.place_table(load.stored(embedding, trunk.vocab, width))
        if load.has(head):
            (self.head,) = load.matrix(width, {head: trunk.vocab})
        self.final_norm = load.floats(norm, width) if load.has(norm) else trunk.final_norm
        self.input_norms = torch.stack([load.floats(f"{prefix}nextn.{name}norm.weight", width) for name in "eh"])
        self.join = load.matrix(2 * width, {f"{prefix}nextn.eh_proj.weight": width})
        self.norms = [load.floats(f"{prefix}{name}_norm.weight", width) for name in ("attn", "post_attention")]
        self.trunk_row, self.own_row = PerSequence((width,), torch.float32), Scratch((width,), torch.float32)
        self.states = [*attention.states, self.trunk_row, self.own_row]

    def enter(self, hidden: Activations | None, before: State, batch: Batch) -> tuple[Tensor, Activations]:
        """The residual, and the attention's input. Spans of one row need no `hidden`."""
        kernels = self.kernels
        x = kernels.embed(self.embedding, batch.tokens, 1.0)
        pairs = kernels.pair(x, hidden or Activations(x), before.tensor, self.input_norms, self.eps, batch)
        residual = kernels.linear(pairs, self.join)
        return residual, kernels.norm(residual, self.norms[0], self.eps)

    def follow(self, hidden: Activations, batch: Batch, sequences: Sequences) -> None:
        """Catches up with the trunk. There is one block, so its keys and values need neither attention nor experts."""
        self.attention.store(self.enter(hidden, self.trunk_row, batch)[1], batch)
        self.kernels.keep(hidden, self.trunk_row.tensor, batch, sequences)

    def __call__(self, batch: Batch, sequences: Sequences, head: Weight, first: bool) -> Tensor:
        """Logits for spans of one row. The first draft follows the trunk's hidden row, and later ones the block's."""
        kernels = self.kernels
        residual, x = self.enter(None, self.trunk_row if first else self.own_row, batch)
        x = kernels.norm(residual, self.norms[1], self.eps, self.attention(x, batch))
        x = kernels.norm(residual, self.final_norm, self.eps, self.feed_forward(x, batch), centred=self.centred)
        kernels.keep(x, self.own_row.tensor, batch, sequences)
        return kernels.linear(x, (head,))

"""The multi-token prediction block: from a token and the hidden row before it, the token after it."""

from dataclasses import replace

import torch
from torch import Tensor

from strata.kernels.interface import Activations, Batch, Sequences, Weight
from strata.models.layers.decoder import Decoder, Layer
from strata.models.layers.residual import Connection, Flow, PreNorm
from strata.models.loader import Loader
from strata.models.state import PerSequence, Scratch, State


class Mtp:
    def __init__(
        self, load: Loader, prefix: str, trunk: Decoder, layers: list[tuple[Connection, Layer]], final: Connection
    ) -> None:
        """`layers` are attention, and then layers that have no state."""
        self.kernels, self.eps, self.layers, self.final = load.kernels, trunk.eps, layers, final
        width, streams = trunk.width, final.streams
        embedding, head, token_norm, hidden_norm = (
            f"{prefix}nextn.{name}.weight" for name in ("embed_tokens", "shared_head_head", "enorm", "hnorm")
        )
        self.embedding, self.head = trunk.embedding, trunk.head[0]
        if load.has(embedding):
            self.embedding = load.kernels.place_table(load.stored(embedding, trunk.vocab, width))
        if load.has(head):
            (self.head,) = load.matrix(width, {head: trunk.vocab})
        alike = load.has(hidden_norm) and load.tensors[hidden_norm].shape == (width,)  # for all streams
        hidden_norms = load.floats(hidden_norm, 1 if alike else streams, width).expand(streams, width)
        self.input_norms = torch.cat([load.floats(token_norm, 1, width), hidden_norms])
        self.join = load.matrix(2 * width, {f"{prefix}nextn.eh_proj.weight": width})
        self.trunk_row, self.own_row = (kind((streams * width,), torch.float32) for kind in (PerSequence, Scratch))
        self.states = [*layers[0][1].states, self.trunk_row, self.own_row]

    def enter(self, hidden: Activations | None, before: State, batch: Batch) -> Flow:
        kernels, streams = self.kernels, self.final.streams
        x = kernels.embed(self.embedding, batch.tokens, 1.0)
        joined = kernels.linear(kernels.pair(x, hidden, before.tensor, self.input_norms, self.eps, batch), self.join)
        return Flow(joined if streams == 1 else joined.unflatten(0, (-1, streams)))

    def follow(self, hidden: Activations, batch: Batch, sequences: Sequences) -> None:
        """Catches up with the trunk. There is one block, so its keys and values need neither attention nor experts."""
        connection, attention = self.layers[0]
        attention.store(connection(self.enter(hidden, self.trunk_row, batch), batch), batch)
        self.kernels.keep(hidden, self.trunk_row.tensor, batch, sequences)

    def __call__(self, batch: Batch, sequences: Sequences, head: Weight, first: bool) -> Tensor:
        """Logits for spans of one row. The first draft follows the trunk's hidden row, and later ones the block's."""
        flow = self.enter(None, self.trunk_row if first else self.own_row, batch)
        for connection, layer in self.layers:
            flow.updates = layer(connection(flow, batch), batch)
        x = self.final(flow, batch)
        self.kernels.keep(self.final.hidden(flow, x), self.own_row.tensor, batch, sequences)
        return self.kernels.linear(x, (head,))


def pre_norm_mtp(
    load: Loader, prefix: str, trunk: Decoder, attention: Layer, feed_forward: Layer, centred: bool = False
) -> Mtp:
    """With `centred`, the last norm takes out the mean."""

    def norm(name: str) -> PreNorm:
        return PreNorm(load.kernels, load.floats(f"{prefix}{name}_norm.weight", trunk.width), trunk.eps)

    assert isinstance(trunk.final, PreNorm)
    final = norm("nextn.shared_head") if load.has(f"{prefix}nextn.shared_head_norm.weight") else trunk.final
    layers: list[tuple[Connection, Layer]] = [(norm("attn"), attention), (norm("post_attention"), feed_forward)]
    return Mtp(load, prefix, trunk, layers, replace(final, centred=centred))

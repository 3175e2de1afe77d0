"""Hashed n-gram embeddings, which are added to the residual streams before one layer."""

from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from strata.kernels.interface import Activation, Activations, Batch, Ngrams
from strata.models.layers.residual import Connection, Flow, HyperConnection
from strata.models.loader import Count, Loader, Size
from strata.models.state import Ring

MAX_NGRAM = MAX_TAPS = 8
Multiplier = Annotated[int, Meta(ge=0)]


def load_ngrams(load: Loader, rows: int) -> Ngrams:
    config, device = load.config, load.kernels.device
    longest, each = (config.get(f"ple.{key}", Count) for key in ("ngram_size", "heads_per_ngram"))
    load.require(2 <= longest <= MAX_NGRAM, f"n-grams of {longest} tokens are not supported")
    multipliers = config.get("ple.layer_multipliers", list[Multiplier])
    sizes, starts = config.get("ple.head_vocab_sizes", list[Count]), config.get("ple.head_offsets", list[Size])
    boundary, vocab = config.get("ple.eos_token_id", Size), load.stored("token_embd.weight", None, None).shape[0]
    heads = (longest - 1) * each
    fits = len(multipliers) == longest and len(sizes) == len(starts) == heads
    load.require(fits, f"the n-gram constants are not for {heads} heads of up to {longest} tokens")
    load.require(max(multipliers) * max(vocab, boundary) < 2**63, "the n-gram hashes do not fit in 64 bits")
    inside = all(start + size <= rows < 2**31 for start, size in zip(starts, sizes, strict=True))
    load.require(inside, f"the n-gram heads reach past the {rows} rows of their table")
    sizes, starts = (torch.tensor(each, dtype=torch.int32, device=device) for each in (sizes, starts))
    return Ngrams(torch.tensor(multipliers, device=device), sizes, starts, boundary)


class WithNgrams(Connection):
    """The table is far too large to load. Its rows depend on tokens alone, so they are read beside earlier layers."""

    def __init__(self, load: Loader, prefix: str, then: HyperConnection) -> None:
        self.kernels, self.then, self.streams, width = load.kernels, then, then.streams, then.width
        row, taps = (load.config.get(key, Count) for key in ("embedding_length_per_layer_input", "ple.conv_kernel"))
        load.require(taps <= MAX_TAPS, f"a convolution of {taps} taps is not supported")
        table = load.stored("per_layer_token_embd.weight", None, row)
        self.table, self.ngrams = load.kernels.map_table(table), load_ngrams(load, table.shape[0])
        self.gap, wide = len(self.ngrams.multipliers), self.streams * width
        outputs = {f"{prefix}ple_key.weight": wide, f"{prefix}ple_value.weight": width}
        self.pairs = load.matrix(len(self.ngrams.sizes) * row, outputs)
        self.query_norm, *norms = (
            load.floats(f"{prefix}ple_norm_{name}.weight", self.streams, width) for name in ("query", "key", "conv")
        )
        self.norms, self.taps = torch.stack(norms), load.floats(f"{prefix}ple_conv1d.weight", wide, taps).T.contiguous()
        self.tokens, self.normed = Ring(self.gap - 1, 1, torch.int32), Ring((taps - 1) * self.gap, wide)
        self.states = self.tokens, self.normed

    def begin(self, flow: Flow, batch: Batch) -> None:
        tokens = self.tokens.before(batch.tokens[:, None])
        flow.fetched = self.kernels.fetch(self.table, self.kernels.hash_ngrams(tokens, self.ngrams, batch))
        self.kernels.remember(tokens, batch)

    def __call__(self, flow: Flow, batch: Batch, pick: Tensor | None = None) -> Activations:
        kernels, eps = self.kernels, self.then.eps
        streams, queries = kernels.merge(flow.residual, self.query_norm, eps, False, flow.updates, flow.shares)
        assert flow.fetched is not None
        embedded = kernels.activate(flow.fetched().view(len(streams), -1), Activation.IDENTITY)
        taken, normed = kernels.gate_values(kernels.linear(embedded, self.pairs), queries, self.norms, eps).chunk(2, 1)
        recent = self.normed.before(normed)
        kernels.add_convolved(streams, taken, recent, self.taps, self.gap, batch)
        kernels.remember(recent, batch)
        flow.residual, flow.updates, flow.shares = streams, (), None
        return self.then(flow, batch, pick)

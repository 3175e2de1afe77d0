"""The work of one step on the device: feed the tokens, run the model, sample, and commit what was accepted."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from strata.kernels.ops import Kernels
from strata.kernels.types import Batch, Sequences
from strata.models.layers.decoder import Decoder
from strata.models.layers.mtp import Mtp
from strata.models.layers.residual import ResidualState
from strata.runner.images import ImageRows
from strata.runner.inputs import Inputs, Shape
from strata.runner.scoring import PromptScorer


class Sampled(NamedTuple):
    """A row for each output of a step. From a graph, both tensors are valid only until any graph runs again."""

    logits: Tensor
    tokens: Tensor


@dataclass
class ForwardPass:
    """It reads its inputs at fixed addresses and never waits for the device, so it can be captured as a graph."""

    kernels: Kernels
    model: Decoder
    mtp: Mtp | None
    inputs: Inputs
    sequences: Sequences
    uses_prompt_lookup: bool
    # In a layer split, any stage but the first starts from a residual. Graphs read theirs from the first rows of this.
    graph_residual: Tensor | None = None

    def __call__(
        self, shape: Shape, images: ImageRows = (), scorer: PromptScorer | None = None, incoming: Tensor | None = None
    ) -> Sampled | Tensor:
        """Return what was sampled, or the residual for the next stage. `incoming` is from `room_for_residual`."""
        batch = self.feed(shape, images)
        if incoming is None:
            incoming = self.room_for_residual(shape.rows)
        residual = self.model.embed(batch) if incoming is None else ResidualState(incoming)
        self.model.run(residual, batch)
        if self.model.final is None:
            return self.model.settle(residual, batch)
        if scorer:
            scorer.score(partial(self.model.head, residual, batch), self.model.vocab)
        sampled = self.sample(residual, batch, shape)
        self.commit(residual, batch)
        return sampled

    def room_for_residual(self, rows: int) -> Tensor | None:
        """Return the tensor that the stage before must fill, or None if this runner starts from the tokens."""
        if self.graph_residual is None:
            return None
        if rows <= len(self.graph_residual):
            return self.graph_residual[:rows]
        return self.kernels.empty(rows, *self.model.residual_shape)

    def feed(self, shape: Shape, images: ImageRows) -> Batch:
        """Return the batch, completed with the tokens that only the device knows yet."""
        batch = replace(self.inputs.batch(shape), images=images)
        self.kernels.feed_tokens(batch, self.sequences)
        return batch

    def sample(self, residual: ResidualState, batch: Batch, shape: Shape) -> Sampled:
        logits = self.model.head(residual, batch, batch.output_rows)
        sampling = replace(batch, output_rows=self.inputs.sampled_rows(shape))
        return Sampled(logits, self.kernels.sample(logits, sampling, self.sequences))

    def commit(self, residual: ResidualState, batch: Batch) -> None:
        """Advance the recurrent states by the accepted drafts, and let the sources of drafts catch up."""
        if batch.verifies:
            self.model.commit(batch, self.sequences)
        if self.mtp:
            self.mtp.follow(self.model.hidden(residual, batch), batch, self.sequences)
        if self.uses_prompt_lookup:
            self.kernels.prompt_lookup(batch, self.sequences)

    def commit_later(self, shape: Shape) -> None:
        """Advance the recurrent states of an earlier stage, once it has heard which drafts the last one accepted."""
        self.model.commit(self.inputs.batch(shape), self.sequences)

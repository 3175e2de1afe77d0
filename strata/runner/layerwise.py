"""Layerwise prefill: many chunks go through each layer before the next, so that one upload of its experts serves all.

The model is cut into segments, each of which ends where a layer's experts have been summed for every chunk. Other steps
may run between two segments. What a chunk needs across a cut lies in buffers that the expert slots lend meanwhile.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from strata.experts.layer import RoutedRows
from strata.experts.store import LayerwiseExperts
from strata.kernels.types import Activations, Batch
from strata.messages import CHUNK_PADDING_ROWS, Chunk, Layerwise, Segment
from strata.models.layers.decoder import Decoder, Sublayer, run_sublayers
from strata.models.layers.moe import MoeLayer
from strata.models.layers.residual import ResidualState
from strata.runner.forward import ForwardPass, Sampled
from strata.runner.inputs import Shape
from strata.runner.memory.loan import BufferLoan
from strata.runner.memory.state import StateMemory
from strata.runner.outputs import Outputs
from strata.runner.shapes import Shapes

ALIGNMENT = 256
WORD_BYTES = 4
ACTIVATION_BYTES = 2  # Many rows are float16. A few rows take more, for which a chunk's padding has room.
MAX_CHUNKS = 16  # There is room for the padding of so many.
NUM_SIZES = 16  # The scheduler is told of so many sizes of buffers.


def row_bytes(model: Decoder) -> int:
    """Return the most bytes that a row keeps across a cut."""
    hc_mult = model.sublayers[0].connection.hc_mult
    residual = WORD_BYTES * prod(model.residual_shape)
    shares = WORD_BYTES * (hc_mult + hc_mult**2)
    expert_features = max(layer.in_features for layer in model.experts)
    inputs = ACTIVATION_BYTES * (model.hidden_size + expert_features)
    routes = WORD_BYTES * max(2 * layer.top_k + layer.num_experts + 1 for layer in model.experts)
    sums = WORD_BYTES * expert_features
    total = residual + shares + inputs + routes + sums
    return total + -total % ALIGNMENT


class Buffer:
    """One chunk's share of the borrowed memory. It is handed out anew at each cut."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.used = 0

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        start = self.used + -self.used % ALIGNMENT
        self.used = start + prod(shape) * dtype.itemsize
        return self.memory[start : self.used].view(dtype).view(shape)

    def keep(self, tensor: Tensor) -> Tensor:
        """Return a copy in this buffer. A residual that is updated in place lies there already."""
        kept = self.empty(*tensor.shape, dtype=tensor.dtype)
        return kept if kept.data_ptr() == tensor.data_ptr() else kept.copy_(tensor)

    def keep_activations(self, x: Activations) -> Activations:
        return Activations(self.keep(x.values), tuple(map(self.keep, x.packed)))


@dataclass
class AtCut:
    """A chunk whose rows have been routed in a layer, and wait for their experts."""

    state: ResidualState
    x: Activations
    rows: RoutedRows
    sums: Tensor

    @classmethod
    def kept_in(cls, buffer: Buffer, state: ResidualState, x: Activations, rows: RoutedRows) -> "AtCut":
        buffer.used = 0
        residual = buffer.keep(state.residual)
        shares = None if state.shares is None else buffer.keep(state.shares)
        kept_x = buffer.keep_activations(x)
        kept_rows = RoutedRows(
            x=kept_x if rows.x is x else buffer.keep_activations(rows.x),
            ids=buffer.keep(rows.ids),
            weights=buffer.keep(rows.weights),
            logits=buffer.keep(rows.logits),
            router_input=kept_x,  # Nothing is predicted from it.
            batch=rows.batch,
        )
        sums = buffer.empty(len(rows.ids), 1, rows.x.values.shape[1]).zero_()
        return cls(ResidualState(residual, shares=shares), kept_x, kept_rows, sums)


@dataclass
class ChunkInProgress:
    chunk: Chunk
    batch: Batch
    buffer: Buffer
    at_cut: AtCut | None = None


@dataclass
class ModelSegment:
    """The sublayers between two cuts."""

    combined: Sublayer | None  # The segment before has summed this layer's experts.
    whole: list[Sublayer]
    routed: Sublayer | None  # This one ends with the sums of this layer's.

    @property
    def begun(self) -> list[Sublayer]:
        return [*self.whole, self.routed] if self.routed else self.whole


def cut_into_segments(model: Decoder) -> list[ModelSegment]:
    segments = [ModelSegment(None, [], None)]
    for sublayer in model.sublayers:
        if isinstance(sublayer.layer, MoeLayer):
            segments[-1].routed = sublayer
            segments.append(ModelSegment(sublayer, [], None))
        else:
            segments[-1].whole.append(sublayer)
    return segments


class LayerwisePrefill:
    def __init__(
        self, forward: ForwardPass, shapes: Shapes, memory: StateMemory, experts: LayerwiseExperts, loan: BufferLoan
    ) -> None:
        self.forward = forward
        self.shapes = shapes
        self.memory = memory
        self.experts = experts
        self.loan = loan
        self.segments = cut_into_segments(forward.model)
        self.row_bytes = row_bytes(forward.model)
        self.chunks: list[ChunkInProgress] = []
        self.next_segment = 0

    def offer(self, max_rows: int) -> Layerwise:
        """Tell the scheduler how many rows fit, up to so many."""
        most = max_rows + MAX_CHUNKS * CHUNK_PADDING_ROWS
        sizes = [most * number // NUM_SIZES for number in range(1, NUM_SIZES + 1)]
        limits = [self.loan.arena.page_limit_beside(rows * self.row_bytes) for rows in sizes]
        room = [(rows, limit) for rows, limit in zip(sizes, limits, strict=True) if limit is not None]
        return Layerwise(max_rows, len(self.segments), room)

    def run(self, segment: Segment) -> Outputs:
        """Queue a segment. Only the first and the last wait for the device, since they change the expert slots."""
        if segment.chunks:
            self._begin(segment.chunks)
        index = self.next_segment
        self.next_segment += 1
        with self.loan.for_step(as_graph=False):
            if self.segments[index].routed:
                self._run_to_cut(index)
                return self._outputs([], [])
            outputs = self._outputs(self.chunks, [self._run_to_end(chunk) for chunk in self.chunks])
        self.end()
        if segment.seeds:
            self.experts.seed()
        return outputs

    def end(self) -> None:
        """Give the buffers back, whether the prefill is complete or not."""
        self.chunks = []
        self.loan.give_back()

    def call_every_kernel(self, shape: Shape) -> None:
        """Take a chunk of padding through all segments, for compiling. The workspace must be lent."""
        size = self._buffer_bytes(shape)
        if self.loan.arena.page_limit_beside(size) is None:
            return
        chunk = ChunkInProgress(Chunk([]), self.forward.inputs.batch(shape), Buffer(self.loan.borrow(size)))
        self.chunks = [chunk]
        for index in range(len(self.segments) - 1):
            self._run_to_cut(index)
        self._run_to_end(chunk)
        self.chunks = []
        self.loan.borrow(0)

    def _buffer_bytes(self, chunk: Shape) -> int:
        return (chunk.rows + CHUNK_PADDING_ROWS) * self.row_bytes

    def _begin(self, chunks: list[Chunk]) -> None:
        shapes = [Shape.exact(chunk.spans) for chunk in chunks]
        sizes = [self._buffer_bytes(shape) for shape in shapes]
        buffers = self.loan.borrow(sum(sizes)).split(sizes)
        self.next_segment = 0
        for chunk, shape, memory in zip(chunks, shapes, buffers, strict=True):
            padded = self.shapes.for_any_spans(shape).shape
            batch = self.forward.inputs.write_apart(chunk.spans, padded, self.memory.pages.rows)
            self.chunks.append(ChunkInProgress(chunk, batch, Buffer(memory)))

    def _run_to_cut(self, index: int) -> None:
        self.experts.begin_layer(index)
        at_cut = [self._route(chunk, self.segments[index]) for chunk in self.chunks]
        self.experts.sum_layer(index, [each.rows for each in at_cut], [each.sums for each in at_cut])

    def _route(self, chunk: ChunkInProgress, segment: ModelSegment) -> AtCut:
        assert segment.routed
        connection, layer = segment.routed
        assert isinstance(layer, MoeLayer)
        state = self._run_whole_layers(chunk, segment)
        x = connection(state, chunk.batch)
        chunk.at_cut = AtCut.kept_in(chunk.buffer, state, x, layer.route(x, chunk.batch))
        self._save_states(chunk, segment)
        return chunk.at_cut

    def _run_to_end(self, chunk: ChunkInProgress) -> Tensor:
        """Return the sum of the logits after each span, in which a NaN shows."""
        segment = self.segments[-1]
        state = self._run_whole_layers(chunk, segment)
        logits = self.forward.model.head(state, chunk.batch, chunk.batch.output_rows)
        sums = logits[: len(chunk.chunk.spans)].sum(1, keepdim=True)
        self.forward.commit(state, chunk.batch)
        self._save_states(chunk, segment)
        return sums

    def _run_whole_layers(self, chunk: ChunkInProgress, segment: ModelSegment) -> ResidualState:
        at_cut = chunk.at_cut
        state = at_cut.state if at_cut else self.forward.model.embed(chunk.batch)
        for connection, _ in segment.begun:
            connection.begin(state, chunk.batch)
        if at_cut and segment.combined:
            connection, layer = segment.combined
            assert isinstance(layer, MoeLayer)
            connection.write(state, layer.combine(at_cut.x, at_cut.rows, lambda: at_cut.sums))
        run_sublayers(segment.whole, state, chunk.batch)
        return state

    def _save_states(self, chunk: ChunkInProgress, segment: ModelSegment) -> None:
        """Copy this segment's share of the chunk's checkpoints, before the next chunk overwrites it."""
        states = [state for sublayer in segment.begun for state in sublayer.states]
        if self.forward.mtp and not segment.routed:
            states += self.forward.mtp.states
        for save in chunk.chunk.saves:
            self.memory.save_part(save, states)

    def _outputs(self, chunks: list[ChunkInProgress], logit_sums: list[Tensor]) -> Outputs:
        nothing = torch.empty(0, dtype=torch.int32, device=self.forward.kernels.device)
        spans = [span for each in chunks for span in each.chunk.spans]
        return Outputs(Sampled(torch.cat(logit_sums) if logit_sums else nothing, nothing), spans, {})

"""The sizes in which steps run. A GPU pads small steps to a few shapes, each captured once as a CUDA graph."""

from itertools import product
from typing import NamedTuple

from strata.kernels.ops import Kernels
from strata.kernels.types import MAX_VERIFY_ROWS
from strata.messages import MAX_DRAFTS, RunnerOptions, Span
from strata.runner.inputs import Shape, power_of_two

# The most rows of a step, and of one that runs as a graph whatever its spans are.
GPU_ROWS = 4096
CPU_ROWS = 512
GPU_GRAPH_ROWS = 64
CPU_GRAPH_ROWS = 32
# One prefill chunk alone, such as an agent's turn, is a graph up to so many rows. A longer one outlasts its launch.
CHUNK_GRAPH_ROWS = 256

AUTO_DRAFT_ROWS = 32  # Drafts seldom pay beyond this many rows in a step.


class Launch(NamedTuple):
    """How a step is run."""

    shape: Shape
    as_graph: bool


class Shapes:
    def __init__(self, options: RunnerOptions, kernels: Kernels) -> None:
        self.slots = options.num_slots
        self.on_gpu = kernels.device.type == "cuda"
        self.captures_graphs = kernels.captures_graphs
        self.max_drafts = MAX_DRAFTS if options.mtp is None else options.mtp
        with_all_drafts = self.slots * (1 + self.max_drafts)
        decode_rows = with_all_drafts
        if options.mtp is None:
            decode_rows = min(decode_rows, max(self.slots, AUTO_DRAFT_ROWS))
        self.max_decode_rows = power_of_two(decode_rows)
        # A few sequences may take all decode rows, while each of the others has a prefill chunk with an output.
        self.max_outputs = power_of_two(min(with_all_drafts, self.max_decode_rows + self.slots - 1))
        self.max_small_rows = max(GPU_GRAPH_ROWS, self.max_decode_rows)  # On a GPU, so small a step is a graph.
        self.max_graph_rows = max(self.max_small_rows, CHUNK_GRAPH_ROWS)
        self.max_rows = max(GPU_ROWS if self.on_gpu else CPU_ROWS, self.max_decode_rows)

    def choose(self, exact: Shape) -> Launch:
        """Decide how to run a step."""
        if self.on_gpu and exact.spans == 1 and self.max_small_rows < exact.rows <= CHUNK_GRAPH_ROWS:
            return Launch(Shape.one_chunk(power_of_two(exact.rows)), as_graph=True)
        return self.for_any_spans(exact)

    def for_any_spans(self, exact: Shape) -> Launch:
        """Return a launch that pads only a small step. That is nearly free on a GPU, but not on the CPU."""
        if not self.on_gpu:
            only_decodes = exact.rows == exact.outputs
            return Launch(exact, self.captures_graphs and only_decodes and exact.rows <= CPU_GRAPH_ROWS)
        if exact.rows > (self.max_decode_rows if exact.verifies else self.max_small_rows):
            return Launch(exact._replace(outputs=power_of_two(max(1, exact.outputs))), as_graph=False)
        # One verify span alone is common enough to be spared the empty spans.
        verifies_alone = exact.verifies and exact.spans == 1 and exact.rows <= MAX_VERIFY_ROWS
        padded = Shape.padded(power_of_two(exact.rows), 1 if verifies_alone else self.slots, exact.verifies)
        return Launch(padded, as_graph=True)

    def of_chunk(self, rows: int) -> Shape:
        """Return the shape in which a layerwise prefill runs a chunk of one sequence."""
        return self.for_any_spans(Shape.exact([Span(0, 0, rows, tokens=[], sample=False, new_pages=[])])).shape

    def largest(self, rows: int) -> Shape:
        """Return the step of so many rows that needs the most memory."""
        spans = power_of_two(self.slots)
        return Shape(
            rows=rows,
            spans=spans,
            outputs=min(rows, self.max_outputs),
            short_spans=spans - 1,
            short_rows=min(rows, MAX_VERIFY_ROWS * spans) - 1,
            max_span_rows=rows,
            verifies=self.max_drafts > 0,
        )

    def all_launches(self, max_rows: int, verifies: bool) -> list[Launch]:
        """Return all graphs, and enough other steps to need every kernel. The largest is first."""
        sizes = [1 << bits for bits in reversed(range(max_rows.bit_length()))]
        base = Shape(rows=1, spans=2, outputs=1, short_spans=1, short_rows=1, max_span_rows=1)
        # These have one decode row and a prefill chunk.
        mixed = [base._replace(rows=rows, max_span_rows=rows - 1, verifies=verifies and rows > 1) for rows in sizes]
        mixed[0] = mixed[0]._replace(outputs=min(sizes[0], self.max_outputs))  # This can be more than any graph has.
        launches = [self.choose(shape) for shape in mixed]
        for rows, spans, with_drafts in product(sizes, (1, 2), {False, verifies}):
            launch = self.choose(base._replace(rows=rows, spans=spans, verifies=with_drafts))
            is_possible = rows > 1 or not with_drafts
            if launch.as_graph and is_possible:
                launches.append(launch)
        return list(dict.fromkeys(launches))

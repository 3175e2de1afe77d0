"""Runs the MTP block after a step, once for each draft."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from strata.errors import StrataError
from strata.kernels.ops import Kernels
from strata.kernels.types import Sequences
from strata.messages import MAX_DRAFTS, Admission, RunnerOptions, Span
from strata.models import check_draft_file, has_mtp, open_loader
from strata.models.layers.mtp import Mtp
from strata.models.loader import Loader
from strata.runner.inputs import Inputs, Shape, layout_of, power_of_two, send
from strata.runner.shortlist import Shortlist
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile

log = logging.getLogger(__name__)


def without_bad_draft_file(options: RunnerOptions, file: ModelFile, kernels: Kernels) -> RunnerOptions:
    """Drop a draft file that does not fit the model, if the flags leave it unused anyway."""
    if options.draft_model and (options.mtp == 0 or options.lookup):
        main = open_loader(file, kernels)
        try:
            check_draft_file(open_loader(open_model(Path(options.draft_model)), kernels), main)
        except StrataError as error:
            log.warning("The draft file is not in use, and could not be: %s", error)
            return replace(options, draft_model=None)
    return options


def find_mtp(options: RunnerOptions, file: ModelFile, kernels: Kernels) -> Loader | None:
    """Return a loader for the file whose MTP block is to be used, if there is one."""
    loader = open_loader(file, kernels)
    if options.draft_model:
        main = loader
        loader = open_loader(open_model(Path(options.draft_model)), kernels)
        check_draft_file(loader, main)
    wanted = options.mtp != 0 and not options.lookup
    return loader if wanted and has_mtp(loader) else None


def draft_shape(rows: int) -> Shape:
    """Return the shape of a pass of the MTP block, in which each row is a span of its own."""
    return Shape(rows=rows, spans=rows, outputs=rows, short_spans=rows, short_rows=rows, max_span_rows=1)


class Drafter:
    def __init__(self, mtp: Mtp, inputs: Inputs, sequences: Sequences) -> None:
        self.mtp = mtp
        self.kernels = mtp.kernels
        self.inputs = inputs
        self.sequences = sequences
        self.shortlist = Shortlist(mtp.head)
        self.on_gpu = mtp.kernels.device.type == "cuda"
        max_rows = power_of_two(len(sequences.last_tokens))
        self.graph_sizes = [1 << bits for bits in range(max_rows.bit_length())]  # A GPU pads a pass to one of these.
        self.buffer = inputs.buffer.new_zeros(MAX_DRAFTS * layout_of(draft_shape(max_rows)).size)
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}  # By rows and depth.
        # Most steps order the same drafts as the one before, and so need the same inputs.
        self.last_order: tuple | None = None
        self.packed = np.empty(0, np.int32)

    def admit(self, admission: Admission) -> None:
        self.shortlist.notice(admission.prompt + admission.stop_tokens)
        self.last_order = None  # The inputs depend on a sequence's images too.

    def draft(self, spans: list[Span]) -> None:
        """Queue the drafts that a step's spans ask for."""
        spans = [span for span in spans if span.num_lookahead]
        if spans:
            self.shortlist.catch_up()
            rows = power_of_two(len(spans)) if self.on_gpu else len(spans)
            self.run(spans, rows, depth=max(span.num_lookahead for span in spans))

    def run(self, spans: list[Span], rows: int, depth: int) -> None:
        """Write the inputs of `depth` passes, and queue them."""
        order = rows, depth, [(span.seq_slot, span.num_lookahead) for span in spans]
        if order != self.last_order:
            self.packed = self._pack(spans, rows, depth)
            self.last_order = order
        send(self.buffer[: len(self.packed)], self.packed)
        if not self.kernels.captures_graphs:
            self.forward(rows, depth)
            return
        if (rows, depth) not in self.graphs:
            self.graphs[rows, depth] = self.kernels.capture(partial(self.forward, rows, depth))
        self.graphs[rows, depth]()

    def _pack(self, spans: list[Span], rows: int, depth: int) -> np.ndarray:
        """Return the inputs of `depth` passes. A pass has a row for each span that drafts so deep."""
        passes = []
        for index in range(depth):
            drafting = [Span(span.seq_slot, 0, 1, [], True, []) for span in spans if span.num_lookahead > index]
            # A row has the verify rank of the token that it reads.
            passes.append(self.inputs.pack(drafting, draft_shape(rows), verify_rank=index + 1))
        return np.concatenate(passes)

    def forward(self, rows: int, depth: int) -> None:
        shape = draft_shape(rows)
        for index in range(depth):
            batch = self.inputs.batch(shape, self.buffer[index * layout_of(shape).size :])
            self.kernels.feed_tokens(batch, self.sequences)
            logits = self.mtp(batch, self.sequences, self.shortlist.head, first=index == 0)
            self.kernels.sample_draft(logits, self.shortlist.ids, batch, self.sequences)

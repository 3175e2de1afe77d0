"""Runs Steps on one device. `build.py` puts a Runner together."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from strata.experts.store import ExpertStore
from strata.kernels.ops import Kernels
from strata.messages import Admission, Outcome, Ready, Span, Step
from strata.runner import sequences
from strata.runner.disk_io import DiskIO
from strata.runner.drafter import Drafter
from strata.runner.forward import ForwardPass, Sampled
from strata.runner.handover import Handover
from strata.runner.images import ImageCache
from strata.runner.inputs import Shape
from strata.runner.layerwise import LayerwisePrefill
from strata.runner.memory.loan import BufferLoan
from strata.runner.memory.state import StateMemory
from strata.runner.outputs import Outputs
from strata.runner.scoring import GROUP_ROWS, PromptScorer
from strata.runner.shapes import Launch, Shapes
from strata.weights.mapped import MappedFile

log = logging.getLogger(__name__)


@dataclass
class Runner:
    ready: Ready
    kernels: Kernels
    shapes: Shapes
    forward: ForwardPass
    memory: StateMemory
    experts: ExpertStore
    drafter: Drafter | None
    images: ImageCache | None
    disk: DiskIO | None
    loan: BufferLoan | None = None  # Only offloaded experts lend.
    layerwise: LayerwisePrefill | None = None
    table_file: MappedFile | None = None  # Steps read a table in place from this file.
    handover: Handover | None = None  # A stage of a layer split gets this after its warm-up, which it runs alone.
    graphs: dict[Shape, Callable[[], Sampled | Tensor]] = field(default_factory=dict)
    commit_graphs: dict[Shape, Callable[[], None]] = field(default_factory=dict)  # Only an earlier stage has these.
    logprobs: dict[int, int | None] = field(default_factory=dict)  # `Sampling.logprobs` of each sequence slot.

    def launch(self, step: Step) -> Outputs:
        """Carry out a Step. On a GPU, this returns while the step is still running, unless there are other stages."""
        if self.table_file:
            self.table_file.check_unchanged()
        if self.layerwise and step.abandons:
            self.layerwise.end()
        for admission in step.admissions:
            self._admit(admission)
        # Another stage may have fewer pages of its own, so a Step's limit can lie below this one's.
        page_limit = self.memory.page_limit if step.page_limit is None else max(step.page_limit, self.memory.base_pages)
        if page_limit > self.memory.page_limit:
            self._move_page_limit(page_limit)
        for copy in step.copies:
            self.memory.apply(copy)
        if page_limit < self.memory.page_limit:
            self._move_page_limit(page_limit)
        if self.disk:
            for transfer in step.transfers:
                self.memory.expect(transfer)
                self.disk.start(transfer)
            self.disk.give_up_if_stalled()
        if self.images:
            for encoding in step.encodings:
                self.images.advance(encoding)
        if self.layerwise and step.segment:
            self.experts.begin_step()
            return self.finish(self.layerwise.run(step.segment))
        outputs = self._run_spans(step.spans) if step.spans else Outputs.empty(self.kernels.device)
        if self.handover:  # The next step may wait for another stage, and must not hold up this one's result.
            outputs.wait()
            outputs.seconds_waited = self.handover.take_seconds_waited()
        return outputs

    @property
    def samples(self) -> bool:
        """Whether this runner has the model's head, which all have but the earlier stages of a layer split."""
        return self.forward.model.final is not None

    def _run_spans(self, spans: list[Span]) -> Outputs:
        launch = self.shapes.choose(Shape.exact(spans))
        scorer = None
        if self.samples:
            scorer = self._scorer_for(spans)
            for span in spans:
                if span.masks:
                    sequences.write_masks(self.forward.sequences, span)
        result = self.run(spans, launch, scorer)
        if not isinstance(result, Sampled):
            return self.pass_on(result, spans, launch)
        outputs = Outputs(result, spans, self.logprobs, scorer)
        if self.drafter:
            self.drafter.draft(spans)
        self.finish(outputs)
        if self.handover and any(span.sample for span in spans):
            self.handover.send_sampled()
        return outputs

    def run(self, spans: list[Span], launch: Launch, scorer: PromptScorer | None = None) -> Sampled | Tensor:
        """Write the spans to the device, and queue the forward pass."""
        shape = launch.shape
        self.forward.inputs.write(spans, shape, self.memory.pages.rows)
        images = self.images.rows(spans) if self.images else ()
        as_graph = launch.as_graph and not images and not scorer
        if as_graph and shape not in self.graphs:
            self.graphs[shape] = self.kernels.capture(partial(self.forward, shape))
        with self.buffers_for(as_graph):
            incoming = self.forward.room_for_residual(shape.rows)
            if incoming is not None and not self.handover:
                incoming.normal_()  # The warm-up times steps, whose rows must choose different experts.
            with self.handover.receiving(incoming) if self.handover else nullcontext():
                self.experts.begin_step()
                return self.graphs[shape]() if as_graph else self.forward(shape, images, scorer, incoming)

    def buffers_for(self, as_graph: bool) -> AbstractContextManager:
        """Provide the buffers of a step that is queued in a `with` block."""
        return self.loan.for_step(as_graph) if self.loan else nullcontext()

    def pass_on(self, residual: Tensor, spans: list[Span], launch: Launch) -> Outputs:
        """End a step that `run` began on an earlier stage.

        Unless drafts are verified, this returns while the later stages still work. So a prompt's chunks overlap, and
        the next decode step is prepared while its token is still being sampled.
        """
        if self.handover:
            self.handover.start_sending(residual)
        torch.get_device_module(self.kernels.device).synchronize()
        self.experts.end_step()  # The CPU's workers stop spinning, since the next stage needs their cores.
        if self.handover:
            self.handover.finish_sending(residual)
            self.handover.expects_sampled = any(span.sample for span in spans)
            if launch.shape.verifies:
                self.handover.receive_sampled()
        if launch.shape.verifies and self.forward.model.uncommitted_states():
            self._commit(launch)
        return Outputs.empty(self.kernels.device)

    def _commit(self, launch: Launch) -> None:
        commit = partial(self.forward.commit_later, launch.shape)
        if not launch.as_graph:
            return commit()
        if launch.shape not in self.commit_graphs:
            self.commit_graphs[launch.shape] = self.kernels.capture(commit)
        self.commit_graphs[launch.shape]()

    def finish(self, outputs: Outputs) -> Outputs:
        """End a step that `run` began, once its drafts are queued too."""
        forward = self.forward
        return outputs.close(forward.sequences.draft_tokens, forward.uses_prompt_lookup, self._on_arrival)

    def progress(self) -> int:
        """Return a count that changes for as long as a slow step is getting on. Any thread may call this."""
        return self.experts.progress() + self.kernels.operations_run

    def log_block_hit_rate(self) -> None:
        """Say how well VRAM has cached the KV that lies in RAM. This waits for the device."""
        if self.memory.kv_in_ram:
            hits, reads = self.memory.kv_in_ram.hits_and_reads()
            log.info(
                "KV in RAM: %.1f%% of the %d blocks that were read were in VRAM", 100 * hits / max(1, reads), reads
            )

    def _move_page_limit(self, limit: int) -> None:
        """Borrow pages from the expert slots, or give them back."""
        memory = self.memory
        assert self.loan
        old_limit = memory.page_limit
        memory.page_limit = limit
        self.loan.fit_slots()
        low, high = sorted((old_limit, limit))
        rows = torch.tensor(memory.pages.rows[low:high], device=self.kernels.device)
        if limit > old_limit:
            memory.pages.memory.index_fill_(0, rows, 0)  # An expert's bytes would read as NaNs.
        else:
            page_table = self.forward.inputs.page_table  # Attention may read past a sequence's last page.
            page_table.masked_fill_(torch.isin(page_table, rows), 0)

    def _admit(self, admission: Admission) -> None:
        if self.samples:
            sequences.admit(self.forward.sequences, admission)
        self.forward.inputs.admit(admission)
        self.logprobs[admission.seq_slot] = admission.sampling.logprobs
        if self.drafter:
            self.drafter.admit(admission)
        if self.images:
            self.images.admit(admission)

    def _scorer_for(self, spans: list[Span]) -> PromptScorer | None:
        if not any(span.targets for span in spans):
            return None
        group_rows = GROUP_ROWS
        if self.shapes.on_gpu:  # Memory is planned and kernels are compiled for no more logits than a step can sample.
            group_rows = min(group_rows, self.ready.max_decode_rows)
        return PromptScorer(spans, group_rows, self.kernels.device)

    def _on_arrival(self, outcomes: list[Outcome]) -> None:
        self.experts.end_step()
        if self.table_file:
            self.table_file.check_unchanged()
        if self.drafter and outcomes:
            self.drafter.shortlist.notice_soon([token.id for outcome in outcomes for token in outcome.tokens])

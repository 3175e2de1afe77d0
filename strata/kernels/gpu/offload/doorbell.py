"""Launches the kernels of the hand-off to the CPU. Each call only queues GPU work, so a CUDA graph can hold it."""

import torch
from torch import Tensor

from strata.kernels.card import Card
from strata.kernels.gpu.backend import GpuKernels
from strata.kernels.gpu.offload import handoff
from strata.kernels.gpu.quant.formats import copy_layout
from strata.kernels.gpu.runtime.quick import cdiv, next_power_of_2
from strata.kernels.mailbox import ROUTE, STREAM, STREAM_ROUTED, Mailbox, Upload, list_words
from strata.kernels.types import ExpertWeights

MAX_POLLS = 30_000_000  # The GPU gives up after so many polls, of about a microsecond each, without any progress.
COLLECT_PROGRAMS = 16  # There are few unless a step is long, since each of them polls across PCIe.
COLLECT_VALUES = 8192  # A program reads so many at once, or its reads would queue behind a prefetch for every row.
COPY_PIECE_BYTES = 16384
COPY_PROGRAMS = 96  # More would not start a short copy any faster.
BACKGROUND_PROGRAMS = 30  # On an idle GPU, 12 fill PCIe 5, and 7 carry 40 GB/s.


def copy_programs(card: Card, background: bool) -> int:
    """A program holds half a multiprocessor's registers. A background copy takes an eighth of all, or less."""
    if background:
        return max(1, min(BACKGROUND_PROGRAMS, card.multiprocessors // 4))
    return min(COPY_PROGRAMS, card.multiprocessors)


class Answer:
    """The dispatcher's plan, on the device."""

    def __init__(self, num_experts: int, device: torch.device) -> None:
        size = next_power_of_2(num_experts)
        self.slots = torch.zeros(size, dtype=torch.int32, device=device)
        self.uploads = self.slots.new_zeros(list_words(size))
        self.prefetches = self.slots.new_zeros(list_words(size))  # These are the next layer's.


class Doorbell:
    def __init__(self, kernels: GpuKernels, mailbox: Mailbox) -> None:
        self.launch = kernels.launch
        self.card = kernels.card
        self.device = kernels.device
        self.mailbox = mailbox
        self.max_polls = MAX_POLLS
        self.link = handoff.Link(
            number=torch.zeros(1, dtype=torch.int32, device=self.device),
            cpu_routes=torch.zeros(1, dtype=torch.int32, device=self.device),
            broken=torch.zeros(1, dtype=torch.int32, device=self.device),
            alarm=torch.zeros(1, dtype=torch.int32, pin_memory=self.device.type == "cuda"),
            progress=mailbox.progress,
        )
        self.tables = handoff.PlanTables(*(getattr(mailbox, name) for name in handoff.PlanTables._fields))

    def gave_up(self) -> bool:
        """Tell whether the GPU has ever stopped waiting for an answer. All results since then are wrong."""
        return bool(self.link.alarm.item())

    def send_routes(self, x: Tensor, ids: Tensor, weights: Tensor, predicted: Tensor | None) -> None:
        mailbox = self.mailbox
        targets = mailbox.x, mailbox.ids, mailbox.weights, mailbox.predicted
        sources = (x, ids, weights) if predicted is None else (x, ids, weights, predicted)
        columns = tuple(source.shape[1] for source in sources)
        self.launch(handoff.send, (len(x),), targets, sources, columns)

    def ask_for_route(self, answer: Answer, layer: int, rows: int, prediction: int) -> None:
        """Ask who computes the routes that were sent."""
        self._ask(answer, (ROUTE, layer, rows, prediction))

    def mark_routed(self, ids: Tensor, num_experts: int) -> None:
        """Tell the dispatcher which of a layer's experts any row chose."""
        self.launch(handoff.mark_routed, (num_experts,), self.mailbox.ids, ids, ids.numel(), BLOCK=2048, num_warps=8)

    def ask_for_part(self, answer: Answer, layer: int, part: range, marked: bool) -> None:
        """Ask for slots for a run of a layer's experts, or if `marked`, for those that `mark_routed` has named."""
        kind = STREAM_ROUTED if marked else STREAM
        self._ask(answer, (kind, layer, part.start, part.stop))

    def _ask(self, answer: Answer, request: tuple[int, int, int, int]) -> None:
        self.launch(
            handoff.ask,
            (1,),
            answer.slots,
            answer.uploads,
            answer.prefetches,
            self.tables,
            self.link,
            *request,
            self.max_polls,
            BLOCK=len(answer.slots),
            num_warps=1,
        )

    def collect(self, parts: Tensor) -> Tensor:
        """Wait for the CPU's share, and add it to the GPU's."""
        rows, num_parts, hidden_size = parts.shape
        block_rows = 1 if rows <= COLLECT_PROGRAMS else max(1, COLLECT_VALUES // next_power_of_2(hidden_size))
        programs = min(cdiv(rows, block_rows), max(COLLECT_PROGRAMS, rows // 32))
        self.launch(
            handoff.collect,
            (programs,),
            parts,
            self.mailbox.out,
            self.mailbox.done,
            self.mailbox.late,
            self.link,
            rows,
            self.max_polls,
            PARTS=num_parts,
            HIDDEN_SIZE=hidden_size,
            BLOCK_ROWS=block_rows,
        )
        return parts

    def upload(self, slots: ExpertWeights, host: ExpertWeights, uploads: list[Upload]) -> None:
        """Upload experts that the host has chosen."""
        listed = [len(uploads), *(number for upload in uploads for number in upload)]
        self.copy_in(slots, host, torch.tensor(listed, dtype=torch.int32).to(self.device))

    def copy_in(self, slots: ExpertWeights, host: ExpertWeights, uploads: Tensor, background: bool = False) -> None:
        """Upload the experts of a list on the device, as an Answer has it."""
        targets = tuple(matrix.data for matrix in slots.matrices)
        sources = tuple(matrix.data for matrix in host.matrices)
        scales = tuple(matrix.scale for matrix in slots.matrices)
        layouts = tuple(copy_layout(matrix.type, matrix.data) for matrix in host.matrices)
        self.launch(
            handoff.copy_in,
            (copy_programs(self.card, background),),
            targets,
            sources,
            scales,
            uploads,
            layouts,
            SLOT_BYTES=targets[0].stride(0),
            PIECE_BYTES=COPY_PIECE_BYTES,
            num_warps=16,
        )

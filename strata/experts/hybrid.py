"""Queues the GPU's work for offloaded experts. The dispatcher decides what is uploaded and what the CPU computes.

A step of up to `cpu_rows` rows is split: the GPU computes the experts in slots and some that it uploads, and the CPU
the other misses at the same time. In a larger step, all misses are streamed through the slots, a part at a time.
A layerwise prefill streams in the same way, but runs many chunks through each part.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from strata.experts.layer import Finish, RoutedRows
from strata.experts.tiered import TieredExperts
from strata.kernels.gpu import GpuKernels
from strata.kernels.gpu.offload.doorbell import Answer, Doorbell
from strata.kernels.mailbox import NO_PREDICTION, PREDICTED_FOR_READS, PREDICTED_FOR_UPLOADS
from strata.kernels.types import ExpertWeights

MAX_PREFETCH_ROWS = 8  # More rows keep PCIe busy with their own misses.
LONG_STEP_ROWS = 128  # From here on, PCIe would idle again while the GPU computes, so such steps prefetch too.


class Part(NamedTuple):
    """A run of one layer's experts that is streamed at once."""

    layer: int
    experts: range


class HybridExecutor:
    def __init__(
        self,
        store: TieredExperts,
        gpu: GpuKernels,
        slots: list[ExpertWeights],
        doorbell: Doorbell,
        cpu_rows: int,
        reads_file: bool,
    ) -> None:
        """`slots` has each layer's expert slots. `reads_file` says that some experts are in neither VRAM nor RAM."""
        self.layers = store.layers
        self.placement = store.placement
        self.next_layer_follows = [store.next_layer_follows(index) for index in range(len(self.layers))]
        self.gpu = gpu
        self.slots = slots
        self.doorbell = doorbell
        self.cpu_rows = cpu_rows
        self.reads_file = reads_file
        self.prefetch_rows = range(1, MAX_PREFETCH_ROWS + 1)  # The sizes of the short steps that prefetch.
        # There are two, since one is read while the next is written.
        self.answers = [Answer(max(layer.num_experts for layer in self.layers), gpu.device) for _ in range(2)]
        self.cuda = torch.get_device_module(gpu.device)
        self.copy_stream = self.cuda.Stream(priority=-1)
        self.copy_stream_busy = False

    def upload_from(self, sources: list[ExpertWeights], parts: list[list[range]]) -> None:
        """Set the pinned memory from which each layer's experts are uploaded, and the parts in which they stream."""
        self.sources = sources
        self.parts = [Part(index, experts) for index, layer_parts in enumerate(parts) for experts in layer_parts]
        self.part_numbers: list[list[int]] = [[] for _ in parts]  # Those of each layer.
        for number, part in enumerate(self.parts):
            self.part_numbers[part.layer].append(number)

    def start(self, index: int, rows: RoutedRows) -> Finish:
        if len(rows.ids) > self.cpu_rows:
            return self._start_streamed(index, rows)
        return self._start_split(index, rows)

    def _start_split(self, index: int, rows: RoutedRows) -> Finish:
        answer = self.answers[index % 2]
        prediction = self._prediction(index, len(rows.ids))
        predicted = None
        if prediction != NO_PREDICTION:
            predicted = self.layers[index + 1].predict(rows.router_input, rows.batch)
        self.doorbell.send_routes(rows.x.values, rows.ids, rows.weights, predicted)
        self.doorbell.ask_for_route(answer, index, len(rows.ids), prediction)
        self._join_copy_stream()
        if not self.placement.frozen:
            self.doorbell.copy_in(self.slots[index], self.sources[index], answer.uploads)
        if prediction == PREDICTED_FOR_UPLOADS:
            with self._on_copy_stream():
                self._upload_in_background(index + 1, answer.prefetches)
        return partial(self._finish_split, index, rows, answer)

    def _finish_split(self, index: int, rows: RoutedRows, answer: Answer) -> Tensor:
        """The GPU's share follows any shared expert, so that the CPU's sum can cross PCIe during its last kernel."""
        num_experts = self.layers[index].num_experts
        parts = self.gpu.experts(rows.x, rows.ids, rows.weights, self.slots[index], [answer.slots], num_experts)
        return self.doorbell.collect(parts)

    def _start_streamed(self, index: int, rows: RoutedRows) -> Finish:
        num_experts = self.layers[index].num_experts
        self.doorbell.mark_routed(rows.ids, num_experts)
        parts = self.gpu.experts(rows.x, rows.ids, rows.weights, self.slots[index], self._stream(index), num_experts)
        return lambda: parts

    def begin_layer(self, index: int) -> None:
        self._upload_part(self.part_numbers[index][0], routed_layer=None)

    def sum_layer(self, index: int, chunks: list[RoutedRows], sums: list[Tensor]) -> None:
        """Stream a layer whose routes are marked. Other steps may come next, so no later layer's upload begins."""
        numbers = self.part_numbers[index]
        for number in numbers:
            self._join_copy_stream()
            if number != numbers[-1]:
                self._upload_part(number + 1, index)
            for rows, chunk_sums in zip(chunks, sums, strict=True):
                self._add_part(index, self.answers[number % 2].slots, rows, chunk_sums)

    def _add_part(self, index: int, part_slots: Tensor, rows: RoutedRows, sums: Tensor) -> None:
        num_experts = self.layers[index].num_experts
        outputs = self.gpu.experts(rows.x, rows.ids, rows.weights, self.slots[index], [part_slots], num_experts)
        self.gpu.add_routes(sums, outputs, rows.ids, part_slots)

    def _prediction(self, index: int, num_rows: int) -> int:
        """Decide whether the next layer's experts are predicted, and what for."""
        if not self.next_layer_follows[index]:
            return NO_PREDICTION
        is_short_and_prefetches = self.placement.prefetch > 0 and num_rows in self.prefetch_rows
        if not self.placement.frozen and (is_short_and_prefetches or num_rows >= LONG_STEP_ROWS):
            return PREDICTED_FOR_UPLOADS
        return PREDICTED_FOR_READS if self.reads_file else NO_PREDICTION

    def _next_part_follows(self, number: int) -> bool:
        """Tell whether the next part is computed right after this one."""
        if not 0 <= number < len(self.parts) - 1:
            return False
        layer = self.parts[number].layer
        return self.parts[number + 1].layer == layer or self.next_layer_follows[layer]

    def _stream(self, index: int) -> Iterator[Tensor]:
        """Yield the slots of each part of a layer. The next part, be it the next layer's, uploads meanwhile."""
        for number in self.part_numbers[index]:
            if not self._next_part_follows(number - 1):
                self._upload_part(number, index)
            self._join_copy_stream()
            if self._next_part_follows(number):
                self._upload_part(number + 1, index)
            yield self.answers[number % 2].slots

    def _upload_part(self, number: int, routed_layer: int | None) -> None:
        """Upload a part's missing experts. Of the layer whose routes are known, only those that some row chose."""
        layer, experts = self.parts[number]
        answer = self.answers[number % 2]
        with self._on_copy_stream():
            self.doorbell.ask_for_part(answer, layer, experts, layer == routed_layer)
            self._upload_in_background(layer, answer.uploads)

    def _upload_in_background(self, index: int, uploads: Tensor) -> None:
        self.doorbell.copy_in(self.slots[index], self.sources[index], uploads, background=True)

    def _on_copy_stream(self) -> AbstractContextManager:
        """What is queued inside follows all that is queued so far, and runs beside what comes next."""
        self.copy_stream.wait_stream(self.cuda.current_stream())
        self.copy_stream_busy = True
        self.gpu.launch.after_join = True
        return self.cuda.stream(self.copy_stream)

    def _join_copy_stream(self) -> None:
        if self.copy_stream_busy:
            self.cuda.current_stream().wait_stream(self.copy_stream)
            self.copy_stream_busy = False
            self.gpu.launch.after_join = True

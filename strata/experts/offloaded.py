"""The store for experts that do not all fit the GPU. Expert slots cache the most used, and RAM or the file the rest."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from strata.errors import RunnerError
from strata.experts.calibration import Calibration, max_split_rows
from strata.experts.dispatcher import Dispatcher, RoutedLayer
from strata.experts.division import stream_parts
from strata.experts.hybrid import MAX_PREFETCH_ROWS, HybridExecutor
from strata.experts.layer import Experts, Finish, RoutedRows
from strata.experts.placement import SEED_ROWS
from strata.experts.profile import ProfileFiles
from strata.experts.ram import StagingRing
from strata.experts.settings import describe_setup
from strata.experts.store import ExpertPlan, StepTimer
from strata.experts.tiered import TieredExperts
from strata.kernels.cpu import CpuKernels
from strata.kernels.gpu import GpuKernels
from strata.kernels.gpu.offload.doorbell import Doorbell
from strata.kernels.mailbox import UPLOAD, Mailbox, Upload
from strata.messages import RunnerOptions
from strata.util.cpus import new_threads_on, read_topology


class OffloadedExperts(TieredExperts):
    dispatcher: Dispatcher  # It exists once `load` has run.

    def __init__(
        self,
        layers: list[Experts],
        gpu: GpuKernels,
        plan: ExpertPlan,
        options: RunnerOptions,
        profile: ProfileFiles,
        vram: list[Tensor],
        max_rows: int,
    ) -> None:
        """`vram` has the bytes of each pool's expert slots, which start with any workspace beyond the plan's slots.

        `max_rows` is the size of the largest step.
        """
        super().__init__(layers, plan, options, profile)
        self.gpu = gpu
        self.slots = [
            layer.weights_in(self.pools[pool].vram.stacks(vram[pool]))
            for layer, pool in zip(layers, self.pool_of, strict=True)
        ]
        for number, (pool, division) in enumerate(zip(self.pools, self.divisions, strict=True)):
            self.placement.set_workspace(number, len(vram[number]) // pool.vram.size - max(1, division.vram_slots))
        self.staging: StagingRing | None = None
        self.last_routes: dict[int, Tensor] = {}  # Each layer's ids for `seed`, on their way to the host.

        # With too few expert slots to stream through, the CPU computes every miss of every step.
        can_stream = all(division.can_stream for division in self.divisions)
        self.prefers_full_chunks = can_stream
        cpu_rows = max_split_rows(options, max_rows) if can_stream else max_rows
        self.mailbox = Mailbox.allocate(
            rows=max(cpu_rows, MAX_PREFETCH_ROWS),
            top_k=max(layer.top_k for layer in layers),
            hidden_size=max(layer.in_features for layer in layers),
            num_experts=max(layer.num_experts for layer in layers),
            pinned=gpu.device.type == "cuda",
        )
        self.doorbell = Doorbell(gpu, self.mailbox)
        self.executor = HybridExecutor(self, gpu, self.slots, self.doorbell, cpu_rows, reads_file=plan.file > 0)
        self.executor.upload_from(self.ram.weights, self._parts())

        self.topology = read_topology()
        self.threads = self.topology.expert_threads(options.threads)
        setup = describe_setup(options, gpu.device, self.threads, self.profile.identity, layers, plan, max_rows)
        self.calibration = Calibration(setup, self.executor, can_stream)

    def _parts(self) -> list[list[range]]:
        """Return the parts in which each layer is streamed."""
        parts = []
        for layer, pool in zip(self.layers, self.pool_of, strict=True):
            max_part = self.divisions[pool].max_part
            if self.staging:
                max_part = min(max_part, self.staging.capacity(self.pools[pool]))
            parts.append(stream_parts(layer.num_experts, max_part))
        return parts

    def load(self) -> None:
        if not self._pin_ram():
            self.staging = StagingRing(self.layers, self.pools, self.gpu.device)
            self.executor.upload_from(self.staging.weights, self._parts())
        affinity = self.topology.expert_affinity(self.threads)
        with new_threads_on(affinity.workers):
            cpu = CpuKernels(self.threads)
        routed = [
            RoutedLayer(weights, layer.top_k, self.next_layer_follows(index))
            for index, (layer, weights) in enumerate(zip(self.layers, self.cpu_weights, strict=True))
        ]
        staging = self.staging.memory if self.staging else None
        with new_threads_on(affinity.dispatcher):
            self.dispatcher = Dispatcher(cpu, routed, self.placement, self.mailbox, staging)
        super().load()

    def _pin_ram(self) -> bool:
        return self.gpu.device.type != "cuda" or self.ram.pin()  # Triton's interpreter reads any memory.

    def fill_vram(self, index: int) -> None:
        ram_slots = self.placement.ram_slots(index).numpy()
        while True:
            table = self.placement.fill_vram(index)
            experts = np.flatnonzero(table >= UPLOAD)
            if not len(experts):
                return
            sources = self._stage(index, ram_slots[experts]) if self.staging else ram_slots[experts]
            uploads = map(Upload, experts.tolist(), sources.tolist(), (table[experts] - UPLOAD).tolist())
            self.doorbell.upload(self.slots[index], self.executor.sources[index], list(uploads))
            torch.get_device_module(self.gpu.device).synchronize()

    def _stage(self, index: int, ram_slots: np.ndarray) -> np.ndarray:
        """Copy RAM slots to the start of the staging ring, and return their numbers there."""
        assert self.staging
        slot_bytes = self.pools[self.pool_of[index]].ram.size
        slots = self.ram.by_layer[index].view(-1, slot_bytes)
        staged = self.staging.memory[: len(ram_slots) * slot_bytes].view(-1, slot_bytes)
        torch.index_select(slots, 0, torch.from_numpy(ram_slots), out=staged)
        return np.arange(len(ram_slots))

    def start(self, index: int, rows: RoutedRows) -> Finish:
        return self.executor.start(index, rows)

    def begin_layer(self, index: int) -> None:
        self.executor.begin_layer(index)

    def sum_layer(self, index: int, chunks: list[RoutedRows], sums: list[Tensor]) -> None:
        ids = torch.cat([rows.ids for rows in chunks])
        self.doorbell.mark_routed(ids, self.layers[index].num_experts)
        self.executor.sum_layer(index, chunks, sums)
        self.last_routes[index] = ids[-SEED_ROWS:].to("cpu", non_blocking=True)

    def seed(self) -> None:
        for index, ids in self.last_routes.items():
            self.placement.observe(index, ids.numpy())
        self.placement.choose_seeds()
        for index in range(len(self.layers)):
            self.fill_vram(index)

    def begin_step(self) -> None:
        self.dispatcher.wake()

    def end_step(self) -> None:
        self.dispatcher.rest()
        if self.doorbell.gave_up():
            raise RunnerError(f"the CPU's expert workers failed: {self.dispatcher.error() or 'they stopped answering'}")

    def progress(self) -> int:
        return super().progress() + int(self.mailbox.planned[0])

    def resize_vram(self, byte_ranges: list[range]) -> None:
        for number, (pool, byte_range) in enumerate(zip(self.pools, byte_ranges, strict=True)):
            first = -(-byte_range.start // pool.vram.size)
            last = byte_range.stop // pool.vram.size
            if not self.divisions[number].vram_slots:  # The last slot is there only for its addresses.
                last -= 1
            self.placement.resize(number, range(first, last))

    def in_every_mode(self, run_steps: Callable[[], None]) -> None:
        self.calibration.in_every_mode(run_steps)

    def calibrate(self, timer: StepTimer) -> None:
        self.calibration.run(timer)

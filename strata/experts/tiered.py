"""What the stores share whose experts move between tiers: RAM slots, the file behind them, placement and profiles."""

import logging
from abc import ABC
from collections.abc import Callable
from dataclasses import replace

from strata.experts.division import Divider
from strata.experts.files import open_reader
from strata.experts.layer import Experts
from strata.experts.placement import Placement
from strata.experts.pools import find_pools, pool_numbers
from strata.experts.profile import ProfileFiles
from strata.experts.progress import loading_bar
from strata.experts.ram import RamSlots
from strata.experts.store import ExpertPlan, ExpertStore
from strata.messages import ExpertStats, RunnerOptions

log = logging.getLogger(__name__)

GB = 1e9


class TieredExperts(ExpertStore, ABC):
    def __init__(self, layers: list[Experts], plan: ExpertPlan, options: RunnerOptions, profile: ProfileFiles) -> None:
        super().__init__(layers)
        self.pools = find_pools(layers)
        self.pool_of = pool_numbers(self.pools)
        divider = Divider(self.pools, options.deterministic)
        self.divisions = divider.divide(plan.vram, plan.ram)
        self.ram = RamSlots(layers, self.pools, [division.ram_slots for division in self.divisions])
        # Where RAM holds all experts, they are read once, and the page cache may speed up the next start.
        self.reader = open_reader(layers, self.ram.by_layer, cached=plan.ram >= divider.ram_bytes)
        sizes = [(layer.num_experts, pool) for layer, pool in zip(layers, self.pool_of, strict=True)]
        self.placement = Placement(sizes, self.divisions, frozen=options.deterministic, reader=self.reader)
        # The CPU finds each expert through the placement's table of RAM slots.
        self.cpu_weights = [
            replace(weights, slots=self.placement.ram_slots(index)) for index, weights in enumerate(self.ram.weights)
        ]
        self.profile = profile
        self.initial_counts = self.profile.load(layers)
        self.saved_routes = 0
        self.bytes_read_at_start = 0
        self.waited_at_start = 0.0

    def next_layer_follows(self, index: int) -> bool:
        """Tell whether the next layer runs right after this one."""
        return index + 1 < len(self.layers) and not self.layers[index + 1].in_mtp_block

    def load(self) -> None:
        with loading_bar(2 * len(self.layers)) as advance:
            self._fill(advance)

    def reset(self) -> None:
        self._fill(advance=lambda _: None)

    def _fill(self, advance: Callable[[int], None]) -> None:
        """Put the experts that the profile has as the most used into VRAM, and the next most used into RAM."""
        self.placement.restart(self.initial_counts)
        for fill in (self.fill_vram, self.placement.fill_ram):
            for index in range(len(self.layers)):
                fill(index)
                advance(1)
        self.bytes_read_at_start = self.reader.bytes_read()
        self.waited_at_start = self.reader.seconds_waited()

    def fill_vram(self, index: int) -> None:
        """Upload those of a layer's experts that the placement wants in VRAM."""

    def progress(self) -> int:
        return self.reader.bytes_read()

    def stats(self) -> ExpertStats:
        totals = self.placement.statistics()
        stats = ExpertStats(
            vram_routes=totals.hits,
            ram_routes=totals.routes - totals.hits - totals.file_routes,
            file_routes=totals.file_routes,
            bytes_read=self.reader.bytes_read() - self.bytes_read_at_start,
            read_wait_seconds=self.reader.seconds_waited() - self.waited_at_start,
        )
        for pool, held in zip(self.pools, self.placement.occupancy(), strict=True):
            stats.bytes_uploaded += held.uploads * pool.ram.size
            stats.vram_bytes += held.vram * pool.vram.size
            stats.ram_bytes += held.ram * pool.ram.size
            stats.file_bytes += (pool.num_experts - held.vram - held.ram + held.duplicates) * pool.ram.size
        return stats

    def save(self, closing: bool) -> None:
        """Save the profile and log the hit rates, if there is anything new."""
        totals = self.placement.statistics()
        if totals.routes == self.saved_routes or not (closing or self.profile.is_due()):
            return
        self.saved_routes = totals.routes
        if any(division.vram_slots for division in self.divisions):
            log.info(
                "expert hit rate %.1f%%; the CPU computed %.1f%% of routes",
                100 * totals.hits / totals.routes,
                100 * totals.computed / totals.routes,
            )
        stats = self.stats()
        if stats.bytes_read:
            log.info(
                "%.1f%% of routes waited for the model's file, %.1f s in all; %.1f GB were read from it",
                100 * stats.file_routes / totals.routes,
                stats.read_wait_seconds,
                stats.bytes_read / GB,
            )
        self.profile.save(self.placement.counts())

"""Chooses the settings of offloaded experts by timing real steps, in which the CPU and PCIe compete for RAM."""

import logging
import statistics
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from strata.experts import settings
from strata.experts.hybrid import MAX_PREFETCH_ROWS, HybridExecutor
from strata.experts.settings import Settings, Setup
from strata.experts.store import StepTimer
from strata.messages import RunnerOptions

log = logging.getLogger(__name__)

T = TypeVar("T")

# The candidates. Some share is always uploaded, or the slots could not follow the routing.
PCIE_FRACTIONS = (0.1, 0.25, 0.35, 0.45, 0.55, 0.75, 1.0)
PREFETCHES = (0, 1, 2, 4)
HYBRID_ROWS = (64, 128, 256, 512, 1024, 2048, 4096)

DEFAULT_PCIE_FRACTION = 0.35
DETERMINISTIC_HYBRID_ROWS = 256  # A measured value could differ on the next start.
WARMING_STEPS = 6
TRIAL_SECONDS = 0.2  # A candidate is timed twice for so long, within these numbers of steps.
MIN_TRIAL_STEPS = 3
MAX_TRIAL_STEPS = 64
WINNING_TIME = 0.99  # A later candidate wins only with less than this share of an earlier one's time.
HOPELESS_TIME = 1.1  # With this share of the best time so far, it ends the search.
CLEARLY_FASTER = 0.9  # A near tie goes to streaming, which a busy CPU cannot slow.


def max_split_rows(options: RunnerOptions, max_rows: int) -> int:
    """Return the most rows of a step that the CPU may take part in, before anything is measured."""
    if options.hybrid_rows is not None:
        return min(max_rows, options.hybrid_rows)
    return min(max_rows, DETERMINISTIC_HYBRID_ROWS if options.deterministic else HYBRID_ROWS[-1])


class Calibration:
    """Gives the executor and its placement their settings: from the flags, from an earlier start, or by measuring."""

    def __init__(self, setup: Setup, executor: HybridExecutor, can_stream: bool) -> None:
        self.setup = setup
        self.executor = executor
        self.placement = executor.placement
        self.can_stream = can_stream
        self.path = settings.path_for(setup)
        self.seeds = count()  # Each step gets new tokens, or it would find their experts in the slots.

        self.placement.upload_share = DEFAULT_PCIE_FRACTION if setup.pcie_frac is None else setup.pcie_frac
        self.placement.prefetch = 0 if self.placement.frozen else setup.prefetch or 0
        flags = setup.pcie_frac, setup.prefetch, setup.hybrid_rows
        self.must_measure = not self.placement.frozen and None in flags
        saved = settings.load(self.path) if self.must_measure else None
        if saved:
            self._apply(saved)
            self.must_measure = False
            log.info("using settings from an earlier start; delete %s to measure again", self.path)

    def _apply(self, saved: Settings) -> None:
        self.placement.upload_share = saved.pcie_frac
        self.placement.balancing = self.setup.pcie_frac is None
        self.placement.prefetch = saved.prefetch
        self.executor.prefetch_rows = range(saved.prefetch_from_rows, MAX_PREFETCH_ROWS + 1)
        if self.can_stream:  # The mailbox has room for no more than the present value.
            self.executor.cpu_rows = min(saved.hybrid_rows, self.executor.cpu_rows)

    def in_every_mode(self, run_steps: Callable[[], None]) -> None:
        """Call `run_steps` under each setting that `run` may choose and that needs other kernels."""
        if self.must_measure and self.setup.prefetch is None:
            prefetch = self.placement.prefetch
            self.placement.prefetch = 1
            run_steps()
            self.placement.prefetch = prefetch
        if self.must_measure and self.setup.hybrid_rows is None and self.can_stream:
            cpu_rows = self.executor.cpu_rows
            self.executor.cpu_rows = min(cpu_rows, HYBRID_ROWS[0])
            run_steps()
            self.executor.cpu_rows = cpu_rows
        run_steps()

    def run(self, timer: StepTimer) -> None:
        """Measure the settings that neither a flag nor an earlier start has given, and keep them for the next start."""
        if self.must_measure:
            self._measure(timer)
            measured = Settings(
                pcie_frac=self.placement.upload_share,
                prefetch=self.placement.prefetch,
                prefetch_from_rows=self.executor.prefetch_rows.start,
                hybrid_rows=self.executor.cpu_rows,
            )
            settings.save(self.path, measured)
        log.info(
            "hybrid experts: -t %d --pcie-frac %g --prefetch %d --hybrid-rows %d%s",
            self.setup.threads,
            0 if self.placement.frozen else self.placement.upload_share,
            self.placement.prefetch,
            self.executor.cpu_rows,
            ", placement frozen" if self.placement.frozen else "",
        )

    def _measure(self, timer: StepTimer) -> None:
        def set_pcie_frac(share: float) -> None:
            self.placement.upload_share = share

        def set_prefetch(num_experts: int) -> None:
            if bool(num_experts) != bool(self.placement.prefetch):
                timer.forget_graphs()
            self.placement.prefetch = num_experts

        def set_prefetch_from(rows: int) -> None:
            timer.forget_graphs()
            self.executor.prefetch_rows = range(rows, MAX_PREFETCH_ROWS + 1)

        self._warm_slots(timer)
        if self.setup.pcie_frac is None:
            self._apply_fastest(PCIE_FRACTIONS, set_pcie_frac, timer, rows=1)
            self.placement.balancing = True
        if self.setup.prefetch is None and timer.max_rows >= MAX_PREFETCH_ROWS:
            self._apply_fastest(PREFETCHES, set_prefetch, timer, rows=MAX_PREFETCH_ROWS)
            if self.placement.prefetch:  # One row leaves PCIe less idle time and misses less, so it may not gain.
                self._apply_fastest((MAX_PREFETCH_ROWS // 2, 1), set_prefetch_from, timer, rows=1)
        if self.can_stream and self.setup.hybrid_rows is None and timer.max_rows >= HYBRID_ROWS[1]:
            self.executor.cpu_rows = self.measure_split_rows(timer)
        timer.forget_graphs()

    def _warm_slots(self, timer: StepTimer) -> None:
        """Let the slots learn the routing. In cold ones, any upload would pay for itself by teaching them sooner."""
        for _ in range(WARMING_STEPS):
            timer.time_step(min(HYBRID_ROWS[0], timer.max_rows), next(self.seeds))

    def _apply_fastest(self, candidates: Sequence[T], apply: Callable[[T], None], timer: StepTimer, rows: int) -> None:
        """Try the candidates in order and then in reverse, so that none gains from the slots' getting warmer."""
        seconds: dict[T, float] = {}
        for candidate in candidates:
            apply(candidate)
            seconds[candidate] = self._mean_step_seconds(timer, rows)
            if seconds[candidate] > HOPELESS_TIME * min(seconds.values()):
                break
        for candidate in reversed(seconds):
            apply(candidate)
            seconds[candidate] = (seconds[candidate] + self._mean_step_seconds(timer, rows)) / 2
        log.debug("%s, seconds for %d rows: %s", apply.__name__, rows, seconds)
        fastest = min(seconds.values())
        apply(next(candidate for candidate in seconds if seconds[candidate] * WINNING_TIME <= fastest))

    def _mean_step_seconds(self, timer: StepTimer, rows: int) -> float:
        timer.time_step(rows, next(self.seeds))  # This step may capture a graph.
        times: list[float] = []
        while len(times) < MIN_TRIAL_STEPS or (sum(times) < TRIAL_SECONDS and len(times) < MAX_TRIAL_STEPS):
            times.append(timer.time_step(rows, next(self.seeds)))
        return statistics.mean(times)

    def measure_split_rows(self, timer: StepTimer) -> int:
        """Return the largest step that is faster with the CPU's help than streamed."""

        def seconds(rows: int, cpu_rows: int) -> float:
            """The first try loads kernels or captures a graph, and teaches a split step its share of uploads."""
            timer.forget_graphs()  # A graph of so many rows would go on in the way that it was captured.
            self.executor.cpu_rows = cpu_rows
            return min(timer.time_step(rows, next(self.seeds)) for _ in range(2))

        def streaming_wins(rows: int) -> bool:
            split = seconds(rows, cpu_rows=rows)
            streamed = seconds(rows, cpu_rows=HYBRID_ROWS[0])
            log.debug("%d rows: %.0f ms split, %.0f streamed", rows, 1000 * split, 1000 * streamed)
            return split > streamed * CLEARLY_FASTER

        sizes = [rows for rows in HYBRID_ROWS if rows <= timer.max_rows]
        first_streamed = bisect_left(sizes, True, lo=1, key=streaming_wins)
        return sizes[first_streamed - 1]

"""How many drafts each sequence verifies: as many as give the most tokens a second, by measured acceptance and cost."""

import statistics
from collections import deque
from dataclasses import dataclass, field

from strata.messages import MAX_MATCH, Ready

MEMORY = 32  # trials
HOPELESS = 0.15  # no window is so cheap that this rate pays
MARGIN = 1.04  # that drafting must promise, since timings are noisy
SAMPLES, FRESH_STEPS = 5, 500  # a cost is known after that many timings, and forgotten after that long without one
OPTIMISM, GROWTH = 0.9, 0.2  # an unknown cost is guessed low, so that it gets measured
PROBE_STEPS = 16


@dataclass
class Rate:
    """The chance that a draft is accepted if those before it were."""

    value: float = 0.6
    trials: int = 2

    def observe(self, hit: bool) -> None:
        self.trials = min(self.trials + 1, MEMORY)
        self.value += (hit - self.value) / self.trials


@dataclass
class Cost:
    timings: deque[float] = field(default_factory=lambda: deque(maxlen=3 * SAMPLES))
    seconds: float = 0.0
    step: int = 0


class Depth:
    def __init__(self, ready: Ready) -> None:
        self.most, self.fixed, self.steps = ready.drafts, ready.always_draft, 0
        sizes = {size << bits for size in (2, 3) for bits in range(ready.window_rows.bit_length())}
        self.sizes = sorted(size for size in sizes if size <= ready.window_rows)  # of steps that are timed apart
        self.costs: dict[tuple[int, int], Cost] = {}  # by sequences and rows
        self.overall = Rate()  # of the MTP block; a new sequence starts from it
        self.by_match = [Rate(length / (MAX_MATCH + 2)) for length in range(MAX_MATCH + 1)]

    def choose(self, rates: list[Rate]) -> list[int]:
        """For the sequences that decode in the next step."""
        self.steps, count = self.steps + 1, len(rates)
        if self.fixed:
            return [self.most] * count
        hopeful = [(rate.value, index) for index, rate in enumerate(rates) if rate.value > HOPELESS]
        known = {rows: seconds for rows in (count, *self.sizes) if hopeful and (seconds := self._known(count, rows))}
        depths = [0] * count
        if count in known:
            gains = sorted(((p**k, index) for p, index in hopeful for k in range(1, self.most + 1)), reverse=True)
            speeds = {0: MARGIN * count / known[count]}
            for rows in (size for size in self.sizes if count < size < 1.5 * (count + len(gains))):
                speeds[rows - count] = (count + sum(gain for gain, _ in gains[: rows - count])) / estimate(known, rows)
            for _, index in gains[: max(speeds, key=speeds.__getitem__)]:
                depths[index] += 1
        return depths

    @property
    def probing(self) -> bool:
        """A draft that is made but not verified costs little, and the next token shows whether it was right."""
        return not self.fixed and self.steps % PROBE_STEPS == 0

    def observe(self, sequences: int, drafts: int, seconds: float) -> None:
        rows = min((size for size in self.sizes if size >= sequences + drafts), default=0) if drafts else sequences
        cost = self.costs.setdefault((sequences, rows), Cost())
        if cost.step + FRESH_STEPS < self.steps:
            cost.timings.clear()
        cost.timings.append(seconds)
        cost.seconds, cost.step = statistics.median(cost.timings), self.steps

    def _known(self, sequences: int, rows: int) -> float | None:
        cost = self.costs.get((sequences, rows))
        return cost.seconds if cost and len(cost.timings) >= SAMPLES and cost.step + FRESH_STEPS >= self.steps else None


def estimate(known: dict[int, float], rows: int) -> float:
    below, above = max(size for size in known if size <= rows), min((size for size in known if size > rows), default=0)
    if below == rows or not above:
        return known[below] * (rows / below) ** GROWTH
    return OPTIMISM * (known[below] + (known[above] - known[below]) * (rows - below) / (above - below))

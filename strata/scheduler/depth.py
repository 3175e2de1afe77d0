"""Chooses how many draft tokens to verify, for the most tokens per second by measured acceptance and cost."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from strata.messages import MAX_MATCH, Ready

MAX_TRIALS = 64  # An acceptance rate is an average over about this many of the latest drafts.
SURPRISE = 1e-3  # A run of hits or misses that is this unlikely means that the rate has changed.
TRIALS_AFTER_SURPRISE = 4  # The old rate then counts as only this many trials.
MIN_RATE = 0.15  # Verifying is never so cheap that a lower acceptance rate pays.
MIN_SPEEDUP = 1.04  # Drafting must promise this much, since timings are noisy.
MIN_TIMINGS = 4  # The cost of a step is known after this many timings.
FRESH_STEPS = 500  # A cost is forgotten after this many steps without a timing.
# The cost of a step grows as a power of its rows. These are the first guesses at the exponent.
LOOKUP_GROWTH = 0.2
MTP_GROWTH = 0.3
OPTIMISM = 0.85  # An unknown cost is guessed low by this factor on the exponent, so that it gets measured.
PLAN_STEPS = 8  # A plan holds for this many steps: MTP drafts are ordered a step ahead, so each change wastes some.
EVENNESS = 0.75  # This favours shallow MTP drafts, since the deepest sequence sets the number of the block's passes.
PROBE_STEPS = 16  # While nothing is verified, one draft is made in every so many steps to measure the rate.


@dataclass(eq=False)
class AcceptanceRate:
    """The chance that a draft is accepted if those before it were."""

    value: float = 0.3
    trials: int = 2
    last: bool = False
    run: float = 1.0  # This is the probability of the latest run of equal results.
    mtp: bool = False  # The drafts come from the MTP block. Otherwise they come from prompt lookup.

    def observe(self, hit: bool) -> None:
        self.run = (self.run if hit == self.last else 1) * (self.value if hit else 1 - self.value)
        if self.run < SURPRISE:
            self.trials = min(self.trials, TRIALS_AFTER_SURPRISE)
            self.run = 1.0
        self.last = hit
        self.trials = min(self.trials + 1, MAX_TRIALS)
        self.value += (hit - self.value) / self.trials

    @property
    def cautious(self) -> float:
        """The rate less one standard error, so that luck is not taken for gain."""
        return self.value - math.sqrt(self.value * (1 - self.value) / self.trials)


@dataclass
class StepCost:
    """The latest timings of one size of step, their median, and the step at which the last was taken."""

    timings: deque[float] = field(default_factory=lambda: deque(maxlen=4 * MIN_TIMINGS))
    seconds: float = 0.0
    step: int = 0


@dataclass(slots=True)
class Candidate:
    """A draft that a step could verify."""

    sequence: int  # This is an index into the decoding sequences.
    chance: float  # It is accepted with this probability, together with all drafts before it.
    priority: float


class DepthPolicy:
    """Plans the depth of speculation: the number of drafts that each decoding sequence verifies in a step."""

    def __init__(self, ready: Ready) -> None:
        self.max_depth = ready.max_drafts
        self.fixed = ready.always_draft
        self.steps = 0
        sizes = {size << bits for size in (2, 3) for bits in range(ready.max_decode_rows.bit_length())}
        # Steps are timed apart for each of these numbers of rows.
        self.sizes = sorted(size for size in sizes if size <= ready.max_decode_rows)
        # The key is the number of sequences, the number of rows, and whether the MTP block runs too.
        self.costs: dict[tuple[int, int, bool], StepCost] = {}
        self.growth = {False: LOOKUP_GROWTH, True: MTP_GROWTH}  # The key is whether the MTP block runs.
        self.overall = AcceptanceRate(mtp=True)  # This is the MTP block's rate, from which a new sequence starts.
        self.by_match = [AcceptanceRate(length / (MAX_MATCH + 2)) for length in range(MAX_MATCH + 1)]
        self.rates: list[AcceptanceRate] = []  # `depths` was planned for these rates.
        self.depths: list[int] = []

    def choose(self, rates: list[AcceptanceRate]) -> list[int]:
        """Return a depth for each sequence that decodes in the next step, given its acceptance rate."""
        if self.fixed or not rates:
            return [self.max_depth] * len(rates)
        self.steps += 1
        for mtp in self.growth:
            self.growth[mtp] *= 1 - 1 / (8 * FRESH_STEPS)  # What was too costly gets another try in the end.
        if rates != self.rates or self.steps % PLAN_STEPS == 0 or not any(self.depths):
            self.rates = rates
            self.depths = self._plan(rates)
        return self.depths

    @property
    def probing(self) -> bool:
        """Whether to make a draft without verifying it. That costs little, and the next token shows if it was right."""
        return not self.fixed and (self.steps % PROBE_STEPS == 0 or self.overall.trials < 2 * TRIALS_AFTER_SURPRISE)

    def better(self, mtp_rate: AcceptanceRate, lookup_rate: AcceptanceRate) -> AcceptanceRate:
        """Return the rate of the source whose drafts promise more tokens per second."""
        if not self.max_depth or lookup_rate.cautious <= MIN_RATE:
            return mtp_rate
        # An MTP draft costs a pass of the block, so it must be likelier. A noisy timing may say otherwise.
        mtp_growth = max(self.growth.values())
        with_mtp = self._best_speedup(mtp_rate.value, mtp_growth)
        with_lookup = self._best_speedup(lookup_rate.cautious, self.growth[False])
        return mtp_rate if with_mtp > with_lookup else lookup_rate

    def _best_speedup(self, chance: float, growth: float) -> float:
        """Return what drafts of this chance gain at their best depth, as a multiple of the speed without them."""
        tokens = 1.0
        speedups = []
        for depth in range(1, self.max_depth + 1):
            tokens += chance**depth
            speedups.append(tokens / (1 + depth) ** growth)
        return speedups[-1] if self.fixed else max(speedups)

    def observe(self, sequences: int, drafts: int, mtp: bool, seconds: float) -> None:
        rows = min((size for size in self.sizes if size >= sequences + drafts), default=0) if drafts else sequences
        cost = self.costs.setdefault((sequences, rows, mtp), StepCost())
        if cost.step + FRESH_STEPS < self.steps:
            cost.timings.clear()
        cost.timings.append(seconds)
        cost.seconds = statistics.median(cost.timings)
        cost.step = self.steps
        plain_seconds = self._known_cost(sequences, sequences, mtp=False)
        if rows >= 1.5 * sequences and plain_seconds and self._known_cost(sequences, rows, mtp):
            measured_growth = math.log(cost.seconds / plain_seconds, rows / sequences)
            self.growth[mtp] += (measured_growth - self.growth[mtp]) / 2

    def _plan(self, rates: list[AcceptanceRate]) -> list[int]:
        """Choose the likeliest drafts, as many as make the fastest step.

        There are none until a plain step has been timed.
        """
        count = len(rates)
        depths = [0] * count
        seconds = self._known_cost(count, count, mtp=False)
        candidates = self._rank_drafts(rates)
        if not seconds or not candidates:
            return depths
        # This maps a number of drafts to the tokens per second that a step with them is expected to give.
        speeds = {0: MIN_SPEEDUP * count / seconds}
        previous_rows = count
        for rows in self.sizes:
            if not count < rows < 1.5 * (count + len(candidates)):
                continue
            chosen = candidates[: rows - count]
            mtp = any(rates[each.sequence].mtp for each in chosen)
            guess = seconds * (rows / previous_rows) ** (OPTIMISM * self.growth[mtp])
            seconds = self._known_cost(count, rows, mtp) or guess
            previous_rows = rows
            accepted = sum(each.chance for each in chosen)
            speeds[rows - count] = (count + accepted) / seconds
        best = max(speeds, key=speeds.__getitem__)
        for candidate in candidates[:best]:
            depths[candidate.sequence] += 1
        return depths

    def _rank_drafts(self, rates: list[AcceptanceRate]) -> list[Candidate]:
        """Return all drafts that may be worth verifying, with the most promising first."""
        candidates = []
        for sequence, rate in enumerate(rates):
            chance = rate.cautious
            evenness = EVENNESS if rate.mtp else 1
            if chance > MIN_RATE:
                for depth in range(1, self.max_depth + 1):
                    candidates.append(Candidate(sequence, chance**depth, (evenness * chance) ** depth))
        return sorted(candidates, key=lambda each: -each.priority)

    def _known_cost(self, sequences: int, rows: int, mtp: bool) -> float | None:
        """Return the seconds that such a step takes, or None if its timings are too few or too old."""
        cost = self.costs.get((sequences, rows, mtp))
        if cost is None or len(cost.timings) < MIN_TIMINGS or cost.step + FRESH_STEPS < self.steps:
            return None
        return cost.seconds

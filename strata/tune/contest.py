"""From timings to a decision."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from strata.kernels.gpu.choices import Choice

PAIRS = 7
LEAST_SAVING = 0.03

Timer = Callable[[], float]


class Unfit(Exception):
    """A candidate that does not compile, does not start, or gives other bits."""


@dataclass(frozen=True)
class Verdict:
    screened: dict[Choice, float]  # seconds, of every fit candidate
    unfit: dict[Choice, str]
    best: Choice | None = None  # of all but the default
    default_time: float = 0.0
    best_time: float = 0.0
    kept: bool = False


def decide(candidates: list[Choice], prepare: Callable[[Choice], Timer]) -> Verdict:
    """The first candidate is the default. The fastest of the others must beat it in every pair of timings."""
    default, timers, unfit = candidates[0], {}, {}
    for choice in candidates:
        try:
            timers[choice] = prepare(choice)
        except Unfit as error:
            unfit[choice] = str(error)
    screened = {choice: timer() for choice, timer in timers.items()}
    best = min((choice for choice in screened if choice != default), key=screened.__getitem__, default=None)
    if best is None or default in unfit:
        return Verdict(screened, unfit)
    times: dict[Choice, list[float]] = {default: [], best: []}
    for pair in range(PAIRS):
        for choice in (best, default) if pair % 2 else (default, best):
            times[choice].append(timers[choice]())
    kept = all(new <= (1 - LEAST_SAVING) * old for old, new in zip(times[default], times[best], strict=True))
    return Verdict(screened, unfit, best, median(times[default]), median(times[best]), kept)

"""Tells a runner that has stopped from one that is slow."""

from strata.errors import RunnerError
from strata.messages import Step

LATE_SECONDS, LATE_FACTOR = 10, 4


class Watchdog:
    """It counts ticks, not time, so that the runner is not blamed when the server itself was suspended."""

    def __init__(self, timeout: float) -> None:
        """A `timeout` of 0 waits for ever."""
        self.timeout = timeout
        self.silence = self.row_seconds = 0.0
        self.late = False  # far past what any step so far took for so many rows

    def answered(self, step: Step, seconds: float) -> None:
        self.silence, self.late = 0.0, False
        if step.spans and not step.encodings:
            self.row_seconds = max(self.row_seconds, seconds / rows(step))

    def tick(self, owed: Step, seconds: float) -> None:
        self.silence += seconds
        if self.timeout and self.silence > self.timeout:
            raise RunnerError(f"the runner process has not finished a step in {self.timeout:g} s")
        expected = self.row_seconds * rows(owed)
        self.late = (
            bool(self.row_seconds and not owed.encodings) and self.silence > LATE_SECONDS + LATE_FACTOR * expected
        )


def rows(step: Step) -> int:
    return sum(span.count for span in step.spans)

"""How many prefill rows a step can take while running streams wait for it."""

PAUSE_SECONDS = 0.06  # a pause that a reader does not notice
PAUSE_STEPS = 6  # where decoding is slow anyway, this many of its steps
SMOOTHING = 0.3


class Budget:
    def __init__(self, max_rows: int, least_rows: int) -> None:
        self.max_rows, self.least_rows = max_rows, least_rows
        self.decode_seconds = 0.0
        self.row_seconds = PAUSE_SECONDS / max_rows * 8  # a cautious guess, until a prefill has been timed

    def prefill_rows(self, decode_rows: int) -> int:
        if not decode_rows:
            return self.max_rows
        seconds = max(PAUSE_SECONDS, PAUSE_STEPS * self.decode_seconds)
        return min(self.max_rows - decode_rows, max(self.least_rows, int(seconds / self.row_seconds)))

    def observe(self, prefill_rows: int, seconds: float) -> None:
        if not prefill_rows:
            self.decode_seconds += SMOOTHING * (seconds - self.decode_seconds)
        elif prefill_rows >= self.least_rows:
            measured = max(seconds - self.decode_seconds, seconds / 4) / prefill_rows
            self.row_seconds += SMOOTHING * (measured - self.row_seconds)

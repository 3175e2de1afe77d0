"""From what each request saw to the figures of one concurrency level."""

import math
from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct


class Trace(Struct):
    """One request, on the client's clock."""

    sent: float
    chunks: list[float] = []  # when each chunk of generated tokens was read
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def tokens_per_chunk(self) -> float:
        """A stream gives only its total, so its tokens are taken as evenly spread over its chunks."""
        return self.output_tokens / len(self.chunks)

    @property
    def decoded_tokens(self) -> float:
        """Those that came later than the first. Chunks read together with it did not."""
        return self.tokens_per_chunk * sum(time > self.chunks[0] for time in self.chunks)


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Level(Struct):
    """Failed requests count only in `requests`, `seconds` and `errors`. A figure with nothing to measure is None."""

    concurrency: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_per_second: float | None  # over the whole level, prefill included
    decode_per_second: float | None  # later tokens, over the time when any request was between its first and last
    prompt_per_second: float | None  # computed prompt tokens, over the time when any request awaited its first token
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    errors: list[str]


def summarise(concurrency: int, traces: list[Trace]) -> Level:
    good = [trace for trace in traces if trace.error is None]
    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    prompt = sum(trace.prompt_tokens for trace in good)
    cached = sum(trace.cached_tokens for trace in good)
    output = sum(trace.output_tokens for trace in good)
    prefilling = _covered((trace.sent, trace.chunks[0]) for trace in good)
    decoding = _covered((trace.chunks[0], trace.chunks[-1]) for trace in good)
    return Level(
        concurrency=concurrency,
        requests=len(traces),
        seconds=seconds,
        prompt_tokens=prompt,
        cached_tokens=cached,
        output_tokens=output,
        output_per_second=_rate(output, seconds),
        decode_per_second=_rate(sum(trace.decoded_tokens for trace in good), decoding),
        prompt_per_second=_rate(prompt - cached, prefilling),
        first_token_ms=_percentiles(trace.chunks[0] - trace.sent for trace in good),
        inter_token_ms=_percentiles(
            (after - before) / trace.tokens_per_chunk for trace in good for before, after in pairwise(trace.chunks)
        ),
        errors=[trace.error for trace in traces if trace.error is not None],
    )


def _rate(tokens: float, seconds: float) -> float | None:
    return tokens / seconds if tokens and seconds else None


def _covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _percentiles(seconds: Iterable[float]) -> Percentiles | None:
    """By nearest rank, in milliseconds."""
    ordered = sorted(seconds)
    if not ordered:
        return None
    return Percentiles(*(1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 90, 99)))

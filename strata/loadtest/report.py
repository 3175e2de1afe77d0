"""From what each request saw to the figures of one level of load."""

import math
from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct


class Targets(Struct, frozen=True):
    """What a request must meet to count as well served."""

    first_token_ms: float = 2000
    inter_token_ms: float = 100  # its mean
    gap_ms: float = 500  # its longest


class Trace(Struct):
    """One request, on the client's clock."""

    sent: float
    chunks: list[float] = []  # when each chunk of generated tokens was read
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    output_tokens: int = 0
    error: str | None = None
    reusable_tokens: int = 0
    cancelled: bool = False  # so it has no usage: its prompt is not counted, and a chunk is taken for a token
    text: list[str] = []
    reasoning: list[str] = []

    @property
    def tokens_per_chunk(self) -> float:
        """A stream gives only its total, so its tokens are taken as evenly spread over its chunks."""
        return self.output_tokens / len(self.chunks)

    @property
    def decoded_tokens(self) -> float:
        """Those that came later than the first. Chunks read together with it did not."""
        return self.tokens_per_chunk * sum(time > self.chunks[0] for time in self.chunks)

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.chunks)]

    def meets(self, targets: Targets) -> bool:
        first, last = self.chunks[0], self.chunks[-1]
        return (
            1000 * (first - self.sent) <= targets.first_token_ms
            and 1000 * (last - first) <= targets.inter_token_ms * self.decoded_tokens
            and 1000 * max(self.gaps, default=0) <= targets.gap_ms
        )


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Level(Struct):
    """Failed requests add no tokens or latencies. A figure with nothing to measure is None."""

    concurrency: int | None
    rate: float | None  # of arrivals, for each second
    requests: int
    cancelled: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    recomputed_tokens: int | None  # prompt tokens that an earlier request had brought, and that were not cached
    output_tokens: int
    requests_per_second: float | None
    output_per_second: float | None  # over the whole level, prefill included
    decode_per_second: float | None  # later tokens, over the time when any request was between its first and last
    prompt_per_second: float | None  # computed prompt tokens, over the time when any request awaited its first token
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    longest_gap_ms: float | None
    within_targets: float  # a share of all requests
    errors: list[str]


def summarise(
    concurrency: int | None, *runs: list[Trace], rate: float | None = None, targets: Targets | None = None
) -> Level:
    """Pools the runs. The time between them does not count."""
    traces = [trace for run in runs for trace in run]
    good = [trace for trace in traces if trace.error is None]
    whole = [trace for trace in good if not trace.cancelled]
    seconds = sum(max(trace.ended for trace in run) - min(trace.sent for trace in run) for run in runs)
    prompt = sum(trace.prompt_tokens for trace in whole)
    cached = sum(trace.cached_tokens or 0 for trace in whole)
    missed = [trace.reusable_tokens - trace.cached_tokens for trace in whole if trace.cached_tokens is not None]
    output = sum(trace.output_tokens for trace in good)
    prefilling = _covered((trace.sent, trace.chunks[0]) for trace in whole)
    decoding = _covered((trace.chunks[0], trace.chunks[-1]) for trace in good)
    return Level(
        concurrency=concurrency,
        rate=rate,
        requests=len(traces),
        cancelled=len(good) - len(whole),
        seconds=seconds,
        prompt_tokens=prompt,
        cached_tokens=cached,
        recomputed_tokens=sum(max(0, tokens) for tokens in missed) if missed else None,
        output_tokens=output,
        requests_per_second=_rate(len(good), seconds),
        output_per_second=_rate(output, seconds),
        decode_per_second=_rate(sum(trace.decoded_tokens for trace in good), decoding),
        prompt_per_second=_rate(prompt - cached, prefilling),
        first_token_ms=_percentiles(trace.chunks[0] - trace.sent for trace in good),
        inter_token_ms=_percentiles(gap / trace.tokens_per_chunk for trace in good for gap in trace.gaps),
        longest_gap_ms=max((1000 * gap for trace in good for gap in trace.gaps), default=None),
        within_targets=sum(trace.meets(targets or Targets()) for trace in good) / len(traces),
        errors=[trace.error for trace in traces if trace.error is not None],
    )


def figures(level: Level) -> dict[str, float | None]:
    """Those that can be compared between servers, under flat names."""
    names = "requests_per_second", "output_per_second", "decode_per_second", "prompt_per_second"
    flat = {name: getattr(level, name) for name in (*names, "longest_gap_ms", "within_targets", "recomputed_tokens")}
    for name in ("first_token_ms", "inter_token_ms"):
        flat |= {f"{name}.{rank}": getattr(getattr(level, name), rank, None) for rank in Percentiles.__struct_fields__}
    return flat


def ratios(level: Level, other: Level) -> dict[str, float | None]:
    theirs = figures(other)
    return {
        name: None if value is None or not (base := theirs[name]) else value / base
        for name, value in figures(level).items()
    }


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

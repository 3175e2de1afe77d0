"""The table: a row for each level as it ends, and on a terminal a line about the level that is running."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

from rich.console import Console
from rich.live import Live
from rich.text import Text

from strata.loadtest.loops import Load
from strata.loadtest.report import Level, Trace, figures, ratios

ROW = "{:>11} {:>8} {:>8} {:>8} {:>8} {:>18} {:>17} {:>7} {:>7} {:>10} {:>6}"
REFRESH_SECONDS = 0.5


def heading(load: Load) -> str:
    top = "", "", "output", "decode", "prompt", "first token, ms", "inter-token, ms", "longest", "within", "recomputed"
    units = "requests", *["tokens/s"] * 3, *["p50/p90/p99"] * 2, "gap, ms", "targets", "tokens", "errors"
    return ROW.format(*top, "").rstrip() + "\n" + ROW.format("arrivals/s" if load.rate else "clients", *units)


def label(load: Load, server: str = "") -> str:
    return f"{load.concurrency or load.rate:g} {server}".rstrip()


def row(name: str, level: Level) -> str:
    cells = {figure: _short(value) for figure, value in figures(level).items()}
    exact = {"within_targets": f"{int(100 * level.within_targets + 1e-9)}%"}  # 100% means all
    if level.recomputed_tokens is not None:
        exact["recomputed_tokens"] = str(level.recomputed_tokens)
    return ROW.format(name, level.requests, *_columns(cells | exact), len(level.errors))


def ratio_row(level: Level, other: Level) -> str:
    cells = {figure: "-" if value is None else f"{value:.2f}" for figure, value in ratios(level, other).items()}
    return ROW.format("A/B", "", *_columns(cells), "").rstrip()


def _columns(cells: dict[str, str]) -> list[str]:
    """Percentiles share a column."""
    rates = "output_per_second", "decode_per_second", "prompt_per_second"
    names = *rates, "first_token_ms", "inter_token_ms", "longest_gap_ms", "within_targets", "recomputed_tokens"
    return ["/".join(cell for figure, cell in cells.items() if figure.startswith(name)) for name in names]


def _short(value: float | None) -> str:
    """Three digits, or as many as stand before the point."""
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


@asynccontextmanager
async def live_line(name: str, traces: list[Trace]) -> AsyncIterator[None]:
    """Only counts: sorting for percentiles would hold up the streams that are being timed."""

    async def refresh() -> None:
        began = before = perf_counter()
        counted = 0
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            now, chunks = perf_counter(), sum(len(trace.chunks) for trace in traces)
            ended, failed = sum(trace.ended > 0 for trace in traces), sum(trace.error is not None for trace in traces)
            counts = f"{len(traces) - ended} open, {ended} ended, {failed} failed"
            line = f"{name:>11} {now - began:6.0f} s: {counts}; {(chunks - counted) / (now - before):.0f} chunks/s"
            live.update(Text(line), refresh=True)
            before, counted = now, chunks

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        task = asyncio.create_task(refresh())
        try:
            yield
        finally:
            task.cancel()

"""strata-loadtest: runs each level of load against one server or two, and reports."""

import resource
import sys
from collections import Counter
from time import perf_counter, process_time

import msgspec
import uvloop

from strata.errors import StrataError
from strata.loadtest import table
from strata.loadtest.arguments import Sweep, parse_args
from strata.loadtest.client import Server, connect
from strata.loadtest.loops import Load, Run
from strata.loadtest.report import Level, Trace, ratios, summarise

JSON_VERSION = 2
OPEN_FILES = 65536  # each stream is a socket, and the usual soft limit is 1,024
BUSY_SHARE = 0.9


async def run_once(sweep: Sweep, server: Server, load: Load, name: str) -> list[Trace]:
    async with connect(server) as client:
        run = Run(client, sweep.workload, load)
        async with table.live_line(name, run.traces):
            if sweep.warm_up:
                await run.warm_up()
            began, cpu = perf_counter(), process_time()
            await run.play()
            seconds, cpu = perf_counter() - began, process_time() - cpu
    if cpu > max(1, BUSY_SHARE * seconds):
        print("strata-loadtest: this client had no time to spare, so the server may be faster", file=sys.stderr)
    return run.traces


async def run_level(sweep: Sweep, load: Load) -> list[Level]:
    """Two servers go A B B A, so that a steady drift of the machine costs both the same."""
    names = [table.label(load, letter) for letter in ("AB" if len(sweep.servers) > 1 else [""])]
    runs: list[list[list[Trace]]] = [[] for _ in names]
    for repeat in range(sweep.repeats):
        for index in sorted(range(len(names)), reverse=repeat % 2 == 1):
            runs[index].append(await run_once(sweep, sweep.servers[index], load, names[index]))
    levels = [summarise(load.concurrency, *each, rate=load.rate, targets=sweep.targets) for each in runs]
    print(*map(table.row, names, levels), sep="\n", flush=True)
    if len(levels) > 1:
        print(table.ratio_row(*levels), flush=True)
    return levels


def write_files(sweep: Sweep, levels: list[list[Level]]) -> None:
    """`levels` has a list for each server."""
    if sweep.json:
        first, *others = ({"url": each.url, "levels": own} for each, own in zip(sweep.servers, levels, strict=True))
        report = {"version": JSON_VERSION, "workload": sweep.workload, "targets": sweep.targets, **first}
        if others:
            report |= {"other": others[0], "ratios": list(map(ratios, *levels))}
        sweep.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if sweep.plot:
        from strata.loadtest.plot import draw  # matplotlib takes a second to import

        names = (f"{letter}: {server.url}" for letter, server in zip("AB", sweep.servers, strict=False))
        draw(f"Workload: {sweep.name}", dict(zip(names, levels, strict=True))).savefig(sweep.plot)


async def run_sweep(sweep: Sweep) -> list[Level]:
    if len(sweep.servers) > 1:
        print(f"A: {sweep.servers[0].url}   B: {sweep.servers[1].url}")
    print(table.heading(sweep.loads[0]), flush=True)
    levels: list[list[Level]] = [[] for _ in sweep.servers]
    for load in sweep.loads:
        for own, level in zip(levels, await run_level(sweep, load), strict=True):
            own.append(level)
        write_files(sweep, levels)  # after each level, so that an interrupted sweep keeps what it measured
    return [level for own in levels for level in own]


def allow_many_streams() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def main(argv: list[str] | None = None) -> None:
    allow_many_streams()
    try:
        levels = uvloop.run(run_sweep(parse_args(argv)))
    except (StrataError, OSError) as error:
        sys.exit(f"strata-loadtest: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if errors := Counter(error for level in levels for error in level.errors):
        sys.exit("\n".join(f"strata-loadtest: {count} failed: {error}" for error, count in errors.most_common(5)))

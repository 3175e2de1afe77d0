"""Many clients, cancels, bad requests and lost runners: python bench/soak.py MODEL.gguf [flags of strata-server]

The faults fall in the first half, so that one runner lives through the second and would show a leak. The clock stands
still while a runner starts. The exit status is 1 unless every request got its result or a proper error, the probes'
answers held, memory was flat, and all pages were free or cached at the end.
"""

import argparse
import asyncio
import shutil
import signal
import statistics
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop
from serving import make_parser, parse_metrics, serve, vram_mib
from visitors import Visitors

SAMPLES = 40  # Memory is measured so often in each half.
SLACK_SHARE = 0.03  # So much growth still counts as flat.
SETTLE_SECONDS = 30
ALARMS = "Traceback", "NaN", "never retrieved", "cannot read", "cannot write"  # The log must have none of these.
ERASED = "computed again: No such file"  # A visitor has erased a slot that another was reading.


def is_runner(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "strata.runner" in process.cmdline()
    return False


class Soak:
    def __init__(self, session: aiohttp.ClientSession, pid: int, args: argparse.Namespace) -> None:
        self.session = session
        self.server = psutil.Process(pid)
        self.args = args
        self.visitors = Visitors(session, args.prompt, args.reply, args.patience)
        self.problems: Counter[str] = self.visitors.problems
        self.memory: list[dict[str, float]] = []
        self.slowest_health = 0.0  # This is in seconds.
        self.has_gpu = shutil.which("nvidia-smi") is not None

    @property
    def runners(self) -> list[psutil.Process]:
        """There is one for each stage. The other children try grammars, and may end at any moment."""
        return sorted(filter(is_runner, self.server.children()), key=lambda each: each.pid)

    async def run(self) -> None:
        args = self.args
        visitors = self.visitors
        await visitors.prepare()
        faults = [signal.SIGKILL] * args.kills + [signal.SIGSTOP] * args.hangs
        due = [index * SAMPLES // (len(faults) + 1) for index in range(1, len(faults) + 1)]
        clients = [asyncio.create_task(visitors.visit(seed)) for seed in range(args.clients)]
        watcher = asyncio.create_task(self.time_health())
        for tick in range(1, 2 * SAMPLES + 1):
            await asyncio.sleep(60 * args.minutes / (2 * SAMPLES))
            self.memory.append(await asyncio.to_thread(self.measure))
            if tick % (SAMPLES // 5) == 0:
                sizes = ", ".join(f"{name} {size:.0f}" for name, size in self.memory[-1].items())
                minutes = args.minutes * tick / (2 * SAMPLES)
                print(f"{minutes:5.1f} min: {visitors.outcomes.total()} requests; MB: {sizes}", flush=True)
            while due and due[0] <= tick:
                del due[0]
                await self.strike(faults.pop(0))
        visitors.stopping = True
        await asyncio.gather(*clients)
        watcher.cancel()
        print(f"/health took at most {1000 * self.slowest_health:.0f} ms")
        await self.check_idle()
        self.check_memory()
        self.check_answers()

    def measure(self) -> dict[str, float]:
        runners = sum(each.memory_info().rss for each in self.runners)
        sizes = {"server": self.server.memory_info().rss / 1e6, "runner": runners / 1e6}
        if self.has_gpu:
            with suppress(subprocess.CalledProcessError, ValueError):
                sizes["VRAM"] = vram_mib(self.server.pid) * 2**20 / 1e6
        return sizes

    async def strike(self, fault: signal.Signals) -> None:
        loop = asyncio.get_running_loop()
        runners = self.runners
        lost = runners[self.visitors.faults % len(runners)]  # The stages of a layer split take turns.
        began = loop.time()
        self.visitors.faults += 1
        lost.send_signal(fault)
        async with asyncio.timeout(self.args.patience):
            while await self.healthy():
                await asyncio.sleep(0.02)
            noticed = loop.time() - began
            while not await self.healthy():
                await asyncio.sleep(0.1)
        print(f"{fault.name}: /health failed after {noticed:.1f} s, and passed after {loop.time() - began:.1f} s")
        if any(each.is_running() for each in runners):
            self.problems["/health passed while the lost runner was still there"] += 1

    async def healthy(self) -> bool:
        async with self.session.get("/health") as response:
            return response.status == 200

    async def time_health(self) -> None:
        """Show whether any handler holds the server's event loop."""
        clock = asyncio.get_running_loop().time
        while True:
            began = clock()
            await self.healthy()
            self.slowest_health = max(self.slowest_health, clock() - began)
            await asyncio.sleep(0.05)

    async def scrape(self) -> dict[str, float]:
        async with self.session.get("/metrics") as response:
            return parse_metrics(await response.text())

    async def check_idle(self) -> None:
        """Cancels take a step to land, and pages are held while they go to disk."""
        busy = "strata_kv_pages_used", "llamacpp:requests_processing", "llamacpp:requests_deferred"
        for _ in range(10 * SETTLE_SECONDS):
            metrics = await self.scrape()
            if not any(metrics[name] for name in busy):
                break
            await asyncio.sleep(0.1)
        self.problems.update(f"{name} is {metrics[name]:.0f} at the end" for name in busy if metrics[name])
        # The pool's size moves, so all three figures must come from one scrape.
        pages, free, cached = (int(metrics[f"strata_kv_pages{part}"]) for part in ("", "_free", "_cached"))
        print(f"the pool ends with {metrics['strata_kv_borrowed_pages']:.0f} borrowed pages")
        restarts = metrics["strata_runner_restarts_total"]
        tokens = metrics["llamacpp:tokens_predicted_total"]
        print(f"pages: {free} free and {cached} cached of {pages}; {restarts:.0f} restarts; {tokens:.0f} tokens made")
        if free + cached != pages:
            self.problems["pages are neither free nor cached"] += 1
        if restarts != self.visitors.faults:
            self.problems["a runner was lost without a fault"] += 1

    def check_memory(self) -> None:
        """The first stretch begins once the process has had time to fill its pools."""
        stretch = SAMPLES // 4
        for name in self.memory[-1]:
            start = SAMPLES // 2 if name == "server" else SAMPLES + stretch
            parts = self.memory[start : start + stretch], self.memory[-stretch:]
            early, late = (statistics.median(each[name] for each in part) for part in parts)
            print(f"{name}: {early:.0f} MB from {start / (2 * SAMPLES):.0%} of the time, {late:.0f} MB at the end")
            if late - early > max(self.args.slack, SLACK_SHARE * early):
                self.problems[f"memory grew: {name}"] += 1

    def check_answers(self) -> None:
        visitors = self.visitors
        print(", ".join(f"{count} {name}" for name, count in visitors.outcomes.most_common()))
        print(f"probes: log-probabilities moved by at most {visitors.drift:.4f}")
        if visitors.drift > self.args.drift:
            self.problems["a probe's answer changed"] += 1


async def soak(url: str, pid: int, args: argparse.Namespace) -> tuple[Counter[str], list[psutil.Process]]:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        run = Soak(session, pid, args)
        await run.run()
    return run.problems, run.runners


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--minutes", type=float, default=30)
    add("--clients", type=int, default=64)
    add("--kills", type=int, default=2, help="of the runner, with SIGKILL")
    add("--hangs", type=int, default=0, help="of the runner, with SIGSTOP; each lasts for --step-timeout")
    add("--prompt", type=int, default=2048, help="the most tokens in a prompt, if the context allows")
    add("--reply", type=int, default=64, help="the most in a reply")
    add("--patience", type=float, default=300, help="seconds for a request, or for a restart")
    add("--drift", type=float, default=0.5, help="by which rounding may move a probe's log-probability")
    add("--slack", type=float, default=16, help="MB of growth that still counts as flat")
    add("--log", type=Path, help="for the server's log")
    args, flags = parser.parse_known_args()

    with args.log.open("w+") if args.log else tempfile.TemporaryFile("w+") as log:
        with serve(args.model, *flags, log=log) as (url, pid, seconds):
            print(f"{args.model.name}: ready in {seconds:.1f} s", flush=True)
            problems, runners = uvloop.run(soak(url, pid, args))
        if any(each.is_running() for each in runners):
            problems["the runner outlived the server"] += 1
        log.seek(0)
        lines = (line for line in log if ERASED not in line)
        problems.update(f"the log has {alarm!r}" for line in lines for alarm in ALARMS if alarm in line)
    for problem, count in problems.most_common():
        print(f"FAILED, {count} times: {problem}")
    print("failed" if problems else "passed")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()

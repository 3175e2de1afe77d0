"""How time and memory grow with open streams and prompt size: python bench/streams.py MODEL.gguf [server flags]

Each row has a new server. A tiny model shows the most, since the server's own costs then count.
"""

import argparse
import itertools
import time
from pathlib import Path

import psutil
from serving import load, memory_bytes, serve

from strata.loadtest.cli import allow_many_streams

ROW = "{:>7} {:>6} {:>8} {:>7} {:>10} {:>10} {:>10} {:>8} {:>10} {:>10}"


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def spent(pid: int, field: str) -> list[float]:
    """CPU seconds of the client, the server and its runner; then MB of the last two."""
    server = psutil.Process(pid)
    children = server.children()
    runner = sum(memory_bytes(child.pid, field) for child in children)
    memory = (memory_bytes(pid, field) - runner) / 1e6, runner / 1e6
    return [time.process_time(), cpu_seconds([server]), cpu_seconds(children), *memory]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--streams", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--prompt", type=int, nargs="+", default=[64, 640])
    parser.add_argument("--reply", type=int, default=32)
    args, flags = parser.parse_known_args()
    allow_many_streams()

    print(ROW.format("", "", "", "", "client", "server", "runner", "CPU µs", "server", "runner"))
    print(ROW.format("streams", "prompt", "tokens", "wall s", *["CPU s"] * 3, "a token", *["peak +MB"] * 2))
    for prompt, streams in itertools.product(args.prompt, args.streams):
        with serve(args.model, *flags) as (url, pid, _):
            load(url, 1, 8, 8, seed=0)
            for process in psutil.Process(pid), *psutil.Process(pid).children():
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak of loading
            before = spent(pid, "VmRSS")
            level = load(url, streams, prompt, args.reply, seed=1)
            client, server, runner, *memory = (b - a for a, b in zip(before, spent(pid, "VmHWM"), strict=True))
        tokens = level.prompt_tokens + level.output_tokens
        times = (f"{each:.2f}" for each in (level.seconds, client, server, runner))
        each = f"{1e6 * (server + runner) / tokens:.0f}"
        print(ROW.format(streams, prompt, tokens, *times, each, *(f"{mb:.0f}" for mb in memory)), flush=True)


if __name__ == "__main__":
    main()

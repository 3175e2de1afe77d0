"""How time and memory grow with open streams and prompt size, and how soon huge bodies are refused.

    python bench/streams.py [--model MODEL.gguf] [flags of strata-server]

Each row of streams has a new server. Without a file, the model is the tests' tiny recurrent one with random weights,
so that the server's own costs count. That needs the `test` extra.
"""

import argparse
import asyncio
import gzip
import io
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
from serving import load, make_parser, memory_bytes, serve

from strata.http.body import MAX_BODY_BYTES, MAX_DEPTH, MAX_KEYS, MAX_VALUES
from strata.loadtest.cli import allow_many_streams

ROW = "{:>7} {:>6} {:>8} {:>7} {:>10} {:>10} {:>10} {:>8} {:>10} {:>10}"
BODY_ROW = "{:34} {:>6} {:>7} {:>17} {:>12}"
TRIES = 5


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def spent(pid: int, field: str) -> list[float]:
    """Return the CPU seconds of the client, the server and its runner, and then the MB of the last two."""
    server = psutil.Process(pid)
    children = server.children()
    runner = sum(memory_bytes(child.pid, field) for child in children)
    memory = (memory_bytes(pid, field) - runner) / 1e6, runner / 1e6
    return [time.process_time(), cpu_seconds([server]), cpu_seconds(children), *memory]


def growth(args: argparse.Namespace, flags: list[str]) -> None:
    print(ROW.format("", "", "", "", "client", "server", "runner", "CPU µs", "server", "runner"))
    print(ROW.format("streams", "prompt", "tokens", "wall s", *["CPU s"] * 3, "a token", *["peak +MB"] * 2))
    for prompt, streams in itertools.product(args.prompt, args.streams):
        with serve(args.model, *flags) as (url, pid, _):
            load(url, 1, 8, 8, seed=0)
            for process in psutil.Process(pid), *psutil.Process(pid).children():
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This forgets the peak of loading.
            before = spent(pid, "VmRSS")
            level = load(url, streams, prompt, args.reply, seed=1)
            client, server, runner, *memory = (b - a for a, b in zip(before, spent(pid, "VmHWM"), strict=True))
        tokens = level.prompt_tokens + level.output_tokens
        times = (f"{each:.2f}" for each in (level.seconds, client, server, runner))
        each = f"{1e6 * (server + runner) / tokens:.0f}"
        print(ROW.format(streams, prompt, tokens, *times, each, *(f"{mb:.0f}" for mb in memory)), flush=True)


def bodies() -> Iterator[tuple[str, bytes, dict[str, Any]]]:
    """Yield each body with its name and its request's options. All but the first three are within the size limit."""

    def message(content: bytes) -> bytes:
        return b'{"messages": [{"role": "user", "content": "' + content + b'"}]}'

    room = MAX_BODY_BYTES - 1024
    deep = b"[" * MAX_DEPTH + b"]" * MAX_DEPTH
    yield "64 MiB, declared", b" " * 2**26, {}
    yield "64 MiB, chunked", b" " * 2**26, {"chunked": True}
    yield "4 GiB, gzipped", gzip.compress(b" " * 2**28) * 16, {"headers": {"Content-Encoding": "gzip"}}
    yield "nested 16 million deep", b"[" * (room // 2) + b"]" * (room // 2), {}
    yield "nested 1 million deep", b'{"a":' * 10**6 + b"1" + b"}" * 10**6, {}
    yield "2 million numbers, then too deep", b"[" + b"0.1234567890123," * (MAX_VALUES - 99) + deep + b"]", {}
    keys = b"".join(b'"%011d":1,' % index for index in range(MAX_KEYS - 9))
    yield "500,000 keys, then too deep", b"{" + keys + b'"a":' + deep + b"}", {}
    yield "2 million lists, then too deep", b"[" + b"[[[[[[[]]]]]]]," * (MAX_VALUES // 8 - 99) + deep + b"]", {}
    yield "5 million escapes, then too deep", b'["' + b"\\ud800" * (room // 6) + b'",' + deep + b"]", {}
    yield "32 million quotes", b'"' * room, {}
    yield "500,000 keys, none of use", b"{" + keys + b'"a":1}', {}
    yield "a message of 32 MiB", message(b"word " * (room // 5)), {}


async def refusal(session: aiohttp.ClientSession, data: bytes, options: dict[str, Any]) -> tuple[int, float, float]:
    """Return the status, the seconds until it came, and the longest that /health took meanwhile."""

    async def send() -> tuple[int, float]:
        began = time.perf_counter()
        async with session.post("/v1/chat/completions", data=io.BytesIO(data), **options) as response:
            return response.status, time.perf_counter() - began

    sending = asyncio.create_task(send())
    longest = 0.0
    while not sending.done():
        began = time.perf_counter()
        async with session.get("/health"):
            longest = max(longest, time.perf_counter() - began)
        await asyncio.wait([sending], timeout=0.01)
    return *sending.result(), longest


async def refusals(url: str, pid: int) -> None:
    print(BODY_ROW.format("body", "status", "wall s", "/health waited, s", "server CPU s"))
    async with aiohttp.ClientSession(url) as session:
        for name, data, options in bodies():
            before = cpu_seconds([psutil.Process(pid)])
            statuses, *times = zip(*[await refusal(session, data, options) for _ in range(TRIES)], strict=True)
            cpu = (cpu_seconds([psutil.Process(pid)]) - before) / TRIES
            medians = (f"{statistics.median(each):.2f}" for each in times)
            print(BODY_ROW.format(name, " ".join(map(str, set(statuses))), *medians, f"{cpu:.2f}"), flush=True)


def tiny_model(folder: str) -> Path:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.tiny import build

    return build("qwen35moe", folder, "q8_0")[1]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--streams", type=int, nargs="*", default=[100, 1000], help="with no number, only the bodies")
    parser.add_argument("--prompt", type=int, nargs="+", default=[64, 640])
    parser.add_argument("--reply", type=int, default=32)
    args, flags = parser.parse_known_args()
    allow_many_streams()
    with tempfile.TemporaryDirectory() as folder:
        args.model = args.model or tiny_model(folder)
        growth(args, flags)
        with serve(args.model, *flags) as (url, pid, _):
            uvloop.run(refusals(url, pid))


if __name__ == "__main__":
    main()

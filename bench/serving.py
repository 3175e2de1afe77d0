"""Starting strata-server and putting load on it."""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from strata.loadtest import Level, Server, Workload, measure

# A request that names no sampling gets varied tokens, whatever the model's defaults are. Later flags win.
VARIED = "--temp", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0
PRESENT = sys.executable, "-m", "strata.server"  # This starts the Strata that the script itself imports.


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Unknown flags are for the server, so none may be taken for the start of one of the script's own."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        type=shlex.split,
        metavar="COMMAND",
        help="also time the strata-server that this starts, such as an earlier version's",
    )


@contextmanager
def serve(
    model: Path,
    *flags: object,
    log: IO | int | None = subprocess.DEVNULL,
    program: Sequence[str] = PRESENT,
    sampling: Sequence[object] = VARIED,
    phases: Counter[str] | None = None,
) -> Iterator[tuple[str, int, float]]:
    """Yield the server's URL, its process id and the seconds until it was ready. `phases` gets those of each phase."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    began = time.perf_counter()
    arguments = "--model", model, "--port", port, *sampling, *flags
    command = [*program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=log) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    raise SystemExit("strata-server did not start")
                time.sleep(0.05)
                if phases is not None:
                    phases[load_phase(url)] += time.perf_counter() - began - phases.total()
            yield url, process.pid, time.perf_counter() - began
        finally:
            process.terminate()


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def load_phase(url: str) -> str:
    with suppress(OSError):
        return call(f"{url}/slots")[0].get("state", "loading")
    return "opening the port"


def call(url: str, **body: object) -> Any:
    """Send a POST, or without a body a GET, and return the answer."""
    request = urllib.request.Request(
        url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def parse_metrics(text: str) -> dict[str, float]:
    """A figure of one memory tier is named like `strata_expert_bytes:ram`, and a stage's number precedes that."""
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values[":".join([sample.name, *sample.labels.values()])] = sample.value
    return values


def metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return parse_metrics(response.read().decode())


def load(url: str, streams: int, prompt: int, reply: int, seed: int) -> Level:
    """Send one request for each stream, sampled at temperature 1. No prompt repeats."""
    level = uvloop.run(measure(Server(url), Workload(prompt, reply, 1.0, seed), streams, streams, warm_up=False))
    if level.errors:
        raise SystemExit(f"a request failed: {level.errors[0]}")
    return level


def prefill_rounds(rounds: int) -> int:
    """A prefill is over too soon to even out a hiccup, so it gets more rounds than decoding."""
    return 2 * rounds + 1


def drop_from_page_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def family(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def memory_bytes(pid: int, field: str) -> int:
    """Return the resident size of a process and its descendants. VmHWM is its peak, and VmRSS its present value."""
    statuses = (Path(f"/proc/{each}/status").read_text() for each in family(pid))
    return sum(int(status.split(f"{field}:")[1].split()[0]) for status in statuses) << 10


def vram_by_process(pid: int) -> list[int]:
    """Return the MiB that a process and each descendant have on a GPU. If a container hides their ids, list all."""
    query = "nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    used = [tuple(map(int, line.split(b","))) for line in subprocess.check_output(query).splitlines()]
    ours = family(pid)
    return [size for owner, size in sorted(used) if owner in ours] or [size for _, size in used]


def vram_mib(pid: int) -> int:
    """Return the VRAM of a process and its descendants, as nvidia-smi sees it."""
    return sum(vram_by_process(pid))

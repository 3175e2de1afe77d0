"""Strata short of memory, through HTTP: python bench/tiers.py MODEL.gguf [flags of strata-server]

Reports medians of one request, eight and prefill, with what each read from the model's file. The file starts out of the
page cache. With --long, a long prompt then arrives beside running requests, and short chats are timed again after it.
"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from serving import (
    PRESENT,
    drop_from_page_cache,
    load,
    make_parser,
    memory_bytes,
    metrics,
    prefill_rounds,
    serve,
    vram_mib,
)

GIB = 1 << 30
MB = 1e6
GB = 1e9
PROMPT = 64
PREFILL_PROMPT = 4096
DISK_SAMPLE_MIB = 2048
MAX_RECOVERY_ROUNDS = 40
seeds = count()


def direct_read_rate(path: Path) -> float:
    """Return the bytes a second at which the disk reads the file sequentially, past the page cache."""
    size = min(DISK_SAMPLE_MIB, path.stat().st_size >> 20) // 16 * 16
    began = time.perf_counter()
    command = ["dd", f"if={path}", "of=/dev/null", "iflag=direct", "bs=16M", f"count={size // 16}", "status=none"]
    subprocess.check_call(command)
    return (size << 20) / (time.perf_counter() - began)


@contextmanager
def memory_limit(cgroup: Path | None, gib: float | None) -> Iterator[list[str]]:
    """Yield the words that start a command in a new cgroup of so many GiB. `cgroup` is its parent."""
    if gib is None or cgroup is None:
        yield []
        return
    own = Path(tempfile.mkdtemp(prefix="strata-bench-", dir=cgroup))
    try:
        (own / "memory.max").write_text(str(int(gib * GIB)))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(own / "cgroup.procs")]
        kills = dict(line.split() for line in (own / "memory.events").read_text().splitlines())["oom_kill"]
        print(f"in a cgroup of {gib:g} GiB, {kills} processes were killed")
    finally:
        own.rmdir()


def measure(url: str, name: str, requests: int, prompt: int, reply: int, rounds: int) -> None:
    """Print one row: decode speed, or prefill speed if the reply is one token."""
    before = metrics(url)
    began = time.perf_counter()
    levels = [load(url, requests, prompt, reply, next(seeds)) for _ in range(rounds)]
    seconds = time.perf_counter() - began
    after = metrics(url)

    def added(metric: str) -> float:
        return after.get(f"strata_expert_{metric}", 0) - before.get(f"strata_expert_{metric}", 0)

    rates = [level.decode_per_second if reply > 1 else level.prompt_per_second for level in levels]
    by_round = " ".join(f"{rate:.0f}" for rate in rates)
    row = f"{name:22} {statistics.median(rates):8.1f} tokens/s ({by_round})"
    routes = [added(f"routes_total:{tier}") for tier in ("vram", "ram", "file")]
    if sum(routes):
        row += "; routes to VRAM, RAM, file: " + " ".join(f"{each / sum(routes):.1%}" for each in routes)
    read = added("read_bytes_total")
    if read:
        tokens = rounds * requests * (reply if reply > 1 else prompt)
        waited = added("read_wait_seconds_total")
        row += (
            f"; read {read / tokens / MB:.2f} MB a token, {read / GB:.1f} GB in {seconds:.1f} s, waiting {waited:.1f} s"
        )
    print(row, flush=True)


def long_prompt_beside_requests(url: str, tokens: int, reply: int) -> None:
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(load, url, 1, tokens, 32, next(seeds))
        began = time.perf_counter()
        served = 0
        borrowed = 0.0
        while not long.done():
            load(url, 2, PROMPT, 16, next(seeds))
            served += 2
            borrowed = max(borrowed, metrics(url)["strata_kv_borrowed_pages"])
        level = long.result()
    seconds = time.perf_counter() - began
    print(f"a prompt of {tokens} tokens took {seconds:.1f} s, and then decoded {level.decode_per_second:.0f} tokens/s")
    print(f"{served} short requests were served beside it; KV borrowed up to {borrowed:.0f} pages")
    print(f"expert slots now hold {metrics(url).get('strata_expert_bytes:vram', 0) / GIB:.2f} GiB", flush=True)
    for rounds in range(MAX_RECOVERY_ROUNDS):
        if not metrics(url)["strata_kv_borrowed_pages"]:
            print(f"all pages were given back after {rounds * reply} tokens of short chats")
            return
        load(url, 1, PROMPT, reply, next(seeds))
    print("the pages were not given back")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--limit", type=float, metavar="GIB", help="run the server in a cgroup of so much RAM")
    parser.add_argument("--cgroup", type=Path, default=Path("/sys/fs/cgroup"), help="where to make that cgroup")
    parser.add_argument("--warm", action="store_true", help="leave the file in the page cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reply", type=int, default=512, help="tokens for each request")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--long", type=int, metavar="TOKENS")
    args, flags = parser.parse_known_args()

    if not args.warm:
        drop_from_page_cache(args.model)
        print(f"the disk reads {direct_read_rate(args.model) / GB:.2f} GB/s, direct and sequential")
    with (
        memory_limit(args.cgroup, args.limit) as prefix,
        serve(args.model, *flags, log=None, program=[*prefix, *PRESENT]) as (url, pid, seconds),
    ):
        print(f"{args.model.name}: ready in {seconds:.1f} s", flush=True)
        for requests in args.requests:
            measure(url, f"{requests} at once", requests, PROMPT, args.reply, args.rounds)
        measure(url, "prefill", 1, PREFILL_PROMPT, 1, prefill_rounds(args.rounds))
        if args.long:
            long_prompt_beside_requests(url, args.long, args.reply)
            for requests in args.requests:
                measure(url, f"afterwards, {requests} at once", requests, PROMPT, args.reply, args.rounds)
        held = (f"{metrics(url).get(f'strata_expert_bytes:{tier}', 0) / GIB:.2f}" for tier in ("vram", "ram", "file"))
        print("GiB of experts in VRAM, RAM, only the file:", *held)
        print(f"peak of {memory_bytes(pid, 'VmHWM') / GIB:.2f} GiB of RAM resident")
        if metrics(url).get("strata_expert_bytes:vram"):
            print(f"{vram_mib(pid) / 1024:.2f} GiB of VRAM in use")


if __name__ == "__main__":
    main()

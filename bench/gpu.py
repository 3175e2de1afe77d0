"""Strata on a GPU, through HTTP: python bench/gpu.py MODEL.gguf [flags of strata-server]

Reports medians of one stream and eight, of prefill and of the time to regenerate, and how many kernels were compiled
when. Each figure is printed as soon as it is measured. With --baseline, a table of ratios follows.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

import triton
import uvloop
from latency import Gaps, gaps_beside, long_prompt
from serving import (
    PRESENT,
    add_baseline_flag,
    call,
    load,
    make_parser,
    memory_bytes,
    metrics,
    prefill_rounds,
    serve,
    vram_mib,
)

from strata.loadtest import Server
from strata.loadtest.client import connect

PROMPT = 64
PREFILL_PROMPT = 4096
REGENERATED_PROMPT = 8192
FIRST_TURN = 2048
TURNS = 7
UPLOADED_BYTES = "strata_expert_uploaded_bytes_total"

Figure = tuple[str, Iterable[float]]  # This is a name with its unit, and its rounds. Reading one may run it.


def compiled_kernels() -> int:
    return len(list(Path(triton.knobs.cache.dir).glob("*/*.cubin")))


def completion_ms(url: str, **body: object) -> float:
    began = time.perf_counter()
    call(f"{url}/v1/completions", **body)
    return 1000 * (time.perf_counter() - began)


def regenerate_ms(url: str) -> float:
    """Return the time for one token, when the same long prompt has been answered before."""
    prompt = random.choices(range(1000), k=REGENERATED_PROMPT)
    completion_ms(url, prompt=prompt, max_tokens=32, ignore_eos=True)
    return completion_ms(url, prompt=prompt, max_tokens=1, ignore_eos=True)


def turns_ms(url: str, new_tokens: int) -> Iterator[float]:
    """Yield the time for one token, each time that a cached prompt gains so many, as in an agent's turn."""
    prompt = random.choices(range(1000), k=FIRST_TURN)
    completion_ms(url, prompt=prompt, max_tokens=1)
    for _ in range(TURNS):
        prompt += random.choices(range(1000), k=new_tokens)
        yield completion_ms(url, prompt=prompt, max_tokens=1)


async def stream_beside_prompt(url: str, tokens: int) -> Gaps:
    async with connect(Server(url)) as client:
        return await gaps_beside(client, long_prompt(client, tokens), streams=1)


def decode_figures(url: str, args: argparse.Namespace) -> Iterator[Figure]:
    for streams in args.streams:
        speeds = (load(url, streams, PROMPT, args.reply, seed).decode_per_second for seed in range(args.rounds))
        yield f"{streams} at once, tokens/s", speeds
    hit_rate = metrics(url).get("strata_expert_hit_ratio")
    if hit_rate is not None:
        yield "their expert hit rate, %", [100 * hit_rate]
    if args.after:
        levels = [load(url, 1, args.after, args.reply, seed) for seed in range(args.rounds)]
        yield f"prefill {args.after}, tokens/s", [level.prompt_per_second for level in levels]
        yield f"1 after {args.after}, tokens/s", [level.decode_per_second for level in levels]
        slot_bytes = metrics(url).get("strata_expert_bytes:vram")
        if slot_bytes:
            yield "expert slots then, GiB", [slot_bytes / 2**30]


def prefill_figures(url: str, name: str, tokens: int, rounds: int) -> Iterator[Figure]:
    before = metrics(url).get(UPLOADED_BYTES, 0)
    yield f"{name}, tokens/s", (load(url, 1, tokens, 1, seed).prompt_per_second for seed in range(rounds))
    if uploaded := metrics(url).get(UPLOADED_BYTES, 0) - before:
        yield f"uploads for {tokens} tokens, GB", [uploaded / rounds / 1e9]


def prompt_figures(url: str, args: argparse.Namespace) -> Iterator[Figure]:
    if not args.decode_only:
        yield from prefill_figures(url, "prefill", PREFILL_PROMPT, prefill_rounds(args.rounds))
        yield "regenerate, ms", (regenerate_ms(url) for _ in range(args.rounds))
    for new_tokens in args.turns:
        yield f"a turn of {new_tokens}, ms", turns_ms(url, new_tokens)


def long_prompt_figures(url: str, tokens: int, rounds: int) -> Iterator[Figure]:
    yield from prefill_figures(url, f"a prompt of {tokens}", tokens, rounds)
    gaps = uvloop.run(stream_beside_prompt(url, tokens))
    yield "a stream beside it keeps, %", [100 * gaps.speed_share]
    yield "its longest gap, ms", [gaps.longest_ms]
    yield "the prompt then takes, s", [gaps.prompt_seconds]


def all_figures(url: str, pid: int, args: argparse.Namespace) -> Iterator[Figure]:
    yield from decode_figures(url, args)
    yield from prompt_figures(url, args)
    if args.long:
        yield from long_prompt_figures(url, args.long, args.rounds)
    if args.device != "cpu":
        yield "VRAM in use, GiB", [vram_mib(pid) / 1024]
    yield "RAM resident, GB", [memory_bytes(pid, "VmRSS") / 1e9]


def measure(
    title: str, program: Sequence[str], flags: list[str], args: argparse.Namespace, medians: dict[str, float]
) -> Iterator[None]:
    """Start a server, print its figures and put them in `medians`. This pauses after the start and after each round."""
    before = compiled_kernels()
    with tempfile.NamedTemporaryFile("w") as log, serve(args.model, *flags, log=log, program=program) as started:
        url, pid, seconds = started
        print(f"{title}: ready in {seconds:.1f} s, having compiled {compiled_kernels() - before} kernels")
        for line in Path(log.name).read_text().splitlines():
            if "expert" in line.lower() or "KV" in line:
                print(line)
        yield
        at_start = compiled_kernels()
        for name, rounds in all_figures(url, pid, args):
            values = []
            for value in rounds:
                values.append(value)
                yield
            medians[name] = statistics.median(values)
            by_round = " ".join(f"{each:.1f}" for each in values)
            print(f"{title:9} {name:30} {medians[name]:9.2f}   by round: {by_round}", flush=True)
    print(f"{title}: {compiled_kernels() - at_start} kernels were compiled for requests", flush=True)


def restart(title: str, program: Sequence[str], flags: list[str], model: Path) -> None:
    before = compiled_kernels()
    phases: Counter[str] = Counter()
    with serve(model, *flags, program=program, phases=phases) as (_, _, seconds):
        print(f"{title}: ready again in {seconds:.1f} s, having compiled {compiled_kernels() - before} kernels")
    print(", ".join(f"{name} {spent:.1f} s" for name, spent in phases.items()), flush=True)


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--device", default="cuda")
    add("--rounds", type=int, default=3)
    add("--streams", type=int, nargs="*", default=[1, 8])
    add("--reply", type=int, default=512, help="tokens for each stream")
    add("--decode-only", action="store_true")
    add("--after", type=int, metavar="N", help="also time one stream after a prompt of N tokens")
    add("--turns", type=int, nargs="+", default=[], metavar="N", help="also time turns of N tokens")
    add("--long", type=int, metavar="N", help="also time a prompt of N tokens, alone and beside a stream")
    add("--restart", action="store_true", help="then start the server a second time")
    add_baseline_flag(parser)
    add("--alternate", action="store_true", help="run both servers at once, and let their rounds take turns")
    args, flags = parser.parse_known_args()
    flags = ["--device", args.device, *flags]

    programs: dict[str, Sequence[str]] = {"present": PRESENT}
    if args.baseline:
        programs["baseline"] = args.baseline
    medians: dict[str, dict[str, float]] = {title: {} for title in programs}
    runs = [measure(title, program, flags, args, medians[title]) for title, program in programs.items()]
    for _ in zip_longest(*runs) if args.alternate else chain(*runs):
        pass  # The runs print their own figures.
    if args.restart:
        for title, program in programs.items():
            restart(title, program, flags, args.model)
    if args.baseline:
        present, baseline = medians.values()
        print(f"\n{'':30} {'baseline':>9} {'present':>9} {'ratio':>6}")
        for name, value in present.items():
            if baseline.get(name):
                print(f"{name:30} {baseline[name]:9.2f} {value:9.2f} {value / baseline[name]:6.2f}")


if __name__ == "__main__":
    main()

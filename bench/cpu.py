"""Compare Strata through HTTP with llama.cpp in process, on the CPU: python bench/cpu.py MODEL.gguf --threads 2

They take turns, so that a busy machine slows them all. Strata samples at temperature 1, and no prompt repeats.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from peer import Peer
from serving import add_baseline_flag, load, memory_bytes, serve

from strata.weights.reader import open_model

MAX_REQUESTS = 8
SLOT_TOKENS = 1024
LONG_PROMPT_TOKENS = 512
PROMPT_TOKENS = 64
REPLY_TOKENS = 128
WARMUP_REPLY_TOKENS = 8
FLOAT16_BYTES = 2


class Test(NamedTuple):
    requests: int
    prompt_tokens: int
    reply_tokens: int  # With 1, the test times prefill.


TESTS = {
    "prefill": Test(1, LONG_PROMPT_TOKENS, 1),
    "1 stream": Test(1, PROMPT_TOKENS, REPLY_TOKENS),
    f"{MAX_REQUESTS} streams": Test(MAX_REQUESTS, PROMPT_TOKENS, REPLY_TOKENS),
}


def peer_rate(peer: Peer, test: Test, seed: int) -> float:
    return peer.prefill(test.prompt_tokens) if test.reply_tokens == 1 else peer.decode(*test)


def served_rate(url: str, test: Test, seed: int) -> float:
    level = load(url, *test, seed)
    return level.prompt_per_second if test.reply_tokens == 1 else level.decode_per_second


def time_in_turns(engines: dict[str, Callable[[Test, int], float]], rounds: int) -> dict[str, dict[str, float]]:
    """Return the median tokens a second of each test on each engine."""
    for rate_of in engines.values():
        rate_of(Test(1, LONG_PROMPT_TOKENS, WARMUP_REPLY_TOKENS), 0)
    rates = {name: {engine: [] for engine in engines} for name in TESTS}
    for seed in range(1, rounds + 1):
        for name, test in TESTS.items():
            for engine, rate_of in engines.items():
                rates[name][engine].append(rate_of(test, seed))
            print(name, *(f"{each[-1]:.1f}" for each in rates[name].values()), end="; ")
        print(flush=True)
    return {name: {engine: statistics.median(rates[name][engine]) for engine in engines} for name in TESTS}


def cache_bytes(model: Path) -> int:
    """Return the size of a float16 KV cache for all the sequence slots."""
    tensors = open_model(model).tensors
    channels = sum(tensor.shape[0] for name, tensor in tensors.items() if name.endswith(("_k.weight", "_v.weight")))
    return FLOAT16_BYTES * channels * MAX_REQUESTS * SLOT_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    add_baseline_flag(parser)
    args = parser.parse_args()

    flags = "--device", "cpu", "-t", args.threads, "-np", MAX_REQUESTS, "-c", MAX_REQUESTS * SLOT_TOKENS
    with ExitStack() as stack:
        url, pid, ready = stack.enter_context(serve(args.model, *flags))
        peer = Peer(args.model, args.threads, MAX_REQUESTS, SLOT_TOKENS)
        engines = {"Strata": partial(served_rate, url), "llama.cpp": partial(peer_rate, peer)}
        if args.baseline:
            baseline_url, _, _ = stack.enter_context(serve(args.model, *flags, program=args.baseline))
            engines["baseline"] = partial(served_rate, baseline_url)
        medians = time_in_turns(engines, args.rounds)
        peak = memory_bytes(pid, "VmHWM")

    print(f"\n{args.model.name}, {args.threads} threads, medians of {args.rounds} rounds in tokens/s")
    print("The brackets give Strata's speed as a multiple.")
    print(f"{'':10}", *(f"{engine:>16}" for engine in engines))
    for name, rates in medians.items():
        print(f"{name:10}", *(f"{rate:9.1f} ({rates['Strata'] / rate:.2f})" for rate in rates.values()))
    file_gb = args.model.stat().st_size / 1e9
    cache_gb = cache_bytes(args.model) / 1e9
    print(f"Ready in {ready:.1f} s. Peak memory {peak / 1e9:.2f} GB; file {file_gb:.2f}, cache {cache_gb:.2f}.")


if __name__ == "__main__":
    main()

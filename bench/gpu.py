"""Strata on a GPU, through HTTP: python bench/gpu.py MODEL.gguf

Reports medians of prefill, one stream and eight, the time to regenerate, and how many kernels were compiled when.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from pathlib import Path

import triton
from serving import load, serve

LONG_PROMPT, PROMPT, REPLY, REGENERATED_PROMPT = 4096, 64, 512, 8192


def compiled_kernels() -> int:
    return len(list(Path(triton.knobs.cache.dir).glob("*/*.cubin")))


def regenerate_ms(url: str) -> float:
    """The time for one token, when the same long prompt has been answered before."""
    prompt = random.choices(range(1000), k=REGENERATED_PROMPT)
    for tokens in (32, 1):
        body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}).encode()
        began = time.perf_counter()
        with urllib.request.urlopen(f"{url}/v1/completions", body) as response:
            response.read()
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--restart", action="store_true", help="then start the server a second time")
    args = parser.parse_args()

    before = compiled_kernels()
    with serve(args.model, "--device", "cuda", "-np", max(16, *args.streams)) as (url, _, seconds):
        at_start = compiled_kernels()
        print(f"{args.model.name}: ready in {seconds:.1f} s, having compiled {at_start - before} kernels")
        seeds = range(args.rounds)
        rows = {"prefill, tokens/s": [load(url, 1, LONG_PROMPT, 1, seed).prompt_per_second for seed in seeds]}
        for streams in args.streams:
            rates = [load(url, streams, PROMPT, REPLY, seed).decode_per_second for seed in seeds]
            rows[f"{streams} at once, tokens/s"] = rates
        rows["regenerate, ms"] = [regenerate_ms(url) for _ in seeds]
    for name, values in rows.items():
        print(f"{name:22} {statistics.median(values):8.0f}   by round: {' '.join(f'{each:.0f}' for each in values)}")
    print(f"{compiled_kernels() - at_start} kernels were compiled for requests")
    if args.restart:
        with serve(args.model, "--device", "cuda") as (_, _, seconds):
            print(f"second start: ready in {seconds:.1f} s, having compiled {compiled_kernels() - at_start} kernels")


if __name__ == "__main__":
    main()

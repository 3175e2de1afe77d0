"""Strata through HTTP beside llama.cpp in process, on the CPU: python bench/cpu.py MODEL.gguf --threads 2

The two take turns, so that a busy machine slows both. Strata samples at temperature 1, and no prompt repeats.
"""

import argparse
import statistics
from pathlib import Path

import psutil
from peer import Peer
from serving import load, memory_bytes, serve

from strata.weights.reader import open_model

STREAMS, SLOT_TOKENS = 8, 1024
LONG_PROMPT, PROMPT, REPLY = 512, 64, 128


def run_round(peer: Peer, url: str, seed: int) -> dict[str, tuple[float, float]]:
    """The peer's rate and Strata's, for each test."""
    rates = {"prefill": (peer.prefill(LONG_PROMPT), load(url, 1, LONG_PROMPT, 1, seed).prompt_per_second or 0)}
    for name, streams in (("1 stream", 1), (f"{STREAMS} streams", STREAMS)):
        theirs = peer.decode(streams, PROMPT, REPLY)
        rates[name] = theirs, load(url, streams, PROMPT, REPLY, seed).decode_per_second or 0
    print("; ".join(f"{name} {theirs:.1f} and {ours:.1f}" for name, (theirs, ours) in rates.items()), flush=True)
    return rates


def cache_bytes(model: Path) -> int:
    """Of float16 keys and values for the whole pool."""
    tensors = open_model(model).tensors
    channels = sum(tensor.shape[0] for name, tensor in tensors.items() if name.endswith(("_k.weight", "_v.weight")))
    return 2 * channels * STREAMS * SLOT_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    flags = "--device", "cpu", "-t", args.threads, "-np", STREAMS, "-c", STREAMS * SLOT_TOKENS
    with serve(args.model, *flags) as (url, pid, ready):
        peer = Peer(args.model, args.threads, STREAMS, SLOT_TOKENS)
        peer.prefill(LONG_PROMPT)
        load(url, 1, LONG_PROMPT, 8, seed=0)
        rounds = [run_round(peer, url, seed) for seed in range(1, args.rounds + 1)]
        peak = memory_bytes(pid, "VmHWM")

    print(f"\n{args.model.name}, {args.threads} threads, medians of {args.rounds} rounds in tokens/s")
    print(f"{'':10} {'llama.cpp':>10} {'Strata':>10} {'ratio':>7}")
    for name in rounds[0]:
        theirs, ours = map(statistics.median, zip(*(rates[name] for rates in rounds), strict=True))
        print(f"{name:10} {theirs:10.1f} {ours:10.1f} {ours / theirs:7.2f}")
    file, cache = args.model.stat().st_size, cache_bytes(args.model)
    print(f"Ready in {ready:.1f} s. Peak memory {peak / 1e9:.2f} GB; file {file / 1e9:.2f}, cache {cache / 1e9:.2f}.")


if __name__ == "__main__":
    main()

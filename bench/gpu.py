"""Strata on a GPU, through HTTP: python bench/gpu.py MODEL.gguf [flags of strata-server]

Reports medians of prefill, one stream and eight, the time to regenerate, and how many kernels were compiled when.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import triton
from serving import call, load, make_parser, memory_bytes, metrics, serve, vram_mib

LONG_PROMPT, PROMPT, REGENERATED_PROMPT = 4096, 64, 8192
FIRST_TURN = 2048
TURNS = 7


def compiled_kernels() -> int:
    return len(list(Path(triton.knobs.cache.dir).glob("*/*.cubin")))


def completion_ms(url: str, **body: object) -> float:
    began = time.perf_counter()
    call(f"{url}/v1/completions", **body)
    return 1000 * (time.perf_counter() - began)


def regenerate_ms(url: str) -> float:
    """The time for one token, when the same long prompt has been answered before."""
    prompt = random.choices(range(1000), k=REGENERATED_PROMPT)
    completion_ms(url, prompt=prompt, max_tokens=32, ignore_eos=True)
    return completion_ms(url, prompt=prompt, max_tokens=1, ignore_eos=True)


def turn_ms(url: str, new_tokens: int) -> float:
    """The median time for one token, when a cached prompt gains so many, as in an agent's turn."""
    prompt = random.choices(range(1000), k=FIRST_TURN)
    times = []
    for _ in range(1 + TURNS):
        times.append(completion_ms(url, prompt=prompt, max_tokens=1))
        prompt += random.choices(range(1000), k=new_tokens)
    return statistics.median(times[1:])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--reply", type=int, default=512, help="tokens for each stream")
    parser.add_argument("--decode-only", action="store_true")
    parser.add_argument("--after", type=int, metavar="N", help="also time one stream after a prompt of N tokens")
    parser.add_argument("--turns", type=int, nargs="+", default=[], metavar="N", help="also time turns of N tokens")
    parser.add_argument("--restart", action="store_true", help="then start the server a second time")
    args, flags = parser.parse_known_args()
    flags = ["--device", "cuda", *flags]

    before, seeds, rows = compiled_kernels(), range(args.rounds), {}
    with tempfile.TemporaryFile("w+") as log:
        with serve(args.model, *flags, log=log) as (url, pid, seconds):
            at_start = compiled_kernels()
            print(f"{args.model.name}: ready in {seconds:.1f} s, having compiled {at_start - before} kernels")
            for streams in args.streams:
                rates = [load(url, streams, PROMPT, args.reply, seed).decode_per_second for seed in seeds]
                rows[f"{streams} at once, tokens/s"] = rates
            if (hits := metrics(url).get("strata_expert_hit_ratio")) is not None:
                print(f"these streams had an expert hit rate of {hits:.1%}")
            if args.after:
                levels = [load(url, 1, args.after, args.reply, seed) for seed in seeds]
                rows[f"prefill {args.after}, tokens/s"] = [level.prompt_per_second for level in levels]
                rows[f"1 after {args.after}, tokens/s"] = [level.decode_per_second for level in levels]
                if slot_bytes := metrics(url).get("strata_expert_bytes:vram"):
                    print(f"after that prompt, the expert slots hold {slot_bytes / 2**30:.2f} GiB")
            if not args.decode_only:
                rows["prefill, tokens/s"] = [load(url, 1, LONG_PROMPT, 1, seed).prompt_per_second for seed in seeds]
                rows["regenerate, ms"] = [regenerate_ms(url) for _ in seeds]
            for new_tokens in args.turns:
                rows[f"a turn of {new_tokens}, ms"] = [turn_ms(url, new_tokens)]
            vram, ram = vram_mib(pid) / 1024, memory_bytes(pid, "VmRSS") / 1e9
            print(f"{vram:.2f} GiB of VRAM in use; {ram:.1f} GB of RAM resident")
        log.seek(0)
        print(*(line for line in log if "expert" in line.lower() or "KV" in line), sep="", end="")
    for name, values in rows.items():
        print(f"{name:24} {statistics.median(values):8.1f}   by round: {' '.join(f'{each:.0f}' for each in values)}")
    print(f"{compiled_kernels() - at_start} kernels were compiled for requests")
    if args.restart:
        with serve(args.model, *flags) as (_, _, seconds):
            print(f"second start: ready in {seconds:.1f} s, having compiled {compiled_kernels() - at_start} kernels")


if __name__ == "__main__":
    main()

"""A long conversation after a restart, from disk and recomputed: python bench/resume.py MODEL.gguf [server flags]

One server reads the conversations and is stopped with SIGTERM, and their files are dropped from the page cache, as by a
reboot. The next server gets one more turn of each, and is timed to the first token: for the latest conversations, which
it reads ahead; for others, with the files dropped once more; and with `cache_prompt: false`.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from serving import call, drop_from_page_cache, make_parser, serve

REPLY_TOKENS = 16
TURN_TOKENS = 32


def complete(url: str, prompt: list[int], reply: int, **more: object) -> dict:
    body = {"prompt": prompt, "n_predict": reply, "ignore_eos": True, "return_tokens": True, "temperature": 0}
    return call(f"{url}/completion", **body | more)


def first_token(url: str, prompts: list[list[int]], **more: object) -> tuple[float, int]:
    """Return the median seconds, and the most tokens that one of them computed."""
    seconds = []
    computed = []
    for prompt in prompts:
        began = time.perf_counter()
        computed.append(complete(url, prompt, 1, **more)["timings"]["prompt_n"])
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), max(computed)


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--tokens", type=int, default=32768, help="in each conversation")
    add("--repeat", type=int, default=3, help="conversations for each median; -c is set to hold twice as many")
    add("--folder", type=Path, help="on the disk to measure (the temporary folder)")
    add("--log", type=argparse.FileType("w"), default=os.devnull, help="for the servers' log")
    args, flags = parser.parse_known_args()
    draw = random.Random(0).choices

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        flags = ["--slot-save-path", folder, "-c", 2 * args.repeat * (args.tokens + 256), *flags]
        with serve(args.model, *flags, log=args.log) as (url, _, _):
            vocab = range(call(f"{url}/v1/models")["data"][0]["meta"]["n_vocab"])
            prompts = [draw(vocab, k=args.tokens) for _ in range(2 * args.repeat)]
            turns = [
                each + complete(url, each, REPLY_TOKENS)["tokens"] + draw(vocab, k=TURN_TOKENS) for each in prompts
            ]
            stopped = time.perf_counter()
        files = list(Path(folder).glob("*/*"))
        size = sum(file.stat().st_size for file in files) / len(turns)
        print(
            f"{args.model.name}: {len(turns)} conversations of {args.tokens} tokens, {size / 1e6:.0f} MB each on disk; "
            f"stopping took {time.perf_counter() - stopped:.1f} s",
            flush=True,
        )
        drop_from_page_cache(*files)
        with serve(args.model, *flags, log=args.log) as (url, _, _):
            complete(url, draw(vocab, k=TURN_TOKENS), 2)  # A first request has costs that are not the disk's.
            rows = {"read ahead": first_token(url, turns[args.repeat :])}
            drop_from_page_cache(*files)
            rows["from the disk"] = first_token(url, turns[: args.repeat])
            rows["recomputed"] = first_token(url, turns[: args.repeat], cache_prompt=False)
    for name, (seconds, computed) in rows.items():
        print(
            f"{name:20} {1000 * seconds:8.0f} ms {rows['recomputed'][0] / seconds:6.1f}x {computed:7} tokens computed"
        )


if __name__ == "__main__":
    main()

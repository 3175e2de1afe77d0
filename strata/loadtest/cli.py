"""strata-loadtest: sweeps concurrency and prints a row for each level."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import msgspec
import uvloop

from strata.errors import StrataError
from strata.flags import Parser, number
from strata.loadtest.client import Server, Workload, measure
from strata.loadtest.report import Level, Percentiles

ROW = "{:>7} {:>8} {:>9} {:>9} {:>9} {:>26} {:>26} {:>6}"


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(prog="strata-loadtest", description="Measure the speed of an OpenAI-style server.")
    count, defaults = number(int, 1), Workload()
    add = parser.add_argument
    add("url", help="such as http://127.0.0.1:8080")
    add("--concurrency", type=count, nargs="+", default=[1, 2, 4, 8], help="clients at each level (1 2 4 8)")
    add("--prompt-tokens", type=count, default=defaults.prompt_tokens, help="length of a prompt (%(default)s)")
    add("--max-tokens", type=count, default=defaults.max_tokens, help="length of a reply (%(default)s)")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--rounds", type=count, default=2, help="requests for each client (%(default)s)")
    amount.add_argument("--requests", type=count, help="requests for each level")
    add("--temperature", type=number(float, 0, 100), default=defaults.temperature, help="for sampling (%(default)s)")
    add("--seed", type=int, default=defaults.seed, help="for prompts and sampling (%(default)s)")
    add("--model", help="the model's name (the first that the server lists)")
    add("--api-key", help="sent as a bearer token")
    add("--vocab", type=count, help="prompt ids stay below this (the server's meta.n_vocab, else 1000)")
    add("--no-warm-up", action="store_true", help="leave out the short round before each level")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args(argv)
    if not args.url.startswith(("http://", "https://")):
        parser.error("the URL must start with http:// or https://")
    if args.requests and args.requests < max(args.concurrency):
        parser.error(f"--requests {args.requests} cannot keep {max(args.concurrency)} clients busy")
    return args


def row(level: Level) -> str:
    def rate(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f}"

    def times(ms: Percentiles | None) -> str:
        return "-" if ms is None else f"{ms.p50:.2f}/{ms.p90:.2f}/{ms.p99:.2f}"

    rates = map(rate, (level.output_per_second, level.decode_per_second, level.prompt_per_second))
    delays = map(times, (level.first_token_ms, level.inter_token_ms))
    return ROW.format(level.concurrency, level.requests, *rates, *delays, len(level.errors))


async def sweep(args: argparse.Namespace) -> list[Level]:
    server = Server(args.url, args.model, args.api_key, args.vocab)
    workload = Workload(args.prompt_tokens, args.max_tokens, args.temperature, args.seed)
    print(ROW.format("", "", "output", "decode", "prompt", "first token, ms", "inter-token, ms", "").rstrip())
    print(ROW.format("clients", "requests", *["tokens/s"] * 3, *["p50/p90/p99"] * 2, "errors"), flush=True)
    levels = []
    for concurrency in args.concurrency:
        requests = args.requests or args.rounds * concurrency
        levels.append(await measure(server, workload, concurrency, requests, warm_up=not args.no_warm_up))
        print(row(levels[-1]), flush=True)
        if args.json:  # after each level, so that an interrupted sweep keeps what it measured
            report = {"version": 1, "url": args.url, "workload": workload, "levels": levels}
            args.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    return levels


def main(argv: list[str] | None = None) -> None:
    try:
        levels = uvloop.run(sweep(parse_args(argv)))
    except (StrataError, OSError) as error:
        sys.exit(f"strata-loadtest: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if errors := Counter(error for level in levels for error in level.errors):
        sys.exit("\n".join(f"strata-loadtest: {count} failed: {error}" for error, count in errors.most_common(5)))

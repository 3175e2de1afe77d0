"""strata-server: opens the port, loads the model, and serves until a signal or a fault."""

import argparse
import asyncio
import logging
import os
import re
import signal
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from rich.console import Console

from strata.chat.conversation import Renderer
from strata.chat.template import load_template
from strata.chat.tokenizer import Tokenizer
from strata.errors import StrataError
from strata.flags import Parser, number
from strata.http.app import listen
from strata.http.options import model_defaults
from strata.http.service import Loading, Service, log
from strata.messages import RunnerOptions, Sampling
from strata.runner.process import RunnerProcess
from strata.scheduler.engine import Engine
from strata.weights.hub import resolve
from strata.weights.reader import open_model


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(prog="strata-server", description="Serve a model over OpenAI's HTTP API.", allow_abbrev=False)
    defaults = RunnerOptions(model="")
    add = parser.add_argument
    add("-m", "--model", required=True, help="a GGUF file, or owner/repo[:quant] on Hugging Face")
    add("-a", "--alias", help="the model's name in replies (the file's name)")
    add("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    add("--port", type=number(int, 0, 65535), default=8080, help="0 picks a free one (%(default)s)")
    add("-c", "--ctx-size", type=number(int, 0, 2**30), help="tokens in the KV pool; 0 is the trained size (what fits)")
    add("-np", "--parallel", type=number(int, 1, 1024), default=defaults.slots, help="sequences at once (%(default)s)")
    add("-t", "--threads", type=number(int, 1, 1024), help="CPU threads (one for each physical core)")
    add("-n", "--n-predict", type=number(int, -1), default=-1, help="most tokens in a reply; -1 is no limit (-1)")
    add(
        "-cram",
        "--cache-ram",
        type=number(int, 0, 2**30),
        default=defaults.cache_ram,
        metavar="MIB",
        help="RAM for checkpoints, and for pages evicted from a GPU (%(default)s)",
    )
    add("--device", default=defaults.device, help="auto, cpu, cuda or cuda:N (%(default)s)")
    add("--chat-template-file", type=Path, metavar="FILE", help="a Jinja template to use instead of the model's")
    args = parser.parse_args(argv)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", args.device):
        parser.error(f"argument --device: must be auto, cpu, cuda or cuda:N, not {args.device!r}")
    if args.chat_template_file and not args.chat_template_file.is_file():  # before a long download, not after it
        parser.error(f"argument --chat-template-file: {args.chat_template_file} is not a file")
    return args


def load_text_side(path: Path, template_file: Path | None) -> tuple[Tokenizer, Renderer | None, Sampling]:
    metadata = open_model(path).metadata
    tokenizer = Tokenizer(metadata)
    template = load_template(metadata, tokenizer, template_file)
    return tokenizer, Renderer(template, tokenizer) if template else None, model_defaults(metadata)


async def serve(args: argparse.Namespace) -> None:
    """Runs until it is cancelled, or raises StrataError."""
    started, loading = time.monotonic(), Loading()
    # The runner is closed last, so that open requests hear of a shutdown, not of a lost runner.
    async with AsyncExitStack() as afterwards, listen(loading, args.host, args.port) as url:
        log.info("listening on %s", url)
        path = await asyncio.to_thread(resolve, args.model)
        runner = await RunnerProcess.spawn(
            RunnerOptions(str(path), args.device, args.ctx_size, args.parallel, args.threads, args.cache_ram)
        )
        afterwards.push_async_callback(runner.close)
        tokenizer, renderer, defaults = await asyncio.to_thread(load_text_side, path, args.chat_template_file)
        ready = await runner.ready()
        if ready.vocab > tokenizer.vocab_size:
            raise StrataError(f"{path} has {ready.vocab} outputs, but only {tokenizer.vocab_size} tokens")

        name = args.alias or (Path(args.model).name if Path(args.model).exists() else args.model)
        engine = Engine(runner, ready)
        max_reply = None if args.n_predict == -1 else args.n_predict
        loading.service = Service(name, engine, tokenizer, renderer, defaults, max_reply)
        if renderer is None:
            log.info("the model has no chat template, so chat needs --chat-template-file")
        seconds = time.monotonic() - started
        log.info(
            "ready in %.1f s: %s on %s, context %d, %d slots", seconds, name, ready.device, ready.context, ready.slots
        )
        await engine.run()


async def serve_until_signal(args: argparse.Namespace) -> None:
    serving = asyncio.create_task(serve(args))
    for signum in (signal.SIGINT, signal.SIGTERM):  # a second signal must not cut the clean-up short
        asyncio.get_running_loop().add_signal_handler(signum, lambda: serving.cancelling() or serving.cancel())
    try:
        await serving
    except asyncio.CancelledError:
        log.info("stopped")
        Console(stderr=True).show_cursor()  # a progress bar may have hidden it
        os._exit(0)  # all is closed; a normal exit would wait for a download's thread, which cannot be cancelled


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    try:
        uvloop.run(serve_until_signal(args))
    except StrataError as error:
        sys.exit(f"strata-server: {error}")


if __name__ == "__main__":
    main()

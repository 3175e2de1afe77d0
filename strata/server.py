"""strata-server: opens the port, loads the model, and serves until a signal or a fault."""

import argparse
import asyncio
import os
import signal
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from rich.console import Console

from strata.arguments import chat_defaults, parse_args, runner_options, sampling_defaults
from strata.chat.conversation import Renderer
from strata.chat.pictures import open_pictures
from strata.chat.template import load_template
from strata.chat.tokenizer import Tokenizer
from strata.errors import StrataError
from strata.flags import log_to_stdout
from strata.http.access import Access
from strata.http.app import listen
from strata.http.options import model_defaults
from strata.http.service import Loading, Service, log
from strata.http.site import Site
from strata.messages import Sampling
from strata.runner.process import RunnerProcess
from strata.scheduler.engine import Engine
from strata.weights.hub import find_projector, resolve
from strata.weights.reader import open_model


def load_text_side(path: Path, template_file: Path | None) -> tuple[Tokenizer, Renderer | None, Sampling]:
    metadata = open_model(path).metadata
    tokenizer = Tokenizer(metadata)
    template = load_template(metadata, tokenizer, template_file)
    return tokenizer, Renderer(template, tokenizer) if template else None, model_defaults(metadata)


def find_files(args: argparse.Namespace) -> tuple[Path, Path | None]:
    """The model and its projector, downloaded if need be."""
    path = resolve(args.model)
    if not args.pictures:
        return path, None
    return path, Path(args.projector) if args.projector else find_projector(args.model, path)


async def serve(args: argparse.Namespace) -> None:
    """Runs until it is cancelled, or raises StrataError."""
    started, loading = time.monotonic(), Loading()
    site = Site(Access(args.keys, args.cors_origins), args.ui, args.show_slots)
    # The runner is closed last, so that open requests hear of a shutdown, not of a lost runner.
    async with AsyncExitStack() as afterwards, listen(loading, args.host, args.port, site) as url:
        log.info("listening on %s", url)
        path, projector = await asyncio.to_thread(find_files, args)
        runner = await RunnerProcess.spawn(runner_options(args, path, projector))
        afterwards.push_async_callback(runner.close)
        tokenizer, renderer, defaults = await asyncio.to_thread(load_text_side, path, args.chat_template_file)
        pictures = await asyncio.to_thread(open_pictures, projector, tokenizer) if projector else None
        ready = await runner.ready()
        if ready.vocab > tokenizer.vocab_size:
            raise StrataError(f"{path} has {ready.vocab} outputs, but only {tokenizer.vocab_size} tokens")

        name = args.alias or (Path(args.model).name if Path(args.model).exists() else args.model)
        engine = Engine(runner, ready)
        loading.service = Service(
            name,
            engine,
            tokenizer,
            renderer,
            defaults=sampling_defaults(args, defaults),
            max_reply=None if args.n_predict < 0 else args.n_predict,
            chat=chat_defaults(args),
            ping_seconds=max(0, args.sse_ping_interval),
            cache_prompt=args.cache_prompt,
            seed=args.seed,
            pictures=pictures,
        )
        site.model_path = str(path)
        site.metrics.watch(loading.service, runner.process.pid)
        if projector:
            log.info("pictures are read by %s", projector.name)
        if renderer is None:
            log.info("the model has no chat template, so chat needs --chat-template-file")
        seconds = time.monotonic() - started
        log.info(
            "ready in %.1f s: %s on %s, context %d, %d slots", seconds, name, ready.device, ready.context, ready.slots
        )
        await engine.run()


async def show_plan(args: argparse.Namespace) -> None:
    runner = await RunnerProcess.spawn(runner_options(args, *find_files(args)))
    try:
        await runner.ready()  # it logs its plan on the way
    finally:
        await runner.close()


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
    log_to_stdout()
    args = parse_args(argv)
    try:
        uvloop.run(show_plan(args) if args.plan_only else serve_until_signal(args))
    except StrataError as error:
        sys.exit(f"strata-server: {error}")


if __name__ == "__main__":
    main()

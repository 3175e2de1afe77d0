"""strata-server: opens the port, loads the model, and serves until a signal or a lasting fault."""

import argparse
import asyncio
import gc
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console

from strata.chat.conversation import Renderer
from strata.chat.images import open_images
from strata.chat.prompt.template_source import load_template
from strata.chat.tokenizer.tokenizer import Tokenizer
from strata.errors import RunnerError, StrataError
from strata.http.access import Access
from strata.http.app import listen
from strata.http.connections import raise_file_limit
from strata.http.request_log import PromptLog
from strata.http.sampling_defaults import ModelDefaults, model_defaults
from strata.http.service import Loading, Service, log
from strata.http.site import Site
from strata.messages import DEFAULT_SLOTS
from strata.scheduler.engine import Engine
from strata.server.arguments import chat_defaults, parse_args, runner_options, sampling_defaults
from strata.server.files import fetch_files, fetch_progress, show_plan
from strata.server.pipeline import spawn_runner
from strata.server.progress import PrefillLog
from strata.server.supervisor import ModelFiles, Supervisor
from strata.util.flags import file_log, log_to_stdout
from strata.weights.hub import ModelPaths
from strata.weights.projector import refuse_as_model
from strata.weights.reader import open_model
from strata.weights.scratch import remove_scratch_folders

GPU_STEP_TIMEOUT = 60  # This and the next are the defaults of --step-timeout, in seconds.
CPU_STEP_TIMEOUT = 300
FLUSH_SECONDS = 30
POLL_SECONDS = 0.05


def load_text_side(
    path: Path, template_file: Path | None, template_variables: dict[str, Any] | None = None
) -> tuple[Tokenizer, Renderer | None, ModelDefaults]:
    """Return a model's tokenizer, its chat renderer if it has a template, and its default sampling settings."""
    file = open_model(path)
    refuse_as_model(file)
    metadata = file.metadata
    tokenizer = Tokenizer(metadata)
    template = load_template(metadata, tokenizer, template_file, template_variables)
    renderer = Renderer(template, tokenizer) if template else None
    return tokenizer, renderer, model_defaults(metadata)


def check_text_side(args: argparse.Namespace, paths: ModelPaths) -> None:
    """Raise StrataError if the model's tokenizer or template cannot be used, or its projector lacks its tokens."""
    tokenizer, _, _ = load_text_side(paths.model, args.chat_template_file, args.chat_template_kwargs)
    if paths.projector:
        open_images(paths.projector, tokenizer)


async def drain(site: Site, seconds: float, hurry: asyncio.Event) -> None:
    """Refuse new requests, and wait for the open ones for at most `seconds`, or until `hurry` is set."""
    site.draining = True
    deadline = time.monotonic() + seconds
    if site.open_requests and not hurry.is_set():
        log.info("waiting up to %g s for %d open requests; another signal ends them", seconds, site.open_requests)
    while site.open_requests and not hurry.is_set() and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)


async def flush(engine: Engine) -> None:
    """Give the engine a while to write its prefix cache to disk."""
    with suppress(TimeoutError, RunnerError):
        await asyncio.wait_for(engine.flush(), FLUSH_SECONDS)


async def serve(args: argparse.Namespace, hurry: asyncio.Event) -> None:
    """Serve until this task is cancelled, or raise StrataError. Open requests may finish, until `hurry` is set."""
    started = time.monotonic()
    loading = Loading(slots=args.slots or DEFAULT_SLOTS, progress=fetch_progress)
    site = Site(Access(args.keys, args.cors_origins), args.ui, args.show_slots)
    # The runner is closed last, so that open requests hear of a shutdown, not of a lost runner.
    async with AsyncExitStack() as cleanup, listen(loading, args.host, args.port, site) as url:
        log.info("listening on %s", url)
        paths = await fetch_files(args, partial(check_text_side, args))
        path = paths.model
        projector = paths.projector
        options = runner_options(args, path, projector, paths.mtp)
        files = ModelFiles(options)
        runner = await spawn_runner(options)
        supervisor = Supervisor(options, files, runner)
        cleanup.push_async_callback(supervisor.close)
        loading.progress = supervisor.load_progress
        tokenizer, renderer, defaults = await asyncio.to_thread(
            load_text_side, path, args.chat_template_file, args.chat_template_kwargs
        )
        image_bounds = args.image_min_tokens, args.image_max_tokens
        images = await asyncio.to_thread(open_images, projector, tokenizer, *image_bounds) if projector else None
        ready = await supervisor.ready()
        if ready.vocab > tokenizer.vocab_size:
            raise StrataError(f"{path} has {ready.vocab} outputs, but only {tokenizer.vocab_size} tokens")

        name = args.alias or (Path(args.model).name if Path(args.model).exists() else args.model)
        default_timeout = CPU_STEP_TIMEOUT if ready.device == "cpu" else GPU_STEP_TIMEOUT
        step_timeout = default_timeout if args.step_timeout is None else args.step_timeout
        engine = Engine(runner, ready, step_timeout, args.sleep_idle_seconds)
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
            images=images,
            prompt_log=PromptLog(tokenizer) if args.log_prompts else None,
        )
        site.model_path = str(path)
        site.metrics.watch(loading.service, supervisor.runner_pids)
        if projector:
            log.info("images are read by %s", projector.name)
        if ready.mtp and options.draft_model:
            log.info("drafts come from %s", Path(options.draft_model).name)
        if renderer is None:
            log.info("the model has no chat template, so chat needs --chat-template-file")
        if args.log_prompts:
            log.warning("--log-prompts writes all that clients send, and every reply, to this log")
        if args.sleep_idle_seconds and not args.slot_save_path:
            log.info("without --slot-save-path, conversations are computed again after each sleep")
        gc.freeze()  # A full collection over all that is loaded by now would stall the decoding requests.
        seconds = time.monotonic() - started
        log.info(
            "ready in %.1f s: %s on %s, context %d, %d slots", seconds, name, ready.device, ready.context, ready.slots
        )
        prefill_log = asyncio.create_task(PrefillLog().follow(engine))
        cleanup.callback(prefill_log.cancel)
        running = asyncio.create_task(supervisor.run(engine))
        cleanup.callback(running.cancel)
        cleanup.push_async_callback(flush, engine)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            await drain(site, args.drain_timeout, hurry)
            raise


async def serve_until_signal(args: argparse.Namespace) -> None:
    """Serve until a signal comes. SIGTERM lets open requests finish, and SIGINT or a second signal does not."""
    hurry = asyncio.Event()
    serving = asyncio.create_task(serve(args, hurry))

    def stop(signum: int) -> None:
        if signum == signal.SIGINT or serving.cancelling():
            hurry.set()
        # A second signal must not cut the clean-up short.
        if not serving.cancelling():
            serving.cancel()

    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop, signum)
    try:
        await serving
    except asyncio.CancelledError:
        log.info("stopped")
        Console(stderr=True).show_cursor()  # A progress bar may have hidden it.
        remove_scratch_folders()
        os._exit(0)  # All is closed. A normal exit would wait for a download's thread, which cannot be cancelled.


def main(argv: list[str] | None = None) -> None:
    log_to_stdout()
    args = parse_args(argv)
    raise_file_limit()
    try:
        uvloop.run(show_plan(args) if args.plan_only else serve_until_signal(args))
    except StrataError as error:
        file_log.error("%s", error)
        sys.exit(f"strata-server: {error}")

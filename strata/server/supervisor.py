"""Keeps a runner process alive for as long as the engine needs one."""

import asyncio
import logging
import time
from pathlib import Path

from strata.errors import RunnerError, StrataError
from strata.messages import LoadProgress, Ready, RunnerOptions
from strata.scheduler.engine import Engine, WakeError
from strata.server.pipeline import Pipeline, spawn_runner
from strata.server.process import RunnerProcess
from strata.server.progress import log_load
from strata.weights.reader import shard_paths

log = logging.getLogger(__name__)

# These many seconds pass before each try to restart, since a dead process's memory may take a while to come back.
RESTART_DELAYS = (0, 1, 5)
EXIT_SECONDS = 1  # A runner that has failed has this long to exit by itself.


class ModelFiles:
    """The files that the server's tokenizer, template and image sizes come from, as they were at its start."""

    def __init__(self, options: RunnerOptions) -> None:
        paths = shard_paths(Path(options.model))
        if options.projector:
            paths.append(Path(options.projector))
        self._versions = {path: self._version(path) for path in paths}

    def check_unchanged(self) -> None:
        """Raise StrataError if a file has changed, since a new runner might then use another vocabulary."""
        for path, version in self._versions.items():
            if self._version(path) not in (version, None):
                raise StrataError(f"{path} has changed since the server started: start the server again to use it")

    @staticmethod
    def _version(path: Path) -> tuple[int, int] | None:
        """Return a file's size and time, or None if it cannot be found, which the runner will report."""
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


class Supervisor:
    """Owns the runner, or all stages of a layer split. It replaces them if one fails, and keeps none during sleep."""

    def __init__(self, options: RunnerOptions, files: ModelFiles, runner: RunnerProcess | Pipeline) -> None:
        self.options = options
        self.files = files
        self.runner = runner
        self._loading = True

    def load_progress(self) -> LoadProgress | None:
        """Return how far the runner has come, if it is loading the model."""
        return self.runner.load_progress if self._loading else None

    def runner_pids(self) -> list[int | None]:
        """Return each stage's process id, or None if it has ended."""
        return self.runner.pids()

    async def ready(self) -> Ready:
        """Wait for the runner to load the model, and log its progress meanwhile."""
        self._loading = True
        logging_task = asyncio.create_task(log_load(lambda: self.runner.load_progress))
        try:
            ready = await self.runner.ready()
        finally:
            logging_task.cancel()
            self._loading = False
        self.files.check_unchanged()  # A file may have been replaced while the runner was starting.
        return ready

    async def run(self, engine: Engine) -> None:
        """Run the engine through failures and sleeps, until no new runner will start after a failure."""
        while True:
            try:
                await engine.run()
            except RunnerError as error:
                log.error("%s; starting another", error)
                await self._restart(engine)
            else:
                await self._sleep(engine)

    async def close(self) -> None:
        await self.runner.close()

    async def _start_runner(self, engine: Engine) -> None:
        """Start a new runner, and hand it to the engine. The last one must have been closed."""
        self.files.check_unchanged()
        self.runner = await spawn_runner(self.options)
        engine.resume(self.runner, await self.ready())

    async def _restart(self, engine: Engine) -> None:
        began = time.monotonic()
        for delay in RESTART_DELAYS:
            await self.runner.close(EXIT_SECONDS)
            await asyncio.sleep(delay)
            try:
                await self._start_runner(engine)
                break
            except RunnerError as error:
                if delay == RESTART_DELAYS[-1]:
                    raise
                log.error("%s; trying again", error)
        requests = engine.waiting + engine.running
        log.info("ready again in %.1f s, with %d requests to go on with", time.monotonic() - began, requests)

    async def _sleep(self, engine: Engine) -> None:
        """End the runner, and return once a request has woken the model.

        A request that comes while the runner is ending waits for that, since the next runner needs its memory.
        """
        await self.runner.close()
        log.info("asleep after %g s without a request: the model's memory is free", engine.sleep_after)
        while engine.asleep:
            await engine.wait_for_work()
            await self._try_to_wake(engine)

    async def _try_to_wake(self, engine: Engine) -> None:
        """Load the model, or tell the waiting requests why that failed.

        The load goes on if their clients leave, since a client that has timed out is about to try again.
        """
        log.info("waking for a request")
        began = time.monotonic()
        try:
            await self._start_runner(engine)
        except StrataError as error:
            engine.fail_wake(WakeError(f"The model was asleep, and could not be loaded again: {error}."))
            if not isinstance(error, RunnerError):  # A file has changed, so no later try would succeed.
                raise
            await self.runner.close()
            log.error("still asleep, until the next request: %s", error)
        else:
            log.info("awake in %.1f s, context %d", time.monotonic() - began, engine.ready.context)

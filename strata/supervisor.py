"""Keeps a runner process alive for the engine."""

import asyncio
import logging
import time

from strata.errors import RunnerError
from strata.messages import RunnerOptions
from strata.runner.process import RunnerProcess
from strata.scheduler.engine import Engine

log = logging.getLogger(__name__)

PAUSES = (0, 1, 5)  # seconds before each try to start again: a dead process's memory may take a while to come back
LAST_WORDS_SECONDS = 1


class Supervisor:
    def __init__(self, options: RunnerOptions, runner: RunnerProcess) -> None:
        self.options, self.runner = options, runner

    async def run(self, engine: Engine) -> None:
        """Until no new runner will start."""
        while True:
            try:
                await engine.run()
            except RunnerError as error:
                log.error("%s; starting another", error)
            began = time.monotonic()
            await self._restart(engine)
            log.info("ready again in %.1f s, with %d requests to go on with", time.monotonic() - began, engine.waiting)

    async def close(self) -> None:
        await self.runner.close()

    async def _restart(self, engine: Engine) -> None:
        for pause in PAUSES:
            await self.runner.close(LAST_WORDS_SECONDS)
            await asyncio.sleep(pause)
            self.runner = await RunnerProcess.spawn(self.options)
            try:
                return engine.resume(self.runner, await self.runner.ready())
            except RunnerError as error:
                if pause == PAUSES[-1]:
                    raise
                log.error("%s; trying again", error)

"""The scheduler as a task on the event loop."""

import asyncio
from typing import Protocol

from strata.errors import RunnerError
from strata.messages import Ready, Result, Step
from strata.scheduler.request import Generation, Request
from strata.scheduler.scheduler import Scheduler

STEPS_IN_FLIGHT = 2  # so that the device never waits for Python


class Link(Protocol):
    def send(self, step: Step) -> None: ...

    async def result(self) -> Result: ...


class Engine:
    def __init__(self, link: Link, ready: Ready) -> None:
        self.link, self.ready, self.scheduler = link, ready, Scheduler(ready)
        self.error: RunnerError | None = None
        self.expert_hit_rate: float | None = None

    @property
    def waiting(self) -> int:
        return sum(sequence.generation.finish is None for sequence in self.scheduler.waiting)

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    def submit(self, request: Request) -> Generation:
        generation = Generation(request)
        if self.error:
            generation.end("cancelled", self.error)
        else:
            self.scheduler.add(generation)
            asyncio.get_running_loop().call_soon(self._send_steps)  # lets a request's other choices join the step
        return generation

    async def run(self) -> None:
        """Until the runner is gone."""
        try:
            while True:
                result = await self.link.result()
                self.expert_hit_rate = result.expert_hit_rate
                self.scheduler.complete(result)
                self._send_steps()
        except RunnerError as error:
            self.error = error
            for sequence in (*self.scheduler.running, *self.scheduler.waiting):
                sequence.generation.end("cancelled", error)
            raise

    def _send_steps(self) -> None:
        while (
            not self.error and len(self.scheduler.in_flight) < STEPS_IN_FLIGHT and (step := self.scheduler.schedule())
        ):
            self.link.send(step)

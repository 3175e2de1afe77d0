"""When requests are sent: by clients that each wait for their last reply, or at random times."""

import asyncio
import math
import random
from collections import deque
from contextlib import suppress
from time import perf_counter

from msgspec import Struct
from msgspec.structs import replace

from strata.loadtest.client import Client, Server, connect
from strata.loadtest.report import Level, Trace, summarise
from strata.loadtest.workloads import Ask, Conversation, Workload

WARM_UP_TOKENS = 8


class Load(Struct, frozen=True):
    """It has a concurrency or a rate. No request starts once either limit is reached."""

    concurrency: int | None = None
    rate: float | None = None  # requests a second
    requests: float = math.inf
    seconds: float = math.inf


class Run:
    def __init__(self, client: Client, workload: Workload, load: Load) -> None:
        self.traces: list[Trace] = []  # open requests too
        self._client, self._workload, self._load = client, workload, load
        self._traffic = client.traffic(workload)
        self._idle: deque[tuple[Conversation, Ask]] = deque()

    async def warm_up(self) -> None:
        """Its errors are dropped: a lasting fault shows again in the measured requests."""
        short = replace(self._workload, max_tokens=min(self._workload.max_tokens, WARM_UP_TOKENS), side_share=0)
        clients = self._load.concurrency or 1
        await Run(self._client, short, Load(clients, requests=clients)).play()

    async def play(self) -> list[Trace]:
        load, began = self._load, perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(load.concurrency or 0):
                tasks.create_task(self._keep_asking(began + load.seconds))
            rng, due, count = random.Random(self._workload.seed), 0.0, 0
            while load.rate and count < load.requests and due < load.seconds:
                await asyncio.sleep(began + due - perf_counter())
                tasks.create_task(self._ask(began + due))
                due, count = due + rng.expovariate(load.rate), count + 1
        return self.traces

    async def _keep_asking(self, deadline: float) -> None:
        while not self.traces or (len(self.traces) < self._load.requests and perf_counter() < deadline):
            await self._ask()

    async def _ask(self, due: float = math.inf) -> None:
        """Goes on with a conversation that awaits no reply, or starts one. A late request is timed from `due`."""
        if self._idle:
            conversation, ask = self._idle.popleft()
        else:
            ask = next(conversation := self._traffic.conversation())
        self.traces.append(trace := Trace(sent=min(due, perf_counter())))
        await self._client.send(ask, trace)
        with suppress(StopIteration):
            self._idle.append((conversation, conversation.send(trace)))
        trace.text, trace.reasoning = [], []


async def measure(server: Server, workload: Workload, concurrency: int, requests: int, warm_up: bool = True) -> Level:
    """Sends `requests` requests from `concurrency` clients, each starting its next when its last has ended."""
    async with connect(server) as client:
        run = Run(client, workload, Load(concurrency, requests=requests))
        if warm_up:
            await run.warm_up()
        return summarise(concurrency, await run.play())

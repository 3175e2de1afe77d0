import asyncio
import statistics
from itertools import pairwise

import pytest
from msgspec.structs import replace

from strata.loadtest import Server, Workload, client, loops, measure
from strata.loadtest.cli import allow_many_streams
from strata.loadtest.loops import Load, Run
from strata.loadtest.report import Percentiles
from strata.messages import Token
from tests.http.scripted import scripted_api, until
from tests.loadtest.fake import event, serving

CHAT = Workload(10, 5, form="messages")


async def play(url, workload, load):
    async with client.connect(Server(url)) as connected:
        return await Run(connected, workload, load).play()


class Clock:
    """It moves only when it is told to, so a busy machine changes no figure."""

    def __init__(self):
        self.now, self.read = 100.0, asyncio.Event()

    def __call__(self):
        self.read.set()
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (client, loops):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


async def test_the_figures_of_a_server_with_known_times(clock):
    async def before_token(body, index, write):
        if index == 0:
            clock.read.clear()
            await write(event({"role": "assistant", "content": ""}) + b": keep-alive\n\n" + event({}))
        await clock.read.wait()  # the client has noted what came before
        clock.read.clear()
        clock.now += [0.5, 0.125, 0.125, 0.25, 1][index]

    async with serving() as fake:
        fake.before_token = before_token
        level = await measure(Server(fake.url), CHAT, 1, 3, warm_up=False)
    assert (level.seconds, level.requests_per_second, level.output_per_second) == (6, 0.5, 2.5)
    assert (level.prompt_per_second, level.decode_per_second) == (10 / 0.5, 4 / 1.5)
    assert level.first_token_ms == Percentiles(500, 500, 500)
    assert level.inter_token_ms == Percentiles(125, 1000, 1000)
    assert (level.longest_gap_ms, level.within_targets) == (1000, 0)


async def test_a_closed_loop_starts_nothing_after_its_time(clock):
    async def before_token(body, index, write):
        clock.now += 1

    async with serving() as fake:
        fake.before_token = before_token
        assert len(await play(fake.url, CHAT, Load(1, seconds=12))) == 3  # at 0, 5 and 10


async def test_arrivals_are_poisson_and_wait_for_no_reply(clock):
    clock.now, everyone = 0.0, asyncio.Event()

    async def before_token(body, index, write):
        clock.now = 1e6  # the client is late for all the rest, so each is timed from when it was due
        if fake.open == 400:
            everyone.set()
        await everyone.wait()

    async with serving() as fake, asyncio.timeout(60):
        fake.before_token = before_token
        traces = await play(fake.url, replace(CHAT, max_tokens=1), Load(rate=2, requests=400))
        waits = [b.sent - a.sent for a, b in pairwise(traces)]
    assert (len(traces), fake.most_open) == (400, 400)
    assert statistics.mean(waits) == pytest.approx(0.5, rel=0.15)
    assert statistics.stdev(waits) == pytest.approx(0.5, rel=0.2)  # an exponential's equals its mean


async def test_arrivals_end_with_their_time():
    async with serving() as fake:
        traces = await play(fake.url, CHAT, Load(rate=1000, seconds=0.1))
    assert 70 < len(traces) < 130 and traces[-1].sent - traces[0].sent < 0.102


async def test_no_connection_is_used_twice():
    async with serving() as fake:
        await play(fake.url, CHAT, Load(1, requests=3))
    assert len(fake.connections) == 3


async def test_a_thousand_streams_are_open_at_once():
    allow_many_streams()
    async with scripted_api() as api:
        api.engine.writes()
        run = asyncio.create_task(measure(Server(api.url), Workload(4, 2), 1000, 1000, warm_up=False))
        await until(lambda: len(api.engine.generations) == 1000)
        assert not any(generation.finish for generation in api.engine.generations)
        for generation in api.engine.generations:
            generation.push(Token(97))
            generation.end("length")
        level = await run
    assert (level.errors, level.output_tokens) == ([], 1000)

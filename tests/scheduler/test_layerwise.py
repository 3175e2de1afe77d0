"""Which prompts run layerwise, and how other requests fare beside them. Sizes are the real ones divided by 64."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

from strata.messages import CHUNK_PADDING_ROWS, Layerwise
from strata.scheduler import engine, sharing
from strata.scheduler.request import Request
from tests.http.scripted import until
from tests.scheduler.simulator import NoRepeats, Simulation, expected_reply, image, reply
from tests.scheduler.test_scheduler import KINDS, text

CHUNK, MOST, SEGMENTS = 64, 256, 10
SEGMENT_SECONDS, DECODE_SECONDS = 0.06, 0.005

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def simulation_with(kind):
    def make(page_limit=1000, most=MOST, **more):
        offer = Layerwise(most, SEGMENTS, room=[(MOST + 8 * CHUNK_PADDING_ROWS, page_limit)])
        options = {"pages": 1000, "slots": 4, "max_rows": CHUNK, "min_chunk_rows": CHUNK, **KINDS[kind], **more}
        simulation = Simulation(layerwise=offer, **options)
        simulation.device.cost = lambda step: SEGMENT_SECONDS if step.segment else DECODE_SECONDS
        return simulation

    return make


def prefills(simulation):
    """The rows of each layerwise prefill."""
    begun = [step.segment.chunks for step in simulation.steps if step.segment and step.segment.chunks]
    return [sum(span.count for chunk in chunks for span in chunk.spans) for chunks in begun]


def tick_until(simulation, done):
    while not done():
        assert simulation.tick()


def is_right(generation):
    return reply(generation) == expected_reply(generation.request)


def test_a_long_prompt_takes_few_prefills_and_only_the_last_seeds_the_slots(simulation_with):
    simulation = simulation_with()
    (generation,) = simulation.run(Request(text(2 * MOST + 1), 3, marks=(30, 300)))
    assert prefills(simulation) == [MOST, MOST] and is_right(generation)
    assert [step.segment.seeds for step in simulation.steps if step.segment] == [False] * (2 * SEGMENTS - 1) + [True]
    assert simulation.run(Request(text(300) + text(9, 1), 1))[0].cached >= 300


def test_what_fits_one_chunk_is_left_to_an_ordinary_step(simulation_with):
    simulation = simulation_with()
    simulation.run(Request(text(CHUNK), 1))
    assert not prefills(simulation)


def test_prompts_that_arrive_together_share_a_prefill(simulation_with):
    simulation = simulation_with()
    generations = simulation.run(*(Request(text(51, seed), 3) for seed in range(3)))
    assert prefills(simulation) == [150] and all(map(is_right, generations))


def test_the_text_around_an_image_runs_layerwise(simulation_with):
    simulation = simulation_with(image_tokens=24, image_stages=1)
    (generation,) = simulation.run(Request(text(400), 3, images=((200, image(1, 3, 4)),)))
    assert prefills(simulation)[0] == 200 and len(prefills(simulation)) == 2 and is_right(generation)


@pytest.mark.parametrize("length", [CHUNK // 2, 8 * MOST + CHUNK // 2])
def test_a_stream_never_waits_for_two_segments_and_gets_its_share(simulation_with, length):
    simulation = simulation_with()
    stream = simulation.submit(Request(text(3, 1), 900))
    tick_until(simulation, lambda: stream.length > 5)
    simulation.steps.clear()
    document = simulation.submit(Request(text(length), 1))
    tick_until(simulation, lambda: document.finish)
    assert not stream.finish and is_right(document)
    assert not any(first.segment and second.segment for first, second in itertools.pairwise(simulation.steps))
    assert max(span.count for step in simulation.steps for span in step.spans) < CHUNK // 4
    decoding = sum(DECODE_SECONDS for step in simulation.steps if not step.segment)
    assert 1 / 5 < decoding / sum(map(simulation.device.cost, simulation.steps)) < 1 / 3


def test_a_question_is_answered_between_two_layers_of_a_document(simulation_with):
    simulation = simulation_with()
    document = simulation.submit(Request(text(MOST), 1))
    simulation.tick()
    question = simulation.submit(Request(text(10, 1), 1))
    tick_until(simulation, lambda: question.finish)
    assert not document.processed and is_right(question)


def test_a_cancelled_prompt_is_abandoned_and_keeps_its_earlier_prefills(simulation_with):
    simulation, prompt = simulation_with(), text(3 * MOST)
    cancelled = simulation.submit(Request(prompt, 1, marks=(MOST,)))
    tick_until(simulation, lambda: len(prefills(simulation)) == 2 and cancelled.processed)
    cancelled.cancel()
    sent = len(simulation.steps)
    simulation.run()
    assert [step.abandons for step in simulation.steps[sent:]] == [True]
    (again,) = simulation.run(Request(prompt, 3))
    assert again.cached == MOST and is_right(again)


def test_kv_that_needs_the_buffers_vram_interrupts_the_prefill(simulation_with):
    simulation = simulation_with(page_limit=100, base_pages=100)
    first = simulation.submit(Request(text(MOST), 3))
    simulation.tick()
    (second,) = simulation.run(Request(text(1000, 1), 3))
    assert sum(step.abandons for step in simulation.steps) == 1 and is_right(first) and is_right(second)


def test_a_prompt_that_comes_meanwhile_waits_for_the_prefix_that_it_shares(simulation_with, monkeypatch):
    monkeypatch.setattr(sharing, "MIN_SHARED_TOKENS", 12)
    simulation = simulation_with()
    simulation.submit(Request(text(MOST), 1, marks=(100, 200)))
    simulation.tick()
    assert simulation.run(Request([*text(100), *text(30, 5)], 1))[0].cached >= 100


def test_a_question_does_not_wait_for_a_short_prefix_that_it_shares(simulation_with, monkeypatch):
    monkeypatch.setattr(sharing, "MIN_SHARED_TOKENS", 2)
    simulation = simulation_with()
    document = simulation.submit(Request(text(MOST), 1, marks=(10,)))
    simulation.tick()
    question = simulation.submit(Request([*text(10), *text(4, 7)], 1))
    tick_until(simulation, lambda: question.finish)
    assert not document.processed and is_right(question)


def read_beside_clients(simulation, document_tokens, clients, client_tokens):
    """Each client sends its next prompt when the last has ended. Return how many end before the document does."""
    seeds = itertools.count(1)

    def submit():
        return simulation.submit(Request(text(client_tokens, next(seeds)), 1))

    open_requests = [submit() for _ in range(clients)]
    document, served = simulation.submit(Request(text(document_tokens), 1)), 0
    while not document.finish and served < 100:
        simulation.tick()
        served += sum(bool(each.finish) for each in open_requests)
        open_requests = [submit() if each.finish else each for each in open_requests]
    return served


def test_shorter_prompts_do_not_starve_a_document_where_a_prefill_has_few_chunks(simulation_with):
    simulation = simulation_with(most=2 * CHUNK, slots=8)
    assert read_beside_clients(simulation, 8 * CHUNK, clients=5, client_tokens=100) < 30


def test_other_prompts_get_no_more_time_than_the_prefill_that_they_interrupt(simulation_with):
    simulation = simulation_with()
    simulation.device.cost = lambda step: SEGMENT_SECONDS if step.segment else 4 * SEGMENT_SECONDS
    read_beside_clients(simulation, MOST, clients=2, client_tokens=10)
    segments = [index for index, step in enumerate(simulation.steps) if step.segment]
    assert 1 <= segments[-1] - segments[0] + 1 - SEGMENTS <= 3


def test_with_few_checkpoints_the_latest_are_kept(simulation_with):
    simulation = simulation_with(checkpoints=2)
    simulation.run(Request(text(250), 1, marks=(20, 40, 230)))
    assert simulation.run(Request(text(235) + text(9, 1), 1))[0].cached >= 230


def test_a_stream_that_needs_a_page_does_not_wait_for_the_end_of_a_shared_prefill(simulation_with):
    simulation = simulation_with(pages=68)
    stream = simulation.submit(Request(text(3, 9), 60))
    tick_until(simulation, lambda: stream.length)
    documents = simulation.run(*(Request(text(128, seed), 1) for seed in (1, 2)))
    last_decode = max(index for index, step in enumerate(simulation.steps) if any(not s.tokens for s in step.spans))
    assert not any(a.segment and b.segment for a, b in itertools.pairwise(simulation.steps[:last_decode]))
    assert any(step.abandons for step in simulation.steps) and all(map(is_right, [stream, *documents]))


async def test_a_stream_whose_masks_are_slow_still_gets_its_share(simulation_with, monkeypatch):
    """A mask outlasts a decode step, but not a segment."""
    monkeypatch.setattr(engine, "OWED_MASK_SECONDS", 60)
    monkeypatch.setattr(engine, "TICK_SECONDS", 60)
    simulation, queue, steps = simulation_with(), asyncio.Queue(), []

    class SlowMasks(NoRepeats):
        def advance(self, taken, drafts):
            time.sleep(0.003)
            return super().advance(taken, drafts)

    async def result():
        steps.append(await queue.get())
        if steps[-1].segment:
            await asyncio.gather(*running.masking)
        return simulation.device.run(steps[-1])

    running = engine.Engine(SimpleNamespace(send=queue.put_nowait, result=result), simulation.ready)
    task = asyncio.create_task(running.run())
    stream = running.submit(Request(text(3, 1), 900, constraint=SlowMasks()))
    await until(lambda: stream.length)
    document = running.submit(Request(text(2 * MOST + 1), 1))
    await until(lambda: document.finish)
    task.cancel()
    segments = [index for index, step in enumerate(steps) if step.segment]
    between = segments[-1] - segments[0] + 1 - len(segments)
    assert between * DECODE_SECONDS > len(segments) * SEGMENT_SECONDS / 6

"""The `auto` depth against fixed depths, in simulated time."""

import random
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

from strata.messages import MAX_DRAFTS, MAX_MATCH, Outcome, Sampling, Token
from strata.scheduler.request import Request
from tests.scheduler.simulator import Device, Simulation

# In plain steps, by the drafts in each window, the making of them included.
COSTS = {"resident": {0: 1, 1: 1.25, 3: 1.55, 7: 2.3}, "misses": {0: 1, 1: 1.75, 2: 2.4, 3: 3, 7: 5}}
MTP_PASS = 0.1  # of those, for each draft that a block makes
NOISE, REPLY = 0.1, 200


class Guesser(Device):
    """Keeps no pages, which makes it quick. Every token is 0, and a wrong draft 1, as all are for a seed of 1."""

    copying = False  # lookup is then always right, beside an MTP block too
    idle = 0  # plain steps between two steps

    def run(self, step):
        return replace(super().run(step), idle_seconds=0.01 * self.idle)

    def span(self, span):
        slot = self.slots[span.seq_slot]
        accepted = [*slot.get("drafts", [])[: span.num_drafts], 1].index(1)
        found = self.copying or (not self.ready.mtp and self.random.random() < 0.9)
        count = span.num_lookahead or self.ready.max_drafts * found
        accuracy = 0 if slot["admission"].sampling.seed else self.accuracy
        if self.copying and not span.num_lookahead:
            accuracy = 1
        slot["drafts"] = [int(self.random.random() >= accuracy) for _ in range(count)]
        return Outcome([Token(0)] * (1 + accepted), slot["drafts"], MAX_MATCH * found)


class Timed(Simulation):
    """A depth of None is `auto`."""

    extra_per_pass = 0  # This is on top of COSTS.

    def __init__(self, source, streams, costs, depth=None, seed=0):
        drafts = MAX_DRAFTS if depth is None else depth
        flags = {
            "max_drafts": drafts,
            "always_draft": depth is not None,
            "max_decode_rows": 32 if depth is None else 64,
        }
        super().__init__(page_tokens=64, slots=8, max_rows=512, mtp=source == "mtp", prompts_alone=True, **flags)
        self.device = Guesser(self.ready)
        self.streams, self.costs, self.clock, self.random = streams, COSTS[costs], 0.0, random.Random(seed)
        self.device.cost, self.device.random, self.replies = self.cost, random.Random(seed + 1), []

    def check(self):
        """Slow, and test_scheduler.py does it."""

    def cost(self, step):
        drafts = sum(span.num_drafts for span in step.spans) / len(step.spans)
        cost = float(np.interp(drafts, list(self.costs), list(self.costs.values())))
        if self.ready.mtp:
            passes = max(span.num_lookahead for span in step.spans)
            cost += MTP_PASS * (passes - drafts) + self.extra_per_pass * passes
        self.clock += 0 if step.spans[0].start == 0 else cost + self.device.idle  # prompts are not timed
        return 0.01 * cost * self.random.gauss(1, NOISE)

    def time(self, accuracy, tokens):
        """Plain steps for each of a stream's next so many tokens. A reply that ends is followed by another."""
        self.device.accuracy, began, count = accuracy, self.clock, 0
        while count < tokens * self.streams:
            self.replies = [each for each in self.replies if each.finish is None]
            while len(self.replies) < self.streams:
                self.replies.append(self.submit(Request([1, 2], REPLY)))
            self.tick()
            for each in self.replies:
                count, each._unread = count + len(each._unread), []
        return (self.clock - began) * self.streams / count


@cache
def fixed(source, streams, costs, depth, accuracy, tokens):
    return Timed(source, streams, costs, depth).time(accuracy, tokens)


def plain(streams, tokens):
    return fixed("lookup", streams, "resident", 0, 0, tokens)


def everywhere(test):
    for name, values in {"source": ["mtp", "lookup"], "streams": [1, 8], "costs": COSTS}.items():
        test = pytest.mark.parametrize(name, values)(test)
    return test


@everywhere
def test_drafts_that_always_miss_cost_under_3_percent_from_the_first_reply_on(source, streams, costs):
    auto = Timed(source, streams, costs)
    assert auto.time(0, REPLY) < 1.03 * plain(streams, REPLY)
    assert auto.time(0, 3 * REPLY) < 1.03 * plain(streams, 3 * REPLY)


@pytest.mark.parametrize(("costs", "accuracy"), [("resident", 0.25), ("misses", 0.7)])
@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("source", ["mtp", "lookup"])
def test_drafts_that_nearly_pay_cost_under_3_percent(source, streams, costs, accuracy):
    tokens = 2400 // streams + REPLY
    assert Timed(source, streams, costs).time(accuracy, tokens) < 1.03 * plain(streams, tokens)


@pytest.mark.parametrize(("costs", "accuracy"), [("resident", 0.7), ("resident", 0.95), ("misses", 0.97)])
@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("source", ["mtp", "lookup"])
def test_drafts_that_hit_come_near_the_best_fixed_depth(source, streams, costs, accuracy):
    """Among those that `auto` may take: it keeps a step to 32 rows."""
    depths, tokens = ([1, 2, 3, 5, 7], 6 * REPLY) if streams == 1 else ([1, 2, 3], 2 * REPLY)
    best = min(fixed(source, streams, costs, depth, accuracy, tokens) for depth in depths)
    auto = Timed(source, streams, costs)
    auto.time(accuracy, REPLY)
    assert auto.time(accuracy, tokens) < min(1.1 * best, 0.95 * plain(streams, tokens))


@everywhere
def test_the_depth_follows_acceptance_down_and_up_again(source, streams, costs):
    auto, best = Timed(source, streams, costs), fixed(source, streams, costs, 3, 1, REPLY)
    for accuracy, limit in 2 * [(1, 1.15 * best), (0, 1.03 * plain(streams, REPLY))]:
        auto.time(accuracy, REPLY)
        assert auto.time(accuracy, REPLY) < limit


@pytest.mark.parametrize("source", ["mtp", "lookup"])
def test_windows_that_become_cheap_are_tried_again(source):
    """As when the experts that a text needs have reached the GPU."""
    auto = Timed(source, 1, "misses")
    auto.time(0.95, 2 * REPLY)
    assert auto.time(0.6, 2 * REPLY) > 0.97
    auto.costs = COSTS["resident"]
    auto.time(0.6, 10 * REPLY)
    assert auto.time(0.6, 4 * REPLY) < 0.85


@pytest.mark.parametrize("source", ["mtp", "lookup"])
def test_drafts_pay_sooner_where_the_device_waits_between_steps(source):
    """As it does for a grammar's masks. By the steps' own time, these drafts would lose."""
    auto = Timed(source, 1, "misses")
    auto.device.idle = 2
    auto.time(0.7, REPLY)
    assert auto.time(0.7, 4 * REPLY) < 0.85 * 3


@pytest.mark.parametrize("accuracy", [0.8, 1])
def test_a_costly_block_does_not_hold_lookup_back(accuracy):
    both = Timed("mtp", 1, "resident")
    both.extra_per_pass = 0.6
    both.time(accuracy, 2 * REPLY)
    both.device.copying = True
    full_depth = (COSTS["resident"][7] - 7 * MTP_PASS) / 8
    assert both.time(accuracy, 2 * REPLY) < 1.25 * full_depth


def test_only_the_streams_whose_drafts_hit_get_any():
    auto = Timed("mtp", 4, "resident")
    auto.device.accuracy = 0.9
    replies = auto.run(*(Request([1, 2], REPLY, Sampling(seed=seed)) for seed in (1, 0, 1, 0)))
    assert all(each.drafts_accepted > REPLY / 3 for each in replies[1::2])
    assert all(each.drafted < REPLY / 10 for each in replies[::2])


@pytest.mark.parametrize("depth", [None, 3])
@pytest.mark.parametrize("accuracy", [0, 0.7])
@pytest.mark.parametrize("streams", [1, 8])
def test_lookup_takes_over_from_the_block_while_a_passage_is_copied(streams, accuracy, depth):
    both, lookup = Timed("mtp", streams, "resident", depth), Timed("lookup", streams, "resident", depth)
    lookup.device.copying = True
    lookup.time(0, REPLY)
    copying_time = lookup.time(0, REPLY)
    both.time(accuracy, REPLY)
    block_time = both.time(accuracy, 2 * REPLY)
    for _ in range(2):
        both.device.copying = True
        assert both.time(accuracy, REPLY) < min(1.05 * copying_time, 0.8 * block_time)
        both.device.copying = False
        assert both.time(accuracy, 2 * REPLY) < 1.1 * block_time

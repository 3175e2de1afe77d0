"""Placement against a model of the GPU's slots, which believes only the tables that it is given."""

import math
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

from strata.experts.division import PoolDivision
from strata.experts.placement import DEFAULT_SCORING, Placement, Scoring
from strata.kernels.mailbox import ELSEWHERE, LATER, UPLOAD

LAYERS = [(16, 0), (12, 1), (16, 0), (24, 0), (12, 1)]


def placement_of(layers, slots, half_life=None, ring=None):
    """All experts are in RAM. A `half_life` replaces the mixture. With a `ring` for each pool, placement is frozen."""
    frozen = [count - each for count, each in zip(slots, ring or slots, strict=True)]
    pools = [PoolDivision(count, 0, 0, own) for count, own in zip(slots, frozen, strict=True)]
    scoring = DEFAULT_SCORING if half_life is None else Scoring(half_life, recent_weight=1, learning_rate=0)
    return Placement(layers, pools, scoring, frozen=ring is not None)


def fill(placement, counts=None):
    placement.restart(counts)
    return [placement.fill_vram(layer) for layer in range(len(placement.layers))]


class Model:
    def __init__(self, pools, half_life, ring=None):
        self.placement, self.half_life, self.ring = placement_of(LAYERS, pools, half_life, ring), half_life, ring
        self.slots = [[None] * count for count in pools]
        self.fixed = [count - each for count, each in zip(pools, ring or pools, strict=True)]
        self.scores, self.counts = ([np.zeros(count) for count, _ in LAYERS] for _ in range(2))
        self.totals, self.streamed, self.guessed = Counter(), set(), set()
        for layer, table in enumerate(fill(self.placement)):
            for expert in np.flatnonzero(table >= 0):
                assert table[expert] & UPLOAD and self.pool(layer)[table[expert] ^ UPLOAD] is None
                self.pool(layer)[table[expert] ^ UPLOAD] = layer, expert

    def pool(self, layer):
        return self.slots[LAYERS[layer][1]]

    def victims(self, layer, spared):
        """The score in each slot that may be taken."""
        return {
            slot: -1 if holder is None else self.scores[holder[0]][holder[1]]
            for slot, holder in enumerate(self.pool(layer))
            if holder not in spared and slot >= self.fixed[LAYERS[layer][1]]
        }

    def apply(self, layer, table, spared):
        uploads, victims = np.flatnonzero(table >= UPLOAD).tolist(), self.victims(layer, spared)
        taken = [victims.pop(table[expert] ^ UPLOAD) for expert in uploads]
        assert max(taken, default=-1) <= min(victims.values(), default=math.inf) + 1e-9
        for expert in uploads:
            assert (layer, expert) not in self.pool(layer)
            self.pool(layer)[table[expert] ^ UPLOAD] = layer, expert
        for expert in np.flatnonzero(table >= 0):
            assert self.pool(layer)[table[expert] & ~UPLOAD] == (layer, expert)
        return uploads

    def route(self, layer, ids, predicted):
        slots, prefetch_slots = self.placement.route(layer, ids, predicted)
        rows = np.bincount(ids[ids >= 0], minlength=len(slots))
        tokens = (ids >= 0).any(1).sum()
        worth = 1 if tokens <= self.half_life else self.half_life / tokens
        self.scores[layer] = self.scores[layer] * 0.5 ** (tokens / self.half_life) + worth * rows
        self.counts[layer] += rows
        used = {(layer, expert) for expert in np.flatnonzero(rows)}
        usable = self.pool(layer)[: self.fixed[LAYERS[layer][1]] if self.ring else None]
        hits = [expert for _, expert in used & set(usable)]
        misses = [expert for _, expert in used - set(usable)]
        room, share = len(self.victims(layer, used)), self.placement.upload_share
        uploads = self.apply(layer, slots, used)
        assert set(np.flatnonzero(slots != ELSEWHERE)) == {*hits, *uploads} and set(uploads) <= set(misses)
        due = 0 if self.ring else share * len(misses)
        assert min(room, math.floor(due)) <= len(uploads) <= math.ceil(due)
        ranked = sorted(misses, key=lambda expert: (-rows[expert], -self.scores[layer][expert], expert))
        assert sorted(ranked[: len(uploads)]) == uploads
        self.totals.update(routes=rows.sum(), hits=rows[hits].sum(), computed=rows[slots < 0].sum())
        self.totals.update(uploads=len(uploads), prefetches_used=len(used & self.guessed))

        self.guessed = set()
        if predicted is None or self.ring:
            assert (prefetch_slots == ELSEWHERE).all()
            return
        guessed = [(layer + 1, expert) for expert in dict.fromkeys(predicted.T.flat) if expert >= 0]
        wanted, spared = [each for each in guessed if each not in self.pool(layer + 1)], {*used, *guessed}
        wanted = wanted[: min(self.placement.prefetch, len(self.victims(layer + 1, spared)))]
        self.guessed = {(layer + 1, expert) for expert in self.apply(layer + 1, prefetch_slots, spared)}
        assert self.guessed == set(wanted) and (prefetch_slots >= 0).sum() == len(wanted)
        self.totals.update(prefetched=len(wanted))

    def stream(self, layer, first, last, routed):
        slots, needed = (
            self.placement.stream(layer, first, last, routed),
            [each for each in range(first, last) if routed[each]],
        )
        wanted = {(layer, each) for each in range(first, last)}
        assert (slots[needed] >= 0).all() and (np.delete(slots, needed) == LATER).all()
        self.totals.update(streamed=len(self.apply(layer, slots, wanted | self.streamed)))
        self.streamed, self.guessed = wanted, set()


def choose(rng, popularity, rows, used):
    return np.argsort(-np.log(popularity) - rng.gumbel(size=(rows, len(popularity))))[:, :used]


@pytest.mark.parametrize("half_life", [1, 20, math.inf])
@pytest.mark.parametrize(
    ("pools", "ring"),
    [([20, 8], None), ([0, 1], None), ([4, 3], None), ([99, 23], None), ([20, 8], [8, 4]), ([99, 6], [2, 6])],
)
def test_random_traffic(pools, ring, half_life):
    rng, model = np.random.default_rng(0), Model(pools, half_life, ring)

    def choices(layer, rows):
        ids = choose(rng, 1 / np.arange(1, LAYERS[layer][0] + 1), rows, 3)
        ids[rng.random(rows) < 0.1] = ids[rng.random(ids.shape) < 0.1] = -1
        return ids

    for _ in range(80):
        model.placement.upload_share, model.placement.prefetch = rng.choice([0, 0.3, 0.5, 1]), int(rng.integers(4))
        rows, streaming = rng.integers(1, 5), rng.random() < 0.2
        for layer, (count, pool) in enumerate(LAYERS):
            if not streaming:
                predicting = layer + 1 < len(LAYERS) and rng.random() < 0.7
                model.route(layer, choices(layer, rows), choices(layer + 1, rows) if predicting else None)
            elif step := (ring or pools)[pool] // 2:
                for first in range(0, count, step):
                    model.stream(layer, first, min(first + step, count), rng.random(count) < 0.8)
    assert Counter(asdict(model.placement.statistics())) == model.totals
    assert all(map(np.array_equal, model.placement.counts(), model.counts))


def placed(tables):
    return [np.flatnonzero(table >= 0).tolist() for table in tables]


def test_fill_takes_the_best_of_a_profile_or_spreads_evenly_and_forgets_the_past():
    placement, counts = placement_of([(4, 0), (4, 0), (2, 1)], [4, 5]), [[9, 0, 7, 8], [1, 2, 30, 3], [0, 0]]
    assert placed(fill(placement, [np.array(each) for each in counts])) == [[0, 2, 3], [2], [0, 1]]
    assert [each.tolist() for each in placement.counts()] == counts
    placement.route(0, np.array([[1]]))
    assert placed(fill(placement)) == [[0, 1], [0, 1], [0, 1]]
    assert placement.statistics().routes == 0 and not np.concatenate(placement.counts()).any()


@pytest.mark.parametrize(("tokens", "survivor"), [(40, 0), (100, 2)])
def test_a_profile_is_worth_one_half_life(tokens, survivor):
    """Experts 0 and 1 start at 100, and the traffic for 2 and 3 overtakes them after 76 tokens."""
    placement = placement_of([(6, 0)], [4], half_life=100)
    fill(placement, [np.array([10**9, 10**9, 1, 1, 0, 0])])
    placement.upload_share = 1
    for _ in range(tokens):
        placement.route(0, np.array([[2, 3]]))
    placement.route(0, np.array([[4, 5]]))
    assert 0 <= placement.route(0, np.array([[survivor]]))[0][survivor] < UPLOAD


def test_a_prompt_does_not_evict_the_favourites_of_the_layers_ahead():
    placement = placement_of([(8, 0), (8, 0)], [3])
    placement.upload_share = 1
    for _ in range(100):
        placement.route(1, np.array([[7]]))
    for rare in 1, 2, 3:  # each has more routes than the favourite ever had
        placement.route(0, np.array([[0]] * 3896 + [[rare]] * 200))
    assert 0 <= placement.route(1, np.array([[7]]))[0][7] < UPLOAD


@pytest.mark.parametrize(("rows", "prefetch", "uploads"), [(127, 0, 0), (128, 0, 1), (1024, 0, 8), (1024, 2, 10)])
def test_a_long_step_uploads_more_of_the_next_layer_early(rows, prefetch, uploads):
    placement, ids = placement_of([(16, 0), (16, 0)], [32]), np.arange(4 * rows).reshape(4, rows).T % 16
    placement.prefetch = prefetch
    assert (placement.route(0, ids, ids)[1] >= UPLOAD).sum() == uploads


@pytest.mark.parametrize(
    ("rows", "experts", "uploads"), [(8, 64, 0), (128, 200, 6), (128, 256, 8), (128, 31, 2), (1024, 256, 16)]
)
def test_a_turn_uploads_early_for_as_long_as_the_gpu_reads_its_experts(rows, experts, uploads):
    placement = placement_of([(256, 0), (256, 0)], [512])
    ids = np.arange(8 * rows).reshape(rows, 8) % experts
    assert (placement.route(0, ids, ids)[1] >= UPLOAD).sum() == uploads
    placement.route(1, ids)
    assert placement.statistics().prefetches_used == uploads
    assert placement.counts()[1].tolist() == np.bincount(ids.ravel(), minlength=256).tolist()


@pytest.mark.parametrize("misses", [1, 2, 7])
@pytest.mark.parametrize("share", [0.05, 0.35, 0.9])
def test_the_share_of_uploads_holds_in_the_long_run(share, misses):
    placement = placement_of([(70, 0)], [7])
    placement.upload_share = share
    for call in range(400):
        placement.route(0, np.arange(misses)[None] + 7 * (call % 10))
    totals = placement.statistics()
    assert totals.uploads > 0 and abs(totals.uploads - share * (totals.uploads + totals.computed)) < 5


def test_the_share_is_repaid_where_it_unbalances_least():
    """An upload takes as long as 5/3 experts on the CPU, so it shortens a call of two misses, but not a call of one."""
    placement, fresh, uploads = placement_of([(800, 0)], [800]), iter(range(800)), Counter()
    placement.upload_share = 3 / 8
    for misses in [1, 1, 2, 2, 2] * 100:
        slots, _ = placement.route(0, np.array([[next(fresh) for _ in range(misses)]]))
        uploads[misses] += (slots >= UPLOAD).sum()
    assert uploads == {1: 0, 2: 300}


def settled_uploads(placement, rows, misses, upload_cost):
    """Their mean, once the placement has met a link that takes `upload_cost` times as long as the CPU for an expert."""
    counts = []
    for call in range(300):
        ids = np.arange(misses).reshape(rows, -1) + 40 * (call % 10)
        counts.append(uploads := (placement.route(0, ids)[0] >= UPLOAD).sum())
        placement.rebalance(bool(misses - uploads > uploads * upload_cost))
    return np.mean(counts[100:])


def test_each_size_of_step_finds_the_share_at_which_both_sides_finish_together():
    placement = placement_of([(400, 0)], [40])
    placement.upload_share = 0.5
    assert settled_uploads(placement, 8, 40, 3) == pytest.approx(20, abs=0.1)
    placement.balancing = True
    assert settled_uploads(placement, 8, 40, 3) == pytest.approx(10, abs=1)
    assert settled_uploads(placement, 1, 40, 0.25) == pytest.approx(32, abs=1)
    assert abs((placement.route(0, np.arange(40).reshape(8, 5))[0] >= UPLOAD).sum() - 10) <= 2
    assert settled_uploads(placement, 1, 40, 1000) == pytest.approx(4, abs=0.5)  # slots still follow the routing


@pytest.mark.parametrize("half_life", [None, 64, math.inf])
def test_hits_come_near_the_best_static_cache(half_life):
    rng, placement = np.random.default_rng(0), placement_of([(64, 0)] * 4, [80], half_life)
    traffic = [choose(rng, rng.permutation(np.arange(1.0, 65) ** -skew), 1500, 4) for skew in (0.7, 1, 1.2, 1.5)]
    fill(placement)
    placement.upload_share = 0.4
    for token in range(1500):
        for layer, ids in enumerate(traffic):
            placement.route(layer, ids[token])
    best = np.sort(np.concatenate([np.bincount(ids.ravel()) for ids in traffic]))[-80:].sum()
    assert placement.statistics().hits > 0.95 * best


def hit_rate_on(traffic, half_life):
    """`traffic` is (tokens, layers, top_k). Also returns the weight that was learned."""
    placement = placement_of([(64, 0)] * traffic.shape[1], [20 * traffic.shape[1]], half_life)
    fill(placement)
    placement.upload_share = 0.4
    for token in traffic:
        for layer, ids in enumerate(token):
            placement.route(layer, ids)
    return placement.statistics().hits / traffic.size, placement.recent_weight


@pytest.mark.parametrize(("topic_tokens", "weights"), [(50, (0.6, 1)), (2000, (0, 0.2))])
def test_the_mixture_learns_whether_routing_drifts_and_does_as_well_as_the_better_half_life(topic_tokens, weights):
    rng, popularity = np.random.default_rng(0), 1 / np.arange(1, 65)

    def layer():
        topics = [choose(rng, rng.permutation(popularity), topic_tokens, 4) for _ in range(2000 // topic_tokens)]
        return np.concatenate(topics)

    traffic = np.stack([layer() for _ in range(4)], 1)
    mixed, weight = hit_rate_on(traffic, None)
    worse, better = sorted(hit_rate_on(traffic, half_life)[0] for half_life in (16, 1024))
    assert weights[0] < weight < weights[1]
    assert mixed > better - (better - worse) / 4


def test_a_tiny_half_life_is_lru_however_long_it_runs():
    rng, placement, recent = np.random.default_rng(0), placement_of([(12, 0)], [5], 1e-9), []
    placement.upload_share = 1
    for expert in rng.integers(0, 12, 3000).tolist():
        assert (placement.route(0, np.array([[expert]]))[0][expert] < UPLOAD) == (expert in recent)
        recent = [*(each for each in recent if each != expert), expert][-5:]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: p.route(2, np.array([[0]])), "no layer 2"),
        (lambda p: p.route(-1, np.array([[0]])), "no layer -1"),
        (lambda p: p.route(0, np.array([[1, 8]])), "layer 0 has no expert 8"),
        (lambda p: p.route(0, np.array([[1]]), np.array([[-2]])), "layer 1 has no expert -2"),
        (lambda p: p.stream(0, 4, 9), "no experts 4 to 9"),
        (lambda p: p.stream(0, 2, 7), "too few slots"),
        (lambda p: p.restart([np.ones(8)]), "counts"),
        (lambda p: p.restart([np.ones(8), -np.ones(8)]), "counts"),
        (lambda p: setattr(p, "upload_share", math.nan), "from 0 to 1"),
        (lambda p: placement_of([(8, 1)], [4]), "no pool 1"),
        (lambda p: placement_of([(8, 0)], [4], ring=[5]), "ring of 5"),
        (lambda p: placement_of([(8, 0)], [4], half_life=0), "half-life"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, cause):
    placement = placement_of([(8, 0), (8, 0)], [4])
    fill(placement)
    with pytest.raises(ValueError, match=cause):
        call(placement)
    assert not any(asdict(placement.statistics()).values())
    assert placement.route(0, np.arange(4)[None])[0][:4].tolist() == [0, 1, ELSEWHERE, ELSEWHERE]

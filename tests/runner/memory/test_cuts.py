"""Where a layer split cuts the model, and how its stages share RAM."""

import logging
import random
import re
import subprocess
import sys
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from strata.errors import StrataError
from strata.experts.division import Divider
from strata.experts.pools import ExpertPool, SlotLayout
from strata.messages import RunnerOptions, StageOptions
from strata.models import load_model
from strata.runner import build, split
from strata.runner.memory.cuts import BlockCost, cut_by_memory, cut_by_shares
from strata.runner.memory.plan import GIB, Needs, Ram, Vram, join_plans, make_plan
from strata.runner.weightless import Weightless
from strata.weights.reader import open_model
from tests.driver import NO_PROFILE
from tests.runner.memory.test_plan import LONG, MIB, card, options, plan_for, ram
from tests.stages import chain, on_all


def sizes(cuts):
    return [len(blocks) for blocks in cuts]


@pytest.mark.parametrize(
    ("shares", "expected"),
    [([1, 1], [20, 20]), ([3, 1], [30, 10]), ([24, 12, 12], [20, 10, 10]), ([1e-9, 1, 1e-9], [1, 38, 1])],
)
def test_shares_divide_the_layers(shares, expected):
    assert sizes(cut_by_shares(40, shares)) == expected


def test_there_must_be_a_layer_for_each_device():
    for cut in (lambda: cut_by_shares(2, [1, 1, 1]), lambda: cut_by_memory([BlockCost(1)] * 2, [9, 9, 9])):
        with pytest.raises(StrataError, match="2 layers, too few for 3 devices"):
            cut()


@pytest.mark.parametrize("block", [BlockCost(10), BlockCost(1, 1, np.zeros(9)), BlockCost(1, 1, np.zeros(200))])
def test_equal_layers_follow_the_memory_of_the_cards(block):
    """The model is dense, or its experts fit, or they do not."""
    assert sizes(cut_by_memory([block] * 30, [400, 200])) == [20, 10]
    assert sizes(cut_by_memory([block] * 30, [100, 300, 200])) == [5, 15, 10]


def test_layers_that_spread_their_routes_get_more_memory():
    spread = BlockCost(0, 1, np.ones(100))
    narrow = BlockCost(0, 1, np.array([1.0] * 10 + [0] * 90))
    assert sizes(cut_by_memory([spread] * 10 + [narrow] * 10, [500, 500])) in ([5, 15], [6, 14])


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_that_fit_have_more_hits(seed):
    rng = random.Random(seed)
    routes = [np.array([rng.random() ** 4 for _ in range(12)]) for _ in range(8)]
    blocks = [BlockCost(rng.randint(1, 6), 1, each / each.sum()) for each in routes]
    rooms = [rng.randint(18, 40) for _ in range(3)]

    def hit_rate(cuts):
        hits = 0
        for own, room in zip(cuts, rooms, strict=True):
            slots = room - sum(blocks[index].fixed for index in own)
            if slots < 0:
                return -1
            hits += sum(sorted((share for index in own for share in blocks[index].routes), reverse=True)[:slots])
        return hits / len(blocks)

    others = ([range(*pair) for pair in pairwise([0, *cuts, 8])] for cuts in combinations(range(1, 8), 2))
    assert hit_rate(cut_by_memory(blocks, rooms)) > max(map(hit_rate, others)) - 0.002


def part_of(needs, layers):
    """So many of the 40 layers."""
    layout = SlotLayout([(1024, 2048)])
    experts = Divider([ExpertPool(list(range(layers)), layout, layout, [256] * layers)], False)
    return replace(needs, page=needs.page * layers // 40, seq_slot=needs.seq_slot * layers // 40, experts=experts)


def joined(flags, stages, ram_gib):
    alone = [(make_plan(flags, needs, vram, ram(ram_gib), vram is not None), needs) for needs, vram in stages]
    on_gpu = stages[0][1] is not None
    return join_plans(alone, flags, ram(ram_gib), on_gpu, on_gpu)


@pytest.mark.parametrize("flags", [{}, {"context": 5000}, {"min_context": 400_000}], ids=str)
@pytest.mark.parametrize("ram_gib", [64, 26.5, 16])
def test_stages_on_the_cpu_take_what_one_runner_would(ram_gib, flags):
    whole = plan_for(options(**flags), LONG, None, ram_gib)
    plans = joined(options(**flags), [(part_of(LONG, layers), None) for layers in (10, 30)], ram_gib)
    assert {(plan.pages, plan.checkpoints) for plan in plans} == {(whole.pages, whole.checkpoints)}
    assert sum(plan.experts.ram for plan in plans) == pytest.approx(whole.experts.ram, abs=2)


@pytest.mark.parametrize("seed", range(40))
def test_stages_agree_on_their_pools_and_stay_within_ram(seed):
    rng = random.Random(seed)
    first = rng.randint(2, 38)
    stages = [(part_of(LONG, layers), card(rng.uniform(7, 24))) for layers in (first, 40 - first)]
    ram_gib = rng.uniform(6, 30)
    plans = joined(options(), stages, ram_gib)
    assert len({(plan.pages, plan.checkpoints, plan.host_pages) for plan in plans}) == 1
    assert all(plan.base_pages is None or plan.base_pages < plan.pages for plan in plans)
    cache = plans[0].checkpoints * 64 * MIB + plans[0].host_pages * MIB
    assert sum(plan.experts.ram for plan in plans) + cache <= ram(ram_gib).room + MIB
    # No stage reads from the file while another has RAM for duplicates.
    spare = [
        p.experts.ram - n.experts.ram_to_spare_the_file(p.experts.vram) for p, (n, _) in zip(plans, stages, strict=True)
    ]
    assert not any(plan.experts.file for plan in plans) or max(spare) <= 0


def test_stages_that_fit_ram_only_one_at_a_time_are_refused():
    needs = Needs(page=MIB, seq_slot=0, experts=part_of(LONG, 20).experts, trained_context=4096)
    assert make_plan(options(ram=4.5), needs, card(8), ram(4.5), True)
    with pytest.raises(StrataError, match=r"2\.00 for the fewest experts"):
        joined(options(ram=4.5), [(needs, card(8))] * 2, 4.5)


def without_weights(model, folder):
    path = folder / f"{model}.gguf"
    synth = Path(__file__).parents[3] / "bench" / "synth.py"
    subprocess.run([sys.executable, synth, model, path, "--empty"], check=True, capture_output=True)
    return path


class Card(Weightless):
    """It stands in for a card with 48 GB, and for its VramMeter."""

    has_vram = True
    budget = 47 * GIB
    runtime = GIB

    def require_room(self, dense):
        self.dense = dense

    def measure(self, working_bytes, max_rows, graph_bytes):
        return Vram(self.budget, self.runtime, self.dense, buffers=3 * GIB), max_rows


def pretend_card_and_ram(monkeypatch, ram_gib):
    monkeypatch.setattr(build, "_open_meter", lambda *_: Card())
    monkeypatch.setattr(build, "_graph_bytes", lambda _: 0)
    monkeypatch.setattr(build, "measure_ram", lambda *_: Ram(int(ram_gib * GIB), taken=5 * GIB, reserve=2 * GIB))


def test_two_large_cards_and_ram_hold_all_of_deepseek(tmp_path, monkeypatch, caplog):
    path = without_weights("deepseek4", tmp_path)
    pretend_card_and_ram(monkeypatch, 120)
    flags = {"model": str(path), "plan_only": True, **NO_PROFILE}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    caplog.set_level(logging.INFO, "strata")
    alone, _ = build.plan_memory(build.load(RunnerOptions(**flags), Card()))
    assert "--device all" in caplog.text

    def plan(stage):
        stages = StageOptions("cuda:0"), StageOptions("cuda:1")
        return build.plan_memory(build.load(RunnerOptions(**flags, stages=stages, stage=stage), Card(), peers[stage]))

    peers = chain(2)
    caplog.clear()
    (first, ready), (second, _) = on_all(peers, plan)
    assert first.experts.file == second.experts.file == 0 and ready.context == 262144
    assert first.experts.vram + second.experts.vram > 2 * alone.experts.vram
    assert ready.stages[0].num_layers in (21, 22) and caplog.text.count("plan, within") == 2


def test_without_np_gemmas_windows_leave_a_24_gb_card_room_for_kv(tmp_path, monkeypatch):
    path = without_weights("gemma4-31b", tmp_path)
    pretend_card_and_ram(monkeypatch, 30)
    monkeypatch.setattr(Card, "measure", lambda card, _, rows, graphs: (Vram(card.budget, GIB, card.dense, GIB), rows))

    def ready_on(vram, **flags):
        monkeypatch.setattr(Card, "budget", int(vram * GIB))
        return build.plan_memory(build.load(RunnerOptions(str(path), plan_only=True, **flags), Card()))[1]

    ready = ready_on(23.5)
    assert ready.slots == 2 and ready.context >= 32768
    assert ready_on(47).slots == 8 and ready_on(23.5, slots=4).slots == 4
    with pytest.raises(StrataError, match="the state of 8 sequences"):
        ready_on(23.5, slots=8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StrataError, match=r"the state of 8 sequences.*--device all"):
        ready_on(23.5, slots=8)


def test_a_stage_that_does_not_fit_its_card_suggests_ts(tmp_path, monkeypatch):
    path = without_weights("gemma4-31b", tmp_path)
    pretend_card_and_ram(monkeypatch, 30)
    monkeypatch.setattr(Card, "budget", 12 * GIB)
    peers = chain(2)

    def refusal(stage):
        stages = StageOptions("cuda:0"), StageOptions("cuda:1")
        options = RunnerOptions(str(path), plan_only=True, slots=8, stages=stages, stage=stage)
        with pytest.raises(StrataError) as refused:
            build.plan_memory(build.load(options, Card(), peers[stage]))
        return str(refused.value)

    for message in on_all(peers, refusal):
        assert "the state of 8 sequences" in message and message.endswith("-ts gives this card fewer layers")


@pytest.mark.parametrize("flags", [{"context": 0}, {"min_context": 262144}])
def test_the_cuts_go_by_the_context_however_it_is_asked_for(tmp_path, flags):
    path = without_weights("gemma4-31b", tmp_path)
    file = open_model(path)
    whole = load_model(file, Weightless())

    def cuts(**flags):
        options = RunnerOptions(str(path), slots=2, **flags)
        return split._choose_cuts(options, file, whole, [int(29.5 * GIB), int(9.5 * GIB)])

    assert cuts(**flags) == cuts(context=262144) != cuts()


def test_the_log_names_the_ram_that_spares_the_file(tmp_path, monkeypatch, caplog):
    options = RunnerOptions(str(without_weights("deepseek4", tmp_path)), plan_only=True, **NO_PROFILE)
    caplog.set_level(logging.INFO, "strata")

    def in_file(gib):
        pretend_card_and_ram(monkeypatch, gib)
        return build.plan_memory(build.load(options, Card()))[0].experts.file

    assert in_file(64)
    more = float(re.search(r"([\d.]+) GiB more of RAM would avoid it. A smaller file or more VRAM", caplog.text)[1])
    assert in_file(64 + more - 0.1) and not in_file(64 + more)

import random
from dataclasses import replace

import pytest

from strata.errors import StrataError
from strata.experts.division import Divider
from strata.experts.pools import ExpertPool, SlotLayout
from strata.experts.store import ExpertPlan
from strata.messages import RunnerOptions
from strata.runner.memory.plan import GIB, Needs, Plan, Ram, Vram, expert_regions, make_plan, max_context, missing_ram
from strata.runner.memory.report import describe

MIB = 1 << 20


def experts(frozen=False):
    """20 GiB, in 40 layers of 256 experts of 2 MiB."""
    layout = SlotLayout([(1024, 2048)])
    return Divider([ExpertPool(list(range(40)), layout, layout, [256] * 40)], frozen)


NEEDS = Needs(page=MIB, seq_slot=64 * MIB, experts=experts(), trained_context=4096)
LONG = replace(NEEDS, trained_context=1 << 20)


def options(**changes):
    return RunnerOptions("x.gguf", **{"slots": 8, "cache_ram": 1024, **changes})


def card(gib):
    """With 4.5 GiB taken before pages and experts."""
    return Vram(int(gib * GIB), runtime=GIB, dense=2 * GIB, buffers=GIB)


def ram(gib):
    """With 3 GiB taken before the plan."""
    return Ram(int(gib * GIB), taken=2 * GIB, reserve=GIB)


def plan_for(options, needs, vram, ram_gib=64):
    return make_plan(options, needs, vram, ram(ram_gib), has_vram=vram is not None)


@pytest.mark.parametrize(("context", "pages"), [(None, 512), (0, 64), (65, 2), (100_000, 1563)])
def test_the_pool_on_the_cpu_follows_the_flag(context, pages):
    assert plan_for(options(context=context), NEEDS, None) == Plan(pages, 16, experts=ExpertPlan(ram=20 * GIB))


@pytest.mark.parametrize(("gib", "pages"), [(64, 4096), (26.5, 1536), (12, 512)])
def test_on_the_cpu_the_default_context_takes_half_of_what_the_experts_leave(gib, pages):
    assert plan_for(options(), LONG, None, gib).pages == pages


@pytest.mark.parametrize(
    ("gib", "changes", "pages", "share"),
    [
        (80, {}, 4096, None),
        (26, {}, 1536, None),
        (12, {"context": 8192}, 128, 7.375 / 20),
        (12, {"context": 64 * 2560, "deterministic": True}, 2560, 5 / 20),
        (12, {"expert_share": 0.0}, 4096, 0),
    ],
)
def test_vram_goes_to_experts_before_a_large_pool(gib, changes, pages, share):
    in_vram = ExpertPlan(20 * GIB) if share is None else ExpertPlan(round(share * 20 * GIB), 20 * GIB, offloaded=True)
    assert plan_for(options(**changes), NEEDS, card(gib)) == Plan(pages, 12, 256, in_vram)


@pytest.mark.parametrize(
    ("gib", "context", "base_pages", "pages", "expert_mib"),
    [
        (12, None, 128, 4096, 7552),
        (12, 64 * 2560, 128, 2560, 7552),
        (8, None, 128, 128 + 2592, 3456),  # Three quarters of the slots can be lent.
        (5, None, 128, 128 + 288, 384),
        (12, 1000, None, 16, 7664),
    ],
)
def test_a_long_context_costs_no_expert_slot_until_it_is_used(gib, context, base_pages, pages, expert_mib):
    plan = plan_for(options(context=context), LONG, card(gib))
    assert (plan.base_pages, plan.pages, plan.experts.vram) == (base_pages, pages, expert_mib * MIB)


@pytest.mark.parametrize(
    ("gib", "changes", "shared"),
    [(12, {}, True), (80, {}, False), (12, {"deterministic": True}, False), (12, {"expert_share": 0.3}, False)],
)
def test_offloaded_experts_get_the_workspace_too_and_nothing_else_counts_on_it(gib, changes, shared):
    vram, flags = replace(card(gib), workspace=700 * MIB), options(**changes)
    plan = plan_for(flags, LONG, vram, 18)
    assert plan == replace(plan_for(flags, LONG, card(gib), 18), workspace=700 * MIB if shared else 0)
    assert ("0.68 GiB of the buffers hold experts" in describe(plan, flags, LONG, vram, ram(18))) == shared


def test_a_short_trained_context_borrows_too():
    in_vram = ExpertPlan(7552 * MIB, 20 * GIB, offloaded=True)
    assert plan_for(options(), NEEDS, card(12)) == Plan(512, 12, 256, in_vram, base_pages=128)


def test_the_base_grows_a_little_to_reach_the_default_context():
    """Of 5,376 MiB, a base of 256 pages and three quarters of the rest make 4,096."""
    plan = plan_for(options(), LONG, card(9.75))
    assert plan.pages == 4096 and 250 <= plan.base_pages <= 256


def test_a_context_that_lending_cannot_reach_gets_a_larger_base():
    """Of 3.5 GiB, the experts must keep a quarter of their share beside 3.25 GiB of KV. So they get 1 GiB."""
    plan = plan_for(options(context=64 * 3328), LONG, card(8))
    assert plan.pages == 3328 and plan.experts.vram == pytest.approx(GIB, abs=8 * MIB)


@pytest.mark.parametrize(
    ("gib", "ram_mib", "file_mib", "checkpoints"),
    [
        (24, 20480, 0, 12),
        (22, 18432, 0, 12),
        # VRAM has 7,552 MiB, an eighth of it duplicates, so 13,872 MiB spare the file. The rest is shared.
        (18, 14616, 0, 8),
        (10, 6656, 7216, 6),
    ],
)
def test_ram_holds_what_vram_does_not_and_the_cache_shrinks_first(gib, ram_mib, file_mib, checkpoints):
    plan = plan_for(options(), NEEDS, card(12), gib)
    assert (plan.experts.ram, plan.experts.file, plan.checkpoints) == (ram_mib * MIB, file_mib * MIB, checkpoints)


@pytest.mark.parametrize("seed", range(200))
def test_any_plan_stays_within_both_budgets_and_has_a_home_for_every_expert_and_page(seed):
    rng = random.Random(seed)
    frozen, vram, ram_gib = rng.random() < 0.2, rng.choice([None, card(rng.uniform(5, 30))]), rng.uniform(4, 30)
    flags = options(context=rng.choice([None, None, 1000, 100_000]), deterministic=frozen, ram=ram_gib)
    needs = replace(LONG, experts=experts(frozen))
    try:
        plan = plan_for(flags, needs, vram, ram_gib)
    except StrataError as error:
        assert "cannot hold" in str(error) and (ram_gib < 7 or vram.budget < 6.1 * GIB)
        return
    own_pages = plan.base_pages or plan.pages
    in_ram = plan.experts.ram + plan.checkpoints * 64 * MIB + plan.host_pages * MIB
    if vram:
        assert 4.5 * GIB + own_pages * MIB + plan.experts.vram <= vram.budget
        regions = expert_regions(needs.experts, plan.experts.vram)
        assert plan.pages - own_pages <= sum(region.lendable_pages(MIB) for region in regions)
    else:
        in_ram += plan.pages * MIB + 512 * MIB
    assert 3 * GIB + in_ram <= ram_gib * GIB
    assert plan.experts.vram + plan.experts.ram + plan.experts.file >= 20 * GIB
    assert plan.pages * 64 >= (flags.context or 1)


@pytest.mark.parametrize(
    ("gib", "changes", "cause"),
    [
        (4, {}, r"4\.00 GiB of VRAM .* 2\.00 for dense weights.* 0\.50 for the state of 8 sequences.* -np"),
        (6, {"context": 262144}, r"4\.00 for 262144 tokens of KV: lower -c"),
        (12, {"expert_share": 0.5}, r"10\.00 for expert slots.* --expert-share"),
    ],
)
def test_what_cannot_fit_is_refused_with_numbers_and_flags(gib, changes, cause):
    with pytest.raises(StrataError, match=cause):
        plan_for(options(**changes), NEEDS, card(gib))


def test_too_little_ram_is_refused_with_numbers_and_flags():
    with pytest.raises(
        StrataError, match=r"3\.50 GiB of RAM cannot hold 2\.00 for the server.* 1\.00 for the fewest.*--ram"
    ):
        plan_for(options(ram=3.5), NEEDS, card(12), 3.5)
    assert plan_for(options(), NEEDS, card(12), 3.5).experts.ram == GIB  # Without the flag, the reserve gives way.


def test_room_for_encoding_images_comes_out_of_the_experts():
    needs = replace(NEEDS, images=GIB)
    assert (plan := plan_for(options(), needs, card(12))).experts.vram == 6.375 * GIB
    assert "1.00 GiB  encoding images" in describe(plan, options(), needs, card(12), ram(64))


def printed(needs, ram_gib):
    return describe(plan_for(options(), needs, card(12), ram_gib), options(), needs, card(12), ram(ram_gib))


def total(text, tier):
    return sum(float(line.split()[1]) for line in text.splitlines() if line.split()[0] == tier)


def test_the_printed_plan_adds_up_to_the_budget():
    text = printed(NEEDS, 64)
    assert total(text, "VRAM") == 12 and "file" not in text
    assert "7.38 GiB  experts, 37%" in text and "RAM    20.00 GiB  experts" in text


@pytest.mark.parametrize("vram", [None, card(12)])
@pytest.mark.parametrize("gib", [6, 10, 15])
def test_the_ram_that_is_said_to_be_missing_is_the_least_that_spares_the_file(vram, gib):
    def plans_for(ram):
        return [make_plan(options(), LONG, vram, ram, has_vram=vram is not None)]

    more = missing_ram(plans_for, ram(gib)) / GIB
    assert plan_for(options(), LONG, vram, gib + more + 0.001).experts.file == 0
    assert plan_for(options(), LONG, vram, gib + more - 0.101).experts.file > 0


@pytest.mark.parametrize("gib", [24.3, 24.5, 24.7])
def test_on_the_cpu_the_default_context_sends_no_expert_to_the_file_that_its_base_would_not(gib):
    needs = replace(LONG, page=MIB // 4)
    assert plan_for(options(context=32768), needs, None, gib).experts.file == 0
    assert plan_for(options(), needs, None, gib).experts.file == 0


def test_the_printed_plan_says_what_is_read_from_the_file():
    text = printed(LONG, 10)
    assert total(text, "VRAM") == 12 and total(text, "RAM") == pytest.approx(10, abs=0.02)
    assert "file    7.05 GiB  experts, 35%" in text
    assert "KV grows to 262144 tokens by borrowing up to 3.88 GiB" in text


@pytest.mark.parametrize(
    ("changes", "needs", "pages"),
    [
        ({"min_context": 4096}, LONG, 128 + 2592),  # The plan's own choice is larger.
        ({"min_context": 64 * 3328}, LONG, 3328),
        ({"min_context": 64 * 3328, "context": 1000}, LONG, 16),
        ({"min_context": 64 * 3328}, NEEDS, 512),  # The model is trained for less.
    ],
)
def test_the_chosen_context_is_at_least_what_fit_ctx_asks(changes, needs, pages):
    assert plan_for(options(**changes), needs, card(8)).pages == pages


def test_fit_ctx_may_pass_the_largest_default_but_not_the_memory():
    flags = options(min_context=300_001)
    assert plan_for(flags, LONG, card(80)).pages * 64 == max_context(flags, LONG.trained_context) == 300_032
    with pytest.raises(StrataError, match=r"--fit-ctx asks for -c 300001, but 8\.00 GiB of VRAM cannot hold"):
        plan_for(flags, LONG, card(8))

from dataclasses import replace

import pytest

from strata.errors import StrataError
from strata.messages import RunnerOptions
from strata.runner.plan import GIB, Needs, Plan, Vram, describe, make_plan

MIB = 1 << 20
NEEDS = Needs(page=MIB, slot=64 * MIB, experts=20 * GIB, trained_context=4096)


def options(**changes):
    return RunnerOptions("x.gguf", **{"slots": 8, "cache_ram": 1024, **changes})


def card(gib):
    """With 4.5 GiB taken before pages and experts."""
    return Vram(int(gib * GIB), runtime=GIB, dense=2 * GIB, buffers=GIB)


@pytest.mark.parametrize(("context", "pages"), [(None, 512), (0, 64), (65, 2), (100_000, 1563)])
def test_the_pool_on_the_cpu_follows_the_flag(context, pages):
    assert make_plan(options(context=context), NEEDS, None) == Plan(pages, checkpoints=16)


@pytest.mark.parametrize(
    ("gib", "changes", "pages", "share"),
    [
        (80, {}, 4096, None),
        (26, {}, 1536, None),
        (12, {}, 512, 7 / 20),
        (12, {"context": 64 * 2560}, 2560, 5 / 20),
        (5, {}, 256, 0.25 / 20),
        (12, {"expert_share": 0.0}, 4096, 0),
    ],
)
def test_vram_goes_to_experts_before_a_large_pool(gib, changes, pages, share):
    assert make_plan(options(**changes), NEEDS, card(gib)) == Plan(pages, 12, 256, share)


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
        make_plan(options(**changes), NEEDS, card(gib))


def test_room_for_encoding_pictures_comes_out_of_the_experts():
    needs = replace(NEEDS, pictures=GIB)
    assert (plan := make_plan(options(), needs, card(12))).expert_share == 6 / 20
    assert "1.00 GiB  encoding pictures" in describe(plan, options(), needs, card(12))


def test_the_printed_plan_adds_up_to_the_budget():
    text = describe(make_plan(options(), NEEDS, card(12)), options(), NEEDS, card(12))
    assert sum(float(line.split()[1]) for line in text.splitlines() if line.split()[0] == "VRAM") == 12
    assert "7.00 GiB  experts, 35%" in text and "RAM    20.00 GiB  experts" in text

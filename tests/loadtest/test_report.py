import math

import pytest

from strata.loadtest.plot import draw
from strata.loadtest.report import Percentiles, Targets, Trace, summarise
from strata.loadtest.table import ratio_row, row


def test_figures_worked_out_by_hand():
    level = summarise(
        2,
        [
            Trace(0, [1, 2, 3], 3, prompt_tokens=100, output_tokens=3),
            Trace(0, [2, 6], 6, prompt_tokens=100, cached_tokens=20, output_tokens=4),
            Trace(6, [8, 9], 9, prompt_tokens=100, output_tokens=2),
            Trace(3, [4], 10, error="lost"),
        ],
    )
    assert (level.requests, level.seconds, level.errors) == (4, 10, ["lost"])
    assert level.output_per_second == 9 / 10
    assert level.decode_per_second == pytest.approx((2 + 2 + 1) / (5 + 1))  # from 1 to 6, and from 8 to 9
    assert level.prompt_per_second == 280 / (2 + 2)  # from 0 to 2, and from 6 to 8
    assert level.first_token_ms == Percentiles(2000, 2000, 2000)
    assert level.inter_token_ms == Percentiles(1000, 2000, 2000)


def test_chunks_read_with_the_first_are_not_decoding():
    assert summarise(1, [Trace(0, [1, 1, 1, 2], 2, output_tokens=4)]).decode_per_second == 1


def test_percentiles_are_by_nearest_rank():
    level = summarise(1, [Trace(0, [seconds], seconds, output_tokens=1) for seconds in range(200, 0, -1)])
    assert level.first_token_ms == Percentiles(100_000, 180_000, 198_000)
    assert level.decode_per_second is level.inter_token_ms is None


def test_each_target_can_fail_a_request():
    traces = [
        Trace(0, [2, 3, 5], 5, output_tokens=3),  # at the limit of the first token and of the gap
        Trace(0, [1, 3], 3, output_tokens=4),  # two tokens in each chunk
        Trace(0, [2], 2, output_tokens=1, cancelled=True),
        Trace(0, [3, 4], 4, output_tokens=2),
        Trace(0, [1, 3, 5], 5, output_tokens=3),
        Trace(0, [1, 1.5, 2, 4.5], 5, output_tokens=4),
        Trace(0, [1], 9, error="lost"),
    ]
    targets = Targets(first_token_ms=2000, inter_token_ms=1500, gap_ms=2000)
    assert [summarise(1, [trace], targets=targets).within_targets for trace in traces] == [1, 1, 1, 0, 0, 0, 0]
    level = summarise(1, traces, targets=targets)
    assert (level.within_targets, level.longest_gap_ms, level.cancelled) == (3 / 7, 2500, 1)


def test_the_time_between_pooled_runs_does_not_count():
    level = summarise(1, [Trace(0, [1, 2], 2, output_tokens=2)], [Trace(50, [52, 53], 53, output_tokens=8)])
    assert (level.seconds, level.output_per_second) == (5, 2)


def test_ratios_and_rows():
    fast = summarise(1, [Trace(0, [1, 1.25], 2, 100, 10, 2, reusable_tokens=40)])
    slow = summarise(1, [Trace(0, [4, 5], 8, 100, 40, 2, reusable_tokens=40)])
    assert row("1 A", fast).split()[3:] == "1.00 4.00 90.0 1000/1000/1000 250/250/250 250 0% 30 0".split()  # noqa: SIM905
    assert ratio_row(fast, slow).split() == "A/B 4.00 4.00 6.00 0.25/0.25/0.25 0.25/0.25/0.25 0.25 - -".split()  # noqa: SIM905


def test_the_plot_orders_the_levels_and_leaves_out_what_was_not_measured():
    levels = [summarise(clients, [Trace(0, [1], 1, output_tokens=10 * clients)]) for clients in (4, 1)]
    panels = {axes.get_title(): axes for axes in draw("", {"A": levels}).axes}
    assert panels["Output, tokens/s"].lines[0].get_xydata().tolist() == [[1, 10], [4, 40]]
    assert all(map(math.isnan, panels["Longest gap, ms"].lines[0].get_ydata()))

import pytest

from strata.loadtest.report import Percentiles, Trace, summarise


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

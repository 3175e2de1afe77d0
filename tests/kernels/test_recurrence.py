"""Chunked scans and single steps, over ragged batches, against the token-by-token definition."""

import pytest
import torch

from strata.kernels.interface import CONVOLUTION_TAPS, Recurrence
from tests.kernels.test_ops import REFERENCE, assert_close, kernels, make_batch, moved  # noqa: F401


def random_layer(delta_rule, heads, groups, key_size, value_size):
    channels = heads * value_size + 2 * groups * key_size
    rates = -torch.logspace(-2.5, 0.5, heads)
    rates[1] = -6700  # as in a published model
    return Recurrence(
        delta_rule=delta_rule,
        heads=heads,
        groups=groups,
        key_size=key_size,
        value_size=value_size,
        taps=torch.randn(CONVOLUTION_TAPS, channels) / 2,
        tap_bias=None if delta_rule else torch.randn(channels) / 2,
        step_bias=torch.randn(heads) - 1,
        rates=rates,
        skip=None if delta_rule else torch.randn(heads),
        norm=torch.rand(heads * value_size) + 0.5,
        eps=1e-3,
    )


@pytest.mark.parametrize(
    "sizes",
    [
        (True, 4, 2, 128, 128),
        (True, 6, 2, 12, 12),
        (False, 4, 2, 96, 64),
        (False, 6, 2, 128, 32),
        (False, 4, 2, 10, 24),
    ],
    ids=str,
)
def test_recur(kernels, sizes):  # noqa: F811
    layer = random_layer(*sizes)
    history, memory = 3 * layer.channels, layer.width * layer.key_size
    state = torch.zeros(3, (history + memory) // 64 * 64 + 192)
    theirs, start = moved(state, kernels), history // 64 * 64 + 64
    for spans, short in [
        ([(0, 0, 2), (2, 0, 150)], 1),
        ([(2, 150, 1), (0, 2, 1), (-1, 0, 1), (1, 0, 4)], 4),
        ([(1, 4, 1), (2, 151, 64), (0, 3, 2)], 1),
        ([(0, 5, 1), (1, 5, 1), (2, 215, 1)], 3),
    ]:
        batch = make_batch(spans, short_spans=short)
        x = torch.randn(len(batch.slots), layer.width + layer.channels + layer.heads * (1 + layer.delta_rule))
        expected = REFERENCE.recur(x, layer, state[:, :history], state[:, start : start + memory], batch).values
        states = theirs[:, :history], theirs[:, start : start + memory]
        actual = kernels.recur(*moved((x, layer), kernels), *states, moved(batch, kernels)).values
        assert actual.isfinite().all()
        assert_close(actual.cpu()[batch.slots >= 0], expected[batch.slots >= 0], 4e-3)


def test_repeated_keys_keep_the_delta_rule_stable(kernels):  # noqa: F811
    """A run of one token at full strength is the worst case for solving a chunk's equations."""
    layer = random_layer(True, 2, 1, 32, 32)
    x = torch.randn(layer.width + layer.channels + 4) + torch.randn(130, layer.width + layer.channels + 4) / 20
    x[:, -4:] = torch.tensor([-9.0, -9, 5, 5])
    results = []
    for each in (kernels, REFERENCE):
        args = x, layer, torch.zeros(1, 3 * layer.channels), torch.zeros(1, 2 * 32 * 32), make_batch([(0, 0, 130)])
        results.append(each.recur(*moved(args, each)).values)
    assert_close(*results, 2e-2)

"""Residual streams and n-grams, on every fast back end against the plain twin."""

import pytest
import torch

from strata.kernels.interface import Activation, Mixing, Ngrams, Recent
from strata.weights.stored import QuantType as Q
from tests.kernels.test_ops import REFERENCE, assert_close, ints, kernels, make_batch, moved  # noqa: F401
from tests.kernels.weights import random_weight

SHAPES = [(2, 4, 64), (10, 4, 160), (3, 3, 12), (2, 4, 8)]  # rows, streams, width
STEPS = [[(0, 0, 2), (1, 0, 25)], [(1, 25, 1), (0, 2, 3), (-1, 0, 1)]]


def read_by_a_product(each, x):
    """Through the forms that a back end attaches."""
    width = x.values.shape[1]
    return each.linear(x, each.place(random_weight(Q.F32 if width % 32 else Q.Q8_0, 8, width)))


@pytest.mark.parametrize(("rows", "count", "width"), SHAPES)
@pytest.mark.parametrize("kind", ["first", "gains", "mixes", "picked"])
def test_merge(kernels, rows, count, width, kind):  # noqa: F811
    streams = torch.randn(rows, width) if kind == "first" else torch.randn(rows, count, width)
    updates = () if kind == "first" else (torch.randn(rows, 3, width), torch.randn(rows, width))
    args, shares = (streams, torch.rand(count, width), 0.1, kind != "gains", updates), torch.randn(rows, 30)
    results = []
    for each in (kernels, REFERENCE):
        own = None if kind == "first" else moved(shares, each)[:, 4 : 4 + count * (1 + count * (kind != "gains"))]
        merged, normed = each.merge(*moved(args, each), own, moved(ints([1, 0]), each) if kind == "picked" else None)
        results.append((merged, normed.values, read_by_a_product(each, normed)))
    for actual, expected, tolerance in zip(*results, (1e-6, 1e-3, 3e-2), strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(("rows", "count", "width"), SHAPES)
def test_blend_and_collapse(kernels, rows, count, width):  # noqa: F811
    size, results = count * (count + 2), []
    inputs = *torch.randn(2, rows, count * width), 2 * torch.randn(rows, size), *torch.randn(2, size), torch.rand(width)
    for each in (kernels, REFERENCE):
        x, gates, logits, scales, bias, weight = moved(inputs, each)
        streams, head = x.view(rows, count, width), Mixing(scales[:count], bias[:count], 0.01, 0)
        read, shares = each.collapse(streams, logits, Mixing(scales, bias, 0.01, 3), weight, 0.1)
        last, _ = each.collapse(streams, logits[:, :count].contiguous(), head, weight, 0.1)
        blended = each.blend(each.activate(x, Activation.IDENTITY), gates, count)
        results.append((read.values, shares, last.values, blended.values))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("name", ["fast", "reference"])
def test_ngrams_hash_to_the_published_rows(kernels, name):  # noqa: F811
    """Flash-Next's constants, and the rows that transformers gives for them."""
    each = kernels if name == "fast" else REFERENCE
    sizes = 20_000_000 + ints([3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171])
    multipliers = torch.tensor([23703573157769, 20109073645365, 8052911324071])
    ngrams, ring = moved(
        (Ngrams(multipliers, sizes, (sizes.cumsum(0) - sizes).int(), 248044), torch.ones(1, 10, 1).int()), each
    )
    rows = []
    for start, tokens in [(0, [760, 6511]), (2, [314]), (3, [248044, 760, 6511])]:
        batch, recent = (
            moved(make_batch([(0, start, len(tokens))]), each),
            Recent(moved(ints(tokens)[:, None], each), ring),
        )
        rows += each.hash_ngrams(recent, ngrams, batch).view(-1, 16)[:, [0, 7, 8, 15]].tolist()
        each.remember(recent, batch)
    assert rows[0] == rows[4] == [19535898, 159481876, 169296599, 315261947]
    assert rows[1] == rows[5] == [17430990, 141356716, 166290545, 306842449]
    assert rows[2] == [7226134, 158087381, 179495640, 310036090]


@pytest.mark.parametrize("type", [Q.IQ4_NL, Q.Q8_0], ids=lambda type: type.name)
def test_fetch(kernels, type):  # noqa: F811
    stored = random_weight(type, 500, 160)
    table = kernels.map_table(stored)
    for count in (200, 16):
        ids = torch.randint(500, (count,), dtype=torch.int32)
        rows = kernels.activate(kernels.fetch(table, moved(ids, kernels))(), Activation.IDENTITY).values
        assert_close(rows, torch.tensor(stored.values())[ids], 1e-3)


@pytest.mark.parametrize(("count", "width"), [(4, 160), (2, 12)])
def test_gated_values_are_convolved_across_steps(kernels, count, width):  # noqa: F811
    wide = count * width
    weights, rings = (torch.rand(2, count, width), torch.randn(4, wide)), torch.randn(2, 17, wide)
    rings = {each: moved(rings, each) for each in (kernels, REFERENCE)}
    for spans in STEPS:
        batch, results = make_batch(spans), []
        inputs = torch.randn(len(batch.slots), wide + width), *torch.randn(2, len(batch.slots), wide)
        for each, ring in rings.items():
            pairs, queries, streams, norms, taps, where = moved((*inputs, *weights, batch), each)
            taken, normed = each.gate_values(pairs, each.activate(queries, Activation.IDENTITY), norms, 0.1).chunk(2, 1)
            each.add_convolved(streams.view(-1, count, width), taken, Recent(normed, ring), taps, 3, where)
            each.remember(Recent(normed, ring), where)
            results.append(streams)
        assert_close(*results, 3e-3)

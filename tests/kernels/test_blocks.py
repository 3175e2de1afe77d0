"""Pooled blocks, the choice among them, and attention to it, on every fast back end against the plain twin."""

from dataclasses import replace

import pytest
import torch

from strata.kernels.interface import PAGE_TOKENS, Blocks, Heads, Latent, Pooling, Recent
from tests.kernels.test_ops import REFERENCE, assert_close, ints, kernels, make_batch, moved  # noqa: F401

TABLE = ints([[5, 2, 7], [1, 0, 4]])


def random_heads(queries, keys, size, adjacent):
    pairs = size // 2 if adjacent else size // 4
    frequencies, axes = (
        torch.rand(pairs) * (torch.arange(pairs) > 1),
        None if adjacent else torch.arange(pairs).int() % 3,
    )
    return Heads(queries, keys, size, 2 * size**-0.5, frequencies, adjacent, torch.rand(2, size) + 0.5, 0.1, axes=axes)


def random_blocks(tokens, size, pages=8):
    return Blocks(tokens, torch.randn(pages, -(-PAGE_TOKENS // tokens) * size).half())


def with_offsets(batch):
    return replace(batch, offsets=torch.randint(-9, 9, (len(batch.slots), 3), dtype=torch.int32))


def random_choice(batch, tokens, count):
    chosen = torch.zeros(len(batch.slots), count, dtype=torch.int32)
    for row, complete in zip(chosen, ((batch.positions + 1) // tokens).tolist(), strict=True):
        row[:complete] = torch.randperm(complete)[:count].sort().values
    return chosen


@pytest.mark.parametrize(("tokens", "halves", "size"), [(4, 2, 64), (128, 1, 24), (4, 0, 32), (3, 0, 20)])
def test_pool(kernels, tokens, halves, size):  # noqa: F811
    heads, width, blocks = random_heads(1, 1, size, halves > 0), 2 * halves * size or size, random_blocks(tokens, size)
    pooling = Pooling(torch.rand(size), torch.randn(tokens, halves * size) if halves else None)
    state = blocks, torch.randn(2, 2 * tokens + 8, width + 4), torch.zeros(2, tokens + 7, 3).int()
    states = {each: moved(state, each) for each in (kernels, REFERENCE)}
    for spans in (
        [(0, 0, 6), (1, 0, 126 if tokens > 4 else 21)],
        [(0, 6, 2), (-1, 3, 1), (1, 126 if tokens > 4 else 21, 4)],
    ):
        batch = with_offsets(make_batch(spans, TABLE))
        x = torch.randn(len(batch.slots), width + 4)
        for each, (own, ring, offsets) in states.items():
            where, whole = moved(batch, each), Recent(moved(x, each), ring)
            offsets = Recent(where.offsets, offsets)
            part = Recent(*(tensor[..., 4:] for tensor in whole))
            each.pool(part, moved(pooling, each), moved(heads, each), own, where, None if halves else offsets)
            each.remember(whole, where)
            each.remember(offsets, where)
    actual, expected = (own.pages.view(-1, size).float() for own, _, _ in states.values())
    assert_close(actual, expected, 2e-3)
    assert not torch.equal(expected, blocks.pages.view(-1, size))


@pytest.mark.parametrize(("size", "weighted", "length"), [(64, True, 160), (20, False, 160), (16, True, 34000)])
def test_select(kernels, size, weighted, length):  # noqa: F811
    heads, pages = random_heads(6, 1, size, weighted), -(-length // PAGE_TOKENS)
    heads, blocks = replace(heads, norms=None) if weighted else heads, random_blocks(4, size, pages)
    table = torch.stack([torch.randperm(pages).int() for _ in range(2)])
    batch = with_offsets(make_batch([(0, 26, 11 if length < 200 else 1), (-1, 99, 1), (1, length - 2, 2)], table))
    x, results = torch.randn(len(batch.slots), 6 * size + 8), []
    for each in (kernels, REFERENCE):
        own = moved(x, each)
        inputs = own[:, 8:], own[:, :6] if weighted else None, moved(heads, each), moved(blocks, each)
        results.append(each.select(*inputs, 8, moved(batch, each)).cpu())
    known = (torch.arange(8) < (batch.positions[:, None] + 1) // 4) & (batch.slots[:, None] >= 0)
    assert torch.equal(results[0][known], results[1][known])


def test_tied_blocks_go_to_the_earliest(kernels):  # noqa: F811
    keys = torch.zeros(3, 16, 16)
    keys[1, 2] = keys[2, 1] = 1
    heads, batch = Heads(1, 1, 16, 1.0, torch.zeros(8)), make_batch([(0, 150, 1)], ints([[0, 1, 2]]))
    args = torch.ones(1, 16), None, heads, Blocks(4, keys.flatten(1).half()), 5, batch
    assert kernels.select(*moved(args, kernels)).tolist() == [[0, 1, 2, 18, 33]]


@pytest.mark.parametrize(
    ("size", "tokens", "count", "dtype"),
    [(32, 4, 20, torch.float16), (24, 3, 5, torch.float16), (64, 4, 20, torch.int8), (96, 0, 0, torch.int8)],
)
def test_attend_to_chosen_blocks_or_in_8_bits(kernels, size, tokens, count, dtype):  # noqa: F811
    heads, width = replace(random_heads(4, 2, size, False), gated=True), 4 * PAGE_TOKENS * size
    pages = torch.zeros(8, width + width // 16 * (dtype == torch.int8), dtype=dtype)
    pools = {each: moved(pages, each) for each in (kernels, REFERENCE)}
    for index, spans in enumerate([[(1, 0, 130)], [(1, 130, 3), (-1, 0, 1), (0, 0, 2)], [(0, 2, 1), (1, 133, 9)]]):
        batch = with_offsets(make_batch(spans, TABLE, [0, 3, 1][index]))
        own = heads if index else replace(heads, queries=0)
        qkv, results = torch.randn(len(batch.slots), (2 * own.queries + 4) * size), []
        blocks = random_blocks(tokens, size)._replace(chosen=random_choice(batch, tokens, count)) if tokens else None
        for each, pool in pools.items():
            results.append(each.attend(moved(qkv, each), moved(own, each), pool, *moved((batch, blocks), each)).values)
        if index:
            assert results[0].isfinite().all()
            assert_close(results[0].cpu()[batch.slots >= 0], results[1][batch.slots >= 0], 4e-3)


@pytest.mark.parametrize(
    ("queries", "size", "tokens", "count"), [(4, 64, 4, 5), (18, 24, 2, None), (2, 512, 128, None), (4, 16, 0, None)]
)
def test_attend_latent(kernels, queries, size, tokens, count):  # noqa: F811
    layer = Latent(random_heads(queries, 1, size, True), torch.randn(queries), 6, 2)
    ring, blocks = torch.randn(2, 13, size).half(), random_blocks(tokens, size) if tokens else None
    rings = {each: moved(ring, each) for each in (kernels, REFERENCE)}
    for spans in ([(0, 0, 3), (1, 112, 15 if queries == 4 else 1)], [(1, 127, 2), (-1, 0, 1), (0, 3, 1)]):
        batch, results = make_batch(spans, TABLE), []
        x = torch.randn(len(batch.slots), (queries + 1) * size)
        seen = blocks._replace(chosen=random_choice(batch, tokens, count)) if count else blocks
        for each, own in rings.items():
            keys, q = moved(x, each).tensor_split([size], 1)
            groups = each.attend_latent(q, keys, moved(layer, each), own, *moved((seen, batch), each))
            results.append(torch.cat([group.values.cpu() for group in groups], 1))
        assert results[0].isfinite().all()
        assert_close(results[0][batch.slots >= 0], results[1][batch.slots >= 0], 4e-3)

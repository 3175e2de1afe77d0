"""The operations of speculative decoding, against the reference back end."""

import dataclasses

import pytest
import torch

from strata.kernels.types import MAX_VERIFY_ROWS, Activations, RecurrentState
from tests.kernels.test_ops import REFERENCE, assert_close, ints, kernels, make_batch, moved  # noqa: F401
from tests.kernels.test_recurrence import random_layer
from tests.kernels.test_sampling import SETTINGS, make_sequences, use_tokens_at_random

VOCAB = 70


def assert_same_fields(actual, expected):
    for field in dataclasses.fields(expected):
        if field.name == "sampled":  # Kernels write to its views, and `moved` has copied each of them apart.
            continue
        value = getattr(actual, field.name)
        wanted = getattr(expected, field.name)
        assert torch.equal(value.cpu(), wanted) if torch.is_tensor(value) else value == wanted, field.name


def test_feed_tokens_fills_verify_spans_and_drops_missing_drafts(kernels):  # noqa: F811
    sequences = make_sequences(SETTINGS[:3], VOCAB)
    sequences.last_tokens[:], sequences.lengths[:], sequences.ended[2] = ints([5, 6, 7]), ints([10, 20, 30]), 1
    sequences.draft_tokens[0], sequences.draft_tokens[1] = torch.arange(40, 48), -1
    batch = moved(make_batch([(1, 0, 3), (0, 0, 4), (2, 0, 2)], verify_spans=3), kernels)
    batch.tokens.fill_(-1)
    kernels.feed_tokens(batch, moved(sequences, kernels))
    assert batch.seq_slots.tolist() == [1, -1, -1, 0, 0, 0, 0, -1, -1]
    assert batch.spans.tolist() == [[0, 1], [3, 4], [7, 0]]
    assert batch.tokens[batch.seq_slots >= 0].tolist() == [6, 5, 40, 41, 42]
    assert batch.positions[batch.seq_slots >= 0].tolist() == [20, 10, 11, 12, 13]


def test_a_verify_span_counts_up_to_its_first_wrong_draft_or_stop_token(kernels):  # noqa: F811
    sequences = make_sequences(SETTINGS[:1] * 5, VOCAB, history=20)
    sequences.stop_tokens[:, 0] = 9
    sequences = moved(sequences, kernels)
    batch = make_batch([(0, 3, 4), (1, 3, 3), (2, 3, 3), (3, 3, 2), (4, 0, 5)], verify_spans=4)
    batch.tokens[:12] = ints([0, 1, 5, 3, 0, 1, 2, 0, 9, 2, 0, 0])
    batch.seq_slots[11], batch.spans[3, 1] = -1, 1
    best = [1, 2, 3, 4, 1, 2, 3, 9, 2, 3, 0, 7, 8]
    sampled = kernels.sample(moved(torch.eye(VOCAB)[best], kernels), moved(batch, kernels), sequences)
    assert sampled.tolist() == [1, 2, -1, -1, 1, 2, 3, 9, -1, -1, 0, -1, 8]
    assert sequences.num_accepted.tolist() == [2, 3, 1, 1, 1] and sequences.ended.tolist() == [0, 0, 1, 0, 0]
    assert sequences.last_tokens.tolist() == [2, 3, 9, 0, 8] and sequences.lengths.tolist() == [5, 6, 4, 4, 5]
    assert sequences.history[1, 3:8].tolist() == [0, 1, 2, 3, 0] and sequences.counts.sum() == 8


def test_a_verify_span_samples_what_single_steps_do_under_masks_and_penalties(kernels):  # noqa: F811
    sequences = make_sequences([([0, 1, 0, 1.5, 0.5, 2], 0), SETTINGS[5], SETTINGS[7]], VOCAB)
    sequences.masks.random_(-(2**31), 2**31)
    sequences.masked[1:] = 1
    device_sequences, logits, steps = moved(sequences, kernels), 3 * torch.randn(3, 1, VOCAB).expand(3, 5, VOCAB), []
    for offset in range(5):
        batch = make_batch([(seq_slot, offset, 1) for seq_slot in range(3)])
        steps.append(REFERENCE.sample(logits[:, offset], batch, sequences))
        sequences.masks.copy_(sequences.masks.roll(-1, 1))
    expected, batch = torch.stack(steps, 1), make_batch([(seq_slot, 0, 5) for seq_slot in range(3)], verify_spans=3)
    batch.tokens.view(3, 5)[:, 1:] = device_sequences.draft_tokens[:, :4] = expected[:, :4]
    sampled = kernels.sample(moved(logits.flatten(0, 1), kernels), moved(batch, kernels), device_sequences)
    assert sampled.tolist() == expected.flatten().tolist()
    assert torch.equal(device_sequences.counts.cpu(), sequences.counts)
    assert torch.equal(device_sequences.last_used.cpu(), sequences.last_used)


@pytest.mark.parametrize(("last_n", "expected"), [(1, [0, 1, 0, 1, 0, 1]), (2, [0, 1, 2, 0, 1, 2])])
def test_drafts_leave_the_window_of_the_repeat_penalty_within_one_span(kernels, last_n, expected):  # noqa: F811
    sequences = make_sequences([([0, 1, 0, 2, 0, 0], 0)], VOCAB)
    sequences.repeat_last_n.fill_(last_n)
    sequences = moved(sequences, kernels)
    logits = moved(torch.linspace(3, 2, VOCAB).repeat(6, 1), kernels)
    ids = moved(torch.arange(VOCAB).int(), kernels)
    for depth in range(5):
        batch = make_batch([(0, 20 + depth, 1)])
        batch.verify_ranks.fill_(depth + 1)
        kernels.sample_draft(logits[:1], ids, moved(batch, kernels), sequences)
    assert sequences.draft_tokens[0, :5].tolist() == expected[:5]
    batch = make_batch([(0, 20, 6)], verify_spans=1)
    batch.tokens[1:] = ints(expected[:5])
    assert kernels.sample(logits, moved(batch, kernels), sequences).tolist() == expected


def test_sample_draft(kernels):  # noqa: F811
    sequences, ids = make_sequences(SETTINGS[1:8], VOCAB), torch.randperm(VOCAB)[:40].int()
    use_tokens_at_random(sequences, length=10)
    device_sequences, logits = moved(sequences, kernels), 2 * torch.randn(8, 40)
    for verify_rank in (1, 2):
        batch = make_batch([(seq_slot, 8 + verify_rank, 1) for seq_slot in (3, 0, 1, 2, 4, 5, 6, -1)])
        batch.verify_ranks.fill_(verify_rank)
        kernels.sample_draft(*moved((logits, ids, batch), kernels), device_sequences)
        REFERENCE.sample_draft(logits, ids, batch, sequences)
    assert_same_fields(device_sequences, sequences)
    assert set(sequences.draft_tokens[:, :2].flatten().tolist()) <= set(ids.tolist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], [4, 5, 9, 2, 3, 6, 1, 3]),  # the longest match
        ([2, 3, 4, 2, 3, 5, 2, 3], [5, 2, 3, 5, 2, 3, 5, 2]),  # the latest of equals, going round
        ([7] * 12, [7] * 7 + [8]),
        ([1, 2, 3, 2], [-1] * 7 + [0]),
        ([4], [-1] * 7 + [0]),
        ([5, 6, *range(10, 2500), 5, 6], [*range(10, 17), 2]),
    ],
)
def test_prompt_lookup(kernels, text, expected):  # noqa: F811
    for ops in (kernels, REFERENCE):
        sequences = make_sequences(SETTINGS[:2], VOCAB, history=2600)
        sequences.history[1, : len(text)], sequences.lengths[1] = ints(text), len(text) - 1
        sequences = moved(sequences, ops)
        ops.prompt_lookup(moved(make_batch([(1, 0, 1), (-1, 0, 1)]), ops), sequences)
        assert sequences.draft_tokens.tolist() == [[0] * MAX_VERIFY_ROWS, expected]


@pytest.mark.parametrize(("hidden_size", "count", "hc_mult"), [(64, 2, 1), (48, 2, 2), (64, 20, 1), (32, 3, 4)])
def test_the_mtp_input_the_last_hidden_state_and_the_centred_norm(kernels, hidden_size, count, hc_mult):  # noqa: F811
    batch = make_batch([(2, 0, 3), (0, 0, count), (-1, 0, 1)], verify_spans=1)
    sequences = make_sequences(SETTINGS[:3], 8)
    sequences.num_accepted.fill_(2)
    wide, results = hc_mult * hidden_size, []
    inputs = (
        torch.randn(count + 4, hidden_size),
        torch.randn(count + 4, wide) + 1,
        torch.randn(3, 160),
        torch.rand(wide + hidden_size),
    )
    for ops in (kernels, REFERENCE):
        x, hidden, last_hidden, norms, device_batch, state = moved((*inputs, batch, sequences), ops)
        hidden = ops.add_rms_norm(hidden, norms[:wide], 1e-5, centred=True)
        pairs = ops.mtp_input_norm(
            x, hidden, last_hidden[:, :wide], norms.view(-1, hidden_size), 1e-5, device_batch
        ).values[:-hc_mult]
        ops.store_last_hidden(Activations(hidden.values), last_hidden[:, :wide], device_batch, state)
        results.append((pairs, last_hidden))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 2e-3)


def test_a_first_draft_keeps_its_own_row_after_a_long_verify_span(kernels):  # noqa: F811
    batch, sequences = make_batch([(0, 9, 1), (1, 9, 1), (2, 9, 1)]), make_sequences(SETTINGS[:3], 8)
    batch.verify_ranks.fill_(1)
    sequences.num_accepted.fill_(3)
    hidden, target, batch, sequences = moved((torch.randn(3, 40), torch.zeros(3, 40), batch, sequences), kernels)
    kernels.store_last_hidden(Activations(hidden), target, batch, sequences)
    assert torch.equal(target, hidden)


@pytest.mark.parametrize(
    "sizes", [(True, 2, 1, 40, 40), (True, 2, 2, 40, 8, False, -5.0), (False, 4, 2, 10, 24)], ids=str
)
def test_committed_verify_spans_leave_the_bits_that_single_steps_do(kernels, sizes):  # noqa: F811
    layer, sequences = moved(random_layer(*sizes), kernels), make_sequences(SETTINGS[:2], 8)
    conv_size, ssm_size, device = 3 * layer.conv_channels, layer.inner_size * layer.key_dim, kernels.device
    stepped = torch.randn(2, 4, 2048 + ssm_size + -ssm_size % 64).to(device)  # slots, places
    verified, journals = stepped.clone(), torch.zeros(2, 4, MAX_VERIFY_ROWS * layer.journal_row, device=device)
    x = torch.randn(3, 7, layer.input_size).to(device)
    places = [0, 1, 3]  # Other layers' states leave uneven gaps.

    def parts(state, index):
        return state[:, places[index], :conv_size], state[:, places[index], 2048 : 2048 + ssm_size]

    sequences.num_accepted[:] = ints([1, 4])
    batch = moved(make_batch([(1, 0, 5), (0, 0, 2)], short_spans=2, verify_spans=2), kernels)
    layers = [RecurrentState(layer, *parts(verified, index), journals[:, (0, 2, 3)[index]]) for index in range(3)]
    span_outputs = [
        kernels.recurrent_scan(x[i], *each[:3], batch, each.journal).values.clone() for i, each in enumerate(layers)
    ]
    assert torch.equal(verified, stepped)
    kernels.commit_states(layers, batch, moved(sequences, kernels))
    for index in range(3):
        for row, seq_slot in [(0, 1), (1, 1), (2, 1), (3, 1), (5, 0)]:
            one = moved(make_batch([(seq_slot, 0, 1)], short_spans=1), kernels)
            step = kernels.recurrent_scan(x[index, row : row + 1].clone(), layer, *parts(stepped, index), one)
            assert torch.equal(step.values[0], span_outputs[index][row])
    assert torch.equal(verified, stepped)

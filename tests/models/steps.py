"""Steps of a model without a runner: states, resident experts and batches, all made by hand."""

import torch

from strata.kernels.types import MAX_VERIFY_ROWS, Batch, ExpertWeights
from strata.runner.sequences import allocate

SLOTS = 2
PAGES_PER_SLOT = 2


def allocate_states(states, device):
    """Give each state zeros, with a gap between pages or slots as the runner leaves one."""
    for state in states:
        size = torch.Size(state.shape).numel()
        memory = torch.zeros(SLOTS * PAGES_PER_SLOT, size + 256, dtype=state.dtype, device=device)
        state.tensor = memory[:, :size].unflatten(1, state.shape)


def make_resident(layer, kernels):
    """Put one layer's experts on the back end's device."""
    *gate, up, down = [kernels.load_matrices(stored)[0] for stored in layer.stored]
    experts = ExpertWeights(gate[0] if gate else None, up, down, layer.activation, biases=layer.biases)

    def start(rows):
        parts = kernels.experts(rows.x, rows.ids, rows.weights, experts)
        return lambda: parts

    layer.bind(start)


def prepare(model, mtp=None):
    allocate_states(model.states + (mtp.states if mtp else []), model.kernels.device)
    for layer in model.experts:
        make_resident(layer, model.kernels)
    return model


def make_batch(tokens, start, device, verifies=False, mrope=False):
    """Make a batch of one span in slot 1. All its rows are outputs."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    rows = len(tokens)
    is_short = rows <= MAX_VERIFY_ROWS
    return Batch(
        tokens=ints(tokens),
        positions=ints(range(start, start + rows)),
        seq_slots=ints([1] * rows),
        verify_ranks=ints(range(1, rows + 1) if verifies else [0] * rows),
        spans=ints([[0, rows]]),
        output_rows=ints(range(rows)),
        page_table=ints(range(SLOTS * PAGES_PER_SLOT)).view(SLOTS, PAGES_PER_SLOT),
        short_spans=1 if is_short else 0,
        short_rows=rows if is_short else 0,
        max_span_rows=rows,
        verifies=verifies,
        mrope_offsets=ints([[0, 0, 0]] * rows) if mrope else None,
    )


def make_sequences(vocab, device):
    """Make sequences that sample greedily."""
    sequences = allocate(SLOTS, vocab, 256, device)
    sequences.stop_tokens.fill_(-1)
    sequences.settings[:] = torch.tensor([0.0, 1, 0, 1, 0, 0])
    return sequences

"""Writes each sequence slot's sampling settings and grammar masks to the device."""

import numpy as np
import torch

from strata.kernels.types import MAX_VERIFY_ROWS, Sequences
from strata.messages import Admission, Span
from strata.runner.inputs import send

STOP_TOKENS = 8  # The scheduler sees any further stop tokens a step later, as it does stop strings.
SAMPLING_SETTINGS = 6
MASK_WORD_BITS = 32
ALIGNED_INTS = 4  # Triton compiles another kernel for a tensor that does not start at a multiple of 16 bytes.
ALL_TOKENS = 2**30  # This window of the repeat penalty is longer than any sequence.


def allocate(slots: int, vocab: int, history_tokens: int, device: torch.device) -> Sequences:
    """`history_tokens` is the number of tokens that prompt lookup keeps for a sequence."""

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(slots, *shape, dtype=dtype, device=device)

    padded_slots = -(-slots // ALIGNED_INTS) * ALIGNED_INTS
    sampled = torch.zeros(padded_slots * (4 + MAX_VERIFY_ROWS), dtype=torch.int32, device=device)
    last_tokens, lengths, ended, num_accepted = sampled.view(-1, padded_slots)[:4, :slots]
    draft_tokens = sampled[4 * padded_slots :].view(padded_slots, MAX_VERIFY_ROWS)[:slots]
    return Sequences(
        sampled=sampled,
        last_tokens=last_tokens,
        lengths=lengths,
        ended=ended,
        stop_tokens=zeros(STOP_TOKENS),
        seeds=zeros(),
        top_k=zeros(),
        settings=zeros(SAMPLING_SETTINGS, dtype=torch.float32),
        repeat_last_n=zeros(),
        counts=zeros(vocab),
        last_used=zeros(vocab),
        bias=zeros(vocab, dtype=torch.float32),
        num_accepted=num_accepted,
        draft_tokens=draft_tokens,
        history=zeros(history_tokens),
        masked=zeros(),
        masks=zeros(MAX_VERIFY_ROWS, -(-vocab // MASK_WORD_BITS)),
    )


def admit(sequences: Sequences, admission: Admission) -> None:
    seq_slot = admission.seq_slot
    sampling = admission.sampling
    vocab = sequences.bias.shape[1]
    settings = [
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.repeat_penalty,
        sampling.presence_penalty,
        sampling.frequency_penalty,
    ]
    send(sequences.settings[seq_slot], settings)
    send(sequences.stop_tokens[seq_slot], (admission.stop_tokens + [-1] * STOP_TOKENS)[:STOP_TOKENS])
    signed_seed = int(np.uint32(sampling.seed).view(np.int32))
    sequences.seeds[seq_slot].fill_(signed_seed)
    sequences.top_k[seq_slot].fill_(min(sampling.top_k, vocab))
    repeat_last_n = ALL_TOKENS if sampling.repeat_last_n < 0 else min(sampling.repeat_last_n, ALL_TOKENS)
    sequences.repeat_last_n[seq_slot].fill_(repeat_last_n)
    sequences.counts[seq_slot].zero_()
    sequences.last_used[seq_slot].zero_()
    sequences.bias[seq_slot].zero_()
    sequences.masked[seq_slot].fill_(admission.masked)
    tokens = admission.prompt + admission.reply
    if sequences.history.numel() and tokens:
        send(sequences.history[seq_slot, : len(tokens)], tokens)
    if sampling.penalised:
        send(sequences.counts[seq_slot], np.bincount(np.array(admission.reply, int), minlength=vocab))
        last_used = np.zeros(vocab, np.int32)
        np.maximum.at(last_used, np.array(tokens, int), np.arange(1, len(tokens) + 1, dtype=np.int32))
        send(sequences.last_used[seq_slot], last_used)
    if sampling.logit_bias:
        bias = np.zeros(vocab, np.float32)
        bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        send(sequences.bias[seq_slot], bias)


def write_masks(sequences: Sequences, span: Span) -> None:
    target = sequences.masks[span.seq_slot, : len(span.masks)]
    mask_bytes = target.shape[1] * target.itemsize
    bits = b"".join(mask[:mask_bytes].ljust(mask_bytes, b"\0") for mask in span.masks)
    send(target, np.frombuffer(bits, np.int32).reshape(target.shape))

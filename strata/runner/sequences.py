"""Each slot's sampling settings, on the device."""

import numpy as np
import torch

from strata.kernels.interface import WINDOW, Sequences
from strata.messages import Admission, Span
from strata.runner.inputs import send

# The scheduler sees any further stop tokens a step later, as it does stop strings.
STOP_TOKENS = 8


def allocate(slots: int, vocab: int, history: int, device: torch.device) -> Sequences:
    """`history` is the number of tokens that prompt lookup keeps for a slot."""

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(slots, *shape, dtype=dtype, device=device)

    return Sequences(
        tokens=zeros(),
        lengths=zeros(),
        ended=zeros(),
        stop_tokens=zeros(STOP_TOKENS),
        seeds=zeros(),
        top_k=zeros(),
        settings=zeros(6, dtype=torch.float32),
        counts=zeros(vocab),
        bias=zeros(vocab, dtype=torch.float32),
        kept=zeros(),
        proposals=zeros(WINDOW),
        history=zeros(history),
        masked=zeros(),
        masks=zeros(WINDOW, -(-vocab // 32)),
    )


def admit(sequences: Sequences, admission: Admission) -> None:
    slot, s, vocab = admission.slot, admission.sampling, sequences.bias.shape[1]
    penalties = s.repeat_penalty, s.presence_penalty, s.frequency_penalty
    send(sequences.settings[slot], [s.temperature, s.top_p, s.min_p, *penalties])
    send(sequences.stop_tokens[slot], (admission.stop_tokens + [-1] * STOP_TOKENS)[:STOP_TOKENS])
    sequences.seeds[slot].fill_(s.seed - (s.seed >> 31 << 32))
    sequences.top_k[slot].fill_(min(s.top_k, vocab))
    sequences.counts[slot].zero_()
    sequences.bias[slot].zero_()
    sequences.masked[slot].fill_(admission.masked)
    if sequences.history.numel() and (text := admission.prompt + admission.reply):
        send(sequences.history[slot, : len(text)], text)
    if s.penalised:
        counts = 2 * np.bincount(np.array(admission.reply, int), minlength=vocab)
        counts[admission.prompt] |= 1
        send(sequences.counts[slot], counts)
    if s.logit_bias:
        bias = np.zeros(vocab, np.float32)
        bias[list(s.logit_bias)] = list(s.logit_bias.values())
        send(sequences.bias[slot], bias)


def mask(sequences: Sequences, span: Span) -> None:
    target = sequences.masks[span.slot, : len(span.masks)]
    size = 4 * target.shape[1]
    bits = b"".join(each[:size].ljust(size, b"\0") for each in span.masks)
    send(target, np.frombuffer(bits, np.int32).reshape(target.shape))

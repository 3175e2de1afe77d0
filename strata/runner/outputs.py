"""A launched step's results, on their way to the host."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strata.kernels.types import NAN_TOKEN
from strata.messages import MAX_DRAFTS, MAX_TOP_LOGPROBS, ExpertStats, Outcome, Result, Span, Token
from strata.runner.forward import Sampled
from strata.runner.scoring import PromptScorer, log_softmax

Moment = torch.cuda.Event | float


def to_host(tensor: Tensor) -> Tensor:
    """Queue a copy, which may be read once the step has ended."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def now(device: torch.device) -> Moment:
    """Mark the moment when the device has done what is queued. The host may be launching the next step by then."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(start: Any, end: Any) -> float:
    """Return the time between two marks that `now` made. The device must have reached both."""
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class Outputs:
    def __init__(
        self, sampled: Sampled, spans: list[Span], logprobs: dict[int, int | None], scorer: PromptScorer | None = None
    ) -> None:
        """`logprobs` has each sequence slot's `Sampling.logprobs`."""
        self.scorer = scorer
        self.spans = [span for span in spans if span.sample]
        self.num_alternatives = [logprobs[span.seq_slot] for span in self.spans]
        self.tokens = to_host(sampled.tokens)
        self.logprobs = []
        if any(count is not None for count in self.num_alternatives):
            self.logprobs = [to_host(tensor) for tensor in log_probabilities(*sampled)]

        # The spans that sample nothing have a row of logits each, after the others, only to show a NaN.
        self.probed_slots = [span.seq_slot for span in spans if not span.sample]
        self.probe_sums = None
        if self.probed_slots:
            first = sum(1 + span.num_drafts for span in self.spans)
            self.probe_sums = to_host(sampled.logits[first : first + len(self.probed_slots)].sum(1))
        self.nan_slots: list[int] = []  # As in Result, once `outcomes` has been called.
        self.seconds_waited = 0.0  # So much of the step's time went to waiting for other stages.

    @classmethod
    def empty(cls, device: torch.device) -> "Outputs":
        """Return the outputs of a Step without spans, which arrive once its copies are done."""
        nothing = torch.empty(0, dtype=torch.int32, device=device)
        return cls(Sampled(nothing, nothing), [], {}).close(nothing, False, lambda _: None)

    def close(self, draft_tokens: Tensor, looked_up: bool, on_arrival: Callable[[list[Outcome]], None]) -> "Outputs":
        """Mark the end of the step, once its drafts are queued too."""
        has_drafts = looked_up or any(span.num_lookahead for span in self.spans)
        self.draft_tokens = to_host(draft_tokens) if has_drafts else None
        self.looked_up = looked_up
        self.on_arrival = on_arrival
        self.end = now(draft_tokens.device)
        return self

    def arrived(self) -> bool:
        return isinstance(self.end, float) or self.end.query()

    def wait(self) -> None:
        if not isinstance(self.end, float):
            self.end.synchronize()

    def seconds_since(self, start: Moment) -> float:
        """Return the device's time from a mark that `now` made. The outputs must have arrived."""
        return max(0.0, seconds_between(start, self.end) - self.seconds_waited)

    def outcomes(self) -> list[Outcome]:
        """Wait for the step, and return an Outcome for each span that samples. Call it once."""
        self.wait()
        tokens = self.tokens.tolist()
        logprobs = [tensor.tolist() for tensor in self.logprobs]

        def token_of(row: int, num_alternatives: int | None) -> Token:
            if num_alternatives is None:
                return Token(tokens[row])
            logprob, top_logprobs, top_ids = (rows[row] for rows in logprobs)
            return Token(tokens[row], logprob, list(zip(top_ids, top_logprobs, strict=True))[:num_alternatives])

        outcomes = []
        start = 0
        for span, num_alternatives in zip(self.spans, self.num_alternatives, strict=True):
            end = start + 1 + span.num_drafts
            outcome = Outcome([token_of(row, num_alternatives) for row in range(start, end) if tokens[row] >= 0])
            self._add_drafts(outcome, span)
            outcomes.append(outcome)
            if NAN_TOKEN in tokens[start:end]:
                self.nan_slots.append(span.seq_slot)
            start = end
        if self.probe_sums is not None:
            probes = zip(self.probed_slots, self.probe_sums.tolist(), strict=True)
            self.nan_slots += [seq_slot for seq_slot, total in probes if math.isnan(total)]
        self.on_arrival(outcomes)
        return outcomes

    def _add_drafts(self, outcome: Outcome, span: Span) -> None:
        if self.draft_tokens is None:
            return
        *drafts, outcome.match_length = self.draft_tokens[span.seq_slot].tolist()
        count = span.num_lookahead
        if self.looked_up and not span.num_lookahead:
            count = MAX_DRAFTS if outcome.match_length > 0 else 0
        outcome.draft_tokens = drafts[:count]

    def result(self, seconds: float, experts: ExpertStats | None = None, idle_seconds: float = 0.0) -> Result:
        """Wait for all that the scheduler needs of the step. Call it once, in place of `outcomes`."""
        outcomes = self.outcomes()
        scored = self.scorer.by_slot() if self.scorer else {}
        for seq_slot, tokens in scored.items():
            if any(token.logprob is not None and math.isnan(token.logprob) for token in tokens):
                self.nan_slots.append(seq_slot)
        return Result(outcomes, seconds, experts, self.nan_slots, scored, idle_seconds=idle_seconds)


def log_probabilities(logits: Tensor, tokens: Tensor) -> list[Tensor]:
    """Return the log-probabilities of the sampled tokens, those of the likeliest tokens, and the latter's ids."""
    logprobs = log_softmax(logits)
    of_sampled = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    return [of_sampled, top.values, top.indices]

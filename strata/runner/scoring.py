"""The log-probabilities of a prompt's own tokens.

The logits of a whole step would take gigabytes, so the output head runs on a small group of rows at a time.
"""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from strata.messages import Span, Token
from strata.runner.inputs import send

ALIGNED_COLUMNS = 8
GROUP_ROWS = 32
ALIGNED_ROWS = 4  # They take 16 bytes. Triton would compile a kernel anew for an address that is not aligned.


class PromptScorer:
    """Scores the targets of one step's spans."""

    def __init__(self, spans: list[Span], group_rows: int, device: torch.device) -> None:
        self.spans = [span for span in spans if span.targets]
        self.device = device
        self.group_rows = group_rows
        self.rows: list[int] = []
        first_row = 0
        for span in spans:
            self.rows += range(first_row, first_row + len(span.targets))
            first_row += span.count
        self.results: list[Tensor] = []  # They are on their way to the host.

    def score(self, logits_of: Callable[[Tensor], Tensor], vocab: int) -> None:
        """Queue the work without waiting for it. `logits_of` gives the logits of some of the step's rows."""
        row_groups = self._in_groups(self.rows, torch.int32)
        target_groups = self._in_groups([token for span in self.spans for token in span.targets], torch.int64)
        alternatives = min(vocab, max(span.alternatives for span in self.spans))
        # Small tensors that were kept from each group would split the heap, and its large blocks could not be reused.
        shape = row_groups.shape
        results = (
            torch.empty(shape, device=self.device),
            torch.empty(*shape, alternatives, device=self.device),
            torch.empty(*shape, alternatives, dtype=torch.int64, device=self.device),
        )
        for group, (rows, targets) in enumerate(zip(row_groups, target_groups, strict=True)):
            _score_group(logits_of(rows), targets, *(result[group] for result in results))
        self.results = [result.flatten(0, 1).to("cpu", non_blocking=True) for result in results]

    def by_slot(self) -> dict[int, list[Token]]:
        """Return the scored targets of each span. The step must have ended."""
        rows = zip(*(tensor.tolist() for tensor in self.results), strict=True)
        scored = {}
        for span in self.spans:
            own_rows = islice(rows, len(span.targets))
            scored[span.seq_slot] = [
                Token(target, logprob, list(zip(top_ids, top_logprobs, strict=True))[: span.alternatives])
                for target, (logprob, top_logprobs, top_ids) in zip(span.targets, own_rows, strict=True)
            ]
        return scored

    def _in_groups(self, numbers: list[int], dtype: torch.dtype) -> Tensor:
        """Return a row on the device for each group. The last is filled up with zeros, whose results are not read."""
        groups = np.pad(numbers, (0, -len(numbers) % self.group_rows)).reshape(-1, self.group_rows)
        aligned = np.pad(groups, ((0, 0), (0, -self.group_rows % ALIGNED_ROWS)))
        tensor = torch.empty(aligned.shape, dtype=dtype, device=self.device)
        send(tensor, aligned)
        return tensor[:, : self.group_rows]


def log_softmax(logits: Tensor) -> Tensor:
    """Give each row the bits that it has alone.

    On a GPU, torch's order of sums depends on a row's alignment, so rows of an odd vocabulary are padded to be alike.
    """
    vocab = logits.shape[1]
    if padding := -vocab % ALIGNED_COLUMNS:
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    return logits.log_softmax(1)[:, :vocab]


def _score_group(logits: Tensor, targets: Tensor, of_targets: Tensor, top_logprobs: Tensor, top_ids: Tensor) -> None:
    """Write the log-probabilities of the targets, those of the likeliest tokens, and those tokens' ids."""
    logprobs = log_softmax(logits)
    of_targets.copy_(logprobs.gather(1, targets[:, None])[:, 0])
    top = logprobs.topk(top_ids.shape[1])
    top_logprobs.copy_(top.values)
    top_ids.copy_(top.indices)

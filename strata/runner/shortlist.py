"""The rows of the output head that drafts are sampled from. All of them would cost more than the MTP block does.

It starts with the lowest ids, which in BPE are the commonest tokens. A token that turns up in a prompt or a reply takes
the place of the one that has been absent longest, so the list follows the users' languages.
"""

from dataclasses import replace

import numpy as np
import torch

from strata.kernels.types import Weight
from strata.runner.inputs import send

TOKENS = 32768
BATCH_TOKENS = 16  # Changing the list takes several launches, which so many of a reply's tokens share.


class Shortlist:
    def __init__(self, full_head: Weight) -> None:
        size = min(TOKENS, full_head.out_features)
        self.full_head = full_head
        self.head = replace(full_head, data=full_head.data[:size].clone())
        self.ids = torch.arange(size, dtype=torch.int32, device=full_head.data.device)  # The token of each row.
        self.tokens = np.arange(size)  # The same, on the host.
        self.rows = np.full(full_head.out_features, -1)  # The row of each token, or -1.
        self.rows[:size] = self.tokens
        self.last_seen = -np.arange(size)  # For each row, by `clock`.
        self.clock = 0
        self.pending: list[int] = []

    def notice_soon(self, tokens: list[int]) -> None:
        """Note tokens that have turned up, for a later `catch_up`."""
        self.pending += tokens

    def catch_up(self) -> None:
        """Put the pending tokens on the list, if there are enough of them."""
        if len(self.pending) >= BATCH_TOKENS:
            self.notice([])

    def notice(self, tokens: list[int]) -> None:
        """Put these tokens and the pending ones on the list."""
        tokens = self.pending + tokens
        self.pending = []
        self.clock += 1
        rows = self.rows[tokens]
        self.last_seen[rows[rows >= 0]] = self.clock
        if (rows < 0).any():
            missing = np.unique(np.array(tokens)[rows < 0])
            self._add(missing[: len(self.tokens) // 2])

    def _add(self, tokens: np.ndarray) -> None:
        rows = np.argpartition(self.last_seen, len(tokens))[: len(tokens)]
        self.rows[self.tokens[rows]] = -1
        self.rows[tokens] = rows
        self.tokens[rows] = tokens
        self.last_seen[rows] = self.clock
        on_device = self.ids.new_empty(2, len(tokens))
        send(on_device, np.stack([rows, tokens]))
        device_rows, device_tokens = on_device
        self.ids[device_rows] = device_tokens
        self.head.data[device_rows] = self.full_head.data[device_tokens]

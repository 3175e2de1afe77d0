"""The rows of the head that drafts are drawn from. All of them would cost more than the MTP block does.

It starts with the lowest ids, which in BPE are the commonest tokens. A token that turns up in a prompt or a reply takes
the place of the one that has been absent longest, so the list follows the users' languages.
"""

from dataclasses import replace

import numpy as np
import torch

from strata.kernels.interface import Weight
from strata.runner.inputs import send

TOKENS, BATCH = 32768, 16


class Shortlist:
    def __init__(self, whole: Weight) -> None:
        size = min(TOKENS, whole.outputs)
        self.whole, self.head = whole, replace(whole, data=whole.data[:size].clone())
        self.ids = torch.arange(size, dtype=torch.int32, device=whole.data.device)
        self.tokens, self.seen_at, self.clock = np.arange(size), -np.arange(size), 0
        self.waiting: list[int] = []
        self.places = np.full(whole.outputs, -1)
        self.places[:size] = self.tokens

    def notice_soon(self, tokens: list[int]) -> None:
        """Changing the list takes several launches, which a reply's tokens can share."""
        self.waiting += tokens
        if len(self.waiting) >= BATCH:
            self.notice([])

    def notice(self, tokens: list[int]) -> None:
        self.clock, self.waiting, tokens = self.clock + 1, [], self.waiting + tokens
        places = self.places[tokens]
        self.seen_at[places[places >= 0]] = self.clock
        if (places < 0).any():
            new = np.unique(np.array(tokens)[places < 0])[: len(self.tokens) // 2]
            places = np.argpartition(self.seen_at, len(new))[: len(new)]
            self.places[self.tokens[places]] = -1
            self.tokens[places], self.places[new], self.seen_at[places] = new, places, self.clock
            moves = self.ids.new_empty(2, len(new))
            send(moves, np.stack([places, new]))
            self.ids[moves[0]], self.head.data[moves[0]] = moves[1], self.whole.data[moves[1]]

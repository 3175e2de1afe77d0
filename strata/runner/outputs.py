"""A launched step's results, on their way to the host."""

from collections.abc import Callable

import torch
from torch import Tensor

from strata.messages import MAX_TOP_LOGPROBS, Token


class Outputs:
    def __init__(self, logits: Tensor, drawn: Tensor, wanted: list[int | None], on_arrival: Callable[[], None]) -> None:
        """`wanted` has each output's `Sampling.logprobs`."""
        self.logits = logits  # valid until the next step runs
        self.wanted, self.on_arrival = wanted, on_arrival
        tensors = [drawn]
        if any(count is not None for count in wanted):
            logprobs = logits.log_softmax(1)
            tensors += [logprobs.gather(1, drawn.clamp(min=0).long()[:, None])[:, 0]]
            tensors += logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
        self.tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self.event = torch.cuda.current_stream(drawn.device).record_event() if drawn.is_cuda else None

    def arrived(self) -> bool:
        return self.event is None or self.event.query()

    def tokens(self) -> list[Token | None]:
        """Waits for them. Call it once."""
        if self.event is not None:
            self.event.synchronize()
        self.on_arrival()
        drawn, *logprobs = (tensor.tolist() for tensor in self.tensors)
        tokens: list[Token | None] = []
        for index, count in enumerate(self.wanted):
            if drawn[index] < 0:
                tokens.append(None)
            elif count is None:
                tokens.append(Token(drawn[index]))
            else:
                own, values, ids = (rows[index] for rows in logprobs)
                tokens.append(Token(drawn[index], own, list(zip(ids, values, strict=True))[:count]))
        return tokens

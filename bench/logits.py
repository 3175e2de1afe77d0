"""Teacher-forced logits from Strata, and distances between two sets of them."""

from pathlib import Path

import torch
from torch import Tensor

from strata.kernels.ops import Kernels
from strata.kernels.types import PAGE_TOKENS
from strata.messages import RunnerOptions, Span
from strata.runner.build import build
from strata.runner.inputs import Shape


def strata_logits(path: Path, kernels: Kernels, tokens: list[int], counts: list[int], kv_bits: int = 16) -> Tensor:
    """Return the logits after each span, when the tokens are fed in spans of these sizes."""
    runner = build(RunnerOptions(str(path), context=len(tokens), slots=1, cache_ram=0, mtp=0, kv_bits=kv_bits), kernels)
    pages = list(range(-(-len(tokens) // PAGE_TOKENS)))
    start = 0
    rows = []
    for count in counts:
        span = Span(0, start, count, tokens[start : start + count], True, pages)
        logits, _ = runner.run([span], runner.shapes.choose(Shape.exact([span])))
        rows.append(logits[0].to("cpu", copy=True))
        pages = []
        start += count
    return torch.stack(rows)


def distance(expected: Tensor, actual: Tensor) -> str:
    """Describe the mean KL divergence, and how often the most likely token agrees."""
    p = expected.double().log_softmax(1)
    q = actual.double().log_softmax(1)
    return f"{(p.exp() * (p - q)).sum(1).mean():.5f} {(p.argmax(1) == q.argmax(1)).double().mean():6.1%}"

"""Replacement policies and prefetch on real routing: python bench/routing.py granite.gguf --traces routes.npz

The model answers 16 prompts. Half of the replies make a profile, and the others are replayed through the placement,
one after another or all at once. "skewed" is routing like that of synth.py's qwen36, with no locality in time.
"""

import argparse
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
from synth_file import common_share
from torch import Tensor

from strata.chat.prompt.template_source import load_template
from strata.chat.tokenizer.tokenizer import Tokenizer
from strata.experts.division import PoolDivision, stream_parts
from strata.experts.placement import DEFAULT_SCORING, SEED_ROWS, Placement, Scoring, Statistics
from strata.kernels.cpu import CpuKernels
from strata.kernels.mailbox import UPLOAD
from strata.kernels.specs import RoutingSpec
from strata.kernels.types import PAGE_TOKENS, Activations, Batch, T, Weight
from strata.messages import Admission, RunnerOptions, Sampling, Span, Step
from strata.runner.build import build
from strata.weights.reader import open_model

PROFILED = [
    "Write a long story about a lighthouse keeper who finds a letter.",
    "Write a C++ class for a thread-safe queue, with a usage example.",
    "Explique en détail les causes de la Révolution française.",
    "Explain in depth how vaccines train the immune system.",
    "Prove step by step that there are infinitely many primes, then that the square root of 2 is irrational.",
    "Write a SQL schema for a library, and five queries on it.",
    "日本の四季と伝統行事について詳しく説明してください。",
    "Draft a detailed business plan for a bicycle repair shop.",
]
REPLAYED = [
    "Write a Python module that parses and evaluates arithmetic expressions, with tests.",
    "Describe in detail the rise and fall of the Roman Republic.",
    "Erkläre ausführlich, wie eine Wärmepumpe funktioniert.",
    "Find the extrema and inflection points of x^4 - 8x^2 + 3, showing every step.",
    "Write a long ballad about a fox crossing the mountains in winter.",
    "Write an HTML page with CSS and JavaScript for a to-do list.",
    "请详细介绍中国茶文化的历史和主要茶类。",
    "Escribe una receta detallada de paella, con consejos para principiantes.",
]
TOKENS = 320  # Each reply has so many.
CONTEXT = 512
HALF_LIVES = (1, 16, 64, 256, math.inf)
CACHED = (0.12, 0.37)
SHARES = (0.35, 1)
STREAMS = (1, len(REPLAYED))


class Recorder(CpuKernels):
    """Notes each router's choices, and those that it would make from the input of the router before it."""

    def __init__(self) -> None:
        super().__init__(torch.get_num_threads())
        torch.set_num_threads(1)
        self.routes: list[np.ndarray] = []

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        return step

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        self.last_product = x, weights
        return super().linear(x, weights)

    def route(self, logits: Tensor, routing: RoutingSpec, batch: Batch) -> tuple[Tensor, Tensor]:
        x, router = self.last_product
        ids, weights = super().route(logits, routing, batch)
        predicted = super().route(super().linear(self.earlier, router), routing, batch)[0] if self.routes else ids
        self.routes.append(np.stack([ids.numpy(), predicted.numpy()]))
        self.earlier: Activations = x
        return ids, weights


def record(path: Path) -> np.ndarray:
    """Return (ids and predictions, replies, tokens, layers, top_k). The first layer's predictions mean nothing."""
    metadata = open_model(path).metadata
    kernels = Recorder()
    prompts = PROFILED + REPLAYED
    tokenizer = Tokenizer(metadata)
    pages = CONTEXT // PAGE_TOKENS
    template = load_template(metadata, tokenizer)
    assert template, "the model has no chat template"
    runner = build(RunnerOptions(str(path), context=CONTEXT * len(prompts), slots=len(prompts), cache_ram=0), kernels)
    lengths = []
    steps = []
    endless = dict.fromkeys(tokenizer.stop_tokens, -math.inf)
    for slot, prompt in enumerate(prompts):
        tokens = template.encode([{"role": "user", "content": prompt}])
        admission = Admission(slot, Sampling(temperature=0.8, top_p=0.95, logit_bias=endless, seed=slot), [], [], [])
        span = Span(slot, 0, len(tokens), tokens, True, list(range(slot * pages, (slot + 1) * pages)))
        runner.launch(Step([admission], [], [span]))
        lengths.append(len(tokens))
        kernels.routes.clear()
    for index in range(TOKENS):
        runner.launch(Step([], [], [Span(slot, start + index, 1, [], True, []) for slot, start in enumerate(lengths)]))
        steps.append(np.stack(kernels.routes))
        kernels.routes.clear()
    return np.stack(steps).transpose(2, 3, 0, 1, 4)


def skewed(replies: int, tokens: int, layers: int, experts: int = 256, used: int = 8) -> np.ndarray:
    random = np.random.default_rng(0)
    share = common_share(experts, used, cached=0.37, hits=0.75)
    bias = share**0.5 * random.standard_normal((layers, experts))
    logits = (bias + (1 - share) ** 0.5 * random.standard_normal((tokens, layers, experts)) for _ in range(replies))
    return np.stack([np.argpartition(-each, used)[..., :used].astype(np.int32) for each in logits])


def filled_placement(ids: np.ndarray, cached: float, scoring: Scoring, profiled: bool) -> tuple[Placement, int]:
    """Return a placement as a server starts with it, and its number of slots."""
    layers = ids.shape[2]
    experts = int(ids.max()) + 1
    counts = [np.bincount(ids[: len(PROFILED), :, layer].ravel(), minlength=experts) for layer in range(layers)]
    pool = PoolDivision(vram_slots=round(cached * experts * layers), ram_slots=0, stream_slots=0, frozen_slots=0)
    placement = Placement([(experts, 0)] * layers, [pool], scoring)
    placement.restart(counts if profiled else None)
    for layer in range(layers):
        placement.fill_vram(layer)
    return placement, pool.vram_slots


def replay(
    ids: np.ndarray,
    cached: float,
    streams: int,
    share: float,
    scoring: Scoring = DEFAULT_SCORING,
    profiled: bool = True,
    predicted: np.ndarray | None = None,
    prefetch: int = 0,
) -> Statistics:
    """`ids` and `predicted` are (replies, tokens, layers, used)."""
    layers = ids.shape[2]

    def steps(trace: np.ndarray) -> np.ndarray:
        groups = trace[len(PROFILED) :].reshape(-1, streams, *trace.shape[1:])
        return np.ascontiguousarray(groups.transpose(0, 2, 3, 1, 4)).reshape(-1, layers, streams, trace.shape[-1])

    placement, _ = filled_placement(ids, cached, scoring, profiled)
    placement.upload_share = share
    placement.prefetch = prefetch
    for chosen, guessed in zip(steps(ids), steps(ids if predicted is None else predicted), strict=True):
        for layer in range(layers):
            placement.route(layer, chosen[layer], guessed[layer + 1] if prefetch and layer + 1 < layers else None)
    return placement.statistics()


def hit_rate(statistics: Statistics) -> str:
    return f"{statistics.hits / statistics.routes:6.1%}"


def compare_policies(traces: dict[str, np.ndarray], profiled: bool) -> None:
    print("Hit rate with one half-life, in tokens, and with the learned mixture; the static cache has the profile")
    print("routing cached streams share static", *(f"{half_life:6}" for half_life in HALF_LIVES), "Strata")
    scorings = [Scoring(half_life, recent_weight=1, learning_rate=0) for half_life in HALF_LIVES] + [DEFAULT_SCORING]
    for (name, ids), cached in product(traces.items(), CACHED):
        static = hit_rate(replay(ids, cached, STREAMS[-1], share=0))
        for streams, share in product(STREAMS, SHARES):
            rates = (hit_rate(replay(ids, cached, streams, share, scoring, profiled)) for scoring in scorings)
            print(f"{name:7} {cached:6.0%} {streams:7} {share:5}", static, *rates, flush=True)


def judge_prefetch(ids: np.ndarray, predicted: np.ndarray, profiled: bool) -> None:
    right = (predicted[:, :, 1:, :, None] == ids[:, :, 1:, None, :]).any(-1).mean((0, 1, 2))
    print(f"\nThe layer before predicts {right.mean():.1%} of a layer's experts; by rank:", *np.round(right, 2))
    print("cached streams prefetch   hits  prefetches used  a layer and step: uploads, routes on the CPU")
    for cached, streams, prefetch in product(CACHED, STREAMS, (0, 1, 2)):
        totals = replay(ids, cached, streams, SHARES[0], profiled=profiled, predicted=predicted, prefetch=prefetch)
        calls = totals.routes / streams / ids.shape[-1]
        used = f"{totals.prefetches_used / totals.prefetched:.1%}" if totals.prefetched else "-"
        work = f"{(totals.uploads + totals.prefetched) / calls:26.2f} {totals.computed / calls:18.2f}"
        print(f"{cached:6.0%} {streams:7} {prefetch:8} {hit_rate(totals)} {used:>19} {work}", flush=True)


def after_long_prompt(ids: np.ndarray, cached: float, seeds: bool) -> tuple[float, float]:
    """Return the hit rate of a reply's start after a layerwise prefill, and the share of slots that seeds took.

    Each reply's first tokens stand for the end of a prompt, whose buffers had borrowed a quarter of the slots.
    """
    placement, slots = filled_placement(ids, cached, DEFAULT_SCORING, profiled=True)
    placement.upload_share = SHARES[0]
    layers = range(ids.shape[2])
    experts = int(ids.max()) + 1
    seeded = 0
    for reply in ids[len(PROFILED) :]:
        placement.resize(0, range(slots // 4, slots))
        for layer, part in product(layers, stream_parts(experts, slots // 8)):
            placement.stream(layer, part.start, part.stop)
        placement.resize(0, range(slots))
        if seeds:
            for layer in layers:
                placement.observe(layer, reply[:SEED_ROWS, layer])
            placement.choose_seeds()
            seeded += sum(np.count_nonzero(placement.fill_vram(layer) >= UPLOAD) for layer in layers)
        for token, layer in product(reply[SEED_ROWS:], layers):
            placement.route(layer, token[layer])
    totals = placement.statistics()
    return totals.hits / totals.routes, seeded / slots / len(REPLAYED)


def judge_seeds(ids: np.ndarray) -> None:
    print(f"\nThe first {TOKENS - SEED_ROWS} tokens after a layerwise prefill")
    print("cached  hits without seeds  with seeds  slots seeded")
    for cached in CACHED:
        unseeded, _ = after_long_prompt(ids, cached, seeds=False)
        seeded, share = after_long_prompt(ids, cached, seeds=True)
        print(f"{cached:6.0%} {unseeded:19.1%} {seeded:11.1%} {share:13.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--traces", type=Path, help="read the routing from this file if it exists, else write it there")
    parser.add_argument("--cold", action="store_true", help="start without a profile")
    args = parser.parse_args()

    if args.traces and args.traces.exists():
        ids, predicted = np.load(args.traces).values()
    else:
        ids, predicted = record(args.file)
        if args.traces:
            with args.traces.open("wb") as file:
                np.savez_compressed(file, ids=ids, predicted=predicted)
    compare_policies({"real": ids, "skewed": skewed(*ids.shape[:3])}, not args.cold)
    judge_prefetch(ids, predicted, not args.cold)
    judge_seeds(ids)


if __name__ == "__main__":
    main()

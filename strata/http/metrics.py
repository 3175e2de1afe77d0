"""The figures behind /metrics and /health. Those that llama-server has keep its names, for its dashboards."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from strata.http.answer import Answer
from strata.http.service import Service
from strata.messages import ExpertStats
from strata.scheduler.engine import Engine

COUNTERS = {
    "prompt_tokens": "Prompt tokens computed.",
    "prompt_tokens_cached": "Prompt tokens taken from the cache.",
    "prompt_seconds": "Time that requests spent on their prompts.",
    "tokens_predicted": "Tokens generated.",
    "tokens_predicted_seconds": "Time that requests spent generating.",
    "spec_decode_num_draft_tokens": "Tokens drafted.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
}


def _work(answer: Answer) -> dict[str, float]:
    """Return the work done so far. No figure ever falls, and an abandoned prompt counts as far as it got."""
    work: Counter[str] = Counter()
    for generation, reply in zip(answer.generations, answer.replies, strict=True):
        wanted_no_reply = generation.request.max_tokens == 0 and generation.finish == "length"
        prompt_is_whole = reply.count > 0 or wanted_no_reply
        prompt_ended = generation.first_token_at if prompt_is_whole else generation.admitted_at
        figures: dict[str, Any] = {
            "prompt_tokens": max(0, generation.processed - generation.cached),
            "prompt_tokens_cached": generation.cached,
            "prompt_seconds": max(0, prompt_ended - generation.admitted_at),
            "tokens_predicted": reply.count,
            "tokens_predicted_seconds": generation.last_token_at - generation.first_token_at,
            "spec_decode_num_draft_tokens": generation.drafted,
            "spec_decode_num_accepted_tokens": generation.drafts_accepted,
            # For the averages: only whole prompts are timed, and a first token comes out of the prompt's time.
            "timed_prompt_tokens": max(0, generation.processed - generation.cached) if prompt_is_whole else 0,
            "timed_reply_tokens": max(0, reply.count - 1),
        }
        work.update(figures)
    return dict(work)


def _process_metrics(namespace: str, pid: int | None) -> Iterator[Metric]:
    if pid:
        yield from ProcessCollector(namespace, lambda: pid, registry=None).collect()


def _labelled_by_stage(stages: list[Iterable[Metric]], prefix: str = "strata_") -> Iterator[Metric]:
    """Join each stage's metrics into families with the label `stage`. `prefix` takes the place of "strata_"."""
    families: dict[str, Metric] = {}
    for stage, metrics in enumerate(stages):
        for metric in metrics:
            name = metric.name.replace("strata_", prefix, 1)
            family = families.setdefault(name, Metric(name, metric.documentation, metric.type))
            for sample in metric.samples:
                labels = sample.labels | {"stage": str(stage)}
                family.add_sample(sample.name.replace("strata_", prefix, 1), labels, sample.value)
    yield from families.values()


def _stage_metrics(engine: Engine, stage: int) -> Iterator[Metric]:
    info = engine.ready.stages[stage]
    totals = engine.stage_totals[stage]
    yield GaugeMetricFamily("strata_layers", "Layers that the stage has.", info.num_layers)
    yield GaugeMetricFamily("strata_vram_bytes", "VRAM that the plan takes.", 0 if engine.asleep else info.vram_bytes)
    yield CounterMetricFamily("strata_busy_seconds", "Time spent on steps, but not in waiting.", totals.seconds)
    if experts := totals.experts.totals():
        yield from _expert_metrics(experts, on_gpu=info.device != "cpu")


def _expert_metrics(experts: ExpertStats, on_gpu: bool) -> Iterator[Metric]:
    routes = CounterMetricFamily("strata_expert_routes", "Routes, by where they found their expert.", labels=["tier"])
    sizes = GaugeMetricFamily("strata_expert_bytes", "Bytes of experts in each tier.", labels=["tier"])
    for tier, count, size in (
        ("vram", experts.vram_routes, experts.vram_bytes),
        ("ram", experts.ram_routes, experts.ram_bytes),
        ("file", experts.file_routes, experts.file_bytes),
    ):
        routes.add_metric([tier], count)
        sizes.add_metric([tier], size)
    yield routes
    yield sizes
    for name, meaning, value in (
        ("strata_expert_uploaded_bytes", "Bytes of experts copied from RAM to VRAM.", experts.bytes_uploaded),
        ("strata_expert_read_bytes", "Bytes of experts read from the model's file.", experts.bytes_read),
        ("strata_expert_read_wait_seconds", "Time that steps waited for the model's file.", experts.read_wait_seconds),
    ):
        yield CounterMetricFamily(name, meaning, value)
    all_routes = experts.vram_routes + experts.ram_routes + experts.file_routes
    if all_routes and (on_gpu or experts.vram_bytes):
        meaning = "Share of routes to experts that were on the GPU."
        yield GaugeMetricFamily("strata_expert_hit_ratio", meaning, experts.vram_routes / all_routes)


class Metrics:
    """A Prometheus collector. Requests in flight count too, so that a rate is live."""

    def __init__(self) -> None:
        self._finished: Counter[str] = Counter()
        self._service: Service | None = None
        self._runner_pids: Callable[[], list[int | None]] = list

    def watch(self, service: Service, runner_pids: Callable[[], list[int | None]]) -> None:
        self._service = service
        self._runner_pids = runner_pids
        service.observers.append(lambda answer: self._finished.update(_work(answer)))

    def stuck(self) -> bool:
        return self._service is not None and self._service.engine.stuck

    def collect(self) -> Iterator[Metric]:
        yield from _process_metrics("strata", os.getpid())
        runners: list[Iterable[Metric]] = [_process_metrics("strata_runner", pid) for pid in self._runner_pids()]
        yield from runners[0] if len(runners) == 1 else _labelled_by_stage(runners)
        if self._service is None:
            return
        engine = self._service.engine
        ready = engine.ready
        stats = engine.stats()
        totals = self._finished.copy()
        for answer in self._service._answers:
            totals.update(_work(answer))
        for name, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, totals[name])
        yield CounterMetricFamily("strata_runner_restarts", "Runner processes that were replaced.", stats.restarts)
        yield CounterMetricFamily("strata_failed_wakes", "Loads after a sleep that failed.", engine.failed_wakes)

        prefill = totals["timed_prompt_tokens"] / (totals["prompt_seconds"] or 1)
        decode = totals["timed_reply_tokens"] / (totals["tokens_predicted_seconds"] or 1)
        for name, meaning, value in (
            ("llamacpp:prompt_tokens_seconds", "A request's prompt tokens per second, since the start.", prefill),
            ("llamacpp:predicted_tokens_seconds", "A request's reply tokens per second, since the start.", decode),
            ("llamacpp:requests_processing", "Sequences that hold a slot.", stats.running),
            ("llamacpp:requests_deferred", "Sequences in the queue.", stats.waiting),
            ("strata_kv_pages", "Pages in the KV pool.", stats.pages),
            ("strata_kv_borrowed_pages", "Pages that take VRAM from the expert slots.", stats.pages_borrowed),
            ("strata_kv_pages_used", "Pages that running sequences hold.", stats.pages_used),
            ("strata_kv_pages_cached", "Pages that only the cache holds.", stats.pages_cached),
            ("strata_kv_pages_free", "Pages that hold nothing.", stats.pages_free),
            ("strata_vram_bytes", "VRAM that the plan takes.", 0 if engine.asleep else ready.vram_bytes),
            ("strata_sleeping", "1 while the model is unloaded for being idle, or is waking.", int(engine.asleep)),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        if stats.experts is not None:
            yield from _expert_metrics(stats.experts, on_gpu=ready.device != "cpu")
        stages: list[Iterable[Metric]] = [_stage_metrics(engine, stage) for stage in range(len(ready.stages))]
        yield from _labelled_by_stage(stages, "strata_stage_")

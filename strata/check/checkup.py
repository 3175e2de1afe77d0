"""Runs the chosen parts in order, with as few starts of the model as they allow."""

import multiprocessing
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from strata.chat.tokenizer.tokenizer import Tokenizer
from strata.check.bits import compare_bits
from strata.check.client import LoadedModel
from strata.check.distance import distance, perplexity
from strata.check.loading import load
from strata.check.machine import describe_machine
from strata.check.passage import passage_tokens
from strata.check.report import Report
from strata.check.rounding import compare_runs, judge, read_whole
from strata.check.speeds import measure_speeds
from strata.errors import StrataError
from strata.messages import RunnerOptions, Token
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile

PARTS = ("hardware", "rounding", "speed", "bits", "cpu")
MIN_CONTEXT = 1024  # with less, batched requests would preempt each other


class Checkup:
    def __init__(self, options: RunnerOptions, parts: set[str], report: Report) -> None:
        self.options = replace(options, expert_profile_save="none", slot_save_path=None)
        self.parts = parts
        self.report = report
        self.file = open_model(Path(options.model))
        self.passage = passage_tokens(Tokenizer(self.file.metadata))
        self.whole_on_gpu: list[Token] | None = None

    async def run(self) -> None:
        self.report.fact("model", describe_model(self.file))
        for name, value in describe_machine().items():
            self.report.fact(name, value)
        if "hardware" in self.parts:
            with self._section("Hardware"):
                self._measure_hardware()

        as_served = self.parts - {"hardware"} if self.options.deterministic else self.parts - {"hardware", "bits"}
        if as_served:
            with self._section("The model, as served"):
                await self._check_model(self.options, as_served)
        if "bits" in self.parts - as_served:
            with self._section("The model, with --deterministic"):
                await self._check_model(replace(self.options, deterministic=True), {"bits"})
        if self.whole_on_gpu and "cpu" in self.parts:
            with self._section("The model on the CPU"):
                await self._compare_with_cpu(self.whole_on_gpu)
        self.report.conclude()

    @contextmanager
    def _section(self, title: str) -> Iterator[None]:
        """An error fails the check, but the later sections still run, since they may help to explain it."""
        self.report.section(title)
        try:
            yield
        except StrataError as error:
            self.report.verdict(title, False, str(error))

    def _measure_hardware(self) -> None:
        for device in dict.fromkeys([stage.device for stage in self.options.stages] or [self.options.device]):
            self._measure_device(device)

    def _measure_device(self, device: str) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                facts = process.submit(_measure_in_child, device, self.options.threads).result()
            except (BrokenProcessPool, RuntimeError, OSError) as error:  # torch raises CUDA's errors as RuntimeError
                raise StrataError(str(error).partition("\n")[0]) from None
        for name, value in facts.items():
            self.report.fact(name, value)

    async def _check_model(self, options: RunnerOptions, parts: set[str]) -> None:
        async with load(options, self.report) as model:
            if model.ready.context < MIN_CONTEXT:
                raise StrataError(f"the check needs a context of {MIN_CONTEXT} tokens, not {model.ready.context}")
            if parts & {"rounding", "cpu"}:
                whole = await self._read_whole(model)
                if model.ready.device != "cpu":
                    self.whole_on_gpu = whole
                elif "cpu" in parts:
                    self.report.skip("GPU vs CPU", "because the model runs on the CPU")
                if "rounding" in parts:
                    await compare_runs(model, self.passage, whole, self.report)
            if "speed" in parts:
                await measure_speeds(model, self.passage, self.report)
            if "bits" in parts:
                await compare_bits(model, self.passage, self.report)

    async def _compare_with_cpu(self, whole_on_gpu: list[Token]) -> None:
        options = RunnerOptions(
            self.options.model,
            device="cpu",
            context=MIN_CONTEXT,
            slots=1,
            threads=self.options.threads,
            ram=self.options.ram,
            cache_ram=0,
            mtp=0,
            rope=self.options.rope,
            kv_bits=self.options.kv_bits,
        )
        async with load(options, self.report) as model:
            whole_on_cpu = await self._read_whole(model)
            judge("GPU vs CPU", [distance(whole_on_cpu[1:], whole_on_gpu[1:])], self.report)

    async def _read_whole(self, model: LoadedModel) -> list[Token]:
        whole = await read_whole(model, self.passage)
        self.report.fact("perplexity", f"{perplexity(whole):.2f} on {len(whole)} tokens")
        return whole


def describe_model(file: ModelFile) -> str:
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.data.nbytes
    types = " ".join(name for name, _ in sizes.most_common())
    return f"{file.path.name}: {file.metadata.get('general.architecture')}, {sizes.total() / 2**30:.2f} GiB of {types}"


def _measure_in_child(device: str, threads: int | None) -> dict[str, str]:
    from strata.check.hardware import measure_hardware  # it imports torch, which only the child needs

    return measure_hardware(device, threads)

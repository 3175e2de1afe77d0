"""Whole models with their experts split. Without a GPU, the kernels are interpreted against the real dispatcher."""

import json
from types import SimpleNamespace

import pytest
import torch

from strata.errors import RunnerError
from strata.experts.division import stream_parts
from strata.experts.layer import Experts
from strata.experts.pools import vram_layout
from strata.kernels.gpu.offload.doorbell import Answer, Doorbell
from strata.kernels.mailbox import ELSEWHERE, NO_PREDICTION, UPLOAD, Mailbox, Upload
from strata.kernels.specs import RELU2
from strata.runner.shapes import CHUNK_GRAPH_ROWS
from strata.weights.stored import SUPPORTED_TYPES
from tests.backends import HAS_GPU, backend
from tests.driver import divergences, read, start
from tests.experts.test_dispatcher import listed
from tests.kernels.weights import random_weight
from tests.models.test_families import text, transformers_logits

pytestmark = pytest.mark.gpu

SMALL = "granitemoe-odd"
COUNTS = [1, 4, 1, 1, 12, 2, 80, 1, 1, 8, 1] if HAS_GPU else [1, 1]
TOKENS = text(sum(COUNTS))
PATHS = {
    "none resident": {"expert_share": 0.0},
    "cpu": {"expert_share": 0.4, "pcie_frac": 0.0},
    "cpu and pcie": {"expert_share": 0.4, "pcie_frac": 0.5, "prefetch": 2},
    "pcie": {"expert_share": 0.6, "pcie_frac": 1.0},
    "streamed": {"expert_share": 0.6, "hybrid_rows": 0},
    "frozen": {"expert_share": 0.8, "hybrid_rows": 4, "deterministic": True},
    "all in slots": {"expert_share": 1.0},
}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="too slow to interpret")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("variant", [SMALL, pytest.param("nemotron-puzzle", marks=needs_gpu)])
def test_every_path_equals_transformers(tiny, variant, path):
    model, file = tiny(variant)
    runner = start(file, "gpu", threads=2, **PATHS[path])
    logits, positions = read(runner, TOKENS, COUNTS)
    assert divergences(transformers_logits(model, TOKENS)[positions], logits).median() < 5e-5
    totals = runner.experts.placement.statistics()
    expected = {
        "none resident": totals.computed == totals.routes > 0,
        "cpu": totals.computed > 0 and totals.hits > 0 and not totals.uploads,
        "cpu and pcie": totals.computed > 0 and totals.uploads > 0 and totals.prefetched > 0,
        "pcie": totals.uploads > 0,
        "streamed": totals.streamed > 0 and not totals.routes,
        "frozen": totals.computed > 0 and not totals.uploads,
        "all in slots": totals.hits == totals.routes > 0,
    }
    assert expected[path], totals
    assert (runner.ready.min_chunk_rows == runner.ready.max_rows) == (path != "none resident")


@pytest.mark.parametrize("path", ["cpu and pcie", "streamed"])
def test_biased_experts_split_too(tiny, path):
    test_every_path_equals_transformers(tiny, "gpt-oss-odd", path)


@needs_gpu
@pytest.mark.parametrize("path", ["cpu and pcie", "streamed"])
@pytest.mark.parametrize("variant", ["deepseek4-odd", "qwen4exp-odd"])
def test_the_flash_families_split_too(tiny, variant, path):
    model, file = tiny(variant)
    logits, positions = read(start(file, "gpu", threads=2, **PATHS[path]), TOKENS, COUNTS)
    assert divergences(transformers_logits(model, TOKENS)[positions], logits).median() < 3e-3


@needs_gpu
@pytest.mark.parametrize("path", PATHS)
def test_quantised_experts_agree_wherever_they_are(tiny, path):
    file = tiny("granitemoe", "q4_0")[1]
    resident, split = (read(start(file, "gpu", threads=2, **more), TOKENS, COUNTS)[0] for more in ({}, PATHS[path]))
    assert divergences(resident, split).median() < 2e-3


@needs_gpu
@pytest.mark.parametrize("rows", [200, 600])  # The first runs as a graph.
@pytest.mark.parametrize(("variant", "limit"), [(SMALL, 5e-5), ("deepseek4-odd", 3e-3)])  # its top-k flips
def test_a_long_step_is_split_and_prefetches_unasked(tiny, variant, limit, rows):
    (model, file), tokens = tiny(variant), text(rows + 20)
    runner = start(file, "gpu", threads=2, expert_share=0.7, pcie_frac=0.3, prefetch=0, hybrid_rows=1024)
    logits, positions = read(runner, tokens, [rows] + [1] * 20)
    assert divergences(transformers_logits(model, tokens)[positions], logits).median() < limit
    totals = runner.experts.placement.statistics()
    assert totals.computed > 0 and totals.prefetched > 0 and not totals.streamed


def test_steps_are_split_up_to_the_size_where_streaming_wins(tiny):
    experts = start(tiny(SMALL)[1], "gpu", threads=2, expert_share=0.6).experts

    def most(row_cost, max_rows):
        tried, graphs = set(), {}

        def time_step(rows, seed):
            """The first step of each kind is much slower. A graph stays what it was when it was captured."""
            split, before = rows <= experts.executor.cpu_rows, len(tried)
            if rows <= CHUNK_GRAPH_ROWS:
                split = graphs.setdefault(rows, split)
            tried.add((rows, split))
            return (rows * row_cost if split else 500 + rows / 4) + 5000 * (len(tried) - before)

        timer = SimpleNamespace(time_step=time_step, max_rows=max_rows, forget_graphs=graphs.clear)
        return experts.calibration.measure_split_rows(timer)

    assert [most(row_cost, 4096) for row_cost in (9, 3, 1, 0.35, 0.1)] == [64, 128, 512, 2048, 4096]
    assert most(0.1, 700) == 512


@needs_gpu
def test_frozen_placement_repeats_bit_for_bit(tiny):
    runner = start(tiny("granitemoe", "q4_0")[1], "gpu", threads=2, **PATHS["frozen"])
    first = read(runner, TOKENS, COUNTS)[0]
    read(runner, text(len(TOKENS), seed=1), COUNTS)
    assert torch.equal(read(runner, TOKENS, COUNTS)[0], first)


def test_the_gpu_gives_up_on_workers_that_do_not_answer(tiny):
    runner = start(tiny(SMALL)[1], "gpu", threads=2, expert_share=0.5)
    runner.experts.doorbell.max_polls = 200
    runner.experts.dispatcher.close()
    with pytest.raises(RunnerError, match="stopped answering"):
        read(runner, TOKENS[:1], [1])


def test_the_next_start_places_the_experts_that_this_one_used(tiny, tmp_path):
    file, saved = tiny(SMALL)[1], str(tmp_path / "profile.json")
    flags = {"threads": 2, "expert_share": 0.6, "pcie_frac": 0.0, "expert_profile": saved, "expert_profile_save": saved}
    for _ in range(2):
        runner = start(file, "gpu", **flags)
        read(runner, TOKENS[:1], [1])
        runner.experts.save(closing=True)
    totals = runner.experts.placement.statistics()
    assert totals.hits == totals.routes == 9  # three experts in each of three layers
    assert sum(map(sum, json.loads((tmp_path / "profile.json").read_text())["counts"])) == 18


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_a_kernel_uploads_the_bytes_that_loading_does(type):
    gpu = backend("gpu")
    layer = Experts([random_weight(type, 3, 5, 768), random_weight(type, 3, 7, 256)], RELU2, 1, None)
    host = [torch.tensor(each.data).flip(0) for each in layer.stored]  # An expert's slot in RAM is not its number.
    host = [stack.pin_memory() if HAS_GPU else stack for stack in host]
    layout = vram_layout(layer)
    slots = layout.stacks(torch.zeros(4 * layout.size, dtype=torch.uint8, device=gpu.device))
    doorbell = Doorbell(gpu, Mailbox.allocate(1, 1, 1, 1, pinned=HAS_GPU))
    doorbell.upload(layer.weights_in(slots), layer.weights_in(host), [Upload(2, 0, 0), Upload(1, 1, 3)])
    for stored, filled in zip(layer.stored, slots, strict=True):
        assert torch.equal(filled[[0, 3]], gpu.load_matrices(stored)[0].data[[2, 1]]) and not filled[1:3].any()


@pytest.mark.parametrize(("num_uploads", "num_prefetches"), [(0, 0), (21, 22), (22, 21), (512, 300)])
def test_a_plan_reaches_the_device_whole(num_uploads, num_prefetches):
    gpu, mailbox = backend("gpu"), Mailbox.allocate(1, 1, 1, 512, pinned=HAS_GPU)
    doorbell, answer = Doorbell(gpu, mailbox), Answer(512, gpu.device)
    for words, count in (mailbox.uploads, num_uploads), (mailbox.prefetches, num_prefetches):
        words.random_(1, 1000)[0] = count
    mailbox.slots[:3] = torch.tensor([5, UPLOAD + 6, ELSEWHERE])
    mailbox.planned[0] = 1
    doorbell.ask_for_route(answer, 0, 1, NO_PREDICTION)
    assert answer.slots[:3].tolist() == [5, 6, ELSEWHERE]
    assert listed(answer.uploads.cpu()) == listed(mailbox.uploads)
    assert listed(answer.prefetches.cpu()) == listed(mailbox.prefetches)


@pytest.mark.parametrize(("cpu_routes", "done", "added", "late"), [(0, 0, 0, False), (2, 1, 7, False), (2, 0, 0, True)])
def test_the_gpu_waits_for_the_cpu_only_if_that_has_routes(cpu_routes, done, added, late):
    """A sum that is late here never comes, so the GPU gives up on it."""
    gpu, mailbox = backend("gpu"), Mailbox.allocate(2, 1, 32, 8, pinned=HAS_GPU)
    doorbell = Doorbell(gpu, mailbox)
    doorbell.max_polls = 200
    mailbox.planned[0], mailbox.cpu_routes[0], mailbox.done[0] = 1, cpu_routes, done
    mailbox.out.fill_(7)
    doorbell.ask_for_route(Answer(8, gpu.device), 0, 2, NO_PREDICTION)
    sums = doorbell.collect(torch.ones(2, 3, 32, device=gpu.device)).sum(1)
    assert (sums == 3 + added).all()
    assert mailbox.late[0] == late and doorbell.gave_up() == late


@pytest.mark.parametrize(("rows", "hidden_size"), [(16, 96), (17, 96), (67, 2048), (131, 2880), (21, 8200)])
def test_the_cpus_sum_is_added_once_to_the_first_part_of_each_row(rows, hidden_size):
    gpu, mailbox = backend("gpu"), Mailbox.allocate(rows, 1, hidden_size, 8, pinned=HAS_GPU)
    doorbell = Doorbell(gpu, mailbox)
    mailbox.planned[0], mailbox.cpu_routes[0], mailbox.done[0] = 1, 1, 1
    cpu_sums = mailbox.out.normal_(generator=torch.Generator().manual_seed(0)).view(rows, hidden_size)
    doorbell.ask_for_route(Answer(8, gpu.device), 0, rows, NO_PREDICTION)
    parts = torch.ones(rows + 1, 2, hidden_size, device=gpu.device)
    doorbell.collect(parts[:rows])
    expected = torch.ones(rows + 1, 2, hidden_size)
    expected[:rows, 0] += cpu_sums
    assert torch.equal(parts.cpu(), expected)


@pytest.mark.parametrize(("experts", "slots"), [(256, 3500), (512, 1200), (5, 2), (7, 9)])
def test_streamed_parts_cover_a_layer_and_fit_half_its_pool(experts, slots):
    parts = stream_parts(experts, slots // 2)
    assert [expert for part in parts for expert in part] == list(range(experts))
    assert all(0 < len(part) <= slots // 2 for part in parts)

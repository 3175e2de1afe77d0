"""Starting on the machines that people own: little pinned memory, a desktop on the card, and a second start."""

import asyncio
import logging
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from huggingface_hub import constants

from strata.kernels import pinned
from strata.kernels.gpu import GpuKernels
from strata.kernels.gpu.offload.doorbell import copy_programs
from strata.kernels.host import huge_pages
from strata.messages import RunnerOptions
from strata.runner import build
from strata.runner.memory import vram
from strata.scheduler.engine import Engine
from strata.server.process import RunnerProcess
from tests.backends import HAS_GPU
from tests.cards import CARDS
from tests.driver import NO_PROFILE, start
from tests.experts.test_ram import cuda  # noqa: F401
from tests.models.test_families import text, transformers_logits
from tests.runner.local import ask

MIB, GIB = 1 << 20, 1 << 30


def test_an_optional_pin_leaves_room_for_the_essential_buffers(cuda):  # noqa: F811
    register = cuda.cudaHostRegister

    def within_limit(address, size, flags):
        return 2 if sum(cuda.pinned.values()) + size > 512 * MIB else register(address, size, flags)

    cuda.cudaHostRegister = within_limit
    large, small = huge_pages(500 * MIB), huge_pages(100 * MIB)
    with pytest.raises(pinned.NoRoom, match=r"could not pin 0\.5 GiB"):
        pinned.pin(large, large)
    pinned.pin(small, small)
    assert list(cuda.pinned.values()) == [100 * MIB]


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
async def test_a_runner_serves_where_little_can_be_pinned(tiny, tmp_path, monkeypatch, capfd):
    """The limit is below what an optional pin needs at the start, so the embedding and the experts do without."""
    cudart = f'-DCUDART="libcudart.so.{torch.version.cuda.split(".")[0]}"'
    source, library = Path(__file__).with_name("pin_limit.cpp"), tmp_path / "limit.so"
    subprocess.check_call(
        ["g++", "-std=c++20", "-shared", "-fPIC", cudart, f"-DLIMIT={256 * MIB}", source, "-o", library]
    )
    monkeypatch.setenv("LD_PRELOAD", str(library))
    model, path = tiny("qwen35moe")
    options = RunnerOptions(str(path), "cuda", context=1024, slots=1, threads=2, mtp=0, expert_share=0.5, **NO_PROFILE)
    runner = await RunnerProcess.spawn(options)
    try:
        engine = Engine(runner, await runner.ready())
        running = asyncio.create_task(engine.run())
        await ask(engine, text(100))
        cached, tokens = await ask(engine, text(100))
        running.cancel()
    finally:
        await runner.close()
    expected = transformers_logits(model, text(100))[-1].log_softmax(0)
    assert cached > 90 and tokens[0].id == expected.argmax() and abs(tokens[0].logprob - expected.max()) < 0.1
    log = capfd.readouterr().out
    assert all(words in log for words in ("embedding stays in VRAM", "small pinned ring"))


@pytest.fixture
def card(monkeypatch):
    """Stands in for a card of 12 GiB with 11 free."""
    fake = SimpleNamespace(display=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (11 * GIB, 12 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-1234": fake}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDisplayActive", lambda handle: int(handle.display))
    return fake


def test_a_card_that_drives_a_display_keeps_room_for_it(card, monkeypatch):
    monkeypatch.setattr(vram, "is_wsl", lambda root: False)
    device = torch.device("cuda")
    headless = vram.VramMeter(None, device).budget
    card.display = True
    assert vram.VramMeter(None, device).budget == headless - GIB
    assert vram.VramMeter(11.5, device).budget == 11.5 * GIB

    # --fit-target takes the place of that room, and yields to --vram.
    second = torch.device("cuda", 1)
    assert vram.VramMeter(None, second, (0,)).budget == headless
    assert vram.VramMeter(None, second, (512, 2048)).budget == headless - 2 * GIB
    assert vram.VramMeter(None, torch.device("cuda", 2), (512, 2048)).budget == headless - GIB
    assert vram.VramMeter(8, second, (512,)).budget == 8 * GIB


def test_stages_on_one_card_share_it_evenly(card, monkeypatch):
    monkeypatch.setattr(vram, "is_wsl", lambda root: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (23 * GIB, 24 * GIB))
    meter = vram.VramMeter(None, torch.device("cuda"), sharing=2)
    assert (meter.budget, meter.runtime) == (12 * GIB, GIB // 2 + vram.LATER_BYTES)


def test_any_card_may_drive_a_display_under_wsl2(card, tmp_path):
    assert not vram.drives_display(torch.device("cuda"), tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    assert vram.drives_display(torch.device("cuda"), tmp_path)


@pytest.mark.parametrize("arch", CARDS)
def test_the_background_copy_leaves_most_registers_to_the_step(arch):
    """A program has 512 threads of at most 64 registers, and a multiprocessor 65,536."""
    card = CARDS[arch]
    assert 0 < copy_programs(card, background=True) * 512 * 64 <= card.multiprocessors * 65536 / 4


@pytest.fixture
def calibrated(tiny, tmp_path, monkeypatch):
    """Starts a runner and tunes it on made-up times. Gives its settings, and the number of steps that were timed."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))

    def tune(variant="granitemoe-odd", warming=0.0, **flags):
        experts = start(tiny(variant)[1], "gpu", **{"threads": 2, "expert_share": 0.5} | flags).experts
        placement, executor, steps = experts.placement, experts.executor, []

        def time_step(rows, seed):
            steps.append(rows)
            if rows <= 8:
                return 2 + abs(placement.upload_share - 0.45) + abs(placement.prefetch - 2) - warming * len(steps)
            return 1 if rows <= min(256, executor.cpu_rows) else 2

        experts.calibrate(SimpleNamespace(time_step=time_step, forget_graphs=lambda: None, max_rows=512))
        return (placement.upload_share, placement.balancing, placement.prefetch, executor.cpu_rows), len(steps)

    return tune


def test_a_second_start_takes_the_measured_settings(calibrated):
    settings, steps = calibrated()
    assert settings == (0.45, True, 2, 256) and steps > 0
    assert calibrated() == (settings, 0)
    assert calibrated(expert_share=0.51) == (settings, 0)


def test_a_later_candidate_does_not_win_because_steps_keep_getting_faster(calibrated):
    """A candidate's four steps gain more than the 0.1 that separates neighbouring shares."""
    assert calibrated(warming=0.03, prefetch=0)[0][0] == 0.45


@pytest.mark.parametrize("change", [{"threads": 1}, {"expert_share": 0.7}, {"prefetch": 4}], ids=str)
def test_another_plan_is_measured_anew_and_both_are_kept(calibrated, change):
    calibrated()
    settings, steps = calibrated(**change)
    assert steps > 0 and settings[2] == change.get("prefetch", 2)
    assert calibrated()[1] == calibrated(**change)[1] == 0


@pytest.mark.parametrize(
    "damage", ["", "{", '{"pcie_frac": 7, "prefetch": 0, "prefetch_from_rows": 1, "hybrid_rows": 1}']
)
def test_damaged_settings_are_measured_again(calibrated, tmp_path, caplog, damage):
    settings, steps = calibrated()
    (file,) = tmp_path.glob("strata/calibration/*.json")
    file.write_text(damage)
    with caplog.at_level(logging.WARNING):
        assert calibrated() == (settings, steps)
    assert "Measuring again" in caplog.text and calibrated()[1] == 0


def test_measuring_a_step_leaves_no_state_behind(tiny):
    loaded = build.load(RunnerOptions(str(tiny("gemma4-odd")[1])), GpuKernels(torch.device("cpu"), CARDS[90]))
    stand_ins = []

    def note_stand_ins(step):
        stand_ins.extend(weakref.ref(state.tensor) for state in loaded.states)
        return 0

    loaded.forward.kernels.working_bytes = note_stand_ins
    build.working_bytes(loaded, rows=8)
    assert stand_ins and not any(each() is not None for each in stand_ins)

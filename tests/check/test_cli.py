"""The command, with real runner processes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from strata.check.cli import main, parse_args
from strata.check.report import Report
from tests.backends import HAS_GPU


@pytest.mark.gpu
def test_a_whole_report_with_no_private_path_and_nothing_written(tiny, tmp_path):
    folder = tmp_path / "my secret project"
    folder.mkdir()
    model = shutil.copy(tiny("granitemoe", "q8_0")[1], folder)
    profile = folder / "profile.json"
    flags = ["-t", "2", "-c", "1024", "-np", "2", "-cram", "64", "--expert-share", "0.5", "--expert-profile", profile]
    environment = os.environ | {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "strata.check", model, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    expected = [
        r"granitemoe-q8_0\.gguf: granitemoe",
        re.escape(torch.__version__),
        r"RAM read +[\d.]+ GB/s",
        r"KV, 1024 tokens",
        r"perplexity +[\d.]+ on 512 tokens",
        r"prefill, \d+ tokens +\d+ tokens/s",
        r"2 streams, in all +[\d.]+ tokens/s",
        r"drafts on vs off +ok .* [1-9]\d* accepted, [1-9]\d* rejected",
        r"\nPASSED",
        *([r"PCIe upload +[\d.]+ GB/s", r"GPU vs CPU +ok"] if HAS_GPU else [r"GPU vs CPU +skipped"]),
    ]
    for pattern in expected:
        assert re.search(pattern, done.stdout), done.stdout
    assert "secret" not in done.stdout
    assert not profile.exists()
    assert not list(tmp_path.rglob("expert-profiles/*"))


def test_a_model_that_does_not_start_still_gives_a_report(tiny, capsys):
    with pytest.raises(SystemExit) as ending:
        main([str(tiny("llama")[1]), "--device", "cuda:99", "--only", "bits"])
    assert ending.value.code == 1
    output = capsys.readouterr().out
    assert re.search(r"FAILED +there is no device 'cuda:99'", output)
    assert "Python" in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.gguf", "no such file"),
        ("m.gguf --only bytes", "must be some of hardware,"),
        ("m.gguf --only bits --skip bits", "nothing to check"),
        ("m.gguf -np 0", "must be from 1"),
        ("m.gguf --slot-save-path folder", "unrecognized arguments"),
    ],
)
def test_bad_input_is_named(capsys, words, cause):
    with pytest.raises(SystemExit) as ending:
        main(words.split())
    assert ending.value.code == 2
    assert re.fullmatch(f"strata-check: .*{cause}.*\n", capsys.readouterr().err)


def test_the_servers_flags_may_come_before_the_model():
    args = parse_args(["--vram", "12", "-ctk", "q8_0", "-ctv", "q8_0", "m.gguf", "--skip", "cpu,speed", "--mtp", "2"])
    assert (args.model, args.vram, args.kv_bits, args.mtp) == ("m.gguf", 12, 8, 2)
    assert args.parts == {"hardware", "rounding", "bits"}


def test_the_flags_that_choose_a_card_are_taken():
    assert parse_args(["m.gguf", "--device", "cuda:0,cuda:1", "-sm", "none", "-mg", "1"]).device == "cuda:1"


def test_private_folders_are_hidden_and_other_text_is_not(monkeypatch, capsys):
    monkeypatch.setenv("HOME", "/home/ann")
    report = Report()
    report.hide(Path("/home/ann/work/models"), "...")
    report.write("/home/ann/work/models/m.gguf, '/home/ann/.cache/p.json', /usr/lib/wsl/lib and 3 GB/s")
    assert capsys.readouterr().out == ".../m.gguf, '~/.cache/p.json', /usr/lib/wsl/lib and 3 GB/s\n"

"""Flash-Next's n-gram table is read from the model's file at every step."""

import os
import shutil

import pytest
import torch

from strata.errors import StrataError
from tests.driver import read, start


@pytest.fixture
def served(tiny, tmp_path):
    path = shutil.copy(tiny("qwen4exp-odd")[1], tmp_path / "m.gguf")
    os.utime(path, (0, 0))
    runner = start(path, "cpu")
    return path, lambda: read(runner, [5, 6, 7], [3])[0]


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(path.read_bytes()), lambda path: os.truncate(path, 0)]
)
def test_a_file_that_is_written_to_stops_the_runner(served, damage):
    path, logits = served
    logits()
    damage(path)
    with pytest.raises(StrataError, match=r"m\.gguf was truncated or overwritten"):
        logits()


def test_a_file_that_is_replaced_goes_on_as_it_was(served, tmp_path):
    path, logits = served
    before = logits()
    (tmp_path / "new").write_bytes(b"other")
    (tmp_path / "new").replace(path)
    assert torch.equal(logits(), before)

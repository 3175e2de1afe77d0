import random

import pytest
import torch

from strata.kernels.workspace import Workspace
from tests.backends import HAS_GPU

DEVICES = ["cpu", *["cuda"] * HAS_GPU]


@pytest.mark.parametrize("device", DEVICES)
def test_a_buffer_is_free_only_once_its_last_view_is_gone(device):
    workspace = Workspace(torch.zeros(2047, dtype=torch.uint8, device=device))
    view = workspace.empty((16, 16), torch.float32)[3:].view(torch.int32).flatten()
    assert workspace.in_use and workspace.empty((16, 24), torch.float32) is None
    del view
    assert not workspace.in_use and workspace.empty((16, 24), torch.float32).is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_are_aligned_and_touch_neither_each_other_nor_the_memory_around(device):
    rng, memory = random.Random(0), torch.zeros(30_000, dtype=torch.uint8, device=device)
    workspace, live, refused = Workspace(memory[1001:-1001]), {}, 0
    for mark in range(1, 300):
        buffer = workspace.empty((rng.randint(1, 40), 25), rng.choice([torch.float32, torch.int16]))
        refused += buffer is None
        if buffer is not None:
            assert buffer.data_ptr() % 512 == 0
            live[mark] = buffer.fill_(mark)
        if live and rng.random() < 0.8:
            mark = rng.choice(list(live))
            assert (live.pop(mark) == mark).all()
    assert refused and not memory[:1001].any() and not memory[-1001:].any()

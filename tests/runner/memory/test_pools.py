import pytest
import torch

from strata.runner.memory import pools
from strata.runner.memory.pools import PinnedOnUse
from tests.experts.test_ram import cuda  # noqa: F401


def test_the_cache_in_ram_is_pinned_a_chunk_ahead_of_its_use(cuda, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pools, "PINNED_CHUNK_BYTES", 3 * 4096)
    entries = PinnedOnUse(10, 4096, torch.device("cuda"), chunks_ahead=1)
    assert len(entries) == 10 and not cuda.pinned
    entries[1].fill_(7)
    entries.pinning.submit(lambda: None).result()
    assert list(cuda.pinned.values()) == [pools.HEADROOM_BYTES, 3 * 4096, 3 * 4096]
    for number in range(2, 10):
        entries[number].fill_(number)
    assert sum(cuda.pinned.values()) == pools.HEADROOM_BYTES + 10 * 4096
    assert [int(entries[number].max()) for number in range(10)] == [0, 7, *range(2, 10)]


def test_the_cache_in_ram_serves_unpinned_past_a_limit_and_leaves_headroom(cuda, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr(pools, "PINNED_CHUNK_BYTES", 4096)
    register, limit = cuda.cudaHostRegister, pools.HEADROOM_BYTES + 2 * 4096
    cuda.cudaHostRegister = lambda at, size, flags: (
        2 if sum(cuda.pinned.values()) + size > limit else register(at, size, flags)
    )
    entries = PinnedOnUse(4, 4096, torch.device("cuda"), chunks_ahead=8)
    assert not any(entries[number].any() for number in range(4))
    assert sum("--cache-ram will be slower" in message for message in caplog.messages) == 1
    assert list(cuda.pinned.values()) == [4096, 4096]


@pytest.mark.parametrize(("count", "pinned"), [(10, [pools.HEADROOM_BYTES, 3 * 4096]), (0, [])])
def test_only_the_first_chunk_is_pinned_before_any_use(cuda, monkeypatch, count, pinned):  # noqa: F811
    monkeypatch.setattr(pools, "PINNED_CHUNK_BYTES", 3 * 4096)
    entries = PinnedOnUse(count, 4096, torch.device("cuda"), chunks_ahead=8)
    entries.prepare()
    assert list(cuda.pinned.values()) == pinned

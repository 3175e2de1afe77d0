import random

import pytest
import torch

from strata.messages import Copy, Move
from strata.models.state import PerSequence
from strata.runner.memory.arena import Region, VramArena, with_workspace
from strata.runner.memory.plan import Plan
from strata.runner.memory.state import StateMemory


@pytest.mark.parametrize("seed", range(20))
def test_pages_and_expert_slots_never_share_a_byte(seed):
    rng = random.Random(seed)
    page_bytes, base = rng.choice([3, 16, 50]), rng.randint(1, 4)
    regions = [Region(size, rng.randint(1, size), 1) for size in rng.choices(range(1, 400), k=rng.randint(1, 4))]
    arena = VramArena(base, page_bytes, regions, torch.device("cpu"))
    assert arena.bytes_left(base) == [range(region.size) for region in regions]
    for limit in range(base, 1 + len(arena.page_numbers)):
        arena.pages.zero_()
        arena.pages[arena.page_numbers[:limit]] += 1
        left = [len(each) for each in arena.bytes_left(limit)]
        for memory, size, region in zip(arena.expert_memory(), left, regions, strict=True):
            memory[:size] += 1
            assert region.kept <= size <= len(memory) == region.size
        assert arena.pages.max() == 1 and arena.pages.sum() == limit * page_bytes + sum(left)
    assert all(size < region.kept + page_bytes for size, region in zip(left, regions, strict=True))


def test_all_pools_lend_the_same_share():
    arena = VramArena(2, 10, [Region(4000, 1000, 1), Region(400, 100, 1)], torch.device("cpu"))
    assert arena.bytes_left(2 + 220) == [range(2000), range(200)]


@pytest.mark.parametrize("seed", range(20))
def test_buffers_leave_the_kept_slots_up_to_their_page_limit_and_no_further(seed):
    rng = random.Random(seed)
    slot_sizes = rng.choices([3, 16, 40], k=rng.randint(1, 3))
    regions = [Region(rng.randint(8, 30) * size, rng.randint(1, 7) * size, size) for size in slot_sizes]
    arena = VramArena(2, rng.choice([3, 16, 50]), with_workspace(regions, 100 * (seed % 2)), torch.device("cpu"))

    def keeps_enough_slots(size, limit):
        arena.pages.zero_()
        arena.pages[arena.page_numbers[:limit]] += 1
        arena.lend_buffers(size).add_(1)
        arena.expert_memory()[arena.buffer_lender][: arena.workspace_bytes].add_(1)
        free_slots = [
            (memory.view(-1, region.slot_bytes).sum(1) == 0).sum() * region.slot_bytes >= region.kept
            for memory, region in zip(arena.expert_memory(), regions, strict=True)
        ]
        left = zip(arena.expert_memory(), arena.bytes_left(limit), strict=True)
        assert not any(memory[part.start : part.stop].any() for memory, part in left)
        return all(free_slots) and arena.pages.max() == 1

    for size in range(1, max(region.size for region in regions), 7):
        highest = arena.page_limit_beside(size)
        assert highest is None or keeps_enough_slots(size, highest)
        too_high = 2 if highest is None else highest + 1
        assert too_high > len(arena.page_numbers) or not keeps_enough_slots(size, too_high)


def test_a_stage_without_attention_can_spill_its_empty_pages():
    cpu, states = torch.device("cpu"), [PerSequence((64,), torch.float32)]
    arena = VramArena(2, 0, [Region(8192, 4096, 4096)], cpu)
    memory = StateMemory(states, Plan(pages=2, host_pages=1), 1, cpu, arena)
    arena.expert_memory()[0].fill_(7)
    for move in Move.SPILL_PAGE, Move.FETCH_PAGE:
        memory.apply(Copy(move, 0, 0))
    assert memory.pages.entry_bytes == 0 and (arena.expert_memory()[0] == 7).all()

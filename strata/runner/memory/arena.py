"""One piece of VRAM for KV pages and expert slots, so that KV can borrow from the slots and give back.

Graphs fix addresses, but any page number may stand in a page table. So the whole arena is viewed as pages, and a pool
of expert slots lends by giving up its last slots, which are then used as the pages that lie there:

    | base pages | pool 0: slots ......... <- lent pages | pool 1: slots ... <- lent pages |

The scheduler's page numbers count up without gaps. `page_numbers` maps them to the arena's, and takes from all pools in
turn, so that each lends the same share of its slots.

Buffers are borrowed from the other end, as the first slots of the pool that can lend the most:

    | workspace | a layerwise prefill's buffers | slots ......... <- lent pages |
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from strata.kernels.workspace import Workspace

EMPTY_PAGE_BYTES = 4096  # A model without attention has pages all the same. Smaller ones would be too many to list.


@dataclass(frozen=True)
class Region:
    """The bytes of a pool of expert slots."""

    size: int
    kept: int  # So many are never lent, but for those of the workspace.
    slot_bytes: int
    workspace: int = 0  # The first so many are the workspace. They count in `size` and in `kept`.

    def pages(self, page_bytes: int) -> int:
        return -(-self.size // page_bytes)

    def lendable_pages(self, page_bytes: int) -> int:
        return self.pages(page_bytes) - -(-self.kept // page_bytes)


def buffer_lender(regions: list[Region]) -> int:
    """Return the number of the pool that lends buffers."""
    return max(range(len(regions)), key=lambda number: regions[number].size - regions[number].kept)


def with_workspace(regions: list[Region], size: int) -> list[Region]:
    """Return the regions, with so many more bytes for a workspace in one of them. It takes whole slots."""
    if not size:
        return regions
    number = buffer_lender(regions)
    lender = regions[number]
    size -= size % lender.slot_bytes
    grown = replace(lender, size=lender.size + size, kept=lender.kept + size, workspace=size)
    return [*regions[:number], grown, *regions[number + 1 :]]


class VramArena:
    def __init__(self, base_pages: int, page_bytes: int, regions: list[Region], device: torch.device) -> None:
        self.base_pages = base_pages
        self.page_bytes = page_bytes = page_bytes or EMPTY_PAGE_BYTES
        self.regions = regions
        *self.starts, total = accumulate((region.pages(page_bytes) for region in regions), initial=base_pages)
        self.pages = torch.zeros(total, page_bytes, dtype=torch.uint8, device=device)

        # The k-th page that a pool lends comes at the share k / lendable of the way.
        loans = sorted(
            (count / region.lendable_pages(page_bytes), number, start + region.pages(page_bytes) - count)
            for number, (region, start) in enumerate(zip(regions, self.starts, strict=True))
            for count in range(1, 1 + region.lendable_pages(page_bytes))
        )
        self.lenders = [number for _, number, _ in loans]
        self.page_numbers = [*range(base_pages), *(page for _, _, page in loans)]
        self.buffer_lender = buffer_lender(regions)
        self.workspace_bytes = regions[self.buffer_lender].workspace
        memory = self.expert_memory()[self.buffer_lender]
        self.workspace = Workspace(memory[: self.workspace_bytes]) if self.workspace_bytes else None
        self.buffer_bytes: int | None = 0  # So many are lent beside the workspace. With None, not even that is.

    def expert_memory(self) -> list[Tensor]:
        """Return the bytes of each pool's slots, lent or not."""
        return [
            self.pages[start:].flatten()[: region.size] for region, start in zip(self.regions, self.starts, strict=True)
        ]

    def bytes_left(self, page_limit: int) -> list[range]:
        """Return the bytes that each pool has for its slots while there are so many pages."""
        lent = 0 if self.buffer_bytes is None else self.workspace_bytes + self.buffer_bytes
        return [
            range(lent if number == self.buffer_lender else 0, self._end_of_slots(number, page_limit))
            for number in range(len(self.regions))
        ]

    def page_limit_beside(self, buffer_bytes: int) -> int | None:
        """Return the highest page limit at which so many bytes can be lent for buffers, or None if they never can."""
        region = self.regions[self.buffer_lender]
        needed = buffer_bytes + -buffer_bytes % region.slot_bytes + region.kept
        limits = range(self.base_pages, len(self.page_numbers) + 1)
        too_high = bisect_left(limits, True, key=lambda limit: self._end_of_slots(self.buffer_lender, limit) < needed)
        return limits[too_high - 1] if too_high else None

    def lend_buffers(self, size: int) -> Tensor:
        """Lend the workspace and so many bytes, in place of the last loan. Resize the slots before writing to them."""
        self.buffer_bytes = size
        return self.expert_memory()[self.buffer_lender][self.workspace_bytes :][:size]

    def end_loan(self) -> None:
        self.buffer_bytes = None

    def _end_of_slots(self, number: int, page_limit: int) -> int:
        region = self.regions[number]
        lent_pages = self.lenders[: page_limit - self.base_pages].count(number)
        return min(region.size, (region.pages(self.page_bytes) - lent_pages) * self.page_bytes)

"""Divides VRAM and RAM at start, so that nothing runs out later. Experts that fit neither stay in the model's file."""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from strata.errors import StrataError
from strata.experts.division import Divider
from strata.experts.store import ExpertPlan
from strata.kernels.types import PAGE_TOKENS
from strata.messages import DEFAULT_SLOTS, RunnerOptions
from strata.runner.memory.arena import EMPTY_PAGE_BYTES, Region, with_workspace

GIB = 1 << 30
BASE_TOKENS = 32768  # KV has this much to itself, where memory has other uses too.
GROWING_BASE_TOKENS = 8192  # This much is enough where it can borrow more from the expert slots.
MAX_DEFAULT_TOKENS = 262144
RESIDENT_TOKENS = 32768  # If the plan puts KV in RAM by itself, VRAM caches so many tokens of it.
MAX_STATE_SHARE = 1 / 3  # Without -np, the sequence slots take no more of what the dense weights leave of VRAM.
MIN_CACHE_RAM = 512 << 20  # --cache-ram shrinks no further for the experts' sake, or no prefix would be reused.
ADVICE_STEP = GIB // 10  # RAM that is missing is rounded up to this.
MAX_ADVICE_STEPS = 1 << 16


class TooLittleVram(StrataError):
    """A card cannot hold what it must."""


@dataclass(frozen=True)
class IndexedKv:
    """The keys and values that may lie in RAM, because a row reads only a few blocks of them."""

    page: int  # Their bytes in a page.
    largest_layer: int  # The most that one layer has of those. VRAM stages one layer at a time.


@dataclass(frozen=True)
class Needs:
    """What a model needs beside its dense weights. Sizes are in bytes."""

    page: int
    seq_slot: int
    experts: Divider
    trained_context: int
    scratch: int = 0  # For each sequence slot.
    images: int = 0  # The encoder's buffers and results.
    indexed_kv: IndexedKv | None = None


@dataclass(frozen=True)
class Vram:
    """What a GPU has, and what is taken before the plan. Sizes are in bytes."""

    budget: int
    runtime: int  # CUDA itself, kernels and graphs.
    dense: int
    buffers: int
    workspace: int = 0  # So much of `buffers` is needed only by steps that are no graphs.


@dataclass(frozen=True)
class Ram:
    """What the whole server may take of RAM. Sizes are in bytes."""

    budget: int
    taken: int  # The server's processes have this much before the plan.
    reserve: int  # This is left for what they take later, such as buffers and graphs.

    @property
    def room(self) -> int:
        return self.budget - self.taken - self.reserve


@dataclass(frozen=True)
class Plan:
    pages: int
    checkpoints: int = 0
    host_pages: int = 0
    experts: ExpertPlan = field(default_factory=ExpertPlan)
    base_pages: int | None = None  # If this is given, the other pages are borrowed from the expert slots while in use.
    cached_pages: int = 0  # If this is not 0, the indexed KV lies in RAM, and VRAM caches so many pages' worth of it.
    workspace: int = 0  # So many bytes of the buffers serve as further expert slots between the steps that need them.


Planner = Callable[[Ram], list[Plan]]  # It gives the plan of each stage.


def missing_ram(plans_for: Planner, ram: Ram) -> int:
    """Return how much more RAM would keep all experts out of the file. KV and the prefix cache take some of it too."""

    def spares_file(steps: int) -> bool:
        plans = plans_for(replace(ram, budget=ram.budget + steps * ADVICE_STEP))
        return not any(plan.experts.file for plan in plans)

    return ADVICE_STEP * bisect_left(range(MAX_ADVICE_STEPS), True, key=spares_file)


def base_pages(options: RunnerOptions, trained_context: int) -> int:
    """Return the pages of KV that the flags ask for, before any memory that is left over adds to them."""
    least_default = max(BASE_TOKENS, _min_context(options, trained_context))
    return _given_pages(options, trained_context) or pages_for(least_default)


def max_context(options: RunnerOptions, trained_context: int) -> int:
    """Return the most tokens that any plan may give to one sequence."""
    if options.context == 0:
        return trained_context
    largest_choice = max(MAX_DEFAULT_TOKENS, pages_for(options.min_context) * PAGE_TOKENS)
    return min(trained_context, options.context or largest_choice)


def slots_that_fit(room: int, slot_bytes: int) -> int:
    """Return the number of sequence slots without -np, given the VRAM that the dense weights leave."""
    return max(1, min(DEFAULT_SLOTS, int(MAX_STATE_SHARE * room) // max(1, slot_bytes)))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def make_plan(options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram, has_vram: bool) -> Plan:
    """`vram` is None where there is no limit to it: on the CPU, and where Triton's interpreter stands in for a GPU."""
    plan = _place_and_divide(options, needs, vram, ram, has_vram)
    min_context = _min_context(options, needs.trained_context)
    if options.context is not None or plan.pages >= pages_for(min_context):
        return plan
    try:
        return _place_and_divide(structs.replace(options, context=min_context), needs, vram, ram, has_vram)
    except StrataError as error:
        raise StrataError(f"--fit-ctx asks for -c {min_context}, but {error}") from None


def _place_and_divide(options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram, has_vram: bool) -> Plan:
    if has_vram and needs.indexed_kv and options.kv_resident:
        return _plan_with_kv_in_ram(options, needs, vram, ram, options.kv_resident)
    if vram and needs.indexed_kv and options.kv_resident is None:
        return _choose_place_of_kv(options, needs, vram, ram)
    return _plan_with_kv_on_device(options, needs, vram, ram, has_vram)


def _plan_with_kv_on_device(options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram, has_vram: bool) -> Plan:
    if vram:
        plan = _divide_vram(options, needs, vram)
    else:
        offloaded = has_vram and _wants_offloading(options, needs)
        experts = ExpertPlan(_wanted_expert_vram(options, needs) if has_vram else 0, offloaded=offloaded)
        plan = Plan(_given_pages(options, needs.trained_context) or pages_for(BASE_TOKENS), experts=experts)
    return _divide_ram(plan, options, needs, ram, on_gpu=vram is not None, has_vram=has_vram)


def expert_regions(experts: Divider, vram: int, workspace: int = 0) -> list[Region]:
    """Return the VRAM of each pool of expert slots. A pool without slots still needs the addresses of one."""
    regions = [
        Region(size=max(1, slots) * pool.vram.size, kept=max(1, kept) * pool.vram.size, slot_bytes=pool.vram.size)
        for pool, slots, kept in zip(experts.pools, experts.vram_slots(vram), experts.kept_slots(vram), strict=True)
    ]
    return with_workspace(regions, workspace)


def _shared_workspace(options: RunnerOptions, vram: Vram | None) -> int:
    """Return the buffers that offloaded experts may use as slots. Two flags ask for slots that do not change."""
    is_fixed = options.deterministic or options.expert_share is not None
    return 0 if is_fixed or not vram else vram.workspace


def _given_pages(options: RunnerOptions, trained_context: int) -> int | None:
    """Return the pages that -c asks for, if it is given."""
    if options.context is None:
        return None
    return pages_for(options.context or trained_context)


def _min_context(options: RunnerOptions, trained_context: int) -> int:
    """Return the tokens that --fit-ctx asks for, as far as the model was trained."""
    return min(options.min_context, trained_context)


def _default_pages(needs: Needs) -> int:
    """Return the size that the pool is to reach without -c. A short trained context is shared by several sequences."""
    return pages_for(min(MAX_DEFAULT_TOKENS, max(BASE_TOKENS, needs.trained_context)))


def _wants_offloading(options: RunnerOptions, needs: Needs) -> bool:
    return options.expert_share is not None and needs.experts.vram_bytes > 0


def _wanted_expert_vram(options: RunnerOptions, needs: Needs) -> int:
    return math.ceil(needs.experts.vram_bytes * (1 if options.expert_share is None else options.expert_share))


# VRAM is divided between KV and the experts.


def _divide_vram(options: RunnerOptions, needs: Needs, vram: Vram) -> Plan:
    page = max(1, needs.page)
    room = vram.budget - sum(fixed_parts(options, needs, vram).values())
    given = _given_pages(options, needs.trained_context)
    wanted_experts = _wanted_expert_vram(options, needs)
    offloaded = _wants_offloading(options, needs)

    # Without -c, KV takes what all wanted experts leave. If that is too little, it gets its base, or half the room.
    pages = given or min(pages_for(MAX_DEFAULT_TOKENS), (room - wanted_experts) // page)
    if not given and pages < pages_for(BASE_TOKENS):
        kv_room = room // 2 if wanted_experts else room
        pages = max(1, min(pages_for(BASE_TOKENS), kv_room // page))
    required_experts = wanted_experts if offloaded else 0
    if room < pages * page + required_experts:
        raise _too_little_vram(
            options, needs, vram, {f"{pages * PAGE_TOKENS} tokens of KV": pages * page}, required_experts
        )

    if not offloaded and pages * page + wanted_experts <= room:
        return Plan(pages, experts=ExpertPlan(wanted_experts))

    workspace = _shared_workspace(options, vram)

    def with_base(base_pages: int) -> tuple[ExpertPlan, int]:
        """Return the experts' VRAM beside so many pages, and the pages that there can be in all."""
        experts = min(wanted_experts, room - base_pages * page)
        regions = expert_regions(needs.experts, experts, workspace)
        lendable = sum(region.lendable_pages(needs.page or EMPTY_PAGE_BYTES) for region in regions)
        return ExpertPlan(experts, offloaded=True), base_pages + lendable

    if options.deterministic:  # Frozen placement needs its slots for good.
        return Plan(pages, experts=with_base(pages)[0])
    # The base is as small as it can be, while the experts get all they want and the context can still be had.
    base = min(pages, max(pages_for(GROWING_BASE_TOKENS), (room - wanted_experts) // page))
    default_is_near = with_base(pages)[1] >= _default_pages(needs)  # A base of BASE_TOKENS would reach it.
    goal = given or (_default_pages(needs) if default_is_near else 0)
    while (shortfall := goal - with_base(base)[1]) > 0:
        base += shortfall
    experts, reachable = with_base(base)
    pages = given or max(base, min(reachable, _default_pages(needs)))
    return Plan(pages, experts=experts, base_pages=base if base < pages else None, workspace=workspace)


def kv_parts(plan: Plan, needs: Needs) -> dict[str, int]:
    """Return what KV takes of the device for good, by the names that the log and errors give it."""
    pages = plan.pages if plan.base_pages is None else plan.base_pages
    indexed = needs.indexed_kv
    if not indexed or not plan.cached_pages:
        return {f"KV, {pages * PAGE_TOKENS} tokens": pages * needs.page}
    return {
        f"KV's index, {pages * PAGE_TOKENS} tokens": pages * (needs.page - indexed.page),
        f"cached KV, {plan.cached_pages * PAGE_TOKENS} tokens": plan.cached_pages * indexed.page,
        "staging one layer's KV": pages * indexed.largest_layer,
    }


def kv_bytes_in_ram(plan: Plan, needs: Needs) -> int:
    return plan.pages * needs.indexed_kv.page if needs.indexed_kv and plan.cached_pages else 0


def fixed_parts(options: RunnerOptions, needs: Needs, vram: Vram) -> dict[str, int]:
    """Return what takes VRAM before KV and the experts, by the names that an error gives it."""
    return {
        "the runtime": vram.runtime,
        "dense weights": vram.dense,
        "buffers": vram.buffers,
        "encoding images": needs.images,
        f"the state of {options.num_slots} sequences": state_of_sequences(options, needs),
    }


def state_of_sequences(options: RunnerOptions, needs: Needs) -> int:
    return options.num_slots * (needs.seq_slot + needs.scratch)


def _too_little_vram(options: RunnerOptions, needs: Needs, vram: Vram, kv: dict[str, int], experts: int) -> StrataError:
    parts = fixed_parts(options, needs, vram) | kv
    parts["expert slots"] = experts
    flags = "-c, -np or --expert-share" if experts else "-c, -np"
    return TooLittleVram(
        f"{vram.budget / GIB:.2f} GiB of VRAM cannot hold {_listed(parts)}: "
        f"lower {flags}, raise --vram, or use --device cpu"
    )


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size / GIB:.2f} for {name}" for name, size in parts.items() if size)


# Indexed KV may lie in RAM. The pool then has a fixed size, since a page takes little VRAM.


def _choose_place_of_kv(options: RunnerOptions, needs: Needs, vram: Vram, ram: Ram) -> Plan:
    """Put KV in RAM only if the context would not fit otherwise, or if -c would take most of the experts' VRAM."""
    in_ram = None
    with suppress(StrataError):
        in_ram = _plan_with_kv_in_ram(options, needs, vram, ram, RESIDENT_TOKENS)
    try:
        in_vram = _plan_with_kv_on_device(options, needs, vram, ram, has_vram=True)
    except StrataError:
        if in_ram is None:
            raise
        return in_ram
    if in_ram is None or sum(kv_parts(in_ram, needs).values()) >= in_ram.pages * needs.page:
        return in_vram

    if options.context is None:
        # A deterministic plan keeps its pool small by choice, and not because a larger one would not fit.
        is_short = in_vram.pages < pages_for(max_context(options, needs.trained_context)) and not options.deterministic
        return in_ram if is_short and in_ram.pages > in_vram.pages else in_vram
    room = vram.budget - sum(fixed_parts(options, needs, vram).values())
    beside_base = min(_wanted_expert_vram(options, needs), room - pages_for(BASE_TOKENS) * needs.page)
    beside_context = room - in_vram.pages * needs.page
    return in_ram if 2 * beside_context < beside_base else in_vram


def _plan_with_kv_in_ram(options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram, cached_tokens: int) -> Plan:
    given = _given_pages(options, needs.trained_context)
    pages = given or _pages_with_kv_in_ram(options, needs, vram, ram, cached_tokens)
    plan = Plan(pages, cached_pages=min(pages, pages_for(cached_tokens)))
    wanted_experts = _wanted_expert_vram(options, needs)
    offloaded = _wants_offloading(options, needs)
    room = wanted_experts
    if vram:
        kv = kv_parts(plan, needs)
        room = vram.budget - sum(fixed_parts(options, needs, vram).values()) - sum(kv.values())
        required_experts = wanted_experts if offloaded else 0
        if room < required_experts:
            raise _too_little_vram(options, needs, vram, kv, required_experts)
    experts = ExpertPlan(min(room, wanted_experts), offloaded=offloaded or room < wanted_experts)
    plan = replace(plan, experts=experts, workspace=_shared_workspace(options, vram) if experts.offloaded else 0)
    return _divide_ram(plan, options, needs, ram, on_gpu=vram is not None, has_vram=True)


def _pages_with_kv_in_ram(options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram, cached_tokens: int) -> int:
    """Return the size of the pool without -c. Beyond its base, it takes no RAM that would send experts to the file."""
    indexed = needs.indexed_kv
    assert indexed
    if not vram:
        return pages_for(BASE_TOKENS)
    wanted_experts = _wanted_expert_vram(options, needs)
    room = vram.budget - sum(fixed_parts(options, needs, vram).values())
    room -= min(pages_for(cached_tokens), _default_pages(needs)) * indexed.page
    kv_room = room - wanted_experts
    if not _wants_offloading(options, needs):
        kv_room = max(kv_room, room // 2)
    page = needs.page - indexed.page + indexed.largest_layer
    pages = min(_default_pages(needs), kv_room // page)
    if not options.deterministic:  # Frozen placement must not depend on how much RAM happens to be free.
        expert_vram = max(0, room - pages * page)
        for_experts = needs.experts.ram_to_spare_the_file(expert_vram) if expert_vram < needs.experts.vram_bytes else 0
        spare_ram = ram.room - for_experts - 2 * min(MIN_CACHE_RAM, options.cache_ram << 20)
        pages = min(pages, max(pages_for(BASE_TOKENS), spare_ram // indexed.page))
    return max(1, pages)


# RAM is divided between the experts, the prefix cache and, without a GPU, KV.


class ExpertRam(NamedTuple):
    """Three sizes of the experts' RAM, in bytes."""

    fewest: int = 0
    enough: int = 0  # With this much, no expert lies only in the file.
    most: int = 0

    @classmethod
    def of(cls, plan: Plan, needs: Needs, has_vram: bool) -> "ExpertRam":
        if has_vram and not plan.experts.offloaded:
            return cls()
        experts = needs.experts
        return cls(experts.min_ram_bytes, experts.ram_to_spare_the_file(plan.experts.vram), experts.ram_bytes)

    def share_of(self, in_ram: int, total: "ExpertRam") -> int:
        """Return one stage's part of the experts' RAM. Each stage gets as far from one of its sizes to the next."""
        spares_file = in_ram >= total.enough
        low, high = self._bounds(spares_file)
        total_low, total_high = total._bounds(spares_file)
        return low + (high - low) * (in_ram - total_low) // max(1, total_high - total_low)

    def _bounds(self, spares_file: bool) -> tuple[int, int]:
        return (self.enough, self.most) if spares_file else (self.fewest, self.enough)


def _divide_ram(plan: Plan, options: RunnerOptions, needs: Needs, ram: Ram, on_gpu: bool, has_vram: bool) -> Plan:
    return _share_ram([(plan, needs)], options, ram, on_gpu, has_vram)[0]


def _share_ram(
    stages: list[tuple[Plan, Needs]], options: RunnerOptions, ram: Ram, on_gpu: bool, has_vram: bool
) -> list[Plan]:
    """Complete the plans of all stages, which must have equal numbers of pages."""
    expert_ram = [ExpertRam.of(plan, needs, has_vram) for plan, needs in stages]
    total = ExpertRam(*map(sum, zip(*expert_ram, strict=True)))
    fewest, enough, most = total
    all_needs = [needs for _, needs in stages]
    page = max(1, sum(needs.page for needs in all_needs))
    seq_slot = sum(needs.seq_slot for needs in all_needs)
    pages = stages[0][0].pages

    required = {"the server and dense weights" if not on_gpu else "the server": ram.taken, "its buffers": ram.reserve}
    if not on_gpu:
        state = sum(state_of_sequences(options, needs) + needs.images for needs in all_needs)
        required[f"the state of {options.num_slots} sequences"] = state
    pinned_kv = sum(kv_bytes_in_ram(plan, needs) for plan, needs in stages)
    required[f"{pages * PAGE_TOKENS} tokens of KV in RAM"] = pinned_kv
    required["the fewest experts"] = fewest
    room = ram.budget - sum(required.values()) + fewest
    # What is free changes all the time, so without --ram the reserve may be drawn on rather than refuse to start.
    if room + (ram.reserve if options.ram is None else 0) < fewest and (fewest or pinned_kv or options.ram is not None):
        cure = "use a smaller file" if options.ram is None else "raise --ram, or use a smaller file"
        cure = f"lower -c, {cure}" if pinned_kv else cure
        raise StrataError(f"{ram.budget / GIB:.2f} GiB of RAM cannot hold {_listed(required)}: {cure}")

    wanted_cache = options.cache_ram << 20 if on_gpu or seq_slot else 0
    if not on_gpu and not pinned_kv:
        if options.context is None:  # KV takes RAM only as it fills, but the prefix cache fills it in time.
            spare = room - most
            kv_room = min(spare // 2, spare - min(MIN_CACHE_RAM, wanted_cache))
            pages = min(_default_pages(all_needs[0]), max(pages, kv_room // page))
            pages = max(1, min(pages, max(room - fewest, 0) // 2 // page))
        room -= pages * page
        if options.ram is not None and room < fewest:
            required[f"{pages * PAGE_TOKENS} tokens of KV"] = pages * page
            raise StrataError(f"{ram.budget / GIB:.2f} GiB of RAM cannot hold {_listed(required)}: lower -c")

    # The cache gets what all experts leave, or else half of what spares the file, or else its minimum.
    cache = max(room - most, (room - enough) // 2, min(MIN_CACHE_RAM, (room - fewest) // 2))
    cache = max(0, min(cache, wanted_cache))
    checkpoint_bytes = cache * 3 // 4 if on_gpu else cache
    checkpoints = checkpoint_bytes // seq_slot if seq_slot else 0
    host_pages = (cache - checkpoints * seq_slot) // page if on_gpu else 0

    for_experts = max(fewest, min(most, room - cache))
    plans = []
    for (plan, needs), own in zip(stages, expert_ram, strict=True):
        experts = plan.experts
        if own.most:
            in_ram = own.share_of(for_experts, total)
            in_file = needs.experts.file_bytes(needs.experts.divide(experts.vram, in_ram))
            experts = replace(experts, ram=in_ram, file=in_file)
        plans.append(replace(plan, pages=pages, checkpoints=checkpoints, host_pages=host_pages, experts=experts))
    return plans


# The stages of a layer split share RAM, and a page has the same number in all of them.


def join_plans(
    stages: list[tuple[Plan, Needs]], options: RunnerOptions, ram: Ram, on_gpu: bool, has_vram: bool
) -> list[Plan]:
    """Given the plan that each stage would have alone, return those with which they run together."""

    def with_pages(pages: int, options: RunnerOptions) -> list[Plan]:
        limited = [(_with_fewer_pages(plan, pages), needs) for plan, needs in stages]
        return _share_ram(limited, options, ram, on_gpu, has_vram)

    pages = min(plan.pages for plan, _ in stages)
    if on_gpu or options.context is not None:
        return with_pages(pages, options)
    plans = with_pages(min(pages, pages_for(BASE_TOKENS)), options)  # KV in RAM grows from there, if there is room.
    min_context = _min_context(options, stages[0][1].trained_context)
    if plans[0].pages >= pages_for(min_context):
        return plans
    return with_pages(pages_for(min_context), structs.replace(options, context=min_context))


def _with_fewer_pages(plan: Plan, pages: int) -> Plan:
    borrows = plan.base_pages is not None and plan.base_pages < pages
    base_pages = plan.base_pages if borrows else None
    return replace(plan, pages=pages, base_pages=base_pages, cached_pages=min(plan.cached_pages, pages))

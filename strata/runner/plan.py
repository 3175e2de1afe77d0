"""Dividing memory at start, so that nothing runs out later."""

from dataclasses import dataclass

from strata.errors import StrataError
from strata.kernels.interface import PAGE_TOKENS
from strata.messages import RunnerOptions

MODEST_TOKENS = 32768  # the default pool where memory has better uses
AMPLE_TOKENS = 262144
GIB = 1 << 30


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    page: int
    slot: int
    experts: int
    trained_context: int
    scratch: int = 0  # for each slot
    pictures: int = 0  # the encoder's buffers and results


@dataclass(frozen=True)
class Vram:
    """In bytes."""

    budget: int
    runtime: int  # CUDA itself, kernels and graphs
    dense: int
    buffers: int


@dataclass(frozen=True)
class Plan:
    pages: int
    checkpoints: int = 0
    spare_pages: int = 0
    expert_share: float | None = None  # that has GPU slots; None if all experts are simply on the device


def most_tokens(options: RunnerOptions, trained_context: int) -> int:
    """That a plan may give to one sequence."""
    return trained_context if options.context == 0 else min(trained_context, options.context or AMPLE_TOKENS)


def make_plan(options: RunnerOptions, needs: Needs, vram: Vram | None) -> Plan:
    tokens = needs.trained_context if options.context == 0 else options.context
    pages, ram = -(-(tokens or MODEST_TOKENS) // PAGE_TOKENS), options.cache_ram << 20
    share = options.expert_share if needs.experts else None
    if vram is None:
        return Plan(pages, ram // needs.slot if needs.slot else 0, 0, share)

    page, states = max(1, needs.page), options.slots * (needs.slot + needs.scratch)
    room = vram.budget - vram.runtime - vram.dense - vram.buffers - needs.pictures - states
    wanted = int(needs.experts * (1 if share is None else share))
    if not tokens and wanted + pages * page <= room:
        pages = min(AMPLE_TOKENS // PAGE_TOKENS, (room - wanted) // page)
    elif not tokens:
        pages = max(1, min(pages, room // (2 if needs.experts else 1) // page))
    if room < pages * page + (wanted if share is not None else 0):
        parts = {"the runtime": vram.runtime, "dense weights": vram.dense, "buffers": vram.buffers}
        parts |= {
            "encoding pictures": needs.pictures,
            f"the state of {options.slots} sequences": states,
            f"{pages * PAGE_TOKENS} tokens of KV": pages * page,
        }
        parts |= {"expert slots": wanted if share is not None else 0}
        listed = ", ".join(f"{size / GIB:.2f} for {name}" for name, size in parts.items() if size)
        raise StrataError(
            f"{vram.budget / GIB:.2f} GiB of VRAM cannot hold {listed}: "
            f"lower -c, -np{' or --expert-share' if share else ''}, raise --vram, or use --device cpu"
        )
    if share is None and wanted > room - pages * page:
        share = (room - pages * page) / needs.experts
    checkpoints = ram * 3 // 4 // needs.slot if needs.slot else 0
    return Plan(pages, checkpoints, (ram - checkpoints * needs.slot) // page, share)


def on_device(plan: Plan, options: RunnerOptions, needs: Needs, vram: Vram | None) -> dict[str, int]:
    share = 1.0 if plan.expert_share is None else plan.expert_share
    device = {"runtime": vram.runtime, "dense weights": vram.dense, "buffers": vram.buffers} if vram else {}
    return device | {
        "encoding pictures": needs.pictures,
        f"KV, {plan.pages * PAGE_TOKENS} tokens": plan.pages * needs.page,
        f"state, {options.slots} sequences": options.slots * (needs.slot + needs.scratch),
        f"experts, {share:.0%}": int(share * needs.experts),
    }


def describe(plan: Plan, options: RunnerOptions, needs: Needs, vram: Vram | None) -> str:
    device = on_device(plan, options, needs, vram)
    host = {
        "experts": 0 if plan.expert_share is None else needs.experts,
        f"checkpoints, {plan.checkpoints}": plan.checkpoints * needs.slot,
        f"evicted KV, {plan.spare_pages * PAGE_TOKENS} tokens": plan.spare_pages * needs.page,
    }
    rows = [("VRAM" if vram else "RAM", *row) for row in device.items()] + [("RAM", *row) for row in host.items()]
    lines = [f"  {where:4} {size / GIB:7.2f} GiB  {name}" for where, name, size in rows if size]
    return "\n".join([f"plan, within {vram.budget / GIB:.2f} GiB of VRAM:" if vram else "plan:", *lines])

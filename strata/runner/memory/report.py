"""The plan as the log and --plan show it."""

from strata.kernels.types import PAGE_TOKENS
from strata.messages import RunnerOptions
from strata.runner.memory.plan import GIB, Needs, Plan, Ram, Vram, kv_bytes_in_ram, kv_parts, state_of_sequences


def on_device(plan: Plan, options: RunnerOptions, needs: Needs, vram: Vram | None) -> dict[str, int]:
    """Return the bytes of everything on the device that computes, but for the experts of a CPU."""
    parts = {"runtime": vram.runtime, "dense weights": vram.dense, "buffers": vram.buffers} if vram else {}
    return parts | {
        "encoding images": needs.images,
        **kv_parts(plan, needs),
        f"state, {options.num_slots} sequences": state_of_sequences(options, needs),
        f"experts, {plan.experts.vram / max(1, needs.experts.vram_bytes):.0%}": plan.experts.vram,
    }


def describe(plan: Plan, options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram) -> str:
    """Return a table of what lies where."""
    all_experts = max(1, needs.experts.ram_bytes)
    server = 0 if options.stage else ram.taken + ram.reserve  # The first stage's table has all processes.
    in_ram = {
        "the server" if vram else "the server and dense weights": server,
        f"KV, {plan.pages * PAGE_TOKENS} tokens": kv_bytes_in_ram(plan, needs),
        f"experts, {plan.experts.ram / all_experts:.0%}": plan.experts.ram,
        f"checkpoints, {plan.checkpoints}": plan.checkpoints * needs.seq_slot,
        f"evicted KV, {plan.host_pages * PAGE_TOKENS} tokens": plan.host_pages * needs.page,
    }
    in_file = {f"experts, {plan.experts.file / all_experts:.0%}, read when needed": plan.experts.file}
    tiers = [("VRAM" if vram else "RAM", on_device(plan, options, needs, vram)), ("RAM", in_ram), ("file", in_file)]

    budgets = [f"{vram.budget / GIB:.2f} GiB of VRAM"] if vram else []
    budgets.append(f"{ram.budget / GIB:.2f} GiB of RAM" + (" for all stages" if options.stages else ""))
    lines = [f"plan, within {' and '.join(budgets)}:"]
    for tier, parts in tiers:
        lines += [f"  {tier:4} {size / GIB:7.2f} GiB  {name}" for name, size in parts.items() if size]
    if plan.workspace:
        lines.append(f"  {plan.workspace / GIB:.2f} GiB of the buffers hold experts too, except while a prompt is read")
    if plan.base_pages is not None:
        borrowed = (plan.pages - plan.base_pages) * needs.page
        lines.append(
            f"  KV grows to {plan.pages * PAGE_TOKENS} tokens by borrowing up to {borrowed / GIB:.2f} GiB "
            "from the experts' VRAM while it is in use"
        )
    return "\n".join(lines)


def advise(missing_ram: int, on_gpu: bool) -> str:
    """Return what would help a plan that leaves experts in the file."""
    others = "A smaller file or more VRAM" if on_gpu else "A smaller file"
    return (
        f"Reading experts from the file is slow, and {missing_ram / GIB:.1f} GiB more of RAM would avoid it. "
        f"{others} helps too. Otherwise keep the file on the fastest SSD"
    )

"""What a layer split costs and gains in decoding: python bench/split.py MODEL.gguf --device cuda:0,cuda:0 --vram 12

It times one stream through the split, and then through one stage on the first device. That stage gets the --vram of
all stages on its card, less --runtime for each further one. Drafts are off, so a token is a step. Other flags go to
strata-server.

With all experts resident, what the split adds to a step is the hand-over. For stages on one card it also holds the
card's switching between them, which switching.py times.
"""

import statistics
from pathlib import Path

from serving import load, make_parser, metrics, serve, vram_by_process

from strata.server.devices import devices, gibibytes

PROMPT = 64
GIB = 1 << 30


def hit_rate(counts: dict[str, float], stage: int | None = None) -> str:
    name = "strata_expert_routes_total" if stage is None else f"strata_stage_expert_routes_total:{stage}"
    routes = [counts.get(f"{name}:{tier}", 0) for tier in ("vram", "ram", "file")]
    return f"hit rate {routes[0] / sum(routes):.1%}" if any(routes) else "all experts resident"


def decode(url: str, reply: int, rounds: int) -> tuple[list[float], dict[str, float]]:
    """Return the milliseconds of a step in each round, and how much each metric grew in the decode steps of all."""
    load(url, 1, PROMPT, reply, seed=rounds)  # This lets the expert slots settle.
    step_ms = []
    growth: dict[str, float] = {}
    for seed in range(rounds):
        # A request for one token shows what the prompt adds to the metrics, which is taken out.
        first = metrics(url)
        load(url, 1, PROMPT, 1, seed)
        second = metrics(url)
        step_ms.append(1000 / load(url, 1, PROMPT, reply, seed).decode_per_second)
        for name, value in metrics(url).items():
            before = second.get(name, 0)
            for_prompt = before - first.get(name, 0)
            growth[name] = growth.get(name, 0) + value - before - for_prompt
    return step_ms, growth


def show_steps(title: str, step_ms: list[float], growth: dict[str, float]) -> None:
    by_round = " ".join(f"{each:.3f}" for each in step_ms)
    print(f"{title}: {statistics.median(step_ms):.3f} ms a step (by round: {by_round}), {hit_rate(growth)}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", type=devices, required=True, help="the stages, as a list")
    parser.add_argument("--vram", type=gibibytes, default=[], help="GiB for each stage, or a list")
    parser.add_argument("--runtime", type=float, default=0.76, help="GiB that the plan gives each stage's CUDA runtime")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reply", type=int, default=512, help="tokens in each round")
    args, flags = parser.parse_known_args()
    if len(args.device) < 2:
        parser.error("--device must list two stages or more")
    flags += "--mtp", "0"
    sizes = args.vram * len(args.device) if len(args.vram) == 1 else args.vram
    on_first_card = [size for device, size in zip(args.device, sizes, strict=False) if device == args.device[0]]
    whole_size = sum(on_first_card) - args.runtime * (len(on_first_card) - 1)
    split_vram = ["--vram", ",".join(map(str, sizes))] if sizes else []
    whole_vram = ["--vram", whole_size] if sizes else []

    with serve(args.model, *flags, "--device", ",".join(args.device), *split_vram) as (url, pid, seconds):
        print(f"{args.model.name}: {len(args.device)} stages were ready in {seconds:.1f} s")
        split_ms, growth = decode(url, args.reply, args.rounds)
        gauges = metrics(url)
        if args.device[0] != "cpu":
            used = ", ".join(f"{mib / 1024:.2f}" for mib in vram_by_process(pid))
            print(f"GiB of VRAM in use by each process, as nvidia-smi sees it: {used}")
    show_steps("split", split_ms, growth)
    for stage, device in enumerate(args.device):
        busy_ms = 1000 * growth[f"strata_stage_busy_seconds_total:{stage}"] / args.rounds / (args.reply - 1)
        layers = gauges[f"strata_stage_layers:{stage}"]
        planned = gauges[f"strata_stage_vram_bytes:{stage}"] / GIB
        print(
            f"  stage {stage} on {device}: {layers:.0f} layers, {planned:.2f} GiB of VRAM planned, "
            f"busy for {busy_ms:.3f} ms a step, {hit_rate(growth, stage)}",
            flush=True,
        )

    with serve(args.model, *flags, "--device", args.device[0], *whole_vram) as (url, _, _):
        whole_ms, growth = decode(url, args.reply, args.rounds)
    show_steps("one stage", whole_ms, growth)
    added = statistics.median(split_ms) - statistics.median(whole_ms)
    print(f"the split adds {added:.3f} ms to a step")


if __name__ == "__main__":
    main()

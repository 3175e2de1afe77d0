"""The sweep as a picture: six figures against the load, with a colour for each server."""

import math
from operator import itemgetter

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from strata.loadtest.report import Level, figures

PANELS = {
    "Output, tokens/s": ["output_per_second"],
    "First token, ms (p50; p99 dashed)": ["first_token_ms.p50", "first_token_ms.p99"],
    "Inter-token, ms (p50; p99 dashed)": ["inter_token_ms.p50", "inter_token_ms.p99"],
    "Requests within targets": ["within_targets"],
    "Longest gap, ms": ["longest_gap_ms"],
    "Recomputed tokens": ["recomputed_tokens"],
}


def draw(title: str, servers: dict[str, list[Level]]) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(title)
    for axes, (heading, names) in zip(figure.subplots(2, 3).flat, PANELS.items(), strict=True):
        for (server, levels), colour, marker in zip(servers.items(), ("C0", "C1"), "os", strict=False):
            points = sorted(((each.concurrency or each.rate or 0, figures(each)) for each in levels), key=itemgetter(0))
            loads = [load for load, _ in points]
            for name, dashes in zip(names, ("-", "--"), strict=False):
                values = [math.nan if found[name] is None else found[name] for _, found in points]
                axes.plot(loads, values, colour + marker + dashes, label=server, clip_on=False, markersize=5)
        axes.set(title=heading, xlabel="arrivals/s" if levels[0].rate else "clients")
        axes.set_xscale("log", base=2)
        axes.set_xticks(loads, [f"{load:g}" for load in loads])
        axes.minorticks_off()
        axes.set_ylim(0, max(1, 1.05 * axes.dataLim.y1))
        axes.grid(alpha=0.3)
        if names == ["within_targets"]:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=2)
    return figure

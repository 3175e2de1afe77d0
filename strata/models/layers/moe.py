"""Loading the routed experts of a layer."""

from strata.experts import Experts
from strata.kernels.interface import Activation, Routing
from strata.models.loader import Loader


def load_experts(load: Loader, prefix: str, routing: Routing, width: int, activation: Activation) -> Experts:
    count, used = routing.experts, routing.used
    load.require(0 < used <= count, f"{used} of {count} experts cannot be used in {prefix}ffn_up_exps")
    if load.has(fused := f"{prefix}ffn_gate_up_exps.weight"):
        inner = load.stored(fused, count, None, width).shape[1] // 2
        load.split(fused, {f"{prefix}ffn_{name}_exps.weight": inner for name in ("gate", "up")})
    up = load.stored(f"{prefix}ffn_up_exps.weight", count, None, width)
    gate = load.stored(f"{prefix}ffn_gate_exps.weight", *up.shape) if activation.gated else None
    down = load.stored(f"{prefix}ffn_down_exps.weight", count, width, up.shape[1])
    return Experts(load.kernels, gate, up, down, activation)

"""What mixtures of experts share: a router, and loading the routed experts."""

import math

from torch import Tensor

from strata.experts.layer import Experts
from strata.kernels.interface import Activation, Activations, Batch, Routing
from strata.models.loader import Loader
from strata.weights.stored import StoredTensor


class Router:
    def __init__(self, load: Loader, prefix: str, width: int, routing: Routing, *more_rows: StoredTensor) -> None:
        count, used, name = routing.experts, routing.used, f"{prefix}ffn_gate_inp.weight"
        load.require(0 < used <= count, f"{used} of {count} experts cannot be used in {name}")
        self.kernels, self.routing = load.kernels, routing
        self.matrix = load.kernels.place(load.stored(name, count, width), *more_rows)

    def __call__(self, x: Activations, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, weights and logits."""
        logits = self.kernels.linear(x, self.matrix)
        return *self.kernels.route(logits, self.routing, batch), logits


def load_experts(
    load: Loader, prefix: str, router: Router, width: int, activation: Activation, limit: float = math.inf
) -> Experts:
    count = router.routing.experts
    if load.has(fused := f"{prefix}ffn_gate_up_exps.weight"):
        inner = load.stored(fused, count, None, width).shape[1] // 2
        load.split(fused, {f"{prefix}ffn_{name}_exps.weight": inner for name in ("gate", "up")})
    up = load.stored(f"{prefix}ffn_up_exps.weight", count, None, width)
    gate = [load.stored(f"{prefix}ffn_gate_exps.weight", *up.shape)] if activation.gated else []
    down = load.stored(f"{prefix}ffn_down_exps.weight", count, width, up.shape[1])
    experts = Experts([*gate, up, down], activation, router.routing.used, lambda x, batch: router(x, batch)[0], limit)
    load.experts.append(experts)
    return experts

"""Picks the kernel for a product with dense matrices or with experts, by its number of rows."""

from abc import ABC
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr

from strata.kernels.gpu.activations import allocate, kernel_activation, pointers
from strata.kernels.gpu.base import GpuBase
from strata.kernels.gpu.matmul import gemm, grouped, matvec, mma, sparse
from strata.kernels.gpu.runtime.quick import cdiv, constant, next_power_of_2
from strata.kernels.gpu.tuning.choices import FLOAT_TYPES
from strata.kernels.types import Activations, ExpertWeights, Weight
from strata.weights.stored import QuantType

# These are the values that one program of each helper kernel handles at a time.
SHUFFLE_BLOCK = 1024
ADD_SPLITS_BLOCK = 512
ADD_ROUTES_BLOCK = 1024
GROUP_ROUTES_BLOCK = 2048
UNPACK_BLOCK = 1024
UNPACK_OUTPUTS = 4

# A pass takes the slot of each expert, and computes the routes of the experts that have one.
Pass = Callable[[Tensor | None], None]


def describe(weight: Weight) -> tuple[str, int, int, int]:
    """Return the kernels' TYPE, IN_FEATURES, OUT_FEATURES and ROW_BYTES."""
    return weight.type.name, weight.in_features, weight.out_features, weight.data.shape[-1]


class Stack(NamedTuple):
    """A stack of expert matrices, as kernels take it."""

    data: Tensor
    kind: constexpr  # The quant type's name. Triton keeps the attribute `type` for itself.
    in_features: constexpr
    out_features: constexpr
    row_bytes: constexpr
    expert_stride: constexpr  # In bytes.
    biases: Tensor | None  # (experts, out_features), by the expert's id and not by its slot.


def stack(weight: Weight, biases: Tensor | None) -> Stack:
    return Stack(
        weight.data,
        constant(weight.type.name),
        constant(weight.in_features),
        constant(weight.out_features),
        constant(weight.data.shape[-1]),
        constant(weight.data.stride(0)),
        biases,
    )


def max_tiles(num_routes: int, tile_rows: int, num_experts: int) -> int:
    """Return the most tiles that routes can fill, since each list of `group_routes` may end with a short one."""
    return min(num_routes, num_routes // tile_rows + num_experts + 1)


class ProductKernels(GpuBase, ABC):
    """The GPU's linear layers and experts."""

    def linear(self, x: Activations, weights: tuple[Weight, ...]) -> Tensor:
        return self.grouped_linear([x] * len(weights), weights)

    def grouped_linear(self, xs: Sequence[Activations], weights: tuple[Weight, ...]) -> Tensor:
        rows = len(xs[0].values)
        out = self.empty(rows, sum(weight.out_features for weight in weights))
        start = 0
        for x, weight in zip(xs, weights, strict=True):
            if rows <= self.matvec_rows:
                self._matvec(out, start, x, weight)
            elif self.tiles.uses_cublas(weight, rows):
                self._cublas(out[:, start : start + weight.out_features], x, weight)
            else:
                self._gemm(out, start, x, weight)
            start += weight.out_features
        return out

    def _matvec(self, out: Tensor, start: int, x: Activations, weight: Weight) -> None:
        """Write a product of a few rows to the columns of `out` from `start`."""
        rows, out_stride = out.shape
        out_features = weight.out_features
        tile = self.tiles.matvec(weight, rows)
        self.launch(
            mma.matvec_mma if "PRELOAD_UNITS" in tile else matvec.matvec,
            matvec.grid(rows, out_features, tile),
            out=out,
            x=pointers(x),
            matrix=weight.data,
            num_rows=rows,
            OUT_STRIDE=out_stride,
            OUT_START=start,
            TYPE=weight.type.name,
            IN_FEATURES=weight.in_features,
            OUT_FEATURES=out_features,
            ROW_BYTES=weight.data.shape[-1],
            **tile,
        )

    def _cublas(self, out: Tensor, x: Activations, weight: Weight) -> None:
        """Unpack the whole matrix, and leave the product to cuBLAS."""
        if weight.type == QuantType.F32:  # These are routers, which need more than float16.
            inputs = x.values if x.values.dtype == torch.float32 else self.empty(*x.values.shape).copy_(x.values)
            matrix = weight.data.view(torch.float32)[:, : weight.in_features]
            multiply = partial(torch.mm, inputs, matrix.T)
        else:
            type, in_features, out_features, row_bytes = describe(weight)
            matrix = self.empty(out_features, in_features, dtype=torch.float16)
            self.launch(
                gemm.unpack_matrix,
                (cdiv(in_features, UNPACK_BLOCK) * cdiv(out_features, UNPACK_OUTPUTS),),
                out=matrix,
                matrix=weight.data,
                TYPE=type,
                IN_FEATURES=in_features,
                OUT_FEATURES=out_features,
                ROW_BYTES=row_bytes,
                TILE=UNPACK_OUTPUTS,
                BLOCK=UNPACK_BLOCK,
            )
            multiply = partial(torch.mm, x.values, matrix.T, out_dtype=torch.float32)
        if self.launch.mode == "run":
            multiply(out=out)

    def _gemm(self, out: Tensor, start: int, x: Activations, weight: Weight) -> None:
        """Write a product of many rows to the columns of `out` from `start`."""
        rows, out_stride = out.shape
        type, in_features, out_features, row_bytes = describe(weight)
        tile = self.tiles.gemm(weight, rows)
        splits = tile["SPLITS"]
        partials = out if splits == 1 else self.empty(rows, splits * out_features)
        self.launch(
            gemm.gemm,
            (cdiv(rows, tile["ROWS"]), cdiv(out_features, tile["TILE"]), splits),
            out=partials,
            x=self._shuffled(x, weight),
            matrix=weight.data,
            num_rows=rows,
            OUT_STRIDE=partials.shape[1],
            OUT_START=start if splits == 1 else 0,
            TYPE=type,
            IN_FEATURES=in_features,
            OUT_FEATURES=out_features,
            ROW_BYTES=row_bytes,
            **tile,
        )
        if splits > 1:
            self.launch(
                gemm.add_splits,
                (rows, cdiv(out_features, ADD_SPLITS_BLOCK)),
                out=out,
                partials=partials,
                OUT_STRIDE=out_stride,
                OUT_START=start,
                OUT_FEATURES=out_features,
                SPLITS=splits,
                BLOCK=ADD_SPLITS_BLOCK,
            )

    def _shuffled(self, x: Activations, weight: Weight) -> Tensor:
        """Return x with its columns in the order that `gemm.py` needs for this weight."""
        if weight.type in FLOAT_TYPES:
            return x.values
        rows = len(x.values)
        size = gemm.shuffled_size(weight.type.name, weight.in_features)
        out = self.empty(rows, size, dtype=torch.float16)
        self.launch(
            gemm.shuffle,
            (rows, cdiv(size, SHUFFLE_BLOCK)),
            out=out,
            x=x.values,
            TYPE=weight.type.name,
            IN_FEATURES=weight.in_features,
            BLOCK=SHUFFLE_BLOCK,
        )
        return out

    def experts(
        self,
        x: Activations,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        passes: Iterable[Tensor | None] = (None,),
        num_experts: int = 0,
    ) -> Tensor:
        """Return the weighted result of each route, as (rows, top_k, hidden_size).

        If `experts` is a pool of expert slots, `num_experts` is the layer's, and each pass holds the mailbox's slot
        for each of them.
        """
        rows, top_k = ids.shape
        num_experts = num_experts or len(experts.up.data)
        out = self.empty(rows, top_k, experts.down.out_features)
        if rows <= self.matvec_rows:
            run_pass = self._matvec_pass(out, x, ids, weights, experts)
        elif self.tiles.is_sparse(experts, next_power_of_2(rows) * top_k // num_experts):
            run_pass = self._sparse_pass(out, x, ids, weights, experts, num_experts)
        else:
            run_pass = self._grouped_pass(out, x, ids, weights, experts, num_experts)
        for expert_slots in passes:
            run_pass(expert_slots)
        return out

    def add_routes(self, sums: Tensor, outputs: Tensor, ids: Tensor, expert_slots: Tensor) -> None:
        """Add to each row's sums those of the `outputs` of `experts` that a pass with these slots has computed."""
        rows, top_k, hidden_size = outputs.shape
        self.launch(
            grouped.add_routes,
            (rows, cdiv(hidden_size, ADD_ROUTES_BLOCK)),
            sums=sums,
            outputs=outputs,
            ids=ids,
            expert_slots=expert_slots,
            TOP_K=top_k,
            HIDDEN_SIZE=hidden_size,
            BLOCK=ADD_ROUTES_BLOCK,
        )

    def _matvec_pass(self, out: Tensor, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Pass:
        """Prepare a pass in which each route is a mat-vec of its own."""
        rows, top_k = ids.shape
        num_routes = rows * top_k
        padded_routes = next_power_of_2(rows) * top_k
        intermediate = pointers(allocate(num_routes, experts.up.out_features, for_matvec=True, kernels=self))

        def run_pass(expert_slots: Tensor | None) -> None:
            tile = self.tiles.expert_up(experts.up, padded_routes)
            self.launch(
                matvec.expert_up,
                (num_routes, cdiv(experts.up.out_features, tile["TILE"])),
                out=intermediate,
                x=pointers(x),
                ids=ids,
                expert_slots=expert_slots,
                gate=stack(experts.gate, experts.biases.gate) if experts.gate else None,
                up=stack(experts.up, experts.biases.up),
                activation=kernel_activation(experts.activation),
                TOP_K=top_k,
                **tile,
            )
            tile = self.tiles.expert_down(experts.down, padded_routes)
            self.launch(
                matvec.expert_down,
                (num_routes, cdiv(experts.down.out_features, tile["TILE"])),
                out=out,
                x=intermediate,
                ids=ids,
                expert_slots=expert_slots,
                route_weights=weights,
                down=stack(experts.down, experts.biases.down),
                **tile,
            )

        return run_pass

    def _group_routes(self, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
        """Return the lists of each expert's routes and their lengths, as `grouped.py` describes them."""
        rows, top_k = ids.shape
        num_routes = rows * top_k
        route_lists = self.empty(num_routes + num_experts * rows, dtype=torch.int32)
        route_counts = self.empty(num_experts + 1, dtype=torch.int32)
        self.launch(
            grouped.group_routes,
            (num_experts + 1,),
            route_lists=route_lists,
            route_counts=route_counts,
            ids=ids,
            num_routes=num_routes,
            TOP_K=top_k,
            BLOCK=GROUP_ROUTES_BLOCK,
            num_warps=8,
        )
        return route_lists, route_counts

    def _sparse_pass(
        self, out: Tensor, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights, num_experts: int
    ) -> Pass:
        """Prepare a pass for experts that get a few rows each."""
        rows, top_k = ids.shape
        num_routes = rows * top_k
        num_tiles = max_tiles(num_routes, sparse.ROWS.value, num_experts)
        intermediate = self.empty(num_routes, experts.up.out_features, dtype=torch.float16)
        tile_experts = self.empty(num_tiles, dtype=torch.int32)
        tile_routes = self.empty(num_tiles, sparse.ROWS.value, dtype=torch.int32)
        route_lists, route_counts = self._group_routes(ids, num_experts)
        self.launch(
            sparse.list_tiles,
            (1, num_tiles),
            tile_experts=tile_experts,
            tile_routes=tile_routes,
            route_lists=route_lists,
            route_counts=route_counts,
            num_routes=num_routes,
            TOP_K=top_k,
            NUM_EXPERTS=num_experts,
            num_warps=1,
        )

        def run_pass(expert_slots: Tensor | None) -> None:
            tile = self.tiles.sparse(experts.up)
            self.launch(
                sparse.sparse_up,
                (cdiv(experts.up.out_features, tile["TILE"]), num_tiles),
                out=intermediate,
                x=x.values,
                gate=stack(experts.gate, experts.biases.gate) if experts.gate else None,
                up=stack(experts.up, experts.biases.up),
                activation=kernel_activation(experts.activation),
                tile_experts=tile_experts,
                tile_routes=tile_routes,
                expert_slots=expert_slots,
                TOP_K=top_k,
                **tile,
            )
            tile = self.tiles.sparse(experts.down)
            self.launch(
                sparse.sparse_down,
                (cdiv(experts.down.out_features, tile["TILE"]), num_tiles),
                out=out,
                x=intermediate,
                route_weights=weights,
                down=stack(experts.down, experts.biases.down),
                tile_experts=tile_experts,
                tile_routes=tile_routes,
                expert_slots=expert_slots,
                **tile,
            )

        return run_pass

    def _grouped_pass(
        self, out: Tensor, x: Activations, ids: Tensor, weights: Tensor, experts: ExpertWeights, num_experts: int
    ) -> Pass:
        """Prepare a pass for experts that get many rows each."""
        rows, top_k = ids.shape
        num_routes = rows * top_k
        rows_per_expert = next_power_of_2(rows) * top_k // num_experts
        route_lists, route_counts = self._group_routes(ids, num_experts)
        up_x = self._shuffled(x, experts.up)
        gate_x = None
        if experts.gate and experts.gate.type != experts.up.type:
            gate_x = self._shuffled(x, experts.gate)
        intermediate_size = gemm.shuffled_size(experts.down.type.name, experts.down.in_features)
        intermediate = self.empty(num_routes, intermediate_size, dtype=torch.float16)

        def run_pass(expert_slots: Tensor | None) -> None:
            tile = self.tiles.grouped(experts.up, rows_per_expert)
            self.launch(
                grouped.grouped_up,
                (cdiv(intermediate_size, tile["TILE"]), max_tiles(num_routes, tile["ROWS"], num_experts)),
                out=intermediate,
                x=up_x,
                gate_x=gate_x,
                gate=stack(experts.gate, experts.biases.gate) if experts.gate else None,
                up=stack(experts.up, experts.biases.up),
                activation=kernel_activation(experts.activation),
                DOWN_TYPE=experts.down.type.name,
                route_lists=route_lists,
                route_counts=route_counts,
                expert_slots=expert_slots,
                num_routes=num_routes,
                TOP_K=top_k,
                NUM_EXPERTS=num_experts,
                **tile,
            )
            tile = self.tiles.grouped(experts.down, rows_per_expert)
            self.launch(
                grouped.grouped_down,
                (cdiv(experts.down.out_features, tile["TILE"]), max_tiles(num_routes, tile["ROWS"], num_experts)),
                out=out,
                x=intermediate,
                route_weights=weights,
                down=stack(experts.down, experts.biases.down),
                route_lists=route_lists,
                route_counts=route_counts,
                expert_slots=expert_slots,
                num_routes=num_routes,
                TOP_K=top_k,
                NUM_EXPERTS=num_experts,
                **tile,
            )

        return run_pass

"""The native thread that answers the mailbox: it publishes a plan, then computes the experts that stay on the CPU."""

from dataclasses import fields
from typing import NamedTuple

import torch
from torch import Tensor

import strata.kernels.cpu._native as native
from strata.experts.placement import Placement
from strata.kernels.cpu.arguments import address
from strata.kernels.cpu.kernels import CpuKernels
from strata.kernels.mailbox import FLOAT_FIELDS, REQUEST_WORDS, Mailbox, list_words
from strata.kernels.types import ExpertWeights


class RoutedLayer(NamedTuple):
    weights: ExpertWeights  # In host memory, and in the file's layout.
    top_k: int
    next_follows: bool = False  # The next layer runs right after this one.


class Dispatcher:
    def __init__(
        self,
        kernels: CpuKernels,
        layers: list[RoutedLayer],
        placement: Placement,
        mailbox: Mailbox,
        staging: Tensor | None = None,
    ) -> None:
        """With `staging`, the dispatcher copies each upload to that pinned ring, for the GPU to take it from there."""
        sizes = [layer.weights.num_experts for layer in layers]
        if sizes != [num_experts for num_experts, _ in placement.layers]:
            raise ValueError("the placement is for other layers")
        most = max(sizes, default=0)
        has_tables = min(len(mailbox.ids), len(mailbox.slots)) >= most
        has_lists = min(len(mailbox.uploads), len(mailbox.prefetches)) >= list_words(most)
        if len(mailbox.request) < REQUEST_WORDS or not has_tables or not has_lists:
            raise ValueError("the mailbox is too small for these layers")
        addresses = [
            address(getattr(mailbox, field.name), torch.float32 if field.name in FLOAT_FIELDS else torch.int32)
            for field in fields(mailbox)
        ]
        self._native = native.Dispatcher(
            kernels.engine,
            placement.native,
            [_describe(kernels, layer, mailbox) for layer in layers],
            native.Mailbox(*addresses),
            None if staging is None else native.Staging(staging.data_ptr(), len(staging)),
            (list(layers), mailbox, staging),  # These must outlive the thread.
        )

    def wake(self) -> None:
        """Note that a step is in flight. This thread and the workers spin until `rest` has been called as often."""
        self._native.wake()

    def rest(self) -> None:
        self._native.rest()

    def close(self) -> None:
        """Finish the request in hand, and answer no more."""
        self._native.close()

    def error(self) -> str | None:
        """Say why the thread has stopped answering, if a request was bad or failed."""
        return self._native.error()

    def seconds(self) -> float:
        """Return the total time spent computing experts."""
        return self._native.seconds()


def _describe(kernels: CpuKernels, layer: RoutedLayer, mailbox: Mailbox) -> native.RoutedLayer:
    weights, top_k, next_follows = layer
    in_features = weights.up.in_features
    max_rows = min(
        len(mailbox.ids) // top_k,
        len(mailbox.weights) // top_k,
        len(mailbox.x) // in_features,
        len(mailbox.out) // weights.down.out_features,
    )
    max_predicted_rows = len(mailbox.predicted) // top_k
    return native.RoutedLayer(kernels.stack(weights, in_features), top_k, max_rows, max_predicted_rows, next_follows)

"""Decides which blocks each stage of a layer split gets, before any weight is loaded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata.experts.layer import Experts
from strata.experts.pools import vram_layout
from strata.experts.profile import ProfileFiles
from strata.messages import RunnerOptions
from strata.models import load_model
from strata.models.layers.decoder import BlockContents, Decoder
from strata.runner.memory.cuts import BlockCost, cut_by_memory, cut_by_shares
from strata.runner.memory.plan import GIB, base_pages
from strata.runner.memory.state import state_bytes
from strata.runner.memory.vram import VramMeter, dense_bytes
from strata.runner.peers import Peers
from strata.runner.weightless import Weightless, weightless_mtp
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile

ASSUMED_BUFFERS = GIB  # They can be measured only once a stage has its blocks.


@dataclass(frozen=True)
class Split:
    """A stage's place in the model."""

    whole: Decoder  # It has the layers of all stages, without their matrices.
    blocks: range


def split_model(
    options: RunnerOptions, file: ModelFile, max_verify_rows: int, meter: VramMeter | None, peers: Peers
) -> Split:
    """The first stage chooses the cuts, so that all agree even if the expert profile changes meanwhile."""
    whole = load_model(file, Weightless(), max_verify_rows, options.kv_bits, rope=options.rope)
    rooms = peers.gather(meter.budget - meter.runtime - ASSUMED_BUFFERS if meter else None)
    cuts = _choose_cuts(options, file, whole, rooms) if peers.is_first else []
    return Split(whole, peers.gather(cuts)[0][options.stage])


def _choose_cuts(options: RunnerOptions, file: ModelFile, whole: Decoder, rooms: list[int | None]) -> list[range]:
    shares = [stage.share for stage in options.stages if stage.share]
    if shares:
        return cut_by_shares(len(whole.blocks), shares)
    costs = _block_costs(options, file, whole)
    unlimited = sum(cost.fixed + cost.all_experts for cost in costs)
    limits = [unlimited if room is None else room for room in rooms]
    if options.projector:
        limits[0] -= Path(options.projector).stat().st_size
    limits[-1] -= _mtp_bytes(options, file, whole)
    return cut_by_memory(costs, limits)


def _block_costs(options: RunnerOptions, file: ModelFile, whole: Decoder) -> list[BlockCost]:
    counts = ProfileFiles(options, file).load(whole.experts) if whole.experts else None
    counts = counts or [np.zeros(layer.num_experts) for layer in whole.experts]
    routes = dict(zip(whole.experts, counts, strict=True))
    costs = []
    for index, contents in enumerate(whole.contents):
        fixed = dense_bytes(file, range(index, index + 1), len(whole.blocks))
        fixed += _bytes_of_states(options, contents, whole.trained_context)
        if contents.experts:
            (layer,) = contents.experts
            costs.append(BlockCost(fixed, _expert_bytes(layer), routes[layer]))
        else:
            costs.append(BlockCost(fixed))
    return costs


def _mtp_bytes(options: RunnerOptions, file: ModelFile, whole: Decoder) -> int:
    """Estimate what the MTP block takes of the last card, with all its experts."""
    drafts_by_mtp = options.deterministic or (options.mtp != 0 and not options.lookup)
    contents = weightless_mtp(options, file, whole) if drafts_by_mtp else None
    if contents is None:
        return 0
    source = open_model(Path(options.draft_model)) if options.draft_model else file
    index = len(whole.blocks)
    dense = dense_bytes(source, range(index, index + 1), index + 2)
    experts = sum(layer.num_experts * _expert_bytes(layer) for layer in contents.experts)
    return dense + experts + _bytes_of_states(options, contents, whole.trained_context)


def _bytes_of_states(options: RunnerOptions, contents: BlockContents, trained_context: int) -> int:
    """Return the bytes of a block's KV for the least context that the flags ask for, and of its sequences' state."""
    pages = base_pages(options, trained_context)
    sizes = state_bytes(contents.states)
    return pages * sizes.page + options.num_slots * (sizes.seq_slot + sizes.scratch)


def _expert_bytes(layer: Experts) -> int:
    return vram_layout(layer).size

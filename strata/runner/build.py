"""Puts a Runner together: load the dense weights, measure, plan the memory, and allocate it.

The stages of a layer split go through this together, and exchange what they must agree on through `Peers`.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from strata.errors import StrataError
from strata.experts.division import Divider
from strata.experts.file_backed import FileBackedExperts
from strata.experts.pools import find_pools
from strata.experts.profile import ProfileFiles
from strata.experts.resident import ResidentExperts
from strata.experts.store import ExpertStore, LayerwiseExperts
from strata.kernels.cpu import CpuKernels
from strata.kernels.host import drop_pages
from strata.kernels.ops import Kernels
from strata.kernels.pinned import NoRoom
from strata.kernels.types import PAGE_TOKENS
from strata.messages import DEFAULT_SLOTS, MAX_DRAFTS, Ready, RunnerOptions, StageInfo
from strata.models import load_model, load_mtp
from strata.models.layers.decoder import Decoder
from strata.models.loader import NGRAM_TABLE
from strata.models.state import State
from strata.runner import sequences
from strata.runner.disk_io import DiskIO, PartSizes
from strata.runner.drafter import Drafter, find_mtp, without_bad_draft_file
from strata.runner.forward import ForwardPass
from strata.runner.handover import Handover
from strata.runner.identity import Identities
from strata.runner.images import ImageCache
from strata.runner.inputs import Inputs
from strata.runner.layerwise import LayerwisePrefill
from strata.runner.memory.arena import VramArena
from strata.runner.memory.kv_in_ram import pinned_pages
from strata.runner.memory.loan import BufferLoan
from strata.runner.memory.plan import (
    Needs,
    Plan,
    Planner,
    Ram,
    TooLittleVram,
    Vram,
    expert_regions,
    join_plans,
    make_plan,
    max_context,
    missing_ram,
    slots_that_fit,
)
from strata.runner.memory.ram import measure_ram
from strata.runner.memory.report import advise, describe, on_device
from strata.runner.memory.state import StateMemory, device_page_bytes, indexed_kv, state_bytes
from strata.runner.memory.vram import VramMeter, dense_bytes
from strata.runner.peers import ALONE, Peers
from strata.runner.runner import Runner
from strata.runner.shapes import Shapes
from strata.runner.split import split_model
from strata.vision import Encoder, open_encoder
from strata.weights.image_bounds import open_projector
from strata.weights.mapped import MappedFile, locate
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    """All of a runner that does not depend on the plan."""

    options: RunnerOptions
    file: ModelFile
    shapes: Shapes
    forward: ForwardPass
    states: list[State]  # Those of the model, and then those of the MTP block.
    drafter: Drafter | None
    images: ImageCache | None
    meter: VramMeter | None
    peers: Peers
    whole: Decoder  # With a layer split, this has the layers of all stages, without their matrices.
    ram_pages: Tensor | None = None  # Planning pins the KV that lies in RAM, since nothing else tells whether it can.


def build(options: RunnerOptions, kernels: Kernels, peers: Peers = ALONE) -> Runner:
    """Return a runner that can take Steps. Until `warmup.warm_up` has run, it compiles kernels as it needs them."""
    loaded = load(options, kernels, peers)
    runner = allocate(loaded, *plan_memory(loaded))
    with peers.in_turn():
        runner.experts.load()
    connect(runner, peers)
    return runner


def connect(runner: Runner, peers: Peers) -> None:
    """Make a stage of a layer split run its steps together with the other stages from now on."""
    if peers is not ALONE:
        runner.handover = Handover(peers, runner.forward.sequences)


def load(options: RunnerOptions, kernels: Kernels, peers: Peers = ALONE) -> Loaded:
    """Load the dense weights. The routed experts stay in the file for now."""
    device = kernels.device
    file = open_model(Path(options.model))
    options = without_bad_draft_file(options, file, kernels)
    if not kernels.has_vram:
        options = replace(options, expert_share=None)
    meter = _open_meter(options, device, peers)

    # Frozen placement follows from the plan, which therefore has room for any drafts, whatever the flags say.
    sizing = replace(options, mtp=MAX_DRAFTS, lookup=False) if options.deterministic else options
    shapes = Shapes(sizing, kernels)
    mtp_file = find_mtp(sizing, file, kernels) if peers.is_last else None
    if options.deterministic:
        kernels.set_batch_invariant(shapes.max_small_rows)
    max_verify_rows = 1 + shapes.max_drafts
    split = split_model(options, file, max_verify_rows, meter, peers) if options.stages else None
    dense = dense_bytes(file, split.blocks, len(split.whole.blocks)) if split else dense_bytes(file)
    if meter:
        with _suggesting_other_cards(options):
            meter.require_room(dense)
    model = load_model(file, kernels, max_verify_rows, options.kv_bits, split.blocks if split else None, options.rope)
    whole = split.whole if split else model
    if model.changed_rope and peers.is_first:
        log.info("RoPE: %s, for a context of up to %d tokens", model.changed_rope, model.trained_context)
    mtp = load_mtp(mtp_file, model) if mtp_file else None
    states = model.states + (mtp.states if mtp else [])
    has_8_bits = any(state.dtype == torch.int8 for state in whole.states + states)
    if options.kv_bits == 8 and not has_8_bits and peers.is_last:
        log.warning("-ctk and -ctv are ignored: this model has no cache that can be kept in 8 bits.")
    if options.slots is None:
        room = meter.budget - meter.runtime - dense if meter else None
        options = replace(options, slots=_agreed_slots(room, states, peers))
        shapes = Shapes(replace(sizing, slots=options.slots), kernels)

    context = max_context(options, model.trained_context)
    uses_prompt_lookup = options.mtp != 0 and peers.is_last
    history_tokens = 1 + context if uses_prompt_lookup or (options.deterministic and peers.is_last) else 0
    sampled_vocab = model.vocab if peers.is_last else 1  # An earlier stage needs no counts or biases of tokens.
    slots = sequences.allocate(options.num_slots, sampled_vocab, history_tokens, device)
    encoder = _load_encoder(options, device, model.hidden_size) if peers.is_first else None
    images = ImageCache(encoder, model.hidden_size) if encoder else None
    max_position = min(model.trained_context, context + PAGE_TOKENS)  # Drafts may reach into one more page.
    mrope = any(peers.gather(bool(encoder and encoder.grid_positions)))
    inputs = Inputs(options.num_slots, shapes.max_rows, max_position, device, mrope)
    forward = ForwardPass(kernels, model, mtp, inputs, slots, uses_prompt_lookup)
    if not peers.is_first:
        forward.graph_residual = torch.zeros(shapes.max_graph_rows, *model.residual_shape, device=device)
    drafter = Drafter(mtp, inputs, slots) if mtp else None
    return Loaded(options, file, shapes, forward, states, drafter, images, meter, peers, whole)


def _agreed_slots(room: int | None, states: list[State], peers: Peers) -> int:
    """Return the number of sequence slots without -np. `room` is the VRAM that the dense weights leave, if any."""
    sizes = state_bytes(states)
    own = DEFAULT_SLOTS if room is None else slots_that_fit(room, sizes.seq_slot + sizes.scratch)
    slots = min(peers.gather(own))
    if slots < DEFAULT_SLOTS and peers.is_first:
        log.info("using -np %d, since each sequence slot's state takes much of the VRAM", slots)
    return slots


def _open_meter(options: RunnerOptions, device: torch.device, peers: Peers) -> VramMeter | None:
    if device.type != "cuda":
        return None
    torch.cuda.synchronize(device)  # This opens the card, as all stages must have done before any looks at it.
    peers.barrier()
    cards = [stage.device for stage in options.stages]
    sharing = cards.count(cards[options.stage]) if cards else 1
    return VramMeter(options.vram, device, options.vram_margins, sharing)


def _load_encoder(options: RunnerOptions, device: torch.device, hidden_size: int) -> Encoder | None:
    """Load any image encoder. The server scales images, so the flags' bounds change only the room that it needs."""
    if not options.projector:
        return None
    path = Path(options.projector)
    encoder = open_encoder(path, device, hidden_size)
    if options.image_min_tokens or options.image_max_tokens:
        encoder.most_tokens = open_projector(path, options.image_min_tokens, options.image_max_tokens).most_tokens
    return encoder


def working_bytes(loaded: Loaded, rows: int) -> int:
    """Return the VRAM for the buffers of a step of so many rows.

    The step is tried on stand-ins for the state and the experts, without running a kernel.
    """
    forward = loaded.forward
    kernels = forward.kernels
    StateMemory(loaded.states, Plan(pages=1), 1, kernels.device)
    ResidentExperts.stand_in(forward.model.experts, kernels).bind()
    step = kernels.working_bytes(partial(forward, loaded.shapes.largest(rows)))
    for state in loaded.states:  # The stand-in for a sliding window is large, and the plan has no room for it.
        del state.tensor
    return step


def _graph_bytes(loaded: Loaded) -> int:
    """Return the VRAM for the buffers of graphs, and for the log-probabilities that are taken after any step."""
    shapes = loaded.shapes
    logits = torch.float32.itemsize * loaded.forward.model.vocab * shapes.max_outputs if loaded.peers.is_last else 0
    return working_bytes(loaded, shapes.max_graph_rows) + logits


def plan_memory(loaded: Loaded, server_pid: int | None = None) -> tuple[Plan, Ready]:
    """Measure what is left, divide it, and log the result."""
    options = loaded.options
    model = loaded.forward.model
    kernels = loaded.forward.kernels
    images = loaded.images
    peers = loaded.peers
    vram = None
    max_rows = loaded.shapes.max_rows
    if loaded.meter:
        vram, max_rows = loaded.meter.measure(partial(working_bytes, loaded), max_rows, _graph_bytes(loaded))
    max_rows = min(peers.gather(max_rows))
    if options.mtp == 0 or options.lookup:  # Any MTP block was loaded only to be measured.
        loaded.forward.mtp = None
        loaded.drafter = None

    sizes = state_bytes(loaded.states)
    needs = Needs(
        page=sizes.page,
        seq_slot=sizes.seq_slot,
        scratch=sizes.scratch,
        experts=Divider(find_pools(model.experts), options.deterministic),
        trained_context=model.trained_context,
        images=images.planned_bytes if images else 0,
        indexed_kv=indexed_kv(loaded.states) if kernels.has_vram else None,
    )
    has_indexed_kv = any(peers.gather(needs.indexed_kv))
    if options.kv_resident and not has_indexed_kv and peers.is_first:
        cause = "this model has no attention that can read KV from RAM" if kernels.has_vram else "it needs a GPU"
        log.warning("--kv-resident is ignored: %s.", cause)
    _drop_file_pages(loaded.file)
    ram = _measure_ram(options, vram is not None, peers, server_pid)
    with _suggesting_other_cards(options):
        plans_for = _planner(loaded, options, needs, vram, ram)
        plan = plans_for(ram)[options.stage]
        cannot_pin = bool(plan.cached_pages) and not options.plan_only and not _pin_kv(loaded, plan, needs)
        if any(peers.gather(cannot_pin)):
            loaded.ram_pages = None
            plans_for = _planner(loaded, replace(options, kv_resident=0), needs, vram, ram)
            plan = plans_for(ram)[options.stage]

    ready = _ready_for(loaded, plan, needs, vram, max_rows)
    with peers.in_turn():
        if options.stages:
            log.info("layers %d to %d, on %s", model.blocks[0], model.blocks[-1], ready.device)
        log.info("%s", describe(plan, options, needs, vram, ram))
        if plan.experts.file:
            log.info("%s", advise(missing_ram(plans_for, ram), on_gpu=vram is not None))
    lacks_vram = plan.experts.offloaded and options.expert_share is None
    if lacks_vram and options.device == "auto" and (cards := torch.cuda.device_count()) > 1:
        log.info("only one of the %d cards is in use: --device all keeps more experts in VRAM", cards)
    return plan, ready


def _ready_for(loaded: Loaded, plan: Plan, needs: Needs, vram: Vram | None, max_rows: int) -> Ready:
    """Return what the plan offers the scheduler."""
    options = loaded.options
    model = loaded.forward.model
    kernels = loaded.forward.kernels
    images = loaded.images
    device = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "cpu"
    vram_bytes = sum(on_device(plan, options, needs, vram).values()) if vram else 0
    return Ready(
        device=device,
        vocab=model.vocab,
        trained_context=model.trained_context,
        context=min(model.trained_context, options.context or plan.pages * PAGE_TOKENS),
        slots=options.num_slots,
        page_tokens=PAGE_TOKENS,
        pages=plan.pages,
        max_rows=max(max_rows, loaded.shapes.max_decode_rows),
        recurrent=needs.seq_slot > 0,
        checkpoints=plan.checkpoints,
        base_pages=plan.base_pages,
        host_pages=plan.host_pages,
        prompts_alone=options.deterministic,
        max_drafts=MAX_DRAFTS if options.mtp is None else options.mtp,
        always_draft=options.mtp is not None,
        max_decode_rows=Shapes(options, kernels).max_decode_rows,
        mtp=loaded.drafter is not None,
        vram_bytes=vram_bytes,
        images=images is not None,
        image_tokens=images.capacity if images else 0,
        image_stages=images.encoder.stages if images else 0,
        stages=[StageInfo(device, len(model.blocks), vram_bytes)] if options.stages else [],
    )


def _measure_ram(options: RunnerOptions, on_gpu: bool, peers: Peers, server_pid: int | None) -> Ram:
    """Return the same figures in all stages. The first measures, once all have their dense weights."""
    runner_pids = peers.gather(os.getpid())
    measured = measure_ram(options.ram, on_gpu, runner_pids, server_pid) if peers.is_first else None
    ram = peers.gather(measured)[0]
    assert ram
    return ram


def _planner(loaded: Loaded, options: RunnerOptions, needs: Needs, vram: Vram | None, ram: Ram) -> Planner:
    """Return a function that plans all stages. Each stage must call this, but may then use the function by itself."""
    has_vram = loaded.forward.kernels.has_vram
    if not options.stages:
        return lambda ram: [make_plan(options, needs, vram, ram, has_vram)]
    stages = loaded.peers.gather((make_plan(options, needs, vram, ram, has_vram), needs))
    return lambda ram: join_plans(stages, options, ram, vram is not None, has_vram)


@contextmanager
def _suggesting_other_cards(options: RunnerOptions) -> Iterator[None]:
    """Add to a refusal for want of VRAM how the machine's other cards could help."""
    try:
        yield
    except TooLittleVram as error:
        if options.stages:
            raise StrataError(f"{error}. -ts gives this card fewer layers") from None
        if torch.cuda.device_count() > 1:
            raise StrataError(f"{error}. --device all shares the model among all cards") from None
        raise


def _pin_kv(loaded: Loaded, plan: Plan, needs: Needs) -> bool:
    """Pin the KV that the plan puts in RAM, and return whether that worked. With --kv-resident, it has to."""
    assert needs.indexed_kv
    try:
        loaded.ram_pages = pinned_pages(plan.pages, needs.indexed_kv.page, loaded.forward.kernels.device)
    except NoRoom as cause:
        if loaded.options.kv_resident:
            raise StrataError(f"--kv-resident cannot keep KV in RAM: {cause}. Lower -c, or drop the flag") from None
        log.warning("KV stays in VRAM: %s", cause)
        return False
    return True


def allocate(loaded: Loaded, plan: Plan, ready: Ready) -> Runner:
    """Take the memory for the experts, KV and recurrent state. Experts that can move are loaded only by `load`."""
    kernels = loaded.forward.kernels
    layers = loaded.forward.model.experts
    sizes = loaded.peers.gather([layer.num_experts for layer in layers])
    arena = None
    experts: ExpertStore
    if plan.experts.offloaded:
        divider = Divider(find_pools(layers), loaded.options.deterministic)
        regions = expert_regions(divider, plan.experts.vram, plan.workspace)
        base_pages = plan.pages if plan.base_pages is None else plan.base_pages
        arena = VramArena(base_pages, device_page_bytes(loaded.states, plan), regions, kernels.device)
        experts = _offloaded_experts(loaded, plan, _profile_files(loaded, sizes), arena, ready.max_rows)
    elif plan.experts.file:
        assert isinstance(kernels, CpuKernels)
        experts = FileBackedExperts(layers, kernels, plan.experts, loaded.options, _profile_files(loaded, sizes))
    else:
        experts = ResidentExperts.from_file(layers, kernels)
    experts.bind()
    if experts.prefers_full_chunks:
        ready = replace(ready, min_chunk_rows=ready.max_rows)
    memory = StateMemory(loaded.states, plan, ready.slots, kernels.device, arena, loaded.ram_pages)
    disk = open_disk_cache(loaded, memory)
    if disk:
        ready = replace(ready, disk=disk.contents)
    _drop_file_pages(loaded.file)
    loan = None
    if arena:
        loan = BufferLoan(kernels, arena, lambda: experts.resize_vram(arena.bytes_left(memory.page_limit)))
        loan.borrow(0)  # The experts that have no copy in RAM are then loaded into slots that stay.
    layerwise = _layerwise_prefill(loaded, memory, experts, loan)
    if layerwise:
        ready = replace(ready, layerwise=layerwise.offer(loaded.options.layerwise_rows))
    return Runner(
        ready=ready,
        kernels=kernels,
        shapes=loaded.shapes,
        forward=loaded.forward,
        memory=memory,
        experts=experts,
        drafter=loaded.drafter,
        images=loaded.images,
        disk=disk,
        loan=loan,
        layerwise=layerwise,
        table_file=_table_file(loaded.file),
    )


def _table_file(file: ModelFile) -> MappedFile | None:
    """Return the shard that holds the n-gram table, if the model has one."""
    if NGRAM_TABLE not in file.tensors:
        return None
    shard, _ = locate(file.tensors[NGRAM_TABLE].data)
    return shard


def _layerwise_prefill(
    loaded: Loaded, memory: StateMemory, experts: ExpertStore, loan: BufferLoan | None
) -> LayerwisePrefill | None:
    options = loaded.options
    if not options.layerwise_rows or not isinstance(experts, LayerwiseExperts) or not experts.prefers_full_chunks:
        return None
    if options.deterministic or options.stages:
        return None
    assert loan
    return LayerwisePrefill(loaded.forward, loaded.shapes, memory, experts, loan)


def _profile_files(loaded: Loaded, sizes: list[list[int]]) -> ProfileFiles:
    """`sizes` has, for each stage, the number of experts in each of its layers."""
    stage = loaded.options.stage
    before = [size for layers in sizes[:stage] for size in layers]
    after = [size for layers in sizes[stage + 1 :] for size in layers]
    return ProfileFiles(loaded.options, loaded.file, before, after)


def _offloaded_experts(
    loaded: Loaded, plan: Plan, profile: ProfileFiles, arena: VramArena, max_rows: int
) -> ExpertStore:
    # These need Triton, which torch's CPU build lacks.
    from strata.experts.offloaded import OffloadedExperts
    from strata.kernels.gpu import GpuKernels

    gpu = loaded.forward.kernels
    assert isinstance(gpu, GpuKernels)
    layers = loaded.forward.model.experts
    return OffloadedExperts(layers, gpu, plan.experts, loaded.options, profile, arena.expert_memory(), max_rows)


def _drop_file_pages(file: ModelFile) -> None:
    for tensor in file.tensors.values():
        drop_pages(tensor.data)


def open_disk_cache(loaded: Loaded, memory: StateMemory) -> DiskIO | None:
    options = loaded.options
    if not options.slot_save_path:
        return None
    forward = loaded.forward
    peers = loaded.peers
    # Equal cards round alike, so they share their files with one such card.
    back_ends = dict.fromkeys(peers.gather(forward.kernels.fingerprint))
    identities = Identities(options, "".join(back_ends), forward.model.changed_rope)
    identity = identities.of(loaded.whole.states + (forward.mtp.states if forward.mtp else []))
    identity = peers.gather(identity)[-1]  # Only the last stage has the MTP block.
    readable = identities.with_any_drafts(loaded.file, loaded.whole)
    sizes = state_bytes(loaded.states)
    stages = peers.gather(PartSizes(sizes.page, sizes.seq_slot)) if options.stages else None
    folder = Path(options.slot_save_path)
    disk = DiskIO(folder, options.cache_disk << 20, identity, memory.pools, readable, stages, options.stage)
    if peers.is_first:
        disk.jobs.submit(disk.read_ahead, options.cache_ram << 20)
    return disk

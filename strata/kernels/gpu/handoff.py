"""The GPU's side of the hand-off to the CPU: it writes to pinned memory, waits on it, and copies experts out of it."""

import triton
import triton.language as tl

from strata.kernels.gpu.intrinsics import await_inputs, opaque, system_fence

NOWHERE = tl.constexpr(-1)


@triton.jit
def copy_row(target: tl.tensor, source: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    at = tl.program_id(0) * WIDTH + columns
    tl.store(target + at, tl.load(source + at, columns < WIDTH), columns < WIDTH)


@triton.jit
def send(targets: tl.tuple, sources: tl.tuple, WIDTHS: tl.constexpr) -> None:
    await_inputs()
    for index in tl.static_range(len(sources)):
        copy_row(targets[index], sources[index], WIDTHS[index])


@triton.jit(do_not_specialize=["routes"])
def mark_routed(flags: tl.tensor, ids: tl.tensor, routes: int, BLOCK: tl.constexpr) -> None:
    """A program for each expert."""
    found = tl.zeros((BLOCK,), tl.int32)
    await_inputs()
    for start in range(0, routes, BLOCK):
        route = start + tl.arange(0, BLOCK)
        found |= (tl.load(ids + route, route < routes, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(flags + tl.program_id(0), tl.max(found))


@triton.jit
def wait(flag: tl.tensor, number: tl.tensor, line: tl.tuple, patience: tl.tensor) -> tl.tensor:
    """The looks that found the flag without the number: `patience` if it failed. After that, nothing waits again."""
    _, broken, alarm = line
    looks = tl.where(tl.load(broken, volatile=True) == 0, 0, patience)
    while (tl.load(flag, volatile=True) != number) & (looks < patience):
        looks += 1
    if looks == patience:
        tl.store(broken, 1)
        tl.store(alarm, 1)
    return looks


@triton.jit
def list_uploads(uploads: tl.tensor, entries: tl.tensor, UPLOAD: tl.constexpr) -> None:
    """Their count, then pairs of expert and slot."""
    wanted = entries >= UPLOAD
    at = uploads + 2 * tl.cumsum(wanted.to(tl.int32), 0)
    tl.store(uploads, tl.sum(wanted.to(tl.int32)))
    tl.store(at - 1, tl.arange(0, entries.shape[0]), wanted)
    tl.store(at, entries - UPLOAD, wanted)


@triton.jit(do_not_specialize=["kind", "layer", "first", "second", "experts", "next_experts", "patience"])
def ask(
    slots: tl.tensor, uploads: tl.tensor, early_uploads: tl.tensor, mailbox: tl.tuple, line: tl.tuple, kind: int,
    layer: int, first: int, second: int, experts: int, next_experts: int, patience: int, UPLOAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rings, waits for the plan and takes it in. One warp, so that one fence orders all that it wrote."""
    asked, request, planned, their_slots, their_early = mailbox
    expert = tl.arange(0, BLOCK)
    await_inputs()
    number = tl.load(line[0]) + 1
    tl.store(line[0], number)
    tl.store(request, kind)
    tl.store(request + 1, layer)
    tl.store(request + 2, first)
    tl.store(request + 3, second)
    system_fence()
    tl.store(asked, number, cache_modifier=".wt")
    answered = wait(planned, number, line, patience) < patience
    entries = tl.load(their_slots + expert, answered, NOWHERE, volatile=True)
    early = tl.load(their_early + expert, answered, NOWHERE, volatile=True)
    tl.store(slots + expert, tl.where(entries >= UPLOAD, entries - UPLOAD, entries))
    list_uploads(uploads, tl.where(expert < experts, entries, NOWHERE), UPLOAD)
    list_uploads(early_uploads, tl.where(expert < next_experts, early, NOWHERE), UPLOAD)


@triton.jit(do_not_specialize=["rows", "patience"])
def collect(
    parts: tl.tensor, theirs: tl.tensor, done: tl.tensor, late: tl.tensor, line: tl.tuple, rows: int, patience: int,
    PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Waits for the CPU's sum, and adds it to each row's first part."""
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs()
    looks = wait(done, tl.load(line[0]), line, patience)
    if looks < patience:
        for row in range(tl.program_id(0), rows, tl.num_programs(0)):
            at, inside = parts + row * PARTS * WIDTH + columns, columns < WIDTH
            added = tl.load(theirs + row * WIDTH + columns, inside, 0.0, volatile=True)
            tl.store(at, tl.load(at, inside, 0.0) + added, inside)
    tl.store(late, (looks > 0).to(tl.int32), tl.program_id(0) == 0)


@triton.jit
def arranged(index: tl.tensor, L: tl.tuple) -> tl.tensor:
    """From a place in a matrix as the file has it to its place on the GPU."""
    index = index.to(tl.uint32)  # which is cheaper to divide
    row, block, offset = index // L.row, index // L.block, index % L.block
    block -= row * (L.row // L.block)
    place = tl.zeros_like(index)
    for field in tl.static_range(len(L.fields)):
        within = offset - L.fields[field][0]
        place = tl.where(within < L.fields[field][1], L.fields[field][2] + block * L.fields[field][1] + within, place)
    return row * L.padded_row + place


@triton.jit
def copy_matrix(
    target: tl.tensor, source: tl.tensor, scales: tl.tensor, uploads: tl.tensor, turn: tl.tensor, L: tl.tuple,
    SLOT: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Programs take the pieces in turns. Returns this one's turn in the next matrix, so that all get equal shares."""
    WORDS: tl.constexpr = tl.pointer_type(tl.int16 if L.word == 2 else tl.int8)
    pieces = (L.matrix + PIECE - 1) // PIECE
    jobs, programs = tl.load(uploads) * pieces, tl.num_programs(0)
    for job in range(turn, jobs, programs):
        pair, first = uploads + job // pieces * 2, opaque(job % pieces) * PIECE
        expert, slot = tl.load(pair + 1).to(tl.int64), target + tl.load(pair + 2).to(tl.int64) * SLOT
        index = first + tl.arange(0, PIECE)
        words = tl.load(source.to(WORDS) + expert * L.stack_stride + index, index < L.matrix)
        tl.store(slot.to(WORDS) + arranged(index, L), words, index < L.matrix)
        if L.scaled:  # of the rows that start in this piece
            row = first // L.row + tl.arange(0, triton.next_power_of_2(PIECE // L.row + 2))
            at = (slot.to(WORDS) + row * L.padded_row + L.row).to(tl.pointer_type(tl.float32))
            tl.store(at, 1.0 if scales is None else tl.load(scales + expert), row < L.matrix // L.row)
    return (turn + programs - jobs % programs) % programs


@triton.jit
def copy_in(
    targets: tl.tuple, sources: tl.tuple, scales: tl.tuple, uploads: tl.tensor, layouts: tl.tuple, SLOT: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads experts straight from pinned RAM, and sorts their fields on the way. The device alone knows which."""
    await_inputs()
    turn = tl.program_id(0)
    for i in tl.static_range(len(sources)):
        turn = copy_matrix(targets[i], sources[i], scales[i], uploads, turn, layouts[i], SLOT, PIECE // layouts[i].word)

"""The GPU's side of the hand-off to the CPU: it writes to pinned memory, waits on it, and copies experts out of it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels import mailbox
from strata.kernels.gpu.runtime.intrinsics import opaque, system_fence, wait_for_previous_kernel

ELSEWHERE = tl.constexpr(mailbox.ELSEWHERE)
UPLOAD = tl.constexpr(mailbox.UPLOAD)
FIRST_WORDS = tl.constexpr(mailbox.MIN_WORDS)  # So much of a list of uploads is read before its count is known.


class PlanTables(NamedTuple):
    """The fields of the mailbox that `ask` uses."""

    asked: Tensor
    request: Tensor
    planned: Tensor
    slots: Tensor
    uploads: Tensor
    prefetches: Tensor
    cpu_routes: Tensor


class Link(NamedTuple):
    """The GPU's own state in the exchange. Each tensor has one element."""

    number: Tensor  # Of the latest request.
    cpu_routes: Tensor  # That request left so many to the CPU.
    broken: Tensor  # It is set for good once a wait has failed, so that nothing waits again.
    alarm: Tensor  # The same, in host memory.
    progress: Tensor  # The mailbox's.


@triton.jit
def copy_row(target: tl.tensor, source: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(COLUMNS))
    offsets = tl.program_id(0) * COLUMNS + columns
    tl.store(target + offsets, tl.load(source + offsets, columns < COLUMNS), columns < COLUMNS)


@triton.jit
def send(targets: tl.tuple, sources: tl.tuple, COLUMNS: tl.constexpr) -> None:
    """A program copies one row of each source to the mailbox."""
    wait_for_previous_kernel()
    for index in tl.static_range(len(sources)):
        copy_row(targets[index], sources[index], COLUMNS[index])


@triton.jit(do_not_specialize=["num_routes"])
def mark_routed(flags: tl.tensor, ids: tl.tensor, num_routes: int, BLOCK: tl.constexpr) -> None:
    """A program finds out whether any route leads to its expert."""
    found = tl.zeros((BLOCK,), tl.int32)
    wait_for_previous_kernel()
    for start in range(0, num_routes, BLOCK):
        route = start + tl.arange(0, BLOCK)
        found |= (tl.load(ids + route, route < num_routes, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(flags + tl.program_id(0), tl.max(found))


@triton.jit
def wait(flag: tl.tensor, number: tl.tensor, link: tl.tuple, max_polls: tl.tensor) -> tl.tensor:
    """Poll until the flag holds the number, and return 0 if it did at once, or `max_polls` if the wait failed.

    The count of polls starts again whenever the dispatcher shows progress.
    """
    PROGRESS_POLLS: tl.constexpr = 64
    polls = tl.where(tl.load(link.broken, volatile=True) == 0, 0, max_polls)
    seen = 0
    while (tl.load(flag, volatile=True) != number) & (polls < max_polls):
        polls += 1
        if polls % PROGRESS_POLLS == 0:
            progress = tl.load(link.progress, volatile=True)
            polls = tl.where(progress < 0, max_polls, tl.where(progress == seen, polls, 1))
            seen = progress
    if polls == max_polls:
        tl.store(link.broken, 1)
        tl.store(link.alarm, 1)
    return polls


@triton.jit
def take_list(target: tl.tensor, source: tl.tensor, first_words: tl.tensor, MAX_UPLOADS: tl.constexpr) -> None:
    """Copy a list of uploads whose first words have been read. Only a long one takes another trip across PCIe."""
    first = tl.arange(0, FIRST_WORDS)
    tl.store(target + first, first_words)
    length = 1 + 3 * tl.sum(tl.where(first == 0, first_words, 0))
    if length > FIRST_WORDS:
        rest = FIRST_WORDS + tl.arange(0, 4 * MAX_UPLOADS)
        tl.store(target + rest, tl.load(source + rest, rest < length, volatile=True), rest < length)


@triton.jit(do_not_specialize=["kind", "layer", "first", "second", "max_polls"])
def ask(
    slots: tl.tensor,
    uploads: tl.tensor,
    prefetches: tl.tensor,
    tables: tl.tuple,
    link: tl.tuple,
    kind: int,
    layer: int,
    first: int,
    second: int,
    max_polls: int,
    BLOCK: tl.constexpr,
) -> None:
    """Post a request, wait for the plan and take it in. It is one warp, so that one fence orders all that it wrote."""
    request = tables.request
    expert = tl.arange(0, BLOCK)
    word = tl.arange(0, FIRST_WORDS)
    wait_for_previous_kernel()
    number = tl.load(link.number) + 1
    tl.store(link.number, number)
    tl.store(request, kind)
    tl.store(request + 1, layer)
    tl.store(request + 2, first)
    tl.store(request + 3, second)
    system_fence()
    tl.store(tables.asked, number, cache_modifier=".wt")
    answered = wait(tables.planned, number, link, max_polls) < max_polls
    # All reads come before any use, so that they cross PCIe together.
    entries = tl.load(tables.slots + expert, answered, ELSEWHERE, volatile=True)
    first_uploads = tl.load(tables.uploads + word, answered, 0, volatile=True)
    first_prefetches = tl.load(tables.prefetches + word, answered, 0, volatile=True)
    cpu_routes = tl.load(tables.cpu_routes, answered, 0, volatile=True)
    tl.store(slots + expert, tl.where(entries >= UPLOAD, entries - UPLOAD, entries))
    tl.store(link.cpu_routes, cpu_routes)
    take_list(uploads, tables.uploads, first_uploads, BLOCK)
    take_list(prefetches, tables.prefetches, first_prefetches, BLOCK)


@triton.jit(do_not_specialize=["rows", "max_polls"])
def collect(
    parts: tl.tensor,
    cpu_sums: tl.tensor,
    done: tl.tensor,
    late: tl.tensor,
    link: tl.tuple,
    rows: int,
    max_polls: int,
    PARTS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Wait for the CPU's sum, if it has any routes, and add it to each row's first part.

    A read across PCIe takes microseconds, so the sum is read while the previous kernel still computes the parts.
    """
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN_SIZE))[None, :]
    if tl.load(link.cpu_routes) > 0:
        polls = wait(done, tl.load(link.number), link, max_polls)
        tl.store(late, (polls > 0).to(tl.int32), tl.program_id(0) == 0)
        if polls < max_polls:
            for first_row in range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
                row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
                inside = (row < rows) & (columns < HIDDEN_SIZE)
                cpu_sum = tl.load(cpu_sums + row * HIDDEN_SIZE + columns, inside, 0.0, volatile=True)
                wait_for_previous_kernel()
                first_part = parts + row * PARTS * HIDDEN_SIZE + columns
                tl.store(first_part, tl.load(first_part, inside, 0.0) + cpu_sum, inside)
    wait_for_previous_kernel()


@triton.jit
def gpu_offset(index: tl.tensor, layout: tl.tuple) -> tl.tensor:
    """Map a word's index in a matrix as the file has it to its index on the GPU, where rows are sorted by field."""
    index = index.to(tl.uint32)  # It is cheaper to divide.
    row = index // layout.row
    block = index // layout.block
    in_block = index % layout.block
    block -= row * (layout.row // layout.block)
    in_row = tl.zeros_like(index)
    for field in tl.static_range(len(layout.fields)):
        # A field is its start in a block, its size, and its start in a row on the GPU.
        in_field = in_block - layout.fields[field][0]
        is_in_field = in_field < layout.fields[field][1]
        in_row = tl.where(is_in_field, layout.fields[field][2] + block * layout.fields[field][1] + in_field, in_row)
    return row * layout.padded_row + in_row


@triton.jit
def copy_matrix(
    target: tl.tensor,
    source: tl.tensor,
    scales: tl.tensor,
    uploads: tl.tensor,
    first_job: tl.tensor,
    layout: tl.tuple,
    SLOT_BYTES: tl.constexpr,
    PIECE_WORDS: tl.constexpr,
) -> tl.tensor:
    """Copy one matrix of every listed expert. A job is one piece of one expert, and the programs take them in turn.

    Return this program's first job in the next matrix, so that all get equal shares.
    """
    WORDS: tl.constexpr = tl.pointer_type(tl.int16 if layout.word == 2 else tl.int8)
    pieces = (layout.matrix + PIECE_WORDS - 1) // PIECE_WORDS
    jobs = tl.load(uploads) * pieces
    programs = tl.num_programs(0)
    for job in range(first_job, jobs, programs):
        upload = uploads + job // pieces * 3
        first = opaque(job % pieces) * PIECE_WORDS
        source_slot = tl.load(upload + 2).to(tl.int64)
        slot = target + tl.load(upload + 3).to(tl.int64) * SLOT_BYTES
        index = first + tl.arange(0, PIECE_WORDS)
        words = tl.load(source.to(WORDS) + source_slot * layout.stack_stride + index, index < layout.matrix)
        tl.store(slot.to(WORDS) + gpu_offset(index, layout), words, index < layout.matrix)
        if layout.scaled:  # The matrix's scale follows each row that starts in this piece.
            row = first // layout.row + tl.arange(0, triton.next_power_of_2(PIECE_WORDS // layout.row + 2))
            row_end = (slot.to(WORDS) + row * layout.padded_row + layout.row).to(tl.pointer_type(tl.float32))
            scale = 1.0 if scales is None else tl.load(scales + tl.load(upload + 1))
            tl.store(row_end, scale, row < layout.matrix // layout.row)
    return (first_job + programs - jobs % programs) % programs


@triton.jit
def copy_in(
    targets: tl.tuple,
    sources: tl.tuple,
    scales: tl.tuple,
    uploads: tl.tensor,
    layouts: tl.tuple,
    SLOT_BYTES: tl.constexpr,
    PIECE_BYTES: tl.constexpr,
) -> None:
    """Read experts straight from pinned RAM, and sort their fields on the way. The device alone knows which."""
    wait_for_previous_kernel()
    first_job = tl.program_id(0)
    for i in tl.static_range(len(sources)):
        first_job = copy_matrix(
            targets[i],
            sources[i],
            scales[i],
            uploads,
            first_job,
            layouts[i],
            SLOT_BYTES,
            PIECE_BYTES // layouts[i].word,
        )

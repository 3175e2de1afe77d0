"""Reads and writes the files of the cache on disk, on threads that no step waits for.

A file is MAGIC, the bytes of its parts as the device holds them, and a CRC-32 of its name and those bytes.

A file is the same with a layer split, wherever the cuts are. Every stage reads all of it, and keeps its own layers. To
write one, each earlier stage leaves its bytes in a partial file, and the last stage joins them with its own.
"""

import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from strata.errors import StrataError
from strata.messages import STORED_NAME, Disk, File, FileSizes, Place, Transfer, Transferred
from strata.runner.memory.pools import Entries
from strata.util.files import PARTIAL, replacing

log = logging.getLogger(__name__)

MAGIC = b"strata cache 1\n\0"  # It holds the version.
CRC_BYTES = 4
FOLDER = "strata-cache"
READERS = 6
WRITERS = 2
PIECE_BYTES = 4 << 20
STALL_SECONDS = 30.0  # A disk that takes longer over one piece is not answering.


class PartSizes(NamedTuple):
    """The bytes of a page and of a slot's state. Each ends with the MTP block's share, if there is one."""

    page: int
    seq_slot: int

    def of_part(self, place: Place) -> int:
        return self.page if place in (Place.PAGE, Place.HOST_PAGE) else self.seq_slot

    def of_files(self) -> FileSizes:
        page_file = len(MAGIC) + self.page + CRC_BYTES
        return FileSizes(page_file, page_file + self.seq_slot)


@dataclass(eq=False)
class Job:
    """A transfer that has begun. Once it is answered, its parts may belong to another sequence."""

    transfer: Transfer
    answered: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy to or from one of the transfer's parts. Its threads touch them in no other way."""
        with self.lock:
            if self.answered:
                raise TimeoutError("the transfer was given up")
            target.copy_(source)


class Staging:
    """A buffer between the device and a file."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.views: dict[int, tuple[Tensor, memoryview]] = {}

    def first(self, size: int) -> tuple[Tensor, memoryview]:
        """Return the first bytes of the buffer, both as a tensor and for the system's calls."""
        if size not in self.views:
            self.views[size] = self.memory[:size], self.memory[:size].numpy().data
        return self.views[size]


class DiskIO:
    def __init__(
        self,
        path: Path,
        limit: int,
        identity: str,
        pools: dict[Place, Entries],
        readable: dict[str, PartSizes] | None = None,
        stages: list[PartSizes] | None = None,
        stage: int = 0,
    ) -> None:
        """It writes files under `identity`, and also reads those of the `readable` identities.

        With a layer split, `stages` has every stage's share of a file, and `stage` says which of them this runner is.
        """
        self.folder = path / FOLDER
        self.pools = pools
        self.device = pools[Place.PAGE].memory.device
        self.stages = stages or [PartSizes(pools[Place.PAGE].entry_bytes, pools[Place.SLOT].entry_bytes)]
        self.stage = stage
        whole = PartSizes(sum(each.page for each in self.stages), sum(each.seq_slot for each in self.stages))
        self.part_sizes = (readable or {}) | {identity: whole}
        file_sizes = {name: sizes.of_files() for name, sizes in self.part_sizes.items()}
        self.contents = Disk(str(self.folder), identity, limit, file_sizes, self._list())
        self.on_gpu = self.device.type == "cuda"
        # A new thread starts on card 0, and would take VRAM there.
        choose_card = partial(torch.cuda.set_device, self.device) if self.on_gpu else None
        self.readers = ThreadPoolExecutor(READERS, initializer=choose_card)
        self.writers = ThreadPoolExecutor(WRITERS, initializer=choose_card)
        # These load, write and read ahead.
        self.jobs = ThreadPoolExecutor(2 + len(pools[Place.SLOT]), initializer=choose_card)
        self.lanes: SimpleQueue[tuple[Staging, torch.cuda.Stream | None]] = SimpleQueue()
        for _ in range(READERS + WRITERS):
            staging = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=self.on_gpu)
            self.lanes.put((Staging(staging), torch.cuda.Stream(self.device) if self.on_gpu else None))
        self.report: Callable[[Transferred], None] = lambda _: None  # It is called on another thread.
        self.failing = False
        self.open_jobs: set[Job] = set()
        self.waiting_since: dict[int, float] = {}  # When each thread began its latest call to the disk.

    @property
    def stalled(self) -> bool:
        return any(time.monotonic() - since > STALL_SECONDS for since in list(self.waiting_since.values()))

    def start(self, transfer: Transfer) -> None:
        """Begin a transfer once the device has done what is queued so far."""
        job = Job(transfer)
        if self.stalled:
            return self._give_up(job)
        event = torch.cuda.Event(blocking=True) if self.on_gpu else None
        if event:
            event.record()
        self.open_jobs.add(job)
        self.jobs.submit(self._run, job, event)

    def give_up_if_stalled(self) -> None:
        """A call to a hung disk cannot be interrupted, so its transfer is answered without waiting for it."""
        if self.open_jobs and self.stalled:
            log.warning("%s has not answered for %g s, and is not used until it does", self.folder, STALL_SECONDS)
            for job in list(self.open_jobs):
                self._give_up(job)

    def read_ahead(self, size: int) -> None:
        """Bring the latest files into the page cache, which a reboot or loading the model may have emptied."""
        usable = {size for sizes in self.contents.readable.values() for size in (sizes.page, sizes.state)}
        files = [(name, file_size) for name, file_size in reversed(self.contents.files) if file_size in usable]
        buffer = bytearray(PIECE_BYTES)
        for name, file_size in files:
            size -= file_size
            if size < 0:
                break
            with suppress(OSError), (self.folder / name).open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def _list(self) -> list[tuple[str, int]]:
        found = []
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):
                    if path.name.startswith(PARTIAL):
                        path.unlink()
                    elif STORED_NAME.fullmatch(path.name) and path.is_file():
                        status = path.stat()
                        found.append((status.st_mtime_ns, path.name, status.st_size))
        except OSError as error:
            raise StrataError(f"--slot-save-path: cannot use {self.folder}: {error.strerror}") from None
        return [(name, size) for _, name, size in sorted(found)]

    def _give_up(self, job: Job) -> None:
        names = [file.name for file in job.transfer.files]
        self._answer(job, Transferred(job.transfer.number, names, stalled=True))

    def _answer(self, job: Job, done: Transferred) -> None:
        with job.lock:
            if job.answered:
                return
            job.answered = True
        self.open_jobs.discard(job)
        self.report(done)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Time a call to the disk, for `stalled`."""
        self._note_progress()
        try:
            yield
        finally:
            del self.waiting_since[threading.get_ident()]

    def _note_progress(self) -> None:
        self.waiting_since[threading.get_ident()] = time.monotonic()

    def _run(self, job: Job, event: torch.cuda.Event | None) -> None:
        transfer = job.transfer
        for name in transfer.deleted:
            with self._watched(), suppress(OSError):
                (self.folder / name).unlink()
        missing = self._mark_used(transfer.used)
        threads = self.readers if transfer.load else self.writers
        count = READERS if transfer.load else WRITERS
        files = deque(transfer.files)
        shares = [threads.submit(self._work, job, event, files) for _ in range(min(count, len(files)))]
        if transfer.load:
            self._announce(transfer.files)
        failed = {name: error for share in shares for name, error in share.result().items()}
        if job.answered:
            return
        if failed and (transfer.load or not self.failing):  # A full disk is mentioned once.
            verb = "read" if transfer.load else "write"
            name, error = next(iter(failed.items()))
            log.warning("cannot %s %s, so its tokens will be computed again: %s", verb, self.folder / name, error)
        if transfer.files and not transfer.load:
            self.failing = bool(failed)
        self._answer(job, Transferred(transfer.number, list(failed), missing))

    def _mark_used(self, names: list[str]) -> list[str]:
        """Keep the order of eviction for the next start, and return the names of the files that are gone."""
        missing = []
        for when, name in enumerate(names, time.time_ns()):
            with self._watched(), suppress(OSError):
                try:
                    os.utime(self.folder / name, ns=(when, when))
                except FileNotFoundError:
                    missing.append(name)
        return missing

    def _announce(self, files: list[File]) -> None:
        """Ask the disk for all of them at once, so that it does not idle while the readers check and upload."""
        for file in files:
            with self._watched(), suppress(OSError), open(self.folder / file.name, "rb", buffering=0) as source:
                os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _work(self, job: Job, event: torch.cuda.Event | None, files: deque[File]) -> dict[str, str]:
        """Take files until none is left, and return the errors by name.

        Each call into torch or the system hands the GIL around, which costs more than a page's bytes do.
        """
        move = self._read if job.transfer.load else self._write
        errors = {}
        with self._lane() as staging, suppress(IndexError):
            while not job.answered and (file := files.popleft()):
                try:
                    if event:
                        event.synchronize()
                        event = None
                    with self._watched():
                        move(job, file, staging)
                except Exception as error:  # Whatever it is, the scheduler must not wait for ever.
                    errors[file.name] = getattr(error, "strerror", None) or str(error) or repr(error)
        return errors

    @contextmanager
    def _lane(self) -> Iterator[Staging]:
        """Lend pinned memory, and a CUDA stream whose copies wait for no step."""
        lane = self.lanes.get()
        staging, stream = lane
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield staging
        finally:
            self.lanes.put(lane)

    def _write(self, job: Job, file: File, staging: Staging) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # The cache may have been cleared by deleting it.
        if self.stage < len(self.stages) - 1:
            with replacing(self._share_path(file, self.stage)) as target:
                for place, number in file.parts:
                    target.writelines(self._own_bytes(job, place, number, staging))
            return
        crc = zlib.crc32(file.name.encode())
        with self._earlier_shares(file) as shares, replacing(self.folder / file.name) as target:
            target.write(MAGIC)
            for place, number in file.parts:
                earlier = self._earlier_bytes(shares, place)
                for data in chain(earlier, self._own_bytes(job, place, number, staging)):
                    crc = zlib.crc32(data, crc)
                    target.write(data)
            target.write(crc.to_bytes(CRC_BYTES))

    def _own_pieces(self, place: Place, number: int) -> list[Tensor]:
        """Return this runner's bytes of a part. A stage without attention has pages, but no file holds them."""
        return self.pools[place].pieces(number) if self.stages[self.stage].of_part(place) else []

    def _own_bytes(self, job: Job, place: Place, number: int, staging: Staging) -> Iterator[memoryview]:
        for piece in _cut(self._own_pieces(place, number)):
            staged, data = staging.first(len(piece))
            job.copy(staged, piece)
            yield data
            self._note_progress()

    def _share_path(self, file: File, stage: int) -> Path:
        return self.folder / f"{PARTIAL}{file.name}.{stage}"

    @contextmanager
    def _earlier_shares(self, file: File) -> Iterator[list[BinaryIO]]:
        """Open what the earlier stages have written of a file, and delete all of it afterwards."""
        paths = [self._share_path(file, stage) for stage in range(self.stage)]
        with ExitStack() as stack:
            for path in paths:
                stack.callback(path.unlink, missing_ok=True)
            yield [stack.enter_context(path.open("rb")) for path in paths]

    def _earlier_bytes(self, shares: list[BinaryIO], place: Place) -> Iterator[memoryview]:
        for share, sizes in zip(shares, self.stages, strict=False):
            for size in _piece_sizes(sizes.of_part(place)):
                data = share.read(size)
                if len(data) < size:
                    raise ValueError("another stage's share of it is cut short")
                yield memoryview(data)
                self._note_progress()

    def _read(self, job: Job, file: File, staging: Staging) -> None:
        pieces = self._destinations(job, file)
        crc = zlib.crc32(file.name.encode())
        size = 0
        head = bytearray(len(MAGIC))
        tail = bytearray(CRC_BYTES + 1)  # The last byte shows a file that is too long.
        source = os.open(self.folder / file.name, os.O_RDONLY)
        try:
            for index, piece in enumerate(pieces):
                staged, data = staging.first(len(piece))
                before = [head] if index == 0 else []
                after = [tail] if index == len(pieces) - 1 else []
                size += os.readv(source, [*before, data, *after])
                crc = zlib.crc32(data, crc)
                job.copy(piece, staged)
                self._note_progress()
        finally:
            os.close(source)
        expected_size = len(MAGIC) + sum(map(len, pieces)) + CRC_BYTES
        if size != expected_size or head != MAGIC or tail[:-1] != crc.to_bytes(CRC_BYTES):
            raise ValueError("the file is damaged")

    def _destinations(self, job: Job, file: File) -> list[Tensor]:
        """Return where the file's bytes go, in order.

        If only the file has an MTP block's state, that is read for the checksum and dropped. If only this runner has
        one, it starts from zeros, which costs some drafts and changes no reply. Other stages' layers are dropped too.
        """
        sizes = self.part_sizes[job.transfer.identity or self.contents.identity]
        pieces = []
        for place, number in file.parts:
            earlier = sum(each.of_part(place) for each in self.stages[: self.stage])
            pieces += _dropped(earlier)
            unread = sizes.of_part(place) - earlier
            for piece in self._own_pieces(place, number):
                if unread < len(piece):
                    job.copy(piece[unread:], torch.zeros(len(piece) - unread, dtype=torch.uint8))
                    piece = piece[:unread]
                pieces.append(piece)
                unread -= len(piece)
            pieces += _dropped(unread)
        return _cut(pieces)


def _piece_sizes(size: int) -> list[int]:
    return [min(PIECE_BYTES, size - start) for start in range(0, size, PIECE_BYTES)]


def _dropped(size: int) -> list[Tensor]:
    """Return destinations for so many bytes, which keep nothing that is copied to them."""
    return [torch.empty(piece_size, dtype=torch.uint8, device="meta") for piece_size in _piece_sizes(size)]


def _cut(tensors: list[Tensor]) -> list[Tensor]:
    """Split those of the tensors that a staging buffer cannot hold."""
    return [piece for tensor in tensors for piece in _pieces(tensor)]


def _pieces(part: Tensor) -> list[Tensor]:
    return list(part.split(PIECE_BYTES)) if len(part) > PIECE_BYTES else [part]

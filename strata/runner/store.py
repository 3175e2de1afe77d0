"""Reads and writes the files of the cache on disk, on threads that no step waits for.

A file is MAGIC, the bytes of its parts as the device holds them, and a CRC-32 of its name and those bytes.
"""

import hashlib
import logging
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec
import torch
from torch import Tensor

from strata.errors import StrataError
from strata.experts import profile
from strata.files import PARTIAL, replacing
from strata.messages import STORED_NAME, Disk, File, Place, RunnerOptions, Transfer, Transferred
from strata.models.state import Paged, State
from strata.weights.reader import open_model

log = logging.getLogger(__name__)

MAGIC, CRC_BYTES = b"strata cache 1\n\0", 4  # with the version
FOLDER = "strata-cache"
READERS, WRITERS, PIECE_BYTES = 6, 2, 4 << 20


def describe_file(path: Path) -> tuple[str, int, int]:
    """A sample of the weights would miss an edit elsewhere in a file, so its time counts too."""
    return profile.identity(open_model(path)), path.stat().st_size, path.stat().st_mtime_ns


def identity(options: RunnerOptions, back_end: str, states: list[State]) -> str:
    """Of all that decides a state's bytes. Stored files are named by it, so it changes only with a migration."""
    paths = options.model, options.draft_model, options.projector
    layout = [(isinstance(state, Paged), state.shape, str(state.dtype)) for state in states]
    facts = [describe_file(Path(each)) for each in paths if each], back_end, layout, options.kv_bits
    return hashlib.sha256(MAGIC + msgspec.json.encode([*facts, options.deterministic])).hexdigest()[:32]


class Staging:
    def __init__(self, memory: Tensor) -> None:
        self.memory, self.views = memory, dict[int, tuple[Tensor, memoryview]]()

    def first(self, size: int) -> tuple[Tensor, memoryview]:
        if size not in self.views:
            self.views[size] = self.memory[:size], self.memory[:size].numpy().data
        return self.views[size]


class Store:
    def __init__(self, path: Path, limit: int, identity: str, pools: dict[Place, Tensor]) -> None:
        self.folder, self.pools, self.device = path / FOLDER, pools, pools[Place.PAGE].device
        page_bytes = len(MAGIC) + pools[Place.PAGE].shape[1] + CRC_BYTES
        state_bytes = page_bytes + pools[Place.SLOT].shape[1]
        self.disk = Disk(str(self.folder), identity, limit, page_bytes, state_bytes, self._list())
        self.readers, self.writers = ThreadPoolExecutor(READERS), ThreadPoolExecutor(WRITERS)
        self.jobs = ThreadPoolExecutor(2 + len(pools[Place.SLOT]))  # loads, a write, and reading ahead
        self.lanes: SimpleQueue[tuple[Staging, torch.cuda.Stream | None]] = SimpleQueue()
        self.on_gpu = self.device.type == "cuda"
        for _ in range(READERS + WRITERS):
            staging = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=self.on_gpu)
            self.lanes.put((Staging(staging), torch.cuda.Stream(self.device) if self.on_gpu else None))
        self.report: Callable[[Transferred], None] = lambda _: None  # called on another thread
        self.failing = False

    def start(self, transfer: Transfer) -> None:
        """It begins once the device has done what is queued so far."""
        event = torch.cuda.Event(blocking=True) if self.on_gpu else None
        if event:
            event.record()
        self.jobs.submit(self._run, transfer, event)

    def read_ahead(self, size: int) -> None:
        """Brings the latest files into the page cache, which a reboot or loading the model may have emptied."""
        files = [each for each in reversed(self.disk.files) if each[1] in (self.disk.page_bytes, self.disk.state_bytes)]
        buffer = bytearray(PIECE_BYTES)
        for name, own in files:
            if (size := size - own) < 0:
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
                        found.append(((status := path.stat()).st_mtime_ns, path.name, status.st_size))
        except OSError as error:
            raise StrataError(f"--slot-save-path: cannot use {self.folder}: {error.strerror}") from None
        return [(name, size) for _, name, size in sorted(found)]

    def _run(self, transfer: Transfer, event: torch.cuda.Event | None) -> None:
        for name in transfer.deleted:
            with suppress(OSError):
                (self.folder / name).unlink()
        for when, name in enumerate(transfer.used, time.time_ns()):  # keeps the order of eviction for the next start
            with suppress(OSError):
                os.utime(self.folder / name, ns=(when, when))
        threads, count, move = (
            (self.readers, READERS, self._read) if transfer.load else (self.writers, WRITERS, self._write)
        )
        files = deque(transfer.files)
        shares = [threads.submit(self._work, move, event, files) for _ in range(min(count, len(files)))]
        if transfer.load:
            self._announce(transfer.files)
        failed = {name: error for share in shares for name, error in share.result().items()}
        if failed and (transfer.load or not self.failing):  # a full disk is mentioned once
            verb, (name, error) = "read" if transfer.load else "write", next(iter(failed.items()))
            log.warning("cannot %s %s, so its tokens will be computed again: %s", verb, self.folder / name, error)
        if transfer.files and not transfer.load:
            self.failing = bool(failed)
        self.report(Transferred(transfer.number, list(failed)))

    def _announce(self, files: list[File]) -> None:
        """Asks the disk for all of them at once, so that it does not idle while the readers check and upload."""
        for file in files:
            with suppress(OSError), open(self.folder / file.name, "rb", buffering=0) as source:
                os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _work(self, move: Callable[[File, Staging], None], event: torch.cuda.Event | None, files: deque[File]) -> dict:
        """Takes files until none is left, and gives the errors by name.

        Each call into torch or the system hands the GIL around, which costs more than a page's bytes do.
        """
        errors = {}
        with self._lane() as staging, suppress(IndexError):
            while file := files.popleft():
                try:
                    if event:
                        event.synchronize()
                        event = None
                    move(file, staging)
                except Exception as error:  # whatever it is, the scheduler must not wait for ever
                    errors[file.name] = getattr(error, "strerror", None) or str(error) or repr(error)
        return errors

    @contextmanager
    def _lane(self) -> Iterator[Staging]:
        """Pinned memory, and a stream whose copies wait for no step."""
        staging, stream = lane = self.lanes.get()
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield staging
        finally:
            self.lanes.put(lane)

    def _pieces(self, file: File) -> list[Tensor]:
        parts = [self.pools[place][number] for place, number in file.parts]
        return [piece for part in parts for piece in (part.split(PIECE_BYTES) if len(part) > PIECE_BYTES else [part])]

    def _write(self, file: File, staging: Staging) -> None:
        crc = zlib.crc32(file.name.encode())
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # in case the cache was cleared by deleting it
        with replacing(self.folder / file.name) as target:
            target.write(MAGIC)
            for piece in self._pieces(file):
                staged, data = staging.first(len(piece))
                staged.copy_(piece)
                crc = zlib.crc32(data, crc)
                target.write(data)
            target.write(crc.to_bytes(CRC_BYTES))

    def _read(self, file: File, staging: Staging) -> None:
        crc, pieces, size = zlib.crc32(file.name.encode()), self._pieces(file), 0
        head, tail = bytearray(len(MAGIC)), bytearray(CRC_BYTES + 1)  # a byte more, which a whole file lacks
        source = os.open(self.folder / file.name, os.O_RDONLY)
        try:
            for piece in pieces:
                staged, data = staging.first(len(piece))
                size += os.readv(source, [*[head] * (piece is pieces[0]), data, *[tail] * (piece is pieces[-1])])
                crc = zlib.crc32(data, crc)
                piece.copy_(staged)
        finally:
            os.close(source)
        if (head, tail[:-1], size) != (MAGIC, crc.to_bytes(CRC_BYTES), len(MAGIC) + sum(map(len, pieces)) + CRC_BYTES):
            raise ValueError("the file is damaged")

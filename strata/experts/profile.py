"""How often each expert was chosen, kept across restarts. A profile only saves time, so no fault in one is an error.

The file is JSON: {"version": 1, "model": identity, "counts": [[a number for each expert] for each routed layer]}.
Every later format must stay a JSON object with a higher "version", which is how this release knows to leave it alone.
"""

import fcntl
import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from huggingface_hub import constants

from strata.errors import StrataError
from strata.experts.layer import Experts
from strata.kernels.host import drop_pages
from strata.messages import RunnerOptions
from strata.util.files import SHARED, replacing
from strata.weights.stored import ModelFile

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20  # 100 layers of 1024 experts take 2 MiB at most.
SAMPLE_BYTES = 4096
SAVE_SECONDS = 60

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _Profile(_Versioned):
    model: str
    counts: list[list[Annotated[float, msgspec.Meta(ge=0, le=1e18)]]]


class _Damaged(StrataError):
    """A file that may be replaced."""


def identity(file: ModelFile) -> str:
    """Hash every tensor's name, type, shape and middle row. Stored profiles hold it, so it must never change."""
    digest = hashlib.sha256()
    for name, tensor in sorted(file.tensors.items()):
        sample = tensor.data[tuple(size // 2 for size in tensor.data.shape[:-1])][:SAMPLE_BYTES]
        digest.update(msgspec.json.encode([name, int(tensor.type), tensor.shape]) + sample.tobytes())
        drop_pages(sample)
    return digest.hexdigest()[:32]


def default_path(file: ModelFile) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "strata", "expert-profiles", f"{identity(file)}.json")


def load(path: Path, identity: str, sizes: list[int]) -> list[np.ndarray] | None:
    """Return the counts for layers with these numbers of experts. Either side may lack the last, the MTP block."""
    try:
        profile = _decode(_read(path), _Profile)
        if profile.model != identity:
            raise StrataError("it is from another model")
        stored = [len(layer) for layer in profile.counts]
        if sizes not in (stored, stored[:-1]) and sizes[:-1] != stored:
            raise StrataError("its numbers of layers and experts are not the model's")
        return [np.array(layer, np.float64) for layer in [*profile.counts, [0] * sizes[-1]][: len(sizes)]]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, StrataError) as error:
        log.warning("Ignoring the expert profile %s: %s", path, _cause(error))
        return None


def with_even_layers(counts: list[np.ndarray], layers: list[Experts]) -> list[np.ndarray]:
    """Scale up the layers that have counted under half as many tokens as the busiest, or they would get no slots.

    In a layer split, a stage that holds all its experts counts nothing. An MTP block does run less often.
    """
    most_tokens = max(routes.sum() / layer.top_k for routes, layer in zip(counts, layers, strict=True))
    evened = []
    for routes, layer in zip(counts, layers, strict=True):
        expected = most_tokens * layer.top_k
        if routes.sum() < expected / 2 and not layer.in_mtp_block:
            shares = routes / routes.sum() if routes.any() else np.full(len(routes), 1 / len(routes))
            routes = np.round(expected * shares)
        evened.append(routes)
    return evened


def save(path: Path, identity: str, counts: list[np.ndarray]) -> None:
    layers = b",\n".join(msgspec.json.encode(layer.tolist()) for layer in counts)
    text = b'{"version": %d, "model": %s, "counts": [\n%s\n]}\n' % (
        FORMAT_VERSION,
        msgspec.json.encode(identity),
        layers,
    )
    try:
        _decode(text, _Profile)  # What would not load must not replace what does.
        with suppress(FileNotFoundError, _Damaged):
            _read(path)
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, SHARED, durable=True) as file:
            file.write(text)
    except (OSError, StrataError) as error:
        log.warning("Not saving the expert profile %s: %s", path, _cause(error))


class ProfileFiles:
    """The profiles that a runner reads and writes, as the flags name them."""

    def __init__(
        self, options: RunnerOptions, file: ModelFile, before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> None:
        """`before` and `after` have the numbers of experts in the layers of other stages, which share the files."""

        def path_for(flag: str | None) -> Path | None:
            if flag == "none":
                return None
            return Path(flag) if flag else default_path(file)

        self.before = before
        self.after = after
        self.identity = identity(file)
        self.source = path_for(options.expert_profile)
        self.target = path_for(options.expert_profile_save)
        if options.deterministic and not options.expert_profile_save:
            self.target = None  # A changed profile would change the next start's placement.
        self.saved_at = time.monotonic()

    def load(self, layers: list[Experts]) -> list[np.ndarray] | None:
        sizes = [layer.num_experts for layer in layers]
        counts = load(self.source, self.identity, [*self.before, *sizes, *self.after]) if self.source else None
        return with_even_layers(counts[self._own(len(layers))], layers) if counts else None

    def is_due(self) -> bool:
        return time.monotonic() > self.saved_at + SAVE_SECONDS

    def save(self, counts: list[np.ndarray]) -> None:
        self.saved_at = time.monotonic()
        if self.target and (self.before or self.after):
            self._merge(self.target, counts)
        elif self.target:
            save(self.target, self.identity, counts)

    def _own(self, num_layers: int) -> slice:
        return slice(len(self.before), len(self.before) + num_layers)

    def _merge(self, path: Path, counts: list[np.ndarray]) -> None:
        """Replace this stage's layers in the file, and keep what the other stages have saved."""
        sizes = [*self.before, *map(len, counts), *self.after]
        try:
            with _locked(Path(os.path.realpath(path)).parent):
                merged = load(path, self.identity, sizes) or [np.zeros(size) for size in sizes]
                merged[self._own(len(counts))] = counts
                save(path, self.identity, merged)
        except OSError as error:
            log.warning("Not saving the expert profile %s: %s", path, _cause(error))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _read(path: Path) -> str:
    """Return the text of a file whose version this release knows."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # A pipe would block, and a device must not be replaced.
        raise StrataError("it is not a regular file")
    if status.st_size > MAX_BYTES:
        raise StrataError(f"the file has {status.st_size} bytes, and a profile at most {MAX_BYTES}")
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    version = _decode(text, _Versioned).version
    if version > FORMAT_VERSION:
        raise StrataError(f"the file has format version {version}, from a newer release of Strata")
    return text


def _decode(text: str | bytes, type: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _Damaged(f"it is damaged ({error})") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)

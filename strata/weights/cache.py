"""Checkpoints that were converted for `--model`, kept in the assets cache of huggingface_hub."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

from strata.weights.convert import DEFAULT_TYPE, checked_type, convert

# Raise this when the converter's output changes in a way that matters. Older files stay valid GGUFs.
FORMAT_VERSION = 1


class Conversions:
    """Those of one source to one type: `strata/<source>/v1/<revision>/<name>-<TYPE>.gguf`."""

    def __init__(self, source: str, type: str) -> None:
        self._name = source.rpartition("/")[2]
        self._type = checked_type(type or DEFAULT_TYPE)
        self._file_name = f"{self._name}-{self._type.upper()}.gguf"
        self._folder = Path(constants.HF_ASSETS_CACHE, "strata", source.replace("/", "--"), f"v{FORMAT_VERSION}")

    def get(self, revision: str, checkpoint: Callable[[], Path]) -> Path:
        """`checkpoint` is called only if there is no conversion yet."""
        path = self._folder / revision / self._file_name
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(path.with_suffix(".lock")):
            if not path.exists():  # another server may have made it meanwhile
                for leftover in path.parent.iterdir():  # of a process that was killed
                    if leftover.name.startswith(f".{path.name}."):
                        shutil.rmtree(leftover)
                convert(checkpoint(), path, self._type, self._name)
        return path

    def newest(self) -> Path | None:
        paths = (revision / self._file_name for revision in self._folder.glob("*"))
        return max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime, default=None)


def folder_revision(folder: Path) -> str:
    """Changes whenever a file of the checkpoint does."""
    files = sorted(path for path in folder.resolve().iterdir() if path.suffix in (".safetensors", ".json", ".jinja"))
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]

"""From `--model` to a GGUF on disk. The hub's client and the converter are imported only when they are needed."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from strata.errors import StrataError
from strata.weights.choose import QUANT_NAME, choose_gguf, gguf_models, names_another, projectors
from strata.weights.projector import KINDS, Projector
from strata.weights.reader import open_model

if TYPE_CHECKING:
    from strata.weights.repository import Repository

log = logging.getLogger(__name__)

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(model: str) -> Path:
    """`model` is a GGUF file, `folder[:quant]` or `owner/repo[:quant]`."""
    model = os.path.expanduser(model)
    if os.path.isfile(model):
        return Path(model)
    source, quant = (model, "") if os.path.isdir(model) or ":" not in model else model.rsplit(":", 1)
    try:
        if os.path.isdir(source):
            return _from_folder(Path(source), quant)
        if not is_repo_id(source) or quant.lower().endswith(".gguf"):
            raise StrataError(f"{model}: no such file or folder")
        return _from_hub(source, quant)
    except OSError as error:
        raise StrataError(f"{error.filename or model}: {error.strerror or error}") from None


def find_projector(model: str, path: Path) -> Path | None:
    """The projector for `path`, which `model` resolved to. One that cannot be used costs a warning, not the server."""
    metadata = open_model(path).metadata
    architecture = str(metadata.get("general.architecture"))
    kinds = [kind for kind in KINDS.values() if architecture.startswith(kind.architectures)]
    if not kinds:
        return None
    try:
        for candidate in _projectors(model, path):
            try:
                projector = Projector(open_model(candidate))
            except StrataError as error:
                log.warning("Passing over a projector: %s", error)
                continue
            if projector.kind in kinds and projector.width == metadata.get(f"{architecture}.embedding_length"):
                return candidate
            log.info("%s is the projector of another model", candidate.name)
    except (StrataError, OSError) as error:
        log.warning("Pictures are off, since no projector could be looked for: %s", error)
    return None


def _projectors(model: str, path: Path) -> Iterator[Path]:
    source = os.path.expanduser(model).rsplit(":", 1)[0]
    on_hub = is_repo_id(source) and not os.path.exists(source) and not os.path.exists(model)
    folder = path.absolute().parent
    # The shards of a large model lie in a folder for their quant, below the projector.
    for each in [folder, folder.parent] if QUANT_NAME.fullmatch(f"/{folder.name}", pos=1) else [folder]:
        for name in projectors(os.listdir(each), path.name):
            if on_hub or not names_another(name, path.name):
                yield each / name
            else:
                log.info("%s is named after another model; --mmproj would use it all the same", name)
    if on_hub:
        from strata.weights.repository import Repository

        repository = Repository.latest(source)
        yield from map(repository.download, projectors(repository.files, path.name))


def is_repo_id(source: str) -> bool:
    return bool(REPO_ID.fullmatch(source)) and not source.lower().endswith((".gguf", ".safetensors"))


def _from_folder(folder: Path, quant: str) -> Path:
    names = [path.name for path in folder.iterdir()]
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        from strata.weights.cache import Conversions, folder_revision

        return Conversions(f"local/{folder.resolve().name}", quant).get(folder_revision(folder), lambda: folder)
    if models := gguf_models(names):
        return folder / choose_gguf(models, quant, str(folder))[0]
    raise StrataError(f"{folder}: a folder with neither a GGUF model nor config.json and safetensors files")


def _from_hub(id: str, quant: str) -> Path:
    from strata.weights.repository import Repository

    try:
        latest = Repository.latest(id)
    except StrataError as error:
        if not (path := _from_cache(id, quant)):
            raise
        log.warning("Using the cached %s, since %s", path.name, error)
        return path
    return _from_repository(latest, quant)


def _from_cache(id: str, quant: str) -> Path | None:
    from strata.weights.cache import Conversions
    from strata.weights.repository import Repository

    with suppress(StrataError):  # not a type that the converter writes
        if path := Conversions(id, quant).newest():
            return path
    for repository in Repository.cached(id):
        with suppress(StrataError):  # this revision was not downloaded whole
            return _from_repository(repository, quant)
    return None


def _from_repository(repository: "Repository", quant: str) -> Path:
    from strata.weights.cache import Conversions

    if models := gguf_models(repository.files):
        first, *_ = map(repository.download, choose_gguf(models, quant, repository.id))
        return first
    if not any(file.endswith(".safetensors") for file in repository.files):
        raise StrataError(f"{repository.id} has neither a GGUF model nor a safetensors checkpoint")
    return Conversions(repository.id, quant).get(repository.revision, repository.download_checkpoint)

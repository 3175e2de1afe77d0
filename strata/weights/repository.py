"""One revision of a model repository on the Hugging Face hub, or of its copy in the hub's cache."""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import WeakFileLock

from strata.errors import StrataError
from strata.weights.convert import family_of
from strata.weights.convert.checkpoint import SHARD_INDEX, WHOLE_FILE, numbered_shards, read_settings, shard_names
from strata.weights.progress import tracking
from strata.weights.remote import PARTIAL_SUFFIX, RemoteFile
from strata.weights.scratch import require_space

LISTING_TIMEOUT_SECONDS = 10
PARALLEL_FILES = 4
LOCK_TRY_SECONDS = 0.01
HASH = re.compile(r"[\w-]+", re.ASCII)  # Revisions and ETags become names in the cache.
SMALL_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    SHARD_INDEX,
    "preprocessor_config.json",
    "processor_config.json",
)


@dataclass(frozen=True)
class Repository:
    """The files of one revision. An offline one gives only what the hub's cache holds."""

    id: str
    revision: str
    files: dict[str, str | None]  # This maps each file's name to its SHA-256, where the hub lists one.
    offline: bool = False
    token: str | None = field(default=None, repr=False)  # None stands for HF_TOKEN, or that of `hf auth login`.
    _remote_files: dict[str, RemoteFile] = field(default_factory=dict, repr=False)

    @staticmethod
    def latest(id: str, token: str | None = None) -> "Repository":
        """Ask the hub for the latest revision of a repository."""
        with _explaining(id, token):
            info = huggingface_hub.model_info(id, timeout=LISTING_TIMEOUT_SECONDS, files_metadata=True, token=token)
        if not HASH.fullmatch(info.sha or ""):
            raise StrataError(f"{id}: the hub names no revision of it")
        listed = [file for file in info.siblings or [] if _is_safe_name(file.rfilename)]
        files = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in listed}
        return Repository(id, str(info.sha), files, token=token)

    @staticmethod
    def cached(id: str) -> list["Repository"]:
        """Return the revisions that were downloaded, if only in part, newest first."""
        try:
            repos = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
        except errors.CacheNotFound:
            return []
        revisions = [
            revision
            for repo in repos
            if repo.repo_type == "model" and repo.repo_id == id
            for revision in repo.revisions
        ]
        repositories = []
        for revision in sorted(revisions, key=lambda revision: -revision.last_modified):
            files = [str(file.file_path.relative_to(revision.snapshot_path)) for file in revision.files]
            repositories.append(Repository(id, revision.commit_hash, dict.fromkeys(files), offline=True))
        return repositories

    @staticmethod
    def is_known(id: str) -> bool:
        """Return whether anything of a repository was ever downloaded."""
        return _cache_folder(id).exists()

    def path(self, file: str) -> Path:
        """Return where a file lies once it is downloaded."""
        return self._folder / "snapshots" / self.revision / file

    def is_cached(self, file: str) -> bool:
        """Return whether a file is at its `path`. One that an earlier revision had too is linked there now."""
        if not self.path(file).exists() and self._remote(file).blob.exists():
            self._fetch(file)
        return self.path(file).exists()

    def write_stand_in(self, file: str, path: Path) -> None:
        """Make `path` open like a GGUF file of the repository, for the price of its header."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.is_cached(file):
            path.symlink_to(self.path(file).absolute())
            return
        with _explaining(self.id, self.token):
            self._remote(file).write_stand_in(path)

    def check_space(self, files: list[str]) -> None:
        """Raise StrataError unless the disk has room for what is not downloaded of these large files."""
        self._remove_orphans()
        needed = sum(remote.size - remote.saved_bytes() for remote in self._missing(files))
        cure = f": choose a smaller quant, make room in {constants.HF_HUB_CACHE}, or move that with HF_HOME"
        require_space(Path(constants.HF_HUB_CACHE), needed, f"the download of {self.id}", cure)

    def download(self, files: list[str]) -> None:
        """Download those of these large files that are not cached. An interrupted download is resumed."""
        missing = self._missing(files)
        if not missing:
            return
        self.check_space(files)
        total = sum(remote.size for remote in missing)
        saved = sum(remote.saved_bytes() for remote in missing)
        stopping = threading.Event()
        with (
            _explaining(self.id, self.token),
            tracking("downloading", self.id, total, saved) as advance,
            ThreadPoolExecutor(PARALLEL_FILES) as pool,
        ):

            def advance_or_stop(num_bytes: int) -> None:
                if stopping.is_set():
                    raise CancelledError
                advance(num_bytes)

            try:
                for download in as_completed([pool.submit(remote.download, advance_or_stop) for remote in missing]):
                    download.result()
            # One failure, or Ctrl-C, ends the other downloads too.
            finally:
                stopping.set()
        for file in files:
            self._fetch(file)

    def download_checkpoint(self) -> Path:
        """Download all that the converter reads, and return the folder."""
        if WHOLE_FILE not in self.files and SHARD_INDEX not in self.files and not numbered_shards(self.files):
            raise StrataError(f"{self.id} has no safetensors checkpoint")
        config = self._fetch("config.json")
        # This refuses an unknown family before the large files.
        family_of(read_settings(config).get("model_type", str))
        for file in SMALL_FILES:
            if file in self.files or file == "tokenizer.json":
                self._fetch(file)
        self.download(shard_names(config.parent, self.files))
        return config.parent

    @property
    def _folder(self) -> Path:
        return _cache_folder(self.id)

    def _lock(self, etag: str) -> Path:
        return Path(constants.HF_HUB_CACHE, ".locks", self._folder.name, f"{etag}.lock")

    def _require(self, file: str) -> None:
        if file not in self.files:
            raise StrataError(f"{self.id} has no {file}")

    def _fetch(self, file: str) -> Path:
        """Have the hub's client download a small file, or link a large one whose blob is there."""
        self._require(file)
        with _explaining(self.id, self.token):
            path = huggingface_hub.hf_hub_download(
                self.id, file, revision=self.revision, local_files_only=self.offline, token=self.token
            )
        return Path(path)

    def _missing(self, files: list[str]) -> list[RemoteFile]:
        """Return the files that are not cached. Those of equal content are one blob, and count once."""
        remotes = [self._remote(file) for file in files if not self.is_cached(file)]
        return list({remote.blob: remote for remote in remotes}.values())

    def _remote(self, file: str) -> RemoteFile:
        """Describe a file that is not cached. The hub is asked once for each."""
        self._require(file)
        if self.offline:
            raise StrataError(f"{self.id}: {file} is not in the cache")
        if file not in self._remote_files:
            url = huggingface_hub.hf_hub_url(self.id, file, revision=self.revision)
            with _explaining(self.id, self.token):
                facts = huggingface_hub.get_hf_file_metadata(url, self.token, constants.HF_HUB_ETAG_TIMEOUT)
            etag = facts.etag or ""
            if facts.size is None or not HASH.fullmatch(etag):
                raise StrataError(f"{self.id}: the hub gives no size or ETag for {file}")
            blob = self._folder / "blobs" / etag
            remote = RemoteFile(file, url, facts.size, self.files[file], blob, self._lock(etag), self.token)
            self._remote_files[file] = remote
        return self._remote_files[file]

    def _remove_orphans(self) -> None:
        """Delete the partial downloads that nothing is writing, and that nothing can resume."""
        checksums = set(filter(None, self.files.values()))
        etags = checksums | {remote.blob.name for remote in self._remote_files.values()}
        for partial in (self._folder / "blobs").glob("*" + PARTIAL_SUFFIX):
            # The hub's client adds a random part to the name, and never opens such a file again.
            etag, _, random_part = partial.stem.partition(".")
            replaced_on_hub = bool(checksums) and etag not in etags
            if random_part or replaced_on_hub or partial.with_name(etag).exists():
                with suppress(OSError), WeakFileLock(self._lock(etag), timeout=LOCK_TRY_SECONDS):
                    partial.unlink()


def _cache_folder(id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + id.replace("/", "--"))


def _is_safe_name(file: str) -> bool:
    """Return whether a listed name stays inside the folder that it is put in, and on one line of the log."""
    return file.isprintable() and not {"", ".", ".."} & set(file.split("/"))


@contextmanager
def _explaining(id: str, token: str | None) -> Iterator[None]:
    """Put an error of the hub's client into one line that says what to do."""
    try:
        yield
    except StrataError:
        raise
    except errors.GatedRepoError:
        raise StrataError(f"{id} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise StrataError(
            f"{id}: no such file, folder or hub repository (a private one needs `hf auth login`)"
        ) from None
    # The errors are those of whichever HTTP library the hub's client uses.
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        # A server's complaint may quote the request.
        if secret := token or huggingface_hub.get_token():
            reason = reason.replace(secret, "<token>")
        raise StrataError(f"{id}: cannot download from the hub: {reason}") from None

"""One revision of a model repository on the Hugging Face hub, or of its copy in the hub's cache."""

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from strata.errors import StrataError
from strata.weights.convert import family_of
from strata.weights.convert.checkpoint import SHARD_INDEX, WHOLE_FILE, read_settings, shard_names

LISTING_TIMEOUT = 10  # seconds
SMALL_FILES = (
    "tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja", SHARD_INDEX,
    "preprocessor_config.json", "processor_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    files: list[str]
    offline: bool = False

    @staticmethod
    def latest(id: str) -> "Repository":
        try:
            info = huggingface_hub.model_info(id, timeout=LISTING_TIMEOUT)
        except Exception as error:  # the errors of whichever HTTP library the hub's client uses
            raise _explain(id, error) from None
        return Repository(id, str(info.sha), [file.rfilename for file in info.siblings or []])

    @staticmethod
    def cached(id: str) -> list["Repository"]:
        """The revisions that were downloaded, if only in part, newest first."""
        try:
            repos = huggingface_hub.scan_cache_dir().repos
        except errors.CacheNotFound:
            return []
        found = [each for repo in repos if (repo.repo_type, repo.repo_id) == ("model", id) for each in repo.revisions]
        return [
            Repository(
                id, each.commit_hash, [str(f.file_path.relative_to(each.snapshot_path)) for f in each.files], True
            )
            for each in sorted(found, key=lambda each: -each.last_modified)
        ]

    def download(self, file: str) -> Path:
        """The hub's client locks the file, shows progress, and asks nothing about a cached file of a fixed revision."""
        if file not in self.files:
            raise StrataError(f"{self.id} has no {file}")
        try:
            path = huggingface_hub.hf_hub_download(self.id, file, revision=self.revision, local_files_only=self.offline)
        except Exception as error:
            raise _explain(self.id, error) from None
        return Path(path)

    def download_checkpoint(self) -> Path:
        if WHOLE_FILE not in self.files and SHARD_INDEX not in self.files:
            raise StrataError(f"{self.id} has no safetensors checkpoint")
        config = self.download("config.json")
        family_of(read_settings(config).get("model_type", str))  # refuse before the large files
        for file in SMALL_FILES:
            if file in self.files or file == "tokenizer.json":
                self.download(file)
        for file in [WHOLE_FILE] if WHOLE_FILE in self.files else shard_names(config.parent):
            self.download(file)
        return config.parent


def _explain(id: str, error: Exception) -> StrataError:
    if isinstance(error, errors.GatedRepoError):
        return StrataError(f"{id} is gated: accept its terms on the hub, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return StrataError(f"{id}: no such file, folder or hub repository (a private one needs `hf auth login`)")
    return StrataError(f"{id}: cannot download from the hub: {' '.join(str(error).split()) or type(error).__name__}")

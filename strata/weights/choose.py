"""Which of a repository's or folder's GGUF files a quant name stands for, and which may be a model's projector."""

import re
from collections.abc import Iterable

from strata.errors import StrataError
from strata.weights.reader import SHARD_NAME, shard_name

PREFERRED = (
    "Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_K_M", "Q5_K_XL", "Q5_K_S", "Q5_0", "Q5_1",
    "Q6_K", "Q8_0", "BF16", "F16", "F32",
)  # fmt: skip
NOT_A_MODEL = re.compile(r"mmproj|(^|/)(\.|mtp[-_./])|imatrix\.gguf$", re.IGNORECASE)
MENTIONS_MTP = re.compile(r"[-_.]mtp([-_.]|$)", re.IGNORECASE)
PROJECTOR_NAME = re.compile(r"(.*/)?(?!\.)[^/]*mmproj[^/]*\.gguf", re.IGNORECASE)
PROJECTOR_TYPES = ("bf16", "f16", "f32")  # the best first
QUANT_NAME = re.compile(r"(?<=[-_./])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)(?=$|[-.])", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's name, without shard number or extension, and the files that it needs."""
    models = {}
    for file in files:
        if not file.lower().endswith(".gguf") or NOT_A_MODEL.search(file):
            continue
        if shard := SHARD_NAME.fullmatch(file):
            count = int(shard["count"])
            models[shard["stem"]] = [shard_name(shard["stem"], index, count) for index in range(count)] or [file]
        else:
            models[file[: -len(".gguf")]] = [file]
    # "MTP" inside a name marks a draft head where it lies beside other models, and a whole model where all have it.
    return {name: shards for name, shards in models.items() if not MENTIONS_MTP.search(name)} or models


def choose_gguf(models: dict[str, list[str]], quant: str, source: str) -> list[str]:
    for wanted in [quant] if quant else PREFERRED:
        pattern = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
        if matches := sorted(filter(pattern.search, models)):
            return models[min(matches, key=len)]  # Q4_K_M before UD-Q4_K_M
    if not quant and len(models) == 1:
        return next(iter(models.values()))
    choices = sorted({found[0] if (found := QUANT_NAME.search(name)) else name for name in models})
    problem = f"has no {quant} file" if quant else "needs a :quant after its name"
    raise StrataError(f"{source} {problem}; it has {', '.join(choices)}")


def projectors(files: Iterable[str], model: str) -> list[str]:
    """Those named after the model first, then those that name none, then the rest."""

    def rank(file: str) -> tuple[bool, int, int, str]:
        types = (index for index, type in enumerate(PROJECTOR_TYPES) if type in file.lower())
        return names_another(file, model), -len(_subject(file)), next(types, len(PROJECTOR_TYPES)), file

    return sorted(filter(PROJECTOR_NAME.fullmatch, files), key=rank)


def names_another(projector: str, model: str) -> bool:
    return _subject(projector) not in _subject(model)


def _subject(file: str) -> str:
    """What is left of a file's name without what any model's may hold."""
    name = QUANT_NAME.sub("", "-" + file.rpartition("/")[2]).lower()
    return re.sub(r"mmproj|model|gguf|fp(16|32)|[\W_]", "", name)

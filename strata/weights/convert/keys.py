"""The numbers of a configuration, and the keys of a GGUF."""

from typing import Annotated, Any

import msgspec
from gguf import GGUFValueType, GGUFWriter

from strata.errors import StrataError
from strata.weights.metadata import Metadata

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]


def require(config: Metadata, **settings: Any) -> None:
    """Refuses other values of settings that a GGUF has no key for."""
    for key, supported in settings.items():
        if (value := config.get(key, type(supported), supported)) != supported:
            raise StrataError(f"the {key} {value!r} is not supported, only {supported}")


def add_keys(writer: GGUFWriter, keys: dict[str, Any]) -> None:
    """Under the architecture's prefix. Integers are unsigned, except in lists. None is left out."""
    for key, value in keys.items():
        if value is not None:
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(f"{writer.arch}.{key}", value, kind)

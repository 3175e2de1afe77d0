import math

import pytest

from strata.errors import StrataError
from strata.weights.metadata import Metadata

KEYS = Metadata({"llama.layers": 3, "llama.heads": [1, 2], "llama.name": "x\n" * 999, "llama.flag": True}, "llama")


def test_values_and_defaults():
    assert KEYS.get("layers", int) == 3
    assert isinstance(KEYS.get("layers", float), float)
    assert KEYS.get("heads", int | list[int]) == [1, 2]
    assert KEYS.get("absent", int, None) is None


@pytest.mark.parametrize(("key", "type"), [("absent", int), ("heads", int), ("name", float), ("flag", int)])
def test_a_missing_or_mistyped_key_is_named_in_one_short_line(key, type):
    with pytest.raises(StrataError, match=rf"llama\.{key}") as caught:
        KEYS.get(key, type)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 200


@pytest.mark.parametrize("value", [1e308, 5e-324, math.inf, math.nan, [1.0, -1e39]])
def test_a_number_that_no_kernel_could_take_is_refused(value):
    with pytest.raises(StrataError, match="32-bit float"):
        Metadata({"limit": value}).get("limit", float | list[float])

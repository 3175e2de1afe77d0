import pytest

from strata.errors import StrataError
from strata.weights.choose import choose_gguf, gguf_models

SHARDS = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
EXTRAS = ["README.md", "mmproj-F16.gguf", "mtp-Q8_0.gguf", "MTP/m-Q8_0.gguf", "m-MTP-Q8_0.gguf", "imatrix.gguf"]
FILES = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-Q6_K_L.gguf", "m.q5_0.gguf", *SHARDS, *EXTRAS]


def choose(files, quant):
    return choose_gguf(gguf_models(files), quant, "owner/repo")


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (FILES, "", ["m-Q4_K_M.gguf"]),
        (FILES, "ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        (FILES, "Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (FILES, "Q5_0", ["m.q5_0.gguf"]),
        (FILES, "bf16", SHARDS),
        (["m-F16.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"], "", ["m-Q8_0.gguf"]),
        (["model.gguf", "mmproj-F16.gguf"], "", ["model.gguf"]),
        (["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf"], "", ["m-MTP-Q4_K_M.gguf"]),
    ],
)
def test_choice(files, quant, expected):
    assert choose(files, quant) == expected


@pytest.mark.parametrize("quant", ["Q8_0", "F16", "Q6_K", "(*"])
def test_an_absent_quant_lists_what_there_is(quant):
    with pytest.raises(StrataError, match=r"it has BF16, Q4_K_M, Q6_K_L, UD-Q4_K_M, UD-Q4_K_XL, q5_0$"):
        choose(FILES, quant)

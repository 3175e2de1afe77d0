import io

import pytest

from strata.http.body import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES


async def send(api, data, **options):
    async with api.session.post(f"{api.url}/v1/completions", data=data, **options) as response:
        return response.status, await response.json()


def nested(depth):
    return b'{"prompt": "a", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "JSON"),
        (b'{"prompt": "a"', "JSON"),
        (b"[]", "object"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (nested(MAX_DEPTH + 1), "nested"),
        (nested(100_000), "nested"),
        (b"[" + b"[]," * (MAX_VALUES // 2) + b"1]", "commas"),
    ],
    ids=["empty", "cut", "list", "number", "deep", "very deep", "wide"],
)
async def test_an_unusable_body_is_a_400(api, data, cause):
    status, body = await send(api, data)
    assert status == 400 and cause in body["error"]["message"]


async def test_nesting_up_to_the_limit_and_a_file_with_a_bom_are_read(api):
    assert (await send(api, nested(MAX_DEPTH)))[0] == 200
    assert (await send(api, b'\xef\xbb\xbf{\r\n"prompt": "a"\r\n}\r\n'))[0] == 200


@pytest.mark.parametrize("chunked", [None, True])
async def test_an_oversized_body_is_a_413(api, chunked):
    async def parts():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield b" " * 2**20

    status, body = await send(api, parts() if chunked else io.BytesIO(b" " * (MAX_BODY_BYTES + 1)))
    assert status == 413 and "32 MiB" in body["error"]["message"]


async def test_a_body_that_is_not_what_its_encoding_says(api):
    status, body = await send(api, b"not gzip at all", headers={"Content-Encoding": "gzip"})
    assert status == 400 and "Content-Encoding" in body["error"]["message"]

import asyncio
import gzip
import io
import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.http.body import MAX_BODY_BYTES, MAX_DEPTH, MAX_KEYS, MAX_VALUES, loads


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
        (b"]" * 2**19 + b"[" * 2**20, "Expecting value"),
        (b"[" + b"[]," * (MAX_VALUES // 2) + b"1]", "commas"),
        (b"{" + b'"":1,' * MAX_KEYS + b'"":1}', "keys"),
    ],
    ids=["empty", "cut", "list", "number", "deep", "very deep", "closed first", "wide", "keys"],
)
async def test_an_unusable_body_is_a_400(api, data, cause):
    status, body = await send(api, data)
    assert status == 400 and cause in body["error"]["message"]


async def test_nesting_up_to_the_limit_and_a_file_with_a_bom_are_read(api):
    assert (await send(api, nested(MAX_DEPTH)))[0] == 200
    assert (await send(api, b'\xef\xbb\xbf{\r\n"prompt": "a"\r\n}\r\n'))[0] == 200


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text('[]{},"\\é', max_size=9), min_size=2, max_size=2), st.sampled_from([7, 2**18]))
def test_brackets_in_strings_are_not_nesting(texts, marks_at_once):
    value = texts[0]
    for level in range(MAX_DEPTH):
        value = [texts[0], value] if level % 2 else {texts[1]: value}
    with patch("strata.http.body.MARKS_AT_ONCE", marks_at_once):
        assert loads(json.dumps(value, ensure_ascii=False)) == value
        with pytest.raises(ValueError, match="nested"):
            loads(json.dumps([value]))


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


async def test_a_gzipped_body_is_read(api):
    assert (await send(api, gzip.compress(nested(2)), headers={"Content-Encoding": "gzip"}))[0] == 200


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", b"413"), ("/nowhere", b"404")])
async def test_a_gzipped_body_is_not_inflated_after_its_refusal(api, path, status):
    """A server that went on would keep the connection for another request."""
    data = gzip.compress(b" " * MAX_BODY_BYTES) * 6
    reader, writer = await asyncio.open_connection("127.0.0.1", int(api.url.rpartition(":")[2]))
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    assert status in await reader.readline()
    with suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 20)
    writer.close()

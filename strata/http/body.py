"""JSON bodies: bytes to a checked Struct, and replies to bytes."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from strata.http.errors import ApiError, BadField

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # each costs far more than its bytes, in memory and in time with the GIL
INLINE_BYTES = 4096  # a larger body takes long enough to tokenise that other streams would notice

# An escaped backslash and a surrogate pair are matched only so that the search steps over them.
ESCAPE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][\da-f]{2}", re.IGNORECASE)
# msgspec ends its message with the path of the value, such as " - at `$.messages[0].role`".
COMPLAINT = re.compile(r"(.*?)(?: - at (`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)

Body = TypeVar("Body", bound=msgspec.Struct)
T = TypeVar("T")


def loads(text: str) -> Any:
    """Repairs unpaired surrogates, and lets NaN through, so that validation can name its field. Raises ValueError."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise ValueError(f"more than {MAX_VALUES} commas and opening brackets")
    if "\\ud" in text or "\\uD" in text:
        text = ESCAPE.sub(lambda match: match[1] or "\ufffd", text)
    too_deep = ValueError(f"nested deeper than {MAX_DEPTH} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise too_deep


def parse(data: bytes, kind: type[Body]) -> Body:
    try:
        fields = loads(data.decode("utf-8-sig", "replace"))
    except ValueError as error:
        raise ApiError(400, f"The body is not usable JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return msgspec.convert(
            {name: value for name, value in fields.items() if value is not None}, kind, str_keys=True
        )
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from None


def _name_field(complaint: str) -> BadField:
    match = COMPLAINT.fullmatch(complaint)
    assert match
    problem, in_key, path = match.groups("")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return BadField(f"{path}.{missing[1]}".lstrip("."), "it is required")
    return BadField(path.removesuffix("[...]"), problem[0].lower() + problem[1:] + (" as a key" if in_key else ""))


async def read(
    request: web.Request, kind: type[Body], prepare: Callable[[Body], T], slow: bool = False
) -> tuple[Body, T]:
    """The body, and what `prepare` makes of it. That runs in a thread if the body is big, or if it may be `slow`."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    data = await request.read()

    def work() -> tuple[Body, T]:
        body = parse(data, kind)
        return body, prepare(body)

    return work() if len(data) <= INLINE_BYTES and not slow else await asyncio.to_thread(work)


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")

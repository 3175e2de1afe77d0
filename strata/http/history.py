"""What the chat protocols have in common when they become a Conversation. Nothing here refuses a history."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from strata.chat.conversation import MEDIA_NOTE, Tool, ToolCall
from strata.chat.syntax import to_json
from strata.http.body import loads
from strata.http.errors import BadField

MAX_MESSAGES = 2**16
MAX_TOOLS = 2048
SEAL = "strata1:"
# What the server itself tells the template.
RESERVED_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "continue_final_message"}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Meta(min_length=1, max_length=256)]


class OutputFormat(Struct):
    """The flat form of Responses and Messages."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    schema: dict[str, Any] | None = None

    def checked(self, param: str) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.schema is None:
            raise BadField(param, "the type `json_schema` needs a `schema`")
        if self.type in (None, "text"):
            return None
        return {"type": "object"} if self.schema is None else self.schema


def template_variables(given: dict[str, Any]) -> dict[str, Any]:
    if reserved := RESERVED_VARIABLES & given.keys():
        raise BadField("chat_template_kwargs", f"`{min(reserved)}` is set by the server")
    return given


def text_of(content: Any) -> str:
    """Of a string, a part or a list of parts, in any of the protocols."""
    match content:
        case None | str():
            return content or ""
        case list():
            return "\n".join(map(text_of, content))
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[Tool available] {name}"
        case {"source": {"type": "text", "data": inner} | {"content": inner}} | {"content": list(inner)}:
            return text_of([*filter(None, [content.get("title")]), inner])  # a document or a search result
        case {"type": "text" | "input_text" | "output_text"}:
            return "" if content.get("text") is None else to_json(content["text"])
    return MEDIA_NOTE


def call_of(id: str | None, name: str | None, arguments: Any) -> ToolCall:
    return ToolCall(id or "", name or "", arguments_of(arguments))


def arguments_of(arguments: Any) -> dict[str, Any]:
    """Templates want an object, even of arguments that were cut off."""
    if arguments and isinstance(arguments, str):
        with suppress(ValueError):
            arguments = loads(arguments)
    return arguments if isinstance(arguments, dict) else {"arguments": arguments} if arguments else {}


def tool_of(param: str, name: str | None, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    if not name:
        raise BadField(param, "a tool needs a name")
    return Tool(name, description or "", parameters or {})


def seal(reasoning: str) -> str:
    """For the opaque fields that clients send back. It is an encoding, and hides nothing."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str | None) -> str:
    """Nothing, if another server wrote it."""
    with suppress(ValueError):
        if sealed and sealed.startswith(SEAL):
            return base64.b64decode(sealed.removeprefix(SEAL)).decode()
    return ""

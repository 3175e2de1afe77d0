"""POST /v1/chat/completions"""

from contextlib import suppress
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from strata.chat.conversation import MEDIA_NOTE, Conversation, Message, Role, ToolCall
from strata.chat.reply import Piece
from strata.chat.tokenizer import Tokenizer
from strata.http.answer import Job
from strata.http.body import loads, read
from strata.http.errors import BadField
from strata.http.openai import Body, Format, Json, finite, respond
from strata.http.service import Service, service_of
from strata.messages import MAX_TOP_LOGPROBS, Token

MAX_MESSAGES = 2**16
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# What the server itself tells the template.
RESERVED_VARIABLES = {"self", "messages", "tools", "add_generation_prompt", "continue_final_message"}


class Part(Struct):
    text: str | None = None
    refusal: str | None = None


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class Call(Struct):
    id: str | None = None
    function: Function | None = None


class ChatMessage(Struct):
    role: str
    content: str | list[Part | str] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    functions: list[Any] | None = None

    def unsupported(self) -> dict[str, Any]:
        return super().unsupported() | {
            "tools": self.tools and self.tool_choice != "none",
            "tool_choice": self.tool_choice not in ("auto", "none"),
            "functions": self.functions,
        }


def _text(content: str | list[Part | str] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        part if isinstance(part, str) else part.text if part.text is not None else part.refusal or MEDIA_NOTE
        for part in content
    )


def _call(call: Call) -> ToolCall:
    function = call.function or Function()
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = loads(arguments)
    if not isinstance(arguments, dict):  # cut off, say; templates want an object
        arguments = {"arguments": arguments}
    return ToolCall(call.id or "", function.name or "", arguments)


def _message(index: int, message: ChatMessage) -> Message:
    if message.role not in ROLES:
        raise BadField(f"messages[{index}].role", f"expected one of {', '.join(ROLES)}")
    return Message(
        ROLES[message.role],
        _text(message.content),
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        calls=tuple(map(_call, message.tool_calls or ())),
        call_id=message.tool_call_id or "",
    )


def _plan(service: Service, body: ChatBody) -> Job:
    body.refuse_unsupported()
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "it needs `logprobs` to be true")
    if reserved := RESERVED_VARIABLES & body.chat_template_kwargs.keys():
        raise BadField("chat_template_kwargs", f"`{min(reserved)}` is set by the server")
    messages = [_message(index, message) for index, message in enumerate(body.messages)]
    prompt = service.render(Conversation(messages, body.chat_template_kwargs), "messages")
    return service.plan([prompt], "messages", body, body.top_logprobs if body.logprobs else None)


def prompt_text(service: Service, body: ChatBody) -> str:
    """The prompt that the model would read, however long."""
    messages = [_message(index, message) for index, message in enumerate(body.messages)]
    return service.tokenizer.decode(service.render(Conversation(messages, body.chat_template_kwargs), "messages").ids)


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, logprobs

    def whole(self, index: int, piece: Piece) -> Json:
        message = {"role": "assistant", "content": piece.text}
        logprobs = self._logprobs(piece.tokens) if self._with_logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": piece.finish}

    def delta(self, index: int, piece: Piece) -> Json:
        choice = {"index": index, "delta": {"content": piece.text} if piece.text else {}, "finish_reason": piece.finish}
        if self._with_logprobs and piece.tokens:
            choice["logprobs"] = self._logprobs(piece.tokens)
        return choice

    def opening(self, index: int) -> Json:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}

    def idle(self) -> Json:
        return self.delta(0, Piece("", []))

    def _logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*other) for other in token.top]}
            for token in tokens
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(piece)}


async def chat_completions(request: web.Request) -> web.StreamResponse:
    service = service_of(request)
    body, job = await read(request, ChatBody, lambda body: _plan(service, body))
    return await respond(request, service, body, job, ChatFormat(service.tokenizer, body.logprobs))

"""The one form of a conversation, whichever protocol brought it, and its way to a prompt.

Clients resend their whole history each turn, so one refused message would end a conversation for good.
What a template would refuse or drop is therefore shown to the model as text.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from strata.chat.marks import Prompt
from strata.chat.template import ChatTemplate
from strata.chat.tokenizer import Tokenizer
from strata.errors import StrataError

Role = Literal["system", "user", "assistant", "tool"]

MEDIA_NOTE = "[An attachment was left out: this model reads only text.]"
# Its values change with every request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # the call that a tool message answers


@dataclass(frozen=True)
class Conversation:
    """A final assistant message without calls is a prefix to continue."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


class Renderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        system, user = Message("system", "probe_system"), Message("user", "probe_user")
        call = Message("assistant", "", calls=(ToolCall("a1b2c3d4e", "probe_call", {}),))
        result = Message("tool", "probe_result", call_id="a1b2c3d4e")
        self._has_system = self._shows([system, user], "probe_system")
        self._has_late_system = self._shows(
            [user, Message("assistant", "probe_reply"), system], "probe_reply", "probe_system"
        )
        self._has_tools = self._shows([user, call, result], "probe_call", "probe_result")

    def render(self, conversation: Conversation, marked: bool = False) -> Prompt:
        """Marks take further renderings, so they are found only if `marked`."""
        messages = _pair_results(_merge_system(conversation.messages))
        if messages and messages[-1] == Message("assistant", ""):
            messages.pop()  # nothing to continue
        continuing = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
        messages = messages or [Message("user", "")]
        try:
            return self._encode(self._fit(messages), continuing, conversation.variables, marked)
        except StrataError:
            return self._encode(self._alternate(messages), continuing, conversation.variables, marked)

    def _fit(self, messages: list[Message]) -> list[Message]:
        fitted = []
        for index, message in enumerate(messages):
            if message.role == "system":
                shown = self._has_late_system if index else self._has_system
            else:
                shown = self._has_tools
            fitted.append(message if shown else _as_text(message))
        return fitted

    def _alternate(self, messages: list[Message]) -> list[Message]:
        """The form that the strictest templates ask for: text only, by user and assistant in turn."""
        head = messages[:1] if self._has_system and messages[0].role == "system" else []
        turns = [
            Message(role, _join(message.text for message in run))
            for role, run in groupby(map(_as_text, messages[len(head) :]), lambda message: message.role)
        ]
        if not turns or turns[0].role != "user":
            turns.insert(0, Message("user", ""))
        return head + turns

    def _encode(self, messages: list[Message], continuing: bool, variables: dict[str, Any], marked: bool) -> Prompt:
        ending = {"add_generation_prompt": not continuing, "continue_final_message": continuing}
        turns, variables = [_for_template(message) for message in messages], variables | ending
        if marked:
            return self._template.encode_marked(turns, **variables)
        return Prompt(self._template.encode(turns, **variables))

    def _shows(self, messages: list[Message], *words: str) -> bool:
        """Whether the template takes these messages, and writes these words in this order."""
        try:
            prompt = self._tokenizer.decode(self._encode(messages, False, {}, marked=False).ids)
        except StrataError:
            return False
        return re.search(".*".join(words), prompt, re.DOTALL) is not None


def _join(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _merge_system(messages: list[Message]) -> list[Message]:
    """Leading system messages become one. Later ones stay in place, so that the turns before them stay cached."""
    cleaned = [replace(m, text=BILLING_LINE.sub("", m.text)) if m.role == "system" else m for m in messages]
    leading = next((index for index, message in enumerate(cleaned) if message.role != "system"), len(cleaned))
    text = _join(message.text for message in cleaned[:leading])
    return ([Message("system", text)] if text else []) + cleaned[leading:]


def _pair_results(messages: list[Message]) -> list[Message]:
    """Results follow the order of their calls. One that answers no call just before it becomes text."""
    paired: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            paired += run
            continue
        order = {call.id: index for index, call in enumerate(paired[-1].calls if paired else ())}
        results = sorted(run, key=lambda result: order.get(result.call_id, len(order)))
        paired += (result if result.call_id in order else _as_text(result) for result in results)
    return paired


def _as_text(message: Message) -> Message:
    """The same, for a template that knows only user and assistant text."""
    if message.role == "system":
        return Message("user", f"[System message]\n{message.text}")
    if message.role == "tool":
        return Message("user", f"[Tool result]\n{message.text}")
    calls = [f"[Tool call] {call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.calls]
    return replace(message, text=_join([message.text, *calls]), calls=())


def _for_template(message: Message) -> dict[str, Any]:
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.call_id,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ],
    }
    return {"role": message.role, "content": message.text} | {key: value for key, value in optional.items() if value}

"""The one form of a conversation, whichever protocol brought it, and its way to a prompt.

Clients resend their whole history each turn, so one refused message would end a conversation for good.
What a template would refuse or drop is therefore shown to the model as text.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise, takewhile
from typing import Any, Literal, TypeVar

from strata.chat.grammar.constraint import token_trie
from strata.chat.parsing.parser import Opening
from strata.chat.parsing.signature import Schema
from strata.chat.parsing.syntax import END_THINK, THINK, to_json
from strata.chat.prompt import dialect
from strata.chat.prompt.defaults import EFFORTS, ChatDefaults
from strata.chat.prompt.gallery import Gallery
from strata.chat.prompt.marks import OTHER_TEXT, Messages, Prompt, shared_length
from strata.chat.prompt.template import ChatTemplate, Check, Markup, TemplateFailure, map_strings
from strata.chat.tokenizer.tokenizer import Tokenizer

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]
T = TypeVar("T")

MEDIA_NOTE = "[An attachment was left out: this model reads only text.]"
# Its values change with every request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
LESSON = "You can use these tools:\n{tools}\n\nTo call one, write the following, then wait for its result:\n{example}"
DEFAULT_VARIABLES = {"enable_thinking": True, **dialect.preserving(True)}
TAIL_TOKENS = 16  # This many tokens hold the last tag of a prompt, even if it is spelled byte by byte.


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Attachment:
    is_image: bool = False
    data: str | None = None  # This is the file in Base64, if it came inline.


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # A tool message answers the call with this id.
    # Only a message with attachments has parts. Its `text` holds MEDIA_NOTE for each attachment.
    parts: tuple[str | Attachment, ...] = ()
    origin: int = 0  # This is its index in the client's list, where one message may hold several of these.


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False  # The arguments must fit `parameters`, even in a call that the model chose to make.


@dataclass(frozen=True)
class Conversation:
    """A chat request, in the form that all protocols share.

    A final assistant message without calls is a prefix to continue. A field that is None leaves the choice to the
    server.
    """

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # These are passed to the chat template.
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    tool_name: str | None = None  # If this is set, the model must call this very tool.
    allowed_tools: frozenset[str] | None = None  # A call may name only these, but the prompt lists all tools.
    parallel_calls: bool = True
    schema: Schema | None = None  # The answer must be JSON that fits this schema.
    thinking: bool | None = None
    adaptive: bool = False  # The client would like reasoning, but a server that has it off overrules that.
    effort: str | None = None  # This is one of EFFORTS.
    budget: int | None = None  # The model may reason for this many tokens.
    budget_message: str | None = None  # Reasoning that has used up the budget ends with this text.
    add_generation_prompt: bool = True  # If False, the prompt ends with the last message and opens no reply.
    continue_final_message: bool | None = None  # If False, a final assistant message is history like any other.
    gallery: Gallery | None = None  # This holds the images that its texts stand for, once they are read.

    @property
    def unfinished(self) -> Message | None:
        """The final assistant message, if the reply is to continue it."""
        last = self.messages[-1] if self.messages and self.continue_final_message is not False else None
        return last if last and last.role == "assistant" and not last.calls else None

    @property
    def prefix(self) -> str:
        return self.unfinished.text if self.unfinished else ""

    @property
    def thought(self) -> str | None:
        """The reasoning so far, if the final assistant message breaks off inside it."""
        last = self.unfinished
        if last is None:
            return None
        text = last.text.lstrip()
        if text.startswith(THINK) and END_THINK not in text:
            return text.removeprefix(THINK).removeprefix("\n")
        return last.reasoning if last.reasoning and not last.text else None

    @property
    def last_words(self) -> str:
        """The text that ends reasoning at its budget. The server adds the closing tag, so any given one is left out."""
        return "" if self.thinking is False else (self.budget_message or "").partition(END_THINK)[0]

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """The tools that a call in the reply may name."""
        if self.tool_choice == "none":
            return ()
        names = self.allowed_tools if self.tool_name is None else {self.tool_name}
        return tuple(tool for tool in self.tools if names is None or tool.name in names)

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.tool_choice == "required"

    def with_defaults(self, defaults: ChatDefaults) -> "Conversation":
        """Fill in the server's defaults.

        The request wins over the server, and a switch for reasoning wins over a level of effort. Where neither says,
        the model reasons and earlier turns keep their reasoning, as under llama-server.
        """
        continues = _first(bool, self.continue_final_message, defaults.prefill_assistant)
        in_reasoning = continues and self.thought is not None
        budget_message = _first(str, self.budget_message, defaults.reasoning_budget_message)
        own = self.variables
        servers = defaults.template_kwargs
        effort = self.effort or own.get("reasoning_effort")
        budget = _first(int, self.budget, defaults.reasoning_budget)
        budget = None if budget == -1 else budget
        thinking = _first(
            bool,
            own.get("enable_thinking"),
            own.get("thinking"),
            self.thinking,
            False if effort == "none" else None,
            True if in_reasoning or (effort and not self.adaptive) else None,
            {"on": True, "off": False}.get(defaults.reasoning),
            servers.get("enable_thinking"),
            servers.get("thinking"),
            False if defaults.reasoning_effort == "none" else None,
            True if self.adaptive else None,
        )
        keep = _first(bool, _asks_to_preserve(own), defaults.preserve_reasoning, _asks_to_preserve(servers))
        variables = DEFAULT_VARIABLES | servers | ({} if keep is None else dialect.preserving(keep)) | own
        effort = effort or defaults.reasoning_effort or servers.get("reasoning_effort")
        if effort in EFFORTS:  # Any other value is left for the template to interpret.
            variables.pop("reasoning_effort", None)
        level = effort if effort in dialect.LEVELS else None
        return replace(
            self,
            variables=variables,
            thinking=False if budget == 0 else thinking,
            effort=level,
            budget=budget,
            budget_message=budget_message,
            continue_final_message=continues,
        )


SHORT_LOOP = (
    Message("user", "?"),
    Message("assistant", "", calls=(ToolCall("a", "tool", {}),)),
    Message("tool", "?", call_id="a"),
)


class Renderer:
    """Turns a conversation into a prompt, in a form that the model's chat template accepts."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.dialect = dialect.Dialect(template)
        if tokenizer.stop_tokens:
            token_trie(tokenizer)  # The trie is built now, since that holds the GIL for up to a second.

    def render(self, conversation: Conversation, marked: bool = False, check: Check | None = None) -> Prompt:
        """Return the prompt of a conversation.

        Its marks take further renderings, so they are found only if `marked`.
        """
        messages = _pair_results(_merge_system(conversation.messages))
        thought = conversation.thought if self.dialect.reasons else None
        # Templates close the reasoning of a message, so an open one is put after the generation prompt instead.
        if conversation.unfinished and (thought is not None or not conversation.prefix):
            messages.pop()
        messages = messages or [Message("user", "")]
        # The tools are listed even if none may be called, since they come early and the prefix would be lost.
        tools = [_for_template_tool(tool) for tool in conversation.tools]
        variables = self._variables(conversation, thought is not None)
        probing = variables | {"tools": tools[:1] or self.dialect.no_tools}
        messages = self._keep_loops_whole(messages, probing)
        has_misplaced_text = self.dialect.misplaces_text and any(message.calls and message.text for message in messages)
        strips_reasoning = has_misplaced_text and self._question_strips_reasoning(probing)
        if conversation.thinking is False and self.dialect.needs_blank_reasoning:
            messages = [_with_blank_reasoning(message) for message in messages]
        for turns, listed in self._native_forms(messages, tools, strips_reasoning):
            with suppress(TemplateFailure):
                prompt = self.template.prompt(turns, variables | listed, marked, check, conversation.gallery, thought)
                break
        else:
            turns = self._alternate(self._teach(messages, tools), bool(tools))
            prompt = self.template.prompt(turns, variables, marked, check, conversation.gallery, thought)
        # Reasoning that is off is closed here, if the client began it or the template has no switch for it.
        is_open = thought is not None or self.opening(conversation, prompt.ids) == "reasoning"
        if conversation.thinking is False and is_open:
            return prompt._replace(ids=prompt.ids + self.tokenizer.encode(self.dialect.end_of_reasoning))
        return prompt

    def opening(self, conversation: Conversation, prompt: list[int]) -> Opening:
        """Return whether the prompt leaves the model in its reasoning, in its answer, or free to choose."""
        if not self.dialect.reasons:
            return "text"
        layout = self.dialect.layout
        if conversation.thought is not None:
            after_reasoning: Opening = "either" if layout.channels else "text"
            return after_reasoning if conversation.thinking is False else "reasoning"
        if conversation.prefix:
            return "text"
        if layout.channels:
            return "either"
        tail = self.tokenizer.decode(prompt[-TAIL_TOKENS:]).rstrip()
        if tail.endswith(layout.think):
            return "reasoning"
        return "text" if tail.endswith(layout.end_think) else "either"

    def remember(self, conversation: Conversation, prompt: list[int], reply: Message, written: list[int]) -> None:
        """Make `reply` render to the tokens that were `written` for it, when a client sends it back."""
        if conversation.thought is not None or not (conversation.add_generation_prompt or conversation.prefix):
            return  # The reply is not a message that a client would send back as it is.
        tokenizer = self.tokenizer
        prefix = conversation.prefix

        history = conversation.messages[:-1] if conversation.unfinished else conversation.messages
        before = SHORT_LOOP if history and history[-1].role == "tool" else SHORT_LOOP[:1]

        def stand_in(message: Message) -> list[int]:
            """Render a message in a short conversation. How a turn renders depends only on the roles around it."""
            results = [Message("tool", OTHER_TEXT, call_id=call.id) for call in message.calls[:1]]
            messages = [*before, message, *results]
            short = replace(conversation, messages=messages, tools=conversation.tools[:1], continue_final_message=True)
            return self.render(short).ids

        asked = stand_in(Message("assistant", prefix))
        answered = stand_in(replace(reply, text=prefix + reply.text))
        # The text after the prompt's last marker may be tokenized together with the reply.
        # The prompt may also end with tags of reasoning, which the history lacks if there was none.
        shared = len(asked) if reply.reasoning else shared_length(asked, answered)
        start = shared - len(list(takewhile(lambda id: id not in tokenizer.marker_ids, reversed(asked[:shared]))))
        own_start = len(prompt) - len(asked) + start
        rendered = list(takewhile(lambda id: id not in tokenizer.stop_tokens, answered[start:]))
        shows_all = not reply.reasoning or self.dialect.layout.end_think in tokenizer.decode(rendered)
        if reply.calls and start + len(rendered) == len(answered):
            return  # No token marks the end of the calls, so they could not be found in a prompt.
        whole = not tokenizer.decode(written[-4:]).endswith("\ufffd")  # A limit may have cut a character.
        if shows_all and whole and answered[:start] == asked[:start] and prompt[own_start:] == asked[start:]:
            self.template.spellings.remember(prompt[:own_start], rendered, prompt[own_start:] + written)

    def _variables(self, conversation: Conversation, in_reasoning: bool) -> dict[str, Any]:
        continuing = bool(conversation.prefix) and not in_reasoning
        thinking = True if in_reasoning else conversation.thinking
        effort = conversation.effort
        if thinking is False and self.dialect.layout.channels:  # No variable turns it off, so this is the nearest.
            effort = dialect.LEVELS[0]
        return {
            **(self.dialect.effort(effort) if effort else {}),
            **conversation.variables,
            **({} if thinking is None else dialect.thinking(thinking)),
            "tools": self.dialect.no_tools,
            "add_generation_prompt": in_reasoning or (conversation.add_generation_prompt and not continuing),
            "continue_final_message": continuing,
        }

    def _keep_loops_whole(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """Show system messages that follow tool results among those results, where a user's note would end the loop.

        Such a template would strip the reasoning of the whole loop, and the prefix cache would lose all of it.
        """
        in_loop = any((a.role, b.role) == ("tool", "system") for a, b in pairwise(messages))
        if not in_loop or self.dialect.has_late_system or not self._question_strips_reasoning(variables):
            return messages
        shown = messages[:1]
        for message in messages[1:]:
            joins = message.role == "system" and shown[-1].role == "tool"
            shown.append(Message("tool", _as_text(message).text, call_id=shown[-1].call_id) if joins else message)
        return shown

    def _question_strips_reasoning(self, variables: dict[str, Any]) -> bool:
        """Return whether a user's message makes the template drop the reasoning of the tool loop before it."""
        calling = dialect.CALLING | {self.dialect.layout.field: "probe_thought"}
        loop: Messages = [dialect.USER, calling, dialect.RESULT]
        variables = variables | {"continue_final_message": False}
        try:
            before = self.template.render(loop, **variables)
            after = self.template.render([*loop, dialect.USER], **variables)
        except TemplateFailure:
            return False
        return "probe_thought" in before and "probe_thought" not in after

    def _native_forms(
        self, messages: list[Message], tools: Messages, strips_reasoning: bool
    ) -> Iterator[tuple[Messages, dict[str, Any]]]:
        """Yield the messages and the variable that lists the tools, in the forms to try, the most faithful first."""
        if not (tools and self.dialect.has_tools):
            yield self._fit(self._teach(messages, tools), bool(tools), strips_reasoning), {}
            return
        turns = self._fit(messages, may_call=True, strips_reasoning=strips_reasoning)
        yield turns, {"tools": tools}
        if (simpler := [self.dialect.listable(tool) for tool in tools]) != tools:
            yield turns, {"tools": simpler}

    def _teach(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Put the tools in the system message, for a template that cannot list them."""
        if not tools:
            return messages
        example = self.dialect.syntax.write([("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})])
        lesson = LESSON.format(tools="\n".join(map(to_json, tools)), example=example)
        head = messages[:1] if messages[0].role == "system" else []
        return [Message("system", _join([*(message.text for message in head), lesson])), *messages[len(head) :]]

    def _fit(self, messages: list[Message], may_call: bool, strips_reasoning: bool) -> Messages:
        """Return the messages for the template, with those that it cannot show turned into plain text.

        `strips_reasoning` says that the template drops the reasoning before the last question.
        """
        knows = self.dialect
        shows_calls = knows.shows_calls and (knows.has_tools or not may_call)
        if shows_calls and not knows.shows_parallel_calls:
            messages = _one_call_per_turn(messages)
        turns = []
        for index, message in enumerate(messages):
            if message.role == "system":
                shown = knows.has_late_system if index else knows.has_system
            elif message.role == "tool":
                shown = shows_calls or (knows.has_tools and knows.shows_results)
            else:
                shown = shows_calls
            turns.append(_for_template(message if shown else self._plain(message, may_call)))
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        num_stripped = questions[-1] if questions and strips_reasoning else 0
        turns = [knows.with_fitting_reasoning(turn, index < num_stripped) for index, turn in enumerate(turns)]
        return knows.with_fitting_ids(turns)

    def _alternate(self, messages: list[Message], may_call: bool) -> Messages:
        """Return the form that the strictest templates ask for: text only, by user and assistant in turn."""
        head = messages[:1] if self.dialect.has_system and messages[0].role == "system" else []
        turns = merge_turns([self._plain(message, may_call) for message in messages[len(head) :]], "user", "assistant")
        if not turns or turns[0].role != "user":
            turns.insert(0, Message("user", ""))
        return [_for_template(Message(message.role, message.text)) for message in head + turns]

    def _plain(self, message: Message, may_call: bool) -> Message:
        """Turn a message into plain text.

        A model that may call again must see its calls as it wrote them, or it would copy the form of the note.
        """
        if not (message.calls and may_call):
            return _as_text(message)
        quote = self.tokenizer.quoter.quote
        calls = map_strings(quote, [(call.name, call.arguments) for call in message.calls])
        return replace(message, text=Markup(_join([quote(message.text), self.dialect.syntax.write(calls)])), calls=())


def merge_turns(messages: list[Message], *roles: Role) -> list[Message]:
    """Merge consecutive messages of these roles into one."""
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles and len(run) > 1:
            text = _join(m.text for m in run)
            reasoning = _join(m.reasoning or "" for m in run)
            run = [Message(role, text, reasoning=reasoning, calls=tuple(call for m in run for call in m.calls))]
        merged += run
    return merged


def _first(kind: type[T], *choices: Any) -> T | None:
    return next((choice for choice in choices if isinstance(choice, kind)), None)


def _asks_to_preserve(variables: dict[str, Any]) -> bool | None:
    """Read the switch for keeping earlier reasoning, by llama-server's name or by Qwen's."""
    return _first(bool, variables.get("preserve_reasoning"), variables.get("preserve_thinking"))


def _join(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _merge_system(messages: list[Message]) -> list[Message]:
    """Merge the leading system messages. Later ones stay in place, so that the turns before them stay cached."""
    cleaned = [replace(m, text=BILLING_LINE.sub("", m.text)) if m.role == "system" else m for m in messages]
    leading = next((index for index, message in enumerate(cleaned) if message.role != "system"), len(cleaned))
    text = _join(message.text for message in cleaned[:leading])
    return ([Message("system", text)] if text else []) + cleaned[leading:]


def _pair_results(messages: list[Message]) -> list[Message]:
    """Sort tool results into the order of their calls. One that answers no call just before it becomes text."""
    paired: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            paired += run
            continue
        order = {call.id: index for index, call in enumerate(paired[-1].calls if paired else ())}
        results = sorted(run, key=lambda result: order.get(result.call_id, len(order)))
        paired += (result if result.call_id in order else _as_text(result) for result in results)
    return paired


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Show parallel calls as turns of one call each, each followed by its result."""
    turns: list[list[Message]] = []
    waiting: dict[str, deque[list[Message]]] = {}  # These are the last message's turns, by the ids of their calls.
    for message in messages:
        if message.role == "tool" and (places := waiting.get(message.call_id)):
            # Some clients give all calls one id, and some send several results for one call.
            (places.popleft() if len(places) > 1 else places[0]).append(message)
            continue
        first = [replace(message, calls=message.calls[:1])]
        own = [first, *([Message("assistant", "", calls=(call,))] for call in message.calls[1:])]
        turns += own
        waiting = {}
        for call, turn in zip(message.calls, own, strict=False):
            waiting.setdefault(call.id, deque()).append(turn)
    return [message for turn in turns for message in turn]


def _with_blank_reasoning(message: Message) -> Message:
    """Make a turn with calls show the empty reasoning that the model saw before it, so that its prefix stays cached."""
    return replace(message, reasoning=dialect.BLANK_REASONING) if message.calls and not message.reasoning else message


def _as_text(message: Message) -> Message:
    """Rewrite a message for a template that knows only user and assistant text."""
    if message.role == "system":
        return Message("user", f"[System message]\n{message.text}")
    if message.role == "tool":
        return Message("user", f"[Tool result]\n{message.text}")
    calls = [f"[Tool call] {call.name}({to_json(call.arguments)})" for call in message.calls]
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


def _for_template_tool(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }

"""What a chat template can express, found by rendering small conversations with it."""

import logging
import re
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from strata.chat.parsing.scanner import squeeze
from strata.chat.parsing.signature import Signature
from strata.chat.parsing.syntax import HERMES, SYNTAXES, Syntax, first_tag, to_json
from strata.chat.prompt.defaults import EFFORTS
from strata.chat.prompt.template import ChatTemplate, TemplateFailure

log = logging.getLogger(__name__)

ARGUMENTS = {"probe_key": "probe_value"}
SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "a key"}}}
TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "a tool", "parameters": SCHEMA}}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe_call", "arguments": ARGUMENTS}}
SYSTEM = {"role": "system", "content": "probe_system"}
USER = {"role": "user", "content": "probe_user"}
REPLY = {"role": "assistant", "content": "probe_reply", "reasoning_content": "probe_thought"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": CALL["id"]}

BLANK_REASONING = "\n"  # Templates take this for reasoning, and then trim it away.
ID_CHARS = 9  # Mistral's templates refuse an id of any other length.
SCHEMA_NOTE = "{description} Its arguments must fit this JSON Schema: {schema}"
LEVELS = EFFORTS[1:]


def thinking(on: bool) -> dict[str, Any]:
    """Return every family's variables that switch reasoning. A template ignores those that it does not know."""
    return {"enable_thinking": on, "thinking": on}


def preserving(on: bool) -> dict[str, Any]:
    """Return every family's variables that keep or drop the reasoning of earlier turns."""
    keeping = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), on)
    return keeping | dict.fromkeys(("truncate_history_thinking", "drop_thinking", "clear_thinking"), not on)


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.layout = layout = template.layout
        self.no_tools: list[Any] | None = None
        if not self._render([USER]):
            self.no_tools = []  # Some templates loop over the tools even if there are none.
        self.has_system = "probe_system" in self._render([SYSTEM, USER])
        self.has_late_system = bool(re.search("(?s)probe_reply.*probe_system", self._render([USER, REPLY, SYSTEM])))

        loop = self._render([USER, CALLING, RESULT], tools=[TOOL])
        self.shows_calls = bool(re.search("(?s)probe_call.*probe_result", loop))
        self.shows_results = "probe_result" in loop
        syntaxes = [each for each in SYNTAXES if each.layout == layout]
        if layout.channels:  # Templates differ in how they write a header, and the model knows no other way to call.
            known = syntaxes
        elif self.shows_calls:
            known = [each for each in syntaxes if _writes(each, loop)]
        else:  # The template may still tell the model how to call.
            known = [each for each in syntaxes if each.open and first_tag(each.open) in template.source]
        self.has_tools = bool(known) and "probe_tool" in loop  # If it has not, the system message teaches the syntax.
        self.syntax = known[0] if self.has_tools or layout.channels else replace(HERMES, layout=layout)
        second = CALL | {"id": "f5g6h7i8j", "function": {"name": "probe_second", "arguments": ARGUMENTS}}
        both = self._render([USER, CALLING | {"tool_calls": [CALL, second]}, RESULT], tools=[TOOL])
        self.shows_parallel_calls = "probe_second" in both
        talking = CALLING | {"content": "probe_reply", layout.field: "probe_thought"}
        talk = self._render([USER, talking, RESULT], tools=[TOOL])
        self._refuses_talking = self.shows_calls and not talk
        self.misplaces_text = bool(re.search("(?s)probe_thought.*probe_result.*probe_reply", talk))
        long_id: list[dict[str, Any]] = [USER, CALLING | {"tool_calls": [CALL | {"id": "probe_long_id"}]}]
        self._needs_short_ids = self.shows_calls and not self._render(long_id, tools=[TOOL])
        self._log_syntax(lists_tools="probe_tool" in loop)

        self.reasons = layout.channels is not None or layout.end_think in template.source
        thought = self._render([USER, REPLY], add_generation_prompt=False, **thinking(True))
        closing = re.search(rf"probe_thought(\s*{re.escape(layout.end_think)}\s*)probe_reply", thought)
        self.end_of_reasoning = closing[1] if closing else layout.closing
        self._efforts = self._known_efforts()
        # With reasoning off, Qwen3's prompt ends with an empty block of it, which a tool loop's history then lacks.
        blank = CALLING | {"reasoning_content": BLANK_REASONING}
        self.needs_blank_reasoning = not self._loop_keeps_prompt(CALLING) and self._loop_keeps_prompt(blank)

    def effort(self, level: str) -> dict[str, Any]:
        """Return the variables for the nearest level that the template knows, or for the higher of two."""
        rank = LEVELS.index(level)
        return self._efforts[min(self._efforts, key=lambda known: (abs(known - rank), -known))]

    def with_fitting_reasoning(self, message: dict[str, Any], is_stripped: bool) -> dict[str, Any]:
        """Put a message's reasoning where the template reads it.

        Text beside a call is shown as the end of the reasoning, if the template refuses the two together, or if it
        would put the text after the results and end the turn there. But misplaced text stays where it is if the
        message's reasoning `is_stripped`, or it would be lost.
        """
        fitted = dict(message)
        reasoning = fitted.pop("reasoning_content", "")
        has_no_place = (self.misplaces_text and not is_stripped) or (self._refuses_talking and reasoning)
        if has_no_place and message["content"] and "tool_calls" in message:
            reasoning = "\n\n".join(filter(None, (reasoning, message["content"])))
            fitted["content"] = ""
        return fitted | {self.layout.field: reasoning} if reasoning else fitted

    def listable(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Return the tool, or a simpler one if the template fails on its schema. The description then holds that."""
        if self._render([USER], tools=[tool]):
            return tool
        function = tool["function"]
        schema = function["parameters"]
        signature = Signature(schema)
        properties = {}
        for key in sorted(signature.keys):
            types = signature.allowed(key, {}).types
            properties[key] = {"type": min(types)} if len(types) == 1 else {}
        simple = {"type": "object", "properties": properties, "required": sorted(signature.required)}
        description = SCHEMA_NOTE.format(description=function["description"], schema=to_json(schema)).lstrip()
        return tool | {"function": function | {"description": description, "parameters": simple}}

    def with_fitting_ids(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give calls and their results ids that the template accepts.

        Such an id follows from the call alone, so a reply renders alike whatever id the client sends back.
        """
        if not self._needs_short_ids:
            return messages
        ids: dict[str, str] = {}
        fitted = []
        for message in messages:
            if calls := message.get("tool_calls"):
                short = [call | {"id": _short_id(index, call["function"])} for index, call in enumerate(calls)]
                ids = {old["id"]: new["id"] for old, new in zip(calls, short, strict=True)}
                message = message | {"tool_calls": short}
            elif message["role"] == "tool":
                message = message | {"tool_call_id": ids.get(message.get("tool_call_id", ""), "0" * ID_CHARS)}
            fitted.append(message)
        return fitted

    def _log_syntax(self, lists_tools: bool) -> None:
        if self.has_tools:
            log.info("tool calls: %s syntax, from the chat template", self.syntax.name)
            return
        level = logging.WARNING if lists_tools else logging.INFO
        reason = "has a syntax that Strata does not know" if lists_tools else "has no tools"
        text = "tool calls: %s syntax as a fallback, taught in the system message, since the chat template %s"
        log.log(level, text, self.syntax.name, reason)

    def _loop_keeps_prompt(self, calling: dict[str, Any]) -> bool:
        """Return whether, with reasoning off, the prompt after this turn and its result extends the one before it."""
        before = self._render([USER], tools=[TOOL], **thinking(False))
        return self._render([USER, calling, RESULT], tools=[TOOL], **thinking(False)).startswith(before)

    def _known_efforts(self) -> dict[int, dict[str, Any]]:
        """Find the levels of effort that the template knows, by `reasoning_effort` or a switch such as `low_effort`."""
        unknown = self._render([USER], reasoning_effort="probe_effort", **thinking(True))
        known: dict[int, dict[str, Any]] = {}
        default_words = _words(unknown)  # In the end, this has the words that no other level's prompt has.
        for rank, level in enumerate(LEVELS):
            variables = {"reasoning_effort": level, f"{level}_effort": True}
            if self.layout.efforts and level not in self.layout.efforts:
                continue
            rendered = self._render([USER], **variables, **thinking(True))
            if rendered not in ("", unknown):
                known[rank] = variables
                default_words -= _words(rendered)
        if unknown or not known:  # What the template does when it is told nothing is a level too.
            known.setdefault(_rank_of_default(default_words, highest_known=max(known, default=0)), {})
        return known

    def _render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Render the messages, or return an empty string if the template refuses them."""
        try:
            return self._template.render(messages, **{"tools": self.no_tools, **variables})
        except TemplateFailure:
            return ""


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _rank_of_default(words: set[str], highest_known: int) -> int:
    """Return the level that a template's default names, as GLM's does with "Max", or else a likely one."""
    for rank, level in enumerate(LEVELS):
        if level in words:
            return rank
    high = LEVELS.index("high")
    return high if highest_known < high else high - 1


def _writes(syntax: Syntax, rendered: str) -> bool:
    """Return whether a template wrote the probe's call in this syntax, with or without the call's id."""
    text = squeeze(rendered).replace(f',"id":"{CALL["id"]}"', "").replace(f"{syntax.frame.before_id}{CALL['id']}", "")
    return squeeze(syntax.write([("probe_call", ARGUMENTS)])) in text


def _short_id(index: int, function: dict[str, Any]) -> str:
    return blake2b(to_json([index, function]).encode(errors="replace")).hexdigest()[:ID_CHARS]

"""An assistant's turn: how it is read, and how it is steered.

A turn may be several requests in a row, each with the tokens so far in its prompt. That is how reasoning is closed
at its budget, and how it runs free of the grammar that holds for the answer.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from strata.chat.constraint import Matcher, Unenforceable, compile_grammar
from strata.chat.conversation import Conversation, Message, Renderer, ToolCall
from strata.chat.grammar import ANY_ARGUMENTS, Language
from strata.chat.parser import Expected, Parser
from strata.chat.reply import Finish, Part, Piece, Reply, StopString
from strata.chat.syntax import END_THINK, THINK
from strata.chat.tokenizer import Tokenizer
from strata.errors import StrataError
from strata.messages import Token
from strata.scheduler.request import Request

ANSWER_TOKENS = 4096  # a budget leaves this many for the answer, or a quarter of the limit if that is less


@dataclass(frozen=True)
class Turn:
    expected: Expected
    visible: frozenset[int]  # tokens of markup, which the parser needs even if they are control tokens
    closing: list[int]  # ends the reasoning
    remember: Callable[[Message, list[int]], None]
    budget: int | None = None
    at_once: Matcher | None = None  # for an answer that follows the prompt
    after_reasoning: Matcher | None = None


def plan_turn(conversation: Conversation, prompt: list[int], renderer: Renderer) -> Turn:
    """Raises GrammarError."""
    tokenizer, dialect = renderer.tokenizer, renderer.dialect
    tools = {tool.name: tool.parameters for tool in conversation.tools}
    has_calls = bool(tools) or any(message.calls for message in conversation.messages)
    single = conversation.tool_name is not None or not conversation.parallel_calls
    expected = Expected(
        renderer.opening(conversation, prompt),
        "\n" if "\n" in dialect.end_of_reasoning else "",
        dialect.syntax if tools or (has_calls and conversation.tool_choice == "none") else None,
        tools,
        0 if conversation.tool_choice == "none" else 1 if single else None,
        conversation.constrained,
    )
    markup = (THINK + END_THINK) * (expected.opening != "text") + (expected.syntax.markup if expected.syntax else "")
    visible, closing = frozenset(tokenizer.encode(markup)), tokenizer.encode(dialect.end_of_reasoning)
    budget = 0 if conversation.thinking is False else conversation.budget
    turn = Turn(expected, visible, closing, partial(renderer.remember, conversation, prompt), budget)
    if not conversation.constrained:
        return turn

    schema = None if conversation.tool_choice == "required" else conversation.schema
    allowed = {name: tools[name] for name in tools if conversation.tool_name in (None, name)}
    language = Language(tokenizer, schema, dialect.syntax, allowed if expected.max_calls != 0 else {}, not single)
    if expected.opening != "reasoning":
        turn = replace(turn, at_once=_compile(language, may_reason=expected.opening == "either"))
    if expected.opening != "text":
        turn = replace(turn, after_reasoning=_compile(language, after_reasoning=True))
    return turn


def _compile(language: Language, **position: bool) -> Matcher:
    try:
        return compile_grammar(language.grammar(**position), language.tokenizer)
    except Unenforceable:
        if not language.tools:
            raise
    loose = replace(language, tools=dict.fromkeys(language.tools, ANY_ARGUMENTS))  # a call is still owed
    return compile_grammar(loose.grammar(**position), language.tokenizer)


class TurnReply(Reply):
    """`request` is for the whole turn; `next_request` gives the part of it that is due."""

    def __init__(self, tokenizer: Tokenizer, request: Request, stops: Sequence[StopString], turn: Turn) -> None:
        super().__init__(tokenizer, request.stop_tokens, stops)
        self.ids: list[int] = []
        self._sent: list[Part] = []
        self._request, self._turn, self._parser = request, turn, Parser(turn.expected)
        self._decoder = tokenizer.stream(turn.visible)
        self._end_think = tokenizer.markers(END_THINK)
        self._budget = limit = request.max_tokens
        if turn.budget is not None and limit:
            self._budget = max(1, min(turn.budget, limit - len(turn.closing) - min(limit // 4, ANSWER_TOKENS)))
        self._request_ends_at = limit

    def next_request(self) -> Request:
        request, turn, self.paused = self._request, self._turn, False
        if self.ids:
            request = replace(request, prompt=request.prompt + self.ids, marks=(), reuse=True)
        self._request_ends_at = request.max_tokens
        if self._parser.reasoning:
            # A request that ends by itself leaves its state in the cache at just the right token.
            self._request_ends_at = self._budget
            if turn.after_reasoning:
                request = replace(request, stop_tokens=request.stop_tokens.union(self._end_think))
        elif matcher := turn.after_reasoning if self.ids else turn.at_once:
            request = replace(request, constraint=matcher.copy())
        return replace(request, max_tokens=self._request_ends_at - self.count)

    def remember(self) -> None:
        """Lets the next prompt hold the same tokens. It tokenizes the reply, so it belongs in a thread."""
        piece = Piece.of(self._sent, [], None)
        ended = bool(self.ids) and self.ids[-1] in self._stop_tokens
        if self.stop_string or not (ended or (self.finish == "length" and not self._turn.expected.syntax)):
            return  # the tokens hold something that the client was not given
        reasoning = "".join(part.text for part in piece.parts if part.kind == "reasoning")
        with suppress(ValueError, RecursionError, StrataError):  # broken arguments, or a template that refuses
            calls = [
                ToolCall("a1b2c3d4e", a.text, json.loads(b.text)) for a, b in pairwise(piece.parts) if a.kind == "call"
            ]
            if (piece.text or calls) and all(isinstance(call.arguments, dict) for call in calls):
                message = Message("assistant", piece.text, reasoning=reasoning, calls=tuple(calls))
                self._turn.remember(message, self.ids[:-1] if ended else self.ids)

    def _piece(self, tokens: list[Token]) -> Piece:
        piece = super()._piece(tokens)
        self._sent += piece.parts
        return piece

    def _take(self, token: int) -> None:
        parser, constrained = self._parser, self._turn.expected.constrained
        was_reasoning = parser.reasoning
        owes_answer = token in self._stop_tokens and was_reasoning and constrained
        if not owes_answer:
            self._append(token)
        if self.finish is None:
            at_end = self.count == self._request_ends_at
            if parser.reasoning and (owes_answer or self.count >= self._budget):
                at_end = True
                self._decoder.flush()  # half a character
                for forced in self._turn.closing[: self._request.max_tokens - self.count]:
                    self._append(forced)
            if self.count == self._request.max_tokens:
                self._end("length")
            self.paused = self.finish is None and (at_end or (constrained and parser.reasoning != was_reasoning))

    def _append(self, token: int) -> None:
        was_reasoning = self._parser.reasoning
        self.ids.append(token)
        super()._take(token)
        self.reasoning_count += was_reasoning or self._parser.reasoning
        if self._parser.done and self.finish is None:
            self._end("stop")

    def _parse(self, text: str, finish: Finish | None = None) -> list[Part]:
        if finish is None:
            return self._parser.push(text)
        return self._parser.push(text.removesuffix("\ufffd")) + self._parser.end(cut=finish == "length")

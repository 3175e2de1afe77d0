"""Tokens in, text out, up to the first stop string."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from strata.chat.tokenizer import Tokenizer
from strata.messages import Token


class StopString:
    """Knuth-Morris-Pratt, so that no stop string makes matching slower than linear in the text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fallback = [0, 0]  # for each matched length, the next shorter match
        for char in text[1:]:
            self._fallback.append(self._step(self._fallback[-1], char))

    def _step(self, matched: int, char: str) -> int:
        while matched and self.text[matched] != char:
            matched = self._fallback[matched]
        return matched + (self.text[matched] == char)

    def scan(self, matched: int, text: str) -> tuple[int, int | None]:
        """Continues a match of that length. Gives the new length and, if the match is whole, its end in `text`."""
        if matched or self.text[0] in text:
            for end, char in enumerate(text, 1):
                matched = self._step(matched, char)
                if matched == len(self.text):
                    return matched, end
        return matched, None


class Piece(Struct):
    """A part of a reply. The text lags the tokens while a character or a possible stop string is unfinished."""

    text: str
    tokens: list[Token]  # without the stop token
    finish: Literal["stop", "length"] | None = None


class Reply:
    """However the tokens are grouped, the pieces join to the same text. Control tokens have none."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: frozenset[int], stops: Sequence[StopString] = ()) -> None:
        self.count = 0  # tokens used, up to and including the one that stopped the reply
        self.stop_string: str | None = None
        self._decoder = tokenizer.stream()
        self._stop_tokens = stop_tokens
        self._stops = stops
        self._matched = [0] * len(stops)
        self._held = ""

    def push(self, tokens: list[Token]) -> Piece:
        """A piece with a `finish` is the last."""
        texts: list[str] = []
        for used, token in enumerate(tokens, 1):
            self.count += 1
            if token.id in self._stop_tokens:
                return Piece("".join(texts) + self.end("stop").text, tokens[: used - 1], "stop")
            texts.append(self._release(self._decoder.push(token.id)))
            if self.stop_string:
                return Piece("".join(texts), tokens[:used], "stop")
        return Piece("".join(texts), tokens)

    def end(self, finish: Literal["stop", "length"]) -> Piece:
        """No more tokens will come, so what was held back is text after all."""
        text = self._release(self._decoder.flush())
        return Piece(text + self._held, [], "stop" if self.stop_string else finish)

    def _release(self, text: str) -> str:
        """What can no longer be part of a stop string."""
        if not self._stops:
            return text
        hits = []
        for index, stop in enumerate(self._stops):
            self._matched[index], end = stop.scan(self._matched[index], text)
            if end is not None:
                hits.append((end, end - len(stop.text), stop.text))
        pending = self._held + text
        if hits:  # the first to be complete wins, and of those the longest
            _, start, self.stop_string = min(hits)
            cut, self._held = len(self._held) + start, ""
        else:
            cut = len(pending) - max(self._matched)
            self._held = pending[cut:]
        return pending[:cut]

"""Reads what a model meant as JSON, and writes valid JSON as it goes.

Valid JSON keeps its meaning. Python's literals are read too, and missing or stray punctuation is repaired. A syntax
may have a quote of its own, between two of which a string is raw: nothing in it is escaped.
"""

import json
import re
from collections.abc import Container
from contextlib import suppress

import msgspec

from strata.chat.parsing.markup import Lexicon, Role
from strata.chat.parsing.scanner import MAX_RUN, Emit, Reader, Scanner, discard
from strata.chat.parsing.syntax import UNQUOTED_KEY, to_json

MAX_DEPTH = 100  # Brackets that are nested deeper are read as text.
BRACKETS = {"{": "}", "[": "]", "(": ")"}
QUOTES = ('"', "'")
WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))

LINE_END = re.compile(r"\n")
IN_STRING = re.compile(r"""["'\\,}\]\n<]""")
IN_KEY = re.compile(r"""["'\\\n]""")
WORD_END = re.compile(r"[,}\])\n<]")
SCALAR = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[\w$.-]*")
UP_TO_COLON = re.compile(r"""[^:,{}\[\]()<"'=\n]*""")
PUNCTUATED_KEY = re.compile(r"[^:{}<\n]*")
# These are signs of a slip rather than of a key: a quote at either end, or an argument that lacks its colon.
NO_KEY = re.compile(r"""^["']|["']$|[=\["'].*,""")
MAX_KEY_COLONS = 3
IN_RAW_STRING = re.compile(r"[,}\]<]")
# These two match what may stand between two raw strings: the first any start of it, and the second all of it.
PUNCTUATION_AND_WORDS = re.compile(r"[\w$.:,{}\[\]-]*")
BETWEEN_STRINGS = re.compile(r"[\]}]*,((?P<key>[\w$.-]+):.*|[\[{].*)?")
HEX = re.compile(r"[0-9a-fA-F]{0,4}")
CLOSERS = re.compile(r"[\s}\])]*")
NUMBER = re.compile(r"\+?(?P<sign>-?)(?=\.?[0-9])(?P<whole>[0-9]*)(?:\.(?P<part>[0-9]*))?(?P<power>[eE][+-]?[0-9]+)?")


def scalar(word: str) -> str | None:
    """Return a number, a boolean or null as JSON, or None if the word is none of them."""
    if not (found := NUMBER.fullmatch(word)):
        return WORDS.get(word.lower())
    part = f".{found['part']}" if found["part"] else ""
    number = found["sign"] + (found["whole"].lstrip("0") or "0") + part + (found["power"] or "")
    with suppress(ValueError):  # It may be out of range.
        msgspec.json.decode(number)
        return number
    return None


def escaped(text: str) -> str:
    """Return text as it stands within a JSON string."""
    return to_json(text)[1:-1]


class LooseJson:
    def __init__(self, scanner: Scanner, lexicon: Lexicon | None = None) -> None:
        """With a lexicon, the tags of its syntax end whatever was left open."""
        self._scanner = scanner
        self._lexicon = lexicon
        self._raw_quote = lexicon.quote if lexicon else ""

    def value(self, emit: Emit, within: str = "", keys: Container[str] = ()) -> Reader[None]:
        """Read one value. `within` holds the closing brackets of what encloses it, the innermost last.

        `keys` are those that may follow it, which end a string or a list that was left open.
        """
        char = yield from self.next_char()
        if char in QUOTES:
            emit('"')
            yield from self.string(lambda text: emit(escaped(text)), within, keys)
            emit('"')
        elif char in BRACKETS and len(within) < MAX_DEPTH:
            emit("{" if char == "{" else "[")
            yield from self.contents(emit, within + BRACKETS[self._scanner.take(1)], keys=keys)
            emit("}" if char == "{" else "]")
        else:
            emit((yield from self._word()) if char else "null")

    def contents(self, emit: Emit, within: str, comma: str = "", keys: Container[str] = ()) -> Reader[None]:
        """Read the rest of an object or a list, and emit it without its brackets."""
        is_object = within.endswith("}")
        doubled = is_object and not comma and (yield from self._scanner.accept("{"))
        while (yield from self.goes_on(within)):
            if not is_object:
                if (yield from self._at_key(keys)):
                    return
                emit(comma)
            elif (key := (yield from self.key())) is not None:
                emit(f"{comma}{to_json(key)}: ")
            else:
                return
            yield from self.value(emit, within)
            comma = ", "
        if doubled:
            yield from self._scanner.accept("}")

    def goes_on(self, within: str) -> Reader[bool]:
        """Go to the next item of an object or a list. If there is none, take its closing bracket and return False."""
        scanner = self._scanner
        while (char := (yield from self.next_char())) in (",", *BRACKETS.values()):
            if char != within[-1] and char in within:
                return False
            scanner.take(1)
            if char == within[-1]:
                return False
            if char != "," and (yield from self.next_char()) not in (",", *BRACKETS.values()):
                return False  # The bracket was of the wrong kind, rather than one too many.
        return bool(char)

    def key(self) -> Reader[str | None]:
        """Take a key and its colon, if that is what comes next."""
        scanner = self._scanner
        start = scanner.position
        quoted = yield from self._quoted_key()
        if quoted is None and self._raw_quote:
            scanner.rewind(start)
            quoted = yield from self._raw_key()
        if quoted is not None and (yield from scanner.skip_space()) == ":":
            scanner.take(1)
            return quoted
        scanner.rewind(start)
        opened = yield from self._accept_any(QUOTES)
        key = yield from scanner.run(BARE_KEY)
        closed = yield from self._accept_any(QUOTES)
        char = yield from scanner.skip_space()
        if key and char in (":", "="):
            scanner.take(1)
            return key
        if key and opened and closed and (char in (*QUOTES, *BRACKETS) or char.isalnum() or char == "-"):
            return key
        if key and self._raw_quote and (char in ("[", "{") or (yield from self._at_raw_quote())):
            return key
        scanner.rewind(start)
        return None

    def string(self, emit: Emit, within: str = "", keys: Container[str] = ()) -> Reader[None]:
        """Read a string from its opening quote on, and emit the text that it stands for."""
        scanner = self._scanner
        if (yield from self._accept_raw_quote()):
            yield from self.raw_string(emit, keys)
            return
        quote = scanner.take(1)
        while char := (yield from scanner.until(IN_STRING, emit)):
            start = scanner.position
            if char == "\\":
                emit((yield from self._escape()))
                continue
            if char == quote:
                scanner.take(1)
                ends = yield from self._follows_string(within)
                scanner.rewind(start + 1)
                if ends:
                    return
                emit(quote)
                continue
            ends = yield from self._lacks_quote(quote, within, keys)
            skipped = scanner.since(start)
            scanner.rewind(start)
            if ends:
                return
            brackets = len(skipped) - len(skipped.lstrip("}] \n"))
            emit(scanner.take(max(1, brackets)))

    def raw_string(self, emit: Emit, keys: Container[str]) -> Reader[None]:
        """Read a raw string from after its opening quote, and emit it."""
        scanner = self._scanner
        while (yield from scanner.until(IN_RAW_STRING, emit)) and not (yield from self._accept_raw_quote()):
            start = scanner.position
            ends = yield from self._lacks_raw_quote(keys)
            scanner.rewind(start)
            if ends:
                return
            emit(scanner.take(1))

    def at_unquoted_text(self) -> Reader[bool]:
        """Return whether what comes next, where a string is due, is a raw one that lacks its opening quote."""
        scanner = self._scanner
        if not self._raw_quote or (yield from self.next_char()) in ("", ",", "}", *QUOTES, *BRACKETS):
            return False
        start = scanner.position
        word = yield from scanner.run(SCALAR)
        scanner.rewind(start)
        return scalar(word) is None

    def next_char(self) -> Reader[str]:
        """Skip whitespace and comments. Return the next character, or an empty string at a tag or at the end.

        A syntax's own quote is returned as JSON's.
        """
        scanner = self._scanner
        while (char := (yield from scanner.skip_space())) == "/" and (yield from scanner.accept("//")):
            yield from scanner.until(LINE_END, discard)
        if (yield from self._at_raw_quote()):
            return '"'
        return "" if char in ("<", "[") and (yield from self._at_tag()) else char

    def _accept_raw_quote(self) -> Reader[bool]:
        return bool(self._raw_quote) and (yield from self._scanner.accept(self._raw_quote))

    def _at_raw_quote(self) -> Reader[bool]:
        start = self._scanner.position
        found = yield from self._accept_raw_quote()
        if found:
            self._scanner.rewind(start)
        return found

    def _raw_key(self) -> Reader[str | None]:
        """Take a key that is bare or a raw string, without its colon."""
        if not (yield from self._accept_raw_quote()):
            start = self._scanner.position
            if key := (yield from self._punctuated_key()):
                return key
            self._scanner.rewind(start)
            key = (yield from self._scanner.run(UP_TO_COLON)).strip()
            return key if re.fullmatch(UNQUOTED_KEY, key) else None
        pieces: list[str] = []
        yield from self.raw_string(pieces.append, ())
        return "".join(pieces)

    def _punctuated_key(self) -> Reader[str]:
        """Take a bare key such as `filter[name]` or `build:prod`, if a flawless value follows. Else return ""."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.run(PUNCTUATED_KEY)
        for colons in range(1 + MAX_KEY_COLONS):
            end = scanner.position
            key = scanner.since(start).strip()
            if NO_KEY.search(key) or not (yield from scanner.accept(":")):
                break
            if (yield from self._accept_raw_quote()):
                # After a second colon, the quote may also close a string that lacks its opening one.
                if colons and (yield from scanner.peek()) in (",", "}", "]"):
                    break
                has_value = True
            else:
                has_value = (yield from scanner.peek()) in ("{", "[")
            word = "" if has_value else (yield from scanner.run(SCALAR))
            if has_value or (scalar(word) and not colons):
                scanner.rewind(end)
                return key
            if not word:
                break
        return ""

    def _lacks_raw_quote(self, keys: Container[str]) -> Reader[bool]:
        """Return whether what comes next, within a raw string, shows that the string should have been closed."""
        assert self._lexicon
        scanner = self._scanner
        gap = yield from scanner.run(PUNCTUATION_AND_WORDS)
        between = BETWEEN_STRINGS.fullmatch(gap)
        if (yield from self._accept_raw_quote()):  # It opens the next string if no punctuation follows it.
            return between is not None and (yield from self.next_char()) not in ("", ",", "}", "]")
        if gap.strip("}]") and not (between and between["key"] in keys and gap.endswith("}")):
            return False
        tag = yield from self._lexicon.read(scanner)
        if tag and tag.closes:
            tag = yield from self._lexicon.peek(scanner)
            return tag.exact and tag.role == Role.OPEN if tag else not (yield from scanner.skip_space())
        if tag:
            return tag.exact and tag.role == Role.OPEN and bool(gap)
        return not (yield from scanner.peek())

    def _at_tag(self) -> Reader[bool]:
        tag = (yield from self._lexicon.peek(self._scanner)) if self._lexicon else None
        return tag is not None and (tag.exact or (yield from self._scanner.peek()) == "<")

    def _at_key(self, keys: Container[str]) -> Reader[bool]:
        """Return whether one of these keys comes next, with its colon and any quotes that the syntax has for it."""
        scanner = self._scanner
        start = scanner.position
        quote = "" if self._raw_quote else '"'
        found = bool(keys) and (yield from scanner.accept(quote))
        found = found and (yield from scanner.run(BARE_KEY)) in keys and (yield from scanner.accept(f"{quote}:"))
        scanner.rewind(start)
        return found

    def _accept_any(self, chars: tuple[str, ...]) -> Reader[bool]:
        return bool(self._scanner.take((yield from self._scanner.peek()) in chars))

    def _word(self) -> Reader[str]:
        """Read a value that has no quotes or brackets, and return it as JSON."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.peek()) in (",", *BRACKETS.values()):
            return "null"
        while len((yield from scanner.run(SCALAR))) == MAX_RUN:
            pass
        end = scanner.position
        known = scalar(scanner.since(start))
        if known and not (yield from scanner.skip_space()).isalpha() and not (yield from self._at_raw_quote()):
            return known
        scanner.rewind(max(end, start + 1))
        while (yield from scanner.until(WORD_END, discard)) == "<" and not (yield from self._at_tag()):
            if (yield from self._accept_raw_quote()):  # This is a raw string that lacks its opening quote.
                return to_json(scanner.since(start).removesuffix(self._raw_quote))
            scanner.take(1)
        return known if known and scanner.since(end).isspace() else to_json(scanner.since(start).strip().rstrip("\"'"))

    def _quoted_key(self) -> Reader[str | None]:
        scanner = self._scanner
        if (quote := (yield from scanner.peek())) not in QUOTES:
            return None
        scanner.take(1)
        pieces: list[str] = []
        while (char := (yield from scanner.until(IN_KEY, pieces.append))) not in (quote, "\n", ""):
            pieces.append((yield from self._escape()) if char == "\\" else scanner.take(1))
        return "".join(pieces) if scanner.take(1) == quote else None

    def _follows_string(self, within: str) -> Reader[bool]:
        """Return whether what comes next can follow a string. If not, the quote before it lacks its backslash."""
        scanner = self._scanner
        start = scanner.position
        char = yield from scanner.skip_space()
        if char in ("", within[-1:]) or not within:
            return True
        if char in BRACKETS.values():
            yield from scanner.run(CLOSERS)
            if not (char := (yield from self.next_char())) or "\n" in scanner.since(start):
                return not char
        if char == ",":
            scanner.take(1)
            char = yield from self.next_char()
            if not within.endswith("}") or char in ("", "}", "{"):
                return True
        elif not (yield from self.next_char()):
            return True
        elif not within.endswith("}"):
            return char in QUOTES and scanner.position > start
        elif (char := (yield from scanner.peek())) == "}":  # A comment came first.
            return True
        elif char not in QUOTES:
            return False
        return (yield from self.key()) is not None and (":" in scanner.since(start) or scanner.since(start)[-1] == " ")

    def _lacks_quote(self, quote: str, within: str, keys: Container[str]) -> Reader[bool]:
        """Return whether what comes next, within a string, shows that the string should have been closed."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept(",")):
            if quote != '"' or (yield from scanner.skip_space()) != quote:
                return False
            if within.endswith("]"):
                scanner.take(1)
                return (yield from scanner.peek()).isalnum()
            return (yield from self._at_key(keys))
        yield from scanner.run(CLOSERS)
        char = yield from scanner.peek()
        if char not in ("<", "[") or not self._lexicon:
            return not char
        tag = yield from self._lexicon.read(scanner)
        if tag and tag.closes:
            is_on_next_line = tag.exact and "}\n" in scanner.since(start)
            if is_on_next_line or not (yield from scanner.skip_space()):
                return True
            tag = yield from self._lexicon.read(scanner)
        if not (tag and tag.exact and tag.role == Role.OPEN):
            return False
        # No valid string holds a line break. Where strings should be raw, this one is a slip in any case.
        return "\n" in scanner.since(start) or bool(self._raw_quote)

    def _escape(self) -> Reader[str]:
        """Take an escape, and return what it stands for. A backslash that starts none stands for itself."""
        scanner = self._scanner
        if code := (yield from self._code()):
            start = scanner.position
            if "\\ud800" <= code < "\\udc00" and "\\udc00" <= (low := (yield from self._code())) <= "\\udfff":
                code += low
            else:
                scanner.rewind(start)
            return str(json.loads(f'"{code}"')).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        scanner.take(1)
        return ESCAPES[scanner.take(1)] if (yield from scanner.peek()) in ESCAPES else "\\"

    def _code(self) -> Reader[str]:
        """Take an escape by code point, if one comes next, and return it in lower case."""
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept("\\u")) and len((yield from scanner.run(HEX))) == 4:
            return scanner.since(start).lower()
        scanner.rewind(start)
        return ""

"""Models' slips, in each syntax. Where the intent is plain, the parser must find the intended call."""

import json
import random
import re
from itertools import pairwise

import pytest

from strata.chat.parsing.parser import Expected, Parser
from strata.chat.parsing.reply import Piece
from strata.chat.parsing.syntax import (
    DSML,
    GEMMA4,
    GLM,
    GRANITE,
    HARMONY,
    HERMES,
    INLINE_SYNTAXES,
    LLAMA3,
    MISTRAL,
    NEMOTRON_V2,
    QWEN,
    SYNTAXES,
)

STRING = {"type": "string"}
TOOLS = {
    "note": {"properties": {"title": STRING, "tags": {"type": "array", "items": STRING}}, "required": ["title"]},
    "move": {"properties": {"path": STRING, "steps": {"type": "integer"}, "options": {"type": "object"}}},
    "now": {},
}
FIGS = ("note", {"title": "figs"})
RIPE = ("note", {"title": "figs", "tags": ["ripe", "green"]})
NOW = ("now", {})
each_syntax = pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.name)
# With channels, a header says what is a call. test_channels.py has the same rules for those.
each_inline_syntax = pytest.mark.parametrize("syntax", INLINE_SYNTAXES, ids=lambda syntax: syntax.name)
WITH_JSON = [each for each in SYNTAXES if not (each.tags or each.frame.quote)]

WORDS = ["figs", "007", "a b", "日本 🌳", 'say("hi")', "x < y", "it's", "a\\b", "{a}", "[1]", "l1\n  l2", "<b>x</b>"]
MENTIONS = [
    "end it with </parameter> or </function>",
    "a\n</parameter>\nb",
    "a\n</function>\n</tool_call>\nb",
    "a\n</parameter>\n</function>\n</tool_call>\nb",
    "a\n</function>",
    "</tool_call>",
    "use <parameter=tags> here",
    'a"}}</tool_call>',
    "]</TOOLCALL> and [TOOL_CALLS] and [ARGS]",
    "the </think> tag",
    '<parameter name="a">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>',
    "<title>a</title>\n<tags>b</tags>",
    f"Write\n{QWEN.write([FIGS])}\nto call it.",
    QWEN.write([RIPE, NOW]),
    "end it with </arg_value> or <arg_key> and </tool_call>.",
    f"Write {GLM.write([FIGS])} to call it.",
]
# These are the pieces of markup that a slip leaves out or mangles.
MARKUP = re.compile(
    r"</?(?:tool_call|TOOLCALL|function|parameter|arg_|｜DSML｜)[^<>]*>|<\|\w+\|?>|<\w+\|>|\[[A-Z_]{4,}\]"
)


def read(syntax, text, rng=None, cut=False, **expected):
    """Return the reasoning, the text and the calls. They must be the same whole and in pieces."""

    if syntax.layout.channels:
        expected.setdefault("opening", "either")

    def play(pieces):
        parser = Parser(Expected(padding="\n", syntax=syntax, tools=TOOLS, layout=syntax.layout, **expected))
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.end(cut)
        return Piece.of(parts, [], None).parts

    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 60))), len(text)] if rng else None
    parts = play([text])
    assert play([text[start:end] for start, end in pairwise(cuts)] if cuts else text) == parts, text
    calls = [(a.text, json.loads(b.text, parse_constant=pytest.fail)) for a, b in pairwise(parts) if a.kind == "call"]
    assert all(isinstance(arguments, dict) for _, arguments in calls), text
    return *("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "text")), calls


def some_calls(rng, syntax, words=WORDS):
    def one():
        note = {"title": rng.choice(words), "tags": rng.sample(WORDS, rng.randrange(3))}
        move = {"path": rng.choice(words), "steps": rng.randint(-9, 99), "options": {"a": [True, None, 1.5]}}
        name, arguments = rng.choice([("note", note), ("move", move), ("note", note), NOW])
        keys = [key for key in arguments if key == "title" or rng.random() < 0.7]
        return name, {key: arguments[key] for key in rng.sample(keys, len(keys))}

    return [one() for _ in range(rng.randint(1, 3) if syntax.parallel else 1)]


def mangled(rng, tag):
    word = re.search(r"[a-z_]{6,}|TOOL_?CALLS?|ARGS", tag)
    drop = rng.randrange(word.start() + 1, word.end())
    slips = [
        tag.removesuffix(">"),
        tag[:drop] + tag[drop + 1 :],
        tag[: word.start()] + word[0].swapcase() + tag[word.end() :],
    ]
    slips += [tag.replace("｜DSML｜", ""), tag.replace('"', "'"), tag.replace("</", "<"), tag.replace("=", " = ")]
    return rng.choice([slip for slip in slips if slip != tag])


@each_inline_syntax
def test_a_flawless_call_is_read_exactly_whatever_its_values_mention(syntax):
    rng = random.Random(1)
    for word in WORDS + MENTIONS * 3:
        calls = some_calls(rng, syntax, [word])
        before, after = rng.choice(["", "Sure.\n\n"]), rng.choice(["", "\n", "\nDone."] if syntax.open else [""])
        text = before + syntax.write(calls) + after
        assert read(syntax, text, rng) == ("", before.strip() + after.strip(), calls), text


@pytest.mark.parametrize("syntax", [each for each in SYNTAXES if each.open], ids=lambda syntax: syntax.name)
def test_a_call_is_understood_whichever_tag_is_missing_or_mangled(syntax):
    rng = random.Random(2)
    for _ in range(150 if syntax.tags else 40):
        calls = some_calls(rng, syntax)
        text = syntax.write(calls)
        tag = rng.choice(list(MARKUP.finditer(text)))
        has_name = "=" in tag[0]  # Without such a tag, the intent is plain only in some cases.
        slip = mangled(rng, tag[0]) if has_name or rng.random() < 0.6 else ""
        rest = text[tag.end() :]
        if syntax is GLM and not slip.endswith(">"):  # The bare word after it would become part of the tag.
            slip = ""
        text = text[: tag.start()] + slip + (rest if slip else rest.removeprefix("\n"))
        assert read(syntax, text, rng) == ("", "", calls), text


@each_syntax
def test_a_call_is_understood_however_early_its_closing_markup_stops(syntax):
    rng = random.Random(3)
    for _ in range(30):
        calls = [*some_calls(rng, syntax)[1:], FIGS]
        text = syntax.write(calls)
        text = text[: rng.randint(text.rindex("figs") + len("figs"), len(text))].rstrip("\n")
        if syntax.frame.quote and text.endswith(("figs<", "figs<|", 'figs<|"', 'figs<|"|')):
            continue  # The quote is one token.
        assert read(syntax, text, rng) == ("", "", calls), text


@pytest.mark.parametrize("syntax", WITH_JSON, ids=lambda syntax: syntax.name)
def test_a_call_is_understood_whichever_punctuation_of_its_json_is_missing(syntax):
    text = syntax.write([RIPE])
    for found in re.finditer(r'[{}:,"]|\](?=\})', text):
        slip = text[: found.start()] + text[found.end() :]
        if syntax.open or found.start():
            assert read(syntax, slip) == ("", "", [RIPE]), slip


@pytest.mark.parametrize("call", [RIPE, ("move", {"options": {"a b": "1"}, "path": "a, b", "steps": 7})])
def test_a_call_with_raw_strings_is_understood_whichever_quote_or_punctuation_is_missing(call):
    text = GEMMA4.write([call, NOW])
    for found in re.finditer(r'<\|"\|>|[\]]|(?<=>)[,]|:(?=[<\[{])|}(?=<tool)', text):
        slip = text[: found.start()] + text[found.end() :]
        if not slip.count("a b<"):  # Without its colon, only a key of one word is plain.
            assert read(GEMMA4, slip) == ("", "", [call, NOW]), slip


@pytest.mark.parametrize("key", ["filter[name]", "[python]", "f(x)", "it's", "x=y", "a,b", "build:prod", "a:b:c"])
def test_gemma_4_writes_keys_with_punctuation_bare(key):
    text = f'<|tool_call>call:move{{options:{{{key}:<|"|>v<|"|>,z:{{{key}:[1]}}}},steps:2}}<tool_call|>'
    assert read(GEMMA4, text) == ("", "", [("move", {"options": {key: "v", "z": {key: [1]}}, "steps": 2})])


def test_a_raw_string_that_lacks_its_opening_quote_and_ends_with_a_colon_is_no_key():
    text = '<|tool_call>call:move{path:C:<|"|>,steps:2}<tool_call|>'
    assert read(GEMMA4, text) == ("", "", [("move", {"path": "C:", "steps": 2})])


def test_gemma_4_may_reason_again_within_its_answer():
    text = "<|channel>thought\nA\n<channel|>Yes<|channel>thought\nB\n<channel|>, 1 < 2.<channel|>"
    assert read(GEMMA4, text, opening="either") == ("AB", "Yes, 1 < 2.", [])
    assert read(GEMMA4, "<|channel>thought\n<channel|>" + GEMMA4.write([FIGS])) == ("", "", [FIGS])


@each_syntax
def test_any_damage_leaves_valid_arguments_and_no_markup_in_them(syntax):
    rng = random.Random(4)
    for _ in range(100):
        text = syntax.write(some_calls(rng, syntax))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text = text[:start] + rng.choice(["", "", *"{}[]\"',:\\\n"]) + text[start + rng.choice([0, 1, 1, 2]) :]
        _, _, calls = read(syntax, text, rng)
        assert not re.search(r"</tool_call>|</TOOLCALL>|tool_calls>|<tool_call\|>", json.dumps(calls)), text


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (QWEN, "<tool_call>\n<function=note>\n<parameter=title>\nfigs\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=note>\n<parameter=title>\nfigs\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=note>\n<parameter=title>\nfigs\n</title>\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=note>\n<title>figs</title>\n</function>\n</tool_call>"),
        (QWEN, '<tool_call>\n<invoke name="note">\n<parameter name="title">figs</parameter>\n</invoke>\n</tool_call>'),
        (QWEN, "<tool_call>\n<function=note>\nfigs\n</parameter>\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>\n<parameter=title>\nfigs\n</parameter>\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>note\n<parameter=title>\nfigs\n</parameter>\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=functions.Note>\nparameter=title>\nfigs\n/parameter>\n</function>"),
        (QWEN, "<function=note>\n<parameter=title>\nfigs\n</parameter>\n</function>\n</function>"),
        (QWEN, "<tool_call>\n<tool_call>\n<function=note>\n  <parameter=title>\nfigs\n  </parameter>\n</function>"),
        (QWEN, "<tool_call>\r\n<function=note>\r\n<parameter=title>\r\nfigs\r\n</parameter>\r\n</function>"),
        (QWEN, '<tool_call>\n<function=note>\n{"title": "figs"}\n</function>\n</tool_call>'),
        (QWEN, HERMES.write([FIGS])),
        (HERMES, QWEN.write([FIGS])),
        (DSML, DSML.write([FIGS]).replace("tool_calls", "function_calls")),
        (DSML, DSML.write([FIGS]).replace(' string="true"', "")),
        (DSML, DSML.write([FIGS]).replace("｜DSML｜", "")),
        (HERMES, "<tool_call>\n{'name': 'note', 'arguments': {'title': 'figs',},}\n</tool_call>"),
        (HERMES, '<tool_call>\n```json\n{"name": "note", "arguments": {"title": "figs"}}\n```\n</tool_call>'),
        (HERMES, '<tool_call>{"name": "note", "title": "figs"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "note", "arguments": "{"title": "figs"}"}</tool_call>'),
        (HERMES, '<tool_call>{"type": "function", "function": {"name": "note", "arguments": {"title": "figs"}}}'),
        (HERMES, '<tool_call>{name: "note", arguments: {title: "figs" // ripe\n}}}}</tool_call>'),
        (HERMES, '{"name": "note", "arguments": {"title": "figs"}}'),
        (NEMOTRON_V2, '<TOOLCALL>[{{"name": "note", "arguments": {{"title": "figs"}}}}]</TOOLCALL>'),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "note", "parameters": {"title": "figs"}}'),
        (GLM, "<tool_call>note\n<arg_key>title</arg_key>\n<arg_value>figs</arg_value>\n</tool_call>"),
        (GLM, "<tool_call>note<arg_value>figs</arg_value></tool_call>"),
        (GLM, "<tool_call><arg_key>title</arg_key><arg_value>figs</arg_value></tool_call>"),
        (GLM, '<tool_call>note{"title": "figs"}</tool_call>'),
        (GLM, HERMES.write([FIGS])),
        (GEMMA4, '<|tool_call>call:note{"title": "figs"}<tool_call|>'),
        (GEMMA4, '<|tool_call>note{ <|"|>title<|"|>: <|"|>figs<|"|>, }<tool_call|>'),
        (GEMMA4, '<|tool_call>call:note(title=<|"|>figs<|"|>)<tool_call|>'),
        (GEMMA4, "<|tool_call>call:note{title:figs}<tool_call|>"),
        (GEMMA4, '<|tool_call>{"name": "note", "arguments": {"title": "figs"}}<tool_call|>'),
        (MISTRAL, '[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{"title": "figs"}'),
        (MISTRAL, '[TOOL_CALLS][{"name": "note", "arguments": {"title": "figs"}, "id": "a1b2c3d4e"}]'),
    ],
)
def test_a_known_slip_gives_the_intended_call(syntax, text):
    assert read(syntax, text) == ("", "", [FIGS])


@pytest.mark.parametrize("syntax", [QWEN, HERMES, GLM], ids=lambda syntax: syntax.name)
def test_a_call_that_was_never_closed_does_not_swallow_the_next(syntax):
    first = syntax.write([FIGS]).partition("figs")[0] + ("figs" if syntax is GLM else "figs\n")
    assert read(syntax, first + syntax.write([NOW])) == ("", "", [FIGS, NOW])


@pytest.mark.parametrize("syntax", [QWEN, DSML], ids=lambda syntax: syntax.name)
def test_a_value_without_its_opening_tag_goes_to_the_one_argument_that_it_fits(syntax):
    text = syntax.write([RIPE]).replace(syntax.tags.json_argument.format("tags"), "")
    assert read(syntax, text) == ("", "", [RIPE])


@pytest.mark.parametrize("syntax", [QWEN, DSML, HERMES, MISTRAL, HARMONY, GLM], ids=lambda syntax: syntax.name)
@pytest.mark.parametrize("count", [2, 60])
def test_a_list_is_a_list_however_it_is_written_and_however_long(syntax, count):
    tags = [f"it's {number}" for number in range(count)]
    good = json.dumps(tags)
    for written in (repr(tags), repr(tuple(tags)), good[:-1], good[:-1] + ",]", good + "]", json.dumps(good)):
        text = syntax.write([("note", {"tags": tags, "title": "figs"})]).replace(good, written)
        assert read(syntax, text, random.Random(5)) == ("", "", [("note", {"tags": tags, "title": "figs"})]), text


@pytest.mark.parametrize("title", ['say "hi" now', 'print("a", b)', 'd["k"] = 1', "a\nb\tc", "\\d+ \\user"])
def test_a_json_string_that_lacks_its_escapes_is_kept_whole(title):
    text = HERMES.write([RIPE]).replace("figs", title)
    assert read(HERMES, text) == ("", "", [("note", RIPE[1] | {"title": title})])


@each_inline_syntax
def test_a_call_in_the_reasoning_counts_only_if_the_reply_ends_with_it(syntax):
    draft, call = f"Hm.\n{syntax.write([FIGS])}", syntax.write([NOW])

    def reply(text, **options):
        return read(syntax, text.replace("</think>", syntax.layout.end_think), opening="reasoning", **options)

    rejected = f"{draft}\nNo, that is wrong."
    assert reply(f"{rejected}\n</think>\n\n{call}") == (rejected, "", [NOW])
    assert reply(f"{rejected}\n</think>\n\n{call}", max_calls=1) == (rejected, "", [NOW])
    assert reply(f"{draft}\n</think>\n\n{call}") == (draft, "", [NOW])
    assert reply(f"{draft}\n</think>\n\nNo need.") == (draft, "No need.", [])
    assert reply(f"{rejected}\n{call}") == (rejected, "", [NOW])
    assert reply(rejected) == (rejected, "", [])
    assert reply(draft, cut=True) == (draft, "", [])
    assert reply(draft) == reply(f"{draft}\n</think>\n") == ("Hm.", "", [FIGS])
    half = draft[: draft.index("figs") + 2]
    assert reply(f"{half}\n</think>\n\n{call}") == (half, "", [NOW])
    mention = ("note", {"title": f"the {syntax.layout.end_think} tag"})
    assert reply(syntax.write([mention])) == ("", "", [mention])


@each_inline_syntax
def test_prose_about_the_syntax_stays_prose(syntax):
    example, call = syntax.write([FIGS]), syntax.write([NOW])
    start = example[: example.index("note")]
    for prose in (
        f"A call starts with {syntax.open.strip() or '{'} and a name.",
        f"It starts with `{start}` and a name.",
        f"Write {example} to call it.",
        f"Write `{example}`.",
        f"For example:\n```\n{example}\n```",
        f"For example:\n```xml\n{example}\n```\nThat is all.",
        '{"name": "note", "age": 3}',
        '{"name": "Ada", "parameters": {}}',
    ):
        assert read(syntax, prose) == ("", prose, [])
        assert read(syntax, f"{prose}\n\n{call}") == ("", prose, [NOW])


@pytest.mark.parametrize("syntax", [QWEN, HERMES, GRANITE], ids=lambda syntax: syntax.name)
@pytest.mark.parametrize("before", ["Let me look", "An open fence:\n```\nx", "One ` tick."])
def test_a_call_that_ends_the_reply_counts_wherever_it_starts(syntax, before):
    assert read(syntax, f"{before} {syntax.write([FIGS])}") == ("", before, [FIGS])

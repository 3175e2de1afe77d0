"""Gemma 4's reasoning and calls in all three APIs, through the real scheduler and a simulated model."""

import pytest

from strata.chat.conversation import Renderer
from strata.chat.prompt.defaults import ChatDefaults
from strata.chat.prompt.template import ChatTemplate
from strata.chat.tokenizer.tokenizer import Tokenizer
from tests.chat.grammar.test_grammar import TREE
from tests.chat.vocabularies import byte_vocabulary
from tests.http.agents import TOOLS, Seen
from tests.http.reciting import reciting_agent
from tests.http.scripted import HI
from tests.http.test_caching import SYSTEM
from tests.http.test_faults import user
from tests.http.test_steering import strict

CONTROLS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
TOKENIZER = Tokenizer(byte_vocabulary([*CONTROLS, "<|tool_response>", "<tool_response|>"], eos_token_id=257))
# Calls and results stay in one turn, and text comes after them. Keys are sorted. Reasoning is shown only for calls
# after the last question, and only the prompt has the empty reasoning that switches it off.
TEMPLATE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ '<|turn>system\n' }}{{ enable_thinking }}{{ tools | tojson }}{{ '<turn|>\n' }}"
    "{% for m in messages if m.role != 'tool' %}"
    "{% set role = 'model' if m.role == 'assistant' else m.role %}"
    "{% set later = messages[messages.index(m) + 1 :] %}"
    "{{ '<|turn>' + role + '\n' if role != 'model' or loop.previtem.role != 'assistant' }}"
    "{% if m.reasoning_content and m.tool_calls and 'user' not in later | map(attribute='role') %}"
    "{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}{% endif %}"
    "{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls %}{% for r in later if r.tool_call_id == c.id %}"
    "<|tool_response>response:{{ c.function.name }}{{ value({'value': r.content}) }}<tool_response|>"
    "{% endfor %}{% endfor %}{{ m.content }}"
    "{{ '<|tool_response>' if m.tool_calls and not later else '<turn|>\n' if m.content or not m.tool_calls }}"
    "{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' and not messages[-1].tool_calls %}"
    "{{ '<|turn>model\n' }}{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)

HM = "<|channel>thought\nHm.\n<channel|>"
YES = "Yes.<turn|>"
NOW = "<|tool_call>call:now{}<tool_call|>"
END = "<|tool_response>"
RUN = ["run", {"code": 'say("1", {a: [2]})\n\\', "times": 7}]
CODE = f'code:<|"|>{RUN[1]["code"]}<|"|>'


def call(arguments=f"{CODE},times:7"):
    return f"<|tool_call>call:run{{{arguments}}}<tool_call|>"


def renderer():
    return Renderer(ChatTemplate(TEMPLATE, TOKENIZER), TOKENIZER)


@pytest.fixture
async def agent(route, monkeypatch):
    async with reciting_agent(renderer(), route, monkeypatch) as agent:
        yield agent


async def test_reasoning_text_and_parallel_calls(agent):
    assert await agent.both(HM + YES) == Seen("Hm.", "Yes.")
    seen = await agent.both(HM + "Sure." + call() + NOW + END, tools=TOOLS)
    assert seen == Seen("Hm.", "Sure.", [RUN, ["now", {}]], "tool_calls")
    assert (await agent.both("<|channel>thought\nHm.\n" + call() + END, tools=TOOLS)).calls == [RUN]


@pytest.mark.parametrize("thinking", ["on", "off"])
async def test_a_tool_loop_keeps_its_prefix(agent, thinking):
    agent.api.service.chat = ChatDefaults(reasoning=thinking)
    history, computed = [SYSTEM, *user("go")], 0
    unsorted = call(f"times:7,{CODE}")
    for reply in (unsorted, "Sure." + unsorted + NOW, call(), NOW):
        agent.writes(HM * (thinking == "on") + reply + END)
        seen = await agent.ask(history, tools=TOOLS)
        assert seen.cached >= computed and seen.calls
        history += [*seen.back, *(agent.result(id, "done") for id in seen.ids)]
        computed = seen.prompt + seen.written - 1


async def test_text_beside_a_call_does_not_end_the_turn(agent):
    agent.writes(HM + "Sure." + NOW + END)
    seen = await agent.ask(tools=TOOLS)
    agent.api.service.renderer = renderer()
    await agent.ask([*HI, *seen.back, agent.result(seen.ids[0], '<|"|>')], tools=TOOLS)
    assert f"Hm.\n\nSure.\n<channel|>{NOW}{END}" in agent.prompt and agent.prompt.endswith("<tool_response|>")
    after_result = agent.request.prompt[agent.request.prompt.index(*TOKENIZER.markers(END)) :]
    assert after_result.count(*TOKENIZER.markers('<|"|>')) == 2


async def test_text_beside_a_call_outlasts_the_next_question(agent):
    agent.writes(HM + "My plan." + NOW + END)
    seen = await agent.ask(tools=TOOLS)
    history = [*HI, *seen.back, agent.result(seen.ids[0], "noon"), {"role": "assistant", "content": "Shall I?"}]
    await agent.ask([*history, *user("Do it.")], tools=TOOLS)
    assert agent.prompt.count("My plan.") == 1


async def test_calls_are_forced_or_strict(agent):
    for options in ({"tools": TOOLS, "choice": "required"}, {"tools": strict(TOOLS)}):
        assert (await agent.both(HM + call() + NOW + END, **options)).calls == [RUN, ["now", {}]]
        assert "Hm." not in agent.masked
        await agent.forbids(HM + call(f"{CODE},times:true") + END, **options)
    await agent.forbids(HM + YES, tools=TOOLS, choice="run")


async def test_a_schema_and_a_budget(agent):
    answer = '{"tree": "oak", "age": 7}'
    assert await agent.both(HM + answer + "<turn|>", schema=TREE) == Seen("Hm.", answer)
    agent.api.service.chat = ChatDefaults(reasoning_budget=len("<thought\nabc"))
    assert await agent.both("<|channel>thought\nabcdef", YES) == Seen("abc", "Yes.")


async def test_with_reasoning_off_an_empty_thought_is_not_text(agent):
    assert await agent.both("<|channel>thought\n<channel|>" + YES, effort="none") == Seen("", "Yes.")

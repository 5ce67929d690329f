"""Calls as models really write them, and tools as libraries really describe them."""

import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from helpers import chat
from templates import CITY, calling, function, model_with, says, spelled

import tarry
from tarry.conversation.template import template_of
from tarry.engine.options import Sampling
from tarry.generation.grammar import Constraint
from tarry.generation.request import Request
from tarry.generation.tools import Tools

OSLO = ("weather", '{"city": "Oslo"}')
END = 258


def answer_to(model, script, text, **options):
    script += [*model.tokenizer.encode(text), END]
    stream = tarry.stream(model, chat("Hi"), **{"tools": [CITY], "max_new_tokens": 999} | options)
    list(stream)
    return stream.sequences[0].guide.answer.content, stream.tool_calls[0]


@pytest.mark.parametrize("template", ["plain turns", "one untagged call", "asks for a list of calls"])
@pytest.mark.parametrize(
    "text",
    [
        '{"name":"weather","arguments":{"city": "Oslo"}}',
        ' {\n  "name": "weather",\n  "parameters": {"city": "Oslo"}\n}\n',
        '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}',
        '{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}',
        '```json\n[{"name": "weather", "arguments": {"city": "Oslo"}}]\n```',
    ],
)
def test_a_call_in_another_spelling_is_a_call(template, text, script):
    assert answer_to(model_with(template), script, text) == ("", [OSLO])


@pytest.mark.parametrize(
    ("template", "text", "calls"),
    [
        ("plain turns", 'So.\n<tool_call>{"type": "function", "name":"weather","parameters":ARGS}</tool_call>', 1),
        ("asks for a list of calls", "So.<|tool_call|>[ONE, ONE]", 2),
        ("calls have ids, and the system goes last", "So.[TOOL_CALLS][ONE]", 1),
        ("plain turns", "So.\n\n```json\nONE\n```", 1),
        ("one untagged call", "So.\nONE; ONE", 2),
    ],
)
def test_text_may_come_before_calls(template, text, calls, script):
    text = text.replace("ONE", '{"name": "weather", "arguments": ARGS}').replace("ARGS", OSLO[1])
    assert answer_to(model_with(template), script, text) == ("So.", [OSLO] * calls)


@pytest.mark.parametrize(
    "text", ['{"name": "Bob", "arguments": {}}', 'Write {"name": "weather", "arguments": 1}', "<tool"]
)
@pytest.mark.parametrize("template", ["plain turns", "one untagged call"])
def test_other_json_is_text(template, text, script):
    assert answer_to(model_with(template), script, text) == (text, [])


def test_a_token_that_begins_a_call_wrongly_is_drawn_again(script):
    model = model_with("plain turns")
    model.tokenizer.backend.add_tokens(["> is a tag"])
    model = tarry.build(
        tokenizer=tarry.Tokenizer(
            model.tokenizer.files | {"tokenizer.json": model.tokenizer.backend.to_str().encode()}
        ),
        context=1024,
    )
    script += [*b"<tool_call", model.tokenizer.backend.token_to_id("> is a tag")]
    assert answer_to(model, script, '>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>') == ("", [OSLO])


@pytest.mark.parametrize("template", ["plain turns", "one untagged call"])
def test_an_answer_may_be_a_call_or_meet_the_schema(template, script):
    model, schema = model_with(template), {"type": "object", "properties": {"name": {"type": "string"}}}
    call = template_of(model.tokenizer).call_format.write([OSLO])
    assert answer_to(model, script, call, json_schema=schema) == ("", [OSLO])
    script.clear()
    quoting = '{"name": "<tool_call> STOP"}'
    assert answer_to(model, script, quoting, json_schema=schema, stop="STOP") == (quoting, [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_turn_may_end_after_the_line_of_its_call(choice, script):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    assert answer_to(model_with("tagged calls"), script, call, tool_choice=choice) == ("", [OSLO])


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
def test_a_tool_may_name_its_parameters_as_other_protocols_do(key, script):
    tool = {"name": "weather", key: CITY["function"]["parameters"]}
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert answer_to(model_with("plain turns"), script, call, tools=[tool]) == ("", [OSLO])


def test_text_that_was_searched_for_a_call_is_not_searched_again(script, monkeypatch):
    searched, search = [], Tools.call_start
    monkeypatch.setattr(Tools, "call_start", lambda self, *x: searched.append(len(x[0]) - x[1]) or search(self, *x))
    answer_to(model_with("plain turns"), script, "A line of prose.\n" * 40)
    assert max(searched) < 20


def test_allowed_tools_are_the_only_ones_called_and_all_are_shown():
    model, clock = model_with("tagged calls"), function("clock")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    stream = tarry.stream(model, chat("Hi"), tools=[CITY, clock], tool_choice=choice, n=8, parallel_tool_calls=False)
    list(stream)
    assert stream.tool_calls == [[("clock", "{}")]] * 8
    assert "weather" in spelled(model.tokenizer, stream.sequences[0].prompt)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None
    name: str


class Household(pydantic.BaseModel):
    note: str = ""
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
    tags: set[str] = set()
    home: Path | None = None
    prices: dict[str, int] = {}


class Both(pydantic.BaseModel):
    op: Literal["and"] = "and"
    args: list[Annotated["Both | Cat", pydantic.Field(discriminator="kind")]] = pydantic.Field(min_length=1)
    kind: Literal["both"] = "both"


PAIR = {"properties": {"a": {"const": 1}, "b": {"const": 2}}}
WAYS_TO_NEST = [
    ({"type": "array", "items": PAIR, "minItems": 1, "maxItems": 2, "uniqueItems": True}, "[%s]"),
    ({"type": ["object", "null"], **PAIR}, "%s"),
    ({"type": "object", "nullable": True, "x-order": 1, "example": {}, "required": None, **PAIR}, "%s"),
    ({"oneOf": [PAIR, {"type": "string"}]}, "%s"),
    ({"type": "object", "additionalProperties": PAIR}, '{"any": %s}'),
]
CHAIN = {f"d{n}": {"properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(300)} | {"d300": {"const": 1}}
LOOK_AHEAD = {"type": "string", "pattern": r"^(?!\.)\w+$"}
OPEN = {"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "string"}}
SHARED = {
    "properties": {"a": {"enum": [1]}, "b": {"type": "array", "maxItems": 1, "items": {"$ref": "#/properties/a"}}}
}


def takes(parameters, arguments):
    """Whether the grammar allows every token of a call with these arguments, which are given as text."""
    model = model_with("plain turns")
    sampling = Sampling.of({"chat": True, "tools": [function("f", **parameters)], "tool_choice": "required"})
    constraint = Constraint(Request(model, sampling, None).grammars, "")
    for token in f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}'.encode():
        if constraint.mask(np.zeros(259, "float32"))[token] < 0:
            return False
        assert constraint.take(token)
    return True


@pytest.mark.parametrize(
    ("parameters", "allowed", "refused"),
    [
        ({}, ["{}"], ['{"a": 1}']),
        (CITY["function"]["parameters"], [r'{"city": "Troms\u00f8"}'], ["{}", '{"city": "a", "unit": "C"}']),
        (
            Household.model_json_schema(),
            [
                '{"pets": [], "note": "after a required one"}',
                '{"home": "/a", "tags": ["x"], "prices": {"any": 1}, "pets": [{"lives": 1, "kind": "cat"}]}',
                '{"pets": [{"name": "a", "friend": {"name": "b", "friend": null, "kind": "dog"}, "kind": "dog"}]}',
            ],
            [
                '{"note": ""}',
                '{"pets": [], "pets": []}',
                '{"pets": [{"kind": "cat", "name": "a"}]}',
                '{"pets": [{"kind": "dog"}]}',
                '{"pets": [], "prices": {"any": "1"}}',
            ],
        ),
        ({"properties": {"a": LOOK_AHEAD}}, ['{"a": "x"}'], ['{"a": 1}']),
        *(
            (
                {"$id": "x", "properties": {"v": schema}},
                ['{"v": %s}' % (form % '{"b": 2, "a": 1}')],
                ['{"v": %s}' % (form % '{"a ": 1}')],
            )
            for schema, form in WAYS_TO_NEST
        ),
        (
            Both.model_json_schema(),
            ['{"kind": "both", "args": [{"args": [{"kind": "cat"}], "kind": "both"}]}'],
            ['{"args": []'],
        ),
        ({"$defs": CHAIN, "$ref": "#/$defs/d0"}, ['{"next": {"next": {}}}'], ['{"last": 1}']),
        (
            {"properties": {"n": {"type": "integer", "maximum": 2**63 - 1, "default": float("inf")}}},
            ['{"n": 5}'],
            ['{"n": 0.5}'],
        ),
        (OPEN, ['{"b": "x", "a": 1, "c": ""}'], ['{"b": 1}', '{"a": "x"}']),
        (SHARED, ['{"b": [1], "a": 1}'], ['{"b": [2]}', '{"b": [1, 1]}']),
    ],
)
def test_arguments_come_in_any_order_and_must_be_declared(parameters, allowed, refused):
    assert {text: takes(parameters, text) for text in allowed + refused} == {x: x in allowed for x in allowed + refused}


def test_random_calls_meet_their_schema():
    schema = Household.model_json_schema()
    options = {"tool_choice": "required", "parallel_tool_calls": False, "n": 24, "max_new_tokens": 999}
    bias = dict.fromkeys(b'"}]', 4)
    stream = tarry.stream(
        model_with("plain turns"), chat("Hi"), tools=[function("f", **schema)], logit_bias=bias, **options
    )
    list(stream)
    assert set(stream.endings) == {"end"}
    for (call,) in stream.tool_calls:
        jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("property_", [LOOK_AHEAD, {"type": "array", "uniqueItems": True}])
def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(property_):
    tool = function("picky", properties={"a": property_})
    tool["function"]["strict"] = True
    with pytest.raises(tarry.TarryError, match="the tool picky cannot be enforced"):
        tarry.stream(model_with("plain turns"), chat("Hi"), tools=[CITY, tool])


def test_an_answers_schema_may_have_a_tagged_union_and_unknown_formats():
    class Visit(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        home: Path

    options = {"logit_bias": dict.fromkeys(b'"}', 6), "n": 8, "max_new_tokens": 999}
    for text in tarry.generate(model_with("plain turns"), "a", json_schema=Visit.model_json_schema(), **options):
        Visit.model_validate_json(text)


@pytest.mark.parametrize("template", ["plain turns", "tagged calls", "one untagged call"])
def test_a_call_that_was_cut_short_can_be_sent_back(template):
    model, cut = model_with(template), [{"id": "a", "function": {"name": "weather", "arguments": '{"city": "Os'}}]
    messages = [
        *chat("Hi"),
        calling(content=None, tool_calls=cut),
        says("tool", None),
        says("assistant", None),
        *chat("?"),
    ]
    assert '{"city": "Os' in spelled(model.tokenizer, tarry.stream(model, messages, tools=[CITY]).sequences[0].prompt)

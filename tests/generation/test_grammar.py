"""A random model writes noise, so whatever is valid here is so by the grammar alone."""

import json

import jsonschema
import pytest
from helpers import CHATML, WEATHER, chat, sentencepiece_like

import tarry
from tarry.conversation.calls import HERMES, CallFormat, ToolCall, template_format

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "age": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "$defs": {"tag": {"enum": ["é", "日本", None]}},
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}CALLS{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORMATS = {
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}": CallFormat(
        '<call>{"name": "', '", "arguments": ', '}</call><call>{"name": "', "}</call>"
    ),
    "<|im_start|>{{ m.tool_calls | map(attribute='function') | list | tojson }}": CallFormat(
        '<|im_start|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"
    ),
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}': (
        CallFormat('{"name": "', '", "parameters": ', None, "}")
    ),
    "{% for c in m.tool_calls %}[TOOL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}": (
        CallFormat("[TOOL]", "[ARGS]", "[TOOL]", "")
    ),
    "{% for c in m.tool_calls %}<f={{ c.function.name }}>{{ c.function.arguments.x }}{% endfor %}": None,
}


def with_template(instruct, template):
    model = tarry.load(instruct, device="cpu")
    model.tokenizer = tarry.Tokenizer(model.tokenizer.files | {"chat_template.jinja": template.encode()})
    return model


def finished(model, prompts, **options):
    generation = tarry.stream(model, prompts, **{"temperature": 1.5, "max_new_tokens": 400, "n": 8} | options)
    list(generation)
    return generation


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_every_output_meets_the_schema(instruct, is_sentencepiece, speculate):
    model = tarry.build(tokenizer=sentencepiece_like()).eval() if is_sentencepiece else tarry.load(instruct)
    generation = finished(model, '{"name": "a", "tags": []}', json_schema=SCHEMA, speculate=speculate)
    assert (set(generation.endings), len(set(generation.texts))) == ({"end"}, 8)
    for text in generation.texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "thing"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"const": "a" * 100_000}, "over 100,000 characters"),
        ({"const": {1j}}, "not JSON"),
    ],
    ids=range(6),
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(instruct, schema, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.stream(tarry.load(instruct), "a", json_schema=schema)


@pytest.mark.parametrize(("calls", "expected"), FORMATS.items(), ids=range(len(FORMATS)))
def test_calls_are_written_and_read_in_the_templates_own_format(instruct, calls, expected):
    model = with_template(instruct, TURNS.replace("CALLS", calls))
    assert template_format(model.tokenizer) == expected
    generation = finished(
        model, chat("Hi"), tools=[WEATHER, CLOCK], tool_choice="required", logit_bias={258: 8}, temperature=50, n=16
    )
    assert '"name": "weather"' in model.tokenizer.decode(generation.sequences[0].prompt)
    ended = [row for row, ending in enumerate(generation.endings) if ending == "end"]
    for row in ended:
        assert (expected or HERMES).write(generation.tool_calls[row]) == generation.texts[row].rstrip()
        for name, arguments in generation.tool_calls[row]:
            schema = WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
    assert {call.name for row in ended for call in generation.tool_calls[row]} == {"weather", "clock"}


def test_a_named_tool_is_called_exactly_once_and_none_shows_no_tools(instruct):
    model, tools = tarry.load(instruct), [WEATHER, CLOCK]
    assert finished(model, chat("Hi"), tools=tools, tool_choice=CLOCK).tool_calls == [[ToolCall("clock", "{}")]] * 8
    assert finished(model, chat("Hi"), tools=tools, tool_choice="none").texts == finished(model, chat("Hi")).texts


def test_under_auto_the_model_is_free_until_it_begins_a_call(instruct, script):
    script += b"Let me see. <tool_call>"
    generation = finished(tarry.load(instruct), chat("Hi"), tools=[CLOCK], parallel_tool_calls=False, n=1, stop="\n")
    assert (generation.sequences[0].guide.answer.content, generation.tool_calls) == ("Let me see.", [[("clock", "{}")]])
    script += b"No <tool> is needed.\nMore"
    assert tarry.chat(tarry.load(instruct), chat("Hi"), tools=[CLOCK], stop="\n") == "No <tool> is needed."


@pytest.mark.parametrize("template", [CHATML, TURNS.replace("CALLS", next(iter(FORMATS)))], ids=["as text", "native"])
def test_earlier_calls_and_their_results_reach_the_model(instruct, template):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [*chat("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "rain<|im_end|>"}] * 2
    model = with_template(instruct, template)
    prompt = tarry.stream(model, messages, tools=[WEATHER]).sequences[0].prompt
    text = model.tokenizer.decode(prompt)
    assert text.index('"enum"') < text.index('"arguments": {"city": "Oslo"}') < text.index("rain<|im_end|>")
    assert prompt.count(258) == (3 if template == CHATML else 4)

"""Tool calls in a model's own format: showing it the tools, and reading the calls that it writes.

The format is found by rendering example calls with the chat template. If that shows none with JSON arguments, the
format is that of Hermes, which Qwen also uses.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from tarry import limits
from tarry.checkpoint.chat_template import PLACEHOLDER, render, template_source
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError
from tarry.generation.sampling import Sampling

NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
TAG = re.compile(r"<[^<>\s]+>|\[\w+\]")
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
INSTRUCTIONS = "You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{example}"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, which is incomplete if the answer was cut short


class CallFormat(NamedTuple):
    """Calls are written as: opening, name, middle, arguments, [separator, name, middle, arguments, ...] closing."""

    opening: str
    middle: str
    separator: str | None  # None if the template takes one call at a time
    closing: str

    @property
    def is_tagged(self) -> bool:
        """Without a tag, as in Llama 3, a call looks like other JSON, so only a whole answer can be one."""
        return bool(TAG.match(self.opening))

    @property
    def trigger(self) -> str:
        """The text that commits the model to a call."""
        tag = TAG.match(self.opening)
        return tag[0] if tag else self.opening

    def write(self, calls: list[ToolCall]) -> str:
        written = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + (self.separator or "").join(written) + self.closing

    def read(self, text: str, is_complete: bool) -> tuple[str, list[ToolCall]]:
        """Splits text that follows the grammar into content and calls. As the text grows, each of them only grows."""
        content, found, _ = text.partition(self.trigger)
        if not found and is_complete:
            return text, []
        if not found:
            held = max((size for size in range(len(self.trigger)) if text.endswith(self.trigger[:size])), default=0)
            return text[: len(text) - held].rstrip(), []
        calls, start = [], len(content) + len(self.opening)
        while (name_end := text.find(self.middle, start)) >= 0:
            name, start = text[start:name_end], name_end + len(self.middle)
            try:
                end = json.JSONDecoder(parse_int=str).raw_decode(text, start)[1]
            except (ValueError, RecursionError):
                end = len(text)
            calls.append(ToolCall(name, text[start:end]))
            if self.separator is None or not text.startswith(self.separator, end):
                break
            start = end + len(self.separator)
        return content.rstrip(), calls


HERMES = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


class Tools:
    """The tools of one request."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self._tokenizer, choice = tokenizer, sampling.tool_choice
        if len(json.dumps(sampling.tools, default=str)) > limits.SCHEMA_CHARACTERS:
            raise TarryError(f"the tools have over {limits.SCHEMA_CHARACTERS:,} characters; give fewer")
        functions = [_function(tool) for tool in sampling.tools or ()]
        self.schemas = {function["name"]: function.get("parameters") or NO_PARAMETERS for function in functions}
        if len(self.schemas) < len(functions):
            raise TarryError("two tools have the same name; rename one")
        if isinstance(choice, dict):
            if (name := _function(choice)["name"]) not in self.schemas:
                raise TarryError(f"tool_choice names {name!r}, which is not among the tools; name one of them")
            self.schemas = {name: self.schemas[name]}
        elif choice == "none":
            functions, self.schemas = [], {}
        self._shown = [{"type": "function", "function": function} for function in functions]
        self.is_required = choice not in ("auto", "none")
        self.allows_several = sampling.parallel_tool_calls and not isinstance(choice, dict)
        self._may_be_json = bool(self.schemas) and sampling.json_schema is not None and not self.is_required
        if self._may_be_json and not self.format.is_tagged:
            raise TarryError("this model's tool calls cannot be told from a JSON answer; set tool_choice or the schema")

    @property
    def call_prefixes(self) -> tuple[str, ...]:
        """For each tool, the text of a first call up to its arguments."""
        return tuple(self.format.opening + name + self.format.middle for name in self.schemas)

    def has_begun_call(self, text: str) -> bool:
        return self.is_required or (
            self.format.trigger in text if self.format.is_tagged else text.startswith(self.call_prefixes)
        )

    @property
    def format(self) -> CallFormat:
        return template_format(self._tokenizer) or HERMES

    @property
    def template_variables(self) -> dict[str, Any]:
        return {"tools": self._shown} if self._shown and _template_shows_tools(self._tokenizer) else {}

    def read(self, text: str, is_complete: bool = True) -> tuple[str, list[ToolCall]]:
        if not self.schemas:
            return text, []
        only_at_start = not self.is_required and (self._may_be_json or not self.format.is_tagged)
        if only_at_start and not text.startswith(self.call_prefixes):
            may_become_call = not is_complete and any(prefix.startswith(text) for prefix in self.call_prefixes)
            return "" if may_become_call else text, []
        return self.format.read(text, is_complete)

    def messages_for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What the template would ignore is written into the messages as text."""
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            is_native = template_format(self._tokenizer) is not None
            messages = [_with_parsed_arguments(message) for message in messages]
            messages = messages if is_native else _all_as_text(messages)
        if self._shown and not self.template_variables:
            tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self._shown)
            text = INSTRUCTIONS.format(tools=tools, example=self.format.write([ToolCall("NAME", "{...}")]))
            first = messages[0]
            is_system = first["role"] == "system"  # Some templates refuse a system message, so none is added.
            parts = (first["content"], text) if is_system else (text, first["content"])
            messages = [first | {"content": "\n\n".join(parts)}, *messages[1:]]
        return messages


def _function(tool: Any) -> Mapping[str, Any]:
    function = (
        tool.get("function") if isinstance(tool, Mapping) and tool.get("type", "function") == "function" else None
    )
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TarryError(f'{tool!r:.60} is not {{"type": "function", "function": {{"name": ...}}}}; write it so')
    if not NAME.fullmatch(function["name"]):
        raise TarryError(f"a tool is named {function['name']!r:.70}; use up to 64 letters, digits, '_', '.' and '-'")
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise TarryError(f"the parameters of the tool {function['name']} are not an object; give a JSON schema")
    return function


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send a call's arguments as JSON text, and templates expect an object."""
    if not (given := message.get("tool_calls")):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = _function(call)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise TarryError(f"the arguments of a call to {function['name']} are not JSON; fix or remove it") from None
        if limits.nests_too_deeply(arguments):
            raise TarryError(f"a call to {function['name']} is refused, since {limits.TOO_DEEP}")
        calls.append({**call, "function": {"name": function["name"], "arguments": arguments}})
    return message | {"tool_calls": calls}


def _all_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Results that follow each other become one turn, since some templates need the roles to alternate."""
    merged: list[dict[str, Any]] = []
    for index, message in enumerate(map(_as_text, messages)):
        if index and messages[index - 1]["role"] == "tool" and message["role"] == "user":
            merged[-1]["content"] += "\n" + message["content"]
        else:
            merged.append(message)
    return merged


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [ToolCall(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], HERMES.write(calls)]))}


EXAMPLE_CALLS = [ToolCall("first_tool", '{"x": 1}'), ToolCall("second_tool", '{"x": 2}')]
EXAMPLE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": NO_PARAMETERS}}
    for name, _ in EXAMPLE_CALLS
]
QUESTION = {"role": "user", "content": "Hello"}


@lru_cache(maxsize=8)
def _template_shows_tools(tokenizer: Tokenizer) -> bool:
    template_source(tokenizer, has_tools=True)  # A model without a template is refused here.
    if template_format(tokenizer) is None and EXAMPLE_CALLS[0].name in _written_calls(tokenizer, EXAMPLE_CALLS[:1]):
        return False  # It would teach a format that cannot be enforced.
    try:
        return EXAMPLE_CALLS[0].name in render(tokenizer, [QUESTION], tools=EXAMPLE_TOOLS)
    except TarryError:
        return False


@lru_cache(maxsize=8)
def template_format(tokenizer: Tokenizer) -> CallFormat | None:
    """How the chat template writes calls, if it writes their arguments as JSON."""
    patterns = ["(.*)".join(map(re.escape, call)) for call in EXAMPLE_CALLS]
    one = re.fullmatch(f"(.+){patterns[0]}(.*)", _written_calls(tokenizer, EXAMPLE_CALLS[:1]), re.DOTALL)
    if not one or not one[2]:
        return None
    two = re.fullmatch(f".+{patterns[0]}(.+){patterns[1]}.*", _written_calls(tokenizer, EXAMPLE_CALLS), re.DOTALL)
    return CallFormat(one[1], one[2], two[2] if two else None, one[3])


def _written_calls(tokenizer: Tokenizer, calls: list[ToolCall]) -> str:
    """What an answer with these calls adds to the prompt, up to the token that ends its turn."""
    tool_calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": json.loads(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    answers = {"content": PLACEHOLDER}, {"content": "", "tool_calls": tool_calls}
    try:
        plain, text = (render(tokenizer, [QUESTION, {"role": "assistant", **x}], tools=EXAMPLE_TOOLS) for x in answers)
    except TarryError:
        return ""
    before, _, after = plain.partition(PLACEHOLDER)
    text = text[len(commonprefix([before, text])) :]  # noqa: RUF071
    for ending in filter(None, [after, *map(tokenizer.backend.id_to_token, sorted(tokenizer.stop_ids))]):
        text = text.rpartition(ending)[0] or text
    return text.strip()

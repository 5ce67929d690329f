"""How a model writes tool calls. The format is found by rendering example calls with its chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from tarry.checkpoint.chat_template import PLACEHOLDER, render
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.conversation.messages import Message, call_id
from tarry.errors import TarryError

TAG = re.compile(r"<[^<>\s]+>|\[\w+\]")
LIST_TAGS = ("<|tool_call|>", "<|/tool_call|>")  # Granite 3 has the first, and Phi-4-mini both.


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
    def tag(self) -> str | None:
        """The text that commits the model to a call. Without one, as in Llama 3, a call looks like other JSON."""
        tag = TAG.match(self.opening)
        return tag[0] if tag else None

    def write(self, calls: Sequence[ToolCall]) -> str:
        separator = f"{self.closing}\n{self.opening}" if self.separator is None else self.separator
        return self.opening + separator.join(name + self.middle + arguments for name, arguments in calls) + self.closing


HERMES = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
EXAMPLE_CALLS = [ToolCall("first_tool", '{"x": 1}'), ToolCall("second_tool", '{"x": 2}')]
EXAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "An example.",
            "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}},
        },
    }
    for name, _ in EXAMPLE_CALLS
]
QUESTION = {"role": "user", "content": "Hello"}


def calls_of(message: Message) -> list[ToolCall]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [ToolCall(each["name"], _as_json(each["arguments"])) for each in functions]


def template_format(tokenizer: Tokenizer) -> CallFormat | None:
    """How the chat template writes calls, if it writes their arguments as JSON."""
    first, second = ("(.*)".join(map(re.escape, call)) for call in EXAMPLE_CALLS)
    one = re.fullmatch(f"(.+){first}(.*)", written_calls(tokenizer, 1), re.DOTALL)
    if not one or not one[2]:
        return None
    two = re.fullmatch(f".+{first}(.+){second}.*", written_calls(tokenizer, 2), re.DOTALL)
    return CallFormat(one[1], one[2], two[2] if two else None, one[3])


def requested_format(tokenizer: Tokenizer) -> CallFormat:
    """The format of a template that shows tools and writes no calls, whose users keep calls in a message's text."""
    opening, closing = (tag if tokenizer.backend.token_to_id(tag) is not None else "" for tag in LIST_TAGS)
    return CallFormat(opening + '[{"name": "', HERMES.middle, '}, {"name": "', "}]" + closing) if opening else HERMES


def written_calls(tokenizer: Tokenizer, count: int) -> str:
    """What an answer with that many example calls adds to the prompt, up to the token that ends its turn."""
    tool_calls = [
        {"id": call_id(index), "type": "function", "function": {"name": name, "arguments": json.loads(arguments)}}
        for index, (name, arguments) in enumerate(EXAMPLE_CALLS[:count])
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


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)

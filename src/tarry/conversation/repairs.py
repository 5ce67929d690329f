"""Rewrites the messages that a chat template would drop or refuse, so that all of a conversation reaches the model.

A conversation that the template shows whole is left as it is. Which repairs another needs is found by rendering its
outline, in which every text is a numbered label.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from tarry.checkpoint.chat_template import render
from tarry.conversation.calls import EXAMPLE_TOOLS, calls_of
from tarry.conversation.messages import Message, call_id
from tarry.conversation.template import Tags, Template
from tarry.errors import TarryError

DELIMITER = "qzxq"  # It stands around a label, and no template has it or escapes it.
RESULT = Tags("<tool_response>", "</tool_response>")
Repair = Callable[[list[Message], Template], list[Message]]


class Turn(NamedTuple):
    """What a template may decide by."""

    role: str
    has_content: bool
    calls: int


def repaired(messages: list[Message], template: Template, has_tools: bool) -> list[Message]:
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    if calls and (not template.native_format or any(isinstance(call["arguments"], str) for call in calls)):
        messages = _calls_as_text(messages, template)
    if not template.marks_results:
        messages = _results_as_text(messages, template)
    outline = tuple(Turn(each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in messages)
    for repair in _needed_repairs(outline, template, has_tools):
        messages = repair(messages, template)
    return messages


def joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _calls_as_text(messages: list[Message], template: Template) -> list[Message]:
    def as_text(message: Message) -> Message:
        content = joined(message["content"], template.call_format.write(calls_of(message)), separator="\n")
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    return [as_text(message) if "tool_calls" in message else message for message in messages]


def _results_as_text(messages: list[Message], template: Template) -> list[Message]:
    rewritten: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            texts = (message["content"] for message in run)
            results = (x if x.startswith(RESULT.opening) else f"\n{x}\n".join(RESULT) for x in texts)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def _leading_systems(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _later_systems_as_user(messages: list[Message], template: Template) -> list[Message]:
    """They stay where they are, since they apply from there on."""
    leading = _leading_systems(messages)
    return messages[:leading] + _systems_as_user(messages[leading:], template)


def _systems_as_user(messages: list[Message], template: Template) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def _user_first(messages: list[Message], template: Template) -> list[Message]:
    first = _leading_systems(messages)
    is_user = first < len(messages) and messages[first]["role"] == "user"
    return messages if is_user else [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _merged(messages: list[Message], template: Template) -> list[Message]:
    """Joins the turns of one role that follow each other. Each result keeps its own turn."""
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        calls = [call for message in run for call in message.get("tool_calls", ())]
        reasoning = joined(*(message.get("reasoning_content", "") for message in run))
        optional = {key: value for key, value in {"tool_calls": calls, "reasoning_content": reasoning}.items() if value}
        first = {key: value for key, value in run[0].items() if key != "written_thought"}
        merged.append(first | {"content": joined(*(message["content"] for message in run))} | optional)
    return merged


# They apply in this order. The earlier ones depart further from the template, so they are the first to be left out.
REPAIRS: tuple[Repair, ...] = (
    _results_as_text,
    _calls_as_text,
    _systems_as_user,
    _later_systems_as_user,
    _user_first,
    _merged,
)


@lru_cache(maxsize=256)
def _needed_repairs(outline: tuple[Turn, ...], template: Template, has_tools: bool) -> tuple[Repair, ...]:
    example = _example(outline)

    def fault(repairs: tuple[Repair, ...]) -> TarryError | None:
        messages = example
        for repair in repairs:
            messages = repair(messages, template)
        try:
            tools = EXAMPLE_TOOLS if has_tools else None
            text = render(template.tokenizer, messages, tools=tools, add_generation_prompt=True)
        except TarryError as error:
            return error
        shown = set(text.split(DELIMITER)[1::2])
        for index, turn in enumerate(outline):
            if not shown.issuperset(_labels(index, turn)):
                return TarryError(
                    f"the model's chat template leaves out message {index + 1}, of the {turn.role}; "
                    "remove it, or use another template"
                )
        return None

    if fault(()) is None:
        return ()
    if error := fault(needed := REPAIRS):
        raise error
    for repair in REPAIRS:
        if fault(fewer := tuple(other for other in needed if other is not repair)) is None:
            needed = fewer
    return needed


def _labels(index: int, turn: Turn) -> list[str]:
    """The labels of a turn's calls, and then of its content."""
    return [f"{index}.{call}" for call in range(turn.calls)] + [str(index)] * turn.has_content


def _example(outline: tuple[Turn, ...]) -> list[Message]:
    messages = []
    for index, turn in enumerate(outline):
        texts = [DELIMITER + label + DELIMITER for label in _labels(index, turn)]
        message: Message = {"role": turn.role, "content": texts.pop() if turn.has_content else ""}
        calls = [{"id": call_id(0), "type": "function", "function": {"name": x, "arguments": {}}} for x in texts]
        message |= {"tool_calls": calls} if calls else {}
        message |= {"tool_call_id": call_id(0), "name": "tool"} if turn.role == "tool" else {}
        messages.append(message)
    return messages

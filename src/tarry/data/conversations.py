"""Conversations, in the forms that TRL, Axolotl, LitGPT and LLaMA-Factory take. All become a list of messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tarry.conversation.messages import (
    WEIGHT_KEYS,
    from_json,
    is_message,
    normal_form,
    parse_message,
    parse_tools,
    role_of,
    text_of,
)
from tarry.errors import TarryError

Record = Mapping[str, Any]

# Field names are matched in any letter case.
MESSAGE_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "chosen", "segments")
PROMPT_FIELDS = (
    *("prompt", "instruction", "question", "query", "problem", "input", "inputs", "message_1", "user"),
    *("问题", "指令", "输入", "質問", "指示"),
)
ANSWER_FIELDS = (
    *("completion", "chosen", "output", "response", "solution", "answer", "targets", "message_2", "assistant"),
    *("回答", "答案", "输出"),
)
# These follow the prompt, each after a blank line.
CONTEXT_FIELDS = ("input", "context", "article", "story", "passage", "question", "query", "problem", "输入")
OTHER_FIELDS = ("history", "tools", "functions", "documents", "chat_template_kwargs", "label")
SYSTEM_FIELDS = ("system", "system_prompt")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    unscored: frozenset[int] = frozenset()  # the indices of messages that the data excludes from the loss
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    has_template: bool = True  # Axolotl's segments are joined as they are.
    is_undesirable: bool = False  # as unpaired preference data marks it
    place: str = field(default="", repr=False)  # the file and line, for messages

    def text(self) -> str:
        """What is said, without a template."""
        return "\n".join(message.get("content") or "" for message in self.messages)

    def identity(self) -> str:
        return json.dumps(
            [self.messages, sorted(self.unscored), self.variables, self.has_template, self.is_undesirable], default=str
        )


def conversation_fields(record: Record) -> tuple[str, ...]:
    """The field of a record's messages, or those of its prompt and its answer. It is empty if there are none."""
    fields = _present(record)
    prompt, answer = (
        next((name for name in names if name in fields), None) for names in (PROMPT_FIELDS, ANSWER_FIELDS)
    )
    lists = [name for name in MESSAGE_FIELDS if as_messages(fields.get(name)) is not None]
    if lists and not (prompt and lists[0] == answer):
        last = (as_messages(fields[lists[0]]) or [None])[-1]
        is_unanswered = answer not in (None, lists[0]) and is_message(last) and role_of(last) != "assistant"
        return (lists[0], str(answer)) if is_unanswered else (lists[0],)
    return (prompt, answer) if prompt and answer else ()


def unread_fields(record: Record, names: Sequence[str]) -> list[str]:
    read = {*names, *SYSTEM_FIELDS, *OTHER_FIELDS, *(CONTEXT_FIELDS if names[0] in PROMPT_FIELDS else ())}
    return [name for name, value in record.items() if value and name.strip().lower() not in read]


def as_messages(value: Any) -> list[Any] | None:
    """A list of objects, which a table's cell holds as JSON; None for anything else."""
    value = from_json(value)
    return value if isinstance(value, list) and all(isinstance(item, Mapping) for item in value[:1]) else None


def _present(record: Record) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in record.items() if value is not None}


def parse_conversation(record: Record, names: Sequence[str], place: str = "") -> Conversation:
    """`names` is the result of `conversation_fields`."""
    fields = _present(record)
    if list(names) == ["segments"]:
        return _from_segments(as_messages(fields["segments"]) or [], place)
    if len(names) == 1:
        turns, first_scored = as_messages(fields[names[0]]) or [], 0
    else:
        turns, first_scored = _prompt_and_answer(fields, *names)
    system = next((fields[name] for name in SYSTEM_FIELDS if fields.get(name)), None)
    messages = normal_form(turns)
    unscored = {index for index, turn in enumerate(turns) if index < first_scored or _is_excluded(turn)}
    unscored |= {index for index, message in enumerate(messages) if _is_empty(message)}
    if not messages:
        raise TarryError("the conversation has no messages; fix or remove the record")
    unscored = {index for index in unscored if messages[index]["role"] == "assistant"}
    if system and (system := parse_message({"role": "system", "content": system})) != messages[0]:
        messages, unscored = [system, *messages], {1 + index for index in unscored}
    variables = from_json(fields.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise TarryError("chat_template_kwargs is not an object; fix or remove it")
    variables = variables | ({"documents": from_json(fields["documents"])} if fields.get("documents") else {})
    if tools := from_json(fields.get("tools") or fields.get("functions") or variables.get("tools")):
        variables["tools"] = parse_tools(tools)
    # A label beside other fields may be a class. TRL's unpaired preferences have a prompt and a completion.
    is_undesirable = "completion" in names and str(fields.get("label")).strip().lower() in ("false", "0")
    return Conversation(messages, frozenset(unscored), variables, is_undesirable=is_undesirable, place=place)


def _prompt_and_answer(fields: Record, prompt_name: str, answer_name: str) -> tuple[list[Any], int]:
    """Returns the turns, and the index of the first that is scored."""
    history = from_json(fields.get("history")) or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise TarryError("history is not a list of [prompt, answer] pairs; fix or remove it")
    turns = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    prompt, answer = (_turns(fields[name]) for name in (prompt_name, answer_name))
    if prompt is None:
        parts = [fields[prompt_name], *(fields.get(name) for name in CONTEXT_FIELDS if name != prompt_name)]
        if prompt_name == "input" and not any(parts):
            raise TarryError("the record has no instruction, and its input is empty; fix or remove it")
        prompt = [{"role": "user", "content": "\n\n".join(text_of(part) for part in parts if part not in (None, ""))}]
    if answer is None:
        answer = [{"role": "assistant", "content": fields[answer_name]}]
    elif len(answer) > len(prompt) and list(map(parse_message, answer[-1 - len(prompt) : -1])) == list(
        map(parse_message, prompt)
    ):
        prompt, answer = answer[:-1], answer[-1:]  # Preference data may repeat its prompt.
    return [*turns, *prompt, *answer], len(turns) + len(prompt) if len(prompt) > 1 else 0


def _turns(value: Any) -> list[Any] | None:
    """A prompt or an answer may be messages. Other JSON in it is text, as a structured answer is."""
    turns = [from_json(value)] if isinstance(from_json(value), Mapping) else as_messages(value)
    return turns if turns and is_message(turns[0]) else None


def _is_empty(message: Record) -> bool:
    """An empty or null answer is a missing one, and would teach the model to say nothing."""
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _is_excluded(turn: Record) -> bool:
    return any(turn.get(key) == 0 for key in WEIGHT_KEYS)


def _from_segments(segments: Sequence[Any], place: str) -> Conversation:
    if not segments or not all(isinstance(each, Mapping) and "label" in each and "text" in each for each in segments):
        raise TarryError('a segment is not {"label": ..., "text": ...}; fix or remove the record')
    messages = [
        {"role": "assistant" if each["label"] else "user", "content": text_of(each["text"])} for each in segments
    ]
    return Conversation(messages, has_template=False, place=place)

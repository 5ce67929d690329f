"""Reads a file of prompts: one on each line of plain text, or one in each record."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tarry.data.conversations import (
    MESSAGE_FIELDS,
    PROMPT_FIELDS,
    Record,
    as_messages,
    conversation_fields,
    parse_conversation,
)
from tarry.data.reading import ReadingSettings
from tarry.data.records import RecordReader, matching_names
from tarry.data.sources import Paths, TextSource
from tarry.data.text_file import TextFile
from tarry.errors import TarryError


class PromptRecord(NamedTuple):
    place: str  # the file and line, for messages
    record: Record  # as the file has it
    prompt: str | list[dict[str, Any]]
    variables: dict[str, Any]  # for the chat template, such as `tools`


def read_prompts(paths: Paths, settings: ReadingSettings) -> Iterator[PromptRecord]:
    """An answer that ends a record is left out of its prompt, so a test set can be given as it is."""
    for reader in TextSource(paths, settings).readers:
        if isinstance(reader, TextFile):
            for number, line in enumerate(reader.lines(), 1):
                if line.strip():
                    text = line.removesuffix("\n")
                    yield PromptRecord(f"{reader.name}, line {number}", {"prompt": text}, text, {})
            continue
        assert isinstance(reader, RecordReader)
        for number, record in reader.whole_records():
            try:
                prompt, variables = _prompt(record, reader, "text_field" in settings.model_fields_set)
            except TarryError as error:
                raise reader.error(number, str(error)) from None
            yield PromptRecord(reader.place(number), record, prompt, variables)


def _prompt(record: Record, reader: RecordReader, is_named: bool) -> tuple[Any, dict[str, Any]]:
    record = {name: value for name, value in record.items() if value is not None}
    named = reader.columns(record) if is_named else []
    if named and (len(named) > 1 or not as_messages(record[named[0]])):
        return reader.text_of(record), {}
    if not named and (is_named or not any(matching_names(record, x) for x in (*MESSAGE_FIELDS, *PROMPT_FIELDS))):
        if not reader.columns(record):
            reader.choose_fields()
        return reader.text_of(record), {}
    answered = {**record, "completion": ""}
    if not (fields := tuple(name.strip().lower() for name in named) or conversation_fields(answered)):
        return reader.text_of(record), {}
    conversation = parse_conversation(answered, fields)
    messages = conversation.messages[: -1 if conversation.messages[-1]["role"] == "assistant" else None]
    if not messages:
        raise TarryError("the conversation has only an answer; add the message that it answers")
    is_text = len(messages) == 1 and not conversation.variables
    is_text = is_text and all(not as_messages(record[name]) for name in matching_names(record, fields[0]))
    return messages[0]["content"] if is_text else messages, conversation.variables

"""Reads a file of prompts: one on each line of plain text, or one in each record."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from tarry.data.conversations import MESSAGE_FIELDS, PROMPT_FIELDS, Record, as_messages, parse_conversation
from tarry.data.reading import DEFAULT_FIELD, ReadingSettings
from tarry.data.records import ANY_PROMPT, RecordReader, matching_names
from tarry.data.sources import Paths, TextSource
from tarry.data.text_file import TextFile
from tarry.errors import TarryError

logger = logging.getLogger(__name__)


class PromptRecord(NamedTuple):
    place: str  # the file and line, for messages
    record: Record  # as the file has it
    prompt: str | list[dict[str, Any]]
    variables: dict[str, Any]  # for the chat template, such as `tools`


def read_prompts(paths: Paths, settings: ReadingSettings) -> Iterator[PromptRecord]:
    """An answer that ends a record is left out of its prompt, so a test set can be given as it is."""
    if "text_field" not in settings.model_fields_set:
        settings = settings.model_copy(update={"text_field": ANY_PROMPT})
    for reader in TextSource(paths, settings).readers:
        if isinstance(reader, TextFile):
            for number, line in enumerate(reader.lines(), 1):
                if line.strip():
                    text = line.removesuffix("\n")
                    yield PromptRecord(f"{reader.name}, line {number}", {"prompt": text}, text, {})
            continue
        assert isinstance(reader, RecordReader)
        reader.choose_fields()
        empty, first_empty = 0, 0
        for number, record in reader.whole_records():
            if _is_empty(record, reader):
                empty, first_empty = empty + 1, first_empty or number
                continue
            try:
                prompt, variables = _prompt(record, reader)
            except TarryError as error:
                raise reader.error(number, str(error)) from None
            yield PromptRecord(reader.place(number), record, prompt, variables)
        if empty:
            logger.warning("skipping the records whose prompt is empty: %d, from %s", empty, reader.place(first_empty))


def _is_empty(record: Record, reader: RecordReader) -> bool:
    if fields := reader.conversation_fields(record):  # An input can stand for an empty instruction.
        names = [*matching_names(record, fields[0]), *matching_names(record, "input")]
    else:  # A null prompt is not among a conversation's fields.
        names = reader.columns(record) or [x for x in record if x.strip().lower() in (*PROMPT_FIELDS, *MESSAGE_FIELDS)]
    return bool(names) and all(record[name] is None or not str(record[name]).strip() for name in names)


def _prompt(record: Record, reader: RecordReader) -> tuple[Any, dict[str, Any]]:
    columns = reader.columns(record)
    is_named = reader.fields != (DEFAULT_FIELD,) and len(columns) == 1
    named = (columns[0].strip().lower(),) if is_named and as_messages(record[columns[0]]) else ()
    if not (fields := reader.conversation_fields(record) or named):
        return reader.text_of(record), {}
    conversation = parse_conversation({**record, **dict.fromkeys(fields[1:], "")}, fields)
    messages = conversation.messages[: -1 if conversation.messages[-1]["role"] == "assistant" else None]
    if not messages:
        raise TarryError("the conversation has only an answer; add the message that it answers")
    is_text = len(messages) == 1 and not conversation.variables
    is_text = is_text and all(not as_messages(record[name]) for name in matching_names(record, fields[0]))
    return messages[0]["content"] if is_text else messages, conversation.variables

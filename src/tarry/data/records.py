"""Taking a text or a conversation from each record of a source."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from tarry import limits
from tarry.conversation.messages import is_message
from tarry.data.conversations import (
    MESSAGE_FIELDS,
    Conversation,
    Record,
    as_messages,
    conversation_fields,
    parse_conversation,
    unread_fields,
)
from tarry.data.reading import DEFAULT_FIELD
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Fields = tuple[str, ...]

CONVERSATION_FIELD = "conversation"  # As the text field, this takes a record's conversation even if it has a text.
ANY_PROMPT = "<any prompt>"  # As the text field, this takes a record's prompt, answered or not, or else its text.
# Without an answer, only these outrank a text. A `query` or a `problem` beside a text is often just its topic.
ALWAYS_PROMPTS = (*MESSAGE_FIELDS, "prompt", "instruction", "指令", "指示")
SAMPLE_RECORDS = 20
COMMON_NAME = re.compile(r"contents?|body|document|article|passage|sentence|story|text[eo]|\w+_text|selftext", re.I)
LETTER = re.compile(r"[^\W\d]")
WITHOUT_SPACES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Chinese
TWO_WORDS = re.compile(rf"[^\W\d][.,;:!?]? [^\W\d]|[{WITHOUT_SPACES}]{{4}}")
STARTS_AS_MESSAGES = re.compile(r"\s*\[\s*\{")
NOT_IN_A_NAME = re.compile(rf"[?!\uff1f\u3002]|[{WITHOUT_SPACES}]{{6}}")


class RecordReader:
    """Iterates over the texts and conversations of a source. A subclass supplies the records of one format."""

    unit = "line"  # what the number of a record counts

    def __init__(self, source: str | Path, fields: Fields, may_guess: bool) -> None:
        self.source, self.may_guess, self._reads_prompts = source, may_guess, fields == (ANY_PROMPT,)
        self.fields = (DEFAULT_FIELD,) if self._reads_prompts else fields
        self._has_conversations: bool | None = None
        self._user_columns: list[str] = []  # those that say who wrote a record

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yields each record with its number."""
        raise NotImplementedError

    def whole_records(self) -> Iterator[tuple[int, Record]]:
        """As `records`, which may leave out the fields that hold no text."""
        return self.records()

    @property
    def has_conversations(self) -> bool:
        """Whether any of the first records is a conversation."""
        self.choose_fields()
        return bool(self._has_conversations)

    def __iter__(self) -> Iterator[str | Conversation]:
        has_conversations = self.has_conversations
        for number, record in self.records():
            item: str | Conversation
            try:
                if has_conversations and (names := self.conversation_fields(record)):
                    item = parse_conversation(record, names, self.place(number))
                    text = item.text()
                else:
                    item = text = self.text_of(record)
            except TarryError as error:
                raise self.error(number, str(error)) from None
            if len(text) > limits.RECORD_CHARACTERS:
                raise self.error(number, limits.TOO_LONG)
            try:
                text.encode()
            except UnicodeEncodeError:
                raise self.error(number, "the text has half of a surrogate pair; fix or remove the record") from None
            yield item

    def choose_fields(self, records: Iterable[Record] | None = None) -> None:
        """If the first records have neither the default field nor a conversation, takes the only likely other."""
        if self._has_conversations is not None:
            return
        sample = list(islice((record for _, record in self.records()) if records is None else records, SAMPLE_RECORDS))
        if is_default := self.fields == (DEFAULT_FIELD,):
            self._user_columns = _columns_of_user_names(sample)
        sample = list(map(self._without_user, sample))
        self._has_conversations = any(self.conversation_fields(x) or self._broken_messages(x) for x in sample)
        if not sample or not (is_default or self._has_conversations):
            return
        has_text = any(matching_names(record, DEFAULT_FIELD) for record in sample)
        candidates = [] if has_text else [name for name in common_names(sample[0]) if isinstance(sample[0][name], str)]
        if is_default and len(candidates) == 1 and not self._reads_prompts:
            self._has_conversations = False
        if self._has_conversations:
            self._warn_of_unread_fields(sample)
            return
        if self._reads_prompts and (names := conversation_fields({**sample[0], "completion": ""})):
            logger.warning("the prompts of %s are its texts; for the field %r, set text_field", self.source, names[0])
        elif conversation_fields(sample[0]):
            notice = "%s has a text and a conversation, and the text is read; for the other, set text_field=%s"
            logger.warning(notice, self.source, CONVERSATION_FIELD)
        if not has_text and not candidates and self.may_guess:
            candidates = _prose_fields(sample)
        if len(candidates) == 1:
            self.fields = (candidates[0],)
            notice = "%s has no %r, so %r is read; set text_field to choose another"
            logger.warning(notice, self.source, DEFAULT_FIELD, candidates[0].strip())

    def error(self, number: int, message: str) -> TarryError:
        return TarryError(f"{self.place(number)}: {message}")

    def columns(self, names: Sequence[str] | Record) -> list[str]:
        return [name for field in self.fields for name in matching_names(names, field)]

    def missing_fields(self, names: Sequence[str] | Record) -> str | None:
        """Says what is wrong, unless each of the text's fields is there once."""
        if not (missing := [field for field in self.fields if len(matching_names(names, field)) != 1]):
            return None
        remedy = "set text_field to the one that holds the text, or once for each of several"
        return f"no field {missing[0]!r} among {str(list(names))[:200]}; {remedy}"

    def _warn_of_unread_fields(self, sample: Sequence[Record]) -> None:
        unread = {
            name
            for record in sample
            if (names := self.conversation_fields(record))
            for name in unread_fields(record, names)
            if isinstance(record[name], list | dict) or TWO_WORDS.search(str(record[name]))
        }
        if unread and self._reads_prompts:
            notice = "the fields %s of %s are no part of its prompts; set text_field to choose the prompt's fields"
            logger.warning(notice, sorted(unread), self.source)
        elif unread:
            logger.warning("%s has conversations, and its fields %s are no part of them", self.source, sorted(unread))

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"

    def conversation_fields(self, record: Record) -> Fields:
        """The fields of the conversation to read. The answer of an unanswered prompt is named "completion"."""
        if len(self.fields) > 1:
            return ()
        record = self._without_user(record)
        if self._reads_prompts and (names := _prompt_fields(record)):
            return names
        given = [name for name in self.columns(record) if record[name] is not None]
        if not given:
            return conversation_fields(record) if self.fields[0] in (DEFAULT_FIELD, CONVERSATION_FIELD) else ()
        value = record[given[0]]
        is_json_text = isinstance(value, str) and self.fields[0].lower() not in MESSAGE_FIELDS
        return () if is_json_text or not as_messages(value) else (given[0].strip().lower(),)

    def _broken_messages(self, record: Record) -> list[str]:
        """The fields that start as a list of messages but are not JSON, as when pandas writes lists to a table."""
        if self.fields[0] not in (DEFAULT_FIELD, CONVERSATION_FIELD) or matching_names(record, DEFAULT_FIELD):
            return []
        names = [name for field in MESSAGE_FIELDS for name in matching_names(record, field)]
        return [name for name in names if isinstance(record[name], str) and STARTS_AS_MESSAGES.match(record[name])]

    def _without_user(self, record: Record) -> Record:
        return {name: record[name] for name in record if name not in self._user_columns}

    def text_of(self, record: Record) -> str:
        if missing := self.missing_fields(record):
            if broken := self._broken_messages(record):
                missing = f"the field {broken[0]!r} is not valid JSON; write its messages with json.dumps"
            elif self._has_conversations:
                wanted = "messages or prompt" if self._reads_prompts else "messages, or prompt and answer,"
                missing = f"no {wanted} among {str(list(record))[:200]}; fix or remove it"
            elif self._user_columns and conversation_fields(record):
                missing += f"; {self._user_columns[0]!r} seems to hold names, and is a prompt only under "
                missing += f"text_field={CONVERSATION_FIELD}"
            elif conversation_fields(record):
                missing = "a conversation follows plain texts; save the two kinds in separate files"
            raise TarryError(missing)
        for name in self.columns(record):
            if not isinstance(record[name], str):
                value = "null" if record[name] is None else repr(record[name])[:40]
                raise TarryError(f"the field {name!r} is {value}, not a string; fix or remove the record")
        return "\n".join(record[name] for name in self.columns(record))


def matching_names(names: Sequence[str] | Record, field: str) -> list[str]:
    """Returns the names that equal `field` or, if none does, those that differ only in case and spaces around them."""
    exact = [name for name in names if name == field]
    return exact or [name for name in names if name.strip().lower() == field.lower()]


def common_names(names: Iterable[str]) -> list[str]:
    """Returns the names that data sets commonly give to their text."""
    return [name for name in names if COMMON_NAME.fullmatch(name.strip())]


def _prompt_fields(record: Record) -> Fields:
    if names := conversation_fields(record):
        return names
    names = conversation_fields({**record, "completion": ""})
    has_text = any(isinstance(record[name], str) for name in matching_names(record, DEFAULT_FIELD))
    return () if names and has_text and names[0] not in ALWAYS_PROMPTS else names


def _columns_of_user_names(records: Sequence[Record]) -> list[str]:
    """`user` holds prompts beside another role's column, or if most of its values are more than a name."""
    if any(matching_names(record, role) for record in records for role in ("assistant", "system")):
        return []
    cells = [(name, record[name]) for record in records for name in matching_names(record, "user") if record[name]]
    return [] if 2 * sum(_is_name(value) for _, value in cells) <= len(cells) else [name for name, _ in cells]


def _is_name(value: object) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, list) and not is_message(value)
    return len(value.split()) <= (4 if value.istitle() else 2) and not NOT_IN_A_NAME.search(value)


def _prose_fields(records: Sequence[Record]) -> list[str]:
    """Returns the field that has most of the characters, if it has letters and no other field has several words."""
    sizes, with_letters, with_words = Counter[str](), set(), set()
    for name, value in chain.from_iterable(record.items() for record in records):
        if value and not isinstance(value, int | float):
            sizes[name] += len(str(value))
        if isinstance(value, str) and LETTER.search(value):
            with_letters.add(name)
            if TWO_WORDS.search(value):
                with_words.add(name)
    return [name for name in with_letters if 2 * sizes[name] > sizes.total() and with_words <= {name}]

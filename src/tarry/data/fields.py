"""Which field of a record, or column of a table, holds its text."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tarry import limits
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

DEFAULT = "text"
SAMPLE = 20  # records that a guess goes by
OTHER_NAMES = {"content", "contents", "body", "document", "article", "passage", "sentence", "story", "texte", "texto"}


def named(names: Iterable[str], field: str) -> list[str]:
    """Those that are `field`: as written if possible, or else in any letter case."""
    names = list(names)
    return [own for own in names if own == field] or [own for own in names if own.strip().lower() == field.lower()]


def usual(names: Iterable[str]) -> list[str]:
    """Those that text often goes by."""
    return [own for own in names if own.strip().lower() in OTHER_NAMES or re.fullmatch(r"\w+_text", own.lower())]


def guessed(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """The fields that hold several words; if there are none, those that hold any."""
    for pattern in (r"[^\W\d]\W*\s+\W*[^\W\d]", r"[^\W\d]"):
        fields = (name for own in records for name, x in own.items() if isinstance(x, str) and re.search(pattern, x))
        if found := list(dict.fromkeys(fields)):
            return found
    return []


def choose(records: Sequence[Mapping[str, Any]], field: str, source: object) -> str:
    """From the first records. Another field stands in only for the default, and only if it alone could."""
    if not records or field != DEFAULT or any(named(own, field) for own in records):
        return field
    if len(others := usual(records[0]) or guessed(records)) != 1:
        return field
    announce(source, others[0])
    return others[0]


def announce(source: object, field: str) -> None:
    logger.warning("%s has no %r, so %r is read; set text_field to choose another", source, DEFAULT, field)


def missing(field: str, names: Iterable[str]) -> str:
    return f"no field {field!r} among {str(list(names))[:200]}; set text_field to the one that holds the text"


def text_of(record: Mapping[str, Any], field: str) -> str:
    """The caller adds the place to an error."""
    if len(keys := named(record, field)) != 1:
        raise TarryError(missing(field, record))
    if not isinstance(text := record[keys[0]], str):
        kind = "null" if text is None else repr(text)[:40]
        raise TarryError(f"the field {keys[0]!r} is {kind}, not a string; mend or remove the record")
    if len(text) > limits.RECORD_CHARACTERS:
        raise TarryError(limits.TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise TarryError("the text has half of a surrogate pair; mend or remove the record") from None
    return text

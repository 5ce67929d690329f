"""Which field of a record, or column of a table, holds its text."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tarry import limits
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

DEFAULT = "text"
SAMPLE = 20  # records that a guess goes by
OTHER_NAMES = re.compile(r"contents?|body|document|article|passage|sentence|story|text[eo]|\w+_text|selftext", re.I)
WORDS = re.compile(r"[^\W\d][.,;:!?]? [^\W\d]")


def named(names: Iterable[str], field: str) -> list[str]:
    """Those that are `field`: as written if possible, or else in any letter case."""
    names = list(names)
    return [own for own in names if own == field] or [own for own in names if own.strip().lower() == field.lower()]


def usual(names: Iterable[str]) -> list[str]:
    """Those that text often goes by."""
    return [own for own in names if OTHER_NAMES.fullmatch(own.strip())]


def guessed(records: Sequence[Mapping[str, Any]]) -> str | None:
    """The field that has most of these records' characters, if no other holds several words."""
    values = [(name, x) for own in records for name, x in own.items() if x and not isinstance(x, int | float)]
    sizes = Counter[str]()
    for name, value in values:
        sizes[name] += len(str(value))
    strings = [(name, x) for name, x in values if isinstance(x, str)]
    for name, size in sizes.most_common(1):
        has_letters = any(own == name and re.search(r"[^\W\d]", x) for own, x in strings)
        if has_letters and 2 * size > sizes.total() and not any(own != name and WORDS.search(x) for own, x in strings):
            return name
    return None


def choose(records: Sequence[Mapping[str, Any]], field: str, source: object, may_guess: bool = True) -> str:
    """From the first records. Another field stands in only for the default, and only if it alone could."""
    if not records or field != DEFAULT or any(named(own, field) for own in records):
        return field
    others = usual(records[0])
    other = others[0] if len(others) == 1 else guessed(records) if may_guess and not others else None
    if other is not None:
        announce(source, other)
    return other or field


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

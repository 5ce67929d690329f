"""Finding a table's header, which may lie below a title, and with it the delimiter."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from tarry.data import fields

NO_DELIMITER = "\udfff"  # in a table of one column, a comma is text
DELIMITERS = NO_DELIMITER + ",;\t|"
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d\s*")


class Reading(NamedTuple):
    """A row of the file's opening, as if it were the header."""

    line: int
    last_line: int
    delimiter: str
    names: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def has_no_number(self) -> bool:
        return not any(map(NUMBER.fullmatch, self.names))

    @property
    def is_words(self) -> bool:
        return self.has_no_number and all(len(name.split()) < 2 for name in self.names)

    def heads_numbers_in(self, below: Sequence["Reading"]) -> bool:
        return self.has_no_number and any(not row.has_no_number for row in below[:1])

    def offers(self, field: str) -> list[str]:
        """The columns whose names say that they hold the text."""
        return fields.named(self.names, field) or (fields.usual(self.names) if field == fields.DEFAULT else [])


def possible_headers(lines: Sequence[str], field: str) -> list[Reading]:
    """In order. Below the first, a row must stand out, or a row of data with the cell "text" would pass for one."""
    readings = _readings(lines, field)
    readings = readings[_opens_with_a_title(readings, field) :]
    possible = readings[:1]
    for at, own in enumerate(readings[1:], 1):
        is_wider = own.filled > max(above.filled for above in readings[:at])
        is_set_apart = own.line > readings[at - 1].last_line + 1 and own.is_words
        if is_wider or is_set_apart or (own.heads_numbers_in(readings[at + 1 :]) and at < 3):
            possible.append(own)
    return possible


def _opens_with_a_title(readings: Sequence[Reading], field: str) -> bool:
    """One word could head a single column, unless the next line is clearly a header."""
    if len(readings) < 3 or readings[0].filled > 1:
        return False
    second = readings[1]
    return second.filled > 1 and second.is_words and bool(second.offers(field) or second.heads_numbers_in(readings[2:]))


def _readings(lines: Sequence[str], field: str) -> list[Reading]:
    """Each is split by the delimiter that names the text's column, or else by that which gives the most cells."""
    readings, at = [], 0
    while at < len(lines):
        splits = (_split(lines, at, delimiter) for delimiter in DELIMITERS)
        best = max(splits, key=lambda own: (bool(own.offers(field)), len(own.names)))
        if best.filled:
            readings.append(best)
        at = best.last_line
    return readings


def _split(lines: Sequence[str], at: int, delimiter: str) -> Reading:
    names = next(reader := csv.reader(lines[at:], delimiter=delimiter), [])
    unquoted = [re.sub(r'^( +)"(.*)"$', r"\1\2", name) for name in names]
    return Reading(at + 1, at + reader.line_num, delimiter, unquoted)

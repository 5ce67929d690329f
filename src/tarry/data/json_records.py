"""Reading the records of JSON: one to a line, in an array of any size, or as a table in one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from tarry import limits
from tarry.conversation.messages import is_message
from tarry.data.conversations import Record, conversation_fields
from tarry.data.records import Fields, RecordReader, common_names, matching_names
from tarry.data.text_file import TextFile
from tarry.errors import first_line

SPACE = re.compile(r"[\s\ufeff]*")
SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{[^\n]*[{\[,][ \t]*\n|\{[ \t]*\n)")
LONGEST_LITERAL = 16  # An error this near the end of the buffer may only mean that the value goes on.


class JsonReader(RecordReader):
    def __init__(self, file: TextFile, fields: Fields, may_guess: bool) -> None:
        super().__init__(file.name, fields, may_guess)
        self._file, self._keys = file, list[str]()
        self._decoder = json.JSONDecoder(object_pairs_hook=self._remember_keys)

    def records(self) -> Iterator[tuple[int, Record]]:
        values = self._values() if SPANS_LINES.match(next(self._file.blocks(), "")) else self._lines()
        first = list(islice(values, 2))
        if len(first) == 1 and (rows := _table_rows(first[0][1], self.fields)) is not None:
            self.unit = "record"
            yield from ((number, self._record(number, row)) for number, row in enumerate(rows, 1))
        else:
            yield from ((line, self._record(line, value)) for line, value in chain(first, values))

    def _record(self, number: int, value: Any) -> Record:
        if isinstance(value, list) and value and is_message(value[0]):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise self.error(number, f'not a JSON object; write one such as {{"{self.fields[0]}": "..."}}')
        if limits.nests_too_deeply(value):
            raise self.error(number, limits.TOO_DEEP)
        return value

    def _lines(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._file.lines(), 1):
            if line.strip():
                try:
                    value = self._decoder.decode(line)
                except (ValueError, RecursionError) as error:
                    remedy = "write one whole object on each line"
                    if line.lstrip().startswith(("```", "//", "/*", "#")):
                        remedy = "remove comments and Markdown fences"
                    raise self._invalid(number, error, remedy) from None
                yield number, self._checked(number, value)

    def _values(self) -> Iterator[tuple[int, Any]]:
        """Yields an array's items, and values that are in no array, with only one in memory at a time."""
        text = _Buffer(self._file.blocks())
        while text.peek():
            line = text.line
            if text.peek() != "[":
                yield line, self._checked(line, self._decode(text))
                continue
            text.advance(1)
            messages: list[Any] = []  # An array of messages is one conversation.
            while text.peek() != "]":
                item_line, item = text.line, self._decode(text)
                if messages or (is_message(item) and not conversation_fields(item)):
                    messages.append(item)
                else:
                    item = {self.fields[0]: item} if isinstance(item, str) else self._checked(item_line, item)
                    yield item_line, item
                if text.peek() not in (",", "]"):
                    cause = "a comma is missing; add it" if text.peek() else "the array does not end; restore the file"
                    raise self.error(text.line, f"not valid JSON: {cause}")
                text.advance(text.peek() == ",")
            text.advance(1)
            if messages:
                yield line, messages

    def _decode(self, text: "_Buffer") -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(text.content, text.start)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(text.content) - LONGEST_LITERAL
                if len(text.content) - text.start > limits.RECORD_CHARACTERS:
                    raise self.error(text.line, limits.TOO_LONG) from None
                if not (may_go_on and text.read_more()):
                    line = text.line + text.content.count("\n", text.start, error.pos)
                    raise self._invalid(line, error, "fix that line") from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(text.line, error, "fix that record") from None
            else:
                text.advance(end - text.start)
                return value

    def _remember_keys(self, pairs: list[tuple[str, Any]]) -> Record:
        self._keys = [key for key, _ in pairs]  # the outermost object is completed last
        return dict(pairs)

    def _checked(self, number: int, value: Any) -> Any:
        if isinstance(value, dict):
            for name in (*self.fields, *(conversation_fields(value) if len(value) < len(self._keys) else ())):
                if len(matching_names(self._keys, name)) > 1:
                    raise self.error(number, f"it has the field {name!r} twice; keep one")
        return value

    def _invalid(self, number: int, error: Exception, remedy: str) -> Exception:
        if isinstance(error, RecursionError):
            return self.error(number, limits.TOO_DEEP)
        cause = getattr(error, "msg", None) or first_line(error).partition(";")[0]
        return self.error(number, f"not valid JSON ({cause}); {remedy}")


class _Buffer:
    """The unread part of a text, and the line on which it starts.

    The streaming parsers know no lines, and ijson refuses the NaN that Python writes and alters lone surrogates.
    """

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self.content, self.start, self.line = blocks, "", 0, 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while True:
            space = SPACE.match(self.content, self.start)
            self.advance(len(space[0]) if space else 0)
            if self.start < len(self.content) or not self.read_more():
                return self.content[self.start : self.start + 1]

    def advance(self, characters: int) -> None:
        self.line += self.content.count("\n", self.start, self.start + characters)
        self.start += characters

    def read_more(self) -> bool:
        """Doubles the unread part, so that a long value is parsed only a few times."""
        parts, wanted = [self.content[self.start :]], len(self.content) - self.start
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        self.content, self.start = "".join(parts), 0
        return len(parts) > 1


def _table_rows(value: Any, fields: Fields) -> list[Any] | None:
    """The rows of an object that is a whole table, as pandas saves one, or that wraps one list of records."""
    if not isinstance(value, dict) or not value:
        return None
    if any(isinstance(value[name], str) for name in (*matching_names(value, fields[0]), *common_names(value))):
        return None
    columns, lists = list(value.values()), [item for item in value.values() if isinstance(item, list) and item]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [
            dict(zip(value["columns"], row, strict=False)) if isinstance(row, list) else row for row in value["data"]
        ]
    if all(isinstance(column, dict) for column in columns):
        if all(name.isdecimal() for name in value):
            return columns
        if all(column.keys() == columns[0].keys() for column in columns):
            return [{name: column[row] for name, column in value.items()} for row in columns[0]]
    if any(isinstance(items[0], dict) for items in lists):
        return lists[0] if len(lists) == 1 and not conversation_fields(value) else None
    if len(lists) == len(columns) and len(set(map(len, lists))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return None

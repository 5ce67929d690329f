"""The base class of tasks whose inputs have true trees, which their brackets give."""

import re
from collections.abc import Mapping
from typing import ClassVar

from tarry.data.tasks.task import Task
from tarry.errors import TarryError
from tarry.structure.trees import Spans


class TreeTask(Task):
    """A prompt is one sequence, or two around `separator`, and then a character that asks for the answer."""

    separator: ClassVar[str | None] = None
    opening: ClassVar[str]  # the characters that open a bracket
    closing: ClassVar[str]
    atoms: ClassVar[str]  # the other characters of a sequence
    spelling: ClassVar[Mapping[str, str]]  # the published tokens that are longer than our characters

    @classmethod
    def sequences(cls, prompt: str) -> list[str]:
        return prompt[:-1].split(cls.separator)

    @classmethod
    def spans(cls, text: str) -> Spans:
        """Within a bracket, each item joins all before it."""
        spans, starts = Spans(), list[int]()
        for index, character in enumerate(text):
            if character in cls.opening:
                starts.append(index)
                continue
            if character in cls.closing:
                spans.add((starts.pop(), index + 1))
            if starts:
                spans.add((starts[-1], index + 1))
        return spans

    @classmethod
    def read(cls, line: str) -> tuple[list[str], list[str]]:
        """Returns the tokens of a sequence as a user wrote them, and their characters."""
        tokens = re.findall("|".join([*map(re.escape, cls.spelling), r"\S"]), line)
        characters, known = [cls.spelling.get(token, token) for token in tokens], cls.opening + cls.closing + cls.atoms
        if unknown := [character for character in characters if character not in known]:
            choices = " ".join([*cls.spelling, *(x for x in known if x not in cls.spelling.values())])
            raise TarryError(f"task:{cls.name} has no token {unknown[0]!r}; write one sequence of {choices}")
        return tokens, characters

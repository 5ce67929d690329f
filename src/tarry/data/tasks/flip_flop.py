"""The flip-flop task (as used in arXiv 2505.16381). The level is the number of instructions.

Each is a letter and a bit: write it, ignore it, or read the last one written. In `w1i0r1`, the target at r is 1.
"""

from random import Random
from typing import ClassVar

from pydantic import Field

from tarry.data.tasks.task import UNSCORED, Example, Levels, Marking, Task


class FlipFlop(Task):
    name: ClassVar[str] = "flip-flop"
    marking: ClassVar[Marking] = "each"

    levels: Levels = (32,)
    ignore: float = Field(default=0.8, ge=0, le=1)
    """The probability of an ignore instruction. Write and read share the rest equally."""

    def attempt(self, random: Random, level: int) -> Example | None:
        if level < 2:
            return None
        write = read = (1 - self.ignore) / 2
        text = targets = written = ""
        for letter in ["w", *random.choices("iwr", (self.ignore, write, read), k=level - 2), "r"]:
            bit = written if letter == "r" else random.choice("01")
            written = bit if letter == "w" else written
            text, targets = text + letter + bit, targets + (bit if letter == "r" else UNSCORED) + UNSCORED
        return Example(text, targets, answer_length=None)

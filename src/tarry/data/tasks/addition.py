"""Adding many numbers without intermediate steps (Saunshi et al., arXiv 2502.17416). The level is their count.

`007+512+090=` has the answer `609.`
"""

from random import Random
from typing import ClassVar

from pydantic import Field

from tarry.data.tasks.task import Example, Levels, Task


class Addition(Task):
    name: ClassVar[str] = "addition"

    levels: Levels = (2, 4, 8)
    digits: int = Field(default=3, ge=1, le=100)
    """The digits of each number, which is padded with zeros."""

    def attempt(self, random: Random, level: int) -> Example:
        numbers = [random.randrange(10**self.digits) for _ in range(level)]
        return Example.of("+".join(f"{number:0{self.digits}}" for number in numbers) + "=", f"{sum(numbers)}.")

"""What a forward pass returns."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.cost import Call

LogitsMode = Literal["all", "last", "none"]
HEAD_RUNS: dict[str, int | None] = {"all": None, "last": 1, "none": 0}  # the tokens of a row that get logits


def check_logits_mode(logits: str) -> None:
    if not isinstance(logits, str) or logits not in HEAD_RUNS:
        raise TarryError(f"logits cannot be {logits!r}; choose all, last or none")


@dataclass(frozen=True, eq=False)
class Output(Call):
    logits: Tensor | None  # [batch, time, vocabulary], zero at padding; time is 1 for logits="last"
    hidden: Tensor  # [batch, time, width], after the final norm; zero at padding

    @property
    def auxiliary_loss(self) -> Tensor:
        """Add this to the language-model loss when training."""
        return self.trace.auxiliary_loss()

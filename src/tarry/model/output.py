"""What a forward pass returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.trace import Cost, Trace

LogitsMode = Literal["all", "last", "none"]


def check_logits_mode(logits: str) -> None:
    if logits not in get_args(LogitsMode):
        raise TarryError(f"logits cannot be {logits!r}; choose all, last or none")


@dataclass(frozen=True, eq=False)
class Output:
    logits: Tensor | None  # [batch, time, vocabulary], zero at padding; time is 1 for logits="last"
    hidden: Tensor  # [batch, time, width], after the final norm; zero at padding
    trace: Trace
    path: str  # "native" or "pytorch"
    fixed_cost: Cost  # the part of the cost that routing does not change
    row_tokens: Tensor | None = None  # [batch]: the number of tokens in each row, if the input had padding
    last_only: bool = False  # whether the head ran once for each row, and not for each token
    row_previews: Sequence[bool] = ()  # whether each row's logits were previewed, if any row's were

    @property
    def cost(self) -> Cost:
        """The realised cost of this call's tokens."""
        return self.fixed_cost + Cost(**self.trace.totals())

    @property
    def row_costs(self) -> list[Cost]:
        """The realised cost of each row. They add up to `cost`."""
        return costs_by_row(self.trace, self.fixed_cost, *self.row_counts(), self.row_previews)

    def row_counts(self) -> tuple[list[int], list[int]]:
        """The number of tokens in each row, and the number that the head ran for."""
        rows, time, _ = self.hidden.shape
        counts = [time] * rows if self.row_tokens is None else self.row_tokens.tolist()
        return counts, [1] * rows if self.last_only else counts

    @property
    def auxiliary_loss(self) -> Tensor:
        """Add this to the language-model loss when training."""
        return self.trace.auxiliary_loss()


def costs_by_row(
    trace: Trace, fixed: Cost, counts: list[int], scored: list[int], previews: Sequence[bool]
) -> list[Cost]:
    previewed = [count * previews[row] if previews else 0 for row, count in enumerate(scored)]

    def shares(total: int, parts: list[int]) -> list[int]:
        each = total // max(1, sum(parts))
        return [each * part for part in parts]

    return [
        Cost(
            count,
            head_macs=head,
            full_macs=full,
            skipped_head_halves=halves,
            bytes_per_weight=fixed.bytes_per_weight,
            **totals,
        )
        for count, head, full, halves, totals in zip(
            counts,
            shares(fixed.head_macs, scored),
            shares(fixed.full_macs, counts),
            shares(fixed.skipped_head_halves, previewed),
            trace.row_totals(),
            strict=True,
        )
    ]

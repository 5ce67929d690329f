"""What a forward pass returns."""

from dataclasses import dataclass

from torch import Tensor

from tarry.model.core.trace import Cost, Trace


@dataclass(frozen=True, eq=False)
class Output:
    logits: Tensor | None  # [batch, time, vocabulary], zero at padding; time is 1 for logits="last"
    hidden: Tensor  # [batch, time, width], after the final norm; zero at padding
    trace: Trace
    path: str  # "native" or "pytorch"
    fixed_cost: Cost  # the part of the cost that routing does not change
    row_tokens: Tensor | None = None  # [batch]: the number of tokens in each row, if the input had padding
    last_only: bool = False  # whether the head ran once for each row, and not for each token

    @property
    def cost(self) -> Cost:
        """The realised cost of this call's tokens."""
        return self.fixed_cost + Cost(**self.trace.totals())

    @property
    def row_costs(self) -> list[Cost]:
        """The realised cost of each row. They add up to `cost`."""
        (rows, time, _), fixed = self.hidden.shape, self.fixed_cost
        counts = [time] * rows if self.row_tokens is None else self.row_tokens.tolist()
        head_macs, full_macs = (total // max(1, fixed.tokens) for total in (fixed.head_macs, fixed.full_macs))
        return [
            Cost(
                tokens=count,
                head_macs=fixed.head_macs // rows if self.last_only else count * head_macs,
                full_macs=count * full_macs,
                **totals,
            )
            for count, totals in zip(counts, self.trace.row_totals(), strict=True)
        ]

    @property
    def auxiliary_loss(self) -> Tensor:
        """Add this to the language-model loss when training."""
        return self.trace.auxiliary_loss()

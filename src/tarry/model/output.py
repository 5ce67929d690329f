"""What a forward pass returns."""

from dataclasses import dataclass

from torch import Tensor

from tarry.model.core.trace import Cost, Trace


@dataclass(frozen=True, eq=False)
class Output:
    logits: Tensor | None  # [batch, time, vocabulary]; time is 1 for logits="last"; zero at padding
    hidden: Tensor  # [batch, time, width], after the final norm; zero at padding
    trace: Trace
    path: str  # "native" or "pytorch"
    fixed_cost: Cost  # the part of the cost that routing does not change

    @property
    def cost(self) -> Cost:
        """Of this call's tokens, as realised."""
        return self.fixed_cost + Cost(**self.trace.totals())

    @property
    def auxiliary_loss(self) -> Tensor:
        """Add this to the language-model loss when training."""
        return self.trace.auxiliary_loss()

"""A small model in a state where the contract's clauses can fail."""

from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import build
from tarry.model.core.trace import Trace
from tarry.model.decoder import calibrate
from tarry.model.output import Output

SHAPE: dict[str, Any] = {"vocab_size": 61, "width": 40, "layers": 4, "heads": 4, "kv_heads": 2, "ffn_width": 100}
ROWS, TIME = 3, 32


class Subject:
    """Perturbed weights, and a budget at which some tokens run and some do not.

    At their initial weights blocks do so little, and at budget 1 routers decide so little, that wrong code passes.
    """

    def __init__(self, method: str, **settings: Any) -> None:
        self.model = build(method, **(SHAPE | settings)).eval()
        self.random = torch.Generator().manual_seed(0)
        self.model.after_step(110, 200)  # schedules leave their first values
        with torch.no_grad():
            for weight in self.model.parameters():
                weight.add_(torch.randn(weight.shape, generator=self.random), alpha=0.12)
        # No id twice in a row: at layer 0 their scores would tie, and rounding would settle the teacher's choice.
        self.ids = torch.rand(ROWS, self.model.config.shape.vocab_size, generator=self.random).argsort()[:, :TIME]
        calibrate(self.model, self.random_ids(8, TIME))
        lowest, highest = self.model.budget_range
        self.budget = (lowest + highest) / 2
        self.routes = lowest < highest
        self.require_a_mixture(self.run(self.ids).trace)

    def random_ids(self, rows: int, time: int) -> Tensor:
        return torch.randint(self.model.config.shape.vocab_size, (rows, time), generator=self.random)

    @torch.no_grad()
    def run(self, ids: Tensor, mask: Tensor | None = None, **options: Any) -> Output:
        return self.model(ids, mask, budget=self.budget, **options)

    def logits(self, ids: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        logits = self.run(ids, mask, **options).logits
        assert logits is not None
        return logits

    def require_a_mixture(self, trace: Trace) -> None:
        rates = [float(signal.values.float().mean()) for signal in trace.signals if signal.name == "selected"]
        mixed = any(0.05 < rate < 0.95 for rate in rates)
        assert mixed or not self.routes, f"no router both runs and skips tokens (rates {rates}), so nothing is tested"

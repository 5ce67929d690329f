"""Tokens on their way through the decoder, and the one way to run a step on some of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.model.core.layout import Layout, gather, scatter


@dataclass(frozen=True, eq=False)
class Tokens:
    hidden: Tensor  # [tokens, width]
    layout: Layout
    state: Mapping[str, Tensor]  # whatever else travels with a token, each [tokens, ...]

    def with_hidden(self, hidden: Tensor) -> Tokens:
        return Tokens(hidden, self.layout, self.state)

    def with_state(self, **entries: Tensor) -> Tokens:
        return Tokens(self.hidden, self.layout, {**self.state, **entries})

    def run_on(self, chosen: Layout, step: Callable[[Tokens], Tokens], weight: Tensor | None = None) -> Tokens:
        """Select, run, merge: `step` sees the chosen tokens alone, and the others pass unchanged.

        `weight` [tokens] scales the update that the step makes. It may change the tokens' state but not
        add to it, or what exists afterwards would depend on whether any token was chosen.
        """
        if chosen.size == 0:
            return self
        before = Tokens(
            gather(self.hidden, chosen), chosen, {name: gather(x, chosen) for name, x in self.state.items()}
        )
        after = step(before)
        hidden = after.hidden
        if weight is not None:
            hidden = torch.lerp(before.hidden, hidden, gather(weight, chosen).unsqueeze(-1).to(hidden.dtype))
        state = {
            name: values if after.state[name] is before.state[name] else scatter(values, chosen, after.state[name])
            for name, values in self.state.items()
        }
        return Tokens(scatter(self.hidden, chosen, hidden), self.layout, state)

"""What the trainer, the run folder and the saved format ask of a model. A decoder and a plain module both offer it.

The loss of a batch comes with the data, as a `spec.objectives.Objective`.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self

import torch
from torch import nn

from tarry.formats.matrix import Matrix
from tarry.model.core.part import ParameterGroup
from tarry.model.core.trace import Measure


class Trainable(Protocol):
    activation_checkpointing: bool

    @property
    def config(self) -> Any:
        """It has a `method`, a `shape` with a `width`, its settings' `values()`, and what is `stored()` of it."""

    @property
    def device(self) -> torch.device: ...

    @property
    def head(self) -> nn.Module: ...

    @property
    def weight_format(self) -> type[Matrix]: ...

    def embeddings(self) -> list[nn.Module]:
        """Muon leaves these and the head to AdamW."""

    def parameter_groups(self) -> list[ParameterGroup]:
        """Parameters that are in no group are the backbone. Of two groups with one parameter, the later counts."""

    def after_step(self, done: int, total: int, measures: Iterable[Measure] = ()) -> None: ...

    # The rest comes with `nn.Module`.
    def modules(self) -> Iterator[nn.Module]: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Any]: ...
    def train(self, mode: bool = True) -> Self: ...
    def eval(self) -> Self: ...

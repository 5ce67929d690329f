"""What every piece of a method can offer to the trainer."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from tarry.model.core.shape import Shape
from tarry.settings import Settings


class ParameterGroup(NamedTuple):
    """Parameters that AdamW trains at a rate of their own. Groups with one name are joined."""

    name: str
    parameters: list[nn.Parameter]
    learning_rate: float | None  # None: the default for parts that start untrained


class Part(nn.Module):
    fits_to_text = False  # whether, when added to a pretrained model, it needs a pass with `call.fitting`

    def parameter_groups(self) -> list[ParameterGroup]:
        """Parameters in no group are trained as backbone."""
        return []

    def start_neutral(self) -> None:
        """It has just been added to a trained model."""

    def after_step(self, done: int, total: int) -> None:
        """Advance schedules after `done` of `total` optimiser steps. Keep their state in buffers."""

    def observe(self, done: int, means: dict[str, Tensor]) -> None:
        """Before `after_step`: the step's means of what this part gave to `call.measure`, if it gave anything."""


class MethodPart(Part):
    """The class that a method registers. Its docstring's first line is the method's summary."""

    name: ClassVar[str]
    source: ClassVar[str] = ""
    settings_type: ClassVar[type[Settings]] = Settings
    brings: ClassVar[tuple[str, ...]] = ()  # methods on other axes that are a part of this one
    when_added: ClassVar[dict[str, Any]] = {}  # defaults under which a pretrained model starts as it was

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        """Refuse, with a TarryError, settings that do not fit the shape."""

    @classmethod
    def objection(cls, other: "type[MethodPart]", settings: Settings) -> str | None:
        """Why this method has no sound meaning together with another, which has these settings."""
        return None


class FullPrecision(Part):
    """A part whose tensors stay float32 when the model is cast, because rounding them changes its behaviour."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)

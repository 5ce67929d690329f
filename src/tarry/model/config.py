"""A model's whole description: the backbone's shape, and at most one method on each axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeVar

from tarry.errors import TarryError
from tarry.model.core.part import MethodPart
from tarry.model.core.shape import Shape
from tarry.model.registry import axis_of, find
from tarry.settings import Settings, distribute

P = TypeVar("P", bound=MethodPart)


@dataclass(frozen=True)
class ModelConfig:
    shape: Shape
    settings: Mapping[str, Settings]  # by method name

    @staticmethod
    def sections(method: str) -> dict[str, type[Settings]]:
        """The groups of settings that a name such as `sdt` or `sdt+satformer` takes."""
        by_axis: dict[str, type[MethodPart]] = {}
        named = [find(name.strip()) for name in method.split("+")]
        brought = {find(name): part for part in named for name in part.brings}
        for part in [*named, *(part for part in brought if part not in named)]:
            axis = axis_of(part)
            if axis in by_axis:
                raise TarryError(
                    f"{by_axis[axis].name} and {brought.get(part, part).name} cannot be combined: "
                    f"both set the {axis}; choose one"
                )
            by_axis[axis] = part
        return {"model": Shape} | {part.name: part.settings_type for part in by_axis.values()}

    @staticmethod
    def parse(method: str, *layers: Mapping[str, Any]) -> ModelConfig:
        """From loose settings, of which later layers override earlier ones."""
        sections = ModelConfig.sections(method)
        values: dict[str, dict[str, Any]] = {name: {} for name in sections}
        for layer in layers:
            for name, given in distribute(layer, sections).items():
                values[name] |= given
        shape = Shape.parse(values.pop("model"))
        settings = {name: sections[name].parse(given) for name, given in values.items()}
        for name, chosen in settings.items():
            find(name).check(shape, chosen)
        for own, other in permutations(settings, 2):
            if reason := find(own).objection(find(other), settings[other]):
                raise TarryError(f"{own} and {other} cannot be combined: {reason}; choose one")
        return ModelConfig(shape, settings)

    @property
    def method(self) -> str:
        brought = {other for name in self.settings for other in find(name).brings}
        return "+".join(name for name in self.settings if name not in brought)

    def values(self) -> dict[str, Any]:
        """Every setting, by section, in the form that `parse` reads."""
        sections = {"model": self.shape, **self.settings}
        return {name: section.model_dump(mode="json") for name, section in sections.items()}

    def part(self, axis: type[P], default: type[P]) -> tuple[type[P], Settings]:
        """The class chosen on an axis, with its settings."""
        for name, settings in self.settings.items():
            if issubclass(method := find(name), axis):
                return method, settings
        return default, Settings()

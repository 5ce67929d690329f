"""A model's whole description: the backbone's shape, and the methods on each axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeVar

from tarry.errors import TarryError
from tarry.model.core.block import MethodPart, Mixer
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
        chosen: list[type[MethodPart]] = []
        named = [find(name.strip()) for name in method.split("+")]
        brought = {find(name): part for part in named for name in part.includes}
        for part in [*named, *(part for part in brought if part not in named)]:
            axis = axis_of(part)
            # Mixers that can be chosen for each layer may share a model.
            if axis in by_axis and (part in chosen or not all(map(_is_by_layer, (part, by_axis[axis])))):
                raise TarryError(
                    f"{by_axis[axis].name} and {brought.get(part, part).name} cannot be combined: "
                    f"both set the {axis}; choose one"
                )
            by_axis[axis] = part
            chosen.append(part)
        return {"model": Shape} | {part.name: part.settings_type for part in chosen}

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
            if reason := find(own).conflict(find(other), settings[other]):
                raise TarryError(f"{own} and {other} cannot be combined: {reason}; choose one")
        config = ModelConfig(shape, settings)
        config.mixers()  # refuses two in one layer
        return config

    @property
    def method(self) -> str:
        brought = {other for name in self.settings for other in find(name).includes}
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

    def mixers(self) -> dict[int, tuple[type[Mixer], Settings]]:
        """For each layer that does not keep softmax attention."""
        placed: dict[int, tuple[type[Mixer], Settings]] = {}
        for name, settings in self.settings.items():
            if issubclass(mixer := find(name), Mixer):
                for layer in mixer.layers(self.shape, settings):
                    if placed.setdefault(layer, (mixer, settings))[0] is not mixer:
                        raise TarryError(
                            f"{placed[layer][0].name} and {name} both set the mixer of layer {layer}; "
                            f"give each its own, as in {name}.mixer_layers=[{layer}]"
                        )
        return placed


def _is_by_layer(part: type[MethodPart]) -> bool:
    return "mixer_layers" in part.settings_type.model_fields

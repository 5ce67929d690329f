"""A model's whole description: the backbone's shape, and the methods on each axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeVar

from tarry.errors import TarryError
from tarry.model.core.block import FeedForward, Mixer, Pathway
from tarry.model.core.part import MethodPart
from tarry.model.core.shape import Shape
from tarry.model.depth.base import Dense, Depth
from tarry.model.feedforward.swiglu import SwiGLU
from tarry.model.mixers.softmax import SoftmaxAttention
from tarry.model.registry import axis_of, find
from tarry.settings import Settings, Unused, in_section, merge_into_sections, unused_if

ROPE = tuple(name for name in Shape.model_fields if name.startswith("rope_"))

P = TypeVar("P", bound=MethodPart)


@dataclass(frozen=True)
class ModelConfig:
    shape: Shape
    settings: Mapping[str, Settings]  # by method name

    @staticmethod
    def sections(method: str) -> dict[str, type[Settings]]:
        """The groups of settings that a name such as `sdt` or `sdt+satformer` takes."""
        by_axis: dict[str, type[MethodPart]] = {}
        parts: list[type[MethodPart]] = []
        named = [find(name.strip()) for name in method.split("+")]
        included = {find(name): part for part in named for name in part.includes}
        for part in [*named, *(part for part in included if part not in named)]:
            axis = axis_of(part)
            # Mixers that can be chosen for each layer may share a model.
            if axis in by_axis and (part in parts or not all(map(_is_per_layer, (part, by_axis[axis])))):
                raise TarryError(
                    f"{by_axis[axis].name} and {included.get(part, part).name} cannot be combined: "
                    f"both set the {axis}; choose one"
                )
            by_axis[axis] = part
            parts.append(part)
        return {"model": Shape} | {part.name: part.settings_type for part in parts}

    @staticmethod
    def parse(method: str, *sources: Mapping[str, Any]) -> ModelConfig:
        """Builds a config from mappings of settings, in which later mappings override earlier ones."""
        sections = ModelConfig.sections(method)
        values = merge_into_sections(sources, sections)
        shape = Shape.parse(values.pop("model"))
        settings = {name: sections[name].parse(given) for name, given in values.items()}
        for name, method_settings in settings.items():
            find(name).check(shape, method_settings)
            if (unlike := shape.unlike_layers()) and not find(name).takes_unlike_layers:
                raise TarryError(f"{name} needs layers that are alike, and this model has {unlike[0]}; leave it out")
        for name, other in permutations(settings, 2):
            if reason := find(name).conflict(find(other), settings[other]):
                raise TarryError(f"{name} and {other} cannot be combined: {reason}; choose one")
        config = ModelConfig(shape, settings)
        pathway = config.part(Pathway, Pathway)[0]
        for mixer, mixer_settings in config.mixers().values():  # This also refuses two mixers in one layer.
            if mixer.has_own_values(mixer_settings) and pathway.mix_values is not Pathway.mix_values:
                raise TarryError(
                    f"{pathway.name} and {mixer.name} cannot be combined: its values have another size; choose one"
                )
        return config

    @property
    def method(self) -> str:
        return method_name(self.settings)

    @property
    def by_section(self) -> dict[str, Settings]:
        return {"model": self.shape, **self.settings}

    def values(self) -> dict[str, Any]:
        """Every setting, by section, in the form that `parse` reads."""
        return {name: section.model_dump(mode="json") for name, section in self.by_section.items()}

    def stored(self) -> dict[str, Any]:
        """Its entries in config.json."""
        return {"settings": self.values()}

    def changed(self, settings: Mapping[str, Any]) -> ModelConfig:
        return ModelConfig.parse(self.method, self.values(), settings)

    def calibrated_values(self) -> dict[str, Any]:
        """The `values` that thresholds depend on."""
        values = self.values()
        del values["model"]["kv_cache"]
        for name in self.settings:
            for setting in getattr(find(name), "settings_apart_from_thresholds", ()):
                del values[name][setting]
        return values

    def part(self, axis: type[P], default: type[P]) -> tuple[type[P], Settings]:
        """The class chosen on an axis, with its settings."""
        for name, settings in self.settings.items():
            if issubclass(method := find(name), axis):
                return method, settings
        return default, Settings()

    def mixers(self) -> dict[int, tuple[type[Mixer], Settings]]:
        """The mixer and its settings, for each layer that does not have softmax attention."""
        by_layer: dict[int, tuple[type[Mixer], Settings]] = {}
        for name, settings in self.settings.items():
            if issubclass(mixer := find(name), Mixer):
                for layer in mixer.layers(self.shape, settings):
                    if by_layer.setdefault(layer, (mixer, settings))[0] is not mixer:
                        raise TarryError(
                            f"{by_layer[layer][0].name} and {name} both set the mixer of layer {layer}; "
                            f"give each its own, as in {name}.mixer_layers=[{layer}]"
                        )
        return by_layer

    def unused(self) -> Unused:
        """The settings that have no effect on this model, by their full names."""
        shape, (depth, depth_settings) = self.shape, self.part(Depth, Dense)
        stack, mixers = depth.stack(shape, depth_settings), self.mixers()
        by_layer = [mixers.get(layer, (SoftmaxAttention, Settings())) for layer in range(stack.layers)]
        first, *others = (mixer.ignored_in_shape(shape, settings) for mixer, settings in by_layer)
        in_mixers = {name: because for name, because in first.items() if all(name in other for other in others)}
        in_positions = _in_positions(shape, [mixer.rotates for mixer, _ in by_layer])
        ffn, ffn_settings = self.part(FeedForward, SwiGLU)
        in_ffn = ffn.ignored_in_shape(shape, ffn_settings)

        in_shape = shape.unused() | in_mixers | in_positions | ({} if depth.copies_feed_forward else in_ffn)
        unused = in_section("model", in_shape)
        for name, settings in self.settings.items():
            method = find(name)
            unused |= in_section(name, method.unused_settings(shape, settings, stack))
            if issubclass(method, Pathway) and "ffn_width" in in_ffn:
                unused |= in_section(name, dict.fromkeys(method.ffn_width_settings, in_ffn["ffn_width"]))
        return unused


def method_name(sections: Iterable[str]) -> str:
    """The name of the method with these sections of settings. It leaves out the methods that others include."""
    names = [name for name in sections if name != "model"]
    included = {other for name in names for other in find(name).includes}
    return "+".join(name for name in names if name not in included)


def _in_positions(shape: Shape, can_rotate: list[bool]) -> Unused:
    """`can_rotate` says for each block whether its mixer has rotary positions."""
    rotary = {layer for layer, rotates in enumerate(can_rotate) if rotates}
    rotating = rotary - set(shape.nope_layers)
    windowed = {layer for layer, window in enumerate(shape.windows[: len(can_rotate)]) if window}
    has_own_base = shape.window_rope_theta is not None
    return (
        unused_if(not windowed, "windows", because="unless it gives one of the model's blocks a window")
        | unused_if(rotary == rotating, "nope_layers", because="unless it lists a block that has rotary positions")
        | unused_if(not rotating & windowed, "window_rope_theta", because="unless a rotary layer has a window")
        | unused_if(has_own_base and rotating <= windowed, *ROPE, because="when window_rope_theta serves every layer")
        | unused_if(not rotating, *ROPE, because="when no layer has rotary positions")
    )


def _is_per_layer(part: type[MethodPart]) -> bool:
    return "mixer_layers" in part.settings_type.model_fields

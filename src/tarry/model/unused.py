"""Finds the settings that have no effect on a model.

A config may hold any value in such a setting, as stored models and other libraries' checkpoints do. It is refused only
where a user gives it.
"""

from collections.abc import Mapping
from typing import Any

from tarry.model.config import ModelConfig
from tarry.model.core.block import FeedForward, Pathway
from tarry.model.core.shape import Shape
from tarry.model.depth.base import Dense, Depth
from tarry.model.feedforward.swiglu import SwiGLU
from tarry.model.mixers.softmax import SoftmaxAttention
from tarry.model.plain.network import PlainConfig
from tarry.model.registry import find
from tarry.settings import Settings, Unused, in_section, refuse_unused, unused_if

ROPE = ("rope_theta", "rope_scaling", "rope_factor", "rope_ramp", "rope_divisors", "rope_amplitude")

Config = ModelConfig | PlainConfig


def refuse_unused_in_model(config: Config, given: Mapping[str, Any], base: Config | None = None) -> None:
    """`base` is the config of the model whose tensors this one takes."""
    sections = {name: type(section) for name, section in sections_of(config).items()}
    refuse_unused(given, sections, unused_in_model(config, base))


def sections_of(config: Config) -> dict[str, Settings]:
    settings = config.settings if isinstance(config, ModelConfig) else {config.method: config.settings}
    return {"model": config.shape, **settings}


def unused_in_model(config: Config, base: Config | None = None) -> Unused:
    """The names are full ones, such as `model.rope_theta`."""
    unused = _in_decoder(config) if isinstance(config, ModelConfig) else _in_network(config)
    if base is None:
        return unused
    sections = sections_of(config)
    for section, stored in sections_of(base).items():
        if section in sections:
            fixed = dict.fromkeys(stored.initial_values(), "on a model that already has the tensors that it starts")
            unused |= in_section(section, fixed)
            for name, value in stored:  # Repeating a value of the base asks for no change.
                if getattr(sections[section], name) == value:
                    unused.pop(f"{section}.{name}", None)
    return unused


def _in_network(config: PlainConfig) -> Unused:
    context = unused_if(config.is_classifier, "model.context", because="on a classifier, which reads whole examples")
    return context | in_section(config.method, config.settings.unused() | config.network.unused_on_data(config))


def _in_decoder(config: ModelConfig) -> Unused:
    shape, (depth, depth_settings) = config.shape, config.part(Depth, Dense)
    stack, mixers = depth.stack(shape, depth_settings), config.mixers()
    by_layer = [mixers.get(layer, (SoftmaxAttention, Settings())) for layer in range(stack.layers)]
    first, *others = (mixer.ignored_in_shape(shape, settings) for mixer, settings in by_layer)
    in_mixers = {name: because for name, because in first.items() if all(name in other for other in others)}
    in_positions = _in_positions(shape, [mixer.rotates for mixer, _ in by_layer])
    ffn, ffn_settings = config.part(FeedForward, SwiGLU)
    in_ffn = ffn.ignored_in_shape(shape, ffn_settings)

    in_shape = shape.unused() | in_mixers | in_positions | ({} if depth.copies_feed_forward else in_ffn)
    unused = in_section("model", in_shape)
    for name, settings in config.settings.items():
        method = find(name)
        unused |= in_section(name, method.unused_settings(shape, settings, stack))
        if issubclass(method, Pathway) and "ffn_width" in in_ffn:
            unused |= in_section(name, dict.fromkeys(method.ffn_width_settings, in_ffn["ffn_width"]))
    return unused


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

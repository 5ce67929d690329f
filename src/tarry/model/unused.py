"""Finds the settings that have no effect on a model.

A config may hold any value in such a setting, as stored models and other libraries' checkpoints do. It is refused only
where a user gives it.
"""

from collections.abc import Mapping
from typing import Any

from tarry.model.config import ModelConfig
from tarry.model.plain.network import PlainConfig
from tarry.settings import Unused, in_section, refuse_unused

Config = ModelConfig | PlainConfig


def refuse_unused_in_model(config: Config, given: Mapping[str, Any], base: Config | None = None) -> None:
    """`base` is the config of the model whose tensors this one takes."""
    sections = {name: type(section) for name, section in config.by_section.items()}
    refuse_unused(given, sections, unused_in_model(config, base))


def unused_in_model(config: Config, base: Config | None = None) -> Unused:
    """The names are full ones, such as `model.rope_theta`."""
    unused = config.unused()
    if base is None:
        return unused
    sections = config.by_section
    for section, stored in base.by_section.items():
        if section in sections:
            fixed = dict.fromkeys(stored.initial_values(), "on a model that already has the tensors that it starts")
            unused |= in_section(section, fixed)
            for name, value in stored:  # Repeating a value of the base asks for no change.
                if getattr(sections[section], name) == value:
                    unused.pop(f"{section}.{name}", None)
    return unused

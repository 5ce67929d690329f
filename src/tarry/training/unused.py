"""Finds the settings that have no effect on a run, given its model, its length and its data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tarry.checkpoint.model import AnyConfig
from tarry.data.sources import TextSource
from tarry.data.tasks.trees import TreeTask
from tarry.data.unused import unused_in_reading
from tarry.model.config import ModelConfig
from tarry.model.plain.network import Inputs, PlainConfig
from tarry.model.registry import find
from tarry.model.unused import unused_in_model
from tarry.settings import Unused, in_section, refuse_unused
from tarry.training.folder import RunFolder
from tarry.training.settings import StepSettings
from tarry.training.setup import Source, settings_sections


def has_begun(out: Path) -> bool:
    """A run that has begun resumes with the command that began it, so none of its settings is refused as unused."""
    return bool(RunFolder(out).record)


def refuse_unused_in_run(
    given: Mapping[str, Any], config: AnyConfig, settings: StepSettings, source: Source, base: AnyConfig | None
) -> None:
    refuse_unused(given, settings_sections(config.method), unused_in_run(config, settings, source, base=base))


def unused_in_run(config: AnyConfig, settings: StepSettings, *sources: Source, base: AnyConfig | None = None) -> Unused:
    """The first source is the training data. With none, the result has what is unused on any data."""
    unused = in_section("train", settings.unused())
    if texts := [source for source in sources if isinstance(source, TextSource)]:
        unused |= unused_in_reading(*texts)
    if isinstance(config, ModelConfig):
        for name, method_settings in config.settings.items():
            unused |= in_section(name, find(name).unused_in_run(method_settings, settings.steps))
        return unused | unused_in_model(config, base)
    if not sources:
        return unused | in_section(config.method, config.settings.unused())
    return unused | unused_in_model(config if base else _on_data(config, sources[0]), base)


def _on_data(config: PlainConfig, source: Source) -> PlainConfig:
    """A new model's config is provisional until it has a tokenizer, on which nothing here depends."""
    if isinstance(source, TreeTask):
        return replace(config, inputs=Inputs(task=source.name, has_trees=True))
    return replace(config, inputs=Inputs(has_trees=isinstance(source, TextSource) and source.has_constituents))

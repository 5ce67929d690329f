"""Finds the spec of any method, and builds or describes the method by it."""

from collections.abc import Mapping
from typing import Any

from tarry.checkpoint.model import AnyConfig, AnyModel, untrained, vocab_size_of
from tarry.checkpoint.networks import NETWORKS
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.model.plain.network import PlainConfig
from tarry.model.registry import methods
from tarry.model.unused import refuse_unused_in_model
from tarry.spec.base import ModelSpec
from tarry.spec.decoder import DecoderSpec
from tarry.spec.plain import PlainSpec


def find_spec(method: str) -> ModelSpec[Any, Any]:
    """A user's own method keeps its name, even if a network has it too."""
    return PlainSpec(NETWORKS[method]) if method in NETWORKS and method not in methods() else DecoderSpec(method)


def spec_of(config: AnyConfig) -> ModelSpec[Any, Any]:
    return PlainSpec(config.network) if isinstance(config, PlainConfig) else DecoderSpec(config.method)


def build(
    method: str = "dense", *, size: str = "tiny", seed: int = 0, tokenizer: Tokenizer | None = None, **settings: Any
) -> AnyModel:
    """An untrained model. `settings` are the shape's (`vocab_size`, `width`, ...) and the method's own."""
    config = new_config(method, size, tokenizer, settings)
    refuse_unused_in_model(config, settings)
    return untrained(config, tokenizer, seed)


def new_config(method: str, size: str, tokenizer: Tokenizer | None, *settings: Mapping[str, Any]) -> AnyConfig:
    """The config of a model that is built outside a run."""
    spec, vocabulary = find_spec(method), {} if tokenizer is None else {"model.vocab_size": vocab_size_of(tokenizer)}
    names = {name for section in spec.sections().values() for name in section.model_fields}
    defaults = {name: x for name, x in spec.run_defaults(size, bool(spec.default_data)).items() if name in names}
    return spec.new_config(size, tokenizer, defaults, vocabulary, *settings)


def describe(name: str) -> dict[str, Any]:
    """A method's axis, summary, source and settings."""
    method, axis, defaults = find_spec(name).description()
    return {
        "name": name,
        "axis": axis,
        "summary": (method.__doc__ or "").strip().partition("\n")[0],
        "source": method.source,
        "settings": [
            {
                "name": key,
                "default": defaults.get(key, None if field.is_required() else field.default),
                "help": field.description or "",
            }
            for key, field in method.settings_type.model_fields.items()
        ],
    }

"""Looks up any method by name: a plain module, or a part of the decoder."""

from collections.abc import Mapping
from typing import Any

from tarry.errors import TarryError
from tarry.latent.avo import Avo
from tarry.latent.trufl import Trufl
from tarry.model.config import ModelConfig, method_name
from tarry.model.plain.network import Network, PlainConfig
from tarry.model.registry import axis_of, find, methods
from tarry.structure.classifier import Classifier
from tarry.structure.on_lstm import Lstm, OnLstm
from tarry.structure.ordered_memory import OrderedMemory
from tarry.structure.som import Som
from tarry.structure.udgn import Udgn

NETWORKS: dict[str, type[Network]] = {x.name: x for x in (Lstm, OnLstm, OrderedMemory, Som, Udgn, Avo, Trufl)}


def find_network(method: str) -> type[Network] | None:
    """None for a method of the decoder. A user's own method keeps its name, even if a network has it too."""
    return None if method in methods() else NETWORKS.get(method)


def build_network(config: PlainConfig) -> Network:
    return Classifier(config) if config.is_classifier else config.network(config)


def default_settings(network: type[Network], size: str, on_task: bool) -> Mapping[str, Any]:
    """Returns the default settings of a run from scratch, under bare names."""
    if (defaults := network.task_defaults if on_task else network.text_defaults) is None:
        remedy = "give text" if on_task else "use --data task:listops or task:logic"
        reason = (
            "has no likelihood for an answer" if on_task else "is an encoder, which classifies and predicts no text"
        )
        raise TarryError(f"{network.name} {reason}; {remedy}")
    sizes: dict[str, Mapping[str, Any]] = {"tiny": {}}
    sizes |= {"paper": network.paper_defaults} if network.paper_defaults else {}
    if size not in sizes:
        raise TarryError(f"{network.name} has no size {size!r}; choose {' or '.join(sizes)}, or set its width")
    return {**defaults, **sizes[size]}


def canonical_name(method: str) -> str:
    """The name that a model of this method reports."""
    network = find_network(method)
    return network.name if network else method_name(ModelConfig.sections(method))


def all_methods() -> list[str]:
    return list(dict.fromkeys([*methods(), *NETWORKS]))


def describe(name: str) -> dict[str, Any]:
    """A method's axis, summary, source and settings."""
    network = find_network(name)
    method = network or find(name)
    defaults = (network.text_defaults or network.task_defaults or {}) if network else {}
    return {
        "name": name,
        "axis": "plain module" if network else axis_of(find(name)),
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

"""The networks of the plain modules, by name."""

from tarry.latent.avo import Avo
from tarry.latent.trufl import Trufl
from tarry.model.plain.network import Network, PlainConfig
from tarry.model.registry import methods
from tarry.structure.classifier import Classifier
from tarry.structure.on_lstm import Lstm, OnLstm
from tarry.structure.ordered_memory import OrderedMemory
from tarry.structure.som import Som
from tarry.structure.udgn import Udgn

NETWORKS: dict[str, type[Network]] = {x.name: x for x in (Lstm, OnLstm, OrderedMemory, Som, Udgn, Avo, Trufl)}


def build_network(config: PlainConfig) -> Network:
    return Classifier(config) if config.is_classifier else config.network(config)


def all_methods() -> list[str]:
    return list(dict.fromkeys([*methods(), *NETWORKS]))

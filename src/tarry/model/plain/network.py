"""The base class of a paper's network, and the config from which one is built."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from tarry.kernels.formulas import channel_hash
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Settings, Unused, in_section, merge_into_sections, unused_if

# Only a causal loss is a likelihood. A bound is at least that, and a masked loss sees both sides of a token.
LossKind = Literal["causal", "bound", "masked"]


class PlainShape(Settings):
    vocab_size: PositiveInt
    """Rows of the embedding."""
    width: PositiveInt
    """Size of the embeddings. The other sizes follow it, unless they are set."""
    context: PositiveInt
    """Tokens in a training sequence. A trained model reads any number."""


class Inputs(Settings):
    """What the training data decides about a network."""

    task: str | None = None  # the task's name, if it has trees
    separator_id: NonNegativeInt | None = None  # the token between the two sequences of a task's example
    sentence_end_id: NonNegativeInt | None = None
    has_trees: bool = False


@dataclass(frozen=True)
class PlainConfig:
    network: type[Network]
    shape: PlainShape
    settings: Settings
    inputs: Inputs

    @staticmethod
    def sections(network: type[Network]) -> dict[str, type[Settings]]:
        """The sections of settings that a user can set."""
        return {"model": PlainShape, network.name: network.settings_type}

    @staticmethod
    def parse(network: type[Network], inputs: Inputs, *sources: Mapping[str, Any]) -> PlainConfig:
        """Later mappings of settings override earlier ones."""
        sections = PlainConfig.sections(network)
        values = merge_into_sections(sources, sections)
        settings = network.settings_type.parse(values[network.name])
        return PlainConfig(network, PlainShape.parse(values["model"]), settings, inputs)

    @property
    def method(self) -> str:
        return self.network.name

    @property
    def is_classifier(self) -> bool:
        return self.network.is_encoder and self.inputs.task is not None

    @property
    def by_section(self) -> dict[str, Settings]:
        return {"model": self.shape, self.method: self.settings}

    def values(self) -> dict[str, Any]:
        """Every setting, by section, in the form that `parse` reads."""
        return {name: section.model_dump(mode="json") for name, section in self.by_section.items()}

    def stored(self) -> dict[str, Any]:
        """Its entries in config.json."""
        return {"inputs": self.inputs.model_dump(), "settings": self.values()}

    def unused(self) -> Unused:
        """The settings that have no effect on this model, by their full names."""
        context = unused_if(self.is_classifier, "model.context", because="on a classifier, which reads whole examples")
        return context | in_section(self.method, self.settings.unused() | self.network.unused_on_data(self))

    def changed(self, settings: Mapping[str, Any], inputs: Inputs | None = None) -> PlainConfig:
        return PlainConfig.parse(self.network, inputs or self.inputs, self.values(), settings)


class Targets(NamedTuple):
    is_scored: Tensor  # [tokens]
    ids: Tensor  # [scored tokens]
    left_lengths: Tensor | None = None  # [tokens]: the true tree, as `structure.trees.left_lengths` gives it


class Losses(NamedTuple):
    tokens: Tensor  # [scored tokens], in nats
    auxiliary: Mapping[str, tuple[float, Tensor]] = {}  # the weight and the value of each


class Network(nn.Module):
    """The first line of a subclass's docstring is the method's summary."""

    name: ClassVar[str]
    source: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    loss_kind: ClassVar[LossKind] = "causal"
    is_encoder: ClassVar[bool] = False  # whether, on a task that has trees, a classifier reads its last state
    learns_from_trees: ClassVar[bool] = False
    # A run's default settings on text and on a task, or None if the method cannot learn from such data.
    text_defaults: ClassVar[Mapping[str, Any] | None] = None
    task_defaults: ClassVar[Mapping[str, Any] | None] = None
    paper_defaults: ClassVar[Mapping[str, Any] | None] = None  # what `size=paper` changes

    head: nn.Linear  # A classifier's encoder may have none.
    output_width: int  # of an encoder's hidden states
    induces_trees = True  # A parser's baseline may not.

    @classmethod
    def unused_on_data(cls, config: PlainConfig) -> Unused:
        """The settings that have no effect on the data that `config.inputs` describes."""
        return {}

    def __init__(self, config: PlainConfig) -> None:
        super().__init__()
        self.settings: Any = config.settings

    def initial_state(self, rows: int) -> State:
        return ()

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        """Returns hidden states [tokens, size], and the state after them. `keys` [tokens] seed any noise."""
        raise NotImplementedError

    def logits(self, hidden: Tensor, keys: Tensor | None = None) -> Tensor:
        return self.head(hidden)

    def losses(self, tokens: Packed, targets: Targets) -> Losses:
        return Losses(self.cross_entropy(self(tokens, self.initial_state(tokens.shape[0]))[0], targets))

    def cross_entropy(self, hidden: Tensor, targets: Targets) -> Tensor:
        return F.cross_entropy(self.logits(hidden[targets.is_scored]), targets.ids, reduction="none")

    def init_from_data(self, ids: Tensor) -> None:
        """Called before training from scratch, with a sample of the training ids."""

    def macs_per_token(self) -> int:
        """The multiply-adds in linear layers other than the head, if each runs once for a token."""
        layers = [x for name, x in self.named_modules() if not isinstance(x, nn.Embedding) and name != "head"]
        return sum(weight.numel() for x in layers for weight in x.parameters(recurse=False) if weight.ndim == 2)


class ConstituencyParser(Network):
    def split_scores(self, tokens: Packed) -> dict[str, Tensor]:
        """For each read-out, the default first, [tokens]: how strongly a constituent starts at each."""
        raise NotImplementedError

    @staticmethod
    def spans(scores: list[float]) -> set[tuple[int, int]]:
        """The tree of one sentence, from its words' scores."""
        raise NotImplementedError


class DependencyParser(Network):
    def head_probabilities(self, tokens: Packed) -> Tensor:
        """[batch, dependent, head]."""
        raise NotImplementedError


def uniform_noise(keys: Tensor, stream: int, *shape: int) -> Tensor:
    """[len(keys), *shape], strictly between 0 and 1. A token's noise is the same in any batch, and with a cache."""
    count = math.prod(shape)
    bits = channel_hash(keys[:, None], (stream << 24) + torch.arange(count, device=keys.device))
    return (((bits >> 1) + 0.5) / 2**23).view(len(keys), *shape)

"""The model that users hold: a decoder or a plain module, with its tokenizer."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast, overload

import torch

from tarry.checkpoint import format
from tarry.checkpoint.draft_head import check_draft_head
from tarry.checkpoint.networks import build_network
from tarry.checkpoint.tokenizer import Tokenizer, check_same_vocabulary
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.memory import check_memory, limit_allocations
from tarry.migrate.records import without_added
from tarry.model.config import ModelConfig
from tarry.model.core.layers import init_weights
from tarry.model.decoder import Decoder
from tarry.model.draft_head import DraftHead
from tarry.model.plain.module import PlainModule, refuse_plain
from tarry.model.plain.network import PlainConfig
from tarry.model.trainable import Trainable


class _WithTokenizer:
    adapter_base: tuple[Path, ...] = ()  # If an adapter was merged into the model, these are the files of its base.
    drafter: "Model | DraftHead | None" = None  # It guesses this one's tokens

    def __setattr__(self, name: str, value: Any) -> None:
        """A drafter is no submodule, so that it is not trained, moved or counted with the model."""
        if name != "drafter":
            return super().__setattr__(name, value)
        if value is not None:
            refuse_plain(self, "a drafter")
            if isinstance(value, DraftHead):
                check_draft_head(value, cast(Model, self).config.shape.width, self.require_tokenizer(), "the drafter")
            elif isinstance(value, Model) and value is not self:
                check_same_vocabulary(self.require_tokenizer(), value.require_tokenizer(), "the drafter")
            else:
                raise TarryError("a drafter must be another decoder, from tarry.load; give a smaller one")
        vars(self)[name] = value

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """It may have more tokens than the embedding, as Gemma's does. Such a token is refused when it occurs."""
        vocab_size_of(tokenizer)
        self._tokenizer = tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TarryError("this model has no tokenizer.json, so it takes ids and not text; set model.tokenizer")
        return self.tokenizer

    @with_standard_defaults
    def save(self, folder: str | Path) -> None:
        """It may replace a model that was simply saved there, but not a run's result or its own adapter's base."""
        model = cast(Trainable, self)
        with format.claim(folder, self.adapter_base) as claimed:
            format.check_replaceable(claimed, model)
            if self.drafter is not None:
                format.check_drafter_replaceable(claimed, self.drafter)
            format.save(claimed, model, self.tokenizer, drafter=self.drafter)

    def fingerprint(self) -> str:
        """Tells models apart by their config and a sample of every tensor."""
        model = cast(Trainable, self)
        digest = hashlib.sha256(json.dumps(without_added(model.config.values())).encode())
        for tensor in model.state_dict().values():
            sample = tensor.flatten()[:: max(1, tensor.numel() // 1021)]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]


class Model(_WithTokenizer, Decoder):
    why_not_left_to_right = None

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        with limit_allocations(in_total=False):
            super().__init__(config)
        self.tokenizer = tokenizer

    def _draw_weights(self, seed: int) -> None:
        check_memory(
            sum(weight.nbytes for weight in self.parameters()), self.device, "this model", "choose a smaller shape"
        )
        torch.default_generator.manual_seed(seed)  # Seeding again gives every method the same backbone.
        init_weights(self)


class PlainModel(_WithTokenizer, PlainModule):
    def __init__(self, config: PlainConfig, tokenizer: Tokenizer | None = None) -> None:
        with limit_allocations(in_total=True):
            super().__init__(config, build_network(config))
        self.tokenizer = tokenizer

    def _draw_weights(self, seed: int) -> None:
        """A network draws its weights as it is built."""


AnyModel = Model | PlainModel
AnyConfig = ModelConfig | PlainConfig
MODEL_CLASSES: dict[type, Callable[..., AnyModel]] = {ModelConfig: Model, PlainConfig: PlainModel}


def as_decoder(model: AnyModel, purpose: str) -> Model:
    refuse_plain(model, purpose)
    return cast(Model, model)


def vocab_size_of(tokenizer: Tokenizer | None) -> int:
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise TarryError(
            f"a {type(tokenizer).__name__} cannot be the tokenizer; use tarry.Tokenizer.load(folder_or_name)"
        )
    return tokenizer.vocab_size if tokenizer else 0


@overload
def new_model(config: ModelConfig, tokenizer: Tokenizer | None = None) -> Model: ...
@overload
def new_model(config: PlainConfig, tokenizer: Tokenizer | None = None) -> PlainModel: ...
@overload
def new_model(config: AnyConfig, tokenizer: Tokenizer | None = None) -> AnyModel: ...
def new_model(config: AnyConfig, tokenizer: Tokenizer | None = None) -> AnyModel:
    """Its weights are still to be drawn or read. The global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        return MODEL_CLASSES[type(config)](config, tokenizer)


@overload
def untrained(config: ModelConfig, tokenizer: Tokenizer | None, seed: int) -> Model: ...
@overload
def untrained(config: AnyConfig, tokenizer: Tokenizer | None, seed: int) -> AnyModel: ...
def untrained(config: AnyConfig, tokenizer: Tokenizer | None, seed: int) -> AnyModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = MODEL_CLASSES[type(config)](config, tokenizer)
        model._draw_weights(seed)
    return model

"""The model that users hold: a decoder or a plain module, with its tokenizer."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, overload

import torch

from tarry.checkpoint import format
from tarry.checkpoint.networks import build_network, default_settings, find_network
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.memory import check_memory, limit_allocations
from tarry.migrate.records import without_added
from tarry.model.config import ModelConfig
from tarry.model.core.layers import init_weights
from tarry.model.core.shape import size_preset
from tarry.model.decoder import Decoder
from tarry.model.plain.module import PlainModule, refuse_plain
from tarry.model.plain.network import Inputs, PlainConfig
from tarry.model.trainable import Trainable
from tarry.model.unused import refuse_unused_in_model


class _WithTokenizer:
    adapter_base: tuple[Path, ...] = ()  # If an adapter was merged into the model, these are the files of its base.

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """It may have more tokens than the embedding, as Gemma's does. Such a token is refused when it occurs."""
        _vocab_size(tokenizer)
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
            format.save(claimed, model, self.tokenizer)

    def fingerprint(self) -> str:
        """Tells models apart by their config and a sample of every tensor."""
        model = cast(Trainable, self)
        digest = hashlib.sha256(json.dumps(without_added(model.config.values())).encode())
        for tensor in model.state_dict().values():
            sample = tensor.flatten()[:: max(1, tensor.numel() // 1021)]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]


class Model(_WithTokenizer, Decoder):
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        with limit_allocations(in_total=False):
            super().__init__(config)
        self.tokenizer = tokenizer


class PlainModel(_WithTokenizer, PlainModule):
    def __init__(self, config: PlainConfig, tokenizer: Tokenizer | None = None) -> None:
        with limit_allocations(in_total=True):
            super().__init__(config, build_network(config))
        self.tokenizer = tokenizer


AnyModel = Model | PlainModel
AnyConfig = ModelConfig | PlainConfig


def as_decoder(model: AnyModel, purpose: str) -> Model:
    refuse_plain(model, purpose)
    return cast(Model, model)


def _vocab_size(tokenizer: Tokenizer | None) -> int:
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise TarryError(
            f"a {type(tokenizer).__name__} cannot be the tokenizer; use tarry.Tokenizer.load(folder_or_name)"
        )
    return tokenizer.vocab_size if tokenizer else 0


def build(
    method: str = "dense", *, size: str = "tiny", seed: int = 0, tokenizer: Tokenizer | None = None, **settings: Any
) -> AnyModel:
    """An untrained model. `settings` are the shape's (`vocab_size`, `width`, ...) and the method's own."""
    config = new_config(method, size, tokenizer, settings)
    refuse_unused_in_model(config, settings)
    return untrained(config, tokenizer, seed)


def new_config(method: str, size: str, tokenizer: Tokenizer | None, *settings: Mapping[str, Any]) -> AnyConfig:
    vocabulary = {} if tokenizer is None else {"vocab_size": _vocab_size(tokenizer)}
    if (network := find_network(method)) is None:
        return ModelConfig.parse(method, {"model": size_preset(size) | vocabulary}, *settings)
    on_task = network.text_defaults is None
    end_id = tokenizer.line_break_id if tokenizer else None
    inputs = Inputs(task="listops") if on_task else Inputs(sentence_end_id=end_id)
    names = {name for section in PlainConfig.sections(network).values() for name in section.model_fields}
    defaults = {name: value for name, value in default_settings(network, size, on_task).items() if name in names}
    return PlainConfig.parse(network, inputs, defaults | vocabulary, *settings)


@overload
def new_model(config: ModelConfig, tokenizer: Tokenizer | None = None) -> Model: ...
@overload
def new_model(config: AnyConfig, tokenizer: Tokenizer | None = None) -> AnyModel: ...
def new_model(config: AnyConfig, tokenizer: Tokenizer | None = None) -> AnyModel:
    """Its weights are still to be drawn or read. The global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        return Model(config, tokenizer) if isinstance(config, ModelConfig) else PlainModel(config, tokenizer)


@overload
def untrained(config: ModelConfig, tokenizer: Tokenizer | None, seed: int) -> Model: ...
@overload
def untrained(config: AnyConfig, tokenizer: Tokenizer | None, seed: int) -> AnyModel: ...
def untrained(config: AnyConfig, tokenizer: Tokenizer | None, seed: int) -> AnyModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if isinstance(config, PlainConfig):
            return PlainModel(config, tokenizer)
        model = Model(config, tokenizer)
        check_memory(
            sum(weight.nbytes for weight in model.parameters()), model.device, "this model", "choose a smaller shape"
        )
        torch.default_generator.manual_seed(seed)  # Seeding again gives every method the same backbone.
        init_weights(model)
    return model

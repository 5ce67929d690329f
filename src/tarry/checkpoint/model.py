"""The model that users hold: a decoder with its tokenizer."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from tarry.checkpoint import format
from tarry.checkpoint.tensors import distinct_state
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.layers import initialise
from tarry.model.core.shape import size_preset
from tarry.model.core.storage import matrices
from tarry.model.decoder import Decoder
from tarry.model.depth.dense import Dense, Depth


class Model(Decoder):
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config)
        self.tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if _vocab_size(tokenizer) > self.config.shape.vocab_size:
            raise TarryError(
                f"the tokenizer has {_vocab_size(tokenizer)} tokens but vocab_size is {self.config.shape.vocab_size}; "
                "use the tokenizer that the model was made for"
            )
        self._tokenizer = tokenizer

    def save(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        format.check_replaceable(folder, self)
        format.save(folder, self, self.tokenizer)

    def fingerprint(self) -> str:
        """Tells models apart by their config and a sample of every tensor."""
        digest = hashlib.sha256(json.dumps(self.config.values()).encode())
        for tensor in self.state_dict().values():
            sample = tensor.flatten()[:: max(1, tensor.numel() // 1021)]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TarryError("this model has no tokenizer.json, so it takes ids and not text; set model.tokenizer")
        return self.tokenizer


def _vocab_size(tokenizer: Tokenizer | None) -> int:
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise TarryError(
            f"a {type(tokenizer).__name__} cannot be the tokenizer; use tarry.Tokenizer.load(folder_or_name)"
        )
    return tokenizer.vocab_size if tokenizer else 0


def build(
    method: str = "dense", *, size: str = "tiny", seed: int = 0, tokenizer: Tokenizer | None = None, **settings: Any
) -> Model:
    """An untrained model. `settings` are the shape's (`vocab_size`, `width`, ...) and the method's own."""
    vocabulary = {} if tokenizer is None else {"vocab_size": _vocab_size(tokenizer)}
    return untrained(ModelConfig.parse(method, {"model": size_preset(size) | vocabulary}, settings), tokenizer, seed)


def untrained(config: ModelConfig, tokenizer: Tokenizer | None, seed: int) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = Model(config, tokenizer)
        torch.default_generator.manual_seed(seed)  # again, so that one seed gives every method the same backbone
        initialise(model)
    return model


def with_method(base: Model, method: str, settings: Mapping[str, Any], seed: int) -> Model:
    """A model of another method or other settings, which shares every tensor that `base` has for it."""
    inherited = {name: values for name, values in base.config.values().items() if name in ModelConfig.sections(method)}
    config = ModelConfig.parse(method, inherited, settings)
    changed = [name for name, value in config.shape if name != "context" and value != getattr(base.config.shape, name)]
    if changed:
        raise TarryError(f"{changed[0]} is fixed by the pretrained weights; leave it out")

    shared = base.state_dict(keep_vars=True)
    if type(base.depth) is not config.part(Depth, Dense)[0]:
        shared = {name: tensor for name, tensor in shared.items() if not name.startswith("depth.")}
    return sharing(base, config, shared, seed)


def converted(base: Model, method: str, settings: Mapping[str, Any], seed: int) -> Model:
    """`with_method`, for going on from what the base has learned."""
    model = with_method(base, method, settings, seed)
    own = model.blocks.state_dict()
    for name, tensor in base.blocks.state_dict().items():
        if name not in own or own[name].shape != tensor.shape:
            raise TarryError(f"{method} has no place for the pretrained blocks.{name}; train it from scratch")
    return model


def sharing(base: Model, config: ModelConfig, shared: Mapping[str, Tensor], seed: int) -> Model:
    """A model that takes these tensors, uncopied, where they fit, and draws its others."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = Model(config, base.tokenizer)
        own = distinct_state(model)
        taken = {name: x for name, x in shared.items() if name in own and x.shape == own[name].shape}
        initialise(model, skip=taken)
    # Matrices go in after the cast, because they may be stored in a narrower type than the rest.
    held = {name: module for name, module in matrices(model) if taken.pop(f"{name}.weight", None) is not None}
    for module in held.values():
        module.weight.data = module.weight.new_empty(0)
    model.load_state_dict(taken, strict=False, assign=True)
    model.to(base.device, base.norm.weight.dtype)
    for name, module in held.items():
        module.weight, module.scales = (cast(nn.Parameter, shared.get(f"{name}.{x}")) for x in ("weight", "scales"))
    if config.shape.tied:
        model.head.weight, model.head.scales = model.embedding.weight, model.embedding.scales
    return model

"""The model that users hold: a decoder with its tokenizer."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from tarry.checkpoint import format
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.devices import check_memory, explain_allocation_error
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.layers import init_weights
from tarry.model.core.shape import size_preset
from tarry.model.decoder import Decoder


class Model(Decoder):
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        with explain_allocation_error():
            super().__init__(config)
        self.tokenizer = tokenizer

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """It may have more tokens than the embedding, as Gemma's does. Such a token is refused when it occurs."""
        _vocab_size(tokenizer)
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
        check_memory(
            sum(weight.nbytes for weight in model.parameters()), model.device, "this model", "choose a smaller shape"
        )
        torch.default_generator.manual_seed(seed)  # Seeding again gives every method the same backbone.
        init_weights(model)
    return model

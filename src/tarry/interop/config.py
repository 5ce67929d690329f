"""Tarry's config.json as a transformers config."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tarry.checkpoint import format
from tarry.errors import TarryError
from tarry.model.config import ModelConfig

# These settings of the model are mirrored under the names that transformers reads.
TRANSFORMERS_NAMES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}


class TarryConfig(PreTrainedConfig):
    """`budget` and `hold` are the defaults of every forward pass and of `generate`."""

    model_type = format.MODEL_TYPE
    keys_to_ignore_at_inference = ["cache", "cost"]  # noqa: RUF012

    format_version: int = format.FORMAT_VERSION
    method: str = "dense"
    settings: dict[str, Any] | None = None
    budget: float | None = None
    hold: bool = False
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("weights", None)  # As an attribute, it would swallow the argument of `from_pretrained`.
        shape = (self.settings or {}).get("model", {})
        mirrored = {alias: shape[name] for name, alias in TRANSFORMERS_NAMES.items() if name in shape}
        super().__post_init__(**kwargs | mirrored)

    def parsed(self) -> ModelConfig:
        """Returns Tarry's validated config. It refuses a mirrored attribute that differs from its setting."""
        config = format.parse_config(self.to_dict(), Path(self.name_or_path, format.CONFIG))
        if not isinstance(config, ModelConfig):
            raise TarryError(f"transformers takes only decoders, and {self.method} is not one; use tarry.load")
        for name, alias in TRANSFORMERS_NAMES.items():
            value = getattr(config.shape, name)
            if getattr(self, alias, value) != value:
                raise TarryError(f"{alias} only mirrors config.settings['model'][{name!r}]; change both or neither")
        return config

"""Our config.json, as transformers sees it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tarry.checkpoint import format
from tarry.errors import TarryError
from tarry.model.config import ModelConfig

THEIR_NAMES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}


class TarryConfig(PreTrainedConfig):
    """`budget` and `hold` apply to every call that does not give its own."""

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

    def __post_init__(self, **more: Any) -> None:
        shape = (self.settings or {}).get("model", {})
        super().__post_init__(**more | {theirs: shape[ours] for ours, theirs in THEIR_NAMES.items() if ours in shape})

    def parsed(self) -> ModelConfig:
        config = format.parse_config(self.to_dict(), Path(self.name_or_path, format.CONFIG))
        for ours, theirs in THEIR_NAMES.items():
            if getattr(self, theirs, value := getattr(config.shape, ours)) != value:
                raise TarryError(f"{theirs} only mirrors config.settings['model'][{ours!r}]; change both or neither")
        return config

"""Our config.json, as transformers sees it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tarry.checkpoint import format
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

    def __post_init__(self, **more: Any) -> None:
        shape = (self.settings or {}).get("model", {})
        super().__post_init__(**more | {theirs: shape[ours] for ours, theirs in THEIR_NAMES.items() if ours in shape})

    @classmethod
    def of(cls, config: ModelConfig) -> "TarryConfig":
        return cls(method=config.method, settings=config.values())

    def parsed(self) -> ModelConfig:
        return format.parse_config(self.to_dict(), Path(self.name_or_path, format.CONFIG))

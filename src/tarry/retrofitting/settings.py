"""The settings of a retrofit, beside those of its method."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from tarry.training.settings import StepSettings

ROW_LENGTH = 256
MAX_FIT_TOKENS = 65_536  # their states are held together; distillation, which streams, is the way to use more

# Settings that only tuning steps read.
TUNING = {"backbone", "objective", "lora_rank", "lora_alpha"} | set(StepSettings.model_fields) - {
    "steps",
    "sequence_length",
    "seed",
    "device",
    "validation_tokens",
}


class RetrofitSettings(StepSettings):
    method: str = "predictive"
    """A method, or a recipe: prune or hybrid."""
    steps: NonNegativeInt = 0
    """Optimiser steps of tuning, after any fit."""
    batch_size: PositiveInt = 4
    sequence_length: int | None = Field(default=None, ge=2)
    """Tokens in a row; by default 256, or the model's context if that is less."""
    checkpoint_every: PositiveInt = 20
    validation_tokens: PositiveInt = 4096
    """Held-out tokens behind the closing table."""
    calibration_tokens: PositiveInt = 8192
    """Other held-out tokens, which set the thresholds, or choose the layers of a hybrid."""
    fit_tokens: int = Field(default=16_384, ge=2, le=MAX_FIT_TOKENS)
    """The sample of the text that stand-ins are fitted on, or that layers are ranked on."""
    sample_tokens: PositiveInt = 24_576
    """How much text the model writes for itself when there is no data."""
    text_field: str = "text"
    """The field or column that holds the text."""
    weights: Literal["float32", "bfloat16"] | None = None
    """The type that the base is held in; by default bfloat16 on a GPU that has it."""
    backbone: Literal["frozen", "lora", "full"] = "frozen"
    """What tuning does to the pretrained weights."""
    objective: Literal["distil", "lm"] = "distil"
    """Tune towards the base's predictions, or by the language-model loss."""
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 32.0
    budget: float | None = Field(default=None, gt=0, le=1)
    """The model's default budget; for prune, the share of the layers to keep."""
    max_loss: float | None = Field(default=None, ge=0)
    """Make the default the lowest budget whose perplexity is at most this much above the base's, such as 5%."""

    @field_validator("max_loss", mode="before")
    @classmethod
    def _share_or_percentage(cls, value: Any) -> Any:
        if value is None:
            return None
        text = str(value).strip()
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            raise ValueError("write a percentage such as 5%") from None
        if not text.endswith("%") and number >= 1:
            raise ValueError(f"write {text}% if it is a percentage")
        return number / 100 if text.endswith("%") else number

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        if self.budget is not None and self.max_loss is not None:
            raise ValueError("budget and max_loss both set the default budget; give one")
        if self.backbone != "lora":
            self.refuse_changed("lora_rank", "lora_alpha", because="unless backbone is lora")
        if self.backbone == "frozen":
            self.refuse_changed("learning_rate", "optimizer", because="on a frozen backbone")
        return self

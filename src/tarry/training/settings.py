"""The settings of a training run, beside those of its model."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tarry.errors import TarryError
from tarry.settings import Settings


class DataSettings(Settings):
    tokenizer: str = "bytes"
    """bytes; bpe, greedtok or greedtok-shortest (trained on the data, with vocab_size tokens); a folder or hub name."""
    text_field: str = "text"
    """The field or column that holds the text."""
    held_out: float = Field(default=0.05, gt=0, lt=1)
    """The share of the text that is kept for validation and calibration."""
    held_out_stretches: PositiveInt = 16
    """The text is cut into this many stretches, and the end of each is held out."""


class StepSettings(Settings):
    """What the loop of optimiser steps needs."""

    steps: PositiveInt = 500
    """Optimiser steps."""
    batch_size: PositiveInt = 8
    """Rows in one step."""
    sequence_length: int | None = Field(default=None, ge=2)
    """Tokens in a row; by default the model's context, and at most 512 for a pretrained model."""
    accumulation: PositiveInt = 1
    """Passes that a batch is split into, to save memory."""
    optimizer: Literal["muon", "adamw"] | None = None
    """For the blocks' matrices; by default muon from scratch, and adamw for a pretrained model."""
    learning_rate: PositiveFloat | None = None
    """Peak rate of the backbone; the default depends on the optimiser and the width."""
    schedule: Literal["trapezoid", "cosine"] = "trapezoid"
    """After the warm-up: level and then a linear fall over the second half, or a cosine."""
    warmup: float = Field(default=0.02, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    final_rate: float = Field(default=0.0, ge=0, le=1)
    """The share of the peak rate that the schedule ends at."""
    weight_decay: NonNegativeFloat = 0.01
    """On matrices only."""
    clip: PositiveFloat = 1.0
    """The largest gradient norm of a parameter group."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products; auto is bfloat16 on a GPU that has it. Weights stay float32."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Of the weights and the order of the data."""
    device: str = "auto"
    """auto, cpu, cuda, mps, ..."""
    parallel: Literal["ddp", "fsdp", "none"] = "ddp"
    """Under torchrun: replicate the model, shard it, or let each process train alone."""
    tensorboard: bool = False
    """Also log for TensorBoard, in the run's folder."""
    log_every: PositiveInt = 10
    """Steps between lines of metrics.jsonl."""
    validate_every: NonNegativeInt = 100
    """Steps between validations; 0 validates only at the end."""
    validation_tokens: PositiveInt = 16_384
    """Held-out tokens for each validation, and as many again for calibration."""
    checkpoint_every: PositiveInt = 100
    """Steps between checkpoints."""

    @model_validator(mode="after")
    def _batch_splits(self) -> Self:
        if self.accumulation > self.batch_size:
            raise ValueError(f"accumulation {self.accumulation} exceeds batch_size {self.batch_size}; lower it")
        return self

    def identity(self, *left_out: str) -> dict[str, Any]:
        """The settings that decide what a run learns. Stored runs that name no final_rate have the default."""
        unnamed = () if self.final_rate else ("final_rate",)
        return self.model_dump(exclude={*MAY_CHANGE, "start_from", *unnamed, *left_out})

    def row_length(self, context: int, default: int) -> int:
        length = self.sequence_length or min(context, default)
        if not 2 <= length <= context:
            raise TarryError(f"sequence_length {length} must be from 2 to the context, which is {context}; change one")
        return length


# These change how a run is carried out or watched, not what it learns, so they may differ on resuming.
MAY_CHANGE = {"accumulation", "activation_checkpointing", "device", "parallel", "tensorboard"}
MAY_CHANGE |= {"log_every", "validate_every", "checkpoint_every"}


class TrainSettings(StepSettings):
    method: str | None = None
    """The method; by default sdt, or that of the model to start from."""
    start_from: str | None = None
    """A model to fine-tune."""
    size: str = "tiny"
    """The preset shape: tiny, small, medium, 130m, 340m, 760m or 1.3b."""

"""The settings of fitting a model to low-bit weights."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveInt

from tarry.data.reading import ReadingSettings
from tarry.errors import TarryError
from tarry.settings import no_effect

MAX_FIT_TOKENS = 262_144  # The hidden states of all of them are held in memory.


class QuantizeSettings(ReadingSettings):
    bits: float = Field(ge=3, le=7)
    """The mean size of a weight of the blocks, with its share of the scales."""
    fit_tokens: int = Field(default=16_384, ge=2, le=MAX_FIT_TOKENS)
    """Tokens on which each matrix's inputs are measured. A quarter of them also measure its gradients."""
    validation_tokens: PositiveInt = Field(default=2048, le=MAX_FIT_TOKENS)
    """Held-out tokens on which the divergence is measured."""
    sequence_length: int | None = Field(default=None, ge=2)
    """Tokens per sequence; by default 256 of text and up to 1,024 of a conversation, within the context."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the text that the model writes, and the labels of the gradients."""
    too_long: Literal["skip", "cut"] = "cut"
    """Whether a conversation that does not fit is left out, or loses its end. Either is reported."""


class SpeculativeSettings(QuantizeSettings):
    method: Literal["speculative"] = "speculative"
    bits: float = Field(default=4.4, ge=3, le=7)
    """The mean size of a weight of the blocks. At 4.4, a model is about as close to its base as in IQ4_NL."""
    draft: str | None = Field(default=None, min_length=1)
    """A small model with the same vocabulary, to be the drafter. Without one, a draft head is trained."""
    draft_minutes: float = Field(default=90, gt=0, le=100_000)
    """The limit on the time to train a draft head, with that to write its text."""
    device: str = "auto"
    """Where a draft head is trained; auto is a GPU if there is one."""


S = TypeVar("S", bound=QuantizeSettings)


def parse_settings(section: type[S], given: Mapping[str, Any], has_data: bool) -> S:
    if not has_data and (unused := given.keys() & ReadingSettings.model_fields.keys()):
        raise TarryError(no_effect(min(unused), "without data"))
    return section.parse(given)

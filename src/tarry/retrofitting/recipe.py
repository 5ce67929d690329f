"""The interface of a retrofit recipe. A recipe builds and fits a model; `job.py` tunes, calibrates and measures it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from tarry.checkpoint.conversion import converted
from tarry.checkpoint.loading import default_weights, load_decoder
from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.devices import choose_device
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.block import Mixer
from tarry.model.depth.base import Depth
from tarry.model.registry import find
from tarry.retrofitting.settings import TUNING_SETTINGS, RetrofitSettings
from tarry.settings import Settings
from tarry.spec.objectives import Forward, training_forward
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder

MethodSettings = Mapping[str, Mapping[str, Any]]  # the user's values for a recipe's sections, by section name


class Recipe:
    """On its own, this base class adds a depth method's untrained modules, and tunes."""

    defaults: ClassVar[dict[str, Any]] = {"steps": 40, "backbone": "lora"}  # These override RetrofitSettings' defaults.
    unused_settings: ClassVar[tuple[str, ...]] = ("fit_tokens",)  # These are refused, as they would have no effect.
    tuning_settings: ClassVar[frozenset[str]] = TUNING_SETTINGS  # These are refused if steps is 0.
    tuning_forward: Forward = staticmethod(training_forward)
    held_out = 0.25  # This share of the text is for calibration and validation.
    student_writes_sample = False  # whether the built model predicts as the base does, and faster

    def __init__(self, name: str) -> None:
        self.name = name
        self.extra_results: dict[str, Any] = {}  # `fit` may put entries here for the run's result.

    def defaults_given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that suit the user's values for the section `retrofit`."""
        return self.defaults

    def sections(self) -> dict[str, type[Settings]]:
        """Returns the sections of settings that the recipe accepts, other than `retrofit`."""
        return {name: section for name, section in ModelConfig.sections(self.name).items() if name != "model"}

    def load(self, source: str | Path, weights: str | None, device: str) -> Model:
        """Computing gradients and merging LoRA adapters both need one floating-point dtype throughout the model."""
        model = load_decoder(
            source, "a retrofit", weights=weights or default_weights(choose_device(device)), device=device
        )
        return model.to(model.embedding.weight.dtype)

    def check_base(self, base: Model, source: str | Path) -> None:
        if base.config.method != "dense":
            raise TarryError(
                f"{source} already has the method {base.config.method}, and {self.name} needs a dense model; "
                "retrofit any that it was made from, or leave the method out for speculative"
            )

    def build(self, base: Model, method_settings: MethodSettings, settings: RetrofitSettings) -> Model:
        """Check the settings, and return the model that `fit` starts from. It runs before anything is written."""
        if not settings.steps:
            raise TarryError(f"{self.name} starts untrained, so steps cannot be 0; give a positive number")
        return self._add_method(base, self.name, method_settings, settings)

    def identity(self) -> dict[str, Any]:
        """Returns the settings that decide the result and are not in the model's config. Call it after `build`."""
        return {}

    def fit_cost(self, model: Model, settings: RetrofitSettings) -> float:
        """Estimate the work of `fit`, in forward passes of one token through the base."""
        return 0

    def fit(self, model: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        """Do the work that comes before tuning, and return the model to tune."""
        return model

    def added_modules(self, model: Model) -> nn.Module:
        """Returns the modules that tuning trains even if the backbone is frozen."""
        return model.depth

    def _add_method(
        self, base: Model, method: str, method_settings: MethodSettings, settings: RetrofitSettings
    ) -> Model:
        """Give the base a depth method, and refuse one that would not make it cheaper."""
        for name in map(str.strip, method.split("+")):
            if not issubclass(find(name), Depth):
                remedy = "--method hybrid" if issubclass(find(name), Mixer) else "train --from, afterwards"
                raise TarryError(f"a retrofit would leave {name} untrained; use {remedy}")
        model = converted(base, method, method_settings, settings.seed)
        if model.depth.full_macs > base.depth.full_macs:
            raise TarryError(f"{self.name} would add work to this model; to do that, use train --from")
        lowest_budget = model.budget_range[0]
        if lowest_budget == 1:
            raise TarryError(
                f"{self.name} would skip no work in this model; choose a routing method, or prune or hybrid"
            )
        if settings.budget is not None and settings.budget < lowest_budget:
            model.depth.policy(settings.budget)  # This raises an error that names the valid range.
        return model


def rows_to_fit_on(corpus: Corpus, settings: RetrofitSettings) -> Tensor:
    """Returns about `fit_tokens` ids [batch, time], ABSENT at padding, in rows from all of the training text."""
    return Batch.of(corpus.training.spread(settings.fit_tokens)).ids

"""What a way to make a cheaper model must say. Tuning, calibration and the report are common to all."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from tarry.checkpoint.conversion import converted
from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.block import Mixer
from tarry.model.depth.base import Depth
from tarry.model.depth.surprise import SurpriseSettings
from tarry.model.registry import find
from tarry.retrofitting.distillation import Forward, as_in_training
from tarry.retrofitting.settings import TUNING, RetrofitSettings
from tarry.settings import Settings
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder

Given = Mapping[str, Mapping[str, Any]]  # the user's settings, by section


class Recipe:
    """The papers' recipe: add a method's untrained parts, and tune."""

    defaults: ClassVar[dict[str, Any]] = {"steps": 40, "backbone": "lora"}
    unused: ClassVar[tuple[str, ...]] = ("fit_tokens",)
    needs_steps: ClassVar[frozenset[str]] = frozenset(TUNING)
    forward: Forward = staticmethod(as_in_training)

    def __init__(self, name: str) -> None:
        self.name = name
        self.findings: dict[str, Any] = {}  # of `fit`, for the run's result

    def sections(self) -> dict[str, type[Settings]]:
        return {name: kind for name, kind in ModelConfig.sections(self.name).items() if name != "model"}

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        """Refuse what cannot work, before anything is written. Returns the model as far as it is made by then."""
        if not run.steps:
            raise TarryError(f"{self.name} starts untrained, so steps cannot be 0; give some")
        # The papers hold β still for 100 steps, about a tenth of their runs, which would be the whole of a short one.
        for name, kind in self.sections().items():
            if issubclass(kind, SurpriseSettings) and given[name].get("beta_schedule") != "learned":
                given = {**given, name: {"beta_warmup": min(100, run.steps // 10), **given[name]}}
        return self._with_method(base, self.name, given, run)

    def identity(self) -> dict[str, Any]:
        """After `start`: settings that decide the result, and that the model does not hold."""
        return {}

    def passes(self, model: Model, run: RetrofitSettings) -> float:
        """The work of `fit`, roughly, in tokens passed forward through the base."""
        return 0

    def fit(self, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        return model

    def new_parts(self, model: Model) -> nn.Module:
        """What tuning trains, whatever it does to the backbone."""
        return model.depth

    def _with_method(self, base: Model, method: str, given: Given, run: RetrofitSettings) -> Model:
        for name in map(str.strip, method.split("+")):
            if not issubclass(find(name), Depth):
                remedy = "--method hybrid" if issubclass(find(name), Mixer) else "train --from, afterwards"
                raise TarryError(f"a retrofit would leave {name} untrained; use {remedy}")
        model = converted(base, method, given, run.seed)
        if model.depth.full_macs > base.depth.full_macs:
            raise TarryError(f"{self.name} would add work to this model; to do that, use train --from")
        if model.budget_range[0] == 1:
            raise TarryError(
                f"{self.name} would skip no work in this model; choose a method that routes, prune or hybrid"
            )
        if run.budget is not None and run.budget < model.budget_range[0]:
            model.depth.policy(run.budget)  # refuses it, naming the range
        return model


def fit_sample(corpus: Corpus, run: RetrofitSettings) -> Tensor:
    return corpus.training.spread(run.fit_tokens)[:, :-1]

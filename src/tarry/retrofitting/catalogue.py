"""The ways to make a cheaper model from a base."""

from typing import Any, ClassVar

from pydantic import create_model

from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.model.decoder import calibrate
from tarry.model.depth.router import RouterDepth
from tarry.model.depth.routing import RouterSettings
from tarry.model.registry import find
from tarry.progress import progress_bar
from tarry.retrofitting import prune
from tarry.retrofitting.distillation import at_a_random_budget
from tarry.retrofitting.exit_fitting import fit_exits
from tarry.retrofitting.fitting import fit_predictive
from tarry.retrofitting.hybrid import HybridRecipe
from tarry.retrofitting.recipe import Given, Recipe, fit_sample
from tarry.retrofitting.settings import RetrofitSettings
from tarry.settings import Settings
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder


class PredictiveRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {}
    unused = ()
    forward = staticmethod(at_a_random_budget)

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        if "capacity" in given["predictive"]:
            raise TarryError("capacity has no effect on a fitted model, which serves every budget; leave it out")
        return self._with_method(base, "predictive", given, run)

    def passes(self, model: Model, run: RetrofitSettings) -> float:
        return 4.5 * run.fit_tokens + (3 * run.calibration_tokens if run.steps else 0)

    def fit(self, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        fit_predictive(model, fit_sample(corpus, run), folder, run.seed, progress)
        if run.steps:  # tuning routes by these thresholds, and validates at the default budget
            calibrate(model, corpus.calibration[:, :-1], progress=progress)
            model.default_budget = max(0.8, model.budget_range[0])
        return model


class ScoreRecipe(PredictiveRecipe):
    """Predictive routing's stand-ins and rates, with tokens chosen by another score."""

    def sections(self) -> dict[str, type[Settings]]:
        fields = find(self.name).settings_type.model_fields
        own: dict[str, Any] = {name: (Any, None) for name in fields if name not in RouterSettings.model_fields}
        return PredictiveRecipe("predictive").sections() | {self.name: create_model("Own", __base__=Settings, **own)}

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        if taken := {"router", "router_settings"} & set(given["predictive"]):
            raise TarryError(f"{taken.pop()} is set by the method {self.name}; leave it out")
        router = {"router": self.name, "router_settings": list(given[self.name].items())}
        return super().start(base, {"predictive": {**given["predictive"], **router}}, run)


class ExitRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {}
    unused = ()

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        return self._with_method(base, self.name, given, run)

    def passes(self, model: Model, run: RetrofitSettings) -> float:
        return 2.5 * run.fit_tokens

    def fit(self, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        with progress_bar("fitting exits", 1, show=progress) as advance:
            model.depth.load_state_dict(folder.stage("exits", lambda: fit_exits(model, fit_sample(corpus, run))))
            advance(1, "")
        return model


class PruneRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"budget": 0.8, "fit_tokens": 1024, "backbone": "lora"}
    unused = ("max_loss", "calibration_tokens")

    def sections(self) -> dict[str, type[Settings]]:
        return {}

    def start(self, base: Model, given: Given, run: RetrofitSettings) -> Model:
        if run.steps and run.backbone == "frozen":
            raise TarryError("a pruned model with a frozen backbone has nothing to tune; set backbone to lora or full")
        layers = base.config.shape.layers
        if not 0 < self._removals(base, run) < layers:
            raise TarryError(
                f"budget {run.budget} is out of reach: removing some of {layers} layers "
                f"reaches {1 / layers:.3g} to {1 - 1 / layers:.3g}"
            )
        return base

    def passes(self, model: Model, run: RetrofitSettings) -> float:
        return 0.9 * run.fit_tokens * prune.measurements(model.config.shape.layers, self._removals(model, run))

    def fit(self, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        removals, rows = self._removals(model, run), fit_sample(corpus, run)
        total = prune.measurements(model.config.shape.layers, removals)
        with progress_bar("ranking layers", total, show=progress) as advance:
            ranked = folder.stage(
                "layers", lambda: {"removed": prune.least_missed_layers(model, rows, removals, advance)}
            )
        folder.note(removed_layers=ranked["removed"].tolist())
        return prune.without_layers(model, ranked["removed"].tolist())

    @staticmethod
    def _removals(base: Model, run: RetrofitSettings) -> int:
        return round((1 - (run.budget or 1)) * base.config.shape.layers)


def find_recipe(name: str) -> Recipe:
    own = {"prune": PruneRecipe, "predictive": PredictiveRecipe, "early-exit": ExitRecipe, "hybrid": HybridRecipe}
    if name in own:
        return own[name](name)
    return ScoreRecipe(name) if "+" not in name and issubclass(find(name), RouterDepth) else Recipe(name)

"""The recipe of SDT, STT and MoD: add untrained routers to a pretrained model, and tune it.

The papers route alternate layers alike. We rank the layers as greedy pruning would remove them, and route the first
half of that ranking. The later of those are spared, so that the budget's range is that of alternate layers.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from tarry.checkpoint.conversion import with_method
from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.model.depth.routing import CausalRouterSettings, RoutedDepth, RouterSettings
from tarry.model.depth.surprise import SurpriseSettings
from tarry.model.registry import find
from tarry.retrofitting.prune import count_evaluations, rank_layers
from tarry.retrofitting.recipe import MethodSettings, Recipe
from tarry.retrofitting.settings import RetrofitSettings
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder

CAPACITY = 0.125  # This is MoD's paper's. In a quarter of the layers, it gives a budget near 0.8.
ROUTER_FACTOR = 1 / 32  # Routers are small because their multiply-adds count towards the budget.
LORA_RATE = 1.5e-3
RANKING_TOKENS = 768


class RoutingRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"steps": 70, "backbone": "lora", "calibration_tokens": 4096}

    def defaults_given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self.defaults | ({"learning_rate": LORA_RATE} if values.get("backbone", "lora") == "lora" else {})

    def build(self, base: Model, method_settings: MethodSettings, settings: RetrofitSettings) -> Model:
        given, method = dict(method_settings[self.name]), cast(type[RoutedDepth], find(self.name))
        # The papers hold β constant for 100 steps. That is a tenth of their runs, but could be all of a short one.
        if issubclass(method.settings_type, SurpriseSettings) and given.get("beta_schedule") != "learned":
            given.setdefault("beta_warmup", min(100, settings.steps // 10))
        if given.get("decide_by", "router") == "router":
            given.setdefault("router_factor", ROUTER_FACTOR)

        routed = cast(CausalRouterSettings, method.settings_type.parse(given)).layers(base.config.shape)
        is_chosen = "spared_layers" in given or not isinstance(given.get("routed_layers", ""), str)
        self._routed_count = len(routed)
        self._spared_count = 0 if is_chosen else len(routed) - max(1, len(routed) // 2)
        # Each of SDT's routed layers needs a dense one before it, so they stay alternate.
        may_move = "routed_layers" not in given and method.layer_type.block_count == 1
        self._candidates = list(range(base.config.shape.layers)) if may_move else routed
        if self._spared_count and issubclass(method.settings_type, RouterSettings):
            given.setdefault("capacity", CAPACITY)
        return super().build(base, {self.name: given}, settings)

    def identity(self) -> dict[str, Any]:
        return {"ranked_layers": self._candidates} if self._spared_count else {}

    def fit_cost(self, model: Model, settings: RetrofitSettings) -> float:
        evaluations = count_evaluations(len(self._candidates), self._routed_count) if self._spared_count else 0
        return 0.7 * RANKING_TOKENS * evaluations

    def fit(self, model: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        if not self._spared_count:
            return model
        rows = Batch.of(corpus.training.spread(RANKING_TOKENS)).ids
        ranking = rank_layers(model, rows, self._routed_count, folder, progress, self._candidates)
        chosen = {"routed_layers": sorted(ranking), "spared_layers": ranking[::-1][: self._spared_count]}
        self.extra_results = chosen
        return with_method(model, self.name, chosen, seed=settings.seed)

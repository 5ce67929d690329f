"""The recipe of SDT, STT and MoD: add untrained routers to a pretrained model, and tune it.

Before tuning, the routed layers that the model can least do without are spared. This step is ours.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from tarry.checkpoint.conversion import with_method
from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.model.core.tokens import select
from tarry.model.depth.routing import ExemptionSettings, RouterSettings
from tarry.model.depth.surprise import SurpriseSettings
from tarry.progress import Advance, progress_bar
from tarry.retrofitting.distillation import KLScorer
from tarry.retrofitting.layerwise import plain_context, run_blocks
from tarry.retrofitting.recipe import MethodSettings, Recipe
from tarry.retrofitting.settings import RetrofitSettings
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder

SPARED_SHARE = 0.5  # of the routed layers
CAPACITY = 0.2  # With half of the alternate layers spared, this gives a budget near 0.8.
LORA_RATE = 4e-3
RANKING_TOKENS = 1024


class RoutingRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"steps": 60, "backbone": "lora"}

    def defaults_given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self.defaults | ({"learning_rate": LORA_RATE} if values.get("backbone", "lora") == "lora" else {})

    def build(self, base: Model, method_settings: MethodSettings, settings: RetrofitSettings) -> Model:
        given, section = dict(method_settings[self.name]), self.sections()[self.name]
        # The papers hold β constant for 100 steps. That is a tenth of their runs, but could be all of a short one.
        if issubclass(section, SurpriseSettings) and given.get("beta_schedule") != "learned":
            given.setdefault("beta_warmup", min(100, settings.steps // 10))
        self._base, self._routed = base, cast(ExemptionSettings, section.parse(given)).layers(base.config.shape)
        is_chosen = "spared_layers" in given or not isinstance(given.get("routed_layers", ""), str)
        self._spared_count = 0 if is_chosen else int(SPARED_SHARE * len(self._routed))
        if self._spared_count and issubclass(section, RouterSettings):
            given.setdefault("capacity", CAPACITY)
        return super().build(base, {self.name: given}, settings)

    def identity(self) -> dict[str, Any]:
        return {"spared_count": self._spared_count} if self._spared_count else {}

    def fit_cost(self, model: Model, settings: RetrofitSettings) -> float:
        return 0.6 * RANKING_TOKENS * len(self._routed) if self._spared_count else 0

    def fit(self, model: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        if not self._spared_count:
            return model
        rows = Batch.of(corpus.training.spread(RANKING_TOKENS)).ids
        with progress_bar("ranking layers", len(self._routed), show=progress) as advance:
            measure = partial(skipping_divergences, self._base, rows, self._routed, advance)
            divergences = folder.cached_stage("layers", lambda: {"divergences": measure()})["divergences"]
        spared = [self._routed[index] for index in divergences.topk(self._spared_count).indices]
        self.extra_results = {"spared_layers": spared}
        return with_method(model, self.name, {"spared_layers": spared}, seed=settings.seed)


@torch.no_grad()
def skipping_divergences(base: Model, rows: Tensor, layers: list[int], advance: Advance) -> Tensor:
    """For each of these layers, the KL divergence from the base if only the first token of each row runs it."""
    blocks, scorer = base.block_list(), KLScorer(base, rows)
    tokens, divergences = scorer.embedded_rows, []
    first_tokens = select(tokens.layout.position < 1, tokens.layout)
    for layer, block in enumerate(blocks[: max(layers) + 1]):
        if layer in layers:
            skipped = tokens.run_on(first_tokens, partial(block, ctx=plain_context(tokens)))
            divergences.append(scorer(blocks[layer + 1 :], skipped))
            advance(len(divergences), "")
        tokens = run_blocks([block], tokens)
    return torch.stack(divergences)

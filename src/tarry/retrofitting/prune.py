"""Greedy layer pruning, which is the baseline that routing has to beat."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tarry.checkpoint.conversion import sharing
from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.progress import Advance, progress_bar
from tarry.retrofitting.distillation import KLScorer
from tarry.retrofitting.recipe import MethodSettings, Recipe, rows_to_fit_on
from tarry.retrofitting.settings import RetrofitSettings
from tarry.settings import Settings
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder
from tarry.training.layerwise import run_unrouted

RESCORED_CANDIDATES = 3  # After each removal, this many of the best candidates are scored again.


class PruneRecipe(Recipe):
    defaults: ClassVar[dict[str, Any]] = {"budget": 0.8, "fit_tokens": 1024, "backbone": "lora"}
    unused_settings = ("max_kl", "max_loss", "calibration_tokens")

    def sections(self) -> dict[str, type[Settings]]:
        return {}

    def build(self, base: Model, method_settings: MethodSettings, settings: RetrofitSettings) -> Model:
        if settings.steps and settings.backbone == "frozen":
            raise TarryError("a pruned model with a frozen backbone has nothing to tune; set backbone to lora or full")
        if unlike := base.config.shape.unlike_layers():
            raise TarryError(f"prune needs layers that are alike, and this model has {unlike[0]}; leave the method out")
        layers = base.config.shape.layers
        if not 0 < _count_removals(base, settings) < layers:
            raise TarryError(
                f"budget {settings.budget} is out of reach: removing some of {layers} layers "
                f"reaches {1 / layers:.3g} to {1 - 1 / layers:.3g}"
            )
        return base

    def fit_cost(self, model: Model, settings: RetrofitSettings) -> float:
        evaluations = count_evaluations(model.config.shape.layers, _count_removals(model, settings))
        return 0.9 * settings.fit_tokens * evaluations

    def fit(self, model: Model, corpus: Corpus, settings: RetrofitSettings, folder: RunFolder, progress: bool) -> Model:
        removed = rank_layers(
            model, rows_to_fit_on(corpus, settings), _count_removals(model, settings), folder, progress
        )
        folder.update_record(removed_layers=removed)
        return without_layers(model, removed)


def _count_removals(base: Model, settings: RetrofitSettings) -> int:
    return round((1 - (settings.budget or 1)) * base.config.shape.layers)


def rank_layers(
    model: Model, rows: Tensor, removals: int, folder: RunFolder, progress: bool, among: Sequence[int] | None = None
) -> list[int]:
    """Runs `layers_to_remove` as a stage of a run."""
    evaluations = count_evaluations(len(among or model.blocks), removals)
    with progress_bar("ranking layers", evaluations, show=progress) as advance:
        stage = folder.cached_stage(
            "layers", lambda: {"removed": layers_to_remove(model, rows, removals, advance, among)}
        )
    return stage["removed"].tolist()


def count_evaluations(layers: int, removals: int) -> int:
    """Returns the number of times that `layers_to_remove` measures a KL divergence."""
    return layers + sum(min(RESCORED_CANDIDATES, layers - removed) for removed in range(1, removals))


@torch.no_grad()
def layers_to_remove(
    base: Model, rows: Tensor, removals: int, advance: Advance, among: Sequence[int] | None = None
) -> Tensor:
    """Repeatedly choose the layer whose removal adds least to the KL divergence from the base on rows [batch, time].

    A layer can matter more once its neighbour is gone, so the best few candidates are scored again each time.
    """
    blocks, scorer = base.block_list(), KLScorer(base, rows)
    kept = list(range(len(blocks)))
    removed: list[int] = []
    kl_increase: dict[int, float] = {}  # by layer, as last measured
    current_kl, evaluations = 0.0, 0
    while len(removed) < removals:
        candidates = [layer for layer in kept if among is None or layer in among]
        if kl_increase:
            candidates = sorted(candidates, key=kl_increase.__getitem__)[:RESCORED_CANDIDATES]
        tokens = scorer.embedded_rows  # The candidates share one pass through the layers before them.
        for index, layer in enumerate(kept[: kept.index(max(candidates)) + 1]):
            if layer in candidates:
                later_blocks = [blocks[later] for later in kept[index + 1 :]]
                kl_increase[layer] = float(scorer(later_blocks, tokens)) - current_kl
                evaluations += 1
                advance(evaluations, "")
            tokens = run_unrouted([blocks[layer]], tokens)
        best = min(candidates, key=kl_increase.__getitem__)
        removed.append(best)
        kept.remove(best)
        current_kl += kl_increase[best]
    return torch.tensor(removed)


def without_layers(base: Model, removed: list[int]) -> Model:
    """Returns a smaller dense model that shares the base's remaining weights."""
    shape = base.config.shape
    kept = [layer for layer in range(shape.layers) if layer not in removed]
    windows = [shape.windows[layer] for layer in kept] if shape.windows else []
    nope_layers = [new for new, old in enumerate(kept) if old in shape.nope_layers]
    changes = {"layers": len(kept), "windows": windows, "nope_layers": nope_layers}
    config = ModelConfig.parse("dense", base.config.values(), changes)
    base_state = base.state_dict(keep_vars=True)
    state = {name: tensor for name, tensor in base_state.items() if not name.startswith("blocks.")}
    for new_layer, old_layer in enumerate(kept):
        state |= base.blocks[old_layer].state_dict(prefix=f"blocks.{new_layer}.", keep_vars=True)
    return sharing(base, config, state, seed=0)

"""The health of a model's latent units, and how many of its blocks' latents matter."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tarry.evaluation.rows import leading, set_aside
from tarry.evaluation.uncertainty import Passes
from tarry.model.core.cache import Site
from tarry.model.core.tokens import Layout
from tarry.model.feedforward.eve_control import ACTIVE_DIVERGENCE, ControlSettings

logger = logging.getLogger(__name__)

ABLATION_TOKENS = 4096
USEFUL_NATS = 0.01
LARGEST_ENERGY, LARGEST_SIGMA = 10.0, 5.0  # the prior has 1 of each


class LatentMeans:
    """A tap that averages each unit's posterior over tokens."""

    def __init__(self) -> None:
        self._sums: defaultdict[Site, dict[str, Tensor]] = defaultdict(dict)
        self._tokens: defaultdict[Site, int] = defaultdict(int)

    def __call__(self, site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "latent_mean" in values:
            mean, sums = values["latent_mean"], self._sums[site]
            self._tokens[site] += layout.size
            readings = {"mean": mean, "energy": mean.square(), "sigma": values["latent_sigma"].expand_as(mean)}
            for name, own in (readings | {"divergence": values["latent_divergence"]}).items():
                sums[name] = own.sum(0).cpu().double() + sums.get(name, 0)
        return {}

    def by_site(self) -> dict[Site, dict[str, Tensor]]:
        return {
            site: {name: total / self._tokens[site] for name, total in sums.items()}
            for site, sums in sorted(self._sums.items())
        }


@torch.no_grad()
def has_latents(passes: Passes, row: Tensor) -> bool:
    means = LatentMeans()
    passes.model(row[None, :1], logits="none", budget=1, tap=means)
    return bool(means.by_site())


def describe_latents(passes: Passes, means: LatentMeans, rows: Iterator[Tensor]) -> dict[str, Any]:
    """`means` has watched the whole text. The ablation reads its opening again, from `rows`."""
    config = passes.model.config
    low, high = next(own.band for own in config.settings.values() if isinstance(own, ControlSettings))
    costs, layers, warnings = _ablation_costs(passes, rows), [], []
    for site, own in means.by_site().items():
        energy = own["energy"]
        shares = {
            "kl": own["divergence"],
            "mu_squared": energy,
            "mu_variance": (energy - own["mean"].square()).clamp(min=0),
            "sigma": own["sigma"],
            "active_fraction": own["divergence"] > ACTIVE_DIVERGENCE,
            "below_band": energy < low,
            "above_band": energy > high,
        }
        row = {name: float(values.double().mean()) for name, values in shares.items()}
        layers.append(site.place() | row | {"ablation_cost": costs.get(site.layer)})
        if not (row["mu_squared"] <= LARGEST_ENERGY and row["sigma"] <= LARGEST_SIGMA):
            warnings.append(
                f"the latents of layer {site.layer} are out of control: mean μ² {row['mu_squared']:.3g} and "
                f"σ {row['sigma']:.3g}, where the prior has 1; train with the controllers on, or a larger kl_weight"
            )
            logger.warning(warnings[-1])
    useful = sum(cost > USEFUL_NATS for cost in costs.values()) if costs else None
    return {"layers": layers, "useful_depth": useful, "warnings": warnings}


def _ablation_costs(passes: Passes, rows: Iterator[Tensor]) -> dict[int, float]:
    """How much the Monte-Carlo NLL rises when a block's μ and σ ignore the input. The noise stays the same."""
    reference, rest = set_aside(rows, ABLATION_TOKENS)
    if not reference:  # a single window
        return {}
    scored, watcher = leading(rest, ABLATION_TOKENS), LatentMeans()
    passes.measure(reference, watcher)
    means = watcher.by_site()

    def flatten(layer: int, site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if site.layer != layer or site not in means or "noise" not in values:
            return {}
        return {f"latent_{name}": means[site][name].to(values["noise"]) for name in ("mean", "sigma")}

    intact = passes.measure(scored)["monte_carlo_nll"]
    layers = sorted({site.layer for site in means})
    return {layer: passes.measure(scored, partial(flatten, layer))["monte_carlo_nll"] - intact for layer in layers}

"""Diagnostics for EVE's latent units: their posterior statistics, and how much each block's latents affect the loss."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.uncertainty import MonteCarlo
from tarry.evaluation.windows import split_off_reference, take_rows
from tarry.model.core.cache import Site
from tarry.model.core.tokens import Layout
from tarry.model.feedforward.eve_control import ACTIVE_DIVERGENCE, ControlSettings

logger = logging.getLogger(__name__)

ABLATION_TOKENS = 4096
USEFUL_NATS = 0.01  # a block is useful if ablating its latents raises the loss by more than this
MAX_MU_SQUARED, MAX_SIGMA = 10.0, 5.0  # larger means cause a warning; the prior's second moment and σ are both 1


class PosteriorMeans:
    """A hook that averages each latent unit's μ, μ², σ and KL divergence over tokens."""

    def __init__(self) -> None:
        self._sums: defaultdict[Site, dict[str, Tensor]] = defaultdict(dict)
        self._tokens: defaultdict[Site, int] = defaultdict(int)

    def __call__(self, site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "latent_mean" in values:
            mu, sums = values["latent_mean"], self._sums[site]
            self._tokens[site] += layout.size
            statistics = {
                "mu": mu,
                "mu_squared": mu.square(),
                "sigma": values["latent_sigma"].expand_as(mu),
                "kl": values["latent_divergence"],
            }
            for name, per_token in statistics.items():
                sums[name] = per_token.sum(0).cpu().double() + sums.get(name, 0)
        return {}

    def by_site(self) -> dict[Site, dict[str, Tensor]]:
        return {
            site: {name: total / self._tokens[site] for name, total in sums.items()}
            for site, sums in sorted(self._sums.items())
        }


@torch.no_grad()
def has_latents(model: Model, row: Tensor) -> bool:
    posterior = PosteriorMeans()
    model(row.flatten()[None, :1], logits="none", budget=1, tap=posterior)
    return bool(posterior.by_site())


def describe_latents(monte_carlo: MonteCarlo, posterior: PosteriorMeans, rows: Iterator[Tensor]) -> dict[str, Any]:
    """Summarises `posterior`, which has seen the whole text, and ablates each block on the first of `rows`."""
    all_settings = monte_carlo.model.config.settings.values()
    band_low, band_high = next(settings.band for settings in all_settings if isinstance(settings, ControlSettings))
    ablation_costs, layers, warnings = _ablation_costs(monte_carlo, rows), [], []
    for site, means in posterior.by_site().items():
        mu_squared = means["mu_squared"]
        per_unit = {
            "kl": means["kl"],
            "mu_squared": mu_squared,
            "mu_variance": (mu_squared - means["mu"].square()).clamp(min=0),
            "sigma": means["sigma"],
            "active_fraction": means["kl"] > ACTIVE_DIVERGENCE,
            "below_band": mu_squared < band_low,
            "above_band": mu_squared > band_high,
        }
        row = {name: float(values.double().mean()) for name, values in per_unit.items()}
        layers.append(site.place() | row | {"ablation_cost": ablation_costs.get(site.layer)})
        if not (row["mu_squared"] <= MAX_MU_SQUARED and row["sigma"] <= MAX_SIGMA):  # NaN also warns
            warnings.append(
                f"the latents of layer {site.layer} are out of control: mean μ² {row['mu_squared']:.3g} and "
                f"σ {row['sigma']:.3g}, where the prior has 1; train with the controllers on, or a larger kl_weight"
            )
            logger.warning(warnings[-1])
    useful_depth = sum(cost > USEFUL_NATS for cost in ablation_costs.values()) if ablation_costs else None
    return {"layers": layers, "useful_depth": useful_depth, "warnings": warnings}


def _ablation_costs(monte_carlo: MonteCarlo, rows: Iterator[Tensor]) -> dict[int, float]:
    """Returns, by layer, how much the Monte-Carlo NLL rises with μ and σ fixed at their means, under the same noise."""
    reference, rest = split_off_reference(rows, ABLATION_TOKENS)
    if not reference:  # the text has only one window
        return {}
    scored_rows, posterior = take_rows(rest, ABLATION_TOKENS), PosteriorMeans()
    monte_carlo.mean_metrics(reference, posterior)
    means = posterior.by_site()

    def ablate(layer: int, site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if site.layer != layer or site not in means or "noise" not in values:
            return {}
        noise = values["noise"]
        return {"latent_mean": means[site]["mu"].to(noise), "latent_sigma": means[site]["sigma"].to(noise)}

    intact_nll = monte_carlo.mean_metrics(scored_rows)["monte_carlo_nll"]
    return {
        layer: monte_carlo.mean_metrics(scored_rows, partial(ablate, layer))["monte_carlo_nll"] - intact_nll
        for layer in sorted({site.layer for site in means})
    }

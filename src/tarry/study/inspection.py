"""`tarry.inspect`: where each token's compute went, and whatever else the trace holds."""

import codecs
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError
from tarry.evaluation.ensemble import check_samples
from tarry.evaluation.uncertainty import Passes
from tarry.model.core.cache import Site
from tarry.study.readings import Grids, grids, multiply_adds, site_name
from tarry.visible import visible

MOST_TOKENS = 1024
TITLES = {  # a signal that is not here is shown under its own name
    "compute": "Compute, as a share of the token's full work",
    "passes": "Passes through the repeated blocks",
    "score": "The router's score",
    "expected_change": "Expected change: how far the predictor beats no change",
    "unexpected_change": "Unexpected change: how far the update exceeds recent ones",
    "expected_gate": "The gate's half for expected change",
    "unexpected_gate": "The gate's half for unexpected change",
    "gate": "The surprise gate",
    "weight": "The weight of the update",
    "value_gate": "Value gates on the first layer's values",
    "attention_to_pass": "Attention across passes, as a mean over heads",
    "latent_divergence": "The units' KL divergence from their prior",
    "latent_energy": "The units' mean μ²",
    "loss": "The loss on the next token",
    "entropy": "The entropy of the prediction",
    "mutual_information": "Uncertainty: the mutual information between noisy passes",
}
COLUMNS = {"value_gate": (", head {}", 0), "attention_to_pass": (" → {}", 1)}  # a label, and what it counts from
NOT_SHOWN = {"selected", "foreseen", "weight_gap"}  # the compute shows the first, and the others judge training


@torch.no_grad()
def inspect(
    model: Model, text: str, *, budget: float | None = None, hold: bool = False, samples: int = 8, seed: int = 0
) -> dict[str, Any]:
    """`tokens`, each with its compute, and `maps`, each with rows of one value for each token.

    A model with noise gets its uncertainty from `samples` passes.
    """
    ids, longest = model.require_tokenizer().encode(text), min(MOST_TOKENS, model.config.shape.context)
    if not text or len(ids) > longest:
        raise TarryError(f"the text has {len(ids) if text else 0} tokens; give from 1 to {longest}")
    check_samples(samples)
    row, options = torch.tensor([ids]), {"logits": "none", "tap": lambda site, layout, values: {}}
    output = model(row, budget=budget, hold=hold, seed=seed, routing="causal", **options)
    taught = model(row, seed=seed, routing="teacher", **options).trace
    spent = {site: own / model.depth.full_macs for site, own in multiply_adds(output.trace).items()}
    spent = {site: spent[site] if site in spent else torch.zeros(len(ids)) for site in multiply_adds(taught) | spent}
    causal = grids(output.trace.signals, output.trace)
    signals: Grids = {"compute": {site: own[:, None] for site, own in spent.items()}} | causal
    signals |= {name: own for name, own in grids(taught.signals, taught).items() if name not in signals}

    is_looped = any(site.repeat for own in signals.values() for site in own)
    by_name = {name: _rows(name, own, is_looped) for name, own in signals.items() if name not in NOT_SHOWN}
    if is_looped:
        by_name["passes"] = {"passes": _passes(spent, causal.get("selected", {}))}
    again = model(row, budget=budget, hold=hold, seed=seed + 1, routing="causal", **options)
    by_name |= _predictions(Passes(model, 1 if again.hidden.equal(output.hidden) else samples, seed, budget, hold), ids)
    maps = {
        name: {
            "title": TITLES.get(name, name.replace("_", " ").capitalize()),
            "sees_future": name in signals and name not in (*causal, "compute"),
            "rows": {site: _listed(own) for site, own in by_name[name].items()},
        }
        for name in sorted(by_name, key=[*TITLES, *by_name].index)
    }
    compute = torch.stack(list(spent.values())).sum(0).tolist()
    tokens = [own | {"compute": x} for own, x in zip(_spelt(ids, model.require_tokenizer()), compute, strict=True)]
    return {
        "method": model.config.method,
        "budget_requested": model.default_budget if budget is None else budget,
        "budget_realised": output.cost.budget,
        "tokens": tokens,
        "maps": maps,
    }


def _rows(name: str, by_site: Mapping[Site, Tensor], is_looped: bool) -> dict[str, Tensor]:
    label, first = COLUMNS.get(name, (", {}", 0))
    # The compute is already in the order in which the layers ran.
    sites = by_site if name == "compute" else sorted(by_site, key=lambda at: (at.repeat, at.layer, at.step != "mix"))
    return {
        site_name(site, is_looped) + label.format(first + number) * (by_site[site].shape[1] > 1): column
        for site in sites
        for number, column in enumerate(by_site[site].T)
    }


def _listed(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _passes(spent: Mapping[Site, Tensor], selected: Mapping[Site, Tensor]) -> Tensor:
    """A token that a router stops before a pass makes no later one, though it may still leave keys there."""
    passes = torch.full_like(next(iter(spent.values())), 1 + max(site.repeat for site in spent))
    for site, goes_on in selected.items():
        passes = torch.where(goes_on[:, 0] == 0, passes.clamp(max=site.repeat), passes)
    return passes


def _predictions(passes: Passes, ids: list[int]) -> dict[str, dict[str, Tensor]]:
    parts = list(passes.by_token([torch.tensor([*ids, 0])]))
    names = {"loss": "monte_carlo_nll", "entropy": "entropy"}
    names |= {"mutual_information": "mutual_information"} if passes.samples > 1 else {}
    measures = {name: torch.cat([part[measure] for part in parts]) for name, measure in names.items()}
    measures["loss"][-1] = math.nan  # no token follows the last
    return {name: {"nats": values} for name, values in measures.items()}


def _spelt(ids: list[int], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """A character is in the `text` of the token that completes it. `label` names the token by itself."""
    decoder, tokens = codecs.getincrementaldecoder("utf-8")("replace"), []
    for token in ids:
        own = tokenizer.token_bytes(token) or (tokenizer.backend.id_to_token(token) or "").encode()
        label = visible(own.decode(errors="backslashreplace"))
        tokens.append({"id": token, "text": decoder.decode(own), "label": label})
    return tokens

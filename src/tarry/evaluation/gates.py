"""The SATFormer paper's analyses of value gates. It released no code for them, so the protocols are ours."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths
from tarry.errors import TarryError
from tarry.evaluation.categories import CATEGORIES, categorise
from tarry.evaluation.rows import batches, set_aside, text_rows
from tarry.evaluation.scoring import score_rows
from tarry.model.core.cache import Site
from tarry.model.core.tokens import Layout

REFERENCE_TOKENS = 8192
DEAD = 0.99  # a head is dead if its gate is zero on more than this share of tokens


def gate_usage(
    model: Model, data: Paths, *, budget: float | None = None, seed: int = 0, **reading: Any
) -> dict[str, Any]:
    """How open each layer's and head's gate is, overall and by category of token.

    `reading` takes `context`, `max_tokens` and `text_field`, as `evaluate` does.
    """
    heads, by_category = [], []
    for site, sums in _watch(model, text_rows(model, data, **reading), budget, seed).items():
        tokens, gate, zeros, ratio = sums.sum(0) / sums[:, :1].sum(0).clamp(min=1)
        for head in range(len(tokens)):
            place, share = site.place() | {"head": head}, float(zeros[head])
            means = {"mean_gate": float(gate[head]), "zero_share": share, "value_ratio": float(ratio[head])}
            heads.append(place | means | {"dead": share > DEAD})
            for category, (count, total) in zip(CATEGORIES, sums[:, :2, head].tolist(), strict=True):
                mean = total / count if count else None
                by_category.append(place | {"category": category, "tokens": int(count), "mean_gate": mean})
    dead = sum(head["dead"] for head in heads) / len(heads)
    return {"heads": heads, "dead_share": dead, "categories": by_category}


def gate_intervention(
    model: Model,
    data: Paths,
    kind: Literal["zero", "mean"],
    *,
    layer: int | None = None,
    head: int | None = None,
    budget: float | None = None,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """The loss when gates are shut, or held at their mean: all of them, or those of one layer, one head or both.

    The means come from the opening of the text, which neither kind scores. `reading` is as for `gate_usage`.
    """
    if kind not in ("zero", "mean"):
        raise TarryError(f"an intervention cannot be {kind!r}; choose zero or mean")
    reference, rest = set_aside(text_rows(model, data, **reading), REFERENCE_TOKENS)
    if not reference:
        raise TarryError("the text fills one window, and the means need one of their own; give more, or less context")
    means = {
        site: sums[:, 1].sum(0) / sums[:, 0].sum(0) for site, sums in _watch(model, reference, budget, seed).items()
    }
    layers, heads = sorted({site.layer for site in means}), range(model.config.shape.kv_heads)
    for name, chosen, choices in (("layer", layer, layers), ("head", head, heads)):
        if chosen is not None and chosen not in choices:
            raise TarryError(f"{name} {chosen} has no gate; choose from {choices[0]} to {choices[-1]}")

    def intervene(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "value_gate" not in values or layer not in (None, site.layer) or site not in means:
            return {}
        gate, columns = values["value_gate"].clone(), slice(None) if head is None else head
        gate[:, columns] = 0 if kind == "zero" else means[site][columns].to(gate)
        return {"value_gate": gate}

    changed = score_rows(model, rest, budget, seed=seed, tap=intervene)
    intact = score_rows(model, set_aside(text_rows(model, data, **reading), REFERENCE_TOKENS)[1], budget, seed=seed)
    return {
        "kind": kind,
        "layer": layer,
        "head": head,
        "tokens": changed.tokens,
        "loss": changed.loss,
        "loss_change": changed.loss - intact.loss,
        "perplexity": changed.perplexity,
        "perplexity_change": changed.perplexity - intact.perplexity,
    }


@torch.no_grad()
def _watch(model: Model, rows: Iterable[Tensor], budget: float | None, seed: int) -> dict[Site, Tensor]:
    """For each site [categories, (tokens, gate, zeros, |gate first| / |own|), heads], as sums."""
    heads, tokenizer = model.config.shape.kv_heads, model.require_tokenizer()
    sums = defaultdict[Site, Tensor](lambda: torch.zeros(len(CATEGORIES), 4, heads, dtype=torch.float64))

    def add(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "value_gate" in values:
            gate = values["value_gate"].float()
            first, own = (values[name].float().norm(dim=-1) for name in ("first_values", "own_values"))
            readings = torch.stack(
                [torch.ones_like(gate), gate, gate == 0, gate.abs() * first / own.clamp(min=1e-12)], 1
            )
            sums[site].index_add_(
                0, kinds[layout.origin.cpu() // model.depth.positions_per_token], readings.cpu().double()
            )
        return {}

    for batch in batches(rows):
        kinds = torch.tensor([categorise(row, tokenizer)[:-1] for row in batch.tolist()]).flatten()
        model(batch[:, :-1], budget=budget, logits="none", routing="causal", seed=seed, tap=add)
        if not sums:
            raise TarryError(f"no value gate ran in this {model.config.method} model; use one with satformer")
    return dict(sorted(sums.items()))

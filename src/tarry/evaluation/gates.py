"""The SATFormer paper's analyses of value gates. Its authors released no code for them, so the details are Tarry's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from tarry.checkpoint.model import AnyModel, Model, as_decoder
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import Paths
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.windows import as_plain_text, batches, split_off_reference, text_rows
from tarry.model.core.cache import Site
from tarry.model.core.tokens import Layout

REFERENCE_TOKENS = 8192  # the mean gates of an intervention are taken over this many tokens
DEAD_THRESHOLD = 0.99  # a head is dead if its gate is zero on more than this share of tokens

CATEGORIES = ("structural", "functional", "numeric", "semantic")
PRECEDENCE = ("numeric", "semantic", "functional", "structural")  # a token with several categories takes the first
_CLOSED_CLASSES = {
    "articles": "a an the this that these those some any each every no",
    "pronouns": "i me my mine you your yours he him his she her hers it its we us our ours they them their theirs "
    "who whom whose which what myself yourself himself herself itself ourselves themselves",
    "prepositions": "about above across after against along among around at before behind below between beyond by "
    "down during for from in into near of off on onto out over since through to toward towards under until up upon "
    "with within without",
    "conjunctions": "and but or nor so yet although as because if than though unless when where whether while not",
    "auxiliaries": "am is are was were be been being do does did have has had can could may might must shall should "
    "will would",
}
FUNCTION_WORDS = frozenset(word for words in _CLOSED_CLASSES.values() for word in words.split())


@with_standard_defaults
def gate_usage(
    model: AnyModel, data: Paths, *, budget: float | None = None, seed: int = 0, **reading: Any
) -> dict[str, Any]:
    """Measures the value gate of each layer and head, over all tokens and for each category of token.

    `reading` takes `context`, `max_tokens`, `text_field` and the like, as `evaluate` does.
    """
    model = as_decoder(model, "the analysis of gates")
    heads, by_category = [], []
    for site, sums in _sum_gate_statistics(model, text_rows(model, data, **reading), budget, seed).items():
        token_counts, gate_sums = sums[:, 0], sums[:, 1]  # each is [categories, heads]
        _, mean_gates, zero_shares, value_ratios = sums.sum(0) / token_counts.sum(0).clamp(min=1)
        for head in range(len(mean_gates)):
            location = site.place() | {"head": head}
            statistics = {
                "mean_gate": float(mean_gates[head]),
                "zero_share": float(zero_shares[head]),
                "value_ratio": float(value_ratios[head]),
                "dead": float(zero_shares[head]) > DEAD_THRESHOLD,
            }
            heads.append(location | statistics)
            for index, category in enumerate(CATEGORIES):
                count = int(token_counts[index, head])
                mean_gate = float(gate_sums[index, head]) / count if count else None
                by_category.append(location | {"category": category, "tokens": count, "mean_gate": mean_gate})
    dead_share = sum(row["dead"] for row in heads) / len(heads)
    return {"heads": heads, "dead_share": dead_share, "categories": by_category}


@with_standard_defaults
def gate_intervention(
    model: AnyModel,
    data: Paths,
    kind: Literal["zero", "mean"],
    *,
    layer: int | None = None,
    head: int | None = None,
    budget: float | None = None,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """Measures the loss with the value gates set to zero, or to their mean. `layer` and `head` limit which are set.

    The means come from the start of the text, which neither kind scores. `reading` is as for `gate_usage`.
    """
    model = as_decoder(model, "the analysis of gates")
    if kind not in ("zero", "mean"):
        raise TarryError(f"an intervention cannot be {kind!r}; choose zero or mean")
    reference, scored_rows = split_off_reference(text_rows(model, data, **reading), REFERENCE_TOKENS)
    if not reference:
        raise TarryError("the mean gates need a text of at least two windows; give more text, or a shorter context")
    mean_gates = {
        site: sums[:, 1].sum(0) / sums[:, 0].sum(0)
        for site, sums in _sum_gate_statistics(model, reference, budget, seed).items()
    }
    layers, heads = sorted({site.layer for site in mean_gates}), range(model.config.shape.kv_heads)
    for name, chosen, choices in (("layer", layer, layers), ("head", head, heads)):
        if chosen is not None and chosen not in choices:
            raise TarryError(f"{name} {chosen} has no gate; choose from {choices[0]} to {choices[-1]}")

    def replace_gates(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "value_gate" not in values or layer not in (None, site.layer) or site not in mean_gates:
            return {}
        gate, columns = values["value_gate"].clone(), slice(None) if head is None else head
        gate[:, columns] = 0 if kind == "zero" else mean_gates[site][columns].to(gate)
        return {"value_gate": gate}

    changed = score_rows(model, scored_rows, budget, seed=seed, tap=replace_gates)
    _, scored_rows = split_off_reference(text_rows(model, data, **reading), REFERENCE_TOKENS)  # reads them again
    intact = score_rows(model, scored_rows, budget, seed=seed)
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
def _sum_gate_statistics(model: Model, rows: Iterable[Tensor], budget: float | None, seed: int) -> dict[Site, Tensor]:
    """Returns sums over tokens for each layer, as [categories, 4, heads].

    The four statistics are 1, the gate, whether the gate is zero, and ‖gate × first layer's value‖ / ‖layer's value‖.
    """
    heads, tokenizer = model.config.shape.kv_heads, model.require_tokenizer()
    sums = defaultdict[Site, Tensor](lambda: torch.zeros(len(CATEGORIES), 4, heads, dtype=torch.float64))

    def add_gates(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        if "value_gate" in values:
            gate = values["value_gate"].float()
            first_size, layer_size = (values[name].float().norm(dim=-1) for name in ("first_values", "own_values"))
            value_ratio = gate.abs() * first_size / layer_size.clamp(min=1e-12)
            statistics = torch.stack([torch.ones_like(gate), gate, gate == 0, value_ratio], 1)
            token_indices = layout.origin.cpu() // model.depth.positions_per_token
            sums[site].index_add_(0, categories[token_indices], statistics.cpu().double())
        return {}

    for batch in batches(as_plain_text(rows)):
        categories = torch.tensor([categorise(row, tokenizer)[:-1] for row in batch.tolist()]).flatten()
        model(batch[:, :-1], budget=budget, logits="none", routing="causal", seed=seed, tap=add_gates)
        if not sums:
            raise TarryError(f"no value gate ran in this {model.config.method} model; use one with satformer")
    return dict(sorted(sums.items()))


def categorise(ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Returns each token's index into CATEGORIES, judged by its spelling and a list of English function words.

    A token that is part of a word, or of a character, takes the category of the whole.
    """
    token_bytes = [tokenizer.token_bytes(token) or b"\n" for token in ids]
    text = b"".join(token_bytes).decode(errors="surrogateescape")
    byte_categories: list[str] = []
    for piece in re.findall(r"[^\W\d_]+|.", text, re.DOTALL):  # a word, or any other single character
        byte_categories += [_category_of(piece)] * len(piece.encode(errors="surrogateescape"))
    spans = pairwise(accumulate(map(len, token_bytes), initial=0))
    return [CATEGORIES.index(min(byte_categories[start:end], key=PRECEDENCE.index)) for start, end in spans]


def _category_of(piece: str) -> str:
    if not piece.isalpha():
        return "numeric" if piece.isdigit() else "structural"
    return "functional" if piece.lower() in FUNCTION_WORDS else "semantic"

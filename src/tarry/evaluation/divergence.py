"""Compares a model's predictions with those of a base model, token by token."""

import heapq
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.errors import TarryError
from tarry.evaluation.results import perplexity
from tarry.evaluation.windows import batches
from tarry.model.core.losses import chunks, kl_divergences
from tarry.progress import progress_bar

WORST_TOKENS = 10
SHOWN_CONTEXT = 8  # tokens


def check_comparable(model: Model, base: Model) -> None:
    if not isinstance(base, Model):
        raise TarryError(f"against must be a model, not {type(base).__name__}; pass tarry.load(...)")
    vocabulary, base_vocabulary = (each.require_tokenizer().backend.get_vocab() for each in (model, base))
    if vocabulary != base_vocabulary or model.head.out_features != base.head.out_features:
        raise TarryError("the two models have different vocabularies; compare a model with the one it was made from")


@torch.no_grad()
def divergence_from(
    base: Model, model: Model, rows: Iterable[Tensor], progress: bool = False, **options: Any
) -> dict[str, Any]:
    """KL(base || model) on every target of each row. `options` go to the model; the base has budget 1."""
    tokens, same_top, divergence_sum, base_loss_sum = 0, 0, 0.0, 0.0
    worst: list[dict[str, Any]] = []
    head = model.head_at(options.get("budget"))
    with progress_bar("comparing", None, show=progress) as advance:
        for batch in map(Batch.of, batches(rows)):
            inputs, targets = batch.ids, batch.targets.to(model.device)
            if inputs.shape[1] >= (longest := base.config.shape.context):
                raise TarryError(f"the base takes only {longest} tokens at once; set context to at most that")
            hidden = batch.scored(model(inputs, batch.mask, logits="none", routing="causal", **options).hidden)
            base_hidden = batch.scored(base(inputs, batch.mask, budget=1, logits="none").hidden)
            places = batch.scored(torch.arange(inputs.numel()).view(inputs.shape))
            for chunk in chunks(len(targets), 2 * model.head.out_features, model.device):
                logits, base_logits = head(hidden[chunk]), base.head(base_hidden[chunk]).to(model.device)
                divergences, top, base_top = (
                    kl_divergences(logits, base_logits),
                    logits.argmax(1),
                    base_logits.argmax(1),
                )
                divergence_sum += float(divergences.sum())
                base_loss_sum += float(F.cross_entropy(base_logits.float(), targets[chunk], reduction="sum"))
                same_top += int((top == base_top).sum())
                for index in divergences.topk(min(WORST_TOKENS, len(divergences))).indices.tolist():
                    row, column = divmod(int(places[chunk][index]), inputs.shape[1])
                    ids = {
                        "before": inputs[row, : column + 1][-SHOWN_CONTEXT:],
                        "token": targets[chunk][index, None],
                        "base_top_token": base_top[index, None],
                        "top_token": top[index, None],
                    }
                    texts = {name: _text(model, each) for name, each in ids.items()}
                    worst.append({"kl_divergence": float(divergences[index]), **texts})
                worst = heapq.nlargest(WORST_TOKENS, worst, key=lambda token: token["kl_divergence"])
            tokens += len(targets)
            advance(tokens, f"tokens, KL divergence {divergence_sum / tokens:.4f}")
    return {
        "kl_divergence": divergence_sum / tokens,
        "same_top_token": same_top / tokens,
        "base_perplexity": perplexity(base_loss_sum / tokens),
        "worst_tokens": worst,
    }


def _text(model: Model, ids: Tensor) -> str:
    """A token may hold only a part of a character, which is shown as its bytes."""
    return b"".join(map(model.require_tokenizer().token_bytes, ids.tolist())).decode(errors="backslashreplace")

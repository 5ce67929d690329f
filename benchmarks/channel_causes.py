"""Splits the KL divergence of a `channels` retrofit into its causes, to show why it suits some models better.

python benchmarks/channel_causes.py runs/x/SmolLM2-135M --test wikitext2-test.txt
"""

import argparse
import gc
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from common import print_header, print_row, spread_windows

import tarry
from tarry.model.core.losses import chunks, kl_divergences
from tarry.model.core.policy import THRESHOLD
from tarry.retrofitting.channels import UNROUTED

CONTEXT = 512


def estimates(model, rows, budget):
    """Returns the fit's estimates of the divergence that the budget adds, and that leaving out all low halves does."""
    price, totals = float(model.depth.policy(budget).values[0, 0, THRESHOLD]), torch.zeros(2)

    def add(group, module, inputs):
        scores = model.depth.scores(inputs[0], group).unflatten(0, rows.shape)[:, 1:]
        sums = torch.stack([scores[scores <= price].sum(), scores[:, :, 1].sum()])
        totals.add_(group.outputs * sums / rows[:, 1:].numel())

    with ExitStack() as hooks:
        for group in model.depth.groups().values():
            hooks.enter_context(group.linears[0].register_forward_pre_hook(partial(add, group)))
        model(rows, budget=1, logits="none")
    return totals.tolist()


def final_hidden(model, rows, budget):
    return torch.cat([model(row[None], budget=budget, logits="none").hidden[0] for row in rows])


def base_predictions(name, text, tokens):
    """Only the base's head is kept, so that the two models are never in memory together."""
    base = tarry.load(name, weights="float32", device="cpu")
    rows = spread_windows(torch.tensor(base.tokenizer.encode(text)), CONTEXT, tokens)
    return rows, base.head, final_hidden(base, rows, 1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--budget", type=float, default=0.5)
    arguments = parser.parse_args()
    budget, record = arguments.budget, json.loads((arguments.run / "run.json").read_text())
    text = arguments.test.read_text(encoding="utf-8")
    rows, base_head, base_hidden = base_predictions(record["result"]["base"], text, arguments.tokens)
    gc.collect()  # The base refers to itself, so it is not freed at once.
    model = tarry.load(arguments.run, device="cpu")

    def divergences(hidden, head):
        parts = chunks(len(hidden), model.head.out_features, model.device)
        return torch.cat([kl_divergences(head(hidden[part]), base_head(base_hidden[part])) for part in parts])

    def report(title, hidden, head=model.head):
        print_row(title, f"{divergences(hidden, head).mean():.3f}")

    print_header("KL divergence from float32", arguments.run.name)
    report("int8, at budget 1", final_hidden(model, rows, 1))
    report(f"the default budget, {model.default_budget:.2f}", final_hidden(model, rows, None), model.head_at(None))
    routed = final_hidden(model, rows, budget)
    by_token = divergences(routed, model.head_at(budget))
    print_row(f"budget {budget}", f"{by_token.mean():.3f}")
    print_row(
        "the same, without the worst 1% of tokens", f"{by_token.sort().values[: -len(by_token) // 100].mean():.3f}"
    )
    report("the same, with an exact head", routed)
    worths = [group.worth.clone() for group in model.depth.groups().values()]
    for group in model.depth.groups().values():
        group.worth *= torch.tensor([[UNROUTED], [0]])
    report("plain 4 bits: every high half and no low half", final_hidden(model, rows, budget))
    for group, worth in zip(model.depth.groups().values(), worths, strict=True):
        group.worth.copy_(worth)
    for title, estimate in zip((f"budget {budget}", "plain 4 bits"), estimates(model, rows, budget), strict=True):
        print_row(f"the fit's estimate for {title}", f"{estimate:.3f}")


if __name__ == "__main__":
    main()

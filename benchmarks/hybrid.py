"""Hybrids of a pretrained model, with their softmax layers chosen in each way.

    python benchmarks/hybrid.py align kl even sensitivity kl-most even-most sensitivity-most \\
        --train prose.jsonl --test wikitext2-test.txt --out runs/x

Recall is asked in plain text: a list of lines such as `river: candle`, and then its first words again, shuffled.
"""

from functools import partial
from random import Random

import torch
from common import header, row, run_experiments

import tarry
from tarry.evaluation.bench import spread_rows
from tarry.evaluation.scoring import score_rows

CONTEXT, WINDOWS, LISTS, PAIRS = 512, 32, 16, (4, 32)
ALIGN_STEPS, STEPS, MOST = 200, 80, 22
SELECTIONS = ("kl", "even", "sensitivity")


@torch.no_grad()
def recall(model, pairs):
    """The share of second words that the model gives, each a single token, and its loss on them."""
    tokenizer, random, right, nats = model.tokenizer, Random(0), 0, 0.0
    spelt = {token: tokenizer.token_bytes(token) for token in range(2000, 8000)}
    words = [token for token, x in spelt.items() if x[:1] == b" " and x[1:].isalpha() and x.islower() and len(x) > 4]
    (colon,), (newline,) = (tokenizer.encode(mark, start=False) for mark in ":\n")
    for _ in range(LISTS):
        drawn = random.sample(words, 2 * pairs)
        lines = [[key, colon, value, newline] for key, value in zip(drawn[::2], drawn[1::2], strict=True)]
        ids = torch.tensor([[newline] * 4, *lines, *random.sample(lines, pairs)])
        hidden = model(ids.view(1, -1), logits="none").hidden.view(*ids.shape, -1)
        logits, values = model.head(hidden[-pairs:, 1]).cpu(), ids[-pairs:, 2]
        right += int((logits.argmax(-1) == values).sum())
        nats += float(torch.nn.functional.cross_entropy(logits, values))
    return f"{right / (LISTS * pairs):.0%} ({nats / LISTS:.1f})"


@torch.no_grad()
def report(arguments, title, model, kept=""):
    ids = torch.tensor(model.tokenizer.encode(arguments.test.read_text(encoding="utf-8")))
    rows, cache, sizes = spread_rows(ids, WINDOWS, CONTEXT), model.new_cache(), []
    for part in ids[None, :2048].tensor_split([256], 1):
        model(part, cache=cache, logits="none")
        sizes.append(f"{cache.allocated_bytes / 1e6:.1f}")
    recalls = (recall(model, pairs) for pairs in PAIRS)
    row(title, kept, f"{score_rows(model, rows).perplexity:.1f}", *recalls, *sizes)


def hybrid(arguments, name, **settings):
    run = {"data": arguments.train, "out": arguments.out / name, "device": "cpu", "validate_every": 0}
    kept = tarry.retrofit(arguments.pretrained, "hybrid", progress=True, **run | settings)["kept_layers"]
    report(arguments, name, tarry.load(run["out"], device="cpu"), ", ".join(map(str, kept)))


def align(arguments):
    """The base, and the all-linear model that the others start from."""
    header("model", "softmax layers", "perplexity", *(f"recall of {n}" for n in PAIRS), "cache MB at 256", "at 2,048")
    report(arguments, "base", tarry.load(arguments.pretrained, weights="float32", device="cpu"), "all")
    hybrid(arguments, "aligned", keep=0, align_steps=ALIGN_STEPS, steps=0)


def select(arguments, selection):
    hybrid(arguments, selection, selection=selection, aligned=str(arguments.out / "aligned"), steps=STEPS)


def keep_most(arguments, selection):
    """With no distillation."""
    settings = {"selection": selection, "aligned": str(arguments.out / "aligned"), "keep": MOST, "steps": 0}
    hybrid(arguments, f"{selection}-most", **settings)


if __name__ == "__main__":
    experiments = {name: partial(select, selection=name) for name in SELECTIONS}
    experiments |= {f"{name}-most": partial(keep_most, selection=name) for name in SELECTIONS}
    run_experiments(__doc__, align, **experiments)

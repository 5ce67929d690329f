"""Turns a pretrained model into hybrids, and compares the ways of choosing which layers keep softmax attention.

    python benchmarks/hybrid.py align default kl even sensitivity kl-most even-most sensitivity-most \\
        --train prose.jsonl --test wikitext2-test.txt --out runs/x

Recall is tested in plain text: a list of `key: value` lines, such as `river: candle`, and then the same lines shuffled.
"""

from functools import partial
from random import Random

import torch
from common import print_header, print_row, run_experiments

import tarry
from tarry.evaluation.scoring import score_rows
from tarry.study.bench import spread_rows

CONTEXT, WINDOWS, LISTS, PAIRS = 512, 32, 16, (4, 32)
ALIGN_STEPS, DISTIL_STEPS = 200, 80
FEW_LAYERS, MOST_LAYERS = 7, 22  # the layers that keep softmax attention: the paper's ratio, and that of `-most`
SELECTIONS = ("kl", "even", "sensitivity")


def is_whole_word(text):
    return text[:1] == b" " and text[1:].isalpha() and text.islower() and len(text) > 4


@torch.no_grad()
def recall(model, pairs):
    """Formats the model's accuracy and loss on the repeated values. Every key and value is a single token."""
    tokenizer, random, correct, loss_sum = model.tokenizer, Random(0), 0, 0.0
    words = [token for token in range(2000, 8000) if is_whole_word(tokenizer.token_bytes(token))]
    (colon,), (newline,) = (tokenizer.encode(mark, start=False) for mark in ":\n")
    for _ in range(LISTS):
        drawn = random.sample(words, 2 * pairs)
        lines = [[key, colon, value, newline] for key, value in zip(drawn[::2], drawn[1::2], strict=True)]
        ids = torch.tensor([[newline] * 4, *lines, *random.sample(lines, pairs)])
        hidden = model(ids.view(1, -1), logits="none").hidden.view(*ids.shape, -1)
        logits, values = model.head(hidden[-pairs:, 1]).cpu(), ids[-pairs:, 2]
        correct += int((logits.argmax(-1) == values).sum())
        loss_sum += float(torch.nn.functional.cross_entropy(logits, values))
    return f"{correct / (LISTS * pairs):.0%} ({loss_sum / LISTS:.1f})"


@torch.no_grad()
def report(arguments, title, model, softmax_layers=""):
    ids = torch.tensor(model.tokenizer.encode(arguments.test.read_text(encoding="utf-8")))
    rows, cache, cache_sizes = spread_rows(ids, WINDOWS, CONTEXT), model.new_cache(), []
    for part in ids[None, :2048].tensor_split([256], 1):
        model(part, cache=cache, logits="none")
        cache_sizes.append(f"{cache.allocated_bytes / 1e6:.1f}")
    recalls = (recall(model, pairs) for pairs in PAIRS)
    print_row(title, softmax_layers, f"{score_rows(model, rows).perplexity:.1f}", *recalls, *cache_sizes)


def make_hybrid(arguments, name, **settings):
    run = {"data": arguments.train, "out": arguments.out / name, "device": "cpu", "validate_every": 0}
    softmax_layers = tarry.retrofit(arguments.pretrained, "hybrid", progress=True, **run | settings)["kept_layers"]
    report(arguments, name, tarry.load(run["out"], device="cpu"), ", ".join(map(str, softmax_layers)))


def align(arguments):
    """Reports the base model, and trains the all-linear model that the other experiments start from."""
    print_header(
        "model", "softmax layers", "perplexity", *(f"recall of {n}" for n in PAIRS), "cache MB at 256", "at 2,048"
    )
    report(arguments, "base", tarry.load(arguments.pretrained, weights="float32", device="cpu"), "all")
    make_hybrid(arguments, "aligned", keep=0, align_steps=ALIGN_STEPS, steps=0)


def default(arguments):
    """Leaves every setting to its default, and so aligns its own mixers."""
    make_hybrid(arguments, "default")


def select(arguments, selection):
    settings = {"selection": selection, "aligned": str(arguments.out / "aligned"), "keep": FEW_LAYERS}
    make_hybrid(arguments, selection, steps=DISTIL_STEPS, **settings)


def keep_most(arguments, selection):
    """Keeps softmax attention in most layers, with no distillation."""
    settings = {"selection": selection, "aligned": str(arguments.out / "aligned"), "keep": MOST_LAYERS, "steps": 0}
    make_hybrid(arguments, f"{selection}-most", **settings)


if __name__ == "__main__":
    experiments = {name: partial(select, selection=name) for name in SELECTIONS}
    experiments |= {f"{name}-most": partial(keep_most, selection=name) for name in SELECTIONS}
    run_experiments(__doc__, align, default, **experiments)

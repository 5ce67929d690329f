"""Tests whether EVE's mutual information detects errors and out-of-domain text better than entropy does.

    python benchmarks/variational.py added --train prose.jsonl --test wikitext2-test.txt --out runs/x

The out-of-domain text is Python code: this interpreter's argparse.py.
"""

import argparse

import torch
from common import print_header, print_row, run_experiments

import tarry
from tarry.evaluation.uncertainty import MonteCarlo
from tarry.evaluation.windows import text_rows

SAMPLES, CONTEXT, SPAN, TOKENS = 8, 128, 32, 4096
SCORES = {"mutual_information": "mutual information", "entropy": "entropy"}


def auroc(positives, negatives):
    """Returns the probability that a positive scores above a negative. A tie counts as a half."""
    ordered = negatives.sort().values
    below, up_to = (torch.searchsorted(ordered, positives, right=right).double() for right in (False, True))
    return float((below + up_to).mean() / 2 / len(negatives))


def token_metrics(model, data):
    chunks = list(MonteCarlo(model, SAMPLES).token_metrics(text_rows(model, data, CONTEXT, TOKENS)))
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def added(arguments):
    """Adds EVE to a pretrained model. It is initialised from the training text, with no gradient steps."""
    base = tarry.load(arguments.pretrained, weights="float32", device="cpu")
    model = tarry.convert(base, "eve", torch.stack(list(text_rows(base, arguments.train, 256, TOKENS))))
    prose, code = (token_metrics(model, data) for data in (arguments.test, argparse.__file__))
    wrong = prose["accuracy"] == 0
    print_header("AUROC", "a wrong prediction", "a token of code", f"{SPAN} tokens of code")
    for name, title in SCORES.items():
        spans = (metrics[name].unfold(0, SPAN, SPAN).mean(1) for metrics in (code, prose))
        areas = auroc(prose[name][wrong], prose[name][~wrong]), auroc(code[name], prose[name]), auroc(*spans)
        print_row(title, *(f"{area:.2f}" for area in areas))
    for title, variant in (("base", base), ("one pass with eve", model)):
        print(f"{title}: loss {tarry.evaluate(variant, arguments.test, context=CONTEXT, max_tokens=TOKENS).loss:.4f}")


if __name__ == "__main__":
    run_experiments(__doc__, added)

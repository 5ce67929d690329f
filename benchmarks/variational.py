"""Tests whether EVE's mutual information detects errors and out-of-domain text better than entropy does.

    python benchmarks/variational.py scratch added --train prose.jsonl --test wikitext2-test.txt --out runs/x

The out-of-domain text is Python code: this interpreter's argparse.py.
"""

import argparse

import torch
from common import print_header, print_row, run_experiments, train_and_load

import tarry
from tarry.evaluation.rows import text_rows
from tarry.evaluation.uncertainty import MonteCarlo

SAMPLES, CONTEXT, SPAN = 8, 128, 32
SCORES = {"mutual_information": "mutual information", "entropy": "entropy"}


def auroc(positives, negatives):
    """Returns the probability that a positive scores above a negative. A tie counts as a half."""
    ordered = negatives.sort().values
    below, up_to = (torch.searchsorted(ordered, positives, right=right).double() for right in (False, True))
    return float((below + up_to).mean() / 2 / len(negatives))


def token_metrics(model, data, tokens):
    chunks = list(MonteCarlo(model, SAMPLES).token_metrics(text_rows(model, data, CONTEXT, tokens)))
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def report(arguments, models, tokens):
    print_header("AUROC", "score", "Monte-Carlo NLL", "a wrong prediction", "a token of code", f"{SPAN} tokens of code")
    for title, model in models.items():
        prose, code = (token_metrics(model, data, tokens) for data in (arguments.test, argparse.__file__))
        wrong = prose["accuracy"] == 0
        for name in SCORES if prose["mutual_information"].any() else ["entropy"]:
            spans = (metrics[name].unfold(0, SPAN, SPAN).mean(1) for metrics in (code, prose))
            areas = auroc(prose[name][wrong], prose[name][~wrong]), auroc(code[name], prose[name]), auroc(*spans)
            print_row(title, SCORES[name], f"{prose['monte_carlo_nll'].mean():.3f}", *(f"{area:.2f}" for area in areas))


def scratch(arguments):
    run = {"context": CONTEXT, "tokenizer": "bpe", "vocab_size": 2048, "steps": 600, "batch_size": 16}
    run |= {"training_samples": 1, "scoring_samples": 1}
    models = {
        title: train_and_load(arguments, f"eve-{stochastic}", "eve", arguments.train, stochastic=stochastic, **run)
        for title, stochastic in (("`eve`", True), ("deterministic `eve`", False))
    }
    report(arguments, models, 32_768)
    print(tarry.evaluate(models["`eve`"], arguments.test, max_tokens=32_768, samples=SAMPLES).latents)


def added(arguments):
    """Adds EVE to a pretrained model. It is initialised from the training text, with no gradient steps."""
    base = tarry.load(arguments.pretrained, weights="float32", device="cpu")
    sample = torch.stack(list(text_rows(base, arguments.train, 256, 4096)))
    model = tarry.convert(base, "eve", sample)
    report(arguments, {"the pretrained model + `eve`": model}, 4096)
    for title, variant in (("base", base), ("one pass with eve", model)):
        print(f"{title}: loss {tarry.evaluate(variant, arguments.test, context=CONTEXT, max_tokens=4096).loss:.4f}")


if __name__ == "__main__":
    run_experiments(__doc__, scratch, added)

"""Whether the disagreement between EVE's passes tells more than plain entropy does.

    python benchmarks/variational.py scratch added --train prose.jsonl --test wikitext2-test.txt --out runs/x

The other domain is Python code: this interpreter's argparse.py.
"""

import argparse

import torch
from common import header, row, run_experiments, trained

import tarry
from tarry.evaluation.rows import text_rows
from tarry.evaluation.uncertainty import Passes

SAMPLES, CONTEXT, SPAN = 8, 128, 32
SCORES = {"mutual_information": "mutual information", "entropy": "entropy"}


def auroc(positives, negatives):
    """The chance that a positive scores above a negative, with ties as a half."""
    ordered = negatives.sort().values
    below, up_to = (torch.searchsorted(ordered, positives, right=right).double() for right in (False, True))
    return float((below + up_to).mean() / 2 / len(negatives))


def by_token(model, data, tokens):
    chunks = list(Passes(model, SAMPLES).by_token(text_rows(model, data, CONTEXT, tokens)))
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def report(arguments, models, tokens):
    header("AUROC", "score", "Monte-Carlo NLL", "a wrong prediction", "a token of code", f"{SPAN} tokens of code")
    for title, model in models.items():
        prose, code = (by_token(model, data, tokens) for data in (arguments.test, argparse.__file__))
        wrong = prose["accuracy"] == 0
        for name in SCORES if prose["mutual_information"].any() else ["entropy"]:
            spans = (own[name].unfold(0, SPAN, SPAN).mean(1) for own in (code, prose))
            areas = auroc(prose[name][wrong], prose[name][~wrong]), auroc(code[name], prose[name]), auroc(*spans)
            row(title, SCORES[name], f"{prose['monte_carlo_nll'].mean():.3f}", *(f"{area:.2f}" for area in areas))


def scratch(arguments):
    run = {"context": CONTEXT, "tokenizer": "bpe", "vocab_size": 2048, "steps": 600, "batch_size": 16}
    models = {
        title: trained(arguments, f"eve-{stochastic}", "eve", arguments.train, stochastic=stochastic, **run)
        for title, stochastic in (("`eve`", True), ("its twin", False))
    }
    report(arguments, models, 32_768)
    print(tarry.evaluate(models["`eve`"], arguments.test, max_tokens=32_768, samples=SAMPLES).latents)


def added(arguments):
    """Fitted to the training text, and not trained."""
    base = tarry.load(arguments.pretrained, weights="float32", device="cpu")
    sample = torch.stack(list(text_rows(base, arguments.train, 256, 4096)))
    model = tarry.convert(base, "eve", sample)
    report(arguments, {"the pretrained model + `eve`": model}, 4096)
    for title, own in (("base", base), ("one pass with eve", model)):
        print(f"{title}: loss {tarry.evaluate(own, arguments.test, context=CONTEXT, max_tokens=4096).loss:.4f}")


if __name__ == "__main__":
    run_experiments(__doc__, scratch, added)

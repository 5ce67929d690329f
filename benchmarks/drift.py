"""Measures how far the realised budget drifts from the request on other kinds of text, and what --hold costs.

    python benchmarks/drift.py runs/smol --prose wikitext2-test.txt

The code sample comes from Python's standard library.
"""

import argparse
import sysconfig
from pathlib import Path

from common import print_header, print_row

import tarry

CODE = [Path(sysconfig.get_path("stdlib")) / name for name in ("shutil.py", "argparse.py")]
PROMPTS = [
    "Once upon a time",
    "The history of",
    "In recent years,",
    "To make bread,",
    "Dear Sir,",
    "The team",
    "Why",
    "A",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prose", required=True)
    parser.add_argument("--budget", type=float, default=0.8)
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    model, budget = tarry.load(arguments.model), arguments.budget

    print_header("text", "realised", "realised, with hold", "perplexity", "perplexity, with hold")
    for name, data in (("prose", arguments.prose), ("code", CODE)):
        plain, held = (
            tarry.evaluate(model, data, budget=budget, hold=hold, max_tokens=arguments.tokens) for hold in (False, True)
        )
        realised = [f"{plain.budget_realised:.3f}", f"{held.budget_realised:.3f}"]
        print_row(name, *realised, f"{plain.perplexity:.2f}", f"{held.perplexity:.2f}")
    for name, temperature in (("generated text, sampled", 0.8), ("generated text, greedy", 0)):
        realised = []
        for hold in (False, True):
            generation = tarry.stream(
                model, PROMPTS, budget=budget, hold=hold, temperature=temperature, max_new_tokens=256
            )
            list(generation)
            realised.append(f"{generation.cost.budget:.3f}")
        print_row(name, *realised, "", "")


if __name__ == "__main__":
    main()

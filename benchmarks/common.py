"""What the experiments on small models share: their arguments, their runs and their tables."""

import argparse
from pathlib import Path

import tarry

QUIET = {"validate_every": 0, "validation_tokens": 2048, "device": "cpu"}
NARROW = {"width": 64, "ffn_width": 192, "heads": 4, "kv_heads": 2}


def run_experiments(description, *experiments, **named):
    named = {own.__name__: own for own in experiments} | named
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=named)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="runs are kept here, so the same command resumes")
    parser.add_argument("--seeds", type=int, default=3, help="for the experiments that repeat their runs")
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    for name in arguments.experiments:
        named[name](arguments)


def trained(arguments, name, method, data, **settings):
    tarry.train(method, data=data, out=arguments.out / name, **QUIET | settings)
    return tarry.load(arguments.out / name, device="cpu")


def header(*cells):
    print(f"\n| {' | '.join(cells)} |\n" + "| --- " * len(cells) + "|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)

"""Helpers that the benchmarks share: argument parsing, training runs and Markdown tables."""

import argparse
from pathlib import Path

import tarry

RUN_DEFAULTS = {"validate_every": 0, "validation_tokens": 2048, "device": "cpu"}
NARROW = {"width": 64, "ffn_width": 192, "heads": 4, "kv_heads": 2}


def run_experiments(description, *experiments, **named):
    """Runs the experiments that the command line names. An experiment's name is its function's, or its keyword."""
    named = {experiment.__name__: experiment for experiment in experiments} | named
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=named)
    parser.add_argument("--train", type=Path, required=True, help="the training text")
    parser.add_argument("--test", type=Path, required=True, help="the test text")
    parser.add_argument("--out", type=Path, required=True, help="runs are kept here, so the same command resumes")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds, where runs are repeated")
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    for name in arguments.experiments:
        named[name](arguments)


def train_and_load(arguments, name, method, data, **settings):
    tarry.train(method, data=data, out=arguments.out / name, **RUN_DEFAULTS | settings)
    return tarry.load(arguments.out / name, device="cpu")


def print_header(*cells):
    print(f"\n| {' | '.join(cells)} |\n" + "| --- " * len(cells) + "|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)

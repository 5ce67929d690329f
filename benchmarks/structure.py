"""Trains the models that induce structure, each beside its baseline, and prints the tables of docs/results.

    python benchmarks/structure.py listops logic --out runs/x
    python benchmarks/structure.py on-lstm som udgn --treebank gum/ --text prose.jsonl --out runs/x

The treebank folder holds *train, *dev and *test files, as .mrg and as .conllu. Runs are kept in the output folder, so
the same command resumes.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from common import cached_json, print_header, print_row

import tarry

LISTOPS, LOGIC = "task:listops,examples=400", "task:published-logic,examples=1000"


def trained(arguments, name, method, data, test, **settings):
    """Returns the run's test scores, with its number of parameters."""
    folder = arguments.out / name
    result = tarry.train(method, data=data, out=folder, progress=True, **{"device": "cpu"} | settings)
    scores = cached_json(folder / "test.json", lambda: asdict(tarry.evaluate(tarry.load(folder, device="cpu"), test)))
    return scores | {"parameters": f"{result['parameters']:,}"}


def split(arguments, name, suffix):
    return next(arguments.treebank.glob(f"*{name}{suffix}"))


def print_levels(runs):
    levels = next(iter(runs.values()))["levels"]
    names = [f"{'longer: ' * level['longer']}{level['level']}" for level in levels]
    print_header("accuracy by level", "parameters", *names, "F1")
    for name, run in runs.items():
        f1 = "" if run["f1"] is None else f"{run['f1']:.1f}"
        print_row(name, run["parameters"], *(f"{100 * level['accuracy']:.1f}" for level in run["levels"]), f1)
    print_row("majority", "", *(f"{100 * level['majority']:.1f}" for level in levels), "")
    print_trees({name: run for name, run in runs.items() if run["parsing"]})


def print_trees(runs):
    baselines = next(iter(runs.values()))["parsing"]["baselines"]
    rows = {f"{name}, {x}": scores for name, run in runs.items() for x, scores in run["parsing"]["readouts"].items()}
    print_header("trees", *next(iter(baselines.values())))
    for name, scores in (rows | baselines).items():
        print_row(name, *("" if score is None else f"{score:.1f}" for score in scores.values()))


def print_perplexities(runs):
    print_header("model", "parameters", "perplexity")
    for name, run in runs.items():
        print_row(name, run["parameters"], f"{run['perplexity']:.1f}")


def listops(arguments):
    """Short lists come first, because they teach the operators at a fraction of the cost.

    They get a shallow stack, since with slots to spare the memory learns to put off sums, and keeps those wrong trees.
    """
    runs, steps = {}, arguments.steps or 3000
    for method, shallow, deep in (("ordered-memory", {"slots": 3}, {"slots": 10}), ("lstm", {}, {})):
        short, data = arguments.out / f"listops-short-{method}", f"{LISTOPS},levels=1-2"
        tarry.train(method, data=data, out=short, steps=steps, device="cpu", progress=True, **shallow)
        later = {"start_from": short, "optimizer": "muon", "learning_rate": 0.004, "steps": steps // 2}
        runs[method] = trained(arguments, f"listops-{method}", method, LISTOPS, LISTOPS, **later, **deep)
    print_levels(runs)


def logic(arguments):
    methods = ("ordered-memory", "on-lstm", "lstm")
    print_levels({x: trained(arguments, f"logic-{x}", x, LOGIC, LOGIC, steps=arguments.steps or 2500) for x in methods})


def on_lstm(arguments):
    """The untrained model shows what the rule for reading trees gives by itself."""
    data, test = [split(arguments, "train", ".mrg"), *arguments.text], split(arguments, "test", ".mrg")
    shape, steps = {"width": 96, "hidden_width": 192}, arguments.steps or 2000
    runs = {x: trained(arguments, x, x, data, test, steps=steps, vocab_size=4000, **shape) for x in ("on-lstm", "lstm")}
    print_perplexities(runs)
    untrained = tarry.build("on-lstm", tokenizer=tarry.Tokenizer.load(arguments.out / "on-lstm"), **shape)
    print_trees({"on-lstm": runs["on-lstm"], "untrained": asdict(tarry.evaluate(untrained, test))})


def som(arguments):
    data, test = (split(arguments, name, ".mrg") for name in ("train", "test"))
    settings = {"steps": arguments.steps or 600}
    runs = {x: trained(arguments, f"som-{x}", "som", data, test, oracle=x, **settings) for x in ("dynamic", "static")}
    print_perplexities(runs | {"lstm": trained(arguments, "som-lstm", "lstm", data, test, width=64, **settings)})
    print_trees(runs)


def udgn(arguments):
    data, test = [split(arguments, "train", ".conllu"), *arguments.text], split(arguments, "test", ".conllu")
    settings = {"steps": arguments.steps or 6000, "vocab_size": 2000}
    runs = {x: trained(arguments, f"udgn-{x}", "udgn", data, test, graph=x, **settings) for x in ("parser", "uniform")}
    print_perplexities(runs)
    print_trees({"udgn": runs["parser"]})


def main():
    experiments = {x.__name__.replace("_", "-"): x for x in (listops, logic, on_lstm, som, udgn)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--treebank", type=Path)
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="more training text, which needs no trees")
    parser.add_argument("--steps", type=int, help="in place of each experiment's own number")
    arguments = parser.parse_args()
    if arguments.treebank is None and {"on-lstm", "som", "udgn"} & set(arguments.experiments):
        parser.error("this experiment needs --treebank")
    for name in arguments.experiments:
        experiments[name](arguments)


if __name__ == "__main__":
    main()

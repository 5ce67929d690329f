"""Runs the comparisons in benchmarks/comparisons, and prints the tables of docs/results.md.

    python benchmarks/findings.py routing capacity surprise best \\
        --train prose.jsonl --test wikitext2-test.txt --out runs/findings
    python benchmarks/findings.py parts --train prose.jsonl --test wikitext2-valid.txt --out runs/findings

The comparisons share their runs. Each one's report and figures are copied to a folder named after it.
In a report, the key `entrant` is a candidate and `flattery` is the non-causal gain.
"""

import shutil
import statistics
import tomllib
from pathlib import Path

from common import print_header, print_row, run_experiments

import tarry
from tarry.study.summary import mean_and_margin, paired_difference

DEFINITIONS = Path(__file__).parent / "comparisons"
SIZES = {"64": {"width": 64, "ffn_width": 192}, "128": {}}
CORRELATIONS = {  # a signal of `tarry.diagnose`, and the loss that it is correlated with
    "expected, next-token loss": ("expected_change", "next_loss"),
    "unexpected, next-token loss": ("unexpected_change", "next_loss"),
    "unexpected, current-token loss": ("unexpected_change", "own_loss"),
}


def run_comparison(arguments, name, title=None, **settings):
    definition = tomllib.loads((DEFINITIONS / f"{name}.toml").read_text())
    definition["compare"].setdefault("seeds", arguments.seeds)
    data = {"data": arguments.train, "test": arguments.test}
    report = tarry.compare(**data, out=arguments.out, progress=True, settings=definition | settings)
    report_folder = arguments.out / (title or name)
    report_folder.mkdir(exist_ok=True)
    for path in (*arguments.out.glob("report.*"), *arguments.out.glob("*.svg")):
        shutil.copy(path, report_folder)
    return report


def runs_of(report, candidate):
    return [run for run in report["runs"] if run["entrant"] == candidate]


def with_margin(mean, margin, spec=".3f"):
    if mean is None:
        return ""
    return format(mean, spec) if margin is None else f"{mean:{spec}} ± {margin:{spec.lstrip('+')}}"


def format_difference(report, candidate, baseline, metric="loss"):
    """The difference is in bold if it is beyond the noise between seeds."""
    result = paired_difference(runs_of(report, candidate), runs_of(report, baseline), metric)
    text = "" if candidate == baseline else with_margin(result["difference"], result["difference_margin"], "+.3f")
    return f"**{text}**" if result["verdict"] in ("better", "worse") else text


def format_non_causal_gain(row):
    return with_margin(row["flattery"] or None, row["flattery_margin"], "+.3f")


def print_losses(report, *baselines):
    differences = [f"minus `{baseline}`" for baseline in baselines]
    print_header("candidate", "MFLOP", "parameters", "learning rate", "loss", *differences)
    for row in report["entrants"]:
        print_row(
            f"`{row['entrant']}`",
            f"{row['flops_per_token'] / 1e6:.2f}",
            f"{row['parameters'] / 1e6:.2f}M",
            str(row["learning_rate"]),
            with_margin(row["loss"], row["loss_margin"]),
            *(format_difference(report, row["entrant"], baseline) for baseline in baselines),
        )


def routing(arguments):
    print_losses(run_comparison(arguments, "routing"), "dense-3-layers", "mod")


def capacity(arguments):
    """Prints three columns for each width. The row of `dense` shows its loss, in brackets, in place of a difference."""
    reports = [run_comparison(arguments, "capacity", title=f"capacity-{name}", **size) for name, size in SIZES.items()]
    columns = ("budget", "minus `dense`", "non-causal gain")
    print_header("candidate", *(f"{name}: {column}" for name in SIZES for column in columns))
    for rows in zip(*(report["entrants"] for report in reports), strict=True):
        cells = []
        for row, report in zip(rows, reports, strict=True):
            difference = format_difference(report, row["entrant"], "dense") or f"({row['loss']:.3f})"
            cells += [f"{row['budget_realised']:.2f}", difference, format_non_causal_gain(row)]
        print_row(without_setting_names(rows[0]["entrant"]), *cells)


def without_setting_names(label):
    method, *values = (part.rpartition("=")[2] for part in label.split(", "))
    return ", ".join([f"`{method}`", *values])


def surprise(arguments):
    """Prints the diagnosis of surprise, as means over the seeds and the routed layers."""
    report = run_comparison(arguments, "routing")
    print_header("candidate", "used share of the residual", "if isotropic", "top direction", *CORRELATIONS)
    for candidate, curves in report["curves"].items():
        if "expected_gate" in curves:
            models = (tarry.load(arguments.out / run["folder"], device="cpu") for run in runs_of(report, candidate))
            by_seed = [mean_over_layers(tarry.diagnose(model, arguments.test, context=128)) for model in models]
            cells = [with_margin(*mean_and_margin(values), ".2f") for values in zip(*by_seed, strict=True)]
            print_row(f"`{candidate}`", *cells)


def mean_over_layers(diagnosis):
    residuals = [row for row in diagnosis["isotropy"] if row["of"] == "residual"]
    columns = [[row[name] for row in residuals] for name in ("used_share", "if_isotropic", "top_direction")]
    for signal, loss in CORRELATIONS.values():
        columns.append([row[loss] for row in diagnosis["tracking"] if row["signal"] == signal])
    return [statistics.mean(values) for values in columns]


def parts(arguments):
    print_losses(run_comparison(arguments, "parts"), "dense")


def best(arguments):
    print_losses(run_comparison(arguments, "best"), "dense")


if __name__ == "__main__":
    run_experiments(__doc__, routing, capacity, surprise, parts, best)

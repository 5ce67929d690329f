"""Runs the comparisons in benchmarks/comparisons, and prints the tables of docs/results.md.

    python benchmarks/findings.py capacity best --train prose.jsonl --test wikitext2-test.txt --out runs/findings
    python benchmarks/findings.py parts --train prose.jsonl --test wikitext2-valid.txt --out runs/findings

The comparisons share their runs. Each one's report and figures are copied to a folder named after it.
In a report, the key `entrant` is a candidate and `flattery` is the non-causal gain.
"""

import shutil
import tomllib
from pathlib import Path

from common import print_header, print_row, run_experiments

import tarry
from tarry.study.summary import paired_difference

DEFINITIONS = Path(__file__).parent / "comparisons"
SIZES = {"64": {"width": 64, "ffn_width": 192}, "128": {}}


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


def format_difference(report, candidate):
    """The loss minus `dense`'s, which is in bold if it is beyond the noise between seeds."""
    result = paired_difference(runs_of(report, candidate), runs_of(report, "dense"), "loss")
    text = "" if candidate == "dense" else with_margin(result["difference"], result["difference_margin"], "+.3f")
    return f"**{text}**" if result["verdict"] in ("better", "worse") else text


def format_non_causal_gain(row):
    return with_margin(row["flattery"] or None, row["flattery_margin"], "+.3f")


def print_losses(report):
    print_header("candidate", "MFLOP", "parameters", "learning rate", "loss", "minus `dense`")
    for row in report["entrants"]:
        print_row(
            f"`{row['entrant']}`",
            f"{row['flops_per_token'] / 1e6:.2f}",
            f"{row['parameters'] / 1e6:.2f}M",
            str(row["learning_rate"]),
            with_margin(row["loss"], row["loss_margin"]),
            format_difference(report, row["entrant"]),
        )


def capacity(arguments):
    """Prints three columns for each width. The row of `dense` shows its loss, in brackets, in place of a difference."""
    reports = [run_comparison(arguments, "capacity", title=f"capacity-{name}", **size) for name, size in SIZES.items()]
    columns = ("budget", "minus `dense`", "non-causal gain")
    print_header("candidate", *(f"{name}: {column}" for name in SIZES for column in columns))
    for rows in zip(*(report["entrants"] for report in reports), strict=True):
        cells = []
        for row, report in zip(rows, reports, strict=True):
            difference = format_difference(report, row["entrant"]) or f"({row['loss']:.3f})"
            cells += [f"{row['budget_realised']:.2f}", difference, format_non_causal_gain(row)]
        print_row(without_setting_names(rows[0]["entrant"]), *cells)


def without_setting_names(label):
    method, *values = (part.rpartition("=")[2] for part in label.split(", "))
    return ", ".join([f"`{method}`", *values])


def parts(arguments):
    print_losses(run_comparison(arguments, "parts"))


def best(arguments):
    print_losses(run_comparison(arguments, "best"))


if __name__ == "__main__":
    run_experiments(__doc__, capacity, parts, best)

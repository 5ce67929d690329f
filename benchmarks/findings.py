"""The comparisons in benchmarks/comparisons, as the tables of docs/findings.md.

    python benchmarks/findings.py routing capacity surprise papers recall best \\
        --train prose.jsonl --test wikitext2-test.txt --out runs/findings
    python benchmarks/findings.py parts --train prose.jsonl --test wikitext2-valid.txt --out runs/findings

They share their runs. Each one's report and pictures are copied to a folder of its name.
"""

import shutil
import statistics
import tomllib
from collections import defaultdict
from pathlib import Path

from common import header, row, run_experiments

import tarry
from tarry.study.summary import difference, interval

DEFINITIONS = Path(__file__).parent / "comparisons"
SIZES = {"64": {"width": 64, "ffn_width": 192}, "128": {}}
RECALL = {"8 pairs": ("task:recall,levels=4+8,symbols=32", 400), "16 pairs": ("task:recall", 200)}


def compared(arguments, name, task=None, title=None, **settings):
    definition = tomllib.loads((DEFINITIONS / f"{name}.toml").read_text())
    definition["compare"].setdefault("seeds", arguments.seeds)
    data = {"data": task} if task else {"data": arguments.train, "test": arguments.test}
    report = tarry.compare(**data, out=arguments.out, progress=True, settings=definition | settings)
    (kept := arguments.out / (title or name)).mkdir(exist_ok=True)
    for path in (*arguments.out.glob("report.*"), *arguments.out.glob("*.svg")):
        shutil.copy(path, kept)
    return report


def runs_of(report, entrant):
    return [run for run in report["runs"] if run["entrant"] == entrant]


def spread(mean, margin, form=".3f"):
    return "" if mean is None else format(mean, form) + ("" if margin is None else f" ± {margin:{form.lstrip('+')}}")


def against(report, entrant, other, metric="loss"):
    """In bold if it is beyond the noise."""
    found = difference(runs_of(report, entrant), runs_of(report, other), metric)
    text = "" if entrant == other else spread(found["difference"], found["difference_margin"], "+.3f")
    return f"**{text}**" if found["verdict"] in ("better", "worse") else text


def table(report, *others):
    header("entrant", "MFLOP", "parameters", "rate", "loss", *(f"less `{other}`" for other in others))
    for own in report["entrants"]:
        costs = f"{own['flops_per_token'] / 1e6:.2f}", f"{own['parameters'] / 1e6:.2f}M", str(own["learning_rate"])
        differences = (against(report, own["entrant"], other) for other in others)
        row(f"`{own['entrant']}`", *costs, spread(own["loss"], own["loss_margin"]), *differences)


def routing(arguments):
    table(compared(arguments, "routing"), "dense-3-layers", "mod")


def capacity(arguments):
    """For each size: the realised budget, the loss less that of `dense` (whose own is in brackets), and flattery."""
    reports = [compared(arguments, "capacity", title=f"capacity-{name}", **size) for name, size in SIZES.items()]
    header("entrant", *(f"{name}: {column}" for name in SIZES for column in ("budget", "less `dense`", "flattery")))
    for rows in zip(*(report["entrants"] for report in reports), strict=True):
        cells = [
            (
                f"{own['budget_realised']:.2f}",
                against(report, own["entrant"], "dense") or f"({own['loss']:.3f})",
                spread(own["flattery"] or None, own["flattery_margin"], "+.3f"),
            )
            for own, report in zip(rows, reports, strict=True)
        ]
        row(short(rows[0]["entrant"]), *(cell for own in cells for cell in own))


def short(entrant):
    method, *values = (part.rpartition("=")[2] for part in entrant.split(", "))
    return ", ".join([f"`{method}`", *values])


def surprise(arguments):
    """Means over the seeds and the routed layers."""
    report = compared(arguments, "routing")
    gated = [name for name, curves in report["curves"].items() if "expected_gate" in curves]
    header("entrant", "flattery", "expected less unexpected gate, by step")
    for own in report["entrants"]:
        curves = report["curves"][own["entrant"]]
        pairs = zip(curves.get("expected_gate", ()), curves.get("unexpected_gate", ()), strict=True)
        gaps = [f"{x[0]}: {x[1] - y[1]:+.2f}" for x, y in pairs if x[0] in (10, 100, 150, 200, 300, 400)]
        if own["flattery"]:
            row(f"`{own['entrant']}`", spread(own["flattery"], own["flattery_margin"], "+.3f"), "; ".join(gaps))

    header("entrant", "used share of the residual", "if isotropic", "top direction", *CORRELATIONS)
    for name in gated:
        models = (tarry.load(arguments.out / run["folder"], device="cpu") for run in runs_of(report, name))
        diagnoses = [measures(tarry.diagnose(model, arguments.test, context=128)) for model in models]
        row(f"`{name}`", *(spread(*interval(values), ".2f") for values in zip(*diagnoses, strict=True)))


CORRELATIONS = {
    "expected, next loss": ("expected_change", "next_loss"),
    "unexpected, next loss": ("unexpected_change", "next_loss"),
    "unexpected, own loss": ("unexpected_change", "own_loss"),
}


def measures(diagnosis):
    residuals = [own for own in diagnosis["isotropy"] if own["of"] == "residual"]
    isotropy = [[own[name] for own in residuals] for name in ("used_share", "if_isotropic", "top_direction")]
    tracking = [[x[loss] for x in diagnosis["tracking"] if x["signal"] == name] for name, loss in CORRELATIONS.values()]
    return [statistics.mean(values) for values in isotropy + tracking]


def papers(arguments):
    table(compared(arguments, "papers"), "dense", "eve-twin")


def recall(arguments):
    cells = defaultdict(list)
    for name, (task, steps) in RECALL.items():
        report = compared(arguments, "recall", task, f"recall-{name.split()[0]}", steps=steps)
        for own in report["entrants"]:
            runs = runs_of(report, own["entrant"])
            for shares in ([run["accuracy"] for run in runs], [run["levels"][-1]["accuracy"] for run in runs]):
                cells[own["entrant"]].append(spread(*interval([100 * share for share in shares]), ".1f"))
            curve = report["curves"][own["entrant"]]["validation_loss"]
            cells[own["entrant"]].append(str(next((step for step, loss, _ in curve if loss < 0.1), "")))
    header("entrant", *(title for name in RECALL for title in (f"up to {name}", "twice as many", "learned by step")))
    for entrant, own in cells.items():
        row(f"`{entrant}`", *own)


def parts(arguments):
    table(compared(arguments, "parts"), "dense")


def best(arguments):
    table(compared(arguments, "best"), "dense")


if __name__ == "__main__":
    run_experiments(__doc__, routing, capacity, surprise, papers, recall, parts, best)

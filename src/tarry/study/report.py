"""A comparison's report: one page, and the same numbers as JSON and CSV."""

from pathlib import Path

from tarry.files import write_json
from tarry.study import plots
from tarry.study.documents import page, table, write
from tarry.study.summary import COSTS, Record

GATE_LINES = {"expected_gate": "-", "unexpected_gate": ":"}


def write_report(folder: Path, result: Record) -> None:
    rows, metric, curves = result["entrants"], result["metric"], result["curves"]
    write_json(folder / "report.json", result)
    write(folder / "report.csv", table(rows))
    write(folder / "runs.csv", table(_flat(run) for run in (*result["runs"], *result["failures"])))
    points = (
        {"entrant": entrant, "curve": name, "step": step, "mean": mean, "margin": margin}
        for entrant, own in curves.items()
        for name, points in own.items()
        for step, mean, margin in points
    )
    write(folder / "curves.csv", table(points))
    write(folder / "frontier.svg", plots.frontier(rows, metric, "flops_per_token", legend=True))
    (folder / "gates.svg").unlink(missing_ok=True)
    if gates := plots.curves(curves, GATE_LINES, "mean gate", legend=True):
        write(folder / "gates.svg", gates)
    figures = {
        "frontiers": {plots.AXES[cost][0]: plots.frontier(rows, metric, cost) for cost in COSTS},
        "learning": plots.curves(curves, {"validation_loss": "o-"}, "validation loss (nats)"),
        "gating": plots.curves(curves, GATE_LINES, "mean gate"),
    }
    names = {"metric_name": plots.METRICS[metric], "colour": plots.colour, "axes": plots.AXES}
    write(folder / "report.html", page("comparison.html", **result, figures=figures, **names))


def _flat(run: Record) -> Record:
    levels = {f"{'longer ' * x['longer']}level {x['level']}": x["accuracy"] for x in run.get("levels", ())}
    return {name: value for name, value in run.items() if name != "levels"} | levels

"""Writes a comparison's report: an HTML page, its figures, and the same numbers as JSON and CSV."""

from pathlib import Path

from tarry.files import make_folder, read_json, write_bytes, write_json
from tarry.study import plots
from tarry.study.plan import digest
from tarry.study.rendering import render_csv, render_html
from tarry.study.summary import Record, known_costs

REPORT = "report.json"  # It is deleted first and written last, so it stands only beside its own whole report.
FILES = ("report.html", "report.csv", "runs.csv", "curves.csv", "frontier.svg", "gates.svg", REPORT)
EARLIER_REPORTS = "earlier-reports"
GATE_LINE_STYLES = {"expected_gate": "-", "unexpected_gate": ":"}


def write_report(folder: Path, result: Record) -> None:
    rows, metric, curves = result["entrants"], result["metric"], result["curves"]
    _keep_earlier_report(folder, result)
    for name in reversed(FILES):
        (folder / name).unlink(missing_ok=True)
    write_bytes(folder / "report.csv", render_csv(rows))
    write_bytes(folder / "runs.csv", render_csv(map(_flatten_levels, [*result["runs"], *result["failures"]])))
    curve_points = (
        {"entrant": label, "curve": name, "step": step, "mean": mean, "margin": margin}
        for label, by_name in curves.items()
        for name, points in by_name.items()
        for step, mean, margin in points
    )
    write_bytes(folder / "curves.csv", render_csv(curve_points))

    write_bytes(folder / "frontier.svg", plots.plot_frontier(rows, metric, "flops_per_token", legend=True))
    if gates := plots.plot_curves(curves, GATE_LINE_STYLES, "mean gate", legend=True):
        write_bytes(folder / "gates.svg", gates)

    figures = {
        "frontiers": {
            plots.COST_AXES[cost].title: plots.plot_frontier(rows, metric, cost) for cost in known_costs(rows)
        },
        "learning": plots.plot_curves(curves, {"validation_loss": "o-"}, "validation loss (nats)"),
        "gates": plots.plot_curves(curves, GATE_LINE_STYLES, "mean gate"),
    }
    page = render_html(
        "comparison.html",
        **result,
        figures=figures,
        metric_title=plots.metric_title(metric, rows[0]["loss_kind"]),
        candidate_colour=plots.candidate_colour,
        cost_axes={cost: plots.COST_AXES[cost] for cost in known_costs(rows)},
    )
    write_bytes(folder / "report.html", page)
    write_json(folder / REPORT, result)


def _keep_earlier_report(folder: Path, result: Record) -> None:
    """Copies the report of another comparison to a folder of its own, since it is about to be replaced."""
    if not (folder / REPORT).exists() or (name := _digest(read_json(folder / REPORT))) == _digest(result):
        return
    make_folder(kept := folder / EARLIER_REPORTS / name)
    for file in (folder / each for each in FILES):
        if file.exists():
            write_bytes(kept / file.name, file.read_bytes())


def _digest(result: Record) -> str:
    """Repeating a comparison changes only its timings, and gives the same digest."""
    return digest([[run.get(key) for key in ("entrant", "folder", "loss")] for run in result.get("runs", ())])


def _flatten_levels(run: Record) -> Record:
    """Replaces a run's list of task levels with one accuracy column for each level."""
    row = {key: value for key, value in run.items() if key != "levels"}
    for level in run.get("levels", ()):
        prefix = "longer " if level["longer"] else ""
        row[f"{prefix}level {level['level']}"] = level["accuracy"]
    return row

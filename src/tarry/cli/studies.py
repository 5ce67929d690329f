"""The commands that run experiments and look inside a model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tarry
from tarry.cli import findings, options, printing

app = typer.Typer()


@app.command()
def compare(
    methods: Annotated[
        str | None, Option(help="The first is the baseline. [default: dense and six others]", metavar="A,B,C")
    ] = None,
    data: options.DataOrTask = None,
    test: Annotated[
        list[Path] | None, Option(help="Score on this; repeatable. [default: held-out data]", metavar="PATH")
    ] = None,
    out: Annotated[Path, Option(help="Gets the report and the runs.", metavar="DIR")] = Path("runs/compare"),
    steps: options.Steps = None,
    seeds: Annotated[int | None, Option(help="Runs of each entrant. [default: 3]", metavar="N")] = None,
    match: Annotated[
        str | None, Option(help="shape, parameters, training-flops or inference-flops. [default: shape]")
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(help="An entrant for each value of a setting; repeatable.", metavar="KEY=A,B")
    ] = None,
    learning_rates: Annotated[
        str | None, Option(help="Give each entrant its best of these, by validation loss.", metavar="A,B")
    ] = None,
    estimate: Annotated[bool, Option("--estimate", help="Only show the entrants and the time.")] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Train several methods alike, and report on them. The same command again resumes."""
    flags = {"methods": methods, "steps": steps, "seeds": seeds, "match": match, "learning_rates": learning_rates}
    settings = options.settings(config, assignments, **flags, **options.sweeps(sweep))
    result = tarry.compare(
        data=data or (), test=test or (), out=out, estimate_only=estimate, progress=True, settings=settings
    )
    printing.as_json(result) if json else findings.estimate(result) if estimate else findings.comparison(result)


@app.command()
def inspect(
    model: options.Model,
    text: Annotated[str, Argument(metavar="TEXT")],
    budget: options.Budget = None,
    hold: options.Hold = False,
    out: Annotated[
        list[Path] | None, Option(help="Also write a .html, .svg, .png, .csv or .json; repeatable.", metavar="FILE")
    ] = None,
    show: Annotated[
        list[str] | None, Option(help="A map to print, or all; repeatable. [default: compute]", metavar="NAME")
    ] = None,
    samples: Annotated[int, Option(help="Noisy passes behind the uncertainty.", metavar="S")] = 8,
    seed: Annotated[int, Option(help="Of the model's noise, if it has any.", metavar="N")] = 0,
    changes: options.Changes = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Show where each token's compute went."""
    from tarry.cli import heat_map
    from tarry.study.pictures import check_suffix

    for path in out or ():
        check_suffix(path)
    loaded = tarry.load(model, weights=weights, device=device, settings=options.settings(None, changes))
    result = tarry.inspect(loaded, text, budget=budget, hold=hold, samples=samples, seed=seed)
    for path in out or ():
        tarry.save_inspection(result, path)
    printing.as_json(result) if json else heat_map.inspection(result, show or ["compute"])


@app.command()
def diagnose(
    model: options.Model,
    data: Annotated[list[Path], Option(help=f"{options.TEXT}.", metavar="PATH")],
    budget: options.Budget = None,
    context: options.Context = None,
    max_tokens: Annotated[int, Option(help="Read only this many tokens.")] = 16_384,
    text_field: options.TextField = "text",
    weights: options.Weights = None,
    device: options.Device = "auto",
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Are the updates isotropic, and does surprise track the loss?"""
    loaded = tarry.load(model, weights=weights, device=device)
    result = tarry.diagnose(
        loaded, data, budget=budget, context=context, max_tokens=max_tokens, text_field=text_field, progress=True
    )
    printing.as_json(result) if json else findings.diagnosis(result)


@app.command()
def sizes(
    data: Annotated[list[Path], Option(help="task:NAME, or text; repeatable.", metavar="PATH")],
    out: Annotated[Path, Option(help="Gets a run folder for each size.", metavar="DIR")],
    size: Annotated[
        list[str] | None, Option(help="Repeatable. [default: 16x2, 32x2, 64x2, 128x2]", metavar="WIDTHxLAYERS")
    ] = None,
    tolerance: Annotated[float, Option(help="How far above the best validation loss is good enough.")] = 0.01,
    method: Annotated[str | None, Option(help="See `tarry methods`. [default: dense]", metavar="M")] = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Train several sizes, and name the smallest that is sufficient. The same command again resumes."""
    settings = options.settings(config, assignments, method=method, steps=steps, seed=seed)
    result = tarry.sweep_sizes(data, out=out, sizes=size, tolerance=tolerance, progress=True, settings=settings)
    printing.as_json(result) if json else findings.sweep(result)

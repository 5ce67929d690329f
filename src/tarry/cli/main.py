"""The `tarry` command. The library is imported inside each command, so that `--help` is instant."""

import io
import logging
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tarry
from tarry.cli import analyses, ecosystem, options, printing, studies
from tarry.errors import TarryError

app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tarry {tarry.__version__}")
        raise typer.Exit


@app.callback()
def _tarry(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
    plugin: options.Plugins = None,
) -> None:
    """Language models that spend compute only where a token needs it."""


@app.command()
def train(
    method: Annotated[str | None, Option(help="See `tarry methods`. [default: sdt]", metavar="M")] = None,
    data: options.DataOrTask = None,
    out: Annotated[Path | None, Option(help="The run's folder. [default: runs/M]", metavar="DIR")] = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    start_from: Annotated[str | None, Option("--from", help="Fine-tune this model.", metavar="MODEL")] = None,
    tensorboard: options.TensorBoard = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the parameters, FLOPs and memory.")] = False,
    processes: Annotated[int | None, Option(help="That a dry run reckons with. [default: 1]", metavar="N")] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Train or fine-tune, then calibrate. The same command again resumes."""
    flags = {"method": method, "steps": steps, "seed": seed, "tensorboard": tensorboard or None}
    settings = options.settings(config, assignments, **flags)
    if dry_run:
        cost = tarry.dry_run(start_from=start_from, processes=1 if processes is None else processes, settings=settings)
        printing.as_json(cost) if json else printing.dry_run(cost)
        return
    if processes is not None:
        raise TarryError(f"--processes is for --dry-run; to train, run torchrun --nproc-per-node {processes} -m tarry")
    result = tarry.train(data=data or (), out=out, start_from=start_from, progress=True, settings=settings)
    if printing.speaks():
        printing.as_json(result) if json else printing.run_result(result)


@app.command()
def retrofit(
    model: options.Model,
    out: Annotated[Path, Option(help="The run's folder.", metavar="DIR")],
    method: Annotated[str | None, Option(help="A method, prune or hybrid. [default: predictive]", metavar="M")] = None,
    data: options.Data = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    budget: Annotated[
        float | None, Option(help="The default budget; for prune, the share to keep.", metavar="B")
    ] = None,
    max_loss: Annotated[
        str | None, Option(help="Default to the lowest budget within this loss of perplexity.", metavar="5%")
    ] = None,
    keep: Annotated[
        int | None, Option(help="For hybrid: layers that keep softmax attention. [default: a quarter]", metavar="K")
    ] = None,
    tensorboard: options.TensorBoard = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Make a pretrained model cheaper. The same command again resumes."""
    flags = {"method": method, "steps": steps, "seed": seed, "budget": budget, "max_loss": max_loss, "keep": keep}
    settings = options.settings(config, assignments, **flags, tensorboard=tensorboard or None)
    result = tarry.retrofit(model, out=out, data=data or (), progress=True, settings=settings)
    if printing.speaks():
        printing.as_json(result) if json else printing.retrofit_result(result)


@app.command("eval")
def evaluate(
    model: options.Model,
    data: Annotated[list[Path], Option(help=f"{options.TEXT}; or task:NAME.", metavar="PATH")],
    budget: options.Budget = None,
    hold: options.Hold = False,
    context: options.Context = None,
    max_tokens: Annotated[int | None, Option(help="Read only this many tokens.")] = None,
    teacher: Annotated[
        bool, Option("--teacher", help="A diagnostic: select as in training, seeing the future.")
    ] = False,
    samples: Annotated[
        int | None, Option(help="Also measure uncertainty, over this many passes with their own noise.", metavar="S")
    ] = None,
    seed: Annotated[int, Option(help="Of the model's noise, if it has any.", metavar="N")] = 0,
    gates: Annotated[bool, Option("--gates", help="Also analyse value gates, and shut or flatten them.")] = False,
    gate_layer: Annotated[int | None, Option(help="Intervene on this layer's gates only.", metavar="N")] = None,
    gate_head: Annotated[int | None, Option(help="Intervene on this head's gates only.", metavar="N")] = None,
    text_field: options.TextField = "text",
    changes: options.Changes = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Measure quality and cost on text."""
    loaded = tarry.load(model, weights=weights, device=device, settings=options.settings(None, changes))
    reading: dict[str, Any] = {"context": context, "max_tokens": max_tokens, "text_field": text_field}
    reading |= {"budget": budget, "seed": seed}
    analysed = {}
    if gates or gate_layer is not None or gate_head is not None:
        if hold or teacher:
            raise TarryError("gates are analysed under plain causal routing; leave --hold and --teacher out")
        interventions = [
            tarry.gate_intervention(loaded, data, kind, layer=gate_layer, head=gate_head, **reading)
            for kind in ("zero", "mean")
        ]
        analysed["gates"] = tarry.gate_usage(loaded, data, **reading) | {"interventions": interventions}
    routing: Any = "teacher" if teacher else "causal"
    scored = tarry.evaluate(loaded, data, hold=hold, routing=routing, samples=samples, progress=True, **reading)
    result = asdict(scored) | analysed
    printing.as_json(result) if json else analyses.evaluation(result)


@app.command()
def generate(
    model: options.Model,
    prompts: Annotated[
        list[str], Argument(help="One prompt is streamed; several run as a batch.", metavar="PROMPT...")
    ],
    budget: options.Budget = None,
    hold: options.Hold = False,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a message, in the model's chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message for --chat.")] = None,
    max_new_tokens: Annotated[int, Option(help="For each prompt.", metavar="N")] = 128,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens with this much probability.")] = 1.0,
    seed: Annotated[int, Option(help="Of the sampling, and of the model's noise.", metavar="N")] = 0,
    stop: Annotated[list[str] | None, Option(help="End at this text; repeatable.")] = None,
    samples: Annotated[
        int | None, Option(help="Average this many noisy passes, and report each token's uncertainty.", metavar="S")
    ] = None,
    changes: options.Changes = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Continue a prompt, streaming the text."""
    loaded = tarry.load(model, weights=weights, device=device, settings=options.settings(None, changes))
    generation = tarry.stream(
        loaded,
        prompts,
        budget=budget,
        hold=hold,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
        chat=chat,
        system=system,
        samples=samples,
    )
    requested = loaded.default_budget if budget is None else budget
    printing.generation(generation, prompts, requested, json, loaded.require_tokenizer().token_bytes)


@app.command()
def bench(
    model: options.Model,
    budget: Annotated[
        list[float] | None, Option(help="Repeatable. [default: the model's, 0.8 and 0.6]", metavar="B")
    ] = None,
    batch_size: Annotated[list[int] | None, Option(help="Rows at once; repeatable. [default: 1]", metavar="N")] = None,
    context: Annotated[
        list[int] | None, Option(help="Tokens to prefill in each row; repeatable. [default: 512]", metavar="N")
    ] = None,
    new_tokens: Annotated[int | None, Option(help="Tokens to decode after them. [default: 64]", metavar="N")] = None,
    rounds: Annotated[int, Option(help="Timed rounds, each on other text.", metavar="N")] = 5,
    path: Annotated[str, Option(help="auto; or native or pytorch, for every row alike.")] = "auto",
    data: options.Data = None,
    text_field: options.TextField = "text",
    changes: options.Changes = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Measure time and memory, beside the dense model."""
    result = tarry.bench(
        tarry.load(model, weights=weights, device=device, settings=options.settings(None, changes)),
        budget or (),
        batch_sizes=batch_size or (1,),
        contexts=context or (),
        new_tokens=new_tokens,
        rounds=rounds,
        data=data or (),
        text_field=text_field,
        path=path,
        progress=True,
    )
    printing.as_json(result) if json else printing.bench(result)


app.add_typer(studies.app)
app.add_typer(ecosystem.app)


@app.command()
def methods(
    name: Annotated[str | None, Argument(help="Show only this method.")] = None,
    plugin: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """List the methods, with their sources and settings."""
    described = [tarry.describe(method) for method in ([name] if name else tarry.methods())]
    printing.as_json(described) if json else printing.methods(described)


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake that the user can mend, 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    logger, handler = logging.getLogger("tarry"), printing.Notices()
    logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character is no reason to lose a result
        sys.stdout.reconfigure(errors="replace")
    try:
        status = app(arguments or ["--help"], prog_name="tarry", standalone_mode=False) or 0
    except TarryError as error:
        return printing.mistake(str(error))
    except typer.TyperException as error:
        return printing.mistake(f"{error.format_message().rstrip('.')} (see --help)")
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        return printing.mistake(f"{error.filename or 'the system'}: {error.strerror or error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        return printing.mistake("out of memory; use shorter rows, more accumulation or a smaller model")
    finally:
        logger.removeHandler(handler)
    if status == 130:
        print("tarry: interrupted; the same command resumes a run", file=sys.stderr)
    return status

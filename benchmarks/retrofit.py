"""Retrofits one model in several ways, and compares each result with the base model.

    python benchmarks/retrofit.py --fit prose.jsonl --test wikitext2-test.txt --lambada lambada-test.jsonl --out runs/x

Runs and measurements are kept in the output folder, so the same command resumes. Run it on an idle machine: it
times each fit.
"""

import argparse
import json
import math
from itertools import islice
from pathlib import Path

import torch
from common import cached_json, print_header, print_row, score_lambada, spread_windows, timed_command

import tarry

CONTEXT = 512
BUDGETS = (0.9, 0.8, 0.7)
# Each run's flags, and the budgets at which it is scored. A pruned model is dense, so it has only budget 1.
RUNS = {
    "predictive": ("", (*BUDGETS, 0.5)),
    "predictive-tuned": ("--steps 20", BUDGETS),
    **{f"prune-{budget}-tuned": (f"--method prune --budget {budget} --steps 20", (1,)) for budget in BUDGETS},
    "predictive-no-data": ("", (0.8,)),
    "predictive-drop": ("--set keys=drop", (0.8,)),
    "random": ("--method random", (0.8,)),
    "early-exit": ("--method early-exit", (0.9, 0.8)),
}
ON_LAMBADA = {("predictive", 0.9), ("predictive", 0.8), ("prune-0.8-tuned", 1)}


def fit(name, arguments):
    """Runs one retrofit in a separate process, and returns its time and peak memory."""
    data = [] if name.endswith("no-data") else ["--data", arguments.fit]
    command = ["retrofit", arguments.model, "--out", arguments.out / name, *data, "--method", "predictive"]
    return timed_command([*command, *RUNS[name][0].split()])  # A later --method replaces this one.


@torch.no_grad()
def score_text(model, budget, windows):
    loss_sum, top_tokens, budget_sum, kv_bytes = 0.0, [], 0.0, 0
    for window in windows:
        output = model(window[None, :-1], budget=budget)
        loss_sum += torch.nn.functional.cross_entropy(output.logits[0], window[1:].to(model.device)).item()
        top_tokens += output.logits[0].argmax(-1).tolist()
        budget_sum += output.cost.budget
        kv_bytes += output.cost.kv_bytes
    # Compute is counted in layers, which makes a pruned model comparable with the others.
    layers = budget_sum / len(windows) * model.config.shape.layers
    return {"perplexity": math.exp(loss_sum / len(windows)), "layers": layers, "kv_bytes": kv_bytes, "top": top_tokens}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--lambada", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--test-tokens", type=int, default=16_384)
    parser.add_argument("--passages", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    base = tarry.load(arguments.model)
    ids = base.tokenizer.encode(arguments.test.read_text(encoding="utf-8"))
    windows = spread_windows(torch.tensor(ids), CONTEXT, arguments.test_tokens)

    def measure(name, model, budget):
        path = arguments.out / f"{name}-{budget}-{arguments.test.stem}-{arguments.test_tokens}.json"
        return cached_json(path, lambda: score_text(model, budget, windows))

    def lambada(name, model, budget):
        if arguments.lambada is None:
            return ""
        with arguments.lambada.open(encoding="utf-8") as file:
            passages = [json.loads(line)["text"] for line in islice(file, arguments.passages)]
        path = arguments.out / f"{name}-{budget}-lambada-{arguments.passages}.json"
        return f"{cached_json(path, lambda: score_lambada(model, budget, passages)):.1%}"

    reference = measure("base", base, 1)
    print(f"The base model: perplexity {reference['perplexity']:.2f}, LAMBADA {lambada('base', base, 1)}")
    print_header(
        "run", "minutes", "peak GB", "budget", "realised", "perplexity ÷ base", "same top token", "cache", "LAMBADA"
    )
    for name in arguments.only:
        cost = cached_json(arguments.out / f"{name}-fit.json", lambda name=name: fit(name, arguments))
        model = tarry.load(arguments.out / name)
        run_cells = [f"`{name}`", f"{cost['minutes']:.1f}", f"{cost['gigabytes']:.1f}"]
        for budget in RUNS[name][1]:
            result = measure(name, model, budget)
            nominal = round(budget * model.config.shape.layers / base.config.shape.layers, 2)
            cells = [
                f"{nominal:g}",
                f"{result['layers'] / reference['layers']:.3f}",
                f"{result['perplexity'] / reference['perplexity']:.3f}",
                f"{(torch.tensor(result['top']) == torch.tensor(reference['top'])).float().mean():.1%}",
                f"{result['kv_bytes'] / reference['kv_bytes']:.0%}",
                lambada(name, model, budget) if (name, budget) in ON_LAMBADA else "",
            ]
            print_row(*run_cells, *cells)
            run_cells = [""] * len(run_cells)


if __name__ == "__main__":
    main()

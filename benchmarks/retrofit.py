"""Retrofits one model in several ways, and compares each result with the base model.

    python benchmarks/retrofit.py --fit prose.jsonl --test wikitext2-test.txt --lambada lambada-test.jsonl --out runs/x

Runs and measurements are kept in the output folder, so the same command resumes. Run it on an idle machine: it
times each fit.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

import tarry

CONTEXT = 512
BUDGETS = (0.9, 0.8, 0.7)
# Each run's flags, and the budgets at which it is scored. A pruned model is dense, so it has only budget 1.
RUNS = {
    "predictive": ("", (*BUDGETS, 0.5)),
    "predictive-tuned": ("--steps 20", BUDGETS),
    **{f"prune-{budget}-tuned": (f"--method prune --budget {budget} --steps 20", (1,)) for budget in BUDGETS},
    "sdt": ("--method sdt", (0.9, 0.8)),
    "predictive-no-data": ("", (0.8,)),
    "predictive-drop": ("--set keys=drop", (0.8,)),
    "random": ("--method random", (0.8,)),
    "early-exit": ("--method early-exit", (0.9, 0.8)),
}
ON_LAMBADA = {("predictive", 0.9), ("predictive", 0.8), ("prune-0.8-tuned", 1), ("sdt", 0.8)}


def cached_json(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def fit(name, arguments):
    """Runs one retrofit in a separate process, and returns its time and peak memory."""
    data = [] if name.endswith("no-data") else ["--data", arguments.fit]
    command = ["retrofit", arguments.model, "--out", arguments.out / name, *data, *RUNS[name][0].split()]
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "tarry", *command], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    return {"minutes": (time.monotonic() - start) / 60, "gigabytes": usage.ru_maxrss * 1024 / 1e9}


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


@torch.no_grad()
def score_lambada(model, budget, passages):
    """Returns the share of passages whose whole last word is the greedy continuation."""
    encode, correct = model.tokenizer.encode, 0
    cases = [(encode(text), len(encode(text.rpartition(" ")[0]))) for text in passages]  # ids and the prompt's length
    cases.sort(key=lambda case: case[1])
    for start in range(0, len(cases), 20):
        batch = cases[start : start + 20]
        ids = pad_sequence([torch.tensor(ids[:-1]) for ids, _ in batch], batch_first=True, padding_value=-1)
        hidden = model(ids, ids >= 0, budget=budget, logits="none").hidden
        for row, (tokens, prompt_length) in zip(hidden, batch, strict=True):
            predicted = model.head(row[prompt_length - 1 : len(tokens) - 1]).argmax(-1).tolist()
            correct += predicted == tokens[prompt_length:]
    return correct / len(cases)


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
    windows, count = torch.tensor(ids).unfold(0, CONTEXT, CONTEXT), arguments.test_tokens // CONTEXT
    windows = windows[torch.arange(count) * len(windows) // count]  # spread evenly over the whole text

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
    print(f"The base model: perplexity {reference['perplexity']:.2f}, LAMBADA {lambada('base', base, 1)}\n")
    print("| run | minutes | peak GB | budget | realised | perplexity ÷ base | same top token | cache | LAMBADA |")
    print("| --- " * 9 + "|")
    for name in arguments.only:
        cost = cached_json(arguments.out / f"{name}-fit.json", lambda name=name: fit(name, arguments))
        model = tarry.load(arguments.out / name)
        run_cells = f"`{name}` | {cost['minutes']:.1f} | {cost['gigabytes']:.1f}"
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
            print(f"| {run_cells} | {' | '.join(cells)} |", flush=True)
            run_cells = " | | "


if __name__ == "__main__":
    main()

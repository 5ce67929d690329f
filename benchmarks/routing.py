"""Trains each routing method on the same text, and measures the gap between top-k and causal routing.

    python benchmarks/routing.py --train TEXT --test OTHER_TEXT --out runs/routing

Finished runs are kept, so the same command resumes.
"""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import tarry

RUNS = {
    "dense": ("dense", {}),
    "dense-half": ("dense", {"layers": 2}),
    "mod": ("mod", {}),
    "sdt": ("sdt", {}),
    "sdt-gate": ("sdt", {"decide_by": "gate"}),
    "sdt-learned": ("sdt", {"beta_schedule": "learned"}),
    "stt": ("stt", {}),
    "stt-weight-one": ("stt", {"causal_weight": "one"}),
    "stt-learned": ("stt", {"beta_schedule": "learned"}),
    "stt-learned-weight-one": ("stt", {"beta_schedule": "learned", "causal_weight": "one"}),
    "stt-dynamic": ("stt-dynamic", {}),
}


def use_decoding_weight(route, hooks):
    """Keeps the top-k selection but scales updates as decoding does, which isolates the effect of the weight."""
    captured = {}

    def capture_logits(module, inputs, logits):
        captured["logits"] = logits

    def replace_gate(module, inputs, surprise):
        logits = captured["logits"]
        return surprise._replace(gate=logits[:, 1].sigmoid() if route.predicts_weight else torch.ones(len(logits)))

    hooks.enter_context(route.causal_router.register_forward_hook(capture_logits))
    hooks.enter_context(route.gate.register_forward_hook(replace_gate))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--test-tokens", type=int, default=65_536)
    arguments = parser.parse_args()

    print("| run | realised budget | causal loss | top-k loss | top-k loss, decoding's weight | weight gap |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (method, settings) in RUNS.items():
        tarry.train(method, data=arguments.train, out=arguments.out / name, steps=arguments.steps, **settings)
        model = tarry.load(arguments.out / name)
        score = partial(tarry.evaluate, model, arguments.test, max_tokens=arguments.test_tokens)
        causal, top_k = score(), score(routing="teacher")
        reweighted, gap = top_k, 0.0
        if method.startswith("stt"):
            gap = statistics.mean(layer["weight_gap"] for layer in top_k.layers if "weight_gap" in layer)
            with ExitStack() as hooks:
                for route in model.depth.routes.values():
                    use_decoding_weight(route, hooks)
                reweighted = score(routing="teacher")
        cells = [f"{causal.budget_realised:.3f}", *(f"{result.loss:.4f}" for result in (causal, top_k, reweighted))]
        print(f"| `{name}` | {' | '.join(cells)} | {gap:.3f} |", flush=True)


if __name__ == "__main__":
    main()

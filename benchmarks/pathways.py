"""The cross-layer pathways: what each costs, and what SATFormer's gates do.

    python benchmarks/pathways.py speed gates --train prose.jsonl --test wikitext2-test.txt --out runs/x

`speed` needs an idle machine.
"""

import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from common import header, row, run_experiments, trained
from training import step_times

import tarry
from tarry.evaluation import machine
from tarry.training.lesson import next_token_loss
from tarry.training.loop import accumulate_gradients
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings

METHODS = ("dense", "satformer", "resformer", "denseformer", "muddformer", "hyper-connections")
SIZE, BATCH = "small", 4


def peak_of_training(method):
    """Bytes above those of a process that has only imported PyTorch."""
    before, settings = machine.peak_memory(torch.device("cpu")), StepSettings(batch_size=BATCH)
    model = tarry.build(method, size=SIZE, vocab_size=257)
    optimizer, rows = Optimizer(model, settings, pretrained=False), torch.randint(257, (BATCH, 513))
    for step in range(2):
        accumulate_gradients(model, rows, next_token_loss, settings)
        optimizer.step(step)
    return machine.peak_memory(model.device) - before


def speed(arguments):
    """Training from scratch, and decoding with each pathway added to a pretrained model."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = list(pool.map(peak_of_training, METHODS))
    seconds = step_times(torch.tensor(list(arguments.test.read_bytes())), SIZE, METHODS, rounds=15, batch_size=BATCH)
    base = tarry.load(arguments.pretrained, weights="int8", device="cpu")
    header("pathway", "training tokens/s", "÷ dense", "peak MB", "decoding ÷ dense", "path")
    for method, peak in zip(METHODS, peaks, strict=True):
        timing = {"contexts": [64], "rounds": 11, "data": arguments.test}
        decode = tarry.bench(tarry.convert(base, method), **timing)["rows"][-1]["decode"]
        share = statistics.median(dense / own for dense, own in zip(seconds["dense"], seconds[method], strict=True))
        training = f"{BATCH * 512 / statistics.median(seconds[method]):,.0f}", f"{share:.2f}", f"{peak / 1e6:,.0f}"
        row(f"`{method}`", *training, f"{decode['speed_up']['median']:.2f}", decode["path"])


def gates(arguments):
    shape = {"layers": 6, "kv_heads": 4, "context": 128, "tokenizer": "bpe", "vocab_size": 2048}
    model = trained(arguments, "gates", "satformer", arguments.train, steps=600, batch_size=16, **shape)
    reading = {"max_tokens": 65_536}
    usage, by_category = tarry.gate_usage(model, arguments.test, **reading), defaultdict(list)
    for own in usage["categories"]:
        by_category[own["layer"], own["category"]].append(own["mean_gate"])
    categories = ("structural", "functional", "numeric", "semantic")
    header("layer", "gate is zero", "added ÷ own", *categories, "loss at zero", "at the mean")
    for layer in (*range(1, 6), None):
        layers = range(1, 6) if layer is None else [layer]
        heads = [own for own in usage["heads"] if own["layer"] in layers]
        changes = (tarry.gate_intervention(model, arguments.test, x, layer=layer, **reading) for x in ("zero", "mean"))
        row(
            "all" if layer is None else str(layer),
            f"{statistics.mean(own['zero_share'] for own in heads):.0%}",
            f"{statistics.mean(own['value_ratio'] for own in heads):.2f}",
            *(f"{statistics.mean(x for at in layers for x in by_category[at, name]):.2f}" for name in categories),
            *(f"{own['loss_change']:+.3f}" for own in changes),
        )
    print(f"\nDead heads: {usage['dead_share']:.0%}")


if __name__ == "__main__":
    run_experiments(__doc__, speed, gates)

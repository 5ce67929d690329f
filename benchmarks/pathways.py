"""The cross-layer pathways: what each costs, and what SATFormer's gates do.

    python benchmarks/pathways.py training decoding gates --train prose.jsonl --test wikitext2-test.txt \\
        --out runs/x

The first two need an idle machine.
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
from tarry.evaluation.bench import spread_rows
from tarry.evaluation.timing import Contender, race, warm_up
from tarry.training.data import next_token_loss
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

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


def training(arguments):
    """From scratch, with the methods taking turns."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = list(pool.map(peak_of_training, METHODS))
    seconds = step_times(torch.tensor(list(arguments.test.read_bytes())), SIZE, METHODS, rounds=15, batch_size=BATCH)
    header("pathway", "training tokens/s", "÷ dense", "peak MB")
    for method, peak in zip(METHODS, peaks, strict=True):
        share = statistics.median(dense / own for dense, own in zip(seconds["dense"], seconds[method], strict=True))
        row(
            f"`{method}`",
            f"{BATCH * 512 / statistics.median(seconds[method]):,.0f}",
            f"{share:.2f}",
            f"{peak / 1e6:,.0f}",
        )


def decoding(arguments):
    """At batch 1, with each pathway added to a pretrained model in int8, and the methods taking turns."""
    base = tarry.load(arguments.pretrained, weights="int8", device="cpu")
    text = torch.tensor(base.tokenizer.encode(arguments.test.read_text(encoding="utf-8")[:100_000]))
    contenders, rounds = [Contender(tarry.convert(base, x)) for x in METHODS], spread_rows(text, 11, 128)[:, None]
    for contender in contenders:
        warm_up(contender, rounds[0, :, :68], 64)
    times = [own.decode for own in race(contenders, rounds, 64)]
    header("pathway", "decoding tokens/s", "÷ dense", "path")
    for method, contender, seconds in zip(METHODS, contenders, times, strict=True):
        share = statistics.median(dense / own for dense, own in zip(times[0], seconds, strict=True))
        row(f"`{method}`", f"{64 / statistics.median(seconds):.0f}", f"{share:.2f}", contender.steps[-1].path)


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
    run_experiments(__doc__, training, decoding, gates)

"""Measures what each cross-layer pathway costs. It needs an idle machine.

python benchmarks/pathways.py training decoding --train prose.jsonl --test wikitext2-test.txt --out runs/x
"""

import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from operator import truediv

import torch
from common import print_header, print_row, run_experiments
from training import step_times

import tarry
from tarry.evaluation import machine
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up
from tarry.spec.objectives import next_token_loss
from tarry.study.bench import spread_rows
from tarry.training.optimizer import Optimizer
from tarry.training.settings import StepSettings
from tarry.training.trainer import accumulate_gradients

METHODS = ("dense", "satformer", "resformer", "denseformer", "muddformer", "hyper-connections")
SIZE, BATCH = "small", 4


def peak_of_training(method):
    """Returns the peak bytes of training, beyond those of a process that has only imported PyTorch."""
    before, settings = machine.peak_memory(torch.device("cpu")), StepSettings(batch_size=BATCH)
    model = tarry.build(method, size=SIZE, vocab_size=257)
    optimizer, rows = Optimizer(model, settings, pretrained=False), torch.randint(257, (BATCH, 513))
    for step in range(2):
        accumulate_gradients(model, rows, next_token_loss, settings)
        optimizer.step(step)
    return machine.peak_memory(model.device) - before


def training(arguments):
    """Times training steps from scratch, with the methods taking turns."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = list(pool.map(peak_of_training, METHODS))
    seconds = step_times(torch.tensor(list(arguments.test.read_bytes())), SIZE, METHODS, rounds=15, batch_size=BATCH)
    print_header("pathway", "training tokens/s", "÷ dense", "peak MB")
    for method, peak in zip(METHODS, peaks, strict=True):
        relative_speed = statistics.median(map(truediv, seconds["dense"], seconds[method]))
        print_row(
            f"`{method}`",
            f"{BATCH * 512 / statistics.median(seconds[method]):,.0f}",
            f"{relative_speed:.2f}",
            f"{peak / 1e6:,.0f}",
        )


def decoding(arguments):
    """Adds each pathway to a pretrained int8 model, and times the models' decoding in turns, at batch size 1."""
    base = tarry.load(arguments.pretrained, weights="int8", device="cpu")
    text = torch.tensor(base.tokenizer.encode(arguments.test.read_text(encoding="utf-8")[:100_000]))
    timed_models = [TimedModel(tarry.convert(base, method)) for method in METHODS]
    rounds = spread_rows(text, 11, 128)[:, None]
    for timed in timed_models:
        warm_up(timed, rounds[0, :, :68], 64)
    times = [seconds.decode for seconds in time_in_turns(timed_models, rounds, 64)]
    print_header("pathway", "decoding tokens/s", "÷ dense", "path")
    for method, timed, seconds in zip(METHODS, timed_models, times, strict=True):
        relative_speed = statistics.median(map(truediv, times[0], seconds))
        print_row(
            f"`{method}`", f"{64 / statistics.median(seconds):.0f}", f"{relative_speed:.2f}", timed.steps[-1].path
        )


if __name__ == "__main__":
    run_experiments(__doc__, training, decoding)

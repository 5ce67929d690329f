"""The mixers beside softmax attention: their speed, and the tasks that each can learn.

    python benchmarks/mixers.py speed recall repeated_recall flip_flop permutations --train prose.jsonl \\
        --test wikitext2-test.txt --out runs/x

`speed` needs an idle machine.
"""

import statistics
import time
from unittest.mock import patch

import torch
from common import header, row, run_experiments, trained
from training import step_times

import tarry
from tarry.model.mixers import stick_breaking

METHODS = ("dense", "stick-breaking", "path", "deltanet")
ENTRANTS = {
    "softmax": ("dense", {}),
    "`stick-breaking`": ("stick-breaking", {}),
    "`path`": ("path", {}),
    "`deltanet`": ("deltanet", {}),
}
SHAPE = {"width": 64, "ffn_width": 128, "heads": 2, "kv_heads": 2, "layers": 2}


def shares(seconds):
    """Of softmax attention's time in the same round."""
    return {
        name: statistics.median(own / dense for own, dense in zip(times, seconds["dense"], strict=True))
        for name, times in seconds.items()
    }


@torch.no_grad()
def inference(text, length, rounds):
    """The seconds of a prefill and of a later step in each round, and the bytes of the cache."""
    models = {name: tarry.build(name, size="small", vocab_size=257, context=2 * length).eval() for name in METHODS}
    prefills, steps, sizes = ({name: [] for name in METHODS} for _ in range(3))
    for ids in text.unfold(0, length + 65, length)[: 1 + rounds, None]:
        for name, model in models.items():
            cache, began = model.new_cache(), time.perf_counter()
            model(ids[:, :length], cache=cache, logits="last")
            prefills[name].append(time.perf_counter() - began)
            sizes[name], marks = cache.allocated_bytes, []
            for token in ids[:, length:].split(1, 1):
                model(token, cache=cache)
                marks.append(time.perf_counter())
            steps[name].append(float(torch.tensor(marks, dtype=torch.float64).diff().median()))
    return *({name: own[1:] for name, own in times.items()} for times in (prefills, steps)), sizes


def speed(arguments):
    """Whole untrained models of the size `small`, at batch 1 but for training at 512."""
    text = torch.tensor(list(arguments.test.read_bytes()))
    header("tokens", "mixer", "training step ÷ softmax", "prefill ÷ softmax", "ms to decode a token", "cache MB")
    for length, batch_size, rounds in ((512, 4, 7), (4096, 1, 3)):
        run = {"rounds": rounds, "batch_size": batch_size, "context": length}
        training = shares(step_times(text, "small", METHODS, **run))
        with patch.object(stick_breaking, "STICK_SPENT", torch.inf):
            exhaustive = shares(step_times(text, "small", METHODS[:2], **run))["stick-breaking"]
        prefills, steps, sizes = inference(text, length, rounds)
        for title, (name, _) in ENTRANTS.items():
            worst = f" ({exhaustive:.2f} with every block)" if name == "stick-breaking" else ""
            timings = f"{shares(prefills)[name]:.2f}", f"{1000 * statistics.median(steps[name]):.2f}"
            row(f"{length:,}", title, f"{training[name]:.2f}{worst}", *timings, f"{sizes[name] / 1e6:.1f}")


def compare(arguments, name, task, tests, entrants=ENTRANTS, **run):
    """`tests` gives each column's task, and its row among that task's levels."""
    header(f"{name}: accuracy for each seed", *tests)
    for number, (title, (method, own)) in enumerate(entrants.items()):
        models = [
            trained(arguments, f"{name}-{number}-{seed}", method, task, seed=seed, **SHAPE | own | run)
            for seed in range(arguments.seeds)
        ]
        levels = {data: [tarry.evaluate(model, data).levels for model in models] for data, _ in tests.values()}
        row(title, *(", ".join(f"{100 * x[at]['accuracy']:.1f}" for x in levels[data]) for data, at in tests.values()))
    row("the commonest answer", *(f"{100 * levels[data][0][at]['majority']:.1f}" for data, at in tests.values()))


def recall(arguments, name="recall", task="task:recall,levels=4+8,symbols=32"):
    tests = {"8 pairs": (task, 1), "16 pairs": (task, 2), "8 pairs, 4 times the length": (f"{task},spacing=8", 1)}
    compare(arguments, name, task, tests, steps=800, batch_size=32)


def repeated_recall(arguments):
    recall(arguments, "repeated recall", "task:recall,levels=4+8,symbols=32,repeated=true")


def flip_flop(arguments):
    task = "task:flip-flop"
    tests = {
        "as trained": (task, 0),
        "sparse": (f"{task},ignore=0.98", 0),
        "dense": (f"{task},ignore=0.1", 0),
        "8 times the length": (f"{task},levels=128", 1),
        "both sparse and 8 times": (f"{task},levels=128,ignore=0.98", 1),
    }
    compare(arguments, "flip-flop", task, tests, layers=1, steps=600, batch_size=16)


def permutations(arguments):
    """The even permutations of 3 items commute, and those of 4 do not."""
    entrants = ENTRANTS | {"`deltanet`, negative eigenvalues": ("deltanet", {"negative_eigenvalues": True})}
    for items, levels, batch_size in ((3, (8, 16), 32), (4, (3, 4, 5), 96)):
        task = f"task:permutations,items={items},levels={'+'.join(map(str, levels))}"
        tests = {f"{level} factors": (task, at) for at, level in enumerate((*levels, 2 * levels[-1]))}
        compare(arguments, f"{items} items", task, tests, entrants, steps=800, batch_size=batch_size)


if __name__ == "__main__":
    run_experiments(__doc__, speed, recall, repeated_recall, flip_flop, permutations)

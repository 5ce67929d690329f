"""Compares the sequence mixers with softmax attention: their speed, and the tasks that each can learn.

    python benchmarks/mixers.py speed recall repeated_recall flip_flop permutations --train prose.jsonl \\
        --test wikitext2-test.txt --out runs/x

`speed` needs an idle machine.
"""

import statistics
import time
from unittest.mock import patch

import torch
from common import print_header, print_row, run_experiments, train_and_load
from training import step_times

import tarry
from tarry.model.mixers import stick_breaking

METHODS = ("dense", "stick-breaking", "path", "deltanet")
CANDIDATES = {
    "softmax": ("dense", {}),
    "`stick-breaking`": ("stick-breaking", {}),
    "`path`": ("path", {}),
    "`deltanet`": ("deltanet", {}),
}
SHAPE = {"width": 64, "ffn_width": 128, "heads": 2, "kv_heads": 2, "layers": 2}


def relative_times(seconds):
    """Returns each method's median time, relative to softmax attention's in the same round."""
    return {
        name: statistics.median(mixer / dense for mixer, dense in zip(times, seconds["dense"], strict=True))
        for name, times in seconds.items()
    }


@torch.no_grad()
def time_inference(text, length, rounds):
    """Returns each method's seconds per prefill and per decoding step in each round, and its cache size in bytes."""
    models = {name: tarry.build(name, size="small", vocab_size=257, context=2 * length).eval() for name in METHODS}
    prefills, steps, sizes = ({name: [] for name in METHODS} for _ in range(3))
    for ids in text.unfold(0, length + 65, length)[: 1 + rounds, None]:
        for name, model in models.items():
            cache, start = model.new_cache(), time.perf_counter()
            model(ids[:, :length], cache=cache, logits="last")
            prefills[name].append(time.perf_counter() - start)
            sizes[name], timestamps = cache.allocated_bytes, []
            for token in ids[:, length:].split(1, 1):
                model(token, cache=cache)
                timestamps.append(time.perf_counter())
            steps[name].append(float(torch.tensor(timestamps, dtype=torch.float64).diff().median()))
    for name in METHODS:  # the first round is a warm-up
        del prefills[name][0], steps[name][0]
    return prefills, steps, sizes


def speed(arguments):
    """Times whole untrained models of size `small`. The batch size is 1, except for training on 512 tokens."""
    text = torch.tensor(list(arguments.test.read_bytes()))
    print_header("tokens", "mixer", "training step ÷ softmax", "prefill ÷ softmax", "decoding ms per token", "cache MB")
    for length, batch_size, rounds in ((512, 4, 7), (4096, 1, 3)):
        run = {"rounds": rounds, "batch_size": batch_size, "context": length}
        training = relative_times(step_times(text, "small", METHODS, **run))
        with patch.object(stick_breaking, "STICK_SPENT", torch.inf):
            without_early_stop = relative_times(step_times(text, "small", METHODS[:2], **run))["stick-breaking"]
        prefills, steps, sizes = time_inference(text, length, rounds)
        for title, (name, _) in CANDIDATES.items():
            worst_case = f" ({without_early_stop:.2f} with every block)" if name == "stick-breaking" else ""
            timings = f"{relative_times(prefills)[name]:.2f}", f"{1000 * statistics.median(steps[name]):.2f}"
            print_row(f"{length:,}", title, f"{training[name]:.2f}{worst_case}", *timings, f"{sizes[name] / 1e6:.1f}")


def compare(arguments, name, task, tests, candidates=CANDIDATES, **run):
    """Trains each candidate on `task`. `tests` maps a column's title to a test task and the index of a level in it."""
    print_header(f"{name}: accuracy for each seed", *tests)
    for number, (title, (method, settings)) in enumerate(candidates.items()):
        models = [
            train_and_load(arguments, f"{name}-{number}-{seed}", method, task, seed=seed, **SHAPE | settings | run)
            for seed in range(arguments.seeds)
        ]
        levels = {data: [tarry.evaluate(model, data).levels for model in models] for data, _ in tests.values()}
        columns = [[seed_levels[index] for seed_levels in levels[data]] for data, index in tests.values()]
        print_row(title, *(", ".join(f"{100 * level['accuracy']:.1f}" for level in by_seed) for by_seed in columns))
    print_row("majority baseline", *(f"{100 * by_seed[0]['majority']:.1f}" for by_seed in columns))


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
    candidates = CANDIDATES | {"`deltanet`, negative eigenvalues": ("deltanet", {"negative_eigenvalues": True})}
    for items, levels, batch_size in ((3, (8, 16), 32), (4, (3, 4, 5), 96)):
        task = f"task:permutations,items={items},levels={'+'.join(map(str, levels))}"
        tests = {f"{level} factors": (task, index) for index, level in enumerate((*levels, 2 * levels[-1]))}
        compare(arguments, f"{items} items", task, tests, candidates, steps=800, batch_size=batch_size)


if __name__ == "__main__":
    run_experiments(__doc__, speed, recall, repeated_recall, flip_flop, permutations)

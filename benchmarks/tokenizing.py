"""Compares GreedTok with BPE, under the same pre-tokenizer and vocabulary size.

    python benchmarks/tokenizing.py compression models --train prose.jsonl --test wikitext2-test.txt --out runs/x

Every tenth record of the training file is held out. `compression` times training, and needs an idle machine.
"""

import statistics
import time

from common import print_header, print_row, run_experiments, train_and_load

import tarry
from tarry.data.sources import TextSource
from tarry.data.tokenizer_training import TRAINERS
from tarry.data.tokenizing import token_blocks

LEARNED, BASE_TOKENS = 4000, 257  # the base tokens are the 256 bytes and the end-of-text token


def split(arguments):
    """Writes the training records and the held-out records to two files, and returns their paths."""
    records = arguments.train.read_bytes().splitlines(keepends=True)
    training_path, held_out = arguments.out / "kept.jsonl", arguments.out / "held-out.jsonl"
    arguments.out.mkdir(parents=True, exist_ok=True)
    training_path.write_bytes(b"".join(record for index, record in enumerate(records) if index % 10))
    held_out.write_bytes(b"".join(records[::10]))
    return training_path, held_out


def bytes_per_token(tokenizer, path):
    blocks = token_blocks(TextSource(path), tokenizer)
    sizes = [len(tokenizer.token_bytes(token)) for block in blocks for token in block.tolist()]
    return statistics.mean(size for size in sizes if size)


def compression(arguments):
    training_path, held_out = split(arguments)
    print_header("bytes per token", "learned tokens", "held out", "the test file", "seconds to train on the whole file")
    for name, train in TRAINERS.items():
        start = time.perf_counter()
        train(TextSource(arguments.train), BASE_TOKENS + LEARNED)
        seconds = time.perf_counter() - start
        for learned in (1000, LEARNED):
            tokenizer = train(TextSource(training_path), BASE_TOKENS + learned)
            cells = (f"{bytes_per_token(tokenizer, path):.3f}" for path in (held_out, arguments.test))
            print_row(f"`{name}`", f"{learned:,}", *cells, f"{seconds:.1f}" if learned == LEARNED else "")


def models(arguments):
    """Trains for equal numbers of steps, so the tokenizer that compresses better shows its model more text."""
    training_path, held_out = split(arguments)
    run = {"vocab_size": BASE_TOKENS + LEARNED, "layers": 2, "context": 128, "steps": 400, "tied": True}
    print_header("bits per byte for each seed", "held out", "the test file")
    for name in ("bpe", "greedtok"):
        by_seed = [
            train_and_load(arguments, f"{name}-{seed}", "dense", training_path, tokenizer=name, seed=seed, **run)
            for seed in range(arguments.seeds)
        ]
        cells = [
            ", ".join(f"{tarry.evaluate(model, path).bits_per_byte:.3f}" for model in by_seed)
            for path in (held_out, arguments.test)
        ]
        print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    run_experiments(__doc__, compression, models)

"""GreedTok against BPE, with the same split into words and the same number of tokens.

    python benchmarks/tokenizing.py compression models --train prose.jsonl --test wikitext2-test.txt --out runs/x

Of the training file, every tenth record is held out. `compression` times training, and needs an idle machine.
"""

import statistics
import time

from common import header, row, run_experiments, trained

import tarry
from tarry.data.sources import TextSource
from tarry.data.tokenizing import TRAINERS, token_blocks

LEARNED, BYTES_AND_END = 4000, 257


def split(arguments):
    records, paths = arguments.train.read_bytes().splitlines(True), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in ("kept", "held-out"):
        paths.append(path := arguments.out / f"{name}.jsonl")
        path.write_bytes(b"".join(own for at, own in enumerate(records) if (at % 10 == 0) == (name == "held-out")))
    return paths


def bytes_per_token(tokenizer, path):
    sizes = [
        len(tokenizer.token_bytes(x)) for block in token_blocks(TextSource(path), tokenizer) for x in block.tolist()
    ]
    return statistics.mean(size for size in sizes if size)


def compression(arguments):
    kept, held_out = split(arguments)
    header("bytes per token", "learned tokens", "held out", "the test file", "seconds to train on the whole file")
    for name, train in TRAINERS.items():
        began = time.perf_counter()
        train(TextSource(arguments.train), BYTES_AND_END + LEARNED)
        seconds = time.perf_counter() - began
        for learned in (1000, LEARNED):
            tokenizer = train(TextSource(kept), BYTES_AND_END + learned)
            cells = (f"{bytes_per_token(tokenizer, path):.3f}" for path in (held_out, arguments.test))
            row(f"`{name}`", f"{learned:,}", *cells, f"{seconds:.1f}" if learned == LEARNED else "")


def models(arguments):
    """Matched in steps, so the tokenizer that packs more shows its model more text."""
    kept, held_out = split(arguments)
    run = {"vocab_size": BYTES_AND_END + LEARNED, "layers": 2, "context": 128, "steps": 400, "tied": True}
    header("bits per byte for each seed", "held out", "the test file")
    for name in ("bpe", "greedtok"):
        seeds = range(arguments.seeds)
        own = [trained(arguments, f"{name}-{seed}", "dense", kept, tokenizer=name, seed=seed, **run) for seed in seeds]
        scores = ([tarry.evaluate(model, path).bits_per_byte for model in own] for path in (held_out, arguments.test))
        row(f"`{name}`", *(", ".join(f"{bits:.3f}" for bits in cell) for cell in scores))


if __name__ == "__main__":
    run_experiments(__doc__, compression, models)

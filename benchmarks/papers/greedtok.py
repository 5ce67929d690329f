"""Does GreedTok compress better than BPE, and does a model gain from it?

Both have the same pre-tokenizer and vocabulary size. Of each corpus, the last tenth of the lines is for testing, and
the tenth before it for validation. Models train for equal numbers of steps.
"""

import math

from experiment import NARROW, print_table, run_experiment

import tarry

CORPORA = {"C4 and Wikipedia": "prose.jsonl", "WikiText-2": "wikitext2-test.txt", "Shakespeare": "tinyshakespeare.txt"}
LEARNED_TOKENS, BASE_TOKENS = (1000, 2000, 4000), 257  # The base tokens are the bytes and the end of a text.
SHARED = NARROW | {"method": "dense", "layers": 2, "context": 128, "steps": 400, "batch_size": 8, "tied": True}
CANDIDATES = {
    f"{corpus}, {learned}, {tokenizer}": SHARED
    | {"corpus": file, "tokenizer": tokenizer, "vocab_size": BASE_TOKENS + learned}
    for corpus, file in CORPORA.items()
    for learned in LEARNED_TOKENS
    for tokenizer in ("bpe", "greedtok")
}


def part_of(run, file, name):
    lines = (run.data / file).read_bytes().splitlines(keepends=True)
    start, end = {"training": (0, 8), "validation": (8, 9), "test": (9, 10)}[name]
    path = run.folder.with_name(f"{run.folder.name}-{name}-{file}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(lines[len(lines) * start // 10 : len(lines) * end // 10]))
    return path


def measure(run):
    settings = dict(run.settings)
    file = settings.pop("corpus")
    model = run.train(part_of(run, file, "training"), settings=settings)
    score = tarry.evaluate(model, part_of(run, file, run.split))
    return {"bits per byte": score.bits_per_byte, "bytes per token": score.loss / math.log(2) / score.bits_per_byte}


def report(results):
    rows = []
    for setting in dict.fromkeys(name.rpartition(", ")[0] for name in results):
        bpe, greedtok = f"{setting}, bpe", f"{setting}, greedtok"
        packed = [results.mean(name, "bytes per token") for name in (bpe, greedtok)]
        rows.append(
            [
                *setting.split(", "),
                f"{packed[0]:.3f}",
                f"{1 - packed[0] / packed[1]:.1%}",
                f"{results.mean(bpe, 'bits per byte'):.3f}",
                results.difference(greedtok, bpe, "bits per byte"),
            ]
        )
    columns = ["BPE's bytes per token", "tokens that GreedTok saves", "BPE's bits per byte", "GreedTok minus BPE"]
    print_table(["corpus", "learned tokens", *columns], rows)


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

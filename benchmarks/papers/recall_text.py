"""Prose mixed with associative recall, as text, so that a language model has to learn both.

A recall document lists pairs of a key and a value, such as `AxBq`, and then repeats them in new orders. Tests have 32
pairs. Training also has shorter lists, without which no model starts to recall.
"""

from random import Random
from string import ascii_lowercase, ascii_uppercase, digits

import torch

PAIRS, TRAINED_PAIRS = 32, (4, 8, 16, 32)
KEYS, VALUES = ascii_uppercase + digits, ascii_lowercase
PROSE_BETWEEN = 128  # characters, which is as long as a recall document


def document(random, count):
    pairs = [key + random.choice(VALUES) for key in random.sample(KEYS, count)]
    return "".join(pair for _ in range(2 * PAIRS // count) for pair in random.sample(pairs, count))


def mixed_text(run):
    def documents():
        random, prose = Random("training"), " ".join(run.documents("training"))
        for start in range(0, len(prose), PROSE_BETWEEN):
            yield from (prose[start : start + PROSE_BETWEEN], document(random, random.choice(TRAINED_PAIRS)))

    return run.shared_file("prose-and-recall", documents)


@torch.no_grad()
def recall_accuracy(run, model, gap=0, documents=128, **options):
    """The percentage of the repeated values that are the model's first choice.

    `gap` bytes of prose, which training never has there, come between the list and its repetition.
    """
    random, prose, rows = Random(run.split), " ".join(run.documents(run.split)).encode(), []
    for _ in range(documents):
        text, start = document(random, PAIRS).encode(), random.randrange(len(prose) - gap)
        rows.append([model.tokenizer.end_id, *text[: 2 * PAIRS], *prose[start : start + gap], *text[2 * PAIRS :]])
    ids = torch.tensor(rows)
    is_correct = model(ids[:, :-1], **options).logits.argmax(-1) == ids[:, 1:]
    return 100 * is_correct[:, 1 - 2 * PAIRS :: 2].float().mean().item()

"""Collects text with the model's hidden states, which a draft head is trained on."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, islice
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import open_tensors
from tarry.data.rows import ABSENT
from tarry.engine.engine import Engine
from tarry.engine.options import Sampling
from tarry.engine.scheduler import Limits, RowSize
from tarry.engine.sequence import Sequence
from tarry.errors import TarryError
from tarry.generation.request import Request
from tarry.model.runner import Hidden
from tarry.progress import progress_bar
from tarry.quantizing.text import usable_openings
from tarry.retrofitting.prompts import prompts
from tarry.training.folder import RunFolder

NEW_TOKENS, TEMPERATURE = 224, 0.7
MOST_ROWS, CACHE_BYTES = 64, 1 << 31
TOKENS_PER_FILE = 16_384


class Text(NamedTuple):
    ids: Tensor  # [time]
    hidden: Tensor  # [n, width] in bfloat16: the states that predicted the last n ids


def collect(
    model: Model, rows: Tensor | None, folder: RunFolder, seconds: float, tokens: int, seed: int, progress: bool
) -> tuple[list[Text], float]:
    """Reads the user's rows, and then has the model write, until the time or the tokens run out. It resumes.

    Returns the texts, which are mapped from the folder's files, and the seconds that they took in all.
    """
    texts, spent = list[Text](), 0.0
    for nth in count():
        try:
            some, took = _read(folder, nth)
        except TarryError:
            break
        texts, spent = texts + some, spent + took
    unread = () if rows is None else (_text_of(model, row[row != ABSENT]) for row in rows[len(texts) :])
    source, some = chain(unread, written_texts(model, seed + nth) if usable_openings(model) else ()), []
    done, began = sum(len(text.hidden) for text in texts), monotonic()
    with progress_bar("text for the drafter, in seconds", round(seconds), show=progress, start=int(spent)) as advance:
        is_over = bool(texts) and (spent >= seconds or done >= tokens)
        while not is_over:
            if (text := next(source, None)) is not None:
                some.append(text)
                done += len(text.hidden)
            took = monotonic() - began
            is_over = text is None or ((spent + took >= seconds or done >= tokens) and len(texts) + len(some) > 1)
            if some and (is_over or sum(len(text.hidden) for text in some) >= TOKENS_PER_FILE):
                _write(folder, nth, some, took)
                texts, spent = texts + _read(folder, nth)[0], spent + took
                nth, some, began, took = nth + 1, [], monotonic(), 0
            advance(round(seconds) if is_over else int(spent + took), f"{done:,} tokens")
    return texts, spent


def _write(folder: RunFolder, nth: int, texts: list[Text], seconds: float) -> None:
    ids, hidden = map(torch.cat, zip(*texts, strict=True))
    lengths = torch.tensor([[len(text.ids), len(text.hidden)] for text in texts])
    tensors = {"ids": ids, "hidden": hidden, "lengths": lengths, "seconds": torch.tensor(seconds)}
    folder.store_stage(f"hidden-{nth}", tensors)


def _read(folder: RunFolder, nth: int) -> tuple[list[Text], float]:
    with open_tensors(folder.scratch(f"hidden-{nth}.safetensors"), mapped=True) as file:
        ids, hidden, lengths, seconds = map(file.get_tensor, ("ids", "hidden", "lengths", "seconds"))
    return list(map(Text, ids.split(lengths[:, 0].tolist()), hidden.split(lengths[:, 1].tolist()))), float(seconds)


@torch.no_grad()
def _text_of(model: Model, ids: Tensor) -> Text:
    return Text(ids, model(ids[None], budget=1, logits="none").hidden[0, :-1].to("cpu", torch.bfloat16))


@torch.no_grad()
def written_texts(model: Model, seed: int) -> Iterator[Text]:
    """The model's answers, without end. Keeping the states as it writes them saves reading the text again."""
    rows = int(max(4, min(MOST_ROWS, CACHE_BYTES / RowSize.measure(model).at(NEW_TOKENS))))
    engine, asked = Engine(model, Limits(rows)), prompts(model, seed)
    states = defaultdict[Sequence[Any], list[Hidden]](list)
    options = {"max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE, "seed": seed, "speculate": False}
    request = Request(model, Sampling.of(options), None)
    while True:
        room = rows - len(engine.scheduler.running) - len(engine.scheduler.waiting)
        for prompt in islice(asked, room * (8 * room >= rows)):  # Prompts are read faster several at a time.
            engine.add(request.sequences(request.encode(prompt)))
        for sequence, event in engine.step().items():
            if event.error:
                raise event.error
            if event.token_ids:
                assert sequence.hidden is not None
                states[sequence].append(sequence.hidden.copy())
            if event.ending:
                hidden = torch.from_numpy(np.stack(states.pop(sequence))).bfloat16()
                yield Text(torch.tensor(sequence.prompt + sequence.token_ids), hidden)

"""What entrants train and are scored on, prepared once for all that share it."""

import shutil
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.task import Task
from tarry.data.tokenizing import TRAINERS, token_blocks
from tarry.data.windows import consecutive_rows
from tarry.errors import TarryError
from tarry.files import make_folder, write_json
from tarry.study.plan import Entrant, digest
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.setup import Source, identity_of, source_of, tokenizer_for, training_data_for


@dataclass(frozen=True)
class Material:
    source: Source
    tokenizer: Tokenizer
    lesson: TrainingData
    scored: list[Tensor] | Task  # rows of text, or a task
    text_identity: Any
    scoring_identity: str
    tokenizer_setting: str  # by which a run gets this very tokenizer


class Materials:
    def __init__(self, folder: RunFolder, data: Paths, test: Paths, test_tokens: int, progress: bool) -> None:
        self._folder, self.data, self._test = folder, data, test
        self._test_tokens, self._progress = test_tokens, progress
        self._made: dict[str, Material] = {}

    def of(self, entrant: Entrant) -> Material:
        sizes = entrant.config.shape.vocab_size, entrant.length, entrant.run.validation_tokens
        if (key := digest(entrant.text.model_dump(), sizes)) not in self._made:
            self._made[key] = self._prepare(entrant, key)
        return self._made[key]

    def score_the_same_text(self) -> None:
        """`test_tokens` of a coarser tokenizer reach further into the test text, so all stop where the finest does."""
        texts = {key: own for key, own in self._made.items() if isinstance(own.scored, list)}
        if not self._test or len({own.tokenizer_setting for own in texts.values()}) < 2:
            return
        spelt = {key: _bytes_so_far(own) for key, own in texts.items()}
        shortest = min(own[-1] for own in spelt.values())
        for key, own in texts.items():
            rows = cast(list[Tensor], own.scored)
            kept = torch.cat(rows)[: bisect_right(spelt[key], shortest)]
            rows = [row for row in kept.split(len(rows[0])) if len(row) > 1]
            self._made[key] = replace(own, scored=rows, scoring_identity=digest(torch.cat(rows).tolist()))

    def _prepare(self, entrant: Entrant, key: str) -> Material:
        source, text, task = source_of(self.data, entrant.run, entrant.text), entrant.text, find_task(self._test)
        if self._test and isinstance(source, Task) != (task is not None):
            raise TarryError("the data and the test must both be text, or both be tasks")
        test = TextSource(self._test, text.text_field) if self._test and not task else None
        identity = identity_of(source)
        tokenizer, setting = self._tokenizer(entrant, source, identity)
        shutil.rmtree(self._folder.scratch(key), ignore_errors=True)  # it may be of another text
        sizes = entrant.length, entrant.run.validation_tokens
        lesson = training_data_for(self._folder.inner(key), source, tokenizer, text, *sizes, self._progress)
        if isinstance(source, Task):
            task = task or source
            return Material(source, tokenizer, lesson, task, identity, digest(task.name, task.model_dump()), setting)
        rows = list(lesson.validation)
        if test is not None:
            test.fingerprint()  # refuses an empty or broken one now, and not after the first run
            blocks = token_blocks(test, tokenizer)
            rows = list(consecutive_rows(blocks, entrant.length + 1, tokenizer.start_ids, self._test_tokens))
            if not rows:
                raise TarryError(f"{test.name} is too short to score; give at least two tokens")
        return Material(source, tokenizer, lesson, rows, identity, digest(torch.cat(rows).tolist()), setting)

    def _tokenizer(self, entrant: Entrant, source: Source, identity: Any) -> tuple[Tokenizer, str]:
        if (name := entrant.text.tokenizer) not in TRAINERS:
            return tokenizer_for(entrant.text, entrant.config, source), name
        folder = self._folder.path / "tokenizers" / f"{name}-{digest(identity, entrant.config.shape.vocab_size)}"
        if not (done := folder / "source.json").exists():
            self._folder.note()  # or the folder would look like a stranger's
            make_folder(folder)
            for file, content in tokenizer_for(entrant.text, entrant.config, source).files.items():
                (folder / file).write_bytes(content)
            write_json(done, {"data": source.name})
        return Tokenizer.load(folder), str(folder.resolve())


def _bytes_so_far(material: Material) -> list[int]:
    ids = torch.cat(cast(list[Tensor], material.scored)).tolist()
    return list(accumulate(len(material.tokenizer.token_bytes(token)) for token in ids))

"""The tokenizer, training data and test data of a comparison, prepared once for all candidates that share them."""

import shutil
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.examples import rows_to_score
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.task import Task
from tarry.data.tokenizer_training import TRAINERS
from tarry.errors import TarryError
from tarry.files import make_folder, write_json
from tarry.spec.base import Source
from tarry.study.plan import Candidate, digest
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.setup import open_source, source_identity, tokenizer_for, training_data_for


@dataclass(frozen=True)
class PreparedData:
    source: Source
    tokenizer: Tokenizer
    tokenizer_setting: str  # the value of `data.tokenizer` that gives a run this same tokenizer
    training: TrainingData
    training_identity: Any
    test: list[Tensor] | Task  # rows of text or a task; the validation rows if no test text was given
    test_identity: str
    sources: tuple[Source, ...]  # `source`, and any test text


class DataCache:
    """Prepares data on first use, and shares it among candidates with equal data settings."""

    def __init__(self, folder: RunFolder, data: Paths, test: Paths, test_tokens: int, progress: bool) -> None:
        self.training_paths, self.test_paths = data, test
        self._folder, self._test_tokens, self._progress = folder, test_tokens, progress
        self._prepared: dict[str, PreparedData] = {}

    def get(self, candidate: Candidate) -> PreparedData:
        sizes = candidate.config.shape.vocab_size, candidate.sequence_length, candidate.train_settings.validation_tokens
        key = digest(candidate.data_settings.model_dump(), sizes, candidate.spec.family)
        if key not in self._prepared:
            self._prepared[key] = self._prepare(candidate, key)
        return self._prepared[key]

    def trim_tests_to_same_bytes(self) -> None:
        """Cuts all test texts to the shortest, since `test_tokens` cover more bytes under a coarser tokenizer."""
        texts = {key: data for key, data in self._prepared.items() if isinstance(data.test, list)}
        if any(cast(list[Tensor], data.test)[0].ndim > 1 for data in texts.values()):
            return  # Conversations are not cut.
        if not self.test_paths or len({data.tokenizer_setting for data in texts.values()}) < 2:
            return
        end_offsets = {key: _token_end_offsets(data) for key, data in texts.items()}
        shortest = min(offsets[-1] for offsets in end_offsets.values())
        for key, data in texts.items():
            rows = cast(list[Tensor], data.test)
            ids = torch.cat(rows)[: bisect_right(end_offsets[key], shortest)]
            rows = [row for row in ids.split(len(rows[0])) if len(row) > 1]
            self._prepared[key] = replace(data, test=rows, test_identity=digest(torch.cat(rows).tolist()))

    def _prepare(self, candidate: Candidate, key: str) -> PreparedData:
        settings = candidate.data_settings
        source = open_source(self.training_paths, candidate.train_settings, settings)
        candidate.spec.check_data(candidate.config, source, fine_tuning=False)
        test_task = find_task(self.test_paths)
        if self.test_paths and isinstance(source, Task) != (test_task is not None):
            raise TarryError("the training data and the test data must both be text, or both be tasks")
        test_text = TextSource(self.test_paths, settings) if self.test_paths and not test_task else None

        identity = source_identity(source)
        tokenizer, tokenizer_setting = self._tokenizer(candidate, source, identity)
        shutil.rmtree(self._folder.scratch(key), ignore_errors=True)  # it may hold the tokens of another text
        sizes = candidate.sequence_length, candidate.train_settings.validation_tokens
        config = candidate.spec.fitted_to_data(candidate.config, tokenizer, source)
        training = training_data_for(
            self._folder.stage_folder(key), source, tokenizer, settings, *sizes, self._progress, config
        )

        test: list[Tensor] | Task
        if isinstance(source, Task):
            test = test_task or source
            test_identity = digest(test.name, test.model_dump())
        else:
            test = list(training.validation) if test_text is None else self._test_rows(test_text, tokenizer, candidate)
            test_identity = digest(torch.cat(test).tolist())
        sources = (source,) if test_text is None else (source, test_text)
        return PreparedData(source, tokenizer, tokenizer_setting, training, identity, test, test_identity, sources)

    def _test_rows(self, text: TextSource, tokenizer: Tokenizer, candidate: Candidate) -> list[Tensor]:
        text.fingerprint()  # refuses an empty or broken file now, rather than after the first run
        length, form = candidate.sequence_length + 1, candidate.spec.scored_form
        rows = list(rows_to_score(text, tokenizer, length, "sequence_length", self._test_tokens, form))
        if not rows:
            raise TarryError(f"{text.name} is too short to score; give at least two tokens")
        return rows

    def _tokenizer(self, candidate: Candidate, source: Source, identity: Any) -> tuple[Tokenizer, str]:
        """Returns the tokenizer and the setting that selects it. One that needs training is trained once and saved."""
        name = candidate.data_settings.tokenizer
        if name not in TRAINERS:
            return tokenizer_for(candidate.data_settings, candidate.config, source), name
        folder = self._folder.path / "tokenizers" / f"{name}-{digest(identity, candidate.config.shape.vocab_size)}"
        done_marker = folder / "source.json"
        if not done_marker.exists():
            self._folder.update_record()  # a folder that has files but no run record would be refused on resuming
            make_folder(folder)
            untemplated = candidate.data_settings.model_copy(update={"chat_template": None})
            for file, content in tokenizer_for(untemplated, candidate.config, source).files.items():
                (folder / file).write_bytes(content)
            write_json(done_marker, {"data": source.name})
        return candidate.data_settings.with_chat_template(Tokenizer.load(folder)), str(folder.resolve())


def _token_end_offsets(data: PreparedData) -> list[int]:
    """Returns the byte offset at which each token of the test text ends."""
    ids = torch.cat(cast(list[Tensor], data.test)).tolist()
    return list(accumulate(len(data.tokenizer.token_bytes(token)) for token in ids))

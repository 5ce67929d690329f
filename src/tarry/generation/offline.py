"""Answers a file of prompts. Results are appended to JSON Lines in the file's order, so a run resumes at its end."""

import hashlib
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from tarry.checkpoint.model import AnyModel
from tarry.conversation.encoding import Prompt
from tarry.data.prompts import PromptRecord
from tarry.errors import TarryError
from tarry.files import make_folder, strict_json
from tarry.generation.engine import Engine
from tarry.generation.prefix_cache import PrefixCache
from tarry.generation.sampling import Sampling
from tarry.generation.scheduler import Limits
from tarry.generation.sequence import Request, Sequence, realised_budget
from tarry.memory import capacity
from tarry.progress import progress_bar

ROWS = 32
AHEAD = 8 * ROWS  # While one long text holds up the output, at most this many later prompts are started.


class Job:
    def __init__(self, model: AnyModel, sampling: Sampling, budget: float | None, has_random_seed: bool) -> None:
        self._model, self._sampling, self._budget = model, sampling, budget
        self._engine = Engine(model, Limits(ROWS, capacity(model.device) // 4), PrefixCache())
        unkeyed = {"speculate", "seed"} if has_random_seed else {"speculate"}
        self._identity = [model.fingerprint(), budget, sampling.model_dump(exclude=unkeyed, exclude_defaults=True)]

    def run(self, read: Callable[[], Iterable[PromptRecord]], out: Path | BinaryIO, progress: bool) -> dict[str, Any]:
        """Every prompt is checked before the first is answered. Returns how many there are, and how many were done."""
        if not (keys := [self._key(record) for record, _, _ in self._encoded(read())]):
            raise TarryError("there is no prompt in the data; give a file that has some")
        with (
            _opened(out, keys) as (file, done),
            progress_bar("generating", len(keys), show=progress, start=done) as show,
        ):
            tokens = 0
            for index, (record, choices) in enumerate(self._answered(read(), done), done):
                result = {"index": index, "input": record.record, "choices": [choice.describe() for choice in choices]}
                result |= {"budget_requested": choices[0].request.budget, "budget_realised": realised_budget(choices)}
                file.write(strict_json(result | {"key": keys[index]}).encode() + b"\n")
                file.flush()
                tokens += sum(len(choice.token_ids) for choice in choices)
                show(index + 1, "")
        return {"prompts": len(keys), "resumed_at": done, "tokens": tokens}

    def _encoded(self, records: Iterable[PromptRecord]) -> Iterator[tuple[PromptRecord, Request, Prompt]]:
        shared: dict[bool, Request] = {}  # by whether the prompt is a conversation
        repeats = Counter[int]()
        for record in records:
            try:
                is_chat = not isinstance(record.prompt, str)
                request = self._request(record) if record.variables or is_chat not in shared else shared[is_chat]
                shared |= {} if record.variables else {is_chat: request}
                request.repeats = repeats
                yield record, request, request.encode(record.prompt)
            except TarryError as error:
                raise TarryError(f"{record.place}: {error}") from None

    def _request(self, record: PromptRecord) -> Request:
        options, variables = self._sampling.model_dump(exclude_defaults=True), dict(record.variables)
        if not isinstance(record.prompt, str):
            options |= {"chat": True, "tools": variables.pop("tools", None)}
            options["chat_template_kwargs"] = self._sampling.chat_template_kwargs | variables
        return Request(self._model, Sampling.parse(options), self._budget, self._engine.scheduler.context)

    def _answered(self, records: Iterable[PromptRecord], done: int) -> Iterator[tuple[PromptRecord, list[Sequence]]]:
        encoded, started = self._encoded(records), deque[tuple[PromptRecord, list[Sequence]]]()
        for _, request, ids in islice(encoded, done):
            request.seeds(ids)  # A repeat of a finished prompt then samples as it would have.
        while True:
            for record, request, ids in islice(encoded, AHEAD - len(started)):
                started.append((record, request.sequences(ids)))
                self._engine.add(started[-1][1])
            if not started:
                return
            record, choices = started.popleft()
            while not all(choice.ending for choice in choices):
                self._engine.step()
            if error := next((choice.error for choice in choices if choice.error), None):
                raise TarryError(f"{record.place}: {error}") if isinstance(error, TarryError) else error
            yield record, choices

    def _key(self, record: PromptRecord) -> str:
        content = json.dumps([self._identity, record.prompt, record.variables], default=str)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


@contextmanager
def _opened(out: Path | BinaryIO, keys: list[str]) -> Iterator[tuple[BinaryIO, int]]:
    """Yields the file, at the end of its last whole result, and the number of results."""
    if not isinstance(out, Path):
        yield out, 0
        return
    if out.exists() and not out.is_file():
        raise TarryError(f"{out} is not a regular file; give a file's name, or leave --out out to print the results")
    make_folder(out.parent)
    try:
        with FileLock(out.with_name(f".{out.name}.lock"), blocking=False), out.open("a+b") as file:
            file.seek(0)
            done = 0
            for line in file:
                is_whole = line.endswith(b"\n")
                if is_whole and done < len(keys) and line.rstrip().endswith(f'"key": "{keys[done]}"}}'.encode()):
                    done += 1
                elif not is_whole and line.startswith(f'{{"index": {done}, "input": '.encode()[: len(line)]):
                    file.truncate(file.tell() - len(line))  # A crash cut this line short.
                else:
                    raise TarryError(
                        f"line {done + 1} of {out} is no result of this model, these options and these prompts; "
                        "choose another --out"
                    )
            yield file, done
            os.fsync(file.fileno())
    except Timeout:
        raise TarryError(f"another process is writing {out}; wait for it, or choose another --out") from None

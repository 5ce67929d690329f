"""Runs the engine in a thread of its own. The thread never waits for a client."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tarry.checkpoint.model import AnyModel
from tarry.errors import TarryError
from tarry.generation.engine import Engine
from tarry.generation.prefix_cache import PrefixCache
from tarry.generation.scheduler import Limits
from tarry.generation.sequence import Sequence
from tarry.serving.metrics import Metrics
from tarry.serving.settings import CHUNK, ServerSettings

logger = logging.getLogger(__name__)

# Sending a chunk takes a core from the kernels, so a stream gets its tokens in chunks this far apart.
SECONDS_BETWEEN_CHUNKS = 0.05


class Job:
    """The sequences of one HTTP request."""

    def __init__(self, prompts: list[list[Sequence]], streams: bool, arrived: float) -> None:
        self.prompts, self.streams, self.arrived = prompts, streams, arrived
        self.sequences = [sequence for choices in prompts for sequence in choices]
        self.is_done, self.last_woken = False, 0.0
        self._changed, self._loop = asyncio.Event(), asyncio.get_running_loop()

    @property
    def error(self) -> Exception | None:
        return next((sequence.error for sequence in self.sequences if sequence.error), None)

    async def wait(self) -> bool:
        """Waits for news, and returns whether the job is done."""
        await self._changed.wait()
        self._changed.clear()
        return self.is_done

    def wake(self) -> None:
        self.last_woken = time.monotonic()
        with suppress(RuntimeError):  # The server has been stopped by force.
            self._loop.call_soon_threadsafe(self._changed.set)


class Worker:
    def __init__(self, model: AnyModel, settings: ServerSettings, metrics: Metrics) -> None:
        self._model, self._settings, self._metrics = model, settings, metrics
        self._engine = self._new_engine()
        self.context = min(settings.context, self._engine.scheduler.context)
        if self.context < 2:
            raise TarryError(f"a cache of {settings.cache_gb:g} GB holds no sequence of this model; raise --cache-gb")
        self._jobs: dict[Sequence, Job] = {}
        self._inbox = SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        metrics.gauge("running", "Choices in the batch.", lambda: len(self._engine.scheduler.running))
        metrics.gauge("waiting", "Prompts that wait for a row.", lambda: len(self._engine.scheduler.waiting))
        metrics.gauge("cache_bytes", "The bound on the batch's cache.", lambda: self._engine.scheduler.cache_bytes)
        metrics.gauge("prefix_cache_bytes", "The prefix cache's size.", lambda: self._prefix_cache.allocated_bytes)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        if not job.is_done:
            self._inbox.put(partial(self._finish, job))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _new_engine(self) -> Engine:
        settings = self._settings
        self._prefix_cache = PrefixCache(int(settings.prefix_cache_gb * 1e9))
        limits = Limits(settings.max_batch, int(settings.cache_gb * 1e9), CHUNK)
        return Engine(self._model, limits, self._prefix_cache if settings.prefix_cache_gb else None)

    def _run(self) -> None:
        while True:
            try:
                while not self._inbox.empty() or not self._engine.is_busy:
                    if (command := self._inbox.get()) is None:
                        return
                    command()
                for job in {self._jobs[sequence] for sequence in self._engine.step()}:
                    self._report(job)
            except Exception as error:  # The engine confines a model's errors to their sequences, so this is a bug.
                logger.error("the engine failed, and starts again: %r", error)
                for job in set(self._jobs.values()):
                    for sequence in job.sequences:
                        sequence.fail(error)
                    self._close(job)
                self._engine = self._new_engine()

    def _start(self, job: Job) -> None:
        self._jobs |= dict.fromkeys(job.sequences, job)
        for choices in job.prompts:
            self._engine.add(choices)
        self._report(job)

    def _report(self, job: Job) -> None:
        now = time.monotonic()
        is_first = not job.last_woken and any(sequence.token_ids for sequence in job.sequences)
        if is_first:
            self._metrics.first_token.observe(now - job.arrived)
        if job.error or all(sequence.ending for sequence in job.sequences):
            self._finish(job)
        elif is_first or (job.streams and job.last_woken and now - job.last_woken > SECONDS_BETWEEN_CHUNKS):
            job.wake()

    def _finish(self, job: Job) -> None:
        if not job.is_done:
            self._engine.cancel(job.sequences)
            self._close(job)

    def _close(self, job: Job) -> None:
        for sequence in job.sequences:
            del self._jobs[sequence]
        self._metrics.count(job.prompts, time.monotonic() - job.arrived)
        job.is_done = True
        job.wake()

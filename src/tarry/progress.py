"""Shows progress on standard error: as a bar in a terminal, and otherwise as an occasional line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

Advance = Callable[[int, str], None]  # takes the amount done so far, and a note to show beside it

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(title: str, total: int | None, *, show: bool, start: int = 0) -> Iterator[Advance]:
    """Yields a function that reports progress. `start` is the amount that was done before a resume."""
    if not show:
        yield lambda done, note: None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, note: bar.update(task, completed=done, description=note)
    else:
        start_time = last_print_time = time.monotonic()

        def print_line(done: int, note: str) -> None:
            nonlocal last_print_time
            now = time.monotonic()
            if now - last_print_time < SECONDS_BETWEEN_LINES and done != total:
                return
            last_print_time, status = now, str(done)
            if total and done > start:
                time_left = timedelta(seconds=round((now - start_time) * (total - done) / (done - start)))
                filled = 20 * done // total
                status = f"[{'#' * filled:.<20}] {done}/{total}, {time_left} left"
            print(f"{title} {status}  {note}".rstrip(), file=sys.stderr, flush=True)

        yield print_line

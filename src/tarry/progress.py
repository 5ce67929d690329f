"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

Advance = Callable[[int, str], None]  # how much is done, and a note

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(title: str, total: int | None, *, show: bool, start: int = 0) -> Iterator[Advance]:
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
        began = last_line = time.monotonic()

        def print_line(done: int, note: str) -> None:
            nonlocal last_line
            now = time.monotonic()
            if now - last_line < SECONDS_BETWEEN_LINES and done != total:
                return
            last_line, status = now, str(done)
            if total and done > start:
                left = timedelta(seconds=round((now - began) * (total - done) / (done - start)))
                filled = 20 * done // total
                status = f"[{'#' * filled:.<20}] {done}/{total}, {left} left"
            print(f"{title} {status}  {note}".rstrip(), file=sys.stderr, flush=True)

        yield print_line

"""How the loop reports its progress."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

lazy import rich.progress
lazy from rich.console import Console

from jaxcalib.loop.store import Run

# A log stays readable with a line this often.
_SECONDS_A_LINE = 5.0


class Progress(NamedTuple):
    """What a callback gets: the `run` that just ended, and the counts so far."""

    run: Run
    finished: int
    failed: int
    budget: int


Callback = Callable[[Progress], object]


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class ProgressLines:
    """A callback that prints lines on standard error where that is a file or a pipe."""

    def __init__(self) -> None:
        self._start, self._printed, self._runs = time.monotonic(), -math.inf, 0

    def __call__(self, progress: Progress) -> None:
        self._runs += 1
        elapsed, ended = time.monotonic() - self._start, progress.finished + progress.failed
        due = elapsed > self._printed + _SECONDS_A_LINE or ended >= progress.budget
        if due and not sys.stderr.isatty():
            self._printed = elapsed
            left = elapsed / self._runs * max(progress.budget - ended, 0)
            print(
                f"{ended} of at most {progress.budget} runs ({progress.failed} failed) after "
                f"{_duration(elapsed)}; about {_duration(left)} left if all are needed",
                file=sys.stderr,
                flush=True,
            )


@contextmanager
def progress_bar(budget: int, done: int, show: bool | None) -> Iterator[Callback]:
    """A callback that draws a bar on standard error; by default only in a terminal or notebook."""
    console = Console(stderr=True)
    show = console.is_terminal or console.is_jupyter if show is None else show
    cells = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(
        *cells, console=console, disable=not show, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Simulator runs", total=budget, completed=done)

        def advance(progress: Progress) -> None:
            failed = f", {progress.failed} failed" if progress.failed else ""
            label = f"Simulator runs ({progress.run.kind}{failed})"
            bar.update(task, description=label, completed=progress.finished + progress.failed)

        yield advance

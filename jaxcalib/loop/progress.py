"""How the loop reports its progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

lazy import rich.progress
lazy from rich.console import Console

from jaxcalib.loop.store import Run


class Progress(NamedTuple):
    """What a callback gets: the `run` that just ended, and the counts so far."""

    run: Run
    finished: int
    failed: int
    budget: int


Callback = Callable[[Progress], object]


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

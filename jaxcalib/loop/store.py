"""The record of one simulator run, and the interface of the stores that keep such records.

JAX is not imported here, so that commands such as `jaxcalib status` start quickly.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from jaxcalib.loop.series import SeriesTable


@dataclass(eq=False)
class Run:
    """One call of the simulator.

    Attributes:
        x, theta: The controls and the parameters, as the surrogate sees them.
        kind: `"given"`, `"start"` for a study's start values, `"space-filling"`, `"targeted"`,
            `"exploring"` for a run in search of other modes, `"check"` for one that tests the
            result, or `"repeat"` for a good run made again to see whether the simulator works.
        gain: The expected information gain in nats; NaN unless the run was targeted.
        y: The outputs, or `None` if the run has not succeeded.
        jacobian: Their derivatives in `theta`, if the simulator gave them.
        error: Why it failed, or `None`.
        predicted: The mean and the sd of its outputs, `[2, q]`, as predicted before it was made.
        status: `"pending"`, `"asked"` (handed out by `ask`), `"done"`, `"failed"` or `"timed out"`.
        id: Its number in the store; `None` for a row of a study's own tables.

    A study also records the following. It derives `x`, `theta` and `y` from them, since its
    commands vary different inputs and use different outputs of the same simulator.

    Attributes:
        inputs, outputs: All that the simulator was given and returned, by name.
        series: Its whole series, from its end until a store has them.
        purpose: `"posterior"` or `"robust"`; empty for a run that serves both.
        seconds: How long it took.
        parts: For a cost that takes a simulator call at each field point, those calls.
    """

    x: np.ndarray = field(default_factory=lambda: np.zeros(0))
    theta: np.ndarray = field(default_factory=lambda: np.zeros(0))
    kind: str = "given"
    gain: float = np.nan
    y: np.ndarray | None = None
    error: str | None = None
    predicted: np.ndarray | None = None
    jacobian: np.ndarray | None = field(default=None, repr=False)
    status: str = field(default="pending", repr=False)
    id: int | None = field(default=None, repr=False)
    inputs: dict[str, float] = field(default_factory=dict, repr=False)
    outputs: dict[str, float] | None = field(default=None, repr=False)
    series: list[SeriesTable] = field(default_factory=list, repr=False)
    purpose: str = field(default="", repr=False)
    seconds: float | None = field(default=None, repr=False)
    parts: list[Run] = field(default_factory=list, repr=False)

    @classmethod
    def restore(cls, y: np.ndarray | None, error: str | None, **fields: Any) -> Self:
        """The run in a file of `jc.save`, which holds no status."""
        status = "failed" if error else "pending" if y is None else "done"
        return cls(y=y, error=error, status=status, **fields)

    @property
    def failed(self) -> bool:
        """Whether it ended without outputs."""
        return self.status in ("failed", "timed out")

    @property
    def ended(self) -> bool:
        """Whether it has succeeded or failed."""
        return self.status not in ("pending", "asked")

    @property
    def calls(self) -> list[Run]:
        """The simulator calls that it takes: its parts, or else itself."""
        return self.parts or [self]

    def succeed(self, y: np.ndarray, jacobian: np.ndarray | None = None) -> None:
        """Record the outputs."""
        self.status, self.y, self.jacobian = "done", y, jacobian

    def fail(self, error: str | None) -> None:
        """Record why there are no outputs."""
        self.status, self.error = "failed", error


class RunStore(ABC):
    """Keeps runs in the order in which they were planned."""

    @abstractmethod
    def runs(self) -> list[Run]:
        """All the runs."""

    @abstractmethod
    def append(self, runs: Sequence[Run]) -> None:
        """Give new runs their `id`, and keep them. This comes before any of them starts."""

    @abstractmethod
    def save(self, runs: Sequence[Run]) -> None:
        """Keep the new status and results of runs that were appended earlier."""


class MemoryStore(RunStore):
    """The store of `jc.calibrate`, which lasts as long as the process."""

    def __init__(self) -> None:
        self._runs: dict[int | None, Run] = {}

    def runs(self) -> list[Run]:
        return list(self._runs.values())

    def append(self, runs: Sequence[Run]) -> None:
        for number, run in enumerate(runs, len(self._runs) + 1):
            run.id = number
        self.save(runs)

    def save(self, runs: Sequence[Run]) -> None:
        self._runs |= {run.id: run for run in runs}

"""How stored runs, with inputs by name, become the runs that a loop sees."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcalib._util.arrays import warn
from jaxcalib.loop.goal import Goal
from jaxcalib.loop.ledger import Ledger, Run, RunFailed
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study


def _agrees(inputs: dict[str, float], values: dict[str, float]) -> bool:
    return all(abs(inputs[name] - value) <= 1e-6 * abs(value) for name, value in values.items())


@dataclass(frozen=True)
class View:
    """One of the loop's runs is a simulator run at each of the `points`, with some inputs `held`.

    `combine` takes their `outputs`, `[points, outputs]`, to the one result.
    """

    purpose: str
    goal: Goal
    held: dict[str, float]
    points: list[dict[str, float]]
    outputs: list[str]
    combine: Callable[[np.ndarray], Any]

    @property
    def names(self) -> tuple[str, ...]:
        """The loop's inputs."""
        return self.goal.spaces[0].names + self.goal.spaces[1].names

    def inputs(self, run: Run) -> list[dict[str, float]]:
        """The inputs of the simulator runs that make up `run`."""
        own = dict(zip(self.names, np.append(run.x, run.theta).tolist(), strict=True))
        return [own | self.held | point for point in self.points]

    def result(self, group: list[Record]) -> Any:
        """What the ended runs of one group give."""
        for record in group:
            if record.outputs is None:
                raise RunFailed(record.reason)
        rows = [[(record.outputs or {})[name] for name in self.outputs] for record in group]
        return self.combine(np.array(rows))

    def groups(self, records: list[Record]) -> list[list[Record]]:
        """The records that belong to this view, in complete groups."""
        started: dict[tuple[float, ...], dict[int, Record]] = {}
        own, complete = [r for r in records if r.purpose in ("", self.purpose)], []
        for record in own:
            known = {*self.names, *self.held, *self.points[0]} == set(record.inputs)
            if not known or not set(record.outputs or self.outputs) >= set(self.outputs):
                continue
            if _agrees(record.inputs, self.held):
                key = tuple(record.inputs[name] for name in self.names)
                group = started.setdefault(key, {})
                group |= {
                    i: record for i, at in enumerate(self.points) if _agrees(record.inputs, at)
                }
                if len(group) == len(self.points):
                    complete.append([record for _, record in sorted(started.pop(key).items())])
        if left := len(own) - len(complete) * len(self.points):
            needs = [f"have {name} = {value:g}" for name, value in self.held.items()]
            if self.points[0]:
                needs.append("cover every field point")
            must = " and ".join(needs) or "have all inputs"
            warn(f"{left} run(s) are left out. A run must {must}.")
        return complete


def _together(futures: list[Future], combine: Callable[[list[Any]], Any]) -> Future:
    """A future that ends when all of the `futures` have."""
    whole, left = Future[Any](), threading.Semaphore(len(futures) - 1)
    whole.set_running_or_notify_cancel()

    def one_ended(_: Future) -> None:
        if not left.acquire(blocking=False):
            try:
                whole.set_result(combine([future.result() for future in futures]))
            except BaseException as error:
                whole.set_exception(error)

    for future in futures:
        future.add_done_callback(one_ended)
    return whole


class StoredLedger(Ledger):
    """A ledger that begins with a study's runs, and stores new ones before they start.

    With `submit`, pending runs are made or picked up again. Without it they only count as open.
    """

    def __init__(self, study: Study, view: View, submit: Callable[[Record], Future] | None) -> None:
        super().__init__(np.add, None, view.goal.sizes)
        self.study, self.view, self.submit = study, view, submit
        self.records: dict[Run, list[Record]] = {}
        stored = study.given + study.store.records() if submit else study.records()
        for group in view.groups(stored):
            values = [group[0].inputs[name] for name in view.names]
            x, theta = np.split(np.array(values), [self.sizes[0]])
            self._enter(Run(x, theta, group[0].kind), group)

    def _enter(self, run: Run, group: list[Record]) -> None:
        self.entries.append(run)
        self.records[run], statuses = group, {record.status for record in group}
        if not statuses & {"pending", "asked"}:
            try:
                self._record(run, self.view.result(group))
            except RunFailed as failure:
                run.error = str(failure)
        elif self.submit is None:
            self.open[run] = None
        elif "asked" not in statuses:
            futures = [self.submit(r) if r.status == "pending" else _ended(r) for r in group]
            self.open[run] = _together(futures, self.view.result)

    def _as_given(self, name: str, value: float) -> float:
        """The value that the program will read, unless a slot rounds it out of its range."""
        own, seen = self.study.spec.inputs[name], self.study.program.as_given(name, value)
        beyond = (own.low is not None and seen < own.low) or (
            own.high is not None and seen > own.high
        )
        return value if beyond else seen

    def start(self, runs: list[Run]) -> None:
        if not runs:
            return
        if self.submit:
            for run in runs:
                values = map(self._as_given, self.view.names, np.append(run.x, run.theta).tolist())
                run.x, run.theta = np.split(np.array(list(values)), [self.sizes[0]])
        order, each = list(self.study.spec.inputs), len(self.view.points)
        rows = [
            (run.kind, {n: own[n] for n in order}) for run in runs for own in self.view.inputs(run)
        ]
        records = self.study.store.add(self.view.purpose, rows)
        for index, run in enumerate(runs):
            self._enter(run, records[index * each : (index + 1) * each])


def _ended(record: Record) -> Future:
    future = Future[Record]()
    future.set_result(record)
    return future

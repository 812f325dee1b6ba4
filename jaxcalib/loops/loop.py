"""The one loop that spends a run budget: fill the space, then fit, propose and run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib.loops.ledger import Ledger, Run
from jaxcalib.space.box import Box
from jaxcalib.space.filling import plan_runs
from jaxcalib.space.prior import Prior
from jaxcalib.surrogate.fit import fit
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.table import capacity_for

# If this many runs fail before any finishes, the simulator is taken to be broken.
_PATIENCE = 16

# Given a key, the surrogate and how many runs are wanted: those runs, or none to stop.
Proposer = Callable[[PRNGKeyArray, Surrogate, int], list[Run]]


class Progress(NamedTuple):
    """What a callback gets: the `run` that just ended, and the counts so far."""

    run: Run
    finished: int
    failed: int
    budget: int


@dataclass(eq=False)
class Loop:
    """Keeps `workers` runs going until the `budget` is spent or the proposer stops."""

    key: PRNGKeyArray
    ledger: Ledger
    frame: Frame
    spaces: tuple[Box | Prior, Box | Prior]
    budget: int
    workers: int
    callbacks: list[Callable[[Progress], object]]
    surrogate: Surrogate | None = None
    searched: int = 0

    def _key(self, purpose: int) -> PRNGKeyArray:
        return jax.random.fold_in(self.key, 3 * len(self.ledger.entries) + purpose)

    def _fill(self, count: int) -> None:
        x, theta = jax.device_get(plan_runs(self._key(0), *self.spaces, count))
        for inputs in zip(x, theta, strict=True):
            self.ledger.start(Run(*inputs, "space-filling"))

    def _collect(self) -> None:
        ledger = self.ledger
        for run in ledger.collect():
            progress = Progress(run, len(ledger.finished), len(ledger.failed), self.budget)
            for callback in self.callbacks:
                callback(progress)
        if not ledger.finished and sum(run.kind != "given" for run in ledger.failed) >= _PATIENCE:
            raise self._too_few()

    def _too_few(self) -> Exception:
        finished, failed = len(self.ledger.finished), self.ledger.failed
        if not failed:
            return ValueError(f"A surrogate needs at least 2 runs, and {finished} finished.")
        last = failed[-1]
        return RuntimeError(
            f"{len(failed)} simulator runs failed and {finished} finished. The last to fail, at "
            f"x = {last.x} and theta = {last.theta}, {last.error}"
        )

    def refit(self, final: bool = False) -> Surrogate:
        """The surrogate of the runs finished so far."""
        runs = self.ledger.runs()
        if len(runs) < 2:
            raise self._too_few()
        # Few sizes, so few compilations: one for a budget up to 128, one more for each doubling.
        room = min(capacity_for(self.budget), max(128, 2 ** len(self.ledger.entries).bit_length()))
        # Among many runs, one more hardly moves the length scales, and a search is dear.
        starts = (
            12
            if final or self.surrogate is None
            else 3
            if len(runs) > 1.02 * self.searched or len(runs) <= 128
            else 0
        )
        self.surrogate = fit(
            self._key(1), runs, self.frame, starts=starts, capacity=room, previous=self.surrogate
        )
        self.searched = len(runs) if starts else self.searched
        return self.surrogate

    def run(self, initial: int, propose: Proposer) -> None:
        """Bring the finished runs up to `initial` by space filling, then follow `propose`."""
        ledger, least = self.ledger, min(initial, sum(self.ledger.sizes[:2]) + 2)
        missing = initial - len(ledger.finished)
        if ledger.finished and self._leaves_a_parameter_unexplored():
            missing = max(missing, initial // 2)
        while (missing := min(missing, self.budget - len(ledger.entries))) > 0:
            self._fill(missing)
            while ledger.open:
                self._collect()
            missing = least if len(ledger.finished) < least else 0

        stopped = False
        while ledger.open or not (stopped or len(ledger.entries) >= self.budget):
            wanted = min(self.workers - len(ledger.open), self.budget - len(ledger.entries))
            if wanted > 0 and not stopped:
                runs = propose(self._key(2), self.refit(), wanted)
                stopped = not runs
                for run in runs:
                    ledger.start(run)
            if ledger.open:
                self._collect()

    def _leaves_a_parameter_unexplored(self) -> bool:
        """Whether a free parameter has one value in all runs: a surrogate would ignore it."""
        prior, theta = self.spaces[1], self.ledger.inputs(self.ledger.finished)[1]
        fixed = prior.fixed if isinstance(prior, Prior) else {}
        return any(
            np.ptp(column) == 0 and name not in fixed
            for name, column in zip(prior.names, theta.T, strict=True)
        )

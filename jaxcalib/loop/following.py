"""The default goal of a calibration: runs and a surrogate that follow the posterior."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib.acquisition.batch import Obstacles, Planned, Planner, at_field_points
from jaxcalib.acquisition.failures import Inputs
from jaxcalib.acquisition.parameter_gain import runs_are_sparse
from jaxcalib.acquisition.rivals import find_rivals, search_allowance
from jaxcalib.inference.local.focus import ROUGH, Focus
from jaxcalib.inference.local.setting import Sample, Setting
from jaxcalib.inference.local.tracking import Fits, from_scratch, refitted
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.surrogate_findings import NOTABLE_SCATTER
from jaxcalib.inference.verdict import warn_of
from jaxcalib.loop import track_record
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.ending import final_posterior
from jaxcalib.loop.goal import Stage
from jaxcalib.loop.ledger import Ledger, Run
from jaxcalib.loop.posterior_goal import PosteriorGoal
from jaxcalib.surrogate.training import TrainingSet, refuse_constant

# Space-filling runs for each input, and at least: enough for a linear fit and its error.
_FIRST_RUNS, _FEWEST_FIRST_RUNS = 3, 8
# One refit serves a batch of half as many runs as inputs, or one for each so many runs made.
_RUNS_A_BATCH_MEMBER = 10
# So many draws from the posterior end the runs, but at most one for each so many of the budget.
_CHECKS, _BUDGET_A_CHECK = 3, 12
# They confirm the answer if they leave its divergence within this multiple of the tolerance.
_CONFIRMED = 4.0
# Before it stops, the loop tries doubtful rivals while it has explored with fewer runs than these
# for each input, and changes of sign likewise.
_RIVAL_RUNS, _MOST_EXPLORING = 2, 8
# After so many runs for each input, errors that persist may be the simulator's own scatter.
_PERSISTENT = 8
# So many of the posterior's draws make up its edge.
_OUTERMOST = 64


def _runs(focus: Focus, kind: str, planned: list[Planned]) -> list[Run]:
    runs = [Run(x, theta, kind, gain) for x, theta, gain in planned]
    track_record.predict(focus, runs)
    return runs


class FollowingGoal(PosteriorGoal):
    """Each batch refits a local process, and runs where its error moves the posterior most.

    Every other batch looks for other fits with a global process. When the error no longer matters,
    or the budget is nearly spent, the last runs are draws from the posterior.
    """

    def __init__(self, *question: Any) -> None:
        super().__init__(*question)
        self.setting = Setting(
            self.modelless, self.data, self.input_transform.domain, self.input_transform.parameters
        )
        self.fits: Fits | None = None
        self.concluded: dict[int, Posterior] = {}

    def initial(self, budget: int) -> int:
        wanted = max(_FIRST_RUNS * self.inputs, _FEWEST_FIRST_RUNS)
        return max(min(budget // 2, wanted), self.inputs + 2)

    def fill(self, key: PRNGKeyArray, count: int) -> Inputs:
        x, theta = super().fill(key, count)
        return at_field_points(self.setting, x), theta

    def _refit(self, stage: Stage, globally: bool, final: bool = False) -> Fits:
        ledger, capacity = stage.ledger, min(stage.capacity, self.setting.most_runs)
        finished = ledger.finished
        sample = self.setting.sample(*ledger.inputs(finished), np.array([r.y for r in finished]))
        if self.fits is None:
            names = self.input_transform.domain.names + self.input_transform.parameters.names
            refuse_constant(TrainingSet.of(ledger.runs()), names, self.modelless.prior.free)
            # Checks that an earlier loop made are predicted now, from the runs before them.
            checks = track_record.last_checks(finished)
            earlier = Sample(*(part[: len(finished) - len(checks)] for part in sample))
            self.fits = from_scratch(self.setting, earlier, capacity)
            if not checks:
                return self.fits
            track_record.predict(self.fits.local, checks)
        self.fits = refitted(self.fits, sample, capacity, globally, final)
        return self.fits

    def _obstacles(self, stage: Stage) -> Obstacles:
        failing = self.failure_region(stage.ledger)
        avoided = self.failure_region(stage.ledger, True) if self.setting.controls else failing
        made = np.concatenate([self.setting.scaled(*inputs) for inputs in stage.unfinished])
        return Obstacles(made, failing, avoided)

    def propose(self, stage: Stage, count: int) -> list[Run]:
        ledger, wanted = stage.ledger, min(_CHECKS, stage.budget // _BUDGET_A_CHECK)
        surveyed = self.fits is None or self.fits.refits % 2 == 1
        fits = self._refit(stage, globally=surveyed)
        local = fits.local
        planner = Planner(stage.key(1), local, self._obstacles(stage))
        left = planner.error.divergence() * track_record.inflation(local, ledger.finished)
        checks, closing = len(track_record.last_checks(ledger.entries)), stage.room <= wanted
        small = left < self.tolerance * (_CONFIRMED if checks else 1)
        settled = small and not track_record.is_too_short(local)

        if not (closing or settled) and runs_are_sparse(self.setting, len(ledger.entries)):
            return _runs(local, "targeted", planner.informative(count))
        made = sum(run.kind != "given" for run in ledger.entries)
        usual = max(2, (self.inputs + 1) // 2, made // _RUNS_A_BATCH_MEMBER)
        batch = max(count, min(usual, stage.room - wanted))
        if not closing and (surveyed or settled):
            fits = fits if surveyed else self._refit(stage, globally=True)
            if runs := self._exploring(stage, fits, planner, batch, settled):
                return runs
        if settled and checks >= wanted:
            return [] if ledger.open else self._called_for(stage, batch)
        if settled or closing:
            draws = local.draw(stage.key(2), planner.obstacles.failing, 1.0, ROUGH)[1]
            count = min(max(count, wanted - checks), stage.room)
            planned = planner.at(local, planner.rng.permutation(draws), count)
            return _runs(local, "check", planned or planner.sharpening(count))
        return self._repeat(local, ledger) + _runs(local, "targeted", planner.targeted(batch))

    def _exploring(
        self, stage: Stage, fits: Fits, planner: Planner, count: int, settled: bool
    ) -> list[Run]:
        """A batch that searches for other fits, if there is reason for one."""
        spent = sum(run.kind == "exploring" for run in stage.ledger.entries) / self.inputs
        rivals = find_rivals(fits.local, fits.whole, planner.draws, planner.obstacles.failing)
        searching, planned = spent < search_allowance(fits.local), []
        if settled and len(rivals.sign_changes) and spent < _MOST_EXPLORING:
            planned = planner.at(fits.whole, rivals.sign_changes, count)
        elif rivals.promising or searching or (settled and spent < _RIVAL_RUNS):
            planned = planner.at(fits.whole, rivals.values, 1)
        runs = _runs(fits.whole, "exploring", planned)
        if searching:
            wide = Planner(stage.key(2), fits.whole, planner.obstacles._replace(made=planner.made))
            return runs + _runs(fits.whole, "exploring", wide.sharpening(count - len(runs)))
        if runs and not settled:
            runs += _runs(planner.focus, "targeted", planner.targeted(count - len(runs)))
        return runs

    def _repeat(self, local: Focus, ledger: Ledger) -> list[Run]:
        """The best run again, once, if errors persist: that tells random scatter apart."""
        finished, inputs = ledger.finished, np.hstack(ledger.inputs(ledger.entries))
        repeated = len(np.unique(inputs, axis=0)) < len(inputs)
        due = len(finished) > _PERSISTENT * self.inputs and not repeated
        if not (due and track_record.left_out_error(local, finished) > NOTABLE_SCATTER):
            return []
        best = finished[local.rows[0]]
        return [Run(best.x, best.theta, "targeted")]

    def _posterior(self, stage: Stage) -> Posterior:
        """The final posterior of the runs so far."""
        if (count := len(stage.ledger.entries)) not in self.concluded:
            fits, obstacles = self._refit(stage, globally=True, final=True), self._obstacles(stage)
            self.concluded = {count: final_posterior(stage, self, fits, obstacles)}
        return self.concluded[count]

    def _called_for(self, stage: Stage, count: int) -> list[Run]:
        """The runs that the verdict would ask for, so that the loop never stops against it."""
        if not (posterior := self._posterior(stage)).needs_runs:
            return []
        assert self.fits is not None
        local, whole = self.fits.local, self.fits.whole
        planner, draws = Planner(stage.key(1), local, self._obstacles(stage)), posterior.pooled
        rivals = find_rivals(local, whole, planner.draws, planner.obstacles.failing)
        if rivals.promising and (planned := planner.at(whole, rivals.values, count)):
            return _runs(whole, "exploring", planned)
        # Runs at the posterior's edge extend the region in which the process is believed.
        outermost = np.argsort(-local.process.kernel.radius(self.setting.unit(draws)))[:_OUTERMOST]
        planned = planner.at(local, planner.rng.permutation(draws[outermost]), count)
        return _runs(local, "targeted", planned or planner.sharpening(count))

    def conclude(self, stage: Stage, stopped: str) -> Calibration:
        warn_of(posterior := self._posterior(stage))
        return Calibration(posterior, stage.ledger.entries, stopped)

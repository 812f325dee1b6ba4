"""The default goal of a calibration: runs and a surrogate that follow the posterior."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import chdtrc

from jaxcalib.acquisition.batch import Planner, at_field_points
from jaxcalib.acquisition.failures import Inputs
from jaxcalib.acquisition.likelihood_error import NODES, LikelihoodError
from jaxcalib.acquisition.rivals import Rivals, find_rivals
from jaxcalib.arrays import warn
from jaxcalib.inference import conclusion
from jaxcalib.inference.examination import MISFIT_P, PATTERN_Z, residual_pattern
from jaxcalib.inference.findings import NOTABLE_SCATTER, SurrogateCheck
from jaxcalib.inference.focus import MOST_RUNS, Focus, Setting
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.tracking import Fits, from_scratch, refitted
from jaxcalib.keys import numpy_generator
from jaxcalib.loop import track_record
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.goal import Stage
from jaxcalib.loop.ledger import Ledger, Run
from jaxcalib.loop.posterior_goal import PosteriorGoal
from jaxcalib.surrogate.failures import FailureRegion

# Runs are chosen over the likelihood to this power, which also covers where the posterior could be.
_POWER = 0.5
# Choosing runs needs only rough draws: this share of SMC's usual moves.
_EFFORT = 0.03
# Runs for each input that may go in search of another mode, and of a fit that explains the data.
_RIVAL_RUNS, _PATTERN_RUNS, _SEARCH_RUNS = 2, 3, 6
# A rival is pursued regardless if its excess misfit is below this share of a typical run's.
_PROMISING = 0.02
# The check runs confirm the answer if they leave it within this multiple of the tolerance.
_CONFIRMED = 4.0
# The final covariance is multiplied by no more than this, however wrong the latest predictions were.
_MOST_INFLATION = 10.0


class FollowingGoal(PosteriorGoal):
    """Each batch refits a local process, and runs where its error moves the posterior most.

    Every other batch looks for other fits with a global process. When the error no longer matters,
    or the budget is nearly spent, the last runs are draws from the posterior.
    """

    def __init__(self, *question: Any) -> None:
        super().__init__(*question)
        self.setting = Setting(self.modelless, self.data, self.frame.domain, self.frame.parameters)
        self.fits: Fits | None = None

    def initial(self, budget: int) -> int:
        return max(min(budget // 2, max(3 * self.inputs, 8)), self.inputs + 2)

    def fill(self, key: PRNGKeyArray, count: int) -> Inputs:
        x, theta = super().fill(key, count)
        return at_field_points(self.setting, x), theta

    def _refit(self, stage: Stage, globally: bool, final: bool = False) -> Fits:
        ledger, capacity = stage.ledger, min(stage.capacity, MOST_RUNS)
        finished = ledger.finished
        sample = self.setting.sample(*ledger.inputs(finished), np.array([r.y for r in finished]))
        if self.fits is None:
            # Checks that an earlier loop made are predicted now, from the runs before them.
            checks = track_record.last_checks(finished)
            checks = checks if len(finished) - len(checks) > self.inputs + 1 else []
            earlier = type(sample)(*(part[: len(finished) - len(checks)] for part in sample))
            self.fits = from_scratch(self.setting, earlier, capacity)
            if not checks:
                return self.fits
            track_record.predict(self.fits.local, checks)
        self.fits = refitted(self.fits, sample, capacity, globally, final)
        return self.fits

    def _failures(self, ledger: Ledger, with_controls: bool = False) -> FailureRegion | None:
        """Where runs fail: among the parameters, or among all inputs."""
        ended = ledger.finished + ledger.failed
        unit = self.setting.scaled(*ledger.inputs(ended))
        failed = np.arange(len(ended)) >= len(ledger.finished)
        return FailureRegion.fit(
            unit if with_controls else unit[:, self.setting.controls :], failed
        )

    def _promising(self, fits: Fits, rivals: Rivals) -> bool:
        """Whether the first rival fits far better than a run at random does."""
        if not len(rivals.excess):
            return False
        typical = self.setting.values(
            self.setting.theta(self.setting.prior_draws[:32]), fits.local.best
        )
        squares = np.median((fits.whole.evaluate(typical).residuals ** 2).sum(axis=1))
        return bool(rivals.excess[0] < _PROMISING * squares / 2)

    def _search_runs(self, local: Focus) -> int:
        """How many runs an input may go in search of a better fit, given the residuals at this one."""
        white = local.evaluate(local.best[None]).widened[0] * self.setting.seen.ravel()
        if chdtrc(self.setting.seen.sum(), white @ white) < MISFIT_P:
            return _SEARCH_RUNS
        return _PATTERN_RUNS * (residual_pattern(np.asarray(self.data.x), white) > PATTERN_Z)

    def _divergence(self, ledger: Ledger, error: LikelihoodError, local: Focus) -> float:
        return error.divergence() * track_record.inflation(local, ledger.finished)

    def propose(self, stage: Stage, count: int) -> list[Run]:
        ledger, inputs = stage.ledger, self.inputs
        count = min(max(count, 2, (inputs + 1) // 2, len(ledger.entries) // 14), stage.room)
        surveying = self.fits is None or self.fits.refits % 2 == 1
        fits, failures = self._refit(stage, surveying), self._failures(ledger)
        local, rng = fits.local, numpy_generator(stage.key(1))
        draws = rng.permutation(local.draw(stage.key(2), failures, _POWER, _EFFORT)[1])
        unfinished = [self.setting.scaled(*own) for own in stage.unfinished]
        avoided = self._failures(ledger, True) if self.setting.controls else failures
        planner = Planner(local, draws, np.concatenate(unfinished), avoided, rng)
        left = self._divergence(ledger, planner.error, local)

        checks, wanted = track_record.last_checks(ledger.entries), self._checks(stage.budget)
        closing = stage.room <= wanted
        settled = left < self.tolerance * (_CONFIRMED if checks else 1)
        if not closing and (surveying or settled):
            if not surveying:
                self.fits = fits = self._refit(stage, True)
            if runs := self._exploring(stage, fits, planner, failures, count, settled):
                return runs
        if settled and len(checks) >= wanted:
            return []
        if settled or closing:
            count = min(max(count, wanted - len(checks)), stage.room)
            draws = rng.permutation(local.draw(stage.key(0), failures, 1.0, _EFFORT)[1])
            return self._runs(local, "check", planner.at(local, draws, count))
        count = min(count, max(stage.room - wanted, 1))
        return self._repeat(ledger, local) + self._runs(local, "targeted", planner.targeted(count))

    def _checks(self, budget: int) -> int:
        """How many draws from the posterior end the runs."""
        return min(3, budget // 12)

    def _exploring(
        self,
        stage: Stage,
        fits: Fits,
        planner: Planner,
        failures: FailureRegion | None,
        count: int,
        settled: bool,
    ) -> list[Run]:
        """Runs in search of other fits, if there is reason for any."""
        spent = sum(run.kind == "exploring" for run in stage.ledger.entries) / self.inputs
        rivals, runs = find_rivals(fits.local, fits.whole, planner.draws[:NODES]), []
        searching = spent < self._search_runs(fits.local)
        if self._promising(fits, rivals) or searching or (settled and spent < _RIVAL_RUNS):
            runs = self._runs(fits.whole, "exploring", planner.at(fits.whole, rivals.values, 1))
        if searching:
            draws = fits.whole.draw(stage.key(0), failures, _POWER, _EFFORT)[1]
            wide = Planner(
                fits.whole,
                planner.rng.permutation(draws),
                planner.made,
                planner.avoided,
                planner.rng,
            )
            return runs + self._runs(fits.whole, "exploring", wide.sharpening(count - len(runs)))
        if runs and not settled:
            runs += self._runs(fits.local, "targeted", planner.targeted(count - len(runs)))
        return runs

    def _repeat(self, ledger: Ledger, local: Focus) -> list[Run]:
        """The best run again, once, if the runs look rough: that tells random scatter apart."""
        finished = ledger.finished
        due = len(finished) > 8 * self.inputs and track_record.is_random(finished) is None
        if not (due and track_record.left_out_error(local, finished) > NOTABLE_SCATTER):
            return []
        best = ledger.finished[local.rows[0]]
        return [Run(best.x, best.theta, "targeted")]

    def _runs(
        self, focus: Focus, kind: str, planned: list[tuple[np.ndarray, np.ndarray, float]]
    ) -> list[Run]:
        runs = [Run(x, theta, kind, gain) for x, theta, gain in planned]
        if runs:
            track_record.predict(focus, runs)
        return runs

    def conclude(self, stage: Stage, stopped: str) -> Calibration:
        ledger, setting, finished = stage.ledger, self.setting, stage.ledger.finished
        fits, failures = self._refit(stage, globally=True, final=True), self._failures(ledger)
        local, random = fits.local, track_record.is_random(finished)
        rough = conclusion.population(stage.key(1), local, failures, _EFFORT)[0]
        inflation = track_record.inflation(local, finished)
        local = local.frozen_over(rough, min(inflation, _MOST_INFLATION))
        draws, log_evidence = conclusion.chains(stage.key(3), local, failures)
        pooled = draws.reshape(-1, draws.shape[2])

        wide = fits.local.draw(stage.key(2), failures, _POWER, _EFFORT)[1][:: 512 // NODES]
        undefined = failing = 0.0
        if failures is not None:
            unmasked = local.draw(stage.key(0), None, 1.0, _EFFORT)[1]
            undefined, failing = (
                float(failures.contains(setting.unit(own)).mean())
                for own in (setting.prior_draws, unmasked)
            )
        radii = local.process.kernel.radius(setting.unit(pooled)) / local.target.radius
        rivals = find_rivals(fits.local, fits.whole, wide)
        check = SurrogateCheck(
            self._divergence(ledger, LikelihoodError.at(fits.local, wide), local),
            *track_record.check_error(local, track_record.last_checks(finished)),
            track_record.left_out_error(local, finished) * (random or track_record.is_rough(local)),
            random,
            failing,
            self._promising(fits, rivals) or bool((radii > 0.9).mean() > 0.02),
        )
        surrogate = conclusion.surrogate(
            self.frame, ledger.runs(), local, fits.whole, pooled, failures
        )
        posterior = Posterior.examined(
            conclusion.examination(local, pooled),
            draws,
            problem=self.problem(surrogate),
            data=self.data,
            sampler="smc",
            divergences=0,
            log_evidence=log_evidence,
            undefined=undefined,
            check=check,
        )
        if not posterior.reliable:
            warn(" ".join(finding.text for finding in posterior.findings if finding.grave))
        return Calibration(posterior, ledger.entries, stopped)

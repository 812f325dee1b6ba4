"""The default strategy of `calibrate`: a local surrogate, and runs where the posterior lies."""

from functools import cached_property

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxcalib._util.arrays import check_count, warn
from jaxcalib._util.limits import MAX_RUN_NUMBERS
from jaxcalib.acquisition.base import Inputs
from jaxcalib.acquisition.parameter_gain import runs_are_sparse
from jaxcalib.acquisition.planner import Obstacles, Planned, Planner, at_field_points
from jaxcalib.acquisition.rivals import find_rivals, search_allowance
from jaxcalib.inference.local import conclusion
from jaxcalib.inference.local.fitted import ROUGH, FittedProcess
from jaxcalib.inference.local.fitting import Fits, from_scratch, refitted
from jaxcalib.inference.local.setting import Setting
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.surrogate_findings import NOTABLE_SCATTER, SurrogateCheck
from jaxcalib.inference.verdict import warn_of
from jaxcalib.loop import prediction_errors as errors
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.posterior import PosteriorStrategy
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import LoopState
from jaxcalib.surrogate.local.disagreement import Agreement, agreement
from jaxcalib.surrogate.training import TrainingSet, refuse_constant, scaled_runs

# Space-filling runs for each input, and in all at least: enough for a linear fit and its error.
_INITIAL_PER_INPUT, _FEWEST_INITIAL = 3, 8
# Among many parameters this many do, as runs so far from the posterior count for little.
_INITIAL_AMONG_MANY = 1.5
# Refits get slower as runs accumulate, so a batch has at least one run for every this many made.
_RUNS_PER_BATCH_RUN = 10
# Among many parameters a refit is dear and one run tells little, so a batch has at least this many.
_MANY_BATCH = 5
# The last runs are checks at posterior draws: this many, at most one in this many of the budget.
_CHECKS, _BUDGET_PER_CHECK = 3, 12
# The estimated divergence is noisy, so once checks have begun it may be this multiple of tolerance.
_TOLERANCE_DURING_CHECKS = 4.0
# Exploring runs for each input that may be spent before stopping: on unlikely rival modes, and on
# places where a residual changes sign, which more often hide a mode.
_RIVAL_RUNS, _SIGN_CHANGE_RUNS = 2, 8
# After this many runs for each input, errors that persist may be the simulator's own scatter.
_RUNS_BEFORE_REPEAT = 8
# If this many runs leave it in doubt whether their Jacobians are right, one is made to find out.
_RUNS_BEFORE_PROBE = 8
# A random simulator gets at least this many repeated runs.
_FEWEST_REPEATS = 6
# Repeats that differ by less than this many noise sds are fitted as a rough simulator's runs.
_NEGLIGIBLE_SCATTER = 0.03
# Runs that extend the local surrogate's range are chosen among this many outermost draws.
_OUTERMOST_DRAWS = 64
# The final covariance is inflated at most this much, so that one wild error cannot flatten it.
_MAX_INFLATION = 30.0
# The posterior may be cut off if this share of its draws lies beyond this share of the local range.
_SHARE_AT_EDGE, _EDGE = 0.02, 0.9


def _as_runs(fitted: FittedProcess, kind: str, planned: list[Planned]) -> list[Run]:
    runs = [Run(x, theta, kind, gain) for x, theta, gain in planned]
    errors.record_predictions(fitted, runs)
    return runs


def _reaches_edge(local: FittedProcess, draws: np.ndarray) -> bool:
    return bool(1 - local.holds(local.setting.unit(draws), _EDGE).mean() > _SHARE_AT_EDGE)


class LocalStrategy(PosteriorStrategy):
    """Each batch refits a local process, and runs where its error moves the posterior most.

    Every other batch also refits a global process, to look for other modes. When the error no
    longer matters, or the budget is nearly spent, the last runs check it at posterior draws.
    """

    # Whether runs are expected to have Jacobians. The `setting` says whether they are in use.
    jacobians = False
    _agreement, _probed = Agreement("", False), False
    _fits: Fits | None = None
    # The last posterior that was computed, after the number of runs that it rests on.
    _last_posterior: tuple[int, Posterior] | None = None

    @cached_property
    def setting(self) -> Setting:
        """The problem and the data, as the local fits use them."""
        return self._setting(self.jacobians)

    def _setting(self, jacobians: bool) -> Setting:
        spaces = self.input_transform.domain, self.input_transform.parameters
        return Setting(self.template, self.data, *spaces, jacobians=jacobians)

    @property
    def dimension(self) -> int:
        return self.setting.inputs

    def check_budget(self, budget: int) -> None:
        super().check_budget(budget)
        entries = budget * self.outputs * self.sizes[1] * self.jacobians
        check_count(entries, "The budget × the entries of a Jacobian", 0, MAX_RUN_NUMBERS)

    def initial_size(self, budget: int) -> int:
        wanted = max(_INITIAL_PER_INPUT * self.dimension, _FEWEST_INITIAL)
        if self.jacobians:
            wanted = _INITIAL_PER_INPUT * self.setting.controls
        elif self.setting.many:
            wanted = int(_INITIAL_AMONG_MANY * self.dimension)
        return max(min(budget // 2, wanted), self.fewest_runs)

    def space_filling(self, key: PRNGKeyArray, count: int) -> Inputs:
        x, theta = super().space_filling(key, count)
        return at_field_points(self.setting, x), theta

    def propose(self, state: LoopState, count: int) -> list[Run]:
        log = state.log
        globally = self._fits is None or self._fits.refits % 2 == 1
        fits = self._checked_refit(state, globally)
        local = fits.local
        finished = log.inputs(log.finished)
        planner = Planner(state.key("planner"), local, self._obstacles(state), finished)

        checks_wanted = min(_CHECKS, state.budget // _BUDGET_PER_CHECK)
        checks_made = len(errors.last_checks(log.runs))
        only_checks_left = state.remaining <= checks_wanted
        divergence = planner.error.divergence() * errors.variance_inflation(local, log.finished)
        tolerance = self.tolerance * (_TOLERANCE_DURING_CHECKS if checks_made else 1)
        accurate = divergence < tolerance and not errors.has_too_few_runs(local)

        if self._agreement.doubtful and len(finished[0]) >= _RUNS_BEFORE_PROBE and not self._probed:
            self._probed = True
            return _as_runs(local, "targeted", planner.beside_best())
        if not (only_checks_left or accurate) and runs_are_sparse(self.setting, len(log.runs)):
            return _as_runs(local, "targeted", planner.informative(count))
        made = sum(run.kind != "given" for run in log.runs)
        fewest = _MANY_BATCH if self.setting.many else 1 if self.setting.jacobians else 2
        usual_batch = max(fewest, (self.dimension + 1) // 2, made // _RUNS_PER_BATCH_RUN)
        batch = max(count, min(usual_batch, state.remaining - checks_wanted))
        if not only_checks_left and (globally or accurate):
            fits = fits if globally else self._refit(state, globally=True)
            if runs := self._explore(state, fits, planner, batch, accurate):
                return runs
        if accurate and checks_made >= checks_wanted:
            return [] if log.pending else self._runs_for_verdict(state, batch)
        if accurate or only_checks_left:
            draws = local.draw(state.key("checks"), planner.obstacles.failing, 1.0, ROUGH)[1]
            count = min(max(count, checks_wanted - checks_made), state.remaining)
            planned = planner.at(local, planner.rng.permutation(draws), count)
            return _as_runs(local, "check", planned or planner.lowering_divergence(count))
        return self._repeat_best(local, log) + _as_runs(local, "targeted", planner.targeted(batch))

    def conclude(self, state: LoopState, stopped: str) -> Calibration:
        posterior = self._posterior(state)
        if self.jacobians and not (self.setting.jacobians or self._agreement.disagreement):
            warn("No run gave a Jacobian that is finite throughout, so only the values were used.")
        warn_of(posterior)
        return Calibration(posterior, state.log.runs, stopped)

    def _checked_refit(self, state: LoopState, globally: bool, final: bool = False) -> Fits:
        """`_refit`. Jacobians that disagree with the runs are set aside, with a finding."""
        known = [run.jacobian for run in state.log.finished if run.jacobian is not None]
        usable = any(np.isfinite(jacobian).all() for jacobian in known)
        self._use_jacobians(usable and not self._agreement.disagreement)
        fits = self._refit(state, globally, final)
        if not self.setting.jacobians:
            return fits
        unit, y, slopes = scaled_runs(
            state.log.training_set(), self.setting.domain, self.setting.parameters
        )
        names = self.setting.parameters.names
        self._agreement = agreement(unit, y, slopes, fits.local.runs.noise_sd, names)
        if not self._agreement.disagreement:
            return fits
        self._use_jacobians(False)
        return self._refit(state, globally, final)

    def _use_jacobians(self, used: bool) -> None:
        if used != self.setting.jacobians:
            self.setting, self._fits = self._setting(used), None

    def _refit(self, state: LoopState, globally: bool, final: bool = False) -> Fits:
        log, capacity = state.log, min(state.capacity, self.setting.most_runs)
        finished, runs = log.finished, log.training_set()
        sample = self.setting.sample(runs)
        if self._fits is None:
            refuse_constant(TrainingSet.of(runs), self.names, self.template.prior.free)
            # A store holds no predictions, so resumed checks are predicted from the earlier runs.
            checks = errors.last_checks(finished)
            earlier = sample.first(len(finished) - len(checks))
            self._fits = from_scratch(self.setting, earlier, capacity)
            if not (checks or errors.scatter_of_repeats(self._fits.local, finished)):
                return self._fits
            errors.record_predictions(self._fits.local, checks)
        local = self._fits.local
        if local.runs.random or errors.scatter_of_repeats(local, finished) > _NEGLIGIBLE_SCATTER:
            sample, globally = sample._replace(random=True), globally or not local.runs.random
        self._fits = refitted(self._fits, sample, capacity, globally, final)
        return self._fits

    def _obstacles(self, state: LoopState) -> Obstacles:
        failing = avoided = self.failure_region(state.log)
        if self.setting.controls:
            avoided = self.failure_region(state.log, with_controls=True)
        taken = [self.setting.scaled(*inputs) for inputs in state.pending_and_failed]
        return Obstacles(np.concatenate(taken), failing, avoided)

    def _explore(
        self, state: LoopState, fits: Fits, planner: Planner, count: int, accurate: bool
    ) -> list[Run]:
        """A batch that searches for other modes, if there is reason for one."""
        spent = sum(run.kind == "exploring" for run in state.log.runs) / self.dimension
        rivals = find_rivals(fits.local, fits.whole, planner.draws, planner.obstacles.failing)
        searching, planned = spent < search_allowance(fits.local), []
        if accurate and len(rivals.sign_changes) and spent < _SIGN_CHANGE_RUNS:
            planned = planner.at(fits.whole, rivals.sign_changes, count)
        elif rivals.promising or searching or (accurate and spent < _RIVAL_RUNS):
            planned = planner.at(fits.whole, rivals.values, 1)
        runs = _as_runs(fits.whole, "exploring", planned)
        if searching:
            obstacles = planner.obstacles._replace(made=planner.made)
            global_planner = Planner(state.key("exploring"), fits.whole, obstacles)
            runs += _as_runs(
                fits.whole, "exploring", global_planner.lowering_divergence(count - len(runs))
            )
        elif runs and not accurate:
            runs += _as_runs(planner.fitted, "targeted", planner.targeted(count - len(runs)))
        return runs

    def _repeat_best(self, local: FittedProcess, log: RunLog) -> list[Run]:
        """If errors persist, repeat the best run to see whether the simulator is random.

        If it is, do so until there are enough repeats to tell its scatter from its detail.
        """
        finished, inputs = log.finished, np.hstack(log.inputs(log.runs))
        repeats = len(inputs) - len(np.unique(inputs, axis=0))
        if local.runs.random:
            due = repeats < _FEWEST_REPEATS
        else:
            due = len(finished) > _RUNS_BEFORE_REPEAT * self.dimension and not repeats
            due = due and errors.leave_one_out_error(local, finished) > NOTABLE_SCATTER
        best = finished[local.rows[0]]
        return [Run(best.x, best.theta, "targeted")] if due else []

    def _runs_for_verdict(self, state: LoopState, count: int) -> list[Run]:
        """More runs if the final verdict would ask for them, so as not to stop early."""
        posterior = self._posterior(state)
        if not posterior.needs_runs:
            return []
        assert self._fits is not None
        fits, local, draws = self._fits, self._fits.local, posterior.pooled
        planner = Planner(state.key("planner"), local, self._obstacles(state))
        rivals = find_rivals(local, fits.whole, planner.draws, planner.obstacles.failing)
        if rivals.promising and (planned := planner.at(fits.whole, rivals.values, count)):
            return _as_runs(fits.whole, "exploring", planned)
        # Runs at the posterior's edge extend the region in which the local process is trusted.
        radii = local.process.kernel.radius(self.setting.unit(draws))
        outermost = draws[np.argsort(-radii)[:_OUTERMOST_DRAWS]]
        planned = planner.at(local, planner.rng.permutation(outermost), count)
        return _as_runs(local, "targeted", planned or planner.lowering_divergence(count))

    def _posterior(self, state: LoopState) -> Posterior:
        """The posterior of the runs so far, which is computed once."""
        if self._last_posterior is None or self._last_posterior[0] != len(state.log.runs):
            self._last_posterior = len(state.log.runs), self._sample_posterior(state)
        return self._last_posterior[1]

    def _sample_posterior(self, state: LoopState) -> Posterior:
        """Refit, draw from the posterior, and gather what is known of the surrogate's error."""
        fits, obstacles = self._checked_refit(state, True, final=True), self._obstacles(state)
        finished, failures, setting = state.log.finished, obstacles.failing, self.setting
        planner = Planner(state.key("planner"), fits.local, obstacles)
        inflation = errors.variance_inflation(fits.local, finished)
        divergence = planner.error.divergence() * inflation
        # An error that the covariance accounts for moves the posterior by at most half a nat for
        # each parameter. A misfit magnifies its effect, and the covariance must grow to cover that.
        inflation = min(max(inflation, 2 * divergence / len(setting.free)), _MAX_INFLATION)
        pilot = conclusion.population(state.key("pilot"), fits.local, failures, ROUGH)[1]
        local = fits.local.frozen_over(pilot, inflation)
        chains, log_evidence = conclusion.chains(state.key("posterior"), local, failures)
        draws = chains.reshape(-1, chains.shape[2])

        # The shares of the prior, and of the posterior if failures were ignored, where runs fail.
        prior_share = posterior_share = 0.0
        if failures is not None:
            unmasked = local.draw(state.key("unmasked"), None, 1.0, ROUGH)[1]
            prior_share = float(failures.contains(setting.unit(setting.prior_draws)).mean())
            posterior_share = float(failures.contains(setting.unit(unmasked)).mean())
        stochastic = errors.is_stochastic(finished)
        scatters = stochastic or errors.nugget_dominates(local)
        rivals = find_rivals(fits.local, fits.whole, planner.draws, failures)
        cut_off = _reaches_edge(local, draws)
        check = SurrogateCheck(
            divergence,
            *errors.check_error(local, errors.last_checks(finished)),
            roughness=errors.scatter_size(local, finished) if scatters else 0.0,
            random=stochastic,
            failing=posterior_share,
            disagreement=self._agreement.disagreement,
            unexplored=rivals.promising or cut_off or errors.has_too_few_runs(local),
        )
        runs = state.log.training_set()
        surrogate = conclusion.surrogate(
            self.input_transform, runs, local, fits.whole, draws, failures
        )
        return Posterior.restore(
            conclusion.checks(local, draws),
            chains,
            problem=self.problem_for(surrogate),
            data=self.data,
            sampler="hmc" if setting.many else "smc",
            divergences=0,
            log_evidence=log_evidence,
            undefined=prior_share,
            check=check,
        )

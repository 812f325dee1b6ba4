"""What the strategies for a posterior share, and the one that follows a rule of `jc.rules`."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcalib.acquisition.propose import check_rule, propose
from jaxcalib.acquisition.rules import Rule
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target, log_posterior
from jaxcalib.inference.frozen import placeholder_model
from jaxcalib.inference.sample import draw_posterior
from jaxcalib.inference.sizes import check_field_points, check_likelihood, check_measurements
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.log import RunLog
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import GlobalStrategy, LoopState, Strategy
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.fit import input_transform_for

# A KL divergence of this many nats is below what 4,000 posterior draws can show.
TOLERANCE = 1e-3
# One proposal may underrate what is left to learn, so a rule stops after this many in a row agree.
_CONFIRMATIONS = 5


class PosteriorStrategy(Strategy):
    """Aims at the posterior given `data`. Mistakes in the set-up are found before any run is made.

    Attributes:
        problem_for: Builds the problem around a surrogate.
        template: The problem around a placeholder model, for use before there is a surrogate.
    """

    def __init__(
        self,
        domain: Box,
        prior: Prior,
        data: Observations,
        noise: NoiseModel | None,
        discrepancy: Discrepancy | None = None,
        tolerance: float = TOLERANCE,
        kernel: Any = None,
        trend: Any = "constant",
    ) -> None:
        self.spaces = domain, as_prior(prior)
        self.input_transform = input_transform_for(domain, prior, kernel, trend, data.columns.y)
        self.outputs, self.tolerance = data.y.size // len(data), tolerance
        self.problem_for = partial(
            Problem, prior=prior, likelihood=noise, domain=domain, discrepancy=discrepancy
        )
        self.template = self.problem_for(placeholder_model(data))
        self.data = data = self.template.check(data)
        distinct = pooled(data, self.template.noise)
        check_measurements(distinct)
        check_likelihood(self.problem_for(placeholder_model(distinct)), distinct)
        values = np.zeros(len(self.template.names))
        jax.eval_shape(partial(log_posterior, self.template, data), values)

    def failure_region(self, log: RunLog, with_controls: bool = False) -> FailureRegion | None:
        """Where runs fail, among the scaled parameters or among all the scaled inputs."""
        x, theta = log.inputs(log.infeasible + log.finished)
        unit = self.input_transform.parameters.to_unit(theta)
        if with_controls:
            unit = np.column_stack([self.input_transform.domain.to_unit(x), unit])
        return FailureRegion.fit(unit, np.arange(len(unit)) < len(log.infeasible))


class RuleStrategy(PosteriorStrategy, GlobalStrategy):
    """A `rule` chooses the runs, and the posterior is that of the global surrogate."""

    def __init__(self, *arguments: Any, rule: Rule) -> None:
        check_rule(rule)
        super().__init__(*arguments)
        check_field_points(pooled(self.data, self.template.noise), runs=1)
        self.rule = rule
        self._proposals_below_tolerance = 0

    def propose(self, state: LoopState, count: int) -> list[Run]:
        problem, key = self.problem_for(self.refit(state)), state.key("proposal")
        proposal = propose(key, problem, self.data, count, self.rule, *state.pending_and_failed)
        if proposal.left < self.tolerance:
            self._proposals_below_tolerance += 1
        else:
            self._proposals_below_tolerance = 0
        if self._proposals_below_tolerance >= _CONFIRMATIONS:
            return []
        x, theta = jax.device_get((proposal.x, proposal.theta))
        rows = zip(x, theta, proposal.gain.tolist(), strict=True)
        return [Run(x, theta, "targeted", gain) for x, theta, gain in rows]

    def conclude(self, state: LoopState, stopped: str) -> Calibration:
        surrogate = self.refit(state, final=True).with_failures(self.failure_region(state.log))
        target = Target(self.problem_for(surrogate), self.data)
        return Calibration(draw_posterior(state.key("posterior"), target), state.log.runs, stopped)

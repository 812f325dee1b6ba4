"""The posterior as a loop's goal, and its pursuit by a rule on one global surrogate."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcalib.acquisition.propose import check_rule, propose
from jaxcalib.acquisition.rules import Rule
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target, log_posterior
from jaxcalib.inference.local.frozen import stand_in
from jaxcalib.inference.sample import draw_posterior
from jaxcalib.inference.sizes import check_field_points, check_likelihood, check_measurements
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.goal import GlobalGoal, Goal, Stage
from jaxcalib.loop.ledger import Ledger, Run
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_prior
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.fit import input_transform_for

# A divergence of so many nats is below what 4,000 posterior draws can show.
TOLERANCE = 1e-3
# A rule stops early only after this many proposals in a row found nothing left to learn.
_CONFIRMATIONS = 5


class PosteriorGoal(Goal):
    """The posterior, given `data`. Mistakes in the set-up are found before any run is paid for."""

    def __init__(
        self,
        domain: Box,
        prior: Prior,
        data: Observations,
        noise_sd: Any,
        discrepancy: Discrepancy | None = None,
        tolerance: float = TOLERANCE,
        kernel: Any = None,
        trend: Any = "constant",
    ) -> None:
        self.spaces = domain, as_prior(prior)
        self.input_transform = input_transform_for(domain, prior, kernel, trend, data.columns.y)
        self.outputs, self.data, self.tolerance = data.y.size // len(data), data, tolerance
        self.problem = partial(
            Problem, prior=prior, noise_sd=noise_sd, domain=domain, discrepancy=discrepancy
        )
        self.modelless = self.problem(stand_in(data))
        self.modelless.check(data)
        fewer = pooled(data, self.modelless.noise)
        check_measurements(fewer)
        check_likelihood(self.problem(stand_in(fewer)), fewer)
        values = np.zeros(len(self.modelless.names))
        jax.eval_shape(partial(log_posterior, self.modelless, data), values)

    def failure_region(self, ledger: Ledger, controls: bool = False) -> FailureRegion | None:
        """Where runs fail: among the scaled parameters, or among the `controls` and those."""
        (x, theta), inputs = ledger.inputs(ledger.failed + ledger.finished), self.input_transform
        unit = inputs.parameters.to_unit(theta)
        unit = np.column_stack([inputs.domain.to_unit(x), unit]) if controls else unit
        return FailureRegion.fit(unit, np.arange(len(unit)) < len(ledger.failed))


class RuleGoal(PosteriorGoal, GlobalGoal):
    """Runs are chosen by a `rule`, and the posterior is that of the global surrogate."""

    def __init__(self, *question: Any, rule: Rule, **shape: Any) -> None:
        check_rule(rule)
        super().__init__(*question, **shape)
        check_field_points(pooled(self.data, self.modelless.noise), runs=1)
        self.rule, self.left = rule, list[float]()

    def propose(self, stage: Stage, count: int) -> list[Run]:
        problem = self.problem(self.refit(stage))
        proposal = propose(stage.key(2), problem, self.data, count, self.rule, *stage.unfinished)
        self.left.append(proposal.left)
        if len(self.left) >= _CONFIRMATIONS and max(self.left[-_CONFIRMATIONS:]) < self.tolerance:
            return []
        x, theta = jax.device_get((proposal.x, proposal.theta))
        rows = zip(x, theta, proposal.gain.tolist(), strict=True)
        return [Run(x, theta, "targeted", gain) for x, theta, gain in rows]

    def conclude(self, stage: Stage, stopped: str) -> Calibration:
        failures = self.failure_region(stage.ledger)
        target = Target(
            self.problem(self.refit(stage, final=True).with_failures(failures)), self.data
        )
        return Calibration(draw_posterior(stage.key(3), target), stage.ledger.entries, stopped)

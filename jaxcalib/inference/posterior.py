"""The result of sampling."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import leaf
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_PREDICTED
from jaxcalib._util.result import saved
from jaxcalib.data import Observations
from jaxcalib.inference.density import Target
from jaxcalib.inference.diagnostics import Diagnostics, diagnose
from jaxcalib.inference.examination import Examination, examine
from jaxcalib.inference.findings import findings
from jaxcalib.inference.laplace import Hill
from jaxcalib.inference.prediction import Predictive, predict, predict_reality
from jaxcalib.inference.summary import Summary
from jaxcalib.inference.surrogate_findings import SurrogateCheck
from jaxcalib.inference.verdict import Cause, Finding, Judged
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled

# The search for the mode starts from the best few of so many draws.
_SCANNED = 256


@saved(
    "posterior",
    "problem",
    "data",
    "values",
    "sampler",
    "divergences",
    "log_evidence",
    "undefined",
    "examination",
    "check",
)
@dataclass(frozen=True, repr=False, eq=False)
class Posterior(Judged):
    """Equally weighted draws from the posterior, and what they say; made by `sample_posterior`.

    Attributes:
        values: The draws, `[chain, draw, value]`, in the order of `problem.names`.
        sampler: The sampler that made them.
        divergences: How many NUTS steps diverged.
        log_evidence: The log density of the data under the prior, estimated by tempering.
        undefined: The share of the prior on which the model is not finite, or the simulator fails.
        check: What is known of the surrogate's error, if it followed the posterior.

    >>> posterior.converged, round(posterior.mode["a"], 2)
    (True, 1.5)
    """

    problem: Problem
    data: Observations
    values: Float[Array, "chain draw values"]
    sampler: str
    divergences: int
    log_evidence: float
    undefined: float
    check: SurrogateCheck | None = None

    @classmethod
    def restore(cls, examination: Examination, values: np.ndarray, **fields: Any) -> "Posterior":
        """A posterior whose examination is known, so that its summary needs no model."""
        posterior = cls(values=leaf(values), **fields)
        vars(posterior)["examination"] = examination
        return posterior

    def __repr__(self) -> str:
        return repr(self.summary())

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, then the nuisances."""
        return self.problem.names

    @cached_property
    def samples(self) -> dict[str, Float[Array, "chain draw"]]:
        """The draws of each value, by name."""
        return {name: leaf(np.asarray(self.values)[..., i]) for i, name in enumerate(self.names)}

    @property
    def pooled(self) -> np.ndarray:
        """All chains' draws together, `[draw, value]`."""
        return np.asarray(self.values).reshape(-1, len(self.names))

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """R-hat and effective sample size for each value."""
        return diagnose(np.asarray(self.values), self.divergences)

    @property
    def converged(self) -> bool:
        """Whether R-hat is below 1.01, bulk and tail ESS above 400, and no step diverged."""
        return self.diagnostics.converged

    @cached_property
    def examination(self) -> Examination:
        """Standardised residuals, identifiability, and the surrogate's share of the width."""
        return examine(self.problem, self.data, self.pooled)

    @cached_property
    def mode(self) -> dict[str, float]:
        """The values of highest posterior density, in users' units."""
        # Where the surrogate followed the posterior, its variance attracts no mass.
        problem = self.problem.plug_in() if self.check else self.problem
        some = self.pooled[:: -(-len(self.pooled) // _SCANNED)]
        best = _mode(Target(problem, pooled(self.data, problem.noise)), some)
        return dict(zip(self.names, best.tolist(), strict=True))

    @cached_property
    def findings(self) -> list[Finding]:
        """The verdict's sentences, each marked `grave` if it makes the posterior unreliable."""
        return findings(self)

    @property
    def verdict(self) -> list[str]:
        """Plain sentences on convergence, fit, identifiability and what would help."""
        return [finding.text for finding in self.findings]

    @property
    def needs_runs(self) -> bool:
        """Whether the surrogate's error matters, so that more simulator runs would help."""
        return any(finding.cause is Cause.RUNS for finding in self.findings)

    def summary(self) -> Summary:
        """Means, sds, quantiles and diagnostics by name; prints as a table with the verdict."""
        return Summary(self.names, self.pooled, self.diagnostics, self.examination, self.verdict)

    def predict(
        self, key: PRNGKeyArray, x: Any, *, noise: bool = False, discrepancy: bool = True
    ) -> Predictive:
        """The outputs at `x`, uncertain through the parameters and the surrogate.

        If the problem has a discrepancy it is included, so that these are predictions of reality;
        `discrepancy=False` gives the calibrated model alone. With `noise=True` these are new
        measurements: the measurement error is added.
        """
        if noise and self.problem.noise is None:
            raise ValueError("New measurements need an error: give Problem(..., noise_sd=...).")
        key, x = as_key(key), self.problem.points(x, data=self.data)
        if (size := self.problem.size(x)) * len(self.pooled) > MAX_PREDICTED:
            raise ValueError(
                f"{len(self.pooled):,} draws of {size:,} outputs are above the limit of "
                f"{MAX_PREDICTED:,} numbers. Predict fewer points at a time."
            )
        if discrepancy and self.problem.discrepancy is not None:
            data = pooled(self.data, self.problem.noise)
            return predict_reality(key, self.problem, data, x, self.pooled, noise)
        return predict(key, self.problem, x, self.pooled, noise)


@jax.jit
def _mode(target: Target, draws: Float[Array, "K values"]) -> Float[Array, " values"]:
    unknowns = target.problem.unknowns

    def log_prior(z: Array) -> Array:
        return unknowns.log_prob(unknowns.from_latent(z))

    z = jax.vmap(unknowns.to_latent)(draws)
    height = target.log_parts(z)[:, 1] + jax.vmap(log_prior)(z)
    hill = Hill(target.gaussian, target.data.flat, log_prior, target.problem.constant_covariance)
    ends = jax.vmap(lambda z: hill.summit(z, 1e-10, 300, 1e-4))(z[jax.lax.top_k(height, 4)[1]])
    return unknowns.from_latent(ends.z[jnp.argmax(ends.log_density)])

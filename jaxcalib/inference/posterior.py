"""The result of sampling, and its summary table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcalib._util.arrays import leaf
from jaxcalib._util.compiling import one_blas_thread
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_PREDICTED
from jaxcalib._util.result import Result, saved
from jaxcalib._util.text import to_precision
from jaxcalib.data import Observations
from jaxcalib.inference.checks import PosteriorChecks, check_posterior
from jaxcalib.inference.density import Target
from jaxcalib.inference.diagnostics import Diagnostics, diagnose
from jaxcalib.inference.findings import findings
from jaxcalib.inference.laplace import highest_mode
from jaxcalib.inference.prediction import Predictive, predict_model, predict_reality, predict_target
from jaxcalib.inference.surrogate_findings import SurrogateCheck
from jaxcalib.inference.verdict import Cause, Finding, Judged
from jaxcalib.problem.predictand import Predictand
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.replicates import pooled

# The search for the mode starts from the best few of at most this many draws.
_MODE_CANDIDATES = 256


@jax.tree_util.register_pytree_node_class
class _Draws(dict[str, Any]):
    """Draws by name, in which an element such as `k[3]` is found too."""

    def __missing__(self, name: str) -> Any:
        stem, _, index = str(name).rstrip("]").rpartition("[")
        if stem in self and index.isdecimal() and int(index) < self[stem].shape[-1]:
            return self[stem][..., int(index)]
        raise KeyError(name)

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], parts: Any) -> "_Draws":
        return cls(zip(names, parts, strict=True))


class Summary(Result, dict[str, dict[str, float]]):
    """For each name: `mean`, `sd`, `q05`, `q50`, `q95`, `ess` and `rhat`.

    Parameters also have `sd_over_prior` and `surrogate_share`. It prints as a table, followed by
    the `verdict`, which is a list of sentences.
    """

    def __init__(self, posterior: "Posterior") -> None:
        draws, diagnostics, checks = posterior.pooled, posterior.diagnostics, posterior.examination
        columns = {"mean": draws.mean(axis=0), "sd": draws.std(axis=0, ddof=1)}
        columns |= {f"q{q:02}": np.quantile(draws, q / 100, axis=0) for q in (5, 50, 95)}
        columns |= {"ess": diagnostics.ess, "rhat": diagnostics.rhat}
        columns |= {"sd_over_prior": checks.width_ratio, "surrogate_share": checks.surrogate_share}
        for index, name in enumerate(posterior.names):
            self[name] = {k: float(v[index]) for k, v in columns.items() if index < len(v)}
        self.verdict = posterior.verdict

    @property
    def rows(self) -> list[list[str]]:
        rows = [["", "mean", "sd", "5%", "50%", "95%", "sd/prior", "ESS", "R-hat"]]
        for name, row in self.items():
            values = (to_precision(row[k], row["sd"]) for k in ("mean", "sd", "q05", "q50", "q95"))
            ratio = f"{row['sd_over_prior']:.2g}" if "sd_over_prior" in row else ""
            rows.append([name, *values, ratio, f"{row['ess']:.0f}", f"{row['rhat']:.3f}"])
        return rows

    @property
    def notes(self) -> list[str]:
        return ["", *self.verdict]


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
class Posterior(Result, Judged):
    """Equally weighted draws from the posterior, and what they say; made by `sample_posterior`.

    Attributes:
        values: The draws, `[chain, draw, value]`, in the order of `problem.names`.
        sampler: The sampler that made them.
        divergences: How many steps of NUTS or HMC diverged.
        log_evidence: The log marginal likelihood of the data, estimated by SMC.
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
    def restore(cls, examination: PosteriorChecks, values: Any, **fields: Any) -> "Posterior":
        """A posterior whose checks have been made, so that its summary needs no model."""
        posterior = cls(values=leaf(values), **fields)
        vars(posterior)["examination"] = examination
        return posterior

    @property
    def rows(self) -> list[list[str]]:
        return self.summary().rows

    @property
    def notes(self) -> list[str]:
        return ["", *self.verdict]

    @property
    def names(self) -> tuple[str, ...]:
        """The free parameters, then the nuisances."""
        return self.problem.names

    @cached_property
    def samples(self) -> dict[str, Float[Array, "chain draw *size"]]:
        """The draws by name, `[chain, draw]`; those of a vector are `[chain, draw, size]`."""
        values, places = np.asarray(self.values), self.problem.places
        draws = {name: leaf(values[..., place]) for name, place in places.items()}
        return draws if len(draws) == len(self.names) else _Draws(draws)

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
    def examination(self) -> PosteriorChecks:
        """The posterior checks: residuals, identifiability, and the surrogate's share of error."""
        with one_blas_thread():
            return check_posterior(self.problem, self.data, self.pooled)

    @cached_property
    def mode(self) -> dict[str, float]:
        """The values of highest posterior density, in users' units."""
        # A surrogate that followed the posterior had a frozen covariance, so use its mean alone.
        problem = self.problem.plug_in() if self.check else self.problem
        candidates = self.pooled[:: -(-len(self.pooled) // _MODE_CANDIDATES)]
        best = highest_mode(Target(problem, pooled(self.data, problem.noise)), candidates)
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
        return Summary(self)

    def predict(
        self,
        key: PRNGKeyArray,
        x: Any = None,
        *,
        noise: bool = False,
        discrepancy: bool = True,
        target: Any = None,
    ) -> Predictive:
        """The outputs at `x`, uncertain through the parameters and the surrogate.

        If the problem has a discrepancy it is included, so that these are predictions of reality;
        `discrepancy=False` gives the calibrated model alone. With `noise=True` these are new
        measurements: the measurement error is added. In place of `x`, the `target` of a criterion
        gives the draws of that prediction.
        """
        if (predictand := Predictand.of(target)) is not None:
            if x is not None or (noise and predictand.fn is not None):
                raise ValueError("With target=, give no x; and a function of theta has no noise.")
            predictand.check(self.problem)
            if predictand.fn is not None:
                return predict_target(self.problem, predictand, self.pooled)
            x = predictand.points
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
        return predict_model(key, self.problem, x, self.pooled, noise)

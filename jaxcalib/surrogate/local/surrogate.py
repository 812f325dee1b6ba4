"""The surrogate of a calibration: a blend of a process near the posterior and a global one."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcalib._util.arrays import leaf, one_or_many, padded
from jaxcalib._util.columns import with_columns
from jaxcalib._util.limits import MAX_DENSE
from jaxcalib.data import Runs
from jaxcalib.gaussian import Dense, Gaussian, LowRank, cholesky, independent_sum
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.local.process import SeparableProcess
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.training import TrainingSet, capacity_for, scaled_runs
from jaxcalib.surrogate.validation import Validation

# The local process fades out while its variance grows from the trusted level to this multiple.
_FADE = 10.0
# A back-transformed band is skewed. The sd is that of the normal band that holds it at this width.
_BAND = 2.0
# The fields of a process that have a row for each run.
_PER_RUN = "unit", "remoteness", "y", "z", "slopes"


def _resized(process: SeparableProcess, runs: int) -> SeparableProcess:
    """The `process`, cut or padded with zeros to this many runs."""
    rows, parts = runs * process.rows_per_run, {name: getattr(process, name) for name in _PER_RUN}
    parts = jax.tree.map(lambda part: padded(part[:runs], runs), parts)
    whitener = process.whitener[:rows, :rows]
    whitener = np.pad(whitener, (0, rows - len(whitener)))
    return process._replace(
        whitener=whitener, weights=padded(process.weights[:rows], rows), **parts
    )


class PaddedProcess(NamedTuple):
    """A process and the `rows` of the table that it holds, padded so that few shapes compile."""

    process: SeparableProcess
    rows: Int[Any, " M"]

    @classmethod
    def of(cls, process: SeparableProcess, rows: np.ndarray) -> "PaddedProcess":
        """The padded form."""
        width = process.rows_per_run
        size = -(-capacity_for(len(process.weights)) // width)
        return cls(_resized(process, size), padded(rows + 1, size) - 1)

    def trimmed(self) -> tuple[SeparableProcess, np.ndarray]:
        """The process and its rows, on the host and without padding."""
        process, rows = jax.device_get(self)
        size = int((rows >= 0).sum())
        return _resized(process, size), rows[:size]


def _moments(process: SeparableProcess, t: Any, variance: Any) -> tuple[Any, Any]:
    """The outputs and their sds, from the transformed mean `t[n, q]` and the process's variance."""
    reach = _BAND * (variance[:, None] * process.output_variance[None] + 1e-300) ** 0.5
    low, mean, high = (process.transform.inverse(t + side * reach) for side in (-1, 0, 1))
    skewed = (high - low + abs(high + low - 2 * mean)) / 2
    return mean, (process.transform.curved * skewed + ~process.transform.curved * reach) / _BAND


class _Contribution(NamedTuple):
    """One process's prediction at some points, and its `weight` in the surrogate at each."""

    process: SeparableProcess
    z: Float[Array, "1 p"]
    weight: Float[Array, " n"]
    mean: Float[Array, "n q"]
    sd: Float[Array, "n q"]

    def error(self, x: Float[Array, "n d"]) -> Gaussian:
        """Its share of the surrogate's error, in the cheapest structure that holds it."""
        process, (n, q) = self.process, self.mean.shape
        across = process.covariance(x, x, self.z)
        variance = process.variance(x, self.z)
        # Rounding leaves the covariance indefinite by a little of the variance before any runs.
        jitter = 1e-9 * variance + 1e-14 * n * process.kernel.diagonal(self.z)
        across = across + np.eye(n) * (variance + jitter - jnp.diag(across))[None]
        unscaled = jnp.sqrt(variance[:, None] * process.output_variance[None] + 1e-300)
        scale = (jnp.sqrt(self.weight + 1e-300)[:, None] * self.sd / unscaled).ravel()
        rest = scale**2 * jnp.outer(variance, process.rest).ravel()
        if 4 * len(process.errors) > q:
            matrix = jnp.kron(across, process.errors.T @ process.errors) * jnp.outer(scale, scale)
            return Dense(jnp.zeros(n * q), matrix + jnp.diag(rest))
        factor = scale[:, None] * jnp.kron(cholesky(across), process.errors.T)
        return LowRank.of(jnp.zeros(n * q), rest, factor)


class LocalSurrogate(Surrogate):
    """Two processes of the same runs: one for where the posterior lies, one for the whole prior.

    The first serves wherever its own variance is below `trusted`, as it is over the posterior.
    """

    local: PaddedProcess
    whole: PaddedProcess
    trusted: Float[Any, ""]
    jacobian: Float[Any, "M q p"] | None

    @classmethod
    def of(
        cls,
        inputs: InputTransform,
        runs: Runs,
        local: PaddedProcess,
        whole: PaddedProcess,
        trusted: Any,
        failures: FailureRegion | None,
    ) -> "LocalSurrogate":
        """The surrogate whose processes hold some of these finished `runs`."""
        training, jacobian = TrainingSet.of(runs), None
        if runs.jacobian is not None:
            shape = len(runs), runs.outputs, -1
            jacobian = padded(np.asarray(runs.jacobian).reshape(shape), len(training.mask))
        parts = local, whole, np.float64(trusted), jacobian
        return cls(inputs, training, runs.y.ndim == 1, *parts, failures=failures)

    @property
    def runs(self) -> Runs:
        runs = super().runs
        if self.jacobian is None:
            return runs
        jacobian = np.asarray(self.jacobian)[: len(runs)].reshape(*runs.y.shape, -1)
        return with_columns(runs, runs.columns, jacobian=leaf(jacobian))

    @property
    def length_scales(self) -> dict[str, np.ndarray]:
        kernels = [jax.device_get(part.process.kernel) for part in (self.local, self.whole)]
        inverse_lengths = [
            np.append(k.inverse_lengths, np.linalg.norm(k.whitener @ k.metric, axis=1))
            for k in kernels
        ]
        with np.errstate(divide="ignore"):
            return dict(zip(self.input_names, 1 / np.transpose(inverse_lengths), strict=True))

    @property
    def nugget_sd(self) -> np.ndarray:
        process = self.local.trimmed()[0]
        return _moments(process, process.offset[None], process.kernel.nugget[None])[1][0]

    def scatter_sd(self, x: Any, theta: Any) -> np.ndarray:
        """The sd of a random simulator's runs about their mean, in the shape of `predict`.

        It is zero unless repeated runs differed, and is no part of the predicted variance.
        """
        shape = self.predict(x, theta).mean.shape
        x = one_or_many(np.zeros(0) if x is None else x, self.domain.names, "x")[0]
        theta = one_or_many(theta, self.parameters.names)[0]
        parts = self.domain.to_unit(self.domain.rows(x)), self.parameters.to_unit(theta)
        rows = max(map(len, parts))
        unit = np.column_stack([np.broadcast_to(a, (rows, a.shape[1])) for a in parts])
        local, whole = self.local.trimmed()[0], self.whole.trimmed()[0]
        x, theta = np.split(unit, [len(self.domain)], axis=1)
        near = local.variance(x, local.kernel.whitened(theta)) < _FADE * self.trusted
        variances = (np.outer(p.kernel.scatter(unit), p.output_variance) for p in (local, whole))
        return np.sqrt(np.where(near[:, None], *variances)).reshape(shape)

    @property
    def cost(self) -> int:
        return 2 * (len(self.whole.process.weights) + self.training.y.shape[1])

    def gaussian_cost(self, points: int, size: int) -> int:
        return points * self.cost + size * min(size, 2 * points * len(self.whole.process.errors))

    @property
    def covariance_operations(self) -> int:
        return 4 * self.whole.process.whitener.size

    def _predictions(self, x: Array, theta: Array) -> tuple[list[_Contribution], Array]:
        """What each process predicts at scaled `x`, for one theta or a row each; and the mean."""
        unit, contributions = self.parameters.to_unit(jnp.atleast_2d(theta)), []
        for process in self.local.process, self.whole.process:
            z = process.kernel.whitened(unit)
            t = process.offset[None] + process.cross(x, z) @ process.weights
            variance = process.variance(x, z)
            if process is self.local.process:
                fade = jnp.clip(jnp.log(variance / self.trusted) / np.log(_FADE), 0.0, 1.0)
                weight = 1 - fade**2 * (3 - 2 * fade)
            else:
                weight = 1 - weight
            mean, sd = _moments(process, t, variance)
            contributions.append(
                _Contribution(process, z, weight, self._bounded(process, mean), sd)
            )
        local, whole = (part.weight[:, None] * part.mean for part in contributions)
        return contributions, local + whole

    def _bounded(self, process: SeparableProcess, mean: Array) -> Array:
        """The `mean`, kept near the runs' range if transformed: exponentials overshoot."""
        low, high = self.training.y.min(axis=0)[None], self.training.y.max(axis=0)[None]
        return jnp.where(
            process.transform.curved, jnp.clip(mean, 3 * low - 2 * high, 3 * high - 2 * low), mean
        )

    def _scaled(self, x: Array) -> Array:
        return self.domain.to_unit(jnp.asarray(x))

    def mean(self, x: Array, theta: Array) -> Array:
        return self._shaped(self._predictions(self._scaled(x), theta)[1])

    def marginals(self, x: Array, theta: Array) -> tuple[Array, Array]:
        contributions, mean = self._predictions(self._scaled(x), theta)
        local, whole = (part.weight[:, None] * part.sd**2 for part in contributions)
        return self._shaped(mean), self._shaped(local + whole)

    def gaussian(self, x: Array, theta: Array) -> Gaussian:
        if len(x) > MAX_DENSE:
            raise ValueError(
                f"This surrogate's covariance at {len(x):,} points is above the limit of "
                f"{MAX_DENSE:,}. Take its mean as exact, with surrogate.mean_only()."
            )
        contributions, mean = self._predictions(x := self._scaled(x), theta)
        error = independent_sum(*(part.error(x) for part in contributions))
        return eqx.tree_at(lambda gaussian: gaussian.mean, error, mean.ravel())

    def validate(self) -> Validation:
        y = np.asarray(self.training.y)[: self.training.size]
        mean, sd = np.full(y.shape, np.nan), np.full(y.shape, np.nan)
        for part, most in (self.whole, np.inf), (self.local, _FADE * self.trusted):
            process, rows = part.trimmed()
            missed, variance = process.leave_one_out()
            moments = _moments(process, process.transform.forward(process.y) - missed, variance)
            trusted = variance < most
            mean[rows[trusted]], sd[rows[trusted]] = (moment[trusted] for moment in moments)
        kept = (np.isfinite(sd[:, 0]), 0 if self.scalar else slice(None))
        return Validation(y[kept], mean[kept], sd[kept])

    def update(self, runs: Runs) -> "LocalSurrogate":
        runs = self.runs + runs
        runs = runs[runs.finished]
        new = np.arange(self.training.size, len(runs))
        added = scaled_runs(runs[new], self.domain, self.parameters)

        def grown(part: PaddedProcess) -> PaddedProcess:
            process, rows = part.trimmed()
            return PaddedProcess.of(process.with_runs(*added), np.append(rows, new))

        parts = grown(self.local), grown(self.whole), self.trusted, self.failures
        return self.of(self.inputs, runs, *parts)

"""Likelihoods of real-valued measurements."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcalib._util.arrays import floats, labelled, table
from jaxcalib._util.modules import with_fields
from jaxcalib._util.names import Names
from jaxcalib._util.result import saved
from jaxcalib._util.text import suggestion
from jaxcalib.problem.families.base import ErrorFamily
from jaxcalib.problem.families.continuous import NormalFamily, StudentFamily
from jaxcalib.problem.likelihoods.base import Likelihood, refuse
from jaxcalib.problem.series import Links, along_outputs, along_points
from jaxcalib.space.box import Box


def _sd_parts(sd: Any, relative: Any) -> tuple[Any, Any]:
    """Both parts of an sd, with `None` for one that is zero."""
    sd, relative = (None if isinstance(v, int | float) and v == 0 else v for v in (sd, relative))
    if sd is None and relative is None:
        raise ValueError("noise_sd must be a positive number, unless the sd has a relative= part.")
    return sd, relative


def _total_sd(mean: Array, sd: Array | None, relative: Array | None) -> Array:
    if relative is None:
        assert sd is not None
        return sd
    return relative * jnp.abs(mean) if sd is None else jnp.sqrt(sd**2 + (relative * mean) ** 2)


def _check_positive(y: np.ndarray) -> None:
    mend = (
        "For a value under a detection limit, give the limit, with Observations(..., below=...). "
        "For true zeros, use Normal(sd, relative=...)."
    )
    refuse(y <= 0, y, "Errors on the log scale need positive values", mend)


@saved("normal likelihood")
class Normal(Likelihood):
    """Independent normal errors of variance `sd² + (relative · output)²`.

    `noise_sd=s` is short for `likelihood=Normal(s)`.

    >>> likelihood = jc.likelihoods.Normal(0.1, relative=dist.LogUniform(0.01, 1))
    >>> jc.Problem(problem.model, prior, likelihood=likelihood).names
    ('a', 'noise_relative')
    """

    arguments: ClassVar[tuple[str, ...]] = ("sd", "relative")
    gaussian = plain = takes_sd = True

    def __init__(self, sd: Any = 0, relative: Any = 0) -> None:
        self.numbers = self._checked(*_sd_parts(sd, relative))

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return NormalFamily(mean, _total_sd(mean, *numbers))

    @property
    def constant(self) -> bool:
        return super().constant and self.numbers[1] is None


@saved("log-normal likelihood")
class LogNormal(Likelihood):
    """Errors by a factor: `log y` is normal with sd `sigma`, and the model gives the median.

    >>> likelihood = jc.likelihoods.LogNormal(dist.HalfNormal(1))
    >>> jc.Problem(problem.model, prior, likelihood=likelihood).names
    ('a', 'noise_sigma')
    """

    arguments: ClassVar[tuple[str, ...]] = ("sigma",)
    gaussian = log = True

    def __init__(self, sigma: Any) -> None:
        self.numbers = self._checked(sigma)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return NormalFamily(mean, numbers[0], log=True)

    def check(self, y: np.ndarray, limit: np.ndarray) -> None:
        _check_positive(y)


@saved("student likelihood")
class StudentT(Likelihood):
    """Errors with outliers: `sd` times Student's t with `df` degrees of freedom.

    `sd` is the scale. A `df` near 4 is usual, and from 30 on the errors are nearly normal.

    >>> jc.likelihoods.StudentT(0.1, df=4)
    StudentT(sd, df)
    """

    arguments: ClassVar[tuple[str, ...]] = ("sd", "df")
    takes_sd = True

    def __init__(self, sd: Any, df: Any) -> None:
        self.numbers = self._checked(sd, df)

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return StudentFamily(mean, *numbers)


@saved("autocorrelated likelihood")
class Autocorrelated(Likelihood):
    """Normal errors that drift: their correlation is `exp(−distance / length)`.

    Times may be uneven, unsorted and with gaps. A likelihood takes time linear in their number.

    Args:
        sd, relative: As for `Normal`.
        length: In the units of the distances.
        coordinates: Where each output lies, `[q]` or `[q, k]`; each row of `y` then holds its own
            series. Without them, each output is a series along the control.
        along: Among several controls or coordinates, the name or index of the one that the errors
            drift along. Measurements that differ in another one are independent.
        log: Whether the errors are those of `log y`, as for `LogNormal`.

    >>> drift = jc.likelihoods.Autocorrelated(0.1, length=dist.LogUniform(0.01, 1))
    >>> jc.Problem(problem.model, prior, likelihood=drift).names
    ('a', 'noise_length')
    """

    coordinates: Float[Array, "q k"] | None
    along: str | int | None = eqx.field(static=True)
    log: bool = eqx.field(static=True)
    arguments: ClassVar[tuple[str, ...]] = ("sd", "relative", "length")
    gaussian = serial = True

    def __init__(
        self,
        sd: Any,
        length: Any,
        coordinates: Any = None,
        *,
        along: str | int | None = None,
        relative: Any = 0,
        log: bool = False,
    ) -> None:
        self.numbers = self._checked(*_sd_parts(sd, relative), length)
        if log and self.numbers[1] is not None:
            raise ValueError("With log=True the sd is relative already; leave out relative=.")
        self.coordinates, self.along, self.log = None, along, bool(log)
        if coordinates is not None:
            coordinates, names = labelled(coordinates, "coordinates", series_is_row=False)
            self.coordinates, self.along = table(coordinates, "coordinates"), _index(along, names)

    def stored(self) -> dict[str, Any]:
        settings = {"coordinates": self.coordinates, "along": self.along, "log": self.log or None}
        return {"sd": 0} | super().stored() | {k: v for k, v in settings.items() if v is not None}

    def family(self, x: Array, mean: Array, theta: Array, *numbers: Any) -> ErrorFamily:
        return NormalFamily(mean, _total_sd(mean, *numbers[:2]), self.log, numbers[2])

    def for_domain(self, domain: Box | None) -> Self:
        return with_fields(self, along=_index(self.along, None if domain is None else domain.names))

    def links(self, x: Float[Any, "n d"], used: Bool[Any, "n c"]) -> Links:
        """Each measurement's predecessor, by its index among these, flattened row by row."""
        columns = used.shape[1]
        if self.coordinates is None:
            return along_points(x, self._axis(x.shape[1], "controls"), used)
        if len(self.coordinates) != columns:
            raise ValueError(
                f"Autocorrelated has {len(self.coordinates)} coordinates, but {columns} output(s). "
                "To have each output drift along a control, leave out the coordinates."
            )
        points = floats(self.coordinates)
        return along_outputs(points, self._axis(points.shape[1], "coordinates"), used)

    def _axis(self, count: int, kind: str) -> int:
        if not count:
            raise ValueError(
                "Without a control, Autocorrelated needs to know where each output lies, as in "
                "Autocorrelated(sd, length, coordinates=times)."
            )
        if self.along is None and count == 1:
            return 0
        if not (isinstance(self.along, int) and -count <= self.along < count):
            raise ValueError(
                f"There are {count} {kind}. Say which one the errors drift along, by name or "
                'index, as in Autocorrelated(sd, length, along="time").'
            )
        return self.along % count

    def check(self, y: np.ndarray, limit: np.ndarray) -> None:
        if limit.any():
            raise ValueError(
                "Autocorrelated errors cannot be combined with detection limits. Use independent "
                "errors for the outputs that have limits."
            )
        if self.log:
            _check_positive(y)

    @property
    def takes_sd(self) -> bool:
        return not self.log

    @property
    def constant(self) -> bool:
        return super().constant and self.numbers[1] is None

    @property
    def by_position(self) -> bool:
        return self.coordinates is not None


def _index(along: str | int | None, names: Names | None) -> int | None:
    if not isinstance(along, str):
        return along
    if along not in (names or ()):
        mend = suggestion(along, names) if names else "give Problem(..., domain=...), or an index."
        raise ValueError(f"along={along!r} names no control or coordinate; {mend}")
    return list(names or ()).index(along)

"""The two kinds of data: runs of the simulator, and measurements of the real thing."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, labelled, leaf, reordered, table
from jaxcalib._util.columns import Columns, arranged, read_columns, with_columns
from jaxcalib._util.names import Names, check_row_labels, is_series, positions, without_affix
from jaxcalib.gaussian import Gaussian

# Grouping the replicates among fewer points gains little, and each grouping compiles anew.
_FEWEST_TO_GROUP = 16


def _check_rows(y: Any, **inputs: Array) -> None:
    if y.ndim not in (1, 2) or any(len(value) != len(y) for value in inputs.values()):
        shapes = ", ".join(f"{name} has shape {value.shape}" for name, value in inputs.items())
        raise ValueError(
            f"{shapes} and y has shape {y.shape}, but each needs one row for each point. "
            "Is one transposed?"
        )


def jacobian_in_order(jacobian: Any, parameters: Names | None) -> Any:
    """A Jacobian as floats. If its last axis has names, they are matched to the `parameters`."""
    jacobian, names = labelled(jacobian, "jacobian", series_is_row=len(parameters or ()) > 1)
    if names is not None and parameters is None:
        raise ValueError("jacobian has names, but theta has none. Name both or neither.")
    return reordered(jacobian, positions(names, parameters, "jacobian"))


def shaped_jacobian(jacobian: Any, *shape: int) -> Any:
    """`jacobian` in this `shape`, from which it may differ only by axes of length 1."""
    if [n for n in jacobian.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"The Jacobian has shape {jacobian.shape}, where {shape} is expected: that of the "
            "outputs, and then a column for each parameter, fixed ones too."
        )
    return jacobian.reshape(shape)


class Runs(eqx.Module):
    """Runs of the simulator: controls `x[M, d]`, parameters `theta[M, p]`, outputs `y`.

    `y` is `[M]` or `[M, q]`; a row that is not finite marks a failed run. Without controls, `x` is
    `None`. Columns with names, as in a DataFrame or a dict, are matched by name.

    A `jacobian`, `[M, p]` or `[M, q, p]`, holds the derivatives of `y` in `theta`, in the order of
    their columns as given here. It is NaN for a run that has none.

    >>> runs = jc.Runs([0.1, 0.5], [[2.0, 1.0], [3.0, 1.5]], [4.2, 6.9])
    >>> runs + runs
    Runs(4 runs: 1 controls, 2 parameters, 1 outputs)
    """

    x: Float[Array, "M d"]
    theta: Float[Array, "M p"]
    y: Float[Array, "M *q"]
    jacobian: Float[Array, "M *q p"] | None
    columns: Columns = eqx.field(static=True)

    def __init__(self, x: Any, theta: Any, y: Any, jacobian: Any = None) -> None:
        parts, self.columns = read_columns(**({} if x is None else {"x": x}), theta=theta, y=y)
        self.theta, self.y = table(parts["theta"], "theta"), leaf(parts["y"])
        self.x = table(parts.get("x", np.zeros((len(self.theta), 0))), "x")
        _check_rows(self.y, x=self.x, theta=self.theta)
        self.jacobian = None
        if jacobian is not None:
            jacobian = jacobian_in_order(jacobian, self.columns.theta)
            self.jacobian = leaf(shaped_jacobian(jacobian, *self.y.shape, self.theta.shape[1]))

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        d, p, q = self.x.shape[1], self.theta.shape[1], self.outputs
        more = "" if self.jacobian is None else ", with Jacobians"
        return f"Runs({len(self)} runs: {d} controls, {p} parameters, {q} outputs{more})"

    def __getitem__(self, rows: Any) -> "Runs":
        rows = np.atleast_1d(np.arange(len(self))[rows])
        parts = (floats(part)[rows] for part in jax.tree.leaves(self))
        return with_columns(Runs(*parts), self.columns)

    def __add__(self, other: "Runs") -> "Runs":
        other = other.arranged(*self.columns[:3])
        pairs = (self.x, other.x), (self.theta, other.theta), (self.y, other.y)
        if any(a.shape[1:] != b.shape[1:] for a, b in pairs):
            shapes = ", ".join(f"{a.shape} with {b.shape}" for a, b in pairs)
            raise ValueError(f"Runs need the same columns to be joined; x, theta, y are {shapes}.")
        names = list(zip(self.columns[:3], other.columns[:3], strict=True))
        mixed = any((a is None) != (b is None) for a, b in names)
        x, theta, y = (a or b for a, b in names)
        pinned = mixed or self.columns.pinned or other.columns.pinned
        columns = Columns(x, theta, y, self.columns.titles, pinned)
        parts = [np.concatenate(pair) for pair in pairs]
        if self.jacobian is not None or other.jacobian is not None:
            parts.append(np.concatenate([self._jacobian_or_gaps(), other._jacobian_or_gaps()]))
        return with_columns(Runs(*parts), columns)

    def _jacobian_or_gaps(self) -> Any:
        gaps = np.broadcast_to(np.nan, (*self.y.shape, self.theta.shape[1]))
        return gaps if self.jacobian is None else self.jacobian

    def arranged(
        self, controls: Names | None, parameters: Names | None, outputs: Names | None = None
    ) -> "Runs":
        """These runs with their named columns in the order given. Other names are refused."""
        x, theta = self.columns.titles
        if x in (parameters or ()) or theta in (controls or ()):
            raise ValueError(
                f"The runs have {x!r} as x and {theta!r} as theta, but the controls are {controls} "
                f"and the parameters {parameters}. The order is jc.Runs(x, theta, y)."
            )
        runs = arranged(self, "runs", Columns(controls, parameters, outputs))
        if self.jacobian is None or runs is self:
            return runs
        jacobian = reordered(self.jacobian, positions(self.columns.theta, parameters, "runs.theta"))
        if (order := positions(self.columns.y, outputs, "runs.y")) is not None:
            jacobian = floats(jacobian)[:, np.array(order)]
        return with_columns(runs, runs.columns, jacobian=leaf(jacobian))

    @property
    def outputs(self) -> int:
        """The number of outputs of one run."""
        return 1 if self.y.ndim == 1 else self.y.shape[1]

    @property
    def finished(self) -> np.ndarray:
        """For each run, whether all its outputs are finite."""
        return np.isfinite(np.asarray(self.y).reshape(len(self), self.outputs)).all(axis=1)


class Observations(eqx.Module):
    """Measurements `y[n]` or `y[n, q]` at controls `x[n, d]`. NaN in `y` means not measured.

    `sd` (shaped as `y`, one for each output, or one number) or `cov` (over `y` flattened row by
    row) gives the measurements' own errors, which replace the problem's `noise_sd`; where `sd` is
    NaN, `noise_sd` applies. `below` and `above` are masks shaped as `y`, of the values that are
    only known to lie beyond a detection limit, which `y` then holds. Without controls, `x` is
    `None` and `y[q]` is one observation. Columns with names, as in a DataFrame or a dict, are
    matched by name; what is masked is a gap.

    >>> jc.Observations([0.1, 0.3, 0.8], [1.2, float("nan"), 0.4])
    Observations(3 points, 1 outputs)
    """

    x: Float[Array, "n d"]
    y: Float[Array, "n *q"]
    sd: Float[Array, "n *q"] | None
    cov: Float[Array, "m m"] | None
    below: Float[Array, "n *q"] | None
    above: Float[Array, "n *q"] | None
    # Each measurement's predecessor in its series, once a problem with such errors has checked it.
    links: Any
    # Likewise, the columns of each of its likelihoods whose measurements are all within limits.
    uncensored: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    # If most points are replicates, the index of the first row with each row's `x`; else `None`.
    originals: tuple[int, ...] | None = eqx.field(static=True)
    columns: Columns = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        sd: Any = None,
        cov: Any = None,
        below: Any = None,
        above: Any = None,
    ) -> None:
        given = y
        if x is None:
            y, names = labelled(y, "y")
            y, self.columns = y.reshape(1, -1) if y.ndim < 2 else y, Columns(y=names)
            x = np.zeros((len(y), 0))
        else:
            parts, self.columns = read_columns(x=x, y=y)
            x, y = parts["x"], parts["y"]
        if not (is_series(given) and self.columns.y):
            check_row_labels(y=given, sd=sd, cov=cov, below=below, above=above)
        self.x, self.y = table(x, "x"), leaf(y)
        _check_rows(y, x=self.x)
        if not is_traced(y) and (np.isinf(y).any() or np.isnan(y).all()):
            raise ValueError("y needs at least one measurement, and no infinity; NaN marks a gap.")
        if sd is not None and cov is not None:
            raise ValueError("Give sd= or cov=, not both: cov already holds the variances.")
        self.sd = None if sd is None else _checked_sd(sd_in_order(sd, self.columns.y, y[0].size), y)
        self.cov = None if cov is None else _checked_covariance(cov, y, self.columns.y)
        self.below = _checked_mask(below, "below", y, self.columns.y)
        self.above = _checked_mask(above, "above", y, self.columns.y)
        masks: Any = self.below, self.above
        known = all(mask is not None for mask in masks) and not is_traced(masks)
        if known and np.logical_and(*map(floats, masks)).any():
            raise ValueError("A measurement is marked as both below= and above= its limit.")
        if self.censored and cov is not None:
            raise ValueError("Detection limits need independent errors: give sd= in place of cov=.")
        self.links, self.uncensored = None, ()
        self.originals = None if is_traced(self.x) else _originals(np.asarray(self.x))

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Observations({len(self)} points, {self.y.size // len(self)} outputs)"

    def arranged(self, controls: Names | None, outputs: Names | None = None) -> "Observations":
        """These data with their named columns in the order given. Other names are refused."""
        data = arranged(self, "data", Columns(x=controls, y=outputs))
        if (order := positions(self.columns.y, outputs, "data.y")) is None:
            return data
        flat = np.arange(self.y.size).reshape(self.y.shape)[:, order].ravel()
        parts = {name: getattr(self, name) for name in ("sd", "below", "above")}
        parts = {name: leaf(reordered(a, order)) for name, a in parts.items() if a is not None}
        cov = None if self.cov is None else leaf(floats(self.cov)[np.ix_(flat, flat)])
        return with_columns(data, data.columns, cov=cov, links=None, uncensored=(), **parts)

    @property
    def seen(self) -> Float[Array, " m"]:
        """1 for each measured number and 0 for each gap, flattened row by row."""
        return jnp.where(jnp.isnan(self.y), 0.0, 1.0).ravel()

    @property
    def flat(self) -> Float[Array, " m"]:
        """`y` flattened row by row, with 0 in the gaps and where it is censored."""
        flat = jnp.where(jnp.isnan(self.y), 0.0, self.y).ravel()
        return jnp.where(self.side == 0, flat, 0.0) if self.censored else flat

    @property
    def censored(self) -> bool:
        """Whether any measurement is only known to lie beyond a limit."""
        return self.below is not None or self.above is not None

    @property
    def side(self) -> Float[Any, " m"]:
        """-1 for each number below its limit, 1 for each above, and else 0; flattened."""
        zero = np.zeros(self.y.shape)
        below, above = (zero if m is None else floats(m) for m in (self.below, self.above))
        return (above - below).ravel()

    @property
    def readings(self) -> Float[Array, " m"]:
        """`y` flattened row by row, with each censored value replaced by one beyond its limit."""
        return self.y.ravel() + self.side if self.censored else self.y.ravel()

    def log_likelihood(self, gaussian: Gaussian) -> Float[Array, ""]:
        """The log density of what was measured.

        `gaussian` must be standard normal in the gaps, whose constant density is taken out.
        """
        return gaussian.log_prob(self.flat) + (1 - self.seen).sum() * 0.5 * np.log(2 * np.pi)


def _originals(x: np.ndarray) -> tuple[int, ...] | None:
    firsts: dict[bytes, int] = {}
    originals = tuple(firsts.setdefault(row.tobytes(), index) for index, row in enumerate(x))
    return originals if len(x) >= max(2 * len(firsts), _FEWEST_TO_GROUP) else None


def sd_in_order(sd: Any, outputs: Names | None, count: int) -> Any:
    """`sd` as floats; if it has names, in the order of the `count` outputs."""
    sd, names = labelled(sd, "sd", series_is_row=count > 1)
    if names is None:
        return sd
    if len(names) == count == 1:
        return sd[..., 0]
    if outputs is None:
        raise ValueError("sd has names, but y has none to match them to. Name both or neither.")
    return reordered(sd, positions(without_affix(names, outputs), outputs, "sd"))


def _checked_sd(sd: Any, y: Any) -> Array:
    if y.ndim == 2 and 1 in y.shape and sd.shape == (y.size,):
        sd = sd.reshape(y.shape)
    if sd.shape not in ((), y.shape, y.shape[1:]):
        raise ValueError(f"sd has shape {sd.shape}, but y has shape {y.shape}; they must match.")
    if is_traced((sd, y)):
        return jnp.broadcast_to(sd, y.shape)
    sd = np.broadcast_to(sd, y.shape)
    if (((sd <= 0) | np.isinf(sd)) & ~np.isnan(y)).any():
        raise ValueError("sd must be positive and finite for every measurement.")
    return leaf(np.where(np.isnan(y), 1.0, sd))


def _checked_mask(mask: Any, name: str, y: Any, outputs: Names | None) -> Array | None:
    """A mask as ones and zeros; `None` if it marks nothing."""
    if mask is None:
        return None
    mask, names = labelled(mask, name, series_is_row=len(y) == 1)
    if names is not None and y[0].size > 1:
        if outputs is None:
            raise ValueError(f"{name} has names, but y has none. Name both or neither.")
        mask = reordered(mask, positions(names, outputs, name))
    if mask.squeeze().shape != y.squeeze().shape:
        raise ValueError(
            f"{name} has shape {mask.shape}, but y has shape {y.shape}; they must match."
        )
    mask = mask.reshape(y.shape)
    if is_traced((mask, y)):
        return jnp.where(jnp.isnan(y), 0.0, mask)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{name}= takes True or False for each measurement. Put the limits themselves in y."
        )
    if (np.isnan(y) & (mask > 0)).any():
        raise ValueError(f"y is NaN where {name}= is True. There it must hold the detection limit.")
    return leaf(mask) if mask.any() else None


def _checked_covariance(cov: Any, y: Any, outputs: Names | None) -> Array:
    cov, names = labelled(cov, "cov")
    if len(y) == 1 and (order := positions(names, outputs, "cov")) is not None:
        cov = reordered(reordered(cov, order).T, order)
    if cov.shape != (y.size, y.size):
        raise ValueError(f"cov has shape {cov.shape}; y of shape {y.shape} needs {(y.size,) * 2}.")
    if is_traced((cov, y)):
        return leaf(cov)
    seen = ~np.isnan(y).ravel()
    used = cov[np.ix_(seen, seen)]
    valid = np.isfinite(used).all() and (np.diag(used) > 0).all()
    if valid:
        used = used / np.sqrt(np.outer(np.diag(used), np.diag(used)))
        valid = np.allclose(used, used.T, atol=1e-6) and np.linalg.eigvalsh(used)[0] > 1e-14
    if not valid:
        raise ValueError("cov must be finite, symmetric and positive definite.")
    return leaf(np.where(np.outer(seen, seen), (cov + cov.T) / 2, 0.0))

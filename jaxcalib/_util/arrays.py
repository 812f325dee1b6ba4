"""Turn users' numbers into float64 arrays, and tell known values from traced ones."""

import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.names import Names, check_row_labels, columns_of, is_series, positions


class CalibrationWarning(UserWarning):
    """A result was returned, but something about it should not be trusted blindly.

    To stop at the first, call `warnings.simplefilter("error", jc.CalibrationWarning)`.
    """


def warn(message: str) -> None:
    """Issue a `CalibrationWarning` that points at the caller's own code."""
    frame, level, wrappers = inspect.currentframe(), 1, ("jaxcalib.", "equinox.", "jaxtyping.")
    while frame and frame.f_globals.get("__name__", "").startswith(wrappers):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def require_float64() -> None:
    """Refuse to work in single precision, where Gaussian processes go quietly wrong."""
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise RuntimeError(
            "jaxcalib needs float64. Put this line at the start of your program: "
            'jax.config.update("jax_enable_x64", True)'
        )


def is_traced(tree: Any) -> bool:
    """Whether any number in `tree` is unknown until a caller's `jit`, `vmap` or `grad` runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def floats(value: Any) -> Any:
    """`value` as a float64 array: NumPy where it is known, so that checking it compiles nothing.

    What is masked or missing becomes NaN.
    """
    require_float64()
    if is_traced(value):
        value = jnp.asarray(value)
    elif hasattr(value, "iloc"):
        numbers = value.to_numpy()
        value = np.ma.array(numbers, mask=value.isna()) if numbers.dtype.hasobject else numbers
    elif isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = np.array([floats(part) for part in value])
    elif not np.ma.isMaskedArray(value):
        value = np.asarray(value)
    if value.dtype.kind in "cmM":
        raise TypeError(
            f"Expected real numbers; got {value.dtype}. Give times as numbers, in a unit of your "
            "choice, and a complex number as two."
        )
    if np.ma.isMaskedArray(value):
        return np.where(value.mask, np.nan, value.filled(0).astype(np.float64))
    return value.astype(np.float64, copy=False)


def leaf(value: Any) -> Array:
    """`value` as a float64 JAX array, ready to be a leaf of a pytree."""
    value = floats(value)
    if is_traced(value):
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(value)


def labelled(value: Any, what: str, series_is_row: bool = True) -> tuple[Any, Names | None]:
    """`value` as floats, and the names along its last axis if it has any."""
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.names is None:
        return floats(value), None
    if isinstance(getattr(value, "x", None), jax.Array) and not isinstance(value, tuple):
        # A Design, Runs or Observations stands for its points `x`.
        names = value.columns.x if hasattr(value, "columns") else getattr(value, "names", None)
        return floats(value.x), names
    if (named := columns_of(value, series_is_row)) is not None:
        names, columns = named
        return _stacked(columns, names, what), names
    if isinstance(value, list | tuple):
        records = (columns_of(row) for row in value if not isinstance(row, float | int | list))
        if names := next((record[0] for record in records if record), None):
            rows = [in_order(row, names, f"{what}[{index}]") for index, row in enumerate(value)]
            # A failed run may be a lone NaN among the records.
            gap = np.full(len(names), np.nan)
            return floats([row if row.ndim or not np.isnan(row) else gap for row in rows]), names
    return floats(value), None


def _stacked(columns: list[Any], names: Names | None, what: str) -> Any:
    labels = [f"{what}[{name!r}]" for name in names or range(len(columns))]
    check_row_labels(**dict(zip(labels, columns, strict=True)))
    parts = []
    for label, column in zip(labels, columns, strict=True):
        try:
            parts.append(floats(column))
        except (TypeError, ValueError) as error:
            mend = "For named levels, pass the table through the Box's rows()."
            raise ValueError(f"{label} does not hold numbers: {error}. {mend}") from error
    if len({part.shape for part in parts} - {()}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts[:8])
        raise ValueError(f"The columns of {what} have shapes {shapes}; they need one length.")
    xp: Any = jnp if is_traced(parts) else np
    return xp.stack(xp.broadcast_arrays(*parts), axis=-1)


def reordered(array: Any, order: list[int] | None) -> Any:
    """`array` with its last axis in that `order`, if there is one."""
    return array if order is None else floats(array)[..., np.array(order)]


def _by_name(value: Any, names: Names | None, what: str) -> tuple[Any, bool]:
    """`value` as floats in the order of `names`, and whether it had names of its own."""
    # With one variable a Series is a column, unless it is unnamed and has one labelled value.
    lone = is_series(value) and len(value) == 1 and not isinstance(value.name, str)
    array, given = labelled(value, what, series_is_row=len(names or ()) > 1 or lone)
    return reordered(array, positions(given, names, what)), given is not None


def in_order(value: Any, names: Names | None, what: str) -> Any:
    """`value` as floats; if it has names of its own, in the order of `names`."""
    return _by_name(value, names, what)[0]


def table(value: Any, name: str, columns: Names | int | None = None) -> Float[Array, "rows k"]:
    """`value` as rows of finite numbers with these `columns`; a flat array is one column."""
    names, columns = (columns, len(columns)) if isinstance(columns, tuple) else (None, columns)
    value, named = _by_name(value, names, name)
    value = value[None] if named and value.ndim == 1 else value
    given = value.shape
    if value.ndim == 1 and columns in (None, 1):
        value = value.reshape(-1, 1)
    if value.ndim != 2 or columns not in (None, value.shape[1]):
        hint = " Is it transposed?" if len(given) == 2 and given[0] == columns else ""
        raise ValueError(
            f"{name} has shape {given}, but it needs one row for each point: "
            f"shape (rows, {'columns' if columns is None else columns}).{hint}"
        )
    if not is_traced(value) and not np.isfinite(value).all():
        row = np.argwhere(~np.isfinite(value))[0, 0]
        raise ValueError(f"{name}[{row}] is {value[row]}. Correct that row or leave it out.")
    return leaf(value)


def one_or_many(value: Any, names: Names, what: str = "theta") -> tuple[Any, bool]:
    """`value` as rows, and whether it was given as a single point."""
    value, columns = in_order(value, names, what), len(names)
    single = value.shape == (columns,) or (value.shape, columns) == ((), 1)
    return value.reshape(1, columns) if single else value, single


def check_count(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    """`value` as a whole number within its limits."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value:,}, above the limit of {most:,}. Ask for fewer.")
    return int(value)


def namespace(*trees: Any) -> Any:
    """NumPy if all the arrays in `trees` are NumPy's, and otherwise `jax.numpy`.

    A formula written with it serves both inside `jit` and on the host, where it compiles nothing.
    """
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """`array` with rows of zeros after it, up to `rows` in all."""
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])

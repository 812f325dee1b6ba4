"""Turn users' numbers into float64 arrays, and tell known values from traced ones."""

import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class CalibrationWarning(UserWarning):
    """A result was returned, but something about it should not be trusted blindly.

    >>> import warnings
    >>> warnings.simplefilter("error", jc.CalibrationWarning)  # Stop at the first.
    """


def warn(message: str) -> None:
    """Issue a `CalibrationWarning` that points at the caller's own code."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("jaxcalib.", "equinox.")):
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
    """`value` as a float64 array: NumPy where it is known, so that checking it compiles nothing."""
    require_float64()
    if is_traced(value):
        return jnp.asarray(value, dtype=jnp.float64)
    return np.asarray(value, dtype=np.float64)


def leaf(value: Any) -> Array:
    """`value` as a float64 JAX array, ready to be a leaf of a pytree."""
    value = floats(value)
    if is_traced(value):
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(value)


def table(value: Any, name: str, columns: int | None = None) -> Float[Array, "rows columns"]:
    """`value` as rows of finite numbers. One column may be given as a flat array."""
    value = floats(value)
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


def one_or_many(value: Any, columns: int) -> tuple[Any, bool]:
    """`value` with a single point made into one row, and whether it was a single point."""
    value = floats(value)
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
    """`array` with rows of zeros after it, up to so many in all."""
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])

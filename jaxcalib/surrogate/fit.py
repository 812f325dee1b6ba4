"""From runs to a surrogate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcalib._util.arrays import check_count, is_traced, table, warn
from jaxcalib._util.callables import Carried, check_order
from jaxcalib._util.compiling import one_blas_thread
from jaxcalib._util.keys import as_key
from jaxcalib._util.limits import MAX_RUN_NUMBERS, MAX_RUNS
from jaxcalib._util.names import Names
from jaxcalib.data import Runs
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior, as_box, as_prior
from jaxcalib.space.record import Record, as_record
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.hyperparameters import MAX_STARTS
from jaxcalib.surrogate.inputs import TRENDS, InputTransform
from jaxcalib.surrogate.kernels import UnitKernel
from jaxcalib.surrogate.local.whole import with_jacobians
from jaxcalib.surrogate.search import STARTS, search
from jaxcalib.surrogate.stationary import GlobalSurrogate, condition
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.training import TrainingSet


def input_transform_for(
    domain: Any, prior: Box | Prior, kernel: Any, trend: Any, outputs: Names | None = None
) -> InputTransform:
    """Check the choices that shape a surrogate, and gather them."""
    if not callable(trend) and trend not in TRENDS:
        raise ValueError(f"trend= takes {TRENDS} or a function (x, theta) -> terms; got {trend!r}.")
    if callable(trend):
        check_order(trend, "x", "theta")
    domain = domain if isinstance(domain, Box | Prior) else as_record(domain)
    controls = domain.box() if isinstance(domain, Record) else as_box(domain)
    (parameters := as_box(prior)).refuse_choices("a parameter")
    if shared := set(controls.names) & set(parameters.names):
        raise ValueError(f"{min(shared)!r} names both a control and a parameter; rename one.")
    return InputTransform(
        controls,
        parameters,
        None if kernel is None else UnitKernel(kernel, len(controls) + len(parameters)),
        Carried(trend) if callable(trend) else None,
        "function" if callable(trend) else trend,
        distributions=(_unless_uniform(domain), _unless_uniform(prior)),
        output_names=outputs,
    )


def _unless_uniform(space: Box | Prior | Record) -> Prior | Record | None:
    """The space, or `None` if its box describes it. All uniform spaces then share compiled code."""
    if isinstance(space, Box) or (isinstance(space, Prior) and space.plain and not space.fixed):
        return None
    return space


def fit_surrogate(
    key: PRNGKeyArray,
    runs: Runs,
    domain: Any,
    prior: Box | Prior,
    *,
    kernel: Any = None,
    trend: str | Callable[[Array, Array], Array] = "constant",
    starts: int = STARTS,
) -> Any:
    """Fit a Gaussian process in `(x, theta)` to the finished `runs`.

    Up to six outputs get a process each. More share one kernel and one factorisation, unless
    leave-one-out errors show that their principal components need kernels of their own. If failed
    runs fill a region of the parameters, posteriors have no mass there. Runs with a `jacobian` get
    one kernel that uses it, as in `calibrate`; that fit takes no options, and cannot be traced.

    Args:
        domain, prior: The inputs' ranges or distributions, which the surrogate keeps. For a cost,
            `domain` is the environment, and may be samples.
        kernel: Any tinygp kernel, for its shape. A length scale for each input and the variance
            are fitted, and replace the kernel's own; in a sum or a product, those of the longest
            part, with the others in proportion. The default, a product of Matérn 5/2 kernels, is
            also the fastest.
        trend: `"constant"`, `"linear"`, `"none"`, or a function `(x, theta) -> terms`.
        starts: How many starts the search for length scales takes.

    >>> x, theta = jc.plan_runs(key, domain, prior, 20)
    >>> surrogate = jc.fit_surrogate(key, jc.Runs(x, theta, (x * theta)[:, 0]), domain, prior)
    >>> bool(surrogate.validate().q2 > 0.999)
    True
    """
    inputs = input_transform_for(domain, prior, kernel, trend)
    runs = check_runs(runs, inputs)
    inputs = replace(inputs, output_names=runs.columns.y)
    starts = check_count(starts, "starts", most=MAX_STARTS)
    failures = None
    if not is_traced(runs) and len(failed := np.flatnonzero(~runs.finished)):
        warn(
            f"{len(failed)} run(s) are not finite and were left out, first of all run {failed[0]}."
        )
        unit = inputs.parameters.to_unit(np.asarray(runs.theta))
        failures = FailureRegion.fit(unit, ~runs.finished)
    if runs.jacobian is None:
        return fit(as_key(key), runs, inputs, starts=starts).with_failures(failures)
    if is_traced(runs) or kernel is not None or trend != "constant":
        raise ValueError(
            "Runs with a jacobian are fitted outside jit, and with no kernel= or trend=. To fit "
            "their values alone, pass jc.Runs(runs.x, runs.theta, runs.y)."
        )
    _check_finished(int(runs.finished.sum()), inputs)
    free = np.isin(inputs.parameters.names, as_prior(prior).free)
    with one_blas_thread():
        return with_jacobians(runs[runs.finished], inputs, free).with_failures(failures)


def _check_finished(count: int, inputs: InputTransform) -> None:
    if count < 2:
        raise ValueError(
            f"A surrogate needs at least 2 finished runs, and there are {count}. "
            f"Make about {10 * (len(inputs.domain) + len(inputs.parameters))}, with jc.plan_runs."
        )


def check_runs(runs: Runs, inputs: InputTransform) -> Runs:
    """`runs` with their columns in the order of `inputs`. Runs that do not fit raise an error."""
    if not isinstance(runs, Runs):
        raise TypeError(f"runs must be jc.Runs(x, theta, y); got {type(runs).__name__}.")
    runs = runs.arranged(inputs.domain.names, inputs.parameters.names, inputs.output_names)
    check_count(len(runs), "The number of runs", 0, MAX_RUNS)
    check_count(runs.y.size, "The number of runs × their outputs", 0, MAX_RUN_NUMBERS)
    entries = 0 if runs.jacobian is None else runs.jacobian.size
    check_count(entries, "The number of entries in the Jacobians", 0, MAX_RUN_NUMBERS)
    for name, values, box in ("x", runs.x, inputs.domain), ("theta", runs.theta, inputs.parameters):
        table(values, f"runs.{name}, whose columns are {box.names},", len(box))
        for column in np.flatnonzero(box.log):
            if not is_traced(values) and (np.asarray(values)[:, column] <= 0).any():
                raise ValueError(f"{box.names[column]!r} is on a log scale, but a run has it ≤ 0.")
    return runs


def fit(
    key: PRNGKeyArray,
    runs: Runs,
    inputs: InputTransform,
    *,
    starts: int = STARTS,
    capacity: int = 0,
    previous: Surrogate | None = None,
) -> GlobalSurrogate:
    """Fit with room for `capacity` runs, starting one search where a `previous` fit ended."""
    finished = len(runs) if is_traced(runs) else int(runs.finished.sum())
    _check_finished(finished, inputs)
    padded = TrainingSet.of(runs, capacity)
    earlier = previous.settings if isinstance(previous, GlobalSurrogate) else None
    inputs, outputs, inverse_lengths, nugget = search(key, inputs, padded, starts, earlier)
    surrogate = condition(inputs, outputs, padded, inverse_lengths, nugget, runs.y.ndim == 1)
    if not is_traced(surrogate):
        _check_fit(surrogate, finished)
    return surrogate


def as_global(surrogate: Surrogate) -> GlobalSurrogate:
    """`surrogate` if it is global, or else a global one fitted to its runs."""
    if isinstance(surrogate, GlobalSurrogate):
        return surrogate
    if is_traced(surrogate):
        raise TypeError("Under jit this needs a surrogate that jc.fit_surrogate made.")
    return fit(jax.random.key(0), surrogate.runs, surrogate.inputs).with_failures(
        surrogate.failures
    )


def _check_fit(surrogate: GlobalSurrogate, finished: int) -> None:
    terms = int(np.asarray(surrogate.inputs.projection).any(axis=0).sum())
    if finished <= terms:
        raise ValueError(
            f"The trend has {terms} terms, which {finished} runs fit exactly, leaving nothing to "
            'judge the error by. Make more runs, or use trend="constant".'
        )
    if not np.isfinite(np.asarray(surrogate.process.regression.log_likelihood)).all():
        raise ValueError(
            "The fit failed: the kernel is not positive definite in this many dimensions, or the "
            "trend is not finite at every run. Try the defaults."
        )

"""What is stored of spaces, data and problems. Results name their own fields, with `@saved`.

The kinds' and fields' names are the file format: they stay when the classes behind them change.
"""

from dataclasses import replace
from typing import Any

import jaxcalib
from jaxcalib._util.arrays import leaf
from jaxcalib._util.columns import Columns, with_columns
from jaxcalib._util.result import SAVED, Code, Kind, attributes
from jaxcalib.data import Observations, Runs
from jaxcalib.io.surrogates import SURROGATES
from jaxcalib.problem.black_box import BlackBox
from jaxcalib.problem.likelihoods import Normal
from jaxcalib.problem.model import Model
from jaxcalib.problem.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.space.record import Record
from jaxcalib.surrogate.stationary import GlobalSurrogate

# Each result registers its stored fields as its module is imported.
_VERBS = (
    jaxcalib.calibrate,
    jaxcalib.robust.calibrate,
    jaxcalib.optimize_design,
    jaxcalib.relax_design,
    jaxcalib.choose_outputs,
    jaxcalib.sobol_indices,
    jaxcalib.history_match,
)


def _of_data(cls: Any, *names: str) -> Kind:
    """Runs or observations, whose columns may have names."""

    def build(columns: tuple[Any, ...] = (), **fields: Any) -> Any:
        return with_columns(cls(**fields), Columns(*columns))

    return Kind(cls, attributes(*names, "columns"), build)


def _box_fields(box: Box) -> dict[str, Any]:
    return {
        "ranges": box.entries,
        "log": [name for name, log in zip(box.names, box.log, strict=True) if log],
    }


def _problem_fields(problem: Problem) -> dict[str, Any]:
    model, noise, errors = problem.model, problem.noise, {}
    if noise is not None:
        # Functions that the file cannot hold are passed to `load` as they were to the problem.
        role, given = "likelihood", noise.given
        if isinstance(given, Normal) and list(given.stored()) == ["sd"]:
            role, given = "noise_sd", given.stored()["sd"]
        errors = {role: Code(role, given, not noise.prior.names)}
    return {
        "model": Code("model", model, True) if isinstance(model, Model | BlackBox) else model,
        **errors,
        "prior": Code("prior", problem.prior),
        **attributes("domain", "discrepancy")(problem),
    }


def _problem(model: Any, prior: Prior, **fields: Any) -> Problem:
    """A surrogate whose file did not hold its prior takes that of its problem."""
    if isinstance(model, GlobalSurrogate) and model.inputs.distributions is None:
        model = replace(model, inputs=replace(model.inputs, distributions=(None, prior)))
    return Problem(model, prior, **fields)


KINDS = {
    **SAVED,
    **SURROGATES,
    "range": Kind(range, attributes("start", "stop", "step"), lambda **own: range(*own.values())),
    "box": Kind(Box, _box_fields, Box),
    "prior": Kind(Prior, attributes("entries"), Prior),
    "record": Kind(Record, attributes("u", "names"), lambda u, names: Record(leaf(u), names)),
    "runs": _of_data(Runs, "x", "theta", "y", "jacobian"),
    "observations": _of_data(Observations, "x", "y", "sd", "cov", "below", "above"),
    "problem": Kind(Problem, _problem_fields, _problem),
}

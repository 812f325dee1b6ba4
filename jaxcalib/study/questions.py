"""A study in the library's terms: boxes, priors, observations, and the goal of each command."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr, ndtri

from jaxcalib._util.text import suggestion
from jaxcalib.data import Observations
from jaxcalib.loop.following import FollowingGoal
from jaxcalib.loop.goal import GlobalGoal, Goal, Stage
from jaxcalib.loop.ledger import Run
from jaxcalib.loop.posterior_goal import TOLERANCE
from jaxcalib.loop.robust import RobustGoal
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.robust import objectives
from jaxcalib.robust.least_squares import misfit
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.study import errors
from jaxcalib.study.spec import Variable
from jaxcalib.study.study import Study
from jaxcalib.study.views import View
from jaxcalib.surrogate.fit import input_transform_for
from jaxcalib.surrogate.surrogate import Surrogate


def _entry(own: Any) -> Any:
    if own.prior == "normal":
        ends = {"low": own.low, "high": own.high}
        return (
            dist.TruncatedNormal(own.mean, own.sd, **ends)
            if set(ends.values()) != {None}
            else dist.Normal(own.mean, own.sd)
        )
    if own.prior == "lognormal":
        return dist.LogNormal(np.log(own.median), own.sigma)
    return (own.low, own.high) if own.prior == "uniform" else dist.LogUniform(own.low, own.high)


def _median(own: Any) -> float:
    if own.prior == "normal":
        ends = (-np.inf if own.low is None else own.low, np.inf if own.high is None else own.high)
        return float(own.mean + own.sd * ndtri(ndtr((np.array(ends) - own.mean) / own.sd).mean()))
    if own.prior == "lognormal":
        return own.median
    return (own.low + own.high) / 2 if own.prior == "uniform" else (own.low * own.high) ** 0.5


def _variables(study: Study, section: str) -> dict[str, Variable]:
    return {name: study.spec.inputs[name] for name in study.varying(section)}


def _prior(study: Study, section: str) -> Prior:
    return Prior({name: _entry(own) for name, own in _variables(study, section).items()})


def _domain(study: Study) -> Box:
    controls = _variables(study, "controls")
    log = [name for name, own in controls.items() if own.prior == "loguniform"]
    return Box({name: (own.low, own.high) for name, own in controls.items()}, log)


def _held(study: Study) -> dict[str, float]:
    """Outside robust calibration, the environment stays at its median."""
    if record := study.environment:
        return study.spec.fixed | {name: float(np.median(own)) for name, own in record.items()}
    return study.spec.fixed | {n: _median(v) for n, v in _variables(study, "environment").items()}


def measured_outputs(study: Study) -> list[str]:
    """The outputs that measurements are of: all but a cost that the field file lacks."""
    if study.measured:
        return [name for name in study.outputs if name in study.field]
    return [name for name in study.outputs if name != study.spec.robust.cost] or study.outputs


def observations(study: Study) -> Observations:
    """The field file, without rows in which nothing was measured."""
    field, outputs = study.field, measured_outputs(study)
    x, y, sd = (
        np.array([field[name] for name in names]).reshape(len(names), len(field[outputs[0]])).T
        for names in (study.varying("controls"), outputs, [f"{name}_sd" for name in outputs])
    )
    rows = np.isfinite(y).any(axis=1)
    if study.spec.field.noise_sd is None and np.isnan(sd)[np.isfinite(y)].any():
        raise ValueError(
            f'{study.path}: [field] needs noise_sd, a number or "unknown", unless a column such as '
            f"{outputs[0]}_sd gives every measurement's own error."
        )
    return Observations(x[rows], y[rows], sd=sd[rows] if np.isfinite(sd).any() else None)


def noise_sd(study: Study, y: Any) -> Any:
    """The noise. Where it is unknown, its prior follows the spread of `y`."""
    return errors.noise_sd(study.spec, measured_outputs(study), np.reshape(y, (len(y), -1)))


def discrepancy(study: Study) -> Discrepancy | None:
    """The discrepancy, if the study asks for one."""
    field = study.spec.field
    return Discrepancy(output_coordinates=field.output_coordinates) if field.discrepancy else None


class _SurrogateGoal(GlobalGoal):
    """A surrogate of space-filling runs, for planning the measurements."""

    def __init__(self, domain: Box, prior: Prior, outputs: int) -> None:
        self.spaces, self.outputs = (domain, prior), outputs
        self.input_transform = input_transform_for(domain, prior, None, "constant")

    def fills(self, run: Run) -> bool:
        # A calibration's own runs crowd at its field points, and say little of other places.
        return super().fills(run) and run.kind in ("given", "space-filling")

    def propose(self, stage: Stage, count: int) -> list[Run]:
        return []

    def conclude(self, stage: Stage, stopped: str) -> Surrogate:
        return self.refit(stage, final=True)


def _plain_view(study: Study, goal: Goal) -> View:
    return View("posterior", goal, _held(study), [{}], measured_outputs(study), np.ravel)


def surrogate_view(study: Study) -> View:
    """The runs for `design`. They serve `calibrate` later."""
    spaces = _domain(study), _prior(study, "parameters")
    return _plain_view(study, _SurrogateGoal(*spaces, len(measured_outputs(study))))


def posterior_view(study: Study) -> View:
    """The runs for `calibrate`."""
    data, spaces = observations(study), (_domain(study), _prior(study, "parameters"))
    noise, bias = noise_sd(study, data.y), discrepancy(study)
    tolerance = TOLERANCE if study.spec.runs.tolerance is None else study.spec.runs.tolerance
    return _plain_view(study, FollowingGoal(*spaces, data, noise, bias, tolerance))


def _objective(study: Study) -> objectives.Objective:
    own = study.spec.robust
    kinds: dict[str, Any] = {name.lower(): kind for name, kind in vars(objectives).items()}
    target = own.model_dump(include={"probability", "alpha", "beta"}, exclude_none=True)
    return kinds[own.objective](
        **(target or ({"probability": 0.9} if "regret" in own.objective else {}))
    )


def _cost(study: Study) -> tuple[np.ndarray, list[str], Callable[[np.ndarray], Any]]:
    """The controls that one cost is made of, the outputs that it needs, and how it follows."""
    name, controls = study.spec.robust.cost, study.varying("controls")
    if (
        name
        and (name := next((o for o in study.outputs if o.casefold() == name.casefold()), None))
        is None
    ):
        mend = suggestion(study.spec.robust.cost or "", study.outputs)
        raise ValueError(f"[robust] cost is not one of the outputs; {mend}")
    if name and not controls:
        return np.zeros((1, 0)), [name], np.sum
    if not study.spec.field.file:
        raise ValueError(
            "A robust study needs a [field] file to measure the misfit by, or else [robust] cost "
            "and no controls that vary."
        )
    field, outputs = study.field, measured_outputs(study)
    y = np.column_stack([field[name] for name in outputs])
    x = np.array([field[name] for name in controls]).reshape(len(controls), len(y)).T
    points, rows = np.unique(x, axis=0, return_inverse=True)
    if name:
        return points, [name], np.sum
    own = np.column_stack([field[f"{name}_sd"] for name in outputs])
    sd = errors.misfit_sd(study.spec, outputs, y, own)
    cost = misfit(lambda table, _: table[rows.ravel()], y, sd)
    return points, outputs, lambda table: cost(table, None)


def robust_goal(study: Study) -> RobustGoal:
    """The parameters' ranges, the environment and the objective."""
    if not study.varying("environment"):
        raise ValueError(f"{study.path} needs an [environment], as in temperature = [10, 30].")
    environment = study.environment or _prior(study, "environment")
    return RobustGoal(_prior(study, "parameters").box(), environment, _objective(study))


def robust_view(study: Study) -> View:
    """The runs for `robust`. With controls, one cost takes a run at every field point."""
    goal, (x, outputs, combine) = robust_goal(study), _cost(study)
    points = [dict(zip(study.varying("controls"), row, strict=True)) for row in x.tolist()]
    return View("robust", goal, study.spec.fixed, points, outputs, combine)

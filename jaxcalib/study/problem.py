"""A study in the library's terms: its domain, priors, observations, noise and discrepancy."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr, ndtri

from jaxcalib._util.text import suggestion
from jaxcalib.data import Observations
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.study import errors, noise
from jaxcalib.study.field import Output
from jaxcalib.study.sections import COUNTS
from jaxcalib.study.study import Study
from jaxcalib.study.variables import Variable
from jaxcalib.tables.numerals import INCLUSIVE


def _entry(variable: Any) -> Any:
    if variable.prior == "normal":
        if variable.low is None and variable.high is None:
            return dist.Normal(variable.mean, variable.sd)
        return dist.TruncatedNormal(
            variable.mean, variable.sd, low=variable.low, high=variable.high
        )
    if variable.prior == "lognormal":
        return dist.LogNormal(np.log(variable.median), variable.sigma)
    return (
        (variable.low, variable.high)
        if variable.prior == "uniform"
        else dist.LogUniform(variable.low, variable.high)
    )


def _median(variable: Any) -> float:
    if variable.prior == "normal":
        ends = (
            -np.inf if variable.low is None else variable.low,
            np.inf if variable.high is None else variable.high,
        )
        return float(
            variable.mean
            + variable.sd * ndtri(ndtr((np.array(ends) - variable.mean) / variable.sd).mean())
        )
    if variable.prior == "lognormal":
        return variable.median
    return (
        sum(variable.range) / 2
        if variable.prior == "uniform"
        else (variable.low * variable.high) ** 0.5
    )


def _variables(study: Study, section: str) -> dict[str, Variable]:
    return {name: study.spec.inputs[name] for name in study.varying(section)}


def prior(study: Study, section: str = "parameters") -> Prior:
    """The distribution of a section's inputs."""
    return Prior({name: _entry(variable) for name, variable in _variables(study, section).items()})


def domain(study: Study) -> Box:
    """The ranges of the controls."""
    controls = _variables(study, "controls")
    log = [name for name, variable in controls.items() if variable.prior == "loguniform"]
    return Box({name: _choices(variable) for name, variable in controls.items()}, log)


def _choices(control: Variable) -> Any:
    low, high = control.range
    return control.levels or (range(int(low), int(high) + 1) if control.integer else (low, high))


def held_inputs(study: Study) -> dict[str, float]:
    """The inputs that stay fixed outside robust calibration, the environment at its median."""
    if samples := study.environment:
        return study.spec.fixed | {name: float(np.median(u)) for name, u in samples.items()}
    return study.spec.fixed | medians(study, "environment")


def medians(study: Study, section: str) -> dict[str, float]:
    """The median of each input of a section that varies."""
    return {name: _median(variable) for name, variable in _variables(study, section).items()}


def measured_outputs(study: Study) -> list[Output]:
    """The outputs that measurements are of, or else all but a cost."""
    if study.measured:
        return study.comparison.fitted.outputs
    names = [name for name in study.outputs if name != study.spec.robust.cost] or study.outputs
    if unknown := [name for name in study.spec.design.measure if name not in study.outputs]:
        mend = suggestion(unknown[0], study.outputs)
        raise ValueError(f"[design] measure: {unknown[0]!r} is not an output; {mend}")
    return list(map(Output, study.spec.design.measure or names))


def observations(study: Study) -> Observations:
    """The measurements that are fitted."""
    field, (outputs, x, y, sd, side, _) = study.spec.field, study.comparison.fitted
    kinds = noise.kinds(study.spec, outputs)
    unstated = np.isnan(sd) & np.isfinite(y) & np.array([kind is None for kind in kinds])
    if field.noise_sd is None and unstated.any():
        raise ValueError(
            f'{study.path}: [field] needs noise_sd, a number or "unknown", unless a column such as '
            f"{outputs[0].name}_sd gives every measurement's own error."
        )
    # For counts, "≤ 9" is "< 10".
    y = y - np.sign(side) * (np.abs(side) == INCLUSIVE) * np.isin(np.array(kinds, str), COUNTS)
    own = sd if np.isfinite(sd).any() else None
    return Observations(x, y, sd=own, below=side < 0, above=side > 0)


def noise_model(study: Study, data: Observations, measured: bool = True) -> NoiseModel | None:
    """The errors of the `data`. Where they are unknown, their priors follow the data's spread."""
    outputs = measured_outputs(study)
    trials = study.comparison.fitted.trials if measured else np.nan
    return errors.noise_model(study.spec, outputs, data, trials, measured)


def discrepancy(study: Study) -> Discrepancy | None:
    """The discrepancy, if the study asks for one."""
    field, outputs = study.spec.field, measured_outputs(study)
    if not (field.discrepancy and study.axes):
        coordinates = field.output_coordinates
        return Discrepancy(output_coordinates=coordinates) if field.discrepancy else None
    if len({output.name for output in outputs}) > 1:
        raise ValueError(
            "[field] discrepancy takes one measured series. For several, leave it out and set "
            'errors = "autocorrelated", which also widens the intervals of a biased model.'
        )
    return Discrepancy(output_coordinates=[output.at for output in outputs])

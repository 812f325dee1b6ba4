"""A study in the library's terms: its domain, priors, observations, noise and discrepancy."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr, ndtri

from jaxcalib.data import Observations
from jaxcalib.problem.discrepancy import Discrepancy
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior
from jaxcalib.study import errors, noise
from jaxcalib.study.measurements import sides
from jaxcalib.study.sections import COUNTS, Variable
from jaxcalib.study.study import Study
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
        (variable.low + variable.high) / 2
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
    return Box({name: (variable.low, variable.high) for name, variable in controls.items()}, log)


def held_inputs(study: Study) -> dict[str, float]:
    """The inputs that stay fixed outside robust calibration, the environment at its median."""
    if samples := study.environment:
        return study.spec.fixed | {name: float(np.median(u)) for name, u in samples.items()}
    return study.spec.fixed | {n: _median(v) for n, v in _variables(study, "environment").items()}


def measured_outputs(study: Study) -> list[str]:
    """The outputs that measurements are of: all but a cost that the field file lacks."""
    if study.measured:
        return [name for name in study.outputs if name in study.field]
    return [name for name in study.outputs if name != study.spec.robust.cost] or study.outputs


def _table(study: Study, names: list[str]) -> np.ndarray:
    """These columns of the field file, in the rows in which anything was measured."""
    field = study.field
    y = np.column_stack([field[name] for name in measured_outputs(study)])
    rows: Any = np.isfinite(y).any(axis=1)
    return np.array([field[name] for name in names]).reshape(len(names), len(rows)).T[rows]


def observations(study: Study) -> Observations:
    """The field file, without rows in which nothing was measured."""
    outputs, field = measured_outputs(study), study.spec.field
    x, y = _table(study, study.varying("controls")), _table(study, outputs)
    sd, side = (_table(study, [column(n) for n in outputs]) for column in ("{}_sd".format, sides))
    kinds = noise.kinds(study.spec, outputs)
    unstated = np.isnan(sd) & np.isfinite(y) & np.array([kind is None for kind in kinds])
    if field.noise_sd is None and unstated.any():
        raise ValueError(
            f'{study.path}: [field] needs noise_sd, a number or "unknown", unless a column such as '
            f"{outputs[0]}_sd gives every measurement's own error."
        )
    # For counts, "≤ 9" is "< 10".
    y = y - np.sign(side) * (np.abs(side) == INCLUSIVE) * np.isin(np.array(kinds, str), COUNTS)
    own = sd if np.isfinite(sd).any() else None
    return Observations(x, y, sd=own, below=side < 0, above=side > 0)


def noise_model(study: Study, data: Observations, measured: bool = True) -> NoiseModel | None:
    """The errors of the `data`. Where they are unknown, their priors follow the data's spread."""
    outputs = measured_outputs(study)
    trials = _table(study, [f"{name}_trials" for name in outputs]) if measured else np.nan
    return errors.noise_model(study.spec, outputs, data, trials, measured)


def discrepancy(study: Study) -> Discrepancy | None:
    """The discrepancy, if the study asks for one."""
    field = study.spec.field
    return Discrepancy(output_coordinates=field.output_coordinates) if field.discrepancy else None

"""A study's likelihood: what `[field] errors` names, with priors for what it leaves unknown."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from jaxcalib._util.limits import MAX_VARIABLES
from jaxcalib.data import Observations
from jaxcalib.problem import likelihoods
from jaxcalib.problem.noise import NoiseModel
from jaxcalib.problem.positive import Grouped
from jaxcalib.study import noise
from jaxcalib.study.field import Output
from jaxcalib.study.sections import COUNTS
from jaxcalib.study.series import SHORTEST, find_series
from jaxcalib.study.spec import Spec

# The ranges of the log-uniform priors of numbers that have no units: from negligible to as large
# as data can show.
_RELATIVE, _SIGMA, _DF, _CONCENTRATION = (1e-3, 1.0), (1e-3, 3.0), (1.0, 50.0), (0.1, 1e4)


class _Group(NamedTuple):
    """Outputs that share a likelihood. `given` is their `noise_sd`, and `sd` that or its prior."""

    name: str
    columns: np.ndarray
    kind: str | None
    given: Any
    sd: Any
    limits: tuple[float | None, ...]

    @property
    def limited(self) -> bool:
        return self.limits != (None, None)

    @property
    def sigma(self) -> Any:
        return dist.LogUniform(*_SIGMA) if self.given in (None, "unknown") else self.given


def _serial(spec: Spec, outputs: list[Output], data: Observations, group: _Group) -> Any:
    """Autocorrelated errors, if the study asks for them or leaves a series' errors unknown."""
    y = np.asarray(data.y).reshape(len(data), -1)[:, group.columns]
    censored = group.limited or data.side.reshape(len(data), -1)[:, group.columns].any()
    if group.kind is None and (censored or spec.field.discrepancy):
        return None
    shortest = SHORTEST if group.kind is None else 2
    found = find_series(spec, outputs, group.columns, np.asarray(data.x), ~np.isnan(y), shortest)
    if found is None and group.kind is not None:
        raise ValueError(
            f"[field] errors: {group.name!r} is no series, so its errors cannot be autocorrelated. "
            "A series is measured once at each of several values of a control, or has outputs "
            "named like level_1, level_2. Average any repeats, or tell them apart by a control."
        )
    if found is None:
        return None
    log, relative = (group.kind == f"autocorrelated_{end}" for end in ("log", "relative"))
    return likelihoods.Autocorrelated(
        group.sigma if log else group.sd,
        dist.LogUniform(*found[1]),
        relative=dist.LogUniform(*_RELATIVE) if relative else 0,
        log=log,
        **found[0],
    )


def _independent(group: _Group, trials: Any) -> likelihoods.Likelihood:
    if group.kind in COUNTS and group.given not in (None, "unknown"):
        raise ValueError(
            f"[field] noise_sd gives {group.name!r} an sd, but {group.kind} errors set their own. "
            "Leave it out for that output."
        )
    match group.kind:
        case "relative":
            return likelihoods.Normal(group.sd, dist.LogUniform(*_RELATIVE))
        case "lognormal":
            return likelihoods.LogNormal(group.sigma)
        case "student":
            return likelihoods.StudentT(group.sd, dist.LogUniform(*_DF))
        case "poisson":
            return likelihoods.Poisson()
        case "negative_binomial":
            return likelihoods.NegativeBinomial(dist.LogUniform(*_CONCENTRATION))
        case "binomial":
            if np.isnan(trials).any():
                raise ValueError(
                    f"Binomial errors need [field] trials, or a column {group.name}_trials with a "
                    "number beside each measurement."
                )
            same = np.ptp(trials) == 0
            return likelihoods.Binomial(trials.flat[0] if same else trials.squeeze())
    return likelihoods.Normal(group.sd)


def _label(outputs: list[Output], first: int, taken: list[str]) -> str:
    """What a group's unknowns are called after: its series, or else its first output's index."""
    names = list(dict.fromkeys(output.name for output in outputs))
    label = outputs[0].group
    if outputs[0].at is not None:
        label = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    return label if label and label not in taken else str(first)


def noise_model(
    spec: Spec,
    outputs: list[Output],
    data: Observations,
    trials: Any = np.nan,
    measured: bool = True,
) -> NoiseModel | None:
    """The errors of a problem with these `data`, and each measurement's number of `trials`.

    If the data were not `measured`, they only show the outputs' sizes.
    """
    y, field = np.asarray(data.y).reshape(len(data), -1), spec.field
    given, kinds = noise.entries(spec, outputs), noise.kinds(spec, outputs)
    if not field.model_fields_set & {"errors", "below", "above"} and "unknown" not in given:
        return NoiseModel.of(given if isinstance(field.noise_sd, dict) else given[0], None)
    trials = np.where(np.isnan(trials + 0 * y), field.trials or np.nan, trials)
    trials = np.where(np.isnan(y), np.nanmax(trials, initial=1), trials)
    own_sd = np.nan * y if data.sd is None else np.asarray(data.sd).reshape(y.shape)
    limits = list(zip(*noise.limits(spec, outputs), strict=True))
    labels: list[str] = []
    parts, places = [], np.zeros(len(outputs), int)
    for place, (columns, unknown) in enumerate(noise.unknown_sds(spec, outputs, y)):
        first = columns[0]
        # Where every measurement has its own sd, none is unknown, and this one is for predictions.
        sd = unknown if given[first] in (None, "unknown") else given[first]
        if given[first] is None and np.isfinite(own_sd[:, columns]).all():
            sd = float(np.median(own_sd[:, columns][np.isfinite(y[:, columns])]))
        group, part = (
            _Group(outputs[first].name, columns, kinds[first], given[first], sd, limits[first]),
            None,
        )
        by_default = group.kind is None and group.given == "unknown" and measured
        if by_default or "autocorrelated" in (group.kind or ""):
            part = _serial(spec, outputs, data, group)
        part = part or _independent(group, trials[:, columns])
        parts.append(likelihoods.Censored(part, *group.limits) if group.limited else part)
        places[columns] = place
        labels.append(_label([outputs[column] for column in columns], first, labels))
    grouped = Grouped(parts, places.tolist(), labels)
    model = NoiseModel.of(None, parts[0] if len(parts) == 1 else grouped)
    assert model is not None
    if (count := len(model.prior.free)) > MAX_VARIABLES:
        raise ValueError(
            f"[field] leaves {count} numbers of the errors unknown, above the limit of "
            f"{MAX_VARIABLES}. If the outputs are one series, give output_coordinates; else give "
            "their sds."
        )
    return model

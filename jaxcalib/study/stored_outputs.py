"""Surrogates of any outputs of a study's stored runs: a design's target, and its sensors."""

import datetime
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcalib._util.text import suggestion
from jaxcalib.data import Runs
from jaxcalib.design.criteria import Criterion
from jaxcalib.design.outputs import Selection, choose_outputs
from jaxcalib.inference.diagnostics import thinned
from jaxcalib.loop.series import SeriesTable, by_name, spell_places
from jaxcalib.loop.store import Run
from jaxcalib.problem.problem import Problem
from jaxcalib.space.filling import sobol
from jaxcalib.study import noise, problem
from jaxcalib.study.comparison import simulated
from jaxcalib.study.field import Output
from jaxcalib.study.runner import loop_for
from jaxcalib.study.sampling import NotCovered, OutputSampler
from jaxcalib.study.sections import TargetEntry
from jaxcalib.study.study import Study
from jaxcalib.study.tasks import trial_task
from jaxcalib.surrogate.fit import fit_surrogate
from jaxcalib.surrogate.surrogate import Surrogate

# The series are thinned to about this many steps in all, each of which is a candidate sensor.
_MOST_STEPS = 10_000
# Without candidates of the study's own, sensors are tried at this many settings of the controls.
_SETTINGS = 16
_EPOCH = datetime.date(1970, 1, 1)


def finished_runs(study: Study) -> list[Run]:
    """The runs that can be fitted, as the loop sees them."""
    return loop_for(study, trial_task(study)).log.finished


def _fitted(study: Study, runs: list[Run], y: np.ndarray) -> Surrogate:
    x, theta = (np.array([getattr(run, part) for run in runs]) for part in ("x", "theta"))
    spaces = problem.domain(study), problem.prior(study)
    return fit_surrogate(jax.random.key(study.seed), Runs(x, theta, y), *spaces)


def _series(study: Study) -> dict[str, SeriesTable]:
    witnesses = study.witnesses()
    return dict(simulated(study.spec, study.outputs, witnesses[0]).series) if witnesses else {}


def target_point(study: Study, entry: TargetEntry) -> tuple[Output, np.ndarray]:
    """The output that an entry of `[design] target` means, and the controls' values there."""
    controls, single = study.varying("controls"), entry.output in study.outputs
    axis = [] if single else [name for name in entry.at if name in study.axes][:1] or study.axes[:1]
    if not (single or study.axes):
        mend = suggestion(entry.output, study.outputs)
        raise ValueError(f"[design] target: {entry.output!r} is not an output; {mend}")
    if entry.at.keys() != {*controls, *axis}:
        wanted = ", ".join(f"{name} = ..." for name in [*controls, *axis])
        raise ValueError(f"[design] target: {entry.output!r} needs at = {{ {wanted} }}.")
    place: Any = entry.at[axis[0]] if axis else None
    if isinstance(place, str):
        raise ValueError(f"[design] target: {axis[0]} is a number, or a date without quotes.")
    place = (place - _EPOCH).days if isinstance(place, datetime.date) else place
    x = {name: [entry.at[name]] for name in controls} or np.zeros((1, 0))
    return Output(entry.output, place), np.asarray(problem.domain(study).rows(x, "target"))[0]


def _predicted(surrogate: Surrogate, x: jax.Array, theta: jax.Array) -> jax.Array:
    return jnp.diagonal(surrogate.mean(x, theta))


def target(study: Study) -> Any:
    """`[design] target` as a function of theta, from a surrogate of the stored runs."""
    if not study.spec.design.target:
        return None
    outputs, x = zip(
        *(target_point(study, entry) for entry in study.spec.design.target), strict=True
    )
    sample, runs = OutputSampler(outputs, study.store.series), finished_runs(study)
    try:
        y = np.array([sample(run.parts[0]) for run in runs])
    except NotCovered as error:
        message = str(error).replace(", where it was measured", "")
        raise ValueError(f"[design] target: a run {message}.") from None
    return jax.tree_util.Partial(_predicted, _fitted(study, runs, y), np.array(x))


def sensors(
    study: Study, count: int, criterion: Criterion
) -> tuple[Selection, list[dict[str, Any]]]:
    """The best `count` steps of the series to measure; and each one's place and controls."""
    spec, tables, runs = study.spec, _series(study), finished_runs(study)
    if unknown := [name for name in spec.design.measure if name not in tables]:
        raise ValueError(
            f"[design] measure: {unknown[0]!r} is no series; {suggestion(unknown[0], tables)}"
        )
    names = spec.design.measure or list(tables)
    axes = {name: tables[name].axis.values for name in names}
    steps = {
        name: thinned(at, min(len(at), _MOST_STEPS // len(names) + 1)) for name, at in axes.items()
    }

    def values(run: Run) -> np.ndarray:
        own = by_name(study.store.series(run.parts[0]))
        return np.hstack([own[n].at(n, at) if n in own else at * np.nan for n, at in steps.items()])

    y = np.array(list(map(values, runs)))
    outputs = [Output(name, place) for name, at in steps.items() for place in at.tolist()]
    if not (covered := np.isfinite(y).all(axis=0)).all():
        study.notes.append(f"{(~covered).sum():,} step(s) that some run lacks are no candidates.")
    outputs = [output for output, kept in zip(outputs, covered, strict=True) if kept]
    sd, kinds = noise.entries(spec, outputs), set(noise.kinds(spec, outputs))
    if kinds - {None, "normal"} or not all(isinstance(each, int | float) for each in sd):
        raise ValueError(
            "To choose sensors, [field] needs noise_sd as a number, or one for each series, and no "
            "other kind of errors. [design] measure names the series that can be measured."
        )
    domain, key = problem.domain(study), jax.random.key(study.seed)
    x = study.candidates if study.candidates is not None else domain.grid(_SETTINGS)
    x = sobol(key, domain, _SETTINGS) if x is None else x
    fitted = Problem(_fitted(study, runs, y[:, covered]), problem.prior(study), sd)
    best = choose_outputs(key, fitted, count, criterion, x=x)
    rows = []
    for output, setting in zip(
        (outputs[index] for index in best.outputs), best.x.tolist(), strict=True
    ):
        table = tables[output.name]
        place = (
            output.at
            if table.axis.kind == "numbers"
            else spell_places(np.array([output.at]), table.axis.kind)[0]
        )
        controls = spec.named(dict(zip(domain.names, setting, strict=True)))
        rows.append({"series": output.name, "at": place} | controls)
    labels = (
        ", ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in row.values())
        for row in rows
    )
    return replace(best, names=tuple(labels), x=best.x[:, :0]), rows

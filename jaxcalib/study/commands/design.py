"""`design`: make space-filling runs, and choose where to measure."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcalib._util.arrays import warn
from jaxcalib._util.text import columns
from jaxcalib.data import Observations
from jaxcalib.design import criteria
from jaxcalib.design.optimize import optimize_design
from jaxcalib.design.search.region import region_for
from jaxcalib.design.sizes import DesignSize
from jaxcalib.inference.density import log_posterior
from jaxcalib.inference.frozen import placeholder_model
from jaxcalib.problem.problem import Problem
from jaxcalib.space.box import Box
from jaxcalib.study import kept, problem, stored_outputs
from jaxcalib.study.commands import Answer
from jaxcalib.study.commands.report import with_report
from jaxcalib.study.runner import solve
from jaxcalib.study.study import Study
from jaxcalib.study.tasks import series_task, surrogate_task
from jaxcalib.tables.text_files import write_csv

# With this many finished runs for each input, and one more, a choice of sensors makes no new ones.
_RUNS_PER_INPUT = 2


def _criterion(name: str, target: Any = None) -> criteria.Criterion:
    if name == "fisher":
        return criteria.Fisher(
            "logdet" if target is None else "trace_inverse", target=target, scale=target and "prior"
        )
    if name == "sov":
        return criteria.SOV(scale="prior", target=target)
    return criteria.KL(target=target) if name == "kl" else criteria.Maximin()


def _check_candidates(study: Study, domain: Box) -> None:
    """Refuse a candidate that no run would come near."""
    if study.candidates is not None:
        low, high = np.asarray(domain.low), np.asarray(domain.high)
        outside = np.argwhere((study.candidates < low) | (study.candidates > high))
        if len(outside):
            row, column = outside[0]
            raise ValueError(
                f"{study.spec.design.candidates} has {domain.names[column]} = "
                f"{study.candidates[row, column]:g}, outside its range in [controls]. Widen the "
                "range, or leave that point out."
            )


def _design(study: Study, points: int) -> dict[str, Any]:
    section, key = study.spec.design, jax.random.key(study.seed)
    field = study.spec.field
    if not study.varying("controls") or (field.noise_sd is None and field.errors is None):
        raise ValueError("A design needs [controls] with a range, and [field] noise_sd or errors.")
    outputs, criterion = len(problem.measured_outputs(study)), _criterion(section.criterion)
    domain, prior = problem.domain(study), problem.prior(study)
    given = problem.observations(study) if study.measured else None
    limits: dict[str, Any] = {
        "candidates": study.candidates,
        "min_distance": section.min_distance,
    }

    if given is not None and given.censored and field.below is None and field.above is None:
        warn(
            "The design takes new measurements to have no detection limit. If they will have one, "
            "give it in [field], as in below = 0.01."
        )

    def stand_in(y: Any) -> Observations:
        """Simulated outputs, which show the errors' size, spread along the controls' one series."""
        unit = np.zeros((len(y), len(domain)))
        unit[:, domain.names.index(field.along) if field.along else 0] = np.linspace(0, 1, len(y))
        return Observations(domain.from_unit(unit), y)

    def problem_for(model: Any, simulated: Observations) -> Problem:
        noise = problem.noise_model(study, given or simulated, measured=given is not None)
        discrepancy = problem.discrepancy(study)
        return Problem(model, prior, likelihood=noise, domain=domain, discrepancy=discrepancy)

    # An impossible design is refused before any run is made.
    measured = 0 if given is None else len(np.unique(np.asarray(given.x), axis=0))
    biased = field.discrepancy
    size = DesignSize(points, outputs, measured, surrogate=True, discrepancy=biased)
    size.check_search(criterion)
    _check_candidates(study, domain)
    region_for(key, domain, **limits).feasible_design(key, points)
    trial = given or stand_in(np.ones((2, outputs)))
    modelless = problem_for(placeholder_model(trial), trial)
    jax.eval_shape(partial(log_posterior, modelless, trial), np.zeros(len(modelless.names)))

    surrogate = solve(study, surrogate_task)
    fitted = problem_for(surrogate, stand_in(surrogate.runs.y))
    criterion = _criterion(section.criterion, stored_outputs.target(study))
    best = optimize_design(key, fitted, domain, points, criterion, given=given, **limits)
    return {"design": best, "surrogate": surrogate}


def _sensors(study: Study, points: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if study.spec.design.criterion == "maximin" or study.spec.design.min_distance:
        raise ValueError("Sensors are chosen by kl, sov or fisher, and with no min_distance.")
    _check_candidates(study, problem.domain(study))
    inputs = len(study.varying("controls") + study.varying("parameters"))
    if len(stored_outputs.finished_runs(study)) < _RUNS_PER_INPUT * (inputs + 1):
        solve(study, series_task)
    criterion = _criterion(study.spec.design.criterion, stored_outputs.target(study))
    best, rows = stored_outputs.sensors(study, points, criterion)
    if study.measured:
        study.notes.append("Sensors are chosen under the prior: the field file plays no part.")
    return {"design": best}, rows


def design(study: Study, points: int | None) -> Answer:
    """Make space-filling runs, and choose where to measure next; of series, which steps."""
    points = points or study.spec.design.points
    for entry in study.spec.design.target:
        stored_outputs.target_point(study, entry)
    if study.axes:
        (result, chosen), blanks = _sensors(study, points), []
        step = "The series and places to measure are in {}."
    else:
        best = (result := _design(study, points))["design"]
        chosen = [study.spec.named(dict(zip(best.names, x, strict=True))) for x in best.x.tolist()]
        blanks = [output.name for output in problem.measured_outputs(study)]
        step = "Copy {}, fill it in, and name it as the [field] file."
    kept.keep(study, "design", result)
    with study.files.writing("design.csv", form=True) as path:
        rows = ([*point.values(), *[None] * len(blanks)] for point in chosen)
        write_csv(path, [*chosen[0], *blanks], rows)
    best = result["design"]
    score = {name: getattr(best.score, name) for name in ("criterion", "value", "stderr", "bias")}
    figures = {"design": chosen, "score": score, "file": str(path)}
    text = "\n".join([columns(best.rows), *best.notes, step.format(path)])
    return with_report(study, {"design": result}, figures, text)

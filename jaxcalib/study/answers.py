"""The commands that compute: `design`, `calibrate`, `robust` and `report`."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxcalib.data import Observations
from jaxcalib.design import criteria
from jaxcalib.design.optimize import optimize_design
from jaxcalib.design.search.region import region_for
from jaxcalib.design.sizes import DesignSize
from jaxcalib.inference.density import log_posterior
from jaxcalib.inference.local.frozen import stand_in
from jaxcalib.problem.problem import Problem
from jaxcalib.report.page import write_report
from jaxcalib.space.box import Box
from jaxcalib.study import kept, questions
from jaxcalib.study.answer import Answer
from jaxcalib.study.driver import drive
from jaxcalib.study.study import RETRY, Study
from jaxcalib.tables.text_files import write_csv

_CRITERIA = {
    "kl": criteria.KL(),
    "sov": criteria.SOV(scale="prior"),
    "fisher": criteria.Fisher(),
    "maximin": criteria.Maximin(),
}
_VIEWS = {"calibration": questions.posterior_view, "robust": questions.robust_view}


def _done(study: Study, name: str) -> int:
    return sum(own.status == "done" for own in kept.runs_for(study, name))


def _solve(study: Study, name: str, run: bool = True) -> Any:
    kept.keep(study, name, result := drive(study, _VIEWS[name](study), run))
    return result


def _current(study: Study, known: dict[str, Any]) -> dict[str, Any]:
    """The `known` results, and the kept ones that still hold."""
    found = {name: known.get(name) or kept.current(study, name) for name in ("design", *_VIEWS)}
    return {name: result for name, result in found.items() if result is not None}


def _finish(study: Study, results: dict[str, Any], figures: dict[str, Any], text: str) -> Answer:
    study.export_runs()
    results = _current(study, results)
    if "design" not in results and kept.was_kept(study, "design"):
        study.notes.append("The report leaves out the last design, which is outdated or damaged.")
    with study.files.writing("report.html") as path:
        write_report(study, results)
    if failed := sum(own.failed for own in study.store.records()):
        study.notes.append(f"{failed} run(s) failed, and jaxcalib status says why. {RETRY}")
    figures |= {"runs": study.counts(), "folder": str(study.results), "report": str(path)}
    return Answer(figures, f"{text}\n\nThe report is {path}".lstrip("\n"))


def calibrate(study: Study) -> Answer:
    """Make runs, and sample the posterior."""
    result = _solve(study, "calibration")
    summary = result.posterior.summary()
    figures = {"parameters": summary, "converged": result.posterior.converged}
    theta = dict(zip(result.posterior.problem.prior.names, result.best.theta.tolist(), strict=True))
    figures |= {"reliable": result.posterior.reliable, "verdict": summary.verdict}
    figures |= {"best": {"theta": theta, "misfit": result.best.misfit}, "stopped": result.stopped}
    return _finish(study, {"calibration": result}, figures, repr(result))


def robust(study: Study) -> Answer:
    """Make runs, and find the robust parameters."""
    result = _solve(study, "robust")
    found = result.estimate
    figures = {
        "theta": dict(zip(found.names, found.theta.tolist(), strict=True)),
        "objective": repr(found.objective),
        "reliable": found.reliable,
        "verdict": [finding.text for finding in found.findings],
    }
    for name in "value", "interval", "alpha", "beta", "probability", "modes", "shares":
        if (own := getattr(found, name)) is not None:
            figures[name] = own.tolist()
    text = f"{found!r}\n{_done(study, 'robust')} runs gave {len(result.runs)} costs."
    if result.failures:
        text += f" {len(result.failures)} more lacked a run that failed."
    return _finish(study, {"robust": result}, figures, text)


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
    own, key = study.spec.design, jax.random.key(study.seed)
    if not study.varying("controls") or study.spec.field.noise_sd is None:
        raise ValueError("A design needs [controls] with a range, and [field] noise_sd.")
    view, criterion = questions.surrogate_view(study), _CRITERIA[own.criterion]
    domain, prior = view.goal.input_transform.domain, view.goal.spaces[1]
    given = questions.observations(study) if study.measured else None
    limits: dict[str, Any] = {"candidates": study.candidates, "min_distance": own.min_distance}

    def problem(model: Any, y: Any) -> Problem:
        noise_sd = questions.noise_sd(study, y if given is None else given.y)
        discrepancy = questions.discrepancy(study)
        return Problem(model, prior, noise_sd, domain=domain, discrepancy=discrepancy)

    # What cannot be done is refused before any run is paid for.
    measured = 0 if given is None else len(np.unique(np.asarray(given.x), axis=0))
    biased = study.spec.field.discrepancy
    size = DesignSize(points, len(view.outputs), measured, surrogate=True, discrepancy=biased)
    size.check_search(criterion)
    _check_candidates(study, domain)
    region_for(key, domain, **limits).feasible_design(key, points)
    trial = Observations(np.asarray(domain.low)[None], np.ones((1, len(view.outputs))))
    modelless = problem(stand_in(trial), np.asarray(trial.y))
    jax.eval_shape(partial(log_posterior, modelless, trial), np.zeros(len(modelless.names)))

    surrogate = drive(study, view)
    question = problem(surrogate, surrogate.runs.y), domain, points, criterion
    return {
        "design": optimize_design(key, *question, given=given, **limits),
        "surrogate": surrogate,
    }


def design(study: Study, points: int | None) -> Answer:
    """Make space-filling runs, and choose where to measure next."""
    kept.keep(study, "design", result := _design(study, points or study.spec.design.points))
    found = result["design"]
    outputs, rows = questions.measured_outputs(study), found.x.tolist()
    with study.files.writing("design.csv", form=True) as path:
        write_csv(path, [*found.names, *outputs], (row + [None] * len(outputs) for row in rows))
    score = {
        "criterion": found.score.criterion,
        "value": found.score.value,
        "stderr": found.score.stderr,
    }
    figures = {"design": [dict(zip(found.names, row, strict=True)) for row in rows], "score": score}
    text = f"{found!r}\nCopy {path}, fill it in, and name it as the [field] file."
    return _finish(study, {"design": result}, figures | {"file": str(path)}, text)


def report(study: Study) -> Answer:
    """Write the report of the runs so far, without making any."""
    results = _current(study, {})
    possible = {"robust": bool(study.varying("environment")), "calibration": study.measured}
    for name in possible:
        outdated = name not in results and kept.was_kept(study, name)
        if outdated and possible[name] and _done(study, name) >= 2:
            results[name] = _solve(study, name, run=False)
    for name, usual in ("robust", study.is_robust), ("calibration", study.measured):
        if usual and not results.keys() & _VIEWS and _done(study, name) >= 2:
            results[name] = _solve(study, name, run=False)
    return _finish(study, results, {}, "")

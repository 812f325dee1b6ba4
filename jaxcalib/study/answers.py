"""The commands that compute: `design`, `calibrate`, `robust` and `report`."""

from typing import Any

import numpy as np

from jaxcalib.design import criteria
from jaxcalib.design.optimize import optimize_design
from jaxcalib.io.archive import load, save
from jaxcalib.keys import seeded
from jaxcalib.problem import Problem
from jaxcalib.study import questions
from jaxcalib.study.answer import Answer
from jaxcalib.study.driver import drive
from jaxcalib.study.report import write_report
from jaxcalib.study.simulator import digest
from jaxcalib.study.store import Record
from jaxcalib.study.study import Study
from jaxcalib.tables.text_files import write_csv

_CRITERIA = {
    "kl": criteria.KL(),
    "sov": criteria.SOV(scale="prior"),
    "fisher": criteria.Fisher(),
    "maximin": criteria.Maximin(),
}
_VIEWS = {"calibration": questions.posterior_view, "robust": questions.robust_view}


def _records(study: Study, name: str) -> list[Record]:
    """The runs that may serve a calibration, or a robust one."""
    purpose = "robust" if name == "robust" else "posterior"
    return [own for own in study.records() if own.purpose in ("", purpose)]


def _done(study: Study, name: str) -> int:
    return sum(own.status == "done" for own in _records(study, name))


def _basis(study: Study, name: str) -> str:
    """A digest of all that a result rests on. A design stays valid as runs and data arrive."""
    spec = study.spec
    parts: list[Any] = [spec.model_dump(include={"controls", "parameters", "environment"})]
    if name != "design":
        ended = [(own.inputs, own.status, own.outputs) for own in _records(study, name)]
        field = {k: v.tolist() for k, v in study.field.items()} if study.measured else None
        parts += [spec.model_dump(include={"field", name}), ended, field]
    return digest([*parts, study.program.definition])


def _keep(study: Study, name: str, result: Any) -> None:
    save(study.results / f"{name}.npz", {"result": result, "basis": _basis(study, name)})
    if name == "calibration":
        posterior = result.posterior
        chains, draws, _ = posterior.values.shape
        numbers = np.ndindex(chains, draws)
        rows = ([*own, *row] for own, row in zip(numbers, posterior.pooled.tolist(), strict=True))
        write_csv(study.results / "posterior.csv", ["chain", "draw", *posterior.names], rows)


def _kept(study: Study, known: dict[str, Any], refresh: bool) -> dict[str, Any]:
    """The results that are current. With `refresh`, outdated ones are worked out again."""
    found = dict(known)
    for name in {"design", *_VIEWS} - set(known):
        if (path := study.results / f"{name}.npz").exists():
            if (stored := load(path))["basis"] == _basis(study, name):
                found[name] = stored["result"]
            elif refresh and name in _VIEWS and _done(study, name) >= 2:
                found[name] = _solve(study, name, run=False)
    return found


def _solve(study: Study, name: str, run: bool = True) -> Any:
    _keep(study, name, result := drive(study, _VIEWS[name](study), run))
    return result


def _finish(study: Study, results: dict[str, Any], figures: dict[str, Any], text: str) -> Answer:
    files = {
        "runs": study.export_runs(),
        "report": write_report(study, _kept(study, results, False)),
    }
    figures |= {
        "runs": study.counts(),
        "folder": str(study.results),
        "report": str(files["report"]),
    }
    return Answer(figures, f"{text}\n\nThe report is {files['report']}".lstrip("\n"))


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
    figures = {"theta": dict(zip(found.names, found.theta.tolist(), strict=True))}
    figures |= {"objective": repr(found.objective), "verdict": [found.verdict]}  # type: ignore[dict-item]
    for name in "value", "interval", "alpha", "beta", "probability", "modes", "shares":
        if (own := getattr(found, name)) is not None:
            figures[name] = own.tolist()
    text = f"{found!r}\n{_done(study, 'robust')} runs gave {len(result.runs)} costs."
    text += f" {len(result.failures)} more lacked a run that failed." * bool(result.failures)
    return _finish(study, {"robust": result}, figures, text)


def _design(study: Study, points: int) -> dict[str, Any]:
    own, controls = study.spec.design, study.varying("controls")
    if not controls or study.spec.field.noise_sd is None:
        raise ValueError("A design needs [controls] with a range, and [field] noise_sd.")
    candidates = study.candidates
    view = questions.surrogate_view(study)
    given = questions.observations(study) if study.measured else None
    surrogate, prior = drive(study, view), view.goal.spaces[1]
    noise_sd = questions.noise_sd(study, surrogate.runs.y if given is None else given.y)
    problem = Problem(surrogate, prior, noise_sd, discrepancy=questions.discrepancy(study))
    limits: dict[str, Any] = {"candidates": candidates, "min_distance": own.min_distance}
    criterion, key = _CRITERIA[own.criterion], seeded(study.seed)
    found = optimize_design(
        key, problem, surrogate.domain, points, criterion, given=given, **limits
    )
    return {"design": found, "surrogate": surrogate}


def design(study: Study, points: int | None) -> Answer:
    """Make space-filling runs, and choose where to measure next."""
    _keep(study, "design", result := _design(study, points or study.spec.design.points))
    found = result["design"]
    outputs, rows = questions.measured_outputs(study), found.x.tolist()
    path = study.results / "design.csv"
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
    results = _kept(study, {}, refresh=True)
    for name, possible in ("robust", study.is_robust), ("calibration", study.measured):
        if possible and not results.keys() & _VIEWS and _done(study, name) >= 2:
            results[name] = _solve(study, name, run=False)
    return _finish(study, results, {}, "")

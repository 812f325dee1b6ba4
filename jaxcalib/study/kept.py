"""The results that a study keeps between commands, and whether they still hold."""

from importlib.metadata import version
from typing import Any

import numpy as np

from jaxcalib.io.archive import FORMAT_VERSION, load, save
from jaxcalib.loop.store import Run
from jaxcalib.study.digests import digest
from jaxcalib.study.study import Study
from jaxcalib.tables.text_files import write_csv


def runs_for(study: Study, name: str) -> list[Run]:
    """The runs that may serve a calibration, or a robust one."""
    purpose = "robust" if name == "robust" else "posterior"
    return [run for run in study.runs() if run.purpose in ("", purpose)]


def finished_runs(study: Study, name: str) -> int:
    """How many of those have finished."""
    return sum(run.status == "done" for run in runs_for(study, name))


def _basis(study: Study, name: str) -> str:
    """A digest of all that a result depends on. A design stays valid as more runs arrive."""
    sections = {"controls", "parameters", "environment", "field", name}
    tables = [study.environment]
    if study.comparable:
        tables.append(study.comparison.fitted.records._asdict())
    runs = study.given if name == "design" else runs_for(study, name)
    parts = {
        "code": [version("jaxcalib"), FORMAT_VERSION],
        "study": study.spec.model_dump(include=sections),
        "tables": [t and {k: v.tolist() for k, v in t.items()} for t in tables],
        "candidates": np.asarray(study.candidates).tolist() if name == "design" else None,
        "simulator": study.store.origin,
        "runs": [(run.inputs, run.status, run.outputs) for run in runs],
    }
    return digest(parts)


def keep(study: Study, name: str, result: Any) -> None:
    """Save a `"design"`, `"calibration"` or `"robust"` result, and a calibration's draws."""
    save(study.results / f"{name}.npz", {"result": result, "basis": _basis(study, name)})
    if name == "calibration":
        posterior = result.posterior
        chains, draws, _ = posterior.values.shape
        numbers = np.ndindex(chains, draws)
        rows = (
            [*index, *row] for index, row in zip(numbers, posterior.pooled.tolist(), strict=True)
        )
        with study.files.writing("posterior.csv") as path:
            write_csv(path, ["chain", "draw", *posterior.names], rows)


def was_kept(study: Study, name: str) -> bool:
    """Whether there is such a result, current or not."""
    return (study.results / f"{name}.npz").exists()


def current(study: Study, name: str) -> Any:
    """The kept result; `None` if it is absent, outdated or unreadable."""
    basis = _basis(study, name) if was_kept(study, name) else None
    try:
        stored = load(study.results / f"{name}.npz")
        return stored["result"] if stored["basis"] == basis else None
    except Exception:  # Damage can take any form, and the runs give the result again.
        return None

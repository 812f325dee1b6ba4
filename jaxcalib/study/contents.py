"""What the user wrote: a study's file, its measurements and its tables of runs."""

from functools import cached_property
from pathlib import Path

import numpy as np

from jaxcalib.study.spec import MAX_RUNS, read_spec
from jaxcalib.study.store import Record
from jaxcalib.tables.joins import Columns, Wanted, gather, other_columns
from jaxcalib.tables.reading import Reading
from jaxcalib.tables.sheets import Sheet, bare, read_sheet


class Contents:
    """Tables are read when they are first needed, and without JAX, which is slow to import."""

    def __init__(self, path: Path) -> None:
        self.path, self.spec = path, read_spec(path)
        self.home = path.resolve().parent
        self.readings: list[Reading] = []

    def varying(self, section: str) -> list[str]:
        """The names of a section's inputs that are not fixed."""
        return [name for name in getattr(self.spec, section) if name not in self.spec.fixed]

    def sheets(self, files: list[str]) -> list[Sheet]:
        """The tables in some of the study's files."""
        names = [*self.spec.inputs, *self.spec.simulator.outputs]
        return [read_sheet(self.home / file, names) for file in files]

    @cached_property
    def environment(self) -> Columns | None:
        """The environment's samples, if it is a file."""
        names = self.varying("environment")
        file = self.spec.environment[names[0]].file if names else None
        return gather(self.sheets([file]), Wanted(names)) if file else None

    @cached_property
    def candidates(self) -> np.ndarray | None:
        """The points that a design may choose from, `[points, controls]`, if there is a file."""
        if not (file := self.spec.design.candidates):
            return None
        found = gather(self.sheets([file]), Wanted(self.varying("controls")))
        return np.column_stack(list(found.values()))

    @cached_property
    def _run_sheets(self) -> list[Sheet]:
        return self.sheets(self.spec.runs.files)

    @cached_property
    def _field_sheets(self) -> list[Sheet]:
        return self.sheets(self.spec.field.file)

    @property
    def measured(self) -> bool:
        """Whether there are measurements yet."""
        files = self.spec.field.file
        return any((self.home / file).exists() for file in files) and any(
            sheet.rows for sheet in self._field_sheets
        )

    @property
    def is_robust(self) -> bool:
        """Whether the study can only be, or is set up to be, about the environment."""
        asked = "robust" in self.spec.model_fields_set or not self.spec.field.file
        return asked and bool(self.varying("environment"))

    def check_tables(self) -> None:
        """Read the tables now, so that a mistake in one is reported before JAX has started."""
        self.given  # noqa: B018
        if self.measured:
            self.field  # noqa: B018

    @cached_property
    def outputs(self) -> list[str]:
        """What a run returns: as declared, or else the columns that the tables share."""
        spec = self.spec
        if spec.simulator.outputs:
            return spec.simulator.outputs
        simulated = other_columns(self._run_sheets, spec.inputs)
        found = simulated if not spec.robust.cost else []
        if self.measured:
            shared = set(map(bare, simulated))
            found = other_columns(self._field_sheets, spec.inputs)
            found = [name for name in found if bare(name) in shared or not spec.runs.files]
        found = [name for name in simulated if bare(name) in map(bare, found)] or found
        if spec.robust.cost and bare(spec.robust.cost) not in map(bare, found):
            found = [*found, spec.robust.cost]
        if not found:
            raise ValueError(
                f"{self.path} has no outputs. Name them with [simulator] outputs, or give the runs "
                f"and the field file a column in common; the runs have {simulated or 'none'}."
            )
        return found

    @cached_property
    def field(self) -> Columns:
        """The controls, each output that was measured, and its `_sd` (NaN where there is none)."""
        if not self.spec.field.file:
            raise ValueError(f'{self.path} has no measurements. Add [field] file = "field.csv".')
        sheets, controls = self._field_sheets, self.varying("controls")
        names = {name: self._spelt(name, sheets) for name in self.outputs}
        names = {name: own for name, own in names.items() if any(s.has(own) for s in sheets)}
        for name in self.outputs:
            if name not in names and name != self.spec.robust.cost:
                raise sheets[-1].lacks(name)
        sds = {
            f"{name}_sd": f"{bare(own) if own != name else own}_sd" for name, own in names.items()
        }
        wanted = Wanted(controls, list(names.values()), dict.fromkeys(sds.values(), np.nan))
        found = gather(sheets, wanted)
        found = {
            name: found[own]
            for name, own in (dict(zip(controls, controls, strict=True)) | names | sds).items()
        }
        if not any(np.isfinite(found[name]).any() for name in names):
            raise ValueError(f"{sheets[0].label} has no measurements; fill in {self.outputs[0]!r}.")
        for name in sds:
            for row in np.flatnonzero(found[name] <= 0)[:1]:
                raise ValueError(
                    f"{sheets[-1].label}: {name} must be positive in data row {row + 1}."
                )
        return found

    @staticmethod
    def _spelt(name: str, sheets: list[Sheet]) -> str:
        """The name that finds an output in these tables, which may spell its unit otherwise."""
        return name if any(sheet.has(name) for sheet in sheets) else bare(name)

    @cached_property
    def given(self) -> list[Record]:
        """The runs in the user's own tables. One with a blank output has failed."""
        if not self.spec.runs.files:
            return []
        inputs, fixed = list(self.spec.inputs), self.spec.fixed
        if max(len(sheet.rows) for sheet in self._run_sheets) > MAX_RUNS:
            raise ValueError(f"[runs] files hold more runs than the limit of {MAX_RUNS:,}.")
        varying = [name for name in inputs if name not in fixed]
        found = gather(self._run_sheets, Wanted(varying, self.outputs, fixed))
        records = []
        for row in np.column_stack([found[name] for name in inputs + self.outputs]).tolist():
            own = dict(zip(inputs, row, strict=False))
            outputs = dict(zip(self.outputs, row[len(inputs) :], strict=True))
            ending = (
                ("done", outputs) if np.isfinite(row).all() else ("failed", None, "has a blank")
            )
            records.append(Record(None, "", "given", own, *ending))
        return records

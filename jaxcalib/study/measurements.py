"""The measurements in a study's field files."""

from collections.abc import Sequence

import numpy as np

from jaxcalib.study.spec import Spec
from jaxcalib.tables.headings import heading, symbol, units_differ
from jaxcalib.tables.joins import Columns, Join, differs, join
from jaxcalib.tables.table import Table


def companions(outputs: Sequence[str]) -> list[str]:
    """The names of the columns that may say more about each output's measurements."""
    return [f"{name}_{end}" for end in ("sd", "trials") for name in outputs]


def sides(output: str) -> str:
    """The key under which the measurements hold the output's `Table.sides`."""
    return f"<{output}>"


def check_fixed(part: Join, fixed: dict[str, float]) -> None:
    """Refuse a column that gives a fixed input another value than the study does."""
    for name in filter(part.has, fixed):
        values = part.numbers(name)
        if len(rows := np.flatnonzero(differs(values, fixed[name]))):
            raise ValueError(
                f"{part.holder(name).where(rows[0], name)} is {values[rows[0]]:g}, but the study "
                f"fixes {name!r} at {fixed[name]:g}. Correct one of them, or make it a control "
                "with a range."
            )


def check_unused_inputs(part: Join, spec: Spec) -> None:
    """Refuse a column of an input that the measurements would be compared without."""
    check_fixed(part, spec.fixed)
    for name in filter(part.has, [*spec.varying("parameters"), *spec.environment]):
        table = part.holder(name)
        section = "parameters" if name in spec.parameters else "environment"
        # A parameter's one value may be the truth behind synthetic data, and changes nothing.
        values = set(table.cells_at(table.index(name))) - {""}
        if name not in spec.fixed and len(values) > (1 if name in spec.parameters else 0):
            raise ValueError(
                f"{table.label} has a column for {name!r} of [{section}], which would not be used. "
                "If it was set or recorded for each measurement, move it to [controls]; if this "
                "is a table of runs, name the measurements in [field]; or else rename the column."
            )


def own_sd(part: Join, output: str, name: str) -> np.ndarray:
    """Each measurement's own error in the column of this `name`, or NaN."""
    if not part.has(name):
        return np.full(len(part), np.nan)
    table, output_table = part.holder(name), part.holder(output)
    # The sd of a column `T` is not that of the output `t`.
    of = heading(table.header[table.index(name)]).name[: -len("_sd")]
    if (
        of
        and of != heading(output_table.header[output_table.index(output)]).name
        and of in table.names
    ):
        return np.full(len(part), np.nan)
    unit, sd_unit = output_table.unit(output) or heading(output).unit, table.unit(name)
    if units_differ(unit, sd_unit) or (symbol(sd_unit) == "%" and not symbol(unit)):
        raise ValueError(
            f"{table.label} has {name!r} in {sd_unit!r}. Give it in the unit of {output!r}, and "
            "spell that alike in both headings."
        )
    table.refuse_codes(name, values := part.numbers(name), np.zeros(0))
    if len(rows := np.flatnonzero(values <= 0)):
        raise ValueError(f"{table.where(rows[0], name)} must be positive, or blank.")
    return values


def _measurements(part: Join, spec: Spec, outputs: Sequence[str]) -> Columns:
    y = part.matrix(outputs, limits=True)
    side = np.column_stack([part.holder(name).sides(name) for name in outputs])
    # A detection limit repeats, as a code for a missing value would.
    part.check_results(outputs, np.where(side == 0, y, np.nan))
    controls = spec.varying("controls")
    part.matrix(controls)  # Text in place of a control is refused in unmeasured rows too.
    part.leave_out(empty := np.isnan(y).all(axis=1), "nothing measured")
    y, side = y[~empty], np.where(np.isnan(y), 0, side)[~empty]
    if censored := np.count_nonzero(side):
        part.tables[-1].notes.append(f"{censored:,} value(s) are detection limits")
    if gaps := np.isnan(y).sum():
        part.tables[-1].notes.append(f"{gaps:,} value(s) in the rows used are missing")
    check_unused_inputs(part, spec)
    columns = dict(zip([*controls, *outputs], [*part.inputs(controls).T, *y.T], strict=True))
    for name, own_side in zip(outputs, side.T, strict=True):
        trials, absent = f"{name}_trials", np.full(len(part), np.nan)
        wanted = "binomial" in str(spec.field.errors) and part.has(trials)
        columns |= {f"{name}_sd": own_sd(part, name, f"{name}_sd"), sides(name): own_side}
        columns.setdefault(trials, part.numbers(trials) if wanted else absent)
    return columns


def read_measurements(tables: Sequence[Table], spec: Spec, outputs: Sequence[str]) -> Columns:
    """The controls, the `outputs` with their `companions` and `sides`, where any was measured."""
    if clashes := {f"{name}_sd" for name in outputs} & {*outputs, *spec.inputs}:
        raise ValueError(
            f"In a field file, {min(clashes)!r} is the error of another column. Give the input or "
            "output of that name another one."
        )
    joins = join(tables, spec.varying("controls"), outputs)
    parts = [_measurements(part, spec, outputs) for part in joins]
    if not sum(map(len, joins)):
        raise ValueError(f"{tables[0].label} has no measurements; fill in {outputs[0]!r}.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

"""`import`: write a study for a PEST control file, whose templates and instructions it uses."""

import json
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from jaxcalib.study.commands import Answer
from jaxcalib.study.study import Study
from jaxcalib.tables.text_files import check_size, write_csv

_MOST_BYTES = 50 * 2**20
# PEST++ reads the observations of a group whose name starts so as bounds, not as measurements.
_BOUNDS = {"less": "<", "l_": "<", "greater": ">", "g_": ">"}


def _load(path: Path) -> Any:
    try:
        import pyemu
    except ImportError:
        raise RuntimeError('import needs the extra: pip install ".[pest]"') from None
    check_size(path, _MOST_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"), chdir(path.parent), redirect_stdout(None):
            return pyemu.Pst(path.name)
    except Exception as error:  # pyemu raises plain exceptions.
        raise ValueError(f"{path} cannot be read as a PEST control file: {error}") from error


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(k)} = {_toml(v)}' for k, v in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name)


def _parameter(row: Any, table: Any) -> Any:
    """A parameter's entry. A tied one keeps the ratio that the initial values have."""
    start, scale, offset = float(row.parval1), float(row.scale), float(row.offset)
    entry: dict[str, Any] = {"low": float(row.parlbnd), "high": float(row.parubnd), "start": start}
    if row.partrans == "tied":
        entry, scale = {"tied": row.partied}, scale * start / float(table.parval1[row.partied])
    elif row.partrans == "fixed" or entry["low"] == entry["high"]:
        entry = {"value": start}
    elif row.partrans == "log":
        entry = {"prior": "loguniform"} | entry
    entry |= ({"scale": scale} if scale != 1 else {}) | ({"offset": offset} if offset else {})
    return start if list(entry) == ["value"] else entry


def _command(line: str) -> list[str]:
    """The command's words; or a shell's, if the line needs one."""
    line = line.strip().replace("\\", "/")
    return ["sh", "-c", line] if re.search(r"[<>|&;$*]", line) else shlex.split(line)


def _pairs(files: Any) -> dict[str, str]:
    names = (map(str, row) for row in zip(files.pest_file, files.model_file, strict=True))
    return {own.replace("\\", "/"): other.replace("\\", "/") for own, other in names}


def _bound(group: str) -> str:
    return next((sign for start, sign in _BOUNDS.items() if group.startswith(start)), "")


def _observations(table: Any, weighted: bool) -> Iterator[list[Any]]:
    for row in table.itertuples():
        value, weight, sign = float(row.obsval), float(row.weight), _bound(row.obgnme)
        fitted, sd = (
            f"{sign}{value!r}" if sign else value,
            1 / weight if weight and weighted else None,
        )
        yield [row.obsnme, row.obgnme, *([fitted, sd, None] if weight else [None, None, value])]


def _weights(table: Any, weighted: bool) -> Iterator[str]:
    """How the weights were read."""
    if weighted:
        yield (
            "Each weight is read as 1 / sd of its observation's error. If the weights are only "
            'relative, empty the column sd and set noise_sd = "unknown": each group then gets one.'
        )
    else:
        yield "The weights are all 1, which says nothing of the errors: each group's sd is unknown."
    if count := int((table.weight == 0).sum()):
        yield f"{count} observation(s) of weight 0 are predicted, and not fitted."
    if groups := sorted(set(filter(_bound, table.obgnme))):
        yield f"The observations of {', '.join(groups)} are read as bounds, as PEST++ reads them."


def _left_behind(case: Any, text: str) -> Iterator[str]:
    """What the control file says that the study does not."""
    if count := len(case.prior_information):
        yield f"{count} equation(s) of prior information; give those parameters a normal prior"
    if (mode := str(case.control_data.pestmode)) != "estimation":
        yield f"the mode {mode!r}"
    if len(case.model_command) > 1:
        yield "every model command but the first"
    groups = re.search(r"(?ims)^\* observation groups.*?\n(.*?)^\*", text)
    if groups and any(len(line.split("#")[0].split()) > 1 for line in groups[1].splitlines()):
        yield "the covariance files of observation groups, in whose place their weights are used"
    if case.pestpp_options:
        yield f"the PEST++ options {', '.join(case.pestpp_options)}"
    yield "the settings of PEST's own search and derivatives, which have no counterpart"


def import_pest(path: Path) -> Answer:
    """Write the study and its table of observations beside the control file at `path`."""
    study, table = path.with_suffix(".toml"), path.with_name(f"{path.stem}-observations.csv")
    if taken := [str(file) for file in (study, table) if file.exists()]:
        raise ValueError(f"{' and '.join(taken)} would be overwritten. Move or delete that first.")
    case = _load(path)
    parameters, observations = case.parameter_data, case.observation_data
    if not (observations.weight > 0).any() or (observations.weight < 0).any():
        raise ValueError(f"{path} needs an observation of positive weight, and none negative.")
    weighted = not observations.weight.isin([0, 1]).all()
    weights = list(_weights(observations, weighted))
    left = list(_left_behind(case, path.read_text(errors="replace")))
    notes = [
        "A parameter's bounds are its prior: uniform, or log-uniform if its transform is log.",
        *weights,
        f"Not carried over: {'; '.join(left)}.",
    ]
    columns = {"name": "observation", "value": "value", "sd": "sd", "group": "group"}
    sections = {
        "parameters": {row.parnme: _parameter(row, parameters) for row in parameters.itertuples()},
        "simulator": {"command": _command(case.model_command[0]), "folder": "."},
        "simulator.templates": _pairs(case.model_input_data),
        "simulator.instructions": _pairs(case.model_output_data),
        "field": {"file": table.name, "long": columns, "missing": [], "decimal": "."}
        | ({} if weighted else {"noise_sd": "unknown", "errors": "normal"}),
    }
    lines = [f"# {' '.join(line.split())}" for line in [f"Imported from {path.name}.", *notes]]
    for title, keys in sections.items():
        lines += ["", f"[{title}]", *(f"{_key(k)} = {_toml(v)}" for k, v in keys.items())]
    header = ["observation", "group", "value", "sd", "not fitted"]
    write_csv(table, header, _observations(observations, weighted))
    study.write_text("\n".join(lines) + "\n", "utf-8")

    try:
        (written := Study(study)).program.check()
        written.comparison  # noqa: B018
        step = f"Next: jaxcalib calibrate {study}"
    except ValueError as error:
        step = f"Before it can run, mend this: {error}"
    figures = {"study": str(study), "files": [str(study), str(table)], "weights": " ".join(weights)}
    figures |= {"not_carried_over": left, "notes": notes, "next": step}
    return Answer(figures, "\n".join([f"Wrote {study} and {table}.", *notes, step]))

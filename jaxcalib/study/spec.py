"""The study file: what it may hold, and errors that say how to mend it."""

import math
import tomllib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from jaxcalib._util.limits import MAX_VARIABLES
from jaxcalib._util.text import suggestion
from jaxcalib.study.keys import Section
from jaxcalib.study.sections import (
    DesignSection,
    FieldSection,
    RobustSection,
    RunsSection,
)
from jaxcalib.study.simulator_section import SimulatorSection
from jaxcalib.study.variables import Variable
from jaxcalib.tables.text_files import read_text

MAX_STUDY_BYTES = 2**20
# These are filled in where a command or a template has them in braces.
PATH_NAMES = ("input", "output", "study")


def _with_elements(parameters: dict[str, Variable]) -> dict[str, Variable]:
    """The parameters, with each vector as its elements `k[0]`, `k[1]` and so on."""
    pairs = [
        (f"{name}[{index}]" if variable.size else name, variable)
        for name, variable in parameters.items()
        for index in range(variable.size or 1)
    ]
    if not len(dict(pairs)) == len(pairs) <= MAX_VARIABLES:
        raise ValueError(
            f"with the vectors' elements, give at most {MAX_VARIABLES} distinct names."
        )
    return dict(pairs)


class Spec(Section):
    """A whole study file."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    controls: dict[str, Variable] = Field(default={}, max_length=MAX_VARIABLES)
    parameters: Annotated[dict[str, Variable], AfterValidator(_with_elements)] = Field(
        max_length=MAX_VARIABLES
    )
    environment: dict[str, Variable] = Field(default={}, max_length=MAX_VARIABLES)
    simulator: SimulatorSection = SimulatorSection()
    runs: RunsSection = RunsSection()
    field: FieldSection = FieldSection()
    design: DesignSection = DesignSection()
    robust: RobustSection = RobustSection()

    @property
    def variables(self) -> dict[str, Variable]:
        """Everything that the simulator receives."""
        return self.controls | self.parameters | self.environment

    @cached_property
    def inputs(self) -> dict[str, Variable]:
        """Everything that a run is given; tied parameters follow from these."""
        return {name: variable for name, variable in self.variables.items() if not variable.tied}

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        """The controls that have named levels."""
        return {name: v.levels for name, v in self.controls.items() if v.levels}

    @cached_property
    def vectors(self) -> dict[str, list[str]]:
        """The names of each vector parameter's elements."""
        vectors: dict[str, list[str]] = {}
        for name in (name for name, variable in self.parameters.items() if variable.size):
            vectors.setdefault(name.rpartition("[")[0], []).append(name)
        return vectors

    def gathered(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The `values` with each vector's elements as one list."""
        stems = {name: stem for stem, names in self.vectors.items() for name in names}
        lists = {stem: [values[name] for name in names] for stem, names in self.vectors.items()}
        return {stems.get(n, n): lists[stems[n]] if n in stems else v for n, v in values.items()}

    def named(self, inputs: Mapping[str, float]) -> dict[str, Any]:
        """The inputs with each level by its name, and each integer as one."""
        named: dict[str, Any] = dict(inputs)
        for name, variable in self.controls.items():
            if variable.discrete and inputs.get(name, math.nan) % 1 == 0:
                index = int(inputs[name])
                named[name] = variable.levels[index] if variable.levels else index
        return named

    def numbered(self, inputs: Mapping[str, Any]) -> dict[str, float]:
        """The inverse of `named`. A level that the study no longer has is NaN."""
        numbered = dict(inputs)
        for name, value in inputs.items():
            if name in self.levels or isinstance(value, str):
                known = self.levels.get(name, [])
                numbered[name] = float(known.index(value)) if value in known else math.nan
        return numbered

    def received(self, inputs: Mapping[str, float]) -> dict[str, Any]:
        """What the simulator gets for a run's inputs."""
        named = self.named(inputs)
        sources = {name: variable.tied or name for name, variable in self.variables.items()}
        return {n: self.variables[n].received(named[s]) for n, s in sources.items() if s in named}

    @property
    def fixed(self) -> dict[str, float]:
        """The inputs that never change."""
        return {
            name: variable.value
            for name, variable in self.inputs.items()
            if variable.value is not None
        }

    def varying(self, section: str) -> list[str]:
        """The names of a section's inputs that are not fixed."""
        variables = getattr(self, section).items()
        return [
            name for name, variable in variables if variable.value is None and not variable.tied
        ]

    @cached_property
    def differentiated(self) -> list[str]:
        """The parameters in which a run gives derivatives: those that vary, or are tied to one."""
        varying = self.varying("parameters") if self.simulator.jacobian else []
        return [name for name, v in self.parameters.items() if (v.tied or name) in varying]

    def is_derivative(self, name: str) -> bool:
        """Whether an output or a series of this name is an entry of the Jacobian."""
        return (
            "/d" in name and self.simulator.jacobian and name.rpartition("/d")[2] in self.parameters
        )

    @property
    def environment_file(self) -> Variable | None:
        """The environment's file, with all that its variables say about it."""
        said: dict[str, Any] = {}
        for variable in (variable for variable in self.environment.values() if variable.file):
            for key, value in variable.model_dump(exclude_unset=True).items():
                if said.setdefault(key, value) != value:
                    raise ValueError(f"[environment] comes from one table, and so has one {key}.")
        return Variable(**said) if said else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        seen = {"run"}
        for name in [
            *self.vectors,
            *self.controls,
            *self.parameters,
            *self.environment,
            *self.simulator.outputs,
        ]:
            if name in seen or not name.strip() or (name in PATH_NAMES and name in self.variables):
                raise ValueError(f"the name {name!r} is empty, reserved or used twice; change it.")
            seen.add(name)
        if not self.varying("parameters"):
            raise ValueError("[parameters] needs one that is not fixed, as in rate = [0.1, 2].")
        for name, variable in (self.controls | self.parameters).items():
            if variable.file or (name in self.controls and "uniform" not in variable.prior):
                raise ValueError(f"{name!r} needs a range; only an environment can be a file.")
        along, controls = self.field.along, self.varying("controls")
        if along is not None and along not in controls:
            raise ValueError(f"[field] along names no control; {suggestion(along, controls)}")
        files = [self.environment[name].file for name in self.varying("environment")]
        if self.environment_file and not all(files):
            raise ValueError("[environment] is either all distributions or all from one file.")
        return self

    @model_validator(mode="after")
    def _keys_in_their_places(self) -> Self:
        for name, variable in self.variables.items():
            if variable.discrete and name not in self.controls:
                raise ValueError(
                    f"{name!r}: only a control can be an integer or have named levels. A range "
                    "is two numbers without quotes."
                )
            is_special = variable.tied or variable.size or variable.start is not None
            if is_special and name not in self.parameters:
                raise ValueError(
                    f"{name!r}: only a parameter can be tied, or have a size or start."
                )
            free = [other for other in self.parameters if other in self.inputs]
            if variable.tied and variable.tied not in free:
                mend = suggestion(variable.tied, free)
                raise ValueError(f"{name!r} must be tied to a parameter that is not tied; {mend}")
        field, series = self.field, self.simulator.series
        if not series and (field.calibrate or field.validation or isinstance(field.file, dict)):
            raise ValueError(
                "[field] calibrate, validate and a file for each series need [simulator] series."
            )
        if (field.calibrate or field.validation) and len({entry.axis for entry in series}) > 1:
            raise ValueError("[field] calibrate and validate need all series to have one axis.")
        if field.ignore and not (series or field.long):
            raise ValueError("[field] ignore is for series and long tables; leave it out.")
        if field.long and isinstance(field.file, dict):
            raise ValueError("[field] has a long table or a file for each series, not both.")
        if series and (self.runs.files or field.output_coordinates):
            raise ValueError(
                "[simulator] series are read from each run's own files and have their own axis. "
                "Leave out [runs] files and [field] output_coordinates."
            )
        return self


def _explain(problem: Any) -> str:
    section, *keys = map(str, problem["loc"] or [""])
    place = " ".join([f"[{section}]", *keys]) if section else ""
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "literal_error":
        choices = [
            part.strip("' ") for part in problem["ctx"]["expected"].replace(" or ", ",").split(",")
        ]
        text = f"{problem['input']!r} is not known; {suggestion(str(problem['input']), choices)}"
    elif problem["type"] == "missing":
        text = "is missing."
    elif problem["type"] == "string_pattern_mismatch":
        text = 'write it as "module:function".'
    else:
        text = f"{problem['msg']}; got {problem['input']!r:.60}."
    return f"{place}: {text}" if place else text


def read_spec(path: Path) -> Spec:
    """The checked study file."""
    text = read_text(path, MAX_STUDY_BYTES)
    try:
        written = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and decimals a point."
        ) from error
    try:
        return Spec.model_validate(written)
    except ValidationError as error:
        lines = (f"{path}: {_explain(problem)}" for problem in error.errors()[:8])
        raise ValueError("\n".join(lines)) from error

"""The study file: what it may hold, and errors that say how to mend it."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from jaxcalib.tables.text_files import read_text
from jaxcalib.text import suggestion

MAX_VARIABLES, MAX_OUTPUTS, MAX_RUNS, MAX_STUDY_BYTES = 100, 10_000, 10_000, 2**20
# As `design.objective.MAX_POINTS`, which is not imported here because it needs JAX.
MAX_POINTS = 2000
# These are filled in where a command or a template has them in braces.
PATH_NAMES = ("input", "output", "study")

Positive = Annotated[float, Field(gt=0)]
Texts = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_Word = BeforeValidator(
    lambda v: "".join(filter(str.isalnum, v.lower())) if isinstance(v, str) else v
)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                homes = [name for name, table in _SECTIONS.items() if key in table.model_fields]
                mend = (
                    f"it belongs in [{homes[0]}]." if homes else suggestion(key, cls.model_fields)
                )
                raise ValueError(f"{key!r} is not a key here; {mend}")
        return given


_NEEDS = {
    "uniform": {"low", "high"},
    "loguniform": {"low", "high"},
    "normal": {"mean", "sd"},
    "lognormal": {"median", "sigma"},
}


class Variable(_Table):
    """A fixed `value`, a distribution, or the column of its name in a `file` of samples."""

    prior: Annotated[Literal["uniform", "loguniform", "normal", "lognormal"], _Word] = "uniform"
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    sd: Positive | None = None
    median: Positive | None = None
    sigma: Positive | None = None
    value: float | None = None
    file: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, list) and len(given) == 2:
            return {"low": given[0], "high": given[1]}
        if isinstance(given, int | float) and not isinstance(given, bool):
            return {"value": given}
        if not isinstance(given, dict):
            raise ValueError(f"give a range [low, high], a number or a table; got {given!r}.")
        return given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given, needs = self.model_fields_set - {"prior"}, _NEEDS[self.prior]
        ends = {"low", "high"} if self.prior == "normal" else set()
        if given not in ({"value"}, {"file"}) and not needs <= given <= needs | ends:
            raise ValueError(f"a {self.prior} prior takes {' and '.join(sorted(needs))}.")
        if not (-math.inf if self.low is None else self.low) < (
            math.inf if self.high is None else self.high
        ):
            raise ValueError(
                f"the low end, {self.low:g}, must be below the high end, {self.high:g}."
            )
        if self.prior == "loguniform" and self.low is not None and self.low <= 0:
            raise ValueError("a loguniform range must lie above 0.")
        return self


class Simulator(_Table):
    """How to make one run."""

    command: (
        list[Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]]
        | None
    ) = Field(default=None, min_length=1)
    python: str | None = Field(default=None, pattern=r"^.+:[\w.]+$")
    outputs: Texts = Field(default=[], max_length=MAX_OUTPUTS)
    template: str | None = None
    output_file: str | None = None
    depends_on: Texts = []
    timeout: Positive | None = None
    retries: int = Field(default=0, ge=0, le=100)
    workers: int | None = Field(default=None, ge=1, le=1000)
    dask: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_shell(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("command"), str):
            raise ValueError('command is a list, as in ["./model", "{input}", "{output}"].')
        return given

    @model_validator(mode="after")
    def _one_driver(self) -> Self:
        if self.command and self.python:
            raise ValueError("give command or python, not both.")
        if self.runnable and not self.outputs:
            raise ValueError('name what a run returns, as in outputs = ["diameter"].')
        if self.output_file and (
            Path(self.output_file).is_absolute() or ".." in Path(self.output_file).parts
        ):
            raise ValueError("output_file must lie inside the run's own folder.")
        return self

    @property
    def runnable(self) -> bool:
        """Whether jaxcalib can start runs itself."""
        return bool(self.command or self.python)


class Runs(_Table):
    """Runs already made, and how many there may be in all."""

    files: Texts = []
    budget: int | None = Field(default=None, ge=2, le=MAX_RUNS)
    tolerance: float | None = Field(default=None, ge=0)


def _noise(given: Any) -> Any:
    for entry in given.values() if isinstance(given, dict) else [given]:
        if entry != "unknown" and not (type(entry) in (int, float) and 0 < entry < math.inf):
            raise ValueError(
                f'give a positive number, "unknown", or a table of these by output; got {entry!r}.'
            )
    return given


class Measurements(_Table):
    """The measurements of the real thing."""

    file: Texts = []
    noise_sd: Annotated[Any, BeforeValidator(_noise)] = None
    discrepancy: bool = False
    output_coordinates: list[float] | None = None


class Design(_Table):
    """The measurements to plan."""

    points: int = Field(default=10, ge=1, le=MAX_POINTS)
    criterion: Annotated[Literal["kl", "sov", "fisher", "maximin"], _Word] = "kl"
    min_distance: Positive | None = None
    candidates: str | None = None


_Objective = Literal[
    "relativeregret", "additiveregret", "mean", "variance", "worstcase", "mostprobable"
]


class Robust(_Table):
    """What robust means here."""

    objective: Annotated[_Objective, _Word] = "relativeregret"
    probability: float | None = Field(default=None, gt=0, le=1)
    alpha: float | None = Field(default=None, ge=1)
    beta: float | None = Field(default=None, ge=0)
    cost: str | None = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        given = self.model_fields_set & {"probability", "alpha", "beta"}
        level = {"relativeregret": "alpha", "additiveregret": "beta"}.get(self.objective)
        if len(given) > 1 or given - ({"probability", level} if level else set()):
            takes = f"one of probability and {level}" if level else "no probability, alpha or beta"
            raise ValueError(f"this objective takes {takes}.")
        return self


_SECTIONS: dict[str, type[_Table]] = {
    "simulator": Simulator,
    "runs": Runs,
    "field": Measurements,
    "design": Design,
    "robust": Robust,
}


class Spec(_Table):
    """A whole study file."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    controls: dict[str, Variable] = Field(default={}, max_length=MAX_VARIABLES)
    parameters: dict[str, Variable] = Field(max_length=MAX_VARIABLES)
    environment: dict[str, Variable] = Field(default={}, max_length=MAX_VARIABLES)
    simulator: Simulator = Simulator()
    runs: Runs = Runs()
    field: Measurements = Measurements()
    design: Design = Design()
    robust: Robust = Robust()

    @property
    def inputs(self) -> dict[str, Variable]:
        """Everything that a run is given."""
        return self.controls | self.parameters | self.environment

    @property
    def fixed(self) -> dict[str, float]:
        """The inputs that never change."""
        return {name: own.value for name, own in self.inputs.items() if own.value is not None}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        seen = {"run"}
        for name in [*self.controls, *self.parameters, *self.environment, *self.simulator.outputs]:
            if name in seen or not name.strip() or (name in PATH_NAMES and name in self.inputs):
                raise ValueError(f"the name {name!r} is empty, reserved or used twice; change it.")
            seen.add(name)
        if not set(self.parameters) - set(self.fixed):
            raise ValueError("[parameters] needs one that is not fixed, as in rate = [0.1, 2].")
        for name, own in (self.controls | self.parameters).items():
            if own.file or (name in self.controls and "uniform" not in own.prior):
                raise ValueError(f"{name!r} needs a range; only an environment can be a file.")
        if len({own.file for name, own in self.environment.items() if name not in self.fixed}) > 1:
            raise ValueError("[environment] is either all distributions or all from one file.")
        return self


def _explain(problem: Any) -> str:
    section, *keys = map(str, problem["loc"] or [""])
    place = " ".join([f"[{section}]"] * bool(section) + keys)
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
    try:
        return Spec.model_validate(tomllib.loads(read_text(path, MAX_STUDY_BYTES)))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and decimals a point."
        ) from error
    except ValidationError as error:
        lines = (f"{path}: {_explain(problem)}" for problem in error.errors()[:8])
        raise ValueError("\n".join(lines)) from error

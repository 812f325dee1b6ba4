"""The sections of a study file, and the variables in them."""

import math
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from jaxcalib._util.limits import MAX_OUTPUTS, MAX_RUNS, MAX_SEARCHED_POINTS
from jaxcalib._util.text import suggestion
from jaxcalib.tables.numerals import is_number, parse
from jaxcalib.tables.text_files import is_workbook

# A normal prior's values are expected within this many sds of its centre.
_REACH = 6

Positive = Annotated[float, Field(gt=0)]
_Listed = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Texts = Annotated[list[str], _Listed]
_AsText = BeforeValidator(lambda given: str(given) if type(given) in (int, float) else given)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


_Word = BeforeValidator(lambda given: _letters(given) if isinstance(given, str) else given)


class Section(BaseModel):
    """A table of the study file, which refuses a key that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                homes = [name for name, table in _SECTIONS.items() if key in table.model_fields]
                places = " or ".join(f"[{name}]" for name in homes)
                mend = f"it belongs in {places}." if homes else suggestion(key, cls.model_fields)
                raise ValueError(f"{key!r} is not a key here; {mend}")
        return given


def _code(given: Any) -> Any:
    """A code in quotes, such as "-9999", is the number; NaN is missing in any case."""
    if isinstance(given, str) and is_number(given):
        return parse(given, ".")
    return str(given) if isinstance(given, float) and not math.isfinite(given) else given


class TableOptions(Section):
    """What a user may say about the tables that a section names."""

    sheet: Annotated[list[Annotated[str, _AsText]], _Listed] | None = None
    missing: Annotated[list[Annotated[float | str, BeforeValidator(_code)]], _Listed] | None = None
    not_missing: Annotated[list[float], _Listed] | None = None
    decimal: Literal[".", ","] | None = None

    def places(self, files: list[str]) -> list[tuple[str, str | None]]:
        """Each table's file and sheet. One sheet goes with every workbook, and vice versa."""
        books, sheets = list(filter(is_workbook, files)), self.sheet or []
        if not sheets or not files:
            return [(file, None) for file in files]
        if not books or (1 not in (len(books), len(sheets)) and len(books) != len(sheets)):
            raise ValueError(
                f"sheet names {len(sheets)} sheet(s) for {len(books)} workbook(s) among "
                f"{', '.join(files)}. Name one for each workbook, or delete the key."
            )
        places: list[tuple[str, str | None]] = []
        following = cycle(sheets)
        for file in files:
            count = len(sheets) if len(books) == 1 else 1
            chosen = islice(following, count) if is_workbook(file) else [None]
            places += [(file, sheet) for sheet in chosen]
        return places


_NEEDS = {
    "uniform": {"low", "high"},
    "loguniform": {"low", "high"},
    "normal": {"mean", "sd"},
    "lognormal": {"median", "sigma"},
}


class Variable(TableOptions):
    """A fixed `value`, a distribution, or the column of its name in a `file` of samples."""

    prior: Annotated[Literal["uniform", "loguniform", "normal", "lognormal"], _Word] = "uniform"
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    sd: Positive | None = None
    median: Positive | None = None
    sigma: Positive | None = None
    value: Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)] | float | None = None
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
        if self.file:
            given -= set(TableOptions.model_fields)
        if given not in ({"value"}, {"file"}) and not needs <= given <= needs | ends:
            raise ValueError(f"a {self.prior} prior takes {' and '.join(sorted(needs))}.")
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError(
                f"the low end, {self.low:g}, must be below the high end, {self.high:g}."
            )
        if self.prior == "loguniform" and self.low is not None and self.low <= 0:
            raise ValueError("a loguniform range must lie above 0.")
        return self

    @property
    def range(self) -> tuple[float, float]:
        """The values that it is expected to lie between, unless it is a file."""
        if self.value is not None:
            return self.value, self.value
        low, high = -math.inf, math.inf
        if self.mean is not None and self.sd:
            low, high = self.mean - _REACH * self.sd, self.mean + _REACH * self.sd
        elif self.median and self.sigma:
            low = self.median * math.exp(-_REACH * self.sigma)
            high = self.median * self.median / low if low else math.inf
        return low if self.low is None else self.low, high if self.high is None else self.high


class SimulatorSection(Section):
    """How to make one run."""

    command: list[Annotated[str, _AsText]] | None = Field(default=None, min_length=1)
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


class RunsSection(TableOptions):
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


COUNTS = "poisson", "negative_binomial", "binomial"
ERRORS = (
    *("normal", "relative", "lognormal", "student"),
    *COUNTS,
    *("autocorrelated", "autocorrelated_relative", "autocorrelated_log"),
)


def _errors(given: Any) -> Any:
    """The names as in `ERRORS`, whatever their case and punctuation; `StudentT` is `student`."""
    if isinstance(given, dict):
        return {output: _errors(str(name)) for output, name in given.items()}
    spelt = {_letters(name): name for name in ERRORS} | {"studentt": "student"}
    if (word := _letters(str(given))) not in spelt:
        raise ValueError(f"{given!r} is not known; {suggestion(str(given), ERRORS)}")
    return spelt[word]


class FieldSection(TableOptions):
    """The measurements of the real thing."""

    file: Texts = []
    noise_sd: Annotated[Any, BeforeValidator(_noise)] = None
    errors: Annotated[Any, BeforeValidator(_errors)] = None
    trials: int | None = Field(default=None, ge=1)
    along: str | None = None
    below: float | dict[str, float] | None = None
    above: float | dict[str, float] | None = None
    discrepancy: bool = False
    output_coordinates: list[float] | None = None


class DesignSection(TableOptions):
    """The measurements to plan."""

    points: int = Field(default=10, ge=1, le=MAX_SEARCHED_POINTS)
    criterion: Annotated[Literal["kl", "sov", "fisher", "maximin"], _Word] = "kl"
    min_distance: Positive | None = None
    candidates: str | None = None


_Objective = Literal[
    "relativeregret", "additiveregret", "mean", "variance", "worstcase", "mostprobable"
]


class RobustSection(Section):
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


_SECTIONS: dict[str, type[Section]] = {
    "simulator": SimulatorSection,
    "runs": RunsSection,
    "field": FieldSection,
    "design": DesignSection,
    "robust": RobustSection,
}

"""The section `[simulator]`: how to make one run, and where it leaves its results."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jaxcalib._util.limits import MAX_OUTPUTS
from jaxcalib.study.keys import AsText, Codes, DateOrder, Listed, Positive, Section


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} must lie inside the run's own folder.")
    return name


def filled_name(template: str) -> str:
    """The file that a template becomes: `deck.inp` for `deck.inp.tpl`, and else itself."""
    return os.path.normpath(re.sub(r"\.(template|tmpl|tpl)$", "", template))


def _with_targets(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return (
        {str(name): filled_name(str(name)) for name in names} if isinstance(names, list) else given
    )


def _with_places(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list):
        return given
    if len(set(map(str, names))) < len(names):
        raise ValueError("a name is used twice; change it.")
    return {str(name): {} for name in names}


RunFile = Annotated[str, AfterValidator(_inside)]


class OutputPlace(Section):
    """Where an output stands, if not after its own name. The keys are those of `Marker`."""

    after: str | None = Field(default=None, min_length=1)
    number: int = Field(default=1, ge=1)
    lines: int = Field(default=0, ge=0)
    pattern: str | None = None
    file: RunFile | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.model_fields_set and bool(self.after) == bool(self.pattern):
            raise ValueError('give one of after = "the text before it" and pattern.')
        try:
            groups = re.compile(self.pattern or "()").groups
        except re.PatternError as error:
            raise ValueError(f"the pattern is no regular expression: {error}.") from None
        if groups != 1 or (self.pattern and self.model_fields_set & {"number", "lines"}):
            raise ValueError("a pattern has one group, around the value, and no number or lines.")
        return self


class SeriesEntry(Section):
    """A table of series. The keys are those of `SeriesSource`."""

    file: RunFile | None = None
    axis: str = Field(min_length=1)
    date_order: DateOrder | None = None
    missing: Codes | None = None


class SimulatorSection(Section):
    """How to make one run. `templates` and `instructions` give each such file's counterpart."""

    command: list[Annotated[str, AsText]] | None = Field(default=None, min_length=1)
    python: str | None = Field(default=None, pattern=r"^.+:[\w.]+$")
    dakota: bool | Literal["aprepro"] = False
    folder: str | None = None
    template: str | None = None
    templates: Annotated[dict[str, RunFile], BeforeValidator(_with_targets)] = {}
    outputs: Annotated[dict[str, OutputPlace], BeforeValidator(_with_places)] = Field(
        default={}, max_length=MAX_OUTPUTS
    )
    output_file: RunFile | None = None
    instructions: dict[str, RunFile] = {}
    series: Annotated[list[SeriesEntry], Listed] = []
    jacobian: bool = False
    depends_on: Annotated[list[str], Listed] = []
    timeout: Positive | None = None
    retries: int = Field(default=0, ge=0, le=100)
    workers: int | None = Field(default=None, ge=1, le=1000)
    dask: str | None = None
    prune: bool = False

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
        if self.runnable and not (self.outputs or self.series or self.instructions):
            raise ValueError(
                'name what a run returns, as in outputs = ["diameter"], or say where its series '
                'are, as in series = { file = "heads.csv", axis = "time" }; a function that '
                "returns them needs no file."
            )
        if (self.series or self.instructions) and not self.runnable:
            raise ValueError("series and instructions need a command or python to make the runs.")
        if self.jacobian and (self.dakota or not self.runnable):
            raise ValueError("jacobian needs a command or python to make the runs, and no dakota.")
        if self.dakota and (not self.command or self.template):
            raise ValueError("dakota needs the driver as its command, and no template.")
        if len({entry.file for entry in self.series}) < len(self.series):
            raise ValueError("each entry of series needs a file of its own.")
        return self

    @property
    def runnable(self) -> bool:
        """Whether jaxcalib can start runs itself."""
        return bool(self.command or self.python)

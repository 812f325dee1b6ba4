"""A study's simulator: the job of each run, and whether the simulator has changed."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from jaxcalib.simulators.jobs import Job
from jaxcalib.simulators.locks import read_record
from jaxcalib.simulators.sources import companions, is_code, module_files, reached, words_in
from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED
from jaxcalib.study.slots import Slots
from jaxcalib.study.spec import PATH_NAMES, Spec
from jaxcalib.tables.text_files import check_size

_MOST_TEMPLATE_BYTES = 50 * 2**20
# A run's copies of the data files in its command lie in this folder of its own.
_COPIED = "copied"
# In a definition, these begin the keys of a file that the study names, and of one that it reaches.
NAMED, REACHED = "file ", "uses "
# This many of the latest good runs show whether a file is one that runs write.
_WITNESSES = 20


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def contents(path: Path) -> str:
    """A digest of a file, or of the files in a folder."""
    if path.is_dir():
        files = (file for file in path.rglob("[!.]*") if file.is_file() and file.suffix != ".pyc")
        return digest({str(file.relative_to(path)): contents(file) for file in files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Program:
    """The simulator of the study whose file is at `path`, and whose runs go in `results`."""

    spec: Spec
    path: Path
    results: Path

    @property
    def home(self) -> Path:
        """The study's folder."""
        return self.path.parent

    @property
    def _arguments(self) -> list[str]:
        return self.spec.simulator.command or []

    @property
    def _input_file(self) -> str:
        template = self.spec.simulator.template
        return (
            re.sub(r"\.(template|tmpl|tpl)$", "", Path(template).name) if template else "input.json"
        )

    @property
    def _output_file(self) -> str:
        return os.path.normpath(self.spec.simulator.output_file or "output.json")

    def is_run_file(self, name: str) -> bool:
        """Whether the name means a file of the run's own folder, whatever lies beside the study."""
        names = {"input.json", "output.json", self._input_file, self._output_file, LOG, ERRORS}
        return os.path.normpath(name) in names

    def _study_file(self, argument: str) -> Path | None:
        """The file beside the study that an argument names."""
        path = Path(os.path.normpath(self.home / argument.replace("{study}", str(self.home))))
        named = os.path.isfile(path) or (argument.startswith(("./", "../")) and os.path.isdir(path))  # noqa: PTH112, PTH113
        return path if named and not self.is_run_file(argument) else None

    def is_input(self, name: str) -> bool:
        """Whether a file is certainly one that runs only read."""
        section = self.spec.simulator
        declared = [*section.depends_on, *self._arguments[:1], section.template or ""]
        path = self._study_file(name) or self.home / name
        return any(path == self._study_file(other) for other in declared) or is_code(path)

    def _is_copied(self, name: str) -> bool:
        """Whether each run gets a copy of its own, since it may write to the file."""
        inside = not name.startswith(("/", "../")) and "{study}" not in name
        path = self._study_file(name)
        return bool(inside and path and path.is_file() and not self.is_input(name))

    @cached_property
    def _copies(self) -> dict[str, Path]:
        """The data files in the command, those that they include, and those that share a stem."""
        named = [
            Path(os.path.normpath(self.home / a)) for a in self._arguments if self._is_copied(a)
        ]
        paths = reached(named, set(), self.home, self.results)
        paths |= {file for path in named for file in companions(path)}
        inside = (path for path in paths if path.is_relative_to(self.home))
        return {f"{_COPIED}/{path.relative_to(self.home)}": path for path in inside}

    @cached_property
    def _template(self) -> str:
        if not self.spec.simulator.template:
            return ""
        check_size(path := self.home / self.spec.simulator.template, _MOST_TEMPLATE_BYTES)
        return path.read_bytes().decode("utf-8", "surrogateescape")

    @cached_property
    def _slots(self) -> Slots:
        return Slots(self.spec, "\n".join([*self._arguments, self._template]))

    @property
    def _reads_json(self) -> bool:
        """Whether the program is given every digit of its inputs, whatever its slots say."""
        named = "input" in self._slots.formats and not self.spec.simulator.template
        return named or "input.json" in self._slots.text

    def as_given(self, name: str, value: float) -> float:
        """An input's value as the program reads it, unless a slot rounds it out of its range."""
        variable = self.spec.inputs[name]
        read = value if self._reads_json else self._slots.rounded(name, value)
        below = variable.low is not None and read < variable.low
        return value if below or (variable.high is not None and read > variable.high) else read

    def _command(self, folder: Path, values: Mapping[str, Any]) -> list[str]:
        spec = self.spec
        if spec.simulator.python:
            roles = {"x": spec.controls, "theta": spec.parameters, "u": spec.environment}
            names = json.dumps({role: list(inputs) for role, inputs in roles.items()})
            return [str(self.home), self._target, names]
        files = {word: str(folder / place) for word, place in self._places.items()}
        return [files.get(word) or self._slots.fill(word, values) for word in self._arguments]

    @cached_property
    def _places(self) -> dict[str, Path]:
        """Where a run finds the files beside the study that arguments name, from its own folder."""
        files = {word: path for word in self._arguments if (path := self._study_file(word))}
        return {a: Path(_COPIED, a) if self._is_copied(a) else path for a, path in files.items()}

    @property
    def _target(self) -> str:
        module, _, function = (self.spec.simulator.python or "").rpartition(":")
        return f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{function}"

    def check(self) -> None:
        """Refuse a program that is not there, or a mistake in its slots, before any run is made."""
        section = self.spec.simulator
        self._slots.check()
        if not self._reads_json:
            self._slots.check_precision()
        if taken := {self._input_file, self._output_file} & {JOB, STARTED, OUTCOME}:
            raise ValueError(
                f"[simulator]: jaxcalib keeps its own {taken.pop()}; use another name."
            )
        # A cluster's workers may have programs that this machine lacks.
        if section.command and not section.dask:
            values = dict.fromkeys([*self.spec.inputs, *PATH_NAMES], 0) | {"study": self.home}
            if not shutil.which(program := self._command(self.home, values)[0]):
                raise ValueError(
                    f"[simulator] command: {program!r} is not a program that can be run. "
                    "Check its path, and that it is executable."
                )

    @cached_property
    def _files(self) -> dict[str, Path]:
        """The files that the simulator depends on, by their keys in its definition."""
        section, module = self.spec.simulator, self._target.partition(":")[0]
        modules = module_files(module) if module else []
        # Programs elsewhere, such as an interpreter, are upgraded without changing the results.
        paths = {
            name: path
            for name in [*self._arguments, *modules[-2:]]
            if (path := self._study_file(name)) and path.is_file()
            if not Path(name).is_absolute() or path.is_relative_to(self.home)
        }
        for name in filter(None, [*section.depends_on, section.template]):
            paths[name] = path = Path(os.path.normpath(self.home / name))
            if not path.is_dir():
                check_size(path, 2**40)
        files = {path for path in paths.values() if path.is_file()}
        words = words_in(" ".join(self._arguments), shell=True) | set(modules)
        others = reached(files, words, self.home, self.results) - files - {self.path}
        names = {os.path.relpath(path, self.home): path for path in sorted(others)}
        return {NAMED + name: path for name, path in paths.items()} | {
            REACHED + name: path for name, path in names.items() if not self.is_run_file(name)
        }

    @cached_property
    def definition(self) -> dict[str, Any]:
        """All that decides what a run returns, as far as the study shows it."""
        section = self.spec.simulator
        keys = section.model_dump(include={"command", "python", "output_file"})
        files = {key: contents(path) for key, path in self._files.items()}
        order = list(self.spec.inputs) if section.python else sorted(self.spec.inputs)
        return keys | files | {"inputs": order, "outputs": section.outputs}

    @cached_property
    def _watched(self) -> dict[str, str]:
        """Where a run finds each file that it may turn out to write."""
        places = {NAMED + word: word.replace("{study}", str(self.home)) for word in self._arguments}
        places |= {key: str(path) for key, path in self._files.items()}
        places |= {REACHED + name.partition("/")[2]: name for name in self._copies}
        places |= {NAMED + word: str(place) for word, place in self._places.items()}
        return {key: at for key, at in places.items() if not self.is_input(key.partition(" ")[2])}

    def _is_written_by_runs(self, key: str) -> bool:
        """Whether each good run wrote the file. A user's edit shows the same time in all."""
        outcomes = map(read_record, sorted(self.results.glob(f"runs/*/{OUTCOME}"), reverse=True))
        written = (each.get("wrote", {}) for each in outcomes if each.get("status") == "done")
        times = list(islice((files[key] for files in written if key in files), _WITNESSES))
        return bool(times) and None not in times and len(set(times)) >= min(len(times), 2)

    def _change_matters(self, key: str, in_both: bool) -> bool:
        if not key.startswith((NAMED, REACHED)):
            return True
        # A file that is newly reached cannot be compared. Whatever now names it has changed itself.
        if key.startswith(REACHED) and not in_both:
            return False
        name = key.partition(" ")[2]
        return self.is_input(name) or not (self.is_run_file(name) or self._is_written_by_runs(key))

    def changes_since(self, old: Mapping[str, Any]) -> list[str]:
        """The differences from an `old` definition that may change the results."""
        new = self.definition
        differing = sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
        changes = [key for key in differing if self._change_matters(key, key in old and key in new)]
        return [key.replace(REACHED, NAMED, 1) for key in changes]

    def reached_files(self, with_data: bool) -> dict[str, Any]:
        """The definition's entries for files that the study does not name.

        Data that appears after the first runs may be their output, so it can be left out.
        """
        return {
            key: value
            for key, value in self.definition.items()
            if key.startswith(REACHED) and (with_data or self.is_input(key.removeprefix(REACHED)))
        }

    def job(self, number: int, inputs: Mapping[str, float], origin: Mapping[str, Any]) -> Job:
        """The job of one run. Its folder's name ties it to its inputs and to the `origin`."""
        section = self.spec.simulator
        folder = self.results / "runs" / f"{number:05}-{digest([inputs, origin])[:8]}"
        paths = {"input": folder / self._input_file, "output": folder / self._output_file}
        values = {**inputs, **paths, "study": self.home}
        files = {"input.json": json.dumps(inputs)}
        if section.template:
            files[self._input_file] = self._slots.fill(self._template, values)
        return Job(
            folder,
            command=self._command(folder, values),
            function=bool(section.python),
            files=files,
            copies=self._copies,
            watched=self._watched,
            inputs=list(inputs),
            outputs=section.outputs,
            output_file=self._output_file,
            required=bool(section.output_file or section.python)
            or "{output" in " ".join(self._arguments),
            timeout=section.timeout,
            retries=section.retries,
            stop=self.results / "stop",
        )

"""A study's simulator: the command, the files and the results of each run."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxcalib.simulators import dakota
from jaxcalib.simulators.call_function import derivative
from jaxcalib.simulators.instructions import Instructions
from jaxcalib.simulators.jobs import Job
from jaxcalib.simulators.markers import Marker
from jaxcalib.simulators.results import ResultFiles
from jaxcalib.simulators.sources import companions, is_code, reached
from jaxcalib.simulators.supervisor import ERRORS, JOB, LOG, OUTCOME, STARTED
from jaxcalib.study.digests import digest
from jaxcalib.study.model_folder import ModelFolder
from jaxcalib.study.simulator_section import filled_name
from jaxcalib.study.slots import Slots
from jaxcalib.study.spec import PATH_NAMES, Spec
from jaxcalib.tables.series import SeriesSource
from jaxcalib.tables.text_files import check_size, read_text

_MOST_TEMPLATE_BYTES = 50 * 2**20
# A run's copies of the data files in its command lie in this folder of its own.
COPIED = "copied"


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

    @cached_property
    def model(self) -> ModelFolder | None:
        """The folder that each run gets a copy of, if there is one."""
        if (folder := self.spec.simulator.folder) is None:
            return None
        root, stale = Path(os.path.normpath(self.home / folder)), self.result_files.files
        filled = {target for name, target in self._targets.items() if name != target}
        return ModelFolder(root, {self.path, self.results}, stale | filled)

    @cached_property
    def arguments(self) -> list[str]:
        """The command. As Dakota does, it gives a driver its two files."""
        words = self.spec.simulator.command or []
        appended = self.spec.simulator.dakota and "{input" not in " ".join(words)
        return [*words, "{input}", "{output}"] if appended else words

    @property
    def target(self) -> str:
        """The Python function, as `module:function`."""
        module, _, function = (self.spec.simulator.python or "").rpartition(":")
        return f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{function}"

    @cached_property
    def sources(self) -> dict[str, str]:
        """The path of each template and instruction file from the study's folder."""
        section = self.spec.simulator
        names = [*section.templates, *section.instructions]
        paths = {name: os.path.normpath(Path(section.folder or "", name)) for name in names}
        return paths | ({section.template: section.template} if section.template else {})

    @cached_property
    def _targets(self) -> dict[str, str]:
        """The file of a run's folder that each template becomes."""
        section = self.spec.simulator
        targets = {name: os.path.normpath(target) for name, target in section.templates.items()}
        return targets | ({section.template: self._input_file} if section.template else {})

    @property
    def _input_file(self) -> str:
        if self.spec.simulator.dakota:
            return dakota.PARAMETERS
        return filled_name(Path(self.spec.simulator.template or "input.json").name)

    @property
    def _output_file(self) -> str:
        section = self.spec.simulator
        usual = dakota.RESULTS if section.dakota else "output.json"
        return os.path.normpath(section.output_file or usual)

    @cached_property
    def result_files(self) -> ResultFiles:
        """Where a run leaves its results."""
        section = self.spec.simulator
        places = {n: p.model_dump() for n, p in section.outputs.items() if p.model_fields_set}
        texts = {
            name: read_text(self.home / self.sources[name], _MOST_TEMPLATE_BYTES)
            for name in section.instructions
        }
        plain = [name for name in section.outputs if name not in places]
        entries = (
            derivative(name, each)
            for name in plain
            if not self.spec.is_derivative(name)
            for each in self.spec.differentiated
        )
        return ResultFiles(
            inputs=list(self.spec.variables),
            outputs=plain + [name for name in entries if name not in section.outputs],
            output_file=self._output_file,
            required=bool(section.output_file or section.python)
            or "{output" in " ".join(self.arguments),
            function=bool(section.python),
            dakota=bool(section.dakota),
            markers={name: Marker(**place) for name, place in places.items()},
            instructions=[
                Instructions.parse(texts[n], n, f) for n, f in section.instructions.items()
            ],
            series=[SeriesSource(**entry.model_dump()) for entry in section.series],
        )

    @cached_property
    def outputs(self) -> list[str]:
        """The names of the single values that a run gives."""
        read = (name for each in self.result_files.instructions for name in each.names)
        names = [*self.spec.simulator.outputs, *read]
        counts = Counter([*names, *self.spec.variables, "run"])
        if repeated := [name for name in names if counts[name] > 1]:
            raise ValueError(f"[simulator] instructions: the name {repeated[0]!r} is used twice.")
        return [name for name in names if not self.spec.is_derivative(name)]

    def is_run_file(self, name: str) -> bool:
        """Whether the name means a file of the run's own folder, whatever lies beside the study."""
        names = {"input.json", "output.json", self._input_file, LOG, ERRORS}
        names |= {*self._targets.values(), *map(os.path.normpath, self.result_files.files)}
        name = os.path.normpath(name)
        return name in names or bool(self.model and name in self.model.entries)

    def study_file(self, argument: str) -> Path | None:
        """The file beside the study that an argument names."""
        path = Path(os.path.normpath(self.home / argument.replace("{study}", str(self.home))))
        named = os.path.isfile(path) or (argument.startswith(("./", "../")) and os.path.isdir(path))  # noqa: PTH112, PTH113
        return path if named and not self.is_run_file(argument) else None

    def is_input(self, name: str) -> bool:
        """Whether a file is certainly one that runs only read."""
        declared = [*self.spec.simulator.depends_on, *self.arguments[:1]]
        path = self.study_file(name) or self.home / name
        is_declared = any(path == self.study_file(other) for other in declared)
        return is_declared or name in self.sources.values() or is_code(path)

    def _is_copied(self, name: str) -> bool:
        """Whether each run gets a copy of its own, since it may write to the file."""
        inside = not name.startswith(("/", "../")) and "{study}" not in name
        path = self.study_file(name)
        return bool(inside and path and path.is_file() and not self.is_input(name))

    @cached_property
    def copies(self) -> dict[str, Path]:
        """The model's folder; and the command's data files, with their includes and namesakes."""
        named = [
            Path(os.path.normpath(self.home / a)) for a in self.arguments if self._is_copied(a)
        ]
        paths = reached(named, set(), self.home, self.results)
        paths |= {file for path in named for file in companions(path)}
        inside = (path for path in paths if path.is_relative_to(self.home))
        copies = {f"{COPIED}/{path.relative_to(self.home)}": path for path in inside}
        model = self.model.entries if self.model else {}
        return copies | {n: path for n, path in model.items() if n not in self._targets.values()}

    @cached_property
    def places(self) -> dict[str, Path]:
        """Where a run finds the files beside the study that arguments name, from its own folder."""
        files = {word: path for word in self.arguments if (path := self.study_file(word))}
        return {a: Path(COPIED, a) if self._is_copied(a) else path for a, path in files.items()}

    @cached_property
    def _slots(self) -> Slots:
        texts = {}
        for name in self._targets:
            check_size(path := self.home / self.sources[name], _MOST_TEMPLATE_BYTES)
            texts[name] = path.read_bytes().decode("utf-8", "surrogateescape")
        return Slots(self.spec, self.arguments, texts)

    @cached_property
    def _writes_json(self) -> bool:
        """Whether a run gets an `input.json`; it does not if the model has one of its own."""
        return "input.json" not in [*self.copies, *self._targets.values()]

    @cached_property
    def _reads_all_inputs(self) -> bool:
        """Whether the program is given every digit of its inputs, whatever its slots say."""
        section = self.spec.simulator
        named = "input" in self._slots.formats and not section.template
        mentioned = "input.json" in self._slots.text or (
            self.model and self.model.mentions("input.json")
        )
        return bool(named or (mentioned and self._writes_json))

    def as_given(self, name: str, value: float) -> float:
        """An input's value as the program reads it, unless a slot rounds it out of its range."""
        variable = self.spec.inputs[name]
        if variable.discrete:
            return float(round(value))
        read = value if self._reads_all_inputs else self._slots.rounded(name, value)
        below = variable.low is not None and read < variable.low
        return value if below or (variable.high is not None and read > variable.high) else read

    def _command(self, folder: Path, values: Mapping[str, Any]) -> list[str]:
        spec = self.spec
        if spec.simulator.python:
            theta = spec.gathered(spec.parameters)
            roles = {"x": spec.controls, "theta": theta, "u": spec.environment}
            call = {
                "folders": [str(folder), str(self.home)] if self.model else [str(self.home)],
                "target": self.target,
                "inputs": spec.gathered({n: v for n, v in values.items() if n not in PATH_NAMES}),
                "roles": {role: list(inputs) for role, inputs in roles.items()},
                "levels": spec.levels,
                "series": any(not entry.file for entry in spec.simulator.series),
            }
            if spec.simulator.jacobian:
                call["jacobian"] = {"outputs": self.outputs, "parameters": list(spec.parameters)}
            return [json.dumps(call)]
        files = {word: str(folder / place) for word, place in self.places.items()}
        if self.model and (first := os.path.normpath(self.arguments[0])) in self.model.entries:
            files[self.arguments[0]] = str(folder / first)
        return [files.get(word) or self._slots.fill(word, values) for word in self.arguments]

    def check(self) -> None:
        """Refuse a program that is not there, or a mistake in its slots, before any run is made."""
        section, spec = self.spec.simulator, self.spec
        self._slots.check()
        if not self._reads_all_inputs:
            self._slots.check_precision()
            used = {v.tied or name for name, v in spec.variables.items() if self._slots.has(name)}
            unused = [name for name in spec.inputs if name not in {*used, *spec.fixed}]
            if section.templates and unused and not section.python:
                raise ValueError(
                    f"[simulator]: {unused[0]!r} has no slot in the command or in a template, so "
                    f"the simulator would not get it. Write {{{unused[0]}}} where its value goes, "
                    "and list that file in templates."
                )
        own = {self._input_file, self._output_file, *self._targets.values()}
        if taken := own & {JOB, STARTED, OUTCOME}:
            raise ValueError(
                f"[simulator]: jaxcalib keeps its own {taken.pop()}; use another name."
            )
        # A cluster's workers may have programs that this machine lacks.
        if section.command and not section.dask:
            values: dict[str, Any] = dict.fromkeys([*spec.variables, *PATH_NAMES], 0)
            values |= {"study": self.home} | {
                name: levels[0] for name, levels in spec.levels.items()
            }
            program = self._command(self.model.root if self.model else self.home, values)[0]
            if not shutil.which(program):
                raise ValueError(
                    f"[simulator] command: {program!r} is not a program that can be run. "
                    "Check its path, and that it is executable."
                )

    def _values(self, inputs: Mapping[str, float], folder: Path) -> dict[str, Any]:
        paths = {"input": folder / self._input_file, "output": folder / self._output_file}
        return self.spec.received(inputs) | paths | {"study": self.home}

    def input_files(self, inputs: Mapping[str, float], folder: Path, number: int) -> dict[str, str]:
        """The text of each file that is written for the run with this `number`, in its `folder`."""
        received, values = self.spec.received(inputs), self._values(inputs, folder)
        files = (
            {"input.json": json.dumps(self.spec.gathered(received))} if self._writes_json else {}
        )
        if style := self.spec.simulator.dakota:
            names = self.result_files.outputs
            text = dakota.parameters_file(received, names, number, aprepro=style == "aprepro")
            files[self._input_file] = text
        return files | {at: self._slots.filled(name, values) for name, at in self._targets.items()}

    def folder_of(self, number: int, inputs: Mapping[str, float], origin: Any) -> Path:
        """A run's folder, whose name ties it to its inputs and to the simulator's `origin`."""
        return (
            self.results / "runs" / f"{number:05}-{digest([self.spec.named(inputs), origin])[:8]}"
        )

    def job(
        self, number: int, inputs: Mapping[str, float], origin: Any, watched: dict[str, str]
    ) -> Job:
        """The job of one run."""
        section, folder = self.spec.simulator, self.folder_of(number, inputs, origin)
        scripts = (n for n in self._targets if os.access(self.home / self.sources[n], os.X_OK))
        return Job(
            folder,
            command=self._command(folder, self._values(inputs, folder)),
            inputs=self.spec.named(inputs),
            files=self.input_files(inputs, folder, number),
            executable=[self._targets[name] for name in scripts],
            copies=self.copies,
            watched=watched,
            results=self.result_files,
            timeout=section.timeout,
            retries=section.retries,
            stop=self.results / "stop",
        )

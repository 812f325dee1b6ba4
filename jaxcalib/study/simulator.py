"""Turn a study's simulator and one run's inputs into a job, and tell when the simulator changes."""

import difflib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from jaxcalib.simulators.jobs import Job
from jaxcalib.study.spec import PATH_NAMES, Spec
from jaxcalib.tables.text_files import check_size

_MOST_TEMPLATE_BYTES = 50 * 2**20


def digest(value: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Program:
    """The simulator of the study whose file lies in `home`."""

    spec: Spec
    home: Path

    @cached_property
    def _slots(self) -> re.Pattern[str]:
        names = "|".join(map(re.escape, [*self.spec.inputs, *PATH_NAMES]))
        return re.compile(rf"(?<!\$)\{{({names})(?::([+ ]?\d*(?:\.\d+)?[eEfg]))?\}}")

    def _fill(self, text: str, values: Mapping[str, Any]) -> str:
        """`text` with `{name}` or `{name:10.4e}` filled in. Other braces are the program's own."""
        return self._slots.sub(lambda slot: format(values[slot[1]], slot[2] or ""), text)

    def _own_file(self, argument: str) -> Path | None:
        """The file beside the study that an argument names."""
        path = Path(os.path.normpath(self.home / argument.replace("{study}", str(self.home))))
        named = os.path.isfile(path) or (argument.startswith(("./", "../")) and os.path.isdir(path))  # noqa: PTH112, PTH113
        return path if named and argument not in self._run_files else None

    @property
    def _run_files(self) -> set[str | None]:
        """The names that mean a file of the run's own folder."""
        return {"input.json", "output.json", self._input_file, self.spec.simulator.output_file}

    @property
    def _input_file(self) -> str:
        template = self.spec.simulator.template
        return (
            re.sub(r"\.(template|tmpl|tpl)$", "", Path(template).name) if template else "input.json"
        )

    @cached_property
    def _template(self) -> str:
        if not self.spec.simulator.template:
            return ""
        check_size(path := self.home / self.spec.simulator.template, _MOST_TEMPLATE_BYTES)
        return path.read_bytes().decode("utf-8", "surrogateescape")

    @cached_property
    def _command(self) -> list[str]:
        spec = self.spec
        if spec.simulator.python:
            roles = {"x": spec.controls, "theta": spec.parameters, "u": spec.environment}
            script = str(resources.files("jaxcalib.simulators") / "call_function.py")
            names = json.dumps({role: list(own) for role, own in roles.items()})
            return [sys.executable, "-P", script, str(self.home), self._target, names]
        return [str(self._own_file(part) or part) for part in spec.simulator.command or []]

    @property
    def _target(self) -> str:
        module, _, function = (self.spec.simulator.python or "").rpartition(":")
        return f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{function}"

    def check(self) -> None:
        """Refuse a program that is not there, or a mistyped `{name}`, before any run is made."""
        if not shutil.which(
            self._fill(self._command[0], dict.fromkeys(self.spec.inputs, 0) | {"study": self.home})
        ):
            raise ValueError(
                f"[simulator] command: {self._command[0]!r} is not a program that can be run. "
                "Check its path, and that it is executable."
            )
        known = {name.lower(): name for name in [*self.spec.inputs, *PATH_NAMES]}
        text = self._slots.sub("", " ".join([*(self.spec.simulator.command or []), self._template]))
        for word in set(re.findall(r"(?<!\$)\{(\w+)\}", text)):
            for close in difflib.get_close_matches(word.lower(), known, 1, 0.75):
                raise ValueError(f"[simulator] has {{{word}}}; did you mean {{{known[close]}}}?")

    @cached_property
    def definition(self) -> dict[str, Any]:
        """All that decides what a run returns, as far as the study shows it."""
        own = self.spec.simulator
        module = self._target.partition(":")[0].replace(".", "/")
        named = [*(own.command or []), f"{module}.py", f"{module}/__init__.py"]
        # Programs elsewhere, such as an interpreter, are upgraded without changing the results.
        paths = {
            name: path
            for name in named
            if (path := self._own_file(name)) and not Path(name).is_absolute()
        }
        paths |= {name: self.home / name for name in [*own.depends_on, own.template] if name}
        for name in own.depends_on:
            check_size(paths[name], 2**40)
        inside = {name: Path(name) for name in named if Path(name).is_relative_to(self.home)}
        files = {f"file {n}": _contents(p) for n, p in (paths | inside).items() if p.is_file()}
        keys = own.model_dump(include={"command", "python", "output_file"})
        order = list(self.spec.inputs) if own.python else sorted(self.spec.inputs)
        return keys | files | {"inputs": order, "outputs": own.outputs}

    def job(self, results: Path, number: int, inputs: Mapping[str, float]) -> Job:
        """The job of one run. Its folder's name ties it to these inputs and this simulator."""
        own = self.spec.simulator
        folder = results / "runs" / f"{number:05}-{digest([inputs, self.definition])[:8]}"
        output_file = own.output_file or "output.json"
        paths = {"input": folder / self._input_file, "output": folder / output_file}
        values = {**inputs, **paths, "study": self.home}
        files = {"input.json": json.dumps(inputs)}
        files |= {self._input_file: self._fill(self._template, values)} if own.template else {}
        command = self._command if own.python else [self._fill(a, values) for a in self._command]
        required = bool(own.output_file) or any(
            "{output}" in part for part in own.command or ["{output}"]
        )
        limits = own.timeout, own.retries, results / "stop"
        return Job(folder, command, files, own.outputs, output_file, required, *limits)

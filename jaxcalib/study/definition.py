"""What decides a run's results, and so whether stored runs came from the same simulator."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from jaxcalib.simulators.locks import read_record
from jaxcalib.simulators.sources import is_product, module_files, reached, words_in
from jaxcalib.simulators.supervisor import OUTCOME
from jaxcalib.study.digests import EMPTY, contents, digest
from jaxcalib.study.program import COPIED, Program
from jaxcalib.tables.files import read_table
from jaxcalib.tables.grids import Request
from jaxcalib.tables.headings import match
from jaxcalib.tables.text_files import check_size

# These begin the keys of a file that the study names, of one that it reaches, and of one in the
# model's folder.
NAMED, REACHED, IN_MODEL = "file ", "uses ", "model "
# This many of the latest good runs show whether a file is one that runs write.
_WITNESSES = 20
# These keys are part of a definition only where they are set.
_OPTIONAL = {"dakota", "series", "templates", "instructions"}


class Definition:
    """That of a `program`, as its files were when they were first looked at."""

    def __init__(self, program: Program) -> None:
        self.program, self.spec, self.home = program, program.spec, program.home
        self.named, self.numbered = self.spec.named, self.spec.numbered

    @cached_property
    def _field_files(self) -> set[Path]:
        return {Path(os.path.normpath(self.home / name)) for name in self.spec.field.files}

    @cached_property
    def _model_files(self) -> dict[str, Path]:
        """The files of the model's folder. Measurements count only if the model may read them."""
        if not (model := self.program.model):
            return {}

        def may_be_read(path: Path) -> bool:
            if path not in self._field_files or path in self._other_files.values():
                return True
            return self._is_named_by_model(path.name)

        files = {name: path for name, path in model.entries.items() if path.is_file()}
        return {IN_MODEL + name: path for name, path in files.items() if may_be_read(path)}

    @cached_property
    def _other_files(self) -> dict[str, Path]:
        """The files that the study names, and those that these reach, by their keys."""
        program, section = self.program, self.spec.simulator
        module = program.target.partition(":")[0]
        modules = module_files(module) if module else []
        # Programs elsewhere, such as an interpreter, are upgraded without changing the results.
        paths = {
            name: path
            for name in [*program.arguments, *modules[-2:]]
            if (path := program.study_file(name)) and path.is_file()
            if not Path(name).is_absolute() or path.is_relative_to(self.home)
        }
        for name in [*section.depends_on, *program.sources.values()]:
            paths[name] = path = Path(os.path.normpath(self.home / name))
            if not path.is_dir():
                check_size(path, 2**40)
        files = {path for path in paths.values() if path.is_file()}
        words = words_in(" ".join(program.arguments), shell=True) | set(modules)
        others = reached(files, words, self.home, program.results) - files - {program.path}
        if program.model:  # Its files are compared as its own, and its outputs not at all.
            root = program.model.root
            others = {p for p in others if p in self._field_files or not p.is_relative_to(root)}
        names = {os.path.relpath(path, self.home): path for path in sorted(others)}
        return {NAMED + name: path for name, path in paths.items()} | {
            REACHED + name: path for name, path in names.items() if not program.is_run_file(name)
        }

    def _contents(self, path: Path) -> Any:
        """A digest; or one for each column, if the file holds the measurements of series too."""
        axes = [entry.axis for entry in self.spec.simulator.series]
        if not (axes and path in self._field_files) or self.spec.field.long:
            return contents(path)
        try:
            table = read_table(path, path.name, Request("field", "[field]", axes, axes[:1]))
        except ValueError:
            return contents(path)
        columns = dict(zip(table.header, map(digest, table.columns), strict=True))
        whole = len(columns) == len(table.header) and not (table.notes or table.left_out)
        return columns if whole else contents(path)

    @cached_property
    def definition(self) -> dict[str, Any]:
        """All that decides what a run returns, as far as the study shows it."""
        spec, section = self.spec, self.spec.simulator
        keys = section.model_dump(include={"command", "python", "output_file"})
        keys |= section.model_dump(include=_OPTIONAL, exclude_defaults=True)
        changed = {"scale", "offset", "tied"}
        extras = {
            "places": {n: p.model_dump() for n, p in section.outputs.items() if p.model_fields_set},
            "scales": {
                name: variable.model_dump(include=changed)
                for name, variable in spec.variables.items()
                if variable.rescaled or variable.tied
            },
            # A function that takes arrays is given each level's index.
            "levels": spec.levels if section.python else {},
        }
        paths = self._other_files | self._model_files
        files = {key: self._contents(path) for key, path in paths.items()}
        order = list(spec.inputs) if section.python or section.dakota else sorted(spec.inputs)
        names = {"inputs": order, "outputs": list(section.outputs)}
        return keys | files | names | {key: value for key, value in extras.items() if value}

    @cached_property
    def watched(self) -> dict[str, str]:
        """Where a run finds each file that it may turn out to write."""
        program, home = self.program, str(self.home)
        places = {NAMED + word: word.replace("{study}", home) for word in program.arguments}
        places |= {key: str(path) for key, path in self._other_files.items()}
        copied = (name for name in program.copies if name.startswith(f"{COPIED}/"))
        places |= {REACHED + name.partition("/")[2]: name for name in copied}
        places |= {NAMED + word: str(place) for word, place in program.places.items()}
        places = {k: at for k, at in places.items() if not program.is_input(k.partition(" ")[2])}
        products = (key for key, path in self._model_files.items() if is_product(path))
        return places | {key: key.removeprefix(IN_MODEL) for key in products}

    @cached_property
    def _good_runs(self) -> list[tuple[Path, dict[str, Any]]]:
        """The folders of the runs that finished, latest first, and the files that each wrote."""
        paths = sorted(self.program.results.glob(f"runs/*/{OUTCOME}"), reverse=True)
        outcomes = ((path.parent, read_record(path)) for path in paths)
        return [
            (at, each.get("wrote", {})) for at, each in outcomes if each.get("status") == "done"
        ]

    def _is_written_by_runs(self, key: str) -> bool:
        """Whether each good run wrote the file. A user's edit shows the same time in all."""
        times = list(
            islice((files[key] for _, files in self._good_runs if key in files), _WITNESSES)
        )
        return bool(times) and None not in times and len(set(times)) >= min(len(times), 2)

    def _is_named_by_model(self, name: str) -> bool:
        model = self.program.model
        return bool(model and model.mentions(name)) or name in " ".join(self.program.arguments)

    def _is_incidental(self, name: str, old: Any) -> bool:
        """Whether a changed file of the model's folder is no input, though it lies there."""
        latest = self._good_runs[:_WITNESSES]
        # A run by hand leaves the files that every run makes for itself.
        if old is None and latest and all((folder / name).exists() for folder, _ in latest):
            return True
        # Beside the study, people keep notes and redirect the commands' output.
        beside_study = self.program.model and self.program.model.root == self.home
        stray = old in (None, EMPTY) or is_product(Path(name))
        return bool(beside_study and stray) and not self._is_named_by_model(Path(name).name)

    def _change_matters(self, key: str, old: Any, series: Callable[[], list[str]]) -> bool:
        if not key.startswith((NAMED, REACHED, IN_MODEL)):
            return True
        name, new = key.partition(" ")[2], self.definition.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            cells = list(old | new)
            measured = {cells[i] for indices in match(cells, series()).values() for i in indices}
            return any(old.get(cell) != new.get(cell) for cell in set(cells) - measured)
        if key.startswith(IN_MODEL):
            return not (self._is_incidental(name, old) or self._is_written_by_runs(key))
        # A file that is newly reached cannot be compared. Whatever now names it has changed itself.
        if key.startswith(REACHED) and None in (old, new):
            return False
        is_output = self.program.is_run_file(name) or self._is_written_by_runs(key)
        return self.program.is_input(name) or not is_output

    def changes_since(self, old: Mapping[str, Any], series: Callable[[], list[str]]) -> list[str]:
        """The differences from an `old` definition that may change the results.

        In a file of measurements, the columns of the simulator's `series` may change.
        """
        new, folder = self.definition, self.spec.simulator.folder or ""
        differing = sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
        changes = [key for key in differing if self._change_matters(key, old.get(key), series)]
        files = (
            NAMED + os.path.normpath(f"{folder}/{key.removeprefix(IN_MODEL)}")
            if key.startswith(IN_MODEL)
            else key.replace(REACHED, NAMED, 1)
            for key in changes
        )
        return list(dict.fromkeys(files))

    def reached_files(self, with_data: bool) -> dict[str, Any]:
        """The definition's entries for files that the study does not name.

        Data that appears after the first runs may be their output, so it can be left out.
        """
        return {
            key: value
            for key, value in self.definition.items()
            if key.startswith(REACHED)
            and (with_data or self.program.is_input(key.removeprefix(REACHED)))
        }

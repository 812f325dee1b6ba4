"""Whether a simulator has changed since some runs were made with it."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from jaxcalib.simulators.locks import read_record
from jaxcalib.simulators.supervisor import OUTCOME
from jaxcalib.study.simulator import NAMED, REACHED, Program

# So many of the latest good runs show whether a file is one that runs write.
_WITNESSES = 20


def _is_written_by_runs(program: Program, key: str) -> bool:
    """Whether each good run wrote the file. A user's edit amid several runs has only one time."""
    paths = sorted(program.results.glob(f"runs/*/{OUTCOME}"), reverse=True)
    good = (own.get("wrote", {}) for own in map(read_record, paths) if own.get("status") == "done")
    times = list(islice((own[key] for own in good if key in own), _WITNESSES))
    return bool(times) and None not in times and len(set(times)) >= min(len(times), 2)


def _counts(program: Program, key: str, in_both: bool) -> bool:
    if not key.startswith((NAMED, REACHED)):
        return True
    # A file that is newly reached cannot be compared. Whatever now names it has changed itself.
    if key.startswith(REACHED) and not in_both:
        return False
    if program.is_input(name := key.partition(" ")[2]):
        return True
    return not (program.is_run_file(name) or _is_written_by_runs(program, key))


def changes_since(program: Program, old: Mapping[str, Any]) -> list[str]:
    """In what the program differs from an `old` definition, in ways that may change its results."""
    new = program.definition
    differing = sorted(key for key in {*old, *new} if old.get(key) != new.get(key))
    found = [key for key in differing if _counts(program, key, key in old and key in new)]
    return [key.replace(REACHED, NAMED, 1) for key in found]


def widened(program: Program, old: Mapping[str, Any], untried: bool) -> dict[str, Any]:
    """The `old` definition with the files that it lacks.

    Data that appeared after the first runs began may be their own work, and is left out unless the
    simulator is `untried`.
    """
    reached = {key: own for key, own in program.definition.items() if key.startswith(REACHED)}
    new = {k: own for k, own in reached.items() if untried or program.is_input(k[len(REACHED) :])}
    return new | dict(old)

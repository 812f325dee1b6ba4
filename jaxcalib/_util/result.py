"""What all results share: how they print, and how they name the fields that `jc.save` stores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxcalib._util.arrays import is_traced
from jaxcalib._util.text import columns


class Result:
    """Prints as a table of its `rows`, then its `notes`, in a terminal and in a notebook alike.

    It comes first among a result's base classes, and a dataclass takes `repr=False`.
    """

    @property
    def rows(self) -> Sequence[Sequence[str]]:
        """The table as text, header first."""
        return ()

    @property
    def notes(self) -> Sequence[str]:
        """The lines under the table."""
        return ()

    def __repr__(self) -> str:
        if is_traced(self):
            return f"{type(self).__name__}(traced)"
        table = [columns(rows)] if (rows := self.rows) else []
        return "\n".join([*table, *self.notes])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


class Kind(NamedTuple):
    """A class, what reads the fields that are stored of it, and what rebuilds it from those."""

    cls: type
    fields: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]


class Code(NamedTuple):
    """A field that may hold the user's code, which is not stored but passed to `load` as `role=`.

    If it is `optional`, the object can be rebuilt without it.
    """

    role: str
    value: Any
    optional: bool = False


def attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    """A function that reads these attributes of an object."""
    return lambda value: {name: getattr(value, name) for name in names}


SAVED: dict[str, Kind] = {}


def saved[Class: type](kind: str, *fields: str) -> Callable[[Class], Class]:
    """A class decorator: files hold these `fields` of the class, under the name `kind`.

    Both names are the file format, so they outlive any renaming in the code. The fields are read
    as attributes, or by the method `stored()` if there is one. They are passed by name to the
    class, or to its class method `restore` if it has one.
    """

    def register(cls: Class) -> Class:
        read = getattr(cls, "stored", attributes(*fields))
        SAVED[kind] = Kind(cls, read, getattr(cls, "restore", cls))
        return cls

    return register

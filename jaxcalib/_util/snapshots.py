"""Notice when something that a user's function reads has changed.

JAX reuses compiled code for as long as a function is the same object. But the function may read
attributes, globals and closure cells, whose values were fixed in that code when it was traced.
"""

import dis
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

_ATOMS = bool, int, float, complex, str, bytes, type(None), np.generic
_JITTED = type(jax.jit(abs))
# Packages whose own globals and classes are taken to be constant.
_LIBRARIES = sys.stdlib_module_names | {
    "diffrax", "equinox", "jax", "jaxcalib", "jaxlib", "jaxtyping", "lineax", "numpy", "numpyro",
    "optax", "optimistix", "pandas", "scipy", "tinygp",
}  # fmt: skip


class Same:
    """Holds any object, and is equal only for that very object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def is_library(module: Any) -> bool:
    """Whether the `module` of this name is taken never to change."""
    return str(module).partition(".")[0] in _LIBRARIES


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
    """The globals that `code` reads, the modules that it imports, and all its attributes' names."""
    codes = list(_nested(code))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    mentioned = frozenset(name for each in codes for name in each.co_names)
    return tuple(sorted(read)), tuple(sorted(imported)), mentioned


class Snapshot:
    """Everything that can be reached from `root`, short of the libraries' own code.

    Attributes:
        parts: Numbers and text by value, and code and arrays by identity.
        arrays: The arrays and tables that may be changed in place.
        jitted: The user's own `jax.jit` functions, which have compiled code of their own.
    """

    def __init__(self, root: Any) -> None:
        self.parts: list[Any] = []
        self.arrays: list[Any] = []
        self.jitted: list[Any] = []
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self._seen: dict[int, Any] = {}
        self._walk([root])
        # Of a module, only the attributes that some code mentions can matter.
        while True:
            known = len(self._names), len(self._modules)
            for module in tuple(self._modules):
                self._walk([vars(module)[n] for n in sorted(self._names & vars(module).keys())])
            if known == (len(self._names), len(self._modules)):
                break

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            value = pending.pop()
            if isinstance(value, _ATOMS):
                self.parts.append(value)
            elif id(value) in self._seen:
                self.parts.append(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                inside = self._inside(value)
                self.parts += [type(value), len(inside)]
                pending += inside

    def _inside(self, value: Any) -> list[Any]:
        """The objects that `value` refers to. Opaque values, such as arrays, go into `parts`."""
        if isinstance(value, list | tuple | set | frozenset | deque):
            if set(map(type, value)) <= {int, float}:  # A long list of numbers is one part.
                self.parts.append(tuple(value))
                return []
            return list(value)
        if isinstance(value, dict | frozendict):
            return [*value, *value.values()]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            return self._read_by(value)
        if isinstance(value, ModuleType | type | jax.Array):
            self.parts.append(Same(value))
            if isinstance(value, ModuleType) and not is_library(value.__name__):
                self._modules.append(value)
            if isinstance(value, type) and not is_library(value.__module__):
                return [*value.__bases__, *_own_attributes(vars(value))]
            return []
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):
            self.parts.append(Same(value))
            self.arrays.append(value)
            return []
        if isinstance(value, _JITTED) and not is_library(getattr(value, "__module__", None)):
            self.jitted.append(value)
        if not (attributes := _attributes(value)) and is_library(type(value).__module__):
            self.parts.append(Same(value))
        return [type(value), *attributes]

    def _read_by(self, fn: FunctionType) -> list[Any]:
        """The defaults, closure cells, globals and imported modules that `fn` can read."""
        self.parts.append(Same(fn.__code__))
        read = [fn.__defaults__, fn.__kwdefaults__, *vars(fn).values()]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                read.append(cell.cell_contents)
        if is_library(fn.__globals__.get("__name__")):
            return read
        variables, imported, mentioned = _names_in(fn.__code__)
        self._names |= mentioned
        return [*read, *map(fn.__globals__.get, variables), *map(sys.modules.get, imported)]

    def checksums(self) -> list[int]:
        """A digest of what each of the `arrays` holds."""
        return [zlib.crc32(_contents(part)) for part in self.arrays]


def _contents(array: Any) -> bytes:
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        return array.tobytes()
    if getattr(array, "columns", None) is not None:
        return b"".join(_contents(column.to_numpy()) for _, column in array.items())
    return repr(np.asarray(array).tolist()).encode()


def _own_attributes(attributes: Mapping[str, Any]) -> list[Any]:
    """A class's attributes, without Python's own records of it."""
    return [v for name, v in attributes.items() if not name.startswith("__") or callable(v)]


def _attributes(value: Any) -> list[Any]:
    members = (part for cls in type(value).__mro__ for part in vars(cls).values())
    slots = [part.__name__ for part in members if isinstance(part, MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, n, None) for n in slots)]


class Watch:
    """Gives one function a version, which changes whenever something that it reads has changed."""

    def __init__(self) -> None:
        self._parts: list[Any] | None = None
        self._checksum: list[int] | None = None
        self.last = object()

    def version(self, fn: Any) -> object:
        """The version of `fn` as it is now."""
        now = Snapshot(fn)
        checksum = now.checksums()
        if self._checksum is not None and (now.parts, checksum) != (self._parts, self._checksum):
            self.last = object()
            for jitted in now.jitted:
                jitted.clear_cache()
        self._parts, self._checksum = now.parts, checksum
        return self.last

    @contextmanager
    def calling(self, fn: Any) -> Iterator[None]:
        """A block in which `fn` is called. Its own changes, as to a memo, are ignored."""
        unchanged = Snapshot(fn).parts == self._parts
        try:
            yield
        finally:
            self._parts = Snapshot(fn).parts if unchanged else None

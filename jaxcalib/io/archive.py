"""Save and load: one NumPy archive, holding a versioned JSON description and plain arrays."""

import json
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxcalib._util.arrays import require_float64
from jaxcalib._util.result import Code
from jaxcalib.io.foreign import describe, find_class
from jaxcalib.io.migrations import FROM_FORMAT_1
from jaxcalib.io.schema import KINDS

FORMAT_VERSION = 2
_NAMES = {kind.cls: name for name, kind in KINDS.items()}


class _NotStorable(TypeError):
    pass


class CodeNeeded(TypeError):
    """A loaded object lacks a function of the user's."""

    def __init__(self, role: str) -> None:
        super().__init__(f"A file cannot hold your own {role}; pass it: jc.load(path, {role}=...).")


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    def fields(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode(part, arrays) for name, part in named.items()}

    if isinstance(value, Code):
        try:
            return _encode(value.value, arrays)
        except _NotStorable:
            return {"code": value.role, "optional": value.optional}
    if name := _NAMES.get(type(value)):
        return {"kind": name, "fields": fields(KINDS[name].fields(value))}
    if foreign := describe(value):
        node = {"library": foreign[0], "fields": fields(foreign[1])}
        try:
            _decode(node, arrays, {})
        except (TypeError, ValueError, AssertionError) as error:
            raise _NotStorable(f"A {foreign[0]} cannot be rebuilt from a file: {error}") from error
        return node
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array": name}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(v, arrays) for v in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(part, arrays) for part in item] for item in value.items()]}
    raise _NotStorable(
        f"A {type(value).__name__} cannot be saved: files hold jaxcalib's own objects, NumPyro's "
        "and tinygp's built-in classes, and plain numbers and text, but no code."
    )


def _absent(role: str, optional: bool) -> Any:
    """A placeholder for a function that the file lacks. It raises an error when it is called."""

    def function(*arguments: Any) -> NoReturn:
        raise CodeNeeded(role)

    if optional:
        return function
    raise CodeNeeded(role)


def _decode(
    node: Any,
    arrays: Mapping[str, np.ndarray],
    code: Mapping[str, Any],
    version: int = FORMAT_VERSION,
) -> Any:
    def inner(node: Any) -> Any:
        return _decode(node, arrays, code, version)

    match node:
        case {"code": role, "optional": optional}:
            return _absent(role, optional) if code.get(role) is None else code[role]
        case {"kind": name, "fields": fields}:
            decoded = {key: inner(part) for key, part in fields.items()}
            if version == 1 and name in FROM_FORMAT_1:
                decoded = FROM_FORMAT_1[name](**decoded)
            return KINDS[name].build(**decoded)
        case {"library": name, "fields": fields}:
            return find_class(name)(**{key: inner(part) for key, part in fields.items()})
        case {"array": name}:
            return arrays[name]
        case {"list": parts}:
            return list(map(inner, parts))
        case {"tuple": parts}:
            return tuple(map(inner, parts))
        case {"dict": items}:
            return {inner(key): inner(part) for key, part in items}
    return node


def save(path: str | PathLike[str], value: Any) -> None:
    """Write a surrogate, runs, a design, a posterior or a calibration to `path`, without pickle.

    Lists and dictionaries of these work too. An existing file is replaced only once the new one
    is complete.

    >>> jc.save(folder / "surrogate.npz", surrogate)
    >>> len(jc.load(folder / "surrogate.npz").runs)
    20
    """
    path, arrays = Path(path), dict[str, Any]()
    manifest = {"format": "jaxcalib", "version": FORMAT_VERSION, "value": _encode(value, arrays)}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist; create it first.")
    try:
        with partial.open("wb") as file:
            np.savez_compressed(
                file, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(
    path: str | PathLike[str],
    *,
    model: Any = None,
    prior: Any = None,
    noise_sd: Any = None,
    likelihood: Any = None,
    kernel: Any = None,
    trend: Any = None,
) -> Any:
    """Read what `save` wrote.

    Files hold no code, so pass again any of your own functions or classes that the object was made
    with. A posterior's draws and summary need neither its `model` nor its `noise_sd` or
    `likelihood`; predictions do.

    >>> jc.save(folder / "data.npz", data)
    >>> jc.load(folder / "data.npz")
    Observations(2 points, 1 outputs)
    """
    require_float64()
    with Path(path).open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            manifest = json.loads(arrays["manifest"].tobytes())
            version = manifest["version"]
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} was not written by jc.save, or is damaged.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxcalib reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxcalib."
        )
    code = {
        "model": model,
        "prior": prior,
        "noise_sd": noise_sd,
        "likelihood": likelihood,
        "kernel": kernel,
        "trend": trend,
    }
    return _decode(manifest["value"], arrays, code, version)

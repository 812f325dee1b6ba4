"""Call a user's Python simulator once. This file is run as a script, in the run's folder.

Its one argument is JSON: the `folders` to import from, the `target` as `module:function`, the
`inputs`, their names by `roles`, the `levels` of named controls, and whether there are `series`.
If it gives a `jacobian`, that entry names its `outputs` and `parameters`.
"""

import dataclasses
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Any

lazy import numpy as np

Roles = dict[str, list[str]]
RETURNED = "returned.npz"
# The names of arguments that take all the inputs of one role, as an array.
_ROLES = {
    "x": "x",
    "controls": "x",
    "theta": "theta",
    "params": "theta",
    "parameters": "theta",
    "u": "u",
    "environment": "u",
}
_STANDARD_SIGNATURES = ["x", "theta"], ["theta", "u"], ["x", "theta", "u"], ["theta"]


def _assign_roles(names: list[str], required: list[str], roles: Roles) -> dict[str, str] | None:
    """The role that each argument takes, or `None` if the arguments' names leave that in doubt."""
    assigned = {name: _ROLES[name] for name in names if name in _ROLES}
    unknown = [name for name in required if name not in assigned]
    unassigned = [role for role in roles if roles[role] and role not in assigned.values()]
    # In `f(t, theta)` the first argument can only be the controls, even if there are none.
    if assigned and len(unknown) == 1:
        role = unassigned.pop() if unassigned else "x"
        names_an_input = any(unknown[0] in inputs for inputs in roles.values())
        if role not in assigned.values() and (not names_an_input or roles[role] == unknown):
            assigned[unknown.pop()] = role
    return None if unknown or unassigned else assigned


def arguments_for(
    function: Callable[..., Any], inputs: dict[str, Any], roles: Roles, levels: Roles
) -> inspect.BoundArguments:
    """Bind the inputs as the arguments' names ask: by name, as arrays by role, or as one dict.

    In an array, a control with `levels` is its index. A vector parameter is an array.
    """
    signature = inspect.signature(function)
    inputs = {name: np.array(v) if isinstance(v, list) else v for name, v in inputs.items()}
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    names = [n for n in kinds if kinds[n] not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    required = [name for name in names if signature.parameters[name].default is Parameter.empty]
    takes_all = set(names) >= set(inputs) or Parameter.VAR_KEYWORD in kinds.values()
    by_name = takes_all and set(required) <= set(inputs)
    by_role = _assign_roles(names, required, roles)
    # `f(x, theta)` takes arrays even if a control is called `x` and a parameter `theta`.
    if by_role and required in _STANDARD_SIGNATURES and all(n in roles[n] for n in required):
        by_name = False
    values: dict[str, Any]
    if by_name:
        values = dict(inputs)
    elif by_role and (len(required) > 1 or required == ["theta"]):
        numbers = inputs | {name: words.index(inputs[name]) for name, words in levels.items()}
        values = {
            argument: np.hstack([np.zeros(0), *(numbers[name] for name in roles[role])])
            for argument, role in by_role.items()
        }
    elif required == ["x"] or (len(required) == 1 and required[0] not in [*inputs, "theta"]):
        values = {required[0]: inputs}
    else:
        raise TypeError(
            f"The simulator takes ({', '.join(kinds)}), and the study's inputs are "
            f"{', '.join(inputs)}. Give its arguments those names, or have it take "
            f"{'(x, theta, u)' if roles['u'] else '(x, theta)'} as arrays, or one dict."
        )
    ordered = [n for n in names if kinds[n] == Parameter.POSITIONAL_ONLY]
    positional = [values.pop(name, signature.parameters[name].default) for name in ordered]
    return signature.bind(*positional, **values)


def named_parts(returned: Any) -> dict[str, Any]:
    """The parts of the return value that have names."""
    if dataclasses.is_dataclass(returned):
        returned = {f.name: getattr(returned, f.name) for f in dataclasses.fields(returned)}
    elif hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif fields := getattr(getattr(returned, "dtype", None), "names", None):
        returned = {name: returned[name] for name in fields}
    keys = returned.keys() if hasattr(returned, "keys") else ()
    return {key: returned[key] for key in keys if isinstance(key, str)}


def as_json(returned: Any) -> str:
    """The return value as a JSON object if its parts have names, or else as a flat list."""
    return json.dumps(
        named_parts(returned) or np.ravel(returned),
        default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part),
        skipkeys=True,
    )


def _plain_array(values: Any) -> Any:
    """An array that holds no Python objects: numbers if it can, and else text."""
    array = np.asarray(values)
    if array.dtype != object:
        return array
    try:
        return array.astype(float)
    except TypeError, ValueError:
        return array.astype(str)


def split_series(returned: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The single values, and the arrays. The index of pandas' objects is among the arrays."""
    if hasattr(returned, "to_frame") and returned.name is not None:
        returned = returned.to_frame()
    parts = named_parts(returned)
    arrays = {name: part for name, part in parts.items() if np.ndim(part)}
    indices = [part.index for part in arrays.values() if hasattr(part, "iloc")]
    if not all(index.equals(indices[0]) for index in indices):
        sys.exit("The function's series have different indices. Join them in one DataFrame.")
    # An index that only counts the rows says nothing of where they lie.
    if indices and (indices[0].name or type(indices[0]).__name__ != "RangeIndex"):
        arrays.setdefault(str(indices[0].name or ""), indices[0])
    singles = {name: part for name, part in parts.items() if name not in arrays}
    return singles, {name: _plain_array(part) for name, part in arrays.items()}


def derivative(output: str, parameter: str) -> str:
    """The name of an entry of the Jacobian."""
    return f"d{output}/d{parameter}"


def with_derivatives(y: Any, jacobian: Any, outputs: list[str], parameters: list[str]) -> Any:
    """The parts of `y` and the entries of the `jacobian`, all by name.

    That has a row for each single value, or else each output's derivatives under its name.
    """
    parts = named_parts(y.to_frame() if hasattr(y, "to_frame") and y.name is not None else y)
    parts = parts or dict(zip(outputs, np.ravel(y), strict=True))
    if not (rows := named_parts(jacobian)):
        shape = len(parts), len(parameters)
        if np.squeeze(jacobian).shape != tuple(size for size in shape if size != 1):
            sys.exit(
                f"The Jacobian has shape {np.shape(jacobian)}, for {len(parts)} output(s) and "
                f"{len(parameters)} parameter(s). For series, give a dict of [steps, parameters]."
            )
        rows = dict(zip(parts, np.reshape(jacobian, shape), strict=True))
    for name, row in rows.items():
        if np.shape(row)[-1:] != (len(parameters),):
            sys.exit(f"The Jacobian of {name} needs a last axis for {', '.join(parameters)}.")
        entries = zip(parameters, np.moveaxis(np.asarray(row), -1, 0), strict=True)
        parts |= {derivative(name, parameter): entry for parameter, entry in entries}
    return parts


def main(call: dict[str, Any]) -> None:
    """Call the function, and write its result to `output.json`, and any series to `RETURNED`."""
    os.environ.setdefault("JAX_ENABLE_X64", "1")
    sys.path[:0] = call["folders"]
    folder = Path.cwd()  # The function may change the working directory.
    function = pkgutil.resolve_name(call["target"])
    try:
        arguments = arguments_for(function, call["inputs"], call["roles"], call["levels"])
    except TypeError as error:
        print(f"\n{error}", file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    returned = function(*arguments.args, **arguments.kwargs)
    if "jacobian" in call and type(returned) is tuple and len(returned) == 2:
        returned = with_derivatives(*returned, **call["jacobian"])
    if call["series"]:
        returned, arrays = split_series(returned)
        np.savez(folder / RETURNED, *arrays.values(), names=np.array(list(arrays), str))
    (folder / "output.json").write_text(as_json(returned))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

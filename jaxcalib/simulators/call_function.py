"""Call a user's Python simulator once. This file is run as a script, in the run's folder.

Its arguments are the study's folder, `module:function`, and the inputs' names by role, as JSON.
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

import numpy as np

Roles = dict[str, list[str]]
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


def _by_role(names: list[str], needed: list[str], roles: Roles) -> dict[str, str] | None:
    """The role that each argument takes, if the names leave no doubt."""
    found = {name: _ROLES[name] for name in names if name in _ROLES}
    unknown = [name for name in needed if name not in found]
    left = [role for role in roles if roles[role] and role not in found.values()]
    # In `f(t, theta)` the first argument can only be the controls, even if there are none.
    if found and len(unknown) == 1:
        role = left.pop() if left else "x"
        is_input = any(unknown[0] in own for own in roles.values())
        if role not in found.values() and (not is_input or roles[role] == unknown):
            found[unknown.pop()] = role
    return None if unknown or left else found


def arguments_for(
    function: Callable[..., Any], inputs: dict[str, float], roles: Roles
) -> inspect.BoundArguments:
    """The inputs as the function's own names ask: as arrays by role, by name, or as one dict."""
    signature = inspect.signature(function)
    kinds = {name: own.kind for name, own in signature.parameters.items()}
    names = [n for n in kinds if kinds[n] not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    needed = [name for name in names if signature.parameters[name].default is Parameter.empty]
    takes_all = set(names) >= set(inputs) or Parameter.VAR_KEYWORD in kinds.values()
    by_name = takes_all and set(needed) <= set(inputs)
    by_role = _by_role(names, needed, roles)
    # These mean arrays even where the inputs have the same names, unless in other roles.
    usual = needed in (["x", "theta"], ["theta", "u"], ["x", "theta", "u"], ["theta"])
    values: dict[str, Any]
    if by_name and not (usual and by_role and all(name in roles[name] for name in needed)):
        values = dict(inputs)
    elif by_role and (len(needed) > 1 or needed == ["theta"]):
        values = {n: np.array([inputs[own] for own in roles[r]], float) for n, r in by_role.items()}
    elif needed == ["x"] or (len(needed) == 1 and needed[0] not in [*inputs, "theta"]):
        values = {needed[0]: inputs}
    else:
        raise TypeError(
            f"The simulator takes ({', '.join(kinds)}), and the study's inputs are "
            f"{', '.join(inputs)}. Give its arguments those names, or have it take "
            f"{'(x, theta, u)' if roles['u'] else '(x, theta)'} as arrays, or one dict."
        )
    ordered = [n for n in names if kinds[n] == Parameter.POSITIONAL_ONLY]
    positional = [values.pop(name, signature.parameters[name].default) for name in ordered]
    return signature.bind(*positional, **values)


def as_json(returned: Any) -> str:
    """What the function returned, by name wherever it has names."""
    if dataclasses.is_dataclass(returned):
        returned = {own.name: getattr(returned, own.name) for own in dataclasses.fields(returned)}
    elif hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif fields := getattr(getattr(returned, "dtype", None), "names", None):
        returned = {name: returned[name] for name in fields}
    keys = returned.keys() if hasattr(returned, "keys") else ()
    named = {key: returned[key] for key in keys if isinstance(key, str)}
    return json.dumps(
        named or np.ravel(returned),
        default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part),
        skipkeys=True,
    )


def main(folder: str, target: str, roles: str) -> None:
    """Read `input.json`, call the function, and write `output.json`."""
    os.environ.setdefault("JAX_ENABLE_X64", "1")
    sys.path.insert(0, folder)
    # The function may change the working folder.
    output = Path("output.json").resolve()
    inputs = json.loads(Path("input.json").read_text("utf-8"))
    function = pkgutil.resolve_name(target)
    try:
        arguments = arguments_for(function, inputs, json.loads(roles))
    except TypeError as error:
        print(f"\n{error}", file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    output.write_text(as_json(function(*arguments.args, **arguments.kwargs)))


if __name__ == "__main__":
    main(*sys.argv[1:])

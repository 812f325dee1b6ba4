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
    function: Callable[..., Any], inputs: dict[str, float], roles: Roles
) -> inspect.BoundArguments:
    """Bind the inputs as the arguments' names ask: by name, as arrays by role, or as one dict."""
    signature = inspect.signature(function)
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
        values = {
            argument: np.array([inputs[name] for name in roles[role]], float)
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


def as_json(returned: Any) -> str:
    """The return value as a JSON object if its parts have names, or else as a flat list."""
    if dataclasses.is_dataclass(returned):
        returned = {f.name: getattr(returned, f.name) for f in dataclasses.fields(returned)}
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
    # Resolve the path now, since the function may change the working directory.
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

"""Call a user's Python simulator once. This file is run as a script, in the run's folder.

Its arguments are the study's folder, `module:function`, and the inputs' names by role, as JSON.
"""

import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def _call(fn: Callable[..., Any], inputs: dict[str, float], roles: dict[str, list[str]]) -> Any:
    """Give the inputs as the function's own arguments ask: by name, as arrays, or as one dict."""
    arrays = {role: np.array([inputs[name] for name in names]) for role, names in roles.items()}
    arguments = inspect.signature(fn).parameters.values()
    names = {argument.name for argument in arguments}
    needed = [a.name for a in arguments if a.default is a.empty and a.kind < a.VAR_POSITIONAL]
    if needed not in (["x", "theta"], ["theta", "u"], ["x", "theta", "u"], ["theta"]):
        if names >= set(inputs) or any(a.kind == a.VAR_KEYWORD for a in arguments):
            return fn(**inputs)
        if len(needed) == 1:
            return fn(inputs)
        usual = ["theta", "u"] if roles["u"] else ["x", "theta"]
        needed = usual if len(needed) == 2 else ["x", "theta", "u"]
    if unused := [name for role in roles if role not in needed for name in roles[role]]:
        raise TypeError(
            f"The function takes {needed}, which leaves out {unused}: use (x, theta, u)."
        )
    return fn(*(arrays[role] for role in needed))


if __name__ == "__main__":
    folder, target, roles = sys.argv[1:]
    os.environ.setdefault("JAX_ENABLE_X64", "1")
    sys.path.insert(0, folder)
    inputs = json.loads(Path("input.json").read_text("utf-8"))
    found = _call(pkgutil.resolve_name(target), inputs, json.loads(roles))
    found = dict(found) if isinstance(found, Mapping) else np.ravel(found)
    Path("output.json").write_text(json.dumps(found, default=lambda part: part.tolist()))

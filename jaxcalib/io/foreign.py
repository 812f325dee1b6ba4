"""Describe NumPyro distributions and tinygp kernels by their constructors' arguments.

Only classes of those libraries can be named, so that loading a file runs no other code.
"""

import inspect
from typing import Any

import numpyro.distributions as dist
import tinygp
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform
from tinygp.kernels import Distance, Kernel

_HOMES = {
    "numpyro.distributions": dist,
    "numpyro.transforms": dist.transforms,
    "numpyro.constraints": dist.constraints,
    "tinygp.kernels": tinygp.kernels,
    "tinygp.transforms": tinygp.transforms,
}
_FAMILIES = dist.Distribution, Transform, Constraint, Kernel, Distance
_ATTRIBUTES = {"base_distribution": "base_dist", "transform": "_inv"}
# Arguments that change nothing here, or that repeat another one.
_UNUSED = "validate_args", "domain", "correlation_matrix", "covariance_matrix", "precision_matrix"


def find_class(name: str) -> type:
    """The class that a stored `name` stands for."""
    home, _, short = name.rpartition(".")
    cls = getattr(_HOMES.get(home), short, None)
    if not (isinstance(cls, type) and issubclass(cls, _FAMILIES)):
        raise ValueError(f"{name!r} is not a distribution or kernel of the installed libraries")
    return cls


def describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The name of a library object's class and its arguments; `None` for any other object."""
    kind = type(value)
    homes = [
        name for name, module in _HOMES.items() if getattr(module, kind.__name__, None) is kind
    ]
    if not homes or not isinstance(value, _FAMILIES):
        return None
    attributes = {name: _ATTRIBUTES.get(name, name) for name in inspect.signature(kind).parameters}
    kept = (
        n for n, attribute in attributes.items() if n not in _UNUSED and hasattr(value, attribute)
    )
    return f"{homes[0]}.{kind.__name__}", {name: getattr(value, attributes[name]) for name in kept}

"""A pytest plugin, `-p tests.shapes`, that checks jaxtyping's shape annotations on every call.

Only shapes are checked: NumPy arrays stand in for JAX's throughout the package.
"""

import inspect
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

import jaxtyping
import jaxtyping._import_hook

CHECKED = (
    "space data gaussian optimize problem surrogate inference design acquisition robust analysis"
)


@cache
def _shape_of(annotation):
    """The annotation with any array type and dtype; `None` unless it gives a shape of numbers."""
    is_array = inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray)
    if is_array and annotation.dtype in (jaxtyping.Float, jaxtyping.Int, jaxtyping.Bool):
        return jaxtyping.Shaped[Any, annotation.dim_str]
    return None


def _has_shapes(annotation):
    if get_origin(annotation) in (tuple, Union, UnionType):
        return any(map(_has_shapes, get_args(annotation)))
    return _shape_of(annotation) is not None


def _fits(value, annotation):
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is tuple and ... not in parts:
        return all(_fits(*pair) for pair in zip(value, parts, strict=True))
    if not _has_shapes(annotation) or not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return True
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts if part is not type(None))
    return isinstance(value, _shape_of(annotation))


def check(fn):
    """The type checker that jaxtyping applies to a stub with each function's signature."""
    signature = inspect.signature(fn)
    annotations = {name: part.annotation for name, part in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    shaped = {
        name: annotation for name, annotation in annotations.items() if _has_shapes(annotation)
    }

    def checked(*arguments, **options):
        values = signature.bind(*arguments, **options).arguments
        values["return"] = fn(*arguments, **options)
        for name, annotation in shaped.items():
            if name in values and not _fits(values[name], annotation):
                raise TypeError(f"{name} does not have the shape of {annotation}")

    return checked if shaped else fn


def _execute(loader, module):
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))


# The hook's own bytecode cache fails on Python 3.15, so it is bypassed.
jaxtyping._import_hook._JaxtypingLoader.exec_module = _execute
jaxtyping.install_import_hook([f"jaxcalib.{name}" for name in CHECKED.split()], f"{__name__}.check")

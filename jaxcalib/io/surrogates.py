"""What is stored of a surrogate: its runs and its settings, from which it is solved again."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcalib._util.arrays import leaf
from jaxcalib._util.callables import Carried
from jaxcalib._util.result import Code, Kind, attributes
from jaxcalib.data import Runs
from jaxcalib.space.box import Box
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.fit import input_transform_for
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.local.kernel import Kernel
from jaxcalib.surrogate.local.process import SeparableProcess
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, PaddedProcess
from jaxcalib.surrogate.local.transform import OutputTransform
from jaxcalib.surrogate.outputs import Components, Outputs, SharedKernel
from jaxcalib.surrogate.stationary import GlobalSurrogate, condition
from jaxcalib.surrogate.training import TrainingSet, scaled_runs

_PROCESS = "kernel", "transform", "unit", "remoteness", "offset", "errors", "rest"
_KERNEL = (
    *("centre", "whitener", "warp", "rates", "metric", "level", "slope", "nugget", "growth"),
    *("random", "tilt", "slope_nugget"),
)
_FAILURES = "offset", "slope", "inverse_lengths", "centres", "weights"


def _distributions(inputs: InputTransform) -> Code:
    """A distribution of the user's own class is not stored, and is then unknown."""
    return Code("distributions", inputs.distributions, optional=True)


def _input_transform(
    runs: Runs, distributions: Any, domain: Box, parameters: Box, kernel: Any, trend: Any
) -> InputTransform:
    if not isinstance(distributions, tuple):
        declared = distributions is None and _declared(domain) and _declared(parameters)
        distributions = (None, None) if declared else None
    inputs = input_transform_for(domain, parameters, kernel, trend, runs.columns.y)
    return replace(inputs, distributions=distributions)


def _declared(box: Box) -> bool:
    """Whether a box has ends that were typed, and not the extremes of a distribution's draws.

    Format 1 kept only a prior's box, which is the whole of a uniform or log-uniform one.
    """
    ends = np.append(box.low, box.high)
    return np.allclose([float(f"{end:.8g}") for end in ends], ends, rtol=1e-14, atol=0)


def _kernel_units(inputs: InputTransform) -> tuple[Any, Any]:
    """A file holds the inverse length scales and the nugget in the units of the user's kernel."""
    if inputs.kernel is None:
        return 1.0, 1.0
    return np.asarray(inputs.kernel.lengths), np.asarray(inputs.kernel.height)


def _surrogate_fields(surrogate: GlobalSurrogate) -> dict[str, Any]:
    inputs, outputs, process = surrogate.inputs, surrogate.outputs, surrogate.process
    lengths, height = _kernel_units(inputs)
    return {
        **attributes("runs", "domain", "parameters")(surrogate),
        **attributes("spread", "projection")(inputs),
        "distributions": _distributions(inputs),
        **attributes("centre", "scale")(outputs),
        # A shared kernel's axes follow from the runs.
        **({"axes": outputs.axes} if isinstance(outputs, Components) else {}),
        "rates": np.asarray(process.inverse_lengths) * lengths,
        "nugget": np.asarray(process.nugget) * height,
        "kernel": Code("kernel", inputs.kernel and inputs.kernel.given.tree),
        "trend": Code(
            "trend", inputs.basis.tree if isinstance(inputs.basis, Carried) else inputs.trend
        ),
        "capacity": len(surrogate.training.mask),
        "failures": surrogate.failures,
    }


def _surrogate(
    runs: Runs,
    domain: Box,
    parameters: Box,
    kernel: Any,
    trend: Any,
    capacity: int,
    failures: Any = None,
    distributions: Any = None,
    **arrays: Any,
) -> GlobalSurrogate:
    fields = {name: leaf(array) for name, array in arrays.items()}
    inputs = _input_transform(runs, distributions, domain, parameters, kernel, trend)
    inputs = replace(inputs, spread=fields["spread"], projection=fields["projection"])
    outputs: Outputs
    if "axes" in fields:
        outputs = Components(
            fields["centre"], fields["scale"], fields["axes"], leaf(0 * arrays["scale"])
        )
    else:
        outputs = SharedKernel.of(fields["centre"], fields["scale"])
    training, scalar = TrainingSet.of(runs, capacity), runs.y.ndim == 1
    lengths, height = _kernel_units(inputs)
    inverse_lengths, nugget = leaf(arrays["rates"] / lengths), leaf(arrays["nugget"] / height)
    return condition(inputs, outputs, training, inverse_lengths, nugget, scalar).with_failures(
        failures
    )


def _part_fields(part: PaddedProcess) -> dict[str, Any]:
    process, rows = part.trimmed()
    return {"rows": rows, "sloped": process.slopes is not None} | attributes(*_PROCESS)(process)


def _local_fields(surrogate: LocalSurrogate) -> dict[str, Any]:
    parts = {name: _part_fields(getattr(surrogate, name)) for name in ("local", "whole")}
    fields = attributes("runs", "domain", "parameters", "trusted", "failures")(surrogate)
    return {**parts, **fields, "distributions": _distributions(surrogate.inputs)}


def _local(
    runs: Runs,
    domain: Box,
    parameters: Box,
    trusted: float,
    failures: Any,
    distributions: Any,
    **parts: Any,
) -> LocalSurrogate:
    _, y, slopes = scaled_runs(runs, domain, parameters)

    def part(rows: np.ndarray, sloped: bool, **fields: Any) -> PaddedProcess:
        fields["slopes"] = slopes[rows] if sloped else None
        return PaddedProcess.of(SeparableProcess.condition(y=y[rows], **fields), rows)

    inputs = _input_transform(runs, distributions, domain, parameters, None, "constant")
    local, whole = part(**parts["local"]), part(**parts["whole"])
    return LocalSurrogate.of(inputs, runs, local, whole, trusted, failures)


def _of_arrays(cls: type, *names: str) -> Kind:
    """A kind whose stored `names` are those of its fields in order, and hold NumPy arrays."""

    def build(**arrays: Any) -> Any:
        return cls(*(np.asarray(arrays[name]) for name in names))

    return Kind(cls, lambda value: dict(zip(names, jax.tree.leaves(value), strict=True)), build)


SURROGATES = {
    "surrogate": Kind(GlobalSurrogate, _surrogate_fields, _surrogate),
    "local surrogate": Kind(LocalSurrogate, _local_fields, _local),
    "local kernel": _of_arrays(Kernel, *_KERNEL),
    "output transform": _of_arrays(OutputTransform, "curved", "knee"),
    "failure region": _of_arrays(FailureRegion, *_FAILURES),
}

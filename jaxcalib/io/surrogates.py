"""What is stored of a surrogate: its runs and its settings, from which it is solved again."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcalib._util.arrays import leaf
from jaxcalib._util.callables import Carried
from jaxcalib._util.result import Kind, attributes
from jaxcalib.data import Runs
from jaxcalib.io.kinds import Code, of_arrays, plain
from jaxcalib.space.box import Box
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.fit import frame_for
from jaxcalib.surrogate.frame import Frame
from jaxcalib.surrogate.local.kernel import Kernel
from jaxcalib.surrogate.local.process import SeparableProcess
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, Part
from jaxcalib.surrogate.outputs import Components, Outputs, SharedKernel
from jaxcalib.surrogate.stationary import GlobalSurrogate, condition
from jaxcalib.surrogate.surrogate import SurrogateMean
from jaxcalib.surrogate.table import Table
from jaxcalib.surrogate.transform import Transform

_PROCESS = "kernel", "transform", "unit", "remoteness", "offset", "errors", "rest"
_KERNEL = "centre", "whitener", "warp", "rates", "metric", "level", "slope", "nugget", "growth"
_FAILURES = "offset", "slope", "inverse_lengths", "centres", "weights"


def _distributions(frame: Frame) -> Code:
    """A distribution of the user's own class is not stored, and is then unknown."""
    return Code("distributions", frame.distributions, optional=True)


def _frame(
    runs: Runs, distributions: Any, domain: Box, parameters: Box, kernel: Any, trend: Any
) -> Frame:
    if not isinstance(distributions, tuple):
        declared = distributions is None and _declared(domain) and _declared(parameters)
        distributions = (None, None) if declared else None
    frame = frame_for(domain, parameters, kernel, trend, runs.columns.y)
    return replace(frame, distributions=distributions)


def _declared(box: Box) -> bool:
    """Whether a box has ends that were typed, and not the extremes of a distribution's draws.

    Format 1 kept only a prior's box, which is the whole of a uniform or log-uniform one.
    """
    ends = np.append(box.low, box.high)
    return np.allclose([float(f"{end:.8g}") for end in ends], ends, rtol=1e-14, atol=0)


def _kernel_units(frame: Frame) -> tuple[Any, Any]:
    """A file holds the inverse length scales and the nugget in the units of the user's kernel."""
    if frame.kernel is None:
        return 1.0, 1.0
    return np.asarray(frame.kernel.lengths), np.asarray(frame.kernel.height)


def _surrogate_fields(surrogate: GlobalSurrogate) -> dict[str, Any]:
    frame, outputs, process = surrogate.frame, surrogate.outputs, surrogate.process
    lengths, height = _kernel_units(frame)
    return {
        **attributes("runs", "domain", "parameters")(surrogate),
        **attributes("spread", "projection")(frame),
        "distributions": _distributions(frame),
        **attributes("centre", "scale")(outputs),
        # A shared kernel's axes follow from the runs.
        **({"axes": outputs.axes} if isinstance(outputs, Components) else {}),
        "rates": np.asarray(process.rates) * lengths,
        "nugget": np.asarray(process.nugget) * height,
        "kernel": Code("kernel", frame.kernel and frame.kernel.given.tree),
        "trend": Code(
            "trend", frame.basis.tree if isinstance(frame.basis, Carried) else frame.trend
        ),
        "capacity": len(surrogate.table.mask),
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
    own = {name: leaf(array) for name, array in arrays.items()}
    frame = _frame(runs, distributions, domain, parameters, kernel, trend)
    frame = replace(frame, spread=own["spread"], projection=own["projection"])
    outputs: Outputs
    if "axes" in own:
        outputs = Components(own["centre"], own["scale"], own["axes"], leaf(0 * arrays["scale"]))
    else:
        outputs = SharedKernel.of(own["centre"], own["scale"])
    table, scalar = Table.of(runs, capacity), runs.y.ndim == 1
    lengths, height = _kernel_units(frame)
    rates, nugget = leaf(arrays["rates"] / lengths), leaf(arrays["nugget"] / height)
    return condition(frame, outputs, table, rates, nugget, scalar).failing(failures)


def _part_fields(part: Part) -> dict[str, Any]:
    process, rows = part.trimmed()
    return {"rows": rows} | attributes(*_PROCESS)(process)


def _local_fields(surrogate: LocalSurrogate) -> dict[str, Any]:
    parts = {name: _part_fields(getattr(surrogate, name)) for name in ("local", "whole")}
    own = attributes("runs", "domain", "parameters", "trusted", "failures")(surrogate)
    return {**parts, **own, "distributions": _distributions(surrogate.frame)}


def _local(
    runs: Runs,
    domain: Box,
    parameters: Box,
    trusted: float,
    failures: Any,
    distributions: Any,
    **parts: Any,
) -> LocalSurrogate:
    y = np.asarray(runs.y).reshape(len(runs), -1)

    def part(rows: np.ndarray, **fields: Any) -> Part:
        return Part.of(SeparableProcess.condition(y=y[rows], **fields), rows)

    frame = _frame(runs, distributions, domain, parameters, None, "constant")
    known = frame, Table.of(runs), runs.y.ndim == 1
    local, whole = part(**parts["local"]), part(**parts["whole"])
    return LocalSurrogate(*known, local, whole, np.float64(trusted), failures=failures)


SURROGATES = {
    "surrogate": Kind(GlobalSurrogate, _surrogate_fields, _surrogate),
    "local surrogate": Kind(LocalSurrogate, _local_fields, _local),
    "local kernel": of_arrays(Kernel, *_KERNEL),
    "output transform": of_arrays(Transform, "curved", "knee"),
    "failure region": of_arrays(FailureRegion, *_FAILURES),
    "surrogate mean": plain(SurrogateMean, "surrogate"),
}

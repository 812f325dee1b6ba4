"""Hand a posterior to other libraries."""

from typing import Any

import numpy as np

from jaxcalib.inference.posterior import Posterior


def to_arviz(posterior: Posterior) -> Any:
    """The draws and the observations, as ArviZ's own container. Needs the `arviz` extra.

    >>> jc.to_arviz(posterior).posterior["a"].shape
    (4, 1000)
    """
    if taken := {"chain", "draw"} & set(posterior.names):
        raise ValueError(f"ArviZ would drop the parameter {min(taken)!r}; give it another name.")
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
    groups: Any = {
        "posterior": {name: np.asarray(draws) for name, draws in posterior.samples.items()},
        "observed_data": {"y": np.asarray(posterior.data.y)},
    }
    return arviz.from_dict(groups)

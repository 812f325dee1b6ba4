"""Which simulation to run next.

`base` holds what the rules for a posterior share with those for a robust estimate. `state`, `rules`
and `propose` serve a global surrogate. `planner` and the modules that it draws on serve the local
surrogate of `jc.calibrate`.
"""

from jaxcalib.acquisition import rules

__all__ = ["rules"]

"""Where to measure: optimal experimental design.

`score`, `optimize`, `relax` and `objective` hold the verbs. Each states a `DesignProblem`, picks
`SampleSizes` for it in `sizes`, and draws `Samples`. On those, a criterion is a deterministic
`SampleAverage`, which is evaluated for a score or minimised by `search`, perhaps within a
`budget`. `outputs` chooses among a model's outputs, and `campaign` adapts to each reading.
"""

from jaxcalib.design import criteria

__all__ = ["criteria"]

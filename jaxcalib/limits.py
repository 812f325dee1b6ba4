"""The largest sizes that are accepted. `docs/limits.md` gives the time and memory at each.

Nothing here imports JAX, so that a study file is checked at once.
"""

MAX_RUNS = 10_000
# Of a study: the variables in one section, and the outputs of a run.
MAX_VARIABLES, MAX_OUTPUTS = 100, 10_000
# The points of a design, and the candidates that they are chosen from.
MAX_POINTS, MAX_CANDIDATES = 2000, 200_000
# The draws or the nodes of a criterion, and the samples for Sobol indices or history matching.
MAX_SAMPLES = 2**22
# Posterior draws, over all chains.
MAX_DRAWS = 10_000_000
# The runs in one proposal.
MAX_BATCH = 1000
MAX_HYPERCUBE = 20_000
MAX_ENVIRONMENTS = 100_000

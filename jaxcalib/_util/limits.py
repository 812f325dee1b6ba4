"""The largest sizes that are accepted. `docs/limits.md` gives the time and memory at each.

Nothing here imports JAX, so that a study file is checked at once.
"""

MAX_RUNS = 10_000
# The runs times their outputs.
MAX_RUN_NUMBERS = 20_000_000
# With Jacobians, the runs that a process holds times one more than the parameters.
MAX_SLOPE_ROWS = 4096
# Of a study: the variables in one section, and the outputs of a run.
MAX_VARIABLES, MAX_OUTPUTS = 100, 10_000
# The measured numbers that a surrogate is compared with, counting replicates once.
MAX_MEASUREMENTS = 100_000
# For the surrogate of `fit_surrogate`: the distinct field points, and those times its runs.
MAX_FIELD_POINTS, MAX_POINTS_BY_RUNS = 20_000, 2_000_000
# The arithmetic of one likelihood with correlated errors: a dense covariance of 512 numbers.
MAX_OPERATIONS = 512**3
# With a discrepancy, whose size and length scales take many more likelihoods to sample.
MAX_DISCREPANCY_OPERATIONS = 320**3
# The numbers in a dense covariance that is formed once a draw, as by a prediction.
MAX_DENSE = 4096
# The points of a design or with correlated errors, and the candidates of a design.
MAX_POINTS, MAX_CANDIDATES = 2000, 200_000
# The points of a design that is searched for, unless the model is exact and the criterion Fisher's.
MAX_SEARCHED_POINTS = 300
# The planned and given points of a design together: with a surrogate, and with a discrepancy.
MAX_CORRELATED_POINTS, MAX_BIASED_POINTS = 320, 128
# The given points in a search by a criterion that simulates, with a surrogate.
MAX_GIVEN_POINTS = 128
# For a criterion that simulates: the numbers planned, and in a search those times the points.
MAX_PLANNED, MAX_SEARCH_SIZE = 20_000, 100_000
# One estimate of a criterion: the numbers kept for its draws or its nodes, and the pairs of those.
MAX_KEPT, MAX_PAIRS = 2**27, 2**32
# The draws or the nodes of a criterion, and the samples for Sobol indices or history matching.
MAX_SAMPLES = 2**22
# Posterior draws, over all chains.
MAX_DRAWS = 10_000_000
# The numbers in one prediction: posterior draws by points by outputs.
MAX_PREDICTED = 2**27
# The runs in one proposal.
MAX_BATCH = 256
MAX_HYPERCUBE = 20_000
MAX_ENVIRONMENTS = 100_000

"""How much work an estimate of a criterion gets, and the ladders that it is chosen from."""

from typing import NamedTuple

# Estimates that would take more arithmetic than this hold a surrogate's covariance instead.
MOST_OPERATIONS = 6e10


class Budget(NamedTuple):
    """The sizes of one estimate.

    Attributes:
        draws: Simulated truths, each with its outcome.
        nodes: Parameter values that all draws share.
        starts: Laplace fits for each draw; 0 leaves the shared nodes to themselves.
        local: Nodes for each draw, placed by its fits.
        steps: Gauss-Newton steps of each fit.
        on_demand: Add the local nodes only if the shared ones turn out too few.
        held: Hold a surrogate's covariance, for each draw, at that draw's own value.
        nested: Estimate information by nested Monte Carlo rather than from the weights.
    """

    draws: int
    nodes: int = 0
    starts: int = 0
    local: int = 0
    steps: int = 0
    on_demand: bool = False
    held: bool = False
    nested: bool = False

    def __str__(self) -> str:
        parts = [f"{self.draws:,} draws"]
        parts += [f"{self.nodes:,} shared nodes"] * bool(self.nodes)
        parts += [f"{self.local:,} local nodes from {self.starts} fits"] * bool(self.starts)
        return ", ".join(parts + ["surrogate covariance held"] * self.held)

    @property
    def many_fits(self) -> bool:
        """Whether its local fits make it one of the dearest."""
        return self.starts > 4

    def gaussians(self, dimension: int) -> int:
        """How many full Gaussians are computed, for so many latent coordinates."""
        fits = self.starts * self.steps * (dimension + 1)
        return self.draws if self.held else self.nodes + self.draws * (1 + fits + self.local)

    def rough(self) -> "Budget":
        """A budget several times smaller, good enough to shortlist candidates."""
        nodes = self.nodes // (2 if self.nodes <= 512 and not self.starts else 4)
        return self._replace(draws=max(self.draws // (4 if nodes else 16), 1), nodes=nodes)


SHARED = Budget(512, 4096), Budget(512, 32768), Budget(256, 262144)
LOCAL = (
    Budget(256, 512, 4, 128, 7),
    Budget(256, 8192, 16, 256, 12),
    Budget(128, 32768, 64, 1024, 20),
)
PURE = Budget(1024, 4096, 8, 64, 7, on_demand=True)
SEARCH = (
    *(Budget(256, nodes) for nodes in (512, 2048, 8192)),
    Budget(128, 256, 3, 24, 4),
    Budget(128, 4096, 8, 64, 6),
)

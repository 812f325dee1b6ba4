"""How much work the robust searches get."""

from typing import NamedTuple


class Effort(NamedTuple):
    """The sizes of a search.

    Attributes:
        samples: Environments drawn from a prior.
        scan: Parameter values spread over the box, which every environment tries.
        block: Environments solved at once. The first block's minimisers join the scan.
        starts: Local searches for each environment.
        finalists: Local searches for the robust estimate.
        stages: How many ever sharper versions of a rough objective each of those goes through.
    """

    samples: int
    scan: int
    block: int
    starts: int
    finalists: int
    stages: int

    @classmethod
    def for_work(cls, work: int, parameters: int, dimension: int) -> "Effort":
        """Sizes that take seconds, for a cost of that `work` in so many variables."""
        spread = 2 ** min(parameters - 1, 3)
        if work < 5_000:
            return cls(4096, 64 * spread, 128, 3, 4, 6)
        if work < 500_000:
            return cls(1024, 32 * spread, 64, 2, 2, 5)
        return cls(128 if dimension == 1 else 256, 8 * spread, 8, 1, 1, 3)

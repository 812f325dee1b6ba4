"""Failures that say nothing about a run's inputs, as when a licence server is down."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

# A failure's own words for a fault of the machine. 75 is the usual exit status for "try later".
_OUTSIDE = re.compile(
    r"licen[cs]e.{0,40}\b(down|unavailable|not available|denied|expired|fail|error|unreachable)"
    r"|\b(no|cannot|could not|unable to|failed to)\b.{0,40}licen[cs]e"
    r"|no space left|quota exceeded|stale file handle|connection ?(refused|reset)"
    r"|^exited with status 75\b|^could not start|KilledWorker|lost every Dask worker"
    r"|signal: Terminated|Signals\.SIG(TERM|INT|HUP)",
    re.IGNORECASE,
)
# If this many runs fail before any finishes, the simulator is taken to be broken.
PATIENCE = 16
# Failures in a row call for a test once they are this many, and this unlikely at the earlier rate.
_FEWEST, _UNLIKELY = 6, 1e-3


class RunsFail(RuntimeError):
    """The loop cannot go on, as its runs fail. The `blameless` ones did so in an outage."""

    def __init__(self, message: str, blameless: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.blameless = blameless


@lru_cache(maxsize=1024)
def is_outside(reason: str) -> bool:
    """Whether the reason for a failure names a cause other than the run's inputs."""
    return bool(_OUTSIDE.search(reason))


def suspect_streak(failed: Sequence[bool]) -> int:
    """How many of the last runs failed in a row, if chance would hardly explain it; else 0."""
    before = max((index + 1 for index, own in enumerate(failed) if not own), default=0)
    streak, rate = len(failed) - before, (sum(failed[:before]) + 1) / (before + 2)
    return streak if before and streak >= max(_FEWEST, math.log(_UNLIKELY, rate)) else 0

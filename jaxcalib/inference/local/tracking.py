"""Keep a global and a local process up to date as runs arrive."""

from typing import NamedTuple

import numpy as np

from jaxcalib.inference.local.fitting import fit_globally, fit_locally, misfits
from jaxcalib.inference.local.focus import Focus
from jaxcalib.inference.local.setting import Sample, Setting
from jaxcalib.surrogate.local.transform import TRANSFORMS

# From scratch, which runs matter and the fit to them are found in turns: at most so many.
_TURNS = 8
# The turns end once the core changes by less than this share, and the noise's scale likewise.
_SETTLED = 0.1


class Fits(NamedTuple):
    """A process over the `whole` prior, a `local` one, and how often they were refitted."""

    whole: Focus
    local: Focus
    refits: int


def _contenders(focus: Focus, turn: int | None) -> tuple[str, ...]:
    """The transform in use, and one other in its `turn`."""
    others = [name for name in TRANSFORMS if name != focus.fit.transform]
    return (focus.fit.transform,) + (() if turn is None else (others[turn % len(others)],))


def _refocus(
    sample: Sample, whole: Focus, local: Focus, transforms: tuple[str, ...], capacity: int
) -> Focus:
    setting, like = local.setting, local.best
    misfit = misfits(setting, sample, like, local)
    if setting.controls and local is not whole:
        # Far from its core the local process may have missed a good fit.
        beyond = ~local.holds(sample.unit[:, setting.controls :])
        values = setting.values(sample.theta, like)
        elsewhere = setting.exact.misfits(lambda rows: whole.outputs(values[rows]), values)
        misfit = np.where(beyond, elsewhere, np.minimum(misfit, elsewhere))
    noise_sd = setting.noise_sd(local.evaluate(like[None]))
    return fit_locally(setting, sample, misfit, like, noise_sd, transforms, local, capacity)


def from_scratch(setting: Setting, sample: Sample, capacity: int) -> Fits:
    """Fits to runs in any order, with nothing known of where the posterior lies."""
    like = np.median(setting.prior_draws, axis=0)
    typical = np.tile(np.median(sample.y, axis=0), len(setting.data))
    noise_sd = setting.noise_sd(setting.exact.evaluate(typical[None], like))
    local = whole = fit_globally(setting, sample, like, noise_sd, TRANSFORMS, None, capacity)
    for _ in range(_TURNS):
        before, local = local, _refocus(sample, whole, local, TRANSFORMS, capacity)
        old, new = (set(own.rows[: own.runs.core].tolist()) for own in (before, local))
        change = local.target.likelihood.log_sd - before.target.likelihood.log_sd
        settled = len(old ^ new) <= _SETTLED * len(new) and abs(change) < _SETTLED
        if len(new) == len(sample.y) or (settled and before is not whole):
            break
    return Fits(whole, local, 0)


def refitted(
    fits: Fits, sample: Sample, capacity: int, globally: bool, final: bool = False
) -> Fits:
    """The `fits` with new runs; the global process only if `globally`.

    Each process tries another transform every other time, and all of them if the fit is `final`.
    """
    whole, local, refits = fits
    turn = None if refits % 2 else refits // 2
    if globally:
        setting, transforms = local.setting, TRANSFORMS if final else _contenders(whole, turn)
        known = local.best, local.runs.noise_sd
        whole = fit_globally(setting, sample, *known, transforms, whole, capacity)
    transforms = TRANSFORMS if final else _contenders(local, turn)
    return Fits(whole, _refocus(sample, whole, local, transforms, capacity), refits + 1)

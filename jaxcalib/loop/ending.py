"""The end of a loop that follows the posterior: its draws, and what is known of their error."""

import numpy as np

from jaxcalib.acquisition.batch import Obstacles, Planner
from jaxcalib.acquisition.rivals import find_rivals
from jaxcalib.inference.local import conclusion
from jaxcalib.inference.local.focus import ROUGH, Focus
from jaxcalib.inference.local.tracking import Fits
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.surrogate_findings import SurrogateCheck
from jaxcalib.loop import track_record
from jaxcalib.loop.goal import Stage
from jaxcalib.loop.posterior_goal import PosteriorGoal

# The final covariance is multiplied by at most this, however wrong the last predictions were.
_MOST_WIDENING = 30.0
# The posterior is cut short if this share of its draws lies beyond this share of the local radius.
_AT_EDGE, _EDGE = 0.02, 0.9


def _reaches_edge(local: Focus, draws: np.ndarray) -> bool:
    return bool(1 - local.holds(local.setting.unit(draws), _EDGE).mean() > _AT_EDGE)


def final_posterior(
    stage: Stage, goal: PosteriorGoal, fits: Fits, obstacles: Obstacles
) -> Posterior:
    """The posterior of the last `fits`."""
    finished, failures, setting = stage.ledger.finished, obstacles.failing, fits.local.setting
    inflation = track_record.inflation(fits.local, finished)
    wide = Planner(stage.key(1), fits.local, obstacles)
    divergence = wide.error.divergence() * inflation
    # An error that the covariance accounts for moves the posterior by half a nat a parameter at
    # most. A misfit multiplies its effect, and the covariance must then be larger to hold it.
    widening = min(max(inflation, 2 * divergence / len(setting.free)), _MOST_WIDENING)
    rough = conclusion.population(stage.key(2), fits.local, failures, ROUGH)[0]
    local = fits.local.frozen_over(rough, widening)
    draws, log_evidence = conclusion.chains(stage.key(3), local, failures)
    pooled = draws.reshape(-1, draws.shape[2])

    undefined = failing = 0.0
    if failures is not None:
        unmasked = local.draw(stage.key(0), None, 1.0, ROUGH)[1]
        undefined = float(failures.contains(setting.unit(setting.prior_draws)).mean())
        failing = float(failures.contains(setting.unit(unmasked)).mean())
    random = track_record.is_random(finished)
    own_scatter = random or track_record.is_rough(local)
    rivals = find_rivals(fits.local, fits.whole, wide.draws, failures)
    check = SurrogateCheck(
        divergence,
        *track_record.check_error(local, track_record.last_checks(finished)),
        roughness=track_record.left_out_error(local, finished) if own_scatter else 0.0,
        random=random,
        failing=failing,
        unexplored=rivals.promising
        or _reaches_edge(local, pooled)
        or track_record.is_too_short(local),
    )
    runs = stage.ledger.runs()
    return Posterior.restore(
        conclusion.examination(local, pooled),
        draws,
        problem=goal.problem(
            conclusion.surrogate(goal.input_transform, runs, local, fits.whole, pooled, failures)
        ),
        data=goal.data,
        sampler="smc",
        divergences=0,
        log_evidence=log_evidence,
        undefined=undefined,
        check=check,
    )

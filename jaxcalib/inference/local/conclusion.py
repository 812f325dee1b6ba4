"""From the last fits of a calibration to its draws, their examination and its surrogate."""

from functools import partial

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import logsumexp

from jaxcalib.data import Runs
from jaxcalib.inference.diagnostics import diagnose
from jaxcalib.inference.examination import Examination, Linearised, examine
from jaxcalib.inference.local.focus import Focus
from jaxcalib.inference.local.sampler import POPULATION
from jaxcalib.inference.sample import USUAL
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, PaddedProcess
from jaxcalib.surrogate.training import TrainingSet

# Multiples of SMC's usual moves: at first, and if the populations then disagree.
_EFFORTS = 0.4, 4.0
# The local process is trusted up to this multiple of its largest variance over the posterior.
_TRUST = 4.0
# Few spread runs set the global process's error bars, and its errors have heavy tails, so their
# variance is multiplied by this.
_GLOBAL_INFLATION = 2.0


def population(
    key: PRNGKeyArray, focus: Focus, failures: FailureRegion | None, effort: float
) -> tuple[np.ndarray, float]:
    """One population's values, and its log evidence."""
    particles, values = focus.draw(key, failures, 1.0, effort)
    if particles.power < 1:
        raise ValueError(
            "No posterior could be found: near the best runs the likelihood is NaN or zero, or the "
            "simulator fails. Check the units of y and of noise_sd, and the failed runs."
        )
    return values, float(particles.log_evidence)


def chains(
    key: PRNGKeyArray, focus: Focus, failures: FailureRegion | None
) -> tuple[np.ndarray, float]:
    """Draws `[chain, draw, value]` from independent populations, and the log evidence."""
    count = USUAL.chains * -(-USUAL.draws // POPULATION)
    for attempt, effort in enumerate(_EFFORTS):
        keys = (jax.random.fold_in(key, attempt * count + index) for index in range(count))
        values, evidences = zip(
            *(population(k, focus, failures, effort) for k in keys), strict=True
        )
        draws = np.reshape(values, (USUAL.chains, -1, values[0].shape[1]))
        draws = draws[:, np.linspace(0, draws.shape[1] - 1, USUAL.draws).astype(int)]
        if diagnose(draws).comfortable:
            break
    return draws, float(logsumexp(evidences) - np.log(count))


def _linearise(focus: Focus, draws: np.ndarray, probes: np.ndarray) -> Linearised:
    likelihood, here = focus.target.likelihood, focus.evaluate(draws)
    steps = np.eye(len(probes), draws.shape[1]) * probes[:, None]
    outputs = focus.outputs(draws)

    def differences(step: np.ndarray) -> tuple[np.ndarray, ...]:
        """How both kinds of residual fall, and the log likelihood rises."""
        change = focus.outputs(draws + step) - outputs
        moved, rise = likelihood.evaluate(outputs + change, draws), here.gradient * change
        return here.residuals - moved.residuals, here.widened - moved.widened, rise.sum(axis=1)

    by_kind = zip(*map(differences, steps), strict=True)
    exact, widened, score = (np.stack(each, axis=-1) / probes for each in by_kind)
    data, seen = likelihood.data, focus.setting.seen.ravel()
    growth = 1 + np.exp(2 * (likelihood.log_sd - here.log_sd))[:, None] * (
        likelihood.variances @ likelihood.axes**2
    )
    missed = np.where(seen, np.asarray(data.y).ravel() - outputs, 0.0)
    return Linearised(
        missed / here.sd / np.sqrt(growth),
        here.widened,
        here.log_likelihood,
        widened,
        score,
        exact.swapaxes(1, 2) @ exact,
        (1 - 1 / growth[:, seen]).mean(axis=1),
    )


def examination(focus: Focus, draws: np.ndarray) -> Examination:
    """The examination of the posterior `draws[K, values]` of `focus`."""
    focus = focus.unpooled()
    return examine(focus.setting.problem, focus.setting.data, draws, partial(_linearise, focus))


def surrogate(
    inputs: InputTransform,
    runs: Runs,
    local: Focus,
    whole: Focus,
    draws: np.ndarray,
    failures: FailureRegion | None,
) -> LocalSurrogate:
    """The surrogate of `runs` that is `local` over the posterior `draws`, and `whole` elsewhere."""
    unit = local.setting.unit(draws[:: len(draws) // POPULATION + 1])
    trusted = _TRUST * local.variances(unit).max()
    parts = (
        PaddedProcess.of(local.process, local.rows),
        PaddedProcess.of(whole.process.inflated(_GLOBAL_INFLATION), whole.rows),
    )
    scalar = runs.y.ndim == 1
    return LocalSurrogate(inputs, TrainingSet.of(runs), scalar, *parts, trusted, failures=failures)

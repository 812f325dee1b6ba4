"""From the last fits of a calibration to its draws, their checks and its surrogate."""

from functools import partial
from itertools import islice

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import logsumexp

from jaxcalib._util.keys import host_keys
from jaxcalib.data import Runs
from jaxcalib.inference.checks import Linearised, PosteriorChecks, check_posterior
from jaxcalib.inference.diagnostics import diagnose, thinned
from jaxcalib.inference.local.fitted import FittedProcess
from jaxcalib.inference.local.hamiltonian import log_evidence
from jaxcalib.inference.local.sampler import POPULATION
from jaxcalib.inference.samplers import DEFAULT_SIZE
from jaxcalib.inference.smc import Particles
from jaxcalib.surrogate.failures import FailureRegion
from jaxcalib.surrogate.inputs import InputTransform
from jaxcalib.surrogate.local.surrogate import LocalSurrogate, PaddedProcess

# Multiples of SMC's usual moves: at first, and if the populations then disagree.
_EFFORTS = 0.4, 4.0
# The local process is trusted up to this multiple of its largest variance over the posterior.
_TRUST = 4.0
# Few spread runs set the global process's error bars, and its errors have heavy tails, so their
# variance is multiplied by this.
_GLOBAL_INFLATION = 2.0


def population(
    key: PRNGKeyArray, fitted: FittedProcess, failures: FailureRegion | None, effort: float
) -> tuple[Particles, np.ndarray]:
    """One population, and its values."""
    particles, values = fitted.draw(key, failures, 1.0, effort)
    if particles.power < 1:
        raise ValueError(
            "No posterior could be found: near the best runs the likelihood is NaN or zero, or the "
            "simulator fails. Check the units of y and of noise_sd, and the failed runs."
        )
    return particles, values


def chains(
    key: PRNGKeyArray, fitted: FittedProcess, failures: FailureRegion | None
) -> tuple[np.ndarray, float]:
    """Draws `[chain, draw, value]` from independent populations, and the log evidence."""
    count = DEFAULT_SIZE.chains * -(-DEFAULT_SIZE.draws // POPULATION)
    keys = host_keys(key)
    for effort in _EFFORTS:
        populations = [population(k, fitted, failures, effort) for k in islice(keys, count)]
        particles, values = zip(*populations, strict=True)
        draws = np.reshape(values, (DEFAULT_SIZE.chains, -1, values[0].shape[1]))
        draws = np.stack([thinned(chain, DEFAULT_SIZE.draws) for chain in draws])
        if diagnose(draws).well_mixed:
            break
    if fitted.setting.many:
        z = np.concatenate([each.z for each in particles])
        return draws, log_evidence(next(keys), fitted.target, failures, z)
    return draws, float(logsumexp([each.log_evidence for each in particles]) - np.log(count))


def _linearise(fitted: FittedProcess, draws: np.ndarray, probes: np.ndarray) -> Linearised:
    likelihood, here = fitted.target.likelihood, fitted.evaluate(draws)
    steps = np.eye(len(probes), draws.shape[1]) * probes[:, None]
    outputs = fitted.outputs(draws)

    def differences(step: np.ndarray) -> tuple[np.ndarray, ...]:
        """The change in both kinds of residual, the log likelihood and the log sds, over a step."""
        change = fitted.outputs(draws + step) - outputs
        moved, rise = likelihood.evaluate(outputs + change, draws), here.gradient * change
        spread = np.zeros(here.sd.shape)
        if not likelihood.problem.constant_covariance:
            spread = np.log(likelihood.evaluate(outputs + change, draws + step).sd / here.sd)
        residuals = here.residuals - moved.residuals, here.widened - moved.widened
        return *residuals, rise.sum(axis=1), spread

    by_kind = zip(*map(differences, steps), strict=True)
    exact, widened, score, spread = (np.stack(each, axis=-1) / probes for each in by_kind)
    seen = fitted.setting.seen.ravel()
    growth = 1 + np.exp(2 * (likelihood.log_sd - here.log_sd))[:, None] * (
        likelihood.variances @ likelihood.axes**2
    )
    return Linearised(
        here.standardised / np.sqrt(growth),
        here.widened,
        here.log_likelihood,
        widened,
        score,
        exact.swapaxes(1, 2) @ exact,
        (1 - 1 / growth[:, seen]).mean(axis=1),
        outputs,
        spread,
    )


def checks(fitted: FittedProcess, draws: np.ndarray) -> PosteriorChecks:
    """The posterior checks of the `draws[K, values]` of `fitted`."""
    fitted = fitted.unpooled()
    return check_posterior(
        fitted.setting.problem, fitted.setting.data, draws, partial(_linearise, fitted)
    )


def surrogate(
    inputs: InputTransform,
    runs: Runs,
    local: FittedProcess,
    whole: FittedProcess,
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
    return LocalSurrogate.of(inputs, runs, *parts, trusted, failures)

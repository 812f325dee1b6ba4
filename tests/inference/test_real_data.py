"""Public data, against published posteriors."""

import numpy as np
import pytest

import jaxcalib as jc
from tests import real_cases
from tests.cases import KEY

pytestmark = pytest.mark.filterwarnings("ignore:.*(extrapolat|not finite)")


def held_out(problem, data, out):
    """The errors at the rows left `out`, and whether each lies in its 95% band."""
    x, y = np.asarray(data.x), np.asarray(data.y)
    posterior = jc.sample_posterior(KEY, problem, jc.Observations(x[~out], y[~out]))
    found = posterior.predict(KEY, x[out], noise=True)
    low, high = found.band()
    return found.mean - y[out], (low < y[out]) & (y[out] < high)


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        (real_cases.mesquite, "mesquite-logmesquite_logvolume"),
        pytest.param(
            real_cases.lynx_and_hare, "hudson_lynx_hare-lotka_volterra", marks=pytest.mark.slow
        ),
    ],
)
# The reference models take errors as independent. But the mesquite bushes are listed by site, and
# the pelts' errors drift.
@pytest.mark.filterwarnings("ignore:.*pattern along (the order of the rows|x)")
@pytest.mark.slow
def test_references(case, reference):
    draws = jc.sample_posterior(KEY, *case()).pooled
    mean, sd = real_cases.reference(reference)
    assert (np.abs(draws.mean(axis=0) - mean) < 0.1 * sd).all()
    assert (np.abs(draws.std(axis=0) / sd - 1) < 0.1).all()


@pytest.mark.slow
def test_flooding_is_not_identifiable():
    assert "identif" in " ".join(jc.sample_posterior(KEY, *real_cases.flooding()).verdict)


@pytest.mark.slow
def test_the_wiffle_ball_needs_a_discrepancy():
    assert "cannot match" in str(jc.sample_posterior(KEY, *real_cases.wiffle_ball(None)))
    problem, data = real_cases.wiffle_ball(jc.Discrepancy())
    errors, covered = held_out(problem, data, np.arange(len(data)) % 3 == 1)
    # Each height has three drops, so two of them predict the third with this mean square.
    x, y = np.ravel(data.x), np.asarray(data.y)
    scatter = 1.5 * np.mean([y[x == height].var(ddof=1) for height in set(x)])
    assert covered.mean() >= 0.85 and np.mean(errors**2) < scatter


@pytest.mark.slow
def test_spot_welds_at_settings_left_out():
    problem, data = real_cases.spot_weld()
    setting = np.unique(data.x, axis=0, return_inverse=True)[1].ravel()
    covered = np.concatenate([held_out(problem, data, setting % 4 == k)[1] for k in range(4)])
    assert 0.9 <= covered.mean() <= 0.99

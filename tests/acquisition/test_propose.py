import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.spatial.distance import pdist

import jaxcalib as jc
from tests.cases import KEY, at, kriging

RULES = jc.rules
GRID = 5 + (np.arange(200) + 0.5) / 20


def look_ahead(wave, runs):
    """For each run, by quadrature over its unknown output: the variance that it would remove from
    the likelihood, integrated over theta; and the posterior mean of the nats that it reveals."""
    outputs, chances = np.polynomial.hermite_e.hermegauss(60)
    removed, nats, mass = np.zeros(len(runs)), np.zeros(len(runs)), 0.0
    for theta in GRID:
        mean, covariance = kriging(wave.surrogate, np.concatenate([at(wave.data.x, [theta]), runs]))
        before, residual = covariance[:9, :9] + 0.09 * np.eye(9), np.asarray(wave.data.y) - mean[:9]
        now = stats.multivariate_normal(cov=before).pdf(residual)
        mass += now
        for index, link in enumerate(covariance[9:, :9] / np.sqrt(np.diag(covariance)[9:, None])):
            after = before - np.outer(link, link)
            later = stats.multivariate_normal(cov=after).pdf(residual - np.outer(outputs, link))
            removed[index] += chances @ later**2 / chances.sum() - now**2
            nats[index] += now * 0.5 * (np.linalg.slogdet(before)[1] - np.linalg.slogdet(after)[1])
    return removed, nats / mass


@pytest.mark.parametrize(
    ("rule", "measure"), [(RULES.EIVAR(caution=1), 0), (RULES.Information(), 1)]
)
@pytest.mark.slow
def test_the_proposal_is_as_good_as_the_best_by_brute_force(wave, rule, measure):
    proposal = jc.propose_runs(KEY, wave.problem, wave.data, rule=rule)
    rivals = np.concatenate([at(wave.data.x, [theta]) for theta in np.linspace(11, 13, 7)])
    merits = look_ahead(wave, np.concatenate([np.column_stack(tuple(proposal)), rivals]))
    assert merits[measure][0] > 0.9 * merits[measure].max()
    assert_allclose(proposal.gain, merits[1][0], rtol=0.15)


def test_the_default_is_near_the_greatest_mutual_information_by_quadrature(wave):
    proposal = jc.propose_runs(KEY, wave.problem, wave.data)
    rivals = [at(wave.data.x, [theta]) for theta in np.linspace(11, 13, 7)]
    runs, parts = np.concatenate([np.column_stack(tuple(proposal)), *rivals]), []
    for theta in GRID:
        mean, covariance = kriging(wave.surrogate, np.concatenate([at(wave.data.x, [theta]), runs]))
        before, residual = covariance[:9, :9] + 0.09 * np.eye(9), np.asarray(wave.data.y) - mean[:9]
        pull = np.linalg.solve(before, covariance[:9, 9:])
        sd = np.sqrt(np.diag(covariance)[9:] - (pull * covariance[:9, 9:]).sum(axis=0))
        parts.append(
            (stats.multivariate_normal(cov=before).pdf(residual), mean[9:] + residual @ pull, sd)
        )
    mass, means, sds = map(np.array, zip(*parts, strict=True))
    mass, y = mass / mass.sum(), np.linspace(-30, 30, 3001)[:, None]
    mixtures = (stats.norm(m, s).pdf(y) @ mass for m, s in zip(means.T, sds.T, strict=True))
    entropies = np.array([0.02 * special.entr(density).sum() for density in mixtures])
    gains = entropies - mass @ stats.norm(means, sds).entropy()
    assert gains[0] > 0.85 * gains.max()


def test_a_batch_spreads_out_and_pending_and_failed_runs_are_avoided(wave):
    def distances(first, second):
        return np.abs(np.column_stack(tuple(first)) - np.column_stack(tuple(second))).max()

    x, theta = jc.propose_runs(KEY, wave.problem, wave.data, count=4)
    assert np.isin(x, wave.data.x).all() and pdist(np.column_stack([x, theta])).min() > 0.05
    first = x[:1], theta[:1]
    for option in "pending", "failed":
        assert (
            distances(jc.propose_runs(KEY, wave.problem, wave.data, **{option: first}), first)
            > 0.05
        )


def test_largest_variance_needs_no_data(wave):
    x, theta = jc.propose_runs(KEY, wave.problem, None, rule=RULES.MaxVariance())
    others = wave.surrogate.predict(*jc.plan_runs(KEY, wave.domain, wave.prior, 500)).variance
    assert wave.surrogate.predict(x, theta).variance.max() > 0.9 * others.max()


@pytest.mark.parametrize("points", ["variance", "tradeoff"])
def test_expected_improvement_against_plain_sampling(wave, points):
    def squares(theta):
        mean, covariance = kriging(wave.surrogate, at(wave.data.x, [theta]))
        draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 4000, method="eigh")
        return ((draws - np.asarray(wave.data.y)) ** 2).sum(axis=1)

    least = min(squares(theta).mean() for theta in wave.surrogate.runs.theta[:, 0].tolist())
    x, theta = jc.propose_runs(KEY, wave.problem, wave.data, rule=RULES.ExpectedImprovement(points))
    gains = [np.maximum(least - squares(t), 0).mean() for t in [theta.item(), *GRID[::2]]]
    assert gains[0] > 0.9 * max(gains)
    merit = np.asarray(wave.surrogate.predict(wave.data.x, theta[0]).variance)
    if points == "tradeoff":
        merit = merit * np.var(
            [kriging(wave.surrogate, at(wave.data.x, [t]))[0] for t in GRID], axis=0
        )
    assert x.item() == wave.data.x[merit.argmax(), 0]


@pytest.mark.slow
def test_expected_improvement_at_all_points_finishes_one_theta_first(wave):
    data = wave.example.measure(KEY, [0.1, 0.3, 0.8])
    x, theta = jc.propose_runs(KEY, wave.problem, data, 4, rule=RULES.ExpectedImprovement("all"))
    assert x[:3, 0].tolist() == [0.1, 0.3, 0.8] and len(set(theta[:3, 0].tolist())) == 1
    assert theta[3] != theta[0]


def test_an_unbeatable_incumbent_still_leads_to_its_neighbourhood(wave):
    # The data equal runs that were made, and the noise is tiny: nothing is likely to improve.
    y = jax.vmap(wave.code, (0, None))(wave.data.x, np.array([12.0]))
    surrogate = wave.surrogate.update(jc.Runs(wave.data.x, np.full(9, 12.0), y))
    problem, data = jc.Problem(surrogate, wave.prior, 1e-3), jc.Observations(wave.data.x, y)
    assert (
        abs(jc.propose_runs(KEY, problem, data, rule=RULES.ExpectedImprovement()).theta.item() - 12)
        < 0.01
    )


def test_an_exact_model_has_nothing_to_propose(wave):
    with pytest.raises(TypeError, match="surrogate"):
        jc.propose_runs(KEY, wave.example.problem, wave.data)


def test_what_is_left_and_gained_does_not_depend_on_the_rules_caution(wave):
    # With 25 runs, counting the failed one, the default rule inflates the variance.
    proposal = jc.propose_runs(KEY, wave.problem, wave.data, failed=([[0.0]], [[5.0]]))
    nats, weights = [], []
    for theta in GRID:
        mean, covariance = kriging(wave.surrogate, at(wave.data.x, [theta]))
        nats.append(0.5 * np.linalg.slogdet(np.eye(9) + covariance / 0.09)[1])
        density = stats.multivariate_normal(mean, covariance + 0.09 * np.eye(9))
        weights.append(density.pdf(wave.data.y) ** 0.5)
    assert_allclose(proposal.left, np.average(nats, weights=weights), rtol=0.05)
    gain = look_ahead(wave, np.column_stack(tuple(proposal)))[1]
    assert_allclose(proposal.gain, gain, rtol=0.15)


@pytest.mark.slow
def test_a_batch_does_not_pile_up_where_the_best_fit_is_at_a_bound():
    prior, times = jc.Prior({"a": (1, 3), "b": (0.2, 2)}), np.array([0.3, 1, 2, 4])
    theta = np.asarray(jc.maximin_lhs(KEY, prior.box(), 30))
    runs = jc.Runs(None, theta, theta[:, :1] * np.exp(-theta[:, 1:] * times))
    problem = jc.Problem(jc.fit_surrogate(KEY, runs, jc.Box({}), prior), prior, 0.005)
    data = jc.Observations(None, 3.6 * np.exp(-0.1 * times)[None])
    chosen = np.asarray(jc.propose_runs(KEY, problem, data, count=8).theta)
    assert pdist(chosen).min() > 0.01
    assert np.abs(chosen - [3, 0.2]).max(axis=1).min() < 0.02
    misfit = ((np.asarray(runs.y) - data.y) ** 2).sum(axis=1)
    fits = ((chosen[:, :1] * np.exp(-chosen[:, 1:] * times) - data.y) ** 2).sum(axis=1)
    assert np.median(fits) < np.quantile(misfit, 0.25)


def test_another_kind_of_surrogate_is_served_by_a_global_one_of_its_runs(wave):
    class Flat(jc.Surrogate):
        length_scales = nugget_sd = validate = update = None

        def mean(self, x, theta):
            return 0 * x[:, 0]

    flat = Flat(wave.surrogate.inputs, wave.surrogate.training, True)
    found, expected = (
        jc.propose_runs(KEY, jc.Problem(model, wave.prior, wave.noise_sd), wave.data)
        for model in (flat, wave.surrogate)
    )
    assert_allclose([*found.gain, found.left], [*expected.gain, expected.left], rtol=0.1)

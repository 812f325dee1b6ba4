import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import qmc

import jaxcalib as jc
from tests.cases import KEY

CUBE = jc.Box(dict.fromkeys("abc", (0, 1)))
seeds = st.integers(0, 2**31)


@given(seeds)
def test_scrambled_sobol_points_remain_a_net(seed):
    points = np.asarray(jc.sobol(jax.random.key(seed), CUBE, 64))
    for bits in range(7):
        counts = np.histogram2d(*points.T[:2], [2**bits, 2 ** (6 - bits)], [(0, 1)] * 2)[0]
        assert (counts == 1).all()


def test_scrambles_are_unbiased_and_far_better_than_random():
    points = jax.vmap(lambda key: jc.sobol(key, CUBE, 256))(jax.random.split(KEY, 200))
    errors = np.asarray(points).prod(axis=2).mean(axis=1) - 1 / 8
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(200)
    assert errors.std() < 0.1 * np.sqrt((1 / 27 - 1 / 64) / 256)


@given(seeds)
def test_the_hypercube_is_latin_and_spread_out(seed):
    points = np.asarray(jc.maximin_lhs(jax.random.key(seed), CUBE, 20))
    assert (np.arange(20) == np.sort((20 * points).astype(int), axis=0).T).all()
    sampler = qmc.LatinHypercube(3, rng=seed)
    assert pdist(points).min() > max(pdist(sampler.random(20)).min() for _ in range(50))


def test_log_ranges_are_filled_in_logs():
    x = jc.maximin_lhs(KEY, jc.Box({"k": (1e-3, 1e3)}, log=["k"]), 6)
    assert sorted(np.floor(np.log10(x[:, 0]))) == [-3, -2, -1, 0, 1, 2]

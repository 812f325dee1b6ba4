import jax
import numpy as np
import pytest
from scipy import stats

from jaxcalib.keys import quick


@pytest.mark.parametrize(
    "make", [jax.random.key, jax.random.PRNGKey, lambda s: jax.random.key(s, impl="rbg")]
)
def test_neighbouring_seeds_splits_and_folds_are_independent_and_uniform(make):
    first, second = quick(make(0)), quick(make(1))
    keys = [
        first,
        second,
        *jax.random.split(first),
        *(jax.random.fold_in(first, i) for i in range(2)),
    ]
    streams = np.array([jax.random.uniform(key, (20_000,)) for key in keys])
    assert len(np.unique(streams)) == streams.size
    assert stats.kstest(streams.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(streams[:, 1:], streams[:, :-1]) - np.eye(12)).max() < 0.03


def test_no_two_seeds_share_a_stream():
    def words(seed):
        key = quick(jax.random.key(seed))
        keys = [*jax.random.split(key), *(jax.random.fold_in(key, i) for i in range(2))]
        return [jax.random.key_data(own)[0] for own in keys] + list(
            jax.random.bits(key, (2,), "uint32")
        )

    found = np.array([words(seed) for seed in range(20)])
    assert len(np.unique(found)) == found.size


def test_a_quick_key_stays_as_it_is():
    key = quick(jax.random.key(3))
    assert quick(key) == key == jax.jit(quick)(key) == jax.jit(quick)(jax.random.PRNGKey(3))


def test_a_seed_is_not_mistaken_for_a_key():
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        quick(0)

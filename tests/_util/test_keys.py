import jax
import numpy as np
import pytest

import jaxcalib as jc


def test_both_of_jaxs_kinds_of_key_give_the_same_draws():
    prior = jc.Prior({"a": (0, 1)})
    expected = prior.sample(jax.random.key(3), 4)
    np.testing.assert_array_equal(prior.sample(jax.random.PRNGKey(3), 4), expected)
    traced = jax.jit(lambda key: prior.sample(key, 4))(jax.random.PRNGKey(3))
    np.testing.assert_allclose(traced, expected)


@pytest.mark.parametrize("wrong", [0, np.arange(2.0), jax.random.split(jax.random.key(0))])
def test_only_one_key_is_taken_for_a_key(wrong):
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        jc.Prior({"a": (0, 1)}).sample(wrong, 4)

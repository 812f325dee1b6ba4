"""Random keys that cost next to nothing to compile.

On a CPU each use of JAX's default generator takes a few tenths of a second to compile, which was a
fifth of what users waited for. SplitMix64 (Steele, Lea and Flood 2014) is a handful of integer
operations that fuse into their neighbours. Every `jax.random` function accepts these keys.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PRNGKeyArray

from jaxcalib.arrays import require_float64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: Array) -> Array:
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


def _stream(words: Array, purpose: int, counter: Array) -> Array:
    """Numbers from a key's two words. Bits, splits and folds each have a stream of their own."""
    start = _mix(_state(words) + np.uint64(purpose))
    return _mix(start + (counter.astype(jnp.uint64) + 1) * _GOLDEN)


def _state(words: Array) -> Array:
    return (words[0].astype(jnp.uint64) << 32) | words[1].astype(jnp.uint64)


def _words(state: Array) -> Array:
    return jnp.stack([state >> 32, state], axis=-1).astype(jnp.uint32)


def _counter(shape: Sequence[int]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape)


def _seed(seed: Array) -> Array:
    return _words(_mix(seed.astype(jnp.uint64) + _GOLDEN))


def _split(words: Array, shape: Sequence[int]) -> Array:
    return _words(_stream(words, 1, _counter(shape)))


def _fold_in(words: Array, data: Array) -> Array:
    return _words(_stream(words, 2, data))


def _bits(words: Array, width: int, shape: Sequence[int]) -> Array:
    return (_stream(words, 0, _counter(shape)) >> (64 - width)).astype(f"uint{width}")


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=jax.jit(_seed),
    split=jax.jit(_split, static_argnums=1),
    fold_in=jax.jit(_fold_in),
    random_bits=_bits,
    name="jaxcalib_splitmix",
    tag="splitmix",
)


@jax.jit
def _adopted(words: Array) -> PRNGKeyArray:
    """A quick key from the words of another kind of key.

    JAX's keys hold their seed as it is. Unmixed, neighbouring seeds would share their streams.
    """
    own = _words(_mix(_state(words)))
    for word in words[2:]:
        own = _fold_in(own, word)
    return jax.random.wrap_key_data(own, impl=_SPLITMIX)


def seeded(seed: int | Array) -> PRNGKeyArray:
    """A quick key from an integer."""
    return jax.random.key(seed, impl=_SPLITMIX)


def quick(key: PRNGKeyArray) -> PRNGKeyArray:
    """The quick key that stands for a user's `key`, of whichever kind; a quick key is unchanged."""
    require_float64()
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise TypeError(
            f"The first argument is a random key, such as jax.random.key(0); got {key!r}."
        )
    return key if jax.random.key_impl(key) == _SPLITMIX else _adopted(words)


def numpy_generator(key: PRNGKeyArray) -> np.random.Generator:
    """A generator for choices made on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))

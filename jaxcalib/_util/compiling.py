"""Compiler and thread settings for loops on the host that make many small calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
from threadpoolctl import ThreadpoolController

from jaxcalib._util.process import compiler_options


def host_jit(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a function that only the host calls, with options that compile it sooner."""
    return jax.jit(fn, compiler_options=compiler_options(), **options)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[Any]:
    """A block for small matrices, on which BLAS's threads would only fight XLA's."""
    return _thread_pools().limit(limits=1, user_api="blas")

"""Find out why a criterion is not finite."""

import jax
import numpy as np
from jaxtyping import Array

from jaxcalib._util.mapping import blocked
from jaxcalib.design.objective import Question
from jaxcalib.problem.problem import Problem


def explain_undefined(question: Question, x: Array) -> ValueError:
    """The error for a criterion that is not finite at `x`, naming the cause."""
    problem = question.problem
    z = problem.unknowns.latent_sample(jax.random.key(0), 16384)
    values = np.asarray(jax.vmap(problem.unknowns.from_latent)(z))
    mean, variance = (
        np.asarray(part).reshape(len(z), len(x), -1)
        for part in blocked(lambda v: _moments(problem, x, v), values, problem.cost(x))
    )
    for bad, cause, mend in (
        (~np.isfinite(mean), "The model is NaN or not finite", "mend the model there"),
        (~(variance > 0), "The noise sd is zero or NaN", "give the noise a floor"),
    ):
        if bad.any():
            draw, row, _ = np.argwhere(bad)[0]
            where = ", ".join(
                f"{n} = {v:.4g}" for n, v in zip(problem.names, values[draw], strict=True)
            )
            return ValueError(
                f"{cause} on {bad.any(axis=(1, 2)).mean():.1%} of the prior, such as {where} at "
                f"x = {np.asarray(x)[row]}. Narrow the prior or the domain, or {mend}."
            )
    return ValueError(
        f"The criterion is not finite at x = {np.asarray(x).tolist()}. The model may overflow far "
        "out in the prior, or its derivative or your own psi or loss may not be finite there."
    )


def _moments(problem: Problem, x: Array, values: Array) -> tuple[Array, Array]:
    gaussian = problem.gaussian(x, values)
    return gaussian.mean, gaussian.variance

"""Designs for a decision: adaptive campaigns, sensors among many outputs, and targets.

python -m benchmarks.decisions [source sensors criteria] [--campaigns 200]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

import jaxcalib as jc
from benchmarks.timing import clock, seconds

KEY, STEPS, CONTRASTS = jax.random.key(0), 30, 10**6


def signal(x, theta):
    return jnp.log(0.1 + 1 / (1e-4 + (x[0] - theta[0]) ** 2 + (x[1] - theta[1]) ** 2))


@jax.jit
def contrastive_bound(key, truth, x, y):
    """One campaign's term of the sequential contrastive lower bound (Foster et al. 2021)."""
    theta = jnp.column_stack([truth, jax.random.uniform(key, (2, CONTRASTS))])
    # Single precision resolves these distances, and its logarithm is several times quicker.
    theta, x, y = (part.astype(jnp.float32) for part in (theta, x, y))
    fits = -sum((y[step] - signal(x[step], theta)) ** 2 for step in range(STEPS)) / (2 * 0.5**2)
    return fits[0] - logsumexp(fits) + np.log(CONTRASTS + 1)


def report_bound(label, truth, x, y):
    rows = zip(jax.random.split(KEY, len(truth)), truth, x, y, strict=True)
    terms = np.array([contrastive_bound(*row) for row in rows])
    print(f"{label}: {terms.mean():.2f} ± {terms.std() / len(terms) ** 0.5:.2f} nats")


def source(count):
    """Source location as in ALINE (Huang et al. 2025), where random points gain 5.17 nats."""
    rng = np.random.default_rng(0)
    truth, x = rng.random((count, 2)), rng.random((count, STEPS, 2))
    y = signal(x.T, truth.T[:, None]).T + 0.5 * rng.normal(size=x.shape[:2])
    report_bound("random", truth, x, y)
    problem = jc.Problem(signal, jc.Prior({"east": (0, 1), "north": (0, 1)}), 0.5)
    arguments = KEY, problem, jc.Box({"x": (0, 1), "y": (0, 1)}), STEPS, count
    _, first = clock(
        lambda: jax.jit(jc.simulate_campaigns, static_argnums=(3, 4)).lower(*arguments).compile()
    )
    campaigns, time = clock(lambda: jc.simulate_campaigns(*arguments))
    report_bound("adaptive", campaigns.truth, campaigns.x, campaigns.y)
    print(
        campaigns,
        f"{seconds(time / count / STEPS)} a step; compiling takes {seconds(first)}",
    )


def sensors(_):
    """Ten of 10,000 outputs: a plume of 6 parameters, at 100 wells and 100 times."""
    place, time = (
        grid.ravel() for grid in np.meshgrid(np.linspace(1, 20, 100), np.arange(1.0, 101))
    )

    def plume(x, theta):
        mass, speed, spread, decay, origin, background = theta
        exponent = (place - origin - speed * time) ** 2 / (4 * spread * time) + decay * time
        return mass * jnp.exp(-exponent) / jnp.sqrt(spread * time) + background

    ranges = {"mass": (5, 15), "speed": (0.1, 0.3), "spread": (0.1, 0.5), "decay": (0, 0.02)}
    prior, none = jc.Prior(ranges | {"origin": (-1, 1), "background": (0, 0.5)}), jc.Box({})
    x, theta = jc.plan_runs(KEY, none, prior, 100)
    runs = jc.Runs(x, theta, jax.vmap(plume)(x, theta))
    surrogate, fitting = clock(lambda: jc.fit_surrogate(KEY, runs, none, prior))
    for label, model in ("exact", plume), (f"100 runs, fitted in {seconds(fitting)}", surrogate):
        problem = jc.Problem(model, prior, 0.1)
        calls = [clock(lambda problem=problem: jc.choose_outputs(KEY, problem, 10)) for _ in "12"]
        print(
            f"{label}: first {seconds(calls[0][1])}, warm {seconds(calls[1][1])}; {calls[0][0].score}"
        )


def criteria(_):
    """Each criterion of a target beside plain KL, on two decays: a first call, then a warm one."""

    def model(x, theta):
        return (
            theta[0] * jnp.exp(-theta[1] * x[0]) + theta[2] * jnp.exp(-theta[3] * x[0]) + theta[4]
        )

    def later(theta):
        return model([12.0], theta)

    ranges = {"a": (1, 2), "fast": (1, 3), "b": (0.5, 1), "slow": (0.05, 0.3), "floor": (0, 0.2)}
    problem, domain, C = (
        jc.Problem(model, jc.Prior(ranges), 0.05),
        jc.Box({"t": (0, 8)}),
        jc.criteria,
    )
    x = np.linspace(0, 8, 6)[:, None]
    for criterion in (
        C.KL(),
        C.KL(target=later),
        C.SOV(target=later),
        C.Fisher("trace_inverse", target=later),
    ):
        objective = jax.jit(jc.design_objective(KEY, problem, criterion, len(x)))
        calls = {
            "score": lambda c=criterion: jc.score_design(KEY, problem, x, c),
            "jit": lambda objective=objective: objective(x),
            "search": lambda c=criterion: jc.optimize_design(KEY, problem, domain, len(x), c),
        }
        times = (
            f"{name} {seconds(clock(fn)[1])}, {seconds(clock(fn)[1])}" for name, fn in calls.items()
        )
        print(f"{criterion.label:42}", *times, sep="   ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=["source", "sensors", "criteria"])
    parser.add_argument("--campaigns", type=int, default=200)
    options = parser.parse_args()
    for name in options.names:
        globals()[name](options.campaigns)

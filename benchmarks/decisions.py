"""Designs for a decision: adaptive campaigns, sensors among many outputs, and targets.

python -m benchmarks.decisions [source sensors criteria] [--campaigns 300]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock, seconds

KEY, STEPS, CONTRASTS = jax.random.key(0), 30, 10**6


def signal(x, theta, xp=jnp):
    return xp.log(0.1 + 1 / (1e-4 + (x[0] - theta[0]) ** 2 + (x[1] - theta[1]) ** 2))


def contrastive_bound(rng, truth, x, y):
    """One campaign's term of the sequential contrastive lower bound (Foster et al. 2021)."""
    own = 2 * ((y - signal(x.T, truth, np)) ** 2).sum()
    theta, misfit = rng.random((2, CONTRASTS)), np.zeros(CONTRASTS)
    for point, reading in zip(x[::-1], y[::-1], strict=True):
        misfit += 2 * (reading - signal(point, theta, np)) ** 2
        # A misfit only grows, so these draws would add less than a millionth to the sum.
        kept = misfit < own + 28
        theta, misfit = theta[:, kept], misfit[kept]
    return np.log(CONTRASTS + 1) - np.log1p(np.exp(own - misfit).sum())


def report_bound(label, *campaigns):
    rng, rows = np.random.default_rng(1), zip(*map(np.asarray, campaigns), strict=True)
    terms = np.array([contrastive_bound(rng, *row) for row in rows])
    print(f"{label}: {terms.mean():.2f} ± {terms.std() / len(terms) ** 0.5:.2f} nats", flush=True)


def source(count):
    """Source location as in ALINE (Huang et al. 2025), where random points gain 5.17 nats."""
    rng = np.random.default_rng(0)
    truth, x = rng.random((200, 2)), rng.random((200, STEPS, 2))
    y = signal(x.T, truth.T[:, None]).T + 0.5 * rng.normal(size=x.shape[:2])
    report_bound("random", truth, x, y)
    problem = jc.Problem(signal, jc.Prior({"east": (0, 1), "north": (0, 1)}), 0.5)
    arguments = KEY, problem, jc.Box({"x": (0, 1), "y": (0, 1)}), STEPS, count
    campaigns, time = clock(lambda: jc.simulate_campaigns(*arguments))
    print(campaigns, f"A step takes {seconds(time / count / STEPS)}, with compiling.")
    report_bound("adaptive", campaigns.truth, campaigns.x, campaigns.y)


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
        print(f"{label}: first and warm", *(seconds(time) for _, time in calls), calls[0][0].score)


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
    parser.add_argument("--campaigns", type=int, default=300)
    options = parser.parse_args()
    for name in options.names:
        globals()[name](options.campaigns)

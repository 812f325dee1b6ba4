"""A whole calibration, beside a plain space-filling plan with the same budget."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxcalib.design.optimize import optimize_design
from jaxcalib.examples.problems import Example, ripple
from jaxcalib.inference.density import log_posterior
from jaxcalib.inference.posterior import Posterior
from jaxcalib.inference.sample import sample_posterior
from jaxcalib.keys import seeded
from jaxcalib.loop.calibrate import calibrate
from jaxcalib.plot.canvas import ACCENT, MAIN, MUTED, canvas
from jaxcalib.problem import Problem
from jaxcalib.space.filling import maximin_lhs
from jaxcalib.surrogate.fit import fit_surrogate
from jaxcalib.text import columns

FIRST_RUNS, BUDGET, MEASUREMENTS = 60, 80, 10
_CELLS = 100


class Plan(NamedTuple):
    """One way to spend the budget: its posterior, and the exact one for the same data."""

    posterior: Posterior
    a: np.ndarray
    exact_density: np.ndarray
    divergence: float

    def figures(self) -> dict[str, Any]:
        """The numbers that the table shows."""
        draws = self.posterior.pooled
        spread = {"mean": draws.mean(0), "sd": draws.std(0), "q05": np.quantile(draws, 0.05, 0)}
        spread["q95"] = np.quantile(draws, 0.95, axis=0)
        named = {
            n: {k: float(v[i]) for k, v in spread.items()}
            for i, n in enumerate(self.posterior.names)
        }
        return {"parameters": named, "divergence": self.divergence}


_on_grid = jax.jit(jax.vmap(log_posterior, (None, None, 0)))


def _judged(example: Example, posterior: Posterior) -> Plan:
    middles = (np.arange(_CELLS) + 0.5) / _CELLS
    a, b = 2 + 2 * middles, 8 * middles
    grid = np.stack(np.meshgrid(a, b, indexing="ij"), axis=-1).reshape(-1, 2)
    logs = (
        np.asarray(_on_grid(p, posterior.data, grid)) for p in (example.problem, posterior.problem)
    )
    exact, ours = (log - np.logaddexp.reduce(log) for log in logs)
    density = np.exp(exact).reshape(_CELLS, _CELLS).sum(axis=1) / (a[1] - a[0])
    return Plan(posterior, a, density, float(np.exp(exact) @ (exact - ours)))


def _designed(example: Example, keys: list, say: Callable[[str], None]) -> Plan:
    code, domain, prior, noise_sd, _ = example
    say(f"1/3 Fitting a surrogate to {FIRST_RUNS} space-filling simulator runs")
    runs = example.runs(keys[0], FIRST_RUNS)
    problem = Problem(fit_surrogate(keys[1], runs, domain, prior), prior, noise_sd)

    say(f"2/3 Choosing {MEASUREMENTS} places to measure")
    data = example.measure(keys[2], optimize_design(keys[3], problem, domain, MEASUREMENTS).x)

    say(f"3/3 Spending {BUDGET - FIRST_RUNS} more runs where they matter, and sampling")
    result = calibrate(
        keys[4], code, domain, prior, data, noise_sd, budget=BUDGET, runs=runs, tolerance=0
    )
    return _judged(example, result.posterior)


def _plain(example: Example, keys: list) -> Plan:
    _, domain, prior, noise_sd, _ = example
    surrogate = fit_surrogate(keys[1], example.runs(keys[0], BUDGET), domain, prior)
    data = example.measure(keys[2], maximin_lhs(keys[3], domain, MEASUREMENTS))
    return _judged(example, sample_posterior(keys[4], Problem(surrogate, prior, noise_sd), data))


def run(seed: int, say: Callable[[str], None]) -> dict[str, Plan]:
    """Calibrate the ripple example both ways."""
    example, keys = ripple(), [jax.random.fold_in(seeded(seed), i) for i in range(5)]
    return {"jaxcalib": _designed(example, keys, say), "space-filling": _plain(example, keys)}


def table(plans: dict[str, Plan]) -> str:
    """The two plans side by side, in words that need no statistics."""
    found = [plan.figures() for plan in plans.values()]
    rows = [["", "truth", *plans]]
    for name, truth in zip("ab", ripple().truth, strict=True):
        own = [each["parameters"][name] for each in found]
        rows.append(
            [f"{name}: estimate", f"{truth:g}", *(f"{p['mean']:.2f} ± {p['sd']:.2f}" for p in own)]
        )
        rows.append(
            [f"{name}: 90% interval", "", *(f"{p['q05']:.2f} to {p['q95']:.2f}" for p in own)]
        )
    rows.append(["error from the surrogate*", "", *(f"{each['divergence']:.2g}" for each in found)])
    return (
        f"Two parameters, from {MEASUREMENTS} measurements and {BUDGET} simulator runs:\n\n"
        f"{columns(rows)}\n\n"
        "Beforehand, a was only known to lie in 2 to 4, and b in 0 to 8. The simulator hardly\n"
        "depends on b, so no plan can learn it.\n"
        "* How far the answer is from the one that unlimited runs would give (Kullback-Leibler\n"
        "  divergence, in nats). Below 0.05 the two are hard to tell apart."
    )


def figure(plans: dict[str, Plan]) -> Figure:
    """Where each plan measured, and what it learnt of `a`."""
    example, line = ripple(), np.linspace(-2, 6, 161)
    grid = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    field = np.asarray(jax.jit(jax.vmap(example.code, (0, None)))(grid, np.array(example.truth)))
    with canvas(1, 2, (5.0, 3.9)) as (drawn, [[where, what]]):
        shades = where.contourf(
            line, line, np.abs(field).reshape(len(line), -1), 12, cmap="Greys", alpha=0.6
        )
        drawn.colorbar(shades, label="size of the simulator's output")
        for (name, plan), colour, marker in zip(plans.items(), (MAIN, ACCENT), "os", strict=True):
            points = np.asarray(plan.posterior.data.x).T
            where.scatter(
                *points,
                color=colour,
                marker=marker,
                edgecolor="white",
                s=50,
                clip_on=False,
                zorder=3,
            )
            what.hist(
                plan.posterior.pooled[:, 0],
                40,
                (2, 4),
                density=True,
                color=colour,
                alpha=0.55,
                label=name,
            )
            what.plot(plan.a, plan.exact_density, color=colour, linestyle="--")
        what.plot([], [], color=MUTED, linestyle="--", label="the same data, unlimited runs")
        what.axvline(example.truth[0], color="black", linewidth=1, label="truth")
        what.legend()
        where.set(xlabel="x1", ylabel="x2", title="Where each plan measures")
        what.set(xlabel="a", ylabel="posterior density", title="What each plan learns of a")
    return drawn

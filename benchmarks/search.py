"""Design searches: against annealing, against a published design, and at a large size.

python -m benchmarks.search [anneal] [pharmacokinetics] [large]
"""

import resource
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcalib as jc
from benchmarks.timing import clock, seconds
from jaxcalib._util.text import columns
from tests.cases import KEY, PUBLISHED_TIMES


def anneal(seeds=10):
    example, rows, figures = jc.examples.ripple(), [], []
    for seed in range(seeds):
        key, fresh = jax.random.split(jax.random.key(seed))
        fitted = jc.fit_surrogate(key, example.runs(key, 60), example.domain, example.prior)
        problem = jc.Problem(fitted, example.prior, example.noise_sd)
        search = partial(jc.optimize_design, key, problem, example.domain, 10)
        found = {method: clock(partial(search, method=method)) for method in ("auto", "anneal")}
        scores = jc.compare_designs(fresh, problem, {method: found[method][0] for method in found})
        figures.append([scores[m].value for m in found] + [found[m][1] for m in found])
        rows.append(
            [str(seed), *(f"{v:.3f}" for v in figures[-1][:2]), *map(seconds, figures[-1][2:])]
        )
    ours, annealed, our_time, their_time = np.array(figures).T
    print(columns([["seed", "default KL", "annealed KL", "default", "annealing"], *rows]))
    gap = ours - annealed
    print(f"Default less annealed: {gap.mean():+.4f} ± {gap.std(ddof=1) / np.sqrt(seeds):.4f} nats")
    print(
        f"Median time ratio, compiling left out: {np.median(our_time[1:] / their_time[1:]):.2f}\n"
    )


def pharmacokinetics():
    example = jc.examples.pharmacokinetics()
    search = partial(
        jc.optimize_design, KEY, example.problem, example.domain, 15, min_distance=0.25
    )
    (design, first), (_, warm) = clock(search), clock(search)
    print(
        jc.compare_designs(
            jax.random.key(1), example.problem, {"ours": design, "published": PUBLISHED_TIMES}
        )
    )
    print(
        f"Least gap {np.diff(design.x[:, 0]).min():.6f} h; "
        f"first call {seconds(first)}, warm {seconds(warm)}\n"
    )


def large():
    def code(x, theta):
        waves = jnp.sin(np.arange(1, 11) * (x[0] + x[1] * np.cos(np.arange(10))) * 1.2)
        return waves @ (theta + 0.2 * theta**2)

    domain, prior = (
        jc.Box({"u": (0, 1), "v": (0, 1)}),
        jc.Prior({f"t{i}": (0, 1) for i in range(10)}),
    )
    example = jc.examples.Example(code, domain, prior, 0.1, (0.5,) * 10)
    fitted, fitting = clock(lambda: jc.fit_surrogate(KEY, example.runs(KEY, 1000), domain, prior))
    print(f"n = 100, p = 10, 1,000 runs: fitted in {seconds(fitting)}")
    problem, x = jc.Problem(fitted, prior, 0.1), jc.maximin_lhs(KEY, domain, 100)
    (score, first), (_, warm) = (clock(lambda: jc.score_design(KEY, problem, x)) for _ in range(2))
    print(
        f"Space-filling: {score}\n  first call {seconds(first)}, warm {seconds(warm)}", flush=True
    )
    design, searching = clock(lambda: jc.optimize_design(KEY, problem, domain, 100))
    print(f"Optimised: {design.score}\n  first call {seconds(searching)}")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB\n")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (pharmacokinetics, anneal, large)}
    for name in sys.argv[1:] or studies:
        studies[name]()

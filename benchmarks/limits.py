"""Each limit of docs/limits.md, run at its full size in a process of its own.

python -m benchmarks.limits [case[=size] ...]

A case is stopped at 6 GB of resident memory or 600 CPU seconds. Compiling is included.
"""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.optimize import least_squares

import jaxcalib as jc
from jaxcalib._util import limits

MOST_BYTES, MOST_SECONDS = 6e9, 600
KEY, SD, TRUTH = jax.random.key(0), 0.05, np.array([2.0, 0.7])
DOMAIN, PRIOR = jc.Box({"t": (0, 4)}), jc.Prior({"a": (1, 3), "b": (0.2, 2)})
UNKNOWN = dist.LogUniform(1e-3, 1)
CASES = {}


def case(size):
    def register(fn):
        CASES[fn.__name__] = fn, size
        return fn

    return register


def decay(t, theta):
    return theta[0] * np.exp(-theta[1] * t)


def decay_model(x, theta):
    return theta[0] * jnp.exp(-theta[1] * x[0])


def exact_problem(noise_sd=SD):
    return jc.Problem(decay_model, PRIOR, noise_sd, domain=DOMAIN)


def measured(rows, points):
    t = np.resize(np.linspace(0.1, 4, points), rows)
    return jc.Observations(t, decay(t, TRUTH) + np.random.default_rng(0).normal(0, SD, rows))


def table(count):
    t, a, b = np.random.default_rng(1).uniform([0, 1, 0.2], [4, 3, 2], (count, 3)).T
    return jc.Runs(t, np.column_stack([a, b]), decay(t, (a, b)))


def surrogate_problem(noise_sd=SD, runs=100):
    return jc.Problem(jc.fit_surrogate(KEY, table(runs), DOMAIN, PRIOR), PRIOR, noise_sd)


def beside_least_squares(mean, sd, residuals, start=TRUTH):
    """How far a posterior is from the normal one about the least-squares fit."""
    fit = least_squares(lambda theta: np.ravel(residuals(theta)) / SD, start)
    right = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    shift, ratio = np.abs((mean - fit.x) / right).max(), np.median(sd / right)
    return f"off by {shift:.2f} sd, sd ratio {ratio:.2f}"


def judged(posterior, residuals=None, start=TRUTH):
    """The same for a posterior, once it has been printed and has given its mode."""
    t, y = np.ravel(posterior.data.x), np.ravel(posterior.data.y)
    draws, _ = posterior.pooled[:, : len(start)], (repr(posterior), posterior.mode)
    residuals = residuals or (lambda theta: decay(t, theta) - y)
    found = beside_least_squares(draws.mean(axis=0), draws.std(axis=0), residuals, start)
    return f"{found}, reliable {posterior.reliable}"


def calibrated(data):
    result = jc.calibrate(KEY, decay, DOMAIN, PRIOR, data, SD, budget=60)
    return judged(result.posterior)


def studied(runs, data, more=""):
    """`jaxcalib calibrate`, with its report, on a table of runs."""
    with tempfile.TemporaryDirectory() as name:
        folder, style = Path(name), {"delimiter": ",", "comments": ""}
        rows = np.column_stack([runs.x, runs.theta, runs.y])
        np.savetxt(folder / "runs.csv", rows, header="t,a,b,y", **style)
        np.savetxt(folder / "field.csv", np.column_stack([data.x, data.y]), header="t,y", **style)
        (folder / "study.toml").write_text(
            "[controls]\nt = [0, 4]\n[parameters]\na = [1, 3]\nb = [0.2, 2]\n"
            '[runs]\nfiles = ["runs.csv"]\n[field]\nfile = "field.csv"\nnoise_sd = "unknown"\n'
            + more
        )
        command = [sys.executable, "-m", "jaxcalib", "calibrate", folder / "study.toml", "--json"]
        answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        draws = jc.load(folder / "study-results" / "calibration.npz")["result"].posterior.pooled
    t, y, draws = np.ravel(data.x), np.ravel(data.y), draws[:, :2]
    found = beside_least_squares(draws.mean(axis=0), draws.std(axis=0), lambda v: decay(t, v) - y)
    return f"{found}, reliable {answer['reliable']}"


@case(200_000)
def replicates_calibrate(rows):
    return calibrated(measured(rows, 10))


@case(200_000)
def replicates_exact(rows):
    return judged(jc.sample_posterior(KEY, exact_problem(UNKNOWN), measured(rows, 10)))


@case(200_000)
def replicates_surrogate(rows):
    return judged(jc.sample_posterior(KEY, surrogate_problem(UNKNOWN, 1000), measured(rows, 10)))


@case(200_000)
def replicates_study(rows):
    return studied(table(200), measured(rows, 10))


@case(20_000)
def points_calibrate(points):
    return calibrated(measured(points, points))


@case(20_000)
def points_exact(points):
    return judged(jc.sample_posterior(KEY, exact_problem(UNKNOWN), measured(points, points)))


@case(limits.MAX_FIELD_POINTS)
def points_surrogate(points):
    return judged(jc.sample_posterior(KEY, surrogate_problem(runs=100), measured(points, points)))


@case(limits.MAX_MEASUREMENTS)
def points_study(points):
    return studied(table(200), measured(points, points))


@case(limits.MAX_POINTS)
def covariance(points):
    data = measured(points, points)
    data = jc.Observations(data.x, data.y, cov=SD**2 * np.eye(points))
    return judged(jc.sample_posterior(KEY, exact_problem(), data))


@case(limits.MAX_POINTS)
def discrepancy_line(points):
    return studied(table(200), measured(points, points), "discrepancy = true")


@case(320)
def discrepancy_plane(points):
    data, z = measured(points, points), np.random.default_rng(2).uniform(size=points)
    x, domain = np.column_stack([data.x, z]), jc.Box({"t": (0, 4), "z": (0, 1)})
    question = domain, PRIOR, jc.Observations(x, data.y), SD
    options = {"budget": 40, "discrepancy": jc.Discrepancy()}
    result = jc.calibrate(KEY, lambda x, theta: decay(x[0], theta), *question, **options)
    return f"mean {result.posterior.pooled[:, :2].mean(axis=0).round(2)} for {TRUTH}"


@case(limits.MAX_RUNS)
def runs_calibrate(count):
    result = jc.calibrate(KEY, None, DOMAIN, PRIOR, measured(10, 10), SD, runs=table(count))
    return judged(result.posterior)


@case(limits.MAX_RUNS)
def runs_fit(count):
    surrogate, fresh = (
        jc.fit_surrogate(KEY, table(count), DOMAIN, PRIOR),
        table(count + 500)[count:],
    )
    error = np.asarray(surrogate.predict(fresh.x, fresh.theta).mean) - np.asarray(fresh.y)
    return f"error {error.std():.1e}, Q² {surrogate.validate().q2:.6f}"


@case(limits.MAX_RUNS)
def runs_study(count):
    return studied(table(count), measured(10, 10))


@case(limits.MAX_RUN_NUMBERS // limits.MAX_RUNS)
def runs_outputs(count):
    t, theta = np.linspace(0.1, 4, count), np.asarray(table(limits.MAX_RUNS).theta)
    runs = jc.Runs(None, theta, decay(t, theta.T[..., None]))
    found = jc.fit_surrogate(KEY, runs, jc.Box({}), PRIOR).predict(None, TRUTH).mean
    return f"error {np.abs(found - decay(t, TRUTH)).max():.1e}"


@case(limits.MAX_OUTPUTS)
def outputs(count):
    data = measured(count, count)
    t, y = np.ravel(data.x), np.ravel(data.y)
    question = jc.Box({}), PRIOR, jc.Observations(None, y), SD
    result = jc.calibrate(KEY, lambda _, theta: decay(t, theta), *question, budget=60)
    return judged(result.posterior, lambda theta: decay(t, theta) - y)


@case(limits.MAX_VARIABLES)
def parameters(count):
    rng, prior = np.random.default_rng(0), jc.Prior({f"p{i}": (-1, 1) for i in range(count)})
    slopes, truth = rng.normal(size=(2 * count, count)), rng.uniform(-0.5, 0.5, count)
    y, theta = slopes @ truth + rng.normal(0, SD, 2 * count), rng.uniform(-1, 1, (4 * count, count))
    runs, data = jc.Runs(None, theta, theta @ slopes.T), jc.Observations(None, y)
    result = jc.calibrate(KEY, None, jc.Box({}), prior, data, SD, runs=runs)
    return judged(result.posterior, lambda theta: slopes @ theta - y, truth)


@case(limits.MAX_POINTS)
def design_score(points):
    return jc.score_design(KEY, exact_problem(), np.linspace(0, 4, points))


@case(limits.MAX_SEARCHED_POINTS)
def design_kl(points):
    return jc.optimize_design(KEY, exact_problem(), DOMAIN, points).score


@case(limits.MAX_POINTS)
def design_fisher(points):
    return jc.optimize_design(KEY, exact_problem(), DOMAIN, points, jc.criteria.Fisher()).score


@case(limits.MAX_SEARCHED_POINTS)
def design_maximin(points):
    found = jc.optimize_design(KEY, exact_problem(), DOMAIN, points, jc.criteria.Maximin())
    return f"{found.score.value * (points - 1) / 4:.3f} of the best distance"


@case(limits.MAX_SEARCHED_POINTS)
def design_surrogate(points):
    return jc.optimize_design(KEY, surrogate_problem(), DOMAIN, points).score


@case(limits.MAX_SEARCHED_POINTS)
def design_surrogate_fisher(points):
    return jc.optimize_design(KEY, surrogate_problem(), DOMAIN, points, jc.criteria.Fisher()).score


@case(limits.MAX_GIVEN_POINTS)
def design_given(points):
    given = measured(points, points)
    return jc.optimize_design(KEY, surrogate_problem(), DOMAIN, 10, given=given).score


@case(limits.MAX_BIASED_POINTS)
def design_discrepancy(points):
    problem = jc.Problem(decay_model, PRIOR, SD, domain=DOMAIN, discrepancy=jc.Discrepancy())
    return jc.optimize_design(KEY, problem, DOMAIN, points).score


@case(limits.MAX_SEARCH_SIZE // 10**2)
def design_outputs(count):
    def model(x, theta):
        return theta[0] * jnp.exp(-theta[1] * x[0] * np.linspace(0.5, 1, count))

    return jc.optimize_design(KEY, jc.Problem(model, PRIOR, SD), DOMAIN, 10).score


@case(limits.MAX_CANDIDATES)
def candidates(count):
    pool = np.linspace(0, 4, count)
    return jc.optimize_design(KEY, exact_problem(), DOMAIN, 10, candidates=pool).score


@case(limits.MAX_CANDIDATES)
def relax_fisher(count):
    pool = np.linspace(0, 4, count)
    found = jc.relax_design(KEY, exact_problem(), pool, 10, jc.criteria.Fisher())
    return f"efficiency {found.efficiency:.3f}"


@case(limits.MAX_POINTS)
def relax_kl(count):
    return jc.relax_design(KEY, exact_problem(), np.linspace(0, 4, count), 10).score


@case(limits.MAX_SAMPLES)
def criterion_draws(count):
    sizes = {"draws": count, "nodes": limits.MAX_PAIRS // count}
    return jc.score_design(KEY, exact_problem(), [0.3, 1, 2, 4], **sizes)


@case(limits.MAX_SAMPLES)
def criterion_nodes(count):
    return jc.score_design(KEY, exact_problem(), [0.3, 1, 2, 4], nodes=count)


@case(limits.MAX_DRAWS)
def posterior_draws(count):
    return judged(jc.sample_posterior(KEY, exact_problem(), measured(10, 10), draws=count // 4))


@case(limits.MAX_PREDICTED // 4000)
def prediction(points):
    posterior, t = (
        jc.sample_posterior(KEY, exact_problem(), measured(10, 10)),
        np.linspace(0, 4, points),
    )
    low, high = posterior.predict(KEY, t).band()
    return f"the band holds {((low < decay(t, TRUTH)) & (decay(t, TRUTH) < high)).mean():.0%}"


@case(limits.MAX_BATCH)
def proposal(count):
    found = jc.propose_runs(KEY, surrogate_problem(), measured(10, 10), count)
    return f"{len(np.unique(np.column_stack([*found]), axis=0))} distinct runs"


@case(limits.MAX_HYPERCUBE)
def hypercube(count):
    box = jc.Box({f"x{i}": (0, 1) for i in range(10)})
    cells = np.sort((np.asarray(jc.maximin_lhs(KEY, box, count)) * count).astype(int), axis=0)
    return f"Latin: {(cells == np.arange(count)[:, None]).all()}"


@case(limits.MAX_ENVIRONMENTS)
def environments(count):
    objective = jc.robust.RelativeRegret(probability=0.9)
    found = jc.robust.estimate(KEY, *jc.examples.branin(), objective, samples=count)
    return f"alpha {found.alpha:.3f}"


@case(limits.MAX_SAMPLES)
def sobol_indices(count):
    found = jc.sobol_indices(
        KEY, lambda x, theta: x[0] + 2 * theta[0], DOMAIN, PRIOR, samples=count
    )
    return f"error {np.abs(np.asarray(found.total) - [0.5, 0.5, 0]).max():.0e}"


@case(limits.MAX_SAMPLES)
def history_match(count):
    return jc.history_match(KEY, exact_problem(), measured(10, 10), samples=count).ranges


def resident_bytes(pid):
    """The memory of a process and its children."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return pages * resource.getpagesize() + sum(map(resident_bytes, children))


def run(name, size):
    os.setsid()
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    print(f"  {CASES[name][0](size)}", flush=True)


def watch(name, size):
    print(f"{name} at {size:,}", flush=True)
    start, peak = time.perf_counter(), 0
    child = multiprocessing.get_context("spawn").Process(target=run, args=(name, size))
    child.start()
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        peak = max(peak, resident_bytes(child.pid))
        if peak > MOST_BYTES:
            os.killpg(child.pid, 9)
        time.sleep(0.1)
    _, status, usage = ended
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    peak = max(peak, 1024 * usage.ru_maxrss)
    verdict = "FAILED" if status else "done"
    print(f"  {verdict}: {wall:.0f} s, {cpu:.0f} CPU s, {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    for argument in sys.argv[1:] or CASES:
        name, _, size = argument.partition("=")
        watch(name, int(size or CASES[name][1]))

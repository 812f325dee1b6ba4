"""Find the likelihood that fits the residuals best, and write it as code that can be pasted.

Each candidate's numbers are fitted by maximum likelihood, with the model's outputs held at the
best fit. Candidates are compared by the Bayesian information criterion.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy import stats
lazy from scipy.optimize import minimize

from jaxcalib._util.result import saved
from jaxcalib.data import Observations
from jaxcalib.problem.likelihoods import Autocorrelated, Binomial, Censored
from jaxcalib.problem.likelihoods.wrappers import Custom
from jaxcalib.problem.problem import Problem
from jaxcalib.problem.series import Links, along_outputs, along_points

# Fewer measurements cannot tell likelihoods apart, and the numbers are fitted to at most these.
_FEWEST, _MOST = 8, 2000
# Up to this many outputs along the controls each get a likelihood of their own.
_FEW_OUTPUTS = 6
# Another likelihood fits better if it gains these nats, after the charge for its numbers.
_CLEAR_GAIN = 6.0
# With nothing else wrong, it must also gain this much for each measurement. Among very many, a
# smaller gain is certain, and yet changes no interval.
_HARMFUL_GAIN = 0.03
# Residuals are worth fitting if their skewness, kurtosis or trend in size has this normal score.
_SUSPECT = 2.5
# A suggested prior reaches this factor to either side of the fitted number.
_REACH = 30.0
# Whole numbers get at least this sd, at which a density is still below their probability's limit.
_LEAST_COUNT_SD = 0.4


@saved("alternative", "code", "names", "gain")
class Alternative(NamedTuple):
    """A likelihood that fits the residuals better than the stated one.

    Attributes:
        code: Its Python expression.
        names: What a study's `errors` calls it: once, or for each output. Empty if it has no name.
        gain: The nats by which it is better, for each measurement.
    """

    code: str
    names: tuple[str, ...]
    gain: float

    @property
    def harmful(self) -> bool:
        """Whether the stated likelihood is far enough off to distort the intervals."""
        return self.gain > _HARMFUL_GAIN


class _Candidate(NamedTuple):
    """`log_probs` takes the numbers, and the `template` takes their priors."""

    name: str
    template: str
    start: Sequence[float]
    log_probs: Callable[..., np.ndarray]


class _Sample(NamedTuple):
    """Measurements and outputs, flattened; the `side` of each limit, and the `rows` to fit."""

    y: np.ndarray
    mean: np.ndarray
    side: np.ndarray
    rows: np.ndarray

    @property
    def fitted(self) -> "_Sample":
        """The `rows` alone."""
        return _Sample._make([*(part[self.rows] for part in self[:3]), np.arange(len(self.rows))])

    @property
    def counts(self) -> bool:
        y = self.y[self.rows]
        return bool(((y >= 0) & (y % 1 == 0)).all())

    @property
    def positive(self) -> bool:
        return bool((self.y[self.rows] > 0).all() and (self.mean[self.rows] > 0).all())

    @property
    def sd(self) -> float:
        return float(np.sqrt(np.mean((self.y - self.mean)[self.rows] ** 2))) + 1e-300

    def total_sd(self, sd: float, relative: float = 0.0) -> np.ndarray:
        return np.hypot(max(sd, _LEAST_COUNT_SD * self.counts), relative * self.mean)

    def under(self, law: Any, *numbers: Any, **named: Any) -> np.ndarray:
        """The log probabilities under one of SciPy's distributions."""
        discrete = hasattr(law, "logpmf")
        result = (law.logpmf if discrete else law.logpdf)(self.y, *numbers, **named)
        if self.side.any():
            below = law.logcdf(self.y - discrete, *numbers, **named)
            above = law.logsf(self.y, *numbers, **named)
            result = np.choose(self.side.astype(int) + 1, [below, result, above])
        return result


def _independent(s: _Sample) -> Iterator[_Candidate]:
    normal, share = partial(s.under, stats.norm, s.mean), s.sd / (np.abs(s.mean).mean() + 1e-300)
    yield _Candidate("normal", "Normal({})", [s.sd], lambda sd: normal(s.total_sd(sd)))
    yield _Candidate(
        "relative", "Normal({}, relative={})", [s.sd / 3, share], lambda *n: normal(s.total_sd(*n))
    )
    yield _Candidate(
        "student",
        "StudentT({}, df=dist.LogUniform(1, 50))",
        [s.sd / 2, 4.0],
        lambda sd, df: s.under(stats.t, min(max(df, 1.0), 50.0), s.mean, s.total_sd(sd)),
    )
    if s.positive:
        yield _Candidate(
            "lognormal", "LogNormal({})", [share], partial(s.under, stats.lognorm, scale=s.mean)
        )
    if s.counts:
        mean = np.maximum(s.mean, 0.1 * _LEAST_COUNT_SD)
        yield _Candidate("poisson", "Poisson()", [], partial(s.under, stats.poisson, mean))
        yield _Candidate(
            "negative_binomial",
            "NegativeBinomial({})",
            [5.0],
            lambda k: s.under(stats.nbinom, k, k / (k + mean)),
        )


def _serial(s: _Sample, links: Links, where: str) -> Iterator[_Candidate]:
    rows = s.rows
    previous, distance = (part.ravel()[rows] for part in links)
    linked = previous != rows
    if s.side.any() or 2 * linked.sum() < len(rows) or not distance[linked].all():
        return

    def log_probs(error: np.ndarray, sd: np.ndarray, length: float) -> np.ndarray:
        correlation = linked * np.exp(-distance / length)
        expected = correlation * error[previous] * sd[rows] / sd[previous]
        return stats.norm.logpdf(error[rows], expected, sd[rows] * np.sqrt(1 - correlation**2))

    error, length = s.y - s.mean, 3 * float(np.median(distance[linked]))
    share = s.sd / (np.abs(s.mean[rows]).mean() + 1e-300)
    template = f"Autocorrelated({{}}, length={{}}{where}"
    yield _Candidate(
        "autocorrelated",
        f"{template})",
        [s.sd, length],
        lambda sd, length: log_probs(error, s.total_sd(sd), length),
    )
    yield _Candidate(
        "autocorrelated_relative",
        f"{template}, relative={{}})",
        [s.sd / 3, length, share],
        lambda sd, length, relative: log_probs(error, s.total_sd(sd, relative), length),
    )
    if s.positive:
        logs, jacobian = np.log(s.y / s.mean), np.log(s.y[rows])
        yield _Candidate(
            "autocorrelated_log",
            f"{template}, log=True)",
            [share, length],
            lambda sd, length: log_probs(logs, np.full(len(logs), sd), length) - jacobian,
        )


def _series(problem: Problem, x: np.ndarray, seen: np.ndarray) -> Iterator[tuple[Links, str]]:
    """Each way in which the measurements form series, and the arguments that say so."""
    (n, q), d = seen.shape, x.shape[1]
    names = problem.domain.names if problem.domain else range(d)
    for along in range(d if n >= _FEWEST else 0):
        yield along_points(x, along, seen), f", along={names[along]!r}" * (d > 1)
    parts = problem.noise.parts if problem.noise else ()
    if q >= _FEWEST and not any(isinstance(p, Autocorrelated) and p.by_position for p in parts):
        yield (
            along_outputs(np.arange(q, dtype=float)[:, None], 0, seen),
            f", coordinates=range({q})",
        )


def _fitted(candidate: _Candidate, count: int) -> tuple[float, str, str]:
    """The penalised log likelihood of `count` measurements, the code, and the name."""

    def loss(logs: np.ndarray) -> float:
        return float(np.nan_to_num(-candidate.log_probs(*np.exp(logs)).mean(), nan=1e300))

    logs = np.log(candidate.start)
    if len(logs):
        simplex = logs + np.eye(len(logs) + 1, len(logs))
        options: Any = {
            "initial_simplex": simplex,
            "xatol": 0.05,
            "fatol": 0.05 / min(count, _MOST),
        }
        bounds = [(start - 8, start + 8) for start in logs]
        logs = minimize(loss, logs, method="Nelder-Mead", bounds=bounds, options=options).x
    ends = ((f"{v / _REACH:.1g}", f"{v * _REACH:.1g}") for v in np.exp(logs))
    priors = [f"dist.LogUniform({float(low):g}, {float(high):g})" for low, high in ends]
    code = candidate.template.format(*priors, *map(float, np.exp(logs).round(2)))
    return -count * loss(logs) - len(logs) * np.log(count) / 2, code, candidate.name


def _candidates(problem: Problem, x: np.ndarray, s: _Sample, seen: np.ndarray) -> list[_Candidate]:
    serial = (
        each for links, where in _series(problem, x, seen) for each in _serial(s, links, where)
    )
    found = [*_independent(s.fitted), *serial]
    return [each._replace(template=f"jc.likelihoods.{each.template}") for each in found]


def _overdispersed(s: _Sample, binomial: Binomial) -> list[_Candidate]:
    """The beta-binomial, if the number of trials is known and the same throughout."""
    trials: Any = np.unique(binomial.stored()["trials"]) if binomial.constant else []
    if len(trials) != 1:
        return []
    n, p = int(trials[0]), np.clip(s.mean, 1e-6, 1 - 1e-6)
    template = f"lambda x, p, theta: dist.BetaBinomial({{1}} * p, {{1}} * (1 - p), {n})"
    return [
        _Candidate("", template, [10.0], lambda k: s.under(stats.betabinom, n, k * p, k - k * p))
    ]


def is_suspect(white: Float[np.ndarray, " m"], outputs: Float[np.ndarray, " m"]) -> bool:
    """Whether residuals are skewed, have heavy tails, or change in size with the `outputs`."""
    if (count := len(white)) < _FEWEST or not white.std():
        return False
    z, ranks = (white - white.mean()) / white.std(), np.abs(outputs).argsort().argsort()
    trend = np.corrcoef(ranks, np.abs(white) + 1e-100 * ranks)[0, 1]
    scores = abs((z**3).mean()) / np.sqrt(6), ((z**4).mean() - 3) / np.sqrt(24), abs(trend)
    return bool(max(scores) * np.sqrt(count) > _SUSPECT)


def better_likelihood(
    problem: Problem, data: Observations, outputs: Float[np.ndarray, " m"], log_likelihood: float
) -> Alternative | None:
    """The best likelihood at these `outputs`, if it clearly beats the stated `log_likelihood`."""
    x, y = np.asarray(data.x), np.asarray(data.y).reshape(len(data), -1)
    seen, q, parts = ~np.isnan(y), y.shape[1], problem.noise.parts if problem.noise else ()
    # The outputs of a user's own likelihood need not be on the measurements' scale.
    unknown_scale = any(isinstance(part, Custom | Censored) for part in parts)
    binomial = [part for part in parts if isinstance(part, Binomial)]
    if problem.discrepancy or unknown_scale or (binomial and len(parts) > 1):
        return None
    apart = 1 < q <= _FEW_OUTPUTS and seen.sum(axis=0).min() >= _FEWEST
    tables, fits = (y, outputs.reshape(y.shape), data.side.reshape(y.shape)), []
    for columns in np.arange(q)[:, None] if apart else [np.arange(q)]:
        rows = np.flatnonzero(seen[:, columns])
        some = np.random.default_rng(0).permutation(rows)[:_MOST]
        sample = _Sample._make([*(table[:, columns].ravel() for table in tables), some])
        with np.errstate(all="ignore"):
            found = (
                _overdispersed(sample.fitted, binomial[0])
                if binomial
                else _candidates(problem, x, sample, seen[:, columns])
            )
            if not found or len(rows) < _FEWEST:
                return None
            fits.append(max(_fitted(candidate, len(rows)) for candidate in found))
    scores, codes, names = zip(*fits, strict=True)
    stated = (
        log_likelihood
        - len(problem.noise.prior.free if problem.noise else ()) * np.log(seen.sum()) / 2
    )
    if not (gain := sum(scores) - stated) > _CLEAR_GAIN:
        return None
    code = f"[{', '.join(codes)}]" if apart else codes[0]
    return Alternative(code, names if all(names) else (), float(gain / seen.sum()))

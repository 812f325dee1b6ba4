"""What a calibrated study predicts: each series with its bands, and how well all of it fits."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jaxcalib.analysis.scores import FitScores, fit_scores
from jaxcalib.inference.diagnostics import thinned
from jaxcalib.inference.local.forecast import NearPosterior, new_measurements
from jaxcalib.loop.calibration import Calibration
from jaxcalib.loop.series import Axis, SeriesTable, by_name, spell_places
from jaxcalib.loop.store import Run
from jaxcalib.loop.strategy import padded_size
from jaxcalib.study import noise, problem
from jaxcalib.study.comparison import simulated
from jaxcalib.study.field import Output, Records
from jaxcalib.study.runner import default_budget
from jaxcalib.study.sampling import JacobianSampler
from jaxcalib.study.study import Study

# The simulator's own steps are thinned to this many in all, and no fewer for each series.
_MOST_STEPS, _FEWEST_STEPS = 20_000, 500
# The bands take this many draws, or fewer if that would make more than so many numbers.
_DRAWS, _FEWEST_DRAWS, _MOST_NUMBERS = 2000, 400, 10**7
# Series are predicted for this many settings of the controls, and effects are judged at this many.
_SETTINGS, _EFFECT_SETTINGS = 24, 64
# Single values are scored by their mean over this many draws; fewer among very many measurements.
_SCORED_DRAWS, _FEWEST_SCORED = 400, 8
# A change by this share of a series' spread counts, when its surrogate is fitted.
_RESOLUTION = 0.01
# A step is predicted if at least this share of the runs near the posterior have a value there.
_COVERED = 0.9
# With more kinds of single values than this, they are scored together.
_MOST_GROUPS = 24
_QUANTILES = 0.025, 0.5, 0.975


class OutputForecast(NamedTuple):
    """A series at one `setting` of the controls, or a single value, whose `axis` holds NaN.

    Attributes:
        model: The 2.5%, 50% and 97.5% quantiles of the simulator's output, `[3, steps]`.
        measured: Those of a new measurement; `None` for an output that was never measured.
        effects: As in `NearPosterior.effects`, `[parameters, steps]`.
        fitted, held_out: Its measurements, as shares if they are binomial.
        logs: Whether their errors are normal in logs.
    """

    name: str
    setting: dict[str, Any]
    heading: str
    axis: Axis
    model: np.ndarray
    measured: np.ndarray | None
    effects: np.ndarray
    fitted: Records
    held_out: Records
    logs: bool = False

    @property
    def title(self) -> str:
        """The name and the setting."""
        values = (
            f"{name} = {value:{'' if isinstance(value, str) else 'g'}}"
            for name, value in self.setting.items()
        )
        return ", ".join([self.name, *values])

    def at(self, band: np.ndarray, records: Records) -> np.ndarray:
        """The three quantiles of a `band` at some measurements."""
        return np.array([np.interp(records.at, self.axis.values, row) for row in band])


class ScoreRow(NamedTuple):
    """The scores of an output in a `window`, and the share of measurements `inside` their band."""

    name: str
    window: str
    scores: FitScores
    inside: float = np.nan


class Effect(NamedTuple):
    """How far an output moves with each parameter, `[parameters]`, and its `spread` to compare."""

    name: str
    change: np.ndarray
    spread: float


def _stratified(count: int, seed: int) -> np.ndarray:
    """Evenly spaced normal scores in a random order. All steps share them, which smooths a band."""
    return np.random.default_rng(seed).permutation(ndtri((np.arange(count) + 0.5) / count))


class StudyForecast:
    """The predictions of a study's calibration."""

    def __init__(self, study: Study, result: Calibration) -> None:
        self.study, self.result, self.posterior = study, result, result.posterior
        self.near, self.data = NearPosterior.of(result.posterior), study.comparison.fitted
        self.controls, self.parameters = study.varying("controls"), study.varying("parameters")
        # At the loop's own size, its compiled fit serves again.
        budget = study.budget or default_budget(self.near.setting.inputs)
        self.capacity = padded_size(budget, len(result.history))

    @cached_property
    def _finished(self) -> list[Run]:
        """The study's run for each of the calibration's finished ones."""
        by_inputs, held = defaultdict(list), problem.held_inputs(self.study)
        for run in self.study.runs():
            same = all(np.isclose(run.inputs.get(n, np.nan), v, atol=0) for n, v in held.items())
            if run.status == "done" and same:
                by_inputs[tuple(map(run.inputs.get, self.controls + self.parameters))].append(run)
        finished = (run for run in self.result.history if run.y is not None)
        return [by_inputs[*run.x.tolist(), *run.theta.tolist()].pop(0) for run in finished]

    @cached_property
    def best_run(self) -> Run:
        """The run of the best parameters."""
        theta = self.result.best.theta.tolist()
        return next(r for r in self._finished if [r.inputs[n] for n in self.parameters] == theta)

    @cached_property
    def _records(self) -> tuple[Records, Records]:
        """The fitted and the held-out measurements."""
        spec, outputs = self.study.spec, self.data.outputs
        kinds = zip(outputs, noise.kinds(spec, outputs), strict=True)
        counted = {output.name for output, kind in kinds if kind == "binomial"}

        def shares(records: Records) -> Records:
            trials = np.nan_to_num(records.trials, nan=spec.field.trials or 1)
            binomial = [name in counted for name in records.name]
            return records._replace(y=records.y / np.where(binomial, trials, 1))

        return shares(self.data.records), shares(self.study.comparison.held_out)

    @cached_property
    def settings(self) -> np.ndarray:
        """The settings of the controls that were measured, or some of them."""
        points = np.unique(np.concatenate([records.x for records in self._records]), axis=0)
        return thinned(points, min(len(points), _SETTINGS))

    def _steps(self, tables: dict[str, SeriesTable]) -> dict[str, np.ndarray]:
        """Where each series is predicted: at the best run's steps, and where it was measured."""
        most = max(_MOST_STEPS // (len(tables) * len(self.settings)), _FEWEST_STEPS)
        steps = {}
        for name, table in tables.items():
            own = thinned(table.axis.values, min(len(table.axis.values), most))
            measured = [records.at[records.name == name] for records in self._records]
            steps[name] = np.unique(np.concatenate([own, *measured]))
        return steps

    def _predicted(
        self, near: NearPosterior, x: np.ndarray, name: str, count: int
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """The bands and the effects of `near`'s outputs, which have the errors of this `name`."""
        values = thinned(self.posterior.pooled, count)
        outputs, measured = near.draws(x, values, _stratified(count, 0)), None
        columns = np.flatnonzero([output.name == name for output in self.data.outputs])
        if len(columns):
            new = new_measurements(self.posterior, columns, outputs, values, _stratified(count, 1))
            measured = np.quantile(new, _QUANTILES, axis=0)
        return np.quantile(outputs, _QUANTILES, axis=0), measured, near.effects(x[None])[:, 0]

    def _jacobian(self, outputs: list[Output]) -> np.ndarray | None:
        """That of these `outputs` in the runs near the posterior, `[runs, parameters, outputs]`."""
        if not self.near.setting.jacobians:
            return None
        sample = JacobianSampler(self.study.spec, outputs, self.study.store.series)
        gaps = np.full((len(outputs), len(self.parameters)), np.nan)
        each = (sample(self._finished[row]) for row in self.near.rows)
        return np.array([(gaps if own is None else own).T for own in each])

    def _setting(self, x: np.ndarray) -> dict[str, Any]:
        return self.study.spec.named(dict(zip(self.controls, x.tolist(), strict=True)))

    @cached_property
    def series(self) -> list[OutputForecast]:
        """Every series of the simulator, the measured ones first."""
        if not (study := self.study).axes:
            return []
        tables = dict(
            simulated(study.spec, study.outputs, study.store.series(self.best_run)).series
        )
        steps, values = self._steps(tables), defaultdict(list)
        for row in self.near.rows:
            given = by_name(study.store.series(self._finished[row]))
            for name, at in steps.items():
                values[name].append(given[name].at(name, at) if name in given else at * np.nan)
        size = len(self.settings) * sum(map(len, steps.values()))
        count, predictions = int(np.clip(_MOST_NUMBERS // size, _FEWEST_DRAWS, _DRAWS)), []
        kinds = zip(self.data.outputs, noise.kinds(study.spec, self.data.outputs), strict=True)
        in_logs = {output.name for output, kind in kinds if "log" in (kind or "")}
        for name, table in tables.items():
            y = np.array(values.pop(name))
            covered = np.isfinite(y).mean(axis=0) >= _COVERED
            if not covered.any() or np.isfinite(y := y[:, covered]).all(axis=1).sum() < 2:
                continue
            spread = np.nanstd(y[0]) or np.nanstd(y) or 1.0
            sd = np.full(y.shape[1], _RESOLUTION * spread)
            jacobian = self._jacobian([Output(name, at) for at in steps[name][covered]])
            near = self.near.of_outputs(y, sd, self.capacity, jacobian)
            axis = Axis(steps[name][covered], table.axis.kind)
            for x in self.settings:
                a, b = (r.only((r.name == name) & (r.x == x).all(axis=1)) for r in self._records)
                bands = self._predicted(near, x, name, count)
                predictions.append(
                    OutputForecast(
                        name, self._setting(x), table.heading, axis, *bands, a, b, name in in_logs
                    )
                )
        return sorted(predictions, key=lambda each: not len(each.fitted.y) + len(each.held_out.y))

    @cached_property
    def singles(self) -> list[OutputForecast]:
        """The single values that were not measured."""
        measured = {output.name for output in self.data.outputs}
        if not (names := [name for name in self.study.outputs if name not in measured]):
            return []
        runs = (self._finished[row].outputs or {} for row in self.near.rows)
        y = np.array([[outputs.get(name, np.nan) for name in names] for outputs in runs])
        jacobian = self._jacobian(list(map(Output, names)))
        near = self.near.of_outputs(y, np.nanstd(y, axis=0) + 1e-300, self.capacity, jacobian)
        count = int(np.clip(_MOST_NUMBERS // len(names), _FEWEST_DRAWS, _DRAWS))
        none, nowhere = self._records[0].only(np.zeros(0, int)), Axis(np.full(1, np.nan))
        predictions = []
        for x in self.settings:
            model, _, effects = self._predicted(near, x, "", count)
            predictions += [
                OutputForecast(
                    n,
                    self._setting(x),
                    "",
                    nowhere,
                    model[:, [i]],
                    None,
                    effects[:, [i]],
                    none,
                    none,
                )
                for i, n in enumerate(names)
            ]
        return predictions

    @cached_property
    def _groups(self) -> dict[str, list[int]]:
        """The columns of the measured single values, by their group or the stem of their names."""
        groups, outputs = defaultdict(list), self.data.outputs
        for column, (name, at, group) in enumerate(outputs):
            if at is None:
                by_itself = np.isfinite(self.data.y[:, column]).sum() > 2
                groups[group or (name if by_itself else noise.name_stem(name))].append(column)
        if len(groups) > _MOST_GROUPS:
            return {"all single values": [column for each in groups.values() for column in each]}
        ends = ((outputs[each[0]], outputs[each[-1]]) for each in groups.values())
        names = (a.group or (a.name if a == b else f"{a.name} to {b.name}") for a, b in ends)
        return dict(zip(names, groups.values(), strict=True))

    def _single_scores(self) -> Iterator[ScoreRow]:
        if not self._groups:
            return
        points, rows = np.unique(self.data.x, axis=0, return_inverse=True)
        size = len(points) * (len(self.near.rows) + len(self.data.outputs))
        count = int(np.clip(_MOST_NUMBERS // size, _FEWEST_SCORED, _SCORED_DRAWS))
        draws = thinned(self.posterior.pooled, count)[:, None]
        predicted = np.mean([self.near.mean(points, values) for values in draws], axis=0)[
            rows.ravel()
        ]
        usable, y = np.isfinite(self.data.y), self.data.y.copy()
        y[usable] = self._records[0].y
        for name, columns in self._groups.items():
            if (own := (usable & (self.data.side == 0))[:, columns]).any():
                scores = fit_scores(y[:, columns][own], predicted[:, columns][own])
                yield ScoreRow(name, "calibration", scores)

    @cached_property
    def scores(self) -> list[ScoreRow]:
        """How well the posterior's median prediction follows the measurements."""
        rows = []
        for each in self.series:
            for window, records in ("calibration", each.fitted), ("validation", each.held_out):
                if len((records := records.only(records.side == 0)).y):
                    scores, inside = fit_scores(records.y, each.at(each.model, records)[1]), np.nan
                    if each.measured is not None:
                        low, _, high = each.at(each.measured, records)
                        inside = float(np.mean((low <= records.y) & (records.y <= high)))
                    rows.append(ScoreRow(each.title, window, scores, inside))
        return [*rows, *self._single_scores()]

    @cached_property
    def effects(self) -> list[Effect]:
        """What each parameter does to each series, and to each group of single values."""
        found = [
            Effect(each.title, np.sqrt((each.effects**2).mean(axis=1)), each.model[1].std())
            for each in self.series
        ]
        if self._groups:
            points = np.unique(self.data.x, axis=0)
            effects = self.near.effects(thinned(points, min(len(points), _EFFECT_SETTINGS)))
            for name, columns in self._groups.items():
                y = self.near.process.y[:, columns]
                change = np.sqrt((effects[:, :, columns] ** 2).mean(axis=(1, 2)))
                found.append(Effect(name, change, y.std()))
        return found

    def table(self) -> tuple[list[str], Iterator[list[Any]]]:
        """The header and the rows of `forecast.csv`."""
        axis = self.study.axes[0] if len(self.study.axes) == 1 else "at"
        bands = ["low", "median", "high", "measurement_low", "measurement_high"]

        def rows() -> Iterator[list[Any]]:
            for each in [*self.series, *self.singles]:
                places = spell_places(*each.axis) if each.axis.kind != "numbers" else None
                ends = (
                    np.zeros((0, len(each.axis.values)))
                    if each.measured is None
                    else each.measured[::2]
                )
                numbers = np.vstack([each.model, ends]).T.tolist()
                for place, row in zip(places or each.axis.values.tolist(), numbers, strict=True):
                    start = [each.name, *each.setting.values(), place if each.heading else None]
                    yield [*start, *row, *[None] * (len(bands) - len(row))]

        return ["output", *self.controls, axis, *bands], rows()

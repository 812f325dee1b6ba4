"""The report's sections on a calibration: its parameters, its fit, its best run, its surrogate."""

import jax
import numpy as np

from jaxcalib import plot
from jaxcalib._util.text import listed, to_precision
from jaxcalib.plot.surrogates import left_out_runs
from jaxcalib.report import series
from jaxcalib.report.page import ReportSection, embedded, worst
from jaxcalib.study.forecast import StudyForecast
from jaxcalib.study.variables import Variable
from jaxcalib.surrogate.validation import Validation

# This many parameters are drawn in pairs, and this many beside their priors in one figure.
_PAIRS, _IN_A_FIGURE = 5, 9
# This many of the surrogate's predictions are drawn.
_DOTS = 600


def _prior(variable: Variable) -> str:
    if variable.prior == "lognormal":
        return f"log-normal, {variable.median:g} ×/ e^{variable.sigma:g}"
    if variable.prior == "normal":
        return f"{variable.mean:g} ± {variable.sd:g}"
    return f"{variable.low:.4g} to {variable.high:.4g}{' (log)' * (variable.prior == 'loguniform')}"


def parameters(forecast: StudyForecast) -> ReportSection:
    """The posterior's summary, each parameter beside its prior, and the pairs."""
    posterior, summary = forecast.posterior, forecast.posterior.summary()
    free, variables = forecast.parameters, forecast.study.spec.parameters
    header, *rows = summary.rows
    rows = [[n, _prior(variables[n]) if n in free else "", *figures] for n, *figures in rows]
    figures = {}
    for start in range(0, len(free), _IN_A_FIGURE):
        some = free[start : start + _IN_A_FIGURE]
        caption = f"Priors and posteriors: {', '.join(some)}"
        figures[caption] = embedded(plot.marginals(posterior, some))
    shown = sorted(free, key=lambda name: summary[name]["sd_over_prior"])[:_PAIRS]
    caption = "The posterior" + " of the best known parameters" * (len(shown) < len(free))
    figures[caption] = embedded(plot.pairs(posterior, [name for name in free if name in shown]))
    text = "Each value lies between the 5% and 95% columns with a probability of 90%. Where "
    text += "sd/prior is near 1, the measurements say little about it."
    return ReportSection("Parameters", [text], [["", "prior", *header[1:]], *rows], figures)


def _single_values(forecast: StudyForecast) -> dict[str, str]:
    """The predictions beside the measurements, for the outputs that fit worst."""
    posterior, figures = forecast.posterior, {}
    outputs = [output.name for output in forecast.data.outputs]
    residuals = posterior.examination.residuals.reshape(-1, len(outputs))
    squares = np.nansum(residuals**2, axis=0) / np.maximum(np.isfinite(residuals).sum(axis=0), 1)
    for index in worst(squares) if forecast.controls else [0]:
        name = outputs[index] if forecast.controls or len(outputs) == 1 else "all outputs"
        figure = plot.predictive(jax.random.key(0), posterior, index)
        figure.axes[0].set_ylabel(name, parse_math=False)
        if levels := forecast.study.spec.levels.get(figure.axes[1].get_xlabel()):
            figure.axes[1].set_xticks(range(len(levels)), levels, parse_math=False)
        figures[f"Measured and predicted: {name}"] = embedded(figure)
    return figures


def fit(forecast: StudyForecast) -> ReportSection:
    """The scores, and the predictions beside the measurements."""
    checks, problem = forecast.posterior.examination, forecast.posterior.problem
    text = (
        f"The {np.isfinite(checks.residuals).sum():,} measurements miss the best fit by "
        f"{checks.misfit_size:.2f} sd, as a root mean square. "
    )
    if checks.correlated:
        text += f"Their errors are correlated along {checks.pattern.along}, as noise would not be."
    elif checks.misshapen:
        text += "They do not scatter as the stated errors would."
    elif problem.noise is not None and problem.noise.prior.free:
        text += "The sd was estimated from them, so this figure does not test the model."
    else:
        text += "About 1 is right."
    explained = (
        "The scores are of the calibrated model's typical prediction. RMSE is in the output's own "
        "unit. NSE (Nash-Sutcliffe) and KGE (Kling-Gupta) are 1 for a perfect fit; a dash marks "
        "too few values, or for KGE a mean near zero."
    )
    if len(forecast.study.comparison.held_out.y):
        explained += " The validation window was never fitted."
    if problem.discrepancy is not None:
        explained += f" The scores{' and bands' * bool(forecast.series)} leave out the discrepancy."
    measured = [each for each in forecast.series if len(each.fitted.y) + len(each.held_out.y)]
    figures = series.panels(measured) if forecast.series else _single_values(forecast)
    return ReportSection(
        "Fit to the measurements", [text, explained], series.scores(forecast), figures
    )


def best_run(forecast: StudyForecast, files: list[str]) -> ReportSection:
    """The best parameters that were really run, and the `files` that hold them."""
    run, summary = forecast.best_run, forecast.posterior.summary()
    which = f"Run {run.id}" if run.id else "A run of the given tables"
    text = (
        f"{which} has the parameters that fit best. Half its sum of squared residuals, in noise "
        f"sds, is {forecast.result.best.misfit:.4g}."
    )
    if files:
        text += f" The simulator's input for them is in {listed(files)}."
    rows = [
        [
            name,
            *(
                to_precision(value, summary[name]["sd"])
                for value in (run.inputs[name], summary[name]["q50"])
            ),
        ]
        for name in forecast.parameters
    ]
    return ReportSection("The best run", [text], [["", "best run", "posterior median"], *rows], {})


def surrogate(forecast: StudyForecast) -> ReportSection:
    """The surrogate's errors where they matter: at the runs nearest the posterior."""
    validation, check = forecast.near.validation(), forecast.posterior.check
    assert check is not None
    error = np.sqrt(np.mean((validation.y - validation.mean) ** 2))
    text = (
        f"A statistical model of {len(forecast.result.runs)} runs stands in for the simulator. It "
        "is judged near the posterior, where it is used: there, each of the best runs is predicted "
        "from the others. Errors well below 1 noise sd leave the estimates as they are."
    )
    rows = [
        ["check", "result"],
        [f"error at the {len(validation.y)} best runs", f"{error:.2g} noise sd"],
        ["inside its 95% band", f"{validation.coverage.mean():.0%}"],
    ]
    if check.checks:
        name = f"error at {check.checks} new runs from the posterior"
        rows.append([name, f"{check.check_error:.2g} noise sd"])
    rows.append(["expected effect on the posterior", f"{check.divergence:.2g} nat"])
    some = np.random.default_rng(0).permutation(validation.y.size)[:_DOTS]
    pooled = Validation(*(a.ravel()[some] for a in (validation.y, validation.mean, validation.sd)))
    caption = "The best runs' outputs, in noise sds from their mean, each predicted from the others"
    return ReportSection("The surrogate", [text], rows, {caption: embedded(left_out_runs(pooled))})

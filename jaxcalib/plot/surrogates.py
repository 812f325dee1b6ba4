"""A plot of how well a surrogate predicts runs that it has not seen."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

from jaxcalib.plot.canvas import MAIN, MUTED, canvas
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.validation import Validation


def validation(surrogate: Surrogate, output: int = 0) -> Figure:
    """Leave-one-out predictions of one `output`, and their residuals against a normal's."""
    return left_out_runs(surrogate.validate(), output)


def left_out_runs(left_out: Validation, output: int = 0) -> Figure:
    """The same plot, of any leave-one-out predictions."""
    y, mean, sd, residuals = (
        part.reshape(len(part), -1)[:, output]
        for part in (left_out.y, left_out.mean, left_out.sd, left_out.residuals)
    )
    q2, coverage = np.ravel(left_out.q2)[output], np.ravel(left_out.coverage)[output]
    with canvas(1, 2, (3.4, 3.4)) as (figure, [[left, right]]):
        left.errorbar(y, mean, 1.96 * sd, fmt="o", color=MAIN, markersize=3, elinewidth=0.6)
        left.axline((y.mean(), y.mean()), slope=1, color=MUTED, linewidth=1)
        left.set(xlabel="simulated", ylabel="predicted from the other runs", title=f"Q² = {q2:.3f}")
        quantiles = ndtri((np.arange(len(y)) + 0.5) / len(y))
        right.plot(quantiles, np.sort(residuals), "o", color=MAIN, markersize=3)
        right.axline((0, 0), slope=1, color=MUTED, linewidth=1)
        right.set(xlabel="normal quantile", ylabel="standardised residual")
        right.set_title(f"95% bands hold {coverage:.0%}")
    return figure

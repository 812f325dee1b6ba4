"""A posterior in a table."""

import numpy as np

from jaxcalib._util.text import Printed, columns, to_precision
from jaxcalib.inference.diagnostics import Diagnostics
from jaxcalib.inference.examination import Examination


class Summary(Printed, dict[str, dict[str, float]]):
    """For each name: `mean`, `sd`, `q05`, `q50`, `q95`, `ess` and `rhat`.

    Parameters also have `sd_over_prior` and `surrogate_share`. It prints as a table, followed by
    the `verdict`, which is a list of sentences.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        draws: np.ndarray,
        diagnostics: Diagnostics,
        seen: Examination,
        verdict: list[str],
    ) -> None:
        figures = {"mean": draws.mean(axis=0), "sd": draws.std(axis=0, ddof=1)}
        figures |= {f"q{q:02}": np.quantile(draws, q / 100, axis=0) for q in (5, 50, 95)}
        figures |= {"ess": diagnostics.ess, "rhat": diagnostics.rhat}
        figures |= {"sd_over_prior": seen.width_ratio, "surrogate_share": seen.surrogate_share}
        for index, name in enumerate(names):
            self[name] = {k: float(v[index]) for k, v in figures.items() if index < len(v)}
        self.verdict = verdict

    @property
    def rows(self) -> list[list[str]]:
        """The table as text, with its header."""
        rows = [["", "mean", "sd", "5%", "50%", "95%", "sd/prior", "ESS", "R-hat"]]
        for name, row in self.items():
            values = (to_precision(row[k], row["sd"]) for k in ("mean", "sd", "q05", "q50", "q95"))
            ratio = f"{row['sd_over_prior']:.2g}" if "sd_over_prior" in row else ""
            rows.append([name, *values, ratio, f"{row['ess']:.0f}", f"{row['rhat']:.3f}"])
        return rows

    def __repr__(self) -> str:
        return "\n".join([columns(self.rows), "", *self.verdict])

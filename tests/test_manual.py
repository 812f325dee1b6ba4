"""The code of the manual and of the notebooks, each with a check on what it finds."""

import ast
import json
import re
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from jaxcalib.study.spec import read_spec

ROOT, slow = Path(__file__).parents[1], pytest.mark.slow
RELEASED = tomllib.loads((ROOT / "tests" / "manual-0.1.0.toml").read_text())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def code(page):
    if page.endswith(".md"):
        return "\n".join(blocks(page, "python"))
    cells = json.loads((ROOT / page).read_text())["cells"]
    assert any("image/png" in str(cell.get("outputs")) for cell in cells)
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.parametrize(
    ("page", "claim"),
    [
        ("README.md", "result.posterior.converged"),
        pytest.param("docs/guide.md", "result.posterior.converged", marks=slow),
        pytest.param(
            "docs/robust.md", "abs(result.estimate.alpha - best.alpha) < 0.01", marks=slow
        ),
        ("docs/extending.md", "abs(design.x[0, 0] - 1) < 1e-3 and abs(best.theta[0] - 0.5) < 0.01"),
        pytest.param(
            "docs/models.md",
            "design.x[1, 0] > 9.9 and abs(posterior.mode['offset[2]'] - 0.4) < 0.03"
            " and result.posterior.reliable",
            marks=slow,
        ),
        pytest.param(
            "docs/decisions.md",
            "85 < bought.cost <= 100 and abs(campaign.values[:, 1].mean() - 0.7) < 0.3",
            marks=slow,
        ),
        pytest.param(
            "docs/measurements.md", "posterior.converged and kept.share < 0.5", marks=slow
        ),
        pytest.param(
            "notebooks/1-quick-start.ipynb",
            "abs(result.posterior.mode['rate'] - 0.72) < 0.1",
            marks=slow,
        ),
        pytest.param("notebooks/2-design-study.ipynb", "scores.best != 'LHS'", marks=slow),
        pytest.param("notebooks/3-co2-wells.ipynb", "scores.best == 'designed'", marks=slow),
        pytest.param("notebooks/4-relaxation.ipynb", "relaxed.efficiency > 0.98", marks=slow),
        pytest.param("notebooks/5-pipeline.ipynb", "abs(slope / quotient - 1) < 0.01", marks=slow),
        pytest.param("notebooks/6-friction.ipynb", "abs(best.alpha - 1.171) < 0.01", marks=slow),
    ],
    ids=lambda text: text.split()[0],
)
def test_the_code_of_today_and_of_the_release_runs(page, claim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCALIB_SMALL", "1")
    versions = code(page), RELEASED["pages"].get(page, code(page))
    for program in {ast.dump(ast.parse(text)): text for text in versions}.values():
        exec(program, names := {})
        plt.close("all")
        assert eval(claim, names)


def test_the_study_files_of_today_and_of_the_release_are_valid(tmp_path):
    examples = [path.read_text() for path in sorted(ROOT.glob("examples/*/study.toml"))]
    assert sorted(examples) == sorted(blocks("docs/series.md", "toml"))
    for text in blocks("docs/study.md", "toml") + examples + RELEASED["studies"]:
        (tmp_path / "study.toml").write_text(text)
        assert read_spec(tmp_path / "study.toml").parameters

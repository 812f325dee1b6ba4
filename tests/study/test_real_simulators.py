"""Public measurements, as they were saved, through MODFLOW 6 and HYMOD."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from scipy.special import exp1

from tests.cases import outside_data
from tests.study import kit

pytestmark = pytest.mark.slow
PUMPING_TEST = """
[parameters]
k = { prior = "loguniform", low = 10, high = 300, scale = 6.944444e-4 }  # From m/d to m/min.
ss = { prior = "loguniform", low = 1e-6, high = 1e-3 }

[simulator]
command = ["mf6"]
folder = "model"
templates = ["m.npf", "m.sto"]
series = { file = "heads.csv", axis = "time" }

[field]
file = { h30 = "piezometer_h30.txt", h90 = "piezometer_h90.txt" }
errors = "normal"
"""


def write_rings(folder):
    """A well in a confined aquifer of 7 m, as rings of cells, in metres and minutes."""
    ends = pairwise([0.2, 30, 90, 8000])
    radii = np.unique(np.concatenate([np.geomspace(*pair, 30) for pair in ends]).round(6))
    edges = np.concatenate([[0.1], np.sqrt(radii[1:] * radii[:-1]), [1.07 * radii[-1]]])
    count, gaps = len(radii), np.diff(radii)
    widths = 2 * np.pi * gaps / np.diff(np.log(radii))
    links = [[j for j in (i, i - 1, i + 1) if 0 <= j < count] for i in range(count)]

    def array(name, values):
        return f"{name}\nINTERNAL\n" + "\n".join(map(str, values)) + "\n"

    def by_link(name, values):
        return array(name, (values[min(i, j)] if i != j else 0 for i, *r in links for j in (i, *r)))

    connections = array("IAC", map(len, links)) + array("JA", (j + 1 for r in links for j in r))
    connections += "IHC\nCONSTANT 1\n" + by_link("CL12", gaps / 2) + by_link("HWVA", widths)
    wells = (f"h{r} HEAD {np.searchsorted(radii, r) + 1}" for r in (30, 90))
    packages = (f"{name}6 m.{name}" for name in ["disu", "ic", "npf", "sto", "wel", "obs"])
    files = {
        "mfsim.nam": {
            "TIMING": "TDIS6 m.tdis",
            "MODELS": "GWF6 m.nam m",
            "EXCHANGES": "",
            "SOLUTIONGROUP 1": "IMS6 m.ims m",
        },
        "m.tdis": {"DIMENSIONS": "NPER 1", "PERIODDATA": "1440 500 1.02"},
        "m.ims": {"NONLINEAR": "OUTER_DVCLOSE 1e-8", "LINEAR": "INNER_DVCLOSE 1e-9"},
        "m.nam": {"PACKAGES": "\n".join(packages)},
        "m.disu": {
            "DIMENSIONS": f"NODES {count}\nNJA {sum(map(len, links))}",
            "GRIDDATA": "TOP\nCONSTANT -18\nBOT\nCONSTANT -25\n"
            + array("AREA", np.pi * np.diff(edges**2)),
            "CONNECTIONDATA": connections,
        },
        "m.ic": {"GRIDDATA": "STRT\nCONSTANT 0"},
        "m.npf": {"GRIDDATA": "ICELLTYPE\nCONSTANT 0\nK\nCONSTANT {k}"},
        "m.sto": {"GRIDDATA": "ICONVERT\nCONSTANT 0\nSS\nCONSTANT {ss}", "PERIOD 1": "TRANSIENT"},
        "m.wel": {"DIMENSIONS": "MAXBOUND 1", "PERIOD 1": f"1 {-788 / 1440}"},
        "m.obs": {"CONTINUOUS FILEOUT heads.csv": "\n".join(wells)},
    }
    folder.mkdir()
    for name, blocks in files.items():
        parts = (f"BEGIN {key}\n{text}\nEND {key.split()[0]}\n" for key, text in blocks.items())
        (folder / name).write_text("".join(parts))


@pytest.mark.skipif(not shutil.which("mf6"), reason="MODFLOW 6 is not installed")
def test_a_pumping_test_gives_the_conductivity_of_theis(tmp_path):
    shutil.copytree(
        outside_data("oude_korendijk"), tmp_path / "case", copy_function=shutil.copyfile
    )
    (folder := tmp_path / "case").chmod(0o755)
    write_rings(folder / "model")
    (folder / "study.toml").write_text(PUMPING_TEST)
    found = kit.run("calibrate", folder / "study.toml")["parameters"]["k"]

    k, storage = np.geomspace(55, 80, 400), np.geomspace(1e-5, 6e-5, 200)[:, None, None]
    squares = 0
    for r in 30, 90:
        minutes, head = np.loadtxt(folder / f"piezometer_h{r}.txt").T[:, :, None]
        theis = -788 / (28 * np.pi * k) * exp1(r**2 * storage * 360 / (k * minutes))
        squares += ((theis - head) ** 2).sum(axis=1)
    mass = (squares ** (-69 / 2)).sum(axis=0).cumsum()
    exact = np.interp([0.05, 0.95], mass / mass[-1], k)
    np.testing.assert_allclose([found["q05"], found["q95"]], exact, atol=0.3)


def test_a_catchment_record_gives_the_exact_posterior(tmp_path):
    record = outside_data("hymod_record/hymod_input.csv")
    shutil.copytree(Path(__file__).parents[2] / "examples" / "hymod", tmp_path, dirs_exist_ok=True)
    shutil.copyfile(record, tmp_path / "record.csv")
    for old, new in [
        ("rain (mm)", "rainfall[mm]"),
        ("demand (mm)", "TURC [mm d-1]"),
        ('"date"', '"Date"'),
        ('["flow", "soil"])', '["discharge", "soil"]) * [1.783e6 / 86400, 1]'),
    ]:
        kit.edit(tmp_path / "hymod.py", old, new)
    text = (study := tmp_path / "study.toml").read_text()
    study.write_text(text[: text.index("noise_sd")] + "noise_sd = 7.505\n[runs]\nbudget = 125")
    found = kit.run("calibrate", study)["parameters"]
    low, high = np.array([[1, 0.1, 0.1, 0.001, 0.1], [500, 2, 0.99, 0.1, 0.99]])
    exact = low + (high - low) * np.load(record.parents[2] / "suite" / "exact.npz")["hymod_record"]
    for own, draws in zip(found.values(), exact.T, strict=True):
        assert own["mean"] == pytest.approx(draws.mean(), abs=0.3 * draws.std())
        assert own["sd"] == pytest.approx(draws.std(), rel=0.2)

"""`init`: a small study that runs as it is."""

from importlib.resources import files
from pathlib import Path

from jaxcalib.study.commands import Answer


def init(place: Path) -> Answer:
    """Write the study file, its simulator and its measurements. Nothing is overwritten."""
    study = place if place.suffix == ".toml" else place / "study.toml"
    targets = {
        "study.toml": study,
        "model.py.txt": study.with_name("model.py"),
        "field.csv": study.with_name("field.csv"),
    }
    if taken := [str(path) for path in targets.values() if path.exists()]:
        raise ValueError(f"{', '.join(taken)} would be overwritten. Name an empty or new folder.")
    study.parent.mkdir(parents=True, exist_ok=True)
    for name, path in targets.items():
        path.write_bytes((files("jaxcalib.study") / "starter" / name).read_bytes())
    written = [str(path) for path in targets.values()]
    text = f"Wrote {', '.join(written)}.\nNext: jaxcalib calibrate {study}"
    return Answer({"study": str(study), "files": written}, text)

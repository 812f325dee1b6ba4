"""`prune`: free the space of the finished runs' folders. Their results stay in the store."""

from jaxcalib.simulators.copies import delete_spares
from jaxcalib.study.commands import Answer
from jaxcalib.study.study import Study


def prune(study: Study) -> Answer:
    """Empty the folders of the runs that have finished, and leave those of the others."""
    with study.locked():
        count = study.prune()
        delete_spares(study.results)
    text = f"Emptied the folders of {count} finished run(s). Their results are in the store."
    return Answer({"pruned": count}, text)

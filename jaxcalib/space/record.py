"""An empirical distribution of environments."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxcalib._util.arrays import check_count, floats, labelled, leaf, reordered, table
from jaxcalib._util.limits import MAX_ENVIRONMENTS
from jaxcalib._util.names import Names, positions
from jaxcalib.space.box import Box


class Record(eqx.Module):
    """Environments that were observed, such as a weather record. Each row is equally likely."""

    u: Float[Array, "N d"]
    names: Names | None = eqx.field(static=True)

    def __len__(self) -> int:
        """The number of variables, as for a `Box` or a `Prior`."""
        return self.u.shape[1]

    @property
    def labels(self) -> Names:
        """The columns' names, made up if none were given."""
        return self.names or tuple(f"u{i + 1}" for i in range(len(self)))

    def box(self) -> Box:
        """The ranges that the record covers."""
        low, high = np.min(floats(self.u), axis=0), np.max(floats(self.u), axis=0)
        high = np.where(high > low, high, low + np.maximum(np.abs(low), 1.0))
        return Box(dict(zip(self.labels, zip(low, high, strict=True), strict=True)))


def as_record(samples: Any, wanted: Names | None = None) -> Record:
    """An array `[N, d]`, or columns by name, as a record; in the `wanted` order if there is one."""
    if isinstance(samples, Mapping) and any(
        isinstance(column, tuple) or np.ndim(column) != 1 for column in samples.values()
    ):
        raise TypeError(
            "Named environments are columns of samples. For ranges or distributions, wrap "
            "them: jc.Prior({...})."
        )
    if not isinstance(samples, Record):
        u, names = labelled(samples, "environment", series_is_row=False)
        samples = Record(table(u, "environment"), names)
        check_count(len(samples.u), "The number of environments", 2, MAX_ENVIRONMENTS)
    if wanted is None or samples.names is None:
        return samples
    order = positions(samples.names, wanted, "environment")
    return Record(leaf(reordered(samples.u, order)), wanted)

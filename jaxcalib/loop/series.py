"""The series that a run gives: their values at any place on their axis, and their stored form."""

from collections.abc import Sequence
from compression import zstd
from typing import Literal, NamedTuple

import numpy as np

# "dates" state no time zone. The values of "zoned dates" have been converted to UTC.
AxisKind = Literal["numbers", "dates", "UTC", "zoned dates"]
# A place this share of the axis beyond its end is that end, rounded by the simulator.
_ROUNDED_END = 1e-6
# Higher levels are slower and gain little on floats. The checksum shows damage.
_ZSTD: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Axis(NamedTuple):
    """Places along a series. Dates are days since 1970."""

    values: np.ndarray
    kind: AxisKind = "numbers"


def spell_places(values: Sequence[float] | np.ndarray, kind: AxisKind) -> list[str]:
    """Places on an axis as text. Dates have a time of day only if one of them needs it."""
    if kind == "numbers":
        return [f"{value:.9g}" for value in values]
    milliseconds = np.rint(np.multiply(values, 86_400_000)).astype("int64")
    unit = "ms" if (milliseconds % 1000).any() else "s"
    unit = unit if (milliseconds % 86_400_000).any() else "D"
    zone = "Z" if kind != "dates" and unit != "D" else ""
    moments = milliseconds.astype("datetime64[ms]").astype(f"datetime64[{unit}]")
    return [f"{moment}{zone}".replace("T", " ") for moment in moments]


class SeriesTable(NamedTuple):
    """Series that share an `axis`, which is sorted and whose column has this `heading`.

    `values` is `[names, steps]`, with NaN where the simulator gave none.
    """

    heading: str
    axis: Axis
    names: list[str]
    values: np.ndarray

    def at(self, name: str, places: np.ndarray) -> np.ndarray:
        """The series interpolated linearly; NaN beyond the axis, or next to a value that is NaN."""
        steps = self.axis.values
        slack = _ROUNDED_END * (steps[-1] - steps[0])
        inside = (steps[0] - slack <= places) & (places <= steps[-1] + slack)
        values = np.interp(places, steps, self.values[self.names.index(name)])
        return np.where(inside, values, np.nan)

    def packed(self) -> bytes:
        """The axis and the values, without loss. Bytes of like weight together compress better."""
        numbers = np.vstack([self.axis.values, self.values]).astype("<f8", order="C")
        return zstd.compress(numbers.view(np.uint8).reshape(-1, 8).T.tobytes(), options=_ZSTD)

    @classmethod
    def unpacked(cls, heading: str, kind: AxisKind, names: list[str], data: bytes) -> SeriesTable:
        """The table whose `packed` form is `data`."""
        planes = np.frombuffer(zstd.decompress(data), np.uint8).reshape(8, -1)
        numbers = planes.T.copy().view("<f8").reshape(len(names) + 1, -1)
        return cls(heading, Axis(numbers[0], kind), names, numbers[1:])


def by_name(tables: Sequence[SeriesTable]) -> dict[str, SeriesTable]:
    """The table of each series."""
    return {name: table for table in tables for name in table.names}

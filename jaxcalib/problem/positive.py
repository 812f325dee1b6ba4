"""A positive number of a likelihood or a discrepancy: known, a function, or unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float

from jaxcalib._util.arrays import floats, is_traced, leaf
from jaxcalib._util.callables import Carried, check_order
from jaxcalib._util.names import Names, columns_of, is_series, positions
from jaxcalib._util.result import saved
from jaxcalib.space.prior import Prior

# The prior of a positive number may turn negative beyond this many sds, where it has little mass.
TAIL_SDS = 3.0
# A vague prior reaches sds whose squares overflow. The likelihood is zero long before this limit.
_MAX_SD = 1e100
_NUMBERS = int, float, np.number, list


@saved("grouped noise", "entries", "places", "labels")
@dataclass(frozen=True)
class Grouped:
    """The sds or likelihoods of groups of outputs: output `j` has `entries[places[j]]`.

    The unknowns of each likelihood are named after its label, or else its first output's index.
    """

    entries: list[Any]
    places: list[int]
    labels: list[str] | None = None


class Positive(eqx.Module):
    """A number such as an error's sd, as one entry for all outputs, for each, or for a group.

    An entry is an array, a function, or `None` for the next unknown in `prior`. `outputs` holds the
    entries' names if they came in a dict, and `places` each output's entry if they are grouped.
    If `by_row` is allowed, an array may also have an entry for each measured point. Other points
    then take its median.
    """

    entries: tuple[Array | Carried | None, ...]
    prior: Prior
    name: str = eqx.field(static=True)
    outputs: Names | None = eqx.field(static=True)
    places: tuple[int, ...] | None = eqx.field(static=True)
    by_row: bool = eqx.field(static=True)

    def __init__(self, noise_sd: Any, name: str = "noise_sd", by_row: bool = False) -> None:
        self.name, self.outputs, self.places, self.by_row = name, None, None, by_row
        if by_row and is_series(noise_sd):
            noise_sd = floats(noise_sd)
        if not callable(noise_sd) and (named := columns_of(noise_sd)) is not None:
            self.outputs, noise_sd = named
        if isinstance(noise_sd, Grouped):
            self.places, noise_sd = tuple(noise_sd.places), noise_sd.entries
        # A plain list of numbers is kept as one array, which compiles faster than an entry each.
        listed = isinstance(noise_sd, list | tuple)
        if listed and not self.outputs and all(isinstance(sd, _NUMBERS) for sd in noise_sd):
            listed = False
        entries: list[Array | Carried | None] = []
        unknown = {}
        for index, entry in enumerate(noise_sd if listed else [noise_sd]):
            if isinstance(entry, dist.Distribution):
                unknown[f"{name}[{index}]" if listed else name] = entry
                entries.append(None)
            elif callable(entry):
                check_order(entry, "x", "mean", "theta")
                entries.append(Carried(entry))
            else:
                entries.append(_checked_sd(entry, name))
        self.entries, self.prior = tuple(entries), Prior(unknown)
        least = self.prior.least(TAIL_SDS) if unknown else np.zeros(0)
        if not is_traced(least) and (np.asarray(least) < 0).any():
            raise ValueError(
                f"The prior of {name} allows negative values; use one such as dist.HalfNormal."
            )

    @property
    def given(self) -> Any:
        """What this would be built from again."""
        sources = self.prior.entries.values()
        unknown = (v if isinstance(v, dist.Distribution) else dist.Uniform(*v) for v in sources)
        parts = [entry.tree if isinstance(entry, Carried) else entry for entry in self.entries]
        parts = [next(unknown) if part is None else part for part in parts]
        if self.places is not None:
            return Grouped(parts, list(self.places))
        if self.outputs is not None:
            return dict(zip(self.outputs, parts, strict=True))
        return parts if len(parts) > 1 or f"{self.name}[0]" in self.prior.names else parts[0]

    def arranged(self, outputs: Names | None) -> "Positive":
        """With its entries, if they have names, in the order of the `outputs`."""
        if (order := positions(self.outputs, outputs, self.name)) is None:
            return self
        entries = list(self.given.items())
        return Positive(dict(entries[index] for index in order), self.name, self.by_row)

    def indexed(self, index: int | str) -> "Positive":
        """The same under the name that it has in a list of likelihoods."""
        return Positive(self.given, f"{self.name.partition('[')[0]}[{index}]", self.by_row)

    @property
    def constant(self) -> bool:
        """Whether it is the same whatever the parameters are."""
        return not any(entry is None or isinstance(entry, Carried) for entry in self.entries)

    @property
    def by_position(self) -> bool:
        """Whether outputs may differ in it, and are told apart by position alone."""
        if self.outputs is not None or len(self.entries) > 1:
            return self.outputs is None
        sd: Any = self.entries[0]
        return self.constant and sd.size > 1 and (is_traced(sd) or bool(np.ptp(np.asarray(sd))))

    @property
    def single(self) -> bool:
        """Whether it is one number, known or not, for every output and point."""
        entry = self.entries[0]
        return len(self.entries) == 1 and (entry is None or getattr(entry, "size", 0) == 1)

    def value(self, unknown: Iterator[Array]) -> Float[Array, ""]:
        """The value of a `single` number, which takes the next of the `unknown` ones if need be."""
        entry: Any = self.entries[0]
        return jnp.clip(next(unknown), 1 / _MAX_SD, _MAX_SD) if entry is None else entry.reshape(())

    def of_rows(self, outputs: int) -> bool:
        """Whether it has an entry for each point, where a point has this many `outputs`."""
        return self.by_row and any(getattr(entry, "size", 1) > outputs for entry in self.entries)

    def known(self, shape: tuple[int, ...]) -> np.ndarray:
        """On the host: a `constant` number's values, for outputs of this `shape`."""
        with jax.ensure_compile_time_eval():
            return np.asarray(self.at(*(np.zeros(s) for s in [(shape[0], 0), shape, 0, 0])))  # type: ignore[arg-type]

    def at(
        self,
        x: Float[Array, "n d"],
        mean: Float[Array, "n *q"],
        theta: Float[Array, " p"],
        unknown: Float[Array, " unknown"],
        measured: int = 0,
    ) -> Float[Array, "n *q"]:
        """Its value for each output at each point, of which the first may be `measured`."""
        values = iter(jnp.clip(unknown, 1 / _MAX_SD, _MAX_SD))
        shaped = partial(_broadcast, self.name)

        def sd_of(entry: Array | Carried | None, mean: Array) -> Array:
            if isinstance(entry, Carried):
                return jax.vmap(lambda x, row: shaped(entry(x, row, theta), row.shape))(x, mean)
            if entry is not None and self.of_rows(mean[0].size) and not entry.size % mean[0].size:
                rows = entry.reshape(-1, *mean.shape[1:])
                median = jnp.broadcast_to(jnp.quantile(rows, 0.5, 0, method="lower"), mean.shape)
                return (
                    median.at[: len(rows)].set(rows)
                    if len(rows) == (measured or len(x))
                    else median
                )
            sd = shaped(next(values) if entry is None else entry, mean.shape[1:])
            return jnp.broadcast_to(sd, mean.shape)

        if len(self.entries) == 1:
            return sd_of(self.entries[0], mean)
        if self.places is not None:
            sds = jnp.stack([sd_of(entry, mean[:, 0]) for entry in self.entries], axis=1)
            return sds[:, np.array(self.places)]
        if mean.shape[1:] != (len(self.entries),):
            raise _wrong_shape(self.name, (len(self.entries),), mean.shape[1:])
        return jnp.stack([sd_of(entry, mean[:, j]) for j, entry in enumerate(self.entries)], axis=1)


def _checked_sd(entry: Any, name: str) -> Array:
    try:
        sd = floats(entry)
    except TypeError, ValueError:
        sd = floats(np.nan)
    if not is_traced(sd) and not (sd.size and np.isfinite(sd).all() and (sd > 0).all()):
        raise ValueError(
            f"{name} must be a positive number, a function (x, mean, theta) -> sd, a NumPyro "
            f"distribution, or a list of these with one for each output; got {entry!r}."
        )
    return leaf(sd)


def _broadcast(name: str, sd: Any, outputs: tuple[int, ...]) -> Array:
    sd = jnp.asarray(sd, dtype=float)
    if sd.size != 1 and sd.shape != outputs:
        raise _wrong_shape(name, sd.shape, outputs)
    return jnp.broadcast_to(sd.reshape(()) if sd.size == 1 else sd, outputs)


def _wrong_shape(name: str, given: tuple[int, ...], outputs: tuple[int, ...]) -> ValueError:
    own = "Observations(x, y, sd=...) or " if "_sd" in name else ""
    return ValueError(
        f"{name} has shape {given}, but the model's output has shape {outputs}. For a value "
        f"that differs between points, use {own}a function (x, mean, theta)."
    )

"""The errors of all a problem's outputs: one likelihood, or one for each."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcalib._util.arrays import namespace
from jaxcalib._util.callables import renewed
from jaxcalib._util.names import Names, positions
from jaxcalib.problem.distributions import Distributions, joined
from jaxcalib.problem.likelihoods import Autocorrelated, Likelihood, Normal
from jaxcalib.problem.likelihoods.wrappers import Censored, Custom, as_likelihood, given_form
from jaxcalib.problem.positive import Grouped, Positive
from jaxcalib.problem.series import Links
from jaxcalib.space.box import Box
from jaxcalib.space.prior import Prior


class NoiseModel(eqx.Module):
    """Output `j` has the likelihood `parts[places[j]]`; without `places`, all have the one part.

    `outputs` holds the outputs' names if the likelihoods came in a dict, and `labels` those of
    `Grouped`.
    """

    parts: tuple[Likelihood, ...]
    places: tuple[int, ...] | None = eqx.field(static=True, default=None)
    outputs: Names | None = eqx.field(static=True, default=None)
    labels: Any = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, noise_sd: Any, likelihood: Any) -> "NoiseModel | None":
        """The errors that a user's two arguments state; `None` if neither is given."""
        if noise_sd is not None and likelihood is not None:
            raise ValueError(
                "Give noise_sd= or likelihood=, not both: noise_sd=s is short for "
                "likelihood=jc.likelihoods.Normal(s)."
            )
        if isinstance(noise_sd, Likelihood):
            raise TypeError(f"Pass a likelihood by name: likelihood={noise_sd!r}.")
        if likelihood is None:
            return None if noise_sd is None else cls((Normal(noise_sd),))
        if isinstance(likelihood, NoiseModel):
            return likelihood
        if not isinstance(likelihood, Mapping | Grouped | list | tuple):
            return cls((renewed(as_likelihood(likelihood)),))
        outputs = tuple(likelihood) if isinstance(likelihood, Mapping) else None
        entries = list(likelihood.values()) if isinstance(likelihood, Mapping) else likelihood
        groups = entries if isinstance(entries, Grouped) else _merged(entries)
        labels: Any = groups.labels or [groups.places.index(j) for j in range(len(groups.entries))]
        parts = tuple(
            renewed(as_likelihood(entry)).with_numbers(lambda number, j=j: number.indexed(j))  # type: ignore[misc]
            for j, entry in zip(labels, groups.entries, strict=True)
        )
        return cls(parts, tuple(groups.places), outputs, groups.labels and tuple(groups.labels))

    @property
    def given(self) -> Any:
        """The `likelihood` from which this would be built again."""
        parts = [given_form(part) for part in self.parts]
        if self.places is None:
            return parts[0]
        if self.outputs is not None:
            return {name: parts[j] for name, j in zip(self.outputs, self.places, strict=True)}
        return Grouped(parts, list(self.places), self.labels and list(self.labels))

    @property
    def numbers(self) -> Iterator[Positive]:
        """The numbers of all the parts, in order."""
        return (number for part in self.parts for number in part.numbers if number is not None)

    @property
    def prior(self) -> Prior:
        """The prior of the numbers that are unknown."""
        return reduce(Prior.join, (number.prior for number in self.numbers), Prior({}))

    def arranged(self, outputs: Names | None) -> "NoiseModel":
        """With whatever is given by name in the order of the `outputs`."""
        if (order := positions(self.outputs, outputs, "likelihood")) is not None:
            entries = list(self.given.items())
            return NoiseModel.of(None, dict(entries[index] for index in order))  # type: ignore[return-value]
        if self.places is not None:
            return self
        return NoiseModel((self.parts[0].with_numbers(lambda number: number.arranged(outputs)),))

    def for_domain(self, domain: Box | None) -> "NoiseModel":
        """With any names of controls looked up."""
        parts = tuple(part.for_domain(domain) for part in self.parts)
        return NoiseModel(parts, self.places, self.outputs, self.labels)

    @property
    def plain(self) -> bool:
        """Whether all errors are normal, additive and independent: the fastest case."""
        return all(part.plain for part in self.parts)

    @property
    def gaussian(self) -> bool:
        """Whether all measurements, or their logs, are normal."""
        return all(part.gaussian for part in self.parts)

    @property
    def serial(self) -> bool:
        """Whether any errors are correlated along a series."""
        return any(part.serial for part in self.parts)

    @property
    def separate(self) -> bool:
        """Whether the errors at different points are independent."""
        return not any(isinstance(p, Autocorrelated) and p.coordinates is None for p in self.parts)

    @property
    def constant(self) -> bool:
        """Whether the scale of each residual is the same whatever the unknowns are."""
        return all(part.constant for part in self.parts)

    def columns(self, count: int) -> list[np.ndarray]:
        """For each part, which of `count` outputs are its own."""
        if self.places is None:
            return [np.arange(count)]
        if len(self.places) != count:
            raise ValueError(
                f"likelihood has {len(self.places)} entries, but the model has {count} output(s)."
            )
        return [np.flatnonzero(np.equal(self.places, j)) for j in range(len(self.parts))]

    def logs(self, count: int) -> Bool[np.ndarray, " q"]:
        """For each of `count` outputs, whether its errors are normal on the log scale."""
        logs = np.array([getattr(part, "log", False) for part in self.parts])
        return logs[np.array(self.places or (0,) * count)]

    @property
    def _of_one_kind(self) -> bool:
        """Whether there are several parts that differ only in their numbers, each a single one."""

        if len(self.parts) == 1 or isinstance(self.parts[0], Censored | Custom):
            return False
        kinds = {
            (type(part), getattr(part, "log", False), *(n is None for n in part.numbers))
            for part in self.parts
        }
        return len(kinds) == 1 and all(number.single for number in self.numbers)

    def _numbers_of_all(self, mean: Array, unknown: Array) -> Iterator[Array | None]:
        """Each of those numbers for every output, so that one family serves them all."""
        values = iter(unknown)
        table = [[n and n.value(values) for n in part.numbers] for part in self.parts]
        # A product spreads them far faster than indexing does, once it is mapped over draws.
        members = np.eye(len(self.parts))[:, self.places]
        for numbers in zip(*table, strict=True):
            each = None if numbers[0] is None else jnp.stack(numbers) @ members
            yield (
                each if each is None else jnp.broadcast_to(each.reshape(mean.shape[1:]), mean.shape)
            )

    def distributions(
        self,
        x: Float[Array, "n d"],
        mean: Float[Array, "n *q"],
        theta: Float[Array, " p"],
        unknown: Float[Array, " unknown"],
        measured: int = 0,
    ) -> Distributions:
        """The distribution of a measurement of each output at each point.

        The first points may be `measured` ones.
        """
        columns, families, start = self.columns(mean[0].size), [], 0
        if self._of_one_kind:
            family = self.parts[0].family(x, mean, theta, *self._numbers_of_all(mean, unknown))
            return Distributions((family,), (tuple(range(mean[0].size)),))
        for part, own in zip(self.parts, columns, strict=True):
            outputs = mean
            if self.places is not None:
                outputs = mean.reshape(len(x), -1)[:, own[0] if len(own) == 1 else own]
            numbers = []
            for number in part.numbers:
                end = start + (len(number.prior.free) if number else 0)
                numbers.append(
                    number and number.at(x, outputs, theta, unknown[start:end], measured)
                )
                start = end
            families.append(part.family(x, outputs, theta, *numbers))
        return Distributions(tuple(families), tuple(tuple(own.tolist()) for own in columns))

    def links(self, x: Float[Any, "n d"], used: Bool[Any, "n q"]) -> Links | None:
        """Each measurement's predecessor in its series, if there are series."""
        if not self.serial:
            return None
        columns, blocks = self.columns(used.shape[1]), []
        index = np.arange(used.size).reshape(used.shape)
        for part, own in zip(self.parts, columns, strict=True):
            block = Links(index[:, own], np.zeros((len(x), len(own))))
            if isinstance(part, Autocorrelated):
                previous, distance = part.links(x, used[:, own])
                flat = namespace(previous).asarray(index[:, own].ravel())
                block = Links(flat[previous], distance)
            blocks.append(block)
        return Links(*(joined(list(each), columns) for each in zip(*blocks, strict=True)))


def _merged(entries: Any) -> Grouped:
    """One likelihood for each output. Repeats of one that is wholly known share their code."""
    firsts: dict[int, int] = {}
    places = []
    for index, entry in enumerate(entries):
        shares = isinstance(entry, Likelihood) and entry.constant and not entry.by_position
        shares = shares and all(n is None or n.entries[0].size == 1 for n in entry.numbers)
        places.append(firsts.setdefault(id(entry), index) if shares else index)
    kept, groups = np.unique(places, return_inverse=True)
    return Grouped([entries[index] for index in kept], groups.tolist())

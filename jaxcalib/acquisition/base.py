"""What all acquisition rules share: their base class, their state, and the loop over a batch."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import islice
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcalib._util.arrays import floats, leaf, table
from jaxcalib._util.callables import notice_changes
from jaxcalib._util.keys import host_keys
from jaxcalib.data import Runs
from jaxcalib.surrogate.stationary import GlobalSurrogate
from jaxcalib.surrogate.surrogate import Surrogate
from jaxcalib.surrogate.training import TrainingSet, capacity_for

# The `(x, theta)` of one run, of the candidates for a run, and of several runs on the host.
Choice = tuple[Float[Array, " d"], Float[Array, " p"]]
Rows = tuple[Float[Array, "C d"], Float[Array, "C p"]]
Inputs = tuple[np.ndarray, np.ndarray]


class AcquisitionState(eqx.Module):
    """What a rule knows when it chooses a run. `failed` holds the runs that failed."""

    # For error messages: what the runs are for, and a rule that chooses them.
    goal: ClassVar[str]
    example_rule: ClassVar[str]

    failed: TrainingSet

    @property
    @abstractmethod
    def surrogate(self) -> GlobalSurrogate:
        """The surrogate, with its variance as it will be once the pending runs have finished."""

    def likely_to_fail(self, rows: Rows) -> Bool[Array, " C"]:
        """Whether failed runs outweigh finished ones at each row, by inverse distance weights."""
        inputs = self.surrogate.inputs

        def weight(runs: TrainingSet) -> Array:
            offsets = inputs.unit(*rows)[:, None] - inputs.unit(runs.x, runs.theta)[None]
            return ((offsets**2).sum(axis=2) + 1e-30) ** -3 @ runs.mask

        return jax.lax.cond(
            self.failed.mask.any(),
            lambda: weight(self.failed) > weight(self.surrogate.training),
            lambda: jnp.zeros(len(rows[0]), bool),
        )

    def best(self, rows: Rows, merit: Float[Array, " C"]) -> Choice:
        """The row of highest `merit` among those that are not likely to fail."""
        merit = jnp.clip(jnp.nan_to_num(merit, nan=-1e200), -1e200, 1e200)
        best = jnp.where(self.likely_to_fail(rows), -1e300, merit).argmax()
        return rows[0][best], rows[1][best]

    @classmethod
    def check_family(cls, rule: Any) -> None:
        """Refuse anything but a rule that can choose from this kind of state."""
        if not isinstance(rule, Rule):
            raise TypeError(f"Expected a rule such as {cls.example_rule}; got {rule!r}.")
        for turn in rule.turns:
            notice_changes(turn)
            if not issubclass(cls, turn.state_type):
                raise TypeError(
                    f"{type(turn).__name__} chooses runs for {turn.state_type.goal}, not for "
                    f"{cls.goal}. Expected a rule such as {cls.example_rule}."
                )


class Rule(eqx.Module):
    """An acquisition rule: it chooses one run. To add a rule, write `choose`.

    For a posterior, `choose` receives a `PosteriorState`:

    >>> class Lowest(jc.rules.Rule):
    ...     def choose(self, key, state):
    ...         x, theta = state.grid
    ...         return state.best(state.grid, -theta[:, 0])
    >>> over_surrogate = jc.Problem(surrogate, prior, 0.1)
    >>> round(jc.propose_runs(key, over_surrogate, data, rule=Lowest()).theta.item(), 1)
    1.0

    For a robust estimate, it receives a `RobustState`:

    >>> class MostUncertain(jc.robust.rules.Rule):
    ...     def choose(self, key, state):
    ...         runs = state.spread(key, 16)[0]
    ...         return state.best(runs, runs.variance)
    """

    # The state that `choose` needs. By default, a rule is taken to serve either kind.
    state_type: ClassVar[Any] = AcquisitionState
    # For a posterior: whether it needs observations.
    needs_data: ClassVar[bool] = True
    # For a posterior: whether a run that would reveal next to nothing may be replaced by another.
    seeks_information: ClassVar[bool] = False
    # For a robust estimate: whether the objective must have a threshold, as a regret does.
    needs_threshold: ClassVar[bool] = False

    @abstractmethod
    def choose(self, key: PRNGKeyArray, state: Any, /) -> Choice:
        """The `(x, theta)` to run next. In robust calibration, `x` is the environment `u`."""

    def variance_inflation(self, runs: int) -> float:
        """The factor on the surrogate's variance for the choice that follows this many runs."""
        return 1.0

    @property
    def turns(self) -> tuple["Rule", ...]:
        """The rules that choose successive runs."""
        return (self,)


class Alternate(Rule):
    """Let several rules take turns, one run each.

    >>> rules = jc.robust.rules
    >>> rules.Alternate(rules.LookAhead(), rules.PEI()).turns
    (LookAhead(), PEI())
    """

    rules: tuple[Rule, ...]

    def __init__(self, first: Any, *others: Any) -> None:
        self.rules = (first, *others)
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise TypeError(f"Alternate takes rules, such as LookAhead(); got {rule!r}.")

    def choose(self, key: PRNGKeyArray, state: Any) -> Choice:
        return self.rules[0].choose(key, state)

    @property
    def turns(self) -> tuple[Rule, ...]:
        return tuple(turn for rule in self.rules for turn in rule.turns)


def choose_batch(
    key: PRNGKeyArray,
    rule: Rule,
    surrogate: GlobalSurrogate,
    pending: Inputs,
    count: int,
    choose_one: Callable[[PRNGKeyArray, Rule, GlobalSurrogate], tuple],
) -> tuple[np.ndarray, ...]:
    """Choose `count` runs one after another, by the kriging believer.

    Each pending or chosen run is taken to return the surrogate's mean, which lowers the variance
    around it. `choose_one` gives a run's `x`, its `theta` and any figures; each comes back stacked.
    """
    chosen = []
    for subkey in islice(host_keys(key), count):
        if len(pending[0]):
            surrogate = surrogate.kriging_believer(*pending)
        turn = rule.turns[surrogate.training.size % len(rule.turns)]
        run = jax.device_get(choose_one(subkey, turn, surrogate))
        chosen.append(run)
        pending = run[0][None], run[1][None]
    return tuple(np.array(column) for column in zip(*chosen, strict=True))


def inputs_of(runs: Any, name: str, surrogate: Surrogate) -> Inputs:
    """The checked `(x, theta)` of the runs that a user gave as `pending=` or `failed=`."""
    controls, parameters = surrogate.domain.names, surrogate.parameters.names
    if runs is None:
        return np.zeros((0, len(controls))), np.zeros((0, len(parameters)))
    if isinstance(runs, Runs):
        runs = runs.arranged(controls, parameters)
        runs = runs.x, runs.theta
    x, theta = runs
    theta = floats(table(theta, f"{name}'s theta", parameters))
    x = floats(table(np.zeros((len(theta), 0)) if x is None else x, f"{name}'s x", controls))
    if len(x) != len(theta):
        raise ValueError(f"{name} has x of shape {x.shape} and theta of shape {theta.shape}.")
    return x, theta


def failure_table(x: np.ndarray, theta: np.ndarray, surrogate: Surrogate) -> TrainingSet:
    """Failed runs, padded like the finished ones so that a first failure recompiles nothing."""
    finished = surrogate.training
    size = max(len(finished.mask), capacity_for(len(x)))

    def padded(rows: np.ndarray, filler: Array) -> Array:
        return leaf(np.concatenate([rows, np.repeat(floats(filler)[:1], size - len(rows), axis=0)]))

    no_outputs, mask = leaf(np.zeros((size, 0))), leaf(np.arange(size) < len(x))
    return TrainingSet(padded(x, finished.x), padded(theta, finished.theta), no_outputs, mask)

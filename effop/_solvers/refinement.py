"""The one refinement loop: correct a solution against the data until it stops moving.

A correction comes from a factor or from an inner iteration. If the steps stop shrinking before the
error is small enough, they are rounding noise. They are then averaged, and after that the residuals
get extra digits, as far as the rule allows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from effop._linalg.scaling import epsilon
from effop._solvers.base import MAX_STEPS, NOISY_CHANGE, Tally, iterate, relative_changes
from effop._systems.equations import Ridge, State
from effop._xla.loops import Flag

_MAX_ROUNDS = 20  # for each four bytes of the float type
_DRAWS = 12
# X may have been rounded on its way here, which moves the weights up to a quarter as far as a step
# does. Beyond this change, extra digits would only reproduce that accident.
_EXTENDED_CHANGE = 0.2
_UNEVEN_NOISE = 1e4  # rounding errors, at the worst conditioning that a rough factor allows


class Rule(NamedTuple):
    """When to stop. The error after a step is at most `rate` times that step's relative change."""

    tolerance: Array | float
    rate: Array | float = 1.0
    calm: Array | float = np.inf  # no larger change counts as settled
    uneven: Flag = np.False_  # whether the steps are those of conjugate gradients
    averages: bool = False
    extends: bool = False
    max_steps: int = MAX_STEPS


class Step(NamedTuple):
    """A change of the solution, the size of the residual behind it, and what to carry forward."""

    change: State
    residual: Float[Array, " t"]
    memory: Any
    pending: Float[Array, ""] | None = None  # a relative change that the weights do not show


class Progress(NamedTuple):
    """`changes` are the last step's `relative_changes`, or their mean over the `draws`."""

    z: State
    memory: Any
    rounds: Int[Array, ""]
    draws: Int[Array, ""]
    extended: Bool[Array, ""]
    changes: Float[Array, " 2"]
    change: Float[Array, ""]
    residual: Float[Array, " t"]
    done: Bool[Array, ""]

    @staticmethod
    def start(first: Step, rounds: int, error: Array, done: Array | bool) -> "Progress":
        """After so many `rounds`, which have left this relative error."""
        counts, no = (jnp.int32(rounds), jnp.int32(0)), jnp.array(False)
        sizes = jnp.full(2, error), error, error * first.residual
        return Progress(first.change, first.memory, *counts, no, *sizes, no | done)


def refine(
    ridge: Ridge,
    correct: Callable[[Progress, Tally], tuple[Step, Tally]],
    start: Progress,
    rule: Rule,
    tally: Tally,
) -> tuple[Progress, Tally]:
    """Take the steps of `correct` until the rule is met, or rounding stops them."""
    dtype = ridge.system.dtype
    # Conjugate gradients fall unevenly, so only a short step of theirs can pass for noise.
    noise = min(_UNEVEN_NOISE * epsilon(start.change), NOISY_CHANGE)

    def advance(last: Progress, tally: Tally) -> tuple[Progress, Tally]:
        step, tally = correct(last, tally.spend())
        share = 1 / (1 + last.draws.astype(dtype)) if rule.averages else 1
        z = last.z.plus(step.change, times=share)
        changes = relative_changes(ridge, step.change.w, z.w)
        change = jnp.max(changes)
        change = change if step.pending is None else jnp.maximum(change, step.pending)

        rate, shrinking = rule.rate, (last.rounds < 2) | (change < last.change / 2)
        if rule.uneven is not np.False_:
            # The bound on their rate is pessimistic, and two steps measure it.
            measured = jnp.where(rule.uneven & (last.rounds > 1), change / last.change, jnp.inf)
            rate = jnp.minimum(rate, jnp.where(measured > 0, measured, jnp.inf))
            shrinking |= rule.uneven & (change > noise) | (measured < 1)
        settled = (last.rounds > 0) & (change * rate <= rule.tolerance) & (change <= rule.calm)
        limit = _MAX_ROUNDS * dtype.itemsize // 4 + jnp.where(last.extended, _DRAWS, 0)
        stalled = ~shrinking | (last.rounds >= limit)

        now = last._replace(
            z=z,
            memory=step.memory,
            rounds=last.rounds + 1,
            changes=changes,
            change=change,
            residual=step.residual * jnp.where(settled & (rate < 1), rate, 1),  # after this step
            done=settled | stalled,
        )
        if rule.averages:
            now = _averaged(last, now, stalled & (change > rule.calm), share, rule.extends)
        return now, tally

    return iterate(advance, lambda x: jnp.where(x.done, 0, 2), start, tally, rule.max_steps)


def _averaged(last: Progress, now: Progress, noisy: Array, share: Any, extends: bool) -> Progress:
    """Once the steps are `noisy`, go on for a fixed number of draws."""
    averaging = last.draws > 0
    draws = jnp.where(averaging | noisy, last.draws + 1, 0)
    changes = jnp.where(averaging, last.changes + share * (now.changes - last.changes), now.changes)
    again = extends & (draws >= _DRAWS) & ~last.extended & (changes[1] <= _EXTENDED_CHANGE)
    return now._replace(
        draws=jnp.where(again, 0, draws),
        extended=last.extended | again,
        changes=changes,
        change=jnp.where(again, jnp.inf, now.change),
        done=jnp.where(draws > 0, draws >= _DRAWS, now.done) & ~again,
    )

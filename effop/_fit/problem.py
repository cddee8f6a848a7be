"""The one problem type: a regression, posed as the equations of `_systems/equations.py`."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from effop._base.guard import guarded
from effop._fit.losses import SQUARED, Loss, Squared
from effop._fit.penalties import Penalties, Penalty
from effop._linalg.scaling import all_finite, column_norms, divide
from effop._systems.base import System, usable_rows
from effop._systems.centring import column_statistics
from effop._systems.equations import Ridge, State, couple


class Problem(eqx.Module):
    """Everything that a solution depends on, in differentiable form.

    The system is differentiated in its data only, and `weights` carries their derivative. It has
    the m rows of y, and then any of a Tikhonov matrix. `source` is subtracted from the right-hand
    side b. `penalty_scale` is one in value: its derivative scales all the penalties together.
    """

    system: System
    y: Float[Array, "m t"]
    level: Float[Array, " t"]  # taken from y, so that its digits go to its spread
    weights: Float[Array, " n"] | None
    penalties: Penalties
    penalty: Penalty
    loss: Loss = SQUARED
    penalty_scale: Float[Array, ""] | float = 1.0
    source: Float[Array, "d t"] | None = None
    hidden_rhs_ratio: Float[Array, ""] | None = None
    usable: Bool[Array, " m"] | None = None
    offset: Float[Array, "n t"] | None = None  # which Newton's method adds to η

    @staticmethod
    def pose(
        system: System,
        y: Float[Array, "m t"],
        weights: Float[Array, " m"] | None,
        penalties: Penalties,
        rhs: Float[Array, "d t"] | None = None,
        *,
        loss: Loss = SQUARED,
        decoupled: bool = False,
    ) -> "Problem":
        """`rhs` adds to b, and is all of it for a system without rows."""
        if weights is not None:
            weights = jnp.pad(weights, (0, system.n - len(y)), constant_values=1)
        scale: Array | float = 1.0
        one_penalty = penalties.lam.ndim == 0 and penalties.lam_hidden is None
        if system.wide and one_penalty and rhs is None and not decoupled:
            # On wide data the derivative in a small λ is accurate only as one in the weights.
            lam, fixed = penalties.lam, lax.stop_gradient(penalties.lam)
            movable = (fixed > 0) & jnp.isfinite(fixed)
            scale = jnp.where(movable, lam, 1) / jnp.where(movable, fixed, 1)
            penalties = penalties._replace(lam=jnp.where(movable, fixed, lam))
        source = None if rhs is None else -rhs
        penalty = penalties.resolve(system.norms)
        problem = Problem(system, y, _no_level(y), weights, penalties, penalty, loss, scale, source)
        problem = problem.with_targets(y)
        return _decoupled(problem) if decoupled else problem

    def with_targets(self, y: Float[Array, "m t"], centred: bool = False) -> "Problem":
        """The same problem for other targets. `centred` ones are finite, and near zero already."""
        if centred:
            return dataclasses.replace(self, y=y, level=_no_level(y), usable=None)
        values, weights = lax.stop_gradient((y, self.weights))
        weights = None if weights is None else weights[: len(y)]
        level = jnp.where(self.system.total_weight > 0, _level(values, weights, self.loss), 0)
        return dataclasses.replace(self, y=y, level=level, usable=usable_rows(values, weights))

    def with_offset(self, offset: Float[Array, "m t"]) -> "Problem":
        weights = None if self.weights is None else self.weights[: len(offset)]
        if (usable := usable_rows(*lax.stop_gradient((offset, weights)))) is not None:
            offset = jnp.where(usable[:, None], offset, 0)
        spare = (0, self.system.n - len(offset)), (0, 0)
        return dataclasses.replace(self, offset=jnp.pad(offset, spare))

    def with_penalty(self, lam: Float[Array, ""]) -> "Problem":
        """The same problem with one penalty on every feature."""
        penalty = Penalty.of(jnp.broadcast_to(lam, self.system.d))
        return dataclasses.replace(self, penalties=Penalties(lam), penalty=penalty)

    @property
    def targets(self) -> Float[Array, "n t"]:
        """y less its level, and zero on the other rows. Many targets are best taken by parts."""
        targets = self.y - self.level[None]
        if self.usable is not None:
            targets = jnp.where(self.usable[:, None], targets, 0)
        return jnp.pad(targets, ((0, self.system.n - len(targets)), (0, 0)))

    @property
    def ridge(self) -> Ridge:
        """The left-hand side, which is all that a solver prepares for."""
        return Ridge(self.system, self.penalty.value, self.penalties.visible, self.penalties.ladder)

    @property
    def rhs(self) -> State:
        """The right-hand side, under squared loss."""
        zero = jnp.zeros((self.system.d, self.y.shape[1]), self.y.dtype)
        source = zero if self.source is None else self.source
        return State(self.targets, source, jnp.zeros(zero.shape[1], zero.dtype))

    @property
    def b(self) -> Float[Array, "d t"]:
        """`XᵀS(y − ȳ) − source`, the right-hand side of the normal equations."""
        errors = self.centred(self.targets)
        b = self.system.apply_transposed(
            errors if self.weights is None else self.weights[:, None] * errors
        )
        return b if self.source is None else b - self.source

    @property
    def row_weights(self) -> Float[Array, " n"]:
        return jnp.ones(self.system.n, self.system.dtype) if self.weights is None else self.weights

    def mean(self, x: Float[Array, "n t"]) -> Float[Array, " t"]:
        return self.system.mean(x, self.weights)

    def centred(self, x: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return x - self.system.ones[:, None] * self.mean(x)[None]

    def equations(self, z: State) -> State:
        """Zero at the solution."""
        return self.balance(z, couple(self.system, z))

    def balance(self, z: State, coupled: State) -> State:
        """`equations`, given the products with the data."""
        eta, pull, total = coupled
        score = self.loss.score(self.targets, eta)
        if self.weights is not None:
            score *= self.weights[:, None]
        if self.source is not None:
            pull -= self.source
        alpha, beta = self.penalty.alpha[:, None], self.penalty.beta[:, None]
        return State(self.penalty_scale * z.r - score, alpha * pull - beta * z.w, total)


def _no_level(y: Float[Array, "m t"]) -> Float[Array, " t"]:
    return jnp.zeros(y.shape[1], y.dtype)


def _level(y: Float[Array, "m t"], weights: Array | None, loss: Loss) -> Float[Array, " t"]:
    if isinstance(loss, Squared):
        return column_statistics(y, weights, True, y.dtype).centre
    if not loss.of_residual or len(y) == 0:
        return _no_level(y)
    # One wild outlier would drag a mean away, and the other rows' digits with it.
    return jnp.nanmedian(y if weights is None else jnp.where(weights[:, None] > 0, y, jnp.nan), 0)


def _decoupled(problem: Problem) -> Problem:
    """The same problem with `b_Q = 0`."""

    def split(problem: Problem) -> tuple[Array, Array]:
        b = problem.b
        return (1 - problem.penalties.visibility(len(b)))[:, None] * b, b

    frozen = lax.stop_gradient(problem)
    valid = (frozen.system.status() == 0) & (frozen.penalties.status(frozen.system.d) == 0)
    hidden, b = guarded(valid & all_finite(frozen.targets), split, problem)
    source = hidden if problem.source is None else problem.source + hidden
    return dataclasses.replace(problem, source=source, hidden_rhs_ratio=rhs_ratio(hidden, b))


def rhs_ratio(hidden: Float[Array, "d t"], b: Float[Array, "d t"]) -> Float[Array, ""]:
    """‖b_Q‖ / ‖b‖, which decoupled mode takes to be zero."""
    return divide(*(column_norms(lax.stop_gradient(x).ravel()) for x in (hidden, b)))

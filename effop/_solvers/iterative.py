"""What the iterative methods share: their options, and their corrections to `refine`; and `CG`."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from effop._base.status import Status
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import (
    ACCEPTED_CHANGE,
    MAX_STEPS,
    Method,
    Report,
    Tally,
    check_limits,
    dither_at,
    tolerance,
)
from effop._solvers.krylov import Goal, Inverse
from effop._solvers.lowrank import Splitting
from effop._solvers.refinement import Progress, Rule, Step, refine
from effop._systems.base import System
from effop._systems.equations import Normal, Ridge, State

_WEAK_MODE = 4.0  # relative to the diagonal: a step removes such modes more cheaply than a block


class Iterative(Method):
    """A method that needs only products with X and Xᵀ. `init` returns `(inverse, tally)`."""

    tol: float | None = eqx.field(static=True, default=None, kw_only=True)
    max_steps: int = eqx.field(static=True, default=MAX_STEPS, kw_only=True)

    def __check_init__(self) -> None:
        check_limits(self.tol, self.max_steps)

    @abc.abstractmethod
    def init(self, ridge: Ridge) -> tuple[Any, Tally]:
        """Something with `Inverse.correct`, and what it cost."""

    def goal(self, A: Normal) -> Goal:
        """The accuracy asked of a solve from scratch."""
        return Goal(tolerance(self.tol, A.units), self.max_steps, A.units)

    def solve(self, prepared: Any, ridge: Ridge, rhs: State) -> tuple[State, Report]:
        """Correct until a fresh residual asks for no change, or only for rounding noise."""
        inverse, tally = prepared
        system, A = ridge.system, Normal.of(ridge)
        goal, scale, units = self.goal(A), ridge.scale[:, None], A.units[:, None]

        def correct(last: Progress, tally: Tally) -> tuple[Step, Tally]:
            (r, w, c), energy, dither = last.z, last.memory, dither_at(last.rounds, system.dtype)
            s = units * ridge.gradient(r * dither, w * dither, rhs.w * dither) / dither
            cap = _residual_cap(system, r, energy)
            aim = goal._replace(known=scale * w, energy=energy, cap=cap)
            found, tally = inverse.correct(A, s, aim, tally)
            # r is updated, since on wide data `f − Xw` cancels to nothing.
            dw = units * found.x
            step = State(-system.weigh(system.apply(dw)), dw, jnp.zeros_like(c))
            step = _balanced(system, step, rhs.c - system.total(r))
            energy = jnp.hypot(energy, found.energy)
            return Step(step, largest(s), energy, largest(found.energy / cap)), tally

        zeros = jnp.zeros_like(rhs.c)
        first = Step(at_zero(system, rhs), zeros, zeros)
        start = Progress.start(first, 0, jnp.zeros((), system.dtype), False)
        end, tally = refine(ridge, correct, start, Rule(goal.tol, max_steps=self.max_steps), tally)
        moved = jnp.max(end.changes)
        lost = Status.ILL_CONDITIONED_GRAM if system.squared else Status.ILL_CONDITIONED
        status = tally.require(moved <= max(goal.tol, ACCEPTED_CHANGE), lost).status
        left = jnp.maximum(largest(end.residual), jnp.where(end.change > goal.tol, moved, 0))
        return end.z, Report(status, left, tally.steps)


def at_zero(system: System, rhs: State) -> State:
    """The residuals and the intercept that go with weights of zero."""
    return _balanced(system, rhs.zeros()._replace(r=system.weigh(rhs.r)), rhs.c)


def _balanced(system: System, z: State, total: Float[Array, " t"]) -> State:
    """Move the intercept so that the residuals sum to `total`."""
    dc = divide(system.total(z.r) - total, system.total_weight)
    return State(z.r - system.weigh(system.ones[:, None] * dc[None]), z.w, z.c + dc)


def _residual_cap(system: System, r: Float[Array, "n t"], energy: Array) -> Float[Array, " t"]:
    """On wide data r is far smaller than the fit, and derivatives need its own digits."""
    if not system.wide:
        return jnp.full_like(energy, jnp.inf)
    size = 10 * column_norms(divide(r, system.row_scale)) + epsilon(r) ** 0.5 * energy
    return jnp.where(energy > 0, size, jnp.inf)


class CG(Iterative):
    """Conjugate gradients, for sparse X and for when no square matrix fits in memory.

    It needs only products with X and Xᵀ. The preconditioner is the diagonal plus up to 512 of
    the strongest modes. A singular problem fails, since the least-norm solution would be lost.

    Args:
        tol: the relative error to stop at, in the fit and in the weights; by default 1e-4 in
            float32 and 1e-9 in float64. Rounding may stop it sooner, with two digits at least.
        max_steps: the limit on `iterations`. One iteration is a product with X and one with Xᵀ,
            on any number of columns, and those that build the preconditioner count.

    >>> import effop
    >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
    >>> sol = effop.solve_effective(X, y, lam=2.0, method=effop.CG())
    >>> round(float(sol.coef[0]), 3), round(float(sol.intercept), 3)
    (1.0, 2.0)
    """

    def init(self, ridge: Ridge) -> tuple[Inverse, Tally]:
        return conjugate_inverse(Normal.of(ridge), self.max_steps)

    def precondition(self, prepared: Any, ridge: Ridge, gradient: Array) -> tuple[Array, Array]:
        (inverse, tally), units = prepared, ridge.units[:, None]
        return units * inverse.splitting.solve(units * gradient)[0], tally.status


def conjugate_inverse(A: Normal, max_steps: int) -> tuple[Inverse, Tally]:
    """A⁻¹ by preconditioned conjugate gradients."""
    return Inverse.of(A, Splitting.adaptive(A, _WEAK_MODE), max_steps)

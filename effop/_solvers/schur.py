"""Elimination from products: an iterative inverse in Q, then a solve or sweeps in P."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from effop._base.status import Status
from effop._linalg.gram import triangle
from effop._linalg.roots import inverse_norm, invert_triangle, solve_with_root
from effop._linalg.scaling import largest
from effop._solvers.base import Tally, iterate, tolerance
from effop._solvers.iterative import Iterative, conjugate_inverse
from effop._solvers.krylov import (
    Correction,
    Goal,
    Inverse,
    Vectors,
    descend,
    has_negligible_penalty,
)
from effop._systems.equations import Normal, Ridge, is_visible
from effop._xla.contract import dot, inner

_MEMORY = 32


class Schur(eqx.Module):
    """`A⁻¹ = A_QQ⁻¹ + Ω A_eff⁻¹ Ωᵀ`, with `A_eff = root.T @ root` solved directly."""

    hidden: Inverse
    visible: Int[Array, " p"]
    wave: Float[Array, "d p"]
    root: Float[Array, "p p"]

    @staticmethod
    def of(
        A: Normal, visible: Int[Array, " p"], hidden: Inverse, goal: Goal, tally: Tally
    ) -> tuple["Schur", Tally]:
        """Find Ω, given the inverse of `hidden_block(A, visible)`."""
        block, axes = hidden_block(A, visible), visible_axes(A, visible)
        # The error in Ω must be small beside A_eff, of which only the penalty is known yet.
        tol = min(goal.tol, tolerance(None, axes))
        least = jnp.min(jnp.where(A.active, A.penalty, 1)[visible])
        accuracy = jnp.clip(jnp.sqrt(least) / 100, tol / 100, tol)
        goal = goal._replace(tol=tol, energy=1.0, cap=jnp.full(len(visible), accuracy / tol))

        def refine(state: tuple[Array, ...], tally: Tally) -> tuple[tuple[Array, ...], Tally]:
            wave, change, _ = state
            coupling = block.masked(A(wave))
            found, tally = hidden.correct(block, coupling, goal._replace(known=wave), tally.spend())
            moved = largest(found.energy)
            # Once the change stops falling, it is rounding noise.
            return (
                wave - found.x,
                moved,
                jnp.where(moved < change / 2, moved / accuracy, 0),
            ), tally

        start = axes, *jnp.full(2, jnp.inf, axes.dtype)
        (wave, _, _), tally = iterate(refine, lambda state: state[2], start, tally, goal.max_steps)
        root, tally = projected_root(A, wave), tally.spend()

        noise = accuracy * len(visible) ** 0.5 + A.resolution**0.5 * jnp.linalg.norm(wave)
        error = noise * jnp.sqrt(inverse_norm(invert_triangle(root)))
        definite = error < jnp.where(has_negligible_penalty(A), 0.5, jnp.inf)
        return Schur(hidden, visible, wave, root), tally.require(definite, Status.SINGULAR)

    def correct(self, A: Normal, s: Vectors, goal: Goal, tally: Tally) -> tuple[Correction, Tally]:
        """`A⁻¹s`: solve in P, then substitute back."""
        v, tally = self.solve_visible(inner(self.wave, s), goal, tally)
        x, energy = dot(self.wave, v), jnp.linalg.norm(dot(self.root, v), axis=0)
        goal = goal._replace(known=goal.known + x, energy=jnp.hypot(goal.energy, energy))
        block = hidden_block(A, self.visible)
        rest, tally = self.hidden.correct(block, block.masked(s), goal, tally)
        return Correction(x + rest.x, jnp.hypot(energy, rest.energy), rest.gain), tally

    def solve_visible(
        self, b: Float[Array, "p t"], goal: Goal, tally: Tally
    ) -> tuple[Array, Tally]:
        """`A_eff⁻¹b`."""
        return solve_with_root(self.root, b)[0], tally


def hidden_block(A: Normal, visible: Int[Array, " p"] | None) -> Normal:
    """A_QQ. With no partition it is all of A, as `eliminate` and the kernels pose it."""
    return A if visible is None else A.without(is_visible(visible, A.system.d))


def visible_axes(A: Normal, visible: Int[Array, " p"]) -> Float[Array, "d p"]:
    """A unit vector for each visible feature, or zero if it takes no part."""
    work = f"Carrying {len(visible)} visible features through a series or a sweep"
    A.system.require_room(2, len(visible), work, "Use method=CG(), which keeps no column for each.")
    return A.masked(jax.nn.one_hot(visible, A.system.d, dtype=A.units.dtype, axis=0))


def projected_root(A: Normal, basis: Float[Array, "d p"]) -> Float[Array, "p p"]:
    """Triangular R with `RᵀR = basisᵀ A basis`. Zero columns get a one on the diagonal."""
    system = A.system
    idle = jnp.diag(jnp.all(basis == 0, axis=0).astype(basis.dtype))
    if system.squared:
        return lax.linalg.cholesky(inner(basis, A(basis)) + idle).T
    rows = system.row_scale * system.apply(A.units[:, None] * basis)
    return triangle(rows, jnp.sqrt(A.penalty)[:, None] * basis, idle)


class FixedPoint(Iterative):
    """Sweep `w_P ← A_PP⁻¹(b_P − A_PQ w_Q(w_P))` until the visible weights are self-consistent.

    `w_Q(w_P)` is linear, so conjugate gradients find it once, from products with X and Xᵀ, and
    each sweep is then p×p work. Without visible indices, as in `eliminate` and the kernels, only
    that hidden solve is left. A singular problem fails, and a `mask` is refused.

    Args:
        accelerate: combine the sweeps as conjugate gradients in the `A_PP` inner product, which
            takes about p of them. The plain iteration always converges, but can take millions.
        tol: as for `CG`.
        max_steps: the limit on `iterations`: the sweeps, plus what `CG` would count.

    >>> import effop
    >>> X, y = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]], [2.0, 1.0, 3.0, 0.0]
    >>> sol = effop.solve_effective(X, y, [0], lam=0.0, lam_hidden=1.0, method=effop.FixedPoint())
    >>> [round(float(w), 3) for w in sol.coef]
    [2.0, 0.5]
    """

    accelerate: bool = eqx.field(static=True, default=True, kw_only=True, converter=bool)

    needs_blocks: ClassVar[bool] = True

    def init(self, ridge: Ridge) -> tuple[Any, Tally]:
        A, visible = Normal.of(ridge), ridge.visible
        hidden, tally = conjugate_inverse(hidden_block(A, visible), self.max_steps)
        if visible is None or len(visible) == 0:
            return hidden, tally
        schur, tally = Schur.of(A, visible, hidden, self.goal(A), tally)
        bare = projected_root(A, visible_axes(A, visible))
        floor = 1 / jnp.sum(dot(bare, invert_triangle(schur.root)) ** 2)
        sweeps = _Sweeps(hidden, visible, schur.wave, schur.root, bare, floor, self.accelerate)
        return sweeps, tally.spend()


class _Sweeps(Schur):
    """A sweep is a Richardson step on A_eff, preconditioned by `A_PP = bare.T @ bare`."""

    bare: Float[Array, "p p"]
    floor: Float[Array, ""]
    accelerate: bool = eqx.field(static=True)

    def solve_visible(
        self, b: Float[Array, "p t"], goal: Goal, tally: Tally
    ) -> tuple[Array, Tally]:
        known = jnp.asarray(goal.known)[self.visible]
        goal = goal._replace(units=goal.units[self.visible], known=known)
        found, tally = descend(
            lambda v: inner(self.root, dot(self.root, v)),
            partial(solve_with_root, self.bare),
            self.floor,
            None if self.accelerate else jnp.ones_like(self.floor),
            b,
            goal,
            tally,
            memory=min(len(b) - 1, _MEMORY),
        )
        return found.x, tally

"""The p×p problem that an elimination leaves, kept in square-root form for accuracy."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._fit.penalties import Penalties
from effop._fit.problem import Problem
from effop._fit.solution import Solution
from effop._fit.squared import fit
from effop._linalg.gram import tall_qr
from effop._linalg.rank import NullSpace, Rank, decide_rank, in_units
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import NOISY_CHANGE, Solver
from effop._solvers.direct import Direct
from effop._systems.base import System
from effop._systems.dense import Dense
from effop._xla.contract import dot, inner
from effop._xla.loops import when


class ReducedTargets(eqx.Module):
    """Targets in the reduced rows' basis, with the norms that rounding errors scale by.

    `outside` is what no visible weights can fit, and `errors` what the hidden ones alone leave.
    """

    values: Float[Array, "p t"]
    outside: Float[Array, " t"]
    errors: Float[Array, " t"]
    rows: int = eqx.field(static=True)

    @staticmethod
    def none(rhs: Float[Array, "p t"]) -> "ReducedTargets":
        """For a right-hand side that no least-squares problem has, and so is given whole."""
        zeros = jnp.zeros(rhs.shape[1], rhs.dtype)
        return ReducedTargets(jnp.zeros_like(rhs), zeros, zeros, 1)


class ReducedRows(eqx.Module):
    """Residuals as `basis @ root`, less any direction that is only rounding noise.

    That noise is relative to `norms`, the size of the columns before they were regressed out.
    A direction that needs penalised hidden weights is not null, however small its residual. If
    rounding hid it, it is a column of `lost`, scaled so that those weights' penalty is one.
    """

    basis: Float[Array, "m p"]
    root: Float[Array, "p p"]
    norms: Float[Array, " p"]
    rank: Int[Array, ""]
    identified: Bool[Array, " p"]
    lost: Float[Array, "p p"]

    @staticmethod
    def of(
        residuals: Float[Array, "m p"],
        wave: Float[Array, "d p"],
        system: System,
        visible: Int[Array, " p"],
        penalty: Float[Array, " d"],
    ) -> "ReducedRows":
        """`residuals` are those of the combinations `wave` of the system's columns."""
        norms, noise = (column_norms(x[:, None] * wave) for x in (system.norms, system.noise))
        norms = jnp.where(system.norms[visible] > 0, norms, 0)
        units = divide(1, norms)
        Q, R = tall_qr(residuals * units[None])
        left, values, right = jnp.linalg.svd(jnp.nan_to_num(R))
        directions = units[:, None] * right.T
        weights = dot(wave, directions)
        penalised_share = largest(jnp.where(penalty > 0, system.norms, 0)[:, None] * weights)

        def is_lost(rank: Rank) -> Bool[Array, " p"]:
            return rank.null & (penalised_share > jnp.sqrt(rank.blur))

        # The rounding of the data is no reason to ignore a penalty.
        noise *= units
        too_coarse = jnp.any(is_lost(decide_rank(values, right, len(residuals), noise)))
        rank = decide_rank(values, right, len(residuals), jnp.where(too_coarse, 0, noise))
        costs = jnp.where(is_lost(rank), column_norms(jnp.sqrt(penalty)[:, None] * weights), 0)
        return ReducedRows(
            basis=dot(Q, jnp.where(rank.null[None], 0, left)),
            root=jnp.where(rank.null, 0, values)[:, None] * right * norms[None],
            norms=norms,
            rank=jnp.sum(~rank.null, dtype=jnp.int32),
            identified=NullSpace.of(rank, right).outside,
            lost=directions * divide(1, costs)[None],
        )

    def resolves(self, lam: Float[Array, " p"]) -> Bool[Array, " p"]:
        """Whether this visible penalty outweighs each hidden one that rounding lost."""
        pull = jnp.where(self.lost == 0, 0, jnp.sqrt(lam)[:, None] * self.lost)
        return (largest(self.lost) == 0) | (jnp.sum(pull**2, axis=0) * NOISY_CHANGE > 1)

    def project(self, residuals: Float[Array, "m t"], rows: int) -> ReducedTargets:
        """Reduce stacked residuals, of which the first `rows` are errors on the data."""
        values = inner(self.basis, residuals)
        outside = column_norms(residuals - dot(self.basis, values))
        return ReducedTargets(values, outside, column_norms(residuals[:rows]), max(rows, 1))


class _Reduced(Dense):
    """The root gives the values. `change` is zero, and gives them the derivatives of A_eff."""

    change: Float[Array, "p p"]

    exact: ClassVar[bool] = False

    def matrix_term(self, w: Float[Array, "p t"]) -> Float[Array, "p t"]:
        return dot(self.change, w)


def solve_reduced(
    rows: ReducedRows,
    targets: ReducedTargets,
    matrix: Float[Array, "p p"],
    rhs: Float[Array, "p t"],
    penalties: Penalties,
) -> tuple[Solution, Solver]:
    """The visible weights. `matrix` is A_eff, for its derivatives; `rhs` adds to the targets'."""
    rows, targets = lax.stop_gradient((rows, targets))
    zero, change = jnp.zeros_like(rows.norms), matrix - lax.stop_gradient(matrix)
    system = _Reduced(rows.root, None, None, zero, zero, rows.norms, False, change)
    return fit(Problem.pose(system, targets.values, None, penalties, rhs), Direct())


def whole_null_space(
    solver: Solver, wave: Float[Array, "d p"], norms: Float[Array, " d"]
) -> Float[Array, "d p"]:
    """The reduced problem's null space among all d weights, whose columns have these norms.

    A dependency may span visible and hidden columns, so least norm in P alone is not enough.
    """
    if wave.size == 0:
        return wave

    def lift() -> Array:
        null = solver.factor.null
        vectors = norms[:, None] * dot(wave, solver.ridge.units[:, None] * null.basis)
        return in_units(vectors, divide(1, norms), null.noise)

    return when(solver.singular, lift, jnp.zeros_like(wave))


def rounding_shift(
    rows: ReducedRows,
    targets: ReducedTargets,
    solver: Solver,
    coef: Float[Array, "p t"],
    wave: Float[Array, "d p"],
) -> Float[Array, " t"]:
    """How far the rounding in the reduced rows may have moved the weights.

    Refinement cannot see it, since it no longer has X. It grows with the errors of the fit.
    """
    W = solver.factor.root.matrix
    directions = (
        rows.root * divide(1, column_norms((rows.root * divide(1, rows.norms)[None]).T))[:, None]
    )
    response = column_norms(dot(wave, dot(W, inner(W, directions.T))).ravel())
    left = jnp.hypot(targets.outside, column_norms(targets.values - dot(rows.root, coef)))
    return response * jnp.minimum(left, targets.errors) * epsilon(W) / targets.rows**0.5

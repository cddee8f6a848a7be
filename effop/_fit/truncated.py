"""A series of fixed order solves no equation, so it gets the derivatives of what it computed."""

from functools import partial
from typing import cast

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from effop._base.status import Status, require
from effop._fit.implicit import implicit
from effop._fit.problem import Problem
from effop._linalg.scaling import divide
from effop._solvers.base import Solver
from effop._solvers.series import Neumann
from effop._systems.base import System
from effop._systems.equations import State
from effop._systems.gram import Gram
from effop._xla.contract import dot
from effop._xla.derivatives import with_derivatives_of


class _Recentred(System):
    """A system less `drift`, which is zero in value and has the derivatives of the means."""

    rows: System
    weights: Float[Array, " n"]
    drift: Float[Array, " d"]

    centre = property(lambda self: self.rows.centre)  # type: ignore[assignment]
    tail = property(lambda self: self.rows.tail + self.drift)  # type: ignore[assignment]
    norms = property(lambda self: self.rows.norms)  # type: ignore[assignment]
    ones = property(lambda self: self.rows.ones)  # type: ignore[assignment]
    squared = property(lambda self: self.rows.squared)  # type: ignore[assignment]
    sparse = property(lambda self: self.rows.sparse)  # type: ignore[assignment]
    entries = property(lambda self: self.rows.entries)

    @property
    def row_scale(self) -> Float[Array, "n 1"]:
        counted = self.weights > 0
        return jnp.where(counted, jnp.sqrt(jnp.where(counted, self.weights, 1)), 0)[:, None]

    def weigh(self, x: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return self.weights[:, None] * x

    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        return self.rows.predict(w, -dot(self.drift, w))

    def apply_transposed(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        return self.rows.apply_transposed(r) - self.drift[:, None] * self.total(r)[None]

    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        return self.rows.columns(indices) - self.ones[:, None] * self.drift[indices][None]

    def matrix_term(self, w: Float[Array, "d t"]) -> Float[Array, "d t"]:
        return self.rows.matrix_term(w)


def differentiable(problem: Problem, solver: Solver, z: State) -> State:
    """`z`, found without derivatives, with those of the equations or of a truncated series."""
    if not solver.method.truncated:
        return implicit(problem, solver, z)
    series = partial(_series, cast(Neumann, solver.method))
    return with_derivatives_of(series, z, problem, solver.ridge.units, solver.ridge.visible)


def truncated_root(matrix: Float[Array, "p p"], m: int) -> tuple[Float[Array, "m p"], Array]:
    """m rows whose Gram matrix is a truncated A_eff, and whether it has any."""
    gram = Gram(matrix)
    root = gram.gram_root(divide(1, gram.norms)) * gram.norms[None] if matrix.size else matrix
    status = require(jnp.isfinite(root), Status.INDEFINITE_SERIES)
    return jnp.pad(root, ((0, m - len(root)), (0, 0))), status


def _series(method: Neumann, problem: Problem, units: Array, visible: Array | None) -> State:
    rows, penalty, weights = problem.system, problem.penalty, problem.row_weights
    mean, total = rows.mean_offset(weights), jnp.sum(rows.counted(weights))
    system = _Recentred(rows, weights, mean - lax.stop_gradient(mean))

    lam = divide(problem.penalty_scale * penalty.beta, penalty.alpha) * units * units
    diagonal = rows.diagonal(weights, units) - total * (system.drift * units) ** 2
    z = method.polynomial(system, units, diagonal, lam, visible, problem.rhs)
    return z._replace(c=z.c - dot(system.drift, z.w))

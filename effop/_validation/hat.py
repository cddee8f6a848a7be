"""What the losses and inference read from a fit, in the form that suits its factor.

A d×d factor whitens the rows (`whitening.py`). An n×n one holds `I − H` itself, and gets its
derivatives from the fits of unit targets (`envelope.py`). Callers need not know which they have.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from effop._fit.problem import Problem
from effop._fit.squared import fit
from effop._linalg.scaling import column_norms, divide, epsilon, sum_of_logs
from effop._solvers.base import Solver
from effop._solvers.direct import Direct
from effop._solvers.dual import Dual
from effop._systems.equations import State
from effop._validation.envelope import as_kernel_log_det, as_unit_minima
from effop._validation.scoring import Fitted
from effop._validation.whitening import leverages, log_det, reach, whiten
from effop._xla.contract import dot
from effop._xla.derivatives import with_derivatives_of

Rows = Float[Array, " n"]


class Hat(abc.ABC):
    """The hat matrix H of a fit. Methods are differentiable in `problem`, the fit's own."""

    subtracts: ClassVar[bool]
    """Whether the residuals and `1 − h` are differences, which cancel at a high leverage h."""

    def __init__(self, fitted: Fitted):
        self.fitted, self.solver, self.system = fitted, fitted.solver, fitted.problem.system

    @staticmethod
    def of(fitted: Fitted) -> "Hat":
        return (_Wide if isinstance(fitted.solver.factor, Dual) else _Tall)(fitted)

    @abc.abstractmethod
    def complement(self) -> tuple[Rows, Array, Callable[[Problem, Rows], Rows]]:
        """`1 − h`, a bound on its error, and a function that gives a better value its derivatives.

        They are those of `1 − h` times `row_factor`, which would only cancel in a held-out error.
        """

    def row_factor(self, problem: Problem) -> Rows | float:
        """One in value."""
        return 1.0

    def residuals(self, problem: Problem, z: State) -> Float[Array, "n t"]:
        """`y − Xw − c` times `row_factor`, for the differentiable solution z."""
        return problem.targets - problem.system.predict(z.w, z.c)

    def misfit_noise(self) -> Float[Array, " t"] | float:
        """The rounding error in the root of the least objective."""
        return 0.0

    def trace(self) -> Float[Array, ""] | None:
        """That of H, if it comes with no product with X."""
        return None

    @abc.abstractmethod
    def log_volume(self, problem: Problem) -> Float[Array, ""]:
        """log det(S⁻¹ + X Λ⁻¹ Xᵀ), less the infinite logs that flat priors add."""

    @abc.abstractmethod
    def reach(self, problem: Problem, X: Float[Array, "k d"], own: slice) -> Float[Array, " k"]:
        """`xᵀA⁻¹x` for the `own` rows, X, of a problem without an intercept."""


class _Tall(Hat):
    subtracts = True

    def complement(self) -> tuple[Rows, Array, Callable[[Problem, Rows], Rows]]:
        W, _, error = whiten(self.solver)
        rows = self.system.apply(W)
        value = 1 - leverages(self.fitted.problem, W, rows)
        return value, error, lambda problem, _: 1 - leverages(problem, W, rows)

    def misfit_noise(self) -> Float[Array, " t"]:
        size = column_norms(self.system.row_scale * self.fitted.problem.targets)
        size += column_norms(self.system.norms[:, None] * self.fitted.z.w)
        return epsilon(size) * size

    def trace(self) -> Float[Array, ""]:
        """The rank, less what the penalties take."""
        ridge, factor = self.solver.ridge, self.solver.factor
        rank = jnp.sum(ridge.active) - factor.nullity + jnp.sum(self.system.total_weight > 0)
        shrunk = jnp.sum(factor.root.matrix * ridge.penalise(factor.root.matrix))
        return rank.astype(shrunk.dtype) - shrunk

    def log_volume(self, problem: Problem) -> Float[Array, ""]:
        weights = 0 if problem.weights is None else sum_of_logs(problem.weights)
        return log_det(problem, whiten(self.solver)) - weights

    def reach(self, problem: Problem, X: Float[Array, "k d"], own: slice) -> Float[Array, " k"]:
        def from_every_row(problem: Problem, W: Array) -> Array:
            return reach(problem, W, lax.stop_gradient(problem.system).apply(W))[own]

        W = whiten(self.solver).root
        return with_derivatives_of(from_every_row, jnp.sum(dot(X, W) ** 2, axis=1), problem, W)


class _Wide(Hat):
    subtracts = False

    def complement(self) -> tuple[Rows, Array, Callable[[Problem, Rows], Rows]]:
        root, explained, error = self.solver.factor.kernel_inverse(self.system)

        def moving(problem: Problem, value: Rows) -> Rows:
            weights = self.system.row_scale[:, 0] ** 2
            minima = as_unit_minima(value * weights, problem, self.solver)
            return jnp.where(self.fitted.live, divide(minima, weights), 1)

        return jnp.sum(root**2, axis=1) - jnp.sum(explained**2, axis=1), error, moving

    def row_factor(self, problem: Problem) -> Rows | float:
        weights = problem.weights
        if weights is None:
            return 1.0
        return jnp.where(weights > 0, divide(weights, lax.stop_gradient(weights)), 1)

    def residuals(self, problem: Problem, z: State) -> Float[Array, "n t"]:
        live = self.fitted.live[:, None]
        return jnp.where(live, self.system.unweigh(z.r), super().residuals(problem, z))

    def log_volume(self, problem: Problem) -> Float[Array, ""]:
        solver = self.solver
        volume = as_kernel_log_det(solver.factor.log_det(solver.ridge), problem, solver)
        return volume - free_rows(solver) * jnp.log(problem.penalty_scale)

    def reach(self, problem: Problem, X: Float[Array, "k d"], own: slice) -> Float[Array, " k"]:
        zeros = jnp.zeros((len(problem.y), len(X)), X.dtype)
        pulled = dataclasses.replace(problem.with_targets(zeros, centred=True), source=-X.T)
        return jnp.sum(X.T * fit(pulled, Direct())[0].coef, axis=0) / problem.penalty_scale


def free_rows(solver: Solver) -> Float[Array, ""]:
    """The rows that count, less the coefficients that have flat priors."""
    ridge, system = solver.ridge, solver.ridge.system
    flat = jnp.append(ridge.active & (ridge.penalty == 0), system.total_weight > 0)
    return (jnp.sum(system.row_scale > 0) - jnp.sum(flat)).astype(system.dtype)

"""Solve a problem of squared loss, check the outcome, and read the model off."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from effop._base.guard import guarded
from effop._base.status import Status, first_failure, require
from effop._fit.problem import Problem
from effop._fit.solution import Solution
from effop._fit.truncated import differentiable
from effop._linalg.scaling import all_finite, column_norms, epsilon, largest, largest_invertible
from effop._solvers.base import Method, Report, Solver, by_targets, rhs_size
from effop._solvers.choose import choose_method
from effop._systems.equations import Ridge, State
from effop._xla.contract import dot, subtract_dot


def solve_problem(problem: Problem, solver: Solver) -> tuple[State, Report]:
    """Solve a squared-loss problem that carries no derivatives, and check the outcome."""
    rhs, ridge = problem.rhs, solver.ridge
    z, report = solver.solve(rhs)
    finite = all_finite(rhs.r) & all_finite(rhs.w)
    statuses = [problem.system.status(), require(finite, Status.NON_FINITE_DATA), report.status]
    statuses.append(require(all_finite(z.w), Status.ILL_CONDITIONED))
    if problem.source is not None:
        left = largest(ridge.units[:, None] * ridge.gradient(z.r, z.w, rhs.w))
        size = rhs_size(ridge, rhs) + column_norms(ridge.scale[:, None] * z.w)
        unmet = solver.singular & jnp.any(left > 1e3 * epsilon(left) * size)
        # On a column that is constant but for rounding, the right-hand side is rounding too.
        idle = ~ridge.active & (ridge.penalty == 0) & (problem.system.noise == 0)
        unmet |= jnp.any(idle[:, None] & (rhs.w != 0))
        statuses.append(require(~unmet, Status.INCONSISTENT))
    return z, Report(first_failure(*statuses), report.residual, report.iterations)


def fit(problem: Problem, method: Method | None) -> tuple[Solution, Solver]:
    """The solution, with a column per target, and the solver that found it."""
    frozen = lax.stop_gradient(problem)
    system, ridge = frozen.system, frozen.ridge
    solver = Solver.prepare(choose_method(method, system), ridge)

    def solve(y: Array, level: Array, source: Array | None) -> tuple[State, Report]:
        part = dataclasses.replace(frozen, y=y, level=level, source=source)
        z, report = solve_problem(part, solver)
        status = first_failure(report.status, _range_status(ridge, part.rhs))
        return z, dataclasses.replace(report, status=status)

    z, report = by_targets(solve, system, frozen.y, frozen.level, frozen.source)
    status = first_failure(frozen.penalties.status(system.d), report.status)

    def model(problem: Problem) -> tuple[Array, Array]:
        _, w, c = differentiable(problem, solver, z)
        return w, subtract_dot(frozen.level, system.centre, w) + (c - dot(system.tail, w))

    coef, intercept = guarded(status == 0, model, problem)
    return Solution._of(frozen, coef, intercept, status, report), solver


def _range_status(ridge: Ridge, rhs: State) -> Array:
    """Weights are of order ‖y‖ / ‖x‖ where the data outweigh the penalty, and may underflow."""
    norms, size = ridge.system.norms, rhs_size(ridge, rhs)
    top = largest(jnp.where(jnp.sqrt(ridge.penalty) < norms, norms, 0))
    return require((size == 0) | (size >= top / largest_invertible(top)), Status.NON_FINITE_DATA)

"""Each row's residual and `1 − h`, accurate even where the leverage h is all but one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.status import Status, first_failure, require
from effop._blocks.absorber import Absorber, solve_noise
from effop._fit.problem import Problem
from effop._fit.squared import solve_problem
from effop._linalg.rank import rounding_level
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import Solver
from effop._solvers.direct import rounding_step
from effop._systems.equations import State
from effop._validation.envelope import as_rhs, minimum, unit_fits, unit_targets
from effop._validation.hat import Hat
from effop._validation.scoring import ACCEPTED_NOISE, row_mean, tolerance
from effop._validation.whitening import reach, whiten
from effop._xla.contract import inner
from effop._xla.derivatives import with_value
from effop._xla.loops import while_loop

_BATCH = 64  # rows whose leverage is found again by one solve


class HeldOut(NamedTuple):
    """A row's held-out error is `residual / complement`, give or take `noise`.

    A row is `alone` if h is exactly one. Its residual is then the held-out error itself.
    """

    residual: Float[Array, "n t"]
    complement: Float[Array, " n"]
    noise: Float[Array, "n t"]
    alone: Bool[Array, " n"]


def hold_out_rows(hat: Hat) -> tuple[HeldOut, Int[Array, ""], Callable[[Problem], Array]]:
    """`hold_out` from `Hat.complement`, and the result as a differentiable function."""
    complement, error, moving = hat.complement()
    found, status = hold_out(hat, complement, error)

    def differentiable(problem: Problem) -> Float[Array, " n"]:
        moved = moving(problem, found.complement)
        return jnp.where(hat.fitted.live, with_value(moved, found.complement), moved)

    return found, status, differentiable


def hold_out_stack(
    absorber: Absorber, problem: Problem, solver: Solver, r: Float[Array, "rows t"]
) -> tuple[Array | None, Float[Array, " n"], Float[Array, " n"], Int[Array, ""]]:
    """`1 − h` for the data's rows of a problem on stacks, and a bound on its error.

    Where an n×n matrix is held already, it fits a target for each row. Then the errors of the fit
    whose weighted residuals are r come first, in a form that does not cancel.
    """
    n, s, frozen = absorber.n, absorber.row_weights, lax.stop_gradient(problem)
    noise = jnp.full(n, solve_noise(s), s.dtype)
    if absorber.process is not None or problem.system.wide:
        units, stacked = absorber.stack(jnp.eye(n, dtype=s.dtype))
        unit = problem.with_targets(units, centred=True)
        z, report = solve_problem(lax.stop_gradient(unit), solver)
        gain = divide(problem.penalty_scale, s)
        complement = jnp.where(s > 0, gain * minimum(unit, solver, z), 1)
        return (
            gain[:, None] * inner(units, r),
            complement,
            noise**2,
            first_failure(stacked, report.status),
        )
    W, _, error = whiten(solver)
    h, blocks = s * reach(problem, W, frozen.system.apply(W))[:n], absorber.diagnose()
    return None, 1 - h - s * blocks.reach, noise + error * lax.stop_gradient(h), blocks.status


def hold_out(
    hat: Hat, complement: Float[Array, " n"], error: Array
) -> tuple[HeldOut, Int[Array, ""]]:
    """Take `1 − h` as given where its `error` allows, and find it again elsewhere."""
    fitted, system = hat.fitted, hat.system
    targets, live = fitted.problem.targets, fitted.live
    residual = system.unweigh(fitted.z.r)
    doubtful = live & (fitted.status == 0)
    if hat.subtracts:
        # The residual cancels as well, but only the few rows of high leverage magnify that.
        sizes = (column_norms(system.row_scale * x) for x in (targets, residual))
        error += epsilon(residual) * largest(divide(*sizes))
        doubtful &= complement < 0.5
    doubtful &= ~(error < tolerance(error) * complement)
    found = HeldOut(residual, complement, jnp.zeros_like(residual), jnp.zeros_like(live))
    found, refitted = _refit(found, doubtful, hat)

    weights = jnp.where(live, system.row_scale[:, 0] ** 2, 0)
    errors = jnp.abs(divide(found.residual, found.complement[:, None]))
    noise = row_mean(found.noise * (2 * errors + found.noise), weights)
    scale = row_mean(errors**2 + epsilon(errors) * targets**2, weights)
    return found, first_failure(
        fitted.status,
        require(jnp.sum(live) != 1, Status.TOO_FEW_ROWS),
        refitted,
        require(noise <= ACCEPTED_NOISE * scale, Status.UNRESOLVED_LOSS),
    )


def _refit(found: HeldOut, doubtful: Bool[Array, " n"], hat: Hat) -> tuple[HeldOut, Int[Array, ""]]:
    n = len(doubtful)

    def step(carry: Any) -> Any:
        found, pending, status = carry
        rows = jnp.flatnonzero(pending, size=min(n, _BATCH), fill_value=n)
        batch, solved = _from_unit_fits(hat, rows)
        found = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), found, batch)
        return found, pending.at[rows].set(False, mode="drop"), first_failure(status, solved)

    found, _, status = while_loop(lambda c: jnp.any(c[1]), step, (found, doubtful, jnp.int32(0)))
    return found, status


def _from_unit_fits(hat: Hat, rows: Int[Array, " k"]) -> tuple[HeldOut, Int[Array, ""]]:
    """`1 − h` and the residual as inner products of two fits' misfits, in which nothing cancels."""
    fitted, ridge, system, z = hat.fitted, hat.solver.ridge, hat.system, hat.fitted.z
    unit, report = unit_fits(fitted.solver, rows)
    own, misfit = (divide(r, system.row_scale) for r in (unit.r, z.r))
    pulled, eps = ridge.penalise(unit.w), epsilon(z.r)
    least = jnp.sum(own**2, axis=0) + jnp.sum(pulled * unit.w, axis=0)
    product = inner(own, misfit) + inner(pulled, z.w)

    effort = system.norms[:, None] * unit.w
    size = column_norms(effort)
    blur = column_norms(misfit) / len(misfit) ** 0.5
    noise, status = eps * size[:, None] * blur[None], report.status
    if hat.subtracts:
        # Errors in the two solutions enter only as their product, so judge that and not each one.
        targets, status = fitted.problem.targets, jnp.zeros_like(status)
        excess = _suboptimality(fitted.solver, unit_targets(system.n, rows, system.dtype), unit)
        noise += excess[:, None] * _suboptimality(fitted.solver, targets, z)[None]
        noise += divide(excess**2, least)[:, None] * jnp.abs(product)
        noise += eps**2 * size[:, None] * column_norms(system.row_scale * targets)[None]
    noise = jnp.where(least[:, None] > 0, noise / least[:, None], jnp.inf)

    # Unpenalised columns may fit a row at no cost, so that h = 1. The least-norm refit without it
    # is the limit of a vanishing penalty on those columns.
    free = (ridge.penalty == 0)[:, None]
    cost = column_norms(own) + column_norms(jnp.where(free, 0, effort))
    alone = cost < 4 * rounding_level(effort.T) * size
    alone &= largest(system.unweigh(unit.r)) < eps**0.5
    w = jnp.where(free, unit.w, 0)
    shortness = divide(1, column_norms(w))
    limit = inner(w * shortness[None], z.w) * shortness[:, None]

    weights = system.row_scale[rows] ** 2
    batch = HeldOut(
        jnp.where(alone[:, None], limit, divide(product, weights)),
        jnp.where(alone, 1, divide(least, weights[:, 0])),
        jnp.where(alone[:, None], 0, noise),
        alone,
    )
    return batch, status


def _suboptimality(solver: Solver, targets: Float[Array, "n k"], z: State) -> Float[Array, " k"]:
    """The root of how far rounding keeps each solution's objective above its minimum."""
    ridge, system = solver.ridge, solver.ridge.system
    step = rounding_step(solver.factor, ridge, as_rhs(system, targets), z).w
    penalty = jnp.sum(step * ridge.penalise(step), axis=0)
    return jnp.hypot(column_norms(system.row_scale * system.apply(step)), jnp.sqrt(penalty))

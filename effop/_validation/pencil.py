"""How a ridge fit changes as its one penalty rises above an anchor, from one decomposition.

With `A⁻¹ = B Bᵀ` and `BᵀB = diag(rates)`, a further penalty δ moves the weights by
`−B diag(δ / (1 + δ rates)) Bᵀ w`. The eigenvalues of the Gram matrix would lose the weakest
directions to rounding. Those of its penalised inverse keep them, so each anchor serves several
decades of δ, however ill-conditioned X is, and a longer grid takes another anchor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.status import first_failure, first_of
from effop._fit.problem import Problem
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._validation.envelope import as_rhs, unit_fits
from effop._validation.folds import Folds, Shared, training_system
from effop._validation.hat import Hat
from effop._validation.leverage import hold_out
from effop._validation.scoring import Fitted, row_mean, shares, solve_frozen, tolerance
from effop._validation.whitening import whiten
from effop._xla.contract import dot, inner, outer
from effop._xla.loops import when, while_loop

_COLUMNS = 256  # penalties times targets in one product


class Pencil(NamedTuple):
    """The basis is B for tall data, and the eigenvectors of `I − H` for wide data."""

    fitted: Fitted
    basis: Float[Array, "m m"]
    rates: Float[Array, " m"]
    coordinates: Float[Array, "m t"]
    complements: Float[Array, " m"] | None  # the eigenvalues of I − H
    error: Float[Array, ""]  # a bound, relative to any change

    def gains(self, excess: Float[Array, ""]) -> Float[Array, " m"]:
        """How far each mode moves under a further penalty."""
        return jnp.where(excess == 0, 0, excess / (1 + excess * self.rates))

    def blur(self, excess: Float[Array, ""]) -> Float[Array, ""]:
        """A bound on the relative error that the rates' rounding puts in the gains."""
        return 10 * epsilon(excess) * excess * largest(self.rates)

    def weights(self, steps: Float[Array, "m k"]) -> Float[Array, "d k"]:
        """What the weights lose when the modes move by `steps`."""
        system, moved = self.fitted.problem.system, dot(self.basis, steps)
        if self.complements is None:
            return moved
        z, report = self.fitted.solver.solve(as_rhs(system, divide(moved, system.row_scale)))
        return jnp.where(report.status == 0, z.w, jnp.nan)


def pencil(fitted: Fitted, lam: Float[Array, ""]) -> Pencil:
    """The pencil of a fit whose every penalty is `lam`."""
    return _wide(fitted, lam) if fitted.problem.system.wide else _tall(fitted)


def _tall(fitted: Fitted) -> Pencil:
    W, _, error = whiten(fitted.solver)
    basis = dot(W, _eigenpairs(inner(W, W))[1])
    return Pencil(fitted, basis, jnp.sum(basis**2, axis=0), inner(basis, fitted.z.w), None, error)


def _wide(fitted: Fitted, lam: Float[Array, ""]) -> Pencil:
    solver, system = fitted.solver, fitted.problem.system
    root, explained, errors = solver.factor.kernel_inverse(system)
    inverse = outer(root, root) - outer(explained, explained)
    live = fitted.live[:, None] & fitted.live[None]
    error = largest(jnp.where(fitted.live, errors / jnp.abs(jnp.diagonal(inverse)), 0))

    def refined() -> tuple[Array, Array]:
        unit, report = unit_fits(solver, jnp.arange(system.n))
        scale = divide(1, system.row_scale)
        error = jnp.where(report.status == 0, jnp.sqrt(epsilon(lam) * tolerance(lam)), jnp.inf)
        return scale * unit.r * scale.T, error.astype(lam.dtype)

    needed = ~(error < tolerance(error)) & (fitted.status == 0)
    inverse, error = when(needed, refined, (inverse, error))
    complements, basis = _eigenpairs(jnp.where(live, inverse, 0))
    complements = jnp.clip(complements, 0, 1)
    coordinates = divide(inner(basis, divide(fitted.z.r, system.row_scale)), lam)
    # At a penalty of zero, I − H has vanished and says nothing of any other.
    error = jnp.where(lam > 0, error, jnp.inf)
    return Pencil(fitted, basis, divide(complements, lam), coordinates, complements, error)


def _eigenpairs(matrix: Float[Array, "m m"]) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    # A failed fit has its own status, and NaN could stall the eigensolver.
    return jnp.linalg.eigh(jnp.where(jnp.isfinite(matrix), matrix, 0))


class _Sweep(NamedTuple):
    """The losses from one anchor, whether each is accurate, and the status of the anchor's fit."""

    losses: Float[Array, "lams t"]
    resolved: Bool[Array, " lams"]
    status: Int[Array, ""]


def leave_one_out_path(problem: Problem, lams: Float[Array, " lams"]) -> tuple[Array, Array]:
    """The (lams, t) losses, and their status."""
    system, weights = problem.system, problem.weights

    def sweep(anchor: Array, excesses: Array) -> _Sweep:
        fitted = solve_frozen(problem.with_penalty(anchor))
        modes, live = pencil(fitted, anchor), fitted.live
        if modes.complements is None:
            rows, coordinates = system.row_scale * system.apply(modes.basis), modes.coordinates
            share = system.ones * shares(system.n, weights, system.dtype)
            complement, error = 1 - share - jnp.sum(rows**2, axis=1), modes.error
        else:
            root = jnp.sqrt(1 - modes.complements)
            rows, coordinates = modes.basis * root[None], modes.coordinates * root[:, None]
            complement = dot(modes.basis**2, modes.complements)
            error = modes.error * complement + modes.blur(anchor)
        found, status = hold_out(Hat.of(fitted), complement, error)
        squares = rows**2
        leverage = jnp.where(live, jnp.sum(squares, axis=1), 0)

        def at(excess: Array) -> tuple[Array, Array]:
            gains, blur = modes.gains(excess), modes.blur(excess)
            steps = gains[:, None] * coordinates
            complement = jnp.where(live, found.complement + dot(squares, gains * modes.rates), 1)
            change = jnp.where(excess == 0, 0, divide(dot(rows, steps), system.row_scale))
            errors = (found.residual + change) / complement[:, None]
            losses = row_mean(errors**2, weights)
            # An error in the steps spreads over the modes, and each row takes its share of it.
            exposure = column_norms(jnp.sqrt(leverage / len(steps)) / complement)
            noise = (modes.error + blur) * exposure * column_norms(steps)
            resolved = _resolved(noise, jnp.sqrt(losses * jnp.sum(system.row_scale**2)))
            return losses, resolved & _resolved(blur * leverage, complement)

        losses, resolved = _along(at, excesses, coordinates)
        return _Sweep(losses, resolved & ~jnp.any(found.alone), status)

    return _cover(sweep, lams, problem.y.shape[1])


def kfold_path(
    problem: Problem, folds: Folds, shared: Shared, lams: Float[Array, " lams"]
) -> tuple[Array, Array]:
    """The (lams, t) losses, and their status."""
    rows, y, weights = problem.system, problem.y, problem.row_weights
    targets = problem.targets

    def one_fold(fold: Array) -> tuple[Array, Array]:
        kept, members = folds.kept(fold, weights), folds.members(fold, weights)
        system = training_system(rows, kept, shared, fold)
        training = Problem.pose(system, y, kept, problem.penalties)
        roots = jnp.append(jnp.sqrt(folds.shares(fold, weights)), 0)[members]

        def held_out(x: Array) -> Array:
            return roots[:, None] * (x[members] - training.mean(x)[None])

        def sweep(anchor: Array, excesses: Array) -> _Sweep:
            fitted = solve_frozen(training.with_penalty(anchor))
            start = held_out(targets - rows.apply(fitted.z.w))
            losses, resolved = _sweep_fold(
                pencil(fitted, anchor), excesses, start, lambda w: held_out(rows.apply(w))
            )
            return _Sweep(losses, resolved, fitted.status)

        return _cover(sweep, lams, y.shape[1])

    losses, statuses = lax.map(one_fold, jnp.arange(folds.count))
    return jnp.sum(losses, axis=0), first_failure(first_of(statuses), folds.status(weights))


def _sweep_fold(
    modes: Pencil, excesses: Array, start: Float[Array, "held t"], predict: Callable
) -> tuple[Array, Array]:
    """Summed squares of the held-out residuals, which are `start` at the anchor."""
    size, targets = modes.coordinates.shape

    def steps(excess: Array) -> Float[Array, "m t"]:
        return modes.gains(excess)[:, None] * modes.coordinates

    def score(excess: Array, change: Float[Array, "held t"]) -> tuple[Array, Array]:
        left = column_norms(start + jnp.where(excess == 0, 0, change))
        noise = (modes.error + modes.blur(excess)) * column_norms(change)
        return left**2, _resolved(noise, left)

    if len(excesses) * targets > size:
        each_mode = predict(modes.weights(jnp.eye(size, dtype=start.dtype)))
        return _along(lambda x: score(x, dot(each_mode, steps(x))), excesses, modes.coordinates)
    # One product serves the grid: under vmap, each penalty would get its own copy of X.
    columns = lax.collapse(jax.vmap(steps, out_axes=1)(excesses), 1)
    finite = jnp.all(jnp.isfinite(columns), axis=0)[None]  # λ = inf must not fail the others
    changes = jnp.where(finite, predict(modes.weights(jnp.where(finite, columns, 0))), jnp.nan)
    return jax.vmap(score, (0, 1))(excesses, changes.reshape(len(start), len(excesses), targets))


def _resolved(noise: Array, size: Array) -> Bool[Array, ""]:
    return jnp.all(noise <= 3 * tolerance(size) * size)


def _along(at: Callable[[Array], Any], excesses: Array, coordinates: Array) -> Any:
    """A few penalties at a time, so that nothing holds every penalty for every target."""
    return lax.map(at, excesses, batch_size=max(_COLUMNS // max(coordinates.shape[1], 1), 1))


def _cover(
    sweep: Callable[[Array, Array], _Sweep], lams: Float[Array, " lams"], targets: int
) -> tuple[Float[Array, "lams t"], Int[Array, ""]]:
    """Anchor at the least penalty that still lacks a loss, until none does or a fit fails."""

    def step(carry: Any) -> Any:
        losses, pending, _ = carry
        anchor = jnp.min(jnp.where(pending, lams, jnp.inf))
        above = lams > anchor
        found, resolved, status = sweep(anchor, jnp.where(above, lams - anchor, 0))
        done = pending & (resolved | ~above)
        return jnp.where(done[:, None], found, losses), pending & ~done, status

    start = jnp.zeros((len(lams), targets), lams.dtype), jnp.ones(len(lams), bool), jnp.int32(0)
    losses, _, status = while_loop(lambda c: jnp.any(c[1]) & (c[2] == 0), step, start)
    return losses, status

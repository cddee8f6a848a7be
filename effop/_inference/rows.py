"""Uncertainty from the rows. By partialling out, it needs only p residualised columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from effop._base.guard import guarded
from effop._base.inputs import as_columns
from effop._base.ladder import Ladder
from effop._base.status import first_failure
from effop._eliminate.hidden import Features
from effop._eliminate.operator import on_visible
from effop._eliminate.reduced import solve_reduced
from effop._fit.penalties import Penalties
from effop._fit.solution import Solution
from effop._fit.squared import solve_problem
from effop._inference.clusters import Clusters
from effop._inference.result import Inference
from effop._inference.spread import (
    EQUAL_NOISE,
    Covariance,
    Diagnostics,
    Spread,
    assemble,
    residual_status,
    spread_of,
)
from effop._linalg.scaling import column_norms, divide, epsilon, safe_sqrt
from effop._systems.equations import State
from effop._validation.hat import Hat
from effop._validation.leverage import hold_out_rows
from effop._validation.scoring import Fitted, tolerance
from effop._validation.whitening import tracked_inverse
from effop._xla.contract import dot, inner, outer
from effop._xla.derivatives import with_derivatives_of
from effop._xla.loops import when
from effop._xla.programs import compiled

_VANISHED = 1e-3  # of the mean of 1 − h: a unit probe leaves at least about that, or only rounding


@compiled("kind", "known_noise")
def infer_from_rows(
    features: Features,
    solution: Solution,
    y: Array,
    lam: Array,
    clusters: Clusters | None,
    ladder: Ladder,
    kind: str,
    known_noise: bool,
) -> Inference:
    """`solution` is that of this elimination for the visible penalty `lam`."""
    inputs = (
        features,
        as_columns(solution.coef),
        as_columns(y),
        on_visible(lam, features.visible),
    )
    found, live, measured, reduced = _diagnose(*lax.stop_gradient(inputs), clusters, ladder, kind)
    status = first_failure(
        solution.status,
        residual_status(found, kind, known_noise),
        jnp.int32(0) if clusters is None else clusters.status(live),
    )

    def spread(*inputs: Any) -> Spread:
        moving = with_derivatives_of(_plain, found, found, reduced.root, *inputs)
        return spread_of(moving, live, reduced.identified, measured, clusters, kind, known_noise)

    return assemble(solution, guarded(status == 0, spread, *inputs), status, kind)


def _diagnose(
    features: Features,
    coef: Array,
    y: Array,
    lam: Array,
    clusters: Clusters | None,
    ladder: Ladder,
    kind: str,
) -> tuple[Diagnostics, Bool[Array, " n"], Bool[Array, " p"], "Responses"]:
    """Also the rows that count, and the effects that have an error."""
    (n, t), reduced, system = y.shape, features.rows, features.hidden.system
    solved = responses_of(features, lam, ladder, kind)
    to_rows, to_penalties = solved.to_rows, solved.to_penalties
    # Each penalty is one more observation, whose row comes after the data's.
    responses = jnp.concatenate([outer(reduced.basis, to_rows), to_penalties.T])
    influence, basis, root_weights = responses[:n], reduced.basis[:n], system.row_scale[:n]
    leverage = jnp.sum(dot(basis, dot(reduced.root, to_rows)) * basis, axis=1)

    # A cluster's score vanishes for every y if the model can fit the influence on that cluster
    # alone. One irregular mixture of the clusters, or of the rows, tests them all.
    probes = influence[:, : 0 if kind in EQUAL_NOISE else None]
    probes *= jnp.cos(
        (jnp.arange(n) if clusters is None else clusters.codes[:, 0]).astype(y.dtype)
    )[:, None]
    probes *= divide(1, column_norms(probes))[None]
    problem = features.hidden.with_targets(jnp.hstack([y, divide(probes, root_weights)]))
    z, report = solve_problem(problem, features.solver)
    effects = jnp.hstack([coef[features.visible], inner(influence, probes)])
    errors = divide(z.r[:n], root_weights) - dot(root_weights * features.residuals[:n], effects)

    problem = problem.with_targets(problem.targets[:, :1], centred=True)
    hidden = Fitted(problem, features.solver, jax.tree.map(lambda x: x[..., :1], z), report.status)
    hat, live = Hat.of(hidden), hidden.live[:n]

    def of_each_row() -> Array:
        found = hold_out_rows(hat)[0]
        room = jnp.where(live & ~found.alone[:n], found.complement[:n], 0)
        # A row with no room left is fitted exactly, and says nothing of the noise.
        return jnp.where(live & (room - leverage > 100 * epsilon(room) * room), room - leverage, 0)

    if kind in ("HC2", "HC3") or system.n > n or (trace := hat.trace()) is None:
        complement = of_each_row()
    else:
        # The trace needs no product with X, and is accurate unless it cancels the rows' count.
        mean = (trace + jnp.sum(leverage)) / jnp.sum(live).astype(y.dtype)
        accurate = (mean < 0.5) & (features.solver.factor.error < tolerance(mean))
        complement = when(~accurate, of_each_row, jnp.where(live, 1 - mean, 0))
    measured = jnp.ones(len(lam), bool)
    if kind not in EQUAL_NOISE:
        measured = column_norms(errors[:, t:]) > _VANISHED * jnp.mean(complement, where=live)
    found = Diagnostics(influence, Covariance.of(responses[:, :, None]), errors[:, :t], complement)
    return found, live, measured, solved


def _plain(
    found: Diagnostics, W: Array, features: Features, coef: Array, y: Array, lam: Array
) -> Diagnostics:
    """The same diagnostics by the textbook's formulas, which give their derivatives."""
    problem, n = features.hidden.with_targets(y), len(y)
    system, weights = problem.system, problem.weights
    root_weights = jnp.ones((n, 1), y.dtype) if weights is None else safe_sqrt(weights[:n, None])
    inverse = tracked_inverse(W, features.matrix + jnp.diag(jnp.where(jnp.isfinite(lam), lam, 0)))
    columns = root_weights * features.residuals[:n]
    influence = dot(columns, inverse)

    errors = root_weights * problem.centred(problem.targets - system.apply(coef))[:n]

    solver = lax.stop_gradient(features.solver)
    z, report = solve_problem(lax.stop_gradient(problem), solver)
    hat = Hat.of(Fitted(lax.stop_gradient(problem), solver, z, report.status))
    room = hold_out_rows(hat)[2](problem) / hat.row_factor(problem)
    complement = jnp.where(found.complement > 0, room[:n] - jnp.sum(influence * columns, axis=1), 0)
    moved = found.inverse.with_change(inverse - lax.stop_gradient(inverse))
    return Diagnostics(influence, moved, errors, complement)


class Responses(NamedTuple):
    """The visible weights for each unit target in the reduced rows, and in the penalty's rows."""

    to_rows: Float[Array, "p p"]
    to_penalties: Float[Array, "p p"]
    root: Float[Array, "p p"]  # of `(A_eff + Λ)⁺`
    identified: Bool[Array, " p"]


def responses_of(
    features: Features, lam: Float[Array, " p"], ladder: Ladder, kind: str
) -> Responses:
    """For features without derivatives."""
    reduced, p = features.rows, len(lam)
    # Only the factorisation is wanted, so any targets will do.
    zeros = reduced.project(jnp.zeros_like(reduced.basis[:, :1]), 1)
    _, solver = solve_reduced(
        reduced, zeros, features.matrix, zeros.values, Penalties(lam, ladder=ladder)
    )
    pulls = jnp.where(jnp.isfinite(lam), jnp.sqrt(lam), 0)[:, None]
    first, second = (jnp.eye(p, 2 * p, k, lam.dtype) for k in (0, p))
    z, _ = solver.solve(State(first, pulls * second, jnp.zeros(2 * p, lam.dtype)))
    root, identified = solver.factor.root, reduced.identified
    if kind == "posterior":  # a prior identifies what the data do not
        identified |= solver.ridge.active & (True if root.null is None else root.null.outside)
    return Responses(z.w[:, :p], z.w[:, p:], root.matrix, identified)

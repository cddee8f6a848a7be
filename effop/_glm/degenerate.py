"""Objectives with no single minimum: Huber's flat ones, and those of separable classes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from effop._base.status import Status, first_failure, require
from effop._glm.coupled import Coupled
from effop._glm.newton import negligible_step, round_limit
from effop._glm.objective import Objective, Point, newton_step
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import Report, relative_change
from effop._solvers.direct import Direct
from effop._systems.equations import State
from effop._xla.loops import while_loop

_UNLIKELY = 0.01  # a probability
_MAX_REGRESSIONS = 30  # each frees a direction of rounding, or pins some pairs


class _Slide(NamedTuple):
    """Progress across a flat minimum. `untested` are pinned rows that may not need to be."""

    point: Point
    report: Report
    pinned: Bool[Array, "n 1"]
    untested: Bool[Array, "n 1"]
    rounds: Int[Array, ""]
    going: Bool[Array, ""]


def least_norm(objective: Objective, point: Point, report: Report) -> tuple[Point, Report]:
    """From one minimiser of Huber's loss to that of least norm, by an active-set method.

    The minimisers share the penalised weights, the inliers' residuals and the outliers' sides.
    Each round heads for the least norm that leaves the inliers and the pinned rows in place, and
    pins the first outlier to reach its kink. On arrival, the pinned rows are let go in turn.
    """
    eps, free, rows = epsilon(point.w), objective.free[:, None], objective.loss.rows
    if len(rows) == 0 or not isinstance(objective.method, Direct):
        return point, report
    point, unpenalised = point.about(objective.ridge.system), objective.unpenalised()
    system, delta = objective.ridge.system, objective.loss.loss.score_bound(point.eta)
    # A row at its kink may move out. Rounding can hide that in its residual, but not in its score.
    outliers = rows & (jnp.abs(point.expected) >= (1 - 4 * eps**0.5) * delta)
    side, index = jnp.sign(point.expected), jnp.arange(len(rows))[:, None]
    limit = round_limit(min(len(point.w), len(rows)))

    def advance(last: _Slide) -> _Slide:
        point, loose = last.point, outliers & ~last.pinned
        solver = unpenalised.solver(jnp.where(loose, 0, 1).astype(point.w.dtype))
        held, w = solver.ridge.system, jnp.where(free, point.w, 0)
        fitted = jnp.where(held.row_scale > 0, held.apply(w), 0)
        least, outcome = solver.solve(State(fitted, jnp.zeros_like(w), jnp.zeros_like(point.c)))
        # Without a null space, only the features that are constant on the held rows can move.
        dw = jnp.where(solver.singular, least.w - w, jnp.where(solver.ridge.active[:, None], 0, -w))
        eta = system.apply(dw)
        dc = -divide(held.total(held.weigh(eta)), held.total_weight)
        eta += system.ones[:, None] * dc[None]
        shift = jnp.where(loose, side * eta, 0)
        size = column_norms(system.row_scale * point.eta)[0] + delta * largest(system.row_scale)[0]

        def matters(dw: Array) -> Array:
            change = relative_change(objective.ridge, divide(dw, size), divide(point.w, size))
            return change > negligible_step(change)

        # The direction must move some outliers, and their gains and losses must cancel.
        leak = largest(jnp.where(held.row_scale > 0, eta, 0))[0]
        rounding = jnp.where(loose, 30 * eps * jnp.abs(shift) + 4 * leak, 2 * jnp.abs(eta))
        level = jnp.abs(jnp.sum(objective.weights * shift)) <= jnp.sum(objective.weights * rounding)
        real = matters(dw) & level & (largest(shift)[0] > 100 * leak)
        slack = jnp.maximum(side * (objective.y - point.eta) - delta, 0)
        room = jnp.where(shift > eps**0.5 * largest(shift)[0], divide(slack, shift), jnp.inf)
        length = jnp.where(real, jnp.minimum(jnp.min(room), 1), 0)
        blocked = real & (length < 1)
        pinned = last.pinned | blocked & (index == jnp.argmin(room))
        untested = jnp.where(matters(length * dw), pinned, last.untested)
        released = ~blocked & untested & (index == jnp.argmax(untested))

        going = blocked | jnp.any(released)
        status = first_failure(
            jnp.where(real, outcome.status, 0),
            require(~going | (last.rounds < limit), Status.NEWTON_STEP_LIMIT),
        )
        point = point._replace(
            w=point.w + length * dw,
            c=point.c + length * dc,
            eta=point.eta + length * eta,
            flat=point.flat | real,
        )
        return _Slide(
            point=point,
            report=Report(status, report.residual, report.iterations),
            pinned=pinned & ~released,
            untested=untested & ~released,
            rounds=last.rounds + 1,
            going=going & (status == 0),
        )

    needed, none = (report.status == 0) & jnp.any(free) & jnp.any(outliers), jnp.zeros_like(rows)
    begin = _Slide(point, report, none, none, jnp.int32(0), needed)
    end = while_loop(lambda slide: slide.going, advance, begin)
    return end.point, end.report


def is_separable(objective: Objective, point: Point, converged: Array) -> Bool[Array, ""]:
    """Whether some unpenalised direction moves only rows that `point` already fits perfectly.

    Such rows lose their curvature, and at last their pull sinks below the rounding of the others.
    Newton's steps then look converged, so the question needs its own solve.
    """
    if objective.coupled:
        return _classes_are_separable(objective, point)
    ridge, weights, eta, eps = objective.ridge, objective.weights, point.eta, epsilon(point.eta)
    weak = eps**0.25  # a pull that a quadratic model of the other rows barely feels
    limp = eps**0.7  # a stiffness that the other rows' outweighs, yet rounding does not hide
    # Rounding can stop a search that fails well before those rows have lost all their pull.
    threshold = jnp.where(converged, 30 * eps, weak)
    data = ridge.system.data_rows
    typical = divide(jnp.sum((weights * objective.y)[:data]), jnp.sum(weights[:data]))
    pull = jnp.abs(objective.score(eta)) / jnp.where(typical > 0, typical, 1)
    at_limit = objective.loss.unattainable(objective.y) & (weights > 0)
    fitted, outward = at_limit & (pull <= threshold), jnp.where(objective.y > 0, 1, -1)
    # Penalised features can fit every row. The unpenalised ones may then move only fitted rows,
    # but some in and some out. To tell, push each row out as hard as it pulls: if none gets far,
    # what is left of the pushes is in balance, and no direction suits them all.
    doubtful = converged & jnp.all(~at_limit | (pull <= weak))
    share = jnp.clip(divide(pull, largest(jnp.where(at_limit, pull, 0))[0]), eps**0.5, 1)

    def probe(last: tuple[Array, Array]) -> tuple[Array, Array]:
        """Push some rows out by one, while the other rows hold their places."""
        first = last[0] == 0
        chosen = jnp.where(first, fitted, at_limit)
        stiffness = jnp.where(chosen, jnp.where(first, limp, share), 1).astype(eta.dtype)
        force = weights * stiffness * jnp.where(chosen, outward, 0)
        solver, zero = objective.unpenalised().solver(stiffness), jnp.zeros_like(ridge.penalty)
        step, _, report = newton_step(solver, force, jnp.zeros_like(force), zero[:, None])
        moved = jnp.sqrt(weights) * step.eta
        others, pushed = (column_norms(jnp.where(rows, moved, 0))[0] for rows in (~fitted, fitted))
        balanced = jnp.all(~at_limit | (outward * step.eta < 0.5)) & (report.status == 0)
        return last[0] + 1, jnp.where(first, others < (10 * eps) ** 0.5 * pushed, ~balanced)

    begin = jnp.int32(0), jnp.any(objective.free) & jnp.any(fitted)
    probes = jnp.where(doubtful, 2, 1)
    return while_loop(lambda last: last[1] & (last[0] < probes), probe, begin)[1]


class _Direction(NamedTuple):
    """What is left of the free features' η, and the pairs that it may still move."""

    eta: Float[Array, "n K"]
    fitted: Bool[Array, "n K"]
    rounds: Int[Array, ""]
    found: Bool[Array, ""]
    going: Bool[Array, ""]


def _classes_are_separable(objective: Objective, point: Point) -> Bool[Array, ""]:
    """Newton's method has gone far along any such direction, so look for it in the free weights.

    It is what they keep after a regression on the pairs of a row and a class that still pull.
    Beside penalised features, a direction that also raises some other classes has a best length.
    Those pairs then join the regression, until none rises or nothing is left.
    """
    system, eps, present = objective.ridge.system, epsilon(point.w), jnp.asarray(objective.present)
    point, possible = point.about(system), objective.loss.rows & present
    penalised = jnp.any(objective.ridge.active & ~objective.free)
    # Beside penalised features, the search stalls before the separated pairs have lost all pull.
    least = jnp.where(penalised, _UNLIKELY, eps**0.5).astype(point.w.dtype)
    fitted = possible & (objective.y == 0) & (objective.loss.mean(point.eta) <= least)

    def search(last: _Direction) -> _Direction:
        eta, fitted = last.eta, last.fitted
        solver = objective.unpenalised().solver(jnp.ones_like(objective.weights))

        def regression(stiffness: float) -> Coupled:
            """With this much weight on the fitted pairs."""
            pairs = jnp.where(fitted, stiffness, possible).astype(point.w.dtype)
            shares = divide(pairs, jnp.sum(pairs, axis=1, keepdims=True))
            return objective.with_classes(solver, shares, eps**0.5)

        exact, rows = regression(0.0), solver.ridge.system
        force = exact.weigh(eta)
        # On a singular matrix, conjugate gradients would drift along the very direction sought.
        w, c, _ = regression(eps**0.5).invert(rows.apply_transposed(force), rows.total(force))
        eta, shares = eta - rows.predict(w, c), exact.probabilities
        gaps = eta - jnp.sum(shares * eta, axis=1, keepdims=True)
        fall = -jnp.min(gaps, where=fitted, initial=0)
        rise = jnp.max(gaps, where=fitted & penalised, initial=0)
        leak = jnp.max(jnp.abs(gaps), where=(objective.weights > 0) & present & ~fitted, initial=0)
        found = (fall > 1) & (jnp.maximum(leak, rise) < eps**0.35 * fall)
        rising = (gaps >= rise / 2) & (rise >= eps**0.35 * fall)
        going = (fall > 1) & ~found & (last.rounds < _MAX_REGRESSIONS)
        return _Direction(eta, fitted & ~rising, last.rounds + 1, found, going)

    eta = system.predict(jnp.where(objective.free[:, None], point.w, 0), point.c)
    needed = jnp.any(objective.free) & jnp.any(fitted)
    start = _Direction(eta, fitted, jnp.int32(0), jnp.array(False), needed)
    return while_loop(lambda last: last.going, search, start).found

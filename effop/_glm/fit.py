"""Fit each target under a loss other than the squared one, and attach the derivatives."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.guard import guarded, undifferentiable_unless
from effop._base.ladder import Ladder
from effop._base.status import Status, first_failure, require
from effop._fit.implicit import implicit
from effop._fit.losses import Loss, Squared
from effop._fit.problem import Problem
from effop._fit.solution import Solution
from effop._glm.degenerate import is_separable, least_norm
from effop._glm.newton import minimise, negligible_step
from effop._glm.objective import Objective, OnRows, Point
from effop._linalg.scaling import is_tame
from effop._solvers.base import Method, Report, Solver, tolerance
from effop._solvers.choose import choose_method
from effop._solvers.direct import Direct, matrix_side
from effop._systems.equations import Ridge, State
from effop._xla.contract import dot
from effop._xla.derivatives import with_derivatives_of
from effop._xla.loops import map_chunks

# The most targets that share their passes over X, and the most entries in their factors.
_TOGETHER, _FACTOR_ENTRIES = 16, 2**23
_ROUGH_STEP = 5e-3  # Newton's method leaves about a tenth of its last step, or less
_ABSENT = -1000.0  # a logit of probability zero in any precision, which keeps a log loss finite


def check_loss(
    loss: Loss, decoupled: bool, method: Method | None, per_target: bool = False
) -> None:
    """Refuse what has no meaning under another loss."""
    if isinstance(loss, Squared):
        return
    if per_target and loss.coupled:
        raise ValueError("Softmax loss has one value for all its classes, so no per_target.")
    if decoupled:
        raise ValueError(
            "mode='decoupled' needs squared loss: it maximises no likelihood. Use mode='exact'."
        )
    if method is not None and method.needs_blocks and loss.coupled:
        raise ValueError("Softmax loss needs method=Direct() or CG().")
    if method is not None and method.truncated:
        raise ValueError(
            "A series of fixed order needs squared loss: under another loss the truncation is "
            "ambiguous. Use Neumann(order=None)."
        )


class Guess(NamedTuple):
    """A model to start from, where a rough answer is enough."""

    coef: Float[Array, "d t"]
    intercept: Float[Array, " t"]


def fit_nonlinear(problem: Problem, method: Method | None, guess: Guess | None = None) -> Solution:
    """The solution, with a column per target. Each target has its own curvature, and so solver."""
    chosen, frozen = choose_method(method, problem.system), lax.stop_gradient(problem)
    coupled, side = problem.loss.coupled, matrix_side(problem.system)

    def each(function: Callable, problem: Problem, more: Any, size: int) -> Any:
        """Apply `function(problem, more)` to `size` targets at a time, or to all the classes."""

        def one(y: Array, level: Array, offset: Array | None, more: Any) -> Any:
            return function(dataclasses.replace(problem, y=y, level=level, offset=offset), more)

        parts = *apart((problem.y, problem.level, problem.offset)), more
        if len(parts[0]) == 1:
            return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], parts)))
        leaves, structure = jax.tree.flatten(parts)

        def together(*leaves: Array) -> Any:
            return jax.vmap(one)(*jax.tree.unflatten(structure, leaves))

        return map_chunks(together, leaves, [0] * len(leaves), size)

    def apart(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[None] if coupled else x.T[..., None], tree)

    def read_off(problem: Problem, points: Point) -> tuple[Array, Array]:
        return each(partial(_differentiable, chosen), problem, points, max(len(points.w), 1))

    size = max(min(_TOGETHER, _FACTOR_ENTRIES // max(side, 1) ** 2), 1)
    points, values, reports = each(partial(_search, chosen), frozen, apart(guess), size)
    report = reports.worst()
    # Only a derivative pays for the factorisation at the solution itself.
    model = guarded(
        report.status == 0, lambda p: with_derivatives_of(read_off, values, p, points), problem
    )
    coef, intercept = (x[0] if coupled else x[..., 0].T for x in model)
    return Solution._of(frozen, coef, intercept, report.status, report)


def present_classes(problem: Problem) -> Bool[Array, "1 K"]:
    """The classes that some row of positive weight has."""
    counted = problem.row_weights[: len(problem.y), None] > 0
    return jnp.any(counted & (problem.y > 0), axis=0, keepdims=True)


def _absent_logits(problem: Problem) -> Array | float:
    if not problem.loss.coupled:
        return 0.0
    return jnp.where(present_classes(problem)[0], 0, _ABSENT).astype(problem.y.dtype)


def _on_rows(problem: Problem, rows: Bool[Array, "n 1"]) -> OnRows:
    offset = problem.offset
    if problem.loss.coupled:
        offset = jnp.asarray(_absent_logits(problem))[None] + (0 if offset is None else offset)
    return OnRows(problem.loss, rows, offset)


def _objective(problem: Problem, method: Method) -> Objective:
    system, weights = problem.system, problem.row_weights
    loss = _on_rows(problem, ((jnp.arange(system.n) < system.data_rows) & (weights > 0))[:, None])
    present = present_classes(problem) if problem.loss.coupled else None
    return Objective(problem.ridge, problem.targets, weights[:, None], loss, method, present)


def data_status(problem: Problem) -> Int[Array, ""]:
    """Whether a problem without derivatives is valid, and its intercept finite."""
    objective = _objective(problem, Direct())
    rows, y = objective.loss.rows, objective.y
    finite = jnp.isfinite(y if problem.offset is None else y + problem.offset)
    return first_failure(
        problem.penalties.status(problem.system.d),
        problem.system.status(),
        require(~rows | finite, Status.NON_FINITE_DATA),
        problem.loss.status(y, rows),
        require(problem.loss.coupled or ~_one_class(objective), Status.ONE_CLASS),
    )


def _start(problem: Problem, objective: Objective, guess: Guess | None) -> Point:
    """The guess if it is finite, and otherwise the intercept alone."""
    system, counted = problem.system, objective.loss.rows
    c = jnp.zeros_like(problem.level)
    if not problem.loss.of_residual:
        c = problem.loss.link(problem.mean(jnp.where(counted, problem.targets, 0)))
    if problem.offset is not None:
        c -= problem.mean(jnp.where(counted, problem.offset, 0))
    # A rare class can round the mean to one.
    c = jnp.where((system.total_weight > 0) & jnp.isfinite(c), c, 0)
    w, eta = jnp.zeros((system.d, len(c)), c.dtype), system.ones[:, None] * c[None]
    if guess is not None:
        known = jnp.all(jnp.isfinite(guess.intercept))
        level = guess.intercept - _absent_logits(problem) - problem.level
        w = jnp.where(known & objective.ridge.active[:, None], guess.coef, 0)
        c = jnp.where(known, level + dot(system.centre + system.tail, w), c)
        eta = system.predict(w, c)
    if objective.present is not None:
        c -= jnp.mean(c, where=objective.present[0])
        c = jnp.where(objective.present[0], c, 0)
    false = jnp.array(False)
    return Point(w, c, system.centre, system.tail, eta, jnp.zeros_like(eta), false, false)


def _search(
    method: Method, problem: Problem, guess: Guess | None
) -> tuple[Point, tuple[Array, Array], Report]:
    objective, status = _objective(problem, method), data_status(problem)
    tol = negligible_step(problem.y) if guess is None else _ROUGH_STEP
    point, report = minimise(objective, _start(problem, objective, guess), status, tol)
    if Ladder.RANK in problem.penalties.ladder:  # some features may have no penalty
        if problem.loss.of_residual:
            point, report = least_norm(objective, point, report)
        else:
            separable = is_separable(objective, point, report.status == 0)
            status = first_failure(status, require(~separable, Status.SEPARABLE))
    report = dataclasses.replace(report, status=first_failure(status, report.status))
    return point, _model(point, problem), report


def _one_class(objective: Objective) -> Bool[Array, ""]:
    """Whether the intercept alone would fit every row, at infinity."""
    rows, y = objective.loss.rows, objective.y
    at_limit = objective.loss.unattainable(y)
    same = jnp.all(~rows | at_limit & (y == 0)) | jnp.all(~rows | at_limit & (y != 0))
    return same & (objective.ridge.system.total_weight > 0)


def _model(point: Point, problem: Problem) -> tuple[Float[Array, "d k"], Float[Array, " k"]]:
    level = problem.level - dot(point.centre, point.w)
    return point.w, level + (point.c - dot(point.tail, point.w)) + _absent_logits(problem)


def _differentiable(method: Method, problem: Problem, point: Point) -> tuple[Array, Array]:
    """The model at `point`, with the derivatives that its equations imply."""
    objective = _objective(lax.stop_gradient(problem), method)
    curvature = objective.curvature(point.eta)
    solver = objective.solver(curvature)
    if objective.coupled:
        tol = tolerance(None, curvature) / 10
        solver = objective.with_classes(solver, objective.loss.mean(point.eta), tol)
    system = problem.system.reweighted((objective.weights * curvature)[:, 0])
    point = point.about(system)

    # A weightless row has a derivative in its weight too, unless its score overflows.
    loss = problem.loss
    rows = (jnp.arange(system.n) < system.data_rows)[:, None]
    everywhere = lax.stop_gradient(_on_rows(problem, rows)).score(objective.y, point.eta)
    rows &= objective.loss.rows | jnp.all(is_tame(everywhere), axis=1, keepdims=True)
    problem = dataclasses.replace(problem, system=system, loss=_on_rows(problem, rows))
    # On wide data only the carried score has its digits.
    score = point.expected if system.wide and not loss.coupled else objective.score(point.eta)
    _, w, c = implicit(problem, solver, State(objective.weights * score, point.w, point.c))
    model = _model(point._replace(w=w, c=c), problem)
    if not loss.of_residual:
        return model
    return undifferentiable_unless(_is_unique(objective.ridge, solver, point), model)


def _is_unique(whole: Ridge, solver: Solver, point: Point) -> Bool[Array, ""]:
    """Whether Huber's inliers alone determine all that the whole data would."""
    inliers = solver.ridge
    has_intercept = (inliers.system.total_weight > 0) | (whole.system.total_weight == 0)
    full_rank = point.singular | ~solver.singular
    return has_intercept & full_rank & ~point.flat & jnp.all(inliers.active == whole.active)

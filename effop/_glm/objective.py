"""The objective under any loss, and the weighted ridge problem that models it.

It has k columns: one target, or all the classes of softmax loss.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from effop._fit.losses import Loss, Squared
from effop._glm.coupled import Coupled
from effop._linalg.scaling import divide, epsilon
from effop._solvers.base import Method, Report, Solver
from effop._solvers.factor import TRUSTED
from effop._solvers.primal import Primal
from effop._systems.base import System
from effop._systems.equations import Ridge, State
from effop._xla.contract import dot


class OnRows(Loss):
    """`loss` on some rows, and squared loss on the rest: Tikhonov rows, and weightless ones."""

    loss: Loss
    rows: Bool[Array, "n 1"]
    offset: Float[Array, "n k"] | None

    def value(self, y: Array, eta: Array) -> Array:
        return self._blend("value", y, eta)

    def score(self, y: Array, eta: Array) -> Array:
        return self._blend("score", y, eta)

    def curvature(self, y: Array, eta: Array) -> Array:
        return jnp.where(self.rows, self.loss.curvature(y, self._shifted(eta)), 1)

    def damping(self, y: Array, eta: Array, expected: Array) -> Array:
        return jnp.where(self.rows, self.loss.damping(y, self._shifted(eta), expected), 0)

    def mean(self, eta: Array) -> Array:
        return self.loss.mean(self._shifted(eta))

    def score_bound(self, like: Array) -> Array:
        return jnp.where(self.rows, self.loss.score_bound(like), jnp.inf)

    def unattainable(self, y: Array) -> Bool[Array, "n 1"]:
        return self.rows & self.loss.unattainable(y)

    def _shifted(self, eta: Array) -> Array:
        return jnp.where(self.rows, eta if self.offset is None else eta + self.offset, 0)

    def _blend(self, name: str, y: Array, eta: Array) -> Array:
        inside = getattr(self.loss, name)(y, self._shifted(eta))
        return jnp.where(self.rows, inside, getattr(Squared(), name)(y, eta))


class Point(NamedTuple):
    """Weights, the intercept about `centre + tail`, and the linear predictor that they give.

    `expected` is the score that the last Newton step predicted. Carried as an unknown of its own,
    it keeps its digits on wide data, where the score of `eta` cancels. `singular` says whether
    that step was the least of many, and `flat` whether other minimisers predict differently.
    """

    w: Float[Array, "d k"]
    c: Float[Array, " k"]
    centre: Float[Array, " d"]
    tail: Float[Array, " d"]
    eta: Float[Array, "n k"]
    expected: Float[Array, "n k"]
    singular: Bool[Array, ""]
    flat: Bool[Array, ""]

    def about(self, system: System) -> "Point":
        """The same model, with its intercept about the centre of this system."""
        c = self.c + dot((system.centre - self.centre) + (system.tail - self.tail), self.w)
        return self._replace(c=c, centre=system.centre, tail=system.tail)


class Step(NamedTuple):
    """A change in the weights, the intercept and the linear predictor."""

    w: Float[Array, "d k"]
    c: Float[Array, " k"]
    eta: Float[Array, "n k"]


class Objective(eqx.Module):
    """`Σ s_i loss(y_i, η_i) + Σ λ_j w_j²`, without derivatives."""

    ridge: Ridge
    y: Float[Array, "n k"]
    weights: Float[Array, "n 1"]
    loss: OnRows
    method: Method
    present: Bool[Array, "1 k"] | None  # under softmax loss, the classes that some row has

    @property
    def coupled(self) -> bool:
        return self.loss.loss.coupled

    @property
    def free(self) -> Bool[Array, " d"]:
        """The features that vary and have no penalty."""
        return self.ridge.active & (self.ridge.penalty == 0)

    def unpenalised(self) -> "Objective":
        """The same rows, with only the free features."""
        penalty = jnp.where(self.free, 0, jnp.inf).astype(self.ridge.penalty.dtype)
        return eqx.tree_at(lambda objective: objective.ridge.penalty, self, penalty)

    def score(self, eta: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._counted(self.loss.score(self.y, eta))

    def curvature(self, eta: Float[Array, "n k"]) -> Float[Array, "n 1"]:
        return self._counted(self.loss.curvature(self.y, eta))

    def damped_curvature(self, point: Point, undamp: Bool[Array, ""]) -> Float[Array, "n 1"]:
        """If `undamp`, rows whose score is as expected get no damping."""
        curvature = self.curvature(point.eta)
        if self.coupled:
            return curvature
        damping = self._counted(self.loss.damping(self.y, point.eta, point.expected))
        score = self.score(point.eta)
        settled = jnp.abs(score - point.expected) <= epsilon(score) ** 0.5 * jnp.abs(score)
        # The intercept needs one row with curvature.
        stiffest = jnp.where(self.loss.rows, jnp.maximum(curvature, damping), 0)
        anchor = jnp.arange(len(score))[:, None] == jnp.argmax(jnp.append(stiffest, 0))
        return jnp.maximum(curvature, jnp.where(undamp & settled & ~anchor, 0, damping))

    def solver(self, curvature: Float[Array, "n 1"]) -> Solver:
        """The method, prepared for the ridge problem whose rows have this curvature."""
        system = self.ridge.system.reweighted((self.weights * curvature)[:, 0])
        return Solver.prepare(self.method, dataclasses.replace(self.ridge, system=system))

    def with_classes(self, solver: Solver, p: Float[Array, "n k"], tol: Array | float) -> Coupled:
        """Under softmax loss, the exact curvature at these probabilities."""
        assert self.present is not None
        fields = self.weights, self.loss.rows, self.present, jnp.asarray(tol, p.dtype)
        return Coupled(solver.method, solver.ridge, solver.prepared, p, *fields)

    def _counted(self, x: Array) -> Array:
        return jnp.where(self.weights > 0, x, 0)


def is_cheap(solver: Solver) -> bool:
    """Whether the solver can invert its matrix with no pass over X."""
    return isinstance(solver.factor, Primal)


def is_trusted(solver: Solver) -> Bool[Array, ""] | bool:
    """Whether the solver has a factorisation whose error bound needs no proof."""
    return solver.factor is not None and solver.factor.error < TRUSTED


def newton_step(
    solver: Solver, force: Array, expected: Array, w: Array, dither: Array | float = 1.0
) -> tuple[Step, Float[Array, "n 1"], Report]:
    """The step from `w` to the minimum of the solver's quadratic, and the force it predicts there.

    `force` is the weighted score, and `expected` any estimate of it at the minimum. `dither`
    draws the rounding errors afresh, as in `Factor.correction`.
    """
    ridge, system = solver.ridge, solver.ridge.system
    if is_cheap(solver):
        # Newton's method is its own refinement.
        gradient = ridge.gradient(force * dither, w * dither, 0 * w) / dither
        dw, status = solver.method.precondition(solver.prepared, ridge, gradient)
        dc = divide(system.total(force), system.total_weight)
        step = Step(dw, dc, system.predict(dw, dc))
        report = Report(status, jnp.zeros((), w.dtype), jnp.int32(1))
        return step, force - system.weigh(step.eta), report
    # Where there is no curvature the force cannot change, and the solve would not correct a guess.
    expected = jnp.where(system.row_scale > 0, expected, force)
    gradient = ridge.gradient(expected * dither, w * dither, 0 * w) / dither
    rhs = State(system.unweigh(force - expected), -gradient, -system.total(expected))
    (dr, dw, dc), report = solver.solve(rhs)
    return Step(dw, dc, system.predict(dw, dc)), expected + dr, report

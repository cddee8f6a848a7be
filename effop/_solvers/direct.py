"""Factorise, then refine against the data until the answer stops moving."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from effop._base.ladder import Ladder
from effop._base.status import Status, first_failure, require
from effop._linalg.scaling import column_norms, epsilon, largest
from effop._solvers.base import ACCEPTED_CHANGE, NOISY_CHANGE, Method, Report, Tally, dither_at
from effop._solvers.dual import Dual
from effop._solvers.factor import TRUSTED, Correction, Factor
from effop._solvers.primal import Primal
from effop._solvers.refinement import Progress, Rule, Step, refine
from effop._systems.base import System
from effop._systems.dense import Dense
from effop._systems.equations import Ridge, State
from effop._xla.loops import Flag, when
from effop._xla.platforms import Platform, by_platform, require_memory

_FRESH_DITHER = 0.731  # any factor that no step of the refinement has used
_MATRICES = 12  # held at once, with the buffers that XLA reserves for the fallbacks
_COSTLY = 1000  # entries of X, from which a needless step is worth saving
_NEGLIGIBLE = 100  # rounding errors, for a bound that is some ten times too high
_ROUGH_ASPECT = 3  # on squarer data, the Gram matrix is the lesser part of the work
_ROUGH_TOLERANCE = 8  # rounding errors, which is about what one unrefined solve leaves


class Direct(Method):
    """Exact elimination: Cholesky where that is accurate, QR where it is not, then refinement.

    It costs O(n d min(n, d)), and holds a few matrices of side min(n, d). It is the only method
    for singular problems, where it returns the solution of least norm. `iterations` counts the
    first solve and its refinement steps.

    >>> import effop
    >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
    >>> sol = effop.solve_effective(X, y, lam=0.0, method=effop.Direct())
    >>> round(float(sol.coef[0]), 3), round(float(sol.intercept), 3)
    (2.0, 1.0)
    """

    def init(self, ridge: Ridge) -> Factor:
        require_memory(
            held_entries(ridge.system),
            ridge.system.dtype,
            f"A factorisation of side {matrix_side(ridge.system)}",
            "Use method=CG(), which needs none, in solve_effective or eliminate. Functions that "
            "take no method need fewer features: see screen.",
        )
        return _kind(ridge.system).of(ridge)

    def factor(self, prepared: Factor) -> Factor:
        return prepared

    def precondition(self, prepared: Any, ridge: Ridge, gradient: Array) -> tuple[Array, Array]:
        factor, limit = self.factor(prepared), 1 if Ladder.QR in ridge.ladder else TRUSTED
        return factor.apply(ridge, gradient), require(factor.error < limit, Status.ILL_CONDITIONED)

    def singular(self, prepared: Any) -> Flag:
        return self.factor(prepared).singular

    def solve(self, prepared: Factor, ridge: Ridge, rhs: State) -> tuple[State, Report]:
        return _refined(prepared, ridge, rhs, self.suffices(prepared, ridge, rhs), np.False_)

    def suffices(self, factor: Factor, ridge: Ridge, rhs: State) -> Bool[Array, ""]:
        """Whether the factor's error bound already puts the first solve at rounding level."""
        costly = ridge.system.entries >= _COSTLY
        return costly & ~_cancels(ridge, rhs) & (factor.error <= _NEGLIGIBLE * epsilon(rhs.w))


class Rough(Direct):
    """`Direct` on a Gram matrix of rounded entries, where that repays some more refinement.

    It serves `solve_effective` alone: whatever else reads a factor needs its digits.
    """

    targets: int = eqx.field(static=True)

    def rounding(self, system: System, platform: Platform) -> Any:
        """The cheaper type for this system's Gram matrix, or `None`."""
        if not isinstance(system, Dense):
            return None
        short, long = sorted(system.X.shape)
        # Up to about eight targets, a pass takes as long as reading X does.
        least = platform.rough_side * max(self.targets / 8, 1)
        worthwhile = short >= least and long >= _ROUGH_ASPECT * short
        return platform.rough_types.get(system.dtype.name) if worthwhile else None

    def init(self, ridge: Ridge) -> tuple[Factor, Bool[Array, ""]]:  # type: ignore[override]
        kind = _kind(ridge.system)
        rough = kind.rough(ridge, partial(self.rounding, ridge.system))
        trusted = rough.error < by_platform(
            lambda p: TRUSTED if self.rounding(ridge.system, p) is None else 1,
            partial(jnp.asarray, dtype=rough.error.dtype),
        )
        if Ladder.QR not in ridge.ladder:
            return rough, trusted
        return when(~trusted, lambda: kind.of(ridge), rough), trusted

    def factor(self, prepared: Any) -> Factor:
        return prepared[0]

    def solve(self, prepared: Any, ridge: Ridge, rhs: State) -> tuple[State, Report]:
        factor, rough = prepared
        return _refined(factor, ridge, rhs, self.suffices(factor, ridge, rhs), rough)


class Refined(Direct):
    """`Direct` with at least one refinement step, for residuals whose rank is to be read."""

    def suffices(self, factor: Factor, ridge: Ridge, rhs: State) -> Bool[Array, ""]:
        return jnp.array(False)


def matrix_side(system: System) -> int:
    """The side of the matrix that is factored."""
    return system.n if system.wide else system.d


def held_entries(system: System) -> int:
    """About how many numbers a factorisation holds at its peak."""
    return _MATRICES * matrix_side(system) ** 2


def _kind(system: System) -> type[Primal] | type[Dual]:
    return Dual if system.wide else Primal


def _cancels(ridge: Ridge, rhs: State) -> Flag:
    """On wide data, a right-hand side in w cancels in a way that no factor's bound covers."""
    return jnp.any(rhs.w != 0) if ridge.system.wide else np.False_


def _refined(
    factor: Factor, ridge: Ridge, rhs: State, suffices: Bool[Array, ""], rough: Flag
) -> tuple[State, Report]:
    """Solve, `refine` to rounding level, and judge what is left."""
    system, eps, patient = ridge.system, epsilon(rhs.w), Ladder.QR in ridge.ladder
    usable = rough | (factor.error < (1 if system.exact and patient else TRUSTED))
    rule = Rule(
        tolerance=jnp.where(rough, _ROUGH_TOLERANCE * eps, eps).astype(system.dtype),
        rate=factor.error,
        # A right-hand side that cancels has rounding of its own, as large as a step's.
        calm=jnp.where(_cancels(ridge, rhs), ACCEPTED_CHANGE, NOISY_CHANGE).astype(system.dtype),
        uneven=rough,
        averages=patient,
        extends=Ladder.EXTENDED in ridge.ladder and system.exact,
    )

    def correct(last: Progress, tally: Tally) -> tuple[Step, Tally]:
        dither = dither_at(last.rounds, system.dtype)
        extended = last.extended if rule.extends else np.False_
        found = factor.correction(ridge, rhs, last.z, dither, extended)
        if last.memory is None:
            return Step(found.step, found.size, None), tally
        step, memory = last.memory.next(found, rough & (last.draws == 0))
        return Step(step, found.size, memory), tally

    first = factor.correction(ridge, rhs, None, 1.0, np.False_)
    memory = None if rough is np.False_ else _Conjugate.start(first)
    start = Progress.start(
        Step(first.step, first.size, memory), 1, factor.error, suffices | ~usable
    )
    end, _ = refine(ridge, correct, start, rule, Tally.of())

    # The mean of the draws errs less than one does, but some rounding is common to all.
    allowed = jnp.where(end.draws > 0, 2, 1) * (ACCEPTED_CHANGE if patient else NOISY_CHANGE)
    # Noise along a dependency leaves the fit alone, until its terms cancel to few digits.
    accurate = usable & (end.changes[1] <= allowed) & (end.changes[0] * eps**0.5 <= allowed)
    if Ladder.PREDICTIVE in ridge.ladder and patient:
        accurate = when(
            usable & ~accurate, lambda: _predictions_hold(factor, ridge, rhs, end.z), accurate
        )
    status = require(accurate, Status.ILL_CONDITIONED)
    if system.squared:
        status = first_failure(
            require(~(patient & jnp.isnan(factor.error)), Status.NOT_SEMIDEFINITE),
            require(accurate, Status.ILL_CONDITIONED_GRAM),
        )
    blurred = (end.draws > 0) | _cancels(ridge, rhs) & (end.changes[1] > NOISY_CHANGE)
    left = jnp.maximum(largest(end.residual), jnp.where(blurred, end.changes[1], 0))
    return factor.finish(ridge, rhs, end.z), Report(status, left, end.rounds)


class _Conjugate(NamedTuple):
    """The last direction p, and the correction at the point that it left from.

    The residuals at its two ends differ by `A p`. So refinement becomes preconditioned conjugate
    gradients at no further pass over X, with each line search one step late.
    """

    direction: State
    step: State
    residual: State

    @staticmethod
    def start(first: Correction) -> "_Conjugate":
        return _Conjugate(first.step.zeros(), first.step, first.residual)

    def next(self, found: Correction, wanted: Array) -> tuple[State, "_Conjugate"]:
        """The whole move from the end of p, and the new direction."""
        p, image = self.direction, self.residual.plus(found.residual, times=-1)
        curvature, slope = p.dot(image), p.dot(self.residual)
        # Rounding shows as a curvature that the factor's bound rules out.
        sound = wanted & (curvature > slope / 10) & (curvature < slope * 10)
        inverse = jnp.where(sound, 1 / curvature, 0)
        further = p.dot(found.residual) * inverse
        step = found.step.plus(found.step.plus(self.step, times=-1).scaled(further))
        direction = step.plus(p.scaled(-step.dot(image) * inverse))
        residual = found.residual.plus(image.scaled(-further))
        return direction.plus(p.scaled(further)), _Conjugate(direction, step, residual)


def rounding_step(factor: Factor, ridge: Ridge, rhs: State, z: State) -> State:
    """One more step from a refined solution: a fresh draw of its rounding error."""
    return factor.correction(ridge, rhs, z, _FRESH_DITHER, np.False_).step


def _predictions_hold(factor: Factor, ridge: Ridge, rhs: State, z: State) -> Bool[Array, ""]:
    """Under a small penalty, rounding decides how dependent columns split their weight.

    That moves no prediction, unless a new row breaks the dependency. The norms are unweighted, so
    that held-out rows count.
    """
    system = ridge.system
    moved, fit = system.apply(rounding_step(factor, ridge, rhs, z).w), system.predict(z.w, z.c)
    rounding = _NEGLIGIBLE * epsilon(fit) * column_norms(fit)
    return jnp.all(column_norms(moved) <= ACCEPTED_CHANGE * column_norms(rhs.r - fit) + rounding)

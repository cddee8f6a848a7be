"""A⁻¹ from products alone: conjugate gradients or Richardson's iteration, with error bounds."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from effop._base.status import Status
from effop._linalg.scaling import divide, epsilon, largest
from effop._solvers.base import Tally, iterate
from effop._solvers.lowrank import Splitting
from effop._systems.equations import Normal
from effop._xla.loops import when

Vectors = Float[Array, "d t"]

_PROBE_TOL = 1e-4
_PROBE_ROUNDS = 4
_VANISHED = 1e-3  # a unit normal draw along a null vector is smaller once in a thousand


class Goal(NamedTuple):
    """How well to find a correction x to an answer, `known`, of energy norm `energy`.

    The error must be within `tol` of the corrected answer twice over: in the energy norm (or
    of `cap`, if that is less), and entry by entry, as it is and multiplied by `units`.
    """

    tol: Float[Array, ""] | float
    max_steps: int
    units: Float[Array, " d"]
    known: Vectors | float = 0.0
    energy: Float[Array, " t"] | float = 0.0
    cap: Float[Array, " t"] | float = float("inf")


class Correction(NamedTuple):
    """A solution, its energy norm, and the norm of (M⁻¹A)⁻¹ as conjugate gradients met it."""

    x: Vectors
    energy: Float[Array, " t"]
    gain: Float[Array, " t"]


class _Iterate(NamedTuple):
    x: Vectors
    residual: Vectors
    z: Vectors  # M⁻¹ residual
    past: Float[Array, "m d t"]  # the latest directions
    images: Float[Array, "m d t"]  # A times each, over its curvature
    rho: Float[Array, " t"]  # residualᵀ M⁻¹ residual
    length: Float[Array, " t"]  # the next direction's squared M-norm over rho
    energy: Float[Array, " t"]  # squared
    gain: Float[Array, " t"]
    distance: Float[Array, " t"]


def relative_size(error: Vectors, x: Vectors, units: Float[Array, " d"]) -> Float[Array, " t"]:
    """The largest entry of `error` against that of x: as they are or times `units`, if worse."""
    tiny = jnp.finfo(x.dtype).tiny
    sizes = (largest(error * u) / (largest(x * u) + tiny) for u in (1, units[:, None]))
    return jnp.maximum(*sizes)


def descend(
    multiply: Callable[[Vectors], Vectors],
    precondition: Callable[[Vectors], tuple[Vectors, Float[Array, " t"]]],
    floor: Float[Array, ""] | float,
    rate: Float[Array, ""] | None,
    b: Vectors,
    goal: Goal,
    tally: Tally,
    memory: int = 1,
) -> tuple[Correction, Tally]:
    """Solve `multiply(x) = b` by conjugate gradients, or by Richardson steps of size `rate`.

    `precondition(s)` gives `M⁻¹s` and `sᵀM⁻¹s`. `floor`, a lower bound on the eigenvalues of
    M⁻¹A, turns them into bounds on the error. An estimate from the steps would miss a weak mode
    that b barely touches, such as that of a full set of dummies. The residual is updated and never
    recomputed, so it falls past rounding level: the caller checks against the true one.
    Each direction is made conjugate to the last `memory`; more than one offsets rounding.
    """
    size = largest(b)
    unit = divide(1, size)
    known, before, cap = goal.known * unit[None], goal.energy * unit, divide(goal.cap, size)

    def distance(x: Array, z: Array, rho: Array, energy: Array) -> Array:
        reference = jnp.minimum(jnp.hypot(before, jnp.sqrt(energy)), cap)
        in_energy = jnp.sqrt(rho / floor) / reference
        in_entries = relative_size(z, known + x, goal.units) / floor
        left = jnp.where(rho == 0, 0, jnp.maximum(in_energy, in_entries) / goal.tol)
        return jnp.where(jnp.isfinite(rho), left, jnp.nan)

    def step(last: _Iterate, tally: Tally) -> tuple[_Iterate, Tally]:
        going, p = last.distance > 1, last.z
        # One projection is enough against one direction, and leaves rounding against several.
        for _ in range(min(memory, 2)):
            p -= jnp.sum(last.past * jnp.sum(last.images * p[None], axis=1, keepdims=True), axis=0)
        # Once the directions span the space, only rounding is left of p: start afresh.
        kept = jnp.sum(p * last.residual, axis=0) > last.rho / 100
        p, earlier = jnp.where(kept[None], p, last.z), jnp.where(kept[None, None], last.past, 0)
        image = multiply(p)
        slope, curvature = jnp.sum(p * last.residual, axis=0), jnp.sum(p * image, axis=0)
        tally = tally.spend().require(~going | ~(curvature <= 0), Status.SINGULAR)
        inverse = jnp.where(going, 1 / curvature, 0)
        best = slope * inverse
        alpha = best if rate is None else jnp.where(going, rate, 0)
        x, residual = last.x + alpha[None] * p, last.residual - alpha[None] * image
        z, rho = precondition(residual)
        energy = last.energy + alpha * (2 * slope - alpha * curvature)
        # The trace of the inverse Lanczos matrix is above one over its least eigenvalue.
        gain = last.gain + jnp.abs(best) * last.length
        if rate is not None:
            # A step of twice the best one proves a spectral radius of one or more.
            contracts = ~going | (rate < 2 * (1 - 8 * epsilon(b)) * best)
            tally = tally.require(contracts, Status.DIVERGED)
        past, images = (
            jnp.concatenate([new[None], old])[:memory]
            for new, old in ((p, earlier), (image * inverse[None], last.images))
        )
        length = 1 + jnp.where(going, rho / last.rho, 0) * last.length
        left = jnp.where(going, distance(x, z, rho, energy), last.distance)
        return _Iterate(x, residual, z, past, images, rho, length, energy, gain, left), tally

    memory = memory if rate is None else 0
    x, b, zero = jnp.zeros_like(b), b * unit[None], jnp.zeros_like(size)
    (z, rho), none = precondition(b), jnp.zeros((memory, *b.shape), b.dtype)
    start = _Iterate(x, b, z, none, none, rho, zero + 1, zero, zero, distance(x, z, rho, zero))
    end, tally = iterate(step, lambda state: state.distance, start, tally, goal.max_steps)
    return Correction(end.x * size[None], jnp.sqrt(end.energy) * size, end.gain), tally


class Inverse(eqx.Module):
    """A splitting M, a lower bound on the eigenvalues of M⁻¹A, and Richardson's step if any."""

    splitting: Splitting
    floor: Float[Array, ""]
    rate: Float[Array, ""] | None = None

    @staticmethod
    def of(A: Normal, splitting: Splitting, max_steps: int) -> tuple["Inverse", Tally]:
        """The penalties give the bound. Where one is negligible, a probe has to find it."""
        known = splitting.floor, Tally.of(splitting.passes)
        floor, tally = when(
            has_negligible_penalty(A), lambda: _probe(A, splitting, known[1], max_steps), known
        )
        return Inverse(splitting, jnp.maximum(floor, splitting.floor)), tally

    def correct(self, A: Normal, s: Vectors, goal: Goal, tally: Tally) -> tuple[Correction, Tally]:
        """`A⁻¹s`, as accurately as the goal asks."""
        return descend(A, self.splitting.solve, self.floor, self.rate, s, goal, tally)


def has_negligible_penalty(A: Normal) -> Array:
    """Whether the penalties alone fail to keep A clear of singular."""
    return jnp.any(A.active & (A.penalty < max(10 * epsilon(A.units), 1e-9)))


def _probe(A: Normal, splitting: Splitting, tally: Tally, max_steps: int) -> tuple[Array, Tally]:
    """Solve `Ax = 0` from a random start, which vanishes only if A is definite.

    On the way it meets every mode, also those that a right-hand side barely touches.
    """
    goal = Goal(_PROBE_TOL, max_steps, jnp.ones_like(A.units))
    State = tuple[Vectors, Float[Array, " 1"], Int[Array, ""]]

    def shrink(state: State, tally: Tally) -> tuple[State, Tally]:
        x, gain, rounds = state
        image = A(x)
        rayleigh = divide(jnp.sum(x * image), jnp.sum(x**2))
        tally = tally.spend().require(
            (rayleigh > A.resolution) & (rounds < _PROBE_ROUNDS), Status.SINGULAR
        )
        found, tally = descend(A, splitting.solve, 1.0, None, image, goal, tally)
        return (x - found.x, jnp.maximum(gain, found.gain), rounds + 1), tally

    start = A.noise(1000, 1), jnp.ones(1, A.units.dtype), jnp.int32(0)
    (_, gain, _), tally = iterate(
        shrink, lambda state: jnp.linalg.norm(state[0]) / _VANISHED, start, tally, max_steps
    )
    return 1 / gain[0], tally

"""Paige and Saunders's MINRES, for Hermitian equations that need not be definite."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from effop._base.status import Status
from effop._linalg.scaling import column_norms, divide, epsilon, largest, scaled
from effop._solvers.base import MAX_STEPS, Report, Tally, iterate
from effop._solvers.factor import TRUSTED
from effop._systems.equations import gaussian
from effop._xla.loops import fori_loop

Vectors = Inexact[Array, "d t"]
Numbers = Float[Array, " t"]

_PRODUCT_NOISE = 8  # rounding errors in a true residual
BALANCING_STEPS = 8  # each halves the orders of magnitude between the rows
_BALANCING_PROBES = 8


def equilibrated(row_sizes: Callable[[Array, Array], Array], ones: Float[Array, " d"]) -> Array:
    """Ruiz's units u, for which `diag(u) A diag(u)` has rows of size near one.

    `row_sizes(step, u)` measures the rows of `A diag(u)`.
    """

    def step(k: Array, units: Array) -> Array:
        sizes = units * row_sizes(k, units)
        return units * lax.rsqrt(jnp.where(sizes > 0, sizes, 1))

    return fori_loop(0, BALANCING_STEPS, step, ones)


def balancing(multiply: Callable[[Vectors], Vectors], like: Inexact[Array, " d"]) -> Array:
    """`equilibrated`, by the norms that random products show."""

    def norms(k: Array, units: Array) -> Array:
        signs = jnp.sign(gaussian(k, (len(like), _BALANCING_PROBES), units))
        image = multiply((units[:, None] * signs).astype(like.dtype))
        return column_norms(jnp.abs(image).T) / _BALANCING_PROBES**0.5

    return equilibrated(norms, jnp.ones_like(like.real))


class _Solved(NamedTuple):
    x: Vectors
    residual: Vectors
    norm: Numbers  # of the matrix
    gain: Numbers  # the norm of its inverse, on the Krylov space
    distance: Numbers


def minres(
    multiply: Callable[[Vectors], Vectors], b: Vectors, shift: Inexact[Array, ""]
) -> tuple[Vectors, Report]:
    """Solve `multiply(x) + shift x = b`, for a balanced matrix and a shift that may be complex.

    No bound on the least eigenvalue is known, so it goes on until the true residual is rounding
    noise, as a factorisation's would be. Singular equations get their solution of least norm.
    """
    eps, size = epsilon(b), largest(b)
    b = scaled(b, divide(1, size)[None])

    def restart(last: _Solved, tally: Tally) -> tuple[_Solved, Tally]:
        end, tally = _lanczos(multiply, shift, last, _norms(b), tally)
        residual = b - multiply(end.x) - shift * end.x
        left = divide(_norms(residual), end.norm * _norms(end.x) + _norms(b))
        falling = _norms(residual) < _norms(last.residual) / 2
        distance = jnp.where(falling, left / (_PRODUCT_NOISE * eps), 0)
        return _Solved(end.x, residual, end.norm, jnp.sqrt(end.gain), distance), tally.spend()

    zero = jnp.zeros_like(size)
    start = _Solved(jnp.zeros_like(b), b, zero, zero, zero + 2)
    end, tally = iterate(restart, lambda state: state.distance, start, Tally.of(), MAX_STEPS)
    left, length = _norms(end.residual), _norms(end.x)
    met = left <= eps**0.5 * (end.norm * length + _norms(b))
    tally = tally.require(met & (left * end.gain <= TRUSTED * length), Status.INCONSISTENT)
    return scaled(end.x, size[None]), Report(tally.status, largest(left), tally.steps)


class _Step(NamedTuple):
    """The last two Lanczos vectors v and directions `w = v R⁻¹`, for the QR factors of T."""

    x: Vectors
    v: tuple[Vectors, Vectors]
    w: tuple[Vectors, Vectors]
    beta: Numbers
    rotation: tuple[Array, Array]  # the last cosine and sine
    column: tuple[Array, Array]  # R's next two entries above the diagonal, before that rotation
    left: Numbers  # the residual's norm
    norm: Numbers
    gain: Numbers  # squared
    distance: Numbers


def _lanczos(
    multiply: Callable[[Vectors], Vectors], shift: Array, known: _Solved, b: Numbers, tally: Tally
) -> tuple[_Step, Tally]:
    eps, dtype = epsilon(b), known.x.dtype

    def step(last: _Step, tally: Tally) -> tuple[_Step, Tally]:
        (v, v_before), (w, w_before), (cos, sin) = last.v, last.w, last.rotation
        z = multiply(v) - scaled(v_before, last.beta[None])
        alpha = jnp.sum(v.conj() * z, axis=0).real
        z -= scaled(v, alpha[None])
        beta, diagonal, (far, near) = _norms(z), alpha.astype(dtype) + shift, last.column
        near, pivot = cos.conj() * near + sin * diagonal, sin * near - cos * diagonal
        column = scaled(sin, beta), scaled(-cos, beta)
        inverse = jnp.where(last.distance > 1, divide(1, jnp.hypot(jnp.abs(pivot), beta)), 0)
        cos, sin = scaled(pivot, inverse), beta * inverse
        w_next = scaled(v - near[None] * w - far[None] * w_before, inverse[None])
        x = last.x + scaled(cos.conj(), last.left)[None] * w_next
        norm = jnp.maximum(last.norm, jnp.hypot(jnp.abs(diagonal), jnp.hypot(beta, last.beta)))
        gain, left = last.gain + _norms(w_next) ** 2, sin * last.left
        # Inconsistent equations draw the directions into the null space.
        tally = tally.spend().require(gain * (eps * norm) ** 2 < TRUSTED**2, Status.INCONSISTENT)
        vectors = (scaled(z, divide(1, beta)[None]), v), (w_next, w)
        distance = divide(left, eps * (norm * _norms(x) + b))
        rotation = cos, sin.astype(dtype)
        return _Step(x, *vectors, beta, rotation, column, left, norm, gain, distance), tally

    left, none, zero = _norms(known.residual), jnp.zeros_like(known.x), jnp.zeros_like(b, dtype)
    start = _Step(
        x=known.x,
        v=(scaled(known.residual, divide(1, left)[None]), none),
        w=(none, none),
        beta=jnp.zeros_like(b),
        rotation=(zero - 1, zero),
        column=(zero, zero),
        left=left,
        norm=known.norm,
        gain=known.gain**2,
        distance=known.distance,
    )
    return iterate(step, lambda state: state.distance, start, tally, MAX_STEPS)


def _norms(x: Vectors) -> Numbers:
    return jnp.sqrt(jnp.sum((x * x.conj()).real, axis=0))

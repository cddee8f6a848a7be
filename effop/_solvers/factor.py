"""What a factorisation offers, and the inverse square roots that one is made of."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from effop._base.ladder import Ladder
from effop._linalg.gram import triangle
from effop._linalg.rank import NullSpace, in_units, null_space, project_out, rounding_level
from effop._linalg.roots import inverse_cholesky, inverse_norm, invert_triangle
from effop._linalg.scaling import largest
from effop._systems.base import System
from effop._systems.equations import Ridge, State
from effop._xla.loops import Flag, when

_NOISIEST = 0.8  # of a direction; conjugate gradients then still gain a digit in three steps
TRUSTED = 0.1
"""The largest `error` at which a factor needs no proof from refinement."""


class Correction(NamedTuple):
    """A step towards the solution, the residual that it answers, and that residual's size."""

    step: State
    residual: State
    size: Float[Array, " t"]


class Factor(eqx.Module):
    """An approximate inverse of the ridge equations, whose relative error is at most `error`."""

    if TYPE_CHECKING:  # each kind has these as fields or as properties

        @property
        def error(self) -> Float[Array, ""]: ...
        @property
        def singular(self) -> Flag: ...

    @abc.abstractmethod
    def correction(
        self, ridge: Ridge, rhs: State, z: State | None, dither: Array | float, extended: Flag
    ) -> Correction:
        """The step from `z`, which is `None` at the start, where it would be zero.

        `dither` scales the products and is divided out again. It draws their rounding errors
        afresh, so that the size of the steps shows how far rounding moves the answer.
        """

    @property
    def null(self) -> NullSpace | None:
        """That of the scaled matrix, if the factor has one in the space of the features."""
        return None

    @property
    def nullity(self) -> Int[Array, ""] | int:
        return 0 if self.null is None else jnp.sum(largest(self.null.basis) > 0)

    def apply(self, ridge: Ridge, gradient: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """`A⁺ @ gradient`, unrefined."""
        zero = jnp.zeros((ridge.system.n, gradient.shape[1]), gradient.dtype)
        rhs = State(zero, -gradient, jnp.zeros_like(gradient, shape=gradient.shape[1:]))
        return self.correction(ridge, rhs, None, 1.0, np.False_).step.w

    def finish(self, ridge: Ridge, rhs: State, z: State) -> State:
        """Fill in what the corrections did not carry."""
        return z


def cholesky_or_qr[F: "Factor"](ridge: Ridge, cholesky: F, by_qr: Callable[[], F]) -> F:
    """The first of the two factors that can be trusted, as far as the ladder goes."""
    if Ladder.QR not in ridge.ladder or ridge.system.d == 0:
        return cholesky
    return when(~(cholesky.error < TRUSTED) & (ridge.system.status() == 0), by_qr, cholesky)


def rounding_error(W: Float[Array, "m m"], noise: Float[Array, " m"], length: int) -> Array:
    """The share of the error that a step leaves, if W is the inverse root of a `rough_gram`.

    With ρ² the noise's share of the weakest direction, `EEᵀ` leaves ρ², and the cross terms
    `BEᵀ + EBᵀ` about ρ √(2m / length). Along a dependency the noise is all there is, and ρ ≥ 1.
    """
    share = jnp.where(largest(noise) == 0, 0, inverse_norm(jnp.sqrt(noise)[:, None] * W, steps=4))
    error = jnp.minimum(share + jnp.sqrt(share * 2 * len(W) / length), _NOISIEST)
    return jnp.where(share < _NOISIEST, error, jnp.inf)


class Root(eqx.Module):
    """W with `W @ W.T` the Moore–Penrose inverse, in the caller's units.

    `error` bounds the relative error of a solve, and so the rate at which refinement converges.
    A finite factor proves nothing by itself; a failed one has an error of inf or NaN.
    `log_det` is that of the active block, and `null` is the null space of the scaled matrix, if
    the ladder has the rank rule.
    """

    matrix: Float[Array, "m m"]
    error: Float[Array, ""]
    log_det: Float[Array, ""]
    null: NullSpace | None

    @property
    def singular(self) -> Flag:
        return np.False_ if self.null is None else jnp.any(self.null.basis[:, :1] != 0)


def _log_det(W: Array, units: Array) -> Array:
    logs = jnp.log(jnp.abs(jnp.diagonal(W))), jnp.log(jnp.where(units > 0, units, 1))
    return -2 * (jnp.sum(logs[0]) + jnp.sum(logs[1]))


def _penalty_root(penalty: Array, units: Array) -> Array:
    # Inactive features have a zero row and column; a one on the diagonal keeps them apart.
    return jnp.where(units > 0, jnp.sqrt(penalty) * units, 1)


def cholesky_root(
    gram: Float[Array, "m m"],
    penalty: Float[Array, " m"],
    units: Float[Array, " m"],
) -> Root:
    """Factor `gram` (already scaled by `units`) plus the penalty."""
    diagonal = _penalty_root(penalty, units) ** 2
    # `jnp.diag` would fill a whole matrix with zeros first.
    W = inverse_cholesky(jnp.where(jnp.eye(len(gram), dtype=bool), gram + diagonal[None], gram))
    error, log_det = rounding_level(W) * inverse_norm(W), _log_det(W, units)
    return Root(units[:, None] * W, error, log_det, None)


def unpenalised_null_space(
    rows: Float[Array, "n m"],
    penalty: Float[Array, " m"],
    units: Float[Array, " m"],
    noise: Float[Array, " m"],
    system: System,
) -> NullSpace:
    """The dependencies among unpenalised columns. A penalty, however small, decides its own."""
    free = (penalty == 0) & (units > 0)
    none = NullSpace.none(len(units), units)
    return when(
        jnp.any(free), lambda: null_space(rows, free, system.n, noise * units, system.squared), none
    )


def qr_root(
    rows: Float[Array, "n m"],
    penalty: Float[Array, " m"],
    units: Float[Array, " m"],
    null: NullSpace | None = None,
    squared: bool = False,
) -> Root:
    """Factor `rows.T @ rows` (scaled by `units`) plus the penalty, without forming it."""
    blocks = [rows, jnp.diag(_penalty_root(penalty, units))]
    W = invert_triangle(triangle(*blocks, *([] if null is None else [null.basis.T])))
    error = rounding_level(W) * inverse_norm(W) ** (1 if squared else 0.5)
    matrix, log_det = units[:, None] * W, _log_det(W, units)
    if null is None:
        return Root(matrix, error, log_det, None)
    projected = when(
        jnp.any(null.basis != 0),
        lambda: project_out(in_units(null.basis, units, null.noise), matrix),
        matrix,
    )
    return Root(projected, jnp.where(null.clear, error, jnp.inf), log_det, null)

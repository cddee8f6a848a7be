"""Numerical rank, decided on scaled columns, and null spaces in the caller's units."""

import math
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from effop._linalg.scaling import column_norms, divide, epsilon, largest, scaled
from effop._xla.contract import dot, overlap

# Rank is only meaningful when the smallest kept singular value stands clear of the noise.
_GAP = 30.0
DATA_ROUNDINGS = 2
"""A column that varies by less than this many times `grain` of its size is constant."""


def rounding_level(x: Float[Array, "... m"], rows: int = 0) -> float:
    """The norm of the error that factorising m columns of unit length leaves.

    Measured on QR factorisations, it is 2 ε at 20,000 rows, 8 ε at 200,000 and 22 ε at 2 million.
    """
    return (8 + math.sqrt(x.shape[-1]) + math.sqrt(rows) / 16) * epsilon(x)


def grain(dtype: DTypeLike) -> float:
    """The relative rounding error of stored data. Integers and 16-bit floats are taken as given."""
    return float(np.finfo(dtype).eps) if dtype in (np.float32, np.float64) else 0.0


class Rank(NamedTuple):
    """Which singular values are zero, and how far rounding may have turned their vectors."""

    null: Bool[Array, " m"]
    blur: Float[Array, ""]

    @property
    def clear(self) -> Bool[Array, ""]:
        return ~jnp.any(self.null) | (self.blur * _GAP < 1)


def decide_rank(
    values: Float[Array, " m"],
    vectors: Float[Array, "m m"],
    rows: int,
    noise: Float[Array, " m"] | None,
    squared: bool = False,
) -> Rank:
    """The one rank rule, on the SVD of columns that have at most unit length.

    A singular value is zero if the factorisation's rounding explains it. So is one that the
    rounding of the data, `noise` in each column, explains, provided that the rest stand clear.
    `squared` says that the columns are the root of a Gram matrix, with half of its digits.
    """
    top, power = jnp.maximum(largest(values), 1), 2 if squared else 1
    spectrum, rounding = (values / top) ** power, rounding_level(vectors, rows)

    def below(level: Array | float) -> Rank:
        null = lax.cummin((spectrum < level).astype(jnp.int32), reverse=True) > 0
        worst = jnp.max(jnp.where(null, level, 0).astype(values.dtype), initial=rounding)
        return Rank(null, worst / jnp.min(spectrum, where=~null, initial=1))

    if noise is None:
        return below(rounding)
    # One rounding moves an entry by at most half of `noise`, and typically by a fifth.
    reach = jnp.linalg.norm(vectors * noise[None], axis=1) / (2 * top)
    coarse = below(rounding + reach**power)
    return jax.tree.map(partial(jnp.where, coarse.clear), coarse, below(rounding))


def gram_modes(
    gram: Float[Array, "m m"], units: Float[Array, " m"], rows: int = 0
) -> tuple[Float[Array, " m"], Float[Array, "m m"], Rank]:
    """The singular values and vectors (as rows) of the scaled columns behind a Gram matrix.

    Columns whose `units` are zero count as independent.
    """
    gram = gram * units[:, None] * units[None] + jnp.diag(units == 0).astype(gram.dtype)
    squares, vectors = jnp.linalg.eigh(jnp.nan_to_num(gram))
    values, vectors = jnp.sqrt(jnp.maximum(squares[::-1], 0)), vectors.T[::-1]
    return values, vectors, decide_rank(values, vectors, rows, None, squared=True)


class NullSpace(eqx.Module):
    """Orthonormal null vectors first, then zero columns, so that the shape is static."""

    basis: Float[Array, "m k"]
    noise: Float[Array, ""]
    clear: Bool[Array, ""]

    @property
    def outside(self) -> Bool[Array, " m"]:
        """The columns that take no part in any dependency."""
        return column_norms(self.basis.T) <= self.noise

    @staticmethod
    def of(rank: Rank, vectors: Float[Array, "m m"]) -> "NullSpace":
        return NullSpace(jnp.where(rank.null[:, None], vectors, 0)[::-1].T, rank.blur, rank.clear)

    @staticmethod
    def none(m: int, like: Array) -> "NullSpace":
        return NullSpace(jnp.zeros((m, m), like.dtype), jnp.zeros((), like.dtype), jnp.array(True))


def null_space(
    M: Float[Array, "n m"],
    free: Bool[Array, " m"],
    rows: int,
    noise: Float[Array, " m"] | None = None,
    squared: bool = False,
) -> NullSpace:
    """The null vectors of the `free` columns of M, a root of so many `rows`. See `decide_rank`."""
    pinned = jnp.diag((~free).astype(M.dtype))
    _, values, vectors = jnp.linalg.svd(
        jnp.concatenate([jnp.where(free[None], M, 0), pinned]), full_matrices=False
    )
    noise = None if noise is None else jnp.where(free, noise, 0)
    return NullSpace.of(decide_rank(values, vectors, rows, noise, squared), vectors)


def _echelon(vectors: Float[Array, "d k"], used: Bool[Array, " k"]) -> Float[Array, "d k"]:
    """A basis of the leading `used` vectors' span, with an identity on its largest rows."""
    k = vectors.shape[1]
    packed, _, order = lax.linalg.lu(scaled(vectors, divide(1, largest(vectors))[None]))
    identity = jnp.eye(len(packed), k, dtype=vectors.dtype)
    lower = jnp.where(used[None], jnp.tril(packed, -1), 0) + identity
    pivots = jnp.where(used[:, None], lower[:k], 0)
    echelon = lax.linalg.triangular_solve(pivots, lower, lower=True, unit_diagonal=True)
    return jnp.where(used[None], echelon, 0)[jnp.argsort(order)]


def in_units(
    vectors: Float[Array, "d k"], units: Float[Array, " d"], noise: Float[Array, ""]
) -> Float[Array, "d k"]:
    """An orthonormal basis of `units * vectors`, padded with zero columns as `vectors` is.

    Rounding noise on a column of tiny scale would swamp a null vector once rescaled. In
    echelon form each vector names one dependency, and its noise can be told apart and zeroed.
    Dependencies that share such a column become nearly parallel, so they are pivoted again.
    """
    used = largest(vectors) > 0
    echelon = _echelon(vectors, used)
    rescaled = scaled(jnp.where(jnp.abs(echelon) > noise / 4, echelon, 0), units[:, None])
    return jnp.where(used[None], jnp.linalg.qr(_echelon(rescaled, used))[0], 0)


def project_out(basis: Float[Array, "d k"], x: Float[Array, "d t"]) -> Float[Array, "d t"]:
    """Remove the span of an orthonormal basis. The second pass removes the first's rounding."""
    for _ in range(2):
        x = x - dot(basis, overlap(basis, x))
    return x

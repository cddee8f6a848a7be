"""Every matrix product in effop. Full precision is bound here: `@` is TF32 on a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

_LARGE = 2**16  # entries
_THIN = 32  # columns


def reaches(x: Array, entries: int) -> bool:
    """Whether x has this many entries. A size that `jax.export` leaves open counts as small."""
    return not jax.export.is_symbolic_dim(x.size) and x.size >= entries


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def _general(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    dimensions = (((a_axis,), (b_axis,)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision=lax.Precision.HIGHEST)


def _contract(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    if b.ndim == 2 and b_axis == 1 and len(b) == 1:
        b, b_axis = b.T, 0
    if a.ndim == 2 and reaches(a, _LARGE) and b_axis == 0 and 0 < b.size <= _THIN * len(b):
        return _thin(a, b.reshape(len(b), -1), a_axis).reshape(a.shape[1 - a_axis], *b.shape[1:])
    if b.ndim == 2 and b.shape[1 - b_axis] == 1:
        return _general(a, b.reshape(-1), a_axis, 0)[..., None]
    return _general(a, b, a_axis, b_axis)


def _thin(a: Float[Array, "_ _"], b: Float[Array, "k t"], axis: int) -> Float[Array, "m t"]:
    """A product that is bound by reading `a`, in the forms that XLA runs at memory speed.

    On a CPU, one column is up to twenty times slower than two, and `aᵀb` than `(bᵀa)ᵀ`.
    """
    t = b.shape[1]
    b = jnp.pad(b, ((0, 0), (0, int(t == 1))))
    if axis == 1:
        return _general(a, b, 1, 0)[:, :t]
    return lax.optimization_barrier(_general(lax.optimization_barrier(b.T), a, 1, 0))[:t].T


def dot(a: Float[Array, "*m k"], b: Float[Array, "k *n"]) -> Float[Array, "..."]:
    """`a @ b` for vectors and matrices."""
    return _contract(a, b, a.ndim - 1, 0)


def inner(a: Float[Array, "k *m"], b: Float[Array, "k *n"]) -> Float[Array, "..."]:
    """`a.T @ b` for vectors and matrices."""
    return _contract(a, b, 0, 0)


def overlap(a: Inexact[Array, "k m"], b: Inexact[Array, "k n"]) -> Inexact[Array, "m n"]:
    """`aᴴb`."""
    return inner(a.conj(), b)


def hermitian_part(a: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """`(a + aᴴ) / 2`."""
    return (a + a.conj().T) / 2


def outer(a: Float[Array, "m k"], b: Float[Array, "n k"]) -> Float[Array, "m n"]:
    """`a @ b.T`, the fastest layout on a CPU."""
    return _contract(a, b, 1, 1)


@jax.custom_jvp
def weighted_gram(rows: Float[Array, "n d"], weights: Float[Array, " n"] | None) -> Array:
    """`rows.T @ S @ rows`. Its derivative in the rows is one product, by symmetry, and not two."""
    return inner(rows if weights is None else weights[:, None] * rows, rows)


@weighted_gram.defjvp
def _weighted_gram_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (rows, weights), (change, reweighting) = primals, tangents
    if weights is not None:
        change = weights[:, None] * change + reweighting[:, None] / 2 * rows
    half = inner(change, rows)
    return weighted_gram(rows, weights), half + half.T


def subtract_dot(total: Float[Array, " t"], a: Float[Array, " k"], b: Float[Array, "k t"]) -> Array:
    """`total - a @ b`, for when they cancel: the leading bits multiply and add up exactly."""
    kind = jnp.finfo(b.dtype)
    lead_a, lead_b = (
        lax.reduce_precision(lax.stop_gradient(x), kind.nexp, kind.nmant // 4) for x in (a, b)
    )
    return (total - dot(lead_a, lead_b)) - (dot(lead_a, b - lead_b) + dot(a - lead_a, b))


@jax.custom_jvp
def orthonormal_basis(a: Float[Array, "m k"]) -> Float[Array, "m k"]:
    """Q of a QR factorisation. JAX's own derivative would multiply at the default precision."""
    return jnp.linalg.qr(a)[0]


@orthonormal_basis.defjvp
def _orthonormal_basis_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    with jax.default_matmul_precision("highest"):
        return jax.jvp(lambda a: jnp.linalg.qr(a)[0], primals, tangents)

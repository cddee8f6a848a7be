"""Inverse square roots W, with `W @ W.T` the inverse of a positive definite matrix."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from effop._xla.contract import dot, inner, outer
from effop._xla.platforms import by_platform


def invert_triangle(R: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The inverse of an upper triangular matrix."""
    identity = jnp.eye(R.shape[0], dtype=R.dtype)
    return lax.linalg.triangular_solve(R, identity, left_side=True, lower=False)


def solve_with_root(R: Inexact[Array, "m m"], b: Inexact[Array, "m t"]) -> tuple[Array, Array]:
    """`(RᴴR)⁻¹b` for upper triangular R, and its product with b in each column."""
    solve = partial(lax.linalg.triangular_solve, R.T, left_side=True, lower=True)  # by columns
    half = solve(b.conj())
    return solve(half.conj(), transpose_a=True), jnp.sum((half * half.conj()).real, axis=0)


def inverse_cholesky(A: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The upper triangular inverse root; NaN where the factorisation breaks down.

    Each level eliminates the leading block and recurses on its Schur complement, which turns
    nearly all the work into matrix products.
    """
    return by_platform(lambda p: (min(p.leaf, len(A)), p.tile), lambda sizes: _recurse(A, *sizes))


def _recurse(A: Float[Array, "m m"], leaf: int, tile: int) -> Float[Array, "m m"]:
    m = len(A)
    if m <= leaf:
        return invert_triangle(lax.linalg.cholesky(A, symmetrize_input=False).T)
    k = round(m / 2 / tile) * tile
    lead = _recurse(A[:k, :k], leaf, tile)
    coupling = dot(A[k:, :k], lead)
    trail = _recurse(A[k:, k:] - outer(coupling, coupling), leaf, tile)
    corner = -dot(outer(lead, coupling), trail)
    return jnp.block([[lead, corner], [jnp.zeros((m - k, k), A.dtype), trail]])


def inverse_norm(W: Float[Array, "m m"], steps: int = 1) -> Float[Array, ""]:
    """An estimate of ‖W‖², one over the matrix's smallest eigenvalue, by power steps."""
    if W.size == 0:
        return jnp.zeros((), W.dtype)
    x = W[:, jnp.argmax(jnp.sum(W**2, axis=0))]
    for _ in range(steps - 1):
        x = dot(W, inner(W, x / jnp.sum(x**2)))
    return jnp.sum(inner(W, x) ** 2) / jnp.sum(x**2)

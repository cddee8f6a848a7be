"""M = diagonal + LLᵀ, an approximation of A from a few block products. It is differentiable."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._linalg.scaling import epsilon, largest
from effop._systems.base import System
from effop._systems.equations import Normal, gaussian
from effop._xla.contract import dot, inner, orthonormal_basis
from effop._xla.loops import cond, fori_loop

_BLOCK = 64
_MAX_RANK = 512
_FREE_ENTRIES = 2**22  # a sketch of this size is cheap, however few entries X stores
_FREE_SPARSE_ENTRIES = 2**18  # a larger one would dwarf the products
_DIAGONAL_NOISE = 32  # roundings of the unit diagonal
_HEADROOM = 100  # between rounding and what the projections leave of the strongest mode
_POWER_STEPS = 12
_POWER_VECTORS = 8
_SMALLEST_OVERLAP = 0.3  # that many normal draws have a smaller norm with probability 2e-7


class Splitting(eqx.Module):
    """`M = diag(diagonal) + L @ L.T`, where `LLᵀ ⪯ G` and M has the diagonal of A.

    `basis` is an orthonormal basis of `[L / √diagonal; I]`. `floor` is a lower bound on the
    eigenvalues of M⁻¹A, and `passes` counts the products that went into L.
    """

    active: Bool[Array, " d"]
    diagonal: Float[Array, " d"]
    L: Float[Array, "d k"]
    basis: Float[Array, "d+k k"]
    floor: Float[Array, ""]
    passes: Int[Array, ""]

    @staticmethod
    def diagonal_of(A: Normal) -> "Splitting":
        """The diagonal alone, which is the identity."""
        empty = jnp.zeros((A.system.d, 0), A.units.dtype)
        ones = jnp.ones_like(A.units)
        return Splitting(A.active, ones, empty, empty, _floor(A, ones), jnp.int32(0))

    @staticmethod
    def adaptive(A: Normal, enough: float) -> "Splitting":
        """Grow L until a block finds no mode stronger than `enough` times the diagonal."""
        width, blocks = _capacity(A.system)
        if blocks == 0:
            return Splitting.diagonal_of(A)
        L, _, _, diagonal, passes, _ = _sketch(A, width, blocks, enough)
        stacked = [L * lax.rsqrt(diagonal)[:, None], jnp.eye(L.shape[1], dtype=L.dtype)]
        basis = orthonormal_basis(jnp.concatenate(stacked))
        return Splitting(A.active, diagonal, L, basis, _floor(A, diagonal), passes)

    def solve(self, s: Float[Array, "d t"]) -> tuple[Float[Array, "d t"], Float[Array, " t"]]:
        """`M⁻¹s` and `sᵀM⁻¹s`.

        Woodbury's formula is one projection off `basis`. Its rounding errors would swamp the
        strong modes in float32, and a second projection removes them.
        """
        (d, k), root = self.L.shape, jnp.where(self.active, lax.rsqrt(self.diagonal), 0)[:, None]
        x = jnp.pad(root * s, ((0, k), (0, 0)))
        half = self._project(x)
        return root * self._project(half)[:d], jnp.sum(half**2, axis=0)

    def radius_bound(self, A: Normal) -> tuple[Float[Array, ""], int]:
        """An upper bound on the spectral radius of `I − M⁻¹A`, and the products that it took.

        The growth of the last power step would bound it from below. The total growth bounds it
        from above, unless the random start all but misses the top mode.
        """

        @jax.checkpoint
        def power_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            s, log_growth = state
            z, squares = self.solve(s)
            # Scaling by the norm just found keeps s in range, so the norms multiply up.
            norm = jnp.sqrt(jnp.sum(squares) + epsilon(s) ** 4)
            return (s - A(z)) / norm, log_growth + jnp.log(norm)

        modes = gaussian(_MAX_RANK, (self.L.shape[1], _POWER_VECTORS), self.L)
        start = jnp.sqrt(self.diagonal)[:, None] * A.noise(_MAX_RANK + 1, _POWER_VECTORS) + dot(
            self.L, modes
        )
        _, log_growth = fori_loop(0, _POWER_STEPS, power_step, (start, jnp.zeros((), start.dtype)))
        return jnp.exp(
            (log_growth - math.log(_SMALLEST_OVERLAP)) / (_POWER_STEPS - 1)
        ), _POWER_STEPS

    def _project(self, x: Float[Array, "d+k t"]) -> Float[Array, "d+k t"]:
        return x - dot(self.basis, inner(self.basis, x)) if self.basis.size else x


def _floor(A: Normal, diagonal: Float[Array, " d"]) -> Float[Array, ""]:
    """A ⪰ Λ + LLᵀ, which differs from M on the diagonal alone."""
    return jnp.min(jnp.where(A.active, A.penalty / diagonal, 1), initial=1)


def _capacity(system: System) -> tuple[int, int]:
    """The width of a block and the most blocks, so that the sketch is no larger than X."""
    n, d = system.n, system.d
    width = min(_BLOCK, d)
    if width == 0 or (n == 0 and not system.squared):
        return 0, 0
    free = _FREE_SPARSE_ENTRIES if system.sparse else _FREE_ENTRIES
    affordable = min(_MAX_RANK, max(system.entries, free) // max(n, d))
    rank = d if system.squared else min(n, d)
    # A spare block picks up the weak modes that rounding hid behind the strong ones.
    return width, min(affordable // width, -(-rank // width) + 1)


class _Sketch(NamedTuple):
    L: Float[Array, "d k"]
    Q: Float[Array, "blocks n b"]
    direction: Float[Array, "d b"]
    diagonal: Float[Array, " d"]
    passes: Int[Array, ""]
    growing: Bool[Array, ""]


def _sketch(A: Normal, width: int, blocks: int, enough: float) -> _Sketch:
    """Block Nyström steps on `G − LLᵀ`, each tested along the modes that the last one found.

    Given rows, it keeps `L = XᵀQ` with `QQᵀ ⪯ I`, which resolves twice as many digits.
    """
    system, dtype, eps = A.system, A.units.dtype, epsilon(A.units)
    units, noise = A.units[:, None], _DIAGONAL_NOISE * eps

    def from_rows(test: Array, Q: Array, used: Array) -> tuple[Array, Array, Array]:
        def less_known(q: Array) -> Array:
            def remove(k: Array, left: Array) -> Array:
                return cond(k < used, lambda: left - dot(Q[k], inner(Q[k], q)), lambda: left)

            return fori_loop(0, blocks - 1, jax.checkpoint(remove, prevent_cse=False), q)

        q = less_known(system.row_scale * system.apply(units * test))
        level = lax.stop_gradient(jnp.sum(q**2) / width)
        # The shift leaves weak directions short of unit length. A second step restores them.
        q = fori_loop(0, 2, lambda _, q: _nystrom(q, q, less_known(q)), q)
        block = units * system.apply_transposed(system.row_scale * q)
        return block, q, jnp.minimum(jnp.maximum(level, system.d * (_HEADROOM * eps) ** 2), noise)

    def grow(last: _Sketch) -> _Sketch:
        random = gaussian(last.passes, (system.d, width), A.units) / system.d**0.5
        test = orthonormal_basis(last.direction + 0.1 * random)
        if system.squared:
            image = A.gram_product(test)
            block = _nystrom(test, image, image - dot(last.L, inner(last.L, test)))
            q, level = test[:0], jnp.asarray(noise, dtype)
        else:
            block, q, level = from_rows(test, last.Q, last.passes)
        L = lax.dynamic_update_slice_in_dim(last.L, block, last.passes * width, axis=1)
        Q = lax.dynamic_update_index_in_dim(last.Q, q, last.passes, axis=0)
        # Where this difference is lost in rounding, the level that the test met stands in.
        remainder = 1 - A.penalty - jnp.sum(L**2, axis=1)
        diagonal = jnp.where(
            A.active, A.penalty + jnp.where(remainder > noise, remainder, level), 1
        )
        direction = block / diagonal[:, None]
        strength = jnp.linalg.eigvalsh(lax.stop_gradient(inner(block, direction)))[-1]
        direction *= lax.rsqrt(jnp.sum(direction**2, axis=0) + eps**2)[None]
        # The first block is blind, and can miss a lone strong mode among many features.
        growing = (last.passes == 0) | (strength > enough)
        return _Sketch(L, Q, direction, diagonal, last.passes + 1, growing)

    @jax.checkpoint
    def step(_: Array, last: _Sketch) -> _Sketch:
        return cond(last.growing, lambda: grow(last), lambda: last)

    start = _Sketch(
        L=jnp.zeros((system.d, blocks * width), dtype),
        Q=jnp.zeros((blocks, 0 if system.squared else system.n, width), dtype),
        direction=jnp.zeros((system.d, width), dtype),
        diagonal=jnp.ones(system.d, dtype),
        passes=jnp.int32(0),
        growing=jnp.array(True),
    )
    return fori_loop(0, blocks, step, start)


def _nystrom(
    test: Float[Array, "m b"], image: Float[Array, "m b"], left: Float[Array, "m b"]
) -> Float[Array, "m b"]:
    """More columns for a root of a semidefinite matrix, from its product `image` with `test`.

    `left` is the part of that product which the columns so far do not explain.
    """
    core = inner(test, left)
    core, identity = (core + core.T) / 2, jnp.eye(len(core), dtype=core.dtype)
    # Rounding shows as negative eigenvalues. A shift well above it errs towards a smaller root.
    values = jnp.linalg.eigvalsh(lax.stop_gradient(core))
    lengths = [largest(jnp.linalg.norm(lax.stop_gradient(x), axis=0)) for x in (test, image)]
    size = jnp.maximum(lengths[0] * lengths[1], values[-1])
    shift = 4 * jnp.maximum(-values[0], 0) + 8 * epsilon(core) * size
    root = lax.linalg.cholesky(core + jnp.where(shift > 0, shift, 1) * identity)
    return lax.linalg.triangular_solve(root, left, lower=True, transpose_a=True)

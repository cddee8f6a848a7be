"""Σ B Bᵀ over a stream of blocks B, as a matrix or as its triangular square root."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from effop._linalg.rank import rounding_level
from effop._linalg.scaling import divide
from effop._xla.contract import einsum
from effop._xla.loops import Size
from effop._xla.platforms import Platform, by_platform
from effop._xla.sharding import shard_count

Stream = Callable[[Callable[[Any, Array], Any], Any, Size], Any]
"""`stream(step, init, size)` folds `step(carry, B)` over blocks of about `size` columns."""

_ROOT_DEPTH = 1024  # with fewer rows, a QR factorisation spends its time on the triangle so far
_PANEL = 256  # narrower products are less efficient, and each has to be compiled


def streamed_gram(stream: Stream, m: int, length: int, dtype: DTypeLike) -> Float[Array, "m m"]:
    """The sum of `B @ B.T`, over `length` columns in all."""
    return rough_gram(stream, m, length, dtype, lambda _: None)[0]


def rough_gram(
    stream: Stream, m: int, length: int, dtype: DTypeLike, rounding: Callable[[Platform], Any]
) -> tuple[Float[Array, "m m"], Float[Array, " m"]]:
    """The same for B + E, which is B rounded to the platform's cheaper type, if it has one.

    With it comes a diagonal N for which `E @ E.T ⪯ N`, in the mean if the rounding is random.
    """

    def plan(platform: Platform) -> tuple:
        cheap, tile = rounding(platform), platform.tile
        count = min(max(min(round(2 * m / _PANEL), 4), round(m / _PANEL), 1), platform.panels)
        edges = [round(m * k / count / tile) * tile for k in range(count)] + [m]
        depth = max(platform.gram_depth, int(length / platform.gram_products))
        return cheap, edges, min(depth, max(length, 1))

    return by_platform(plan, lambda choice: _lower_blocks(stream, dtype, *choice))


def _lower_blocks(
    stream: Stream, dtype: DTypeLike, cheap: Any, edges: list[int], depth: int
) -> tuple[Array, Array]:
    """XLA has no symmetric product, so skip the blocks above the diagonal by hand."""
    spans = [slice(lo, hi) for lo, hi in zip(edges, edges[1:], strict=False)]
    product = partial(
        lax.dot_general,
        dimension_numbers=(((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=dtype
        if cheap is None
        else "int32"
        if cheap is jnp.int8
        else "float32",
    )

    def step(carry: tuple[list, Array], B: Array) -> tuple[list, Array]:
        (blocks, noise), unit = carry, None
        if cheap is not None:
            B, unit, variance = _rounded(B, cheap)
            unit, noise = unit.astype(dtype), noise + variance.astype(dtype)
        # The barrier stops XLA from recomputing a panel for every product that reads it.
        panels = lax.optimization_barrier([B[span] for span in spans]) if spans[1:] else [B]

        def term(i: int, j: int) -> Array:
            block = product(panels[i], panels[j]).astype(dtype)
            return block if unit is None else block * unit[spans[i], None] * unit[None, spans[j]]

        return [[x + term(i, j) for j, x in enumerate(row)] for i, row in enumerate(blocks)], noise

    sizes, order = np.diff(edges).tolist(), range(len(spans))
    zeros = [[jnp.zeros((sizes[i], sizes[j]), dtype) for j in range(i + 1)] for i in order]
    blocks, noise = stream(step, (zeros, jnp.zeros(edges[-1], dtype)), depth)
    rows = [[blocks[i][j] if j <= i else blocks[j][i].T for j in order] for i in order]
    return jnp.block(rows), noise


def _rounded(B: Float[Array, "m k"], cheap: Any) -> tuple[Array, Array, Array]:
    """B in a cheap type, the unit of each row, and the bound on the row's squared errors."""
    B, (m, k) = B.astype(jnp.float32), B.shape
    top = jnp.maximum(jnp.max(B, axis=1), -jnp.min(B, axis=1))  # faster than that of |B|
    if cheap is not jnp.int8:
        # Errors of ε/2 in every entry may all line up, and float32's sums add their own.
        level = m * float(jnp.finfo(cheap).eps) ** 2 / 4 + rounding_level(B.T)
        squares = level * jnp.sum(B**2, axis=1)
        return (B * divide(1, top)[:, None]).astype(cheap), top, squares
    # Rounding to nearest would err alike in similar columns, such as a full set of dummies, and so
    # hide that they are dependent. Rounding at random errs independently, by a variance below ¼.
    unit = top / 126
    rows, columns = np.split(np.random.default_rng(0).integers(2**32, size=m + k, dtype="u4"), [m])
    uniform = (jnp.asarray(rows | 1)[:, None] * jnp.asarray(columns)[None]).astype(
        B.dtype
    ) / 2.0**32
    return jnp.floor(B * divide(1, unit)[:, None] + uniform).astype(cheap), unit, k * unit**2 / 4


def triangle(*row_blocks: Float[Array, "_ m"]) -> Float[Array, "m m"]:
    """R in the QR factorisation of the stacked blocks, which hold at least m rows."""
    return jnp.linalg.qr(jnp.concatenate(row_blocks), mode="r")


def tall_qr(A: Float[Array, "n m"]) -> tuple[Float[Array, "n m"], Float[Array, "m m"]]:
    """Q and R. Each device factors its own rows, and only their triangles meet (Demmel's TSQR)."""
    (n, m), count = A.shape, shard_count(A, len(A))
    if count == 1 or n < count * m or m == 0:
        return jnp.linalg.qr(A)
    local, triangles = jnp.linalg.qr(A.reshape(count, -1, m))
    mixing, R = jnp.linalg.qr(lax.collapse(triangles, 0, 2))
    return einsum("sij,sjk->sik", local, mixing.reshape(count, m, m)).reshape(n, m), R


class _Triangle(NamedTuple):
    """A carry that devices merge by factorising again, where others are summed."""

    R: Float[Array, "m m"]

    def absorb(self, others: "_Triangle") -> "_Triangle":
        return _Triangle(triangle(self.R, lax.collapse(others.R, 0, 2)))


def streamed_root(stream: Stream, m: int, dtype: DTypeLike) -> Float[Array, "m m"]:
    """Triangular R with `R.T @ R` the sum of `B @ B.T`. The condition number is not squared."""
    size = max(2 * m, _ROOT_DEPTH)
    start = _Triangle(jnp.zeros((m, m), dtype))
    return stream(lambda last, B: _Triangle(triangle(last.R, B.T)), start, size).R

"""Dense rows, centred on the fly: a large X is never copied."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from effop._linalg.gram import rough_gram, streamed_gram, streamed_root
from effop._linalg.rank import grain
from effop._linalg.scaling import all_zero, column_norms, divide, epsilon, largest, on_grid
from effop._systems.base import System, usable_rows
from effop._systems.centring import ColumnStatistics, frozen_statistics
from effop._xla.contract import dot, einsum, inner, reaches
from effop._xla.derivatives import lean_product
from effop._xla.loops import Flag, Size, chunk_length, fold_chunks, map_chunks, when
from effop._xla.platforms import by_platform
from effop._xla.programs import in_whole_batch
from effop._xla.sharding import vary, varying_axes

_LARGE = 2**20  # entries
_SAFE_MEAN = 8.0  # in standard deviations: beyond it, centring after a product costs digits


def _centred(X: Array, usable: Array | None, centre: Array, tail: Array) -> Array:
    block = X.astype(centre.dtype) - centre[None] - tail[None]
    return block if usable is None else jnp.where(usable[:, None], block, 0)


def _row_major(block: Array) -> Array:
    """QR reads columns, and XLA would oblige it with a transposed copy of the whole of X."""
    return lax.optimization_barrier(block.ravel()).reshape(block.shape)


class Dense(System):
    """Rows in an array of any real dtype, cast a chunk at a time."""

    X: Array
    weights: Float[Array, " n"] | None
    usable: Bool[Array, " n"] | None
    centre: Float[Array, " d"]
    tail: Float[Array, " d"]
    norms: Float[Array, " d"]
    intercept: bool = eqx.field(static=True)
    inherited: Float[Array, " d"] | None = eqx.field(default=None, kw_only=True)  # `noise`

    @staticmethod
    def build(
        X: Array, weights: Float[Array, " n"] | None, intercept: bool, dtype: DTypeLike
    ) -> "Dense":
        """Differentiable in X alone: the solution does not depend on the centre or the norms."""
        values, weights = lax.stop_gradient((X, weights))
        found = frozen_statistics(values, weights, intercept, dtype)
        usable = usable_rows(values, weights)
        return Dense(X, weights, usable, found.centre, found.tail, found.norms, intercept)

    @property
    def ones(self) -> Float[Array, " n"]:
        return jnp.full(self.X.shape[0], self.intercept, self.dtype)

    @property
    def noise(self) -> Float[Array, " d"]:
        if self.inherited is not None:
            return self.inherited
        return grain(self.X.dtype) * self.uncentred_norms

    def with_data(self, X: Any) -> "Dense":
        return dataclasses.replace(self, X=X)

    def reweighted(self, weights: Float[Array, " n"]) -> "Dense":
        X, before = lax.stop_gradient(self.X), self.row_scale[:, 0] ** 2
        # Newton's first curvature is a constant, which leaves the means where they are.
        ratio = divide(largest(weights), largest(before))
        uniform = jnp.all(jnp.abs(weights - ratio * before) <= 4 * epsilon(weights) * weights)
        found = when(
            ~uniform,
            lambda: frozen_statistics(X, weights, self.intercept, self.dtype),
            ColumnStatistics(self.centre, self.tail, self.norms * jnp.sqrt(ratio)),
        )
        return dataclasses.replace(
            self, weights=weights, centre=found.centre, tail=found.tail, norms=found.norms
        )

    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        return self._product(w, transposed=False)

    def apply_transposed(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        return self._product(r, transposed=True)

    def apply_transposed_finely(self, r: Float[Array, "n t"], extended: Flag) -> Array:
        return when(extended, lambda: _extended_product(self, r), self.apply_transposed(r))

    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        return _centred(self.X[:, indices], self.usable, self.centre[indices], self.tail[indices])

    def dense(self) -> Float[Array, "n d"]:
        return _centred(self.X, self.usable, self.centre, self.tail)

    def gram(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        return streamed_gram(partial(self.fold_rows, scale), self.d, self.n, self.dtype)

    def gram_root(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        def stream(step: Callable, init: Any, size: Size) -> Any:
            return self.fold_rows(scale, lambda R, B: step(R, _row_major(B.T).T), init, size)

        return streamed_root(stream, self.d, self.dtype)

    def kernel(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        return streamed_gram(partial(self.fold_columns, scale, None), self.n, self.d, self.dtype)

    def kernel_root(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        return streamed_root(partial(self.fold_columns, scale, None), self.n, self.dtype)

    def rough_square(self, scale: Float[Array, " d"], rounding: Callable) -> tuple[Array, Array]:
        """`kernel` if the rows are wide and `gram` if not, as a `rough_gram`."""
        stream = (
            partial(self.fold_columns, scale, None) if self.wide else partial(self.fold_rows, scale)
        )
        return rough_gram(stream, min(self.X.shape), max(self.X.shape), self.dtype, rounding)

    def fold_rows(self, scale: Array, step: Callable, init: Any, size: Size) -> Any:
        """Stream `(√S X diag(scale)).T`, a few rows of X at a time."""

        def visit(
            carry: Any, fresh: Array, X: Array, usable: Array, root: Array, *rest: Array
        ) -> Any:
            centre, tail, scale = rest
            root = jnp.where(fresh[:, None], root, 0)
            return step(carry, (_centred(X, usable, centre, tail) * root * scale[None]).T)

        arrays = (self.X, self.usable, self.row_scale, self.centre, self.tail, scale)
        return fold_chunks(visit, init, arrays, (0, 0, 0, None, None, None), size)

    def fold_columns(
        self, scale: Array, below: Array | None, step: Callable, init: Any, size: Size
    ) -> Any:
        """Stream `√S X diag(scale)`, a few columns at a time, with the rows `below` appended."""

        def visit(
            carry: Any, fresh: Array, X: Array, usable: Array, root: Array, *rest: Array
        ) -> Any:
            centre, tail, scale, below = rest
            block = _centred(X, usable, centre, tail) * root
            if below is not None:
                block = jnp.concatenate([block, below])
            return step(carry, block * jnp.where(fresh, scale, 0)[None])

        arrays = (self.X, self.usable, self.row_scale, self.centre, self.tail, scale, below)
        return fold_chunks(visit, init, arrays, (1, None, None, 0, 0, 0, 1), size)

    def _product(self, v: Array, transposed: bool) -> Array:
        if not reaches(self.X, _LARGE):
            return _copying_product(self, v, transposed)
        return lean_product(_fusing_product, _lean_product, self, v, transposed)


def _copying_product(rows: Dense, v: Array, transposed: bool) -> Array:
    block = rows.dense()
    return inner(block, v) if transposed else dot(block, v)


def _fusing_product(rows: Dense, v: Array, transposed: bool) -> Array:
    """With few columns, the outer products in X's gradient then fuse into a single array."""
    if not 0 < v.shape[1] <= 4:
        return _copying_product(rows, v, transposed)
    block = rows.dense()
    subscripts = "nd,n->d" if transposed else "nd,d->n"
    return jnp.stack([einsum(subscripts, block, x) for x in v.T], axis=1)


def _over_chunks(rows: Dense, product: Callable, v: Array, transposed: bool, *more: Array) -> Array:
    """Join `product(X, usable, centre, tail, *more, v)` over chunks. `more` are by column."""
    n, d = rows.X.shape
    by_rows, size = n >= d, chunk_length(rows.X, copies=1 + 2 * len(more))
    arrays = (rows.X, rows.usable, rows.centre, rows.tail, *more)
    axes = (0, 0, *[None] * (2 + len(more))) if by_rows else (1, None, *[0] * (2 + len(more)))
    if by_rows != transposed:
        return map_chunks(product, (*arrays, v), (*axes, None), size)

    def add(total: Array, fresh: Array, *chunks: Array) -> Array:
        return total + product(*chunks[:-1], jnp.where(fresh[:, None], chunks[-1], 0))

    zero = jnp.zeros((d if transposed else n, v.shape[1]), v.dtype)
    return fold_chunks(add, zero, (*arrays, v), (*axes, 0), size)


def _chunked_product(rows: Dense, v: Array, transposed: bool) -> Array:
    product = inner if transposed else dot
    return _over_chunks(rows, lambda *a: product(_centred(*a[:4]), a[4]), v, transposed)


def _extended_product(rows: Dense, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
    """`X.T @ r` by Ozaki's splitting: leading parts of half the digits add up exactly."""
    half = 2 * epsilon(r) ** 0.5
    lead = on_grid(r, half * column_norms(r)[None])
    t = r.shape[1]

    def product(X: Array, usable: Any, centre: Array, tail: Array, grid: Array, r: Array) -> Array:
        X, zero = X.astype(centre.dtype), jnp.zeros_like(tail)
        X_lead, centre_lead = on_grid(X, grid[None]), on_grid(centre, grid)
        rest = inner(_centred(X - X_lead, usable, centre - centre_lead, tail), r[:, :t] + r[:, t:])
        return inner(_centred(X_lead, usable, centre_lead, zero), r) + jnp.pad(
            rest, ((0, 0), (t, 0))
        )

    grid = half * rows.norms / largest(rows.row_scale)[0]
    exact, small = jnp.split(
        _over_chunks(rows, product, jnp.hstack([lead, r - lead]), True, grid), 2, axis=1
    )
    return exact + small


def _uncentred_product(rows: Dense, v: Array, transposed: bool) -> Array:
    centre = rows.centre + rows.tail
    if transposed:
        # On a CPU, XLA would fuse the sums with the product, and run both several times slower.
        product, sums = lax.optimization_barrier((inner(rows.X, v), jnp.sum(v, axis=0)))
        return product - centre[:, None] * sums[None]
    return dot(rows.X, v) - dot(centre, v)[None]


def _summed_product(rows: Dense, v: Array, transposed: bool) -> Array:
    block, axis = rows.dense(), 0 if transposed else 1
    return jnp.stack([jnp.sum(block * jnp.expand_dims(x, 1 - axis), axis) for x in v.T], axis=1)


def _lean_product(rows: Dense, v: Array, transposed: bool) -> Array:
    return by_platform(
        lambda p: _summed_product if 0 < v.shape[1] <= p.fused_columns else _library_product,
        lambda product: product(rows, v, transposed),
    )


def _library_product(rows: Dense, v: Array, transposed: bool) -> Array:
    """One product with the whole of X where that is accurate, and centred chunks elsewhere."""
    if rows.X.dtype != rows.dtype:
        return _chunked_product(rows, v, transposed)
    offsets = jnp.abs(rows.centre) * jnp.sqrt(rows.total_weight)
    safe = jnp.all(offsets <= _SAFE_MEAN * rows.norms) if rows.intercept else jnp.array(True)
    if rows.usable is not None:
        safe &= jnp.all(rows.usable)
    # Much of a right-hand side is often zero, which needs no pass.
    shape = rows.d if transposed else rows.n, v.shape[1]
    return lax.switch(
        jnp.where(in_whole_batch(all_zero(v)), 2, in_whole_batch(safe).astype(int)),
        [
            lambda: _chunked_product(rows, v, transposed),
            lambda: _uncentred_product(rows, v, transposed),
            lambda: vary(jnp.zeros(shape, v.dtype), varying_axes((rows, v))),
        ],
    )

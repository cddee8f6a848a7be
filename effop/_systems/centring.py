"""Weighted column means and norms, a chunk at a time, so that the data is never copied."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from effop._linalg.rank import DATA_ROUNDINGS, grain
from effop._linalg.scaling import divide
from effop._xla.loops import Size, chunk_length, fold_chunks, map_chunks, when
from effop._xla.sharding import is_sharded

_ONE_PASS_ENTRIES = 2**20
_PILOT_ROWS = 16


class ColumnStatistics(eqx.Module):
    """The mean is `centre + tail`: in one float, a mean far from zero would lose the spread."""

    centre: Float[Array, " d"]
    tail: Float[Array, " d"]
    norms: Float[Array, " d"]


def spreads(norms: Float[Array, " d"], noise: Float[Array, " d"]) -> Float[Array, " d"]:
    """The norms about the means, and zero for columns that are constant but for rounding."""
    return jnp.where(norms < DATA_ROUNDINGS * noise, 0, norms)


def mean_noise(centre: Array, total_weight: Array, precision: Array | float) -> Array:
    """The norm of the rounding errors in columns that all lie near their `centre`."""
    return precision * jnp.abs(centre) * jnp.sqrt(total_weight)


@jax.jit(static_argnums=(2, 3))  # so that posing a problem again reuses the trace
def column_statistics(
    X: Array, weights: Float[Array, " n"] | None, centred: bool, dtype: DTypeLike
) -> ColumnStatistics:
    """Means (zero unless `centred`) and the weighted norms about them. No derivatives."""
    X, weights = lax.stop_gradient((X, weights))
    n, d = X.shape
    if n >= d:
        return ColumnStatistics(*_statistics(X, weights, centred, dtype, chunk_length(X)))

    def of_columns(X: Array, weights: Array | None) -> Float[Array, "k 3"]:
        return jnp.stack(_statistics(X, weights, centred, dtype, max(n, 1)), axis=1)

    return ColumnStatistics(*map_chunks(of_columns, (X, weights), (1, None), chunk_length(X)).T)


def frozen_statistics(
    X: Array, weights: Float[Array, " n"] | None, centred: bool, dtype: DTypeLike
) -> ColumnStatistics:
    """`column_statistics`, usually in one pass over a large X.

    Sums about the means of a few rows serve, unless they cancel or leave the float range.
    """
    X, weights = lax.stop_gradient((X, weights))
    if X.size <= _ONE_PASS_ENTRIES or is_sharded(X):
        return column_statistics(X, weights, centred, dtype)
    n, d = X.shape
    every = slice(None, None, -(-n // _PILOT_ROWS))
    pilot = column_statistics(X[every], None if weights is None else weights[every], centred, dtype)
    total = jnp.asarray(n, dtype) if weights is None else jnp.sum(weights)

    def sums(X: Array, weights: Array | None, pivot: Array) -> Float[Array, "k 2"]:
        deviations = X.astype(dtype) - pivot[None]
        factors = 1 if weights is None else weights[:, None]
        return jnp.stack([jnp.sum(deviations**k * factors, axis=0) for k in (1, 2)], axis=1)

    def add(running: Array, fresh: Array, X: Array, weights: Array | None, pivot: Array) -> Array:
        return running + sums(
            jnp.where(fresh[:, None], X.astype(dtype), pivot[None]), weights, pivot
        )

    arrays, size = (X, weights, pilot.centre), chunk_length(X)
    if n >= d:
        first, second = fold_chunks(add, jnp.zeros((d, 2), dtype), arrays, (0, 0, None), size).T
    else:
        first, second = map_chunks(sums, arrays, (1, None, 0), size).T
    offset = divide(first, total) * int(centred)
    centre, squares = pilot.centre + offset, second - first * offset
    floor = jnp.finfo(dtype).tiny ** 0.5 * jnp.maximum(total, 1)
    resolved = jnp.isfinite(second) & (squares > jnp.maximum(second / 16, floor))
    constant = (second == 0) & (first == 0) & (pilot.norms == 0)
    norms = spreads(jnp.sqrt(squares), mean_noise(centre, total, grain(X.dtype)))
    return when(
        ~jnp.all(resolved | constant),
        lambda: column_statistics(X, weights, centred, dtype),
        ColumnStatistics(centre, offset - (centre - pilot.centre), norms),
    )


def _statistics(
    X: Array, weights: Float[Array, " n"] | None, centred: bool, dtype: DTypeLike, size: Size
) -> tuple[Array, Array, Array]:
    n, d = X.shape
    total = jnp.asarray(n, dtype) if weights is None else jnp.sum(weights)

    shares = None if weights is None else divide(weights, total)

    def column_sums(
        term: Callable[..., Array], factors: Array | None, *columnwise: Array, power: int = 1
    ) -> Array:
        def add(sums: Array, fresh: Array, X: Array, factors: Any, *columnwise: Array) -> Array:
            terms = term(X.astype(dtype), *(x[None] for x in columnwise))
            if factors is not None:
                terms, fresh = factors[:, None] * terms, fresh & (factors > 0)
            return sums + jnp.sum(jnp.where(fresh[:, None], terms, 0) ** power, axis=0)

        axes = (0, 0, *(None for _ in columnwise))
        return fold_chunks(add, jnp.zeros(d, dtype), (X, factors, *columnwise), axes, size)

    centre = tail = jnp.zeros(d, dtype)
    if centred and n > 0:
        # Measured from a row of the data, a constant column is exactly zero.
        heaviest = 0 if weights is None else jnp.argmax(weights)
        if is_sharded(X):  # indexing would gather the rows
            row = column_sums(lambda x: x, (jnp.arange(n) == heaviest).astype(dtype))
        else:
            row = X[heaviest].astype(dtype)
        pivot = jnp.where(total > 0, row, 0)
        offset = column_sums(jnp.subtract, shares, pivot)
        if weights is None:
            # The division could fuse with `pivot + offset` in one use and not in another, and
            # the two roundings of the centre would then disagree with the tail.
            offset = lax.optimization_barrier(offset / total)
        centre = pivot + offset
        tail = offset - (centre - pivot)

    # Dividing by the sum of the sizes first keeps the squares within the float range.
    roots = None if weights is None else jnp.sqrt(weights)
    unit = column_sums(lambda x, c: jnp.abs(x - c), roots, centre)
    scaled = column_sums(
        lambda x, c, t, s: (x - c - t) * s, roots, centre, tail, divide(1, unit), power=2
    )
    return centre, tail, spreads(unit * jnp.sqrt(scaled), mean_noise(centre, total, grain(X.dtype)))

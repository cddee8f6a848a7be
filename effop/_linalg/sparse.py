"""A sparse matrix as a list of entries, read from SciPy or JAX without importing either."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Real

from effop._xla.loops import fold_chunks

_CHUNK = 2**23  # the most products held at once
_RUN = 8
_PADDING = 0.25  # of the entries: the most that shorter runs are worth
_SEGMENT = 16  # the fewest entries that get a table of their own
_FREE_SUMS = 2**18


class Entries(eqx.Module):
    """Values at distinct positions, in m runs of k that share a row.

    Scattering is the slow step of a product, and a run takes one scatter for all its entries.
    Padding has the value zero and a column past the last.
    """

    values: Real[Array, "m k"]
    rows: Int[Array, "m 1"]
    columns: Int[Array, "m k"]
    shape: tuple[int, int] = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return 2

    def with_values(self, values: Real[Array, "m k"]) -> "Entries":
        return dataclasses.replace(self, values=values)

    def column_sums(self, values: Real[Array, "m #k"]) -> Real[Array, " d"]:
        """Add up one number per entry within each column."""
        return add_at(jnp.zeros(self.shape[1], values.dtype), self.columns, values)

    def dot(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        """`X @ w`."""
        return self._product(w, self.columns, self.rows, self.shape[0])

    def inner(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        """`X.T @ r`."""
        return self._product(r, self.rows, self.columns, self.shape[1])

    def _product(self, v: Array, sources: Array, targets: Array, length: int) -> Array:
        t = v.shape[1]
        if v.size == 0 or self.values.size == 0:
            return jnp.zeros((length, t), v.dtype)
        # Gathers and scatters of scalars compile to tighter loops than those of short rows.
        v = v[:, 0] if t == 1 else v

        def add(total: Array, fresh: Array, *arrays: Array) -> Array:
            values, sources, targets, v = arrays
            values = jnp.where(fresh[:, None], values.astype(v.dtype), 0)
            picked = v.at[sources].get(mode="clip", wrap_negative_indices=False)
            terms = picked * (values if t == 1 else values[..., None])
            if targets.shape[1] == 1:
                # Unlike a reduction, this sum fuses with the gather.
                terms = sum((terms[:, j : j + 1] for j in range(1, terms.shape[1])), terms[:, :1])
            return add_at(total, targets, terms)

        zero, runs = jnp.zeros((length, *v.shape[1:]), v.dtype), _CHUNK // t // self.values.shape[1]
        arrays = self.values, sources, targets, v
        return fold_chunks(add, zero, arrays, (0, 0, 0, None), max(runs, 1)).reshape(length, t)


def add_at(total: Array, indices: Array, terms: Array) -> Array:
    """`total` plus the terms at their indices. An index just past the end is padding.

    A scatter adds in sequence, which loses digits on a long column. So each segment of the
    entries gets its own table, as far as such tables stay small.
    """
    length, rest = len(total), total.shape[1:]
    terms = lax.collapse(jnp.broadcast_to(terms, indices.shape + rest), 0, 2)
    room = max(indices.size // 8, _FREE_SUMS // max(math.prod(rest), 1)) // (length + 1)
    tables = max(min(room, indices.size // _SEGMENT, len(indices)), 1)
    if tables == 1:
        return total.at[indices.ravel()].add(terms, mode="drop", wrap_negative_indices=False)
    segment = jnp.arange(len(indices), dtype=indices.dtype) // -(-max(len(indices), 1) // tables)
    places = (indices + (length + 1) * segment[:, None]).ravel()  # a flat scatter is faster
    sums = jnp.zeros((tables * (length + 1), *rest), total.dtype)
    sums = sums.at[places].add(terms, mode="drop", wrap_negative_indices=False)
    return total + jnp.sum(sums.reshape(tables, length + 1, *rest), 0, total.dtype)[:length]


def is_sparse(X: Any) -> bool:
    """Whether `as_entries` can read X."""
    return isinstance(X, Entries) or hasattr(type(X), "tocsr") or hasattr(type(X), "nse")


def as_entries(X: Any, name: str) -> Entries:
    """The entries of a SciPy sparse matrix, a BCOO or a BCSR, with duplicates summed."""
    if isinstance(X, Entries):
        return X
    if X.ndim != 2:
        raise ValueError(f"Sparse {name} must have shape (rows, features), not {X.shape}.")
    return _from_scipy(X) if hasattr(X, "tocsr") else _from_jax(X, name)


def _from_scipy(X: Any) -> Entries:
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    (n, d), lengths = map(int, X.shape), np.diff(X.indptr)
    k = min(max(-(-X.nnz // max(n, 1)), 1), _RUN)
    if k < _RUN and np.sum(-lengths % k) > _PADDING * X.nnz:
        k = 1
    runs = -(-lengths // k)
    rows = np.repeat(np.arange(n, dtype=np.int32), runs)
    filled = np.repeat(
        np.tile([True, False], n), np.stack([lengths, runs * k - lengths], 1).ravel()
    )
    # JAX would wrap 64-bit integers around to 32 bits.
    dtype = float if X.dtype.kind in "iu" and X.dtype.itemsize == 8 else X.dtype
    values, columns = np.zeros(len(filled), dtype), np.full(len(filled), d, np.int32)
    values[filled], columns[filled] = X.data[: X.nnz], X.indices[: X.nnz]
    fields: Any = values.reshape(-1, k), rows[:, None], columns.reshape(-1, k), (n, d)
    return Entries(*fields)


def _from_jax(X: Any, name: str) -> Entries:
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if getattr(X, "n_sparse", None) != 2:
        raise ValueError(f"Sparse {name} must be a BCOO or BCSR with no batch or dense dimensions.")
    if not X.unique_indices:
        X = X.sum_duplicates(nse=X.nse, remove_zeros=False)
    (n, d), (rows, columns) = X.shape, X.indices.astype(np.int32).T
    inside = (rows < n) & (columns < d)
    rows, columns = jnp.where(inside, rows, n), jnp.where(inside, columns, d)
    return Entries(jnp.where(inside, X.data, 0)[:, None], rows[:, None], columns[:, None], (n, d))

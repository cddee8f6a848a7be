"""Build the system for the data's layout, with any Tikhonov matrix Γ as extra rows."""

import dataclasses
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from effop._base.status import first_failure
from effop._linalg.gram import streamed_gram, streamed_root, triangle
from effop._linalg.sparse import Entries
from effop._systems.base import System, usable_rows
from effop._systems.dense import Dense
from effop._systems.sparse import Sparse
from effop._xla.contract import dot
from effop._xla.loops import Flag


class Stacked(System):
    """The rows of `data` above those of `penalty`. A short Γ keeps wide data wide."""

    data: System
    penalty: Dense

    @property
    def squared(self) -> bool:  # type: ignore[override]
        return self.data.squared

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.data.exact

    @property
    def sparse(self) -> bool:  # type: ignore[override]
        return self.data.sparse

    @property
    def entries(self) -> int:
        return self.data.entries + self.penalty.entries

    @property
    def weights(self) -> Float[Array, " n"] | None:
        if self.data.weights is None:
            return None
        return jnp.pad(self.data.weights, (0, self.penalty.n), constant_values=1)

    @property
    def centre(self) -> Float[Array, " d"]:
        return self.data.centre

    @property
    def tail(self) -> Float[Array, " d"]:
        return self.data.tail

    @property
    def norms(self) -> Float[Array, " d"]:
        return jnp.hypot(self.data.norms, self.penalty.norms)

    @property
    def noise(self) -> Float[Array, " d"]:
        return self.data.noise

    @property
    def ones(self) -> Float[Array, " n"]:
        return jnp.pad(self.data.ones, (0, self.penalty.n))

    @property
    def data_rows(self) -> int:
        return self.data.n

    def with_data(self, X: Any) -> "Stacked":
        return Stacked(self.data.with_data(X), self.penalty)

    def reweighted(self, weights: Float[Array, " n"]) -> "Stacked":
        return Stacked(self.data.reweighted(weights[: self.data.n]), self.penalty)

    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        return jnp.concatenate([self.data.apply(w), self.penalty.apply(w)])

    def apply_transposed(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        n = self.data.n
        return self.data.apply_transposed(r[:n]) + self.penalty.apply_transposed(r[n:])

    def apply_transposed_finely(self, r: Float[Array, "n t"], extended: Flag) -> Array:
        data, penalty = jnp.split(r, [self.data.n])
        pull = self.data.apply_transposed_finely(data, extended)
        return pull + self.penalty.apply_transposed(penalty)

    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        return jnp.concatenate([self.data.columns(indices), self.penalty.columns(indices)])

    def matrix_term(self, w: Float[Array, "d t"]) -> Float[Array, "d t"]:
        return self.data.matrix_term(w)

    def diagonal(self, weights: Float[Array, " n"], scale: Float[Array, " d"]) -> Array:
        n = self.data.n
        return self.data.diagonal(weights[:n], scale) + self.penalty.diagonal(weights[n:], scale)

    def gram(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        return self.data.gram(scale) + self.penalty.gram(scale)

    def gram_root(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        return triangle(self.data.gram_root(scale), self.penalty.gram_root(scale))

    def kernel(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        return streamed_gram(self._column_stream(scale), self.n, self.d, self.dtype)

    def kernel_root(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        return streamed_root(self._column_stream(scale), self.n, self.dtype)

    def status(self) -> Int[Array, ""]:
        return first_failure(self.data.status(), self.penalty.status())

    def _column_stream(self, scale: Float[Array, " d"]) -> partial:
        return partial(cast(Dense, self.data).fold_columns, scale, self.penalty.X)


def with_tikhonov(system: System, tikhonov: Float[Array, "r d"] | None) -> System:
    """The system with ‖Γw‖² added to its objective."""
    if tikhonov is None:
        return system
    return Stacked(system, Dense.build(tikhonov, None, False, system.dtype))


def build_system(
    X: Any,
    weights: Float[Array, " n"] | None,
    tikhonov: Float[Array, "r d"] | None,
    intercept: bool,
    dtype: DTypeLike,
    noise: Float[Array, " d"] | None = None,
) -> System:
    """The system of weighted rows, centred if there is an intercept. Dense X may bring `noise`."""
    if isinstance(X, Entries):
        return with_tikhonov(Sparse.build(X, weights, intercept, dtype), tikhonov)
    rows = Dense.build(X, weights, intercept, dtype)
    return with_tikhonov(
        rows if noise is None else dataclasses.replace(rows, inherited=noise), tikhonov
    )


def plain_rows(X: Any, weights: Float[Array, " n"] | None, dtype: DTypeLike) -> System:
    """Uncentred rows for their products alone. Dense ones are spared the pass for their norms."""
    if isinstance(X, Entries):
        return Sparse.build(X, weights, False, dtype)
    zero, (values, weights) = jnp.zeros(X.shape[1], dtype), lax.stop_gradient((X, weights))
    return Dense(X, weights, usable_rows(values, weights), zero, zero, zero, False)


def multiply(
    X: Any, w: Float[Array, "d t"], centre: Float[Array, " d"] | None = None
) -> Float[Array, "n t"]:
    """`(X − centre) @ w` for raw rows of any layout and dtype."""
    dtype = X.dtype if X.dtype == jnp.float64 else w.dtype
    if isinstance(X, Entries):
        w = w.astype(dtype)
        return X.dot(w) if centre is None else X.dot(w) - dot(centre.astype(dtype), w)[None]
    if centre is None and X.dtype == dtype:
        return dot(X, w.astype(dtype))
    zero = jnp.zeros(X.shape[1], dtype)
    shift = zero if centre is None else centre.astype(dtype)
    return Dense(X, None, None, shift, zero, zero, True).apply(w.astype(dtype))

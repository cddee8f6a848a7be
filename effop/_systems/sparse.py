"""Sparse rows, centred implicitly: the means are taken out of each product, never out of X."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from effop._linalg.rank import grain
from effop._linalg.scaling import column_norms, divide, epsilon, on_grid
from effop._linalg.sparse import Entries
from effop._systems.base import System, usable_rows
from effop._systems.centring import mean_noise, spreads
from effop._xla.contract import dot
from effop._xla.loops import Flag, when

_GRID = 16  # the partial sums of residuals stay below this many times their norm


class Sparse(System):
    """Rows as a list of entries.

    A column with no gaps is `full`. It can lie far from zero (a year, a constant), where taking
    its mean out of a product would cancel, so its stored values are centred instead.
    """

    X: Entries
    weights: Float[Array, " n"] | None
    usable: Bool[Array, " m"] | None
    stored_centre: Float[Array, "m k"]
    full: Bool[Array, " d"]
    centre: Float[Array, " d"]
    tail: Float[Array, " d"]
    norms: Float[Array, " d"]
    intercept: bool = eqx.field(static=True)

    sparse: ClassVar[bool] = True

    @staticmethod
    def build(
        X: Entries, weights: Float[Array, " n"] | None, intercept: bool, dtype: DTypeLike
    ) -> "Sparse":
        """Differentiable in X alone: the solution does not depend on the centre or the norms."""
        values, weights = lax.stop_gradient((X.values, weights))
        shares = None if weights is None else _at(weights, X.rows[:, 0])
        usable = usable_rows(values, shares)
        found = _statistics(X, weights, intercept, dtype)
        return Sparse(X, weights, usable, *found)

    @property
    def ones(self) -> Float[Array, " n"]:
        return jnp.full(self.X.shape[0], self.intercept, self.dtype)

    @property
    def entries(self) -> int:
        return self.X.values.size

    @property
    def noise(self) -> Float[Array, " d"]:
        return grain(self.X.dtype) * self.uncentred_norms

    def with_data(self, X: Any) -> "Sparse":
        return dataclasses.replace(self, X=X)

    def reweighted(self, weights: Float[Array, " n"]) -> "Sparse":
        found = _statistics(self.X, weights, self.intercept, self.dtype)
        return Sparse(self.X, weights, self.usable, *found)

    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        return self._centred.dot(w) - dot(self._implicit_mean, w)[None]

    def apply_transposed(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        return self._centred.inner(r) - self._implicit_mean[:, None] * jnp.sum(r, axis=0)[None]

    def apply_transposed_finely(self, r: Float[Array, "n t"], extended: Flag) -> Array:
        # Only the penalty resists rounding along the dependency of a full set of dummies. On a
        # grid this coarse the leading part adds up exactly, and the rest is too small to matter.
        fixed = lax.stop_gradient(r)
        lead = on_grid(fixed, column_norms(fixed)[None] * _GRID * epsilon(r))
        return jnp.sum(lax.map(self.apply_transposed, jnp.stack([lead, r - lead])), axis=0)

    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        return self.apply(jax.nn.one_hot(indices, self.d, dtype=self.dtype, axis=0))

    def diagonal(self, weights: Float[Array, " n"], scale: Float[Array, " d"]) -> Array:
        X, mean = self._centred, self._implicit_mean * scale
        values = X.values * _at(scale, X.columns)
        stored = X.column_sums(_at(weights, X.rows) * values * (values - 2 * _at(mean, X.columns)))
        return stored + jnp.sum(weights) * mean**2

    @property
    def _centred(self) -> Entries:
        values = self.X.values.astype(self.dtype) - self.stored_centre
        kept = values if self.usable is None else jnp.where(self.usable[:, None], values, 0)
        return self.X.with_values(kept)

    @property
    def _implicit_mean(self) -> Float[Array, " d"]:
        return jnp.where(self.full, 0, self.centre) + self.tail


def _at(table: Array, indices: Array) -> Array:
    """One number per entry, and zero for padding."""
    if table.size == 0:
        return jnp.zeros(indices.shape, table.dtype)
    return table.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _statistics(X: Entries, weights: Array | None, centred: bool, dtype: DTypeLike) -> tuple:
    """The fields from `stored_centre` on. Centre, tail and norms are as for dense columns."""
    precision = grain(X.dtype)
    (n, d), X = X.shape, X.with_values(lax.stop_gradient(X.values).astype(dtype))
    counts = X.column_sums(jnp.ones_like(X.rows))
    full = gapless = counts == n
    if weights is None:
        total, shares, gaps = (
            jnp.asarray(n, dtype),
            jnp.ones((1, 1), dtype),
            (n - counts).astype(dtype),
        )
    else:
        total, shares = jnp.sum(weights), _at(weights, X.rows)
        gapless = X.column_sums((shares > 0).astype(jnp.int32)) == jnp.sum(weights > 0)
        gaps = jnp.where(gapless, 0, jnp.maximum(total - X.column_sums(shares), 0))

    def deviations(origin: Array) -> Array:
        return jnp.where(shares > 0, X.values - _at(origin, X.columns), 0)

    def greatest(values: Array) -> Array:
        values = jnp.where(shares > 0, values, -jnp.inf)
        found = jnp.full(d, -jnp.inf, dtype).at[X.columns].max(values, mode="drop")
        return jnp.where(found == -jnp.inf, 0, found)

    centre = tail = zero = jnp.zeros(d, dtype)
    if centred:
        # Measured from one of its values, a constant column is exactly zero.
        pivot = when(jnp.any(gapless), lambda: jnp.where(gapless, greatest(X.values), 0), zero)
        offset = divide(X.column_sums(shares * deviations(pivot)), total)
        centre = pivot + offset
        tail = offset - (centre - pivot)

    stored, absent = deviations(centre), jnp.where(gapless, 0, jnp.abs(centre))
    # Dividing by the largest deviation first keeps the squares within the float range.
    unit = jnp.maximum(greatest(jnp.abs(stored)), absent)
    inverse = divide(1, unit)
    squares = X.column_sums(shares * (stored * _at(inverse, X.columns)) ** 2)
    squares += gaps * (absent * inverse) ** 2 - total * (tail * inverse) ** 2
    stored_centre = _at(jnp.where(full, centre, 0), X.columns)
    norms = spreads(unit * jnp.sqrt(jnp.maximum(squares, 0)), mean_noise(centre, total, precision))
    return stored_centre, full, centre, tail, norms, centred

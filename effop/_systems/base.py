"""The interface between the data's layout and everything that solves with it."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from effop._base.status import Status, first_failure, require
from effop._linalg.scaling import divide, is_tame, largest_invertible
from effop._xla.contract import dot, inner
from effop._xla.loops import Flag, chunk_length, fold_chunks, map_chunks
from effop._xla.platforms import require_memory
from effop._xla.sharding import shard_count


class System(eqx.Module):
    """The quadratic form `XᵀSX + M`: centred rows X, their weights S, and a matrix term M.

    X is taken about `centre + tail`, and `norms` is the root of the form's diagonal.
    Iterative methods need only the products. The factorisations further down serve `Direct`.
    """

    if TYPE_CHECKING:  # each kind has these as fields or as properties

        @property
        def weights(self) -> Float[Array, " n"] | None: ...
        @property
        def centre(self) -> Float[Array, " d"]: ...
        @property
        def tail(self) -> Float[Array, " d"]: ...
        @property
        def norms(self) -> Float[Array, " d"]: ...

    @property
    @abc.abstractmethod
    def ones(self) -> Float[Array, " n"]:
        """The intercept's column: zero without an intercept, and on rows that are not data."""

    squared: ClassVar[bool] = False
    """Whether only the Gram matrix is known, and so half the digits of its root."""
    exact: ClassVar[bool] = True
    """Whether the products use the caller's own rows, so that refinement gains digits."""
    sparse: ClassVar[bool] = False
    """Whether the rows are sparse, and so offer the products alone."""

    @abc.abstractmethod
    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "n t"]:
        """`X @ w`."""

    @abc.abstractmethod
    def apply_transposed(self, r: Float[Array, "n t"]) -> Float[Array, "d t"]:
        """`X.T @ r`."""

    def apply_transposed_finely(self, r: Float[Array, "n t"], extended: Flag) -> Array:
        """`X.T @ r` for residuals, whose sums cancel. If `extended`, digits are worth any cost."""
        return self.apply_transposed(r)

    @abc.abstractmethod
    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        """Some columns of X."""

    def dense(self) -> Float[Array, "n d"]:
        """A copy of the whole of X."""
        return self.columns(jnp.arange(self.d))

    def matrix_term(self, w: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """`M @ w`."""
        return jnp.zeros_like(w)

    def with_data(self, X: Any) -> "System":
        """The same statistics around another reference to the same rows, or around `None`."""
        raise NotImplementedError

    def reweighted(self, weights: Float[Array, " n"]) -> "System":
        """The same rows under other weights, centred anew. Weightless rows must stay so."""
        raise NotImplementedError

    def diagonal(self, weights: Float[Array, " n"], scale: Float[Array, " d"]) -> Array:
        """The diagonal of `gram(scale)` under these weights. Unlike `norms`, it has derivatives."""
        return inner((self.dense() * scale[None]) ** 2, weights)

    def gram(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        """The form's matrix, for columns multiplied by `scale`."""
        raise NotImplementedError

    def gram_root(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        """R with `R.T @ R == gram(scale)`; NaN if there is none."""
        raise NotImplementedError

    def kernel(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        """`Z @ Z.T` for `Z = √S X diag(scale)`."""
        raise NotImplementedError

    def kernel_root(self, scale: Float[Array, " d"]) -> Float[Array, "n n"]:
        """R with `R.T @ R == kernel(scale)`."""
        raise NotImplementedError

    @property
    def n(self) -> int:
        return self.ones.shape[0]

    @property
    def data_rows(self) -> int:
        """How many of the n rows are the caller's data."""
        return self.n

    @property
    def d(self) -> int:
        return self.norms.shape[0]

    @property
    def entries(self) -> int:
        """How many numbers a product reads."""
        return self.d * (self.d if self.squared else self.n)

    @property
    def dtype(self) -> jnp.dtype:
        return self.norms.dtype

    @property
    def wide(self) -> bool:
        return 0 < self.n < self.d and not self.squared

    @property
    def noise(self) -> Float[Array, " d"]:
        """The norm of the rounding errors in each column, as the caller stored it."""
        return jnp.zeros_like(self.norms)

    @property
    def uncentred_norms(self) -> Float[Array, " d"]:
        return jnp.hypot(self.norms, self.centre * jnp.sqrt(self.total_weight))

    @property
    def row_scale(self) -> Float[Array, "n 1"]:
        """√S, as a column."""
        if self.weights is None:
            return jnp.ones((self.n, 1), self.dtype)
        return jnp.sqrt(self.weights)[:, None]

    @property
    def total_weight(self) -> Float[Array, ""]:
        """The weight that the intercept carries."""
        return jnp.sum(self.counted(self.weights))

    @property
    def intercept_direction(self) -> Float[Array, " n"]:
        """The intercept's column times √S, of unit length; zero if there is none."""
        return divide(self.row_scale[:, 0] * self.ones, jnp.sqrt(self.total_weight))

    def counted(self, weights: Float[Array, " n"] | None) -> Float[Array, " n"]:
        """These weights on the rows that count towards a mean, and zero on the others."""
        return self.ones if weights is None else self.ones * weights

    def mean(self, x: Float[Array, "n t"], weights: Float[Array, " n"] | None) -> Array:
        """Column means over the data rows, differentiable in the weights; zero if no intercept."""
        counted = self.counted(weights)
        return divide(dot(counted, x), jnp.sum(counted))

    def mean_offset(self, weights: Float[Array, " n"] | None) -> Float[Array, " d"]:
        """The means of the centred X: only rounding noise, but with the derivatives of a mean."""
        counted = self.counted(weights)
        return divide(self.apply_transposed(counted[:, None])[:, 0], jnp.sum(counted))

    def require_room(self, copies: int, columns: int, work: str, remedy: str) -> None:
        """Refuse work that holds this many arrays with a row for each row and each feature."""
        shared = shard_count(self, self.d if self.wide else self.n)
        require_memory(copies * (self.n + self.d) * columns // shared, self.dtype, work, remedy)

    def weigh(self, x: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """`S @ x`, ignoring whatever rows of weight zero hold."""
        if self.weights is None:
            return x
        weights = self.weights[:, None]
        return weights * jnp.where(weights > 0, x, 0)

    def unweigh(self, r: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """`S⁺ @ r`."""
        return r if self.weights is None else divide(r, self.weights[:, None])

    def predict(self, w: Float[Array, "d t"], c: Float[Array, " t"]) -> Float[Array, "n t"]:
        """`X @ w + c`."""
        return self.apply(w) + self.ones[:, None] * c[None]

    def total(self, r: Float[Array, "n t"]) -> Float[Array, " t"]:
        """The product with the intercept's column."""
        return inner(r, self.ones)

    def status(self) -> Int[Array, ""]:
        """Whether the data are valid. Any NaN or inf that counts has reached the norms."""
        return first_failure(
            weight_status(self.weights),
            require(self.norms < largest_invertible(self.norms), Status.NON_FINITE_DATA),
        )


def weight_status(weights: Float[Array, " n"] | None) -> Int[Array, ""]:
    """Whether sample weights are valid."""
    valid = True if weights is None else (weights >= 0) & jnp.isfinite(jnp.sum(weights))
    return require(valid, Status.BAD_WEIGHT)


def usable_rows(x: Array, weights: Float[Array, " n"] | None) -> Bool[Array, " n"] | None:
    """Rows that count, and weightless rows tame enough to give their weight a derivative."""
    if weights is None:
        return None

    def wild(x: Array) -> Int[Array, " n"]:
        return jnp.any(~is_tame(x.astype(weights.dtype)), axis=1).astype(jnp.int32)

    n, size = len(x), chunk_length(x)
    if n >= x.shape[1]:
        found = map_chunks(wild, (x,), (0,), size)
    else:
        found = fold_chunks(lambda k, _, x: k + wild(x), jnp.zeros(n, jnp.int32), (x,), (1,), size)
    return (weights != 0) | (found == 0)

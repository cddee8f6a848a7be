"""A Hermitian matrix in any layout: dense, sparse, or known by its products."""

__lazy_modules__ = ["scipy.sparse"]  # slow to import, and few programs need it

import abc
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Inexact, Int
from scipy.sparse import coo_array

from effop._base.call import run
from effop._base.closure import Closure, converted
from effop._base.data import refuse_rows
from effop._base.inputs import as_columns, as_table, check_targets
from effop._base.precision import FLOAT64, available, cast, complex_like, float_type, is_transformed
from effop._base.status import EffopError, Status, first_failure, require
from effop._base.tables import Names, by_name
from effop._linalg.scaling import all_finite, column_norms, epsilon, largest
from effop._linalg.sparse import Entries
from effop._solvers.minres import Vectors, balancing
from effop._systems.equations import gaussian
from effop._xla.contract import dot, inner
from effop._xla.loops import map_chunks
from effop._xla.sharding import gathered

_PROBES = 4


class Matvec(Closure):
    """The Hermitian (d, d) matrix whose product with a vector x, of shape (d,), is `f(x)`.

    `f` must be linear, and traceable by JAX. Derivatives reach whatever it closes over. The float
    type follows JAX's setting, and is complex if `f` makes it so. Each new function compiles anew.

    >>> import effop, jax.numpy as jnp
    >>> ring = effop.Matvec(lambda x: 2 * x - jnp.roll(x, 1) - jnp.roll(x, -1), 4)
    >>> round(float(effop.effective_operator(ring, [0, 2])[0, 1]), 3)
    -1.0
    """

    d: int = eqx.field(static=True)

    def __init__(self, f: Callable[[Array], Array], d: int):
        if not callable(f) or not isinstance(d, numbers.Integral) or d < 0:
            raise ValueError(f"Matvec needs a function and the matrix's side, not {f!r} and {d!r}.")
        super().__init__(f)
        self.d = int(d)


class Hermitian(eqx.Module):
    """Rounding may have left a little asymmetry. Derivatives are those of the Hermitian part."""

    @property
    @abc.abstractmethod
    def like(self) -> Inexact[Array, " d"]:
        """Zeros of its side and type."""

    @abc.abstractmethod
    def multiply(self, x: Vectors) -> Vectors:
        """The product with vectors of its own type."""

    def __call__(self, x: Vectors) -> Vectors:
        return real_times(self.multiply, self.like.dtype, x)

    def quick(self, x: Vectors) -> Vectors:
        """The same product, where it is not differentiated."""
        return self(x)

    @property
    def d(self) -> int:
        return len(self.like)

    @property
    def entries(self) -> int:
        """About how many numbers a product reads."""
        return self.d

    def checked(self) -> tuple["Hermitian", Int[Array, ""]]:
        """Its Hermitian part, and whether it is finite and was Hermitian."""
        probes = gaussian(0, (self.d, _PROBES), self.like)
        image = lax.stop_gradient(self)(probes)
        form, size = inner(probes, image), largest(column_norms(jnp.abs(image)))
        return self, _status(image, jnp.abs(form - form.conj().T) <= _asymmetry(image) * size)

    def columns(self, indices: Int[Array, " k"]) -> Vectors:
        return self(jax.nn.one_hot(indices, self.d, dtype=self.like.dtype, axis=0))

    def diagonal(self) -> Float[Array, " d"]:
        """By default, from a product with each axis."""

        def entries(indices: Array) -> Array:
            return self.columns(indices)[indices, jnp.arange(len(indices))].real

        return map_chunks(entries, (jnp.arange(self.d),), (0,), lambda platform: platform.tile)

    def rough_diagonal(self) -> Float[Array, " d"]:
        """The diagonal of a definite matrix, or a cheap stand-in for it."""
        return self.diagonal()


def _asymmetry(like: Array) -> float:
    """The share that is tolerated: a product in a lower precision is symmetric to few digits."""
    return epsilon(like) ** 0.4


def _status(values: Array, symmetric: Array) -> Int[Array, ""]:
    return first_failure(
        require(all_finite(values), Status.NON_FINITE_DATA),
        require(symmetric, Status.NOT_SEMIDEFINITE),
    )


def real_times(multiply: Callable[[Vectors], Vectors], dtype: DTypeLike, x: Vectors) -> Vectors:
    """A product with a matrix of this type. A real one takes the parts of a complex x in turn."""
    if x.dtype.kind != "c" or np.dtype(dtype).kind == "c":
        return multiply(x.astype(dtype))
    return lax.complex(*jnp.split(multiply(jnp.hstack([x.real, x.imag])), 2, axis=1))


class DenseMatrix(Hermitian):
    values: Inexact[Array, "d d"]

    @property
    def like(self) -> Inexact[Array, " d"]:
        return jnp.zeros(len(self.values), self.values.dtype)

    @property
    def entries(self) -> int:
        return self.values.size

    def multiply(self, x: Vectors) -> Vectors:
        return dot(self.values, x)

    def checked(self) -> tuple["DenseMatrix", Int[Array, ""]]:
        # A transposition of its own is far faster than one that is fused with arithmetic.
        A, adjoint = self.values, lax.optimization_barrier(self.values.T).conj()
        roots = jnp.sqrt(jnp.abs(jnp.diagonal(A)))
        # The diagonal bounds the entries of a semidefinite matrix. A zero one says nothing.
        size = jnp.maximum(roots[:, None] * roots[None], jnp.abs(A))
        probe = np.random.default_rng(0).normal(size=(len(A), 1)) / max(len(A), 1) ** 0.5
        typical = largest(dot(lax.stop_gradient(A), probe.astype(A.dtype))[:, 0])
        size = jnp.where(roots[:, None] * roots[None] > 0, size, typical)
        # Fused with the reduction, each broadcast would be written out.
        uneven = lax.optimization_barrier(jnp.abs(A - adjoint) > _asymmetry(A) * size)
        return DenseMatrix(A / 2 + adjoint / 2), _status(typical, ~jnp.any(uneven))

    def columns(self, indices: Int[Array, " k"]) -> Vectors:
        return self.values[indices].conj().T

    def diagonal(self) -> Float[Array, " d"]:
        return jnp.diagonal(self.values).real


class SparseMatrix(Hermitian):
    stored: Entries

    @property
    def like(self) -> Inexact[Array, " d"]:
        return jnp.zeros(self.stored.shape[0], self.stored.dtype)

    @property
    def entries(self) -> int:
        return self.stored.values.size

    def multiply(self, x: Vectors) -> Vectors:
        return (self.stored.dot(x) + self.stored.inner(x.conj()).conj()) / 2

    def quick(self, x: Vectors) -> Vectors:
        return real_times(self.stored.dot, self.stored.dtype, x)

    def checked(self) -> tuple["SparseMatrix", Int[Array, ""]]:
        A, probes = lax.stop_gradient(self.stored), gaussian(0, (self.d, 1), self.like)
        size = A.with_values(jnp.abs(A.values)).dot(jnp.ones_like(probes.real))
        excess = jnp.abs(A.dot(probes) - A.inner(probes).conj()) - _asymmetry(size) * size
        return self, _status(A.values, excess <= epsilon(size) * largest(size)[None])

    def diagonal(self) -> Float[Array, " d"]:
        A = self.stored
        return A.column_sums(jnp.where(A.rows == A.columns, A.values.real, 0))

    def on_host(self) -> Any:
        """SciPy's array of its entries, less the padding."""
        A = gathered(self.stored)
        values, *places = np.broadcast_arrays(A.values, A.rows, A.columns)
        return coo_array((values[values != 0], [x[values != 0] for x in places]), A.shape)


class Products(Hermitian):
    function: Matvec
    dtype: np.dtype = eqx.field(static=True)

    @staticmethod
    def of(function: Matvec) -> "Products":
        x = jax.ShapeDtypeStruct((function.d,), jax.dtypes.canonicalize_dtype(float))
        image = jax.eval_shape(function, x)
        if getattr(image, "shape", None) != x.shape:
            raise ValueError(
                f"A Matvec's function must map shape {x.shape} to itself, not {image}."
            )
        dtype = complex_like(x.dtype) if image.dtype.kind == "c" else x.dtype
        return Products(Matvec(converted(function, x.update(dtype=dtype)), function.d), dtype)

    @property
    def like(self) -> Inexact[Array, " d"]:
        return jnp.zeros(self.function.d, self.dtype)

    def multiply(self, x: Vectors) -> Vectors:
        return jax.vmap(self.function, 1, 1)(x).astype(self.dtype)

    def rough_diagonal(self) -> Float[Array, " d"]:
        return balancing(self, self.like) ** -2


def as_square(A: Any, name: str, *, sparse: bool = False, real: bool = True) -> tuple[Any, Names]:
    """A square matrix of floats, and its columns' names. Rows with those names take their order."""
    values, names, index = as_table(A, name, sparse=sparse, real=real)
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise ValueError(f"{name} must be a square matrix, not of shape {values.shape}.")
    if names and index and set(map(str, index.labels)) == set(names):
        values = as_table(by_name(A, names, name), name, sparse=sparse, real=real).values
    dtype = available(values.dtype) if values.dtype.kind == "c" else float_type(values)
    if isinstance(values, Entries) and values.dtype.kind in "iub":
        dtype = available(FLOAT64)  # a graph's entries are exact, and its blocks ill-conditioned
    return cast(values, dtype), names


class Parsed(NamedTuple):
    """A matrix as the caller gave it, with what the other arguments are checked against."""

    matrix: Hermitian
    d: int
    dtype: np.dtype
    names: Names = None

    @staticmethod
    def of(A: Any, name: str = "A") -> "Parsed":
        if isinstance(A, Matvec):
            products = Products.of(A)
            return Parsed(products, A.d, products.dtype)
        if hasattr(A, "matvec"):
            raise ValueError(f"For an operator, {name} must be a Matvec of a function in JAX.")
        values, names = as_square(A, name, sparse=True, real=False)
        layout = SparseMatrix if isinstance(values, Entries) else DenseMatrix
        return Parsed(layout(values), values.shape[0], values.dtype, names)

    def vectors(self, value: Any, name: str) -> Any:
        """(d,) or (d, t) numbers in the matrix's precision, complex if either is."""
        value = as_table(by_name(value, self.names, name), name, real=False).values
        check_targets(value, name, self.d)
        if not is_transformed():
            bad = ~value.__array_namespace__().isfinite(as_columns(value)).all(axis=1)
            refuse_rows(bad, None, f"{name} is NaN or inf", Status.NON_FINITE_DATA)
        return cast(value, complex_like(self.dtype) if value.dtype.kind == "c" else self.dtype)

    def run[T](self, kernel: Callable[..., T], *inputs: Any, name: str = "A") -> T:
        """`run`, with an error that points to a bad entry."""
        try:
            return run(kernel, *inputs)
        except EffopError as error:
            if error.status not in (Status.NON_FINITE_DATA, Status.NOT_SEMIDEFINITE):
                raise
            raise EffopError(error.status, _bad_entry(self.matrix, name, error.status)) from None


def _bad_entry(matrix: Hermitian, name: str, status: Status) -> str:
    if isinstance(matrix, DenseMatrix):
        A = coo_array(np.asarray(gathered(matrix.values)))
    elif isinstance(matrix, SparseMatrix):
        A = matrix.on_host()
    else:
        return ""
    if status == Status.NON_FINITE_DATA:
        bad = np.flatnonzero(~np.isfinite(A.data))
        return f"{name}[{A.row[bad[0]]}, {A.col[bad[0]]}] is NaN or inf." if len(bad) else ""
    i, j = np.unravel_index(abs(A - A.conj().T).argmax(), A.shape)
    if i == j:
        return f"{name}[{i}, {i}] is not real. For a complex shift, use downfold."
    return f"{name}[{i}, {j}] does not mirror {name}[{j}, {i}]."

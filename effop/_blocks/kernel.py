"""A Gaussian process as a hidden block: its covariance, its landmarks and its fitted function."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from effop._base.call import run
from effop._base.closure import Closure, converted
from effop._base.data import concrete, refuse_rows
from effop._base.inputs import as_columns, as_floats, as_table, check_matrix, check_option
from effop._base.precision import available, cast, far_origin, is_transformed, moved
from effop._base.result import replaced
from effop._base.status import Status, first_failure, require
from effop._base.tables import by_name
from effop._blocks.block import Block, Effects, Labels, as_scalar, check_rows, variance_text
from effop._linalg.definite import Definite
from effop._linalg.rank import rounding_level
from effop._linalg.scaling import divide, largest, safe_sqrt
from effop._xla.contract import dot, outer
from effop._xla.loops import fori_loop, map_chunks
from effop._xla.programs import compiled

_FEW_COLUMNS = 8  # up to so many, distances come from differences, which do not cancel
_JITTER = 4  # rounding levels, on the landmarks' own covariance


@jax.custom_jvp
def _matern32(squares: Array) -> Array:
    r = jnp.sqrt(3 * squares)
    return (1 + r) * jnp.exp(-r)


# In the squared distance, the derivative is finite at zero.
_matern32.defjvps(lambda change, _, squares: -1.5 * jnp.exp(-safe_sqrt(3 * squares)) * change)

_PROFILES: dict[str, Callable] = {
    "matern32": _matern32,
    "rbf": lambda squares: jnp.exp(-squares / 2),
}


class Kernel(Block):
    """A function of Z's rows with the prior covariance `σ² K / lam`.

    Args:
        Z: (n, c) or (n,) inputs, such as place and time.
        lam: a positive penalty, or `None` to have `infer` or `tune` estimate it.
        lengthscale: a scalar or (c,). `None` has them estimate one multiple of each column's
            standard deviation; for a custom kernel it means one.
        kernel: with `r = ‖(z − z′) / lengthscale‖`, `"matern32"` is `(1 + √3 r) exp(−√3 r)` and
            `"rbf"` is `exp(−r²/2)`. Or a function `f(Z1, Z2)` that gives the matrix for two sets
            of rows; derivatives reach whatever it closes over.
        landmarks: use Nyström's approximation on this many rows, chosen to lie far apart. It costs
            O(n m²), where the exact kernel costs O(n³).

    >>> import effop, numpy as np
    >>> z = np.linspace(0, 6, 30)
    >>> smooth = effop.Kernel(z, lam=1e-4, lengthscale=2.0)
    >>> sol = effop.solve_effective(np.ones((30, 0)), np.sin(z), absorb=[smooth])
    >>> round(float(sol.predict(np.ones((1, 0)), absorb=[[np.pi / 2]])[0]), 2)
    1.0
    """

    _Z: Float[Array, "n c"]  # less `_origin`, so that float32 can hold timestamps
    lam: Any
    lengthscale: Any
    landmarks: int | None = eqx.field(static=True)
    _profile: str | None = eqx.field(static=True)
    _function: Closure | None
    _origin: Float[Array, " c"] | None

    def __init__(
        self,
        Z: Any,
        lam: Any = None,
        lengthscale: Any = None,
        kernel: str | Callable[[Array, Array], Array] = "matern32",
        landmarks: int | None = None,
    ):
        Z, self._labels, self._row_index = as_table(Z, "Z")
        check_matrix(Z := as_columns(Z), "Z")
        origin: Any = None if callable(kernel) else far_origin(Z)
        self._Z, self._origin = Z if origin is None else moved(Z, origin, Z.dtype), origin
        if landmarks is not None and not (
            isinstance(landmarks, numbers.Integral) and landmarks > 0
        ):
            raise ValueError(f"landmarks must be None or a positive integer, not {landmarks!r}.")
        if callable(kernel):
            self._profile, self._function = None, Closure(kernel)
            lengthscale = 1.0 if lengthscale is None else lengthscale
        else:
            check_option(kernel, "kernel, unless it is a function,", tuple(_PROFILES))
            self._profile, self._function = kernel, None
        self.lam, self.lengthscale = lam, by_name(lengthscale, self._labels, "lengthscale")
        self.landmarks = None if landmarks is None else int(landmarks)

    @property
    def Z(self) -> Float[Array, "n c"]:
        """The inputs."""
        return self._Z if self._origin is None else self._Z + self._origin[None]

    @property
    def kernel(self) -> Any:
        """Its name, or the function."""
        return self._profile or self._function

    def _shown(self) -> list[str]:
        return ["Z", *super()._shown(), "kernel"]

    @property
    def _rows(self) -> int:
        return len(self._Z)

    @property
    def _unknown(self) -> tuple[str, ...]:
        return tuple(name for name in ("lam", "lengthscale") if getattr(self, name) is None)

    def _summary(self, sigma: Any) -> str:
        scales = np.array2string(np.asarray(self.lengthscale), precision=4, threshold=6)
        variance = variance_text(sigma, self.lam)
        return f"{self._profile or 'custom'} kernel of variance {variance}, lengthscale {scales}"

    def _parsed(self, name: str, dtype: DTypeLike, weights: Any) -> "Kernel":
        Z, scale, function = self._Z, self.lengthscale, self._function
        if not is_transformed():
            bad = ~Z.__array_namespace__().isfinite(Z).all(axis=1)
            refuse_rows(bad, weights, f"The Z of {name} is missing, NaN or inf", Status.BAD_BLOCK)
        if scale is not None:
            scale = as_floats(scale, "lengthscale", dtype)
            if scale.shape not in ((), Z.shape[1:]):
                raise ValueError(
                    f"lengthscale must be a scalar or have shape {Z.shape[1:]}, not {scale.shape}."
                )
        if function is not None:
            function = converted(function, *[jax.ShapeDtypeStruct((1, Z.shape[1]), dtype)] * 2)
        return replaced(
            self,
            _Z=cast(Z, dtype),
            lam=as_scalar(self.lam, name, dtype),
            lengthscale=scale,
            _function=function,
            _origin=None if self._origin is None else cast(self._origin, dtype),
            _labels=None,
            _row_index=None,
        )

    def _status(self, weights: Float[Array, " n"] | None) -> Int[Array, ""]:
        finite = jnp.all(jnp.isfinite(self._Z), axis=1)
        valid = jnp.all(finite if weights is None else finite | (weights == 0))
        return first_failure(
            require(self.lam >= 0, Status.BAD_PENALTY),
            require(valid & (self.lam > 0) & jnp.all(self.lengthscale > 0), Status.BAD_BLOCK),
        )

    def _guesses(self, weights: Float[Array, " n"]) -> dict[str, Array]:
        spreads = self._standardised(weights)[1] * self._Z.shape[1] ** 0.5
        scale = spreads[0] if len(spreads) == 1 else spreads
        return {"lam": jnp.mean(weights, where=weights > 0), "lengthscale": scale}

    def _new_rows(self, entry: Any, labels: Labels, name: str, rows: int) -> "Kernel":
        Z = as_columns(
            entry.Z if isinstance(entry, Kernel) else as_table(entry, name, labels).values
        )
        check_matrix(Z, name, self._Z.shape[1])
        check_rows(len(Z), name, rows)
        dtype = available(self._Z.dtype)
        if self._origin is not None:  # host data keeps its digits until it has been moved
            known = concrete(Z, self._origin)
            Z, origin = known or (cast(Z, dtype), cast(self._origin, dtype))
            Z = Z - origin[None]
        return replaced(self, _Z=cast(Z, dtype))

    def _joined(self, new: "Kernel", rows: Int[Array, " k"]) -> "Kernel":
        return replaced(self, _Z=jnp.concatenate([self._Z, new._Z[rows]]))

    def _finite(self) -> "Kernel":
        """The same, with zeros for whatever NaN or inf the rows of weight zero hold."""
        return replaced(self, _Z=jnp.where(jnp.isfinite(self._Z), self._Z, 0))

    def _standardised(self, weights: Float[Array, " n"] | None) -> tuple[Array, Array]:
        """Z in standard units, and those units."""
        Z, counted = self._finite().Z, None if weights is None else weights[:, None] > 0
        Z -= Z[0 if weights is None else jnp.argmax(weights)][None]  # a constant is then zero
        Z -= jnp.mean(Z, axis=0, where=counted, keepdims=True)
        variances = jnp.mean(Z**2, axis=0, where=counted)
        spreads = jnp.sqrt(jnp.where(variances > 0, variances, 1))
        return Z / spreads[None], spreads

    def _between(self, a: Float[Array, "k c"], b: Float[Array, "m c"]) -> Float[Array, "k m"]:
        """The kernel matrix of two sets of rows."""
        scale, function = jnp.broadcast_to(self.lengthscale, a.shape[1])[None], self._function
        if function is not None:
            # A converted closure keeps the shapes that it was traced at: those of single rows.
            def entry(a: Array, b: Array) -> Array:
                if (value := function(a[None], b[None])).shape != (1, 1):
                    raise ValueError("A kernel f(Z1, Z2) must give shape (len(Z1), len(Z2)).")
                return value[0, 0].astype(a.dtype)

            return jax.vmap(jax.vmap(entry, (None, 0)), (0, None))(a / scale, b / scale)
        if a.shape[1] <= _FEW_COLUMNS:
            columns = zip(a.T, b.T, scale[0] ** -2, strict=True)
            terms = ((x[:, None] - y[None]) ** 2 * gain for x, y, gain in columns)
            squares = sum(terms, jnp.zeros((len(a), len(b)), a.dtype))
        else:
            a, b = ((x - jax.lax.stop_gradient(b).mean(axis=0)[None]) / scale for x in (a, b))
            squares = jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1)[None] - 2 * outer(a, b)
            squares += jax.lax.stop_gradient(jnp.maximum(-squares, 0))
        return _PROFILES[str(self._profile)](squares)

    def _diagonal(self) -> Float[Array, " n"]:
        return jax.vmap(lambda z: self._between(z[None], z[None])[0, 0])(self._Z)


class Landmarks(eqx.Module):
    """Nyström's features `K(Z, points) @ root`, whose products approximate K."""

    points: Float[Array, "m c"]
    root: Float[Array, "m m"]

    @staticmethod
    def of(block: Kernel, weights: Float[Array, " n"] | None) -> "Landmarks":
        """Each is the row farthest from those before (Gonzalez), whatever the rows' order."""
        Z, count = (
            jax.lax.stop_gradient(block._standardised(weights)[0]),
            min(block.landmarks or 0, len(block._Z)),
        )
        barred = (
            jnp.zeros(len(Z), Z.dtype) if weights is None else jnp.where(weights > 0, 0, jnp.inf)
        )

        def add(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rows, distances, row = state
            distances = jnp.minimum(distances, jnp.sum((Z - Z[row][None]) ** 2, axis=1))
            return rows.at[k].set(row), distances, jnp.argmax(distances - barred)

        middle = jnp.argmin(jnp.sum(Z**2, axis=1) + barred)
        start = jnp.full(count, middle), jnp.full(len(Z), jnp.finfo(Z.dtype).max, Z.dtype), middle
        points = block._Z[fori_loop(0, count, add, start)[0]]
        K = block._between(points, points)
        jitter = _JITTER * rounding_level(K) * largest(jax.lax.stop_gradient(jnp.diagonal(K)))
        factor = Definite.of(K + jitter * jnp.eye(count, dtype=K.dtype))
        # NaN marks a custom kernel that is not positive semidefinite.
        return Landmarks(points, factor.root + 0 * factor.fixed_log_det)

    def features(self, block: Kernel) -> Float[Array, "n m"]:
        return dot(block._between(block._Z, self.points), self.root)

    def missed(self, block: Kernel) -> Float[Array, " n"]:
        """The prior variance at each row that the features leave out."""
        explained = jnp.sum(self.features(block) ** 2, axis=1)
        return divide(jnp.maximum(block._diagonal() - explained, 0), block.lam)


class KernelEffects(Effects):
    """The fitted function of a `Kernel` block.

    Attributes:
        effects: (n,) or (n, t), its value at each training row.
        labels: the names of Z's columns, if it was a data frame.

    >>> import effop, numpy as np
    >>> z = np.linspace(0, 6, 30)
    >>> smooth = effop.Kernel(z, lam=1e-4, lengthscale=2.0)
    >>> sol = effop.solve_effective(np.ones((30, 0)), np.sin(z), absorb=[smooth])
    >>> np.allclose(sol.intercept + sol.absorbed[0].effects, np.sin(z), atol=1e-3)
    True
    """

    effects: Float[Array, "n *t"]
    _kernel: Kernel  # on the rows whose kernel functions are summed
    _weights: Float[Array, "m *t"]

    @staticmethod
    def _of(block: Kernel, points: Array, weights: Array) -> "KernelEffects":
        kernel = replaced(block, _Z=points)
        return KernelEffects(_summed(kernel, weights, block._Z), kernel, weights)

    def _predict(self, entry: Any, name: str, rows: int) -> tuple[Array, Any]:
        Z = self._kernel._new_rows(entry, self.labels, name, rows)._Z
        return run(_summed, self._kernel, self._weights, Z), 0


@compiled(rows_of="Z")
def _summed(kernel: Kernel, weights: Float[Array, "m *t"], Z: Float[Array, "k c"]) -> Array:
    def evaluate(Z: Array, kernel: Kernel, weights: Array) -> Array:
        return dot(kernel._between(Z, kernel._Z), weights)

    def size(platform: Any) -> int:
        return max(int(min(platform.chunk_entries[1], 2**26)) // max(len(weights), 1), 1)

    return map_chunks(evaluate, (Z, kernel, weights), (0, None, None), size)

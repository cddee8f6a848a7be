"""A system known only through its matrix: moments, or a block given to a kernel."""

from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from effop._base.status import Status, require
from effop._linalg.rank import rounding_level
from effop._systems.base import System
from effop._systems.centring import spreads
from effop._xla.contract import dot


class Gram(System):
    """A symmetric positive semidefinite matrix, and no rows."""

    matrix: Float[Array, "d d"]
    data_noise: Float[Array, " d"] | None = None

    squared: ClassVar[bool] = True
    exact: ClassVar[bool] = False

    @property
    def weights(self) -> None:
        return None

    @property
    def centre(self) -> Float[Array, " d"]:
        return jnp.zeros_like(self.norms)

    @property
    def tail(self) -> Float[Array, " d"]:
        return jnp.zeros_like(self.norms)

    @property
    def norms(self) -> Float[Array, " d"]:
        roots = jnp.sqrt(jnp.abs(jnp.diagonal(lax.stop_gradient(self.matrix))))
        return roots if self.data_noise is None else spreads(roots, self.noise)

    @property
    def noise(self) -> Float[Array, " d"]:
        if self.data_noise is None:
            return jnp.zeros_like(self.norms)
        return lax.stop_gradient(self.data_noise)

    @property
    def ones(self) -> Float[Array, " 0"]:
        return jnp.zeros(0, self.matrix.dtype)

    def apply(self, w: Float[Array, "d t"]) -> Float[Array, "0 t"]:
        return w[:0]

    def apply_transposed(self, r: Float[Array, "0 t"]) -> Float[Array, "d t"]:
        return jnp.zeros((self.d, r.shape[1]), r.dtype)

    def columns(self, indices: Int[Array, " k"]) -> Float[Array, "0 k"]:
        return self.matrix[:0, indices]

    def matrix_term(self, w: Float[Array, "d t"]) -> Float[Array, "d t"]:
        return dot(self.matrix, w)

    def diagonal(self, weights: Float[Array, " 0"], scale: Float[Array, " d"]) -> Array:
        return jnp.diagonal(self.matrix) * scale * scale

    def gram(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        return self.matrix * scale[:, None] * scale[None]

    def gram_root(self, scale: Float[Array, " d"]) -> Float[Array, "d d"]:
        values, vectors = jnp.linalg.eigh(self.gram(scale))
        noise = 10 * rounding_level(vectors) * jnp.maximum(values[-1], 1)
        values = jnp.where(values < -noise, jnp.nan, jnp.maximum(values, 0))
        return jnp.sqrt(values)[:, None] * vectors.T

    def status(self) -> Int[Array, ""]:
        return require(jnp.isfinite(self.matrix), Status.NON_FINITE_DATA)

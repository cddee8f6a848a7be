"""The symmetric equations that every method solves, and every derivative reuses.

    r / s + X w + c = f        Xᵀr − (M + Λ) w = g        1ᵀr = h

A regression has `f = y` and `g = h = 0`. The weighted residual `r` is an unknown of its own
because, on wide data, `y − Xw` cancels to nothing as the penalty falls.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from effop._base.ladder import Ladder
from effop._base.status import Status, require
from effop._linalg.rank import grain
from effop._linalg.scaling import divide, epsilon, largest
from effop._systems.base import System
from effop._xla.loops import Flag


class State(NamedTuple):
    """The unknowns `(r, w, c)`, or a right-hand side `(f, g, h)`; one column per target."""

    r: Float[Array, "n t"]
    w: Float[Array, "d t"]
    c: Float[Array, " t"]

    def plus(self, other: "State", times: Array | float = 1) -> "State":
        return jax.tree.map(lambda a, b: a + times * b, self, other)

    def scaled(self, factors: Float[Array, " t"]) -> "State":
        return State(self.r * factors[None], self.w * factors[None], self.c * factors)

    def dot(self, other: "State") -> Float[Array, " t"]:
        return jnp.sum(self.r * other.r, 0) + jnp.sum(self.w * other.w, 0) + self.c * other.c

    def zeros(self) -> "State":
        return jax.tree.map(jnp.zeros_like, self)


def couple(system: System, z: State) -> State:
    """The terms of the equations that involve the data, and no weight or penalty."""
    pull = system.apply_transposed(z.r) - system.matrix_term(z.w)
    return State(system.predict(z.w, z.c), pull, system.total(z.r))


class Ridge(eqx.Module):
    """A system, a penalty in [0, inf] for each feature, and the visible features if any."""

    system: System
    penalty: Float[Array, " d"]
    visible: Int[Array, " p"] | None = None
    ladder: Ladder = Ladder.SAFE

    @property
    def scale(self) -> Float[Array, " d"]:
        """The root of the diagonal of A; zero for features whose weight is fixed at zero."""
        finite = jnp.isfinite(self.penalty)
        root = jnp.sqrt(jnp.where(finite, self.penalty, 0))
        return jnp.where(finite, jnp.hypot(self.system.norms, root), 0)

    @property
    def units(self) -> Float[Array, " d"]:
        """The column scaling that gives A a unit diagonal."""
        return divide(1, self.scale)

    @property
    def active(self) -> Bool[Array, " d"]:
        """Features that are neither dropped nor both constant and unpenalised."""
        return self.scale > 0

    def penalise(self, w: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """`(M + Λ) @ w`, for weights that are zero where the penalty is infinite."""
        finite = jnp.where(jnp.isfinite(self.penalty), self.penalty, 0)
        return finite[:, None] * w + self.system.matrix_term(w)

    def gradient(
        self, r: Float[Array, "n t"], w: Array, g: Array, extended: Flag = np.False_
    ) -> Float[Array, "d t"]:
        """What is left of the middle equation: `b − Aw` when r is the residual of w."""
        return self.system.apply_transposed_finely(r, extended) - self.penalise(w) - g


def is_visible(visible: Int[Array, " p"], d: int) -> Bool[Array, " d"]:
    """Indices as booleans."""
    return jnp.zeros(d, bool).at[visible].set(True)


def index_status(indices: Int[Array, " p"], d: int) -> Int[Array, ""]:
    """Whether feature indices are distinct and in range."""
    distinct = jnp.sum(is_visible(indices, d)) == len(indices)
    return require(distinct & jnp.all((indices >= 0) & (indices < d)), Status.BAD_INDEX)


def hidden_indices(visible: Int[Array, " p"], d: int) -> Int[Array, " q"]:
    """The other features, ascending."""
    hidden = jnp.flatnonzero(~is_visible(visible, d), size=d - visible.shape[0])
    return hidden.astype(visible.dtype)


class Normal(eqx.Module):
    """`G + diag(penalty)`, with G the system's form on columns multiplied by `units`.

    Features whose `units` are zero take no part: their rows and columns are zero.
    """

    system: System
    units: Float[Array, " d"]
    penalty: Float[Array, " d"]

    @staticmethod
    def of(ridge: Ridge) -> "Normal":
        units = ridge.units
        return Normal(ridge.system, units, jnp.where(units > 0, ridge.penalty, 0) * units * units)

    def without(self, features: Bool[Array, " d"]) -> "Normal":
        """The block of the other features."""
        units, penalty = (jnp.where(features, 0, x) for x in (self.units, self.penalty))
        return Normal(self.system, units, penalty)

    @property
    def active(self) -> Bool[Array, " d"]:
        return self.units > 0

    @property
    def resolution(self) -> Float[Array, ""]:
        """The smallest eigenvalue that products can tell from zero.

        Unpenalised columns that were stored in float32 hold no more digits in float64.
        """
        stored = largest(jnp.where(self.penalty == 0, self.system.noise * self.units, 0))
        rounding = (10 * epsilon(self.units)) ** (1 if self.system.squared else 2)
        return jnp.maximum(rounding, (10 * jnp.minimum(stored, grain(np.float32))) ** 2)

    def masked(self, x: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """x on the active features, and zero on the others."""
        return jnp.where(self.active[:, None], x, 0)

    def gram_product(self, x: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """`G @ x`: one product with X and one with Xᵀ."""
        system, w = self.system, self.units[:, None] * x
        image = system.apply_transposed(system.weigh(system.apply(w))) + system.matrix_term(w)
        return self.units[:, None] * image

    def __call__(self, x: Float[Array, "d t"]) -> Float[Array, "d t"]:
        return self.gram_product(x) + self.penalty[:, None] * x

    def noise(self, seed: int | Array, columns: int) -> Float[Array, "d k"]:
        """Standard normal entries on the active features, the same on every call."""
        return self.masked(gaussian(seed, (self.system.d, columns), self.units))


def gaussian(seed: int | Array, shape: tuple[int, ...], like: Array) -> Array:
    """Reproducible standard normal entries, the same in either precision."""
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(like.dtype)

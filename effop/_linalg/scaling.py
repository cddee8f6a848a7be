"""Arithmetic that stays finite at zero and at the ends of the float range."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


def epsilon(x: Array) -> float:
    """The machine epsilon of an array's float type."""
    return float(jnp.finfo(x.dtype).eps)


def largest_invertible(x: Array) -> float:
    """Past this size, quotients by a number come near underflow, where XLA flushes them to zero."""
    return 1e-6 / float(jnp.finfo(x.dtype).tiny)


def is_tame(x: Array) -> Bool[Array, "..."]:
    """Whether products of four such numbers stay finite, as a second derivative needs."""
    return jnp.abs(x) < jnp.finfo(x.dtype).max ** 0.25


def all_finite(x: Array) -> Bool[Array, ""]:
    """Whether no entry is NaN or inf. On a CPU, a sum is far faster than a boolean reduction."""
    return jnp.sum(x * 0) == 0


def all_zero(x: Array) -> Bool[Array, ""]:
    """Whether every entry is zero, by reductions that need no temporary."""
    return (jnp.max(x, initial=0) == 0) & (jnp.min(x, initial=0) == 0)


def divide(a: Array | float, b: Array) -> Array:
    """`a / b`, and zero (with a zero derivative) where `b` is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def safe_sqrt(x: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def scaled(x: Array, factors: Array | float) -> Array:
    """`x * factors`, where x may be complex and the factors real, even under strict promotion."""
    return x * jnp.asarray(factors).astype(x.dtype)


def unless_zero(x: Array, factors: Array) -> Array:
    """`x * factors`, in a form that XLA folds away if x is a constant zero."""
    return jnp.where(x == 0, 0, x * factors)


def largest(x: Float[Array, "n *t"]) -> Float[Array, "*t"]:
    """The largest magnitude in each column; zero for no rows. It cannot overflow."""
    return jnp.max(jnp.abs(x), axis=0, initial=0)


def column_norms(x: Float[Array, "n *t"]) -> Float[Array, "*t"]:
    """Euclidean norms of columns whose squares may underflow or overflow."""
    # This is at most the norm, and on a CPU a sum is three times as fast as a maximum.
    unit = lax.stop_gradient(jnp.sum(jnp.abs(x) * max(len(x), 1) ** -0.5, axis=0))
    squares = jnp.sum((x * divide(1, unit)[None]) ** 2, axis=0)
    return unit * jnp.sqrt(jnp.where(unit == 0, 1, squares))


def power_of_two(x: Array) -> Array:
    """The nearest one. Multiplying or dividing by it is exact."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0)


def on_grid(x: Array, spacing: Array) -> Array:
    """x rounded to multiples of a power of two near `spacing`. What is left of x is exact."""
    spacing = power_of_two(spacing)
    return jnp.round(x * divide(1, spacing)) * spacing


def sum_of_logs(x: Array) -> Float[Array, ""]:
    """Over the entries that are positive and finite."""
    return jnp.sum(jnp.log(jnp.where((x > 0) & jnp.isfinite(x), x, 1)))


def strongest(x: Float[Array, " d"], k: int) -> Int[Array, " k"]:
    """The indices of the k largest. `lax.top_k` would gather a batch that is split over devices."""
    return jnp.argsort(-x)[:k].astype(jnp.int32)

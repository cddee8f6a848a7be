"""Student's t distribution for any positive degrees of freedom, which JAX lacks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, betaln, erfc
from jaxtyping import Array, Float

from effop._linalg.scaling import epsilon
from effop._xla.loops import falling_root

_NORMAL = 1e15  # degrees of freedom that stand for infinitely many


@jax.custom_jvp
@jax.jit
def two_sided_tail(t: Float[Array, "*shape"], dof: Float[Array, ""]) -> Float[Array, "*shape"]:
    """`P(|T| > |t|)`."""
    # The incomplete beta function loses digits as its arguments grow.
    many = 200 if t.dtype == jnp.float64 else 30
    dof = jnp.minimum(dof, _NORMAL)
    few, ratio = jnp.minimum(dof, many), t**2 / dof
    near = 1 - betainc(0.5, few / 2, ratio / (1 + ratio))
    far = betainc(few / 2, 0.5, 1 / (1 + ratio))

    # An asymptotic series for the normal deviate with the same tail.
    y, b = jnp.minimum((dof - 0.5) * jnp.log1p(ratio), 1e4), 48 * (dof - 0.5) ** 2
    series = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y**2 + 100 + b)
    z = ((series + y + 3) / b + 1) * jnp.sqrt(y)
    return jnp.where(dof > many, erfc(z / math.sqrt(2)), jnp.where(t**2 < 1, near, far))


@two_sided_tail.defjvp
def _two_sided_tail_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    t, dof = primals[0], jnp.minimum(primals[1], _NORMAL)
    # JAX has no derivative of the incomplete beta function in its parameters.
    # The step is above the usual cube root of ε, as the tail has several roundings.
    step = epsilon(dof) ** 0.25 * dof
    in_dof = (two_sided_tail(t, dof + step) - two_sided_tail(t, dof - step)) / (2 * step)
    log_density = -(dof + 1) / 2 * jnp.log1p(t**2 / dof) - betaln(dof / 2, 0.5) - jnp.log(dof) / 2
    in_t = -2 * jnp.sign(t) * jnp.exp(log_density)
    # An effect that has no t value must not spoil the derivatives of the others.
    in_t, in_dof = (jnp.where(jnp.isnan(t), 0, slope) for slope in (in_t, in_dof))
    return two_sided_tail(t, dof), in_t * tangents[0] + in_dof * tangents[1]


@jax.jit
def critical_value(tail: Float[Array, ""], dof: Float[Array, ""]) -> Float[Array, ""]:
    """The t whose `two_sided_tail` is `tail`, by bisection on its logarithm; inf if too large."""
    limit = jnp.full_like(dof, math.log(jnp.finfo(dof.dtype).max) / 3)
    log_t = falling_root(
        lambda log_t: two_sided_tail(jnp.exp(log_t), dof) - tail, limit, jnp.finfo(dof.dtype).bits
    )
    return jnp.where(two_sided_tail(jnp.exp(limit), dof) > tail, jnp.inf, jnp.exp(log_t))

"""A differentiable stand-in for choosing the k largest."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from effop._base.guard import guarded
from effop._base.inputs import as_default_floats, as_floats
from effop._base.status import Status, checked, require
from effop._linalg.scaling import epsilon
from effop._xla.loops import falling_root
from effop._xla.programs import compiled


def soft_top_k(
    logits: Float[ArrayLike, " d"], k: ArrayLike, temperature: ArrayLike = 1.0
) -> Float[Array, " d"]:
    """A mask in [0, 1] that sums to `k`: `sigmoid((logits - threshold) / temperature)`.

    Differentiable to any order in all three arguments.

    Args:
        logits: (d,) scores. `inf` forces a feature in, and `-inf` out.
        k: the sum, in [0, d].
        temperature: positive. Towards zero, the mask becomes that of the `k` largest logits.

    Returns:
        The (d,) mask, for `solve_effective(..., mask=)` and the losses.

    >>> import effop
    >>> mask = effop.soft_top_k([3.0, -1.0, 2.0, 0.0], 2, temperature=0.5)
    >>> [round(float(m), 2) for m in mask]
    [0.98, 0.02, 0.88, 0.12]
    """
    logits = as_default_floats(logits, "logits")
    dtype = logits.dtype
    if logits.ndim != 1 or logits.size == 0:
        raise ValueError(f"logits must have shape (features,), not {logits.shape}.")
    k, temperature = as_floats(k, "k", dtype), as_floats(temperature, "temperature", dtype)
    if k.shape or temperature.shape:
        raise ValueError("k and temperature must be scalars.")
    return checked(_checked_mask(logits, k, temperature))


@compiled()
def _checked_mask(
    logits: Float[Array, " d"], k: Float[Array, ""], temperature: Float[Array, ""]
) -> tuple[Float[Array, " d"], Int[Array, ""]]:
    valid = (temperature > 0) & (k >= 0) & (k <= logits.size) & ~jnp.isnan(logits)
    status = require(valid, Status.BAD_TOP_K)
    return guarded(status == 0, relaxed_mask, logits, k, temperature), status


def relaxed_mask(
    logits: Float[Array, " d"], k: Float[Array, ""], temperature: Float[Array, ""] | float
) -> Float[Array, " d"]:
    """`soft_top_k` without its checks."""
    d, info = logits.size, jnp.finfo(logits.dtype)
    # Measured from the k-th largest logit, the threshold lies within `reach` temperatures.
    reach = math.log(d / epsilon(logits))
    logits = jnp.clip(logits, info.min / 4, info.max / 4)
    rank = jnp.ceil(jnp.clip(lax.stop_gradient(k), 1, d)).astype(jnp.int32)
    gaps = logits - _ascending(lax.stop_gradient(logits))[d - rank]
    near = jnp.abs(gaps) <= 4 * reach * temperature
    far = jnp.where(gaps > 0, jnp.inf, -jnp.inf)
    scores = jnp.where(near, jnp.where(near, gaps, 0) / temperature, far)

    threshold = falling_root(
        lambda threshold: jnp.sum(jax.nn.sigmoid(scores - threshold)) - k,
        jnp.full_like(logits, reach, shape=()),
        info.nmant + 8,
    )
    return jnp.where((k == 0) | (k == d), k / d, jax.nn.sigmoid(scores - threshold))


def _ascending(x: Float[Array, " d"]) -> Float[Array, " d"]:
    """On a CPU, XLA sorts integers four times as fast as floats. A TPU has no 64-bit bitcast."""
    if x.dtype != jnp.float32:
        return jnp.sort(x, stable=False)

    def ordered(bits: Array) -> Array:  # the bits of negative floats count downwards
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    return ordered(jnp.sort(ordered(x.view(jnp.int32)), stable=False)).view(x.dtype)

"""Approximate leave-one-out under softmax loss, which needs the whole inverse Hessian.

With `R = xᵀA⁻¹x` and the row's own curvature H, both K×K, leaving a row out moves its η by
`−R (I − H R)⁻¹ score`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from effop._base.status import Status, require
from effop._fit.task import Task
from effop._glm.fit import present_classes
from effop._linalg.definite import Definite
from effop._linalg.roots import inverse_norm
from effop._linalg.scaling import divide, epsilon
from effop._validation.scoring import ACCEPTED_NOISE
from effop._xla.contract import einsum, outer
from effop._xla.platforms import require_memory

_LARGEST_SIDE = 8192


def classes_left_out(task: Task, eta: Float[Array, "n K"]) -> tuple[Array, Int[Array, ""]]:
    """Each row's η after one Newton step of the fit without it, and the status."""
    (n, classes), d = eta.shape, task.data.X.shape[1] + 1
    side, remedy = d * classes, "Use kfold_loss, which needs no such matrix."
    needs = f"Leave-one-out under softmax loss inverts a matrix of side (d + 1) K = {side}"
    if side > _LARGEST_SIDE:
        raise ValueError(f"{needs}, and its limit is {_LARGEST_SIDE}. {remedy}")
    require_memory(8 * side**2 + 3 * n * side * classes, eta.dtype, f"{needs}, and so", remedy)

    problem, eps = task.pose(), epsilon(eta)
    system, identity = problem.system, jnp.eye(classes, dtype=eta.dtype)
    live, weights = task.weights[:, None] > 0, task.weights[:, None]
    y, fitted = (jnp.where(live, x, 0) for x in (task.data.y, eta))
    p, present = task.loss.mean(fitted), present_classes(problem)[0].astype(eta.dtype)
    own = p[:, :, None] * (identity[None] - p[:, None])
    # A constant on every class, and an absent class, change no probability. Pin them.
    pinned = present[:, None] * present[None] / classes + jnp.diag(1 - present)
    level = lax.stop_gradient(task.loss.curvature(y, fitted)) + eps
    rows = weights[..., None] * (own + level[..., None] * pinned[None])
    rows = jnp.concatenate([rows, jnp.broadcast_to(identity, (system.n - n, classes, classes))])

    # A trace of variance keeps a dropped feature's derivative in its mask.
    spread = jnp.sqrt(problem.penalty.alpha + divide(eps, system.norms) ** 2 + eps**4)
    X = jnp.column_stack([system.dense() * spread[None], system.ones])
    beta = jnp.append(problem.penalty.beta * problem.penalty_scale, 0)
    A = einsum("nkl,nd,ne->kdle", rows, X, X).reshape(side, side)
    units, factor = Definite.scaled(A + jnp.diag(jnp.tile(beta, classes)))
    W = units[:, None] * factor.root
    R = einsum("nd,kdle,ne->nkl", X[:n], outer(W, W).reshape(classes, d, classes, d), X[:n])

    complement = identity[None] - einsum("nkl,nlm->nkm", weights[..., None] * own, R)
    force = jnp.linalg.solve(complement, (weights * task.loss.score(y, fitted))[..., None])
    accurate = eps * inverse_norm(factor.fixed_root) < ACCEPTED_NOISE
    status = require(accurate & jnp.isfinite(factor.fixed_log_det), Status.ILL_CONDITIONED)
    return eta - einsum("nkl,nl->nk", R, force[..., 0]), status

"""The normal equations of a regression, for the kernels to work on."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from effop._base.call import run
from effop._base.guard import guarded
from effop._base.status import Status, checked, first_failure, require
from effop._fit.problem import Problem
from effop._fit.task import Task
from effop._linalg.scaling import divide
from effop._systems.base import System
from effop._xla.contract import inner, weighted_gram
from effop._xla.derivatives import with_derivatives_of
from effop._xla.platforms import require_memory
from effop._xla.programs import compiled


def normal_equations(
    X: Any,
    y: Any,
    *,
    lam: Any = 0.0,
    sample_weight: Any = None,
    tikhonov: Any = None,
    fit_intercept: bool = True,
) -> tuple[Float[Array, "d d"], Float[Array, "d *t"]]:
    """`A = XᵀSX + diag(lam) + ΓᵀΓ`, (d, d), and `b = XᵀSy`, (d,) or (d, t), after centring.

    The arguments are those of `solve_effective`.

    >>> import effop
    >>> A, b = effop.normal_equations([[0.0], [2.0]], [1.0, 5.0], lam=1.0)
    >>> A.tolist(), b.tolist()
    ([[3.0]], [4.0])
    """
    task, header = Task.parse(
        X, y, lam=lam, sample_weight=sample_weight, tikhonov=tikhonov, fit_intercept=fit_intercept
    )
    return run(lambda task: checked(_normal_equations(task)), task, header=header)


def centred_gram(system: System, weights: Float[Array, " n"] | None) -> Float[Array, "d d"]:
    """The system's `XᵀSX`, streamed, and differentiable in its data and in these weights."""
    require_memory(
        2 * system.d**2,
        system.dtype,
        f"The Gram matrix of {system.d} features",
        "Use solve_effective or eliminate on the rows, which need no matrix of that size.",
    )

    def plain(system: System, weights: Array | None) -> Array:
        rows = system.dense()
        counted = system.counted(weights)
        total = inner(rows, counted)
        return weighted_gram(rows, weights) - divide(total, jnp.sum(counted))[:, None] * total[None]

    value = lax.stop_gradient(system).gram(jnp.ones(system.d, system.dtype))
    return with_derivatives_of(plain, value, system, weights)


@compiled()
def _normal_equations(task: Task) -> Any:
    problem, lam = task.pose(), task.penalties.lam
    system, targets = problem.system, problem.targets
    finite = jnp.all(jnp.isfinite(targets)) & jnp.all(jnp.isfinite(system.norms**2))
    status = first_failure(
        require(lam >= 0, Status.BAD_PENALTY),
        system.status(),
        require(finite, Status.NON_FINITE_DATA),
    )

    def equations(problem: Problem, lam: Array) -> Any:
        A = centred_gram(problem.system, problem.weights)
        b = problem.b.reshape((system.d, *task.data.y.shape[1:]))
        return A + jnp.diag(jnp.broadcast_to(lam, system.d)), b

    return guarded(status == 0, equations, problem, lam), status

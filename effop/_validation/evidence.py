"""The marginal likelihood of the Gaussian model whose posterior mean is the ridge solution."""

from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from effop._base.call import run
from effop._base.data import Data
from effop._base.guard import guarded
from effop._base.status import Status, checked, first_failure, require
from effop._fit.absorbed import Absorbed
from effop._fit.problem import Problem
from effop._fit.task import Task
from effop._linalg.scaling import sum_of_logs
from effop._solvers.base import Solver
from effop._validation.envelope import minimum
from effop._validation.hat import Hat, free_rows
from effop._validation.scoring import (
    ACCEPTED_NOISE,
    holds_moments,
    loss_of_each_target,
    over_targets,
    solve_frozen,
)
from effop._xla.programs import batched_through_cache, compiled


def evidence_loss(
    X: Any,
    y: Any = None,
    visible: Any = None,
    *,
    mask: Any = None,
    lam: Any = 1.0,
    lam_hidden: Any = None,
    mode: str = "exact",
    sample_weight: Any = None,
    tikhonov: Any = None,
    fit_intercept: bool = True,
    absorb: Any = None,
    per_target: bool = False,
) -> Float[Array, "*t"]:
    """The negative log marginal likelihood of y, in nats, at the best noise variance σ².

    Row i has noise of variance `σ²/s_i`, and the weights have prior precision `(Λ + ΓᵀΓ)/σ²`.
    The intercept and unpenalised features have flat priors, which makes this the restricted
    likelihood (REML) of a linear mixed model: compare values only between models that leave the
    same features unpenalised. It is differentiable to second order in the positive penalties and
    weights, the mask and the data.

    Args:
        X: (n, d) features.
        y: (n,) or (n, t) targets, each with its own σ².
        per_target: return a (t,) loss for (n, t) targets, and not its mean.

    The other arguments, and the errors, are those of `solve_effective`.

    >>> import effop
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.1, 0.9, 2.1, 2.9]
    >>> [round(float(effop.evidence_loss(X, y, lam=lam)), 2) for lam in (0.01, 100.0)]
    [1.63, 5.56]
    """
    if holds_moments(X):
        raise ValueError("evidence_loss needs the rows. With one Moments a fold, use kfold_loss.")
    if mode == "decoupled":
        raise ValueError("Decoupled mode has no likelihood, and so no evidence. Use kfold_loss.")
    options = visible, mask, lam, lam_hidden, mode, sample_weight, tikhonov, fit_intercept
    task, header = Task.parse(X, y, *options, absorb=absorb, per_target=True)
    return run(
        lambda task: checked(_evidence_loss(task, bool(per_target))), task.padded(), header=header
    )


@compiled("per_target")
@batched_through_cache
def _evidence_loss(task: Task, per_target: bool) -> tuple[Array, Array]:
    losses, status = loss_of_each_target(
        lambda x: attrgetter("losses", "status")(evidence(x)), task
    )
    return over_targets(losses, task.data.y.ndim, per_target), status


class Evidence(NamedTuple):
    """Each target's loss and its best σ², which rests on `freedom` observations."""

    losses: Float[Array, " t"]
    variance: Float[Array, " t"]
    freedom: Float[Array, ""]
    solver: Solver
    status: Int[Array, ""]


def evidence(task: Task) -> Evidence:
    """`evidence_loss` on checked arguments."""
    absorbed = Absorbed.of(task) if task.stacked else None
    posed, prior = (task if absorbed is None else absorbed.task).pose(), _prior(task)
    problem, solver, z, status = fitted = solve_frozen(posed)
    system, freedom, of_blocks = problem.system, free_rows(solver), jnp.zeros((), z.w.dtype)
    if absorbed is not None:
        absorber, found = absorbed.absorber, absorbed.absorber.diagnose()
        freedom -= absorber.added_rows + found.flat
        of_blocks = (
            found.log_det + sum_of_logs(absorber.weights) - sum_of_logs(absorber.row_weights)
        )
        status = first_failure(absorbed.status, found.status, status)
    statuses = [status, require(~solver.singular, Status.IMPROPER_PRIOR)]
    if prior is not None:
        prior_fit = solve_frozen(prior)
        prior_solver = prior_fit.solver
        statuses += [prior_fit.status, require(~prior_solver.singular, Status.IMPROPER_PRIOR)]
        freedom -= free_rows(prior_solver)

    hat, empty = Hat.of(fitted), ~jnp.any(system.row_scale[: len(problem.y)] > 0)
    resolved = hat.misfit_noise() < ACCEPTED_NOISE * jnp.sqrt(minimum(problem, solver, z))
    status = first_failure(
        *statuses,
        require(empty | (freedom > 0), Status.TOO_FEW_ROWS),
        require(empty | resolved, Status.UNRESOLVED_LOSS),
    )

    def loss(problem: Problem, prior: Problem | None, of_blocks: Array) -> tuple[Array, Array]:
        volume = hat.log_volume(problem) + of_blocks
        if prior is not None:
            volume -= Hat.of(prior_fit).log_volume(prior)
        variance = problem.penalty_scale * minimum(problem, solver, z) / jnp.maximum(freedom, 1)
        deviance = freedom * (1 + jnp.log(2 * jnp.pi * jnp.where(empty, 1, variance))) + volume
        return jnp.where(empty, 0, deviance / 2), variance

    losses, variance = guarded(status == 0, loss, posed, prior, of_blocks)
    return Evidence(losses, variance, freedom, solver, status)


def _prior(task: Task) -> Problem | None:
    """Γ's rows on their own: they are part of the prior, and no evidence for it."""
    if task.tikhonov is None:
        return None
    rows = Data(task.tikhonov, jnp.zeros(len(task.tikhonov), task.tikhonov.dtype), None)
    return Task(rows, None, task.penalties, decoupled=False, intercept=False).pose()

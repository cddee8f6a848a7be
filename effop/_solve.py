"""`solve_effective`: check the arguments, then run one compiled program."""

from functools import partial
from typing import Any

from effop._base.call import run
from effop._base.ladder import Ladder
from effop._base.status import checked_result
from effop._base.tables import Header
from effop._fit.absorbed import Absorbed
from effop._fit.losses import Loss, Squared, as_loss
from effop._fit.problem import Problem
from effop._fit.solution import (
    Solution,
    has_settled,
    shaped_like,
    side_by_side,
    unpadded,
    with_origin,
)
from effop._fit.squared import fit
from effop._fit.task import Task
from effop._glm.fit import check_loss, fit_nonlinear
from effop._glm.working import fit_with_blocks
from effop._solvers.base import Method
from effop._solvers.choose import check_method, check_partition, choose_method
from effop._solvers.direct import Direct, Rough
from effop._xla.platforms import CPU, GPU, TPU
from effop._xla.programs import batched_through_cache, compiled


def solve_effective(
    X: Any,
    y: Any,
    visible: Any = None,
    *,
    mask: Any = None,
    lam: Any = 1.0,
    lam_hidden: Any = None,
    mode: str = "exact",
    method: Method | None = None,
    loss: str | Loss = "squared",
    sample_weight: Any = None,
    tikhonov: Any = None,
    fit_intercept: bool = True,
    absorb: Any = None,
    offset: Any = None,
) -> Solution:
    """Fit a ridge regression by eliminating its hidden features.

    Minimises `Σ s_i (y_i − c − x_i·w)² + Σ λ_j w_j² + ‖Γw‖²`. Where many weights do, it returns
    those of least norm. It is differentiable in every float argument.

    Args:
        X: (n, d) features: an array, a data frame, a SciPy sparse matrix or a BCOO.
        y: (n,) or (n, t) targets. Under softmax loss, (n, K) probabilities or (n,) integer labels.
        visible: (p,) indices or names, or (d,) concrete booleans. By default, every feature.
        mask: (d,) floats in [0, 1], in place of `visible`: a differentiable partition with
            `1/λ_j = m_j/lam + (1 − m_j)/lam_hidden`.
        lam: the penalty on visible features; a scalar, (d,) or (d, t), in [0, inf].
        lam_hidden: the penalty on hidden ones; `lam` by default, and `inf` drops them. If it
            equals `lam`, every partition gives the same model in exact mode.
        mode: `"exact"`, or `"decoupled"` for the approximation `b_Q = 0`.
        method: `Direct()`, `Neumann()`, `FixedPoint()` or `CG()`; chosen by size by default.
        loss: `"squared"`, `"logistic"`, `"softmax"`, `"poisson"`, `"huber"` or `Huber(delta)`.
        sample_weight: (n,) weights s. Rows of weight zero are ignored, whatever they hold.
        tikhonov: (r, d) matrix Γ.
        fit_intercept: whether to fit the unpenalised intercept c.
        absorb: a list of `Categories` and `Kernel` blocks, which add to the linear predictor.
        offset: (n,) or shaped like y: a known part of the linear predictor, such as a log exposure.

    Raises:
        ValueError: for a wrong shape or option.
        EffopError: for a bad value or a failed solve. Under a JAX transformation, the solution's
            `status` says so instead, and its values and derivatives are NaN.

    >>> import effop
    >>> X = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]
    >>> sol = effop.solve_effective(X, [2.0, 1.0, 3.0, 0.0], [0], lam=0.0, lam_hidden=1.0)
    >>> [round(float(w), 3) for w in sol.coef]
    [2.0, 0.5]
    """
    check_method(method)
    task, header = Task.parse(
        X,
        y,
        visible,
        mask,
        lam,
        lam_hidden,
        mode,
        sample_weight,
        tikhonov,
        fit_intercept,
        loss=as_loss(loss),
        sparse=True,
        absorb=absorb,
        offset=offset,
        per_target=True,
    )
    return solve_task(task, header, method)


def solve_task(task: Task, header: Header, method: Method | None) -> Solution:
    """`solve_effective` on parsed arguments."""
    check_partition(method, task.penalties.visible, task.penalties.mask)
    check_loss(task.loss, task.decoupled, method)
    task = task.with_host_root()
    solution = run(
        lambda task: checked_result(_solve(task, method)),
        # An iterative method draws its sketch by the shape, and a truncation depends on that.
        task.padded() if method is None or isinstance(method, Direct) else task,
        header=header,
        accurate=partial(has_settled, method),
    )
    return Solution._named(unpadded(solution, task.data.X.shape[1]), header)  # binding is slow


@compiled("method")
@batched_through_cache
def _solve(task: Task, method: Method | None) -> Solution:
    if task.absorb and not isinstance(task.loss, Squared):
        return fit_with_blocks(task, method)
    if task.absorb:
        absorbed = Absorbed.of(task)
        return absorbed.completed(shaped_like(_fit(absorbed.task.pose(), method), task.data.y.ndim))
    if task.penalties.per_target:
        solution = side_by_side(task.each_target(lambda one: _fit(one.pose(), method)))
    else:
        solution = shaped_like(_fit(task.pose(), method), task.data.y.ndim)
    return with_origin(solution, task.data.origin)


def _fit(problem: Problem, method: Method | None) -> Solution:
    if not isinstance(problem.loss, Squared):
        return fit_nonlinear(problem, method)
    system, rough = problem.system, Rough(problem.y.shape[1])
    if method is None and Ladder.ROUGH in problem.penalties.ladder:
        pays = any(rough.rounding(system, platform) for platform in (CPU, GPU, TPU))
        method = rough if pays and isinstance(choose_method(None, system), Direct) else None
    return fit(problem, method)[0]

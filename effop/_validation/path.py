"""`ridge_path`: the cross-validated error of plain ridge along a grid, and the best solutions."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from effop._base.call import run
from effop._base.data import Data, as_data, owned
from effop._base.guard import one_unless_differentiated
from effop._base.inputs import as_floats
from effop._base.precision import available
from effop._base.result import Named
from effop._base.status import Status, checked_result, first_failure, raise_if_failed, require
from effop._base.tables import by_name
from effop._fit.penalties import Penalties
from effop._fit.problem import Problem
from effop._fit.solution import Solution, has_settled, shaped_like, with_origin
from effop._fit.squared import fit
from effop._fit.task import Task
from effop._solvers.direct import Direct
from effop._validation.folds import Folds, Shared, as_folds, share, stored_square, with_square
from effop._validation.pencil import kfold_path, leave_one_out_path
from effop._validation.scoring import holds_moments
from effop._xla.loops import while_loop
from effop._xla.programs import compiled
from effop._xla.sharding import is_sharded, on_device

_BATCH = 64  # targets that share a penalty and are solved together


class RidgePath(Named):
    """Cross-validated errors along a grid of penalties. It refers to the data, to solve later.

    Attributes:
        lams: (L,) penalties, in the caller's order.
        loss: (L,) or (L, t) weighted mean squared errors.
        status: a `Status` code. Unless it is `OK`, the losses are NaN.
        feature_names, target_names: the columns of X and y, if they were data frames.

    >>> import effop
    >>> X = [[0.0], [1.0], [2.0], [3.0]]
    >>> y = [[0.0, 1.0], [1.0, -1.0], [2.0, -1.0], [3.0, 1.0]]
    >>> path = effop.ridge_path(X, y, [0.125, 1.0, 8.0])
    >>> path.best_lam.tolist(), path.solution().coef.shape
    ([0.125, 8.0], (1, 2))
    """

    lams: Float[Array, " lams"]
    loss: Float[Array, "lams *t"]
    status: Int[Array, ""]
    data: Data = eqx.field(repr=False)
    square: Shared = eqx.field(repr=False)
    fit_intercept: bool = eqx.field(static=True)

    @property
    def best_lam(self) -> Float[Array, "*t"]:
        """The penalty of least loss: a scalar, or (t,) with one for each target."""
        return run(_best, self.lams, self.loss, self.status)

    def solution(self, lam: Any = None) -> Solution:
        """The fit on all the rows, at `best_lam` or at a scalar or (t,) `lam`, on the grid or off.

        It is as accurate as `solve_effective`, but not differentiable.
        """
        y = self.data.y
        lam = self.best_lam if lam is None else by_name(lam, self.target_names, "lam")
        lam = as_floats(lam, "lam", available(y.dtype))
        if lam.shape not in ((), y.shape[1:]):
            raise ValueError(f"lam must be a scalar or one value a target, not {lam.shape}.")

        def solve(data: Data, square: Shared, lam: Array) -> Solution:
            square = square if data.y.dtype == y.dtype else None
            return checked_result(_solve_each(data, square, lam, self.status, self.fit_intercept))

        settled = partial(has_settled, None)
        return run(solve, self.data, self.square, lam, accurate=settled)._named(self._header)

    def _shown(self) -> list[str]:
        return super()._shown() + (["best_lam"] if self.status.shape == () else [])


@compiled()
def _best(lams: Array, loss: Array, status: Array) -> Array:
    return jnp.where(status == 0, lams[jnp.argmin(loss, axis=0)], jnp.nan)


def ridge_path(
    X: Any,
    y: Any,
    lams: Any,
    folds: Any = None,
    *,
    sample_weight: Any = None,
    fit_intercept: bool = True,
) -> RidgePath:
    """The cross-validated error of plain ridge for every penalty and every target.

    One decomposition (for each fold) serves the whole grid, unless the precision cannot span it.
    No coefficients are stored. The losses are not differentiable, and their derivatives are NaN:
    for those, use `loo_loss` or `kfold_loss`.

    Args:
        X: (n, d) features.
        y: (n,) or (n, t) targets.
        lams: (L,) penalties in [0, inf], in any order.
        folds: `None` for exact leave-one-out; otherwise as in `kfold_loss`.
        sample_weight: (n,) weights. Rows of weight zero are ignored, whatever they hold.
        fit_intercept: whether to fit an unpenalised intercept.

    >>> import effop
    >>> path = effop.ridge_path([[0.0], [1.0], [2.0]], [0.0, 2.0, 2.0], [0.0, 1.0])
    >>> [round(float(loss), 3) for loss in path.loss]
    [3.0, 1.667]
    """
    if holds_moments(X):
        raise ValueError("ridge_path needs the rows. With one Moments a fold, use kfold_loss.")
    intercept = bool(fit_intercept)
    data, header = as_data(X, y, sample_weight, intercept=intercept, kept=True)
    lams = as_floats(lams, "lams", data.y.dtype)
    if lams.ndim != 1 or not lams.size:
        raise ValueError(f"lams must list one or more penalties, not have shape {lams.shape}.")
    folds = None if folds is None else as_folds(folds, len(data.y), header.rows, data.y)

    def sweep(data: Data, lams: Array) -> RidgePath:
        data, lams = on_device((data, lams))
        loss, status, square = _losses(data, lams, folds, intercept)
        raise_if_failed(status, loss)
        return RidgePath(lams, loss, status, data, square, intercept)

    return run(sweep, *owned((data, lams)), header=header)._named(header)


def _frozen_problem(data: Data, intercept: bool) -> Problem:
    unset = Penalties(jnp.ones((), data.y.dtype))
    return Task(lax.stop_gradient(data), None, unset, decoupled=False, intercept=intercept).pose()


def _unmoved(status: Array, value: Any, *inputs: Any) -> Any:
    """`value`, or NaN after a failure. Its derivatives in the inputs are NaN, and not zero."""
    one = one_unless_differentiated(jnp.array(False), inputs)
    return jax.tree.map(lambda x: jnp.where(status == 0, x, jnp.nan) * one, value)


@compiled("intercept")
def _losses(
    data: Data, lams: Array, folds: Folds | None, intercept: bool
) -> tuple[Array, Array, Shared]:
    sweep = custom_vmap(partial(_sweep, intercept))
    sweep.def_vmap(partial(_sweep_batch, intercept))
    losses, status, square = sweep(*lax.stop_gradient((data._replace(origin=None), lams, folds)))
    return _unmoved(status, losses, data, lams), status, square


def _sweep(
    intercept: bool, data: Data, lams: Array, folds: Folds | None
) -> tuple[Array, Array, Shared]:
    problem = _frozen_problem(data, intercept)
    rows = problem.system
    if folds is None:
        square = stored_square(rows)
        whole = dataclasses.replace(problem, system=with_square(rows, square))
        losses, status = leave_one_out_path(whole, lams)
    else:
        folds = folds.dealt(problem.row_weights)
        square = share(rows, folds, jnp.ones_like(rows.norms))
        losses, status = kfold_path(problem, folds, square, lams)
    status = first_failure(require(lams >= 0, Status.BAD_PENALTY), status)
    return losses.reshape(len(lams), *data.y.shape[1:]), status, square


def _sweep_batch(intercept: bool, size: int, batched: Any, *inputs: Any) -> tuple[Any, Any]:
    """A batch of y alone becomes more targets. Otherwise each would get its own factors."""
    data, lams, folds = inputs
    if not batched[0].y or sum(jax.tree.leaves(batched)) > 1 or is_sharded(data.y):
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        found = jax.vmap(partial(_sweep, intercept), axes)(*inputs)
        return found, jax.tree.map(lambda _: True, found)
    y = jnp.moveaxis(data.y.reshape(size, len(data.X), -1), 0, 1)
    counted = True if data.weights is None else (data.weights > 0)[:, None, None]
    finite = jnp.all(jnp.isfinite(y), axis=(0, 2), where=counted)  # a bad y fails alone
    y = jnp.where(finite[None, :, None], y, 0).reshape(len(y), -1)
    losses, status, square = _sweep(intercept, data._replace(y=y), lams, folds)
    losses = jnp.moveaxis(losses.reshape(len(lams), size, *data.y.shape[2:]), 1, 0)
    status = jnp.where(finite, status, Status.NON_FINITE_DATA.value)
    return (losses, status, square), (True, True, jax.tree.map(lambda _: False, square))


@compiled("intercept")
def _solve_each(
    data: Data, square: Shared, lam: Float[Array, "*t"], status: Array, intercept: bool
) -> Solution:
    """A refined solve for each batch of targets that have the same penalty."""
    problem = _frozen_problem(data, intercept)
    problem = dataclasses.replace(problem, system=with_square(problem.system, square))
    t = problem.y.shape[1]
    lams, size = jnp.broadcast_to(lax.stop_gradient(lam), t), min(t, _BATCH) if lam.ndim else t

    def solve(lam: Array, y: Array) -> Solution:
        return fit(problem.with_targets(y).with_penalty(lam), Direct())[0]

    def step(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        whole, pending = carry
        first = jnp.argmax(pending)
        alike = (pending & (lams == lams[first])).at[first].set(True)
        batch = jnp.flatnonzero(alike, size=size, fill_value=first)
        part = solve(lams[first], problem.y[:, batch])
        whole = dataclasses.replace(
            whole,
            coef=whole.coef.at[:, batch].set(part.coef),
            intercept=whole.intercept.at[batch].set(part.intercept),
            status=first_failure(whole.status, part.status),
            solver_residual=jnp.maximum(whole.solver_residual, part.solver_residual),
            iterations=jnp.maximum(whole.iterations, part.iterations),
            hidden_dropped=part.hidden_dropped,
        )
        return whole, pending.at[batch].set(False)

    like = jax.eval_shape(solve, jnp.ones((), lams.dtype), problem.y)
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    empty = dataclasses.replace(empty, status=status)
    whole, _ = while_loop(lambda carry: jnp.any(carry[1]), step, (empty, jnp.ones(t, bool)))
    coef, offset = _unmoved(whole.status, (whole.coef, whole.intercept), data, lam)
    solution = dataclasses.replace(whole, coef=coef, intercept=offset)
    return with_origin(shaped_like(solution, data.y.ndim), data.origin)

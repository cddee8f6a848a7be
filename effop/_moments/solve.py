"""`solve_moments`: the ridge solution from sufficient statistics."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from effop._base.call import run
from effop._base.data import Origin
from effop._base.guard import guarded
from effop._base.inputs import as_columns, as_tikhonov, check_option
from effop._base.precision import is_transformed
from effop._base.status import EffopError, Status, checked_result, first_failure, require
from effop._fit.losses import Loss, Squared, as_loss
from effop._fit.penalties import Penalties
from effop._fit.problem import Problem
from effop._fit.solution import Solution, shaped_like, with_origin
from effop._fit.squared import fit
from effop._fit.task import MODES
from effop._linalg.rank import NullSpace, gram_modes, in_units, project_out, rounding_level
from effop._linalg.scaling import column_norms, divide
from effop._moments.moments import Moments, about_zero, aligned, gram_of, with_far_means
from effop._solvers.base import Method
from effop._solvers.choose import check_method, check_partition
from effop._systems.base import System
from effop._systems.build import with_tikhonov
from effop._systems.dense import Dense
from effop._xla.contract import dot
from effop._xla.programs import compiled


def solve_moments(
    m: Moments,
    visible: Any = None,
    *,
    mask: Any = None,
    lam: Any = 1.0,
    lam_hidden: Any = None,
    mode: str = "exact",
    method: Method | None = None,
    loss: str | Loss = "squared",
    tikhonov: Any = None,
    fit_intercept: bool = True,
) -> Solution:
    """`solve_effective` on the rows that `m` sums up; the coefficients are (d,) or (d, t).

    The other arguments are those of `solve_effective`, and only the squared loss is possible.
    Moments square the data's condition number and leave no rows to refine against. Where that
    leaves too few correct digits, the solve fails with `Status.ILL_CONDITIONED_GRAM`.

    >>> import effop
    >>> m = effop.moments([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> sol = effop.solve_moments(m, lam=0.0)
    >>> round(float(sol.coef[0]), 3), round(float(sol.intercept), 3)
    (2.0, 1.0)
    """
    if not isinstance(m, Moments):
        raise ValueError(f"solve_moments needs the result of moments(X, y), not {type(m)}.")
    if m.xy is None:
        raise ValueError(
            "These moments have no targets. Use moments(X, y), or "
            "labelled.with_covariance(unlabelled)."
        )
    if m.xx.ndim != 2:
        raise ValueError("These moments are a batch: solve them under jax.vmap.")
    if not isinstance(as_loss(loss), Squared):
        raise ValueError("Moments allow only the squared loss: any other needs the rows.")
    check_option(mode, "mode", MODES)
    check_method(method)
    check_partition(method, visible, mask)
    (m,), header = aligned([m])
    d, dtype, names = len(m.xx), m.xx.dtype, header.features
    penalties = Penalties.parse(d, dtype, names, visible, mask, lam, lam_hidden, mode)
    intercept = bool(fit_intercept)

    def solve(*inputs: Any, as_rows: bool) -> Solution:
        return checked_result(
            solve_checked_moments(*inputs, method, mode, intercept, as_rows, anchored)
        )

    anchored, tikhonov = intercept and is_transformed(), as_tikhonov(tikhonov, d, dtype, names)
    return run(partial(or_as_rows, solve), m, tikhonov, penalties)._named(with_far_means(header, m))


@compiled("method", "mode", "intercept", "as_rows", "anchored")
def solve_checked_moments(
    m: Moments,
    tikhonov: Array | None,
    penalties: Penalties,
    method: Method | None,
    mode: str,
    intercept: bool,
    as_rows: bool,
    anchored: bool = False,
) -> Solution:
    """An `anchored` model predicts about the means, whose tails may hold float64's digits."""
    m = m if intercept else about_zero(m)
    xx, xy = m.xx, m.xy
    assert xy is not None
    system: System = gram_of(m)
    b: Array | None = as_columns(xy)
    y, certain = as_columns(xy)[:0], jnp.array(True)
    if as_rows:
        (system, y, certain), b = equivalent_rows(m), None
    system = with_tikhonov(system, tikhonov)
    problem = Problem.pose(system, y, None, penalties, b, decoupled=mode == "decoupled")
    solution, solver = fit(problem, method)
    if as_rows:
        certain &= solution.ok

    limits, squares = jnp.finfo(y.dtype), jnp.diagonal(lax.stop_gradient(xx))
    underflowed = (squares > 0) & (squares + solver.ridge.penalty < limits.tiny / limits.eps**2)
    underflowed &= solver.ridge.penalty >= 0
    status = first_failure(
        m.status,
        require(certain & ~jnp.any(underflowed), Status.ILL_CONDITIONED_GRAM),
        solution.status,
    )

    def model(coef: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return coef, y.reshape(-1) - dot(x, coef)

    anchored &= y.dtype == jnp.float32
    means = (m.x_tail, m.y_tail) if anchored else (m.x_mean, m.y_mean)
    coef, offset = guarded(status == 0, model, solution.coef, *means)
    solution = dataclasses.replace(solution, coef=coef, intercept=offset, status=status)
    return with_origin(
        shaped_like(solution, xy.ndim), Origin(m.x_mean, m.y_mean) if anchored else None
    )


def or_as_rows[T](compute: Callable[..., T], *inputs: Any) -> T:
    """`compute(*inputs)` on the Gram matrix and, if a concrete call fails there, on rows."""
    try:
        return compute(*inputs, as_rows=False)
    except EffopError as error:
        if error.status != Status.ILL_CONDITIONED_GRAM:
            raise
    return compute(*inputs, as_rows=True)


def equivalent_rows(m: Any) -> tuple[Dense, Float[Array, "d t"], Bool[Array, ""]]:
    """Rows and targets with the moments `xx` and `xy`, and whether the dependencies are certain.

    The rank rule says which combinations of the columns are zero. Rows that have those dependencies
    exactly resolve a penalty that is lost in the Gram matrix's rounding.
    """
    gram = gram_of(m)
    units = divide(1, gram.norms)
    values, vectors, rank = gram_modes(m.xx, units)
    null = in_units(NullSpace.of(rank, vectors).basis, jnp.ones_like(units), rank.blur)
    roots = jnp.where(rank.null, 0, values)[:, None]
    rows = roots * project_out(null, vectors.T).T * gram.norms[None]

    b = dot(vectors, units[:, None] * as_columns(m.xy))
    targets = divide(b, roots)
    # A small direction that is real shows in `xy`, which has twice the digits of `xx` there.
    size = values[0] ** 2 * column_norms(divide(targets, roots))
    size += 0 if m.yy is None else jnp.sqrt(m.yy).reshape(-1)
    unexplained = column_norms(jnp.where(roots > 0, 0, b))
    certain = jnp.any(rank.null) & rank.clear & jnp.all(unexplained <= rounding_level(rows) * size)
    return Dense.build(rows, None, False, rows.dtype), targets, certain

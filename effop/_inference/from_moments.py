"""Uncertainty from sufficient statistics, which give only the covariances of equal noise."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from effop._base.guard import guarded
from effop._base.inputs import as_columns
from effop._base.status import Status, first_failure, require
from effop._fit.penalties import Penalties
from effop._fit.solution import Solution
from effop._inference.result import Inference
from effop._inference.spread import Covariance, Spread, assemble
from effop._linalg.scaling import divide, epsilon
from effop._moments.moments import Moments, about_zero, gram_of, squared_errors
from effop._moments.solve import equivalent_rows
from effop._solvers.base import ACCEPTED_CHANGE
from effop._solvers.primal import Primal
from effop._systems.build import with_tikhonov
from effop._systems.equations import Ridge
from effop._validation.whitening import tracked_inverse
from effop._xla.contract import dot, inner, outer
from effop._xla.derivatives import with_derivatives_of
from effop._xla.programs import compiled


@compiled("kind", "intercept", "as_rows")
def infer_from_moments(
    m: Moments,
    solution: Solution,
    penalties: Penalties,
    tikhonov: Float[Array, "r d"] | None,
    kind: str,
    intercept: bool,
    as_rows: bool,
) -> Inference:
    """`solution` is that of `solve_moments` for the same arguments."""
    m = m if intercept else about_zero(m)
    fixed, visible, w = lax.stop_gradient(m), penalties.visible, as_columns(solution.coef)
    data = equivalent_rows(fixed)[0] if as_rows else gram_of(fixed)
    system = with_tikhonov(data, lax.stop_gradient(tikhonov))
    penalty = penalties.resolve(system.norms).value

    W = Primal.of(Ridge(system, lax.stop_gradient(penalty))).root.matrix
    whitened = dot(data.gram_root(divide(1, data.norms)), data.norms[:, None] * W)
    root = W[visible].T if kind == "posterior" else outer(whitened, W[visible])
    found = jnp.sum(whitened**2), Covariance.of(root[:, :, None])
    prior = lax.stop_gradient(penalty)  # only in a posterior does it identify a visible effect
    unshrunk = Ridge(system, prior if kind == "posterior" else prior.at[visible].set(0))
    null = Primal.of(unshrunk).root.null
    assert null is not None
    identified = (null.outside & unshrunk.active)[visible]

    used = found[0] + int(intercept)
    residual, rounding = squared_errors(fixed, lax.stop_gradient(w))
    resolved = rounding <= ACCEPTED_CHANGE * residual
    status = first_failure(
        solution.status,
        require(fixed.count - used > epsilon(w) ** 0.5 * used, Status.NO_RESIDUAL_DOF),
        require(null.clear & resolved, Status.ILL_CONDITIONED_GRAM),
    )

    def spread(m: Moments, w: Array, *inputs: Any) -> Spread:
        trace, covariance = with_derivatives_of(
            partial(_plain, kind), found, found, W, m.xx, *inputs
        )
        used = trace + int(intercept)
        dof = m.count - used
        sigma = jnp.sqrt(squared_errors(m, w)[0] / dof)
        measured = jnp.ones_like(identified)
        return Spread(covariance.times(sigma), identified, measured, sigma, m.count, used, dof, dof)

    return assemble(
        solution, guarded(status == 0, spread, m, w, tikhonov, penalty, visible), status, kind
    )


def _plain(
    kind: str,
    found: Any,
    W: Array,
    xx: Array,
    tikhonov: Array | None,
    penalty: Array,
    visible: Array,
) -> tuple[Array, Covariance]:
    """The hat matrix's trace and the covariance at unit noise, for their derivatives."""
    A = xx + jnp.diag(jnp.where(jnp.isfinite(penalty), penalty, 0))
    inverse = tracked_inverse(W, A if tikhonov is None else A + inner(tikhonov, tikhonov))
    columns = inverse[:, visible]
    matrix = columns[visible] if kind == "posterior" else inner(columns, dot(xx, columns))
    return jnp.sum(inverse * xx), found[1].with_change(matrix - lax.stop_gradient(matrix))

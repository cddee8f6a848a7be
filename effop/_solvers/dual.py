"""The n×n factorisation, for wide data.

With `Z = √S X`, most features fold into the kernel `C = I + Z diag(1/λ) Zᵀ`. A few stay
explicit, with the effective operator `diag(λ) + Z_Eᵀ C⁻¹ Z_E`. Those are the visible ones,
unless that proves inaccurate: then they are the n least penalised for their size.

Centring leaves C an eigenvalue of one along the intercept's direction, however large the rest.
No right-hand side reaches it, so the factorisations lift it level with the others.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.ladder import Ladder
from effop._linalg.rank import null_space, rounding_level
from effop._linalg.scaling import (
    column_norms,
    divide,
    largest,
    largest_invertible,
    strongest,
    sum_of_logs,
    unless_zero,
)
from effop._solvers.factor import (
    TRUSTED,
    Correction,
    Factor,
    cholesky_or_qr,
    cholesky_root,
    qr_root,
    rounding_error,
    unpenalised_null_space,
)
from effop._systems.base import System
from effop._systems.dense import Dense
from effop._systems.equations import Ridge, State, is_visible
from effop._xla.contract import dot, inner
from effop._xla.loops import Flag, when


class _Dependence(NamedTuple):
    """If more than n features are unpenalised, they are `surplus`, and the explicit block is their
    row space. Their weights are `Zᵀ @ row_space @ coordinates`, the solution of least norm.
    """

    singular: Flag
    surplus: Flag
    row_space: Float[Array, "n n"]


class KernelInverse(NamedTuple):
    """`I − H = root rootᵀ − explained explainedᵀ`, and a bound on the error of its diagonal."""

    root: Float[Array, "n n"]
    explained: Float[Array, "n k"]
    error: Float[Array, " n"]


class Dual(Factor):
    """Where QR may replace it, a Cholesky factor's explicit block is padded to QR's n columns."""

    variance: Float[Array, " d"]
    kernel_root: Float[Array, "n n"]
    explicit: Int[Array, " k"]
    whitened: Float[Array, "n k"]
    explicit_root: Float[Array, "k k"]
    error: Float[Array, ""]
    dependence: _Dependence | None

    @staticmethod
    def of(ridge: Ridge) -> "Dual":
        kernel = ridge.system.kernel(jnp.sqrt(folded_variance(ridge)))
        return cholesky_or_qr(ridge, _by_cholesky(ridge, kernel), lambda: _by_qr(ridge))

    @staticmethod
    def rough(ridge: Ridge, rounding: Callable) -> "Dual":
        system, direction = cast(Dense, ridge.system), ridge.system.intercept_direction
        kernel, noise = system.rough_square(jnp.sqrt(folded_variance(ridge)), rounding)
        # The rounded columns are no longer centred.
        drift = dot(kernel, direction)
        drift -= dot(direction, drift) / 2 * direction
        kernel -= direction[:, None] * drift[None] + drift[:, None] * direction[None]
        factor = _by_cholesky(ridge, kernel)
        error = rounding_error(factor.kernel_root, noise, system.d)
        return dataclasses.replace(factor, error=factor.error + error)

    @property
    def singular(self) -> Flag:
        return np.False_ if self.dependence is None else self.dependence.singular

    def correction(
        self, ridge: Ridge, rhs: State, z: State | None, dither: Array | float, extended: Flag
    ) -> Correction:
        system, root = ridge.system, ridge.system.row_scale
        variance, free = self.variance[:, None], _unpenalised(ridge)[:, None]
        _, surplus, row_space = self.dependence or (None, np.False_, root)
        if z is None:
            z, gradient = rhs.zeros(), -rhs.w
        else:
            gradient = ridge.gradient(z.r * dither, z.w * dither, rhs.w * dither, extended) / dither
        pushed = unless_zero(gradient, variance)
        misfit = rhs.r - system.unweigh(z.r) - system.predict(z.w + pushed, z.c)

        imbalance = divide(rhs.c - system.total(z.r), system.total_weight)
        mean = divide(system.total(system.weigh(misfit)), system.total_weight)
        misfit = jnp.where(root > 0, misfit - system.ones[:, None] * mean[None], 0)
        whitened = inner(self.kernel_root, root * misfit)

        pull = when(
            surplus,
            lambda: inner(row_space, root * system.apply(jnp.where(free, gradient, 0))),
            gradient.at[self.explicit].get(mode="fill", fill_value=0),
        )
        pull += inner(self.whitened, whitened)
        coordinates = dot(self.explicit_root, inner(self.explicit_root, pull))
        dr = root * dot(self.kernel_root, whitened - dot(self.whitened, coordinates))
        explicit = when(
            surplus,
            lambda: jnp.where(free, system.apply_transposed(root * dot(row_space, coordinates)), 0),
            jnp.zeros_like(z.w).at[self.explicit].add(coordinates, mode="drop"),
        )
        dw = pushed + variance * system.apply_transposed(dr) + explicit
        dr += system.weigh(system.ones[:, None] * imbalance[None])
        size = jnp.maximum(column_norms(root * misfit), largest(ridge.units[:, None] * gradient))
        return Correction(State(dr, dw, mean - imbalance), z.zeros()._replace(r=misfit), size)

    def kernel_inverse(self, system: System) -> KernelInverse:
        direction = system.intercept_direction
        root = self.kernel_root - direction[:, None] * dot(direction, self.kernel_root)[None]
        explained = dot(root, dot(self.whitened, self.explicit_root))
        return KernelInverse(root, explained, self.error * jnp.sum(self.kernel_root**2, axis=1))

    def log_det(self, ridge: Ridge) -> Float[Array, ""]:
        """log det(S⁻¹ + X Λ⁻¹ Xᵀ), less the infinite logs that flat priors add.

        It comes from the n×n roots: a sum of d logs of penalties would swamp it.
        """
        system = ridge.system
        roots = jnp.concatenate([jnp.diagonal(x) for x in (self.kernel_root, self.explicit_root)])
        lifted = column_norms(dot(system.intercept_direction, self.kernel_root))
        explicit = ridge.penalty.at[self.explicit].get(mode="fill", fill_value=0)
        logs = sum_of_logs(lifted) - sum_of_logs(jnp.abs(roots)) - sum_of_logs(system.row_scale)
        return 2 * logs + sum_of_logs(system.total_weight) - sum_of_logs(explicit)


def folded_variance(ridge: Ridge) -> Float[Array, " d"]:
    """`1/λ` for the features that a Cholesky factor folds into its kernel, and zero elsewhere."""
    return _variance(ridge, ~is_visible(_explicit(ridge), ridge.system.d))


def _explicit(ridge: Ridge) -> Int[Array, " p"]:
    few = ridge.visible is not None and len(ridge.visible) <= ridge.system.n
    return cast(Array, ridge.visible) if few else jnp.zeros(0, jnp.int32)


def _unpenalised(ridge: Ridge) -> Bool[Array, " d"]:
    return ridge.active & (ridge.penalty == 0)


def _variance(ridge: Ridge, folded: Bool[Array, " d"]) -> Float[Array, " d"]:
    return jnp.where(folded & ridge.active, 1 / ridge.penalty, 0)


def _underflow(root: Float[Array, ""]) -> Float[Array, ""]:
    """An infinite error if residuals, which shrink as one over `root²`, would underflow."""
    return jnp.where(root < largest_invertible(root) ** 0.5, 0, jnp.inf).astype(root.dtype)


def _explicit_units(block: Array, penalty: Array) -> Array:
    finite = jnp.isfinite(penalty)
    return jnp.where(finite, divide(1, jnp.hypot(column_norms(block), jnp.sqrt(penalty))), 0)


def _by_cholesky(ridge: Ridge, kernel: Float[Array, "n n"]) -> Dual:
    system, explicit = ridge.system, _explicit(ridge)
    n, direction = system.n, system.intercept_direction
    lift = jnp.trace(kernel) / n
    kernel += lift * direction[:, None] * direction[None]
    units = lax.rsqrt(1 + jnp.diagonal(kernel))
    outer = cholesky_root(kernel * units[:, None] * units[None], jnp.ones_like(units), units)

    whitened = inner(outer.matrix, system.row_scale * system.columns(explicit))
    penalty = ridge.penalty[explicit]
    units = _explicit_units(whitened, penalty)
    block = cholesky_root(inner(whitened * units[None], whitened * units[None]), penalty, units)

    spare, no = (0, n - len(explicit) if Ladder.QR in ridge.ladder else 0), jnp.array(False)
    ranked = Ladder.RANK in ridge.ladder
    return Dual(
        variance=folded_variance(ridge),
        kernel_root=outer.matrix,
        explicit=jnp.pad(explicit, spare, constant_values=system.d),
        whitened=jnp.pad(whitened, ((0, 0), spare)),
        explicit_root=jnp.pad(block.matrix, (spare, spare)),
        error=outer.error + block.error + _underflow(jnp.sqrt(lift)),
        dependence=_Dependence(no, no, jnp.zeros_like(kernel)) if ranked else None,
    )


class _RowSpace(eqx.Module):
    columns: Float[Array, "n n"]
    basis: Float[Array, "n n"]
    error: Float[Array, ""]


def _row_space(ridge: Ridge) -> _RowSpace:
    """The unpenalised columns, rotated into at most n. Rank is decided after scaling."""
    system, free = ridge.system, _unpenalised(ridge)
    scaled = system.kernel_root(jnp.where(free, ridge.units, 0))
    scaled *= divide(1, jnp.max(column_norms(scaled)))
    null = null_space(scaled, jnp.ones(system.n, bool), system.d)
    kept = (largest(null.basis) == 0)[::-1]
    _, values, rows = jnp.linalg.svd(system.kernel_root(free.astype(system.dtype)))
    values = jnp.where(kept, values, 0)
    # Refinement cannot see a drift out of the row space, so the factor alone must be trusted.
    error = rounding_level(rows) / TRUSTED * values[0] / jnp.min(jnp.where(kept, values, jnp.inf))
    return _RowSpace(
        rows.T * values[None],
        rows.T * divide(1, values)[None],
        jnp.where(null.clear, error, jnp.inf) + _underflow(values[0]),
    )


def _by_qr(ridge: Ridge) -> Dual:
    system, free = ridge.system, _unpenalised(ridge)
    strength = jnp.where(ridge.active, system.norms / jnp.sqrt(ridge.penalty), -1)
    explicit = strongest(strength, system.n)
    ranked = Ladder.RANK in ridge.ladder
    surplus: Flag = jnp.sum(free) > system.n if ranked else np.False_
    columns = system.row_scale * system.columns(explicit)
    span = when(
        surplus,
        lambda: _row_space(ridge),
        _RowSpace(columns, jnp.zeros_like(columns), jnp.zeros((), system.dtype)),
    )
    variance = _variance(ridge, ~free & ~is_visible(explicit, system.d))

    rows = system.kernel_root(jnp.sqrt(variance))
    lift = jnp.max(column_norms(rows))
    rows = jnp.concatenate([lift * system.intercept_direction[None], rows])
    units = 1 / jnp.hypot(column_norms(rows), 1)
    outer = qr_root(rows * units[None], jnp.ones_like(units), units)

    penalty, null = ridge.penalty[explicit], None
    whitened = inner(outer.matrix, span.columns)
    units = _explicit_units(whitened, penalty)
    if ranked:
        # Whitening blurs exact dependencies, so look for them before it.
        raw_units = _explicit_units(span.columns, penalty)
        raw, noise = span.columns * raw_units[None], jnp.where(surplus, 0, system.noise[explicit])
        null = unpenalised_null_space(raw, penalty, raw_units, noise, system)
        rescaled = null.basis * divide(raw_units, units)[:, None]
        null = dataclasses.replace(null, basis=rescaled * divide(1, column_norms(rescaled))[None])
    block = qr_root(whitened * units[None], penalty, units, null)

    return Dual(
        variance=variance,
        kernel_root=outer.matrix,
        explicit=explicit,
        whitened=whitened,
        explicit_root=block.matrix,
        error=outer.error + block.error + span.error + _underflow(lift),
        dependence=_Dependence(surplus | block.singular, surplus, span.basis) if ranked else None,
    )

"""What a source of data knows of the uncertainty, and the result that follows from it."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.guard import guarded
from effop._base.inputs import as_columns
from effop._base.status import Status, require
from effop._fit.solution import Solution
from effop._inference.clusters import Clusters
from effop._inference.result import Inference
from effop._linalg.scaling import column_norms, divide, epsilon, safe_sqrt
from effop._xla.contract import einsum

EQUAL_NOISE = ("classical", "posterior")
"""The covariances that take every row to be as noisy as its weight says."""

_RESOLVED = 1e3  # rounding errors in the least variance of a contrast, which then has three digits


class Covariance(NamedTuple):
    """`unit[i] * matrix[i, j] * unit[j]`: an error's square may leave the float range."""

    unit: Float[Array, "p t"]
    matrix: Float[Array, "p p t"]

    @staticmethod
    def of(root: Float[Array, "m p t"]) -> "Covariance":
        """`root.T @ root` for each target."""
        unit = column_norms(lax.stop_gradient(root))
        scaled = root * divide(1, unit)[None]
        return Covariance(unit, einsum("mit,mjt->ijt", scaled, scaled))

    @staticmethod
    def two_way(a: "Covariance", b: "Covariance", both: "Covariance") -> "Covariance":
        """`a + b − both` (Cameron, Gelbach and Miller). A variance that this leaves negative
        becomes the larger one-way variance.
        """
        unit = jnp.maximum(a.unit, b.unit)
        ratios = (divide(x.unit, unit) for x in (a, b, both))
        first, second, shared = (
            r[:, None] * x.matrix * r[None] for r, x in zip(ratios, (a, b, both), strict=True)
        )
        total = first + second - shared
        negative = jnp.eye(len(unit), dtype=bool)[..., None] & (total <= 0)
        return Covariance(unit, jnp.where(negative, jnp.maximum(first, second), total))

    def with_change(self, change: Float[Array, "p p"]) -> "Covariance":
        """The same for one target, with the derivatives of `change`, a zero in the same units."""
        inverse = divide(1, self.unit)
        scaled = inverse[:, None] * change[..., None] * inverse[None]
        return Covariance(self.unit, self.matrix + scaled)

    def times(self, sigma: Float[Array, " t"]) -> "Covariance":
        """From one target of unit noise, to each target."""
        return Covariance(self.unit * sigma[None], jnp.repeat(self.matrix, len(sigma), axis=2))


class Spread(eqx.Module):
    """An effect that is `identified` has an estimate, and one that is `measured` an error too."""

    covariance: Covariance
    identified: Bool[Array, " p"]
    measured: Bool[Array, " p"]
    sigma: Float[Array, " t"]
    rows: Float[Array, ""]
    effective_dof: Float[Array, ""]
    residual_dof: Float[Array, ""]
    test_dof: Float[Array, ""]


class Diagnostics(NamedTuple):
    """What every covariance is made of, for rows scaled by the root of their weight.

    A row of `influence` is the response of the visible weights to one target. `inverse` is
    `(A_eff + Λ)⁻¹`, and `complement` is `1 − h`. Except for HC2 and HC3, only its sum matters.
    """

    influence: Float[Array, "n p"]
    inverse: Covariance
    errors: Float[Array, "n t"]
    complement: Float[Array, " n"]


def spread_of(
    found: Diagnostics,
    live: Bool[Array, " n"],
    identified: Bool[Array, " p"],
    measured: Bool[Array, " p"],
    clusters: Clusters | None,
    kind: str,
    known_noise: bool,
    nested: Array | float = 0.0,
) -> Spread:
    """The covariance of this kind. `nested` effects lie within clusters, and cost them nothing.

    A likelihood has `known_noise`: its `working` rows have unit variance.
    """
    influence, inverse, errors, complement = found
    rows, dof = jnp.sum(live).astype(errors.dtype), jnp.sum(complement)
    test_dof, sigma = dof, column_norms(errors) / jnp.sqrt(dof)
    if known_noise:
        test_dof, sigma = jnp.full_like(dof, jnp.inf), jnp.ones_like(errors, shape=errors.shape[1:])
    scores = influence[:, :, None] * errors[:, None]
    if kind == "classical":
        covariance = Covariance.of(influence[:, :, None]).times(sigma)
    elif kind == "posterior":
        covariance = inverse.times(sigma)
    elif clusters is not None:
        test_dof = clusters.count(live).astype(rows.dtype) - 1
        scores *= jnp.sqrt((test_dof + 1) / test_dof * (rows - 1) / (dof + nested))
        ways = [Covariance.of(sums) for sums in clusters.sums(scores)]
        covariance = Covariance.two_way(*ways) if ways[1:] else ways[0]
    else:
        inflation = {
            "HC0": jnp.ones_like(complement),
            "HC1": jnp.full_like(complement, jnp.sqrt(rows / dof)),
            "HC2": divide(1, safe_sqrt(complement)),
            "HC3": divide(1, complement),
        }
        covariance = Covariance.of(scores * inflation[kind][:, None, None])
    used = jnp.sum(jnp.where(live, 1 - complement, 0))
    return Spread(covariance, identified, measured, sigma, rows, used, dof, test_dof)


def residual_status(found: Diagnostics, kind: str, known_noise: bool) -> Int[Array, ""]:
    """Whether the fit leaves a residual, if the covariance needs one."""
    needless = known_noise and kind in EQUAL_NOISE
    return require(needless | (jnp.sum(found.complement) > 0), Status.NO_RESIDUAL_DOF)


def assemble(solution: Solution, spread: Spread, status: Int[Array, ""], kind: str) -> Inference:
    """The result, with NaN for whatever failed or is not known."""
    trailing = solution.coef.shape[1:]

    def shaped(x: Array, known: Array | bool = True) -> Array:
        return jnp.where(known, x, jnp.nan).reshape(x.shape[:-1] + trailing)

    def build(solution: Solution, spread: Spread) -> Inference:
        (unit, matrix), known = spread.covariance, (spread.identified & spread.measured)[:, None]
        pairs = (known & known.T)[..., None]
        errors = unit * safe_sqrt(jnp.diagonal(matrix).T)
        covariance = _semidefinite(jnp.where(pairs, matrix, 0)) * (unit[:, None] * unit[None])
        return Inference(
            coef=shaped(as_columns(solution.coef)[solution.visible], spread.identified[:, None]),
            standard_errors=shaped(errors, known),
            covariance=shaped(covariance, pairs),
            identified=spread.identified & (status == 0),
            sigma=shaped(spread.sigma),
            rows=spread.rows,
            effective_dof=spread.effective_dof,
            residual_dof=spread.residual_dof,
            test_dof=spread.test_dof,
            solution=dataclasses.replace(solution, status=status),
            status=status,
            covariance_type=kind,
        )

    return guarded(status == 0, build, solution, spread)


def _semidefinite(correlations: Float[Array, "p p t"]) -> Float[Array, "p p t"]:
    """Raise the diagonal until rounding the entries cannot make an eigenvalue negative."""
    p, symmetric = len(correlations), (correlations + correlations.swapaxes(0, 1)) / 2
    least = jnp.linalg.eigvalsh(jnp.nan_to_num(lax.stop_gradient(symmetric)).T)[:, 0]
    shift = jnp.maximum(p * epsilon(least) - least, 0)
    return symmetric + jnp.eye(p, dtype=least.dtype)[..., None] * shift[None, None]


def is_resolved(result: Inference) -> bool:
    """Whether a concrete covariance has the digits for every contrast of the effects."""
    errors = np.asarray(as_columns(result.standard_errors), float)
    known = np.all(errors > 0, axis=1)
    if not 1 < known.sum() <= np.min(result.test_dof):  # few clusters make it singular
        return True
    covariance = np.asarray(result.covariance, float).reshape(len(errors), *errors.shape)
    correlations = covariance[known][:, known] / errors[known, None] / errors[None, known]
    if not np.all(np.isfinite(correlations)):
        return False
    return np.linalg.eigvalsh(correlations.T).min() > _RESOLVED * epsilon(result.coef)

"""Tune penalties for every target at once, by trying them on factorisations that all share.

A candidate divides the prior variance among the groups. One spectrum a fold then serves every
target and every overall strength.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from effop._linalg.scaling import column_norms, divide
from effop._tuning.results import Optimum, side
from effop._tuning.spectra import Spectrum, Split, spectrum
from effop._xla.contract import dot, inner
from effop._xla.programs import compiled

# Choices that a new candidate tries, as multiples of each target's best so far.
_WINDOW = 2.0 ** np.array([-7, -4, -2, -1, 0, 1, 3])
# Plain ridge starts from a grid of this many points, and then zooms in twice on its minimum.
_POINTS = 3 * len(_WINDOW)
_ZOOM = np.linspace(-0.75, 0.75, len(_WINDOW))


class Choices(NamedTuple):
    """Each target's penalties are `strengths / variances[choices]`."""

    variances: Float[np.ndarray, "candidates groups"]
    choices: Int[np.ndarray, " t"]
    strengths: Float[np.ndarray, " t"]


def search_spectra(
    splits: Sequence[Split],
    groups: Int[np.ndarray, " d"],
    shares: Int[np.ndarray, " count"],
    per_target: bool,
    resolution: float,
    candidates: Iterable[int],
) -> tuple[Choices, Optimum]:
    """Penalties of shape (count,), or (count, t) with `per_target`. `loss` is a sum of squares.

    `shares` counts each group's features, and `candidates` the trials after plain ridge.
    """
    dtype, rng = splits[0].X.dtype, np.random.default_rng(0)

    def spectra(variances: np.ndarray, precise: bool) -> Iterable[Spectrum]:
        spreads = _spreads(variances, groups, dtype)
        return (spectrum(fold, spreads, precise=precise) for fold in splits)

    def score(folds: Iterable[Spectrum], lams: np.ndarray) -> np.ndarray:
        errors = np.sum([_ridge_errors(fold, lams.astype(dtype)) for fold in folds], 0, float)
        return errors if per_target else np.sum(errors, axis=1, keepdims=True)

    variances, t = [np.ones(len(shares))], splits[0].y.shape[1] if per_target else 1
    for precise in (False, True):
        folds = list(spectra(variances[0], precise))
        top = max(float(np.max(fold.eigenvalues)) for fold in folds) or 1.0
        rounding = max(100 * float(np.finfo(dtype).eps), resolution)
        lower, upper = top * (resolution if precise else rounding), 1e4 * top
        tried, scores = _zoom(functools.partial(score, folds), lower, upper, t)
        # The slower, precise spectra are for losses that still fall where the quick ones end.
        edge = score(folds, np.repeat(lower * _WINDOW[:, None] / _WINDOW[0], t, axis=1))
        if not np.any(edge[0] < (1 - 1e-4) * edge[1]) or rounding == resolution:
            break

    choices = np.zeros(t, int)
    trace = []
    for count in range(1, len(tried) + 1):
        strengths, errors = _least(tried[:count], scores[:count])
        trace.append((errors.mean(), _typical(strengths, np.array(variances)[choices])))
    for number in candidates:
        variances.append(_propose(number, variances[rng.choice(choices)], shares, rng))
        lams = np.clip(np.minimum(strengths, 10 * top) * _WINDOW[:, None], lower, upper)
        lam, error = _least(lams, score(spectra(variances[-1], precise), lams))
        better = error < errors
        strengths, errors = np.where(better, lam, strengths), np.where(better, error, errors)
        choices = np.where(better, len(variances) - 1, choices)
        trace.append((errors.mean(), _typical(strengths, np.array(variances)[choices])))

    found = Choices(np.array(variances), choices, strengths)
    penalties = strengths / found.variances[choices].T
    at_bound = side(penalties, 0, upper) - ((strengths <= lower) & (penalties <= 10 * lower))
    loss_trace, penalty_trace = [np.array(values) for values in zip(*trace, strict=True)]
    targets = slice(None) if per_target else 0
    return found, Optimum(
        penalties[:, targets], at_bound[:, targets], errors[targets], loss_trace, penalty_trace
    )


def _zoom(score: Callable, lower: float, upper: float, t: int) -> tuple[np.ndarray, np.ndarray]:
    """The strengths tried for each target, and their errors. Equal batches share a compilation."""
    lams = np.broadcast_to(np.geomspace(upper, lower, _POINTS)[:, None], (_POINTS, t))
    errors = np.vstack([score(batch) for batch in np.split(lams, 3)])
    spacing = np.log(upper / lower) / (_POINTS - 1)
    for width in (spacing, spacing / 4):
        near = np.clip(_least(lams, errors)[0] * np.exp(-width * _ZOOM)[:, None], lower, upper)
        lams, errors = np.vstack([lams, near]), np.vstack([errors, score(near)])
    return lams, errors


def _least(lams: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    position = np.argmin(errors, axis=0), np.arange(errors.shape[1])
    return lams[position], errors[position]


def _propose(
    number: int, favourite: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sparse draws, dense draws and steps from some target's favourite, at one total variance."""
    if number % 3 == 2:
        variances = favourite * np.exp(1.5 * rng.normal(size=len(shares)))
    else:
        concentration = (0.1, 1.0)[number % 3]
        variances = rng.dirichlet(np.full(len(shares), concentration)) / np.maximum(shares, 1)
    variances = np.maximum(variances, 1e-12 * variances.max())
    return variances / np.average(variances, weights=shares)


def _typical(strengths: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return np.exp(np.mean(np.log(strengths[:, None] / variances), axis=0))


def _spreads(variances: np.ndarray, groups: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Each feature's prior spread: zero in group -1."""
    return np.sqrt(np.append(variances, 0))[groups].astype(dtype)


@compiled()
def _ridge_errors(fold: Spectrum, lams: Float[Array, "lams #t"]) -> Float[Array, "lams t"]:
    def errors(lam: Array) -> Array:
        duals = fold.y / (fold.eigenvalues[:, None] + lam[None])
        return jnp.sum((fold.held_y - dot(fold.cross_kernel, duals)) ** 2, axis=0)

    return lax.map(errors, lams)


def fit_each_target(
    whole: Split, groups: Int[np.ndarray, " d"], found: Choices
) -> tuple[Float[Array, "d t"], Float[Array, ""]]:
    """Every target's weights, and the worst relative residual of its equations."""
    dtype = whole.X.dtype
    coef, worst = jnp.zeros((len(groups), len(found.choices)), dtype), jnp.zeros((), dtype)
    for choice in np.unique(found.choices):
        spreads = _spreads(found.variances[choice], groups, dtype)
        strengths, chosen = found.strengths.astype(dtype), found.choices == choice
        fold = spectrum(whole, spreads, precise=True)
        coef, worst = _fit(whole, fold, spreads, strengths, chosen, coef, worst)
    return coef, worst


@compiled()
def _fit(
    whole: Split,
    fold: Spectrum,
    spreads: Array,
    lams: Array,
    chosen: Array,
    coef: Array,
    worst: Array,
) -> tuple[Array, Array]:
    """`coef` and the `worst` residual so far, updated for the `chosen` targets."""
    scaled = inner(fold.X, fold.y / (fold.eigenvalues[:, None] + lams[None]))
    X = whole.X * spreads[None]
    left = inner(X, whole.y - dot(X, scaled)) - lams[None] * scaled
    residuals = divide(column_norms(left), column_norms(inner(X, whole.y)))
    coef = jnp.where(chosen[None], spreads[:, None] * scaled, coef)
    return coef, jnp.max(residuals, where=chosen, initial=worst)

"""Textbook solutions to compare with: slow, plain, and in float64 or better.

`penalties` is always a scalar or one value per feature, each in [0, inf].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from scipy.special import expit, softmax


class Fit(NamedTuple):
    coef: np.ndarray
    intercept: np.ndarray

    def predict(self, X):
        return np.asarray(X, np.float64) @ self.coef + self.intercept


def partition_penalties(d, visible, lam, lam_hidden):
    """The penalty of each feature under a hard partition."""
    return np.where(np.isin(np.arange(d), visible), lam, lam_hidden).astype(np.float64)


def mask_penalties(mask, lam, lam_hidden):
    """The penalty of each feature under a soft mask, which interpolates prior variances."""
    mask = np.asarray(mask, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        blended = 1 / (mask / lam + (1 - mask) / lam_hidden)
    return np.where(mask == 1, lam, np.where(mask == 0, lam_hidden, blended))


def centre(X, y, sample_weight=None, fit_intercept=True):
    """Centred `X` and `y` with rows scaled by the root of their weight, then the two means."""
    X, y = np.asarray(X, np.float64), np.asarray(y, np.float64)
    weights = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, np.float64)
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    x_mean, y_mean = (np.average(a, axis=0, weights=weights) * fit_intercept for a in (X, y))
    root = np.sqrt(weights)
    return ((X - x_mean).T * root).T, ((y - y_mean).T * root).T, x_mean, y_mean


def normal_matrix(X, y, penalties=0.0, *, sample_weight=None, tikhonov=None, fit_intercept=True):
    """`A` and `b` of the normal equations."""
    X, y, _, _ = centre(X, y, sample_weight, fit_intercept)
    A = X.T @ X + np.diag(np.broadcast_to(penalties, X.shape[1]))
    if tikhonov is not None:
        A += np.asarray(tikhonov, np.float64).T @ tikhonov
    return A, X.T @ y


def schur_complement(A, visible):
    A = np.asarray(A, np.float64)
    hidden = np.setdiff1d(np.arange(len(A)), visible)
    coupling = A[np.ix_(visible, hidden)]
    inverse = np.linalg.pinv(A[np.ix_(hidden, hidden)], rcond=1e-12, hermitian=True)
    return A[np.ix_(visible, visible)] - coupling @ inverse @ coupling.T


def ridge(X, y, penalties, *, sample_weight=None, tikhonov=None, fit_intercept=True):
    """The minimum-norm ridge solution, by the SVD of the penalty-augmented matrix."""
    X, y, x_mean, y_mean = centre(X, y, sample_weight, fit_intercept)
    n, d = X.shape
    penalties = np.broadcast_to(np.asarray(penalties, np.float64), d)
    kept = np.isfinite(penalties)
    root = np.sqrt(penalties[kept])
    coef = np.zeros((d, *y.shape[1:]))
    if d > 4 * n and tikhonov is None and np.all(root > 0):
        # The same solution without a d×d matrix.
        U, values, Vt = np.linalg.svd(X[:, kept] / root, full_matrices=False)
        coef[kept] = (Vt.T * (values / (values**2 + 1)) / root[:, None]) @ (U.T @ y)
    else:
        extra = [] if tikhonov is None else [np.asarray(tikhonov, np.float64)[:, kept]]
        stacked = np.vstack([X[:, kept], np.diag(root), *extra])
        padded = np.concatenate([y, np.zeros((len(stacked) - n, *y.shape[1:]))])
        coef[kept] = np.linalg.lstsq(stacked, padded, rcond=1e-13)[0]
    return Fit(coef, y_mean - x_mean @ coef)


def decoupled_ridge(X, y, penalties, mask, **options):
    """The solution with each `b_j` multiplied by `mask[j]`; takes `ridge`'s options."""
    penalties = np.broadcast_to(penalties, np.shape(X)[1])
    kept = np.isfinite(penalties)
    A, b = normal_matrix(X, y, np.where(kept, penalties, 0.0), **options)
    coef = np.zeros_like(b)
    coef[kept] = np.linalg.solve(A[np.ix_(kept, kept)], (b.T * mask).T[kept])
    options.pop("tikhonov", None)
    _, _, x_mean, y_mean = centre(X, y, **options)
    return Fit(coef, y_mean - x_mean @ coef)


def exact_ridge(X, y, penalties, *, sample_weight=None, fit_intercept=True):
    """A small, non-singular problem with one target and finite penalties, solved in 80 digits."""
    n, d = np.shape(X)
    weights = np.ones(n) if sample_weight is None else sample_weight
    design = np.column_stack([X, np.ones((n, int(fit_intercept)))])
    penalties = np.append(np.broadcast_to(penalties, d), np.zeros(int(fit_intercept)))
    with mpmath.workdps(80):
        design, y, weights, penalties = (
            mpmath.matrix(np.asarray(a, np.float64).tolist())
            for a in (design, y, weights, penalties)
        )
        weighted = design.T * mpmath.diag(weights)
        solution = mpmath.lu_solve(weighted * design + mpmath.diag(penalties), weighted * y)
    solution = np.array([float(value) for value in solution])
    return Fit(solution[:d], solution[d:].sum())


@jax.default_matmul_precision("highest")
def jax_ridge(X, y, variances, sample_weight=None, rhs_mask=1.0):
    """Ridge on one target in plain JAX, as a reference for derivatives.

    It takes prior variances, `1 / penalties`, in which it is smooth at a dropped feature.
    """
    weights = jnp.ones_like(y) if sample_weight is None else sample_weight
    x_mean, y_mean = weights @ X / weights.sum(), weights @ y / weights.sum()
    centred = X - x_mean[None, :]
    scaled = variances[:, None] * (centred * weights[:, None]).T
    system = scaled @ centred + jnp.eye(X.shape[1], dtype=scaled.dtype)
    coef = jnp.linalg.solve(system, rhs_mask * (scaled @ (y - y_mean)))
    return Fit(coef, y_mean - x_mean @ coef)


def dealt(n, folds=5):
    """The default deal, which must not change: rows take turns, in the order of fixed draws."""
    turns = np.random.RandomState(20120601).random_sample(n).argsort().argsort()
    return (turns + 1) % folds


MEANS = {
    "squared": lambda eta: eta,
    "logistic": expit,
    "poisson": np.exp,
    "softmax": lambda eta: softmax(eta, axis=1),
}


def newton_step(loss, X, y, eta, weights, penalty, w):
    """The change of the (d, k) weights w, by the whole Hessian. `penalty` is a (d, d) matrix."""
    mean, identity = MEANS[loss](eta), np.eye(y.shape[1])
    rows = {
        "squared": lambda: identity * np.ones_like(mean)[:, None],
        "logistic": lambda: identity * (mean * (1 - mean))[:, None],
        "poisson": lambda: identity * mean[:, None],
        "softmax": lambda: mean[..., None] * (identity - mean[:, None]),
    }[loss]()
    H = np.einsum("n,nkl,nd,ne->dkel", weights, rows, X, X, optimize=True).reshape(w.size, -1)
    H += np.kron(penalty, identity)
    pull = np.ravel(X.T @ (weights[:, None] * (y - mean)) - penalty @ w)
    units = 1 / np.sqrt(np.where(H.diagonal() > 0, H.diagonal(), 1))
    step = np.linalg.lstsq(H * units * units[:, None], units * pull, rcond=1e-13)[0]
    return (units * step).reshape(w.shape)


def likelihood_fit(loss, X, y, offset, weights, penalty):
    """The (d, k) weights of any of these losses, by Newton steps that move η by at most one."""
    w = np.zeros((X.shape[1], y.shape[1]))
    for _ in range(200):
        step = newton_step(loss, X, y, X @ w + offset, weights, penalty, w)
        move = np.abs(X @ step)[weights > 0].max()
        w += step / (1 if loss == "squared" else max(move, 1))
        if move < 1e-9 * (1 + np.abs(X @ w).max()):
            return w
    raise AssertionError("The reference did not converge.")

"""Hidden blocks as plain descriptions, and the dense columns that they must equal."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

N, D = 60, 4


class Panel(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    firm: np.ndarray
    year: np.ndarray
    slope: np.ndarray
    Z: np.ndarray


def panel(seed=0, n=N, d=D):
    """Twelve firms and four years, and a smooth function of two inputs with one repeated row."""
    rng = np.random.default_rng(seed)
    firm, year = rng.permutation(n) % 12, rng.permutation(n) % 4
    X = 3 + rng.normal(size=(n, d)) + rng.normal(size=(12, d))[firm]
    Z, slope = rng.normal(size=(n, 2)), rng.normal(size=n)
    Z[1] = Z[0]
    y = X[:, :4] @ [1, -2, 0.5, 0] + rng.normal(size=12)[firm] + year + 2 * np.sin(2 * Z[:, 0])
    y += 0.5 * rng.normal(size=n)
    return Panel(X, y, rng.uniform(0.5, 2, n), firm, year, slope, Z)


def kernel_matrix(a, b, lengthscale, kernel="matern32"):
    r = cdist(a / lengthscale, b / lengthscale)
    return np.exp(-(r**2) / 2) if kernel == "rbf" else (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)


def descriptions(data):
    """Each model's blocks: the arguments of `Kernel` if they hold Z, and else of `Categories`."""
    firm, year = {"labels": data.firm, "lam": 0.0}, {"labels": data.year, "lam": 0.0}
    smooth = {"Z": data.Z, "lam": 0.3, "lengthscale": np.array([0.8, 1.5])}
    return {
        "two-way": [year, firm],
        "mixed": [firm | {"lam": 0.7}, year | {"lam": 2.0, "slope": data.slope}],
        "kernel": [smooth | {"kernel": "rbf"}],
        "everything": [smooth, year, firm | {"lam": 0.7}],
    }


def as_columns(X, lam, blocks):
    """X beside the blocks' columns, and the penalty of each."""
    columns, penalties = [X], [np.broadcast_to(lam, X.shape[1])]
    for block in blocks:
        if "Z" in block:
            kind = block.get("kernel", "matern32")
            K = kernel_matrix(block["Z"], block["Z"], block["lengthscale"], kind)
            values, vectors = np.linalg.eigh(K)
            columns.append(vectors * np.sqrt(values.clip(0)))
        else:
            dummies = block["labels"][:, None] == np.unique(block["labels"])
            columns.append(dummies * np.reshape(block.get("slope", 1.0), (-1, 1)))
        penalties.append(np.full(columns[-1].shape[1], block["lam"]))
    return np.hstack(columns), np.concatenate(penalties)


class DenseFit(NamedTuple):
    """Weighted ridge with an intercept, by a pseudo-inverse of the centred normal equations."""

    coef: np.ndarray
    intercept: float
    fitted: np.ndarray
    inverse: np.ndarray
    centred: np.ndarray

    @staticmethod
    def of(X, y, lam, weights):
        mean, level = (np.average(x, axis=0, weights=weights) for x in (X, y))
        centred = X - mean
        A = centred.T @ (weights[:, None] * centred) + np.diag(lam)
        inverse = np.linalg.pinv(A, rtol=1e-12, hermitian=True)
        coef = inverse @ centred.T @ (weights * y)
        return DenseFit(coef, level - mean @ coef, level + centred @ coef, inverse, centred)

    def reach(self, weights):
        return 1 / weights.sum() + np.sum(self.centred @ self.inverse * self.centred, axis=1)


def held_out_errors(X, y, lam, weights, folds):
    errors = np.zeros(len(y))
    for fold in np.unique(folds):
        fit = DenseFit.of(X, y, lam, np.where(folds == fold, 0, weights))
        errors[folds == fold] = (y - fit.fitted)[folds == fold]
    return errors


def restricted_likelihood(X, y, lam, weights):
    """The negative log, at the best noise variance. Unpenalised columns must be independent."""
    fixed, random = np.c_[np.ones(len(y)), X[:, lam == 0]], X[:, lam > 0]
    V = np.diag(1 / weights) + random / lam[lam > 0] @ random.T
    information, freedom = fixed.T @ np.linalg.solve(V, fixed), len(y) - fixed.shape[1]
    errors = y - fixed @ np.linalg.solve(information, fixed.T @ np.linalg.solve(V, y))
    variance = errors @ np.linalg.solve(V, errors) / freedom
    volume = np.linalg.slogdet(V)[1] + np.linalg.slogdet(information)[1]
    return (freedom * (1 + np.log(2 * np.pi * variance)) + volume) / 2

"""Synthetic problems. Tests that keep to these shapes share their compilations."""

import numpy as np

TALL = (40, 8)
WIDE = (12, 30)
# Out of order, because the caller's order is that of every visible result.
VISIBLE = np.array([5, 0, 3])


def hidden_indices(visible, d):
    return np.setdiff1d(np.arange(d), visible)


def regression_problem(shape=TALL, dtype=np.float64, targets=None, seed=0):
    """`X` with correlated columns of unequal means and scales, and noisy linear targets `y`."""
    rng = np.random.default_rng(seed)
    n, d = shape
    X = rng.normal(size=(n, d)) + 0.7 * rng.normal(size=(n, 1))
    X = X * rng.uniform(0.5, 2.0, d) + rng.normal(size=d)
    trailing = () if targets is None else (targets,)
    y = X @ rng.normal(size=(d, *trailing)) + 3.0 + 0.5 * rng.normal(size=(n, *trailing))
    return X.astype(dtype), y.astype(dtype)


def _orthonormal_columns(rng, rows, columns):
    return np.linalg.qr(rng.normal(size=(rows, columns)))[0]


def matrix_with_spectrum(eigenvalues, dtype=np.float64, seed=0):
    """A symmetric matrix with these eigenvalues and random eigenvectors."""
    d = len(eigenvalues)
    vectors = _orthonormal_columns(np.random.default_rng(seed), d, d)
    A = (vectors * eigenvalues) @ vectors.T
    return ((A + A.T) / 2).astype(dtype)


def matrix_with_singular_values(shape, values, dtype=np.float64, seed=0):
    """A matrix with these non-zero singular values and random singular vectors."""
    rng = np.random.default_rng(seed)
    left, right = (_orthonormal_columns(rng, size, len(values)) for size in shape)
    return ((left * values) @ right.T).astype(dtype)

"""Random hard regressions, and their solutions in 150-digit arithmetic."""

import decimal
from dataclasses import dataclass, replace

import numpy as np

from tests.helpers.checks import assert_close, relative_error
from tests.helpers.problems import VISIBLE, matrix_with_singular_values
from tests.helpers.reference import centre, mask_penalties, partition_penalties

SHAPES = [(40, 8), (12, 30), (16, 16)]


@dataclass(frozen=True)
class Case:
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    lam: np.ndarray
    lam_hidden: np.ndarray
    mask: np.ndarray | None

    @property
    def penalties(self):
        lam, lam_hidden = self.lam.astype(np.float64), self.lam_hidden.astype(np.float64)
        if self.mask is None:
            return partition_penalties(self.X.shape[1], VISIBLE, lam, lam_hidden)
        return mask_penalties(self.mask, lam, lam_hidden)

    @property
    def arguments(self):
        partition = {"visible": VISIBLE} if self.mask is None else {"mask": self.mask}
        options = {"lam": self.lam, "lam_hidden": self.lam_hidden, "sample_weight": self.weights}
        return {"X": self.X, "y": self.y, **partition, **options}


def random_case(seed, shape, dtype, masked=False):
    """Each hazard (spectrum, scales, offsets, dependencies, weights, penalty) is drawn apart."""
    rng = np.random.default_rng(seed)
    (n, d), digits = shape, np.finfo(dtype).precision

    def sometimes(chance=0.35):
        return rng.random() < chance

    decades = rng.uniform(0, digits) if sometimes() else 1
    spectrum = np.logspace(0, -decades, min(n, d)) * n**0.5
    X = matrix_with_singular_values(shape, spectrum, seed=seed)
    y = X @ rng.normal(size=d) + rng.choice([0, 1e-3, 1]) * rng.normal(size=n)
    if sometimes():
        X += rng.normal(size=d) * 10 ** rng.uniform(0, 3)
        y += 10 ** rng.uniform(0, 3)
    if sometimes():
        X *= 10 ** (rng.uniform(-1, 1, d) * rng.uniform(0, 6))
    X, spare = X.astype(dtype), rng.permutation(d)
    if sometimes(0.25):
        X[:, spare[0]] = X[:, spare[1]] * 2.0 ** rng.choice([0, 0, 3, -12])
    if sometimes(0.25):
        X[:, spare[2]] = rng.normal()
    if sometimes(0.25):
        X[:, spare[3:6]] = np.eye(3)[rng.choice(3, n, p=[0.7, 0.2, 0.1])]
    if sometimes(0.15):
        X[0] = X[1]
    unit = 2.0 ** rng.integers(-30, 30) if sometimes(0.2) else 1.0
    y *= 10 ** rng.uniform(-8, 8) if sometimes(0.2) else 1

    weights = 10 ** rng.uniform(-2, 2, n) if sometimes() else np.ones(n)
    weights *= rng.random(n) > (0.2 if sometimes() else 0)
    heft = 10 ** rng.uniform(-6, 6) if sometimes(0.2) else 1.0

    def penalty(extremes):
        if extremes and sometimes(0.3):
            return np.full(d, rng.choice(extremes), dtype)
        spread = rng.uniform(-2, 2, d) if sometimes() else np.zeros(d)
        return (10 ** (rng.uniform(-digits, 3) + spread) * heft * unit**2).astype(dtype)

    mask = np.clip(rng.uniform(-0.5, 1.5, d), 0, 1).astype(dtype) if masked else None
    lam, lam_hidden = penalty([] if masked else [0]), penalty([np.inf] if masked else [0, np.inf])
    X, weights = (X * unit).astype(dtype), (weights * heft).astype(dtype)
    return Case(X, y.astype(dtype), weights, lam, lam_hidden, mask)


def precise_coef(case, noise=0.0):
    """The least-norm solution, as the limit of a penalty far below any float's resolution."""
    penalties = case.penalties
    kept = np.isfinite(penalties)
    exact = np.vectorize(lambda x: decimal.Decimal(float(x)), otypes=[object])
    with decimal.localcontext(prec=150):
        X, y, weights = exact(case.X[:, kept]), exact(case.y), exact(case.weights)
        X, y = X - weights @ X / weights.sum(), y - weights @ y / weights.sum()
        rng, used = np.random.default_rng(0), case.weights > 0
        X = X + np.abs(X[used]).max(axis=0) * exact(noise * rng.normal(size=X.shape))
        y = y + np.abs(y[used]).max() * exact(noise * rng.normal(size=y.shape))
        X, y = X - weights @ X / weights.sum(), y - weights @ y / weights.sum()
        A, b = (X.T * weights) @ X, (X.T * weights) @ y
        floor = (A.trace() + 1) * decimal.Decimal("1e-95")
        table = np.column_stack([A + np.diag(exact(penalties[kept]) + floor), b])
        for k in range(len(b)):
            table[k + 1 :, k:] -= np.outer(table[k + 1 :, k] / table[k, k], table[k, k:])
        for k in reversed(range(len(b))):
            b[k] = (table[k, -1] - table[k, k + 1 : -1] @ b[k + 1 :]) / table[k, k]
    coef = np.zeros(len(kept))
    coef[kept] = b.astype(float)
    return coef


def sensitivity(case, coef):
    """How far rounding errors in the centred data move the solution: what no method resolves."""
    shaken = precise_coef(case, noise=2 * np.finfo(case.X.dtype).eps)
    return relative_error(shaken, coef)


def condition_number(case):
    """That of the penalty-augmented matrix with unit columns, past any exact null space."""
    penalties = case.penalties
    kept = np.isfinite(penalties)
    X = centre(case.X[:, kept], case.y, case.weights)[0]
    X[:, np.ptp(case.X[case.weights > 0][:, kept], axis=0) == 0] = 0
    stacked = np.vstack([X, np.diag(np.sqrt(penalties[kept]))])
    norms = np.linalg.norm(stacked, axis=0)
    values = np.linalg.svd(stacked / np.where(norms > 0, norms, 1), compute_uv=False)
    return values[0] / values[-1] if values[-1] > 0 else np.inf


def assert_invariances(solve, case, rng):
    """Changes that leave the weights alone, on a well-posed case with any weights and penalties."""
    (n, d), dtype, X, y = case.X.shape, case.X.dtype.type, case.X, case.y
    lam = (10 ** rng.uniform(-1, 2, d)).astype(dtype)
    weights = rng.uniform(0.5, 2, n).astype(dtype)
    weights[0] = 0
    base = replace(case, weights=weights, lam=lam, lam_hidden=lam)

    def coef(**changes):
        return np.asarray(solve(replace(base, **changes)).coef)

    expected, rows, columns = coef(), rng.permutation(n), rng.permutation(d)
    assert_close(coef(X=X[rows], y=y[rows], weights=weights[rows]), expected)
    permuted = coef(X=X[:, columns], lam=lam[columns], lam_hidden=lam[columns])
    assert_close(permuted, expected[columns])

    shift = (1000 * rng.normal(size=d)).astype(dtype)
    assert_close(coef(X=X + shift), coef(X=(X + shift) - shift))

    factor = dtype(10 ** rng.uniform(-8, 8))
    assert_close(
        coef(weights=factor * weights, lam=factor * lam, lam_hidden=factor * lam), expected
    )

    twice = np.r_[1, 1:n]
    doubled = weights * np.where(np.arange(n) == 1, 2, 1).astype(dtype)
    assert_close(coef(X=X[twice], y=y[twice], weights=weights[twice]), coef(weights=doubled))

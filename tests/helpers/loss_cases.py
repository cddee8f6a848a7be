"""Random hard logistic, Poisson and Huber fits, and their solutions in 130-digit arithmetic."""

import bisect
import decimal
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np

import effop
from tests.helpers.cases import Case, condition_number, random_case
from tests.helpers.checks import relative_error

_FAR = Decimal(1000)  # beyond this, an exponential changes no digit or overflows any float
_exact = np.vectorize(lambda x: Decimal(float(x)), otypes=[object])


@dataclass(frozen=True)
class LossCase(Case):
    loss: str
    delta: float

    @property
    def arguments(self):
        loss = effop.Huber(self.delta) if self.loss == "huber" else self.loss
        return {**super().arguments, "loss": loss}


class Reference(NamedTuple):
    """A minimiser, and what makes it hard to find. `eta` covers the rows of positive weight."""

    coef: np.ndarray
    eta: np.ndarray
    noise: float
    eta_noise: float
    condition: float


def random_loss_case(seed, loss, shape, dtype, masked=False):
    """The hazards of `random_case`, with targets that run from pure noise to almost none."""
    case, rng = random_case(seed, shape, dtype, masked), np.random.default_rng([seed, 1])
    n, delta, signal = shape[0], 1.0, case.y.astype(np.float64)
    eta = (signal - signal.mean()) / signal.std() * 10 ** rng.uniform(-1, 0.5)
    if loss == "logistic":
        chance = 1 / (1 + np.exp(-eta - rng.choice([0, 0, 2, -2])))
        trials = rng.choice([1, 1, 5, 1000])
        y = rng.binomial(trials, chance) / trials
    elif loss == "poisson":
        y = rng.poisson(np.exp(eta + rng.choice([-1, 1, 4, 12])))
        y = y * (10 ** rng.uniform(-6, 6) if rng.random() < 0.2 else 1)
    else:
        spread = signal.std() * 10 ** rng.uniform(-2, 0)
        y = signal + spread * rng.standard_cauchy(n)
        y[rng.integers(n)] += spread * (10 ** rng.uniform(2, 8) if rng.random() < 0.2 else 0)
        delta = float(dtype(spread * 10 ** rng.uniform(-2, 1)))
    return LossCase(**{**vars(case), "y": y.astype(dtype)}, loss=loss, delta=delta)


def tied_huber_case(seed, shape, dtype):
    """Small categories, equal weights and many outliers: a minimum that is flat, or nearly so."""
    rng, (n, d) = np.random.default_rng(seed), shape
    X, levels = rng.normal(size=shape), rng.integers(3, 7)
    category = np.minimum(rng.permutation(n) // rng.choice([2, 2, 4]), levels - 1)
    X[:, :levels] = np.eye(levels)[category]
    if rng.random() < 0.5:
        X[:, levels - 1] = rng.normal(size=n)
    if n < d:
        X[:, levels:] = X[np.arange(n) // 2, levels:]
    X *= 2.0 ** rng.integers(-3, 4, d) if rng.random() < 0.5 else 1
    y = X @ rng.normal(size=d) + 3 * rng.normal(size=n)
    weak = 10 ** rng.uniform(-np.finfo(dtype).precision, -1)
    lam, lam_hidden = (np.full(d, rng.choice([0, 0, weak]), dtype) for _ in range(2))
    X, y, delta = X.astype(dtype), y.astype(dtype), float(dtype(10 ** rng.uniform(-2, 0)))
    return LossCase(X, y, np.ones(n, dtype), lam, lam_hidden, None, "huber", delta)


def reference(case):
    """The minimiser of least norm, or None if there is no minimiser.

    It is the limit of a penalty far below any float's resolution. `noise` is how far rounding
    errors in the data move it, which no method resolves.
    """
    used, kept = case.weights > 0, np.isfinite(case.penalties)
    y = case.y[used]
    if case.loss != "huber" and (not y.any() or (case.loss == "logistic" and np.all(y == 1))):
        return None
    rng, eps = np.random.default_rng(0), np.finfo(y.dtype).eps

    def jitter(like):
        return _exact(2 * eps * rng.normal(size=like.shape))

    with decimal.localcontext(prec=130, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
        X, y, weights = _exact(case.X[used][:, kept]), _exact(y), _exact(case.weights[used])
        X = X - X[0]
        X = X - weights @ X / weights.sum()
        penalties = _exact(case.penalties[kept])
        floor = ((weights @ X**2).sum() or 1) * Decimal("1e-75")
        newton = partial(_newton, case.loss, Decimal(case.delta))
        theta, eta, curvature = newton(X, y, weights, penalties + floor, None)
        # Only the floor holds a separating direction back, so it follows the floor.
        looser = newton(X, y, weights, penalties + floor / 1000, theta)[1]
        if case.loss != "huber" and np.abs(looser - eta).max() > 1e-3:
            return None
        X = X + np.abs(X).max(axis=0) * jitter(X)
        if case.loss == "huber":
            y = y + (y - np.median(y)) * jitter(y)
        else:
            y = y + (np.minimum(y, 1 - y) if case.loss == "logistic" else y) * jitter(y)
        shaken, shaken_eta, _ = newton(X, y, weights * (1 + jitter(y)), penalties + floor, theta)

    # Weights that are truly zero keep a trace of the floor.
    trace = Decimal("1e-35") * np.abs(y).max()
    theta[1:] = np.where(np.abs(theta[1:]) * np.abs(X).max(axis=0) > trace, theta[1:], 0)
    coef, stiffness = np.zeros(len(kept)), np.zeros(len(used))
    coef[kept], stiffness[used] = theta[1:], weights * curvature
    # The floor keeps a centre for a Huber fit without inliers.
    stiffness += 1e-100 * case.weights.astype(np.float64)
    return Reference(
        coef=coef,
        eta=eta.astype(float),
        noise=relative_error(shaken[1:], coef[kept]),
        eta_noise=float(np.abs(shaken_eta - eta).max()),
        condition=condition_number(replace(case, weights=stiffness)),
    )


def intercept_is_best(case, eta, tolerance):
    """Whether the best shift of this linear predictor is within the tolerance. Huber's has many."""
    used = case.weights > 0
    y, weights = _exact(case.y[used]), _exact(case.weights[used])

    def pull(shift):
        return weights @ _derivatives(case.loss, Decimal(case.delta), y, _exact(eta + shift))[0]

    with decimal.localcontext(prec=130):
        return pull(-tolerance) >= 0 >= pull(tolerance)


def _derivatives(loss, delta, y, eta):
    """Each row's score and curvature."""
    if loss == "huber":
        return np.clip(y - eta, -delta, delta), (np.abs(y - eta) <= delta).astype(int)
    if loss == "poisson":
        rate = np.exp(np.clip(eta, -_FAR, _FAR))
        return y - rate, rate
    odds = np.exp(np.clip(eta, -_FAR, _FAR))
    return (y - (1 - y) * odds) / (1 + odds), odds / (1 + odds) ** 2


def _newton(loss, delta, X, y, weights, penalties, start):
    """The intercept and weights, the linear predictor and the curvature, by damped Newton."""
    design, penalties = np.column_stack([_exact(np.ones(len(X))), X]), np.append(0, penalties)
    theta = _exact(np.zeros(len(penalties))) if start is None else start

    def descent(theta, eta, step, moved, length):
        score = _derivatives(loss, delta, y, eta + length * moved)[0]
        return (weights * score) @ moved - (penalties * (theta + length * step)) @ step

    for _ in range(1000):
        eta = design @ theta
        score, curvature = _derivatives(loss, delta, y, eta)
        A = (design.T * (weights * curvature)) @ design + np.diag(penalties)
        A[0, 0] += weights.sum() * Decimal("1e-90")
        step = _solve(A, (weights * score) @ design - penalties * theta)
        moved, tiny = design @ step, Decimal("1e-22")
        if np.abs(moved).max() <= tiny * delta and step @ step <= tiny**2 * (theta @ theta + tiny):
            return theta, eta, curvature
        along = partial(descent, theta, eta, step, moved)
        if loss == "huber":
            rows = moved != 0
            kinks = [(y - eta + side)[rows] / moved[rows] for side in (-delta, delta)]
            low, high = _between_kinks(along, np.concatenate(kinks))
        else:
            low, high = _bracket(along, Decimal(min(1, 8 / (np.abs(moved).max() + tiny))))
        at_low, at_high = along(low), along(high)
        share = at_low / (at_low - at_high) if at_low != at_high else 0
        theta = theta + (low + (high - low) * share) * step
    raise AssertionError("The reference did not converge.")


def _between_kinks(descent, kinks):
    """The ends of the linear piece of `descent` whose line holds its root."""
    ends = [Decimal(0), *sorted(kinks[kinks > 0])]
    ends.append(2 * ends[-1] + 1)
    k = bisect.bisect_left(ends, True, 1, len(ends) - 1, key=lambda t: descent(t) <= 0)
    return ends[k - 1], ends[k]


def _bracket(descent, length):
    """Lengths on either side of the root of `descent`, a factor of two apart."""
    short = descent(length) > 0
    factor = Decimal(2 if short else 0.5)
    while (descent(length * factor) > 0) == short:
        length *= factor
    return sorted([length, length * factor])


def _solve(A, b):
    table = np.column_stack([A, b])
    for k in range(len(b)):
        table[k + 1 :, k:] -= np.outer(table[k + 1 :, k] / table[k, k], table[k, k:])
    for k in reversed(range(len(b))):
        b[k] = (table[k, -1] - table[k, k + 1 : -1] @ b[k + 1 :]) / table[k, k]
    return b

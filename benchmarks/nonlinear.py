"""Logistic and softmax regression, against scikit-learn's solvers at equal accuracy."""

import time
import warnings
from functools import partial

import jax
import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import effop
from benchmarks.harness import Row, Timing, compare, race, relative_difference
from effop.sklearn import EffectiveClassifierCV

ACCURACY = 1e-3
# sag, saga and liblinear are left out: they visit one row or column at a time, on one core.
SOLVERS = ("newton-cholesky", "newton-cg", "lbfgs")
LARGEST_HESSIAN = 5000


def correlated_data(n, d):
    """float32 columns whose neighbours have a correlation of 0.9, and noisy labels."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), dtype=np.float32)
    for j in range(1, d):
        X[:, j] = 0.9 * X[:, j - 1] + (1 - 0.9**2) ** 0.5 * X[:, j]
    eta = X @ rng.standard_normal(d)
    return X, (2 * eta / eta.std() + rng.logistic(size=n) > 0).astype(np.float32)


def decaying_data(n, d, classes):
    """float32 singular values that fall as 1/j along random directions, and noisy labels."""
    rng = np.random.default_rng(1)
    rotation = np.linalg.qr(rng.normal(size=(d, d)))[0]
    X = (rng.normal(size=(n, d)) * 10 / np.arange(1, d + 1) @ rotation).astype(np.float32)
    eta = X @ rng.normal(size=(d, classes))
    labels = np.argmax(3 * eta / eta.std() + rng.gumbel(size=eta.shape), axis=1)
    return X, np.unique(labels, return_inverse=True)[1]


def timed_once(call):
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        answer = call()
    return Timing(answer, *[time.perf_counter() - start] * 2)


def peer_timing(X, y, solver, expected, limit):
    """The solver at the loosest tolerance that reaches `ACCURACY`, or that takes over `limit`."""
    for tol in np.logspace(-4, -8, 5):
        # The default penalty is effop's lam=1.
        model = LogisticRegression(solver=solver, tol=tol, max_iter=2000)
        timing = timed_once(lambda model=model: model.fit(X, y).coef_.T)
        if relative_difference(timing.answer, expected) <= ACCURACY:
            return {solver: timing}
        if timing.seconds > limit:
            return {f"{solver}, still short of the accuracy": timing}
    return {}


def time_fit(work, X, y, loss, target, quick):
    """The peers take seconds to minutes, so each is timed once."""
    expected = effop.solve_effective(X.astype(float), y, loss=loss).coef
    labels = jax.nn.one_hot(y, y.max() + 1) if loss == "softmax" else y
    fit = partial(effop.solve_effective, *jax.device_put((X, labels)), loss=loss)
    timings = race({"effop": lambda: fit().coef}, quick=quick, rounds=3)
    limit = np.inf if quick else 2 * target * timings["effop"].seconds
    for solver in SOLVERS[expected.size > LARGEST_HESSIAN :]:
        timings |= peer_timing(X, y, solver, expected, limit)
    return compare(
        work, timings, target=target, difference=lambda x, _: relative_difference(x, expected)
    )


def time_targets(n, d, count, quick):
    X, y = decaying_data(n, d, count)
    X, y = jax.device_put((X, jax.nn.one_hot(y, y.max() + 1)))
    fit = partial(effop.solve_effective, X, loss="logistic")
    columns = list(y.T)
    contenders = {
        "effop": lambda: fit(y).coef.T,
        "one at a time": lambda: np.stack([fit(column).coef for column in columns]),
    }
    return compare(f"{count} logistic targets, {n}×{d}", race(contenders, quick=quick, rounds=3))


def peer_search():
    options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False}
    return LogisticRegressionCV(**options)


def time_search(n, d, quick):
    X, y = decaying_data(2 * n, d, 10)

    def held_out(model):
        return log_loss(y[n:], model.fit(X[:n], y[:n]).predict_proba(X[n:]))

    ours = partial(held_out, EffectiveClassifierCV(standardize=False))
    timings = race({"effop": ours}, quick=quick, rounds=1)
    timings["LogisticRegressionCV"] = timed_once(partial(held_out, peer_search()))
    work = f"`EffectiveClassifierCV`, {n}×{d}, 10 classes"
    return compare(work, timings, target=10, difference=lambda a, b: a / b - 1)


def held_out_log_loss(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (
            log_loss(y, cross_val_predict(model, X, y, cv=folds, method="predict_proba"))
            for model in (EffectiveClassifierCV(), make_pipeline(StandardScaler(), peer_search()))
        )
    peer = f"LogisticRegressionCV: {theirs:.4f}"
    return Row(
        f"held-out log loss, {name}", f"{ours:.4f}", peer, target="no worse", met=ours <= theirs
    )


def run(quick):
    n, d = (400, 10) if quick else (20_000, 400)
    X, y = correlated_data(n, d + d // 4)
    yield time_fit(f"logistic, {n}×{X.shape[1]}, correlated", X, y, "logistic", 2, quick)
    yield time_targets(n, d, 10, quick)
    for classes, target in (10, 6), (12 if quick else 100, 3):
        work = f"softmax, {n}×{d}, {classes} classes"
        yield time_fit(work, *decaying_data(n, d, classes), "softmax", target, quick)
    yield time_search(n, d, quick)
    yield from map(held_out_log_loss, ["wine"] if quick else ["digits", "wine", "breast_cancer"])

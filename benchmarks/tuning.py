"""`select_visible` beside abess, and the tuning of group penalties beside himalaya."""

import time

import abess
import jax
import numpy as np
from himalaya.ridge import GroupRidgeCV

import effop
from benchmarks.harness import Row, Timing, compare, format_seconds, race, regression_data
from benchmarks.prediction import DATA, REFERENCE, load


def sparse_problem(n, d, k):
    """Correlated neighbouring features, of which k carry the signal."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((n, d + 1), dtype=np.float32)
    X = noise[:, 1:] + noise[:, :-1] / 2
    signal = X[:, rng.choice(d, k, replace=False)] @ rng.standard_normal(k, dtype=np.float32)
    return X, signal + rng.standard_normal(n, dtype=np.float32)


def selection(n, d, k, quick):
    X, y = sparse_problem(n, d, k)
    on_device, in_float64 = jax.device_put((X, y)), (X.astype(float), y.astype(float))

    def residual(subset):
        columns = np.column_stack([np.ones(n), X[:, np.asarray(subset)]])
        return np.sum((y - columns @ np.linalg.lstsq(columns, y, rcond=None)[0]) ** 2)

    def peer():
        return np.flatnonzero(abess.LinearRegression(support_size=[k]).fit(*in_float64).coef_)

    timings = race(
        {"effop": lambda: effop.select_visible(*on_device, k), "abess": peer}, quick=quick
    )
    return compare(
        f"select_visible, {k} of {d} features, n={n}",
        timings,
        target=2,
        difference=lambda ours, theirs: residual(ours) / residual(theirs) - 1,
        tolerance=1e-9,
    )


def banded_problem(n, d, targets):
    """Four groups of features, whose importance differs from target to target."""
    rng = np.random.default_rng(0)
    groups = np.arange(d) * 4 // d
    shares = rng.dirichlet(np.full(4, 0.5), targets).T
    coef = rng.standard_normal((d, targets)) * np.sqrt(4 * shares[groups] / d)
    X = rng.standard_normal((2 * n, d), dtype=np.float32)
    Y = (X @ coef + rng.standard_normal((2 * n, targets))).astype(np.float32)
    return groups, X[:n], Y[:n], X[n:], Y[n:]


def banded(n, d, targets, target, quick):
    groups, X, Y, X_new, Y_new = banded_problem(n, d, targets)
    search = {"n_iter": 5 if quick else 100, "alphas": np.logspace(0, 7, 8), "progress_bar": False}

    def ours():
        return effop.tune(X, Y, feature_groups=groups, per_target=targets > 1).solution

    def error(model):
        return np.mean((np.asarray(model.predict(X_new)) - Y_new) ** 2)

    timings = race({"effop": ours}, quick=quick, rounds=1 if targets > 1 else 3)
    # himalaya compiles nothing and takes minutes, so it runs once.
    peer = GroupRidgeCV(groups, solver_params=search, fit_intercept=True, cv=5, random_state=0)
    start = time.perf_counter()
    peer.fit(X, Y)
    seconds = time.perf_counter() - start
    return compare(
        f"tune, four groups, {n}×{d}, " + (f"{targets} targets" if targets > 1 else "one target"),
        {**timings, "himalaya": Timing(peer, seconds, seconds)},
        target=target,
        difference=lambda ours, theirs: error(ours) / error(theirs) - 1,
        tolerance=0.01,
    )


def first_calls(names):
    seconds = {}
    for name in names:
        X, y = load(name, np.inf)
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(effop.tune(X, y, "auto"))
        seconds[name] = time.perf_counter() - start
    slowest = max(seconds, key=seconds.get)
    return Row(
        f"tune with k='auto', compilation included, on the slowest real set ({slowest})",
        effop=format_seconds(seconds[slowest]),
        target="10 s",
        met=seconds[slowest] < 10,
    )


def uneven_groups(n, count, quick):
    X, y = regression_data(n, 50)
    groups = np.maximum(np.arange(n) * 2 * count // n - count, 0)  # the first has half of the rows
    timing = race({"effop": lambda: effop.tune(X, y, folds=groups)}, quick=quick, rounds=1)["effop"]
    seconds, compiling = map(format_seconds, (timing.seconds, timing.compile_seconds))
    return Row(f"tune, {n}×50, {count} uneven folds", seconds, compile=compiling)


def run(quick):
    yield uneven_groups(*((400, 20) if quick else (40_000, 1000)), quick)
    for n, d, k in [(200, 40, 4)] if quick else [(5000, 1000, 20), (500, 20_000, 20)]:
        yield selection(n, d, k, quick)
    n, d, many = (400, 20, 5) if quick else (4000, 500, 2000)
    yield banded(n, d, 1, 50, quick)
    yield banded(n, d, many, 3, quick)
    if DATA.is_dir():
        yield first_calls(REFERENCE[:1] if quick else REFERENCE)

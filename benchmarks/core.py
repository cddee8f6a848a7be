"""One large solve, its gradient, and reuse of an elimination; with an intercept."""

import warnings
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import lineax
import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.linear_model import Ridge

import effop
from benchmarks import _plain as plain
from benchmarks.harness import Row, compare, race, regression_data

LAM = 10.0
ON_CPU = jax.default_backend() == "cpu"  # scikit-learn is no peer for an accelerator


def solve_with_lineax(A, b):
    operator = lineax.MatrixLinearOperator(A, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, b, lineax.Cholesky()).value


JAX_PEERS = {
    "jnp.linalg.solve": partial(plain.ridge, jnp.linalg.solve),
    "lineax": partial(plain.ridge, solve_with_lineax),
}


def effop_ridge(visible, X, y, lam):
    return effop.solve_effective(X, y, visible, lam=lam).coef


def sklearn_ridge(X, y):
    with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
        return Ridge(alpha=LAM).fit(X, y).coef_


def sorted_with_rare_dummies(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows in order of the target, dummies that mark five neighbouring rows, and outlying cells."""
    order, (n, d), rng = np.argsort(y), X.shape, np.random.default_rng(0)
    X, y = X[order], y[order]
    X[rng.integers(n, size=d // 10), rng.integers(d, size=d // 10)] = 1000
    X[:, -d // 10 :] = 0
    for column, row in enumerate(rng.integers(0, n - 5, d // 10), start=1):
        X[row : row + 5, -column] = 1
    return X, y


def decaying(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Singular values that fall as 1/j, along random directions of the shorter side."""
    side, X = min(X.shape), X - X.mean(axis=0)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(side, side)))[0]
    mixing = (side**0.5 * rotation / np.arange(1, side + 1) @ rotation.T).astype(X.dtype)
    return X @ mixing if side == X.shape[1] else mixing @ X, y


# How to arrange the data, the speed-up to reach, and whether JAX's solvers are among the peers.
VARIANTS = {
    "": (lambda X, y: (X, y), 2, True),
    ", sorted, rare dummies, outliers": (sorted_with_rare_dummies, 2, False),
    ", singular values 1/j": (decaying, 1.5, False),
    ", float64": (lambda X, y: (X.astype(float), y.astype(float)), 2, False),
}


def time_solve(n: int, d: int, p: int, variant: str, quick: bool) -> Row:
    arrange, target, with_jax = VARIANTS[variant]
    X, y = arrange(*regression_data(n, d))
    with jax.enable_x64(X.dtype == np.float64):
        arguments = jax.device_put((X, y, X.dtype.type(LAM)))
        peers = JAX_PEERS if with_jax or not ON_CPU else {}
        contenders = {
            "effop": partial(effop_ridge, np.arange(p), *arguments),
            **{name: partial(jax.jit(peer), *arguments) for name, peer in peers.items()},
            **({"scikit-learn": partial(sklearn_ridge, X, y)} if ON_CPU else {}),
        }
        timings = race(contenders, quick=quick)
    # The peers do not refine, and on a decaying spectrum are left with two digits.
    tolerance = 0.05 if arrange is decaying else 1e-3
    return compare(f"one solve, {n}×{d}{variant}", timings, target=target, tolerance=tolerance)


def time_gradient(
    n: int, d: int, p: int, target: float, quick: bool, targets: int | None = None
) -> Row:
    X, y = regression_data(n, d)
    y = y if targets is None else y[:, None] + regression_data(n, targets, seed=1)[0]
    arguments = jax.device_put((X, y, np.float32(LAM)))

    def value_and_gradient(fit):
        function = jax.value_and_grad(lambda *args: jnp.sum(fit(*args) ** 2), argnums=(0, 2))
        return partial(jax.jit(function), *arguments)

    fits = {"effop": partial(effop_ridge, np.arange(p)), **JAX_PEERS}
    if targets:
        del fits["lineax"]  # it takes one right-hand side
    timings = race({name: value_and_gradient(fit) for name, fit in fits.items()}, quick=quick)
    work = f"value and gradient in X and λ, {n}×{d}" + (f", {targets} targets" if targets else "")
    return compare(work, timings, target=target)


def time_reuse(n: int, d: int, p: int, quick: bool) -> Iterator[Row]:
    X, y = regression_data(n, d)
    y_new = y + X[:, 0]
    X_device, y_device, y_new_device = jax.device_put((X, y, y_new))
    eff = effop.eliminate(X_device, y_device, np.arange(p), lam_hidden=LAM)
    for work, call, targets, target in (
        ("eff.solve(lam)", lambda: eff.solve(LAM).coef, y, 100),
        (
            "eff.with_targets(y).solve(lam)",
            lambda: eff.with_targets(y_new_device).solve(LAM).coef,
            y_new,
            5,
        ),
    ):
        contenders = {"effop": call, "scikit-learn": partial(sklearn_ridge, X, targets)}
        yield compare(f"`{work}`, {n}×{d}, p={p}", race(contenders, quick=quick), target=target)


def run(quick: bool) -> Iterator[Row]:
    tall = [(400, 20), (200, 40)] if quick else [(40_000, 1000), (8000, 2000)]
    wide, p = ((20, 400), 5) if quick else ((1000, 50_000), 50)
    for shape, target in zip(tall, (6, 5), strict=True):
        yield time_gradient(*shape, p, target, quick)
    for variant in ("", ", float64", ", singular values 1/j"):
        for shape in (*tall, wide):
            yield time_solve(*shape, p, variant, quick)
    yield from time_reuse(*tall[0], p, quick)

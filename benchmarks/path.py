"""A grid of penalties beside RidgeCV, and the tuning losses beside plain JAX; float32."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import RidgeCV

import effop
from benchmarks import _plain as plain
from benchmarks.harness import Row, compare, race, regression_data

LAMS = np.geomspace(1e-2, 1e6, 50, dtype=np.float32)


def effop_path(X, y):
    """The least error and the model, which is all that RidgeCV returns."""
    path = effop.ridge_path(X, y, LAMS)
    return path.loss.min(axis=0).mean(), path.solution().coef


def sklearn_path(mode, X, y):
    model = RidgeCV(LAMS, gcv_mode=mode, alpha_per_target=y.ndim == 2).fit(X, y)
    return -np.mean(model.best_score_), model.coef_.T


def loss_difference(ours, theirs):
    # Near a flat minimum, rounding may choose a neighbouring penalty and so other weights.
    return abs(float(ours[0]) / theirs[0] - 1)


def time_path(n: int, d: int, targets: int, target: float | None, quick: bool) -> Row:
    X, y = regression_data(n, d)
    if targets > 1:
        noise = np.random.default_rng(1).standard_normal((n, targets), dtype=np.float32)
        y = y[:, None] + noise * np.geomspace(0.1, 10, targets, dtype=np.float32)
    contenders = {"effop": partial(effop_path, jnp.asarray(X), jnp.asarray(y))}
    for mode in ("auto", "svd"):
        contenders[f"RidgeCV ({mode})"] = partial(sklearn_path, mode, X, y)
    timings = race(contenders, quick=quick, rounds=3)
    work = f"{len(LAMS)} λ by leave-one-out and the best fit, {n}×{d}, {targets} target(s)"
    return compare(work, timings, target=target, difference=loss_difference)


def time_loss(ours, theirs, n: int, d: int, quick: bool) -> Row:
    arguments = *map(jnp.asarray, regression_data(n, d)), jnp.full(d, 10.0)

    losses = {"effop": lambda X, y, lam: ours(X, y, lam=lam), "plain JAX": theirs}
    contenders = {
        name: partial(jax.jit(jax.value_and_grad(loss, argnums=2)), *arguments)
        for name, loss in losses.items()
    }
    work = f"{ours.__name__} and its gradient in {d} penalties, {n}×{d}"
    return compare(work, race(contenders, quick=quick), tolerance=1e-2)


def run(quick: bool) -> Iterator[Row]:
    n, d = (200, 10) if quick else (20_000, 1000)
    yield time_path(n, d, 1, 10, quick)
    if not quick:
        yield time_path(4000, 500, 1000, None, quick)
        yield time_path(500, 20_000, 1, None, quick)
    yield time_loss(effop.loo_loss, plain.loo, n, d, quick)
    yield time_loss(plain.in_turn(effop.kfold_loss), plain.kfold, n, d, quick)
    yield time_loss(effop.evidence_loss, plain.evidence, n, d, quick)

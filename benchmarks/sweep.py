"""The solve and its gradient over many shapes and both float types, each beside its best peer."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import Ridge

from benchmarks.core import JAX_PEERS, LAM, effop_ridge
from benchmarks.harness import Row, compare, race, regression_data, scratch_bytes

# Rows, features, visible features, targets.
CELLS = [
    (50, 5, 2, 1),
    (1009, 101, 100, 1),
    (997, 997, 1, 1),
    (100_003, 31, 5, 1),
    (10_007, 307, 10, 1),
    (10_007, 307, 10, 30),
    (10_007, 307, 10, 1000),
    (211, 20_011, 10, 1),
    (211, 20_011, 10, 100),
]
QUICK_CELLS = [(50, 5, 2, 1), (11, 31, 2, 3)]


def problem(n: int, d: int, targets: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    X, y = regression_data(n, d)
    if targets > 1:
        y = y[:, None] + np.random.default_rng(1).standard_normal((n, targets), np.float32)
    return X.astype(dtype), y.astype(dtype)


def sklearn_coef(X, y):
    return Ridge(alpha=LAM).fit(X, y).coef_.T


def time_cell(n: int, d: int, p: int, targets: int, dtype: type, quick: bool) -> Iterator[Row]:
    X, y = problem(n, d, targets, dtype)
    arguments = jax.device_put((X, y, dtype(LAM)))
    fits = {"effop": partial(effop_ridge, np.arange(p)), "JAX": JAX_PEERS["jnp.linalg.solve"]}
    label = f"{n}×{d}, p={p}, t={targets}, {np.dtype(dtype).name}"
    timings = race(
        {
            "effop": partial(fits["effop"], *arguments),
            "JAX": partial(jax.jit(fits["JAX"]), *arguments),
            "scikit-learn": partial(sklearn_coef, X, y),
        },
        quick=quick,
        rounds=3,
    )
    scratch = scratch_bytes(jax.jit(fits["effop"]), *arguments)
    yield compare(f"solve, {label}", timings, scratch=scratch)
    if dtype is np.float32:

        def gradient(fit):
            return jax.jit(jax.grad(lambda *a: jnp.sum(fit(*a) ** 2), argnums=(0, 2)))

        contenders = {name: partial(gradient(fit), *arguments) for name, fit in fits.items()}
        yield compare(f"gradient, {label}", race(contenders, quick=quick, rounds=3))


def run(quick: bool) -> Iterator[Row]:
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype is np.float64):
            for cell in QUICK_CELLS if quick else CELLS:
                yield from time_cell(*cell, dtype, quick)

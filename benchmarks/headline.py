"""The ends of the range: a very tall solve, a square one, batches of tiny ones, many targets."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.core import JAX_PEERS, LAM, VARIANTS, effop_ridge, time_gradient, time_solve
from benchmarks.harness import Row, compare, format_seconds, race, regression_data

EAGER_LIMIT_SECONDS = 200e-6


def time_batch(count: int, n: int, d: int, quick: bool) -> Row:
    X, y = regression_data(count * n, d)
    arguments = jax.device_put((X.reshape(count, n, d), y.reshape(count, n), np.float32(LAM)))
    fits = {"effop": partial(effop_ridge, None), "jnp.linalg.solve": JAX_PEERS["jnp.linalg.solve"]}
    contenders = {
        name: partial(jax.jit(jax.vmap(fit, in_axes=(0, 0, None))), *arguments)
        for name, fit in fits.items()
    }
    return compare(f"{count} vmapped solves, {n}×{d}", race(contenders, quick=quick), target=1)


def time_square(n: int, quick: bool) -> Row:
    arguments = jax.device_put((*regression_data(n, n), np.float32(LAM)))
    contenders = {
        "effop": partial(effop_ridge, None, *arguments),
        "jnp.linalg.solve": partial(jax.jit(JAX_PEERS["jnp.linalg.solve"]), *arguments),
    }
    return compare(f"one solve, {n}×{n}", race(contenders, quick=quick), target=1)


def time_eager(quick: bool) -> Row:
    call = partial(effop_ridge, np.arange(3), *jax.device_put(regression_data(100, 10)), LAM)
    seconds = race({"effop": call}, quick=quick)["effop"].seconds
    target = f"under {format_seconds(EAGER_LIMIT_SECONDS)}"
    met = seconds < EAGER_LIMIT_SECONDS
    return Row("eager call, 100×10", format_seconds(seconds), target=target, met=met)


def time_product(m: int, quick: bool) -> Row:
    """The machine's matrix-product rate, to judge the other rows by."""
    A = jnp.asarray(regression_data(m, m)[0])
    product = jax.jit(lambda A: jnp.dot(A, A.T, precision="highest"))
    seconds = race({"JAX": partial(product, A)}, quick=quick)["JAX"].seconds
    rate = f"JAX: {format_seconds(seconds)}, {2 * m**3 / seconds / 1e9:.0f} GFLOP/s"
    return Row(f"a {m}×{m} matrix product", effop="", peer=rate)


def run(quick: bool) -> Iterator[Row]:
    yield time_product(64 if quick else 3000, quick)
    yield time_eager(quick)
    yield time_batch(8 if quick else 4096, 50, 20, quick)
    yield time_batch(8 if quick else 256, 25, 128, quick)
    yield time_square(30 if quick else 1500, quick)
    yield time_gradient(
        *((200, 10) if quick else (10_000, 300)), 5, 1, quick, 20 if quick else 1000
    )
    for variant in VARIANTS:
        yield time_solve(*((400, 20) if quick else (200_000, 1000)), 10, variant, quick)

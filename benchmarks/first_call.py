"""The first call in a new process, compilation included, beside that of jitted plain JAX."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import effop
from benchmarks import _plain as plain
from benchmarks.harness import Row, format_seconds, regression_data

SHAPES_LIMIT_SECONDS = 90


def gradient(fit):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(fit(*args) ** 2), argnums=(0, 2)))


def solve(X, y, lam):
    return effop.solve_effective(X, y, np.arange(5), lam=lam).coef


def many_shapes(count):
    rng = np.random.default_rng(0)
    for n, d in rng.integers((2, 1), (1001, 41), size=(count, 2)):
        X, y = regression_data(n, d)
        effop.solve_effective(X, y).predict(X)


plain_solve = partial(plain.ridge, jnp.linalg.solve)
CALLS = {
    "plain solve": jax.jit(plain_solve),
    "plain gradient": gradient(plain_solve),
    "solve": solve,
    "jitted gradient": gradient(solve),
    "infer": lambda X, y, lam: effop.infer(X, y, np.arange(5), lam_hidden=lam).coef,
    "shapes": lambda X, y, lam: many_shapes(len(X)),
}
KERNELS = {
    "plain Schur complement": jax.jit(partial(plain.schur_complement, p=20)),
    "effective_operator": lambda A: effop.effective_operator(A, np.arange(20)),
}


@cache
def first_seconds(name: str, n: int, d: int, samples: int) -> float:
    command = [sys.executable, "-m", "benchmarks.first_call", name, str(n), str(d)]
    # This process may hold an accelerator's memory already.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    runs = (subprocess.check_output(command, env=environment) for _ in range(samples))
    return statistics.median(map(float, runs))


def first_call_row(name: str, peer: str, most: float, n: int, d: int, quick: bool) -> Row:
    own, theirs = (first_seconds(call, n, d, 1 if quick else 3) for call in (name, peer))
    return Row(
        f"first call of {name}, {n}×{d}",
        effop=format_seconds(own),
        peer=f"{peer}: {format_seconds(theirs)}",
        ratio=f"{own / theirs:.1f}× as long",
        target=f"{most}×",
        met=own <= most * theirs,
    )


def run(quick: bool) -> Iterator[Row]:
    for n, d in [(50, 8)] if quick else [(500, 50), (50, 500)]:
        yield first_call_row("solve", "plain solve", 6, n, d, quick)
        yield first_call_row("jitted gradient", "plain gradient", 8, n, d, quick)
        yield first_call_row("infer", "plain solve", 15, n, d, quick)
    count = 3 if quick else 600
    own = first_seconds("shapes", count, 1, samples=1)
    yield Row(
        f"{count} random shapes up to 1000×40, fitted and predicted",
        effop=format_seconds(own),
        target=f"under {SHAPES_LIMIT_SECONDS} s",
        met=own < SHAPES_LIMIT_SECONDS,
    )


if __name__ == "__main__":
    name, (n, d) = sys.argv[1], map(int, sys.argv[2:])
    inputs = [plain.definite_matrix(d)] if name in KERNELS else [*regression_data(n, d), 1.0]
    jax.devices()
    start = time.perf_counter()
    jax.block_until_ready((CALLS | KERNELS)[name](*inputs))
    print(time.perf_counter() - start)

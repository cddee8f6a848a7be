"""Streams larger than memory, very wide data, and growth with size; float32.

Peak memory is the resident set of a fresh process, Python and JAX included. A full run needs
about 7 GB free.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import effop
from benchmarks.harness import Row, format_seconds, race, regression_data, relative_difference

LAM = 10.0
MEAN = 100.0  # of every streamed column, in standard deviations


def batches(count: int, rows: int, d: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    coef = np.random.default_rng(0).standard_normal(d, np.float32) / np.float32(d**0.5)
    for seed in range(1, count + 1):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((rows, d), np.float32)
        signal = np.einsum("nd,d->n", X, coef)  # `@` would leave BLAS threads spinning in the fit
        yield X + np.float32(MEAN), signal + rng.standard_normal(rows, np.float32)


def fit_stream(stream) -> np.ndarray:
    return np.asarray(effop.solve_moments(effop.moments(stream), lam=LAM).coef)


def float64_ridge(stream, d: int) -> np.ndarray:
    """The normal equations in NumPy, about the known mean, with a column for the intercept."""
    A, b = np.diag([*[LAM] * d, 0.0]), np.zeros(d + 1)
    for X, y in stream:
        rows = np.column_stack([X.astype(np.float64) - MEAN, np.ones(len(X))])
        A, b = A + rows.T @ rows, b + rows.T @ y
    return np.linalg.solve(A, b)[:d]


def stream_job(count: int, rows: int, d: int) -> dict:
    """The time excludes compiling, and making the batches."""
    fit_stream(batches(2, rows, d))
    busy = []

    def timed_batches():
        for batch in batches(count, rows, d):
            start = time.perf_counter()
            yield batch
            busy.append(time.perf_counter() - start)

    m = jax.block_until_ready(effop.moments(timed_batches()))
    start = time.perf_counter()
    coef = effop.solve_moments(m, lam=LAM).coef.tolist()
    return {"coef": coef, "seconds": sum(busy) + time.perf_counter() - start}


def wide_job(n: int, d: int, visible: int, dtype: str) -> dict:
    # Filled in place on the device, so that making X takes no more memory than holding it.
    fill = jax.jit(lambda X, row, k: X.at[k].set(row), donate_argnums=0)
    X, rng = jnp.zeros((n, d), dtype), np.random.default_rng(0)
    for k in range(n):
        X = fill(X, rng.integers(0, 3, d, np.int8).astype(dtype), k).block_until_ready()
    y = rng.standard_normal(n, np.float32)
    mask = (np.arange(d) < visible).astype(np.float32)

    def error(mask, X, y):
        solution = effop.solve_effective(X, y, mask=mask, lam=LAM, lam_hidden=float(d))
        return jnp.mean((solution.predict(X) - y) ** 2)

    program = jax.jit(jax.value_and_grad(error)).lower(mask, X, y).compile()
    start = time.perf_counter()
    value, gradient = jax.block_until_ready(program(mask, X, y))
    finite = bool(np.isfinite(value) and np.isfinite(gradient).all())
    return {"seconds": time.perf_counter() - start, "finite": finite}


def peak_bytes() -> int:
    """Of the accelerator if there is one, and of this process if not."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    if sys.platform == "linux":  # there `ru_maxrss` would start from the parent's size
        with open("/proc/self/status") as lines:
            return 1024 * int(next(x for x in lines if x.startswith("VmHWM")).split()[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_fresh_process(job, *arguments) -> dict:
    command = [sys.executable, "-m", "benchmarks.scale", job.__name__, json.dumps(arguments)]
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return json.loads(subprocess.check_output(command, env=environment))


def streaming(quick: bool) -> Iterator[Row]:
    count, rows, d = (5, 200, 10) if quick else (250, 20_000, 500)
    work = f"stream {count * rows:,}×{d}"
    found = in_fresh_process(stream_job, count, rows, d)
    peak = found["peak"] / 1e9
    yield Row(f"{work}: peak memory", f"{peak:.2f} GB", target="1.5 GB", met=peak <= 1.5)

    error = relative_difference(np.array(found["coef"]), float64_ridge(batches(count, rows, d), d))
    yield Row(f"{work}: error against float64", f"{error:.1e}", target="1e-4", met=error <= 1e-4)

    held = max(count // 10, 1)
    X, y = (jnp.concatenate(parts) for parts in zip(*batches(held, rows, d), strict=True))
    in_memory = {
        "moments in memory": lambda: effop.solve_moments(effop.moments(X, y), lam=LAM).coef,
        "solve_effective": lambda: effop.solve_effective(X, y, lam=LAM).coef,
    }
    rate = count * rows / found["seconds"]
    for name, timing in race(in_memory, quick=quick, rounds=3).items():
        peer = len(X) / timing.seconds
        yield Row(
            f"{work}: rows a second",
            f"{rate:,.0f}",
            peer=f"{name}, {len(X):,} rows: {peer:,.0f}",
            ratio=f"{rate / peer:.2f}×",
            target="0.8×",
            met=rate >= 0.8 * peer,
        )


def wide(quick: bool) -> Iterator[Row]:
    n, d = (10, 300) if quick else (1000, 1_000_000)
    for dtype, target in (("float32", 1.5), ("int8", None)):
        found = in_fresh_process(wide_job, n, d, 100, dtype)
        ratio = found["peak"] / (n * d * np.dtype(dtype).itemsize)
        yield Row(
            f"value and mask gradient, {n}×{d:,} {dtype}: peak memory over the size of X",
            f"{found['peak'] / 1e9:.2f} GB, {format_seconds(found['seconds'])}",
            ratio=f"{ratio:.2f}×",
            target="" if target is None else f"{target}×",
            met=None if target is None else ratio <= target,
            agreed=found["finite"],
        )


def growth(quick: bool) -> Iterator[Row]:
    short, long = (8, 40) if quick else (500, 50_000)
    solve = jax.jit(lambda X, y: effop.solve_effective(X, y, lam=LAM).coef)
    for axis, order in (("rows", 1), ("columns", -1)):
        seconds, memory = [], []
        for length in (long, 10 * long):
            X, y = jax.device_put(regression_data(*(length, short)[::order]))
            program = solve.lower(X, y).compile()
            timing = race({"effop": partial(program, X, y)}, quick=quick, rounds=3)["effop"]
            seconds.append(timing.seconds)
            memory.append(X.nbytes + program.memory_analysis().temp_size_in_bytes)
        for name, (before, after), show, target in (
            ("time", seconds, format_seconds, 12),
            ("X and scratch", memory, lambda size: f"{size / 1e9:.2f} GB", 10),
        ):
            yield Row(
                f"{long:,} to {10 * long:,} {axis} by {short}: {name}",
                f"{show(before)} to {show(after)}",
                ratio=f"{after / before:.1f}×",
                target=f"{target}×",
                met=after / before <= target,
            )


def run(quick: bool) -> Iterator[Row]:
    # The wide job goes first, while this process is still small.
    for topic in (wide, streaming, growth):
        yield from topic(quick)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print(json.dumps({**result, "peak": peak_bytes()}))

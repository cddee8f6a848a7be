"""CG on ill-conditioned dense data and on sparse data, against iterative peers; float32.

Tolerances mean different things to different solvers. Each therefore gets the loosest one at
which its weights are within `ACCURACY` of a tightly converged answer.
"""

import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sklearn.linear_model import Ridge

import effop
from benchmarks.harness import Row, Timing, compare, race, relative_difference

ACCURACY = 1e-3
TOLERANCES = [10.0 ** (-k / 2) for k in range(4, 17)]
MAX_PEER_STEPS = 2000
MEMORY_LIMIT_BYTES = 2e9
SPARSE_FIT = """
import effop
from benchmarks.iterative import peak_bytes, sparse_data
effop.solve_effective(*sparse_data({}, {}, {})).coef.block_until_ready()
print(peak_bytes())
"""


def dense_data(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise under d/10 factors whose variances fall as 1/k²: a condition number near 1e6."""
    rng = np.random.default_rng(0)
    draw = partial(rng.standard_normal, dtype=np.float32)
    strengths = 1 / np.arange(1, d // 10 + 1, dtype=np.float32)
    X = (draw((n, len(strengths))) * strengths) @ draw((len(strengths), d))
    for rows in np.array_split(X, 20):
        rows += 0.3 * draw(rows.shape)
    return X, X @ draw(d) / np.float32(d**0.5) + draw(n)


def sparse_data(n: int, d: int, density: float) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((n, d), density=density, format="csr", dtype=np.float32, rng=rng)
    return X, X @ rng.standard_normal(d, np.float32) + rng.standard_normal(n, np.float32)


def effop_ridge(X, y, tol):
    return effop.solve_effective(X, y, method=effop.CG(tol=tol)).coef


def sklearn_ridge(solver, X, y, tol):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `tuned` judges the answer itself
        return Ridge(1.0, solver=solver, tol=tol, max_iter=MAX_PEER_STEPS).fit(X, y).coef_


@jax.jit
def jax_cg(X, y, tol):
    with jax.default_matmul_precision("highest"):
        mean = X.mean(axis=0)

        def normal(w):
            return (X @ w - mean @ w) @ X + w

        b = (y - y.mean()) @ X
        return jax.scipy.sparse.linalg.cg(normal, b, tol=tol, maxiter=MAX_PEER_STEPS)[0]


def tuned(solve: Callable, answer: jax.Array, tolerances: list[float]) -> Timing | None:
    """The first run that reaches the answer, if any does, with its tolerance as the answer."""
    for tol in tolerances:
        start = time.perf_counter()
        error = relative_difference(solve(tol), answer)
        seconds = time.perf_counter() - start
        if error <= ACCURACY:
            return Timing(tol, seconds, seconds)
    return None


def against(
    work: str, ours: Callable, peers: dict, target: float, quick: bool, loosest: float = 1e-2
) -> Row:
    """`loosest` spares slow peers the tolerances that are known to fall short."""
    answer, solvers = ours(1e-5), {"effop": ours, **peers}
    shorter = [tol for tol in TOLERANCES if tol <= loosest]
    runs = {
        name: run
        for name, solve in solvers.items()
        if (run := tuned(solve, answer, TOLERANCES if solve is ours else shorter))
    }
    if "effop" not in runs or len(runs) == 1:
        return Row(work, effop="", peer=f"only {list(runs)} reach {ACCURACY:g}", agreed=False)
    best = min((name for name in runs if name != "effop"), key=lambda name: runs[name].seconds)
    jax.clear_caches()  # so that the first call shows the compile time
    accurate = {name: partial(solvers[name], runs[name].answer) for name in ("effop", best)}
    return compare(
        work, race(accurate, quick=quick, rounds=3), target=target, tolerance=2 * ACCURACY
    )


def sklearn_peers(X, y) -> dict[str, Callable]:
    return {f"scikit-learn {s}": partial(sklearn_ridge, s, X, y) for s in ("lsqr", "sparse_cg")}


def time_dense(n: int, d: int, quick: bool) -> Row:
    X, y = dense_data(n, d)
    on_device = jnp.asarray(X), jnp.asarray(y)
    peers = {"jax.scipy cg": partial(jax_cg, *on_device), **sklearn_peers(X, y)}
    ours = partial(effop_ridge, *on_device)
    return against(f"CG, ill-conditioned dense {n}×{d}", ours, peers, 2.0, quick, loosest=4e-7)


def time_sparse(n: int, d: int, density: float, quick: bool) -> Row:
    X, y = sparse_data(n, d, density)
    ours = partial(effop_ridge, X, y)
    return against(f"sparse {n}×{d} at {density:.2%}", ours, sklearn_peers(X, y), 1.0, quick)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def sparse_memory(n: int, d: int, density: float) -> Row:
    command = [sys.executable, "-c", SPARSE_FIT.format(n, d, density)]
    peak = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    work = f"sparse {n}×{d}, peak memory of the process"
    return Row(work, f"{peak / 1e9:.2f} GB", target="2 GB", met=peak <= MEMORY_LIMIT_BYTES)


def run(quick: bool) -> Iterator[Row]:
    sparse = (6000, 3000, 4e-3) if quick else (200_000, 100_000, 2e-4)
    # A child process inherits its parent's peak, so this comes before any large array.
    yield sparse_memory(*sparse)
    yield time_sparse(*sparse, quick)
    yield time_dense(*((400, 200) if quick else (20_000, 10_000)), quick)

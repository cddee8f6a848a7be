"""The kernels on a matrix: a dense Schur complement, a Kron reduction, and many energies."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

import effop
from benchmarks import _plain as plain
from benchmarks.first_call import first_call_row
from benchmarks.harness import Row, Timing, compare, race, scratch_bytes

P = 20


def time_dense(d: int, quick: bool) -> Iterator[Row]:
    A = jax.device_put(plain.definite_matrix(d))
    kernels = {
        "effop": lambda A: effop.effective_operator(A, np.arange(P)),
        "plain JAX": partial(plain.schur_complement, p=P),
    }
    jitted = {name: partial(jax.jit(kernel), A) for name, kernel in kernels.items()}
    timings = race({"concrete": partial(kernels["effop"], A), **jitted}, quick=quick)
    for work, ours in (("concrete", "concrete"), ("jitted", "effop")):
        yield compare(f"value, {work}, d={d}", timings, ours=ours, peers=["plain JAX"], target=0.8)

    def difference(ours, theirs):
        # The peer's gradient is not symmetric, and only that part of it has a meaning.
        gradient = (theirs[1] + theirs[1].T) / 2
        return float(jnp.linalg.norm(ours[1] - gradient) / jnp.linalg.norm(gradient))

    contenders = {
        name: partial(jax.jit(jax.value_and_grad(lambda A, f=kernel: jnp.sum(f(A) ** 2))), A)
        for name, kernel in kernels.items()
    }
    timings = race(contenders, quick=quick)
    yield compare(f"value and gradient, d={d}", timings, target=0.9, difference=difference)
    yield first_call_row("effective_operator", "plain Schur complement", 4, d, d, quick)


def time_kron(side: int, quick: bool) -> Row:
    steps = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(side - 1, side))
    grid = scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps, format="csr")
    visible = np.random.default_rng(0).choice(side**2, P, replace=False)
    hidden = np.setdiff1d(np.arange(side**2), visible)

    def by_lu():
        coupling = grid[hidden][:, visible].toarray()
        response = splu(grid[hidden][:, hidden].tocsc()).solve(coupling)
        return grid[visible][:, visible] - coupling.T @ response

    contenders = {"effop": lambda: effop.effective_operator(grid, visible), "SciPy's LU": by_lu}
    with jax.enable_x64(True):
        scratch = scratch_bytes(jax.jit(lambda v: effop.effective_operator(grid, v)), visible)
    timings = race(contenders, quick=quick, rounds=1)
    work = f"Kron reduction of a {side}×{side} grid onto {P} nodes, float64"
    return compare(work, timings, tolerance=1e-7, scratch=scratch)


def time_energies(d: int, count: int, quick: bool) -> Row:
    """The peer is timed on a few energies, and its time scaled up."""
    few = min(count, 5)

    @jax.jit
    @plain.precise
    def solve_each(H, energies):
        def at(E):
            return H[:P, :P] + H[:P, P:] @ jnp.linalg.solve(
                E * jnp.eye(d - P) - H[P:, P:], H[P:, :P]
            )

        return jax.lax.map(at, energies)

    with jax.enable_x64(True):
        H, energies = jnp.asarray(plain.definite_matrix(d), float), jnp.linspace(0, 3, count)
        contenders = {
            "effop": lambda: effop.downfold(H, np.arange(P)).operator(energies)[:few],
            "a solve for each": partial(solve_each, H, energies[:few]),
        }
        timings = race(contenders, quick=quick, rounds=3)
    peer = timings["a solve for each"]
    timings["a solve for each"] = Timing(peer.answer, peer.seconds * count / few, 0)
    work = f"`downfold` and {count} real energies, d={d}, float64"
    return compare(work, timings, target=50, tolerance=1e-8)


def run(quick: bool) -> Iterator[Row]:
    for d in [40] if quick else [700, 2300]:
        yield from time_dense(d, quick)
    yield time_energies(*((40, 10) if quick else (2000, 1000)), quick)
    yield time_kron(10 if quick else 300, quick)

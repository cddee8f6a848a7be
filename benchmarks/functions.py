"""Every traceable function beside plain JAX: eager, under `jit`, differentiated and vmapped.

`tune` and `select_visible` are in `tuning`; the layer and the estimators are in `integrations`.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import effop
from benchmarks import _plain as plain
from benchmarks.harness import Row, compare, race, regression_data, scratch_bytes

LAM = 10.0
LAMS = np.geomspace(1, 1e4, 20, dtype=np.float32)
ORDER, BATCH = 20, 256
TINY, SMALL, TALL, WIDE = (50, 5), (173, 23), (17_389, 431), (263, 9001)


class Inputs(NamedTuple):
    X: jax.Array
    y: jax.Array
    labels: jax.Array
    counts: jax.Array
    A: jax.Array
    b: jax.Array
    moments: effop.Moments
    solution: effop.Solution
    visible: jax.Array
    mask: jax.Array

    @property
    def p(self) -> int:
        return len(self.visible)


class Function(NamedTuple):
    """`wrt` names the input to differentiate in, and `wide` says if wide data applies."""

    ours: Callable[[Inputs], object]
    theirs: Callable[[Inputs], object]
    wrt: str | None = "X"
    wide: bool = False


def fit(i, y=None, **options):
    return effop.solve_effective(i.X, i.y if y is None else y, i.visible, lam=LAM, **options).coef


def plain_fit(i):
    return plain.ridge(plain.cholesky_solve, i.X, i.y, LAM)


def plain_masked_fit(i):
    root = jnp.sqrt(i.mask)
    return root * plain_fit(i._replace(X=i.X * root))


def eliminate(i):
    eff = effop.eliminate(i.X, i.y, i.visible, lam_hidden=LAM)
    return eff.operator(), eff.rhs


def infer(i):
    found = effop.infer(i.X, i.y, i.visible)
    return found.coef, found.standard_errors


def predictive(i):
    found = effop.predictive(i.X, i.y, i.X[: len(i.y) // 8], lam=LAM)
    return found.mean, found.variance


def moments(i):
    m = effop.moments(i.X, i.y)
    return m.xx, m.xy


@plain.precise
def plain_predict(i):
    return i.X @ i.solution.coef + i.solution.intercept


def plain_wave(i):
    _, _, qp, qq = plain.blocks(i.A, i.visible)
    return jnp.concatenate([jnp.eye(i.p), -plain.cholesky_solve(qq, qp)])


@plain.precise
def contraction(x, i):
    return jnp.tanh(i.A @ x / jnp.trace(i.A) + jnp.sin(i.b))


def loss(ours, theirs):
    return Function(lambda i: ours(i.X, i.y, lam=LAM), lambda i: theirs(i.X, i.y, LAM), wide=True)


def kernel(ours, theirs):
    return Function(lambda i: ours(i.A, i.visible), theirs, "A")


FUNCTIONS = {
    "solve_effective": Function(fit, plain_fit, wide=True),
    "with a mask": Function(
        lambda i: effop.solve_effective(i.X, i.y, mask=i.mask, lam=LAM, lam_hidden=np.inf).coef,
        plain_masked_fit,
        "mask",
        wide=True,
    ),
    "with CG": Function(partial(fit, method=effop.CG()), plain_fit),
    "with Neumann": Function(partial(fit, method=effop.Neumann()), plain_fit),
    "with FixedPoint": Function(partial(fit, method=effop.FixedPoint()), plain_fit),
    "logistic": Function(
        lambda i: fit(i, i.labels, loss="logistic"),
        lambda i: plain.newton(lambda y, eta: y - jax.nn.sigmoid(eta), i.X, i.labels, LAM),
    ),
    "poisson": Function(
        lambda i: fit(i, i.counts, loss="poisson"),
        lambda i: plain.newton(lambda y, eta: y - jnp.exp(eta), i.X, i.counts, LAM),
    ),
    "huber": Function(
        lambda i: fit(i, i.counts, loss=effop.Huber(2.5)),
        lambda i: plain.newton(lambda y, eta: jnp.clip(y - eta, -2.5, 2.5), i.X, i.counts, LAM, 4),
    ),
    "predict": Function(lambda i: i.solution.predict(i.X), plain_predict, wide=True),
    "validation_loss": Function(
        lambda i: effop.validation_loss(i.solution, i.X, i.labels),
        lambda i: jnp.mean((plain_predict(i) - i.labels) ** 2),
    ),
    "eliminate": Function(eliminate, lambda i: plain.eliminate(i.X, i.y, i.p, LAM), wide=True),
    "infer": Function(infer, lambda i: plain.standard_errors(i.X, i.y, i.p), None),
    "predictive": Function(
        predictive, lambda i: plain.predictive(i.X, i.y, i.X[: len(i.y) // 8], LAM), None
    ),
    "loo_loss": loss(effop.loo_loss, plain.loo),
    "kfold_loss": loss(plain.in_turn(effop.kfold_loss), plain.kfold),
    "evidence_loss": loss(effop.evidence_loss, plain.evidence),
    "ridge_path": Function(
        lambda i: effop.ridge_path(i.X, i.y, LAMS).loss,
        lambda i: plain.path(i.X, i.y, LAMS),
        None,
        wide=True,
    ),
    "screen": Function(
        lambda i: effop.screen(i.X, i.y, i.p), lambda i: plain.screen(i.X, i.y, i.p), None, True
    ),
    "soft_top_k": Function(
        lambda i: effop.soft_top_k(i.y, i.p), lambda i: plain.soft_top_k(i.y, i.p), "y"
    ),
    "moments": Function(moments, lambda i: plain.normal_equations(i.X, i.y)),
    "solve_moments": Function(
        lambda i: effop.solve_moments(i.moments, i.visible, lam=LAM).coef,
        lambda i: plain.cholesky_solve(plain.penalised(i.moments.xx, LAM), i.moments.xy),
        None,
    ),
    "normal_equations": Function(
        lambda i: effop.normal_equations(i.X, i.y), lambda i: plain.normal_equations(i.X, i.y)
    ),
    "partition": Function(
        lambda i: effop.partition(i.A, i.visible), lambda i: plain.blocks(i.A, i.visible), None
    ),
    "effective_operator": kernel(
        effop.effective_operator,
        lambda i: plain.blocks(i.A, i.visible)[0] + plain.self_energy(i.A, i.visible),
    ),
    "self_energy": kernel(effop.self_energy, lambda i: plain.self_energy(i.A, i.visible)),
    "wave_operator": kernel(effop.wave_operator, plain_wave),
    "effective_rhs": Function(
        lambda i: effop.effective_rhs(i.A, i.b, i.visible),
        plain.precise(lambda i: i.b @ plain_wave(i)),
        "A",
    ),
    "hidden_modes": kernel(
        lambda A, visible: effop.hidden_modes(A, visible).values,
        lambda i: jnp.linalg.eigh(plain.blocks(i.A, i.visible)[3])[0],
    ),
    "series_radius": kernel(effop.series_radius, lambda i: plain.series_radius(i.A, i.visible)),
    "neumann_solve": Function(
        lambda i: effop.neumann_solve(i.A, i.b, ORDER, splitting="diagonal").value,
        lambda i: plain.diagonal_series(i.A, i.b, ORDER),
        "A",
    ),
    "fixed_point": Function(
        lambda i: effop.fixed_point(contraction, 0 * i.b, i).value,
        lambda i: jax.lax.fori_loop(0, ORDER, lambda _, x: contraction(x, i), 0 * i.b),
        "A",
    ),
}


@cache
def inputs(shape: tuple[int, int], dtype: type, seed: int = 0) -> Inputs:
    X, y = (x.astype(dtype) for x in regression_data(*shape, seed))
    score = (y - y.mean()) / y.std()
    labels, counts = score > 0, np.random.default_rng(seed).poisson(np.exp(score / 2))
    m = effop.moments(X[:, : min(shape)], y)
    visible = np.arange(min(shape[1] // 2, 10), dtype=np.int32)
    outcomes = labels.astype(dtype), counts.astype(dtype)
    mask, solution = np.linspace(0.1, 0.9, shape[1], dtype=dtype), effop.solve_effective(X, y)
    return jax.device_put(Inputs(X, y, *outcomes, m.xx, m.xy, m, solution, visible, mask))


def gradient(function: Callable, wrt: str) -> Callable:
    def size(x, i):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(function(i._replace(**{wrt: x}))))

    return lambda i: jax.grad(size)(getattr(i, wrt), i)


def time_cell(name: str, interface: str, shape: tuple[int, int], dtype: type, quick: bool) -> Row:
    ours, theirs, wrt, _ = FUNCTIONS[name]
    with jax.enable_x64(dtype is np.float64):
        data = inputs(shape, dtype)
        if interface == "gradient":
            ours, theirs = gradient(ours, wrt), gradient(theirs, wrt)
        if interface == "vmap":
            batch = [inputs(shape, dtype, seed) for seed in range(4 if quick else BATCH)]
            data = jax.tree.map(lambda *x: jnp.stack(x), *batch)
            ours, theirs = jax.vmap(ours), jax.vmap(theirs)
        ours = ours if interface == "eager" else jax.jit(ours)
        contenders = {"effop": partial(ours, data), "JAX": partial(jax.jit(theirs), data)}
        timings = race(contenders, quick=quick, rounds=3)
        scratch = None if interface == "eager" else scratch_bytes(ours, data)
    work = f"`{name}`, {interface}, {shape[0]}×{shape[1]}, {np.dtype(dtype).name}"
    return compare(work, timings, tolerance=5e-3, scratch=scratch)


def cells(function: Function, quick: bool) -> Iterator[tuple[str, tuple[int, int], type]]:
    yield "eager", TINY, np.float32
    if quick:
        return
    yield "vmap", SMALL, np.float32
    yield "eager", TALL, np.float64
    for shape in (TALL, WIDE) if function.wide else (TALL,):
        yield "jit", shape, np.float32
        if function.wrt is not None:
            yield "gradient", shape, np.float32


def run(quick: bool) -> Iterator[Row]:
    for name, function in FUNCTIONS.items():
        for cell in cells(function, quick):
            yield time_cell(name, *cell, quick)
        jax.clear_caches()  # compiled programs would use up the process's memory maps

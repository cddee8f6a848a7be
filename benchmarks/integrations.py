"""The head in a training step, and the estimators beside scikit-learn's."""

from collections.abc import Iterator
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict

from benchmarks.harness import Row, compare, race, regression_data
from effop.nn import EffectiveHead
from effop.sklearn import EffectiveClassifier, EffectiveRidge, EffectiveRidgeCV

LAM = 10.0
INPUTS, TARGETS = 64, 10
SHAPES = [(1003, 50), (70_001, 83), (20_003, 1000), (811, 769), (307, 10_007)]
OPTIMISER = optax.adam(1e-3)


class PlainHead(eqx.Module):
    """The same head, written with `jnp.linalg.solve` at effop's precision."""

    log_lam: jax.Array

    def __call__(self, X, y, X_query):
        with jax.default_matmul_precision("highest"):
            x_mean, y_mean = X.mean(axis=0, keepdims=True), y.mean(axis=0, keepdims=True)
            X = X - x_mean
            A = X.T @ X + jnp.exp(self.log_lam) * jnp.eye(X.shape[1])
            return (X_query - x_mean) @ jnp.linalg.solve(A, X.T @ (y - y_mean)) + y_mean


def head_loss(head, support, query, y, y_query):
    return jnp.mean((head(support, y, query) - y_query) ** 2)


def network_loss(network, X, X_query, y, y_query):
    body, head = network
    return head_loss(head, jax.vmap(body)(X), jax.vmap(body)(X_query), y, y_query)


# All that a step does in the head: its value, and the gradients of its penalty and its inputs.
head_share = jax.jit(jax.value_and_grad(head_loss, argnums=(0, 1, 2)))


@eqx.filter_jit
def training_step(network, state, *batch):
    loss, slope = eqx.filter_value_and_grad(network_loss)(network, *batch)
    updates, state = OPTIMISER.update(slope, state)
    return (loss, slope), eqx.filter(eqx.apply_updates(network, updates), eqx.is_array), state


def time_head(n: int, d: int, dtype: type, quick: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((n + n // 8, INPUTS), dtype=dtype)
    targets = np.sin(inputs @ rng.standard_normal((INPUTS, TARGETS), dtype=dtype) / 4)
    X, X_query, y, y_query = jax.device_put((inputs[:n], inputs[n:], targets[:n], targets[n:]))
    body = eqx.nn.MLP(INPUTS, d, 128, 1, final_activation=jnp.tanh, key=jax.random.key(0))
    ours = EffectiveHead(d, lam=LAM)
    heads = {"effop": ours, "jnp.linalg.solve": PlainHead(ours.log_lam)}
    size = f"{n}×{d}, {len(X_query)} queries, {TARGETS} targets, {np.dtype(dtype).name}"

    features = jax.vmap(body)(X), jax.vmap(body)(X_query)
    shares = {
        name: partial(head_share, head, *features, y, y_query) for name, head in heads.items()
    }
    yield compare(f"the head's share of a step, {size}", race(shares, quick=quick), target=2.0)

    def step_with(head):
        state = OPTIMISER.init(eqx.filter((body, head), eqx.is_array))
        return lambda: jax.block_until_ready(
            training_step((body, head), state, X, X_query, y, y_query)
        )[0]

    steps = {name: step_with(head) for name, head in heads.items()}
    yield compare(f"a whole training step, {size}", race(steps, quick=quick))


def time_estimator(n: int, d: int, dtype: type, quick: bool) -> Iterator[Row]:
    X, y = (array.astype(dtype) for array in regression_data(n, d))
    size, tolerance = f"{n}×{d}, {np.dtype(dtype).name}", 1e-9 if dtype is np.float64 else 1e-3
    models = {"effop": EffectiveRidge(lam=LAM), "Ridge": Ridge(LAM)}
    fits = {name: lambda model=model: model.fit(X, y).coef_ for name, model in models.items()}
    yield compare(f"estimator's fit, {size}", race(fits, quick=quick), tolerance=tolerance)
    folds = {name: partial(cross_val_predict, model, X, y) for name, model in models.items()}
    timings = race(folds, quick=quick, rounds=3)
    yield compare(f"5-fold cross_val_predict, {size}", timings, tolerance=tolerance)


def time_tuned_estimator(n: int, d: int, quick: bool) -> Row:
    X, y = regression_data(2 * n, d)
    models = {"effop": EffectiveRidgeCV(), "RidgeCV": RidgeCV(np.geomspace(1e-2, 1e6, 50))}
    fits = {name: partial(model.fit, X[:n], y[:n]) for name, model in models.items()}

    def error(model):
        return np.mean((model.predict(X[n:]) - y[n:]) ** 2)

    return compare(
        f"tuned estimator's fit, {n}×{d}, float32",
        race(fits, quick=quick, rounds=3),
        difference=lambda ours, theirs: error(ours) / error(theirs) - 1,
        tolerance=0.02,
    )


def time_classifier(n: int, d: int, quick: bool) -> Row:
    X, y = regression_data(n, d)
    X, labels = X.astype(float), y > np.median(y)
    models = {"effop": EffectiveClassifier(lam=LAM)} | {
        solver: LogisticRegression(alpha=LAM, solver=solver, tol=1e-6, max_iter=1000)
        for solver in ("lbfgs", "newton-cholesky" if n > d else "newton-cg")
    }
    fits = {name: lambda model=model: model.fit(X, labels).coef_ for name, model in models.items()}
    return compare(f"classifier's fit, {n}×{d}, float64", race(fits, quick=quick, rounds=3))


def run(quick: bool) -> Iterator[Row]:
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype is np.float64):
            yield from time_head(*((256, 32) if quick else (8192, 1024)), dtype, quick)
    for shape in [(203, 10)] if quick else SHAPES:
        for dtype in (np.float32, np.float64):
            yield from time_estimator(*shape, dtype, quick)
        yield time_tuned_estimator(*shape, quick)
        yield time_classifier(*shape, quick)

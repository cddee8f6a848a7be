"""What a user would write in plain JAX: no checks, no refinement, and the cheaper Gram matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

FOLDS = 5


def precise(function):
    """The function with effop's precision in its products, which matters off the CPU."""

    @functools.wraps(function)
    def wrapped(*arguments, **options):
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return wrapped


def centred(*arrays):
    return [x - x.mean(axis=0, keepdims=True) for x in arrays]


def penalised(A, lam):
    return A + jnp.diag(jnp.broadcast_to(jnp.asarray(lam, A.dtype), len(A)))


def cholesky_solve(A, b):
    return cho_solve(cho_factor(A), b)


@precise
def ridge(solve, X, y, lam):
    X, y = centred(X, y)
    if len(X) >= X.shape[1]:
        return solve(penalised(X.T @ X, lam), X.T @ y)
    return X.T @ solve(penalised(X @ X.T, lam), y)


@precise
def normal_equations(X, y):
    X, y = centred(X, y)
    return X.T @ X, y @ X


@precise
def eliminate(X, y, p, lam):
    """A_eff and its right-hand side."""
    X, y = centred(X, y)
    if len(X) >= X.shape[1]:
        A, b = X.T @ X, y @ X
        response = cholesky_solve(penalised(A[p:, p:], lam), A[p:, :p])
        return A[:p, :p] - A[:p, p:] @ response, b[:p] - b[p:] @ response
    left = lam * cholesky_solve(penalised(X[:, p:] @ X[:, p:].T, lam), X[:, :p])
    return X[:, :p].T @ left, y @ left


@precise
def standard_errors(X, y, p):
    X, y = centred(X, y)
    factor, (n, d) = cho_factor(X.T @ X), X.shape
    coef = cho_solve(factor, y @ X)
    variance = jnp.sum((y - X @ coef) ** 2) / (n - d - 1)
    return coef[:p], jnp.sqrt(variance * jnp.diagonal(cho_solve(factor, jnp.eye(d, p))))


@precise
def predictive(X, y, X_new, lam):
    """The mean and the variance."""
    X_new, level, (X, y), n = X_new - X.mean(axis=0, keepdims=True), y.mean(), centred(X, y), len(y)
    factor, b = cho_factor(penalised(X.T @ X, lam)), y @ X
    coef, reach = cho_solve(factor, b), jnp.sum(X_new.T * cho_solve(factor, X_new.T), axis=0)
    return level + X_new @ coef, (y @ y - b @ coef) / (n - 1) * (1 + 1 / n + reach)


@precise
def newton(score, X, y, lam, steps=6):
    """The weights under a loss with this `score(y, eta)`, in the steps that these data need."""
    rows = jnp.column_stack([X, jnp.ones_like(y)])
    penalty = jnp.append(jnp.full(X.shape[1], lam, X.dtype), 0)

    def step(_, w):
        force, slope = jax.jvp(lambda eta: score(y, eta), (rows @ w,), (-jnp.ones_like(y),))
        A = penalised(rows.T @ (slope[:, None] * rows), penalty)
        return w + cholesky_solve(A, force @ rows - penalty * w)

    return jax.lax.fori_loop(0, steps, step, jnp.zeros_like(penalty))[:-1]


def _kernel(X, lam):
    """`I + X Xᵀ/λ`, with a prior on the intercept too wide to matter after centring."""
    return penalised(X @ X.T / lam, 1)


@precise
def loo(X, y, lam):
    (X, y), n = centred(X, y), len(y)
    if n < X.shape[1]:
        inverse = cholesky_solve(_kernel(X, lam), jnp.eye(n))
        return jnp.mean((inverse @ y / (jnp.diagonal(inverse) - 1 / n)) ** 2)
    rows = solve_triangular(jnp.linalg.cholesky(penalised(X.T @ X, lam)), X.T, lower=True)
    leverage = 1 / n + jnp.sum(rows**2, axis=0)
    return jnp.mean(((y - (rows @ y) @ rows) / (1 - leverage)) ** 2)


@precise
def evidence(X, y, lam):
    (X, y), freedom = centred(X, y), len(y) - 1
    if len(X) < X.shape[1]:
        factor = cho_factor(_kernel(X, lam))
        squares, volume = y @ cho_solve(factor, y), jnp.log(jnp.diagonal(factor[0]) ** 2)
    else:
        factor, b = cho_factor(penalised(X.T @ X, lam)), y @ X
        squares = y @ y - b @ cho_solve(factor, b)
        volume = jnp.log(jnp.diagonal(factor[0]) ** 2 / lam)
    fit = freedom * (1 + jnp.log(2 * jnp.pi * squares / freedom))
    return (fit + jnp.sum(volume) + jnp.log(len(y))) / 2


def in_turn(kfold_loss):
    """effop's loss on the folds that `kfold` uses."""

    def loss(X, y, *args, **options):
        return kfold_loss(X, y, *args, folds=np.arange(len(y)) % FOLDS, **options)

    return functools.update_wrapper(loss, kfold_loss)


@precise
def kfold(X, y, lam):
    total = 0.0
    for fold in range(FOLDS):
        kept = np.flatnonzero(np.arange(len(y)) % FOLDS != fold)
        coef = ridge(cholesky_solve, X[kept], y[kept], lam)
        predicted = y[kept].mean() + (X[fold::FOLDS] - X[kept].mean(axis=0)) @ coef
        total += jnp.sum((y[fold::FOLDS] - predicted) ** 2)
    return total / len(y)


@precise
def path(X, y, lams):
    """The leave-one-out error of each penalty, from one eigendecomposition."""
    (X, y), n = centred(X, y), len(y)
    if n < X.shape[1]:
        values, U = jnp.linalg.eigh(X @ X.T + 1)
        kept = (1 / (values[:, None] + lams)) * (jnp.abs(U.mean(axis=0)) < 0.5 / n**0.5)[:, None]
        return jnp.mean((U @ ((y @ U)[:, None] * kept) / (U**2 @ kept)) ** 2, axis=0)
    values, V = jnp.linalg.eigh(X.T @ X)
    U, kept = X @ V, 1 / (values[:, None] + lams)
    errors = y[:, None] - U @ ((y @ U)[:, None] * kept)
    return jnp.mean((errors / (1 - 1 / n - U**2 @ kept)) ** 2, axis=0)


@precise
def screen(X, y, k):
    X, y = centred(X, y)
    return jax.lax.top_k((y @ X) ** 2 / jnp.sum(X**2, axis=0), k)[1]


def soft_top_k(logits, k):
    """Bisection, then a Newton step that carries the derivative."""

    def halve(_, bracket):
        middle = bracket.mean()
        over = jnp.sum(jax.nn.sigmoid(fixed - middle)) > k
        return bracket.at[jnp.where(over, 0, 1)].set(middle)

    fixed = jax.lax.stop_gradient(logits)
    start = jnp.stack([fixed.min() - 20, fixed.max() + 20])
    threshold = jax.lax.fori_loop(0, jnp.finfo(logits.dtype).nmant, halve, start).mean()
    mask = jax.nn.sigmoid(logits - threshold)
    slope = jax.lax.stop_gradient(jnp.sum(mask * (1 - mask)))
    return jax.nn.sigmoid(logits - threshold - (jnp.sum(mask) - k) / slope)


def definite_matrix(d):
    rows = np.random.default_rng(0).standard_normal((2 * d, d), dtype=np.float32)
    return rows.T @ rows / np.float32(2 * d)


@precise
def schur_complement(A, p):
    return A[:p, :p] - A[:p, p:] @ cholesky_solve(A[p:, p:], A[p:, :p])


def blocks(A, visible):
    """The indices are data, as they are in effop."""
    hidden = jnp.flatnonzero(jnp.ones(len(A)).at[visible].set(0), size=len(A) - len(visible))
    A = (A + A.T) / 2
    return [A[rows][:, columns] for rows in (visible, hidden) for columns in (visible, hidden)]


@precise
def self_energy(A, visible):
    _, pq, qp, qq = blocks(A, visible)
    return -pq @ cholesky_solve(qq, qp)


def series_radius(A, visible):
    qq = blocks(A, visible)[3]
    units = jax.lax.rsqrt(jnp.diagonal(qq))
    return jnp.max(jnp.abs(jnp.linalg.eigvalsh(qq * units[:, None] * units[None]) - 1))


@precise
def diagonal_series(A, b, order):
    A = (A + A.T) / 2
    diagonal = jnp.diagonal(A)
    return jax.lax.fori_loop(0, order, lambda _, x: x + (b - A @ x) / diagonal, b / diagonal)

"""Data terms: twice the negative log-likelihood of y, given the linear predictor η."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from effop._base.inputs import as_array, check_option
from effop._base.status import Status, require
from effop._linalg.scaling import divide, epsilon
from effop.stored import Stored

_STRATIFIED_TARGETS = 16  # each is one bit of a row's class
_LABEL_SLACK = 0.02  # probabilities may have been stored in 16 bits


class Loss(Stored):
    """A convex data term."""

    coupled: ClassVar[bool] = False
    """Whether a row has one value for all its targets, and not one for each."""
    of_residual: ClassVar[bool] = True
    """Whether it depends on `y − η` alone, and so has a minimum on every row."""

    bad_target: ClassVar[Status] = Status.NON_FINITE_DATA

    @abc.abstractmethod
    def value(self, y: Array, eta: Array) -> Array:
        """Twice the negative log-likelihood: the squared residual, for squared loss."""

    @abc.abstractmethod
    def score(self, y: Array, eta: Array) -> Array:
        """Minus half the derivative in η: the residual, for squared loss."""

    def curvature(self, y: Array, eta: Array) -> Array:
        """Half the second derivative in η."""
        return -jax.jvp(lambda eta: self.score(y, eta), (eta,), (jnp.ones_like(eta),))[1]

    def damping(self, y: Array, eta: Array, expected: Array) -> Array:
        """The least curvature for a Newton step, given the score that the last one `expected`."""
        return epsilon(eta) ** 0.5 * jnp.abs(self.score(y, eta) - expected)

    def score_bound(self, like: Array) -> Array:
        """The size at which the score stops growing, and the loss turns linear."""
        return jnp.asarray(jnp.inf, like.dtype)

    def mean(self, eta: Array) -> Array:
        """The mean response."""
        return eta

    def link(self, mean: Array) -> Array:
        """The inverse of `mean`."""
        return mean

    def status(self, y: Array, rows: Array | bool) -> Int[Array, ""]:
        """Whether the loss's own parameters, and the finite targets in these rows, are valid."""
        return require(jnp.where(rows, self.accepts(y), True), self.bad_target)

    def accepts(self, y: Any) -> Any:
        """Which targets are valid. It takes NumPy's arrays too."""
        return True

    def unattainable(self, y: Array) -> Bool[Array, "..."]:
        """Targets that the mean response reaches only as η goes to infinity."""
        return jnp.isinf(self.link(y))

    def strata(self, y: Float[Array, "n t"]) -> Int[Array, " n"] | None:
        """Each row's class, which folds share out evenly."""
        return None


class Squared(Loss):
    def value(self, y: Array, eta: Array) -> Array:
        return (y - eta) ** 2

    def score(self, y: Array, eta: Array) -> Array:
        return y - eta


SQUARED = Squared()


class Logistic(Loss):
    bad_target: ClassVar[Status] = Status.BAD_LABEL
    of_residual: ClassVar[bool] = False

    def value(self, y: Array, eta: Array) -> Array:
        return 2 * optax.losses.sigmoid_binary_cross_entropy(eta, y)

    def score(self, y: Array, eta: Array) -> Array:
        # Each side uses the small tail probability, where `y − sigmoid(η)` would cancel.
        tail = jax.nn.sigmoid(jnp.where(eta > 0, -eta, eta))
        return jnp.where(eta > 0, (y - 1) + tail, y - tail)

    def mean(self, eta: Array) -> Array:
        return jax.nn.sigmoid(eta)

    def link(self, mean: Array) -> Array:
        return jax.scipy.special.logit(mean)

    def accepts(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def strata(self, y: Float[Array, "n t"]) -> Int[Array, " n"]:
        bits = (y[:, :_STRATIFIED_TARGETS] > 0.5).astype(jnp.int32)
        return jnp.sum(bits << jnp.arange(bits.shape[1], dtype=bits.dtype)[None], 1, bits.dtype)


class Softmax(Loss):
    """The classes lie along the last axis."""

    bad_target: ClassVar[Status] = Status.BAD_CLASS
    of_residual: ClassVar[bool] = False
    coupled: ClassVar[bool] = True

    def value(self, y: Array, eta: Array) -> Array:
        return 2 * optax.losses.softmax_cross_entropy(eta, y)[..., None]

    def score(self, y: Array, eta: Array) -> Array:
        p = self.mean(eta)
        return zero_sum(y - p, p)

    def curvature(self, y: Array, eta: Array) -> Array:
        """One number for the row: the mean eigenvalue of `diag(p) − p pᵀ`."""
        p = self.mean(eta)
        tail = jnp.sum(jnp.where(p > 0.5, 0, p), axis=-1, keepdims=True)
        trace = jnp.sum(p * jnp.where(p > 0.5, tail, 1 - p), axis=-1, keepdims=True)
        return trace / max(p.shape[-1] - 1, 1)

    def mean(self, eta: Array) -> Array:
        return jax.nn.softmax(eta)

    def link(self, mean: Array) -> Array:
        logs = jnp.log(mean)
        return logs - jnp.mean(logs, axis=-1, keepdims=True, where=mean > 0)

    def accepts(self, y: Any) -> Any:
        return (y >= 0) & (abs(y.sum(axis=-1, keepdims=True) - 1.0) <= _LABEL_SLACK)

    def strata(self, y: Float[Array, "n t"]) -> Int[Array, " n"]:
        return jnp.argmax(y, axis=1).astype(jnp.int32)


def zero_sum(x: Array, p: Array) -> Array:
    """Take each row's sum from its likely classes, where `1 − p` has cancelled to rounding."""
    return x - p * jnp.sum(x, axis=-1, keepdims=True)


class Poisson(Loss):
    bad_target: ClassVar[Status] = Status.NEGATIVE_COUNT
    of_residual: ClassVar[bool] = False

    def value(self, y: Array, eta: Array) -> Array:
        return 2 * (jnp.exp(eta) - y * eta + jax.scipy.special.gammaln(y + 1))

    def score(self, y: Array, eta: Array) -> Array:
        return y - jnp.exp(eta)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def accepts(self, y: Any) -> Any:
        return y >= 0


class Huber(Loss):
    """A loss that resists outliers: `r²` for residuals within `delta`, and linear beyond.

    Attributes:
        delta: a positive scalar, in the units of y. Solutions are differentiable in it.

    >>> import effop
    >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0]], [0.0, 1.0, 100.0, 3.0, 4.0]
    >>> sol = effop.solve_effective(X, y, lam=0.0, loss=effop.Huber(delta=0.4))
    >>> round(float(sol.coef[0]), 3), round(float(sol.intercept), 3)
    (1.0, 0.1)
    """

    delta: Float[Array, ""] | float

    def __init__(self, delta: Any = 1.0):
        delta = as_array(delta, "delta")
        if delta.shape != ():
            raise ValueError(f"delta must be a scalar, not of shape {delta.shape}.")
        self.delta = delta if isinstance(delta, jax.core.Tracer) else float(delta)

    def value(self, y: Array, eta: Array) -> Array:
        return 2 * optax.losses.huber_loss(eta, y, delta=self.score_bound(eta))

    def score(self, y: Array, eta: Array) -> Array:
        r, delta = y - eta, self.score_bound(eta)
        return jnp.where(r > delta, delta, jnp.where(r < -delta, -delta, r))

    def damping(self, y: Array, eta: Array, expected: Array) -> Array:
        # The primal-dual Newton method: an outlier keeps the curvature of a secant until the
        # steps agree on its side. With none at all, too few inliers would leave no unique step.
        r, delta = y - eta, self.score_bound(eta)
        surprise = jnp.abs(self.score(y, eta) - jnp.clip(expected, -delta, delta))
        secant = divide(jnp.maximum(surprise, epsilon(eta) ** 0.5 * delta), jnp.abs(r))
        return jnp.where(jnp.abs(r) > delta, jnp.minimum(secant, 1), 0)

    def status(self, y: Array, rows: Array | bool) -> Int[Array, ""]:
        return require(self.score_bound(y) > 0, Status.BAD_DELTA)

    def score_bound(self, like: Array) -> Array:
        return jnp.asarray(self.delta, jnp.result_type(like))


_BY_NAME = {
    type(x).__name__.lower(): x for x in (SQUARED, Logistic(), Softmax(), Poisson(), Huber())
}


def as_loss(loss: Any) -> Loss:
    """The loss that a name stands for."""
    if isinstance(loss, Loss):
        return loss
    check_option(loss, "loss", tuple(_BY_NAME))
    return _BY_NAME[loss]

"""A ridge regression as the last layer of an Equinox network."""

import dataclasses
import io
import json
import math
import numbers
import os
import pathlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from effop._base.inputs import as_penalty, as_table, check_matrix, check_option
from effop._base.ladder import Ladder
from effop._fit.losses import Loss, as_loss
from effop._fit.solution import Solution
from effop._fit.task import MODES, Task
from effop._solve import solve_task
from effop._solvers.base import Method
from effop._solvers.choose import check_method
from effop._tuning.top_k import soft_top_k
from effop._xla.programs import compiled
from effop.stored import FORMAT, check_version

__all__ = ["EffectiveHead", "load", "save"]

# Equal penalties would leave the mask without a gradient.
_DEFAULT_HIDDEN_RATIO = 100.0
# Adam moves a logit by its learning rate in a step, far too little for a mask to reach 0 and 1. So
# once the k largest logits stand this clear of the rest, the temperature falls to widen their lead.
_CLEAR_GAP, _WIDENING = 0.1, 12.0
# A mask ignores the mean of its logits, so that can mark a head as one that hardens. The leaves of
# format 1 lie about zero, and keep the temperature of one that they were trained at.
_FIRST_LOGIT = 16.0
_OPTIONS = b"\neffop.nn options\n"  # in a file, it ends the leaves


class EffectiveHead(eqx.Module):
    """A linear head that solves for its weights on a support batch, and predicts a query batch.

    Gradients reach the features through the solve. The only leaves are the three trainable
    arrays below, so the head suits `jax.grad` and optax with or without filtering.

    Args:
        features: d, the number of input features.
        k: how many features a learned mask keeps visible, from 1 to d − 1. By default there is
            no mask.
        lam: the first visible penalty, positive and finite: a scalar, or (d,) to learn one each.
        lam_hidden: with `k`, the first hidden penalty; `100 * lam` by default. `inf` drops the
            hidden features for good.
        mode, method, loss, fit_intercept: as in `solve_effective`.

    Attributes:
        log_lam: () or (d,).
        log_lam_hidden: () or (d,); `None` without `k`, or if the hidden features are dropped.
        mask_logits: (d,), at first equal; `None` without `k`.

    >>> import jax, jax.numpy as jnp, effop
    >>> X = jax.random.normal(jax.random.key(0), (30, 4))
    >>> y = 3 * X[:, 2]
    >>> def error(head):
    ...     return jnp.mean((head(X[:20], y[:20], X[20:]) - y[20:]) ** 2)
    >>> slope = jax.grad(error)(effop.nn.EffectiveHead(4, k=1))
    >>> int(slope.mask_logits.argmin())  # descent favours the feature that matters
    2
    """

    log_lam: Float[Array, "*d"]
    log_lam_hidden: Float[Array, "*d"] | None
    mask_logits: Float[Array, " d"] | None
    features: int = eqx.field(static=True)
    k: int | None = eqx.field(static=True)
    mode: str = eqx.field(static=True)
    method: Method | None = eqx.field(static=True)
    loss: Loss = eqx.field(static=True)
    fit_intercept: bool = eqx.field(static=True)

    def __init__(
        self,
        features: int,
        k: int | None = None,
        *,
        lam: Any = 1.0,
        lam_hidden: Any = None,
        mode: str = "exact",
        method: Method | None = None,
        loss: str | Loss = "squared",
        fit_intercept: bool = True,
    ):
        _check_sizes(features, k)
        check_option(mode, "mode", MODES)
        check_method(method)
        if k is None and (lam_hidden is not None or mode != "exact"):
            raise ValueError("lam_hidden and mode need k: without it no feature is hidden.")
        self.features, self.k = int(features), None if k is None else int(k)
        self.mode, self.method, self.loss = mode, method, as_loss(loss)
        self.fit_intercept = bool(fit_intercept)

        self.log_lam = _log_penalty(lam, "lam", features)
        self.mask_logits = (
            None if k is None else jnp.full(features, _FIRST_LOGIT, jnp.result_type(float))
        )
        self.log_lam_hidden = None
        if k is not None and lam_hidden is None:
            self.log_lam_hidden = self.log_lam + math.log(_DEFAULT_HIDDEN_RATIO)
        elif k is not None and not _known_equal(lam_hidden, math.inf):
            self.log_lam_hidden = _log_penalty(lam_hidden, "lam_hidden", features)
            if mode == "exact" and _known_equal(lam_hidden, lam):
                raise ValueError("lam_hidden must differ from lam, or the mask has no gradient.")

    @property
    def lam(self) -> Float[Array, "*d"]:
        """The visible penalty."""
        return jnp.exp(self.log_lam)

    @property
    def lam_hidden(self) -> Float[Array, "*d"] | None:
        """The hidden penalty: `inf` if the hidden features are dropped, and `None` without `k`."""
        if self.log_lam_hidden is not None:
            return jnp.exp(self.log_lam_hidden)
        return None if self.k is None else jnp.full((), jnp.inf, self.log_lam.dtype)

    @property
    def visible(self) -> Int[Array, " k"]:
        """The `k` features of largest logit, ascending; without `k`, all of them."""
        if self.mask_logits is None or self.k is None:
            return jnp.arange(self.features)
        return jnp.sort(lax.top_k(self.mask_logits, self.k)[1])

    def mask(self, temperature: ArrayLike | None = None) -> Float[Array, " d"] | None:
        """The (d,) soft mask, which sums to `k`; `None` without `k`.

        The default temperature starts at one, and falls once `k` logits stand clear of the rest.
        Like any schedule, it is not differentiated.
        """
        if self.mask_logits is None or self.k is None:
            return None
        if temperature is None:
            temperature = _temperature(lax.stop_gradient(self.mask_logits), self.k)
        return soft_top_k(self.mask_logits, self.k, temperature)

    def solve(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        temperature: ArrayLike | None = None,
        hard: bool = False,
    ) -> Solution:
        """Fit the support batch.

        If the features have collapsed onto a few directions, their rounding decides the weights
        along the others. Unlike `solve_effective`, the head accepts that if its predictions hold.

        Args:
            X: (n, d) features. 16-bit floats are solved in float32.
            y: (n,) or (n, t) targets; under softmax loss, (n, K) one-hot labels.
            sample_weight: (n,). Give padding a weight of zero.
            temperature: that of `mask`. To anneal it yourself without recompiling, pass an array.
            hard: use the partition `visible` in place of the soft mask, as after training.
        """
        X = as_table(X, "X")
        check_matrix(X.values, "X", self.features)
        task, header = Task.parse(
            X,
            y,
            self.visible if hard else None,
            None if hard else self.mask(temperature),
            self.lam,
            self.lam_hidden,
            self.mode,
            sample_weight,
            fit_intercept=self.fit_intercept,
            loss=self.loss,
        )
        # Exponentials are positive, so no rank has to be decided.
        ladder = task.penalties.ladder & ~Ladder.RANK | Ladder.TRAINING
        penalties = task.penalties._replace(ladder=ladder)
        task = dataclasses.replace(task, penalties=penalties.predictive())
        return solve_task(task, header, self.method)

    def __call__(
        self,
        X: Any,
        y: Any,
        X_query: Any,
        sample_weight: Any = None,
        *,
        temperature: ArrayLike | None = None,
        hard: bool = False,
    ) -> Float[Array, "m *t"]:
        """`solve` on `X` and `y`, then the mean response, (m,) or (m, t), for `X_query`, (m, d)."""
        return self.solve(X, y, sample_weight, temperature=temperature, hard=hard).predict(X_query)


@compiled("k")
def _temperature(logits: Float[Array, " d"], k: int) -> Float[Array, ""]:
    ranked = jnp.sort(logits)
    gap = jnp.clip(jnp.nan_to_num(ranked[-k] - ranked[-k - 1]) / _CLEAR_GAP, 0, 1e3)
    widened = 1 + _WIDENING / _CLEAR_GAP * gap**3 / (1 + gap**4)
    return jnp.where(
        jnp.mean(logits, where=jnp.isfinite(logits)) > _FIRST_LOGIT / 2, 1 / widened, 1
    )


def save(path: str | os.PathLike, model: Any) -> None:
    """Write the leaves of a head, or of any model that holds heads, and the heads' options.

    `eqx.tree_deserialise_leaves` can read the file too, but only `load` checks the options.

    >>> import pathlib, tempfile, effop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     effop.nn.save(pathlib.Path(folder, "head.eqx"), effop.nn.EffectiveHead(4, k=1))
    """
    record = json.dumps({"format": FORMAT, "heads": _options(model)})
    with open(path, "wb") as file:
        eqx.tree_serialise_leaves(file, model)
        file.write(_OPTIONS + record.encode())


def load[T](path: str | os.PathLike, like: T) -> T:
    """The saved leaves in a model built as `like` is. Heads with other options are refused.

    It also reads what `eqx.tree_serialise_leaves` wrote. Such a file holds no options, so only the
    number and the shapes of its leaves can be checked.

    >>> import pathlib, tempfile, effop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "head.eqx")
    ...     effop.nn.save(path, effop.nn.EffectiveHead(4, loss="logistic"))
    ...     effop.nn.load(path, effop.nn.EffectiveHead(4))
    Traceback (most recent call last):
    ValueError: Head 0 was saved with loss='Logistic()', but this one has loss='Squared()'.
    """
    leaves, marker, record = pathlib.Path(path).read_bytes().partition(_OPTIONS)
    if marker:
        _check_options(json.loads(record), _options(like))
    file = io.BytesIO(leaves)
    model = eqx.tree_deserialise_leaves(file, like)
    if file.read(1):
        raise ValueError("The file holds more arrays than this model: check k and lam_hidden.")
    return model


def _options(model: Any) -> list[dict[str, Any]]:
    """What decides each head's predictions, apart from its leaves. The method does not."""

    def is_head(x: Any) -> bool:
        return isinstance(x, EffectiveHead)

    return [
        {
            "features": head.features,
            "k": head.k,
            "hidden features dropped": head.k is not None and head.log_lam_hidden is None,
            "mode": head.mode,
            "loss": f"{type(head.loss).__name__}({getattr(head.loss, 'delta', '')})",
            "fit_intercept": head.fit_intercept,
        }
        for head in filter(is_head, jax.tree.leaves(model, is_leaf=is_head))
    ]


def _check_options(record: dict[str, Any], heads: list[dict[str, Any]]) -> None:
    check_version(record["format"])
    if len(record["heads"]) != len(heads):
        raise ValueError(
            f"The file holds {len(record['heads'])} heads, and the model {len(heads)}."
        )
    for number, (saved, given) in enumerate(zip(record["heads"], heads, strict=True)):
        for name, value in saved.items():
            if value != given[name]:
                raise ValueError(
                    f"Head {number} was saved with {name}={value!r}, but this one has "
                    f"{name}={given[name]!r}."
                )


def _check_sizes(features: Any, k: Any) -> None:
    if not isinstance(features, numbers.Integral) or int(features) < 1:
        raise ValueError(f"features must be a positive integer, not {features!r}.")
    if k is not None and (not isinstance(k, numbers.Integral) or not 0 < int(k) < int(features)):
        raise ValueError(f"k must be an integer from 1 to {int(features) - 1}, not {k!r}.")


def _known_equal(a: Any, b: Any) -> bool:
    traced = any(isinstance(x, jax.core.Tracer) for x in (a, b))
    return not traced and bool(np.all(np.equal(a, b)))


def _log_penalty(value: Any, name: str, features: int) -> Float[Array, "*d"]:
    value = as_penalty(value, name, features, jnp.result_type(float))
    if not isinstance(value, jax.core.Tracer) and not np.all((value > 0) & np.isfinite(value)):
        raise ValueError(f"{name} must be positive and finite, since its logarithm is trained.")
    return jnp.log(value)

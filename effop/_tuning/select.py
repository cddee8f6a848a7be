"""Choose the visible features from the training data alone."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from effop._base.call import run
from effop._base.data import Data, as_data
from effop._base.inputs import as_columns, as_indices, as_penalty
from effop._base.status import Status, checked, first_failure, require
from effop._base.tables import Header, Names
from effop._linalg.scaling import divide, epsilon, largest, strongest
from effop._systems.dense import Dense
from effop._systems.equations import index_status
from effop._tuning.spectra import centred_columns, compressed
from effop._tuning.subsets import SubsetProblem, local_search
from effop._xla.contract import inner
from effop._xla.loops import fori_loop
from effop._xla.platforms import require_memory
from effop._xla.programs import compiled
from effop._xla.sharding import shard_count

# By default, restarts go on until they have read about this many entries of X.
_RESTART_BUDGET = 3 * 10**7
_MAX_RESTARTS = 32
# Up to this many columns, one QR of tall data costs less than the search's passes over it.
_COMPRESSED_COLUMNS = 64


def as_rows(X: Any, y: Any, sample_weight: Any, intercept: bool) -> tuple[Data, Header]:
    """`as_data`, for searches, which need something to choose from."""
    data, header = as_data(X, y, sample_weight, intercept=intercept)
    refuse_empty(data)
    return data, header


def refuse_empty(data: Data) -> None:
    if 0 in data.X.shape or 0 in data.y.shape:
        raise ValueError(f"X and y must not be empty, but are {data.X.shape} and {data.y.shape}.")


def require_room_to_search(data: Data, k: int) -> None:
    """A search holds about three arrays the size of X, and three of k rows."""
    n, d = data.X.shape
    entries = 3 * (n + k) * d // shard_count(data.X, max(n, d))
    remedy = "Lower k, or keep fewer features: see screen."
    if n > 10 * d:
        remedy = "Give tune a list of moments, one for each fold."
    require_memory(entries, data.y.dtype, "A search on these rows", remedy)


def as_size(k: Any, d: int) -> int:
    """The size of a subset of `d` features."""
    try:
        size = operator.index(k)
    except TypeError:
        raise ValueError(f"k must be a concrete integer, not {k!r}.") from None
    if not 0 <= size <= d:
        raise ValueError(f"k must lie between 0 and the number of features, {d}, not {size}.")
    return size


def as_include_exclude(
    include: Any, exclude: Any, k: int | None, d: int, names: Names
) -> tuple[Any, Any]:
    """Indices to force in and to keep out, which leave room for a subset of any given size."""
    include = as_indices([] if include is None else include, d, "include", names)
    exclude = as_indices([] if exclude is None else exclude, d, "exclude", names)
    if k is not None and not len(include) <= k <= d - len(exclude):
        raise ValueError(
            f"No subset of k={k} of {d} features includes {len(include)} of them and excludes "
            f"{len(exclude)}."
        )
    return include, exclude


def constraint_status(include: Array, exclude: Array, d: int) -> Int[Array, ""]:
    """Whether the indices are distinct and in range."""
    return require(index_status(jnp.concatenate([include, exclude]), d) == 0, Status.BAD_CONSTRAINT)


def screen(
    X: Float[ArrayLike, "n d"],
    y: Float[ArrayLike, "n *t"],
    k: int,
    *,
    sample_weight: Float[ArrayLike, " n"] | None = None,
) -> Int[Array, " k"]:
    """Martin's rule: the `k` features most correlated with `y`, strongest first.

    It looks at one feature at a time, so it picks redundant ones; `select_visible` does not.

    Args:
        X: (n, d) features. Constant ones come last.
        y: (n,) or (n, t) targets. Squared correlations are summed over targets.
        k: how many features to return.
        sample_weight: (n,) weights of the rows.

    Returns:
        (k,) indices. Under a transformation, bad data gives -1 throughout.

    >>> import effop
    >>> X = [[1.0, 0.0, 4.0], [2.0, 1.0, 2.0], [3.0, 0.0, 3.0], [4.0, 1.0, 1.0]]
    >>> effop.screen(X, [1.0, 2.0, 3.0, 4.0], 2).tolist()
    [0, 2]
    """
    data, header = as_rows(X, y, sample_weight, True)
    k = as_size(k, data.X.shape[1])
    return run(lambda data: checked(_screen(data, k)), data, header=header)


@compiled("k")
def _screen(data: Data, k: int) -> tuple[Int[Array, " k"], Int[Array, ""]]:
    X, y, weights, _ = lax.stop_gradient(data)
    features, targets = (Dense.build(x, weights, True, y.dtype) for x in (X, as_columns(y)))
    status = first_failure(features.status(), targets.status())
    unit = targets.weigh(targets.dense() * divide(1, targets.norms)[None])
    correlations = features.apply_transposed(unit) * divide(1, features.norms)[:, None]
    strength = jnp.where(features.norms > 0, jnp.sum(correlations**2, axis=1), -1)
    return jnp.where(status == 0, strongest(strength, k), -1), status


def select_visible(
    X: Float[ArrayLike, "n d"],
    y: Float[ArrayLike, "n *t"],
    k: int,
    *,
    lam: ArrayLike = 0.0,
    include: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    sample_weight: Float[ArrayLike, " n"] | None = None,
    fit_intercept: bool = True,
    restarts: int | None = None,
) -> Int[Array, " k"]:
    """The `k` features of least penalised residual found, with the others dropped.

    Forward steps are followed by swaps, until no exchange of one feature helps. The result is
    reproducible, but it is not proved to be the best subset.

    Args:
        X: (n, d) features.
        y: (n,) or (n, t) targets. Their squared residuals are summed.
        k: how many features to return, those in `include` among them.
        lam: the ridge penalty, a scalar or (d,). At zero, the columns' units do not matter.
        include, exclude: indices, names or (d,) booleans: features to force in, and to keep out.
        sample_weight: (n,) weights of the rows.
        fit_intercept: whether the model has an unpenalised intercept.
        restarts: how many more searches start from partly random subsets. The default is 32 on
            small problems, falling to none on large ones.

    Returns:
        (k,) ascending indices. Under a transformation, a bad value gives -1 throughout.

    >>> import numpy as np, effop
    >>> X = np.random.default_rng(0).normal(size=(50, 8))
    >>> effop.select_visible(X, X[:, 2] - 2 * X[:, 5], 2).tolist()
    [2, 5]
    """
    data, header = as_rows(X, y, sample_weight, bool(fit_intercept))
    n, d = data.X.shape
    k = as_size(k, d)
    require_room_to_search(data, k)
    include, exclude = as_include_exclude(include, exclude, k, d, header.features)
    # Neighbouring values of k share a compilation.
    slots = min(-(-max(k, 1) // 8) * 8, d)
    if restarts is None:
        rows = d if _compresses(data) else n
        restarts = min(_RESTART_BUDGET // (rows * d * slots), _MAX_RESTARTS)
    elif restarts < 0:
        raise ValueError(f"restarts must be at least 0, not {restarts}.")
    lam = as_penalty(lam, "lam", d, data.y.dtype, header.features)
    size = max(restarts, _MAX_RESTARTS) + 1, slots
    draws = np.random.RandomState(0).randint(d, size=size, dtype=np.int32)

    def select(data: Data, lam: Array) -> Array:
        return checked(
            _select(data, lam, include, exclude, k, restarts, draws, slots, bool(fit_intercept))
        )

    return run(select, data, lam, header=header)[:k]


@compiled("slots", "fit_intercept")
def _select(
    data: Data,
    lam: Float[Array, "..."],
    include: Int[Array, " i"],
    exclude: Int[Array, " e"],
    k: Int[Array, ""],
    restarts: Int[Array, ""],
    draws: Int[Array, "attempts slots"],
    slots: int,
    fit_intercept: bool,
) -> tuple[Int[Array, " slots"], Int[Array, ""]]:
    data, lam = lax.stop_gradient((data, lam))
    d = data.X.shape[1]
    features, targets, status = centred_columns(data, fit_intercept)
    status = first_failure(
        status, require(lam >= 0, Status.BAD_PENALTY), constraint_status(include, exclude, d)
    )
    start = jnp.pad(include, (0, slots - len(include)), constant_values=d)

    X, y = features.unit, targets.values * divide(1, largest(targets.norms))
    if _compresses(data):
        X, y = compressed(X, y)
    problem = SubsetProblem(
        X,
        y,
        squares=(features.norms > 0).astype(X.dtype),
        correlations=inner(X, y),
        root=jnp.minimum(divide(jnp.sqrt(lam), features.norms), 1 / epsilon(X)),
        allowed=jnp.ones(d, bool).at[exclude].set(False),
        size=k.astype(jnp.int32),
        forced=jnp.int32(len(include)),
    )

    def attempt(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        # Restarts keep up to half of the free slots for random features.
        random_slots = jnp.where(number == 0, 0, 1 + number % ((k - len(include)) // 2 + 1))
        position = jnp.arange(slots) - len(include)
        drawn = (position >= 0) & (position < random_slots)
        found = local_search(problem, jnp.where(drawn, draws[number], start))
        members, least = best
        better = found.objective < least - 32 * epsilon(X)
        return jnp.where(better, found.members, members), jnp.where(better, found.objective, least)

    members, _ = fori_loop(0, restarts + 1, attempt, (start, jnp.full((), jnp.inf, X.dtype)))
    return jnp.where(status == 0, jnp.sort(members), -1), status


def _compresses(data: Data) -> bool:
    return data.X.shape[1] <= min(_COMPRESSED_COLUMNS, len(data.y) // 2)

"""Sufficient statistics of weighted rows: computed, merged, or taken from a publication."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from effop._base.call import run
from effop._base.data import Data
from effop._base.guard import guarded
from effop._base.inputs import as_columns, as_floats, as_table, as_targets
from effop._base.precision import available, cast, far_origin
from effop._base.result import Named
from effop._base.status import Status, checked_result, first_failure, require
from effop._base.tables import Header, Names, by_name, positions
from effop._linalg.rank import grain
from effop._linalg.scaling import divide, epsilon
from effop._matrix.hermitian import DenseMatrix, as_square
from effop._moments.normal import centred_gram
from effop._systems.base import System
from effop._systems.build import build_system
from effop._systems.centring import mean_noise
from effop._systems.gram import Gram
from effop._xla.contract import dot
from effop._xla.programs import compiled


class Moments(Named):
    """What a ridge regression needs to know of its rows, in O(d²) numbers. `a + b` merges two.

    Attributes:
        weight: the sum of the sample weights S.
        count: how many rows have a positive weight, as a float.
        x_mean: (d,) weighted column means.
        xx: (d, d), `XᵀSX` about the means.
        y_mean: () or (t,). This and the next two are `None` for unlabelled rows.
        xy: (d,) or (d, t), `XᵀSy` about the means.
        yy: () or (t,), each target's `yᵀSy` about its mean.
        x_tail, y_tail: what rounding took from the means, so that large means merge accurately.
        status: a `Status` code. Unless it is `OK`, the values are NaN.
        feature_names, target_names: the columns of data frames. Merges match them by name.

    >>> import effop
    >>> m = effop.moments([[0.0], [2.0]], [1.0, 5.0]) + effop.moments([[4.0]], [9.0])
    >>> float(m.count), round(float(m.x_mean[0]), 3), round(float(m.xx[0, 0]), 3)
    (3.0, 2.0, 8.0)
    """

    weight: Float[Array, ""]
    count: Float[Array, ""]
    x_mean: Float[Array, " d"]
    x_tail: Float[Array, " d"] = eqx.field(repr=False)
    xx: Float[Array, "d d"]
    status: Int[Array, ""]
    y_mean: Float[Array, "*t"] | None = None
    y_tail: Float[Array, "*t"] | None = eqx.field(repr=False, default=None)
    xy: Float[Array, "d *t"] | None = None
    yy: Float[Array, "*t"] | None = None
    _grain: Float[Array, ""] | None = None  # the relative rounding error of the rows

    @staticmethod
    def from_statistics(
        covariance: Any,
        cross_covariance: Any = None,
        *,
        count: Any,
        x_mean: Any = 0.0,
        y_mean: Any = 0.0,
        y_variance: Any = None,
        ddof: int = 1,
    ) -> "Moments":
        """Moments from summary statistics. Correlations serve for standardised columns.

        Args:
            covariance: (d, d) covariance of the features.
            cross_covariance: (d,) or (d, t) covariance of the features with the targets.
            count: the number of rows behind them.
            x_mean: a scalar or (d,). The means set the intercept.
            y_mean: a scalar or (t,).
            y_variance: a scalar or (t,). A solve does not need it; a loss does.
            ddof: the statistics were divided by `count - ddof`, as in `numpy.cov`.

        >>> import effop
        >>> m = effop.Moments.from_statistics([[1.0, 0.5], [0.5, 1.0]], [0.6, 0.3], count=200)
        >>> [round(abs(float(w)), 3) for w in effop.solve_moments(m, lam=0.0).coef]
        [0.6, 0.0]
        """
        covariance, names = as_square(covariance, "covariance")
        d, dtype = len(covariance), covariance.dtype

        def spread(value: Any, name: str, shape: tuple[int, ...], names: Names) -> Array:
            value = as_floats(by_name(value, names, name), name, dtype)
            if value.shape not in ((), shape):
                allowed = f" or have shape {shape}" if shape else ""
                raise ValueError(f"{name} must be a scalar{allowed}, not of shape {value.shape}.")
            return value + np.zeros(shape, dtype)

        targets, header = None, Header(names)
        if cross_covariance is not None:
            table = as_table(
                by_name(cross_covariance, names, "cross_covariance"), "cross_covariance"
            )
            xy, header = as_targets(table, d, dtype, "cross_covariance"), Header(names, table.names)
            each = xy.shape[1:], table.names
            yy = None if y_variance is None else spread(y_variance, "y_variance", *each)
            targets = spread(y_mean, "y_mean", *each), xy, yy
        count, x_mean = spread(count, "count", (), None), spread(x_mean, "x_mean", (d,), names)
        return _run(_from_statistics, count, ddof, x_mean, covariance, targets)._named(header)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if self._layout != other._layout:
            raise ValueError(
                f"Cannot merge moments of {self._layout} with moments of {other._layout}. To take "
                "the covariance from unlabelled rows, use with_covariance."
            )
        parts, header = aligned([self, other])
        return run(_merge, parts)._named(header)

    def __radd__(self, other: Any) -> "Moments":
        # The built-in sum starts from zero.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def merge_across(self, axis_name: Hashable) -> "Moments":
        """The merged moments of every shard along an axis of `shard_map`, or of `vmap`.

        >>> import effop, jax, jax.numpy as jnp
        >>> pool = lambda X: effop.moments(X).merge_across("sites")
        >>> m = jax.vmap(pool, axis_name="sites", out_axes=None)(jnp.arange(4.0).reshape(2, 2, 1))
        >>> float(m.count), round(float(m.xx[0, 0]), 3)
        (4.0, 5.0)
        """
        (m,), header = aligned([self])
        status = lax.pmax(m.status, axis_name)
        return _pooled(lambda term: lax.psum(term(m), axis_name), status, m)._named(header)

    def with_covariance(self, other: "Moments") -> "Moments":
        """These moments with the feature covariance of `other`, such as many unlabelled rows.

        `xx` is rescaled to this weight, so `lam` keeps its meaning. The rest stays as it is.

        >>> import effop
        >>> labelled = effop.moments([[-1.0], [1.0]], [0.0, 2.0])
        >>> labelled.with_covariance(effop.moments([[-2.0], [2.0], [-2.0], [2.0]])).xx.tolist()
        [[8.0]]
        """
        if not isinstance(other, Moments) or other.xx.shape != self.xx.shape:
            raise ValueError(f"with_covariance needs Moments of {self.xx.shape[-1]} features.")
        parts, header = aligned([self, other._without_targets()])
        return _run(_with_covariance, *parts)._named(header)

    @property
    def _precision(self) -> Array | float:
        return grain(self.xx.dtype) if self._grain is None else self._grain

    def _without_targets(self) -> "Moments":
        return dataclasses.replace(
            self, y_mean=None, y_tail=None, xy=None, yy=None, target_names=None
        )

    @property
    def _layout(self) -> str:
        if self.xx.ndim != 2:
            raise ValueError("These moments are a batch: merge them under jax.vmap.")
        labels = "no targets" if self.xy is None else f"targets of shape {self.xy.shape[1:]}"
        return f"{len(self.xx)} features and {labels}"


def gram_of(m: Moments) -> Gram:
    """`xx` as a system, which knows how finely the rows were stored."""
    return Gram(m.xx, mean_noise(m.x_mean, m.weight, m._precision))


def mean_gaps(m: Any, other: Any) -> tuple[Float[Array, " d"], Float[Array, "*t"]]:
    """The means of X and of y, about those of `other`, or about zero if that is `None`."""
    if other is None:
        return m.x_mean + m.x_tail, m.y_mean + m.y_tail
    dx = (m.x_mean - other.x_mean) + (m.x_tail - other.x_tail)
    return dx, (m.y_mean - other.y_mean) + (m.y_tail - other.y_tail)


def squared_errors(m: Any, w: Float[Array, "d t"]) -> tuple[Array, Array]:
    """Each target's sum of squared errors about their mean, and the rounding of its terms."""
    yy = m.yy.reshape(-1)
    total = yy + jnp.sum(w * (dot(m.xx, w) - 2 * as_columns(m.xy)), axis=0)
    return total, epsilon(w) * (yy + dot(jnp.diagonal(m.xx), w**2))


def with_far_means(header: Header, m: Moments) -> Header:
    """The header with the `far_origin` of the rows behind moments that are on the host."""
    if not isinstance(m.xx, np.ndarray) or not m.weight > 0:
        return header
    spread = np.sqrt(np.abs(np.diagonal(m.xx)) / m.weight)
    return header._replace(origin=far_origin(m.x_mean + np.outer([-1, 0, 1], spread)))


def about_zero(m: Any) -> Moments:
    """The moments that a model without an intercept sees."""
    x_total, yy = m.weight * m.x_mean, None if m.yy is None else m.yy + m.weight * m.y_mean**2
    xx, xy = m.xx + outer_product(x_total, m.x_mean), m.xy + outer_product(x_total, m.y_mean)
    zeros = {
        name: jnp.zeros_like(getattr(m, name)) for name in ("x_mean", "x_tail", "y_mean", "y_tail")
    }
    return dataclasses.replace(m, xx=xx, xy=xy, yy=yy, **zeros)  # type: ignore[arg-type]


def aligned(parts: Sequence[Moments]) -> tuple[list[Moments], Header]:
    """Unnamed moments in one order of columns, and in the float type of the least precise."""
    header = Header(
        next((m.feature_names for m in parts if m.feature_names), None),
        next((m.target_names for m in parts if m.target_names), None),
    )
    dtype = min((available(m.xx.dtype) for m in parts), key=lambda dtype: dtype.itemsize)
    return [_rounded(_reordered(m, header)._named(), dtype) for m in parts], header


def _reordered(m: Moments, header: Header) -> Moments:
    def take(m: Moments, wanted: Names, names: Names, **axes: tuple[int, ...]) -> Moments:
        if wanted is None or names is None or names == wanted:
            return m
        order = np.array(positions(wanted, names, "Some of the moments lack the columns"))
        fields: dict[str, Any] = {name: getattr(m, name) for name in axes}
        for name, x in fields.items():
            for axis in () if x is None else axes[name]:
                fields[name] = fields[name].take(order, axis)
        return dataclasses.replace(m, **fields)

    m = take(m, header.features, m.feature_names, x_mean=(0,), x_tail=(0,), xx=(0, 1), xy=(0,))
    return take(m, header.targets, m.target_names, y_mean=(0,), y_tail=(0,), xy=(1,), yy=(0,))


def _rounded(m: Moments, dtype: DTypeLike) -> Moments:
    """The tails keep what rounding takes from the means."""
    if m.xx.dtype == dtype:
        return m
    narrow = jax.tree.map(lambda x: cast(x, dtype) if eqx.is_inexact_array(x) else x, m)

    def tail(mean: Any, old: Any) -> Any:
        return (
            None if mean is None else cast(mean - cast(cast(mean, dtype), mean.dtype) + old, dtype)
        )

    return dataclasses.replace(
        narrow, x_tail=tail(m.x_mean, m.x_tail), y_tail=tail(m.y_mean, m.y_tail)
    )


def _run(compute: Callable[..., Moments], *inputs: Any) -> Moments:
    return run(lambda *inputs: checked_result(compute(*inputs)), *inputs)


def _guard(status: Array, build: Callable[..., Moments], *inputs: Any) -> Moments:
    return dataclasses.replace(guarded(status == 0, build, *inputs), status=status)


def _finite(*trees: Any) -> Int[Array, ""]:
    finite = [jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(trees)]
    return require(jnp.stack(finite), Status.NON_FINITE_DATA)


def _two_floats(centre: Array, tail: Array, origin: Array | None = None) -> tuple[Array, Array]:
    """The rounded sum, which carries the derivative, and what the rounding left."""
    if origin is not None:
        centre, left = _two_floats(origin.reshape(centre.shape), centre)
        tail += left
    mean = lax.optimization_barrier(centre + tail)  # XLA would cancel a constant centre
    return mean, lax.stop_gradient(tail - (mean - centre))


def outer_product(a: Float[Array, " d"], b: Float[Array, "*t"]) -> Float[Array, "d *t"]:
    """Each of `a` times `b`, with or without a target axis."""
    return a.reshape(a.shape + (1,) * b.ndim) * b[None]


@compiled("dtype")
def moments_of_rows(data: Data, dtype: DTypeLike) -> Moments:
    """The moments of checked rows. Unlabelled ones come with `y=None`."""
    X, y, weights, origin = data
    features = build_system(X, weights, None, True, dtype)
    targets = None if y is None else build_system(as_columns(y), weights, None, True, dtype)
    systems = [s for s in (features, targets) if s is not None]
    status = first_failure(*(s.status() for s in systems), _finite([s.norms**2 for s in systems]))

    def build(features: System, targets: System | None, weights: Array | None) -> Moments:
        weights_or_ones = features.ones if weights is None else weights
        weight, column = jnp.sum(weights_or_ones), weights_or_ones[:, None]

        xx = centred_gram(features, weights)
        # A column that varies must not pass for a constant one because its squares underflow.
        lost = (features.norms > 0) & (jnp.diagonal(xx) == 0)
        xx += jnp.diag(jnp.where(lost, jnp.finfo(dtype).tiny, 0))
        x_tail = features.tail + features.mean_offset(weights)
        x_mean = _two_floats(features.centre, x_tail, origin and origin.x)
        count = jnp.sum(weights_or_ones > 0).astype(dtype)
        # An origin is taken only from float64, and from every column that could pass for constant.
        precision = grain(X.dtype if origin is None else np.float64)
        m = Moments(weight, count, *x_mean, xx, status, _grain=jnp.asarray(precision, dtype))
        if targets is None:
            return m
        y_offset = targets.mean_offset(weights)
        centred = targets.dense() - y_offset[None]
        y_mean, y_tail = _two_floats(targets.centre, targets.tail + y_offset, origin and origin.y)
        shape = y.shape[1:]
        return dataclasses.replace(
            m,
            y_mean=y_mean.reshape(shape),
            y_tail=y_tail.reshape(shape),
            xy=features.apply_transposed(column * centred).reshape(features.d, *shape),
            yy=jnp.sum(column * centred * centred, axis=0).reshape(shape),
        )

    return _guard(status, build, features, targets, weights)


@compiled()
def _from_statistics(
    count: Array, ddof: int, x_mean: Array, covariance: Array, targets: Any
) -> Moments:
    y_variance = None if targets is None else targets[2]
    status = first_failure(
        require((count > jnp.asarray(ddof, count.dtype)) & jnp.isfinite(count), Status.BAD_COUNT),
        _finite(x_mean, targets),
        DenseMatrix(lax.stop_gradient(covariance)).checked()[1],
        require(jnp.diagonal(covariance) >= 0, Status.NOT_SEMIDEFINITE),
        require(True if y_variance is None else y_variance >= 0, Status.NOT_SEMIDEFINITE),
    )

    def build(count: Array, x_mean: Array, covariance: Array, targets: Any) -> Moments:
        scale = count - jnp.asarray(ddof, count.dtype)
        xx = scale * (covariance + covariance.T) / 2
        precision = jnp.asarray(grain(xx.dtype), xx.dtype)
        m = Moments(count, count, x_mean, jnp.zeros_like(x_mean), xx, status, _grain=precision)
        if targets is None:
            return m
        y_mean, xy, yy = targets
        yy = None if yy is None else scale * yy
        return dataclasses.replace(
            m, y_mean=y_mean, y_tail=jnp.zeros_like(y_mean), xy=scale * xy, yy=yy
        )

    return _guard(status, build, count, x_mean, covariance, targets)


@compiled()
def _with_covariance(m: Moments, other: Moments) -> Moments:
    status = first_failure(m.status, other.status, require(other.weight > 0, Status.BAD_COUNT))

    def build(m: Moments, other: Moments) -> Moments:
        return dataclasses.replace(m, xx=other.xx * (m.weight / other.weight))

    return _guard(status, build, m, other)


@compiled()
def _merge(parts: Sequence[Moments]) -> Moments:
    def merge(parts: Sequence[Moments]) -> Moments:
        return _pooled(lambda term: reduce(operator.add, map(term, parts)), status, parts[0])

    if any(part.yy is None for part in parts):
        parts = [dataclasses.replace(part, yy=None) for part in parts]
    status = first_failure(*(part.status for part in parts))
    return _guard(status, merge, parts)


def _pooled(total: Callable[[Callable], Array], status: Array, like: Moments) -> Moments:
    """Chan's update, for any number of parts. `total(term)` sums `term(part)` over them."""
    weight = total(lambda m: m.weight)

    def pool_mean(read: Callable[[Moments], Any]) -> tuple[Array, Array, Callable]:
        def gap(m: Moments, centre: Array) -> Array:
            mean, tail = read(m)
            return (mean - centre) + tail

        def mean_gap(centre: Array) -> Array:
            return total(lambda m: divide(m.weight, weight) * gap(m, centre))

        # After the second pass a constant column equals the centre exactly.
        rough = total(lambda m: divide(m.weight, weight) * read(m)[0])
        centre = lax.stop_gradient(rough + mean_gap(rough))
        tail = mean_gap(centre)
        return *_two_floats(centre, tail), lambda m: gap(m, centre) - tail

    x_mean, x_tail, dx = pool_mean(lambda m: (m.x_mean, m.x_tail))
    xx = total(lambda m: m.xx + outer_product(m.weight * dx(m), dx(m)))
    precision = lax.stop_gradient(total(lambda m: divide(m.weight, weight) * m._precision))
    pooled = Moments(weight, total(lambda m: m.count), x_mean, x_tail, xx, status, _grain=precision)
    if like.xy is None:
        return pooled
    y_mean, y_tail, dy = pool_mean(lambda m: (m.y_mean, m.y_tail))
    xy = total(lambda m: m.xy + outer_product(m.weight * dx(m), dy(m)))
    yy = None if like.yy is None else total(lambda m: m.yy + m.weight * dy(m) * dy(m))
    return dataclasses.replace(pooled, y_mean=y_mean, y_tail=y_tail, xy=xy, yy=yy)

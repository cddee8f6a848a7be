"""The elimination of the hidden block, as a reusable object."""

import dataclasses
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from effop._base.call import run
from effop._base.data import owned, with_targets
from effop._base.guard import guarded
from effop._base.inputs import as_columns, as_features, as_penalty, as_table, check_targets
from effop._base.ladder import Ladder
from effop._base.precision import FLOAT64, available, is_transformed, split_origin
from effop._base.result import Named, names_at, replaced
from effop._base.status import (
    Status,
    checked,
    checked_result,
    first_failure,
    raise_if_failed,
    require,
)
from effop._base.tables import Header, Names, RowIndex, check_row_indexes
from effop._blocks.block import entries
from effop._eliminate.hidden import (
    Features,
    Targets,
    insert_data,
    regress_features,
    regress_targets,
)
from effop._eliminate.reduced import rounding_shift, solve_reduced, whole_null_space
from effop._fit.absorbed import Absorbed
from effop._fit.penalties import Penalties
from effop._fit.solution import Solution, has_settled, shaped_like, with_origin
from effop._fit.task import Task
from effop._linalg.rank import project_out
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import ACCEPTED_CHANGE, Method
from effop._solvers.choose import check_method
from effop._systems.build import multiply
from effop._xla.contract import dot
from effop._xla.programs import compiled
from effop._xla.sharding import on_device


class EffectiveOperator(Named):
    """The visible block of a regression, with the hidden block folded in. See `eliminate`.

    Attributes:
        status: a `Status` code. Unless it is `OK`, every result is NaN.
        feature_names, target_names: the columns of X and y, if they were data frames.

    >>> import effop
    >>> X = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]
    >>> eff = effop.eliminate(X, [2.0, 1.0, 3.0, 0.0], [0], lam_hidden=1.0)
    >>> [round(float(eff.solve(lam).coef[0]), 3) for lam in (0.0, 1.0)]
    [2.0, 1.0]
    """

    status: Int[Array, ""]
    _features: Features
    _targets: Targets
    _task: Task
    _method: Method | None = eqx.field(static=True)
    _absorbed: Absorbed | None = None
    _row_index: RowIndex | None = eqx.field(static=True, default=None)
    _labels: tuple = eqx.field(static=True, default=())  # of the blocks

    @property
    def rhs(self) -> Float[Array, "p *t"]:
        """(p,) or (p, t): the right-hand side that goes with `operator`."""
        return self._targets.rhs

    @property
    def visible(self) -> Int[Array, " p"]:
        """The visible indices, which order every p-sized result."""
        return self._features.visible

    @property
    def visible_names(self) -> Names:
        """Their names, if X was a data frame."""
        return names_at(self.feature_names, self.visible)

    @property
    def rank(self) -> Int[Array, ""]:
        """The numerical rank of `operator(0.0)`: how many visible effects are identified."""
        return self._features.rows.rank

    def operator(self, lam: Any = 0.0) -> Float[Array, "p p"]:
        """A_eff with the visible penalty `lam`, a scalar or (d,)."""
        return run(
            lambda *x: checked(_operator(*x)),
            self.status,
            self._features.matrix,
            self.visible,
            self._as_lam(lam),
        )

    def solve(self, lam: Any = 1.0) -> Solution:
        """The whole model for the visible penalty `lam`, with no pass over X."""

        def solve(eff: EffectiveOperator, lam: Array, ladder: Ladder) -> Solution:
            return checked_result(solve_operator(self._in_type_of(eff), lam, ladder))

        lam, settled = self._as_lam(lam), partial(has_settled, self._method)
        solution = run(solve, self._bare, lam, Ladder.for_call(lam), accurate=settled)
        return solution._named(self._header._replace(blocks=self._labels))

    def residualize(self, X: Any, absorb: Any = None) -> Float[Array, "m p"]:
        """`(X − x̄) Ω`: the visible columns of X, (m, d), less what the hidden ones predict.

        The blocks predict them too, from `absorb`, which is as in `Solution.predict`.
        """
        if self._absorbed is not None:
            model = run(_wave_model, self._bare)
            return model._named(Header(self.feature_names, blocks=self._labels)).predict(X, absorb)
        entries(absorb, 0)
        (X, one_row), mean = as_features(X, self.feature_names, self._d), self._features.mean
        X, taken = split_origin(X, available(FLOAT64)) if is_transformed() else (X, None)
        origin = self._task.data.origin
        offset = None if origin is None else origin.x
        if taken is not None:
            offset = (0 if offset is None else offset) - taken.astype(mean.dtype)
        reduced = run(_residualize, self.status, self._features.wave, mean, offset, X)
        return reduced[0] if one_row else reduced

    def with_targets(self, y: Any) -> "EffectiveOperator":
        """The same elimination for other targets, (n,) or (n, t), with no new factorisation."""
        (y, names, row_index), task = as_table(y, "y"), self._task
        check_targets(y, "y", len(task.data.y))
        check_row_indexes(X=self._row_index, y=row_index)
        task = dataclasses.replace(task, data=with_targets(task.data, owned(y), task.intercept))
        header = Header(self.feature_names, names, self._row_index, blocks=self._labels)

        def retarget(eff: EffectiveOperator) -> EffectiveOperator:
            if self._was_widened(eff):
                return eliminate_task(eff._task, eff._method)
            rounded = eff._task.data.y.dtype != self.rhs.dtype
            absorbed = eff._absorbed and _restacked(eff._absorbed, eff._task)
            return _with_targets(eff._features, eff._task, absorbed, eff._method, rounded)

        return _named(
            run(retarget, dataclasses.replace(self._bare, _task=task), header=header), header
        )

    @property
    def _d(self) -> int:
        return len(self._features.mean)

    @property
    def _plain(self) -> Task:
        """The regression that was eliminated."""
        return self._task if self._absorbed is None else self._absorbed.task

    @property
    def _bare(self) -> "EffectiveOperator":
        return _named(self, Header())

    def _as_lam(self, lam: Any) -> Array:
        return as_penalty(lam, "lam", self._d, available(self.rhs.dtype), self.feature_names)

    def _was_widened(self, copy: "EffectiveOperator") -> bool:
        """Whether `run` has turned to float64, which needs a new elimination."""
        return copy.rhs.dtype != self.rhs.dtype

    def _in_type_of(self, copy: "EffectiveOperator") -> "EffectiveOperator":
        return eliminate_task(copy._task, copy._method) if self._was_widened(copy) else copy

    def _shown(self) -> list[str]:
        return [*super()._shown(), "visible", "visible_names", "rhs", "rank"]


def eliminate(
    X: Any,
    y: Any,
    visible: Any,
    *,
    lam_hidden: Any,
    mode: str = "exact",
    method: Method | None = None,
    sample_weight: Any = None,
    tikhonov: Any = None,
    fit_intercept: bool = True,
    mask: None = None,
    absorb: Any = None,
) -> EffectiveOperator:
    """Fold the hidden features into a p×p operator, once, for any visible penalty or targets.

    The arguments are those of `solve_effective`, which gives the same model as `.solve(lam)`.
    A `mask` is refused, since it leaves no block of fixed size.

    >>> import effop
    >>> X = [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]
    >>> eff = effop.eliminate(X, [2.0, 1.0, 3.0, 0.0], [0], lam_hidden=1.0)
    >>> eff.operator().shape, [round(float(w), 3) for w in eff.solve(0.0).coef]
    ((1, 1), [2.0, 0.5])
    """
    if mask is not None:
        raise ValueError("eliminate needs visible indices: a mask leaves no block of fixed size.")
    if visible is None or lam_hidden is None:
        raise ValueError("eliminate needs both visible and lam_hidden, and one of them is None.")
    check_method(method)
    task, header = Task.parse(
        X,
        y,
        visible,
        None,
        1.0,  # the visible penalty comes later
        lam_hidden,
        mode,
        sample_weight,
        tikhonov,
        fit_intercept,
        sparse=True,
        kept=True,
        absorb=absorb,
    )
    return _named(run(partial(eliminate_task, method=method), owned(task), header=header), header)


def eliminate_task(task: Task, method: Method | None) -> EffectiveOperator:
    """`eliminate` on checked arguments, in their own float type."""
    task = dataclasses.replace(task, data=task.data._replace(X=on_device(task.data.X)))
    absorbed = absorb_task(task) if task.absorb else None
    features = regress_features(task if absorbed is None else absorbed.task, method)
    kept = task.penalties._replace(ladder=Ladder.SAFE)
    return _with_targets(
        features, dataclasses.replace(task, penalties=kept), absorbed, method, False
    )


_stacked, _restacked = compiled()(Absorbed.of), compiled()(Absorbed.with_targets)


def absorb_task(task: Task) -> Absorbed:
    """`Absorbed.of` from the host, where SciPy may factor the categories."""
    return checked_result(_stacked(task.with_host_root()))


def features_of(eff: EffectiveOperator) -> Features:
    """The parts of an elimination, for the layers above. They are no part of the public API."""
    return insert_data(eff._features, eff._plain.data.X)


def _with_targets(
    features: Features, task: Task, absorbed: Absorbed | None, method: Method | None, rounded: bool
) -> EffectiveOperator:
    if absorbed is not None:
        plain = dataclasses.replace(absorbed.task, penalties=task.penalties)
        absorbed = checked_result(dataclasses.replace(absorbed, task=plain))
    targets, status = regress_targets(features, task if absorbed is None else plain, rounded)
    status = status if absorbed is None else first_failure(absorbed.status, status)
    raise_if_failed(status, targets.rhs)
    return EffectiveOperator(status, features, targets, task, method, absorbed)


def _named(eff: EffectiveOperator, header: Header) -> EffectiveOperator:
    return replaced(eff._named(header), _row_index=header.rows, _labels=header.blocks)


@compiled()
def _wave_model(eff: EffectiveOperator) -> Solution:
    """The model with the weights Ω for targets of zero. It predicts the reduced columns."""
    assert eff._absorbed is not None
    wave, plain, origin = eff._features.wave, eff._absorbed.task, eff._absorbed.origin
    zeros = jnp.zeros((len(plain.data.y), wave.shape[1]), wave.dtype)
    absorbed = dataclasses.replace(
        eff._absorbed,
        task=dataclasses.replace(plain, data=plain.data._replace(y=zeros)),
        y_mean=zeros[0],
        origin=origin and origin._replace(y=zeros[0]),
    )
    report = eff._features.report
    return absorbed.completed(
        Solution._of(eff._features.hidden, wave, zeros[0], eff.status, report)
    )


@compiled()
def _operator(status: Array, matrix: Array, visible: Array, lam: Array) -> tuple[Array, Array]:
    status = first_failure(status, require(lam >= 0, Status.BAD_PENALTY))

    def add_penalty(matrix: Array, lam: Array) -> Array:
        return matrix + jnp.diag(on_visible(lam, visible))

    return guarded(status == 0, add_penalty, matrix, lam), status


def on_visible(lam: Float[Array, "*d"], visible: Int[Array, " p"]) -> Float[Array, " p"]:
    """The penalty of each visible feature."""
    return lam[visible] if lam.ndim else jnp.broadcast_to(lam, visible.shape)


@compiled()
def solve_operator(eff: EffectiveOperator, lam: Array, ladder: Ladder) -> Solution:
    """`eff.solve(lam)` on checked arguments."""
    features, targets, rhs = eff._features, eff._targets, as_columns(eff.rhs)
    whole = eff._task.decoupled or features.solver.method.truncated
    added = rhs if whole else rhs - lax.stop_gradient(rhs)
    penalties = Penalties(on_visible(lam, eff.visible), ladder=ladder)
    small, solver = solve_reduced(features.rows, targets.reduced, features.matrix, added, penalties)
    parts = small.coef, features.wave, targets.coef, features.mean, targets.mean
    frozen = lax.stop_gradient(parts)
    null = whole_null_space(solver, frozen[1], features.hidden.system.norms)

    def substitute(coef: Array, wave: Array, hidden: Array, mean: Array, y_mean: Array) -> Any:
        coef = project_out(null, hidden + dot(wave, coef))
        return coef, y_mean - dot(mean, coef)

    shift = rounding_shift(
        *lax.stop_gradient((features.rows, targets.reduced)), solver, *frozen[:2]
    )
    size = column_norms(substitute(*frozen)[0])
    noise = epsilon(size) * targets.reduced.errors * largest(divide(1, features.rows.norms))
    status = first_failure(
        eff.status,
        require(lam >= 0, Status.BAD_PENALTY),
        small.status,
        require(features.rows.resolves(penalties.lam), Status.ILL_CONDITIONED),
        require(shift <= ACCEPTED_CHANGE * size + 10 * noise, Status.ILL_CONDITIONED),
    )
    coef, intercept = guarded(status == 0, substitute, *parts)
    solution = dataclasses.replace(
        small,
        coef=coef,
        intercept=intercept,
        status=status,
        solver_residual=jnp.maximum(small.solver_residual, features.report.residual),
        iterations=features.report.iterations,
        visible=eff.visible,
        hidden_rhs_ratio=targets.hidden_rhs_ratio,
        hidden_dropped=jnp.all(features.hidden.penalty.alpha == 0),
    )
    solution = shaped_like(solution, eff.rhs.ndim)
    if eff._absorbed is not None:
        return eff._absorbed.completed(solution)
    return with_origin(solution, eff._task.data.origin)


@compiled(rows_of="X")
def _residualize(status: Array, wave: Array, mean: Array, offset: Array | None, X: Any) -> Array:
    """The columns' means are `offset + mean`, which one float would round."""

    def reduce(wave: Array, mean: Array, X: Any) -> Array:
        if offset is None:
            return multiply(X, wave, mean)
        product = multiply(X, wave, offset)
        return product - dot(mean, wave)[None].astype(product.dtype)

    return guarded(status == 0, reduce, wave, mean, X)

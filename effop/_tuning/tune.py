"""`tune`: check the request and the data, and hand them to a `Tuner`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from effop._base.call import progress_bar, run
from effop._base.inputs import as_indices, check_option
from effop._base.ladder import Ladder
from effop._base.precision import is_transformed
from effop._base.status import raise_if_failed
from effop._base.tables import Header
from effop._blocks.block import filled_in, listed
from effop._fit.losses import Loss, Squared, as_loss
from effop._fit.task import Task
from effop._systems.equations import index_status
from effop._tuning.mask_search import Request
from effop._tuning.results import Tuned
from effop._tuning.select import (
    as_include_exclude,
    as_size,
    constraint_status,
    refuse_empty,
    require_room_to_search,
)
from effop._tuning.sources import (
    MomentSource,
    RowSource,
    Source,
    as_parts,
    as_validation,
)
from effop._tuning.tuner import Groups, Tuner
from effop._validation.folds import as_folds
from effop._validation.kfold import splitter_targets
from effop._validation.scoring import holds_moments
from effop._xla.sharding import gathered


def tune(
    X: Any,
    y: Any = None,
    k: int | str | None = None,
    *,
    visible: Any = None,
    feature_groups: Any = None,
    drop_hidden: bool = False,
    per_target: bool = False,
    standardize: bool = True,
    folds: Any = None,
    validation: Any = None,
    include: Any = None,
    exclude: Any = None,
    loss: str | Loss = "squared",
    sample_weight: Any = None,
    fit_intercept: bool = True,
    absorb: Any = None,
    offset: Any = None,
    seed: int = 0,
    max_steps: int = 64,
    progress: bool = False,
) -> Tuned:
    """Choose the penalties, and with `k` the visible features, for the least held-out loss.

    With none of `k`, `visible` and `feature_groups`, it tunes one penalty for all features. It is
    reproducible, runs its own compiled programs, and cannot be traced or differentiated.

    Args:
        X: (n, d) features; or, in place of X and y, a list with the `Moments` of each fold.
        y: (n,) or (n, t) targets.
        k: choose this many visible features, along with `lam` and `lam_hidden`. `"auto"` averages
            over partitions of any size instead, which predicts best, and reports `inclusion`.
        visible: (p,) indices or names, or (d,) booleans: tune the two penalties of this partition.
        feature_groups: (d,) labels: tune one penalty for each group.
        drop_hidden: fix `lam_hidden` at inf, so that `solution.compact()` needs only the visible
            features.
        per_target: give each target its own penalties. It cannot be combined with `k`.
        standardize: scale each penalty by its column's variance, so that units do not matter.
        folds: a count, (n,) fold ids or a splitter, as in `kfold_loss`. The default is 5, which an
            integer `k` repeats on small data unless the hidden features are dropped.
        validation: `(X_val, y_val)`, then any weights and any offset; or their `Moments`. It takes
            the place of folds, and the model is fitted on X alone.
        include, exclude: with `k`, features that must be visible, and features that must not be.
        loss, offset: as in `solve_effective`.
        sample_weight: (n,) weights. Rows of weight zero are ignored, whatever they hold.
        fit_intercept: whether the model has an unpenalised intercept.
        absorb: hidden blocks, as in `solve_effective`. Each `None` in them is estimated by the
            evidence. They need the squared loss and folds, and no `per_target`.
        seed: that of the draws of partitions, with `k`.
        max_steps: the most steps of the descent on several penalties; with `per_target`, how many
            ways of dividing the prior among the groups are tried.
        progress: whether to show a progress bar. It needs `tqdm`.

    Returns:
        A `Tuned`, with `solution`, `visible`, `lam`, `lam_hidden`, `at_bound` and `history`.

    >>> import numpy as np, effop
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(40, 8))
    >>> y = 3 * X[:, 2] - 2 * X[:, 5] + rng.normal(size=40)
    >>> tuned = effop.tune(X, y, 2)
    >>> tuned.visible.tolist(), bool(tuned.lam[2] < tuned.lam_hidden[0])
    ([2, 5], True)
    """
    if is_transformed():
        raise ValueError(
            "tune cannot be traced. Under jit, vmap or grad, use kfold_loss or evidence_loss."
        )
    loss = as_loss(loss)
    _check_request(k, visible, feature_groups, drop_hidden, per_target, include, exclude, loss)
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
    plain = holds_moments(X) or validation is not None or per_target
    if listed(absorb) and (plain or not isinstance(loss, Squared)):
        raise ValueError(
            "absorb needs rows, folds in place of validation, the squared loss and no per_target."
        )
    auto = isinstance(k, str)
    as_source, inputs, header = _read(
        X,
        y,
        0 if auto else k,
        sample_weight,
        folds,
        validation,
        loss,
        bool(fit_intercept),
        absorb,
        offset,
    )
    track = functools.partial(progress_bar, desc="tune") if progress else None
    names = header.features

    def with_estimates(*inputs: Any) -> tuple[Tuned, tuple]:
        source = as_source(*inputs)
        return search(source), source.estimates if isinstance(source, RowSource) else ()

    def search(source: Source) -> Tuned:
        tuner = functools.partial(Tuner, source, loss, standardize, max_steps, track)
        d, chosen = len(source.summary.x_spread), visible
        if k is not None:
            size = None if auto else as_size(k, d)
            constraints = as_include_exclude(include, exclude, size, d, names)
            raise_if_failed(constraint_status(*constraints, d))
            if size not in (0, d):
                request = Request(size, *constraints, drop_hidden, seed, folds=0)
                return tuner(Groups.single(d)).tune_partition(request)
            chosen = np.arange(size or 0)
        if chosen is None:
            labelled = feature_groups is not None
            groups = Groups.of_labels(feature_groups, d, names) if labelled else Groups.single(d)
            return tuner(groups).tune_groups(None, per_target)
        chosen = as_indices(chosen, d, names=names)
        raise_if_failed(index_status(chosen, d))
        if drop_hidden and not len(chosen):
            raise ValueError("With no visible feature, drop_hidden leaves nothing to tune.")
        return tuner(Groups.of_partition(chosen, d, drop_hidden)).tune_groups(chosen, per_target)

    tuned, estimates = run(with_estimates, *gathered(inputs), header=header)
    solution = tuned.solution._named(header)
    return dataclasses.replace(tuned, solution=solution, absorb=filled_in(absorb, estimates))


def _check_request(
    k: Any,
    visible: Any,
    groups: Any,
    drop_hidden: bool,
    per_target: bool,
    include: Any,
    exclude: Any,
    loss: Loss,
) -> None:
    if sum(x is not None for x in (k, visible, groups)) > 1:
        raise ValueError("Give at most one of k, visible and feature_groups.")
    if isinstance(k, str):
        check_option(k, "k, unless it is an integer,", ("auto",))
        if drop_hidden or not isinstance(loss, Squared):
            raise ValueError(
                "k='auto' needs the squared loss, and no drop_hidden. Give an integer."
            )
    if drop_hidden and k is None and visible is None:
        raise ValueError("drop_hidden needs k or visible, to say which features stay.")
    if k is None and (include is not None or exclude is not None):
        raise ValueError("include and exclude constrain the choice of k features, so they need k.")
    if per_target and k is not None:
        raise ValueError(
            "All targets share the k features. Choose them first, then tune with visible= and "
            "per_target=True."
        )
    if per_target and not isinstance(loss, Squared):
        raise ValueError("per_target needs the squared loss. Tune each target on its own.")


def _read(
    X: Any,
    y: Any,
    k: Any,
    sample_weight: Any,
    folds: Any,
    validation: Any,
    loss: Loss,
    intercept: bool,
    absorb: Any,
    offset: Any,
) -> tuple[Callable[..., Source], tuple, Header]:
    """How to build the source, from which training and validation data, and their names."""
    if folds is not None and validation is not None:
        raise ValueError("Give either folds or validation, not both.")
    if holds_moments(X):
        if not (y is None and sample_weight is None and folds is None):
            raise ValueError(
                "Moments already hold the targets, weights and folds: leave out y, sample_weight "
                "and folds, and give k by name."
            )
        if not isinstance(loss, Squared) or offset is not None:
            raise ValueError("Moments allow only the squared loss, and no offset. Give the rows.")
        parts, validation, header = as_parts(X, validation)
        return functools.partial(MomentSource, intercept=intercept), (parts, validation), header
    if y is None:
        raise ValueError("tune needs the targets y, unless X is a list of per-fold Moments.")
    task, header = Task.parse(
        X,
        y,
        visible=[],
        lam=1.0,
        lam_hidden=1.0,
        sample_weight=sample_weight,
        fit_intercept=intercept,
        loss=loss,
        absorb=listed(absorb),
        estimates=True,
        offset=offset,
    )
    task = dataclasses.replace(task, penalties=task.penalties._replace(ladder=Ladder.SAFE))
    n, d = task.data.X.shape
    refuse_empty(task.data)
    require_room_to_search(task.data, 0 if k is None else as_size(k, d))
    if validation is not None:
        validation = as_validation(validation, task, header, offset is not None)
    folds = None if folds is None else as_folds(folds, n, header.rows, splitter_targets(task))
    return functools.partial(RowSource, folds=folds), (task, validation), header

"""`soft_top_k`, `screen` and `select_visible`, against enumeration and NumPy refits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit

import effop
from tests.helpers import (
    TALL,
    WIDE,
    assert_close,
    count_compilations,
    finite_difference,
    largest_intermediate,
    load_published,
    load_real,
    regression_problem,
)

LOGITS = np.array([0.3, -1.2, 2.0, 0.3, 0.9, -0.4])


def reference_mask(logits, k, temperature):
    threshold = brentq(lambda t: expit((logits - t) / temperature).sum() - k, -99, 99, xtol=1e-15)
    return expit((logits - threshold) / temperature)


def penalised_residual(X, y, subset, lam=0.0, intercept=True):
    X, y = np.asarray(X, np.float64), np.asarray(y, np.float64).reshape(len(y), -1)
    subset = list(np.asarray(subset))
    if intercept:
        X, y = X - X.mean(axis=0), y - y.mean(axis=0)
    roots = np.sqrt(np.broadcast_to(lam, X.shape[1]))[subset]
    rows = np.vstack([X[:, subset], np.diag(roots)])
    targets = np.vstack([y, np.zeros((len(subset), y.shape[1]))])
    return np.sum((targets - rows @ np.linalg.lstsq(rows, targets, rcond=None)[0]) ** 2)


def best_subset(X, y, k, keep=lambda subset: True, **options):
    subsets = filter(keep, itertools.combinations(range(X.shape[1]), k))
    return list(min(subsets, key=lambda subset: penalised_residual(X, y, subset, **options)))


def best_after_one_swap(X, y, subset, lam=0.0):
    return min(
        penalised_residual(X, y, [*np.delete(subset, i), j], lam)
        for i in range(len(subset))
        for j in np.setdiff1d(np.arange(X.shape[1]), subset)
    )


@pytest.mark.parametrize(("k", "temperature"), [(1, 1.0), (2.5, 0.3), (5, 4.0)])
def test_soft_top_k_matches_a_root_finder(dtype, k, temperature):
    mask = effop.soft_top_k(LOGITS.astype(dtype), k, temperature)
    assert mask.dtype == dtype
    assert_close(mask, reference_mask(LOGITS, k, temperature))


@pytest.mark.parametrize(
    ("logits", "k", "temperature", "expected"),
    [
        (LOGITS, 0, 1.0, [0, 0, 0, 0, 0, 0]),
        (LOGITS, 6, 1.0, [1, 1, 1, 1, 1, 1]),
        (LOGITS, 3, 1e-20, [0.5, 0, 1, 0.5, 1, 0]),
        (1e30 * LOGITS, 2, 1.0, [0, 0, 1, 0, 1, 0]),
        ([np.inf, -np.inf, 0, 0, 0, 0], 2, 1.0, [1, 0, 0.25, 0.25, 0.25, 0.25]),
    ],
)
def test_soft_top_k_at_its_limits(logits, k, temperature, expected):
    logits = jnp.asarray(logits, jnp.float32)
    np.testing.assert_allclose(effop.soft_top_k(logits, k, temperature), expected, atol=1e-6)
    gradient = jax.grad(lambda x: effop.soft_top_k(x, k, temperature) @ LOGITS)(logits)
    assert np.isfinite(gradient).all()


@pytest.mark.usefixtures("x64")
def test_soft_top_k_has_two_right_derivatives(rng):
    point, direction = np.append(LOGITS, [2.0, 0.7]), rng.normal(size=8)

    def loss(x, mask=effop.soft_top_k):
        return mask(x[:6], x[6], x[7]) ** 2 @ np.arange(6.0)

    gradient = jax.jit(jax.grad(loss))
    slope = finite_difference(lambda x: loss(x, reference_mask), point, direction)
    assert_close(gradient(point) @ direction, slope, 1e-8)
    curvature = jax.jit(jax.hessian(loss))(point) @ direction
    assert_close(curvature, finite_difference(gradient, point, direction), 1e-8)


@pytest.mark.parametrize(
    ("logits", "k", "temperature"), [(LOGITS, 7, 1.0), (LOGITS, 2, 0.0), (LOGITS * np.nan, 2, 1.0)]
)
def test_soft_top_k_refuses_bad_values(logits, k, temperature):
    with pytest.raises(effop.EffopError, match="soft_top_k needs"):
        effop.soft_top_k(logits, k, temperature)
    assert np.isnan(jax.jit(effop.soft_top_k)(logits, k, temperature)).all()


def test_screen_ranks_by_correlation_with_constants_last():
    X, y = regression_problem(TALL)
    order = np.argsort(-np.abs(np.corrcoef(X.T, y)[-1, :-1]))
    X[:, order[0]] = 0.1
    ranked = effop.screen(X * np.logspace(-25, 25, 8), y, 8)
    assert ranked.tolist() == [*order[1:], order[0]]


def test_weights_act_as_repeated_rows_and_zero_hides_nan(rng):
    X, y = regression_problem(TALL, targets=2)
    counts = rng.integers(0, 4, len(X))
    repeated = X.repeat(counts, axis=0), y.repeat(counts, axis=0)
    X[counts == 0] = np.nan
    strength = np.sum(np.corrcoef(*(a.T for a in repeated))[-2:, :-2] ** 2, axis=0)
    assert effop.screen(X, y, 8, sample_weight=counts).tolist() == np.argsort(-strength).tolist()
    found = effop.select_visible(X, y, 3, lam=20.0, sample_weight=counts)
    assert found.tolist() == best_subset(*repeated, 3, lam=20.0)


@pytest.mark.parametrize("lam", [0.0, 30.0])
def test_select_visible_equals_enumeration_for_every_k_on_one_compilation(lam):
    X, y = regression_problem(TALL, seed=1)
    with count_compilations() as compiled:
        for k in range(1, 9):
            assert effop.select_visible(X, y, k, lam=lam).tolist() == best_subset(X, y, k, lam=lam)
    assert sum("_select" in name for name in compiled) <= 1
    assert effop.select_visible(X, y, 0).shape == (0,)


def test_select_visible_without_an_intercept_and_with_a_penalty_per_feature():
    X, y = regression_problem(TALL, seed=2)
    lam = np.logspace(-1, 3, 8)
    found = effop.select_visible(X, y, 3, lam=lam, fit_intercept=False)
    assert found.tolist() == best_subset(X, y, 3, lam=lam, intercept=False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lam", [0.0, 2.0])
def test_no_swap_improves_a_wide_result(seed, lam):
    X, y = regression_problem(WIDE, seed=seed)
    found = np.asarray(effop.select_visible(X, y, 4, lam=lam, restarts=0))
    assert penalised_residual(X, y, found, lam) <= 1.0001 * best_after_one_swap(X, y, found, lam)


def test_include_and_exclude_constrain_the_optimum():
    X, y = regression_problem(TALL, seed=3)
    free = best_subset(X, y, 3)
    outsider = min(set(range(8)) - set(free))
    found = effop.select_visible(X, y, 3, include=[outsider], exclude=np.arange(8) == free[0])
    assert found.tolist() == best_subset(X, y, 3, lambda s: outsider in s and free[0] not in s)


def test_constant_and_duplicate_columns_are_harmless():
    X, y = regression_problem(TALL, seed=4)
    clean = X[:, 3:]
    dirty = np.column_stack([np.full(len(X), 0.1), clean, -3 * clean[:, :2]])
    for k in range(1, 9):
        found = effop.select_visible(dirty, y, k)
        assert len(set(found.tolist())) == k
        expected = penalised_residual(clean, y, best_subset(clean, y, min(k, 5)))
        assert_close(penalised_residual(dirty, y, found), expected, 1e-5)


def test_more_features_than_rows_fit_exactly():
    X, y = regression_problem(WIDE)
    found = effop.select_visible(X, y, 15)
    assert len(set(found.tolist())) == 15
    assert penalised_residual(X, y, found) < 1e-10 * np.var(y)


def test_a_tiny_effect_is_found_beside_a_large_one(rng):
    X = rng.normal(size=TALL)
    assert effop.select_visible(X, X[:, [1, 4, 6]] @ [1.0, 1e-2, 2e-4], 3).tolist() == [1, 4, 6]


def test_all_best_subsets_of_hitters():
    data, published = load_real("hitters"), load_published("hitters_islr")["best_subset"]
    for k, names in published.items():
        found = effop.select_visible(data.X, data.y, int(k))
        assert set(data.feature_names[np.asarray(found)]) == set(names)


def test_nearly_dependent_spectra_in_float32():
    data = load_real("tecator")
    X, y = data.X.astype(np.float32), data.y[:, 0].astype(np.float32)
    found = np.asarray(effop.select_visible(X, y, 10))
    assert penalised_residual(X, y, found) <= 1.01 * best_after_one_swap(X, y, found)


def test_a_batch_marks_only_its_bad_element():
    X, y = regression_problem(TALL)
    found = jax.vmap(lambda y: effop.select_visible(X, y, 3))(np.stack([y, y * np.nan]))
    assert found.tolist() == [best_subset(X, y, 3), [-1, -1, -1]]


def test_wide_selection_builds_nothing_larger_than_the_data():
    X, y = np.zeros((50, 5000), np.float32), np.zeros(50, np.float32)
    assert largest_intermediate(lambda X, y: effop.select_visible(X, y, 10), X, y) <= X.size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 9}, "k must lie between"),
        ({"k": 2.5}, "concrete integer"),
        ({"k": 1, "include": [0, 1]}, "No subset"),
        ({"k": 3, "include": [1], "exclude": [1]}, "in both"),
        ({"k": 3, "include": [1], "exclude": [8]}, "out of range"),
        ({"k": 3, "lam": -1.0}, "penalty is negative"),
        ({"k": 3, "y": np.full(40, np.inf)}, "NaN or inf"),
    ],
)
def test_select_visible_names_the_cause(options, message):
    X, y = regression_problem(TALL)
    with pytest.raises(ValueError, match=message):
        effop.select_visible(**{"X": X, "y": y, **options})

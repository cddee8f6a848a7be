"""`solve_effective` against textbook ridge: modes, partitions, penalties and options."""

import jax
import numpy as np
import pytest

import effop
from tests.helpers import (
    TALL,
    VISIBLE,
    WIDE,
    assert_close,
    decoupled_ridge,
    hidden_indices,
    mask_penalties,
    normal_matrix,
    partition_penalties,
    regression_problem,
    ridge,
)

both_layouts = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
in_float64 = pytest.mark.usefixtures("x64")


def assert_same_fit(solution, expected):
    assert solution.ok
    assert_close(solution.coef, expected.coef)
    assert_close(solution.intercept, expected.intercept)


def indicator(d):
    return np.isin(np.arange(d), VISIBLE).astype(float)


@both_layouts
@pytest.mark.parametrize("lam", [0.0, 0.7, np.inf])
@pytest.mark.parametrize("lam_hidden", [0.0, 1e-3, 30.0, np.inf])
def test_exact_mode_is_ridge(shape, dtype, lam, lam_hidden):
    X, y = regression_problem(shape, dtype)
    solution = effop.solve_effective(X, y, VISIBLE, lam=lam, lam_hidden=lam_hidden)
    assert solution.coef.dtype == solution.intercept.dtype == dtype
    assert_same_fit(solution, ridge(X, y, partition_penalties(shape[1], VISIBLE, lam, lam_hidden)))


def test_defaults_are_ridge_with_a_unit_penalty():
    X, y = regression_problem(dtype=np.float32)
    solution = effop.solve_effective(X, y)
    assert_same_fit(solution, ridge(X, y, 1.0))
    assert solution.status == effop.Status.OK
    assert 0 <= solution.solver_residual < 1e-5
    assert solution.iterations >= 0


def test_direct_can_be_named():
    X, y = regression_problem(dtype=np.float32)
    assert_same_fit(effop.solve_effective(X, y, method=effop.Direct()), ridge(X, y, 1.0))


@in_float64
@pytest.mark.parametrize("visible", [VISIBLE, [7, 1, 2], indicator(TALL[1]) == 1])
def test_hidden_penalty_defaults_to_lam_so_the_partition_is_immaterial(visible):
    X, y = regression_problem()
    assert_same_fit(effop.solve_effective(X, y, visible, lam=4.0), ridge(X, y, 4.0))


@in_float64
@both_layouts
def test_penalties_per_feature_weights_and_many_targets(shape, rng):
    X, y = regression_problem(shape, targets=3)
    n, d = shape
    lam, lam_hidden = rng.uniform(0.1, 10, (2, d))
    lam[0], lam[3], lam_hidden[1], lam_hidden[2] = 0, np.inf, 0, np.inf
    weights = rng.uniform(0.1, 3, n)
    solution = effop.solve_effective(
        X, y, VISIBLE, lam=lam, lam_hidden=lam_hidden, sample_weight=weights
    )
    expected = ridge(X, y, partition_penalties(d, VISIBLE, lam, lam_hidden), sample_weight=weights)
    assert_same_fit(solution, expected)
    np.testing.assert_array_equal(np.asarray(solution.coef)[[2, 3]], 0)
    assert_close(solution.predict(X[:5] + 1), expected.predict(X[:5] + 1))


@in_float64
@both_layouts
@pytest.mark.parametrize(("lam", "lam_hidden"), [(0.5, 2.0), (0.0, 0.0), (0.0, np.inf)])
def test_tikhonov_without_an_intercept(shape, lam, lam_hidden):
    X, y = regression_problem(shape)
    options = {"tikhonov": np.diff(np.eye(shape[1]), axis=0)[:6], "fit_intercept": False}
    solution = effop.solve_effective(X, y, VISIBLE, lam=lam, lam_hidden=lam_hidden, **options)
    penalties = partition_penalties(shape[1], VISIBLE, lam, lam_hidden)
    assert_same_fit(solution, ridge(X, y, penalties, **options))


@in_float64
@both_layouts
@pytest.mark.parametrize(("lam", "lam_hidden"), [(0.7, 30.0), (0.0, 2.0), (0.7, np.inf)])
def test_decoupled_mode_zeroes_the_hidden_right_hand_side(shape, lam, lam_hidden):
    X, y = regression_problem(shape)
    d = shape[1]
    solution = effop.solve_effective(
        X, y, VISIBLE, lam=lam, lam_hidden=lam_hidden, mode="decoupled"
    )
    penalties = partition_penalties(d, VISIBLE, lam, lam_hidden)
    assert_same_fit(solution, decoupled_ridge(X, y, penalties, indicator(d)))
    _, b = normal_matrix(X, y)
    ratio = np.linalg.norm(b[hidden_indices(VISIBLE, d)]) / np.linalg.norm(b)
    assert_close(solution.hidden_rhs_ratio, ratio)


@in_float64
def test_decoupled_mode_is_exact_when_the_hidden_columns_miss_the_target():
    X, y = regression_problem()
    hidden, centred = hidden_indices(VISIBLE, TALL[1]), y - y.mean()
    X[:, hidden] -= np.outer(centred, centred @ X[:, hidden]) / (centred @ centred)
    solution = effop.solve_effective(X, y, VISIBLE, lam=1.0, lam_hidden=1.0, mode="decoupled")
    assert_same_fit(solution, ridge(X, y, 1.0))
    assert solution.hidden_rhs_ratio < 1e-12


@in_float64
@both_layouts
@pytest.mark.parametrize("mode", ["exact", "decoupled"])
@pytest.mark.parametrize(("lam", "lam_hidden"), [(0.7, 30.0), (0.7, np.inf), (np.inf, 2.0)])
def test_soft_mask_interpolates_prior_variances(shape, mode, lam, lam_hidden, rng):
    X, y = regression_problem(shape)
    mask = np.concatenate([[0.0, 1.0, 1e-12], rng.uniform(size=shape[1] - 3)])
    solution = effop.solve_effective(X, y, mask=mask, lam=lam, lam_hidden=lam_hidden, mode=mode)
    penalties = mask_penalties(mask, lam, lam_hidden)
    rhs_mask = mask if mode == "decoupled" else np.ones_like(mask)
    assert_same_fit(solution, decoupled_ridge(X, y, penalties, rhs_mask))


@in_float64
@both_layouts
@pytest.mark.parametrize(
    ("lam", "lam_hidden"), [(0.7, 30.0), (0.0, 2.0), (2.0, 0.0), (0.0, np.inf), (0.0, 0.0)]
)
def test_mask_of_zeros_and_ones_is_the_hard_partition(shape, lam, lam_hidden):
    X, y = regression_problem(shape)
    solution = effop.solve_effective(X, y, mask=indicator(shape[1]), lam=lam, lam_hidden=lam_hidden)
    assert_same_fit(solution, ridge(X, y, partition_penalties(shape[1], VISIBLE, lam, lam_hidden)))


@in_float64
def test_traced_booleans_are_a_mask():
    X, y = regression_problem()
    solve = jax.jit(lambda scores: effop.solve_effective(X, y, mask=scores > 0, lam_hidden=9.0))
    expected = ridge(X, y, partition_penalties(TALL[1], VISIBLE, 1.0, 9.0))
    assert_same_fit(solve(indicator(TALL[1])), expected)


@in_float64
def test_predictions_use_every_weight():
    X, y = regression_problem()
    X_new, _ = regression_problem(seed=1)
    solution = effop.solve_effective(X, y, VISIBLE, lam=0.7, lam_hidden=30.0)
    expected = ridge(X, y, partition_penalties(TALL[1], VISIBLE, 0.7, 30.0)).predict(X_new)
    assert_close(solution.predict(X_new), expected)
    assert_close(solution.linear_predictor(X_new), expected)


@in_float64
def test_compact_model_needs_only_the_visible_columns():
    X, y = regression_problem()
    compact = effop.solve_effective(X, y, VISIBLE, lam=0.7, lam_hidden=np.inf).compact()
    expected = ridge(X[:, VISIBLE], y, 0.7)
    assert_same_fit(compact, expected)
    assert_close(compact.predict(X[:, VISIBLE]), expected.predict(X[:, VISIBLE]))

"""What the plots draw, and how the optional integrations load."""

import dataclasses
import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import effop
from effop import plot
from tests.helpers import (
    TALL,
    VISIBLE,
    assert_close,
    normal_matrix,
    regression_problem,
    schur_complement,
)

NAMES = list("abcdefgh")
LAMS = np.array([10.0, 0.0, 0.1, np.inf, 1.0, 1000.0])


@pytest.fixture
def ax():
    """Axes of the test's own, which must render without a warning and open no other figure."""
    figure, before = Figure(layout="constrained"), plt.get_fignums()
    yield figure.subplots()
    figure.draw_without_rendering()
    assert plt.get_fignums() == before


@pytest.fixture(scope="module")
def tuned():
    rng = np.random.default_rng(0)
    X = rng.normal(size=TALL)
    return effop.tune(X, 3 * X[:, 2] - 2 * X[:, 5] + rng.normal(size=len(X)), 2)


@pytest.fixture(scope="module")
def path():
    X, y = regression_problem(targets=2)
    y[:, 0] = X[:, 0]  # no noise, so its best penalty is zero
    y[:, 1] += 5 * np.random.default_rng(1).normal(size=len(y))
    return effop.ridge_path(X, y, LAMS)


@pytest.fixture(scope="module")
def solution():
    return effop.solve_effective(*regression_problem(), VISIBLE)


def row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_path_sorts_the_grid_and_marks_minima_that_it_can_show(path, ax):
    assert plot.path(path, target_names=["clean", "noisy"], ax=ax) is ax
    clean, noisy = ax.lines
    for target, line in enumerate(ax.lines):
        assert_close(line.get_xdata(), [0.1, 1.0, 10.0, 1000.0], 1e-7)
        np.testing.assert_array_equal(line.get_ydata(), path.loss[np.array([2, 4, 0, 5]), target])
    assert clean.get_markevery() == []
    assert noisy.get_xdata()[noisy.get_markevery()].tolist() == [path.best_lam[1]]
    assert legend(ax) == ["clean", "noisy"]


def test_without_axes_it_opens_a_figure(path):
    before = plt.get_fignums()
    figure = plot.path(path).figure
    assert plt.get_fignums() == [*before, figure.number] and figure.number not in before
    plt.close(figure)


def test_history(tuned, ax):
    plot.history(tuned, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), tuned.history.loss)
    assert ax.get_ylabel() == "negative log evidence"


def test_mask_stars_the_choice(tuned, ax):
    plot.mask(tuned, feature_names=NAMES, ax=ax)
    cells = ax.images[0].get_array()
    assert row_labels(ax) == ["a", "b", "★ c", "d", "e", "★ f", "g", "h"]
    assert_close(cells.sum(axis=0), np.full(cells.shape[1], 2.0), 1e-5)
    assert np.flatnonzero(cells[:, -1] > 0.5).tolist() == [2, 5]


def test_mask_shows_a_choice_from_outside_the_shortlist(tuned, ax):
    history = dataclasses.replace(
        tuned.history, mask=np.array([[0.9, 0.3, 0.8], [1.0, 0.0, 1.0]]), features=[7, 0, 2]
    )
    plot.mask(dataclasses.replace(tuned, history=history), top=3, ax=ax)
    assert row_labels(ax) == ["★ 2", "★ 5", "7"]
    assert ax.images[0].get_array().tolist() == [[0.8, 1.0], [0.0, 0.0], [0.9, 1.0]]


def test_convergence_sorts_by_iterations_and_floors_at_rounding(solution, ax):
    def off_by(error, iterations):
        return dataclasses.replace(
            solution, coef=solution.coef * (1 + error), iterations=iterations
        )

    runs = {"slow": [off_by(0.125, 9), off_by(0.5, 2)], "direct": [solution]}
    plot.convergence(runs, reference=solution, ax=ax)
    assert_close(ax.lines[0].get_xydata(), [[2, 0.5], [9, 0.125]], 1e-6)
    assert ax.lines[1].get_ydata().tolist() == [np.finfo(solution.coef.dtype).eps]
    assert legend(ax) == ["slow", "direct"]


def test_convergence_without_a_reference_shows_residuals(solution, ax):
    plot.convergence({"one": [dataclasses.replace(solution, solver_residual=0.25)]}, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[solution.iterations, 0.25]]


@pytest.mark.parametrize("singular", [False, True])
def test_coupling_adds_up_to_the_self_energy(singular, ax):
    X, y = regression_problem()
    if singular:
        X[:, 1] = X[:, 2]
    A, _ = normal_matrix(X, y)
    plot.coupling(effop.hidden_modes(A, VISIBLE), visible_names="fad", ax=ax)
    cells = ax.images[0].get_array()
    expected = np.diag(A)[VISIBLE] - np.diag(schur_complement(A, VISIBLE))
    assert_close(cells.sum(axis=1), expected, 5e-5)
    assert np.all(np.diff(cells.sum(axis=0)) <= 0)
    assert row_labels(ax) == ["f", "a", "d"]


def test_bad_input_is_refused_before_a_figure_opens(path, tuned, solution):
    maskless = dataclasses.replace(tuned, history=dataclasses.replace(tuned.history, mask=None))
    refusals = {
        "target_names must have 2 entries": lambda: plot.path(path, target_names=NAMES),
        "not a batch": lambda: plot.path(jax.tree.map(lambda x: x[None], path)),
        "holds NaN": lambda: plot.path(dataclasses.replace(path, loss=path.loss * np.nan)),
        "no positive, finite": lambda: plot.path(dataclasses.replace(path, lams=np.zeros(6))),
        "call tune with k": lambda: plot.mask(maskless),
        "top must be at least 1": lambda: plot.mask(tuned, top=0),
        "list of one or more solutions": lambda: plot.convergence({"direct": solution}),
    }
    before = plt.get_fignums()
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert plt.get_fignums() == before


BARE_IMPORT = """
import sys
import effop

assert effop.nn.EffectiveHead
assert not {"sklearn", "matplotlib"} & set(sys.modules)
assert not hasattr(effop, "no_such_name")
sys.modules.update(sklearn=None, matplotlib=None)  # as if they were not installed
for name in "sklearn", "plot":
    try:
        getattr(effop, name)
    except ImportError as error:
        print(error)
"""


def test_integrations_load_on_first_use_and_say_how_to_install():
    run = subprocess.run([sys.executable, "-c", BARE_IMPORT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 'pip install ".[sklearn]"' in run.stdout and 'pip install ".[plot]"' in run.stdout


def test_effects_draws_each_estimate_with_its_interval(rng):
    X = rng.normal(size=(30, 2))
    result = effop.infer(np.c_[X, 0 * X[:, 0]], X[:, 0] + rng.normal(size=30))
    ax = effop.plot.effects(result, level=0.9)
    points, _, (bars,) = ax.containers[0]
    assert_close(points.get_xdata()[:2].astype(float), result.coef[:2])
    ends = np.array(bars.get_segments()[:2])[..., 0]
    assert_close(ends, np.transpose(result.confidence_interval(0.9))[:2])
    assert [x.get_text() for x in ax.get_yticklabels()] == ["x0", "x1", "x2 (not identified)"]


def test_inclusion_draws_the_likeliest_features_first(rng):
    X = rng.normal(size=(40, 8))
    tuned = effop.tune(X, 3 * X[:, 5] + X[:, 2] / 3 + rng.normal(size=40), "auto")
    ax = effop.plot.inclusion(tuned, feature_names=list("abcdefgh"), top=3)
    assert ax.get_yticklabels()[0].get_text() == "f"
    assert [bar.get_width() for bar in ax.patches] == sorted(tuned.inclusion, reverse=True)[:3]
    assert effop.plot.mask(tuned).get_legend().get_texts()[0].get_text() == "visible in the result"
    with pytest.raises(ValueError, match="k='auto'"):
        effop.plot.inclusion(effop.tune(X, X[:, 0]))

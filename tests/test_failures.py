"""A clear error when the call is concrete; a status with NaN under a transformation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import effop
from tests.helpers import TALL, VISIBLE, WIDE, assert_close, regression_problem

N, D = TALL


def good_call(shape=TALL):
    X, y = regression_problem(shape, np.float32)
    return {
        "X": X,
        "y": y,
        "visible": VISIBLE.copy(),
        "lam": np.array(0.7, np.float32),
        "lam_hidden": np.array(30.0, np.float32),
        "sample_weight": np.ones(len(X), np.float32),
    }


def spoilt_call(name, value, shape=TALL):
    call = good_call(shape)
    call[name].flat[-1] = value
    return call


BAD_VALUES = [
    ("X", np.nan, "NON_FINITE_DATA"),
    ("X", np.inf, "NON_FINITE_DATA"),
    ("y", np.nan, "NON_FINITE_DATA"),
    ("y", -np.inf, "NON_FINITE_DATA"),
    ("lam", -1e-6, "BAD_PENALTY"),
    ("lam", np.nan, "BAD_PENALTY"),
    ("lam_hidden", -np.inf, "BAD_PENALTY"),
    ("sample_weight", -1.0, "BAD_WEIGHT"),
    ("sample_weight", np.nan, "BAD_WEIGHT"),
    ("sample_weight", np.inf, "BAD_WEIGHT"),
    ("visible", VISIBLE[0], "BAD_INDEX"),
    ("visible", 1000, "BAD_INDEX"),
    ("visible", -1, "BAD_INDEX"),
]


def assert_raises_status(status, function, *args, **kwargs):
    with pytest.raises(effop.EffopError) as raised:
        function(*args, **kwargs)
    assert raised.value.status == effop.Status[status]


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize(("name", "value", "status"), BAD_VALUES)
def test_bad_value_raises_its_cause(shape, name, value, status):
    assert_raises_status(status, effop.solve_effective, **spoilt_call(name, value, shape))


def test_index_beyond_32_bits_does_not_wrap_around():
    assert_raises_status("BAD_INDEX", effop.solve_effective, **spoilt_call("visible", 2**32 + 1))


def test_nan_in_a_dropped_column_is_still_bad_data():
    call = spoilt_call("X", np.nan) | {"lam_hidden": np.inf}
    assert_raises_status("NON_FINITE_DATA", effop.solve_effective, **call)


def test_nan_in_the_tikhonov_matrix():
    call = good_call() | {"tikhonov": np.full((2, D), np.nan, np.float32)}
    assert_raises_status("NON_FINITE_DATA", effop.solve_effective, **call)


@pytest.mark.parametrize(
    ("entry", "lam", "lam_hidden", "status"),
    [
        (1.01, 1.0, 2.0, "BAD_MASK"),
        (-0.01, 1.0, 2.0, "BAD_MASK"),
        (np.nan, 1.0, 2.0, "BAD_MASK"),
        (0.5, 0.0, 2.0, "FRACTIONAL_MASK"),
        (0.5, 1.0, 0.0, "FRACTIONAL_MASK"),
    ],
)
def test_bad_mask_raises(entry, lam, lam_hidden, status):
    X, y = regression_problem(dtype=np.float32)
    mask = np.append(np.ones(D - 1), entry)
    assert_raises_status(
        status, effop.solve_effective, X, y, mask=mask, lam=lam, lam_hidden=lam_hidden
    )


def test_decoupled_mode_refuses_inconsistent_equations():
    X, y = regression_problem(dtype=np.float32)
    X[:, 1] = X[:, VISIBLE[0]]
    options = {"lam": 0.0, "lam_hidden": 0.0, "mode": "decoupled"}
    assert_raises_status("INCONSISTENT", effop.solve_effective, X, y, VISIBLE, **options)


def test_compact_needs_a_dropped_hidden_block():
    assert_raises_status("HIDDEN_NOT_DROPPED", effop.solve_effective(**good_call()).compact)


def test_error_is_a_value_error_that_survives_pickling():
    with pytest.raises(ValueError, match=r"penalty.*\[0, inf\]") as raised:
        effop.solve_effective(**spoilt_call("lam", -1.0))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.status, str(copy)) == (raised.value.status, str(raised.value))


def test_ill_conditioning_names_its_remedies():
    message = str(effop.EffopError(effop.Status.ILL_CONDITIONED))
    assert "float64" in message and "penalty" in message


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        ({"X": np.ones(N)}, "X"),
        ({"X": np.ones(TALL, complex)}, "X"),
        ({"X": np.full(TALL, "text")}, "X"),
        ({"X": [[1.0, 2.0], [3.0]]}, "X"),
        ({"y": np.ones(N - 1)}, "y"),
        ({"y": np.ones((N, 1, 1))}, "y"),
        ({"lam": np.ones(len(VISIBLE))}, "lam"),
        ({"lam_hidden": np.ones((D, 1))}, "lam_hidden"),
        ({"sample_weight": np.ones((N, 1))}, "sample_weight"),
        ({"tikhonov": np.ones((2, D + 1))}, "tikhonov"),
        ({"visible": [0.0, 0.5]}, "visible"),
        ({"visible": [[0, 1]]}, "visible"),
        ({"visible": [True, False]}, "visible"),
        ({"mask": np.ones(D)}, "mask"),
        ({"visible": None, "mask": np.ones(D - 1)}, "mask"),
        ({"visible": None, "mask": np.ones(D), "lam_hidden": None}, "lam_hidden"),
        ({"mode": "approximate"}, "mode"),
        ({"method": "cholesky"}, "method"),
        ({"loss": "hinge"}, "loss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_shape_or_option_is_named_at_trace_time(changes, culprit):
    with pytest.raises(ValueError, match=rf"\b{culprit}\b"):
        jax.eval_shape(lambda: effop.solve_effective(**good_call() | changes))


def test_traced_booleans_cannot_be_visible():
    call = good_call()
    with pytest.raises(ValueError, match="mask"):
        jax.jit(lambda v: effop.solve_effective(**call | {"visible": v}))(np.ones(D, bool))


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y, mask: effop.eliminate(X, y, mask, lam_hidden=1.0),
        lambda X, y, mask: effop.effective_operator(X.T @ X, mask),
    ],
    ids=["eliminate", "kernel"],
)
def test_soft_mask_is_refused_where_blocks_need_a_fixed_size(call):
    with pytest.raises(ValueError, match="indices"):
        call(*regression_problem(), np.full(D, 0.5))


def test_predict_checks_the_number_of_columns():
    with pytest.raises(ValueError, match="columns"):
        effop.solve_effective(**good_call()).predict(np.ones((2, D + 1)))


def batch_of_every_failure(shape):
    """A good call, then one of each bad kind."""
    calls = [good_call(shape)] + [spoilt_call(name, value, shape) for name, value, _ in BAD_VALUES]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *calls)


@jax.jit
def masked_loss_gradients(batch, counted):
    """Gradients, in each task's own inputs and in shared ones, of the counted tasks' loss."""
    visible = batch.pop("visible")

    def task(shared, call, visible):
        shifted = {name: value + shared[name] for name, value in call.items()}
        return effop.solve_effective(visible=visible, **shifted)

    def loss(shared, batch):
        solutions = jax.vmap(task, in_axes=(None, 0, 0))(shared, batch, visible)
        losses = solutions.coef.sum(axis=1) + solutions.intercept
        return jnp.sum(jnp.where(counted, losses, 0)), solutions

    return jax.grad(loss, argnums=(0, 1), has_aux=True)(dict.fromkeys(batch, 0.0), batch)


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
class TestFailureInABatch:
    everything = np.ones(len(BAD_VALUES) + 1, bool)
    only_the_good = np.arange(len(BAD_VALUES) + 1) == 0

    def test_sets_status_and_nan_in_that_element_only(self, shape):
        _, solutions = masked_loss_gradients(batch_of_every_failure(shape), self.everything)
        expected = [effop.Status.OK] + [effop.Status[status] for *_, status in BAD_VALUES]
        np.testing.assert_array_equal(solutions.status, expected)
        np.testing.assert_array_equal(solutions.ok, self.only_the_good)
        assert_close(solutions.coef[0], effop.solve_effective(**good_call(shape)).coef)
        assert np.isnan(solutions.coef[1:]).all() and np.isnan(solutions.intercept[1:]).all()

    def test_makes_its_gradients_nan(self, shape):
        (_, own), _ = masked_loss_gradients(batch_of_every_failure(shape), self.everything)
        for name, gradient in own.items():
            assert np.isfinite(gradient[0]).all(), name
            assert np.isnan(gradient[1:]).all(), name

    def test_can_be_masked_out_of_a_shared_loss(self, shape):
        batch = batch_of_every_failure(shape)
        (shared, own), _ = masked_loss_gradients(batch, self.only_the_good)
        healthy = {name: np.repeat(x[:1], len(x), axis=0) for name, x in batch.items()}
        (expected, _), _ = masked_loss_gradients(healthy, self.only_the_good)
        for name in shared:
            np.testing.assert_array_equal(own[name][1:], 0)
            np.testing.assert_allclose(shared[name], expected[name], rtol=1e-4, atol=1e-4)


def test_second_derivatives_of_a_failure_are_nan_unless_masked():
    X, y = regression_problem(TALL, np.float32)

    def loss(lam, masked):
        solution = effop.solve_effective(X, y, lam=lam)
        return jnp.sum(jnp.where(masked, 0, solution.coef))

    curvature = jax.jit(jax.hessian(loss))
    assert np.isnan(curvature(-1.0, False))
    assert curvature(-1.0, True) == 0


def test_failed_task_can_be_masked_out_of_a_loss_on_predictions():
    """The queries depend on a shared parameter, as they do under a network's last layer."""
    call = good_call()

    def loss(scale, lams):
        def task(lam):
            solution = effop.solve_effective(**call | {"X": scale * call["X"], "lam": lam})
            return jnp.where(solution.ok, solution.predict(scale * call["X"])[0], 0)

        return jax.vmap(task)(lams).sum()

    gradient = jax.jit(jax.grad(loss))
    assert_close(gradient(1.0, np.array([50.0, -1.0])), gradient(1.0, np.array([50.0, 50.0])) / 2)


def test_forward_derivative_of_a_failure_is_nan():
    def coef(lam):
        return effop.solve_effective(**good_call() | {"lam": lam}).coef

    value, tangent = jax.jit(lambda lam: jax.jvp(coef, (lam,), (1.0,)))(-1.0)
    assert np.isnan(value).all() and np.isnan(tangent).all()

"""`fixed_point` on general maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import effop
from effop import EffopError, Status
from tests.helpers import assert_close, count_compilations, finite_difference, matrix_with_spectrum


def affine(x, args):
    return args[0] @ x + args[1]


def cosine(x, a):
    return jnp.cos(a * x)


def slow_map(dtype, rate=0.99):
    J = matrix_with_spectrum(np.linspace(-0.5, rate, 30), dtype)
    return J, np.random.default_rng(1).normal(size=30).astype(dtype)


def test_acceleration_saves_steps_and_both_stop_on_the_error(dtype):
    J, b = slow_map(dtype)
    expected, tol = np.linalg.solve(np.eye(30) - J, b), 3e-4 if dtype == np.float32 else 3e-9
    fast, plain = (effop.fixed_point(affine, 0 * b, (J, b), accelerate=a) for a in (True, False))
    assert_close(fast.value, expected, tol)
    assert_close(plain.value, expected, tol)
    assert fast.value.dtype == dtype and 5 * fast.iterations < plain.iterations


def test_derivatives_of_both_orders_through_args_and_closures(x64):
    def expected(a):
        return brentq(lambda x: np.cos(a * x) - x, 0, 1, xtol=1e-15)

    def by_args(a):
        return effop.fixed_point(cosine, 1.0, a).value

    def by_closure(a):
        return effop.fixed_point(lambda x, _: {"x": jnp.cos(a * x["x"])}, {"x": 1.0}).value["x"]

    def slope(a):
        return finite_difference(expected, a, 1.0, 1e-3)

    assert_close(by_args(2.0), expected(2.0), 1e-9)  # where the plain iteration is unstable
    assert_close(jax.jacfwd(by_args)(2.0), slope(2.0), 1e-7)
    assert_close(jax.grad(by_closure)(2.0), slope(2.0), 1e-7)
    assert_close(jax.hessian(by_args)(2.0), finite_difference(slope, 2.0, 1.0, 1e-2), 1e-6)
    with count_compilations() as compiled:
        by_args(0.5)
    assert not compiled


def test_tiny_cotangents_and_failed_batch_elements():
    J, b = slow_map(np.float32, 0.9)

    def loss(b):
        batch = jnp.stack([J, jnp.eye(30)])
        results = jax.vmap(lambda J: effop.fixed_point(affine, 0 * b, (J, b), max_steps=99))(batch)
        return 1e-20 * jnp.sum(jnp.where(results.ok[:, None], results.value, 0)), results

    gradient, results = jax.jit(jax.grad(loss, has_aux=True))(b)
    assert results.ok.tolist() == [True, False] and np.all(np.isnan(results.value[1]))
    assert_close(1e20 * gradient, np.linalg.solve(np.eye(30) - J, np.ones(30)), 3e-4)


def test_a_fixed_point_at_zero():
    assert abs(effop.fixed_point(lambda x, _: jnp.sin(x) / 2, 1.0).value) < 1e-8


@pytest.mark.parametrize(
    "f, options, status",
    [
        (lambda x, _: 3 * x + 1, {"accelerate": False}, Status.DIVERGED),
        (lambda x, _: x + 1, {"max_steps": 50}, Status.STEP_LIMIT),
        (lambda x, _: jnp.log(-x), {}, Status.NON_FINITE_DATA),
    ],
)
def test_failures_name_their_cause(f, options, status):
    with pytest.raises(EffopError) as caught:
        effop.fixed_point(f, 1.0, **options)
    assert caught.value.status == status


def test_a_map_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="structure and shapes of x0"):
        effop.fixed_point(lambda x, _: x[:1], np.ones(2))

"""`fixed_point`: self-consistency for any map, by Anderson's method, with implicit derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from effop._base.guard import guarded
from effop._base.inputs import as_default_floats
from effop._base.result import Checked
from effop._base.status import Status, checked_result
from effop._linalg.gram import triangle
from effop._linalg.scaling import column_norms, divide, epsilon, largest
from effop._solvers.base import ACCEPTED_CHANGE, MAX_STEPS, Tally, check_limits, iterate, tolerance
from effop._xla.contract import dot
from effop._xla.sharding import any_sharding

_MEMORY = 10

Vector = Float[Array, " m"]

_WORST_GROWTH = 4.0  # an extrapolation that multiplies the residual by more is taken back


class Iterated(Checked):
    """The result of an iteration.

    Attributes:
        value: the answer. Unless `status` is `OK`, it and its derivatives are NaN.
        status: a `Status` code.
        solver_residual: what was left of the equations, relative to their size.
        iterations: the products with the matrix, or the calls of the map.

    >>> import effop
    >>> result = effop.neumann_solve([[2.0]], [1.0], order=0, splitting="diagonal")
    >>> bool(result.ok), round(float(result.value[0]), 3)
    (True, 0.5)
    """

    value: Any
    status: Int[Array, ""]
    solver_residual: Float[Array, ""]
    iterations: Int[Array, ""]


def fixed_point(
    f: Callable[[PyTree, Any], PyTree],
    x0: PyTree,
    args: Any = None,
    *,
    accelerate: bool = True,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
) -> Iterated:
    """The x with `f(x, args) == x`, found by iterating from `x0`.

    It is differentiable in `args` and in whatever `f` closes over. The derivatives solve a
    linear fixed point of their own, so their memory does not grow with the steps.

    Args:
        f: a map whose result has the structure and shapes of `x0`, a pytree of float arrays.
        accelerate: use Anderson's method on the last ten steps, or else the plain iteration.
        tol: the estimated relative error to stop at, in the norm of all the leaves together;
            by default 1e-4 in float32 and 1e-9 in float64.
        max_steps: the limit on `iterations`, the calls of `f`.

    >>> import effop, jax.numpy as jnp
    >>> result = effop.fixed_point(lambda x, a: jnp.cos(a * x), 1.0, 1.0)
    >>> round(float(result.value), 3)
    0.739
    """
    check_limits(tol, max_steps)
    x0 = jax.tree.map(lambda x: as_default_floats(x, "x0"), x0)
    # Python floats would be static, and recompile for each value.
    args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, args)
    return checked_result(_fixed_point(f, x0, args, _MEMORY if accelerate else 0, tol, max_steps))


@eqx.filter_jit
@any_sharding
def _fixed_point(
    f: Callable, x0: PyTree, args: Any, memory: int, tol: float | None, max_steps: int
) -> Iterated:
    start, unravel = ravel_pytree(lax.stop_gradient(x0))
    tol, memory = tolerance(tol, start), min(memory, len(start))

    def on_vectors(x: Array) -> Array:
        with jax.default_matmul_precision("highest"):  # TF32's noise is above the tolerance
            image = f(unravel(x), args)
        if jax.tree.map(jnp.shape, image) != jax.tree.map(jnp.shape, x0):
            raise ValueError(
                f"f must return the structure and shapes of x0, {jax.tree.map(jnp.shape, x0)}, "
                f"not {jax.tree.map(jnp.shape, image)}."
            )
        return ravel_pytree(image)[0].astype(x.dtype)

    step, inputs = jax.closure_convert(on_vectors, start)
    frozen = lax.stop_gradient(inputs)
    x, residual, tally = find_fixed_point(lambda x: step(x, *frozen), start, memory, tol, max_steps)

    def solve_linear(multiply: Callable[[Array], Array], b: Array) -> Array:
        size = largest(b)  # a tiny cotangent would underflow
        v, _, tally = find_fixed_point(
            lambda v: v + multiply(v) - divide(b, size), jnp.zeros_like(b), memory, tol, max_steps
        )
        return jnp.where(tally.status == 0, size * v, jnp.nan)

    def implicit(inputs: list[Array]) -> PyTree:
        root = lax.custom_root(
            lambda x: step(x, *inputs) - x,
            x,
            solve=lambda _, x: x,
            tangent_solve=lambda g, b: lax.custom_linear_solve(g, b, solve_linear, solve_linear),
        )
        return unravel(root)

    value = guarded(tally.status == 0, implicit, inputs)
    return Iterated(value, tally.status, residual, tally.steps)


class _Point(NamedTuple):
    x: Vector
    residual: Vector
    moves: Float[Array, "m k"]  # the latest changes of x, newest first
    effects: Float[Array, "m k"]  # and those of the residual
    gain: Float[Array, ""]  # the largest ratio of the two so far: an estimate of ‖(I − f′)⁻¹‖


def find_fixed_point(
    f: Callable[[Vector], Vector], x0: Vector, memory: int, tol: float, max_steps: int
) -> tuple[Vector, Float[Array, ""], Tally]:
    """The fixed point and its relative residual. A `memory` of zero is the plain iteration."""
    eps, first = epsilon(x0), f(x0) - x0

    def relative_residual(point: _Point) -> Array:
        # The first step sets the scale of a fixed point at zero.
        size = column_norms(point.x) + eps * column_norms(first)
        return column_norms(point.residual) / jnp.where(size == 0, 1, size)

    def distance(point: _Point) -> Array:
        residual = relative_residual(point)
        # Within rounding of the residual, a few correct digits have to do.
        allowed = jnp.where(residual <= 16 * eps, max(tol, ACCEPTED_CHANGE), tol)
        left = jnp.where(point.gain == 0, jnp.inf, point.gain * residual / allowed)
        return jnp.where(jnp.isfinite(residual), jnp.where(residual == 0, 0, left), jnp.nan)

    def step(last: _Point, tally: Tally) -> tuple[_Point, Tally]:
        x = last.x + last.residual - dot(last.moves + last.effects, _mixture(last))
        residual = f(x) - x
        move, effect = x - last.x, residual - last.residual
        ratio = divide(column_norms(move), column_norms(effect) + eps * column_norms(x))
        moves, effects = (
            jnp.hstack([new[:, None], old])[:, :memory]
            for new, old in ((move, last.moves), (effect, last.effects))
        )
        point = _Point(x, residual, moves, effects, jnp.maximum(last.gain, jnp.maximum(ratio, 1)))
        helped = column_norms(residual) <= _WORST_GROWTH * column_norms(last.residual)
        restart = last._replace(moves=jnp.zeros_like(moves), effects=jnp.zeros_like(effects))
        keep = helped | jnp.all(last.moves == 0)
        point = _Point(*(jnp.where(keep, a, b) for a, b in zip(point, restart, strict=True)))
        return point, tally.spend()

    empty = jnp.zeros((len(x0), memory), x0.dtype)
    start = _Point(x0, first, empty, empty, jnp.zeros((), x0.dtype))
    tally = Tally.of(1).require(jnp.isfinite(first), Status.NON_FINITE_DATA)
    end, tally = iterate(step, distance, start, tally, max_steps)
    # Far enough out, any bounded residual looks small.
    return (
        end.x,
        relative_residual(end),
        tally.require(end.gain * eps < ACCEPTED_CHANGE, Status.DIVERGED),
    )


def _mixture(point: _Point) -> Float[Array, " k"]:
    """The combination of past effects that is closest to the residual, lightly damped."""
    k, eps = point.effects.shape[1], epsilon(point.x)
    if k == 0:
        return point.x[:0]
    # Effects that are only rounding noise come out short, and the damping ignores them.
    units = divide(1, column_norms(point.effects) + eps**0.5 * column_norms(point.moves))
    size = column_norms(point.residual)
    columns = jnp.hstack([point.effects * units[None], divide(point.residual, size)[:, None]])
    R = triangle(columns, eps**0.5 * jnp.eye(k, k + 1, dtype=columns.dtype))
    return size * units * lax.linalg.triangular_solve(R[:k, :k], R[:k, k:], left_side=True)[:, 0]

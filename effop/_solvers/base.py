"""What every method shares: its interface, its measure of a step, and the one iteration loop."""

import abc
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from effop._base.status import Status, first_failure, first_of, require
from effop._linalg.scaling import column_norms, divide, epsilon, largest, power_of_two, unless_zero
from effop._solvers.factor import Factor
from effop._systems.base import System
from effop._systems.equations import Ridge, State
from effop._xla.loops import Flag, map_columns, while_loop
from effop._xla.platforms import CPU, Platform
from effop._xla.sharding import is_sharded
from effop.stored import Stored

_CHUNK_TARGETS = 128  # with fewer, products are bound by reading X

ACCEPTED_CHANGE = 1e-2  # if rounding moves the answer further, it has too few correct digits
NOISY_CHANGE = 1e-4  # beyond it, steps are averaged, and a concrete float32 call turns to float64

MAX_STEPS = 10_000
_DITHER_STEP = 0.137  # far from any short binary fraction, so that no two steps round alike


class Report(eqx.Module):
    """How a solve went. `residual` is relative to the right-hand side, for the worst target."""

    status: Int[Array, ""]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]

    def worst(self) -> "Report":
        """One report for a stack of them, which may be empty."""
        residual, iterations = (jnp.max(x, initial=0) for x in (self.residual, self.iterations))
        return Report(first_of(jnp.append(self.status, jnp.int32(0))), residual, iterations)


class Method(Stored):
    """A way to solve the ridge equations. Its options are static."""

    needs_blocks: ClassVar[bool] = False
    """Whether it works on the visible and hidden blocks, which a mask does not give."""

    @abc.abstractmethod
    def init(self, ridge: Ridge) -> Any:
        """The work that does not depend on the right-hand side."""

    @abc.abstractmethod
    def solve(self, prepared: Any, ridge: Ridge, rhs: State) -> tuple[State, Report]:
        """Solve for right-hand sides of about unit size, or zero."""

    @property
    def truncated(self) -> bool:
        """Whether `solve` gives a fixed polynomial in the data, and not the solution."""
        return False

    def precondition(self, prepared: Any, ridge: Ridge, gradient: Array) -> tuple[Array, Array]:
        """A cheap, symmetric stand-in for `A⁻¹ @ gradient`, and whether it can serve as one."""
        raise NotImplementedError

    def factor(self, prepared: Any) -> Factor | None:
        """The factorisation, if the method has one."""
        return None

    def singular(self, prepared: Any) -> Flag:
        """Whether solutions are the least-norm ones among many."""
        return np.False_


class Solver(eqx.Module):
    """A method prepared for one set of equations."""

    method: Method
    ridge: Ridge
    prepared: Any

    coupled: ClassVar[bool] = False
    """Whether a row's weight is a matrix over the targets, which cannot be divided by."""

    @staticmethod
    def prepare(method: Method, ridge: Ridge) -> "Solver":
        return Solver(method, ridge, method.init(ridge))

    @property
    def factor(self) -> Any:
        """The `Factor` of a direct method, and otherwise `None`."""
        return self.method.factor(self.prepared)

    @property
    def singular(self) -> Flag:
        return self.method.singular(self.prepared)

    def weigh(self, x: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return self.ridge.system.weigh(x)

    def solve(self, rhs: State) -> tuple[State, Report]:
        """Solve for right-hand sides of any size and number."""
        return by_targets(lambda *rhs: _solve(self, State(*rhs)), self.ridge.system, *rhs)


@jax.jit  # so that a value and its derivatives share one trace
def _solve(solver: Solver, rhs: State) -> tuple[State, Report]:
    # A tiny cotangent would underflow unless it is normalised.
    size = power_of_two(rhs_size(solver.ridge, rhs))
    unit = jax.tree.map(
        lambda x: unless_zero(x, lax.broadcast_to_rank(divide(1, size), x.ndim)), rhs
    )
    z, report = solver.method.solve(solver.prepared, solver.ridge, unit)
    return z.scaled(size), report


def by_targets[T](
    solve: Callable[..., tuple[T, Report]], system: System, *columns: Array | None
) -> tuple[T, Report]:
    """`solve(*columns)`. Many targets go a few at a time, which bounds the temporaries."""
    count = columns[0].shape[-1]  # type: ignore[union-attr]

    def size(platform: Platform) -> int:
        fitting = 4 * platform.chunk_entries[0] // max(system.n, system.d, 1)
        return count if count <= 4 * (most := max(fitting, _CHUNK_TARGETS)) else most

    if size(CPU) == count or is_sharded(columns):  # a CPU has the smallest chunks
        return solve(*columns)

    def solve_chunk(*columns: Any) -> tuple[T, Report]:
        found, report = solve(*columns)
        return found, jax.tree.map(lambda x: jnp.full(columns[0].shape[-1], x), report)

    found, reports = map_columns(solve_chunk, columns, size)
    return found, reports.worst()


def rhs_size(ridge: Ridge, rhs: State) -> Float[Array, " t"]:
    """The size of each right-hand side, in the units of √S y."""
    system = ridge.system
    return (
        column_norms(jnp.where(system.row_scale > 0, system.row_scale * rhs.r, 0))
        + largest(ridge.units[:, None] * rhs.w)
        + divide(jnp.abs(rhs.c), jnp.sqrt(system.total_weight))
    )


def dither_at(step: Int[Array, ""], dtype: DTypeLike) -> Float[Array, ""]:
    """A factor that draws a step's rounding errors afresh, so that its change shows their size."""
    return 1 + _DITHER_STEP * step.astype(dtype)


def relative_change(ridge: Ridge, step: Array, w: Array) -> Float[Array, ""]:
    """How far a step moves the weights, whichever way they are scaled."""
    return jnp.max(relative_changes(ridge, step, w))


def relative_changes(ridge: Ridge, step: Array, w: Array) -> Float[Array, " 2"]:
    """The worst over targets: after scaling the columns, and in the caller's units.

    Steps too small to move the fit count as none, or weights that are truly zero would fail.
    """
    scale, units = ridge.scale[:, None], ridge.units[:, None]
    moves = jnp.maximum(jnp.abs(step) * scale - 10 * epsilon(w), 0)
    # Stacked, they compile to half as many reductions.
    moved, size = (
        column_norms(jnp.stack(pair, axis=1)) for pair in ((moves, moves * units), (w * scale, w))
    )
    return largest(divide(moved, size).T)


class Tally(NamedTuple):
    """The first failure so far, and the iterations spent."""

    status: Int[Array, ""]
    steps: Int[Array, ""]

    @staticmethod
    def of(steps: int | Array = 0) -> "Tally":
        return Tally(jnp.int32(0), jnp.asarray(steps, jnp.int32))

    def spend(self, steps: int | Array = 1) -> "Tally":
        return Tally(self.status, self.steps + steps)

    def require(self, condition: Array, otherwise: Status) -> "Tally":
        return Tally(first_failure(self.status, require(condition, otherwise)), self.steps)


def iterate[T](
    step: Callable[[T, Tally], tuple[T, Tally]],
    distance: Callable[[T], Float[Array, "..."]],
    state: T,
    tally: Tally,
    max_steps: int,
) -> tuple[T, Tally]:
    """Step until every `distance` is at most one, or something fails.

    Each step adds its cost to the tally, so nested loops share one limit.
    """

    def unfinished(carry: tuple[T, Tally]) -> Array:
        state, tally = carry
        left = distance(state)
        going = (tally.status == 0) & (tally.steps < max_steps)
        return going & jnp.any(left > 1) & ~jnp.any(jnp.isnan(left))

    state, tally = while_loop(unfinished, lambda carry: step(*carry), (state, tally))
    left = distance(state)
    tally = tally.require(~jnp.isnan(left), Status.DIVERGED)
    return state, tally.require(left <= 1, Status.STEP_LIMIT)


def tolerance(tol: float | None, like: Array) -> float:
    """The caller's tolerance within what the precision allows, or the precision's default."""
    if tol is None:
        return 1e-9 if like.dtype == jnp.float64 else 1e-4
    return max(tol, epsilon(like))


def check_limits(tol: Any, max_steps: Any) -> None:
    """Refuse a tolerance or a step limit that makes no sense."""
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < 1):
        raise ValueError(f"tol must be None or a Python number between 0 and 1, not {tol!r}.")
    if not (isinstance(max_steps, numbers.Integral) and 0 < int(max_steps) < 2**31 - 2**16):
        raise ValueError(f"max_steps must be a positive 32-bit integer, not {max_steps!r}.")

"""Local search over subsets: forward steps and swaps, scored by rank-one Schur updates.

A penalty is a row of its own: feature j is the column `[x_j; root_j e_j]`. The search keeps an
orthonormal basis of the members' columns and every feature's loadings on it. A move replaces one
direction of the basis, which costs one pass over X; scoring all the moves costs none.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._linalg.rank import rounding_level
from effop._linalg.scaling import column_norms, divide, epsilon
from effop._xla.contract import dot, inner
from effop._xla.loops import chunk_length, cond, map_chunks, when, while_loop

# The search updates its basis step by step, which rounds several times as much as one QR does.
_UPDATES = 6
_SWAPS_PER_MEMBER = 20


class SubsetProblem(NamedTuple):
    """Minimise the penalised residual over subsets of `size`."""

    X: Float[Array, "n d"]
    y: Float[Array, "n t"]
    squares: Float[Array, " d"]  # of the columns of X
    correlations: Float[Array, "d t"]  # X.T @ y
    root: Float[Array, " d"]  # of the penalties
    allowed: Bool[Array, " d"]
    size: Int[Array, ""]
    forced: Int[Array, ""]  # how many leading members of the start must stay
    least_gain: Float[Array, ""] | float = 0.0  # of the residual, or the search ends there


class Subset(NamedTuple):
    """Members (`d` in unused slots), and the log of their residual."""

    members: Int[Array, " slots"]
    objective: Float[Array, ""]


class _Span(NamedTuple):
    """The last `slots` entries of a basis vector lie on the members' penalty rows."""

    members: Int[Array, " slots"]
    live: Bool[Array, " slots"]  # false where a slot is empty, or its member is dependent
    basis: Float[Array, "slots n+slots"]
    loadings: Float[Array, "slots d"]


class _Remainder(NamedTuple):
    """What the span leaves of the targets and of each candidate."""

    fit: Float[Array, "slots t"]
    residual: Float[Array, ""]
    pivots: Float[Array, " d"]  # the diagonal of the Schur complement
    overlaps: Float[Array, "d t"]  # and its right-hand side
    candidates: Bool[Array, " d"]
    independent: Bool[Array, " d"]

    @property
    def gains(self) -> Float[Array, " d"]:
        return divide(jnp.sum(self.overlaps**2, axis=1), self.pivots)


class _Move(NamedTuple):
    slot: Int[Array, ""]
    feature: Int[Array, ""]
    direction: Float[Array, " slots"]  # the one in the basis that only this slot needs
    worthwhile: Bool[Array, ""]


def local_search(problem: SubsetProblem, start: Int[Array, " slots"]) -> Subset:
    """Fill the slots from `start` (greedily where it holds `d`), then swap while that helps."""
    (n, d), slots, dtype = problem.X.shape, len(start), problem.X.dtype

    def step(carry):
        span, _, count, _ = carry
        remainder = _remainder(problem, span)
        move = cond(
            count < problem.size,
            lambda: _best_addition(problem, remainder, count, start),
            lambda: _best_swap(problem, span, remainder),
        )
        moved = move.worthwhile & (count < (1 + _SWAPS_PER_MEMBER) * problem.size)
        span = when(moved, lambda: _apply(problem, span, move), span)
        return span, remainder.residual, count + 1, moved

    empty = _Span(
        jnp.full(slots, d, jnp.int32),
        jnp.zeros(slots, bool),
        jnp.zeros((slots, n + slots), dtype),
        jnp.zeros((slots, d), dtype),
    )
    begin = empty, jnp.zeros((), dtype), jnp.int32(0), jnp.array(True)
    span, residual, _, _ = while_loop(lambda carry: carry[-1], step, begin)
    return Subset(span.members, jnp.log(residual))


def _negligible(problem: SubsetProblem) -> float:
    return (_UPDATES * rounding_level(problem.X[:, :1], len(problem.X))) ** 2


def _remainder(problem: SubsetProblem, span: _Span) -> _Remainder:
    X, y, n = problem.X, problem.y, len(problem.X)
    on_rows, on_penalties = span.basis[:, :n], span.basis[:, n:]
    fit = dot(on_rows, y)
    errors, penalty_errors = y - inner(on_rows, fit), inner(on_penalties, fit)
    total = jnp.sum(y**2)
    floor = _negligible(problem) * total + jnp.finfo(X.dtype).tiny
    residual = jnp.sum(errors**2) + jnp.sum(penalty_errors**2) + floor
    candidates = problem.allowed.at[span.members].set(False, mode="drop")

    def project_out(columns: Array, loadings: Array) -> Array:
        rest, penalty_rest = columns - inner(on_rows, loadings), inner(on_penalties, loadings)
        squares = jnp.sum(rest**2, axis=0) + jnp.sum(penalty_rest**2, axis=0)
        overlaps = inner(rest, errors) + inner(penalty_rest, penalty_errors)
        return jnp.column_stack([squares, overlaps])

    # Subtraction is free but cancels: project explicitly once it has lost half the digits.
    squares = problem.squares - jnp.sum(span.loadings**2, axis=0)
    margin = epsilon(X) ** 0.5
    cancelled = jnp.any(candidates & (squares < margin * problem.squares))
    table = when(
        cancelled | (residual < margin * total),
        lambda: map_chunks(project_out, (X, span.loadings), (1, 1), chunk_length(X, 1)),
        jnp.column_stack([squares, problem.correlations - inner(span.loadings, fit)]),
    )
    pivots = table[:, 0] + problem.root**2
    independent = candidates & (problem.squares > 0)
    independent &= pivots > _negligible(problem) * problem.squares
    return _Remainder(
        fit,
        residual,
        jnp.where(independent, pivots, 0),
        jnp.where(independent[:, None], table[:, 1:], 0),
        candidates,
        independent,
    )


def _log1p(change: Array) -> Array:
    return jnp.log1p(jnp.maximum(change, epsilon(change) - 1))


def _best_addition(
    problem: SubsetProblem, remainder: _Remainder, slot: Int[Array, ""], start: Int[Array, " slots"]
) -> _Move:
    cost = _log1p(-remainder.gains / remainder.residual)
    useless = jnp.where(remainder.candidates, jnp.finfo(cost.dtype).max, jnp.inf)
    best = jnp.argmin(jnp.where(remainder.independent, cost, useless)).astype(jnp.int32)
    given = start[slot]
    usable = remainder.independent.at[given].get(mode="fill", fill_value=False)
    feature = jnp.where((slot < problem.forced) | usable, given, best)
    direction = (jnp.arange(len(start)) == slot).astype(cost.dtype)
    enough = ~(remainder.gains[feature] < problem.least_gain * remainder.residual)
    return _Move(slot, feature, direction, enough)


def _coordinates(problem: SubsetProblem, span: _Span) -> Float[Array, "slots slots"]:
    """The members' columns in the basis; the identity's columns at slots that are not live."""
    on_penalties = span.basis[:, len(problem.X) :]
    columns = span.loadings[:, span.members] + on_penalties * problem.root[span.members][None]
    return jnp.where(span.live[None], columns, jnp.eye(len(columns), dtype=columns.dtype))


def _best_swap(problem: SubsetProblem, span: _Span, remainder: _Remainder) -> _Move:
    duals = jnp.linalg.inv(_coordinates(problem, span).T)
    directions = duals / column_norms(duals)[None]
    # Removing a member hands its direction back, to the targets and to each candidate.
    freed, returned = inner(directions, remainder.fit), inner(directions, span.loadings)
    pivots = remainder.pivots[None] + returned**2
    change = (
        jnp.sum(freed**2, axis=1)[:, None] * remainder.pivots[None]
        - jnp.sum(remainder.overlaps**2, axis=1)[None]
        - 2 * returned * dot(freed, remainder.overlaps.T)
    ) / pivots
    cost = _log1p(change / remainder.residual)
    slots = jnp.arange(len(duals))
    free = (slots >= problem.forced) & (slots < problem.size)
    cost = jnp.where(free[:, None] & remainder.independent[None] & ~jnp.isnan(cost), cost, 0)
    slot = jnp.argmin(jnp.min(cost, axis=1)).astype(jnp.int32)
    feature = jnp.argmin(cost[slot]).astype(jnp.int32)
    return _Move(slot, feature, directions[:, slot], cost[slot, feature] < -32 * epsilon(cost))


def _apply(problem: SubsetProblem, span: _Span, move: _Move) -> _Span:
    n, direction = len(problem.X), move.direction
    basis = span.basis - direction[:, None] * dot(direction, span.basis)[None]
    own_row = (jnp.arange(len(direction)) == move.slot).astype(direction.dtype)
    column = jnp.concatenate([problem.X[:, move.feature], own_row * problem.root[move.feature]])
    for _ in range(2):  # Gram-Schmidt is accurate the second time.
        column -= dot(dot(basis, column), basis)
    square = jnp.sum(column**2)
    live = square > _negligible(problem) / 4 * problem.squares[move.feature]
    column = jnp.where(live, column * lax.rsqrt(square), 0)
    change = dot(column[:n], problem.X) - dot(direction, span.loadings)
    return _Span(
        span.members.at[move.slot].set(move.feature),
        span.live.at[move.slot].set(live),
        basis + direction[:, None] * column[None],
        span.loadings + direction[:, None] * change[None],
    )

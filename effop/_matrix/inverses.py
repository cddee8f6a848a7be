"""Three ways to solve with a hidden block: a factorisation, MINRES, and the caller's method."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import ClassVar, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Inexact, Int

from effop._base.ladder import Ladder
from effop._base.status import Status, first_failure, require
from effop._linalg.rank import NullSpace, decide_rank, in_units, project_out, rounding_level
from effop._linalg.roots import solve_with_root
from effop._linalg.scaling import divide, largest, scaled
from effop._matrix.block import Block, BlockInverse, with_equations
from effop._matrix.hermitian import DenseMatrix, Hermitian
from effop._solvers.base import Method, Report, Solver
from effop._solvers.factor import TRUSTED
from effop._solvers.iterative import Iterative
from effop._solvers.minres import Vectors, balancing, equilibrated, minres
from effop._solvers.series import Neumann
from effop._systems.equations import Ridge, State, gaussian
from effop._systems.gram import Gram
from effop._xla.contract import dot, overlap
from effop._xla.derivatives import with_derivatives_of
from effop._xla.loops import Flag, when
from effop._xla.platforms import require_memory

_PROBES = 4
_NULL_PART = 1e-2  # of unit normal draws: above the solve's error, and all but surely below theirs


def solve_block(
    block: Block,
    b: Vectors,
    indices: Int[Array, " q"],
    method: Method | None,
    ladder: Ladder,
    least_norm: bool,
) -> tuple[Callable[[Block, Vectors], Vectors], Report]:
    """`K⁺b` as a differentiable function of the same K and b, and how the solve went.

    `indices` cover the block. Any solution of singular equations serves, unless `least_norm`.
    """
    block, b = lax.stop_gradient((block, b))
    inverse: BlockInverse
    if isinstance(method, Iterative):
        inverse = ByMethod.of(block, method, b.dtype)
        x, report = inverse.solve(block, b)
        if method.truncated:
            return lambda *x_of: with_derivatives_of(_series, x, *x_of, inverse), report
    elif isinstance(block.matrix, DenseMatrix):
        inverse, x, report = Factored.of(block, b, indices, ladder, least_norm)
    else:
        inverse = Minres.of(block, least_norm)
        x, report = inverse.solve(block, b)
    return lambda block, b: with_equations(block, b, inverse, x), report


def exact_report(status: Int[Array, ""], like: Array) -> Report:
    """That of a solve without iterations."""
    return Report(status, jnp.zeros((), like.real.dtype), jnp.int32(1))


class Factored(BlockInverse):
    """`K⁺ = U R⁻¹ R⁻ᴴ U` for the scaled block's Cholesky factor R, with `U = diag(units)`.

    Where that cannot be trusted, `root` is W in `K⁺ = W diag(signs) Wᴴ`, from the eigenvectors.
    """

    indices: Int[Array, " q"]
    root: Inexact[Array, "q q"]
    units: Float[Array, " q"]
    signs: Float[Array, " q"]
    spectral: Bool[Array, ""] | None  # none, if the program lacks that rung
    deficient: Bool[Array, ""] | None

    @staticmethod
    def of(
        block: Block, b: Vectors, indices: Array, ladder: Ladder, least_norm: bool
    ) -> tuple["Factored", Vectors, Report]:
        """With the solution for b, whose pass through the factor also bounds its error."""
        A, q = cast(DenseMatrix, block.matrix).values, len(indices)
        require_memory(4 * q**2, A.dtype, f"A factorisation of side {q}", "Use method=CG().")
        live, penalty = cast(Array, block.hidden)[indices], block.shift[indices]
        diagonal = block.matrix.diagonal()[indices] + penalty
        eye, rhs = jnp.eye(q, dtype=bool), b[indices]

        def gather(units: Array, diagonal: Array) -> Array:
            entries = scaled(
                scaled(A[indices[:, None], indices[None]], units[:, None]), units[None]
            )
            return jnp.where(eye, diagonal.astype(A.dtype)[None], entries)

        units = jnp.where(live, lax.rsqrt(diagonal), 0)
        # LAPACK reads by columns, so the transposes save two copies.
        root = lax.linalg.cholesky(gather(units, jnp.ones_like(units)).T, symmetrize_input=False).T
        probes = np.random.default_rng(0).normal(size=(q, _PROBES)).astype(A.dtype)
        found, energy = solve_with_root(root, jnp.hstack([probes, scaled(rhs, units[:, None])]))
        # One power step on random vectors estimates the norm of the inverse.
        gain = divide(jnp.sum(jnp.abs(found[:, :_PROBES]) ** 2), jnp.sum(energy[:_PROBES]))
        trusted = rounding_level(root) * gain < TRUSTED
        status = require(trusted, Status.ILL_CONDITIONED_GRAM)
        result = root, units, scaled(found[:, _PROBES:], units[:, None]), jnp.array(False), status

        def by_eigenvectors() -> tuple:
            M = gather(live.astype(units.dtype), jnp.where(live, diagonal, 0))
            return _by_eigenvectors(M, rhs, live & (penalty > 0), least_norm)

        climbs = Ladder.QR in ladder and q > 0
        if climbs:
            result = when(~trusted, by_eigenvectors, result)
        root, signs, x, deficient, status = result
        flags = ~trusted if climbs else None, deficient if climbs and least_norm else None
        inverse = Factored(indices, root, units, signs, *flags)
        return inverse, jnp.zeros_like(b).at[indices].set(x), exact_report(status, b)

    @property
    def singular(self) -> Flag:
        return np.False_ if self.deficient is None else self.deficient

    def solve(self, block: Block, b: Vectors) -> tuple[Vectors, Report]:
        rhs, units = b[self.indices], self.units[:, None]
        x = scaled(solve_with_root(self.root, scaled(rhs, units))[0], units)
        if self.spectral is not None:
            x = when(self.spectral, lambda: _apply(self.root, self.signs, rhs), x)
        return jnp.zeros_like(b).at[self.indices].set(x), exact_report(jnp.int32(0), b)


def _apply(W: Array, signs: Array, b: Vectors) -> Vectors:
    return dot(W, scaled(overlap(W, b), signs[:, None]))


def _by_eigenvectors(
    M: Inexact[Array, "q q"], b: Vectors, penalised: Bool[Array, " q"], least_norm: bool
) -> tuple:
    """W, the signs, the solution, whether M is singular, and the status."""
    sizes = jnp.abs(M)
    units = equilibrated(lambda _, u: largest(sizes * u[:, None]), jnp.ones(len(M), sizes.dtype))
    active = largest(sizes) > 0
    units = jnp.where(active, units, 0)
    balanced = scaled(scaled(M, units[:, None]), units[None]) + jnp.diag(~active).astype(M.dtype)
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(balanced), symmetrize_input=False)
    order = jnp.argsort(-jnp.abs(values))
    values, vectors = values[order], vectors[:, order]
    roots, level = jnp.sqrt(jnp.abs(values)), rounding_level(values)
    rank = decide_rank(roots, vectors.T, 0, None, squared=True)
    inverse_roots = jnp.where(rank.null, 0, 1 / roots)
    W = scaled(vectors, units[:, None] * inverse_roots[None])
    if least_norm:
        null = NullSpace.of(rank, vectors.T).basis
        W = project_out(in_units(null, units, rank.blur), W)

    # A penalty, however small, makes its own directions regular, so rounding must not hide it.
    hidden_penalty = rank.null[None] & penalised[:, None] & (jnp.abs(vectors) > rank.blur)
    resolved = rank.clear & ~jnp.any(hidden_penalty) & (level * inverse_roots**2 < TRUSTED)
    parts = jnp.abs(overlap(vectors, scaled(b, units[:, None])))
    noise = level * largest(values) * largest(parts * (1 + inverse_roots**2)[:, None])
    unmet = jnp.any(rank.null[:, None] & (parts > noise[None] / TRUSTED))
    status = first_failure(
        require(resolved, Status.ILL_CONDITIONED_GRAM),
        require(~unmet & (active[:, None] | (b == 0)), Status.INCONSISTENT),
    )
    return W, jnp.sign(values), _apply(W, jnp.sign(values), b), jnp.any(rank.null), status


class Minres(BlockInverse):
    """For matrices that offer only products. A real shift is balanced along with the rows."""

    units: Float[Array, " d"]
    deficient: Bool[Array, ""] | None = None

    @staticmethod
    def of(block: Block, least_norm: bool = False) -> "Minres":
        # A basis can leave rows that are only rounding noise, which must not be scaled up.
        whole = dataclasses.replace(block, basis=None)
        units = balancing(partial(_quick, whole), block.matrix.like)
        even = jnp.full_like(units, jnp.min(units, initial=jnp.inf))
        if jnp.iscomplexobj(block.shift):
            return Minres(even)
        if not least_norm:
            return Minres(units)
        # Balancing would change which solution is least, so look for a null space.
        probes = block.project(
            scaled(gaussian(0, (len(units), 2), block.matrix.like), units[:, None])
        )
        found, _ = Minres(units).solve(block, _quick(block, probes))
        deficient = ~jnp.all(jnp.abs(found - probes) < _NULL_PART * units[:, None])
        return Minres(jnp.where(deficient, even, units), deficient)

    @property
    def singular(self) -> Flag:
        return np.False_ if self.deficient is None else self.deficient

    def solve(self, block: Block, b: Vectors) -> tuple[Vectors, Report]:
        units, shift = self.units[:, None], jnp.zeros((), b.dtype)
        if jnp.iscomplexobj(block.shift):
            shift = scaled(block.shift - block.shift.conj(), largest(self.units) ** 2 / 2)
        x, report = minres(
            lambda x: scaled(_quick(block, scaled(x, units)), units), scaled(b, units), shift
        )
        return block.project(scaled(x, units)), report


def _quick(block: Block, x: Vectors) -> Vectors:
    """`Q (A + Re shift) Q x`."""
    x = block.project(x)
    return block.project(block.matrix.quick(x) + scaled(x, block.shift.real.reshape(-1, 1)))


class _RealForm(Gram):
    """The matrix as a system. If the unknowns are complex, their imaginary parts come last."""

    matrix: Hermitian  # type: ignore[assignment]
    sizes: Float[Array, " m"] = eqx.field(kw_only=True)  # its diagonal

    sparse: ClassVar[bool] = True

    @property
    def norms(self) -> Float[Array, " m"]:
        return jnp.sqrt(jnp.abs(lax.stop_gradient(self.sizes)))

    @property
    def ones(self) -> Float[Array, " 0"]:
        return self.sizes[:0]

    @property
    def entries(self) -> int:
        return self.matrix.entries

    def matrix_term(self, w: Float[Array, "m t"]) -> Float[Array, "m t"]:
        return self.parts(self.matrix(self.joined(w)))

    def parts(self, x: Vectors) -> Float[Array, "m t"]:
        return x if self.d == self.matrix.d else jnp.concatenate([x.real, x.imag])

    def joined(self, w: Float[Array, "m t"]) -> Vectors:
        return w if self.d == self.matrix.d else lax.complex(*jnp.split(w, 2))

    def rhs(self, b: Vectors) -> State:
        w = -self.parts(b)
        return State(w[:0], w, jnp.zeros(w.shape[1], w.dtype))


class ByMethod(BlockInverse):
    """`CG`, `Neumann` or `FixedPoint`, which need a definite block."""

    solver: Solver

    @staticmethod
    def of(block: Block, method: Method, dtype: DTypeLike) -> "ByMethod":
        return ByMethod(Solver.prepare(method, _ridge(block, method, dtype)))

    def solve(self, block: Block, b: Vectors) -> tuple[Vectors, Report]:
        ridge = self.solver.ridge
        system = cast(_RealForm, ridge.system)
        z, report = self.solver.solve(system.rhs(b))
        x = system.joined(z.w)
        # A zero on the diagonal drops its row, which is right only if the row asks for nothing.
        idle = jnp.where(ridge.active[:, None], 0, system.parts(block(x) - b))
        definite = jnp.all(idle == 0) & jnp.all(system.sizes + ridge.penalty >= 0)
        status = first_failure(report.status, require(definite, Status.SINGULAR))
        return x, dataclasses.replace(report, status=status)


def _ridge(block: Block, method: Method, dtype: DTypeLike) -> Ridge:
    exact = isinstance(method, Neumann) and method.splitting == "diagonal"
    sizes = block.matrix.diagonal() if exact else block.matrix.rough_diagonal()
    penalty = jnp.where(cast(Array, block.hidden), block.shift, jnp.inf)
    copies = 2 if np.dtype(dtype).kind == "c" else 1
    return Ridge(_RealForm(block.matrix, sizes=jnp.tile(sizes, copies)), jnp.tile(penalty, copies))


def _series(block: Block, b: Vectors, inverse: ByMethod) -> Vectors:
    method, units = cast(Neumann, inverse.solver.method), inverse.solver.ridge.units
    ridge = _ridge(block, method, b.dtype)
    system, lam = cast(_RealForm, ridge.system), jnp.where(units > 0, ridge.penalty, 0)
    diagonal, lam = (x * units * units for x in (jnp.abs(system.sizes), lam))
    return system.joined(method.polynomial(system, units, diagonal, lam, None, system.rhs(b)).w)

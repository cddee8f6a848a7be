"""Kernels on a Hermitian matrix A, split into visible and hidden blocks."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from effop._base.guard import guarded
from effop._base.inputs import as_columns, as_indices, as_penalty
from effop._base.ladder import Ladder
from effop._base.precision import is_transformed
from effop._base.status import Status, checked, checked_result, first_failure, first_of, require
from effop._linalg.scaling import largest, scaled
from effop._matrix.block import Block
from effop._matrix.eigen import as_eigenpairs, lowest, norm_of
from effop._matrix.hermitian import DenseMatrix, Hermitian, Matvec, Parsed, SparseMatrix
from effop._matrix.host import host_response
from effop._matrix.inverses import solve_block
from effop._solvers.base import MAX_STEPS, Method
from effop._solvers.choose import check_method
from effop._solvers.direct import Direct
from effop._solvers.fixed_point import Iterated
from effop._solvers.iterative import Iterative
from effop._solvers.series import Neumann
from effop._systems.equations import hidden_indices, index_status, is_visible
from effop._xla.contract import hermitian_part, overlap
from effop._xla.platforms import require_memory
from effop._xla.programs import compiled


class Blocks(NamedTuple):
    """The four blocks of a partitioned matrix. See `partition`.

    Their shapes are (p, p), (p, q), (q, p) and (q, q). Unless A is dense, the last is a `Matvec`.

    >>> import effop
    >>> effop.partition([[2.0, 1.0], [1.0, 4.0]], [0]).qq.tolist()
    [[4.0]]
    """

    pp: Inexact[Array, "p p"]
    pq: Inexact[Array, "p q"]
    qp: Inexact[Array, "q p"]
    qq: Inexact[Array, "q q"] | Matvec


class Split(NamedTuple):
    """A kernel's arguments: the matrix, the visible indices and the hidden penalty."""

    A: Hermitian
    visible: Int[Array, " p"]
    lam_hidden: Float[Array, "*d"]

    @staticmethod
    def parse(A: Any, visible: Any, lam_hidden: Any) -> tuple["Split", Parsed]:
        given = Parsed.of(A)
        _, d, dtype, names = given
        lam_hidden = as_penalty(lam_hidden, "lam_hidden", d, np.finfo(dtype).dtype, names)
        return Split(given.matrix, as_indices(visible, d, names=names), lam_hidden), given

    def checked(self) -> tuple["Split", Int[Array, ""]]:
        """The same with the Hermitian part of A, and whether the values are valid."""
        A, status = self.A.checked()
        penalised = require(self.lam_hidden >= 0, Status.BAD_PENALTY)
        return self._replace(A=A), first_failure(penalised, index_status(self.visible, A.d), status)

    @property
    def hidden(self) -> Int[Array, " q"]:
        return hidden_indices(self.visible, self.A.d)

    @property
    def block(self) -> Block:
        """A_QQ with its penalty, less the coordinates that an infinite one drops."""
        kept = ~is_visible(self.visible, self.A.d) & jnp.isfinite(self.lam_hidden)
        return Block(self.A, jnp.where(kept, self.lam_hidden, 0), kept)


def run_kernel[T](given: Parsed, kernel: Callable[..., tuple[T, Array]], *inputs: Any) -> T:
    """The value of a jitted kernel that returns its status too."""
    return given.run(lambda *inputs: checked(kernel(*inputs)), *inputs)


class _HiddenProduct(eqx.Module):
    A: Hermitian
    hidden: Int[Array, " q"]

    def __call__(self, x: Inexact[Array, " q"]) -> Inexact[Array, " q"]:
        return self.A(jnp.zeros((self.A.d, 1), x.dtype).at[self.hidden, 0].set(x))[self.hidden, 0]


@compiled()
def _partition(A: Hermitian, visible: Array) -> tuple[tuple[Array, ...], Array]:
    sides, status = (visible, hidden_indices(visible, A.d)), index_status(visible, A.d)

    def blocks(A: Hermitian) -> tuple[Array, ...]:
        if isinstance(A, DenseMatrix):
            return tuple(A.values[i[:, None], j[None]] for i in sides for j in sides)
        pp, qp = (A.columns(visible)[rows] for rows in sides)
        return pp, qp.conj().T, qp, sides[1]

    if not isinstance(A, DenseMatrix):  # one side's products stand for both
        status = first_failure(status, A.checked()[1])
    return guarded(status == 0, blocks, A), status


def partition(A: Any, visible: Any) -> Blocks:
    """The blocks of A, (d, d). Visible indices keep their order, and hidden ones ascend.

    >>> import effop
    >>> effop.partition([[1.0, 2.0], [2.0, 5.0]], [1]).pp.tolist()
    [[5.0]]
    """
    (A, visible, _), given = Split.parse(A, visible, 0.0)
    pp, pq, qp, last = run_kernel(given, _partition, A, visible)
    qq = last if isinstance(A, DenseMatrix) else Matvec(_HiddenProduct(A, last), len(last))
    return Blocks(pp, pq, qp, qq)


@compiled("d")
def _projectors(visible: Array, d: int) -> tuple[tuple[Array, Array], Array]:
    status, shown = index_status(visible, d), is_visible(visible, d).astype(float)
    return guarded(status == 0, lambda: (jnp.diag(shown), jnp.diag(1 - shown))), status


def projectors(visible: Any, d: int) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """The diagonal (d, d) projectors P and Q onto the visible and hidden features.

    >>> import effop
    >>> effop.projectors([1], 2)[0].tolist()
    [[0.0, 0.0], [0.0, 1.0]]
    """
    require_memory(2 * d**2, np.float32, f"Projectors of side {d}", "Index with visible instead.")
    return checked(_projectors(as_indices(visible, d), d))


@compiled("read", "method")
def _with_response(
    split: Split,
    b: Array | None,
    known: Array | None,
    ladder: Ladder,
    *,
    read: Callable[..., Array],
    method: Any,
) -> tuple[Array, Array]:
    """`read(visible, A's visible columns, A_QQ⁺ A_QP, b)`, which every kernel below is."""
    split, status = split.checked()
    block, columns = split.block, split.A.columns(split.visible)
    finite = require(True if b is None else jnp.isfinite(b), Status.NON_FINITE_DATA)
    if known is not None:  # the `host_response`
        return read(split.visible, columns, known, b), first_failure(status, finite)
    least_norm = read in (_read_rhs, _read_wave)
    iterates = isinstance(method, Iterative) or not isinstance(split.A, DenseMatrix)
    response, report = solve_block(
        block, block.project(columns), split.hidden, method, ladder, least_norm
    )
    status = first_failure(status, finite, report.status)

    def kernel(block: Block, columns: Array, b: Array | None) -> Array:
        x = response(block, block.project(columns))
        found = read(split.visible, columns, x, b)
        if least_norm or not iterates or method is not None and method.truncated:
            return found
        # The operator can be far smaller than A. This leaves it the square of the solve's error.
        block, columns, x = lax.stop_gradient((block, columns, x))
        return found - hermitian_part(overlap(x, block.project(columns) - block(x)))

    return guarded(status == 0, kernel, block, columns, b), status


def eliminated(
    read: Callable[..., Array], split: Split, given: Parsed, method: Any, b: Any = None
) -> Array:
    """Solve with the hidden block, and `read` a kernel off."""
    check_method(method)
    if isinstance(method, Direct) and not isinstance(split.A, DenseMatrix):
        raise ValueError("Direct() needs a dense matrix. Leave method out, or pass a dense array.")
    kernel = partial(_with_response, read=read, method=method)
    known = None
    if method is None and isinstance(split.A, SparseMatrix) and not is_transformed():
        known = host_response(split.A, split.visible, split.lam_hidden)
    return run_kernel(given, kernel, split, b, known, Ladder.for_call())


def read_self_energy(visible: Array, columns: Array, response: Array, _: None) -> Array:
    return -hermitian_part(overlap(columns, response))


def _read_operator(visible: Array, columns: Array, response: Array, _: None) -> Array:
    return hermitian_part(columns[visible] - overlap(columns, response))


def _read_rhs(visible: Array, columns: Array, response: Array, b: Array) -> Array:
    folded = overlap(response.astype(b.dtype), as_columns(b))
    return b[visible] - folded.reshape(folded.shape[:1] + b.shape[1:])


def _read_wave(visible: Array, columns: Array, response: Array, _: None) -> Array:
    return jax.nn.one_hot(visible, len(response), dtype=response.dtype, axis=0) - response


def effective_operator(
    A: Any, visible: Any, *, lam_hidden: Any = 0.0, method: Method | None = None
) -> Inexact[Array, "p p"]:
    """The Schur complement `A_PP − A_PQ A_QQ⁻¹ A_QP` of A, (d, d), as a (p, p) array.

    Here and in the other kernels, A is real or complex Hermitian: dense, SciPy sparse, BCOO or a
    `Matvec`. `lam_hidden`, a scalar or (d,), is added to the diagonal of `A_QQ`. That block may
    be indefinite. A singular one gets its Moore–Penrose inverse, if `A_QP` lies in its range.
    `CG`, `Neumann` and `FixedPoint` need it positive definite.

    >>> import effop
    >>> round(float(effop.effective_operator([[2.0, 1.0], [1.0, 4.0]], [0])[0, 0]), 3)
    1.75
    """
    return eliminated(_read_operator, *Split.parse(A, visible, lam_hidden), method)


def effective_rhs(
    A: Any, b: Any, visible: Any, *, lam_hidden: Any = 0.0, method: Method | None = None
) -> Inexact[Array, "p *t"]:
    """`b_P − A_PQ A_QQ⁻¹ b_Q` for b of shape (d,) or (d, t); (p,) or (p, t).

    >>> import effop
    >>> round(float(effop.effective_rhs([[2.0, 1.0], [1.0, 4.0]], [1.0, 2.0], [0])[0]), 3)
    0.5
    """
    split, given = Split.parse(A, visible, lam_hidden)
    return eliminated(_read_rhs, split, given, method, given.vectors(b, "b"))


def wave_operator(
    A: Any, visible: Any, *, lam_hidden: Any = 0.0, method: Method | None = None
) -> Inexact[Array, "d p"]:
    """`Ω = [I; −A_QQ⁻¹ A_QP]`, (d, p), with its rows in the order of A's.

    >>> import effop
    >>> omega = effop.wave_operator([[2.0, 1.0], [1.0, 4.0]], [0])
    >>> [round(float(x), 3) for x in omega[:, 0]]
    [1.0, -0.25]
    """
    return eliminated(_read_wave, *Split.parse(A, visible, lam_hidden), method)


def neumann_solve(
    A: Any,
    B: Any,
    order: int | None = None,
    *,
    splitting: str = "auto",
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
) -> Iterated:
    """`A⁻¹B` by the Neumann series, for positive definite A, (d, d), and B, (d,) or (d, t).

    The options are those of `Neumann`. The result's `value` has the shape of B.

    >>> import effop
    >>> result = effop.neumann_solve([[2.0, 1.0], [1.0, 2.0]], [3.0, 0.0])
    >>> [round(float(x), 3) for x in result.value]
    [2.0, -1.0]
    """
    given, method = Parsed.of(A), Neumann(order, splitting, tol=tol, max_steps=max_steps)
    B = given.vectors(B, "B")
    return given.run(lambda *x: checked_result(_neumann_solve(*x, method)), given.matrix, B)


@compiled("method")
def _neumann_solve(A: Hermitian, B: Array, method: Neumann) -> Iterated:
    (A, status), columns = A.checked(), as_columns(B)
    block = Block(A, A.like.real, jnp.ones(A.d, bool))
    solution, report = solve_block(block, columns, jnp.arange(A.d), method, Ladder.SAFE, False)
    status = first_failure(status, require(jnp.isfinite(B), Status.NON_FINITE_DATA), report.status)
    value = guarded(status == 0, solution, block, columns).reshape(B.shape)
    return Iterated(value, status, report.residual, report.iterations)


def series_radius(A: Any, visible: Any, *, lam_hidden: Any = 0.0) -> Float[Array, ""]:
    """The spectral radius of `I − diag(A_QQ)⁻¹ A_QQ`, for A of shape (d, d).

    Below 1, the series with `splitting="diagonal"` converges, and each term shrinks by this
    factor. `lam_hidden`, a scalar or (d,), is added to the diagonal of `A_QQ`, which must not be
    negative.

    >>> import effop
    >>> A = [[4.0, 1.0, 1.0], [1.0, 2.0, 1.0], [1.0, 1.0, 2.0]]
    >>> round(float(effop.series_radius(A, [0])), 3)
    0.5
    """
    split, given = Split.parse(A, visible, lam_hidden)
    return run_kernel(given, _series_radius, split)


class _Coupling(Hermitian):
    """`sign` times the hidden block off its diagonal, after scaling that to one."""

    A: Hermitian
    bare: Float[Array, " d"]  # A's diagonal
    units: Float[Array, " d"]
    sign: Float[Array, ""] | float = 1.0

    @staticmethod
    def of(block: Block, sign: Array | float = 1.0) -> "_Coupling":
        bare = block.matrix.diagonal()
        active = (bare + block.shift > 0) & cast(Array, block.hidden)
        units = jnp.where(active, lax.rsqrt(jnp.where(active, bare + block.shift, 1)), 0)
        return _Coupling(block.matrix, bare, units, sign)

    @property
    def like(self) -> Inexact[Array, " d"]:
        return self.A.like

    def multiply(self, x: Array) -> Array:
        x = scaled(x, self.units[:, None])
        return scaled(self.A(x) - scaled(x, self.bare[:, None]), self.sign * self.units[:, None])


@compiled()
def _series_radius(split: Split) -> tuple[Array, Array]:
    split, status = split.checked()
    block = lax.stop_gradient(split.block)
    frozen = _Coupling.of(block)
    positive = (frozen.bare + block.shift >= 0) | ~cast(Array, block.hidden)
    status = first_failure(status, require(positive, Status.SINGULAR))
    if isinstance(split.A, DenseMatrix):

        def radius(block: Block) -> Array:
            A, units = cast(DenseMatrix, block.matrix).values, _Coupling.of(block).units
            A = jnp.where(jnp.eye(len(A), dtype=bool), 0, A)
            return largest(jnp.linalg.eigvalsh(scaled(scaled(A, units[:, None]), units[None])))

        return guarded(status == 0, radius, split.block), status

    norm, signs = norm_of(frozen), jnp.array([1, -1], frozen.units.dtype)
    ends, _, statuses = lax.map(
        lambda sign: lowest(dataclasses.replace(frozen, sign=sign), frozen.like, norm), signs
    )
    sign, pair = jax.tree.map(lambda x: x[jnp.argmin(ends[0][:, 0])], (signs, ends))
    status = first_failure(status, first_of(statuses))

    def lowest_end(block: Block) -> Array:
        return -as_eigenpairs(_Coupling.of(block, sign), norm, pair)[0][0]

    return guarded(status == 0, lowest_end, split.block), status

"""The energy-dependent effective operator of Löwdin, and of Bloch and Horowitz."""

import numbers
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from effop._base.call import run
from effop._base.guard import guarded
from effop._base.inputs import as_indices, as_table
from effop._base.precision import available, cast, complex_like, is_transformed
from effop._base.result import Checked
from effop._base.status import EffopError, Status, checked_result, first_failure, require
from effop._linalg.rank import project_out, rounding_level
from effop._linalg.scaling import column_norms, divide, largest, scaled
from effop._matrix.block import Block, BlockInverse, with_equations
from effop._matrix.eigen import as_eigenpairs, lowest, lowest_in_span, norm_of
from effop._matrix.hermitian import DenseMatrix, Hermitian, Parsed, real_times
from effop._matrix.inverses import Minres, exact_report
from effop._solvers.base import Report, Tally, iterate
from effop._solvers.minres import Vectors
from effop._systems.equations import hidden_indices, index_status
from effop._xla.contract import dot, hermitian_part, overlap
from effop._xla.derivatives import with_derivatives_of
from effop._xla.loops import fori_loop, map_chunks
from effop._xla.platforms import Platform, require_memory
from effop._xla.programs import compiled

_ORTHONORMAL = 1e-4  # from there, two Newton–Schulz steps reach float64's rounding
_UNCOUPLED = 30  # rounding levels, within which a hidden mode makes no pole
_MARGIN = 4  # rounding levels between a level and the hidden spectrum
_LIFT = 4  # norms of H: more than the spectrum's width, even if that norm is underestimated
_APPROACH = 8  # each step may leave this fraction of the way to the first pole
_MAX_ROUNDS = 200


class _Modes(BlockInverse):
    """`H_QQ = U diag(σ) Uᴴ` and `C = Uᴴ H_QP`, which serve every energy."""

    values: Float[Array, " q"]
    vectors: Inexact[Array, "d q"]
    coupling: Inexact[Array, "q p"]

    def gains(self, energy: Inexact[Array, ""]) -> Inexact[Array, "q 1"]:
        return divide(1, self.values.astype(energy.dtype) - energy)[:, None]

    def solve(self, block: Block, b: Vectors) -> tuple[Vectors, Report]:
        U, gains = self.vectors, self.gains(-block.shift)
        x = scaled(real_times(partial(overlap, U), U.dtype, b), gains)
        return real_times(partial(dot, U), U.dtype, x), exact_report(jnp.int32(0), b)


class _Folded(eqx.Module):
    """H and the basis V of P, which carry the derivatives, and what follows from their values."""

    H: Hermitian
    basis: Inexact[Array, "d p"]
    norm: Float[Array, ""]
    pp: Inexact[Array, "p p"]
    qp: Inexact[Array, "d p"]
    modes: _Modes | None

    @property
    def noise(self) -> Float[Array, ""]:
        """How far rounding may move an eigenvalue."""
        return rounding_level(self.basis.T) * self.norm

    def block(self, energy: Inexact[Array, ""]) -> Block:
        return Block(self.H, -energy, basis=self.basis, lift=self.norm)

    def response(self, energy: Inexact[Array, ""]) -> tuple[BlockInverse, Vectors, Int[Array, ""]]:
        """`(H_QQ − E)⁻¹ H_QP`, with the inverse that found it and the status."""
        block = self.block(energy)
        inverse = Minres.of(block) if self.modes is None else self.modes
        x, report = inverse.solve(block, _like_both(self.qp, energy))
        status = jnp.where(
            report.status == Status.INCONSISTENT.value, Status.POLE.value, report.status
        )
        return inverse, x, status


def _like_both(x: Array, other: Array) -> Array:
    return x.astype(complex_like(x.dtype)) if jnp.iscomplexobj(other) else x


def _blocks(H: Hermitian, basis: Vectors) -> tuple[Array, Vectors]:
    image = H(basis)
    return hermitian_part(overlap(basis, image)), project_out(basis, image)


class Eigenpairs(Checked):
    """The lowest levels of H. See `Downfolded.eigenpairs`.

    Attributes:
        values: (k,), ascending.
        vectors: (d, k), orthonormal, with the largest entry of each real and positive.
        weights: (k,), the share of each state's squared norm that lies in P.
        status: a `Status` code. Unless it is `OK`, the rest and their derivatives are NaN.

    >>> import effop
    >>> pairs = effop.downfold([[0.0, 2.0], [2.0, 3.0]], [0]).eigenpairs(1)
    >>> round(float(pairs.values[0]), 3), round(float(pairs.weights[0]), 3)
    (-1.0, 0.8)
    """

    values: Float[Array, " k"]
    vectors: Inexact[Array, "d k"]
    weights: Float[Array, " k"]
    status: Int[Array, ""]


class Downfolded(Checked):
    """A Hermitian H, seen from a subspace P at any energy. See `downfold`.

    Attributes:
        status: a `Status` code. Unless it is `OK`, every result is NaN.

    >>> import effop
    >>> folded = effop.downfold([[0.0, 2.0], [2.0, 3.0]], [0])
    >>> round(float(folded.operator(1.0)[0, 0]), 3), round(float(folded.green(1.0)[0, 0]), 3)
    (-2.0, 0.333)
    """

    status: Int[Array, ""]
    _folded: _Folded

    def operator(self, E: Any) -> Inexact[Array, "*energies p p"]:
        """`H_PP + H_PQ (E − H_QQ)⁻¹ H_QP`, for real or complex energies of any shape."""
        return self._at(E, green=False)

    def green(self, E: Any) -> Inexact[Array, "*energies p p"]:
        """`(E − operator(E))⁻¹`, which is the P block of `(E − H)⁻¹`."""
        return self._at(E, green=True)

    def eigenpairs(self, k: int) -> Eigenpairs:
        """The k ≤ p lowest E with `operator(E) v = E v`, which must lie below all of H_QQ's."""
        p = self._folded.basis.shape[1]
        if not isinstance(k, numbers.Integral) or not 1 <= k <= p:
            raise ValueError(f"k must be an integer from 1 to the {p} visible states, not {k!r}.")
        return run(lambda folded: checked_result(_eigenpairs(folded, int(k))), self)

    def _at(self, E: Any, green: bool) -> Array:
        E, dtype = as_table(E, "E", real=False).values, available(self._folded.norm.dtype)
        E = cast(E, complex_like(dtype) if E.dtype.kind == "c" else dtype)

        def evaluate(folded: Downfolded, E: Array) -> Array:
            matrices, statuses = _at_energies(folded, E, green)
            if not is_transformed() and (codes := np.asarray(statuses).ravel()).any():
                first = np.flatnonzero(codes)[0]
                place = f"It failed at E = {np.asarray(E).ravel()[first]}."
                raise EffopError(Status(int(codes[first])), place)
            return matrices

        return run(evaluate, self, E)


def downfold(H: Any, visible: Any) -> Downfolded:
    """Fold a Hermitian H onto a few states, for any energy.

    A dense H is decomposed once, in O(d³), and each energy then costs O(d p²). Otherwise each
    energy takes an iterative solve, which converges fast below the hidden spectrum. Results are
    differentiable in H, the basis and the energy.

    Args:
        H: (d, d), real or complex: dense, SciPy sparse, BCOO or a `Matvec`.
        visible: (p,) indices, names or (d,) booleans; or an orthonormal (d, p) basis.

    Raises:
        ValueError: for a wrong shape.
        EffopError: for a bad value, an energy on a pole, or an intruder state. Under a JAX
            transformation the results are NaN instead.

    >>> import effop
    >>> H = [[0.0, 0.1, 0.1], [0.1, 1.0, 0.0], [0.1, 0.0, 2.0]]
    >>> round(float(effop.downfold(H, [0]).eigenpairs(1).values[0]), 4)
    -0.0148
    """
    given = Parsed.of(H, "H")
    if np.ndim(visible) == 2:
        visible = given.vectors(visible, "visible")
        if visible.shape[1] > given.d:
            raise ValueError(
                f"A basis must have at most {given.d} columns, not {visible.shape[1]}."
            )
    else:
        visible = as_indices(visible, given.d, names=given.names)
    return given.run(lambda *x: checked_result(_downfold(*x)), given.matrix, visible, name="H")


@compiled()
def _downfold(H: Hermitian, visible: Array) -> Downfolded:
    (H, status), p = H.checked(), visible.shape[-1]
    if visible.ndim == 1:
        basis = jax.nn.one_hot(visible, H.d, dtype=H.like.dtype, axis=0)
        status = first_failure(index_status(visible, H.d), status)
    else:
        basis, identity = visible, jnp.eye(p, dtype=visible.dtype)
        orthonormal = jnp.all(jnp.abs(overlap(basis, basis) - identity) < _ORTHONORMAL)
        status = first_failure(require(orthonormal, Status.BAD_BASIS), status)
        basis = jnp.where(orthonormal, basis, 0)
        for _ in range(2):
            basis = dot(basis, 3 * identity - overlap(basis, basis)) / 2

    frozen, V = lax.stop_gradient((H, basis))
    (pp, qp), modes = _blocks(frozen, V), None
    if isinstance(frozen, DenseMatrix):
        require_memory(
            5 * H.d**2, V.dtype, "Decomposing H", "Give it as a sparse matrix or a Matvec."
        )
        values, vectors = _hidden_modes(frozen, visible if visible.ndim == 1 else V)
        modes = _Modes(values, vectors, overlap(vectors, qp))
    return Downfolded(status, _Folded(H, basis, norm_of(frozen), pp, qp, modes))


def _hidden_modes(H: DenseMatrix, visible: Array) -> tuple[Array, Array]:
    def decompose(block: Array) -> tuple[Array, Array]:
        return jnp.linalg.eigh(jnp.nan_to_num(block), symmetrize_input=False)

    if visible.ndim == 1:
        hidden = hidden_indices(visible, H.d)
        values, U = decompose(H.values[hidden[:, None], hidden[None]])
        return values, jnp.zeros((H.d, len(U)), U.dtype).at[hidden].set(U)
    rest = jnp.linalg.qr(visible, mode="complete")[0][:, visible.shape[1] :]
    values, U = decompose(overlap(rest, H(rest)))
    return values, dot(rest, U)


@compiled("green")
def _at_energies(downfolded: Downfolded, energies: Array, green: bool) -> tuple[Array, Array]:
    def each(folded: _Folded, energies: Array) -> tuple[Array, Array]:
        def size(platform: Platform) -> int:
            return max(platform.chunk_entries[0] // max(folded.basis.size, 1), 1)

        if not energies.ndim:
            return _at_energy(folded, energies, green)
        at = jax.vmap(partial(_at_energy, folded, green=green))
        found = map_chunks(at, (energies.ravel(),), (0,), size)
        return jax.tree.map(lambda x: x.reshape(energies.shape + x.shape[1:]), found)

    matrices, statuses = guarded(downfolded.ok, each, downfolded._folded, energies)
    return matrices, first_failure(downfolded.status, statuses)


def _at_energy(folded: _Folded, energy: Array, green: bool) -> tuple[Array, Array]:
    finite = jnp.isfinite(energy)
    energy = jnp.where(finite, energy, 0)
    frozen, E = lax.stop_gradient((folded, energy))
    inverse, x, status = frozen.response(E)
    left, right = _like_both(frozen.qp, E), x
    if (modes := frozen.modes) is not None:  # in their basis, nothing of H's size is read
        left = _like_both(modes.coupling, E)
        right, coupled = scaled(left, modes.gains(E)), largest(left.T) > _UNCOUPLED * frozen.noise
        near = jnp.abs(modes.values.astype(E.dtype) - E) <= frozen.noise
        right, status = jnp.where(near[:, None], 0, right), require(~(near & coupled), Status.POLE)
    status = first_failure(require(finite, Status.NON_FINITE_DATA), status)
    value = _like_both(frozen.pp, E) - overlap(left, right)
    # Only small arrays are guarded: a batch of energies would give each its own copy of H.
    x = jnp.where(status == 0, x, 0)
    matrix = with_derivatives_of(_operator, value, folded, energy, inverse, x)
    if not jnp.iscomplexobj(E):
        matrix = hermitian_part(matrix)
    if not green:
        return guarded(status == 0, lambda matrix: matrix, matrix), status

    def resolvent(matrix: Array, energy: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return jnp.linalg.inv(scaled(jnp.eye(len(matrix), dtype=matrix.dtype), energy) - matrix)

    # Rounding moves G by `(ΩG)ᴴ δH (ΩG)`, which rivals G itself at an eigenvalue of H.
    G = resolvent(lax.stop_gradient(matrix), E)
    size, wave = (
        column_norms(jnp.abs(x).ravel()) for x in (G, jnp.concatenate([G, dot(right, G)]))
    )
    status = first_failure(
        status, require(frozen.noise * wave * divide(wave, size) < 1, Status.POLE)
    )
    return guarded(status == 0, resolvent, matrix, energy), status


def _operator(folded: _Folded, energy: Array, inverse: BlockInverse, x: Vectors) -> Array:
    pp, qp = (_like_both(block, energy) for block in _blocks(folded.H, folded.basis))
    return pp - overlap(qp, with_equations(folded.block(energy), qp, inverse, x))


@compiled("k")
def _eigenpairs(downfolded: Downfolded, k: int) -> Eigenpairs:
    frozen = lax.stop_gradient(downfolded._folded)
    pole, status = _first_pole(frozen)
    bare = jnp.linalg.eigvalsh(jnp.nan_to_num(frozen.pp))

    def add_level(j: Array, known: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, vectors, status = known
        value, vector, status = _next_level(frozen, pole, vectors, bare[j], status)
        return values.at[j].set(value), vectors.at[:, j].set(vector), status

    none = bare[:k], jnp.zeros_like(frozen.basis[:, :k]), first_failure(downfolded.status, status)
    values, vectors, status = fori_loop(0, k, add_level, none)
    order = jnp.argsort(values)  # rounding may swap those of one level

    def read(H: Hermitian, basis: Array) -> tuple[Array, ...]:
        found, states = as_eigenpairs(H, frozen.norm, (values[order], vectors[:, order]))
        top = states[jnp.argmax(jnp.abs(vectors[:, order]), axis=0), jnp.arange(k)]
        states *= scaled(top.conj(), 1 / jnp.abs(top))[None]
        parts = overlap(basis, states)
        return found, states, jnp.sum((parts * parts.conj()).real, axis=0)

    folded = downfolded._folded
    values, vectors, weights = guarded(status == 0, read, folded.H, folded.basis)
    return Eigenpairs(values, vectors, weights, status)


def _first_pole(folded: _Folded) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """The lowest eigenvalue of H_QQ, or a bound just below it."""
    top = _LIFT * folded.norm
    if folded.modes is not None:
        return jnp.minimum(jnp.min(folded.modes.values, initial=jnp.inf), top), jnp.int32(0)
    block = Block(folded.H, jnp.zeros_like(top), basis=folded.basis, lift=top)
    (value, _), error, status = lowest(block, folded.basis[:, 0], folded.norm)
    return value[0] - error, status


def _next_level(
    folded: _Folded, pole: Array, lower: Vectors, guess: Array, status: Array
) -> tuple[Array, Array, Array]:
    """The fixed point of `E ↦ θ(E)`, the least energy within the span of the wave operator Ω(E).

    The states `lower` are lifted out of the way, so a degenerate level yields one state at a time.
    Below the first pole, θ(E) bounds the level from above, and is less than E if the level is.
    So the fixed point is unique, and it is reached quadratically.
    """

    def deflated(x: Vectors) -> Vectors:
        return folded.H.quick(x) + scaled(dot(lower, overlap(lower, x)), _LIFT * folded.norm)

    def step(last: tuple[Array, ...], tally: Tally) -> tuple[tuple[Array, ...], Tally]:
        E = jnp.minimum(last[1], pole - (pole - last[0]) / _APPROACH)
        _, x, solved = folded.response(E)
        basis, image, mix = lowest_in_span(deflated, folded.basis - x)
        state = dot(basis, mix)
        value = overlap(state, folded.H.quick(state))[0, 0].real
        clear = (pole - E > _MARGIN * folded.noise) & (solved != Status.POLE.value)
        tally = tally.spend().require(clear, Status.INTRUDER)
        return (E, value, state[:, 0]), Tally(first_failure(tally.status, solved), tally.steps)

    def distance(state: tuple[Array, ...]) -> Array:
        return jnp.abs(state[1] - state[0]) / folded.noise

    start: tuple[Array, ...] = pole - _APPROACH * folded.norm, guess, lower[:, 0]
    (_, value, state), tally = iterate(
        step, distance, start, Tally(status, jnp.int32(0)), _MAX_ROUNDS
    )
    return value, state, tally.status

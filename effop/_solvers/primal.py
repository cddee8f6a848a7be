"""The d×d factorisation, for tall data and Gram matrices."""

import dataclasses
from collections.abc import Callable
from typing import cast

from jaxtyping import Array, Float

from effop._base.ladder import Ladder
from effop._linalg.rank import NullSpace
from effop._linalg.scaling import divide, largest
from effop._solvers.factor import (
    Correction,
    Factor,
    Root,
    cholesky_or_qr,
    cholesky_root,
    qr_root,
    rounding_error,
    unpenalised_null_space,
)
from effop._systems.dense import Dense
from effop._systems.equations import Ridge, State
from effop._xla.contract import dot, inner
from effop._xla.loops import Flag


class Primal(Factor):
    """A⁺ = WWᵀ. Eliminating the features in any order gives the same solution."""

    root: Root

    @staticmethod
    def of(ridge: Ridge) -> "Primal":
        gram = ridge.system.gram(ridge.units)
        return cholesky_or_qr(ridge, _by_cholesky(ridge, gram), lambda: _by_qr(ridge))

    @staticmethod
    def rough(ridge: Ridge, rounding: Callable) -> "Primal":
        gram, noise = cast(Dense, ridge.system).rough_square(ridge.units, rounding)
        root = _by_cholesky(ridge, gram).root
        error = rounding_error(ridge.scale[:, None] * root.matrix, noise, ridge.system.n)
        return Primal(dataclasses.replace(root, error=root.error + error))

    @property
    def error(self) -> Float[Array, ""]:
        return self.root.error

    @property
    def singular(self) -> Flag:
        return self.root.singular

    @property
    def null(self) -> NullSpace | None:
        return self.root.null

    def apply(self, ridge: Ridge, gradient: Float[Array, "d t"]) -> Float[Array, "d t"]:
        """It takes no pass over X."""
        return dot(self.root.matrix, inner(self.root.matrix, gradient))

    def correction(
        self, ridge: Ridge, rhs: State, z: State | None, dither: Array | float, extended: Flag
    ) -> Correction:
        system = ridge.system
        if z is None:
            r = system.weigh(rhs.r)
            gradient = system.apply_transposed(r) - rhs.w
        else:
            r = self.finish(ridge, rhs, z).r
            gradient = ridge.gradient(r * dither, z.w * dither, rhs.w * dither, extended) / dither
        total = system.total(r) - rhs.c
        step = State(r[:0], self.apply(ridge, gradient), divide(total, system.total_weight))
        size = largest(ridge.units[:, None] * gradient)
        return Correction(step, State(r[:0], gradient, total), size)

    def finish(self, ridge: Ridge, rhs: State, z: State) -> State:
        return z._replace(r=ridge.system.weigh(rhs.r - ridge.system.predict(z.w, z.c)))


def _by_cholesky(ridge: Ridge, gram: Float[Array, "d d"]) -> Primal:
    null = NullSpace.none(len(gram), gram) if Ladder.RANK in ridge.ladder else None
    return Primal(dataclasses.replace(cholesky_root(gram, ridge.penalty, ridge.units), null=null))


def _by_qr(ridge: Ridge) -> Primal:
    system, units, null = ridge.system, ridge.units, None
    rows = system.gram_root(units)
    if Ladder.RANK in ridge.ladder:
        null = unpenalised_null_space(rows, ridge.penalty, units, system.noise, system)
    return Primal(qr_root(rows, ridge.penalty, units, null, system.squared))

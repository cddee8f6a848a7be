"""The Neumann series for the hidden inverse: summed to convergence, or to a fixed order."""

import numbers
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from effop._base.inputs import check_option
from effop._base.status import Status
from effop._linalg.scaling import epsilon, largest
from effop._solvers.base import Report, Tally
from effop._solvers.iterative import Iterative, at_zero
from effop._solvers.krylov import Inverse, Vectors
from effop._solvers.lowrank import Splitting
from effop._solvers.schur import Schur, hidden_block, visible_axes
from effop._systems.base import System
from effop._systems.equations import Normal, Ridge, State
from effop._xla.contract import dot, inner
from effop._xla.loops import fori_loop

# The strongest modes left to the series, relative to the diagonal. A truncation pays for them all.
_WEAK_MODE, _WEAK_MODE_IF_TRUNCATED = 2.0, 0.1


class Series(NamedTuple):
    """A splitting whose multiple by `bound` is the series' M, and the products that both took."""

    splitting: Splitting
    bound: Float[Array, ""]
    passes: Int[Array, ""]


class Neumann(Iterative):
    """`A_QQ⁻¹ = Σ_k (M⁻¹N)^k M⁻¹` for a splitting `A_QQ = M − N`, and a direct solve in P.

    It needs only products with X and Xᵀ. A `mask` is refused.

    Args:
        order: keep the terms 0 to `order`. The result is that polynomial, with that polynomial's
            derivatives; it is `ok`, and `solver_residual` says how good it is. `None` sums to
            `tol`, has implicit derivatives, and fails on a singular problem.
        splitting: `"diagonal"` is the textbook `M = diag(A_QQ)`, which diverges unless
            `series_radius` is below 1. `"auto"` adds up to 512 of the strongest modes and scales
            M to lie above A_QQ, so that the series converges and every truncated A_eff is
            positive definite.
        tol, max_steps: as for `CG`. A fixed order ignores them.

    >>> import effop
    >>> A = [[4.0, 1.0, 1.0], [1.0, 2.0, 1.0], [1.0, 1.0, 2.0]]
    >>> for order in (0, 1, None):
    ...     method = effop.Neumann(order, splitting="diagonal")
    ...     print(round(float(effop.effective_operator(A, [0], method=method)[0, 0]), 2))
    3.0
    3.5
    3.33
    """

    order: int | None = eqx.field(static=True, default=None)
    splitting: str = eqx.field(static=True, default="auto")

    needs_blocks: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_option(self.splitting, "splitting", ("auto", "diagonal"))
        order = self.order
        if order is not None and not (isinstance(order, numbers.Integral) and 0 <= order < 2**30):
            raise ValueError(f"order must be None or an integer of at least 0, not {order!r}.")

    @property
    def truncated(self) -> bool:
        return self.order is not None

    def init(self, ridge: Ridge) -> Any:
        A, visible = Normal.of(ridge), ridge.visible
        block = hidden_block(A, visible)
        series = self.series(block)
        if self.truncated:
            return series
        splitting, bound, passes = series
        inverse, tally = Inverse.of(block, splitting, self.max_steps)
        # With no truncation to keep definite, centre the spectrum, which halves the terms.
        least = jnp.maximum(jnp.maximum(inverse.floor, 2 - bound), bound / 20)
        hidden = Inverse(splitting, inverse.floor, 2 / (least + bound))
        tally = tally.spend(passes - splitting.passes)
        if visible is None or len(visible) == 0:
            return hidden, tally
        return Schur.of(A, visible, hidden, self.goal(A), tally)

    def solve(self, prepared: Any, ridge: Ridge, rhs: State) -> tuple[State, Report]:
        if self.order is None:
            return super().solve(prepared, ridge, rhs)
        A = Normal.of(ridge)
        z, definite = self.expand(prepared, A, ridge.visible, rhs)
        residual = largest(largest(A.units[:, None] * ridge.gradient(z.r, z.w, rhs.w)))
        tally = Tally.of(prepared.passes + self.order + (2 if ridge.visible is None else 3))
        tally = tally.require(definite, Status.SINGULAR)
        tally = tally.require(jnp.isfinite(residual), Status.DIVERGED)
        return z, Report(tally.status, residual, tally.steps)

    def series(self, block: Normal) -> Series:
        """The splitting of the hidden block, differentiable in it."""
        if self.splitting == "diagonal":
            return Series(
                Splitting.diagonal_of(block), jnp.ones((), block.units.dtype), jnp.int32(0)
            )
        splitting = Splitting.adaptive(
            block, _WEAK_MODE_IF_TRUNCATED if self.truncated else _WEAK_MODE
        )
        radius, passes = splitting.radius_bound(block)
        return Series(splitting, 1 + radius, splitting.passes + passes)

    def polynomial(
        self,
        system: System,
        units: Float[Array, " d"],
        diagonal: Float[Array, " d"],
        lam: Float[Array, " d"],
        visible: Int[Array, " p"] | None,
        rhs: State,
    ) -> State:
        """The truncated solution, differentiably. In `units`, `diagonal + lam` is one in value."""
        rescale = lax.rsqrt(jnp.where(units > 0, diagonal + lam, 1))
        A = Normal(system, units * rescale, lam * rescale**2)
        return self.expand(self.series(hidden_block(A, visible)), A, visible, rhs)[0]

    def expand(
        self, series: Series, A: Normal, visible: Int[Array, " p"] | None, rhs: State
    ) -> tuple[State, Bool[Array, ""]]:
        """The solution with the truncated series for A_QQ⁻¹, and whether its A_eff is regular."""
        system, units = A.system, A.units[:, None]
        start = at_zero(system, rhs)
        b = units * (system.apply_transposed(start.r) - rhs.w)
        if visible is None or len(visible) == 0:
            x, regular = self._sum(series, A, b), jnp.array(True)
        else:
            x, regular = self._eliminate(series, A, visible, b)
        w = units * x
        return State(start.r - system.weigh(system.apply(w)), w, start.c), regular

    def _eliminate(
        self, series: Series, A: Normal, visible: Int[Array, " p"], b: Vectors
    ) -> tuple[Vectors, Bool[Array, ""]]:
        block, axes, p = hidden_block(A, visible), visible_axes(A, visible), len(visible)
        coupling = A(axes)
        summed = self._sum(series, block, block.masked(jnp.hstack([coupling, b])))
        wave = axes - summed[:, :p]
        # The literal series can leave this indefinite.
        effective = inner(coupling, wave) + jnp.diag(~A.active[visible]).astype(b.dtype)
        sizes = jnp.abs(jnp.linalg.eigvalsh(lax.stop_gradient(effective)))
        regular = ~(jnp.min(sizes) < 10 * epsilon(b) * jnp.maximum(jnp.max(sizes), 1))
        return summed[:, p:] + dot(wave, jnp.linalg.solve(effective, inner(wave, b))), regular

    def _sum(self, series: Series, block: Normal, b: Vectors) -> Vectors:
        """The terms 0 to `order`, applied to b."""

        def term(s: Vectors) -> Vectors:
            return series.splitting.solve(s)[0] / series.bound

        add = jax.checkpoint(lambda _, x: x + term(b - block(x)))
        return fori_loop(0, self.order, add, term(b))

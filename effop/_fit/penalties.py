"""From `lam`, `lam_hidden` and a partition to one penalty per feature."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from effop._base.inputs import as_floats, as_indices, as_penalty, check_vector
from effop._base.ladder import Ladder
from effop._base.status import Status, first_failure, require
from effop._base.tables import Names, by_name
from effop._systems.equations import index_status, is_visible


class Penalty(eqx.Module):
    """λ = beta / alpha with both finite, so that derivatives exist from zero to infinity.

    `stiff` features have `beta = 1` and their prior variance in `alpha`. The rest have
    `alpha = 1`, or `alpha = 0` if they are dropped. Without a mask, none is stiff.
    """

    alpha: Float[Array, " d"]
    beta: Float[Array, " d"]
    stiff: Bool[Array, " d"] | None = None

    @staticmethod
    def of(lam: Float[Array, " d"]) -> "Penalty":
        dropped = jnp.isinf(lam)
        return Penalty((~dropped).astype(lam.dtype), jnp.where(dropped, 1, lam))

    @property
    def value(self) -> Float[Array, " d"]:
        return self.beta / self.alpha


class Penalties(NamedTuple):
    """The penalties and the partition as the caller gave them, and the factors they may need."""

    lam: Float[Array, "*d"]
    lam_hidden: Float[Array, "*d"] | None = None
    visible: Int[Array, " p"] | None = None
    mask: Float[Array, " d"] | None = None
    ladder: Ladder = Ladder.SAFE

    @staticmethod
    def parse(
        d: int,
        dtype: DTypeLike,
        names: Names,
        visible: Any,
        mask: Any,
        lam: Any,
        lam_hidden: Any,
        mode: str,
        targets: tuple = (),
    ) -> "Penalties":
        """Check shapes and combinations; `status` checks the values."""
        if mask is not None and visible is not None:
            raise ValueError("Give either visible or mask, not both.")
        if mask is not None and lam_hidden is None and mode == "exact":
            raise ValueError(
                "A mask needs lam_hidden in exact mode: with equal penalties it does nothing."
            )
        if mask is not None:
            mask = as_floats(by_name(mask, names, "mask"), "mask", dtype)
            check_vector(mask, "mask", d)
        lam = as_penalty(lam, "lam", d, dtype, names, targets)
        if lam_hidden is not None:
            lam_hidden = as_penalty(lam_hidden, "lam_hidden", d, dtype, names, targets)
        visible = None if visible is None else as_indices(visible, d, names=names)
        return Penalties(lam, lam_hidden, visible, mask, Ladder.for_call(lam, lam_hidden))

    @property
    def per_target(self) -> bool:
        return any(x is not None and x.ndim == 2 for x in (self.lam, self.lam_hidden))

    def predictive(self) -> "Penalties":
        """For a fit that is wanted for its predictions alone."""
        return self._replace(ladder=self.ladder | Ladder.PREDICTIVE)

    def visibility(self, d: int) -> Float[Array, " d"]:
        """The partition as a mask."""
        if self.mask is not None:
            return self.mask
        if self.visible is None:
            return jnp.ones(d, self.lam.dtype)
        return is_visible(self.visible, d).astype(self.lam.dtype)

    def status(self, d: int) -> Int[Array, ""]:
        lam, lam_hidden = self._both(d)
        statuses = [require((lam >= 0) & (lam_hidden >= 0), Status.BAD_PENALTY)]
        if self.visible is not None:
            statuses.append(index_status(self.visible, d))
        if self.mask is not None:
            hard = (self.mask == 0) | (self.mask == 1)
            statuses.append(require((self.mask >= 0) & (self.mask <= 1), Status.BAD_MASK))
            statuses.append(require(hard | (lam > 0) & (lam_hidden > 0), Status.FRACTIONAL_MASK))
        return first_failure(*statuses)

    def resolve(self, norms: Float[Array, " d"]) -> Penalty:
        """The penalty of each feature, given the norms of their columns."""
        lam, lam_hidden = self._both(len(norms))
        mask = self.visibility(len(norms))
        hard = Penalty.of(jnp.where(mask > 0.5, lam, lam_hidden))
        if self.mask is None:
            return hard
        # A bad value fails the solve, and must not reach the derivatives of the good ones.
        soft = (lam > 0) & (lam_hidden > 0) & jnp.isfinite(mask)
        mask = jnp.where(soft, mask, 1)
        variance = mask / jnp.where(soft, lam, 1) + (1 - mask) / jnp.where(soft, lam_hidden, 1)
        weak = ~(jnp.sqrt(lax.stop_gradient(variance)) * norms > 1)
        return Penalty(
            jnp.where(soft, jnp.where(weak, variance, 1), hard.alpha),
            jnp.where(soft, 1 / jnp.where(weak, 1, variance), hard.beta),
            jnp.where(soft, weak, hard.alpha == 0),
        )

    def _both(self, d: int) -> tuple[Array, Array]:
        lam_hidden = self.lam if self.lam_hidden is None else self.lam_hidden
        return jnp.broadcast_to(self.lam, d), jnp.broadcast_to(lam_hidden, d)

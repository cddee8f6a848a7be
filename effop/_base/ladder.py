"""Which ways of solving a compiled program holds. Each one costs time to compile."""

import enum
from typing import Any

import jax
import numpy as np

from effop._base.precision import is_transformed


@jax.tree_util.register_static
class Ladder(enum.Flag):
    """A program always holds a Cholesky factor. These are the rungs around it."""

    ROUGH = enum.auto()
    """Below it, for large data: the factor of a Gram matrix of rounded entries."""
    QR = enum.auto()
    """Above it. Without this rung, a program tries one factor and fails if that is poor."""
    RANK = enum.auto()
    """The rank rule, which only unpenalised columns need."""
    EXTENDED = enum.auto()
    """Residuals with extra digits, for weights that rounding would move by a few per cent."""
    PREDICTIVE = enum.auto()
    """Weights that rounding decides, if their predictions hold. Layers and losses need no more."""
    TRAINING = enum.auto()
    """Derivatives that rounding blurs, if the value held. Noise harms a run less than NaN does."""

    SAFE = QR | RANK | EXTENDED
    WHOLE = ROUGH | SAFE

    def climbed(self) -> "Ladder":
        """The rungs for a second try."""
        return self & ~Ladder.ROUGH | Ladder.SAFE

    @staticmethod
    def for_call(*penalties: Any) -> "Ladder":
        """A concrete call starts with one factor, and `run` climbs from the host if that fails."""
        return Ladder.ROUGH | (Ladder.for_penalties(*penalties) if is_transformed() else Ladder(0))

    @staticmethod
    def for_penalties(*penalties: Any) -> "Ladder":
        """Every safe rung that these may need."""
        return Ladder.SAFE & ~Ladder.RANK if all(map(_is_positive, penalties)) else Ladder.SAFE


def _is_positive(penalty: Any) -> bool:
    if penalty is None:
        return True
    return not isinstance(penalty, jax.core.Tracer) and bool(np.all(np.asarray(penalty) > 0))

"""What a hidden block and its fitted effects offer, and how `absorb=` is read."""

import abc
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from effop._base.data import Data
from effop._base.inputs import as_floats
from effop._base.result import Result, replaced
from effop._base.tables import RowIndex, check_row_indexes

Labels = tuple | None
"""The levels of a category, or the names of a kernel's columns."""


class Block(Result):
    """A term of the linear predictor that has a penalty of its own, and is eliminated exactly."""

    _labels: Labels = eqx.field(static=True, default=None, kw_only=True)
    _row_index: RowIndex | None = eqx.field(static=True, default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def _rows(self) -> int: ...

    @property
    @abc.abstractmethod
    def _unknown(self) -> tuple[str, ...]:
        """The fields that are `None`, and so are to be estimated."""

    @abc.abstractmethod
    def _summary(self, sigma: Any) -> str:
        """A line for a table of results, where the noise has this standard deviation."""

    @abc.abstractmethod
    def _parsed(self, name: str, dtype: DTypeLike, weights: Any) -> Self:
        """The same in this float type. A bad value in a concrete row that counts is refused."""

    @abc.abstractmethod
    def _status(self, weights: Float[Array, " n"] | None) -> Int[Array, ""]:
        """Whether the values are valid."""

    @abc.abstractmethod
    def _guesses(self, weights: Float[Array, " n"]) -> dict[str, Array]:
        """For each field, a value at which the block varies about as much as the noise."""

    @abc.abstractmethod
    def _new_rows(self, entry: Any, labels: Labels, name: str, rows: int) -> Self:
        """A parsed block on other rows, which the caller gave as `entry`."""

    @abc.abstractmethod
    def _joined(self, new: Self, rows: Int[Array, " k"]) -> Self:
        """The block with these of the `new` rows after its own."""


class Effects(Result):
    """What was fitted for one block."""

    labels: Labels = eqx.field(static=True, default=None, kw_only=True)

    @abc.abstractmethod
    def _predict(self, entry: Any, name: str, rows: int) -> tuple[Float[Array, "m *t"], Any]:
        """What the block adds to the predictions for new rows, and to their `Levels.gap`."""


def listed(absorb: Any) -> tuple[Block, ...]:
    """The blocks that the caller gave."""
    blocks = () if absorb is None else absorb if isinstance(absorb, list | tuple) else (absorb,)
    for block in blocks:
        if not isinstance(block, Block):
            raise ValueError(
                "absorb takes a list of blocks, such as [effop.Categories(labels)] or "
                f"[effop.Kernel(Z)], not a {type(block).__name__}."
            )
    return tuple(blocks)


def as_blocks(
    absorb: Any, data: Data, rows: RowIndex | None, estimates: bool
) -> tuple[tuple[Block, ...], tuple[Labels, ...]]:
    """Blocks that match the data, and apart from them their labels, which then compile nothing."""
    blocks, parsed = listed(absorb), []
    for number, block in enumerate(blocks):
        name = f"absorb[{number}]"
        check_rows(block._rows, name, len(data.y))
        check_row_indexes(X=rows, **{name: block._row_index})
        if block._unknown and not estimates:
            raise ValueError(
                f"{name} has a lam or a lengthscale of None, which only infer and tune estimate. "
                "Give a number, or pass their result's absorb."
            )
        parsed.append(block._parsed(name, data.y.dtype, data.weights))
    return tuple(parsed), tuple(block._labels for block in blocks)


def filled_in(absorb: Any, estimates: tuple[dict[str, Array], ...]) -> tuple[Block, ...]:
    """The caller's blocks, with an estimate in place of each `None`."""
    pairs = zip(listed(absorb), estimates, strict=True)
    return tuple(replaced(block, _row_index=None, **found) for block, found in pairs)


def entries(absorb: Any, count: int, name: str = "absorb") -> list[tuple[Any, str]]:
    """The new rows' entry for each of so many blocks, with its name for messages."""
    absorb = () if absorb is None else absorb
    if not isinstance(absorb, list | tuple) or len(absorb) != count:
        raise ValueError(
            f"The model has {count} absorbed blocks, so {name} must be a list with {count} "
            "entries: the new rows' labels or Z for each block, in order."
        )
    return [(entry, f"{name}[{number}]") for number, entry in enumerate(absorb)]


def check_rows(found: int, name: str, rows: int) -> None:
    """Refuse a block that is not as long as X."""
    if found != rows:
        raise ValueError(f"{name} must have {rows} rows, as X has, not {found}.")


def as_scalar(lam: Any, name: str, dtype: DTypeLike) -> Any:
    """A block's penalty, or `None`."""
    if lam is not None and (lam := as_floats(lam, f"The lam of {name}", dtype)).shape:
        raise ValueError(f"The lam of {name} must be a scalar, not of shape {lam.shape}.")
    return lam


def variance_text(sigma: Any, lam: Any) -> str:
    """The prior variance `σ²/lam` of a block's effects, for each target."""
    return ", ".join(f"{x:.4g}" for x in np.ravel(sigma) ** 2 / float(lam))

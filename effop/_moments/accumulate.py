"""`moments`: of rows in memory, of a file on disk, or of a stream of batches."""

import contextlib
import itertools
import mmap
import operator
import os
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import jax
import numpy as np

from effop._base.call import progress_bar, run
from effop._base.data import Data, centred, in_type, read_rows
from effop._base.inputs import as_table
from effop._base.padding import doubled_to, extended
from effop._base.precision import float_type, is_transformed
from effop._base.status import checked_result
from effop._base.tables import Header, positions
from effop._moments.moments import Moments, moments_of_rows

_BATCH_ENTRIES = 2**22  # a larger copy gets fresh memory each time, at the cost of its Gram
_LEAST_ROWS = 64
_FAN_IN = 64  # merges per running sum: rounding grows with each, so they are nested


def moments(X: Any, y: Any = None, sample_weight: Any = None, *, progress: bool = False) -> Moments:
    """The sufficient statistics of weighted rows, for `solve_moments`.

    It is differentiable in arrays. Files and streams are read once, a batch at a time.

    Args:
        X: (n, d) features: an array, a data frame, a `numpy.memmap`, or the path of a `.npy` file.
            Or an iterable of batches, each `X`, `(X, y)` or `(X, y, sample_weight)`.
        y: (n,) or (n, t) targets, or their path; `None` for unlabelled rows.
        sample_weight: (n,) weights, or their path. Rows of weight zero are ignored.
        progress: whether to show a progress bar over a file or a stream. It needs `tqdm`.

    >>> import effop
    >>> batches = (([[x], [x + 1.0]], [2 * x, 2 * x + 2.0]) for x in range(0, 10, 2))
    >>> m = effop.moments(batches)
    >>> float(m.count), round(float(effop.solve_moments(m, lam=0.0).coef[0]), 3)
    (10.0, 2.0)
    """
    X, y, sample_weight = (
        np.load(x, mmap_mode="r") if isinstance(x, str | os.PathLike) else x
        for x in (X, y, sample_weight)
    )
    if isinstance(X, np.lib.npyio.NpzFile):
        X.close()
        raise ValueError("An .npz archive cannot be memory-mapped. Save X alone with numpy.save.")
    if isinstance(X, np.memmap) and X.ndim == 2 and len(X):
        return _accumulate(_mapped_batches(X, y, sample_weight), len(X), progress)
    if not _is_stream(X):
        data, header = _as_rows(X, y, sample_weight)
        return _batch_moments(data, header)._named(header)
    if y is not None or sample_weight is not None:
        raise ValueError("With an iterable of batches, y and sample_weight go inside each batch.")
    return _accumulate(X, None, progress)


def _is_matrix(x: Any) -> bool:
    return len(getattr(x, "shape", ())) == 2


def _is_stream(X: Any) -> bool:
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        return _is_matrix(first[0] if isinstance(first, list | tuple) and first else first)
    return isinstance(X, Iterable) and not hasattr(X, "shape")


def _as_rows(
    X: Any, y: Any = None, sample_weight: Any = None, *, like: Header | None = None
) -> tuple[Data, Header]:
    data, header = read_rows(X, y, sample_weight, like=like)
    if like is not None and like.features and header.features and X.shape[1] > len(like.features):
        positions(as_table(X, "X").names or (), like.features, "The first batch lacks the columns")
    dtype = float_type(*data[:3])
    data = centred(data, dtype) if is_transformed() else data
    return in_type(data, dtype), header


def _batch_moments(data: Data, header: Header) -> Moments:
    def compute(data: Data) -> Moments:
        dtype = float_type(data.X) if data.y is None else data.y.dtype
        return checked_result(moments_of_rows(data, dtype))

    return run(compute, data, header=header)


def _accumulate(batches: Iterable, total_rows: int | None, progress: bool) -> Moments:
    sums: dict[int, Moments] = {}  # level k holds groups of _FAN_IN**k pieces
    usual_rows, header, counter, done = None, None, itertools.count(1), 0
    with _row_counter(total_rows) if progress else contextlib.nullcontext() as bar:
        for index, batch in enumerate(batches):
            start = done
            try:
                data, names = _as_rows(*_unpack(batch), like=header)
                rows = data.X.shape[0]
                usual_rows, header = usual_rows or rows, header or names
                for piece in _pieces(data if rows == usual_rows else _padded(data)):
                    _carry(sums, _batch_moments(piece, header), next(counter))
                    start += piece.X.shape[0]
            except ValueError as error:
                error.add_note(
                    f"This happened in batch {index}, counting from zero. Rows are counted from "
                    f"row {start} of the whole."
                )
                raise
            done += rows
            if bar is not None:
                bar.update(rows)
    if not sums:
        raise ValueError("The iterable gave no batches. A generator can be read only once.")
    return reduce(operator.add, (sums[level] for level in sorted(sums)))._named(header)


def _carry(sums: dict[int, Moments], part: Moments, seen: int, level: int = 0) -> None:
    """Add to a level's running sum, and pass a full one up, as a counter carries a digit."""
    if level in sums:
        part = sums.pop(level) + part
    if seen % _FAN_IN:
        sums[level] = part
    else:
        _carry(sums, part, seen // _FAN_IN, level + 1)


def _unpack(batch: Any) -> tuple:
    parts = isinstance(batch, tuple) or (isinstance(batch, list) and batch and _is_matrix(batch[0]))
    if not parts:
        return (batch,)
    if not 1 <= len(batch) <= 3:
        raise ValueError(
            f"A batch must be X, (X, y) or (X, y, sample_weight), not {len(batch)} items."
        )
    return tuple(batch)


def _padded(data: Data) -> Data:
    """Weightless rows up to a power of two, so that ragged batches share their compilations."""
    X, y, weights, origin = data
    if not all(x is None or isinstance(x, np.ndarray) for x in (X, y, weights)):
        return data
    if weights is None:
        weights = np.ones(len(X), float_type(X) if y is None else y.dtype)
    rows = max(doubled_to(len(X)), _LEAST_ROWS)
    return Data(extended(X, rows), extended(y, rows), extended(weights, rows), origin)


def _row_slices(n: int, d: int) -> Iterator[slice]:
    # A batch shorter than d would cost more to merge than to compute.
    size = max(_BATCH_ENTRIES // max(d, 1), d)
    return (slice(start, start + size) for start in range(0, max(n, 1), size))


def _pieces(data: Data) -> Iterable[Data]:
    """A batch on the host, in pieces that are cheap to copy to the device."""
    if not isinstance(data.X, np.ndarray):
        return [data]
    return (
        Data(*jax.tree.map(operator.itemgetter(rows), data[:3]), data.origin)  # type: ignore[call-arg]
        for rows in _row_slices(*data.X.shape)
    )


def _mapped_batches(X: np.memmap, y: Any, weights: Any) -> Iterator[tuple]:
    n, d = X.shape
    arrays = [x if x is None else np.asanyarray(x) for x in (X, y, weights)]
    for name, x in zip(("y", "sample_weight"), arrays[1:], strict=True):
        if x is not None and x.shape[:1] != (n,):
            raise ValueError(f"{name} must have {n} rows, as X has, not shape {x.shape}.")
    for rows in _row_slices(n, d):
        yield tuple(x if x is None else _read(x, rows) for x in arrays)


def _read(x: np.ndarray, rows: slice) -> np.ndarray:
    """A copy of some rows. Mapped pages would stay resident, so hand them back to the system."""
    batch = x[rows].astype(x.dtype.newbyteorder("="), order="C")
    # A copy-on-write map would lose its changes.
    if isinstance(x, np.memmap) and x.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        owner: Any = x
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
    return batch


def _row_counter(total_rows: int | None) -> Any:
    return progress_bar(total=total_rows, unit=" rows", unit_scale=True, desc="moments")

"""A regression's rows: read, checked against each other, and brought to one float type."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from effop._base.inputs import as_table, check_matrix, check_targets, check_vector
from effop._base.precision import (
    FLOAT32,
    FLOAT64,
    available,
    blurred_column,
    cast,
    far_origin,
    float_type,
    is_transformed,
    split_origin,
)
from effop._base.status import EffopError, Status
from effop._base.tables import Header, Names, check_row_indexes
from effop._linalg.sparse import Entries
from effop._xla.sharding import gathered


class Origin(NamedTuple):
    """What was taken from X, (d,), and from y, () or (t,). Both are exact in float32."""

    x: Any
    y: Any


class Data(NamedTuple):
    """Checked rows. `X` keeps its own dtype, to be cast chunk by chunk; `y` sets the float type."""

    X: Any
    y: Any
    weights: Any
    origin: Origin | None = None


def read_rows(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    sparse: bool = False,
    like: Header | None = None,
    columns: int | None = None,
    suffix: str = "",
) -> tuple[Data, Header]:
    """Features, any targets and any weights that agree in their rows, still in their own types.

    Frames are aligned with the names in `like`. `suffix` follows X and y in messages.
    """
    like, tables = like or Header(), {}
    features = tables["X" + suffix] = as_table(X, "X" + suffix, like.features, sparse)
    check_matrix(features.values, "X" + suffix, columns)
    n, targets = features.values.shape[0], None
    if y is not None:
        table = tables["y" + suffix] = as_table(y, "y" + suffix, like.targets)
        y, targets, _ = table
        check_targets(y, "y" + suffix, n)
    if sample_weight is not None:
        table = tables["sample_weight"] = as_table(sample_weight, "sample_weight")
        sample_weight = table.values
        check_vector(sample_weight, "sample_weight", n)
    check_row_indexes(**{name: table.row_index for name, table in tables.items()})
    header = Header(features.names, targets, features.row_index)
    return Data(features.values, y, sample_weight), header


def as_data(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    intercept: bool,
    sparse: bool = False,
    centre_y: bool = True,
    kept: bool = False,
) -> tuple[Data, Header]:
    """Labelled rows to fit. If they are `kept`, a transformation may round them later."""
    if y is None:
        raise ValueError(
            "y is missing: give the targets, of shape (n,) or (n, t). Moments cannot stand in for "
            "the rows here."
        )
    data, header = read_rows(X, y, sample_weight, sparse=sparse)
    dtype = float_type(*data[:3])
    if not intercept and dtype == FLOAT32:
        _refuse_blurred(data.X, "X", header.features, data.weights)
    if intercept and (kept or is_transformed()):
        data = centred(data, dtype, centre_y)
    else:
        header = header._replace(origin=far_origin(data.X, data.weights))
    return in_type(data, dtype), header


def in_type(data: Data, dtype: DTypeLike) -> Data:
    """The same rows, to be computed in `dtype`."""
    X, y, weights, origin = data
    if X.dtype == FLOAT64 and dtype == FLOAT32:
        X = cast(X, dtype)
    y, weights = (None if x is None else cast(x, dtype) for x in (y, weights))
    return Data(X, y, weights, origin and Origin(*(cast(x, dtype) for x in origin)))


def centred(data: Data, dtype: DTypeLike, centre_y: bool = True) -> Data:
    """Host columns that lie far from zero, moved to it where float32 is to hold them."""
    X, y, weights, _ = data
    X, x_origin = split_origin(X, dtype, weights)
    y, y_origin = split_origin(y, dtype, weights) if centre_y else (y, None)
    if x_origin is None and y_origin is None:
        return data
    origin = Origin(
        np.zeros(X.shape[1]) if x_origin is None else x_origin,
        np.zeros(() if y is None else y.shape[1:]) if y_origin is None else y_origin,
    )
    return Data(X, y, weights, origin)


def with_targets(data: Data, y: Any, intercept: bool) -> Data:
    """The same features and weights, beside other targets."""
    dtype, (X, _, weights, origin) = available(data.y.dtype), data
    y, y_origin = split_origin(y, dtype, weights) if intercept else (y, None)
    if origin is not None or y_origin is not None:
        origin = Origin(
            np.zeros(X.shape[1], dtype) if origin is None else origin.x,
            np.zeros(y.shape[1:], dtype) if y_origin is None else cast(y_origin, dtype),
        )
    return Data(X, cast(y, dtype), weights, origin)


def owned[T](tree: T) -> T:
    """Copies of the host arrays. JAX would share their memory, and the caller may change them."""
    return jax.tree.map(lambda x: x.copy("K") if _can_change(x) else x, tree)


def _can_change(x: Any) -> bool:
    return isinstance(x, np.ndarray) and (x.flags.writeable or isinstance(x.base, np.ndarray))


def _refuse_blurred(X: Any, name: str, names: Names, weights: Any) -> None:
    if (column := blurred_column(X, weights)) is not None:
        raise ValueError(
            f"{_column(column, names, name)} varies little around a large value, which float32 "
            "cannot resolve, and without an intercept it cannot be centred. Fit an intercept, or "
            "turn on jax.enable_x64."
        )


def _column(column: int, names: Names, name: str) -> str:
    return f"Column {column if names is None else repr(names[column])} of {name}"


def concrete(*arrays: Any) -> list | None:
    """NumPy's arrays, unless one is traced."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    return [None if x is None else np.asarray(gathered(x)) for x in arrays]


def refuse_rows(bad: Any, weights: Any, complaint: str, status: Status) -> None:
    """Raise for the first concrete row that is bad and counts."""
    if (known := concrete(bad, weights)) is not None:
        bad = known[0] if weights is None else known[0] & (known[1] > 0)
        if bad.any():
            raise EffopError(status, f"{complaint} in row {bad.argmax()}.")


def locate_bad_value(data: Data, header: Header, suffix: str = "") -> str | None:
    """A sentence that points to the first bad weight, NaN or inf among concrete rows that count."""
    X, y, weights, _ = data
    if weights is not None and (bad := ~((weights >= 0) & (weights < np.inf))).any():
        return f"The first bad weight is in row {int(bad.argmax())}."
    for x, name, names in (X, "X" + suffix, header.features), (y, "y" + suffix, header.targets):
        if x is not None and (place := _first_non_finite(x, weights)) is not None:
            where = name if x.ndim == 1 else _column(place[1], names, name)
            return f"{where} is missing, NaN or inf in row {place[0]}."
    return None


def _first_non_finite(x: Any, weights: Any) -> tuple[int, int] | None:
    if isinstance(x, Entries):
        values, rows, columns = map(np.asarray, (x.values, x.rows, x.columns))
        bad = ~np.isfinite(values)
        if weights is not None:
            bad &= np.append(weights, 0)[rows] > 0
        run, slot = np.unravel_index(bad.argmax(), bad.shape) if bad.size else (0, 0)
        return (int(rows[run, 0]), int(columns[run, slot])) if bad.any() else None
    xp = x.__array_namespace__()
    bad = ~xp.isfinite(x[:, None] if x.ndim == 1 else x)
    if weights is not None:
        bad = bad & (weights > 0)[:, None]
    if not bad.any():
        return None
    column = int(bad.any(axis=0).argmax())
    return int((bad & (np.arange(bad.shape[1]) == column)[None]).any(axis=1).argmax()), column

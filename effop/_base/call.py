"""The boundary of every public call: its float type, its second try, its error and its bar."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from effop._base.data import Data, in_type, locate_bad_value, owned
from effop._base.ladder import Ladder
from effop._base.precision import (
    DOUBLES,
    FLOAT64,
    cast,
    float64_scope,
    for_float64,
    is_transformed,
    on_host,
)
from effop._base.status import EffopError, Status
from effop._base.tables import Header

_POOR_FACTOR = {Status.ILL_CONDITIONED, Status.ILL_CONDITIONED_GRAM}
# What float32's rounding or range can cause in a problem that is sound. `SEPARABLE` is not among
# them: float64 would take the rounding of tied rows for an overlap of the classes.
_OUT_OF_DIGITS = {
    Status.NON_FINITE_DATA,
    Status.ILL_CONDITIONED,
    Status.SINGULAR,
    Status.STEP_LIMIT,
    Status.NEWTON_STEP_LIMIT,
    Status.UNRESOLVED_LOSS,
    Status.UNRESOLVED_BLOCK,
}


def run[T](
    compute: Callable[..., T],
    *inputs: Any,
    header: Header | None = None,
    accurate: Callable[[T], Any] = lambda result: True,
) -> T:
    """`compute(*inputs)`, in float64 if an input is, and done with the caller's buffers.

    If float32 fails on labelled rows, or its result is not `accurate`, float64 takes over. Moments
    and matrices get no such second try: they lost their digits when they were rounded.
    """
    if is_transformed():
        return compute(*owned(inputs))
    compute, leaves = partial(_climb, compute), jax.tree.leaves(inputs)
    wide = any(x.dtype in DOUBLES for x in leaves if hasattr(x, "dtype"))
    try:
        result = _in_float64(compute, inputs) if wide else compute(*inputs)
        if any(isinstance(x, np.ndarray) and x.ndim for x in leaves):
            jax.block_until_ready(result)
        if wide or accurate(result) or not _labelled(inputs):
            return result
    except EffopError as error:
        if error.status in (Status.NON_FINITE_DATA, Status.BAD_WEIGHT):
            for rows, suffix in zip(_rows(inputs), ("", "_val"), strict=False):
                if place := locate_bad_value(rows, header or Header(), suffix):
                    raise EffopError(error.status, place) from None
        if wide or error.status not in _OUT_OF_DIGITS or not _labelled(inputs):
            raise
    return _in_float64(compute, jax.tree.map(_widened, inputs, is_leaf=_is_data))


def progress_bar(*iterable: Any, **options: Any) -> Any:
    """`tqdm(*iterable, **options)`, imported on demand, since it is optional."""
    try:
        from tqdm import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm.") from error
    return tqdm(*iterable, **options)


def _climb[T](compute: Callable[..., T], *inputs: Any) -> T:
    """Try one factor, and compile the rest of the ladder only for data that need it."""
    try:
        return compute(*inputs)
    except EffopError as error:
        leaves, structure = jax.tree.flatten(inputs, is_leaf=lambda x: isinstance(x, Ladder))
        short = [isinstance(x, Ladder) and Ladder.QR not in x for x in leaves]
        if error.status not in _POOR_FACTOR or not any(short):
            raise
    leaves = [x.climbed() if climbs else x for x, climbs in zip(leaves, short, strict=True)]
    return compute(*jax.tree.unflatten(structure, leaves))


def _in_float64[T](compute: Callable[..., T], inputs: tuple) -> T:
    # JAX remembers the type it gave each NumPy array, whatever the setting. A view is new to it.
    inputs = jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, inputs)
    with float64_scope():
        result = jax.block_until_ready(compute(*for_float64(inputs)))
    # While x64 is off, a float64 JAX array makes later `jnp` calls warn. NumPy's does not.
    return result if jax.dtypes.canonicalize_dtype(float) == FLOAT64 else on_host(result)


def _is_data(x: Any) -> bool:
    return isinstance(x, Data)


def _rows(inputs: tuple) -> list[Data]:
    return list(filter(_is_data, jax.tree.leaves(inputs, is_leaf=_is_data)))


def _labelled(inputs: tuple) -> bool:
    return any(rows.y is not None for rows in _rows(inputs))


def _widened(x: Any) -> Any:
    # X keeps its type, which tells the rank rule how coarsely it was rounded.
    if _is_data(x):
        return in_type(x, FLOAT64)
    return cast(x, FLOAT64) if eqx.is_inexact_array(x) and not isinstance(x, np.generic) else x

"""Solve with a sparse hidden block by SciPy's LU, where its values are known.

MINRES takes at least as many steps as the graph is long, and XLA has no sparse factorisation.
"""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph", "scipy.sparse.linalg"]  # slow to import

from typing import Any

import numpy as np
from scipy.sparse import diags_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from effop._matrix.hermitian import SparseMatrix
from effop._solvers.factor import TRUSTED
from effop._solvers.minres import BALANCING_STEPS
from effop._xla.platforms import fits
from effop._xla.sharding import gathered

# MINRES takes some ten steps for each level of the graph, and an entry of a sparse product costs
# as much as ten operations of a factorisation.
_COST_OF_A_LEVEL = 100
_ROUNDINGS = 10  # in each entry of the balanced block
_DOMINANT = 0.499  # of its row: a half, less rounding
_PIVOT = 0.1  # of its column's largest entry, from which the diagonal is taken


def host_response(A: SparseMatrix, visible: Any, lam_hidden: Any) -> np.ndarray | None:
    """`A_QQ⁻¹ A_QP`, (d, p); or `None`, to leave a costly, singular or bad block to MINRES."""
    visible, lam_hidden = map(np.asarray, gathered((visible, lam_hidden)))
    dtype, H = A.stored.dtype, A.on_host().tocsr()
    valid = np.all((visible >= 0) & (visible < H.shape[0])) and np.isfinite(H.data).all()
    if not valid:
        return None
    H = H.astype(np.promote_types(dtype, float)) / 2
    H = H + H.conj().T
    # What no path joins to a visible variable has no response, even if it is singular.
    parts = connected_components(abs(H), directed=False)[1]
    kept = np.isin(parts, parts[visible]) & np.isfinite(lam_hidden)
    kept[visible] = False
    rows = H[kept]
    K = rows[:, kept] + diags_array(np.broadcast_to(lam_hidden, len(kept))[kept].astype(float))
    if not kept.any() or not _factors_faster(K, len(visible)):
        return None
    if (x := _solved(K, rows[:, visible].toarray(), float(np.finfo(dtype).eps))) is None:
        return None
    response = np.zeros((len(kept), len(visible)), dtype)
    response[kept] = x
    return response


def _factors_faster(K: Any, columns: int) -> bool:
    """By the rows' widths in a banded order, which overstate the fill of SuperLU's own order."""
    q, entries = K.shape[0], K.tocoo()
    places = np.argsort(reverse_cuthill_mckee(K, symmetric_mode=True))
    widths = np.ones(q)
    np.maximum.at(widths, entries.row, 1.0 + places[entries.row] - places[entries.col])
    iterating = _COST_OF_A_LEVEL * q / widths.mean() * K.nnz * columns
    return np.sum(widths**2) <= iterating and fits(int(widths.sum()), K.dtype)


def _solved(K: Any, b: np.ndarray, eps: float) -> np.ndarray | None:
    """`K⁻¹b`, unless entries that were rounded to `eps` leave it undecided."""
    sizes, units = abs(K), np.ones(len(b))
    for _ in range(BALANCING_STEPS):  # Ruiz's iteration
        sums = units * (sizes @ units)
        units /= np.sqrt(np.where(sums > 0, sums, 1))
    scale = diags_array(units)
    # The symmetric order has half the fill, and a dominant diagonal keeps the pivots within it.
    dominant = np.all(np.abs(K.diagonal()) >= _DOMINANT * sizes.sum(axis=1))
    options = {"ColPerm": "MMD_AT_PLUS_A", "DiagPivotThresh": _PIVOT, "SymmetricMode": True}
    try:
        factor = splu((scale @ K @ scale).tocsc(), options=options if dominant else None)
    except RuntimeError:  # exactly singular
        return None
    with np.errstate(all="ignore"):
        probe = factor.solve(np.random.default_rng(0).normal(size=len(b)))
        gain = np.linalg.norm(factor.solve(probe / np.linalg.norm(probe)))
    if not _ROUNDINGS * eps * gain < TRUSTED:
        return None
    return units[:, None] * factor.solve(units[:, None] * b)

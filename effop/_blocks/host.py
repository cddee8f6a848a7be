"""Factor the categories' Schur complement C (`levels.py`) with SciPy, where its values are known.

XLA has no sparse product, and a dense cross-table costs m² for each level of the largest factor.
"""

__lazy_modules__ = ["scipy.linalg", "scipy.sparse", "scipy.sparse.linalg"]  # slow to import

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from scipy.linalg import lapack
from scipy.sparse import csr_array, diags_array, triu
from scipy.sparse.linalg import aslinearoperator, cg

from effop._base.data import concrete
from effop._blocks.levels import FACTORED_LEVELS, largest_first

_SMALL_TABLE = 2**22  # entries: up to here, a dense cross-table is cheap
_LEAST_PIVOT = 1e-10  # of the scaled C, where rounding leaves about 1e-13
# A factor is not worth more than this many products for each row, if on a sample of the largest
# factor's levels, conjugate gradients gain six digits in so many steps.
_COSTLY, _SAMPLE, _FEW_STEPS = 4, 16, 12


class _Factor(NamedTuple):
    codes: np.ndarray
    values: np.ndarray  # times the roots of the weights
    lam: np.ndarray  # for each level


def host_root(blocks: Sequence[Any], weights: Any, dtype: DTypeLike) -> Any:
    """W with `W @ W.T` a generalised inverse of C; or `None`, to leave C to `Levels`."""
    blocks = [blocks[k] for k in largest_first(blocks)]
    m = sum(block.levels for block in blocks[1:])
    if not 0 < m <= FACTORED_LEVELS or m * blocks[0].levels <= _SMALL_TABLE:
        return None
    factors: Any = [_read(block, weights) for block in blocks]
    if None in factors or _iterates_faster(factors):
        return None
    gram, N, units = _scaled_parts(factors)
    C = triu(gram - N.T.tocsr() @ N).toarray(order="F")
    # Pivoted Cholesky. The levels that it leaves out are redundant, and get no effect.
    R, order, rank, _ = lapack.dpstrf(C, _LEAST_PIVOT, overwrite_a=True)
    root, kept = np.zeros((m, m), dtype), order[:rank] - 1
    if rank:
        root[kept, :rank] = units[kept, None] * lapack.dtrtri(R[:rank, :rank])[0]
    return root


def _read(block: Any, weights: Any) -> _Factor | None:
    """Nothing, if a value is traced or bad."""
    if (known := concrete(block._codes, block.slope, block.lam, weights)) is None:
        return None
    codes, slope, lam, weights = known
    values = np.full(len(codes), float(np.isfinite(lam)))
    with np.errstate(all="ignore"):
        values = values if slope is None else values * slope
        if weights is not None:
            values = np.where(weights == 0, 0, np.sqrt(weights, dtype=float) * values)
    penalties = np.full(block.levels, lam if np.isfinite(lam) else 1, float)
    valid = lam >= 0 and np.isfinite(values).all()
    return _Factor(codes.clip(0, block.levels - 1), values, penalties) if valid else None


def _scaled_parts(factors: list[_Factor]) -> tuple[Any, Any, np.ndarray]:
    """G and N with `G − NᵀN` equal to C, for the units that give G a unit diagonal."""
    n, ways = len(factors[0].codes), len(factors) - 1
    units = [
        np.where(
            (squares := np.bincount(f.codes, f.values**2, len(f.lam)) + f.lam) > 0, squares, np.inf
        )
        ** -0.5
        for f in factors
    ]
    first, *rest = (
        f._replace(values=f.values * u[f.codes]) for f, u in zip(factors, units, strict=True)
    )
    starts = np.cumsum([0, *(len(f.lam) for f in rest)], dtype=np.int32)
    places = np.stack([f.codes + start for f, start in zip(rest, starts, strict=False)], axis=1)
    values, m = np.stack([f.values for f in rest], axis=1), starts[-1]
    Z = csr_array((values.ravel(), places.ravel(), np.arange(n + 1, dtype=np.int32) * ways), (n, m))
    cells = np.repeat(first.codes, ways), places.ravel()
    N = csr_array(((first.values[:, None] * values).ravel(), cells), (len(first.lam), m))
    scale = np.concatenate(units[1:])
    penalties = diags_array(np.concatenate([f.lam for f in rest]) * scale**2)
    return Z.T.tocsr() @ Z + penalties, N, scale


def _iterates_faster(factors: list[_Factor]) -> bool:
    """Whether the design is so well connected that C is costly to form, and quick to iterate on."""
    rows = np.flatnonzero(factors[0].codes % _SAMPLE == 0)
    gram, N, _ = _scaled_parts([_Factor(f.codes[rows], f.values[rows], f.lam) for f in factors])
    if np.sum(np.diff(N.indptr).astype(float) ** 2) <= _COSTLY * len(rows):
        return False
    C = aslinearoperator(gram) - aslinearoperator(N.T) @ aslinearoperator(N)
    probe = C @ np.random.default_rng(0).normal(size=C.shape[0])
    return cg(C, probe, rtol=1e-6, maxiter=_FEW_STEPS)[1] == 0

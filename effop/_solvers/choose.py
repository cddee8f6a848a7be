"""The default method, and the combinations that a method refuses."""

from typing import Any

from effop._solvers.base import Method
from effop._solvers.direct import Direct, held_entries, matrix_side
from effop._solvers.iterative import CG
from effop._systems.base import System
from effop._xla.platforms import fits

_LARGEST_DIRECT_SIDE = 8192  # beyond it, a Gram matrix costs more than CG usually does


def check_method(method: Any) -> None:
    """Refuse anything that is not a method object."""
    if method is not None and not isinstance(method, Method):
        raise ValueError(
            f"method must be None, Direct(), Neumann(), FixedPoint() or CG(), not {method!r}."
        )


def check_partition(method: Method | None, visible: Any, mask: Any) -> None:
    """Refuse a method whose blocks the caller's partition does not give."""
    if method is None or not method.needs_blocks:
        return
    if mask is not None:
        raise ValueError(
            f"{type(method).__name__} needs visible indices: a mask leaves no block of fixed "
            "size. Use Direct() or CG()."
        )
    if method.truncated and visible is None:
        raise ValueError("A series of fixed order expands the hidden block, so it needs visible.")


def choose_method(method: Method | None, system: System) -> Method:
    """The caller's method if it can run, or the one that suits the system's size and layout."""
    if method is None:
        large = matrix_side(system) > _LARGEST_DIRECT_SIDE and not system.squared
        return (
            CG()
            if system.sparse or large or not fits(held_entries(system), system.dtype)
            else Direct()
        )
    if isinstance(method, Direct) and system.sparse:
        raise ValueError("Direct() needs dense X. Use method=CG(), or pass a dense array.")
    return method

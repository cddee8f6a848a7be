"""What every public result does: print its numbers, carry names, and let its methods be jitted."""

import dataclasses
import textwrap
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool

from effop._base.status import Status
from effop._base.tables import Header, Names
from effop.stored import Stored

_SHOWN = 20  # entries of a field


class Result(Stored):
    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._shown()}
        lines = [f"{name}={_text(name, x)}," for name, x in values.items() if x is not None]
        return f"{type(self).__name__}(\n{textwrap.indent(chr(10).join(lines), '  ')}\n)"

    def _shown(self) -> list[str]:
        """The attributes to print."""
        return [f.name for f in dataclasses.fields(self) if f.repr and not f.name.startswith("_")]

    def __hash__(self) -> int:
        # `jax.jit(result.method)` hashes the result, and arrays have no hash.
        return id(self)


class Checked(Result):
    """A result with a `status`."""

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the computation succeeded."""
        return self.status == 0  # type: ignore[attr-defined]


class Named(Checked):
    """A result that knows its data's column names. They are static, so `jit` gets it unnamed."""

    feature_names: Names = eqx.field(static=True, default=None, kw_only=True)
    target_names: Names = eqx.field(static=True, default=None, kw_only=True)

    @property
    def _header(self) -> Header:
        return Header(self.feature_names, self.target_names)

    def _named(self, header: Header | None = None) -> Self:
        features, targets, *_ = header or Header()
        if features is self.feature_names and targets is self.target_names:
            return self
        return replaced(self, feature_names=features, target_names=targets)


def replaced[R: "Result"](result: R, **changes: Any) -> R:
    """`dataclasses.replace` without a module's checks, which take as long as a small solve."""
    changed = object.__new__(type(result))
    vars(changed).update(vars(result), **changes)
    return changed


def names_at(names: Names, indices: Any) -> Names:
    """Some of the names, if both they and the indices are known."""
    if names is None or indices is None or isinstance(indices, jax.core.Tracer):
        return None
    return tuple(names[j] for j in indices.tolist()) if indices.ndim == 1 else None


def _text(name: str, value: Any) -> str:
    if isinstance(value, tuple) and len(value) > _SHOWN:
        return f"({', '.join([*map(repr, value[:3]), '...', *map(repr, value[-3:])])})"
    if isinstance(value, jax.core.Tracer) or not eqx.is_array(value):
        return repr(value)
    if name == "status" and value.shape == () and value.dtype.kind == "i":
        return Status(int(value)).name
    return np.array2string(
        np.asarray(value), precision=5, separator=", ", threshold=_SHOWN, prefix=name + "="
    )

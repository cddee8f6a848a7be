"""Arrays that lie on many devices: Explicit and Auto meshes, and the inside of `shard_map`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def _mesh_of(tree: Any) -> AbstractMesh:
    context = jax.sharding.get_abstract_mesh()
    meshes = (context, *(kind.sharding.mesh for kind in _types(tree)))
    return next((mesh for mesh in meshes if not mesh.empty), context)


def _split_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """The mesh axes that data may be split over. Inside `shard_map`, a manual axis is local."""
    return tuple(a for a, size in mesh.shape.items() if size > 1 and a not in mesh.manual_axes)


def is_sharded(X: Any) -> bool:
    """Whether X may be split over devices. While tracing, an Auto mesh does not say how."""
    return bool(_split_axes(_mesh_of(X)))


def in_shard_map() -> bool:
    """Whether values may differ between shards, and their types say so."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(tree: Any) -> frozenset[str]:
    """The axes of the caller's `shard_map` along which any of these arrays varies."""
    return frozenset().union(*(kind.manual_axis_type.varying for kind in _types(tree)))


def vary[T](tree: T, axes: frozenset[str]) -> T:
    """The same values, typed as varying along these axes of the caller's `shard_map`."""

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def any_sharding[F: Callable[..., Any]](function: F, rows_of: str | None = None) -> F:
    """Let a function, just below its `jax.jit`, take arrays however they are sharded.

    On an Explicit mesh the compiler chooses the layouts inside, and the results are replicated,
    unless `rows_of` names an argument whose rows they follow. Inside `shard_map`, the arguments
    all vary alike, so that loops and derivative rules see one type.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        mesh = _mesh_of((args, kwargs))
        if not mesh.explicit_axes and not mesh.manual_axes:
            return function(*args, **kwargs)
        arrays, static = eqx.partition((args, kwargs), eqx.is_array)

        def call(arrays: Any) -> Any:
            args, kwargs = eqx.combine(vary(arrays, varying_axes(arrays)), static)
            return function(*args, **kwargs)

        if not mesh.explicit_axes:
            return call(arrays)
        spec = P()
        if rows_of is not None:
            rows = inspect.signature(function).bind(*args, **kwargs).arguments[rows_of]
            if isinstance(rows, jax.Array):
                spec = P(*jax.typeof(rows).sharding.spec[:1])
        with jax.sharding.use_abstract_mesh(mesh):
            layout = NamedSharding(mesh, spec)
            return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=layout)(
                arrays
            )

    return wrapped  # type: ignore[return-value]


def shard_count(X: Any, length: int) -> int:
    """Into how many equal shares an axis of this length may have been split.

    An axis of the mesh that is still Explicit is outside `any_sharding`, which replicates results.
    """
    mesh, count = _mesh_of(X), 1
    for axis in _split_axes(mesh):
        if length and length % (count * mesh.shape[axis]) == 0 and axis in mesh.auto_axes:
            count *= mesh.shape[axis]
    return count


def on_shards[T](function: Callable[..., T], arrays: Sequence, axes: Sequence[int | None]) -> T:
    """`function(*shares)` for each share, stacked along a new first axis.

    The compiler would gather an axis that a loop slices. Here the loop slices within the shares,
    so the arrays stay where they are: split along that axis, along a batch's, or not at all.
    """
    count = shard_count(arrays[0], arrays[0].shape[axes[0]])

    def shares(x: Any, axis: int | None) -> Any:
        if x is None or axis is None:
            return x
        return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])

    return jax.vmap(function, tuple(axes))(*map(shares, arrays, axes, strict=False))


def on_device[T](tree: T) -> T:
    """JAX arrays in place of the host's. `jax.device_put` refuses those that span hosts."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def gathered[T](tree: T) -> T:
    """Arrays that span hosts, as whole NumPy arrays on each. Every process must ask alike."""

    def whole(x: Any) -> Any:
        if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or x.is_fully_addressable:
            return x
        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(whole, tree)

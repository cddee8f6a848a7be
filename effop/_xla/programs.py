"""How functions become compiled programs, and what they do differently under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from effop._xla.derivatives import unless_differentiated
from effop._xla.loops import map_chunks
from effop._xla.sharding import any_sharding, in_shard_map, is_sharded

_CACHED_ENTRIES = 2**19
_KEPT_PROGRAMS = 64


def compiled(*static: str, rows_of: str | None = None) -> Callable[[Callable], Callable]:
    """`jax.jit` with these `static` arguments, for arrays of `any_sharding`.

    Each compiled program holds hundreds of memory maps, and Linux ends a process at 65,530. JAX
    would keep a program for every shape, so here only those used last are kept.
    """

    def decorate(function: Callable) -> Callable:
        inner = any_sharding(function, rows_of)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((args, kwargs))
            shapes = tuple(getattr(x, "shape", None) for x in leaves)
            program = _program(inner, static, (structure, shapes))
            placed = next((x for x in leaves if _is_placed(x)), None)
            if placed is None:
                return program(*args, **kwargs)
            with jax.default_device(placed.addressable_shards[0].device):  # for `require_memory`
                return program(*args, **kwargs)

        return call

    return decorate


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _program(function: Callable, static: tuple[str, ...], key: tuple) -> Callable:
    # JAX's caches last as long as the function that they belong to, so give them a new one.
    fresh = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    return jax.jit(fresh, static_argnames=static)


@custom_vmap
def in_whole_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether the flag holds for every element of any enclosing `vmap`.

    A branch on a batched flag would run every arm, on a copy of its operands for each element.
    """
    return flag


@in_whole_batch.def_vmap
def _in_whole_batch_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return in_whole_batch(jnp.all(flag)), False


def batched_through_cache[F: Callable[..., Any]](function: F) -> F:
    """On a CPU, run a large `vmap` of this function in pieces whose temporaries stay in cache.

    Fresh memory costs more than the arithmetic of small problems. Derivatives take the batch whole.
    Every result comes out batched, so this suits only functions whose results are small.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arrays, static = eqx.partition((args, kwargs), eqx.is_array)
        large = sum(x.size for x in jax.tree.leaves(arrays)) > _CACHED_ENTRIES
        if large or is_sharded(arrays) or in_shard_map():
            return function(*args, **kwargs)

        @jax.jit  # so that it is traced once
        def call(arrays: Any) -> Any:
            args, kwargs = eqx.combine(arrays, static)
            return function(*args, **kwargs)

        in_pieces = custom_vmap(call)
        in_pieces.def_vmap(functools.partial(_map_pieces, call))
        return unless_differentiated(in_pieces, call, arrays)

    return wrapped  # type: ignore[return-value]


def _map_pieces(call: Callable, size: int, batched: list, arrays: Any) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(arrays)
    axes = [0 if flag else None for flag in jax.tree.leaves(batched)]
    whole = jax.vmap(lambda *leaves: call(jax.tree.unflatten(structure, leaves)), axes)
    length = max(_CACHED_ENTRIES * size // max(sum(x.size for x in leaves), 1), 1)
    # If the first argument, X, is not batched, the elements share their passes over it.
    if size <= 2 * length or axes[0] is None or is_sharded(leaves):
        result = whole(*leaves)
    else:
        pieces = functools.partial(map_chunks, whole, leaves, axes, length)
        result = lax.platform_dependent(cpu=pieces, default=lambda: whole(*leaves))
    return result, jax.tree.map(lambda _: True, result)

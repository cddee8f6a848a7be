"""One or two ways of clustering the rows."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from effop._base.data import refuse_rows
from effop._base.inputs import check_vector
from effop._base.padding import extended
from effop._base.precision import is_transformed
from effop._base.status import Status, require
from effop._base.tables import Header, label_columns, read_labels


class Clusters(eqx.Module):
    """A column of codes for each way, and with two, a third for their intersection.

    Codes lie below `size`, and are -1 where a label is missing.
    """

    codes: Int[Array, "n ways"]
    size: int = eqx.field(static=True)

    @staticmethod
    def read(clusters: Any, n: int, header: Header, weights: Any) -> "Clusters":
        columns = label_columns(clusters, "clusters")
        if not 1 <= len(columns) <= 2:
            raise ValueError(f"clusters must have one or two columns, not {len(columns)}.")
        codes = [_codes(column, n, header, weights) for column in columns]
        if any(isinstance(x, jax.Array) for x in codes):
            table = jnp.stack(codes, axis=1)
            if len(codes) == 2:
                pairs = jnp.unique(table, axis=0, return_inverse=True, size=n)[1]
                table = jnp.hstack([table, pairs.reshape(n, 1).astype(jnp.int32)])
            return Clusters(table, n)
        if len(codes) == 2:
            codes.append(read_labels(codes[0].astype(np.int64) * n + codes[1], "clusters", n))
        known: Any = np.stack(codes, axis=1)
        return Clusters(known, 2 ** int(known.max(initial=0)).bit_length())

    def padded(self, n: int) -> "Clusters":
        """For a padded task, whose program then serves any clusters."""
        return Clusters(extended(self.codes, n), n)

    def count(self, live: Bool[Array, " n"]) -> Int[Array, ""]:
        """How many clusters these rows have, in the way that has fewer."""
        places = jnp.where(live[:, None], self.codes[:, :2], self.size).T
        none = jnp.zeros(self.size, bool)
        return jnp.min(jnp.stack([jnp.sum(none.at[x].set(True, mode="drop")) for x in places]))

    def status(self, live: Bool[Array, " n"]) -> Int[Array, ""]:
        labelled = jnp.all(~live[:, None] | (self.codes >= 0))
        return require((self.count(live) > 1) & labelled, Status.BAD_CLUSTERS)

    def sums(self, x: Float[Array, "n *rest"]) -> list[Float[Array, "size *rest"]]:
        return [jax.ops.segment_sum(x, codes, self.size) for codes in self.codes.T]


def _codes(labels: Any, n: int, header: Header, weights: Any) -> Any:
    if isinstance(labels, jax.core.Tracer):
        check_vector(labels, "clusters", n)
        codes = jnp.unique(labels, return_inverse=True, size=n)[1]
        return jnp.where(labels == labels, codes, -1).astype(jnp.int32)
    found = read_labels(labels, "clusters", n, header.rows)
    if not is_transformed():
        refuse_rows(found < 0, weights, "The cluster is missing", Status.BAD_CLUSTERS)
    return found

"""Hermitian matrices, and the layouts that the kernels take them in."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.tree_util import Partial

import effop


def hermitian(eigenvalues, complex_=False, seed=0):
    """A matrix with these eigenvalues and random eigenvectors."""
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *[len(eigenvalues)] * 2))
    vectors = np.linalg.qr(real + 1j * imaginary if complex_ else real)[0]
    A = (vectors * eigenvalues) @ vectors.conj().T
    return (A + A.conj().T) / 2


def chain_laplacian(nodes):
    """That of a chain, as a SciPy sparse array."""
    steps = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(nodes - 1, nodes))
    return scipy.sparse.csr_array(steps.T @ steps)


def grid_laplacian(side):
    """That of a square grid."""
    return scipy.sparse.kronsum(chain_laplacian(side), chain_laplacian(side), format="csr")


def every_entry(A):
    """A BCOO that stores all of A, which may be traced."""
    places = np.indices(A.shape).reshape(2, -1).T
    return BCOO((jnp.ravel(A), jnp.asarray(places)), shape=A.shape, unique_indices=True)


LAYOUTS = {
    "dense": lambda A: A,
    "scipy": scipy.sparse.csr_array,
    "bcoo": every_entry,
    "matvec": lambda A: effop.Matvec(Partial(jnp.dot, A), len(A)),
}
TRACEABLE = {
    "dense": LAYOUTS["dense"],
    "bcoo": every_entry,
    "closure": lambda A: effop.Matvec(lambda x: A @ x, len(A)),
}

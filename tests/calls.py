"""A call of every public function that can be traced, on X and y of a given shape."""

import jax.numpy as jnp
import numpy as np

import effop
from tests.helpers import TALL, VISIBLE, WIDE

SQUARE = (8, 8)
LARGE = (200_000, 600)  # rounded, chunked and panelled


def solve(**options):
    return lambda X, y: effop.solve_effective(X, y, VISIBLE, lam_hidden=2.0, **options)


def masked(X, y):
    options = {"mask": X[0], "lam_hidden": 2.0, "sample_weight": y, "tikhonov": X[:2]}
    return effop.solve_effective(X, y, mode="decoupled", **options).predict(X)


def eliminated(X, y):
    eff = effop.eliminate(X, y, VISIBLE, lam_hidden=jnp.inf)
    return eff.operator(), eff.solve().compact(), eff.residualize(X)


def from_moments(X, y):
    published = effop.Moments.from_statistics(X[:8], X[0], count=9)
    return effop.solve_moments((effop.moments(X, y) + published).with_covariance(published))


def path(X, y):
    found = effop.ridge_path(X, y, y[:3])
    return found.loss, found.solution()


def inference(X, y):
    found = effop.infer(X, y, VISIBLE, covariance="robust")
    return found.coef, found.standard_errors


def held_out(X, y):
    return effop.validation_loss(solve()(X, y), X, y)


def downfolded(A, E):
    folded = effop.downfold(A, VISIBLE)
    return folded.operator(E[0]), folded.green(E[:2]), folded.eigenpairs(2).weights


def with_blocks(function, landmarks=None):
    def call(X, y):
        labels = np.arange(len(y))
        absorb = [
            effop.Categories(labels % 4),
            effop.Categories(labels % 3, y[0] ** 2, X[:, 0]),
            effop.Kernel(X[:, :2], 1.0, y[1] ** 2, landmarks=landmarks),
        ]
        return function(X, y, absorb=absorb)

    return call


def mixed_model(X, y):
    found = effop.infer(X, y, VISIBLE, absorb=[effop.Categories(np.arange(len(y)) % 4, None)])
    return found.coef, found.standard_errors


def predicted(X, y):
    return effop.predictive(X, y, X[:2]).variance


def by_products(A, _):
    return effop.effective_operator(effop.Matvec(lambda x: A[0] * x, 8), VISIBLE)


def of_mask(loss):
    return lambda X, y: loss(X, y, mask=X[0], lam_hidden=2.0)


def of_split(kernel, **options):
    return lambda A, _: kernel(A, VISIBLE, **options)


# The part of a name before any dash is the public function that the case covers.
CASES = {
    "solve_effective-large": (LARGE, solve()),
    "solve_effective-wide-mask": (WIDE, masked),
    "solve_effective-cg": (TALL, solve(method=effop.CG())),
    "solve_effective-neumann": (TALL, solve(method=effop.Neumann())),
    "solve_effective-truncated": (TALL, solve(method=effop.Neumann(order=2))),
    "solve_effective-fixed-point": (TALL, solve(method=effop.FixedPoint())),
    "solve_effective-logistic": (TALL, solve(loss="logistic")),
    "solve_effective-softmax": (TALL, lambda X, y: solve(loss="softmax")(X, X[:, :3]).coef),
    "solve_effective-blocks": (
        TALL,
        with_blocks(lambda *x, **k: effop.solve_effective(*x, **k).coef, 4),
    ),
    "eliminate": (TALL, eliminated),
    "moments": (TALL, effop.moments),
    "solve_moments": (TALL, from_moments),
    "normal_equations": (TALL, effop.normal_equations),
    "partition": (SQUARE, of_split(effop.partition)),
    "projectors": (SQUARE, lambda A, _: A * effop.projectors(VISIBLE, 8)[0]),
    "effective_operator": (SQUARE, of_split(effop.effective_operator)),
    "effective_operator-matvec": (SQUARE, by_products),
    "downfold": (SQUARE, downfolded),
    "effective_rhs": (SQUARE, lambda A, b: effop.effective_rhs(A, b, VISIBLE)),
    "wave_operator": (SQUARE, of_split(effop.wave_operator)),
    "hidden_modes": (SQUARE, of_split(effop.hidden_modes)),
    "self_energy": (SQUARE, of_split(effop.self_energy, rank=2)),
    "series_radius": (SQUARE, of_split(effop.series_radius)),
    "neumann_solve": (SQUARE, effop.neumann_solve),
    "fixed_point": (SQUARE, lambda A, b: effop.fixed_point(lambda x, b: jnp.cos(b * x), A[0], b)),
    "loo_loss-tall": (TALL, of_mask(effop.loo_loss)),
    "loo_loss-wide": (WIDE, of_mask(effop.loo_loss)),
    "loo_loss-softmax": (TALL, lambda X, y: effop.loo_loss(X, X[:, :3], loss="softmax")),
    "kfold_loss": (WIDE, of_mask(effop.kfold_loss)),
    "evidence_loss": (TALL, of_mask(effop.evidence_loss)),
    "evidence_loss-blocks": (TALL, with_blocks(effop.evidence_loss)),
    "validation_loss": (TALL, held_out),
    "ridge_path": (TALL, path),
    "infer": (TALL, inference),
    "infer-reml": (TALL, mixed_model),
    "predictive": (TALL, predicted),
    "soft_top_k": (TALL, lambda _, y: effop.soft_top_k(y, 3)),
    "screen": (TALL, lambda X, y: X[:, effop.screen(X, y, 3)]),
    "select_visible": (TALL, lambda X, y: X[:, effop.select_visible(X, y, 3)]),
}

"""Differentiable effective operators for regression, in JAX."""

import importlib
from types import ModuleType

from effop import stored as stored
from effop._base.status import EffopError, Status
from effop._blocks.categories import Categories, CategoryEffects
from effop._blocks.kernel import Kernel, KernelEffects
from effop._eliminate.operator import EffectiveOperator, eliminate
from effop._fit.losses import Huber
from effop._fit.solution import Solution
from effop._inference.infer import infer
from effop._inference.predictive import Predictive, predictive
from effop._inference.result import Inference
from effop._matrix.downfold import Downfolded, Eigenpairs, downfold
from effop._matrix.hermitian import Matvec
from effop._matrix.kernels import (
    Blocks,
    effective_operator,
    effective_rhs,
    neumann_solve,
    partition,
    projectors,
    series_radius,
    wave_operator,
)
from effop._matrix.modes import HiddenModes, hidden_modes, self_energy
from effop._moments.accumulate import moments
from effop._moments.moments import Moments
from effop._moments.normal import normal_equations
from effop._moments.solve import solve_moments
from effop._solve import solve_effective
from effop._solvers.direct import Direct
from effop._solvers.fixed_point import Iterated, fixed_point
from effop._solvers.iterative import CG
from effop._solvers.schur import FixedPoint
from effop._solvers.series import Neumann
from effop._tuning.results import History, Tuned
from effop._tuning.select import screen, select_visible
from effop._tuning.top_k import soft_top_k
from effop._tuning.tune import tune
from effop._validation.evidence import evidence_loss
from effop._validation.kfold import kfold_loss
from effop._validation.loo import loo_loss
from effop._validation.path import RidgePath, ridge_path
from effop._validation.scoring import validation_loss

__all__ = [
    "Blocks",
    "CG",
    "Categories",
    "CategoryEffects",
    "Direct",
    "Downfolded",
    "EffectiveOperator",
    "EffopError",
    "Eigenpairs",
    "FixedPoint",
    "HiddenModes",
    "History",
    "Huber",
    "Inference",
    "Iterated",
    "Kernel",
    "KernelEffects",
    "Matvec",
    "Moments",
    "Neumann",
    "Predictive",
    "RidgePath",
    "Solution",
    "Status",
    "Tuned",
    "downfold",
    "effective_operator",
    "effective_rhs",
    "eliminate",
    "evidence_loss",
    "fixed_point",
    "hidden_modes",
    "infer",
    "kfold_loss",
    "loo_loss",
    "moments",
    "neumann_solve",
    "normal_equations",
    "partition",
    "predictive",
    "projectors",
    "ridge_path",
    "screen",
    "select_visible",
    "self_energy",
    "series_radius",
    "soft_top_k",
    "solve_effective",
    "solve_moments",
    "tune",
    "validation_loss",
    "wave_operator",
]


def __getattr__(name: str) -> ModuleType:
    """Import an integration on first use, so that its dependencies stay optional."""
    if name in ("nn", "plot", "sklearn"):
        return importlib.import_module(f"effop.{name}")
    raise AttributeError(f"module 'effop' has no attribute {name!r}")

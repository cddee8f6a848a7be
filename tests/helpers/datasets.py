"""Real and certified data. It is not ours to ship, so tests that need it skip without it.

The folder is `../shared/data` beside the checkout, or the one that `EFFOP_DATA` names.
"""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

DATA = Path(os.environ.get("EFFOP_DATA", Path(__file__).resolve().parents[3] / "shared" / "data"))

REAL_SETS = (
    "diabetes",
    "prostate",
    "hitters",
    "crime",
    "residential",
    "ames",
    "tecator",
    "gasoline",
    "eyedata",
    "riboflavin",
    "wheat",
    "permeability",
    "we8there",
)
NIST_SETS = ("Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley") + tuple(
    f"Wampler{i}" for i in range(1, 6)
)


def _existing(name):
    if not DATA.is_dir():
        pytest.skip("the reference data is absent; set EFFOP_DATA to its folder")
    return DATA / name


def load_real(name):
    """`X`, `y`, `feature_names` and the set's other arrays, as attributes, in raw units."""
    with np.load(_existing(f"real/{name}.npz")) as arrays:
        return SimpleNamespace(**arrays)


def load_nist(name):
    """A NIST regression: `X` (no column of ones), `y`, `fit_intercept`, and the certified
    `estimates` and `standard_deviations`, with the intercept's first if there is one.
    """
    lines = _existing(f"nist/{name}.dat").read_text().splitlines()
    certified = [line.split() for line in lines[30:60] if re.match(r"\s*B\d+\s", line)]
    table = np.array([line.split() for line in lines[60:] if line.strip()], dtype=float)
    fit_intercept = certified[0][0] == "B0"
    X = table[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(certified) - fit_intercept + 1)
    estimates, deviations = np.array([row[1:] for row in certified], dtype=float).T
    return SimpleNamespace(
        X=X,
        y=table[:, 0],
        fit_intercept=fit_intercept,
        estimates=estimates,
        standard_deviations=deviations,
    )


def load_published(key):
    """One entry of the published reference figures."""
    return json.loads(_existing("published.json").read_text())[key]


def standardize(X, ddof=0):
    """Columns of mean 0 and spread 1, in float64; constant columns become zero."""
    X = np.asarray(X, np.float64)
    spread = X.std(axis=0, ddof=ddof)
    return (X - X.mean(axis=0)) / np.where(spread > 0, spread, 1.0)

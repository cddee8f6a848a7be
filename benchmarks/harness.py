"""Time contenders in turn, check that they agree, and report ratios against targets.

A topic is a module of this package with a function `run(quick)` that yields `Row`s:

    def run(quick):
        X, y = regression_data(*((200, 10) if quick else (40_000, 1000)))
        timings = race({"effop": lambda: ..., "a peer": lambda: ...}, quick=quick)
        yield compare("one solve", timings, target=1.3)

Pass arrays to jitted contenders as arguments: XLA would fold captured ones as constants.
"""

import importlib.metadata
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

# BLAS and XLA threads spin for a while after their work, and would slow the next contender.
PAUSE_SECONDS = 0.25
# Fast calls are repeated until a sample lasts this long.
SAMPLE_SECONDS = 0.05
PACKAGES = "effop jax numpy scipy scikit-learn lineax himalaya abess fastcan pyfixest".split()


@dataclass(frozen=True)
class Timing:
    """One contender's answer, the median time of its warm calls, and that of its first call."""

    answer: Any
    seconds: float
    first_seconds: float

    @property
    def compile_seconds(self) -> float:
        return max(self.first_seconds - self.seconds, 0.0)


@dataclass(frozen=True)
class Row:
    """One line of the report. `compare` makes those of races; build others directly."""

    work: str
    effop: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    compile: str = ""
    scratch: str = ""
    difference: str = ""
    agreed: bool = True


def race(
    contenders: Mapping[str, Callable[[], Any]], *, quick: bool = False, rounds: int = 5
) -> dict[str, Timing]:
    """Call each contender once to warm it, then time them in turn, so that drift hits all alike."""
    first = {name: _timed(call) for name, call in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 if quick else rounds):
        for name, call in contenders.items():
            time.sleep(0 if quick else PAUSE_SECONDS)
            calls = [_timed(call)[1]]
            while not quick and sum(calls) < SAMPLE_SECONDS:
                calls.append(_timed(call)[1])
            samples[name].append(statistics.median(calls))
    return {
        name: Timing(answer, statistics.median(samples[name]), seconds)
        for name, (answer, seconds) in first.items()
    }


def relative_difference(ours: Any, theirs: Any) -> float:
    """The largest relative difference in norm between the matching arrays of two answers."""
    differences = []
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        differences.append(np.linalg.norm(a.reshape(b.shape) - b) / (np.linalg.norm(b) or 1.0))
    return float(np.max(differences))


def compare(
    work: str,
    timings: Mapping[str, Timing],
    *,
    target: float | None = None,
    ours: str = "effop",
    peers: Iterable[str] | None = None,
    difference: Callable[[Any, Any], float] = relative_difference,
    tolerance: float = 1e-3,
    scratch: int | None = None,
) -> Row:
    """The speed-up of `ours` over the fastest of `peers` (by default, all the others).

    It counts only if `difference(our answer, that peer's)` is within `tolerance`. Where answers
    may rightly differ, give a difference in quality, such as the excess of a held-out error.
    """
    peers = [name for name in timings if name != ours] if peers is None else peers
    fastest = min(peers, key=lambda name: timings[name].seconds)
    own, peer = timings[ours], timings[fastest]
    speedup = peer.seconds / own.seconds
    gap = difference(own.answer, peer.answer)
    return Row(
        work,
        effop=format_seconds(own.seconds),
        peer=f"{fastest}: {format_seconds(peer.seconds)}",
        ratio=f"{speedup:.2f}×",
        target="" if target is None else f"{target:g}×",
        met=None if target is None else speedup >= target,
        compile=format_seconds(own.compile_seconds),
        scratch="" if scratch is None else f"{scratch / 2**20:.0f} MiB",
        difference=f"{gap:.1e}",
        agreed=bool(gap <= tolerance),
    )


def scratch_bytes(jitted: Any, *arguments: Any) -> int:
    """The peak memory of a compiled program, beyond its arguments and its results."""
    return jitted.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def regression_data(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """float32 features with non-zero means, and a noisy linear target."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d), dtype=np.float32)
    X += rng.standard_normal(d, dtype=np.float32)
    coef = rng.standard_normal(d, dtype=np.float32) / np.float32(d**0.5)
    return X, X @ coef + rng.standard_normal(n, dtype=np.float32)


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            break
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def print_table(rows: Iterable[Row]) -> bool:
    """Print each row as soon as it is measured; return whether all the answers agreed."""
    columns = "work effop peer ratio target result compile scratch difference".split()
    print(_table_line(columns), _table_line(["---"] * len(columns)), sep="\n", flush=True)
    agreed = True
    for row in rows:
        verdict = "" if row.met is None else "met" if row.met else "missed"
        cells = {**vars(row), "result": verdict if row.agreed else "**answers differ**"}
        print(_table_line(cells[column] for column in columns), flush=True)
        agreed &= row.agreed
    print()
    return agreed


def describe_machine() -> str:
    """The hardware, and the versions of the packages that this run imported."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    devices = jax.devices()
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        if package.replace("scikit-learn", "sklearn") in sys.modules:
            try:
                versions.append(f"{package} {importlib.metadata.version(package)}")
            except importlib.metadata.PackageNotFoundError:
                versions.append(f"{package} from source")
    return (
        f"Hardware: {model[1] if model else platform.machine()}, {cores} cores; "
        f"JAX on {len(devices)} × {devices[0].device_kind}.\n\nVersions: {', '.join(versions)}."
    )


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return answer, time.perf_counter() - start


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"

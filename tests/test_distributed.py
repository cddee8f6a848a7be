"""Two processes on loopback, each with half of the rows. This file is also their program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import effop
from tests.helpers import assert_close, finite_difference, regression_problem, ridge

PROCESSES = 2
SHAPE = (160, 8)
LAM = 30.0
LABELS = np.arange(SHAPE[0], dtype=np.int32) // 16
WEIGHTS = np.linspace(1, 2, SHAPE[0], dtype=np.float32)


def labelled_results(X, y, labels, weights):
    options = {"covariance": "clustered", "clusters": labels, "sample_weight": weights}
    return {
        "kfold": effop.kfold_loss(X, y, folds=labels),
        "errors": effop.infer(X, y, [0], **options).standard_errors,
        "tuned": effop.tune(X, y, folds=labels, sample_weight=weights).solution.coef,
    }


def worker(address, rank, output):
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), P("data"))
    X, y, labels, weights = (
        jax.make_array_from_process_local_data(rows, np.split(x, PROCESSES)[rank])
        for x in (*regression_problem(SHAPE, np.float32), LABELS, WEIGHTS)
    )
    assert not X.is_fully_addressable

    def intercept(lam, X, y):
        return effop.solve_effective(X, y, lam=lam).intercept

    np.savez(
        output,
        coef=effop.solve_effective(X, y, lam=LAM).coef,
        from_moments=effop.solve_moments(effop.moments(X, y), lam=LAM).coef,
        slope=jax.jit(jax.grad(intercept))(LAM, X, y),
        **labelled_results(X, y, labels, weights),
    )
    jax.distributed.shutdown()


@pytest.mark.skipif(sys.platform == "win32", reason="JAX has no CPU collectives on Windows")
def test_two_processes_find_the_whole_solution(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # gRPC would send even loopback traffic to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    outputs = [tmp_path / f"{rank}.npz" for rank in range(PROCESSES)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.test_distributed", address, str(rank), output],
            cwd=Path(__file__).parents[1],
            env={**environment, "JAX_PLATFORMS": "cpu"},
        )
        for rank, output in enumerate(outputs)
    ]
    try:
        assert [process.wait(timeout=300) for process in workers] == [0] * PROCESSES
    finally:
        for process in workers:
            process.kill()
            process.wait()

    X, y = regression_problem(SHAPE, np.float32)
    slope = finite_difference(lambda lam: ridge(X, y, lam).intercept, LAM, 1.0)
    on_one_host = labelled_results(X, y, LABELS, WEIGHTS)
    for output in outputs:
        with np.load(output) as found:
            assert_close(found["coef"], ridge(X, y, LAM).coef)
            assert_close(found["from_moments"], ridge(X, y, LAM).coef)
            assert_close(found["slope"], slope)
            for name, expected in on_one_host.items():
                assert_close(found[name], expected)


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]), sys.argv[3])

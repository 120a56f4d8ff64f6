import subprocess
import sys

import numba
import numpy as np

from foreknow.kernels.numba import simd

COUNT_CACHE_HITS = """
import torch, foreknow as fk
from foreknow.kernels.numba import chain, circuit
q = fk.Rules("", {"a": fk.Labels(["x"]), "b": fk.Tags(["x"])})({"a": torch.zeros(1), "b": torch.zeros(2, 1)})
q.mode, q.log_partition
kernels = chain.compute_marginals, chain.compute_mode, circuit.compute_marginals
print(*(len(kernel.stats.cache_hits) for kernel in kernels))
"""


def test_simd_exp_and_log_match_numpy():
    @numba.njit
    def apply_exp_and_log(values):
        for row in range(len(values) // 2):
            simd.set_row(values, 2 * row, simd.exp(simd.get_row(values, 2 * row)))
            simd.set_row(values, 2 * row + 1, simd.log(simd.get_row(values, 2 * row + 1)))

    magnitudes = np.logspace(-4, 0, 200)[:, None]
    exponents = np.random.default_rng(0).uniform(-690, 690, (200, simd.LANE_COUNT)) * magnitudes
    values = np.stack([exponents, np.exp(exponents)], axis=1).reshape(400, -1)
    apply_exp_and_log(values)
    np.testing.assert_allclose(values[::2], np.exp(exponents), rtol=2e-14)
    np.testing.assert_allclose(values[1::2], exponents, rtol=1e-14, atol=1e-15)


def test_a_later_process_loads_the_kernels_from_the_cache():
    def count_cache_hits():
        command = [sys.executable, "-c", COUNT_CACHE_HITS]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    # The first process fills the cache unless an earlier test has done so.
    assert any(count_cache_hits() == ["1"] * 3 for _ in range(2))

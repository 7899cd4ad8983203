"""The largest singular values by subspace iteration. A block of columns is one product."""

import numpy as np
from straggling import with_and_without_coding

random = np.random.default_rng(0)
data = random.standard_normal((3000, 60)) * 0.8 ** np.arange(60) @ random.standard_normal((60, 800))
start = random.standard_normal((800, 20))


def largest_singular_values(matrix):
    basis = np.linalg.qr(matrix @ start).Q
    for _ in range(4):
        basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ basis).Q).Q
    return np.linalg.svdvals(basis.T @ matrix)[:5]


values = with_and_without_coding(data, largest_singular_values)
np.testing.assert_allclose(values, np.linalg.svdvals(data)[:5])
print("singular values:", *values.round(1))

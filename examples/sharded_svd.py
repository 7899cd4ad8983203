"""A truncated SVD of dense shards, which the workers read themselves.

gpucode run -n 7 examples/sharded_svd.py --kill 2
"""

import tempfile

import numpy as np
from killing import killer
from scipy.sparse.linalg import LinearOperator, eigsh

import gpucode

random, columns, rank = np.random.default_rng(0), 200, 8
spectrum = np.geomspace(1, 0.1, columns)[:, None] * np.linalg.qr(random.random((columns,) * 2))[0]
shards = [
    random.standard_normal((rows, columns)) @ spectrum for rows in random.integers(500, 2000, 12)
]

# On several hosts, the folder must be one that they all see.
with tempfile.TemporaryDirectory(dir=".") as folder, gpucode.Cluster() as cluster:
    for index, shard in enumerate(shards):
        np.save(f"{folder}/part-{index}.npy", shard)
    samples, step = cluster.operator(f"{folder}/part-*.npy"), killer(cluster)
    gram = samples.gram()

    def multiply(x):
        step()  # `eigsh` has no callback. Without the killing, it would take `gram` itself.
        return gram @ x

    # The right singular vectors are the eigenvectors of AᵀA. One more product gives the left ones.
    _, basis = eigsh(LinearOperator(gram.shape, multiply, dtype=gram.dtype), rank)
    left, values, rotation = np.linalg.svd(samples @ basis, full_matrices=False)
    fit = (left * values) @ (rotation @ basis.T)
    print(cluster, cluster.history, f"singular values: {values.round(2)}", sep="\n")

left, values, right = np.linalg.svd(np.vstack(shards), full_matrices=False)
direct = (left[:, :rank] * values[:rank]) @ right[:rank]
np.testing.assert_allclose(fit, direct, atol=1e-8)
print(f"largest difference from a direct solution: {abs(fit - direct).max():.1e}")

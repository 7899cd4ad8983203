"""Least squares on sparse shards, which the workers read themselves.

gpucode run -n 7 examples/sharded_least_squares.py --kill 2
"""

import tempfile

import numpy as np
import scipy.sparse
from killing import killer
from scipy.sparse.linalg import cg

import gpucode

random, columns = np.random.default_rng(0), 300
scales = scipy.sparse.diags_array(np.geomspace(1, 10, columns))
shards = [
    scipy.sparse.random_array((height, columns), density=0.02, rng=random).tocsr() @ scales
    for height in random.integers(500, 3000, 12)
]
observed = np.concatenate([shard @ np.ones(columns) for shard in shards])
observed += 0.1 * random.standard_normal(len(observed))

# On several hosts, the folder must be one that they all see.
with tempfile.TemporaryDirectory(dir=".") as folder, gpucode.Cluster() as cluster:
    for index, shard in enumerate(shards):
        scipy.sparse.save_npz(f"{folder}/part-{index}.npz", shard)
    features = cluster.operator(f"{folder}/part-*.npz")
    normal = features.gram()  # One round for each iteration, in which only 300 numbers travel.
    fit, _ = cg(normal, features.T @ observed, rtol=1e-13, callback=killer(cluster))
    print(cluster, cluster.history, sep="\n")

direct = np.linalg.lstsq(scipy.sparse.vstack(shards).toarray(), observed)[0]
np.testing.assert_allclose(fit, direct, atol=1e-8)
print(f"largest difference from a direct solution: {abs(fit - direct).max():.1e}")

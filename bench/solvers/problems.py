"""The problems, as shards on disk, each with an answer that was found in another way."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, bicgstab

PROBLEMS = {"cg": "CG", "lsmr": "LSMR", "pagerank": "PageRank", "ridge": "Ridge"}
SHARDS_PER_WORKER = 4
RIDGE, DAMPING = 1.0, 0.85
_LINKS = 50


@dataclass
class Problem:
    name: str
    shape: tuple[int, int]
    shards: list[Path]
    cuts: list[int]
    """Shard i has the rows from `cuts[i]` to `cuts[i + 1]`."""
    b: np.ndarray
    answer: np.ndarray
    facts: dict[str, Any]

    @cached_property
    def pattern(self) -> str:
        return str(self.shards[0].with_stem("part-*"))

    def share(self, worker: int) -> tuple[list[Path], slice]:
        """The shards and rows of one worker, where they are shared out equally."""
        first, last = worker * SHARDS_PER_WORKER, (worker + 1) * SHARDS_PER_WORKER
        return self.shards[first:last], slice(self.cuts[first], self.cuts[last])

    def is_solved_by(self, x: np.ndarray) -> bool:
        return bool(np.linalg.norm(x - self.answer) <= 1e-5 * np.linalg.norm(self.answer))


def read(shards: list[Path]) -> Any:
    if shards[0].suffix == ".npy":
        return np.concatenate([np.load(shard, mmap_mode="r") for shard in shards])
    return scipy.sparse.vstack([scipy.sparse.load_npz(shard) for shard in shards], format="csr")


def write(name: str, shrink: int, workers: int, folder: Path) -> Problem:
    """`shrink` divides the number of the matrix's entries."""
    random = np.random.default_rng(0)
    if name == "cg":
        A, b, answer = _positive_definite(round(5003 / shrink**0.5), random)
    elif name == "pagerank":
        A, b, answer = _web(200_000 // shrink, random)
    else:
        shape = round(60_000 / shrink**0.5), round(500 / shrink**0.5)
        A, b, answer = _tall(shape, RIDGE if name == "ridge" else 0, random)
    is_sparse = scipy.sparse.issparse(A)
    cuts = np.linspace(0, A.shape[0], workers * SHARDS_PER_WORKER + 1, dtype=int).tolist()
    folder.mkdir()
    shards = [folder / f"part-{i}.{'npz' if is_sparse else 'npy'}" for i in range(len(cuts) - 1)]
    for shard, start, stop in zip(shards, cuts, cuts[1:], strict=False):
        if is_sparse:
            scipy.sparse.save_npz(shard, A[start:stop], compressed=False)
        else:
            np.save(shard, A[start:stop])
    facts = {
        "shape": A.shape,
        "entries": A.size,
        "bytes": sum(shard.stat().st_size for shard in shards),
        "products_per_iteration": 1 if A.shape[0] == A.shape[1] else 2,
        "product_seconds_on_one_core": float(
            np.median(repeat(lambda: A @ answer, repeat=9, number=1))
        ),
    }
    return Problem(name, A.shape, shards, cuts, b, answer, facts)


def _positive_definite(size: int, random: np.random.Generator) -> tuple:
    """A covariance that decays with distance, between variables of unequal scale."""
    A, scales = scipy.linalg.toeplitz(1 / np.arange(1, size + 1)), random.uniform(1, 9, size)
    A *= scales
    A *= scales[:, None]
    answer = random.standard_normal(size)
    return A, A @ answer, answer


def _tall(shape: tuple[int, int], ridge: float, random: np.random.Generator) -> tuple:
    A = random.standard_normal(shape)
    A *= np.geomspace(1, 20, shape[1])
    b = A @ random.standard_normal(shape[1]) + random.standard_normal(shape[0])
    return A, b, np.linalg.solve(A.T @ A + ridge * np.eye(shape[1]), A.T @ b)


def _web(pages: int, random: np.random.Generator) -> tuple:
    """Links reach pages by a power law. As on the web, some pages link only to each other."""
    sources = np.arange(pages, dtype=np.int32).repeat(_LINKS)
    targets = (random.random(sources.size) ** 3 * pages).astype(np.int32)
    trapped = sources >= pages - pages // 100 * 2
    targets[trapped] = pages - 1 - ((pages - 1 - sources[trapped]) ^ 1)
    names = random.permutation(pages).astype(np.int32)  # Equal shards then take equal work.
    links = np.full(sources.size, 1 / _LINKS), (names[targets], names[sources])
    A = scipy.sparse.csr_array(links, (pages, pages))
    b = np.full(pages, (1 - DAMPING) / pages)
    system = LinearOperator(A.shape, lambda x: x - DAMPING * (A @ x), dtype=float)
    return A, b, bicgstab(system, b, rtol=1e-10)[0]

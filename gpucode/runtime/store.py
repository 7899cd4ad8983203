"""What a worker holds of one operand: plain blocks, and mixes that it encodes as slabs arrive."""

import numpy as np

from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.backend import Backend, Group
from gpucode.compute.tiles import Tiles
from gpucode.runtime.messages import Blocks, Slab
from gpucode.runtime.sources import span_indices
from gpucode.runtime.stored import RowsToRead


class Store:
    def __init__(self, backend: Backend) -> None:
        self.factors: dict[int, Matrix] = {}
        """Only those that are complete."""
        self.groups: dict[int, tuple[object, Group]] = {}
        """By its first subtask, the latest group and what it was made for."""
        self.error: str | None = None
        self._backend = backend
        self._room: Array | None = None
        self._dense_mixes: Array | None = None
        self._sparse_parts: list[list[Matrix]] = []

    def keep(self, message: Blocks) -> None:
        for block, parcel in message.blocks.items():
            matrix = self._fetch(parcel)
            if message.stacked_rows:
                matrix = self._stack(matrix, message.stacked_rows)
            self.factors[block] = self._backend.prepare(matrix)

    def encode(self, slab: Slab) -> None:
        backend, data = self._backend, self._fetch(slab.data)
        with backend.sparse_calls() if is_sparse(data) else backend.active():
            mixes = self._encode_sparse(slab, data) if is_sparse(data) else self._encode(slab, data)
        self.factors.update({~index: backend.prepare(mix) for index, mix in enumerate(mixes)})
        backend.synchronize()

    def _stack(self, block: Array, rows: int) -> Array:
        """A copy of `block` below the one before it, in an array of so many rows."""
        if self._room is None:
            shape = (rows, block.shape[1])
            self._backend.require(rows * shape[1] * block.itemsize, "a worker's blocks")
            self._room = self._backend.empty(shape, block.dtype)
        place, self._room = self._room[: len(block)], self._room[len(block) :]
        with self._backend.active():
            place[...] = block
        self._backend.synchronize()
        return place

    def _fetch(self, data: Matrix | RowsToRead) -> Matrix:
        return self._backend.adopt(data.read() if isinstance(data, RowsToRead) else data)

    def _encode(self, slab: Slab, data: Array) -> list[Array]:
        """Returns the mixes after their last slab, and nothing before."""
        backend, height, (top, bottom) = self._backend, slab.height, slab.rows
        starts = range(0, len(slab.weights) * height, height)
        if self._dense_mixes is None:
            shape = (len(starts) * height, data.shape[1])
            backend.require(shape[0] * shape[1] * data.itemsize, "encoding a worker's blocks")
            self._dense_mixes = backend.empty(shape, data.dtype)
        mixes = self._dense_mixes
        backend.mix(
            slab.weights,
            [
                Tiles(
                    backend.xp.ascontiguousarray(data),
                    slab.spans,
                    row_scale=backend.adopt(slab.scale),
                )
            ],
            [Tiles(mixes, [(start + top, start + bottom) for start in starts])],
        )
        return [mixes[start : start + height] for start in starts] if bottom == height else []

    def _encode_sparse(self, slab: Slab, data: Matrix) -> list[Matrix]:
        top, bottom = slab.rows
        sources = span_indices(slab.spans)
        targets = np.concatenate([np.arange(stop - start) for start, stop in slab.spans])
        heights = [stop - start for start, stop in slab.spans]
        shape, parts = (bottom - top, data.shape[1]), []
        for weights in slab.weights:
            factors = (np.repeat(weights, heights) * slab.scale[sources]).astype(data.dtype)
            used = factors != 0  # A factor of zero would still spread NaN.
            parts.append(self._sum_rows(data, sources[used], factors[used], targets[used], shape))
        self._sparse_parts.append(parts)
        if bottom < slab.height:
            return []
        by_mix, self._sparse_parts = zip(*self._sparse_parts, strict=True), []
        return [self._backend.sparse.vstack(parts, format="csr") for parts in by_mix]

    def _sum_rows(
        self, data: Matrix, sources: Array, factors: Array, targets: Array, shape: tuple[int, int]
    ) -> Matrix:
        """Add factors[i] × row sources[i] of `data` to row targets[i] of a new sparse matrix."""
        xp, sparse = self._backend.xp, self._backend.sparse
        if not len(sources):
            return sparse.csr_matrix(shape, dtype=data.dtype)
        picked = data[xp.asarray(sources)].tocoo()
        values = picked.data * xp.asarray(factors)[picked.row]
        rows = xp.asarray(targets, picked.col.dtype)[picked.row]
        return sparse.coo_matrix((values, (rows, picked.col)), shape=shape).tocsr()

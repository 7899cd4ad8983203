"""Putting the product together on the master's device: collect, decode, check, repair."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpucode.codes.decoding import Solution
from gpucode.compute.arrays import Array, Matrix, real_parts
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU
from gpucode.compute.tiles import Tiles
from gpucode.runtime.accuracy import Accuracy, sampled_bound
from gpucode.runtime.messages import Done, Target
from gpucode.runtime.placement import Operand
from gpucode.runtime.schedule import CODED, Schedule

_ENTRIES_AT_A_TIME = 1 << 23
"""Bounds the memory that checks and repairs take."""
_MOST_BYTES_VIA_HOST = 1 << 20
"""The blocks of a smaller product cost more to put on a GPU one by one than all at once."""


class Assembly:
    """Workers that share the master's memory write their leads straight into `target`.

    If any of them may still be writing at the end, the product is made from a copy.
    """

    def __init__(
        self, backend: Backend, schedule: Schedule, left: Operand, right: Operand, *, shared: bool
    ) -> None:
        self._backend, self._schedule, self._left, self._right = backend, schedule, left, right
        self.is_sparse = left.source.sparse and right.source.sparse and not schedule.has_mixes
        self.target: Target | None = None
        self._waiting: dict[int, Matrix] = {}
        self._coded: dict[int, Array] = {}
        self._home = backend  # Where the blocks are gathered.
        if not self.is_sparse:
            shape, dtype = (left.bounds[-1], right.bounds[-1]), left.source.dtype
            nbytes = shape[0] * shape[1] * dtype.itemsize
            backend.require(nbytes, f"a product of shape {shape}")
            if not shared and nbytes <= _MOST_BYTES_VIA_HOST:
                self._home = CPU
            self._product = self._home.empty(shape, dtype)
            if shared:
                self.target = Target(self._product, left.bounds, right.bounds)

    def add(self, member: int, done: Done) -> None:
        if done.results is None:
            return
        schedule, results = self._schedule, self._home.adopt(done.results)
        if done.subtasks[-1] < schedule.leads[member]:
            # A lead's blocks are adjacent, so those that came together go into place as one.
            self._waiting[schedule.blocks[member][done.subtasks[0]]] = results
        else:
            self._add_apart(member, done.subtasks, results)
        if self.target is None and not self.is_sparse:
            self._place_waiting()

    def _add_apart(self, member: int, subtasks: tuple[int, ...], results: Matrix) -> None:
        schedule, top = self._schedule, 0
        for subtask in subtasks:
            bottom = top + self._left.height(schedule.left[member].factors[subtask])
            result = results if len(subtasks) == 1 else results[top:bottom]
            if (block := schedule.blocks[member][subtask]) == CODED:
                self._coded[member * schedule.subtasks + subtask] = result
            else:
                self._waiting[block] = result
            top = bottom

    def recompute(self, block: int) -> None:
        a, b = divmod(block, self._schedule.column_blocks)
        factors = self._left.block(a), self._right.block(b)
        result = self._backend.multiply(*factors, keep_sparse=self.is_sparse)
        self._waiting[block] = self._home.adopt(result)

    def collect(self, *, leads_are_complete: bool, to_decode: bool) -> Matrix:
        """The product, in which only the blocks that are still to be decoded are undefined."""
        if self.is_sparse:
            blocks = [self._waiting[a] for a, rows in enumerate(self._left.heights) if rows]
            with self._backend.active():
                self._product = self._backend.sparse.vstack(blocks, format="csr")
            self._backend.synchronize()
            return self._product
        if self.target is not None and not leads_are_complete:
            with self._backend.active():
                self._product = self._product.copy()
            self._backend.synchronize()
        self._place_waiting()
        if to_decode:
            self._product = self._backend.adopt(self._product)
        return self._product

    def _place_waiting(self) -> None:
        if not self._waiting:
            return
        with self._home.active():
            for block, result in self._waiting.items():
                a, b = divmod(block, self._schedule.column_blocks)
                top = self._left.bounds[a]
                self._product[top : top + len(result), slice(*self._right.span(b))] = result
        self._home.synchronize()  # Other streams may reuse the results' memory once it is freed.
        self._waiting.clear()

    def decode(self, solution: Solution) -> None:
        """In one pass: scale the results as the mixes were, combine them, and scale back."""
        left, right, on_grid = self._left, self._right, self._schedule.column_blocks > 1
        inputs = [self._coded_tile(row) for row in solution.subtasks.tolist()]
        inputs.append(self._tiles(solution.known, left.scales, self._column_scales))
        column_lengths = self._per_real_column(right.lengths) if on_grid else None
        outputs = self._tiles(solution.missing, left.lengths, column_lengths)
        self._backend.mix(solution.weights, inputs, [outputs])

    def _tiles(self, blocks: NDArray[np.intp], row_scale: Array, column_scale: Array) -> Tiles:
        a, b = np.divmod(blocks, self._schedule.column_blocks)
        rows, columns = map(self._left.span, a.tolist()), map(self._right.span, b.tolist())
        return Tiles(self._product, list(rows), list(columns), row_scale, column_scale)

    def _coded_tile(self, row: int) -> Tiles:
        """A side that was a plain block has not been scaled yet."""
        member, subtask = divmod(row, self._schedule.subtasks)
        a = self._schedule.left[member].factors[subtask]
        b = self._schedule.right[member].factors[subtask]
        result = self._coded[row] = self._backend.adopt(self._coded[row])
        row_scale = column_scale = None
        if a >= 0:
            row_scale = self._left.scales[self._left.bounds[a] :]
        if b >= 0 and self._column_scales is not None:
            column_scale = self._column_scales[self._right.bounds[b] * real_parts(result.dtype) :]
        return Tiles(result, [(0, len(result))], None, row_scale, column_scale)

    @cached_property
    def _column_scales(self) -> Array | None:
        """The row split never mixes columns, so it need not scale them."""
        on_grid = self._schedule.column_blocks > 1
        return self._per_real_column(self._right.scales) if on_grid else None

    def _per_real_column(self, values: Array) -> Array:
        with self._backend.active():
            return values.repeat(real_parts(self._product.dtype))

    def repair(self, solution: Solution, accuracy: Accuracy) -> int:
        """Recompute the decoded entries that cannot be trusted, and count them."""
        left, right = self._left, self._right
        worst = solution.amplification.max(), left.source.worst_norms, right.source.norms
        if not accuracy.rows_to_inspect(*worst).size:
            return 0
        suspects: dict[int, list[tuple[NDArray[np.intp], NDArray[np.float64]]]] = {}
        for block, amplification in zip(solution.missing, solution.amplification, strict=True):
            a, b = divmod(int(block), self._schedule.column_blocks)
            norms = [
                side.source.norms.select(slice(*side.span(i)))
                for side, i in ((left, a), (right, b))
            ]
            rows = accuracy.rows_to_inspect(amplification, *norms) + left.bounds[a]
            if rows.size:
                suspects.setdefault(b, []).append((rows, np.full(rows.size, amplification)))

        repaired = 0
        for b, parts in suspects.items():
            rows, amplifications = map(np.concatenate, zip(*parts, strict=True))
            row_entries = max(right.heights[b], left.source.nbytes // 8 // left.bounds[-1])
            step = max(1, _ENTRIES_AT_A_TIME // row_entries)
            with self._backend.active():
                for first in range(0, len(rows), step):
                    some = slice(first, first + step)
                    repaired += self._repair_rows(rows[some], b, amplifications[some], accuracy)
        return repaired

    def _repair_rows(
        self, rows: NDArray[np.intp], b: int, amplifications: NDArray, accuracy: Accuracy
    ) -> int:
        backend, xp = self._backend, self._backend.xp
        left, right, span = self._left.source, self._right.source, slice(*self._right.span(b))
        values = self._product[xp.asarray(rows), span]
        doubts, floor = accuracy.doubts(
            backend, values, amplifications, left.norms.select(rows), right.norms.select(span)
        )
        kept = np.flatnonzero(CPU.adopt(doubts.any(axis=1)))
        if not kept.size:
            return 0
        rows, doubts = rows[kept], doubts[xp.asarray(kept)]
        matrix = left.take(rows)
        # For a few columns, the sampled sum would read as much memory as recomputing does.
        if values.shape[1] >= 16 and not (left.sparse or right.sparse):
            bound = sampled_bound(backend, matrix, self._right.block(b))
            doubts &= ~(bound >= floor[xp.asarray(kept)])
            kept = np.flatnonzero(CPU.adopt(doubts.any(axis=1)))
            if not kept.size:
                return 0
            rows = rows[kept]
            matrix = left.take(rows)
        columns = np.flatnonzero(CPU.adopt(doubts.any(axis=0))) + span.start
        whole = len(columns) == values.shape[1]
        exact = backend.multiply(matrix, self._right.block(b) if whole else right.take(columns))
        self._product[xp.asarray(rows)[:, None], xp.asarray(columns)] = exact
        return exact.size

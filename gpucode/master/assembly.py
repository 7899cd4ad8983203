"""Putting the product together on the master: collect, decode, check, repair."""

from collections.abc import Collection
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpucode.arrays.sparse_size import require_sparse_product
from gpucode.codes.decoding import Solution
from gpucode.compute.arrays import Array, Matrix, is_sparse, real_parts
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU
from gpucode.compute.tiles import Tiles
from gpucode.master.layout import RowBlocks
from gpucode.master.loop import Master
from gpucode.master.rereading import Rereading
from gpucode.protocol.accuracy import Accuracy, sampled_bound
from gpucode.protocol.messages import Done, Target
from gpucode.protocol.schedule import CODED, Schedule
from gpucode.sources.base import Held
from gpucode.sources.remote import Remote

_ENTRIES_AT_A_TIME = 1 << 23
"""Bounds the memory that checks and repairs take."""
_MOST_BYTES_VIA_HOST = 1 << 20
"""The blocks of a smaller product cost more to put on a GPU one by one than all at once."""
_COLUMNS_WORTH_AN_UPLOAD = 64
"""With fewer, the host multiplies rows in less time than a GPU takes to get them."""


class Assembly:
    """Workers that share the master's memory write their leads straight into `target`.

    If any of them may still be writing at the end, the product is made from a copy.

    Any worker's GPU may be slow or hung, the one beside the master too. So the product of operands
    on the host stays there where that costs little. A `spare` device is one that works.
    """

    def __init__(
        self, master: Master, schedule: Schedule, left: RowBlocks, right: RowBlocks
    ) -> None:
        self._master, transport = master, master.transport
        self._schedule, self._left, self._right = schedule, left, right
        self.is_sparse = left.source.sparse and right.source.sparse and not schedule.has_mixes
        self.target: Target | None = None
        self._waiting: dict[int, Matrix] = {}
        self._coded: dict[int, Array] = {}

        shape, dtype = (left.bounds[-1], right.bounds[-1]), left.source.dtype
        nbytes = shape[0] * shape[1] * dtype.itemsize
        holder = left.source.home if right.source.home is CPU else right.source.home
        from_host, device = holder is CPU, transport.backend_for_operands_on(holder)
        is_small = not self.is_sparse and nbytes <= _MOST_BYTES_VIA_HOST
        gathers_on_host = not transport.shares_memory and (
            is_small or (transport.is_embedded and (from_host or self.is_sparse))
        )
        self._home = CPU if gathers_on_host else device
        self._decoder = CPU if gathers_on_host and from_host else device
        self.results_to = self._home.name if self._home is CPU or transport.is_embedded else None
        """Where workers should copy their results, if they can reach it."""
        if self.is_sparse and not left.source.is_remote:
            a, b = (side.source.rows(0, side.bounds[-1]) for side in (left, right))
            assert is_sparse(a)
            assert is_sparse(b)
            require_sparse_product(self._home, a, b.T, copies=2)
        elif not self.is_sparse:
            self._home.require(nbytes, f"a product of shape {shape}")
            self._product = self._home.empty(shape, dtype)
            if transport.shares_memory:
                self.target = Target(self._product, left.bounds, right.bounds)

    def add(self, member: int, done: Done) -> None:
        if done.results is None:
            return
        schedule, results = self._schedule, self._home.adopt(done.results)
        in_lead = done.subtasks[-1] < schedule.leads[member]
        if in_lead and schedule.lead_is_adjacent[member] and not self.is_sparse:
            # Blocks that came together go into place as one.
            self._waiting[schedule.blocks[member][done.subtasks[0]]] = results
        else:
            with self._home.active():
                self._add_apart(member, done.subtasks, results)
        if self.target is None and not self.is_sparse:
            self._place_waiting()

    def _add_apart(self, member: int, subtasks: tuple[int, ...], results: Matrix) -> None:
        schedule, top = self._schedule, 0
        for subtask in subtasks:
            bottom = top + self._left.height(schedule.left[member].factors[subtask])
            result = results if len(subtasks) == 1 else results[top:bottom]
            if (block := schedule.blocks[member][subtask]) == CODED:
                self._coded[member * schedule.subtasks + subtask] = cast(Array, result)
            else:
                self._waiting[block] = result
            top = bottom

    def recompute(self, block: int, spare: Backend, *, exact: bool) -> None:
        a, b = divmod(block, self._schedule.column_blocks)
        factors = self._left.block(a), self._right.block(b)
        self.put(block, self._multiply(*factors, spare, exact=exact))

    def put(self, block: int, result: Matrix) -> None:
        self._waiting[block] = self._home.adopt(result)

    def _multiply(
        self, left: Matrix, right: Matrix, spare: Backend, *, exact: bool = False
    ) -> Matrix:
        is_quick_here = self._decoder is CPU and right.shape[0] < _COLUMNS_WORTH_AN_UPLOAD
        device = CPU if is_quick_here and not exact else spare
        return device.multiply(left, right, keep_sparse=self.is_sparse, exact=exact)

    def collect(self, *, leads_are_complete: bool, to_decode: bool) -> Matrix:
        """The product, in which only the blocks that are still to be decoded are undefined."""
        if self.is_sparse:
            blocks = [self._waiting[a] for a, rows in enumerate(self._left.heights) if rows]
            with self._home.active():
                self._product = self._home.sparse.vstack(blocks, format="csr")
            self._home.synchronize()
            return self._product
        if self.target is not None and not leads_are_complete:
            with self._home.active():
                self._product = self._product.copy()
            self._home.synchronize()
        self._place_waiting()
        if to_decode:
            self._product = self._decoder.adopt(self._product)
        return self._product

    def _place_waiting(self) -> None:
        if not self._waiting:
            return
        with self._home.active():
            for block, result in self._waiting.items():
                a, b = divmod(block, self._schedule.column_blocks)
                top = self._left.bounds[a]
                self._product[top : top + result.shape[0], slice(*self._right.span(b))] = result
        self._home.synchronize()  # Other streams may reuse the results' memory once it is freed.
        self._waiting.clear()

    def decode(self, solution: Solution) -> None:
        """In one pass: scale the results as the mixes were, combine them, and scale back."""
        scales, lengths = self._left.source.scales_and_lengths(self._decoder)
        column_scales, column_lengths = self._column_norms
        inputs = [self._coded_tile(row) for row in solution.subtasks.tolist()]
        inputs.append(self._tiles(solution.known, scales, column_scales))
        outputs = self._tiles(solution.missing, lengths, column_lengths)
        self._decoder.mix(solution.weights, inputs, [outputs])

    def finish(self) -> None:
        """Wait for decoding and repairs, whose inputs other streams may reuse afterwards."""
        self._decoder.synchronize()

    def _tiles(
        self, blocks: NDArray[np.intp], row_scale: Array, column_scale: Array | None
    ) -> Tiles:
        a, b = np.divmod(blocks, self._schedule.column_blocks)
        rows, columns = map(self._left.span, a.tolist()), map(self._right.span, b.tolist())
        return Tiles(self._product, list(rows), list(columns), row_scale, column_scale)

    def _coded_tile(self, row: int) -> Tiles:
        """A side that was a plain block has not been scaled yet."""
        member, subtask = divmod(row, self._schedule.subtasks)
        a = self._schedule.left[member].factors[subtask]
        b = self._schedule.right[member].factors[subtask]
        result = self._coded[row] = self._decoder.adopt(self._coded[row])
        row_scale = column_scale = None
        if a >= 0:
            row_scale = self._left.source.scales_and_lengths(self._decoder)[0][
                self._left.bounds[a] :
            ]
        if b >= 0 and (column_scales := self._column_norms[0]) is not None:
            column_scale = column_scales[self._right.bounds[b] * real_parts(result.dtype) :]
        return Tiles(result, [(0, len(result))], None, row_scale, column_scale)

    @cached_property
    def _column_norms(self) -> tuple[Array | None, ...]:
        """Scales and lengths for each real column. The row split never mixes columns."""
        if self._schedule.column_blocks == 1:
            return None, None
        norms, parts = (
            self._right.source.scales_and_lengths(self._decoder),
            real_parts(self._product.dtype),
        )
        with self._decoder.active():
            return tuple(values.repeat(parts) for values in norms)

    def repair(
        self, solution: Solution, accuracy: Accuracy, spare: Backend, late: Collection[int]
    ) -> int:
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
            row_entries = 0 if left.source.is_remote else left.source.nbytes // 8 // left.bounds[-1]
            step = max(1, _ENTRIES_AT_A_TIME // max(right.heights[b], row_entries))
            with self._decoder.active():
                for first in range(0, len(rows), step):
                    some = slice(first, first + step)
                    repaired += self._repair_rows(
                        rows[some], b, amplifications[some], accuracy, spare, late
                    )
        return repaired

    def _repair_rows(
        self,
        rows: NDArray[np.intp],
        b: int,
        amplifications: NDArray,
        accuracy: Accuracy,
        spare: Backend,
        late: Collection[int],
    ) -> int:
        backend, xp = self._decoder, self._decoder.xp
        left, right, span = self._left.source, self._right.source, slice(*self._right.span(b))
        assert isinstance(left, Held | Remote)
        assert isinstance(right, Held)
        values = self._product[xp.asarray(rows), span]
        doubts, floor = accuracy.doubts(
            backend, values, amplifications, left.norms.select(rows), right.norms.select(span)
        )
        kept = _where_any(doubts, axis=1)
        if not kept.size:
            return 0
        rows, doubts = rows[kept], doubts[xp.asarray(kept)]
        # For a few columns, the sampled sum would read as much memory as recomputing does.
        is_worth_a_bound = values.shape[1] >= 16 or left.is_remote
        if is_worth_a_bound and not (left.sparse or right.sparse or accuracy.integers):
            bound = self._lower_bound(rows, cast(Array, self._right.block(b)), late)
            doubts &= ~(bound >= floor[xp.asarray(kept)])
            kept = _where_any(doubts, axis=1)
            if not kept.size:
                return 0
            rows = rows[kept]
        columns = _where_any(doubts, axis=0) + span.start
        whole = len(columns) == values.shape[1]
        vectors = self._right.block(b) if whole else right.take(columns)
        if isinstance(left, Remote):
            again = Rereading(self._master, self._left, late).multiply(rows, vectors)
        else:
            again = self._multiply(left.take(rows), vectors, spare)
        self._product[xp.asarray(rows)[:, None], xp.asarray(columns)] = backend.adopt(again)
        return again.size

    def _lower_bound(self, rows: NDArray[np.intp], right: Array, late: Collection[int]) -> Array:
        if isinstance(left := self._left.source, Held):
            return sampled_bound(self._decoder, cast(Array, left.take(rows)), right)
        rereading = Rereading(self._master, self._left, late)
        return self._decoder.adopt(rereading.lower_bound(rows, CPU.adopt(right)))


def _where_any(flags: Array, axis: int) -> NDArray[np.intp]:
    return np.flatnonzero(CPU.adopt(cast(Array, flags.any(axis=axis))))

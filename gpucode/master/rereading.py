"""Repairs of a source's decoded entries, for which workers have to read the rows again."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Matrix
from gpucode.compute.tiles import Span
from gpucode.master.errands import Errand, run_errands
from gpucode.master.layout import RowBlocks
from gpucode.master.loop import Master
from gpucode.protocol.accuracy import level_bound, measure_clipped
from gpucode.sources.remote import Remote

_SHARE_WORTH_A_READ = 1 / 4
"""So many of a block's rows cost as much to read one by one as all of it does at once."""


class Rereading:
    """Its methods take `rows` in ascending order. The `late` workers are asked last."""

    def __init__(self, master: Master, blocks: RowBlocks, late: Collection[int]) -> None:
        assert isinstance(blocks.source, Remote)
        self._master, self._blocks, self._source, self._late = master, blocks, blocks.source, late

    def lower_bound(self, rows: NDArray[np.intp], right: NDArray) -> NDArray[np.float64]:
        """On |these dense rows| @ |right|.T.

        A block whose repairs have cost as much as reading it is read once, for its clipped norms.
        """
        source = self._source
        spans = [
            span
            for span, _ in self._by_block(rows)
            if source.rows_repaired[span] >= _SHARE_WORTH_A_READ * (span[1] - span[0])
            and span not in source.clipped_spans
        ]
        if spans:
            measured = self._run([Errand(span, task=measure_clipped) for span in spans])
            for span, norms in zip(spans, measured, strict=True):
                source.note_clipped(span, norms)
        return level_bound([source.norms.select(rows), source.clipped_norms.select(rows)], right)

    def multiply(self, rows: NDArray[np.intp], right: Matrix) -> Matrix:
        source, errands = self._source, []
        are_separate = source.attach.reader.origin.has_separate_rows
        for span, only in self._by_block(rows):
            source.rows_repaired[span] += len(only)
            errands.append(Errand(span, only, right))
        if are_separate and len(rows) <= self._blocks.mix_height:
            errands = [Errand((0, source.shape[0]), rows, right)]
        return np.concatenate(self._run(errands))

    def _by_block(self, rows: NDArray[np.intp]) -> Iterator[tuple[Span, NDArray[np.intp]]]:
        for block, only in enumerate(np.split(rows, rows.searchsorted(self._blocks.bounds[1:-1]))):
            if only.size:
                yield self._blocks.span(block), only

    def _run(self, errands: list[Errand]) -> list[Any]:
        return run_errands(self._master, self._source, errands, self._late, in_product=True)

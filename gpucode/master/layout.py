"""Which worker holds which rows of an operand. Both classes are complete when made."""

from collections.abc import Sequence
from itertools import pairwise

from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.devices import backend_holding
from gpucode.compute.tiles import Span
from gpucode.protocol.arrangement import Arrangement, Holding
from gpucode.protocol.messages import new_number
from gpucode.protocol.schedule import Share
from gpucode.sources.base import Source
from gpucode.sources.memory import InMemory

_WORTH_NARROWING = 0.75


class RowBlocks:
    """A source cut into row blocks, under one key on every worker."""

    def __init__(self, source: Source, count: int) -> None:
        self.source = source
        self.key = new_number()
        self.bounds = source.bounds(count)
        self.heights = [stop - start for start, stop in pairwise(self.bounds)]
        self.mix_height = max(self.heights)

    def span(self, block: int) -> Span:
        return self.bounds[block], self.bounds[block + 1]

    def parts(self, blocks: Sequence[int], rows: Span) -> list[Span]:
        """The same rows of each block, as far as it has them."""
        top, bottom = rows
        spans = map(self.span, blocks)
        return [(min(start + top, stop), min(start + bottom, stop)) for start, stop in spans]

    def block(self, block: int) -> Matrix:
        return self.source.rows(*self.span(block))

    def height(self, factor: int) -> int:
        return self.heights[factor] if factor >= 0 else self.mix_height


class Layout:
    """The left operand, arranged on some of the workers, its `members`.

    Args:
        narrow: For each member, whether to leave out the columns that its sparse blocks miss.
        resident: The members get all their blocks at once, and keep them between products.
        both_ways: The plain blocks also give terms of sums, which have all the columns.
        subtasks_as_planned: Of the code that delays are drawn for, which healing may replace.
    """

    def __init__(
        self,
        source: Source,
        arrangement: Arrangement,
        members: Sequence[int],
        *,
        narrow: Sequence[bool],
        resident: bool = False,
        exact: bool = False,
        both_ways: bool = False,
        subtasks_as_planned: int | None = None,
    ) -> None:
        self.arrangement = arrangement
        self.code, self.schedule = arrangement.code, arrangement.schedule
        self.members = tuple(members)
        self.member_of = {worker: member for member, worker in enumerate(members)}
        self.left = RowBlocks(source, self.code.blocks[0])
        self.is_resident, self.is_exact, self.is_both_ways = resident, exact, both_ways
        self.subtasks_as_planned = subtasks_as_planned or self.code.subtasks
        self.columns = [
            self._columns_touched(share) if narrows and not both_ways else None
            for share, narrows in zip(self.schedule.left, narrow, strict=True)
        ]
        """For each member, the only columns that it holds, or None for all."""

    def holding(self, worker: int) -> Holding:
        return self.arrangement.holdings[self.member_of[worker]]

    @property
    def nbytes(self) -> int:
        """What the workers hold together; for sparse mixes, an upper bound."""
        source, total = self.left.source, 0
        sizes = source.block_bytes(self.left.bounds)
        for holding in self.arrangement.holdings:
            total += sizes[list(holding.plain)].sum()
            if source.sparse:
                total += ((holding.weights != 0) @ sizes[holding.support]).sum()
            else:
                total += len(holding.weights) * sizes.max()
        return int(total)

    @property
    def bytes_in_dense_mixes(self) -> int:
        mixes = sum(len(holding.weights) for holding in self.arrangement.holdings)
        return int(mixes * self.left.source.block_bytes(self.left.bounds).max())

    def _columns_touched(self, share: Share) -> Array | None:
        source = self.left.source
        if not (isinstance(source, InMemory) and is_sparse(source.matrix)):
            return None
        matrix, home = source.matrix, backend_holding(source.matrix)
        with home.active():
            touched = home.xp.zeros(source.shape[1], bool)
            for block in {*share.factors, *share.support.tolist()}:
                if block >= 0:
                    start, stop = (int(matrix.indptr[row]) for row in self.left.span(block))
                    touched[matrix.indices[start:stop]] = True
            columns = home.xp.flatnonzero(touched)
        return columns if 0 < len(columns) < _WORTH_NARROWING * len(touched) else None

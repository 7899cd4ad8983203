"""A product whose blocks of rows come from the workers, or are solved for."""

import numpy as np

from gpucode.compute.arrays import Matrix, is_sparse
from gpucode.compute.devices import CPU, backend_holding
from gpucode.master.assembly import Assembly
from gpucode.master.conclusion import conclude, noise_model
from gpucode.master.errands import Errand
from gpucode.master.layout import Layout, RowBlocks
from gpucode.master.loop import Master
from gpucode.master.refereed import Begun, Refereed
from gpucode.master.request import Request
from gpucode.master.shipping import Shipper, narrow, within_reach
from gpucode.protocol.messages import (
    SMALL_RIGHT_BYTES,
    Done,
    Run,
)
from gpucode.sources.memory import InMemory


class Product(Refereed):
    """`layout`'s matrix @ `right`."""

    def __init__(
        self,
        master: Master,
        layout: Layout,
        right: Matrix,
        request: Request,
        subtask_seconds: float | None = None,
        begun: Begun | None = None,
    ) -> None:
        schedule = layout.schedule
        super().__init__(master, layout, schedule, request, right.shape[1], subtask_seconds, begun)
        source = InMemory(as_rows(within_reach(master, right), self._left.source.sparse))
        self._right = RowBlocks(source, schedule.column_blocks)
        self.numbers.append(self._right.key)
        self._large_operands.append(self._right.key)
        self._assembly = Assembly(master, schedule, self._left, self._right)
        self._accuracy = noise_model(layout, source, integers=request.integers)
        self._right_in_orders = self._small_right(source)
        self._supplied: set[int] = set()

    def _small_right(self, source: InMemory) -> Matrix | None:
        """The right operand, if it travels with the orders to run."""
        shares_memory = self._master.transport.shares_memory
        if self._schedule.column_blocks > 1:
            return None
        if source.nbytes > SMALL_RIGHT_BYTES:
            return source.matrix if shares_memory else None
        whole = source.for_sending([(0, source.shape[0])])
        return whole if shares_memory else CPU.adopt(whole)

    def run(self) -> Matrix:
        self._report.code = self._layout.code
        self._right.source.home.synchronize()  # The workers' streams do not wait for the caller's.
        with self._working():
            solutions = self._collect_results(self._accuracy.limit)
            product = conclude(
                self._assembly,
                solutions,
                self._accuracy,
                self._request,
                self._spare_device,
                leads_are_complete=self._referee.leads_are_complete,
            )
        if self._left.source.sparse and self._right.source.sparse and not is_sparse(product):
            with (home := backend_holding(product)).active():
                return home.sparse.csr_matrix(product)
        return product

    def _supply(self, member: int, run: Run, stage: slice) -> Run:
        layout, schedule, assembly = self._layout, self._schedule, self._assembly
        worker, columns = self._members[member], layout.columns[member]
        if not layout.is_resident:
            shipper = Shipper(self._master, self._left)
            shipper.ship_stage(worker, schedule.left[member], stage, columns)
        right, share = self._right_in_orders, schedule.right[member]
        if right is None:
            # The right operand that came with a round serves only that round.
            due = stage if member in self._supplied else slice(0, stage.stop)
            self._supplied.add(member)
            Shipper(self._master, self._right).ship_stage(worker, share, due, columns)
        elif columns is not None:
            right = narrow(right, columns)
        return run._replace(
            right=self._right.key if right is None else right,
            right_factors=share.factors,
            target=None if stage.stop is None else assembly.target,
            results_to=assembly.results_to,
            sparse_result=assembly.is_sparse,
        )

    def _add(self, member: int, done: Done) -> None:
        self._assembly.add(member, done)

    def _compute_here(self, block: int) -> None:
        self._assembly.recompute(block, self._spare_device(), exact=self._layout.is_exact)

    def _errand_for(self, block: int) -> Errand:
        return Errand(
            self._left.span(block),
            right=self._right.block(0),
            sparse_result=self._assembly.is_sparse,
            exact=self._layout.is_exact,
        )

    def _put(self, block: int, result: Matrix) -> None:
        self._assembly.put(block, result)

    def _release_operands(self) -> None:
        if self._right_in_orders is None:
            self._roster.drop(self._right.key)
        right = self._right.source
        is_in_place = self._right_in_orders is None or right.nbytes > SMALL_RIGHT_BYTES
        self._let_go(is_right_borrowed=is_in_place and right.is_borrowed)

    def _empty_blocks(self) -> list[int]:
        heights, widths = self._left.heights, self._right.heights
        if 0 not in heights and 0 not in widths:
            return []
        return np.flatnonzero(np.outer(heights, widths) == 0).tolist()


def as_rows(right: Matrix, left_is_sparse: bool) -> Matrix:
    """Transposed, and in the layout that spares every subtask a copy."""
    with (home := backend_holding(right)).active():
        if is_sparse(right):
            return right.T if left_is_sparse else right.T.tocsr()
        return (home.xp.ascontiguousarray(right) if left_is_sparse else right).T

"""A left operand whose blocks go out as one product needs them, and are dropped after it."""

import numpy as np

from gpucode import codes
from gpucode.arrays import dtypes
from gpucode.arrays.direct import plain_product
from gpucode.codes import Code
from gpucode.compute.arrays import Matrix, is_sparse
from gpucode.master import code_choice
from gpucode.master.code_choice import Workload
from gpucode.master.layout import Layout
from gpucode.master.loop import Master
from gpucode.master.product import Product
from gpucode.master.request import Request
from gpucode.master.shipping import within_reach
from gpucode.master.summed import SummedProduct
from gpucode.protocol.arrangement import arrangement_of
from gpucode.report import Tally
from gpucode.sources.memory import InMemory


class OneOff:
    def __init__(self, master: Master, matrix: Matrix, code: Code | None) -> None:
        self._master, self._matrix, self._code = master, matrix, code
        self.shape: tuple[int, ...] = matrix.shape
        self.dtype: np.dtype = matrix.dtype
        self.is_sparse = is_sparse(matrix)

    @property
    def peak(self) -> int:
        return dtypes.largest_magnitude(self._matrix)

    def multiply_on_workers(self, right: Matrix, request: Request) -> Matrix:
        master = self._master
        source = InMemory(within_reach(master, dtypes.cast(self._matrix, right.dtype)))
        source.home.synchronize()
        both_dense = not (source.sparse or is_sparse(right))
        workload = Workload.of(master, source, right.shape[1], may_use_grid=both_dense)
        master.turn(0)
        roster, given = master.roster, self._code
        members = roster.seated(given.n) if given else roster.alive or roster.seated()
        if len(members) < (given.n if given else 1):
            request.report.recomputed = 1
            return plain_product(source.matrix, right)
        if both_dense and not given and self._can_be_one_call(request):
            return self._in_one_call(source.matrix, members, right, request)
        # A sparse matrix has to be copied to be cut by columns, which pays only if less is sent.
        if not (given or (source.sparse and master.transport.shares_memory)):
            inner = workload._replace(rows=source.shape[1], may_use_grid=False)
            if code := code_choice.for_inner_axis(len(members), inner, source.shape[0], right.size):
                return self._as_a_sum(source, code, members, right, request)
        if given:
            code = code_choice.fit(given, workload, safeguards=request.safeguards)
        else:
            code = code_choice.choose(len(members), workload, exact=source.sparse)
        layout = Layout(
            source, arrangement_of(code), members, narrow=[master.transport.narrows] * len(members)
        )
        return Product(master, layout, right, request).run()

    def _can_be_one_call(self, request: Request) -> bool:
        """Workers on the master's own GPU cannot be late by themselves, unless they are made to."""
        is_watched = request.stragglers or request.progress or not request.safeguards
        return self._master.transport.rounds_always_win and not is_watched

    def _in_one_call(
        self, left: Matrix, members: tuple[int, ...], right: Matrix, request: Request
    ) -> Matrix:
        report = request.report
        request.stopwatch.switch("compute")
        product = plain_product(left, within_reach(self._master, right))
        self._master.backend.synchronize()
        report.code, report.members = codes.uncoded(len(members), 1).by_rows(), members
        report.completed = Tally(len(self._master.roster), dict.fromkeys(members, 1))
        return product

    def _as_a_sum(
        self, left: InMemory, code: Code, members: tuple[int, ...], right: Matrix, request: Request
    ) -> Matrix:
        """Each worker gets some columns of the left operand, and the same rows of the right."""
        columns = left.matrix.T
        if is_sparse(columns):
            with left.home.sparse_calls():
                columns = columns.tocsr()
        whole = [False] * len(members)
        layout = Layout(
            InMemory(columns), arrangement_of(code), members, narrow=whole, both_ways=True
        )
        return SummedProduct(self._master, layout, "transposed", right, request).run()

    def multiply_alone(self, right: Matrix) -> Matrix:
        return plain_product(self._matrix, right)

"""Sums over the row blocks, with each term from any holder: Aᵀy = Σ A_bᵀ y_b, and Σ A_bᴴ A_b x."""

from functools import cached_property

from gpucode.compute.arrays import Array, Matrix, is_sparse, size_in_bytes
from gpucode.compute.devices import CPU
from gpucode.compute.tiles import Span
from gpucode.master.errands import Errand
from gpucode.master.layout import Layout
from gpucode.master.loop import Master
from gpucode.master.peer import Shipment
from gpucode.master.product import as_rows
from gpucode.master.refereed import Begun, Refereed
from gpucode.master.request import Request
from gpucode.master.shipping import Shipper, within_reach
from gpucode.protocol.messages import (
    SMALL_RIGHT_BYTES,
    Blocks,
    Done,
    Form,
    Keep,
    Run,
    new_number,
)
from gpucode.protocol.referee import Policy
from gpucode.sources.base import stacked_spans
from gpucode.sources.memory import InMemory
from gpucode.worker.store import multiply_once


class Summation:
    """Adds terms in pairs along a fixed tree, so the bits do not depend on the order of arrival.

    Neighbours are added as soon as both are there, so few terms wait at any time.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._added: set[int] = set()
        self._waiting: dict[tuple[int, int], Matrix | None] = {}
        """By the number of terms that a node spans, and its place among such nodes."""

    def add(self, index: int, term: Matrix | None) -> None:
        """None is zero. A repeat is ignored."""
        if index in self._added:
            return
        self._added.add(index)
        span = 1
        while span < self._count:
            if (index ^ 1) * span < self._count:
                if (span, index ^ 1) not in self._waiting:
                    break
                other = self._waiting.pop((span, index ^ 1))
                with CPU.active():
                    term = other if term is None else term if other is None else term + other
            span, index = 2 * span, index // 2
        self._waiting[span, index] = term

    @staticmethod
    def of_stack(terms: Array) -> Array:
        """The same sum along the first axis, a level of the tree at a time. It uses `terms` up."""
        with CPU.active():
            while len(terms) > 1:
                terms[:-1:2] += terms[1::2]
                terms = terms[::2]
        return terms[0].copy()

    @property
    def result(self) -> Matrix:
        (total,) = self._waiting.values()
        assert total is not None
        return total


class SummedProduct(Refereed):
    """`layout`'s matrix in this `form` @ `right`. A worker gets only the rows of it that it needs.

    With `rounds_add_up`, each answer to the round that was `begun` is the sum of its terms.
    """

    def __init__(
        self,
        master: Master,
        layout: Layout,
        form: Form,
        right: Matrix,
        request: Request,
        subtask_seconds: float | None = None,
        begun: Begun | None = None,
        *,
        rounds_add_up: bool = False,
    ) -> None:
        self._code, schedule = layout.arrangement.summed
        super().__init__(master, layout, schedule, request, right.shape[1], subtask_seconds, begun)
        self._form, self._shares_memory = form, master.transport.shares_memory
        right = within_reach(master, right) if self._shares_memory else CPU.adopt(right)
        self._right, self._right_key = InMemory(right), new_number()
        self.numbers.append(self._right_key)
        self._large_operands.append(self._right_key)
        self._is_right_in_place = self._shares_memory and self._right.nbytes > SMALL_RIGHT_BYTES
        self._shipped: set[tuple[int, int]] = set()
        self._is_sparse = self._left.source.sparse and is_sparse(right)
        self._sum = Summation(schedule.block_count)
        self._spare_terms: dict[int, Matrix] | None = {} if begun and rounds_add_up else None
        """They wait for the end, since a late answer to the round may still include them."""

    def run(self) -> Matrix:
        self._report.code = self._code
        for block in self._empty_blocks():
            self._sum.add(block, None)
        with self._working():
            self._collect_results(Policy().limit)
        for block, term in (self._spare_terms or {}).items():
            self._sum.add(block, term)
        return self._sum.result.copy()  # A lone term may lie in a round's standing buffer.

    def _supply(self, member: int, run: Run, stage: slice) -> Run:
        worker = self._members[member]
        if not self._layout.is_resident:
            self._ship_blocks(worker, run, is_first=not stage.start)
        spans = [self._left.span(run.left_factors[subtask]) for subtask in run.subtasks]
        # Taking columns out of a sparse operand costs as much as all of it.
        if self._form == "gram" or (self._shares_memory and not self._right.sparse):
            right, factor = self._all_of_right, 0
        else:
            right, spans = self._rows_of_right(spans), stacked_spans(spans)
            factor = new_number()
        travels_apart = size_in_bytes(right) > SMALL_RIGHT_BYTES and not self._shares_memory
        if travels_apart and (worker, factor) not in self._shipped:
            self._shipped.add((worker, factor))
            loads = iter([Blocks(self._right_key, {factor: right})])
            self._roster.ship(worker, Shipment(self._right_key, loads, background=False))
        return run._replace(
            right=self._right_key if travels_apart else right,
            right_factors=(factor,) * len(run.left_factors),
            results_to=CPU.name,
            sparse_result=self._is_sparse,
            form=self._form,
            spans=None if self._form == "gram" else dict(zip(run.subtasks, spans, strict=True)),
        )

    def _ship_blocks(self, worker: int, run: Run, *, is_first: bool) -> None:
        key, blocks = self._left.key, [run.left_factors[subtask] for subtask in run.subtasks]
        if is_first:
            self._roster.send_load(worker, key, Keep(key, -1, (), both_ways=True))
        Shipper(self._master, self._left).ship_plain(worker, blocks)

    @cached_property
    def _all_of_right(self) -> Matrix:
        if self._is_right_in_place:
            return self._as_factor(self._right.matrix)
        return self._rows_of_right([(0, self._right.shape[0])])

    def _rows_of_right(self, spans: list[Span]) -> Matrix:
        return self._as_factor(self._right.for_sending(spans))

    def _as_factor(self, rows: Matrix) -> Matrix:
        factor = as_rows(rows, self._left.source.sparse)
        self._right.home.synchronize()  # The workers' streams do not wait for the caller's.
        return factor

    def _add(self, member: int, done: Done) -> None:
        assert done.results is not None
        blocks, results = self._schedule.blocks[member], CPU.adopt(done.results)
        is_the_rounds = done.subtasks == self._given.get(self._members[member])
        if is_the_rounds and self._spare_terms is not None:
            for index, subtask in enumerate(done.subtasks):
                self._sum.add(blocks[subtask], None if index else results)
            return
        height = self._left.source.shape[1]
        for index, subtask in enumerate(done.subtasks):
            is_all = len(done.subtasks) == 1  # As a sparse result always is.
            self._put(blocks[subtask], results if is_all else results[index * height :][:height])

    def _compute_here(self, block: int) -> None:
        order = self._errand_for(block).order(-1, block, self._left.block(block))
        self._put(block, multiply_once(order, self._spare_device()))

    def _errand_for(self, block: int) -> Errand:
        span = self._left.span(block)
        right = self._all_of_right if self._form == "gram" else self._rows_of_right([span])
        return Errand(span, None, right, self._form, self._is_sparse, self._layout.is_exact)

    def _put(self, block: int, result: Matrix) -> None:
        if self._spare_terms is None:
            self._sum.add(block, CPU.adopt(result))
        else:
            self._spare_terms[block] = CPU.adopt(result)

    def _release_operands(self) -> None:
        if self._shipped:
            self._roster.drop(self._right_key)
        self._let_go(is_right_borrowed=self._is_right_in_place and self._right.is_borrowed)

    def _empty_blocks(self) -> list[int]:
        return [block for block, height in enumerate(self._left.heights) if not height]

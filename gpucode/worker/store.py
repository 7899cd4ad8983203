"""What a worker holds of one operand: plain blocks, and mixes."""

import traceback
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, cast
from weakref import WeakValueDictionary

import numpy as np

from gpucode.compute import profiling
from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.backend import Backend, Group
from gpucode.compute.devices import CPU
from gpucode.compute.terms import Left, Term
from gpucode.protocol.messages import (
    Blocks,
    Done,
    Form,
    Keep,
    Load,
    Loaded,
    Multiply,
    Reply,
    Slab,
    Survey,
)
from gpucode.worker.mixing import Mixing, compiled_for

Copies: TypeAlias = WeakValueDictionary[Hashable, Any]
"""What has been copied to one device, by job or by (key, block), for as long as it is in use."""

_terms_made_for: set[tuple[np.dtype, bool]] = set()
"""The kinds of block whose kernel this process has compiled."""


class _Place(NamedTuple):
    stack: Array
    top: int
    bottom: int


class Store:
    """One thread may take loads in while another uses the factors. Their rows have been read."""

    def __init__(self, copies: Copies) -> None:
        self.factors: dict[int, Matrix] = {}
        """Only those that are complete, and that any stream may read."""
        self.terms: dict[int, Term] = {}
        """Of the plain blocks, if the operand is used both ways."""
        self.groups: dict[tuple[int, Form], tuple[object, Group]] = {}
        """By its first subtask and its form, the latest group and its purpose."""
        self.error: str | None = None
        self.is_dropped = False
        self._copies = copies
        self._both_ways = False
        self._inherited: dict[int, Matrix] = {}
        self._places: dict[int, _Place] = {}
        self._last_place: _Place | None = None
        self._mixing = Mixing()

    @staticmethod
    def takes_in_place(load: Load, backend: Backend) -> bool:
        """Whether `take` has nothing for the device to do, and so never waits."""
        if not isinstance(load, Blocks) or load.stacked_rows:
            return False
        kind = backend.xp.ndarray
        return all(isinstance(b, kind) and backend.holds(b) for b in load.blocks.values())

    def may_compile(self, load: Load) -> bool:
        """Whether this may be the process's first use of a kernel in its dtype."""
        if isinstance(load, Blocks | Keep) and self._both_ways:
            blocks = load.blocks if isinstance(load, Blocks) else self._inherited
            return not _terms_made_for.issuperset(map(_kind_of, blocks.values()))
        if not isinstance(load, Slab) or load.weights is None or is_sparse(load.data):
            return False
        return cast(Array, load.data).dtype not in compiled_for

    def inherit(self, order: Keep, earlier: "Store | None") -> None:
        """At once, since `earlier` may be dropped before `take` has its turn. It never waits."""
        wanted = [*order.factors, *(~mix for mix in range(order.to_amend))]
        self._both_ways = order.both_ways
        if not wanted:
            return
        if earlier is None or not all(factor in earlier.factors for factor in wanted):
            self.error = "the worker no longer holds the blocks that it was to keep"
            return
        self._inherited = {factor: earlier.factors[factor] for factor in wanted}
        self._places = {f: earlier._places[f] for f in wanted if f in earlier._places}
        self.terms = {f: earlier.terms[f] for f in wanted if f in earlier.terms}

    def take(self, load: Load, backend: Backend) -> list[Reply]:
        began, rows, room = perf_counter(), 0, None
        results: list[Reply] = []
        try:
            match load:
                case _ if self.is_dropped:
                    pass
                case Blocks():
                    rows = self.keep(load, backend)
                case _ if self.error:
                    pass
                case Slab():
                    with profiling.phase("encode"):
                        rows = self.encode(load, backend)
                case Keep():
                    self._take_over(load, backend)
                case Multiply() if load.has_result:
                    results.append(Done(load.key, (load.number,), multiply_once(load, backend)))
                case Survey():
                    room = backend.free_bytes()
        except Exception:
            backend.check()
            self.error = traceback.format_exc()
        seconds = perf_counter() - began if isinstance(load, Slab) else 0.0
        extra_bytes = sum(term.extra_bytes for term in list(self.terms.values()))
        return [*results, Loaded(load.key, seconds, self.error, rows, room, extra_bytes)]

    def joined(self, factors: Sequence[int]) -> list[Matrix]:
        """Those that follow each other in a stack come as one matrix."""
        found: list[Matrix] = []
        run = None
        for factor in factors:
            place = self._places.get(factor)
            if run and place and place.stack is run.stack and place.top == run.bottom:
                run = run._replace(bottom=place.bottom)
                found[-1] = run.stack[run.top : run.bottom]
            else:
                run = place
                found.append(self.factors[factor])
        return found

    def keep(self, message: Blocks, backend: Backend) -> int:
        blocks = cast(dict[int, Matrix], message.blocks)
        if self.takes_in_place(message, backend):
            self._publish(blocks, backend, waits=False)
            return sum(block.shape[0] for block in blocks.values())
        kept: dict[int, Matrix] = {}
        for block, rows in blocks.items():
            if message.stacked_rows:
                kept[block] = self._stack(block, backend.adopt(rows), message.stacked_rows, backend)
            elif message.were_read:
                kept[block] = backend.prepare(backend.adopt(rows))
            elif (shared := self._copies.get((message.key, block))) is not None:
                kept[block] = shared
            else:
                kept[block] = backend.prepare(backend.adopt(rows))
                self._copies[message.key, block] = kept[block]
        self._publish(kept, backend)
        return sum(block.shape[0] for block in blocks.values())

    def encode(self, slab: Slab, backend: Backend) -> int:
        mixes = self._mixing.add(slab, backend.adopt(cast(Matrix, slab.data)), backend)
        self._publish({~index: backend.prepare(mix) for index, mix in enumerate(mixes)}, backend)
        if slab.is_last:
            self._mixing = Mixing()
        return sum(stop - start for start, stop in slab.spans)

    def _take_over(self, order: Keep, backend: Backend) -> None:
        held, self._inherited = self._inherited, {}
        if order.columns is not None:
            held = {f: _renumbered(matrix, *order.columns, backend) for f, matrix in held.items()}
        self._mixing = Mixing([held.pop(~mix) for mix in range(order.to_amend)])
        self._publish(held, backend)

    def _publish(self, factors: dict[int, Matrix], backend: Backend, *, waits: bool = True) -> None:
        lacking = [f for f in factors if f >= 0 and self._both_ways and f not in self.terms]
        terms = {factor: backend.term(factors[factor]) for factor in lacking}
        _terms_made_for.update(_kind_of(factors[factor]) for factor in lacking)
        if waits:
            backend.synchronize()
        self.terms.update(terms)
        self.factors.update(factors)

    def _stack(self, block: int, rows: Matrix, height: int, backend: Backend) -> Array:
        """A copy of `rows` below those before them, in an array of this height."""
        assert not is_sparse(rows)
        if self._last_place is None:
            shape = (height, rows.shape[1])
            backend.require(height * shape[1] * rows.itemsize, "a worker's blocks")
            self._last_place = _Place(backend.empty(shape, rows.dtype), 0, 0)
        stack, _, top = self._last_place
        self._places[block] = self._last_place = _Place(stack, top, top + len(rows))
        with backend.active():
            stack[top : top + len(rows)] = rows
        return stack[top : top + len(rows)]


def _kind_of(block: Any) -> tuple[np.dtype, bool]:
    return block.dtype, is_sparse(block)


def _renumbered(matrix: Matrix, places: Array, width: int, backend: Backend) -> Matrix:
    assert is_sparse(matrix)
    with backend.sparse_calls():
        indices = backend.xp.asarray(places.astype(matrix.indices.dtype))[matrix.indices]
        moved = type(matrix)((matrix.data, indices, matrix.indptr), shape=(matrix.shape[0], width))
    return backend.prepare(moved)


def in_form(block: Matrix, form: Form, backend: Backend) -> Left:
    """The left factor for a right one that belongs to this block alone."""
    if form == "plain":
        return block
    term = backend.term(backend.prepare(block))
    return term if form == "gram" else term.over((0, block.shape[0]))


def multiply_once(order: Multiply, backend: Backend) -> Matrix:
    """With the result on the host."""
    if order.task:
        return order.task(cast(Matrix, order.data))
    assert order.right is not None
    left = in_form(backend.adopt(cast(Matrix, order.data)), order.form, backend)
    product = backend.multiply(
        left, order.right, keep_sparse=order.sparse_result, exact=order.exact
    )
    with backend.active():
        return CPU.adopt(product)

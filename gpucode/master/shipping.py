"""Getting each worker the blocks that its subtasks need, and no others."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Kind
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.tiles import Span, Tiles
from gpucode.master.layout import Layout, RowBlocks
from gpucode.master.loop import Master
from gpucode.master.peer import Shipment
from gpucode.master.premixing import Premixer
from gpucode.protocol.accuracy import measure
from gpucode.protocol.arrangement import Holding
from gpucode.protocol.messages import Blocks, Keep, Load, Parcel, Slab, Survey, Unread
from gpucode.protocol.schedule import Share
from gpucode.sources.base import span_indices, stacked_spans
from gpucode.sources.memory import InMemory
from gpucode.sources.remote import Remote

_LEAST_LOAD_BYTES, _BACKGROUND_LOAD_BYTES, _MOST_LOAD_BYTES = 1 << 20, 1 << 22, 1 << 25
_LOADS_PER_SHARE = 16
"""So that the loads under way add little to a worker's memory."""
_MOST_WEAR = 16
"""A block that is taken out of a mix leaves its rounding behind, so in the end mixes are redone."""
_NO_ROWS = np.empty((0, 0))


class Terms(NamedTuple):
    """What goes into a worker's mixes."""

    blocks: NDArray[np.intp]
    weights: NDArray[np.float64]
    adds: bool = False
    """To the mixes that it has."""
    subtracts: bool = False


class Shipper:
    """Sends one operand. In the background, its loads are small and give way to others."""

    def __init__(self, master: Master, blocks: RowBlocks, *, background: bool = False) -> None:
        self._master, self._blocks, self._source = master, blocks, blocks.source
        self._background = background
        self._in_place = master.transport.shares_memory and self._source.lies_on(master.backend)
        most = _BACKGROUND_LOAD_BYTES if background else _MOST_LOAD_BYTES
        even = self._source.nbytes // (max(1, len(master.roster.alive)) * _LOADS_PER_SHARE)
        # A load costs a GPU as much in calls as several MiB do in copying.
        self._load_bytes = most
        if master.backend is CPU:
            self._load_bytes = min(most, max(_LEAST_LOAD_BYTES, even))
        self._premixers: dict[Hashable, Premixer] = {}

    def ship_stage(self, worker: int, share: Share, subtasks: slice, columns: Array | None) -> None:
        """Send what these subtasks need and earlier ones do not, narrowed to `columns`."""
        earlier = set(share.factors[: subtasks.start or 0])
        factors = [f for f in dict.fromkeys(share.factors[subtasks]) if f not in earlier]
        if factors:
            loads: Iterable[Load] = self._plain([f for f in factors if f >= 0], columns)
            if min(factors) < 0:
                loads = chain(loads, self._slabs(Terms(share.support, share.weights), columns))
            self._ship(worker, loads)

    def ship_plain(self, worker: int, blocks: list[int]) -> None:
        self._ship(worker, self._plain(blocks, None))

    def ship_holding(
        self, layout: Layout, worker: int, earlier: Layout | None, wear: int
    ) -> tuple[int, int]:
        """Send what the worker lacks of a resident layout, given that it holds an `earlier` one.

        `wear` is how often blocks have been taken out of its mixes. Returns the rows that it will
        take in, and the new wear.
        """
        blocks, key, new = self._blocks, self._blocks.key, layout.holding(worker)
        old = earlier.holding(worker) if earlier else Holding()
        columns = layout.columns[layout.member_of[worker]]
        terms = self._terms(old, new, may_subtract=wear < _MOST_WEAR)
        kept = [block for block in new.plain if block in old.plain]
        kept += [~mix for mix in range(len(new.weights))] if not len(terms.blocks) else []
        to_amend = min(len(old.weights), len(new.weights)) * (terms.adds and len(terms.blocks) > 0)
        keep = Keep(key, -1, tuple(kept), to_amend, both_ways=layout.is_both_ways)
        first = [keep] if layout.is_both_ways and not earlier else []
        if earlier:
            before = earlier.columns[earlier.member_of[worker]]
            renumbering = _renumbering(before, columns, self._source.shape[1])
            self._let_read(worker)
            # It must not wait in a shipment, or the earlier layout might be dropped before it.
            keep = keep._replace(earlier=earlier.left.key, columns=renumbering)
            self._master.roster.send_load(worker, key, keep)
        lacking = [block for block in new.plain if block not in old.plain]
        plain = self._plain(lacking, columns, stacked=self._is_worth_stacking(layout, worker))
        # In the background, a pass for many workers would hold products up.
        peers = None
        if len(terms.blocks) and not self._background:
            peers = layout.schedule.system_of_block[terms.blocks[0]], len(new.weights)
        self._ship(worker, chain(first, plain, self._slabs(terms, columns, peers), [Survey(key)]))
        rows = sum(blocks.heights[block] for block in lacking)
        if self._is_quicker_mixed_here(terms):
            rows += len(terms.weights) * blocks.mix_height
        else:
            rows += sum(blocks.heights[block] for block in terms.blocks)
        return rows, wear + terms.subtracts if terms.adds else 0

    def _ship(self, worker: int, loads: Iterable[Load]) -> None:
        self._let_read(worker)
        self._master.roster.ship(worker, Shipment(self._blocks.key, iter(loads), self._background))

    def _let_read(self, worker: int) -> None:
        if isinstance(self._source, Remote):
            self._master.roster.let_read(worker, self._blocks.key, self._source)

    def _terms(self, old: Holding, new: Holding, *, may_subtract: bool) -> Terms:
        """The difference between the mixes, or all of the new ones, whichever moves less."""
        whole, blocks = Terms(new.support, new.weights), np.union1d(old.support, new.support)
        before, after = (each.weights_on(blocks, len(new.weights)) for each in (old, new))
        differs = (before != after).any(axis=0)
        subtracts = bool(((before != after) & (before != 0)).any())
        change = Terms(blocks[differs], (after - before)[:, differs], True, subtracts)
        # Taking a sparse block out would leave its entries behind, as rounding.
        if subtracts and (self._source.sparse or not may_subtract):
            return whole
        cost = len(whole.weights if self._is_quicker_mixed_here(whole) else whole.blocks)
        return change if len(change.blocks) < cost else whole

    def _is_quicker_mixed_here(self, terms: Terms) -> bool:
        source = self._source
        is_sent = not (self._in_place or source.is_remote or source.sparse or terms.adds)
        return is_sent and len(terms.weights) < len(terms.blocks)

    def _is_worth_stacking(self, layout: Layout, worker: int) -> bool:
        """A device takes adjacent blocks in one library call. Views of the source already are."""
        source, device = self._source, self._master.backend
        if layout.is_exact or source.sparse:
            return False
        hello = self._master.roster.hello(worker)
        is_beside = hello is not None and (hello.pid, hello.device) == (os.getpid(), device.name)
        return not (is_beside and source.lies_on(device))

    def _plain(
        self, plain: list[int], columns: Array | None, *, stacked: bool = False
    ) -> Iterator[Blocks]:
        """With `stacked`, the worker keeps the blocks in one array."""
        blocks, source = self._blocks, self._source
        if self._in_place:
            if plain:
                yield Blocks(blocks.key, {block: blocks.block(block) for block in plain})
            return
        fitting = self._load_bytes * len(blocks.heights) // max(1, source.nbytes)
        step = 1 if source.is_remote else max(1, fitting)
        stacked_rows = sum(blocks.heights[block] for block in plain) if stacked else 0
        for first in range(0, len(plain), step):
            some = plain[first : first + step]
            parcels = {block: self._parcel([blocks.span(block)], columns) for block in some}
            yield Blocks(blocks.key, parcels, stacked_rows)

    def _slabs(self, terms: Terms, columns: Array | None, peers: Hashable = None) -> Iterator[Slab]:
        """Workers with the same `peers` mix much the same blocks, into as many mixes."""
        if not self._is_quicker_mixed_here(terms):
            return self._slabs_to_mix(terms, columns)
        premixer = Premixer(self._blocks)
        if peers is not None:
            premixer = self._premixers.setdefault(peers, premixer)
        return self._mixed_slabs(terms, partial(premixer.rows_for, premixer.add(*terms[:2])))

    def _mixed_slabs(self, terms: Terms, mix: Callable[[Span], Array]) -> Iterator[Slab]:
        # A source in storage is read for the slab, and one in memory is mixed where it lies.
        pieces = terms.weights if isinstance(self._source, InMemory) else terms.blocks
        for slab in self._cut(self._empty_slab(terms), len(pieces)):
            places = stacked_spans([slab.rows] * len(terms.weights))
            yield slab._replace(weights=None, data=mix(slab.rows), spans=places)

    def _slabs_to_mix(self, terms: Terms, columns: Array | None) -> Iterator[Slab]:
        blocks, source, device = self._blocks, self._source, self._master.backend
        spans, slab = [blocks.span(block) for block in terms.blocks], self._empty_slab(terms)
        if not spans:
            return
        if source.is_remote or (source.sparse and terms.adds):
            # A few rows of every block would unpack each of a file's chunks again and again.
            for index, span in enumerate(spans):
                yield self._filled(slab, [span], columns)._replace(
                    weights=terms.weights[:, [index]],
                    adds=terms.adds or index > 0,
                    is_last=index == len(spans) - 1,
                )
        elif self._in_place:
            assert isinstance(source, InMemory)
            scales, _ = source.scales_and_lengths(CPU if source.sparse else device)
            yield slab._replace(data=source.row_major, spans=spans, scale=scales)
        else:
            if device is CPU and not source.sparse:
                load_decoding(source.dtype)
            for part in self._cut(slab, len(spans)):
                yield self._filled(part, blocks.parts(terms.blocks.tolist(), part.rows), columns)

    def _empty_slab(self, terms: Terms) -> Slab:
        key, height = self._blocks.key, self._blocks.mix_height
        return Slab(key, terms.weights, height, (0, height), _NO_ROWS, [], None, terms.adds)

    def _cut(self, slab: Slab, pieces: int) -> Iterator[Slab]:
        """Into as many rows as make a load, when each comes with so many pieces."""
        source, height = self._source, slab.height
        step = max(1, self._load_bytes // (max(1, source.nbytes // source.shape[0]) * pieces))
        for top in range(0, height, step):
            bottom = min(top + step, height)
            yield slab._replace(rows=(top, bottom), is_last=bottom == height)

    def _filled(self, slab: Slab, parts: list[Span], columns: Array | None) -> Slab:
        source = self._source
        scales = None if source.is_remote else source.scales[span_indices(parts)]
        data = self._parcel(parts, columns)
        return slab._replace(data=data, spans=stacked_spans(parts), scale=scales)

    def _parcel(self, spans: Sequence[Span], columns: Array | None) -> Parcel:
        parcel = self._source.for_sending(spans)
        return parcel if isinstance(parcel, Unread) else narrow(parcel, columns)


def _renumbering(before: Array | None, after: Array | None, width: int) -> tuple[Array, int] | None:
    """From the columns that a worker's sparse blocks were narrowed to, to its new ones."""
    if before is None:
        return None
    before = CPU.adopt(before)
    if after is None:
        return before, width
    after = CPU.adopt(after)
    return None if np.array_equal(before, after) else (after.searchsorted(before), len(after))


@cache
def load_decoding(dtype: np.dtype) -> None:
    """The master's kernels on the CPU. Done first, it fills Numba's cache once for all ranks."""
    source, target = (Tiles(np.zeros((1, 1), dtype), [(0, 1)]) for _ in range(2))
    CPU.mix(np.ones((1, 1)), [source], [target])
    measure(np.zeros((1, 1), dtype))


def narrow(matrix: Kind, columns: Array | None) -> Kind:
    if columns is None:
        return matrix
    home = backend_holding(matrix)
    with home.active():
        narrowed = matrix[:, home.adopt(columns)]
    home.synchronize()
    return narrowed


def within_reach(master: Master, matrix: Kind) -> Kind:
    """On the master's device if the workers read it there, or a CPU must send it to them."""
    if not master.transport.shares_memory and master.backend is not CPU:
        return matrix
    return master.backend.adopt(matrix)

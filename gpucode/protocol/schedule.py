"""A code, rearranged into the tables that a run looks things up in."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gpucode.codes import Code
from gpucode.codes.arguments import MAX_SUBTASKS, MAX_WORKERS
from gpucode.codes.decoding import independent_systems

CODED = -1
_LARGEST_EXPONENT = 4


class Share(NamedTuple):
    """What one worker holds of one operand."""

    factors: tuple[int, ...]
    """For each subtask, a block, or ~j for mix j."""
    support: NDArray[np.intp]
    """The blocks in the mixes."""
    weights: NDArray[np.float64]
    """A row for each mix and a column for each block of the support."""


class Schedule:
    """Subtask k of worker i is row i·subtasks + k of the code's generator.

    Where workers hold unequal shares, `counts` tell how many of its rows each one runs, and
    `leads` how many of those are its own blocks.
    """

    def __init__(
        self, code: Code, counts: Sequence[int] | None = None, leads: Sequence[int] | None = None
    ) -> None:
        if counts is None and (code.n > MAX_WORKERS or code.subtasks > MAX_SUBTASKS):
            raise ValueError(
                f"a code may have {MAX_WORKERS} workers with {MAX_SUBTASKS} subtasks each, "
                f"but this one has {code.n} with {code.subtasks}"
            )
        code = _within_range(code)
        self.counts = list(counts or [code.subtasks] * code.n)
        self.workers, self.subtasks = code.n, code.subtasks
        self.row_blocks, self.column_blocks = code.blocks
        self.block_count = self.row_blocks * self.column_blocks
        rows = [range(w * code.subtasks, w * code.subtasks + n) for w, n in enumerate(self.counts)]
        self.left = [_share(code.left, own) for own in rows]
        self.right = [_share(code.right, own) for own in rows]
        self.blocks = [
            [
                a * self.column_blocks + b if a >= 0 and b >= 0 else CODED
                for a, b in zip(left.factors, right.factors, strict=True)
            ]
            for left, right in zip(self.left, self.right, strict=True)
        ]
        """For each worker and subtask, the block of the product that it yields, or CODED."""
        self.leads = list(leads or self._find_leads())
        """How many of each worker's first subtasks yield blocks that it owns.

        No block is in two leads, so workers can write theirs straight into a shared array.
        """
        self.lead_is_adjacent = [
            all(block == blocks[0] + k for k, block in enumerate(blocks[:lead]))
            for blocks, lead in zip(self.blocks, self.leads, strict=True)
        ]

        yields = zip(chain(*rows), chain(*self.blocks), strict=True)
        coded = np.array([row for row, block in yields if block == CODED], np.intp)
        self.has_mixes = bool(coded.size)
        self.systems = independent_systems(code.generator, coded)
        self.system_of_block = [0] * self.block_count
        self.system_of_row: dict[int, int] = {}
        for index, system in enumerate(self.systems):
            self.system_of_row.update(dict.fromkeys(system.subtasks.tolist(), index))
            for block in system.blocks.tolist():
                self.system_of_block[block] = index

        self.copies: dict[int, list[tuple[int, int]]] = {}
        """For a block, the (worker, subtask) pairs outside the leads that yield it."""
        for worker, blocks in enumerate(self.blocks):
            for subtask in range(self.leads[worker], len(blocks)):
                if blocks[subtask] != CODED:
                    self.copies.setdefault(blocks[subtask], []).append((worker, subtask))

    @cached_property
    def owners(self) -> dict[int, tuple[int, int]]:
        """For a block in a lead, the worker and the subtask."""
        return {
            block: (worker, subtask)
            for worker, lead in enumerate(self.leads)
            for subtask, block in enumerate(self.blocks[worker][:lead])
        }

    def _find_leads(self) -> list[int]:
        owned: set[int] = set()
        leads = []
        # A lead ends at an even share, before any copies that happen to follow on from it.
        longest = -(-self.block_count // self.workers)
        for blocks in self.blocks:
            lead = 0
            for block in blocks[:longest]:
                if block == CODED or block != blocks[0] + lead or block in owned:
                    break
                owned.add(block)
                lead += 1
            leads.append(lead)
        return leads


@lru_cache(maxsize=16)
def schedule_of(code: Code) -> Schedule:
    return Schedule(code)


def _within_range(code: Code) -> Code:
    """Rescale mixes whose coefficients would overflow or vanish in single precision."""
    sides = [code.left, code.right]
    for index, side in enumerate(sides):
        _, exponents = np.frexp(np.maximum.reduceat(abs(side.data), side.indptr[:-1]))
        exponents[abs(exponents) <= _LARGEST_EXPONENT] = 0
        if exponents.any():
            values = np.ldexp(side.data, -exponents.repeat(np.diff(side.indptr)))
            sides[index] = sparse.csr_array(
                (values, side.indices, side.indptr), side.shape, copy=True
            )
    if sides[0] is code.left and sides[1] is code.right:
        return code
    return Code(*sides, workers=code.n)


def _share(coefficients: sparse.csr_array, rows: range) -> Share:
    factors = []
    mixes: dict[bytes, tuple[int, slice]] = {}
    for row in rows:
        entries = slice(*coefficients.indptr[row : row + 2])
        blocks, values = coefficients.indices[entries], coefficients.data[entries]
        if len(blocks) == 1 and values[0] == 1:
            factors.append(int(blocks[0]))
        else:
            index, _ = mixes.setdefault(blocks.tobytes() + values.tobytes(), (len(mixes), entries))
            factors.append(~index)

    weights = np.zeros((len(mixes), coefficients.shape[1]))
    for index, entries in mixes.values():
        weights[index, coefficients.indices[entries]] = coefficients.data[entries]
    support = np.flatnonzero(weights.any(axis=0))
    return Share(tuple(factors), support, weights[:, support])

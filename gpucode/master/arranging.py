"""The arrangement that a resident matrix should have, for the workers that there are."""

from collections.abc import Callable, Mapping, Sequence

from gpucode.codes import Code
from gpucode.protocol.amending import amended, with_plain_copies
from gpucode.protocol.arrangement import Arrangement, Holding, arrangement_of
from gpucode.protocol.shares import quotas, with_newcomers

_TOO_FEW_BLOCKS, _TOO_MANY_BLOCKS = 0.4, 4
"""As a share of those that a new operator would get. Beyond these, the matrix is cut anew."""
_WORKERS_TO_GROW_TO = 8
"""An exact operator is never cut anew, so it starts with blocks for at least so many."""
_MOST_MIXES_BESIDE_COPIES = 0.4
"""As a share of the blocks. With more, the copies that sums need serve all products."""


class Arranger:
    """`choose(n)` gives the code for n workers, unless one is `given` for certain `workers`.

    With `may_drop_mixes`, a matrix that is used both ways keeps its mixes only if they are few.
    """

    def __init__(
        self,
        choose: Callable[[int], Code],
        given: Code | None,
        workers: tuple[int, ...],
        *,
        exact: bool,
        may_grow: bool,
        may_drop_mixes: bool,
    ) -> None:
        self._choose, self._exact, self.first_workers = choose, exact, workers
        self.is_given = given is not None
        least = _WORKERS_TO_GROW_TO if exact and may_grow else 1
        self.first_code = given or choose(max(least, len(workers)))
        is_heavy = self.first_code.c > _MOST_MIXES_BESIDE_COPIES * self.first_code.u
        self._drops_mixes = may_drop_mixes and is_heavy and not self.is_given
        self.paces: dict[int, float] = {}
        """Each worker's time for a block, relative to the others', when blocks last followed it."""

    def members_among(self, workers: tuple[int, ...], blocks: int) -> tuple[int, ...]:
        """Blocks that stay as they are may be too few for all."""
        if self._is_as_first(workers) or self._needs_new_blocks(len(workers), blocks):
            return workers
        return workers[:blocks]

    def arrange(
        self,
        members: tuple[int, ...],
        blocks: int,
        held: Mapping[int, Holding] | None,
        limits: Sequence[float] | None,
        *,
        both_ways: bool,
    ) -> Arrangement:
        """From what the workers have `held` of so many `blocks`; None for the first layout."""
        if self._is_as_first(members) and (held is None or self.is_given):
            code = self.first_code
        elif self._needs_new_blocks(len(members), blocks):
            code, self.paces = self._choose(len(members)), {}
        else:
            if held is None:
                first = arrangement_of(self.first_code).holdings
                held = dict(zip(self.first_workers, first, strict=False))
            holdings = [held.get(worker, Holding()) for worker in members]
            owned = [len(each.own) for each in holdings]
            shares = quotas(blocks, with_newcomers(self.paces, members), owned, limits)
            mixes = not (self._exact or (both_ways and self._drops_mixes))
            holdings = amended(holdings, shares, mixes=mixes, copies=both_ways or not mixes)
            return Arrangement.of_holdings(holdings, "amended" if mixes else "replication")
        return self.for_sums(arrangement_of(code)) if both_ways else arrangement_of(code)

    def for_sums(self, arrangement: Arrangement) -> Arrangement:
        """The same, with an owner and a plain copy for every block."""
        holdings, blocks = arrangement.holdings, arrangement.code.blocks[0]
        shares = [len(each.own) for each in holdings]
        if sum(shares) < blocks:
            shares = quotas(blocks, [1.0] * len(shares), shares)
        holdings = with_plain_copies(holdings, shares)
        if self._drops_mixes and arrangement.schedule.has_mixes:
            plain = [Holding(each.own, each.copies) for each in holdings]
            return Arrangement.of_holdings(plain, "replication")
        return Arrangement(arrangement.code, arrangement.schedule, holdings)

    def _is_as_first(self, workers: tuple[int, ...]) -> bool:
        return workers == self.first_workers and len(workers) == self.first_code.n

    def _needs_new_blocks(self, workers: int, blocks: int) -> bool:
        """Other blocks would change an exact operator's bits."""
        if self._exact or self.is_given:
            return False
        ratio = blocks / self._choose(workers).blocks[0]
        return not _TOO_FEW_BLOCKS <= ratio <= _TOO_MANY_BLOCKS

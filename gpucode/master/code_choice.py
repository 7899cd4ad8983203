"""The code for a product whose caller gave none, and the split for one whose caller did."""

from functools import lru_cache
from typing import NamedTuple, Self

from gpucode import codes
from gpucode.codes import Code
from gpucode.master.loop import Master
from gpucode.master.roster import Roster
from gpucode.protocol.messages import Form
from gpucode.sources.base import Source

_MOST_BLOCKS_PER_WORKER, _FEWEST_BLOCKS_TO_MOVE = 10, 5
_LEAST_ENTRIES_TO_MOVE = {False: 1 << 13, True: 1 << 16}
"""In a block, by whether it is exact. In a round, exact blocks take a call each."""
_ENTRIES_FOR_A_TERMS_ENTRY, _FEW_ENTRIES = 4, 1 << 15
"""Terms are light if they are this much smaller than the operands, or this small in all."""
_LEAST_INNER, _INNER_FOR_AN_OUTER = 1 << 12, 8


class Workload(NamedTuple):
    rows: int
    entries: int
    """Stored in the left operand."""
    width: int
    """Of the right operand; 1 where it is not known yet."""
    may_use_grid: bool
    on_gpu: bool
    embedded: bool
    """Whether the workers live in the master's process."""

    @classmethod
    def of(
        cls, master: Master, left: Source, width: int = 1, *, may_use_grid: bool = False
    ) -> Self:
        entries, on_gpu = left.nbytes // left.dtype.itemsize, master.backend.name != "cpu"
        return cls(
            left.shape[0], entries, width, may_use_grid, on_gpu, master.transport.shares_memory
        )

    def suits_grid(self, workers: int) -> bool:
        """Whether the grid's subtasks would be squarer than the row split's."""
        return self.may_use_grid and self.width > 1 and self.width * workers > self.rows


def check(code: Code, roster: Roster) -> None:
    if not isinstance(code, Code):
        raise TypeError(f"code must be a gpucode.codes.Code, not {code!r}")
    roster.check_code_size(code.n)


def keeps_its_split(code: Code, *, safeguards: bool) -> bool:
    """A systematic code is the same scheme on either split, so safeguards take the faster."""
    return not (safeguards and code.systematic)


def fit(code: Code, workload: Workload, *, safeguards: bool = True) -> Code:
    can_use_grid = workload.may_use_grid and workload.width >= code.blocks[1]
    if can_use_grid and (
        keeps_its_split(code, safeguards=safeguards) or workload.suits_grid(code.n)
    ):
        return code
    return for_rows(code, safeguards=safeguards)


def for_rows(code: Code, *, safeguards: bool) -> Code:
    """Where B cannot be cut into the code's column blocks."""
    if code.split != "rows" and not (safeguards or code.systematic):
        raise ValueError(
            f"safeguards=False runs {code!r} as given, which needs a one-off product of dense "
            f"matrices with at least {code.blocks[1]} columns in B; pass code.by_rows() to use "
            "its coefficients on row blocks alone"
        )
    return code.by_rows()


def choose(workers: int, workload: Workload, *, exact: bool) -> Code:
    """As many blocks as stay large enough to run at full speed."""
    grid = workload.suits_grid(workers) and not exact
    work = workload.entries * max(1, workload.width // 16) // workers
    if not workload.on_gpu:
        # Each result takes the master tens of microseconds, in which threads wait for the GIL.
        u = work // (workers << (19 if workload.embedded else 17))
    else:
        u = work >> (18 if workload.width == 1 else 28)
    if grid:
        # BLAS packs the left block anew for each column block, which costs 8% at 600 columns.
        u = min(u, workload.width // (1024 if workload.on_gpu else 768))
    else:
        u = min(u, workload.rows // workers // min(workload.width, 128))
    return sized(workers, max(1, min(u, _MOST_BLOCKS_PER_WORKER)), grid=grid, exact=exact)


def for_resident(workers: int, workload: Workload, *, exact: bool, is_remote: bool) -> Code:
    """Blocks move one by one as workers come and go, so they are not let be too few."""
    if is_remote:
        u = max(1, min(workload.rows // workers, _MOST_BLOCKS_PER_WORKER))
        return sized(workers, u, exact=True) if exact or workers == 1 else codes.local(workers, u)
    u = choose(workers, workload, exact=exact).u
    if not workload.embedded:
        fitting = min(workload.entries // _LEAST_ENTRIES_TO_MOVE[exact], workload.rows) // workers
        u = max(u, min(fitting, _FEWEST_BLOCKS_TO_MOVE))
    return sized(workers, u, exact=exact)


def for_inner_axis(
    workers: int, workload: Workload, height: int, right_entries: int
) -> Code | None:
    """None unless a product of this height should be a sum. `workload.rows` is the inner axis."""
    if workload.rows < max(_LEAST_INNER, _INNER_FOR_AN_OUTER * max(height, workload.width)):
        return None
    in_terms = (workload.entries + right_entries) // _ENTRIES_FOR_A_TERMS_ENTRY
    most = in_terms // (workers * height * workload.width)
    if not most or workers == 1:
        return None
    return sized(workers, min(most, choose(workers, workload, exact=True).u), exact=True)


def summed_forms(shape: tuple[int, ...], entries: int, code: Code) -> frozenset[Form]:
    """Each block returns a term as long as a row. A transposed layout sends everyone a column."""
    rows, columns = shape
    in_terms = code.blocks[0] * columns
    if in_terms > max(entries // _ENTRIES_FOR_A_TERMS_ENTRY, _FEW_ENTRIES):
        return frozenset()
    return frozenset({"transposed", "gram"} if in_terms < code.n * rows else {"gram"})


@lru_cache(maxsize=32)
def sized(workers: int, u: int, *, grid: bool = False, exact: bool = False) -> Code:
    if workers == 1:
        return codes.uncoded(1, u).by_rows()
    if exact:
        return codes.replication(workers, u, u)
    return codes.default(workers, u, split="grid" if grid else "rows")

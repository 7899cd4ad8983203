"""All that the master and a worker say to each other. Each direction keeps its order.

A `key` names one operand in one layout, and a `job` one product. Neither is ever reused, so a
late message cannot be taken for a current one.

A *factor* is one side of a subtask: block i of the operand is factor i, and the worker's mix j
is factor ~j. The right operand is stored transposed, so that both are cut into rows.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucode.compute.arrays import Array, Matrix, size_in_bytes
from gpucode.compute.tiles import Span
from gpucode.protocol.accuracy import Norms

if TYPE_CHECKING:
    from gpucode.sources.reader import Reader

SMALL_RIGHT_BYTES = 1 << 20
"""Up to here the right operand travels with the order to run."""
LONGEST_ROUND_BYTES = 1 << 23
"""Of a round's right operand, and of its results. The master keeps standing room for both."""

new_number = itertools.count().__next__
"""For keys and jobs."""

Form: TypeAlias = Literal["plain", "transposed", "gram"]
"""What a block B stands for in a product: B, Bᵀ or BᴴB. The last two give terms of a sum."""


class Attach(NamedTuple):
    """How to read one matrix's rows, until this key is dropped."""

    key: int
    reader: "Reader"


class Unread(NamedTuple):
    """Stands for rows that the worker reads itself. It answers with `Seen` before it uses them."""

    reader: int
    """The key of an `Attach`."""
    span: Span
    only: NDArray[np.intp] | None = None
    """The rows that are wanted, ascending, if not all of the span."""


Parcel: TypeAlias = Matrix | Unread
"""Rows of an operand, as they travel to a worker."""


class Keep(NamedTuple):
    """Begin an operand with parts of an earlier one, which stays whole. Answered by `Loaded`."""

    key: int
    earlier: int
    factors: tuple[int, ...]
    to_amend: int = 0
    """So many of the earlier mixes are what slabs add to."""
    columns: tuple[NDArray, int] | None = None
    """Of narrowed sparse blocks: the new place of each column, and the new width."""
    both_ways: bool = False
    """The plain blocks under this key will also give terms of sums."""


class Blocks(NamedTuple):
    """Plain blocks to keep. Answered by `Loaded`."""

    key: int
    blocks: dict[int, Parcel]
    stacked_rows: int = 0
    """If not zero, all blocks under this key go into one array of this height, as they come."""
    were_read: bool = False
    """Then no other worker may use this copy, as the master checks each reader by itself."""


class Slab(NamedTuple):
    """The same `rows` of some blocks, to put into a worker's mixes. Answered by `Loaded`."""

    key: int
    weights: NDArray[np.float64] | None
    """A row for each mix and a column for each span. None if the spans are the mixes already."""
    height: int
    """Rows in a finished mix."""
    rows: Span
    data: Parcel
    spans: list[Span]
    """Where each block's part lies in `data`."""
    scale: NDArray | None
    """A factor for each row of `data`. The worker measures the rows that it reads."""
    adds: bool = False
    """Whether these rows of the mixes already hold other terms."""
    is_last: bool = True


class Multiply(NamedTuple):
    """Read rows, and keep nothing. Answered by any result's `Done`, and then by `Loaded`."""

    key: int
    number: int
    """Comes back as the subtask."""
    data: Parcel
    right: Matrix | None = None
    form: Form = "plain"
    sparse_result: bool = False
    exact: bool = False
    task: Callable[[Matrix], Any] | None = None
    """What to make of the rows, in place of a product."""

    @property
    def has_result(self) -> bool:
        return self.right is not None or self.task is not None


class Survey(NamedTuple):
    """Answered by a `Loaded` that tells the room left."""

    key: int


class Target(NamedTuple):
    """The master's own array, for a worker that shares its memory to write blocks into."""

    array: Array
    row_bounds: list[int]
    column_bounds: list[int]


class Run(NamedTuple):
    """Subtasks to run in order, after any earlier `Run` of the job. Answered by `Done`s."""

    job: int
    subtasks: tuple[int, ...]
    left: int
    left_factors: tuple[int, ...]
    """Indexed by subtask, like `right_factors`."""
    right: "int | Matrix"
    """A key, or a small operand itself."""
    right_factors: tuple[int, ...]
    pauses: list[float] | None = None
    slowdown: float = 1.0
    target: Target | None = None
    results_to: str | None = None
    """Without a target, the name of the device to copy results to before sending them."""
    sparse_result: bool = False
    exact: bool = False
    """The results' bits must not depend on which subtasks run together."""
    quiet_seconds: float = 0.0
    """How long the first results may wait for the others, to save messages."""
    form: Form = "plain"
    spans: dict[int, Span] | None = None
    """If it is transposed, each subtask's entries of the right operand, which is this run's own."""


class Skip(NamedTuple):
    """The master already has what these subtasks would compute."""

    job: int
    subtasks: tuple[int, ...]


class Stop(NamedTuple):
    """The job is over. Answered by `Stopped`, once the device has ended what it was doing."""

    job: int


class Drop(NamedTuple):
    """Free an operand."""

    key: int
    for_good: bool
    """Nothing like it follows, so its memory should not be kept for reuse."""


class Ping(NamedTuple):
    """Answered by `Pong` if the process and its device work, even during a subtask."""


class Part(NamedTuple):
    """One worker's part of a round: its lead, and any subtasks that make up for an absent one."""

    worker: int
    subtasks: tuple[int, ...]
    factors: tuple[int, ...]
    rows: Span
    """Of the round's results, which are stacked."""
    columns: NDArray[np.intp] | None
    """The only rows of the right operand that it needs, or None for all."""
    spans: tuple[Span, ...] = ()
    """Of a transposed product: each factor's rows of the right operand, as the worker gets it."""


class RoundPlan(NamedTuple):
    """All of a product's work but the values of the right operand."""

    key: int
    parts: list[Part]
    """In the order of their rows."""
    right_shape: tuple[int, ...]
    dtype: np.dtype
    exact: bool
    whole: Matrix | None = None
    """The master's copy of all the blocks, if they may be multiplied as one."""
    form: Form = "plain"
    adds_up: bool = False
    """Whether each part's result is the sum of its terms."""

    @property
    def is_small(self) -> bool:
        """Whether the right operand and the product each go quickest whole, through the host."""
        return self.vector_bytes <= SMALL_RIGHT_BYTES

    @property
    def vector_bytes(self) -> int:
        """Of the right operand or the results, whichever is larger."""
        (terms, width), rows = self.right_shape, self.parts[-1].rows[1]
        return max(terms, rows) * width * self.dtype.itemsize


class Pong(NamedTuple):
    pass


class Compiling(NamedTuple):
    """Until its next reply, the worker is compiling a kernel, which is not straggling."""


class Sighting(NamedTuple):
    """What one read has shown."""

    rows: slice | NDArray[np.intp]
    prints: NDArray
    """For each row: a hash, or a random projection of it if readers may round differently."""
    leeway: NDArray[np.float64] | None
    """The rows' lengths, against which projections are compared."""
    norms: Norms | None
    """Of rows that go into mixes."""
    peak: int
    """The largest magnitude, of integers."""
    longest_row: int
    nbytes: int
    dtype: np.dtype
    is_sparse: bool
    seconds: float


class Seen(NamedTuple):
    key: int
    sighting: Sighting


class Loaded(NamedTuple):
    key: int
    encode_seconds: float = 0.0
    error: str | None = None
    rows: int = 0
    """That it has taken in."""
    room: int | None = None
    """Its device's free bytes."""
    extra_bytes: int = 0
    """Of the transposed copies that its device has made for this operand so far."""


class Done(NamedTuple):
    job: int
    subtasks: tuple[int, ...]
    results: Matrix | None
    """Stacked by rows; None if they are in the run's `Target`."""
    seconds: float = 0.0
    """Since the worker began the `Run`."""


class Failed(NamedTuple):
    """The worker gives up the job, with this traceback."""

    job: int
    error: str


class Stopped(NamedTuple):
    job: int


class Hello(NamedTuple):
    """Who the worker is, as its transport found out."""

    host: str
    pid: int
    device: str
    hardware: str
    """Equal for workers that take time from each other."""


class Lost(NamedTuple):
    """The worker, or its device, is gone for good."""

    reason: str


class Unreceived(NamedTuple):
    """Stands for a message whose arrays could not be read, copied or given memory."""

    is_load: bool
    number: int
    """Its key or job."""
    error: str


Load: TypeAlias = Keep | Blocks | Slab | Multiply | Survey
Order: TypeAlias = Load | Attach | Run | Skip | Stop | Drop | Ping | Unreceived
Reply: TypeAlias = Seen | Loaded | Done | Failed | Stopped | Pong | Compiling | Hello | Lost


def payload_bytes(order: Order) -> int:
    """Of the operands in it."""
    match order:
        case Blocks():
            parcels = list(order.blocks.values())
        case Slab():
            parcels = [order.data]
        case Run() | Multiply() if not isinstance(order.right, int | None):
            parcels = [order.right]
        case _:
            return 0
    return sum(size_in_bytes(parcel) for parcel in parcels if not isinstance(parcel, Unread))

"""The interface of a matrix whose rows the workers read or compute themselves."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Origin(ABC):
    """Making one reads only sizes. It travels to each worker once, as plain data.

    Unpickling it must not fail, so anything that needs a library or a file waits for `read`.
    """

    name: str
    """What error messages call it."""
    shape: tuple[int, int]
    dtype: np.dtype | None = None
    """None if only the rows can tell."""
    is_sparse: bool | None = None
    """None if only the rows can tell."""
    is_stored = True
    """Whether every reader gets the same bits. Computed rows may differ by rounding."""
    is_on_the_workers = False
    """Whether they hold the rows, so that the master cannot read what they cannot."""
    cuts: NDArray[np.intp] | None = None
    """The rows at which chunks begin, if part of a chunk costs as much to read as all of it."""
    entries_above: tuple[NDArray[np.intp], NDArray[np.intp]] | None = None
    """Of a sparse matrix: ascending rows from 0 to the last, and the entries above each."""

    @property
    def has_separate_rows(self) -> bool:
        """Whether a few rows cost little to read, and are the same however they are asked for."""
        return self.is_stored and self.cuts is None

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """At least one row, as anything that is accepted as an operand. Any thread may call it.

        The caller checks the shape, converts the dtype and the kind, and copies what it keeps.
        It adds the name and the rows to the message of any error.
        """

    def locate(self, row: int) -> str:
        """What error messages call the part that holds this row."""
        return self.name

    def close(self) -> None:  # noqa: B027
        """Let go of whatever `read` has kept. It may be read again afterwards."""

"""One row block's term of a sum over the blocks: Aᵀy = Σ A_bᵀ y_b, and AᴴAx = Σ A_bᴴ (A_b x)."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpucode.compute.arrays import Matrix, size_in_bytes
from gpucode.compute.tiles import Span


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """A left factor that stands for blockᴴ @ block, or for blockᵀ if it has a `span`."""

    block: Matrix
    by_columns: Matrix | None = None
    """The block's transpose, where the device needs a copy for it."""
    span: Span | None = None
    """The only entries of each right-hand vector that the transpose takes."""

    def over(self, span: Span) -> "Term":
        return Term(self.block, self.by_columns, span)

    @property
    def shape(self) -> tuple[int]:
        """The height of its result."""
        return (self.block.shape[1],)

    @property
    def dtype(self) -> np.dtype:
        return self.block.dtype

    @property
    def extra_bytes(self) -> int:
        return 0 if self.by_columns is None else size_in_bytes(self.by_columns)


Left: TypeAlias = Matrix | Term

"""What the hand-written contenders share: each solver's step is one round over blocks of rows."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from algorithms import Matrix, Vector

NOTHING = np.empty(0)
Parts = tuple[Vector, Vector]
"""A block's rows of a vector, and its term of a sum."""
Step = Callable[[Any, Vector, Vector], Parts]


def times(block: Any, x: Vector, _: Vector) -> Parts:
    return block @ x, NOTHING


def adjoint(block: Any, _: Vector, u: Vector) -> Parts:
    return NOTHING, u @ block


def gram(block: Any, x: Vector, _: Vector) -> Parts:
    return NOTHING, (block @ x) @ block


def bidiagonal(block: Any, x: Vector, u: Vector) -> Parts:
    w = block @ x - u
    return w, np.append(w @ block, w @ w)


STEPS = (times, adjoint, gram, bidiagonal)


def combine(results: list[Parts]) -> Parts:
    rows, terms = zip(*results, strict=True)
    return np.concatenate(rows), sum(terms)


class RowBlocks(Matrix):
    @abstractmethod
    def round(self, step: Step, x: Vector, u: Vector) -> Parts:
        """The step on every block, with the rows stacked and the terms added up."""

    def times(self, x: Vector) -> Vector:
        return self.round(times, x, NOTHING)[0]

    def adjoint(self, u: Vector) -> Vector:
        return self.round(adjoint, NOTHING, u)[1]

    def gram(self, x: Vector) -> Vector:
        return self.round(gram, x, NOTHING)[1]

    def bidiagonal(self, x: Vector, u: Vector) -> tuple[Vector, Vector, float]:
        w, total = self.round(bidiagonal, x, u)
        return w, total[:-1], total[-1] ** 0.5

"""The solvers, written once for all contenders. Each notes its relative residual as it goes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import hypot
from typing import Any

import numpy as np
from numpy.linalg import norm
from problems import DAMPING, RIDGE

TOLERANCE, PAGERANK_TOLERANCE = 1e-8, 1e-12
Vector = np.ndarray
Note = Callable[[float], None]


class Matrix(ABC):
    """A placed matrix, with a solver for each problem's name.

    Vectors called `u` are as long as A is tall, and a contender may keep them spread out.
    """

    @abstractmethod
    def times(self, x: Vector) -> Vector: ...

    @abstractmethod
    def adjoint(self, u: Vector) -> Vector: ...

    @abstractmethod
    def gram(self, x: Vector) -> Vector: ...

    @abstractmethod
    def bidiagonal(self, x: Vector, u: Vector) -> tuple[Vector, Vector, float]:
        """For w = A x − u: w itself, Aᵀw and ‖w‖."""

    def spread(self, u: Vector) -> Vector:
        """The entries that this process keeps."""
        return u

    def details(self) -> dict[str, Any]:
        return {}

    def cg(self, b: Vector, note: Note) -> Vector:
        return _conjugate_gradients(self.times, b, note)

    def ridge(self, b: Vector, note: Note) -> Vector:
        right = self.adjoint(self.spread(b))
        return _conjugate_gradients(lambda x: self.gram(x) + RIDGE * x, right, note)

    def pagerank(self, b: Vector, note: Note) -> Vector:
        rank, change = np.full(len(b), 1 / len(b)), 1.0
        while change > PAGERANK_TOLERANCE:
            following = DAMPING * self.times(rank) + b
            rank, change = following, abs(following - rank).sum()
            note(change)
        return rank

    def lsmr(self, b: Vector, note: Note) -> Vector:
        """Fong and Saunders's recurrences, until ‖Aᵀr‖ has fallen by the tolerance."""
        u = self.spread(b) / (beta := norm(b))
        v = self.adjoint(u)
        v = v / (alpha := norm(v))
        zeta_bar = first = alpha * beta
        alpha_bar, rho, rho_bar, c_bar, s_bar = alpha, 1.0, 1.0, 1.0, 0.0
        h, h_bar, x = v, np.zeros_like(v), np.zeros_like(v)
        while abs(zeta_bar) > TOLERANCE * first:
            u, back, beta = self.bidiagonal(v, alpha * u)
            u, v = u / beta, back / beta - beta * v
            v /= (alpha := norm(v))
            previous, rho = rho * rho_bar, hypot(alpha_bar, beta)
            theta, alpha_bar = beta / rho * alpha, alpha_bar / rho * alpha
            theta_bar, rho_bar = s_bar * rho, hypot(c_bar * rho, theta)
            c_bar, s_bar = c_bar * rho / rho_bar, theta / rho_bar
            zeta, zeta_bar = c_bar * zeta_bar, -s_bar * zeta_bar
            h_bar = h - theta_bar * rho / previous * h_bar
            x += zeta / (rho * rho_bar) * h_bar
            h = v - theta / rho * h
            note(abs(zeta_bar) / first)
        return x


def _conjugate_gradients(times: Callable[[Vector], Vector], b: Vector, note: Note) -> Vector:
    x, residual, direction = np.zeros_like(b), b.copy(), b
    square = first = b @ b
    while square > TOLERANCE**2 * first:
        image = times(direction)
        step = square / (direction @ image)
        x += step * direction
        residual -= step * image
        previous, square = square, residual @ residual
        direction = residual + square / previous * direction
        note((square / first) ** 0.5)
    return x

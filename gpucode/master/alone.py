"""A resident matrix's products that the master computes itself."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import cast

import numpy as np
import scipy.sparse

from gpucode.arrays.direct import plain_product
from gpucode.compute.arrays import Array, Matrix, is_sparse
from gpucode.compute.backend import Backend
from gpucode.compute.devices import CPU, backend_holding
from gpucode.compute.tiles import Span
from gpucode.master.layout import RowBlocks
from gpucode.master.summed import Summation
from gpucode.protocol.messages import Form, Multiply
from gpucode.worker.store import multiply_once


def by_blocks(
    blocks: RowBlocks, form: Form, right: Matrix, backend: Backend, *, exact: bool
) -> Matrix:
    """By the workers' own arithmetic."""
    keep_sparse, right = blocks.source.sparse and is_sparse(right), CPU.adopt(right)

    def multiply(block: int) -> Matrix:
        factor = right[slice(*blocks.span(block))] if form == "transposed" else right
        order = Multiply(-1, block, blocks.block(block), factor.T, form, keep_sparse, exact)
        return multiply_once(order, backend)

    if form == "plain":
        return stacked([multiply(b) for b, height in enumerate(blocks.heights) if height])
    total = Summation(len(blocks.heights))
    for block, height in enumerate(blocks.heights):
        total.add(block, multiply(block) if height else None)
    return total.result


def by_parts(parts: Iterable[tuple[Span, Matrix]], form: Form, right: Matrix) -> Matrix:
    """In any dtypes."""
    if form == "plain":
        return stacked([plain_product(part, right) for _, part in parts])
    right = CPU.adopt(right)

    def term(span: Span, part: Matrix) -> Matrix:
        if form == "transposed":
            return plain_product(part.T, right[slice(*span)])
        return conjugate(plain_product(part.T, conjugate(plain_product(part, right))))

    with CPU.active():
        return reduce(add, (term(span, part) for span, part in parts))


def conjugate(matrix: Matrix) -> Matrix:
    with backend_holding(matrix).active():
        return matrix.conj() if matrix.dtype.kind == "c" else matrix


def stacked(parts: list[Matrix]) -> Matrix:
    """Several are on the host."""
    if len(parts) == 1:
        return parts[0]
    if is_sparse(parts[0]):
        return scipy.sparse.vstack(parts, format="csr")
    return np.concatenate(cast(list[Array], parts))

"""A matrix that stays on the workers: its snapshot, its layouts and their healing."""

import math
import weakref
from functools import cache, cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from gpucode.arrays import dtypes
from gpucode.codes import Code
from gpucode.compute.arrays import Matrix, is_sparse, size_in_bytes
from gpucode.compute.devices import CPU, backend_holding
from gpucode.errors import GpucodeError
from gpucode.master import alone, code_choice
from gpucode.master.arranging import Arranger
from gpucode.master.code_choice import Workload
from gpucode.master.healing import Upkeep
from gpucode.master.multiplier import Multiplier
from gpucode.master.opening import Data, open_matrix, parts_of
from gpucode.master.request import Request
from gpucode.master.scanning import check_hermitian
from gpucode.master.shipping import within_reach
from gpucode.protocol.messages import Form
from gpucode.protocol.schedule import schedule_of
from gpucode.sources.base import Source
from gpucode.sources.memory import InMemory
from gpucode.sources.remote import Remote, RemoteMatrix
from gpucode.sources.storage import Spooled, Streamed


class ResidentMatrix:
    """It is placed once for each precision in which it is used."""

    def __init__(
        self,
        multiplier: Multiplier,
        data: Data,
        code: Code | None,
        *,
        exact: bool,
        hermitian: bool = False,
    ) -> None:
        self.multiplier, self.is_exact, self.is_hermitian = multiplier, exact, hermitian
        self.shape: tuple[int, ...] = data.shape
        self.dtype: np.dtype = data.dtype.newbyteorder("=")
        self.is_sparse = _is_sparse(data)
        self._master, self._code = multiplier.master, code
        with self._master:
            self._master.free_the_forgotten()
        self._data: Data | None = (
            data if isinstance(data, Spooled | RemoteMatrix) else self._own_copy(data)
        )
        self._transpose: ResidentMatrix | None = None
        self._placed: dict[np.dtype, Upkeep] = {}
        self._key = weakref.ref(self)
        with self._master:
            self._master.residents[self._key] = self._placed

    @classmethod
    def open(
        cls,
        multiplier: Multiplier,
        A: Any,
        code: Code | None,
        *,
        exact: bool | None,
        hermitian: bool,
    ) -> "ResidentMatrix":
        if code is not None:
            code_choice.check(code, multiplier.master.roster)
            code = code_choice.for_rows(code, safeguards=multiplier.safeguards)
            mixes = schedule_of(code).has_mixes
            if exact and mixes:
                raise ValueError(f"exact=True needs plain copies, but {code!r} has mixes")
            exact = False if mixes else exact
        data = open_matrix(multiplier.master, A)
        if hermitian:
            check_hermitian(multiplier.master, data)
        exact = _is_sparse(data) if exact is None else exact
        return cls(multiplier, data, code, exact=exact, hermitian=hermitian)

    def place(self, *, both_ways: bool = False) -> None:
        dtype = dtypes.working_dtype(self.dtype, self.dtype)
        with self._master:
            self.multiplier.check_open()
            if dtype is not None and 0 not in self.shape:
                self._upkeep(dtype, both_ways=both_ways)
                self.multiplier.history.bytes_sent += self._master.roster.take_bytes_sent()

    def transpose(self) -> "ResidentMatrix":
        """A second matrix, for one that the master holds."""
        if self._transpose is None:
            with self._master:
                data = self.snapshot()
                assert not isinstance(data, RemoteMatrix)
                if self._transpose is None:
                    self._transpose = ResidentMatrix(
                        self.multiplier, data.T, self._code, exact=self.is_exact
                    )
        return self._transpose

    @cached_property
    def summed_forms(self) -> frozenset[Form]:
        """The products that are best had as sums over the row blocks."""
        data, upkeeps = self.snapshot(), list(self._placed.values())
        if self.is_hermitian:
            return frozenset()
        if isinstance(data, RemoteMatrix) or not upkeeps:
            return frozenset({"transposed", "gram"})
        if self._code and not self.multiplier.safeguards:
            return frozenset()  # The scheme must run as it was given.
        entries = math.prod(data.shape) if isinstance(data, Spooled) else data.size
        return code_choice.summed_forms(self.shape, entries, upkeeps[0].first_code)

    @property
    def nbytes(self) -> int:
        own = sum(upkeep.nbytes for upkeep in list(self._placed.values()))
        return own + (self._transpose.nbytes if self._transpose else 0)

    @cached_property
    def peak(self) -> int:
        if isinstance(data := self.snapshot(), RemoteMatrix) and data.ledger.is_seen.all():
            return data.ledger.peak
        return max(dtypes.largest_magnitude(part) for _, part in parts_of(self.snapshot()))

    def multiply(self, right: Matrix, *, in_background: bool = False) -> Matrix:
        return self.multiplier.multiply(self, right, in_background=in_background)

    def multiply_on_workers(self, right: Matrix, request: Request, form: Form = "plain") -> Matrix:
        upkeep = self._upkeep(right.dtype, both_ways=form != "plain")
        if (routes := upkeep.routes_by_form.get(form)) is None:
            request.report.recomputed = 1
            return self._multiply_by_blocks(form, right)
        return routes.multiply(right, request)

    def multiply_alone(self, right: Matrix, form: Form = "plain") -> Matrix:
        dtype = dtypes.result_dtype(self, right)
        working = dtypes.working_dtype(self.dtype, dtype)
        has_bits_to_keep = self.is_exact and not is_sparse(right)
        is_worth_blocks = dtype.kind in "fc" and (has_bits_to_keep or form != "plain")
        if is_worth_blocks and working is not None and 0 not in (*self.shape, *right.shape):
            by_blocks = partial(self._multiply_by_blocks, form)
            return dtypes.round_to(dtypes.with_real_columns(by_blocks, right, working), dtype)
        return alone.by_parts(parts_of(self.snapshot()), form, right)

    def _multiply_by_blocks(self, form: Form, right: Matrix) -> Matrix:
        blocks = self._upkeep(right.dtype).blocks
        return alone.by_blocks(blocks, form, right, self._master.backend, exact=self.is_exact)

    def close(self) -> None:
        """A product that is under way still ends."""
        if self._master.is_inherited:
            return
        with self._master:
            self._data = None
            if self._transpose:
                self._transpose.close()
            self._master.soon(partial(self._master.free, self._key))

    def snapshot(self) -> Data:
        if self._data is None:
            self.multiplier.check_open()
            raise GpucodeError("the operator is closed")
        return self._data

    def _own_copy(self, matrix: Matrix) -> Matrix:
        """Where the workers can read it in place, if there is such a place."""
        master, home = self._master, backend_holding(matrix)
        target = master.backend if master.transport.shares_memory else home
        if matrix.dtype.char not in "fdFD" and (is_sparse(matrix) or matrix.dtype.char in "gG"):
            target = CPU  # CuPy has no such matrices.
        target.require(size_in_bytes(matrix), "the operator's snapshot")
        copy: Matrix
        with home.active():
            if is_sparse(matrix):
                copy = matrix.tocsr(copy=home.name == target.name)
            elif home.name == target.name:
                copy = matrix.astype(self.dtype, order="C")
            else:
                copy = home.xp.ascontiguousarray(matrix, self.dtype)
        home.synchronize()
        return target.adopt(copy)

    def _upkeep(self, dtype: np.dtype, *, both_ways: bool = False) -> Upkeep:
        """It places the matrix in this dtype on first use."""
        if dtype not in self._placed:
            self._placed[dtype] = self._place_in(dtype)
        if both_ways:
            self._placed[dtype].place_both_ways()
        return self._placed[dtype]

    def _place_in(self, dtype: np.dtype) -> Upkeep:
        master, data, exact = self._master, self.snapshot(), self.is_exact
        source: Source
        if isinstance(data, RemoteMatrix):
            source = Remote(data, dtype)
        elif isinstance(data, Spooled):
            source = Streamed(data, dtype)
        else:
            source = InMemory(within_reach(master, dtypes.cast(data, dtype)))
            source.home.synchronize()
        choose = partial(
            code_choice.for_resident,
            workload=Workload.of(master, source),
            exact=exact,
            is_remote=source.is_remote,
        )
        master.turn(0)
        roster, heals = master.roster, self.multiplier.safeguards
        workers = roster.seated(self._code.n if self._code else None)
        if heals and not self._code:
            workers = roster.admitted(perf_counter()) or workers
        arranger = Arranger(
            cache(choose),
            self._code,
            workers,
            exact=exact,
            may_grow=master.transport.is_elastic,
            may_drop_mixes=not source.is_remote,
        )
        return Upkeep(master, source, arranger, exact=exact, heals=heals)


def _is_sparse(data: Data) -> bool:
    return data.is_sparse if isinstance(data, RemoteMatrix) else is_sparse(data)

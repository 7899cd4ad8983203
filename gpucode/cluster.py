"""`Cluster` and `matmul`: the way in."""

import operator
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Self

from gpucode.arrays import labels, operands
from gpucode.arrays.direct import is_small, plain_product
from gpucode.codes import Code
from gpucode.codes.arguments import MAX_WORKERS
from gpucode.compute.arrays import Matrix, is_sparse
from gpucode.compute.devices import check_device_name, resolve_device
from gpucode.launch.environment import launched_ranks
from gpucode.master import code_choice, connect, signals
from gpucode.master.batching import Batcher
from gpucode.master.multiplier import Multiplier
from gpucode.master.one_off import OneOff
from gpucode.master.peer import WorkerRecord
from gpucode.master.request import Progress
from gpucode.master.resident import ResidentMatrix
from gpucode.master.views import Transposed
from gpucode.report import History, Report, html_table
from gpucode.stragglers import Model
from gpucode.transports.mpi.world import join_world

if TYPE_CHECKING:
    from distributed import Client
    from mpi4py import MPI

    from gpucode.operator import Operator


class Cluster:
    """A master and its workers.

    Under an MPI launcher, rank 0 is the master and the other ranks become workers here: they do
    not run the rest of the script. With a `client`, the workers are those of its Dask cluster, as
    they come and go. Otherwise they live in this process.

    Args:
        workers: How many. By default one for each GPU or core, and at least two. Under MPI it
            must agree with the number of ranks, and under Dask with the workers that are there.
        device: "auto", "gpu" or "cpu".
        stragglers: Delays to inject, from `gpucode.stragglers`.
        safeguards: False runs a scheme as published: nothing is recomputed or checked.
        comm: For a program with its own MPI code; its other ranks call `gpucode.serve(comm)`.
        client: A `distributed.Client`. This process must be able to reach its workers directly.
    """

    def __init__(
        self,
        workers: int | None = None,
        device: str = "auto",
        stragglers: Model | None = None,
        *,
        safeguards: bool = True,
        comm: "MPI.Comm | None" = None,
        client: "Client | None" = None,
    ) -> None:
        if workers is not None and not 1 <= (workers := operator.index(workers)) <= MAX_WORKERS:
            raise ValueError(f"workers must be from 1 to {MAX_WORKERS}, not {workers}")
        check_device_name(device)
        _check_model(stragglers)
        if comm is not None and client is not None:
            raise ValueError("give comm= for workers under MPI or client= for Dask's, not both")
        if comm is None and client is None:
            join_world()  # Workers serve in here, and must not do so with signals held back.
        with signals.Held():
            if client is None:
                self._master, release = connect.acquire(workers, device, comm)
            else:
                self._master, release = connect.acquire_on_dask(workers, device, client)
            self._multiplier = Multiplier(self._master, stragglers, safeguards=safeguards)
            self._release = weakref.finalize(self._multiplier, self._master.soon, release)
        self._batcher = Batcher(self._multiplier)

    @property
    def workers(self) -> list[WorkerRecord]:
        """As last known. It answers at once, from any thread."""
        self._master.check_process()
        if self._multiplier.closed:
            return [record._replace(alive=False) for record in self._master.roster.records]
        self._master.look_in()
        return list(self._master.roster.records)

    @property
    def stragglers(self) -> Model | None:
        """The injected delays. May be reassigned between products."""
        return self._multiplier.stragglers

    @stragglers.setter
    def stragglers(self, model: Model | None) -> None:
        _check_model(model)
        self._multiplier.stragglers = model

    @property
    def report(self) -> Report | None:
        """The last product; None before the first."""
        return self._multiplier.report

    @property
    def history(self) -> History:
        """Totals over all products."""
        return self._multiplier.history

    def matmul(
        self,
        A: Any,
        B: Any,
        code: Code | None = None,
        *,
        out: Any = None,
        progress: Progress | None = None,
    ) -> Any:
        """`A @ B`, for vectors and matrices, dense or sparse, on the host or on a GPU.

        `progress(completed, needed)` is called as results arrive.
        """
        a, b, destination = operands.accept_product(A, B, out)
        return destination.deliver(self._multiply(a, b, code, progress))

    def _multiply(
        self, a: Matrix, b: Matrix, code: Code | None, progress: Progress | None = None
    ) -> Matrix:
        workers, multiplier = len(self._master.roster.seats), self._multiplier
        # Too few rows to share out: split B's columns instead.
        flipped = a.shape[0] < min(workers, b.shape[1]) and not is_sparse(a)
        if code is not None:
            code_choice.check(code, self._master.roster)
            flipped &= not code_choice.keeps_its_split(code, safeguards=multiplier.safeguards)
        if flipped:
            a, b = operands.accept(b.T, "B"), a.T
        product = multiplier.multiply(OneOff(self._master, a, code), b, progress)
        return product.T if flipped else product

    def operator(
        self,
        A: Any,
        code: Code | None = None,
        *,
        exact: bool | None = None,
        transpose: bool = False,
        hermitian: bool = False,
    ) -> "Operator":
        """A `LinearOperator` over `A`, placed and encoded once on the workers.

        Args:
            A: A matrix, of which a snapshot is taken. Or a source that the workers read
                themselves: `Rows`, the paths or pattern of shards, or a Zarr, HDF5, Dask or
                memory-mapped array. It is an error if a source changes.
            code: Chosen for the matrix if not given.
            exact: Store plain copies instead of mixes: more memory, and the same bits whoever
                straggles. The default for sparse `A`.
            transpose: Place what transposed products need now, instead of on their first use.
            hermitian: `A` equals its conjugate transpose, so transposed products place nothing
                more. A false claim is an error.
        """

        from gpucode.operator import Operator

        self._master.check_process()
        self._multiplier.check_open()
        matrix = ResidentMatrix.open(self._multiplier, A, code, exact=exact, hermitian=hermitian)
        made = Operator(matrix, self._batcher, labels.axes_of(A))
        try:
            matrix.place()
            if transpose and not hermitian:
                Transposed(matrix).place()
        except BaseException:
            made.close()
            raise
        return made

    def close(self) -> None:
        """Finish what was submitted, free the operators and let the workers go.

        It does not wait for stragglers. In a forked child it does nothing.
        """
        if self._master.is_inherited:
            return
        try:
            self._batcher.finish()
        finally:
            with self._master:
                self._multiplier.closed = True
                for reference in list(self._master.residents):
                    if (matrix := reference()) and matrix.multiplier is self._multiplier:
                        matrix.close()
                self._master.free_the_forgotten()
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        roster, state = self._master.roster, ", closed" if self._multiplier.closed else ""
        if not state and (lost := len(roster.seats) - len(roster.alive)):
            state = f", {lost} lost"
        workers, device = len(roster.seats), self._master.backend.name
        return f"<Cluster: {workers} workers, master on {device}{state}>"

    def _repr_html_(self) -> str:
        """The workers that have left for good are only counted, as they may be thousands."""
        rows = [
            (number, record.host, record.pid, record.device, "yes" if record.alive else "no")
            for number, record in enumerate(self.workers)
            if self._master.roster.why_lost(number) is None
        ]
        return html_table(rows, repr(self)[1:-1], ("worker", "host", "pid", "device", "alive"))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster belongs to its process, and cannot be pickled or copied")


def _check_model(model: object) -> None:
    if model is not None and not isinstance(model, Model):
        raise TypeError(f"stragglers must be a gpucode.stragglers model or None, not {model!r}")


def matmul(A: Any, B: Any, code: Code | None = None, *, out: Any = None, **options: Any) -> Any:
    """`A @ B` on a cluster made for this one product; `options` are those of `Cluster`.

    A product too small to gain from workers is computed directly, unless a code, or an option
    other than `device`, is given.
    """
    if options.get("comm") is None and options.get("client") is None:
        join_world()  # Workers stop here, whichever way the product goes.
        if code is None and options.keys() <= {"device"}:
            a, b, destination = operands.accept_product(A, B, out)
            if is_small(a, b):
                if (device := options.get("device", "auto")) != "auto":
                    resolve_device(device)
                return destination.deliver(plain_product(a, b))
            with Cluster(**options) as cluster:
                return destination.deliver(cluster._multiply(a, b, None))
        if isinstance(code, Code) and launched_ranks() == 1:
            options.setdefault("workers", code.n)
    with Cluster(**options) as cluster:
        return cluster.matmul(A, B, code, out=out)


def serve(comm: "MPI.Comm") -> None:
    """Work for the rank that opens `Cluster(comm=comm)`, and return when it closes the cluster."""
    from gpucode.transports.mpi import serving

    serving.serve(comm)

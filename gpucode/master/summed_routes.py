"""The same two routes for a sum over the blocks. A round's results are its terms."""

import numpy as np

from gpucode.codes import Code
from gpucode.compute.arrays import Array, Matrix
from gpucode.compute.devices import CPU, backend_holding
from gpucode.master.layout import Layout
from gpucode.master.loop import Master
from gpucode.master.prepared import Prepared, Routes
from gpucode.master.refereed import Begun, Refereed
from gpucode.master.request import Request
from gpucode.master.summed import Summation, SummedProduct
from gpucode.protocol.messages import Form, Part
from gpucode.protocol.schedule import Schedule
from gpucode.protocol.shares import Speeds
from gpucode.sources.base import span_indices, stacked_spans


class SummedRoutes(Routes):
    def __init__(self, master: Master, layout: Layout, speeds: Speeds, form: Form) -> None:
        super().__init__(master, layout, speeds)
        self._form = form
        # An exact operator's terms are added in a fixed order, whoever has computed them.
        self._adds_up = not (layout.is_exact or master.transport.is_embedded)
        self._has_rounds &= 0 not in layout.left.heights

    def _code_and_schedule(self) -> tuple[Code, Schedule]:
        return self.layout.arrangement.summed

    def _new_product(
        self, right: Matrix, request: Request, subtask_seconds: float | None, begun: Begun | None
    ) -> Refereed:
        settings = self._form, right, request, subtask_seconds, begun
        return SummedProduct(self._master, self.layout, *settings, rounds_add_up=self._adds_up)

    def _planned(
        self, parts: list[Part], *, is_anyone_absent: bool
    ) -> tuple[list[Part], Array | None]:
        left, top = self.layout.left, 0
        for index, part in enumerate(parts):
            terms = 1 if self._adds_up else len(part.factors)
            rows = top, (top := top + terms * left.source.shape[1])
            spans = list(map(left.span, part.factors)) if self._form == "transposed" else []
            columns = None
            if spans and self._master.transport.narrows:
                spans, columns = stacked_spans(spans), span_indices(spans)
            parts[index] = part._replace(rows=rows, columns=columns, spans=tuple(spans))
        return parts, np.argsort([block for part in parts for block in part.factors])

    def _from_results(
        self, job: int, prepared: Prepared, results: Array, right: Array, request: Request
    ) -> Matrix:
        shape = (-1, self.layout.left.source.shape[1], right.shape[1])
        if len(results) == shape[1]:
            return results
        if self.layout.is_exact:
            return Summation.of_stack(CPU.adopt(results).reshape(shape)[prepared.order])
        with (home := backend_holding(results)).active():
            total = results.reshape(shape).sum(axis=0)
        home.synchronize()  # The workers' stream may reuse the terms' memory once it is freed.
        return total

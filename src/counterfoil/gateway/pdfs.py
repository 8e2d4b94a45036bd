"""Measures the PDFs in a call under a strict budget, so that it need not reserve a whole context window."""

import asyncio
from collections import OrderedDict

from msgspec.structs import replace

from counterfoil.gateway.hooks import CallHook
from counterfoil.gateway.ports import Admission
from counterfoil.gateway.types import Call, Plan
from counterfoil.wire.input_bound import inline_pdfs
from counterfoil.wire.pdf import PDF_START, PdfSize, measure_pdf

_REMEMBERED = 1024  # an agent sends the same file with every turn
_MAX_PER_CALL = 20


class PdfMeasurer(CallHook):
    """Adds the size of each inline PDF to the plan."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._sizes: OrderedDict[int, PdfSize | None] = OrderedDict()
        self._one_at_a_time = asyncio.Lock()  # measuring holds the GIL, which the event loop needs

    async def plan(self, call: Call, plan: Plan) -> Plan:
        if not (plan.request and call.endpoint.billed and self._admission.has_strict_budget(call)):
            return plan
        if plan.request.notable.find(PDF_START.encode()) < 0:
            return plan
        sizes = {}
        for data in inline_pdfs(plan.request)[:_MAX_PER_CALL]:
            size = sizes[hash(data)] = await self._measure(data)
            if size is None:
                break  # the context window bounds the call anyway
        return replace(plan, pdf_sizes=sizes)

    async def _measure(self, data: str) -> PdfSize | None:
        if hash(data) not in self._sizes:
            async with self._one_at_a_time:
                if hash(data) not in self._sizes:
                    self._sizes[hash(data)] = await asyncio.to_thread(measure_pdf, data)
            if len(self._sizes) > _REMEMBERED:
                self._sizes.popitem(last=False)
        return self._sizes[hash(data)]

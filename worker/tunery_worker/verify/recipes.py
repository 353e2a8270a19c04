"""Reads off a function what its test inputs must be like."""

import math

import ml_dtypes
from tvm import tirx

from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.faults import FaultFinder
from tunery_core.evaluate import shape_of
from tunery_core.ir import accesses, accumulator_of, dtype_of, find, is_float, loads, numpy_dtype, roles
from tunery_core.nodes import PrimFunc, Var
from tunery_core.script.bounds import index_ranges, narrow
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.scan import Scan, scan_of
from tunery_rules.analysis.sections import sections_of
from tunery_worker.calls import InputKind
from tunery_worker.verify.inputs import AMPLE_HEADROOM, Parameter, Recipe

_BIT_OPERATIONS = (tirx.LShift, tirx.RShift, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def recipe_for(analysis: Analysis) -> Recipe:
    func, sizes = analysis.func, analysis.sizes
    seeded, written = roles(func)
    limits = index_ranges(func, sizes)
    for shift in find(func.body, (tirx.LShift, tirx.RShift)):
        for load in loads(shift.b):
            narrow(limits, load.source, range(8))

    may_fault = FaultFinder(func, on_gpu=False).finds_any()
    scans = _float_scans(analysis)

    places = [list(store.indices) for store in find(func.body, tirx.BufferStore)]
    scattering = {func.params[position] for position in DataFlow(func, sizes).arguments_behind(places)}

    def describe(param: Var) -> Parameter:
        if not tirx.is_buffer_var(param):
            return Parameter(dtype=dtype_of(param), size=sizes.get(param))
        return Parameter(
            dtype=dtype_of(param),
            shape=shape_of(param, sizes),
            seeded=param in seeded,
            written=param in written,
            allowed=(limits[param].start, limits[param].stop) if param in limits else None,
            scatters=param in scattering,
        )

    return Recipe(
        parameters=tuple(map(describe, func.params)),
        divides=any(loads(node.b) and not is_float(dtype_of(node)) for node in find(func.body, _DIVISIONS)),
        packed=bool(find(func.body, _BIT_OPERATIONS)),
        headroom=_headroom(analysis, scans),
        may_fault=may_fault,
        hazards=_hazards(func, may_fault, scans)
        if any(is_float(dtype_of(p)) for p in seeded & set(func.params))
        else (),
    )


def _float_scans(analysis: Analysis) -> list[Scan]:
    """Its running sums and products."""
    parts = dict.fromkeys([analysis, *sections_of(analysis)]) if analysis.no_normal_form else ()
    scans = (scan for scan in map(scan_of, parts) if isinstance(scan, Scan))
    return [scan for scan in scans if scan.operator in (tirx.Add, tirx.Mul) and is_float(scan.dtype)]


def _hazards(func: PrimFunc, may_fault: bool, scans: list[Scan]) -> tuple[InputKind, ...]:
    stores = (
        tirx.BufferStore(a.buffer, a.value, a.indices) for a in accesses(func.body) if a.value is not None
    )
    steps = [store.value for store in stores if accumulator_of(store) is not None]
    steps += [scan.operator(scan.before, scan.term) for scan in scans]
    casts = find(func.body, tirx.Cast)
    found: dict[InputKind, bool] = {
        # A NaN that became an index would only stop the kernel.
        "nan": not (may_fault and any(is_float(dtype_of(c.value)) and "int" in dtype_of(c) for c in casts)),
        "cancelling": any(dtype_of(step) == "float16" and not isinstance(step, tirx.Mul) for step in steps),
        "reciprocal": any(isinstance(step, tirx.Mul) for step in steps),
    }
    return tuple(kind for kind, applies in found.items() if applies)


def _headroom(analysis: Analysis, scans: list[Scan]) -> float:
    sums = [(b.stores[0].dtype, math.prod(k.extent for k in b.reduced)) for b in analysis.blocks if b.reduced]
    sums += [(dtype_of(s.before), s.rows.size(s.length)) for s in scans if s.operator is tirx.Add]
    headroom = AMPLE_HEADROOM
    for dtype, length in sums:
        if is_float(dtype):
            # A sum of n signed ones is about sqrt(n), and is taken for exact to a quarter of the range.
            exact = 2.0 ** (ml_dtypes.finfo(numpy_dtype(dtype)).nmant - 1)
            headroom = min(headroom, (exact / 4) ** 2 / max(length, 1))
    return headroom

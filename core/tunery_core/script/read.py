"""From a prepared script to a workload. Runs TVM's parser, so it belongs in a sandbox."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal

from tvm import s_tir, tirx

from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.evaluate import Undecidable, shape_of, size_of
from tunery_core.ir import accesses, buffers, dtype_of, is_float, line_of, numpy_dtype, scalars, symbols
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_core.script.assertions import check_assertions
from tunery_core.script.bounds import check_bounds
from tunery_core.script.canonical import canonical_script
from tunery_core.script.expressions import checked_dtype
from tunery_core.script.guards import guarded
from tunery_core.script.keys import workload_key
from tunery_core.script.lets import without_let_expressions
from tunery_core.script.parse import parse
from tunery_core.script.scratch import with_arrays_in_blocks, without_lost_stores
from tunery_core.script.source import Prepared
from tunery_core.script.threads import check_threads
from tunery_core.shapes import Sizes, by_position
from tunery_core.windows import Dependences
from tunery_core.wire import Workload


def read(source: Prepared, shape: Mapping[str, int], spare_names: bool = False) -> tuple[Workload, Sizes]:
    """`spare_names` lets `shape` name dimensions that this function lacks."""
    with _senders_lines(source):
        func = _parsed(source)
        variables = symbols(func)
        names = tuple(symbol.name for symbol in variables)
        if spare_names:
            shape = {name: size for name, size in shape.items() if name in names}
        sizes = by_position(names, shape)
        values = dict(zip(variables, sizes, strict=True))
        _check_extents(func, values)
        check_threads(func, values)
        check_bounds(guarded(func, values), values)
    return _workload(source, func), sizes


def workload_of(source: Prepared) -> Workload:
    """For a lookup of every size. Only `read` shows that the function is valid at one."""
    with _senders_lines(source):
        func = _parsed(source)
    return _workload(source, func)


def _parsed(source: Prepared) -> PrimFunc:
    func = without_lost_stores(without_let_expressions(_well_formed(source)))
    _check_data_flow(func)
    check_assertions(func)
    return func


def _well_formed(source: Prepared) -> PrimFunc:
    try:
        return parse(source.text, source.namespace)
    except BadInput as refusal:
        func = with_arrays_in_blocks(parse(source.text, source.namespace, checked=False))
        try:
            # Asked for an answer in place of an error, TVM crashes on a variable that is defined twice.
            s_tir.analysis.verify_well_formed(func)
        except (ValueError, RuntimeError):
            raise refusal from None
        return func


def _workload(source: Prepared, func: PrimFunc) -> Workload:
    with _senders_lines(source):
        script = canonical_script(func)
    # The parser folds what the printer uncovers, such as a named constant, so print what it makes of it.
    with _senders_lines(None):
        script = canonical_script(parse(script))
    names = tuple(symbol.name for symbol in symbols(func))
    return Workload(key=workload_key(script), name=source.name, symbols=names, script=script)


def check_sizes(func: PrimFunc, sizes: Mapping[Var, int]) -> None:
    """Refuses sizes that are past a limit or out of bounds."""
    _check_extents(func, sizes)
    check_bounds(func, sizes)


def _check_extents(func: PrimFunc, sizes: Mapping[Var, int]) -> None:
    shapes = {}
    for buffer in buffers(func):
        if any(is_float(dtype_of(extent)) for extent in buffer.shape):
            raise BadInput(f"a dimension of {buffer.name} is not an integer", line_of(buffer))
        try:
            shape = shape_of(buffer, sizes)
        except Undecidable:
            raise BadInput(f"the shape of {buffer.name} depends on data", line_of(buffer)) from None
        checked_dtype(buffer)
        if min(shape, default=1) < 1:
            raise BadInput(f"{buffer.name} has the shape {shape}, which is empty", line_of(buffer))
        if max(shape, default=1) > limits.BUFFER_ELEMENTS:
            check_storage({buffer: shape})
        shapes[buffer] = shape
    if not fits_storage(shapes):
        check_storage(Dependences(func).stored(sizes))
    if (count := iterations(func, sizes)) > limits.ITERATIONS:
        raise BadInput(
            f"the function runs {Decimal(count):.1e} iterations; the limit is {limits.ITERATIONS:.1e}"
        )
    if not count:
        raise BadInput("at this shape the function's loops are empty")


def check_storage(shapes: Mapping[Var, tuple[int, ...]]) -> None:
    total = 0
    for buffer, shape in shapes.items():
        total += math.prod(shape) * numpy_dtype(dtype_of(buffer)).itemsize
        if math.prod(shape) > limits.BUFFER_ELEMENTS or total > limits.BUFFER_BYTES:
            raise BadInput(
                f"{buffer.name} is too large: with the shape {shape} the buffers take "
                f"{Decimal(total) / 2**30:,.1f} GiB; the limits are {limits.BUFFER_BYTES >> 30} GiB in all "
                "and 2^31 - 1 elements each",
                line_of(buffer),
            )


def fits_storage(shapes: Mapping[Var, tuple[int, ...]]) -> bool:
    try:
        check_storage(shapes)
    except BadInput:
        return False
    return True


def iterations(func: PrimFunc, sizes: Mapping[Var, int]) -> int:
    """How often the innermost statements run. A loop whose length varies counts as the longest fixed one."""
    nests = {access.loops for access in accesses(func.body) if access.value is not None}
    longest = max(extent for buffer in buffers(func) for extent in (1, *shape_of(buffer, sizes)))

    def length(extent: Expr) -> int:
        try:
            return max(0, size_of(extent, sizes))
        except Undecidable:
            return longest

    return sum(math.prod(length(loop.extent) for loop in nest) for nest in nests)


def _check_data_flow(func: PrimFunc) -> None:
    parameters = set(func.params)
    found = accesses(func.body)
    stored = {access.buffer for access in found if access.value is not None}
    for access in found:
        if access.buffer not in parameters and access.buffer not in stored:
            raise BadInput(f"{access.buffer.name} is read but never written", access.line)
        if len(access.indices) != len(access.buffer.shape):
            raise BadInput(f"{access.buffer.name} takes {len(access.buffer.shape)} indices", access.line)
    if not stored & parameters:
        raise BadInput(
            "the function writes none of its parameters, so there is nothing to tune", line_of(func)
        )
    given = {e for p in func.params if tirx.is_buffer_var(p) for e in p.shape} | parameters
    for buffer in buffers(func):
        for symbol in scalars(list(buffer.shape)):
            if symbol not in given:
                raise BadInput(
                    f"no call gives {symbol.name} a value: make it a parameter or a whole dimension of one",
                    line_of(buffer),
                )


@contextlib.contextmanager
def _senders_lines(source: Prepared | None) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(error.cause, source.original_line(error.line) if source else None) from None

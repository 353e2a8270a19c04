"""One PrimFunc that stands in for a function, and picks among its results when it is called.

It does in TIR what a saved loader does in Python: it takes the result of the nearest sizes, and checks the
call's sizes against that result.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from tvm import s_tir, tirx

from tunery_backends.calling import remoteness
from tunery_backends.guard.arguments import POINTER, Field, size_places
from tunery_backends.guard.entry import Definition
from tunery_backends.guard.sizes import Sizes
from tunery_backends.registry import backend_of
from tunery_backends.verified import Verified
from tunery_core.bounds.integers import COMPARISONS, INT32_MAX, INT32_MIN, Widener, int64
from tunery_core.bounds.stops import in_turn, raising, when
from tunery_core.ir import (
    constant,
    dtype_of,
    is_constant,
    itemsize,
    rewrite,
    roles,
    same,
    substitute,
    top_level,
    with_root,
)
from tunery_core.limits import DEVICE_ALIGNMENT
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.wire import Result


def dispatching(
    func: PrimFunc, results: Sequence[Result], in_model: bool = True
) -> tuple[PrimFunc, list[Result]]:
    """`func` with another body, and the results that are in it.

    They are its own, for one device, and pack nothing. `in_model` says that Relax functions are beside it.
    """
    backend = backend_of(results[0].target)
    known = [(result, Verified.of(result).definition) for result in results]
    options = [backend.models.build_options(own.scheduled, result) for result, own in known]
    known = [pair for pair, own in zip(known, options, strict=True) if own == options[-1]]
    call = _Call(func, known[0][1].canonical, backend.on_host)

    # Sizes whose searches found the same schedule share its code.
    alike: dict[str, list[tuple[Result, Definition]]] = {}
    for result, own in known:
        alike.setdefault(result.script, []).append((result, own))
    kernels = [backend.models.for_model(group[-1][1].whole, group[-1][0]) for group in alike.values()]
    branches = [
        call.running(kernel, group[-1][1]) for kernel, group in zip(kernels, alike.values(), strict=True)
    ]
    numbers = {own.tuned: list(alike).index(result.script) for result, own in known}
    assertions = [stmt for stmt in top_level(func) if isinstance(stmt, tirx.AssertStmt)]
    apart = [] if func.attrs.get("tirx.noalias") else call.outputs_apart(known[0][1].canonical)
    body = [*assertions, *call.entry(), *apart, _chosen(branches, numbers, call.sizes)]
    whole = with_root(func, body).with_attrs(dict(kernels[0].attrs) | dict(func.attrs))
    whole = whole if "global_symbol" in func.attrs else whole.without_attr("global_symbol")
    used = [result for result, _ in known]
    return backend.models.among_others(whole, used, in_model), used


class _Call:
    """The caller's parameters as a result sees them: with sizes of 32 bits, and with no offset."""

    def __init__(self, func: PrimFunc, canonical: PrimFunc, on_host: bool) -> None:
        self._params, self._on_host = list(func.params), on_host
        places = size_places(canonical.params)
        given = [
            self._params[p] if axis is None else self._params[p].shape[axis] for p, axis in places.values()
        ]
        self.sizes = [size.astype("int64") for size in given]
        self._narrow = [size.astype(dtype_of(own)) for own, size in zip(places, given, strict=True)]
        self._cut = [
            (size, position)
            for size, (own, (position, _)) in zip(given, places.items(), strict=True)
            if dtype_of(own) != dtype_of(size)
        ]
        narrow = dict(zip(places, self._narrow, strict=True))
        self._views = {
            position: tirx.decl_buffer(shape, own.dtype, f"{param.name}_view")
            for position, (own, param) in enumerate(zip(canonical.params, self._params, strict=True))
            if tirx.is_buffer_var(own)
            and not (
                same(shape := substitute(list(own.shape), narrow), list(param.shape))
                and is_constant(param.elem_offset, 0)
            )
        }

    def entry(self) -> list[Stmt]:
        steps = [
            when(
                tirx.Or(_in_floats(size < int64(INT32_MIN)), _in_floats(size > int64(INT32_MAX))),
                raising("ValueError", f"argument {position} gives the size %lld, past 2^31 - 1", size),
            )
            for size, position in self._cut
        ]
        for position, view in self._views.items():
            param = self._params[position]
            data = param.data
            if not is_constant(param.elem_offset, 0):
                offset = param.elem_offset.astype("int64") * itemsize(param)
                wrong = f"argument {position} is at an offset that is no multiple of {DEVICE_ALIGNMENT} bytes"
                if not self._on_host:
                    steps.append(when(offset % DEVICE_ALIGNMENT != 0, raising("ValueError", wrong)))
                data = tirx.Var(f"{param.name}_start", data.ty)
                start = tirx.reinterpret(data.ty, tirx.op.handle_add_byte_offset(param.data, offset))
                steps.append(tirx.Bind(data, start))
            steps.append(tirx.DeclBuffer(view, data=data))
        return steps

    def outputs_apart(self, canonical: PrimFunc) -> list[Stmt]:
        """Every result counts on it, and the caller's own loops may not have."""
        # TVM's passes fail on an address that is reinterpreted as a number, so it goes through memory.
        cell, field = tirx.Var("cell", POINTER), int(Field.VALUE)
        steps = [
            tirx.Bind(
                cell, tirx.call_intrin(POINTER, "tirx.tvm_stack_alloca", "tvm_ffi_any", len(self._params))
            )
        ]
        spans = {}
        for position, param in enumerate(self._params):
            if tirx.is_buffer_var(param):
                width = tirx.const(itemsize(param), "uint64")
                steps.append(tirx.Evaluate(tirx.op.tvm_struct_set(cell, position, field, param.data)))
                address = tirx.op.tvm_struct_get(cell, position, field, "int64").astype("uint64")
                start = address + param.elem_offset.astype("uint64") * width
                size = math.prod((extent.astype("uint64") for extent in param.shape), start=width)
                spans[position] = start, start + size
        written = roles(canonical)[1]
        for output, other in itertools.permutations(spans, 2):
            if canonical.params[output] in written:
                starts, ends = zip(spans[output], spans[other], strict=True)
                wrong = f"argument {output} is an output, and shares memory with argument {other}"
                steps.append(when(tirx.Max(*starts) < tirx.Min(*ends), raising("ValueError", wrong)))
        return steps

    def running(self, kernel: PrimFunc, known: Definition) -> Stmt:
        """Checks the sizes, and then runs `kernel` if there is anything to do."""
        own = {param: self._views.get(n, self._params[n]) for n, param in enumerate(kernel.params)}
        body = substitute(_without_root(kernel.body), own | self._sizes_of(kernel, self._narrow))
        if not self.sizes:
            return body
        widen = Widener()
        sizes = Sizes(known.func, widen)
        tests = [*sizes.within_32_bits(known.scheduled, known.tuned), *sizes.divisors_not_zero()]
        checks, idle = in_turn(*tests, *sizes.in_bounds()), sizes.nothing_to_do()
        if case := known.empty_case:
            plain, empty = Sizes(case.func, widen, least=0), sizes.any_zero(case.lengths)
            others = [*plain.within_32_bits(case.func, known.tuned), *plain.divisors_not_zero()]
            checks = tirx.IfThenElse(empty, in_turn(*others, *plain.in_bounds()), checks)
            idle = tirx.if_then_else(empty, self._none_to_write(known), idle)
        first = sizes.lengths_not_negative()
        wide = {widen(size): given for size, given in self._sizes_of(known.func, self.sizes).items()}
        first, idle, checks = rewrite(substitute([first, idle, checks], wide), COMPARISONS, _in_floats)
        return in_turn(*first, _branch(tirx.Not(idle), in_turn(checks, body), None))

    def _none_to_write(self, known: Definition) -> Expr:
        written = roles(known.func)[1]
        outputs = (
            given for own, given in zip(known.func.params, self._params, strict=True) if own in written
        )
        no = tirx.const(False, "bool")
        return tirx.all(*(tirx.any(no, *(e <= 0 for e in output.shape)) for output in outputs))

    @staticmethod
    def _sizes_of(func: PrimFunc, values: Sequence[Expr]) -> dict[Var, Expr]:
        return dict(zip(size_places(func.params), values, strict=True))


def _chosen(branches: Sequence[Stmt], numbers: Mapping[tuple[int, ...], int], sizes: Sequence[Expr]) -> Stmt:
    """`numbers` gives the branch of each tuned shape. Of two that are as near, the first is taken."""
    if len(branches) == 1:
        return branches[0]
    far = {tuned: tirx.Var("remoteness", "float64") for tuned in numbers}
    steps = [
        tirx.Bind(
            var, remoteness(list(map(int64, tuned)), sizes, tirx.max, tirx.min, lambda x: x.astype("float64"))
        )
        for tuned, var in far.items()
    ]
    order = list(far.values())
    nearest = {
        tuned: tirx.all(*(var < other for other in order[:at]), *(var <= other for other in order[at + 1 :]))
        for at, (tuned, var) in enumerate(far.items())
    }
    tests = [tirx.any(*(nearest[t] for t in numbers if numbers[t] == n)) for n in range(len(branches) - 1)]
    choice = branches[-1]
    for test, branch in reversed(list(zip(tests, branches, strict=False))):
        choice = _branch(test, branch, choice)
    return in_turn(*steps, choice)


def _in_floats(test: Expr) -> Expr:
    """A pipeline may narrow all integers to 32 bits, and TVM then fails on a bound near their limits."""
    if not any(abs(constant(side) or 0) > INT32_MAX // 2 for side in (test.a, test.b)):
        return test
    return type(test)(test.a.astype("float64"), test.b.astype("float64"))


def _branch(condition: Expr, taken: Stmt, otherwise: Stmt | None) -> Stmt:
    """TVM refuses a barrier in it, unless it is told that all threads go the same way.

    The condition gets a name, or TVM would try to solve it anew at each access in the kernel.
    """
    name = tirx.Var("taken", "bool")
    choice = tirx.IfThenElse(tirx.op.tvm_thread_invariant(name), taken, otherwise)
    return in_turn(tirx.Bind(name, condition), choice)


def _without_root(body: Stmt) -> Stmt:
    """Code without blocks is lowered in another way, so it must not gain one."""
    if not isinstance(body, s_tir.SBlockRealize) or body.block.iter_vars:
        return body
    block = body.block
    if not (block.alloc_buffers or block.annotations):
        return block.body
    own = s_tir.SBlock([], [], [], "case", block.body, None, block.alloc_buffers, [], block.annotations)
    return s_tir.SBlockRealize([], True, own)

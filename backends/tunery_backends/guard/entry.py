"""Puts the checks together as one function of TVM's calling convention, and compiles it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.tirx.build import codegen_build

from tunery_backends.guard.arguments import POINTER, Arguments, Field, Kind
from tunery_backends.guard.sizes import Sizes
from tunery_core.bounds.integers import Widener, int64
from tunery_core.bounds.stops import in_turn, raising, when
from tunery_core.ir import dtype_of, is_float, rewrite
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.packing import packs_of
from tunery_core.script.assertions import asserted
from tunery_core.script.guards import as_tuned
from tunery_core.wire import Json
from tunery_rules.empty_case import EmptyCase, empty_case

# In a saved library, the function that `main` calls once the checks have passed.
UNCHECKED = "unchecked"
_PACKED_CALLING_CONVENTION = 1
_THIS_MACHINE = {"kind": "llvm"}


@dataclass(frozen=True, eq=False)
class Definition:
    """A workload's function, and a schedule of it that was verified at the sizes `tuned`."""

    canonical: PrimFunc
    scheduled: PrimFunc
    tuned: tuple[int, ...]
    device_kind: str

    @functools.cached_property
    def func(self) -> PrimFunc:
        return as_tuned(self.canonical, self.scheduled, self.tuned)

    @functools.cached_property
    def empty_case(self) -> EmptyCase | None:
        return empty_case(self.func)

    @functools.cached_property
    def whole(self) -> PrimFunc:
        """For every size. Packed weights are of no use to the script's own loops, so those go without."""
        if self.empty_case is None or packs_of(self.scheduled):
            return self.scheduled
        return self.empty_case.beside(self.scheduled, self.device_kind)


@dataclass(frozen=True, eq=False)
class Guard:
    """`written` are the positions of the outputs. With fixed sizes, `definition` may be left out."""

    params: Sequence[Var]
    written: Sequence[int]
    definition: Definition | None = None
    # Whether a CPU's array may begin inside an element's width, as weights in a mapped file do.
    any_byte: bool = False

    @functools.cached_property
    def number_types(self) -> dict[int, type]:
        """Python's, for the scalar parameters, by position."""
        dtypes = {p: dtype_of(param) for p, param in enumerate(self.params) if not tirx.is_buffer_var(param)}
        return {p: float if is_float(d) else bool if d == "bool" else int for p, d in dtypes.items()}

    def standing_alone(self, places: Sequence[str]) -> Any:
        """A function that raises, or returns whether there is anything to run."""
        return self._compiled(places, _THIS_MACHINE, None)["main"]

    def around(self, kernel: Any) -> Any:
        """A function that goes on to `kernel`, a CPU's function in this process, which must outlive it."""
        address = tirx.reinterpret(POINTER, tirx.const(kernel.__chandle__(), "uint64"))

        def call(_: Var, *rest: Var) -> Expr:
            return tirx.call_extern("int32", "TVMFFIFunctionCall", address, *rest)

        return self._compiled(["cpu"], _THIS_MACHINE, call)["main"]

    def for_library(self, place: str, host: Json) -> Any:
        """A module whose `main` goes on to the function `UNCHECKED`, with which it must be linked."""
        return self._compiled(
            [place], host, functools.partial(tirx.call_extern, "int32", f"__tvm_ffi_{UNCHECKED}")
        )

    def _compiled(self, places: Sequence[str], host: Json, calls: Callable[..., Expr] | None) -> Any:
        own, given, result = (tirx.Var(name, POINTER) for name in ("own", "given", "result"))
        params = [own, given, tirx.Var("count", "int32"), result]

        def answer(runs: bool) -> Stmt:
            zero, steps = tirx.const(0, "int32"), []
            if calls is None:
                for field, value in ((Field.KIND, zero + int(Kind.BOOL)), (Field.VALUE, int64(runs))):
                    steps.append(tirx.Evaluate(tirx.op.tvm_struct_set(result, 0, int(field), value)))
            elif runs:
                steps, passed = arguments.as_tvm_takes_them()
                failed = calls(own, passed, *params[2:]) != zero
                steps.append(when(failed, tirx.Evaluate(tirx.op.tvm_throw_last_error())))
            return in_turn(*steps, tirx.Return(zero))

        widen = Widener()
        arguments = Arguments(self.params, given, widen)
        steps = [*arguments.of_their_kinds(params[2]), *arguments.of_their_shapes()]
        steps += [when(arguments.none_to_write(self.written), answer(False))]
        steps += arguments.in_their_places(places, self.written, self.any_byte)
        if known := self.definition:
            sizes = Sizes(known.func, widen)
            steps += [*arguments.as_asserted(asserted(known.canonical)), *sizes.lengths_not_negative()]
            if case := known.empty_case:
                plain = Sizes(case.func, widen, least=0)
                checks = [*plain.within_32_bits(case.func, known.tuned), *plain.divisors_not_zero()]
                checks += [*plain.in_bounds(), answer(True)]
                refusal = raising("ValueError", "a kernel that packs its weights can't take a size of 0")
                steps.append(
                    when(sizes.any_zero(case.lengths), *[refusal] if packs_of(known.scheduled) else checks)
                )
            steps += [
                when(sizes.nothing_to_do(), answer(False)),
                *sizes.within_32_bits(known.scheduled, known.tuned),
                *sizes.divisors_not_zero(),
                *sizes.in_bounds(),
            ]
        target = tvm.target.Target(host)
        attributes = {"calling_conv": _PACKED_CALLING_CONVENTION, "global_symbol": "__tvm_ffi_main"}
        body = rewrite(in_turn(*steps, answer(True)), (tirx.FloorDiv, tirx.FloorMod), _truncating)
        main = tirx.PrimFunc(params, body, ir.PrimType("int32"))
        main = main.with_attrs(attributes | {"target": target, "tirx.is_entry_func": True})
        _, finish_host, _ = tirx.get_tir_pipeline("s_tir")
        return codegen_build(finish_host()(ir.IRModule({"main": main})), target)


def _truncating(node: Expr) -> Expr:
    """TVM's own way names a temporary, and fails where one such division is inside another."""
    if "int" not in dtype_of(node):
        return node
    rest, zero = tirx.Mod(node.a, node.b), tirx.const(0, dtype_of(node))
    below = tirx.Or(tirx.And(rest < zero, node.b > zero), tirx.And(rest > zero, node.b < zero))
    if isinstance(node, tirx.FloorMod):
        return rest + tirx.Select(below, node.b, zero)
    return tirx.Div(node.a, node.b) - below.astype(dtype_of(node))

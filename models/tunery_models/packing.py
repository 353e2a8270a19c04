"""A model's weights are packed once, as it is built, and the module keeps only the packed forms."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from tunery_backends.registry import HOST
from tunery_core.ir import find, loads, numpy_dtype
from tunery_core.nodes import Expr, PrimFunc
from tunery_core.packing import Pack, packs_of
from tunery_core.wire import Json
from tunery_models.graph import Graph, Module, bindings, op_name, operands, relax_functions, rewriting
from tunery_models.running import in_a_thread

# A constant that several kernels read may be copied for one, if it is this small a part of that one's.
_SHARED_PART = 1 / 4


class Weights:
    """A lowered module's constants, and the kernels that read each."""

    def __init__(self, mod: Module) -> None:
        self._module = mod
        # By its contents, since TVM stores equal constants once.
        self._readers: dict[int, set[tuple[str, int]]] = defaultdict(set)
        self._hashes: dict[Expr, int] = {}
        for value in (binding.value for _, func in relax_functions(mod) for binding in bindings(func)):
            is_kernel = op_name(value) == "call_tir"
            for position, x in enumerate(value.args[1].fields if is_kernel else operands(value)):
                if isinstance(x, ir.GenericConst):
                    self._hashes[x] = tvm_ffi.structural_hash(x)
                    self._readers[self._hashes[x]].add(
                        (value.args[0].name_hint if is_kernel else "", position)
                    )

    def packable(self, name: str, calls: Sequence[Expr]) -> list[int]:
        """The positions of the constants that a kernel's products read, and that no copy would outlive."""
        func = self._module[name]
        # Others may call one that has a symbol, with the weights as they are.
        if "global_symbol" in func.attrs or any(op_name(call) != "call_tir" for call in calls):
            return []
        given = {at: [call.args[1].fields[at] for call in calls] for at in _factors(func, calls[0])}
        sizes = {
            at: math.prod(each[0].value.shape)
            for at, each in given.items()
            if all(isinstance(x, ir.GenericConst) and x.ty.ndim for x in each)
        }
        small = _SHARED_PART * max(sizes.values(), default=0)
        found = [at for at in sizes if sizes[at] <= small or not any(map(self._is_shared, given[at]))]
        return found if any(sizes[at] > small for at in found) else []

    def _is_shared(self, x: Expr) -> bool:
        return len(self._readers[self._hashes[x]]) > 1


def _factors(func: PrimFunc, call: Expr) -> list[int]:
    """The positions of the arguments that a sum of products reads, itself or through other blocks."""
    needed: set[Expr] = set()
    for block in reversed(find(func.body, s_tir.SBlock)):
        if isinstance(store := block.body, tirx.BufferStore):
            is_product = block.init is not None and any(loads(x) for x in find(store.value, tirx.Mul))
            if is_product or store.buffer in needed:
                needed.update(load.source for load in loads(store.value))
    return [at for at in range(len(call.args[1].fields)) if func.params[at] in needed]


class Packer:
    def __init__(self, pack: Pack, target: Any) -> None:
        self.pack, self._done = pack, dict[Expr, Expr]()
        func = HOST.models.unscheduled(pack.function).with_attr("global_symbol", "main")
        self._run = in_a_thread(lambda: tirx.build(func, target))

    def __call__(self, weight: Expr) -> Expr:
        if weight not in self._done:
            packed = tvm.runtime.tensor(np.zeros(self.pack.length, numpy_dtype(self.pack.dtype)))
            self._run(weight.value, packed)
            self._done[weight] = relax.const(packed)
        return self._done[weight]


def packers_of(func: PrimFunc, target: Json) -> list[Packer]:
    """None at all if this machine can't run one. The function then goes on packing at each call."""
    packs = packs_of(func)
    place = packs and HOST.models.where_to_run(tvm.target.Target(target), [pack.function for pack in packs])
    return [Packer(pack, place[0]) for pack in packs] if place else []


def with_packed_weights(mod: Module, packers: Mapping[str, Sequence[Packer]]) -> Module:
    """By the names of kernels that take the packed forms already."""
    mod = mod.clone()
    callees = {name: _declared_anew(mod, name) for name, own in packers.items() if own}

    def packed(graph: Graph, call: Expr) -> Expr | None:
        if op_name(call) != "call_tir" or not (own := packers.get(call.args[0].name_hint)):
            return None
        arguments = list(call.args[1].fields)
        for packer in own:
            arguments[packer.pack.position] = packer(arguments[packer.pack.position])
        return ir.Call(
            call.op, [callees[call.args[0].name_hint], relax.Tuple(arguments)], call.attrs, call.ty_args
        )

    return in_a_thread(lambda: rewriting(packed)(mod)) if callees else mod


def _declared_anew(mod: Module, name: str) -> Expr:
    """A global variable keeps the type of its first function."""
    builder = relax.BlockBuilder()
    callee = builder.add_func(mod[name], name)
    del mod[name]
    mod[callee] = builder.get()[callee]
    return callee

"""Where an attention may be: from one product, through all that needs its result, to the next product.

Nothing here knows a softmax. A region is only a candidate, which the recogniser accepts or not.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tvm import ir, relax

from tunery_core.halves import HALVES
from tunery_core.ir import call_name, find, is_constant
from tunery_core.nodes import Expr
from tunery_models import bands
from tunery_models.gpu_kernels import is_scheduled
from tunery_models.graph import ELEMENTWISE, Module, dimensions, op_name, operands

WHOLE = ("nn.attention", "nn.attention_bias")
_LAYOUT = ("permute_dims", "reshape", "broadcast_to", "repeat", "tile", "strided_slice", "split", "item")
_SCALING = ("multiply", "divide", "astype")
_POSITIONAL = ("arange", "tril", "triu")
_FILLS = ("full", "ones", "zeros", "full_like", "ones_like", "zeros_like")
_POINTWISE = (
    *(*ELEMENTWISE, *_POSITIONAL, *_FILLS),
    *("isnan", "logical_or", "bitwise_and", "bitwise_or", "bitwise_not", "floor_divide"),
)
_ALONG_ROWS = ("nn.softmax", "max", "min", "sum", "call_tir")
# These keep the search from each product short, however deep the model is.
_MOST_STEPS, _MOST_PRODUCERS, _MOST_EPILOGUE = 48, 96, 6

# Its variables in the order in which they are bound. Only the last is needed elsewhere.
Region = list[Expr]


class Dataflow:
    """One dataflow block."""

    def __init__(self, mod: Module, block: Any) -> None:
        self._module = mod
        self.values = {b.var: b.value for b in block.bindings if isinstance(b, relax.VarBinding)}
        self._order = [binding.var for binding in block.bindings]
        self._position = {var: position for position, var in enumerate(self._order)}
        self._users: dict[Expr, set[Expr]] = defaultdict(set)
        for binding in block.bindings:
            for operand in operands(binding.value):
                self._users[operand].add(binding.var)

    def rebind(self, var: Expr, call: Expr) -> None:
        """So that no later region reaches into the one that `call` replaces, which would then run twice."""
        self.values[var] = call
        for operand in operands(call):
            self._users[operand].add(var)

    def candidates(self, first: Expr) -> Iterator[Region]:
        """Those that start at this product, the largest first."""
        if self._op(first) not in ("matmul", *WHOLE):
            return
        seen: list[set[Expr]] = []
        cores = list(self._cores(first))
        for core in (*cores[:-3:-1], *cores[:1]):
            for layouts, masks in ((True, True), (True, False), (False, False)):
                if (region := self._with_producers(core, layouts, masks)) not in seen:
                    seen.append(region)
                    yield sorted(region, key=self._position.__getitem__)

    def _cores(self, first: Expr) -> Iterator[Region]:
        """Each has more of an epilogue than the one before."""
        core: Region = []
        waiting, products, closed = [self._position[first]], 0, 0
        while waiting and len(core) < _MOST_STEPS:
            var = self._order[heapq.heappop(waiting)]
            op = self._op(var)
            products += 2 if op in WHOLE else op == "matmul"
            if closed:
                if len(core) >= closed + _MOST_EPILOGUE or not self._is_epilogue(var):
                    return
            elif products > 2 or op not in ("matmul", *WHOLE, *_POINTWISE, *_LAYOUT, *_ALONG_ROWS):
                return
            core.append(var)
            if products == 2 and not waiting:
                if not closed and not any(map(self._has_exponential, core)):
                    return
                # A last reshape is better off as a view.
                if op != "reshape" or not closed:
                    yield list(core)
                closed = closed or len(core)
            if not isinstance(var, relax.DataflowVar) or (closed and len(self._users[var]) != 1):
                return
            for position in {self._position[user] for user in self._users[var]}.difference(waiting):
                heapq.heappush(waiting, position)

    def _is_epilogue(self, var: Expr) -> bool:
        return self._op(var) in ("permute_dims", "reshape") or self._only_scales(var)

    def _with_producers(self, core: Region, layouts: bool, masks: bool) -> set[Expr]:
        """A producer that others need too is worked out again, if that saves reading a large mask."""
        region = set(core)
        factors = {x for var in core if self._op(var) == "matmul" for x in operands(self.values[var])}
        factors.update(x for var in core if self._op(var) in WHOLE for x in self.values[var].args[:3])
        waiting = {x for var in core for x in operands(self.values[var]) if x in self.values} - region
        while waiting and len(region) < len(core) + _MOST_PRODUCERS:
            waiting.remove(var := max(waiting, key=self._position.__getitem__))
            private = isinstance(var, relax.DataflowVar) and region >= self._users[var]
            moves = self._op(var) in _LAYOUT or self._is_slice(var)
            if var in factors:
                taken = layouts and (moves or self._only_scales(var)) and (private or self._widens(var))
                factors.update(operands(self.values[var]))
            else:
                pointwise = self._op(var) in _POINTWISE
                saves = pointwise and ((private and _has_rows(var)) or self._is_positional(var))
                taken = masks and (moves or saves)
            if taken:
                region.add(var)
                waiting.update(x for x in operands(self.values[var]) if x in self.values)
        for var in sorted(region.difference(core), key=self._position.__getitem__):
            if self._op(var) == "reshape" and region.isdisjoint(operands(self.values[var])):
                region.remove(var)
        return region

    def _is_positional(self, var: Expr) -> bool:
        """Whether it may follow from its indices, as a causal mask does, or is one number throughout."""
        waiting = [var]
        for _ in range(_MOST_PRODUCERS):
            if not waiting:
                break
            if isinstance(x := waiting.pop(0), ir.GenericConst):
                if x.ty.ndim > 1 and bands.band_of(x):
                    return True
            elif self._op(x) in _POSITIONAL or (x.same_as(var) and self._op(x) in _FILLS):
                return True
            elif self._op(x) in (*_POINTWISE, *_LAYOUT):
                waiting += operands(self.values[x])
        return False

    def _only_scales(self, var: Expr) -> bool:
        return self._op(var) in _SCALING and all(map(_is_number, self.values[var].args[1:]))

    def _widens(self, var: Expr) -> bool:
        """Whether it is 16-bit floats as wider ones. Tensor cores need the narrow ones, whoever shares it."""
        while self._op(var) in _LAYOUT or self._only_scales(var):
            source = operands(self.values[var])[0]
            if self._op(var) == "astype":
                return str(source.ty.dtype) in HALVES
            var = source
        return False

    def _is_slice(self, var: Expr) -> bool:
        """At one fixed index, as in `q, k, v = qkv[0], qkv[1], qkv[2]`."""
        if self._op(var) != "call_tir" or len(given := operands(self.values[var])) != 2:
            return False
        return _is_number(given[1]) and str(given[1].ty.dtype).startswith("int")

    def _has_exponential(self, var: Expr) -> bool:
        if self._op(var) == "call_tir":
            body = self._module[self.values[var].args[0]].body
            return any(call_name(call) == "exp" for call in find(body, ir.Call))
        return self._op(var) in ("exp", "nn.softmax", *WHOLE)

    def _op(self, var: Expr) -> str | None:
        value = self.values.get(var)
        if isinstance(value, relax.TupleGetItem):
            return "item" if self._op(value.tuple_value) == "split" else None
        op = op_name(value)
        if op == "call_tir" and is_scheduled(self._module[self.values[var].args[0]]):
            return None
        return op if op == "split" or (op and dimensions(var) is not None) else None


def _has_rows(mask: Expr) -> bool:
    """One that all queries share, as padding is, costs next to nothing in a kernel of its own."""
    return mask.ty.ndim > 1 and not is_constant(mask.ty.shape[mask.ty.ndim - 2], 1)


def _is_number(x: Expr) -> bool:
    return isinstance(x, ir.GenericConst) and x.ty.ndim >= 0 and all(n == 1 for n in x.value.shape)

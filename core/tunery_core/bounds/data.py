"""Which values of a function depend on a call's data, and not on its sizes alone."""

import functools
import re
from collections.abc import Collection
from typing import Any

from tvm import ir, s_tir, tirx

from tunery_core.ir import call_name, find, loads, scalars
from tunery_core.nodes import PrimFunc, Var

# A GPU rule's own function, which no script can call. Whatever the data, the rule keeps its value in bounds.
CLAMPED = "clamped"


class DataFlow:
    """`sizes` are its symbols. A canonical script and its schedules name any other scalar p0, p1, …"""

    def __init__(self, func: PrimFunc, sizes: Collection[Var] | None = None) -> None:
        self._func = func
        self._made_of: dict[Var, list[Any]] = {}
        for node in find(func.body, (tirx.Bind, tirx.For, s_tir.SBlockRealize)):
            if isinstance(node, tirx.Bind):
                self._made_of[node.var] = [] if _is_clamped(node.value) else [node.value]
            elif isinstance(node, tirx.For):
                self._made_of[node.loop_var] = [node.min, node.extent]
            else:
                for axis, value in zip(node.block.iter_vars, node.iter_values, strict=True):
                    self._made_of[axis.var] = [value]
        numbers = {param for param in func.params if not tirx.is_buffer_var(param)}
        self._data = {
            p for p in numbers if (re.fullmatch(r"p\d+", p.name) if sizes is None else p not in sizes)
        }
        if self.is_data(list(self._made_of.values())):
            while new := {v for v, of in self._made_of.items() if v not in self._data and self.is_data(of)}:
                self._data |= new

    def is_data(self, root: Any) -> bool:
        return bool(loads(root)) or bool(self._data and not self._data.isdisjoint(scalars(root)))

    def arguments_behind(self, root: Any) -> list[int]:
        """The positions of the parameters that a value comes from."""
        positions = {param: position for position, param in enumerate(self._func.params)}
        seen: set[Var] = set()
        pending = [root]
        while pending:
            part = pending.pop()
            for var in {*scalars(part), *(self.whole(load.source) for load in loads(part))} - seen:
                seen.add(var)
                pending += self._stored.get(var, []) if var not in positions else []
                pending += self._made_of.get(var, []) if var in self._data else []
        found = [var for var in seen if var in positions]
        data = [var for var in found if tirx.is_buffer_var(var) or var in self._data]
        return sorted(positions[var] for var in data or found)

    def whole(self, buffer: Var) -> Var:
        """The buffer that a view shows."""
        return self._viewed.get(buffer, buffer)

    @functools.cached_property
    def _viewed(self) -> dict[Var, Var]:
        views = find(self._func.body, tirx.DeclBuffer)
        shown = ([var for var in find(view.data, ir.Var) if tirx.is_buffer_var(var)] for view in views)
        return {view.buffer: found[0] for view, found in zip(views, shown, strict=True) if found}

    @functools.cached_property
    def _stored(self) -> dict[Var, list[Any]]:
        """What decides each buffer's contents: the values stored, and the conditions around the stores."""
        stored: dict[Var, list[Any]] = {}
        for node in find(self._func.body, (tirx.BufferStore, tirx.IfThenElse)):
            for store in find(node, tirx.BufferStore):
                cause = node.condition if isinstance(node, tirx.IfThenElse) else node.value
                stored.setdefault(self.whole(store.buffer), []).append(cause)
        return stored


def _is_clamped(value: Any) -> bool:
    return call_name(value) == "func_call" and value.args[0].value == f"tunery_{CLAMPED}"


def listed(positions: list[int]) -> str:
    return " or ".join(f"argument {position}" for position in positions) or "the function"

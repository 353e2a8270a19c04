"""Reads the arguments of TVM's calling convention, and checks each against its parameter.

TVM's own checks narrow every size to 32 bits first, and know nothing of overlap.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import tvm
from tvm import ir, tirx

from tunery_core import limits
from tunery_core.bounds.data import listed
from tunery_core.bounds.integers import Widener, int64, steps_fit
from tunery_core.bounds.stops import MOST_NUMBERS, raising, when
from tunery_core.ir import dtype_of, is_float, numpy_dtype, scalars, substitute
from tunery_core.nodes import Expr, Stmt, Var

# As DLPack numbers them.
_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_DTYPE_CODES = {0: "int%lld", 1: "uint%lld", 2: "float%lld", 4: "bfloat%lld", 5: "complex%lld", 6: "bool"}
_DTYPE_CODES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
# A tensor that TVM owns has its DLTensor after the object's header.
_OBJECT_HEADER_BYTES = 24
_ANY_BYTES, _DLTENSOR_BYTES = 16, 48
POINTER = ir.PointerType(ir.PrimType("void"))


class Field(IntEnum):
    """Of `tvm_struct_get`."""

    DATA = 1
    SHAPE = 2
    STRIDES = 3
    RANK = 4
    DTYPE_CODE = 5
    DTYPE_BITS = 6
    DTYPE_LANES = 7
    BYTE_OFFSET = 8
    DEVICE_ID = 9
    DEVICE_TYPE = 10
    KIND = 13
    VALUE = 15
    INT64_ITEM = 17


class Kind(IntEnum):
    """Of an argument or a result."""

    INT = 1
    BOOL = 2
    FLOAT = 3
    DLTENSOR = 7
    TENSOR = 70


def _get(of: Expr, field: Field, kind: Any, index: int = 0) -> Expr:
    return tirx.op.tvm_struct_get(of, index, int(field), kind)


def _unless(holds: Expr, kind: str, template: str, *numbers: Expr) -> Stmt:
    return when(tirx.Not(holds), raising(kind, template, *numbers))


def all_in_turn(conditions: Sequence[Expr]) -> Expr:
    """None is worked out after one has failed."""
    no, yes = tirx.const(False, "bool"), tirx.const(True, "bool")
    return functools.reduce(lambda rest, first: tirx.if_then_else(first, rest, no), reversed(conditions), yes)


def size_places(params: Sequence[Var]) -> dict[Var, tuple[int, int | None]]:
    """Where a call shows each symbol: an argument, and its axis. A canonical script numbers them n0, n1, …"""
    places: dict[Var, tuple[int, int | None]] = {}
    for position, param in enumerate(params):
        if tirx.is_buffer_var(param):
            for axis, extent in enumerate(param.shape):
                if isinstance(extent, ir.Var):
                    places.setdefault(extent, (position, axis))
        elif param.name.startswith("n"):
            places.setdefault(param, (position, None))
    return dict(sorted(places.items(), key=lambda place: int(place[0].name[1:])))


class Arguments:
    """Each method gives statements that rely on those of the methods before it."""

    def __init__(self, params: Sequence[Var], given: Var, widen: Widener) -> None:
        self._params, self._given, self._widen = params, given, widen
        self._tensors = {
            position: tirx.Var(f"tensor{position}", POINTER)
            for position, param in enumerate(params)
            if tirx.is_buffer_var(param)
        }
        self._counts = {position: tirx.Var(f"count{position}", "int64") for position in self._tensors}

    def of_their_kinds(self, count: Var) -> list[Stmt]:
        wrong = f"the kernel takes {len(self._params)} arguments, outputs included, not %lld"
        steps = [_unless(count == len(self._params), "TypeError", wrong, count)]
        for position in range(len(self._params)):
            steps += self._array(position) if position in self._tensors else self._number(position)
        return steps

    def of_their_shapes(self) -> list[Stmt]:
        """Gives each size its value."""
        steps: list[Stmt] = []
        for position in self._tensors:
            extents = [self._extent(position, axis) for axis in range(len(self._params[position].shape))]
            products = itertools.accumulate(extents, lambda a, b: a * b)
            small = [
                value <= limits.BUFFER_ELEMENTS
                for pair in zip(extents, products, strict=True)
                for value in pair
            ]
            steps += [
                _unless(
                    all_in_turn(small), "ValueError", f"argument {position} has more than 2^31 - 1 elements"
                ),
                tirx.Bind(self._counts[position], math.prod(extents, start=int64(1))),
            ]
        for symbol, (position, along) in size_places(self._params).items():
            value = self._integer(position) if along is None else self._extent(position, along)
            steps.append(tirx.Bind(self._widen(symbol), value))
        for position in self._tensors:
            wanted = [self._widen.computable(self._widen(extent)) for extent in self._params[position].shape]
            found = [self._extent(position, axis) for axis in range(len(wanted))]
            same = all_in_turn(
                [*steps_fit(wanted), *(tirx.EQ(*pair) for pair in zip(found, wanted, strict=True))]
            )
            shown = min(len(wanted), MOST_NUMBERS // 2)
            shape = f"({', '.join(['%lld'] * shown + ['…'] * (shown < len(wanted)))}{',' * (shown == 1)})"
            wrong = f"argument {position} must have the shape {shape}, not {shape}"
            steps.append(_unless(same, "ValueError", wrong, *wanted[:shown], *found[:shown]))
        return steps

    def none_to_write(self, written: Collection[int]) -> Expr:
        return all_in_turn([self._counts[position] == 0 for position in written])

    def in_their_places(self, places: Sequence[str], written: Collection[int], any_byte: bool) -> list[Stmt]:
        steps: list[Stmt] = []
        first = min(self._tensors)
        for position, tensor in self._tensors.items():
            name, kind = f"argument {position}", _get(tensor, Field.DEVICE_TYPE, "int32")
            allowed = functools.reduce(tirx.Or, [kind == _DEVICE_TYPES[place] for place in places])
            together = [
                _get(tensor, f, "int32") == _get(self._tensors[first], f, "int32")
                for f in (Field.DEVICE_TYPE, Field.DEVICE_ID)
            ]
            on_cpu = int64(1 if any_byte else self._itemsize(position))
            step = tirx.Select(kind == _DEVICE_TYPES["cpu"], on_cpu, int64(limits.DEVICE_ALIGNMENT))
            empty = self._counts[position] == 0
            aligned = tirx.And(self._address(position) & (step - 1) == 0, self._address(position) != 0)
            steps += [
                _unless(allowed, "ValueError", f"{name} must be on {' or '.join(places)}, and is not"),
                _unless(
                    tirx.And(*together),
                    "ValueError",
                    f"{name} and argument {first} must be all on the host, or all on one GPU",
                ),
                _unless(
                    tirx.Or(empty, self._is_compact(position)),
                    "ValueError",
                    f"{name} must be contiguous, with the strides of row-major order",
                ),
                _unless(
                    tirx.Or(empty, aligned),
                    "ValueError",
                    f"{name} is at an address that is no multiple of %lld",
                    step,
                ),
            ]
        for output, other in itertools.product(written, self._tensors):
            if other != output:
                apart = tirx.Or(
                    self._end(output) <= self._address(other), self._end(other) <= self._address(output)
                )
                apart = tirx.Or(apart, self._counts[output] * self._counts[other] == 0)
                wrong = f"argument {output} is an output, and shares memory with argument {other}"
                steps.append(_unless(apart, "ValueError", wrong))
        return steps

    def as_asserted(self, conditions: Sequence[Expr]) -> list[Stmt]:
        positions = {param: position for position, param in enumerate(self._params)}
        places = {symbol: position for symbol, (position, _) in size_places(self._params).items()}
        steps = []
        for condition in conditions:
            used = scalars(condition)
            numbers = {self._widen(var): self._integer(positions[var]) for var in used if var not in places}
            holds = substitute(self._widen.computable(self._widen(condition)), numbers)
            cause = listed(sorted({(positions | places)[var] for var in used}))
            steps.append(
                _unless(holds, "ValueError", f"{cause} gives a value that the function asserts against")
            )
        return steps

    def as_tvm_takes_them(self) -> tuple[list[Stmt], Var]:
        """A copy. TVM would refuse a view's offset, and the strides and address of NumPy's empty arrays."""

        def copied(kind: str, count: int, source: Var, size: int) -> tuple[list[Stmt], Var]:
            copy = tirx.Var("copy", POINTER)
            room = tirx.Bind(copy, tirx.call_intrin(POINTER, "tirx.tvm_stack_alloca", kind, count))
            return [room, tirx.Evaluate(tirx.call_extern(POINTER, "memcpy", copy, source, int64(size)))], copy

        steps, arguments = copied(
            "tvm_ffi_any", len(self._params), self._given, _ANY_BYTES * len(self._params)
        )
        null = tirx.reinterpret(POINTER, tirx.const(0, "uint64"))
        for position, tensor in self._tensors.items():
            copying, blank = copied("array", 1, tensor, _DLTENSOR_BYTES)
            empty, zero = self._counts[position] == 0, tirx.const(0, "uint64")
            address = tirx.Select(empty, int64(0), self._address(position)).astype("uint64")
            changes = [
                (blank, 0, Field.DATA, tirx.reinterpret(POINTER, address)),
                (blank, 0, Field.STRIDES, null),
                (blank, 0, Field.BYTE_OFFSET, zero),
                (arguments, position, Field.KIND, tirx.const(int(Kind.DLTENSOR), "int32")),
                (arguments, position, Field.VALUE, blank),
            ]
            sets = (
                tirx.Evaluate(tirx.op.tvm_struct_set(of, n, int(f), value)) for of, n, f, value in changes
            )
            is_view = _get(tensor, Field.BYTE_OFFSET, "uint64") != zero
            steps += [*copying, when(tirx.Or(empty, is_view), *sets)]
        return steps, arguments

    def _number(self, position: int) -> list[Stmt]:
        dtype, kind = dtype_of(self._params[position]), self._kind(position)
        kinds = [Kind.INT, Kind.BOOL, *[Kind.FLOAT] * is_float(dtype)]
        is_number = functools.reduce(tirx.Or, [kind == int(one) for one in kinds])
        steps = [_unless(is_number, "TypeError", f"argument {position} must be a number of type {dtype}")]
        if "int" in dtype:
            value, held = self._integer(position), np.iinfo(dtype)
            fits = tirx.And(value >= int64(held.min), value <= int64(min(held.max, 2**63 - 1)))
            wrong = f"argument {position} is %lld, which {dtype} can't hold"
            steps.append(_unless(fits, "ValueError", wrong, value))
        return steps

    def _array(self, position: int) -> list[Stmt]:
        param, tensor, kind = self._params[position], self._tensors[position], self._kind(position)
        pointer, owned = _get(self._given, Field.VALUE, POINTER, position), kind == int(Kind.TENSOR)
        code, bits, lanes = (
            _get(tensor, field, dtype).astype("int32")
            for field, dtype in (
                (Field.DTYPE_CODE, "uint8"),
                (Field.DTYPE_BITS, "uint8"),
                (Field.DTYPE_LANES, "uint16"),
            )
        )
        name, wanted, rank = (
            f"argument {position}",
            tvm.DataType(dtype_of(param)),
            _get(tensor, Field.RANK, "int32"),
        )
        wrong = f"{name} has the wrong dtype: it must be {wanted}"
        told = [
            when(code == number, raising("TypeError", f"{wrong}, not {word}", bits))
            for number, word in _DTYPE_CODES.items()
        ]
        differs = tirx.Or(tirx.Or(code != wanted.type_code, bits != wanted.bits), lanes != 1)
        return [
            _unless(
                tirx.Or(owned, kind == int(Kind.DLTENSOR)),
                "TypeError",
                f"{name} must be a NumPy, torch or TVM array",
            ),
            tirx.Bind(
                tensor, tirx.op.handle_add_byte_offset(pointer, tirx.Select(owned, _OBJECT_HEADER_BYTES, 0))
            ),
            when(differs, *told, raising("TypeError", wrong)),
            _unless(
                rank == len(param.shape),
                "ValueError",
                f"{name} must have {len(param.shape)} dimensions in its shape, not %lld",
                rank,
            ),
        ]

    def _is_compact(self, position: int) -> Expr:
        tensor, stride = self._tensors[position], int64(1)
        strides, steps = _get(tensor, Field.STRIDES, POINTER), []
        for axis in reversed(range(len(self._params[position].shape))):
            extent = self._extent(position, axis)
            steps.append(tirx.Or(extent == 1, _get(strides, Field.INT64_ITEM, "int64", axis) == stride))
            stride *= extent
        return tirx.if_then_else(tirx.op.isnullptr(strides), tirx.const(True, "bool"), all_in_turn(steps))

    def _kind(self, position: int) -> Expr:
        return _get(self._given, Field.KIND, "int32", position)

    def _integer(self, position: int) -> Expr:
        return _get(self._given, Field.VALUE, "int64", position)

    def _extent(self, position: int, axis: int) -> Expr:
        return _get(_get(self._tensors[position], Field.SHAPE, POINTER), Field.INT64_ITEM, "int64", axis)

    def _itemsize(self, position: int) -> int:
        return numpy_dtype(dtype_of(self._params[position])).itemsize

    def _address(self, position: int) -> Expr:
        tensor = self._tensors[position]
        start = tirx.reinterpret("uint64", _get(tensor, Field.DATA, POINTER))
        return (start + _get(tensor, Field.BYTE_OFFSET, "uint64")).astype("int64")

    def _end(self, position: int) -> Expr:
        return self._address(position) + self._counts[position] * self._itemsize(position)

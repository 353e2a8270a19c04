"""Scheduled functions that begin by packing constant parameters into another layout.

Such a function keeps its signature, and lists the parameters' positions in its attribute "tunery.packs".
Its first kernels are the packers, in that order. Each reads only its parameter and fills one workspace,
which the later kernels read in the parameter's place.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from tunery_core.errors import Error
from tunery_core.ir import (
    LAYOUT_FREE,
    PACKS,
    dtype_of,
    find,
    intermediates,
    numpy_dtype,
    scalars,
    statements,
    stored_in,
    top_level,
    with_root,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var


@dataclass(frozen=True, eq=False)
class Pack:
    position: int
    packed: Var
    # From the parameter to `packed`.
    function: PrimFunc

    @property
    def length(self) -> int:
        return int(self.packed.shape[0])

    @property
    def dtype(self) -> str:
        return dtype_of(self.packed)

    @property
    def bytes(self) -> int:
        return self.length * numpy_dtype(self.dtype).itemsize


def packs_of(func: PrimFunc) -> list[Pack]:
    """Refuses a function that would not be the same with its packers run apart."""
    positions = [int(position) for position in func.attrs.get(PACKS, [])]
    if not positions:
        return []
    body = statements(func.body.block.body)
    allocated = {stmt.buffer for stmt in body if isinstance(stmt, tirx.AllocBuffer)}
    views = [stmt for stmt in body if isinstance(stmt, tirx.DeclBuffer)]
    kernels = [stmt for stmt in body if not isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer)]
    if len(kernels) <= len(positions):
        raise Error(f"a function that packs {len(positions)} parameters has only {len(kernels)} kernels")
    whole = {view.buffer: _buffers(view.data)[0] for view in views}
    outer = {*allocated, *func.params}
    given = {
        var
        for param in func.params
        for var in scalars(list(param.shape) if tirx.is_buffer_var(param) else param)
    }

    def reached(buffers: Iterable[Var]) -> set[Var]:
        return {whole.get(buffer, buffer) for buffer in buffers} & outer

    packs = []
    for index, position in enumerate(positions):
        param, packer, others = func.params[position], kernels[index], kernels[:index] + kernels[index + 1 :]
        written = reached(stored_in(packer))
        if len(written) != 1 or written - allocated or reached(_buffers(packer)) != {param, *written}:
            raise Error(f"kernel {index} must read only parameter {position}, and write only one workspace")
        if set(scalars(packer)) & given:
            raise Error(f"the packer of parameter {position} depends on a scalar or a symbolic size")
        (packed,) = written
        if len(packed.shape) != 1 or scalars([*packed.shape, *param.shape]):
            raise Error(f"parameter {position} must have a static shape, and be packed into one dimension")
        if param in reached(_buffers(others)) or packed in reached(stored_in(others)):
            raise Error(
                f"another kernel than its packer uses parameter {position}, or writes its packed form"
            )
        own = [view for view in views if whole[view.buffer] in {param, packed}]
        function = tirx.PrimFunc([param, packed], _root([*own, packer]), attrs=func.attrs)
        packs.append(Pack(position, packed, _without_attributes(function)))
    return packs


def with_packed_parameters(func: PrimFunc, packs: list[Pack]) -> PrimFunc:
    """Takes the packed forms as further parameters. TVM would use a workspace again after its last read."""
    if not packs:
        return func
    packed = {pack.packed for pack in packs}
    body = statements(func.body.block.body)
    rest = [stmt for stmt in body if not (isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in packed)]
    return tirx.PrimFunc([*func.params, *(pack.packed for pack in packs)], _root(rest), attrs=func.attrs)


def without_packers(func: PrimFunc, packs: list[Pack]) -> PrimFunc:
    """Takes each packed form in its parameter's place."""
    packed = {func.params[pack.position]: pack.packed for pack in packs}
    heads, kernels = list[Stmt](), list[Stmt]()
    for stmt in top_level(func):
        (heads if isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer) else kernels).append(stmt)
    gone = {*packed, *packed.values()}
    heads = [stmt for stmt in heads if gone.isdisjoint(_buffers(stmt))]
    body = with_root(func, [*heads, *kernels[len(packs) :]], intermediates(func)).body
    params = [packed.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, body, attrs=func.attrs).without_attr(PACKS).without_attr(LAYOUT_FREE)


def _without_attributes(func: PrimFunc) -> PrimFunc:
    """Those that describe the whole function's parameters or kernels."""
    for name in [name for name in dict(func.attrs) if name.startswith(("tunery.", "layout_free"))]:
        func = func.without_attr(name)
    return func


def _buffers(root: Expr | Stmt | list[Stmt]) -> list[Var]:
    return [var for var in find(root, ir.Var) if tirx.is_buffer_var(var)]


def _root(body: list[Stmt]) -> Stmt:
    block = s_tir.SBlock([], [], [], "root", tirx.SeqStmt(body) if len(body) > 1 else body[0])
    return s_tir.SBlockRealize([], True, block)

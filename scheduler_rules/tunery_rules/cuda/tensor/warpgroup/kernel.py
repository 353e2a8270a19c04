"""The kernels of a `wgmma` product: the product itself, after its tensor maps, and the merge of a split."""

from tvm import ir, tirx

from tunery_core.devices import Device
from tunery_core.ir import call_name, dtype_of, rewrite, sequence
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.feeds import halves_of
from tunery_rules.cuda.tensor.hints import WgmmaHint
from tunery_rules.cuda.tensor.kernel import merging_kernels
from tunery_rules.cuda.tensor.place import bind_part, block_at, named, output_tiles
from tunery_rules.cuda.tensor.warpgroup import ptx
from tunery_rules.cuda.tensor.warpgroup.copied import run_copied
from tunery_rules.cuda.tensor.warpgroup.group import Group
from tunery_rules.cuda.tensor.warpgroup.policy import occupancy, raised_registers
from tunery_rules.cuda.tensor.warpgroup.specialized import Specialized
from tunery_rules.cuda.tensor.warpgroup.tiling import GROUP, GroupTiling, tiling_of
from tunery_rules.passes.permuted_layout import permute_tiles
from tunery_rules.passes.warpgroups import SWIZZLE_PERIOD
from tunery_rules.writing.code import Code, integer

_SCOPE = "shared.dyn"
_MOST_PROMISED = 2


def kernels(stage: Stage, device: Device, hint: WgmmaHint, views: dict[Var, Var]) -> list[Stmt]:
    tiling = tiling_of(stage, device, hint)
    product = rewrite(_product(Code(views), tiling, device), ir.Call, _without_branches)
    return [product, *merging_kernels(tiling, device, views)]


def _product(code: Code, tiling: GroupTiling, device: Device) -> Stmt:
    gpu, resident = device.card, occupancy(tiling, device)[1]
    stride = resident * gpu.multiprocessors if tiling.hint.persistent else None
    raised = raised_registers(tiling, gpu, resident) if resident <= _MOST_PROMISED else None
    count, part = output_tiles(code, tiling), bind_part(code, tiling)
    first = code.bind("blockIdx.x", tirx.min(count, stride) if stride else count)
    thread = code.bind("threadIdx.x", tiling.threads + GROUP if raised else tiling.all_threads)
    length, dtype = tiling.shared_bytes // tiling.itemsize, tiling.tiles[0].dtype
    pool = tirx.decl_buffer(length, dtype, f"{dtype}_tiles", scope=_SCOPE, data_alignment=SWIZZLE_PERIOD)
    code.add(tirx.AllocBuffer(pool))
    group = Group(code, tiling, pool, thread)
    if not tiling.hint.use_tma:
        staged = [_staged(code, tiling, pool, side) for side in (0, 1)]
        run_copied(code, named(code, block_at(code, tiling, first, part, thread)), staged, group)
        return permute_tiles(bounded_kernel(code, resident), staged)
    filled = ((tiling.tiles[side], half) for side, half in halves_of(tiling.tiles))
    encoded = [
        matrix.encoded(f"{'second_' * half}{tile.name}_map", tile.reach if tile.k_major else tile.rows)
        for matrix, (tile, half) in zip(tiling.matrices, filled, strict=True)
    ]
    maps = [var for var, _ in encoded]
    Specialized(code, tiling, pool, maps, first, stride, part, thread).run(group, raised)
    return sequence([*(stmt for _, making in encoded for stmt in making), bounded_kernel(code, resident)])


def bounded_kernel(code: Code, resident: int) -> Stmt:
    """The assembler is told to leave registers for a second block, where the policy counts on one.
    That also fixes how many each thread starts with, which `setmaxnreg` relies on."""

    def bounded(loop: Stmt) -> Stmt:
        if loop.thread_binding is None or loop.thread_binding.thread_tag != "threadIdx.x":
            return loop
        blocks = integer(min(resident, _MOST_PROMISED))
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", blocks, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, loop.thread_binding)

    return rewrite(code.kernel(unrolled_by_nvrtc=True), tirx.For, bounded)


def _without_branches(call: Expr) -> Expr:
    """Few warps run the epilogue, and the tensor cores wait for it."""
    return ptx.sigmoid(call.args[0]) if call_name(call) == "sigmoid" and dtype_of(call) == "float32" else call


def _staged(code: Code, tiling: GroupTiling, pool: Var, side: int) -> Var:
    """With rows of 128 bytes, the permuted layout is the swizzle that `wgmma` undoes."""
    tile, offset = tiling.tiles[side], code.simplify(tiling.start(side, integer(0)))
    shape = tile.stages, tile.width // tiling.slab, tile.rows, tiling.slab
    view = tirx.decl_buffer(shape, tile.dtype, f"{tile.name}_tile", elem_offset=offset, scope=_SCOPE)
    code.add(tirx.DeclBuffer(view, data=pool.data))
    return view

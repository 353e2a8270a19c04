"""The kernels of a tensor-core product: the packers, the product itself, and the merge of a split."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tunery_core.devices import Device
from tunery_core.ir import itemsize, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.cuda import reduction
from tunery_rules.cuda.split import PART, split_stages
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor import epilogue
from tunery_rules.cuda.tensor.feeds import CoarseFeed, Feed, halves_of
from tunery_rules.cuda.tensor.fitting import tiling_of
from tunery_rules.cuda.tensor.hints import TensorHint
from tunery_rules.cuda.tensor.packing import packed_buffer, packer
from tunery_rules.cuda.tensor.pipeline import run_pipeline
from tunery_rules.cuda.tensor.place import bind_place
from tunery_rules.cuda.tensor.tiling import Blocking, Tile, Tiling
from tunery_rules.cuda.tensor.warps import Mma, Wmma
from tunery_rules.cuda.thread_slice import most_lanes
from tunery_rules.passes.permuted_layout import permute_tiles
from tunery_rules.writing.code import Code


def kernels(stage: Stage, device: Device, hint: TensorHint, views: dict[Var, Var]) -> list[Stmt]:
    tiling = tiling_of(stage, device, hint)
    packed = {side: packed_buffer(tiling, tile) for side, tile in enumerate(tiling.tiles) if tile.transform}
    found = [packer(Code(views), tiling, tiling.tiles[side], buffer) for side, buffer in packed.items()]
    return [*found, _product(Code(views), tiling, packed), *merging_kernels(tiling, device, views)]


def packed_parameters(stage: Stage, device: Device, hint: TensorHint) -> list[Var]:
    tiling = tiling_of(stage, device, hint)
    pairs = zip(tiling.product.constants, tiling.tiles, strict=True)
    return [param for param, tile in pairs if tile.transform and param is not None]


def merges_of(tiling: Blocking) -> Iterator[tuple[Stage, reduction.ReductionHint]]:
    """In a split: the stage that adds up the partial results and goes on to the epilogue, with a hint."""
    if (parts := tiling.hint.split_k) > 1:
        _, (merging, _) = split_stages(tiling.product.stage, parts)
        lanes = math.gcd(4, most_lanes(tiling.product.gemm.n[-1:]))
        how = reduction.ReductionHint(thread=128, reduce_thread=1, vectorize=lanes, unroll=min(parts, 8))
        yield merging, how


def merging_kernels(tiling: Blocking, device: Device, views: dict[Var, Var]) -> list[Stmt]:
    return [
        kernel for stage, how in merges_of(tiling) for kernel in reduction.kernels(stage, device, how, views)
    ]


def own_stage(tiling: Blocking, part: Expr) -> Stage:
    """What a block does with its sums: the epilogue, or in a split, only to leave them for the merge."""
    stage = tiling.product.stage
    if tiling.hint.split_k == 1:
        return stage
    (stage, _), _ = split_stages(stage, tiling.hint.split_k)
    operation = stage.first.changed(lambda expr: substitute(expr, {PART: part}))
    return replace(stage, steps=(replace(stage.steps[0], operation=operation),))


def _product(code: Code, tiling: Tiling, packed: dict[int, Var]) -> Stmt:
    place = bind_place(code, tiling)
    stage = own_stage(tiling, place.part)
    staged, units, out_tile = _shared_memory(code, tiling)
    feeds = [
        CoarseFeed(code, place, tile, staged[tile], units[tile])
        if (tile := tiling.tiles[side]).coarse
        else Feed(code, place, side, staged.get(tile), packed.get(side), half)
        for side, half in halves_of(tiling.tiles)
    ]
    groups = [CoarseFeed(code, place, own, staged[own], staged[own]) for own in tiling.group_tiles]
    warp = Mma(code, place, groups) if tiling.hint.family == "mma" else Wmma(code, place)
    run_pipeline(code, place, [*feeds, *groups], warp)
    if isinstance(warp, Mma) and out_tile is None:
        epilogue.from_registers(code, place, stage, warp)
    else:
        assert out_tile is not None
        epilogue.through_shared(code, place, stage, warp, out_tile)
    permuted = [buffer for own, buffer in staged.items() if own.permuted]
    return permute_tiles(code.kernel(unrolled_by_nvrtc=True), permuted)


def _shared_memory(code: Code, tiling: Tiling) -> tuple[dict[Tile, Var], dict[Tile, Var], Var | None]:
    """The staged tiles, the words among them as lanes read them, and the output's tile.

    All are views of one allocation: TVM would shrink separate ones to the addresses that it sees.
    """
    staged, units = dict[Tile, Var](), dict[Tile, Var]()
    if not tiling.shared_bytes:
        return staged, units, None
    scope, own = "shared.dyn" if tiling.hint.shared_scope == "dynamic" else "shared", tiling.dtypes[0]
    # CUDA takes dynamic arrays of one name for one array, in whichever kernel, and then wants one type.
    pool = code.array(f"{own}_pool", tiling.shared_bytes // itemsize(own), own, scope)

    def view(name: str, shape: tuple[int, ...], dtype: str, start: int) -> Var:
        offset = start // itemsize(dtype)
        return code.declare(tirx.decl_buffer(shape, dtype, name, elem_offset=offset, scope=scope), pool)

    start = 0
    for tile in (tile for tile in tiling.tiles + tiling.group_tiles if tile.stages):
        name, pitch = tile.value.name if tile.value is not None else tile.name, tile.width + tile.padding
        staged[tile] = units[tile] = view(f"{name}_tile", (tile.stages, tile.rows, pitch), tile.dtype, start)
        if tile.coarse and tile.value is None and (words := tiling.product.words):
            size = max(1, tiling.depth // 8 * words.bits // 8) if tile.k_major else tile.itemsize
            shape = tile.stages, tile.rows, pitch * tile.itemsize // size
            units[tile] = view(f"{name}_units", shape, f"uint{8 * size}", start)
        start += tile.bytes
    out_tile = view("out_tile", tiling.out_tile, tiling.accumulator, 0) if tiling.out_is_staged else None
    return staged, units, out_tile

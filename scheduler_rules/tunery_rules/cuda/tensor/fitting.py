"""Fits a hint to a product: the tiles that it asks for, or why it can't have them."""

import math
from dataclasses import replace

from tunery_core.devices import Device
from tunery_core.ir import dtype_of, itemsize
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.product import Operand
from tunery_rules.cuda.fields import WORD_BITS
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.hints import MmaHint, ProductHint, TensorHint
from tunery_rules.cuda.tensor.product import GroupValue, TensorProduct, copyable_lanes, tensor_product_of
from tunery_rules.cuda.tensor.quantized import mma_product_of
from tunery_rules.cuda.tensor.tiling import FIRST_ASYNC_ARCH, SQUARE, Coarse, Tile, Tiling
from tunery_rules.cuda.thread_slice import most_lanes
from tunery_rules.hints import InvalidHint
from tunery_rules.passes.fragments import Role, check_multiply, shapes_for
from tunery_rules.passes.permuted_layout import check_tile
from tunery_rules.writing.code import VECTOR_BYTES, WARP

_LEAST_ASYNC_BYTES = 4


def tiling_of(stage: Stage, device: Device, hint: TensorHint) -> Tiling:
    """Raises InvalidHint."""
    arch, intrin = device.card.arch, hint.intrin
    if isinstance(hint, MmaHint):
        product = mma_product_of(stage, hint.raxis_order, hint.unpack_in_registers)
    else:
        product = tensor_product_of(stage, hint.raxis_order)
    inputs = intrin.inputs or product.inputs_for(hint.family, arch)
    accumulator = intrin.accumulator or product.accumulators[0]
    if inputs not in product.inputs:
        raise InvalidHint(f"the operands don't fit {' and '.join(inputs)}, but {list(product.inputs[0])}")
    if accumulator not in product.accumulators:
        raise InvalidHint(f"the function's sum needs {' or '.join(product.accumulators)}, not {accumulator}")
    reordered = hint.split_k * hint.block_reduction_depth > 1 or product.gemm.k != stage.first.reduced
    if accumulator == "float16" and inputs[0].startswith("float8"):
        raise InvalidHint("products of 8-bit floats are summed in float32")
    if accumulator == "float16" and reordered:
        raise InvalidHint("a float16 accumulator needs the script's order of k, and no split of it")
    if any(block % warp for block, warp in zip(hint.block, hint.warp, strict=True)):
        raise InvalidHint(f"warp {list(hint.warp)} doesn't divide block {list(hint.block)}")
    check_gated(stage, hint, hint.warp[1] % (2 * SQUARE) == 0)
    if hint.use_async and arch < FIRST_ASYNC_ARCH:
        raise InvalidHint(f"use_async needs sm_{FIRST_ASYNC_ARCH}; {device.name} is sm_{arch}")
    item_bytes = itemsize(inputs[0])
    depth = SQUARE if hint.family == "wmma" else 32 // item_bytes
    if hint.rstep % (reach := depth * hint.block_reduction_depth):
        raise InvalidHint(f"rstep must be a multiple of {reach}: {depth} for each of block_reduction_depth")
    run = _run(product, hint, inputs[0], depth)
    a, b = (
        _words_tile(product, hint, side, depth)
        if product.unpacks(side)
        else _tile(product, hint, side, inputs[side], depth)
        for side in (0, 1)
    )
    tiles, dtypes = (a, b), (*inputs, accumulator)
    accumulator = accumulator if product.scaled is None else dtype_of(product.scaled)
    _check_pipeline(hint, tiles)
    staged = _is_cached(hint, "out")
    shape = intrin.shape or next(iter(shapes_for(hint.family, inputs[0], arch)), (16, 16, 16))
    lanes = _out_lanes(product, hint, accumulator, staged)
    block = product, hint, tiles, WARP * tiles[0].warps * tiles[1].warps * hint.block_reduction_depth
    groups = run, tuple(_group_tile(product, hint, value) for value in product.group_values)
    tiling = Tiling(*block, shape, dtypes, accumulator, depth, hint.rstep // reach, lanes, staged, *groups)
    check_multiply(*tiling.fragments, arch)
    if shape in ((32, 8, 16), (8, 32, 16), (8, 8, 4)):
        raise InvalidHint(f"a shape of {list(shape)} doesn't fill this rule's squares of {SQUARE}")
    return tiling


def check_gated(stage: Stage, hint: ProductHint, has_halves: bool) -> None:
    if stage.is_gated and (hint.split_k > 1 or not has_halves):
        raise InvalidHint("one kernel needs both whole sums of a gated product's element in one thread")


def widest_lanes(product: TensorProduct, operand: Operand, item_bytes: int) -> int:
    along = product.gemm.k if operand.along_k else operand.axes
    return math.gcd(most_lanes(along[-1:]), VECTOR_BYTES // item_bytes)


def widest_store(product: TensorProduct, hint: ProductHint) -> int:
    kept = [itemsize(buffer) for buffer in product.stage.kept]
    return VECTOR_BYTES // (4 if hint.split_k > 1 else min(kept, default=4))


def async_lanes(product: TensorProduct, operand: Operand, dtype: str) -> int:
    """The most elements that one `cp.async` can move; 0 where it can move none."""
    gemm = product.gemm
    along, across = (gemm.k, operand.axes) if operand.along_k else (operand.axes, gemm.k)
    lanes = copyable_lanes(operand, along, gemm.batch + across) if dtype_of(operand.value) == dtype else 0
    return lanes if lanes * itemsize(dtype) >= _LEAST_ASYNC_BYTES else 0


def common_lanes(product: TensorProduct, tile_operands: tuple[Operand, ...], dtype: str) -> int:
    """`async_lanes`, for all that share a tile."""
    return min(async_lanes(product, operand, dtype) for operand in tile_operands)


def _is_cached(hint: TensorHint, name: str) -> bool:
    return not isinstance(hint, MmaHint) or name in hint.cached_tensors


def _tile(product: TensorProduct, hint: TensorHint, side: int, dtype: str, depth: int) -> Tile:
    name: Role = "b" if side else "a"
    operand, length, item_bytes = product.gemm.operands[side], hint.block[side], itemsize(dtype)
    label = f"{name}'s tile (of {operand.dominant.buffer})"
    transform = _transform(product, hint, side)
    cached, full = _is_cached(hint, name), VECTOR_BYTES // item_bytes
    # ldmatrix transposes 16-bit elements only.
    must_be_k_major = hint.family == "mma" and (item_bytes == 1 or transform == 2 or not cached)
    transposed = hint.intrin.trans_b if side else hint.intrin.trans_a
    k_major = must_be_k_major or operand.along_k if transposed is None else transposed == bool(side)
    if must_be_k_major and not k_major:
        raise InvalidHint(f"{label} must run along k: only a plain 16-bit tile is transposed as it is read")
    rows, width = (length, hint.rstep) if k_major else (hint.rstep, length)
    padding = getattr(hint.strides, name)
    if padding * item_bytes % VECTOR_BYTES:
        raise InvalidHint(f"{label} must be padded by a multiple of {full} elements, to stay aligned")
    by_rows = cached and transform != 2
    if padding and not by_rows:
        raise InvalidHint(f"{label} is not staged row by row, so it can't be padded")
    permuted = by_rows and isinstance(hint, MmaHint) and hint.permuted_layout
    if permuted:
        check_tile(label, rows, width * item_bytes, padding * item_bytes)
    if transform == 2:
        rows, width = length // SQUARE * hint.rstep // depth, WARP * full
    tile = Tile(
        name, operand, dtype, item_bytes, length, length // hint.warp[side], hint.warp[side] // SQUARE,
        k_major, transform, rows, width, padding, permuted, lanes=0, is_async=False, stages=0,
        second=product.second_b if side else None,
    )  # fmt: skip
    return _staged(product, hint, tile, label) if cached else _unstaged(product, hint, tile, label)


def _run(product: TensorProduct, hint: TensorHint, dtype: str, depth: int) -> int:
    grouped, share = product.grouped, hint.rstep // hint.block_reduction_depth
    if grouped is None:
        # An instruction keeps only some 14 bits of its sums of 8-bit floats.
        return int(dtype.startswith("float8"))
    if not grouped.quantized.groups:
        return 0 if product.scaled is None else share // depth
    if (width := grouped.width) % hint.rstep and hint.rstep % width:
        raise InvalidHint(f"rstep must divide a group's {width}, or be a multiple of it")
    if product.scaled is None:
        return 0
    # The script's own sums may cancel, so their parts would not round as they do.
    if grouped.quantized.inner and share % width:
        raise InvalidHint(f"rstep must be a multiple of a group's {width} for each of block_reduction_depth")
    return math.gcd(width, share) // depth


def _words_tile(product: TensorProduct, hint: TensorHint, side: int, depth: int) -> Tile:
    """Of a weight that is unpacked in registers."""
    grouped, words, transform = product.grouped, product.words, _transform(product, hint, side)
    assert grouped is not None
    name: Role = "b" if side else "a"
    own, bits = product.gemm.operands[side], grouped.codes.bits
    label = f"{name}'s tile (of {own.dominant.buffer}) is of words"
    if transform == 1 or not _is_cached(hint, name):
        raise InvalidHint(f"{label}, so it must be among cached_tensors, and packed in fragment order or not")
    if getattr(hint.strides, name) or getattr(hint.vectorize, name):
        raise InvalidHint(f"{label}, so its padding and its copies follow from the other fields")
    if transform:
        # The bits that a lane has of one square.
        share = SQUARE * depth // WARP * bits
        steps = max(1, WORD_BITS // share)
        if hint.rstep % (steps * depth):
            raise InvalidHint(f"{label} that hold {steps * depth} of k, so rstep must be a multiple of that")
        fields = (grouped.codes.code.astype("int32") - grouped.codes.low).astype("uint32")
        tile = _coarse_tile(product, hint, side, replace(own, value=fields), Coarse((), 1, 1), False)
        rows, width = tile.length // SQUARE * hint.rstep // depth // steps, WARP * steps * share // WORD_BITS
        tile = replace(tile, k_major=True, transform=2, rows=rows, width=width, steps_in_row=steps)
        stages = hint.pipeline_stage if hint.use_async else min(2, hint.pipeline_stage)
        return replace(tile, coarse=None, lanes=4, is_async=hint.use_async, stages=stages)
    operand = words and grouped.operand(words.load, own.axes, (words.axis,))
    if not (words and operand) or (not operand.along_k and words.fields < depth // 8):
        raise InvalidHint(f"{label}, which must be packed unless neighbours along k fill them in order")
    if hint.rstep % words.fields:
        raise InvalidHint(f"{label} that hold {words.fields} of k, so rstep must be a multiple of that")
    coarse = Coarse((words.axis,), words.fields, hint.rstep // words.fields)
    return _coarse_tile(product, hint, side, operand, coarse, padded=True)


def _group_tile(product: TensorProduct, hint: TensorHint, value: GroupValue) -> Tile:
    assert product.grouped is not None
    operand, period = value.operand, product.grouped.width
    held, least = (
        max(1, hint.rstep // period) if value.k else 1,
        _LEAST_ASYNC_BYTES // itemsize(operand.value),
    )
    # Too few for `cp.async` come with their neighbours, and again with those in a later round.
    if hint.use_async and value.k and operand.along_k and _coarse_lanes(product, operand, value.k) >= least:
        held = math.lcm(held, least)
    tile = _coarse_tile(product, hint, value.side, operand, Coarse(value.k, period, held), padded=False)
    return replace(tile, value=value.name)


def _coarse_lanes(product: TensorProduct, operand: Operand, k: Axes) -> int:
    along, across = (k, operand.axes) if operand.along_k else (operand.axes, k)
    return copyable_lanes(operand, along, product.gemm.batch + across)


def _coarse_tile(
    product: TensorProduct, hint: TensorHint, side: int, operand: Operand, coarse: Coarse, padded: bool
) -> Tile:
    length, dtype = hint.block[side], dtype_of(operand.value)
    rows, width = (length, coarse.held) if operand.along_k else (coarse.held, length)
    item_bytes, copyable = itemsize(dtype), _coarse_lanes(product, operand, coarse.k)
    lanes = math.gcd(width, copyable or 1)
    is_async = hint.use_async and copyable > 0 and lanes * item_bytes >= _LEAST_ASYNC_BYTES
    # A warp reads a chunk of each of 8 rows along k, or else 8 neighbours of each of 4.
    chunk = VECTOR_BYTES if operand.along_k else 2 * VECTOR_BYTES
    padding = chunk // item_bytes if padded and width * item_bytes % (2 * chunk) == 0 else 0
    return Tile(
        "b" if side else "a", operand, dtype, item_bytes, length, length // hint.warp[side],
        hint.warp[side] // SQUARE, operand.along_k, 0, rows, width, padding, False, lanes, is_async,
        stages=hint.pipeline_stage if is_async else min(2, hint.pipeline_stage), coarse=coarse,
    )  # fmt: skip


def _staged(product: TensorProduct, hint: TensorHint, tile: Tile, label: str) -> Tile:
    if tile.transform:
        widest = copyable = VECTOR_BYTES // tile.itemsize
    else:
        widest = widest_lanes(product, tile.operand, tile.itemsize)
        copied = hint.use_async and not tile.turned
        copyable = common_lanes(product, tile.operands, tile.dtype) if copied else 0
    lanes = getattr(hint.vectorize, tile.name) or (hint.use_async and copyable) or widest
    if lanes > widest:
        raise InvalidHint(f"{label} can be copied {widest} elements at a time, not {lanes}")
    is_async = hint.use_async and lanes <= copyable and lanes * tile.itemsize >= _LEAST_ASYNC_BYTES
    stages = hint.pipeline_stage if is_async else min(2, hint.pipeline_stage)
    return replace(tile, lanes=lanes, is_async=is_async, stages=stages)


def _unstaged(product: TensorProduct, hint: TensorHint, tile: Tile, label: str) -> Tile:
    lanes = (VECTOR_BYTES if tile.transform else 4) // tile.itemsize
    if tile.second:
        raise InvalidHint(f"{label} is of two operands, so it must be among cached_tensors")
    if tile.transform == 1:
        raise InvalidHint(f"{label} is packed tile by tile, so it must be among cached_tensors")
    if not tile.transform and most_lanes(product.gemm.k) % lanes:
        raise InvalidHint(f"{label} must be among cached_tensors: k is no multiple of {lanes} at every shape")
    if getattr(hint.vectorize, tile.name) not in (None, lanes):
        raise InvalidHint(f"{label} is not staged, so it is read {lanes} elements at a time")
    return replace(tile, lanes=lanes)


def _transform(product: TensorProduct, hint: TensorHint, side: int) -> int:
    field = "weight_transform" if side == product.weight else "input_transform"
    transform: int = getattr(hint, field)
    if transform and product.constants[side] is None:
        raise InvalidHint(
            f"{field} needs an operand of fixed size, made from one of the function's layout_free_buffers "
            f"that nothing else reads; {product.gemm.operands[side].dominant.buffer} is not such a one"
        )
    if transform == 2 and hint.family == "wmma":
        raise InvalidHint(f"{field} 2 needs the order of a fragment's elements, which WMMA doesn't tell")
    return transform


def _check_pipeline(hint: TensorHint, tiles: tuple[Tile, Tile]) -> None:
    if hint.use_async and not any(tile.is_async for tile in tiles):
        raise InvalidHint("use_async needs an operand that is staged as it lies, in aligned 4 B or more")
    if hint.pipeline_stage > 2 and not hint.use_async:
        raise InvalidHint("a pipeline of more than 2 stages needs use_async")
    if isinstance(hint, MmaHint) and hint.permuted_layout and not any(tile.permuted for tile in tiles):
        raise InvalidHint("permuted_layout needs an operand that is staged row by row")


def _out_lanes(product: TensorProduct, hint: TensorHint, accumulator: str, staged: bool) -> int:
    if not staged and hint.block_reduction_depth > 1:
        raise InvalidHint("block_reduction_depth needs out among cached_tensors, to add the groups' sums")
    if staged and hint.strides.out * itemsize(accumulator) % VECTOR_BYTES:
        raise InvalidHint(f"the output's tile must be padded by a multiple of {VECTOR_BYTES} B")
    # A thread holds two neighbours of the output.
    possible = math.gcd(most_lanes(product.gemm.n[-1:]), SQUARE if staged else 2)
    usual = min(possible, widest_store(product, hint))
    if product.second_b:
        # One read of each sum from the output's tile, so that neighbouring threads share no bank.
        usual = min(usual, VECTOR_BYTES // itemsize(accumulator))
    if (lanes := hint.vectorize.out or usual) > possible:
        raise InvalidHint(f"the output can be written {possible} elements at a time, not {lanes}")
    return lanes

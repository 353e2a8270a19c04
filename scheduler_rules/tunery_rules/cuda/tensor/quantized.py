"""What `mma.sync` makes of a quantised product: which values it stages, and how often its sums are scaled."""

import functools
from dataclasses import replace

from tvm import ir, tirx

from tunery_core.ir import dtype_of, find, itemsize, loads, replaced, scalars, sources
from tunery_core.nodes import Expr, Var
from tunery_rules.cuda.fields import words_of
from tunery_rules.cuda.grouped import FIELD, Grouped
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.tensor.product import GroupValue, TensorProduct, guarded_load, tensor_product_of
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.writing.code import VECTOR_BYTES


@functools.lru_cache(16)
def mma_product_of(stage: Stage, order: tuple[int, ...] | None, unpacks: bool) -> TensorProduct:
    """As `tensor_product_of`. If it `unpacks`, the weight reaches the registers as fields of words."""
    grouped = None if stage.is_gated else stage.steps[0].grouped
    if unpacks and (grouped is None or not grouped.inputs):
        raise InvalidHint("unpack_in_registers needs one product whose weights are integers of up to 8 bits")
    if not unpacks:
        try:
            return tensor_product_of(stage, order)
        except NotApplicable:
            if grouped is None or not grouped.inputs:
                raise
    assert grouped is not None
    if order is not None:
        raise InvalidHint("a product that goes group by group takes no raxis_order")
    try:
        return _by_groups(stage, grouped, unpacks)
    except NotApplicable as reason:
        raise InvalidHint(str(reason)) if unpacks else reason from None


def _by_groups(stage: Stage, grouped: Grouped, unpacks: bool) -> TensorProduct:
    gemm, quantized, name = grouped.gemm, grouped.quantized, f"block {stage.first.name}"
    if any(step.columns for step in stage.steps[1:]):
        raise NotApplicable(f"{name} is followed by more work along its rows")
    # For one row they pay only because they take a pair of unpacked weights as it is.
    if not (gemm.is_matrix or (unpacks and not grouped.is_integer)):
        raise NotApplicable(f"{name} doesn't combine two matrices that each lack an axis, as in a GEMV")
    is_plain = grouped.is_integer and guarded_load(gemm.operands[grouped.side].value)
    if unpacks and is_plain and (quantized.inner or not grouped.is_scaled):
        raise NotApplicable(f"{name} multiplies bytes as they are, so there is nothing to unpack")
    depth = 2 * VECTOR_BYTES // itemsize(grouped.inputs[0][0])
    if quantized.groups and grouped.width % depth:
        raise NotApplicable(f"{name} has groups of {grouped.width}, and one instruction sums {depth}")
    scaled, scales = _with_group_values(grouped, quantized.scaled, quantized.dot, "scaled")
    weight, zeros = _with_group_values(grouped, grouped.weight, FIELD, "weight") if unpacks else (None, [])
    constants: list[Var | None] = [None, None]
    constants[grouped.side] = _constant(stage, grouped) if unpacks else None
    return TensorProduct(
        replace(stage, rows=gemm.batch + gemm.m + gemm.n),
        gemm,
        grouped.inputs,
        (dtype_of(quantized.dot),),
        (constants[0], constants[1]),
        grouped=grouped,
        scaled=scaled if grouped.is_scaled else None,
        weight_formula=weight,
        words=words_of(grouped.codes, gemm.k) if unpacks else None,
        group_values=(*scales, *zeros),
    )


def _with_group_values(grouped: Grouped, formula: Expr, own: Var, role: str) -> tuple[Expr, list[GroupValue]]:
    """With a name for each part that is of one operand's row and group, and not of `own`.

    Those are its loads, which can be copied as they lie, or else parts that are as large as can be.
    """
    gemm, groups = grouped.gemm, grouped.quantized.groups
    rows, columns, others = ({axis.var for axis in x} for x in (gemm.m, gemm.n, gemm.batch + groups))

    def is_part(node: Expr, found: list[GroupValue]) -> bool:
        used = set(scalars(node))
        if isinstance(node, tirx.Cast) or not loads(node) or used & {own, *(value.name for value in found)}:
            return False
        return dtype_of(node) != "bool" and itemsize(node) <= 4 and not (used & rows and used & columns)

    for kind in (ir.TensorLoad, ir.Expr):
        named, found = formula, list[GroupValue]()
        # Parents come last.
        while parts := [node for node in find(named, kind) if is_part(node, found)]:
            used = set(scalars(part := parts[-1]))
            side, k = int(not used & rows), groups if used & {axis.var for axis in groups} else ()
            name = tirx.Var(f"{role}{len(found)}", part.ty)
            found.append(GroupValue(name, side, grouped.operand(part, gemm.operands[side].axes, k), k))
            named = replaced(named, part, name)
        if not set(scalars(named)) & (rows | columns | others):
            return named, found
    raise NotApplicable("a group's scales must each belong to one operand, and be read from memory")


def _constant(stage: Stage, grouped: Grouped) -> Var | None:
    """The parameter that has the codes, if nothing else reads it and its size is fixed."""
    code, gemm = grouped.codes.code, grouped.gemm
    others = [gemm.operands[1 - grouped.side].value, grouped.weight, grouped.quantized.scaled]
    others += [*gemm.reducer.scales, *(gemm.reducer.starts or ())]
    others += [formula for step in stage.steps[1:] for formula in step.operation.formulas]
    fixed = {axis.var for axis in stage.rows + gemm.k if not axis.symbolic}
    buffer, *more = sources(code)
    alone = not more and buffer not in sources(others) and set(scalars(code)) <= fixed
    return buffer if alone and buffer in stage.constants else None

"""A card fuses a multiply with an add where the emulator does: in accumulations, and nowhere else."""

import re

import ml_dtypes
import numpy as np
import pytest
from tvm import IRModule, relax, tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tests.support.emulated import compiled, lowered, run_emulated, run_lowered, top_hint
from tests.support.models import relax_module
from tests.support.samples import ROOT, buffer, function
from tests.support.sass import opcodes, sass
from tunery_backends.cuda import models
from tunery_backends.cuda.compiler import compile_lowered
from tunery_core.cuda.lowering import lower, source_only
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.gpus import catalogue_device
from tunery_core.ir import numpy_dtype
from tunery_core.script.parse import parse
from tunery_core.wire import Result

T4, A100, H100 = (catalogue_device(name, emulated=True) for name in ("t4", "a100", "h100"))
FLOATS = ["float16", "bfloat16", "float32", "float64"]
LANES = {"float16": 8, "bfloat16": 8, "float32": 4, "float64": 2}


def fused(binary):
    """The multiply-adds of three variables. With a constant, one may stand for a product, a sum or a move."""
    found = re.findall(r"\b(?:[FD]FMA|HFMA2)\S* \w+, (.*?) ;", sass(binary))
    return sum(
        all(re.match(r"-?\|?U?R\d|-?c\[", part) for part in operands.split(", ")) for operands in found
    )


def cancelling(dtype, shape):
    """`x * x - rounded` is 0 if the product is rounded first, and else `lost`."""
    step = float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)
    step *= 8 if dtype == "float16" else 1
    x, rounded = (np.full(shape, value, numpy_dtype(dtype)) for value in (1 + step, 1 + 2 * step))
    return x, rounded, step * step


def by_threads(dtype, lanes, statement):
    """Each thread does `statement` for each `k`, to `lanes` elements at once. `k` has two values."""
    body = f"""
for t in T.thread_binding(32, thread="threadIdx.x"):
    for k in range(2):
        for lane in T.{"vectorized" if lanes > 1 else "serial"}({lanes}):
            {statement.replace("at", f"t * {lanes} + lane")}"""
    shape = (2, 32 * lanes)
    return parse(function(", ".join(buffer(name, shape, dtype) for name in "xyz"), body))


def outcome(dtype, lanes, statement, device=H100):
    """The emulator's `z[0]`, in units of what rounding loses, and the card's fused instructions."""
    kernel = lower(by_threads(dtype, lanes, statement), device.target, {})
    x, rounded, lost = cancelling(dtype, (2, 32 * lanes))
    y, z = x.copy(), -rounded
    y[1] = 0
    run_lowered(kernel, device, [x, y, z])
    return set(z[0].astype("float64") / lost), fused(compile_lowered(kernel, device.target).binary)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_only_an_accumulation_is_fused_on_the_card_and_in_the_emulator(dtype, vector):
    lanes = LANES[dtype] if vector else 1
    assert outcome(dtype, lanes, "z[k, at] = z[k, at] + x[k, at] * y[k, at]") == ({0}, 0)
    values, instructions = outcome(dtype, lanes, "z[0, at] = z[0, at] + x[k, at] * y[k, at]")
    # One instruction may take two 16-bit lanes.
    assert values == {1} and instructions >= (lanes if "16" in dtype else 2 * lanes)


def test_bfloat16_is_never_fused_where_the_card_has_no_instruction_for_it():
    assert outcome("bfloat16", 1, "z[0, at] = z[0, at] + x[k, at] * y[k, at]", T4) == ({0}, 0)


def test_a_vectorised_accumulation_keeps_its_wide_loads():
    func = by_threads("float32", 4, "z[0, at] = z[0, at] + x[k, at] * y[k, at]")
    code = sass(compile_lowered(lower(func, A100.target, {}), A100.target).binary)
    assert set(re.findall(r"LDG\.E(\.128)?", code)) == {".128"}


def sums(*updates):
    """A row's reductions `s0`, `s1` and so on, in one block."""
    names = [f"s{n}" for n in range(len(updates))]
    lines = [
        "for i_, k_ in T.grid(64, 256):",
        ' with T.sblock("s"):',
        '  i, k = T.axis.remap("SR", [i_, k_])',
    ]
    lines += ["  with T.init():", *(f"   {name}[i] = T.float32(0)" for name in names)]
    lines += [
        f"  v{name}: T.let = {u.replace('s', f'{name}[i]')}" for name, u in zip(names, updates, strict=True)
    ]
    lines += [f"  {name}[i] = v{name}" for name in names]
    parameters = [buffer("x", (64, 256)), buffer("y", (64, 256)), *(buffer(name, (64,)) for name in names)]
    return function(", ".join(parameters), re.sub(r"\b([xy])\b", r"\1[i, k]", "\n".join(lines)))


@pytest.mark.parametrize(
    "hint",
    [{"rule": "cuda_general"}, {"rule": "cuda_reduction", "reduce_thread": 32, "vectorize": 4, "unroll": 2}],
    ids=lambda hint: hint["rule"],
)
@pytest.mark.parametrize(
    ("updates", "oracle"),
    [
        (["x * y + s"], lambda x, y: [x * y]),
        (["s - x * y"], lambda x, y: [-x * y]),
        (["s + x * y", "s + x * x"], lambda x, y: [x * y, x * x]),
    ],
)
def test_a_sum_of_products_has_no_plain_multiply_however_it_is_spelled(hint, updates, oracle):
    counts = opcodes(compiled(sums(*updates), A100, hint).binary)
    assert counts["FFMA"] and not counts["FMUL"]
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 64, 256)).astype("float32")
    totals = np.ones((len(updates), 64), "float32")
    run_emulated(sums(*updates), A100, hint, [x, y, *totals])
    np.testing.assert_array_equal(totals, np.sum(oracle(x, y), axis=-1))


@pytest.mark.parametrize("name", ["matmul_f32", "gemv_nt", "gemv_nn", "gemv_int4"])
def test_the_first_pick_for_a_product_multiplies_only_by_ffma_and_spills_nothing(name):
    script = (ROOT / f"benchmarks/workloads/{name}.py").read_text()
    # Tensor cores take a quantised row too.
    hint = top_hint(script, A100, "cuda_reduction" if name == "gemv_int4" else None)
    binary = compiled(script, A100, hint).binary
    counts = opcodes(binary)
    assert counts["FFMA"] >= 16 and not counts["FMUL"]
    assert not any(used.spill_bytes for used in binary.resources.values())


def test_a_sum_that_tvm_splits_among_threads_is_fused_in_each():
    sch = Schedule(parse(sums("s + x * y").replace("vs0: T.let", "s0[i]").replace("s0[i] = vs0", "")))
    row, column = sch.get_loops(sch.get_sblock("s"))
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(column, [None, 32])[1], "threadIdx.x")
    kernel = lower(sch.mod["main"], A100.target, {})
    counts = opcodes(compile_lowered(kernel, A100.target).binary)
    assert (counts["FFMA"], counts["FMUL"]) == (8, 0)
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 64, 256)).astype("float32")
    run_lowered(kernel, A100, [x, y, total := np.ones(64, "float32")])
    np.testing.assert_array_equal(total, np.sum(x * y, axis=-1))


def test_a_function_for_tvms_own_build_has_the_same_fused_instructions_as_the_kernel_that_was_checked():
    func = by_threads("float32", 4, "z[0, at] = z[0, at] + x[k, at] * (y[k, at] * x[k, at] - y[1, at])")
    with source_only():
        stock = models.for_model(func, Result.model_construct(target=A100.target, pass_config={})).with_attr(
            "global_symbol", "main"
        )
        built = tirx.build(IRModule({"main": stock}), Target(A100.target, host="llvm"))
    sources = built.imports[0].inspect_source(), lower(func, A100.target, {}).source
    assert [fused(compile_source(source, "sm_80")) for source in sources] == [8, 8]


def test_a_saved_models_untuned_kernels_keep_their_ffma_and_its_constants_their_digits(tmp_path):
    def body(x, w, tiny):
        return relax.Tuple([relax.op.matmul(x, w), relax.op.multiply(tiny, relax.const(1e-30, "float64"))])

    mod = relax_module(body, x=[64, 256], w=[256, 64], tiny=relax.TensorType([32], "float64"))
    source = models.export(mod.with_attr("target", Target(A100.target)), tmp_path / "model.so")
    counts = opcodes(compile_source(source, "sm_80"))
    assert counts["FFMA"] >= 16 and not counts["FMUL"]
    assert str(np.float64(1e-30).view("int64")) in source


def test_a_peer_is_left_to_its_own_compiler():
    func = by_threads("float32", 1, "z[0, at] = z[0, at] + x[k, at] * y[k, at]")
    assert "fmaf(" in lower(func, A100.target, {}).source
    assert "fmaf(" not in lower(func, A100.target, {}, explicit_fma=False).source


def scaled_rows(last):
    """A softmax of `x * scale` as far as its sum, with `last` in the place of the exponential."""
    loops = "for i_, k_ in T.grid(2, 4096):"
    body = f"""
m = T.sblock_alloc_buffer((2,), "float32")
{loops}
    with T.sblock("m"):
        i, k = T.axis.remap("SR", [i_, k_])
        with T.init():
            m[i] = T.min_value("float32")
        m[i] = T.max(m[i], x[i, k] * scale[0])
{loops}
    with T.sblock("t"):
        i, k = T.axis.remap("SR", [i_, k_])
        with T.init():
            t[i] = T.float32(0)
        t[i] = t[i] + {last}(x[i, k] * scale[0] - m[i])"""
    return function(f"{buffer('x', (2, 4096))}, {buffer('scale', (1,))}, {buffer('t', (2,))}", body)


def test_a_scaled_softmax_subtracts_its_maximum_from_a_rounded_product():
    hint = {"rule": "cuda_reduction", "reduce_thread": 64, "vectorize": 4, "unroll": 2, "split_k": 4}
    # The exponential has multiply-adds of its own.
    assert not opcodes(compiled(scaled_rows("T.abs"), H100, hint).binary)["FFMA"]
    x, total = np.random.default_rng(0).standard_normal((2, 4096), "float32"), np.zeros(2, "float32")
    run_lowered(lowered(scaled_rows("T.exp"), H100, hint), H100, [x, np.float32([-1.7e14]), total])
    assert total.tolist() == [1, 1]

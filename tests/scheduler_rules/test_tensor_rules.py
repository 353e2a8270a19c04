import functools
import importlib.metadata
import json
import re
import subprocess

import numpy as np
import pytest
from tvm import te, tirx, topi

from tests.scheduler_rules.tensor_products import product, script_of
from tests.support.emulated import analysis_of, compiled, lowered, run_emulated, run_lowered, top_hint
from tests.support.oracles import ORACLES
from tests.support.samples import ROOT, arguments_for, assert_close, sample, widened
from tunery_core.gpus import catalogue_device
from tunery_rules import planning
from tunery_rules.cuda.stages import only_stage
from tunery_rules.cuda.tensor.fitting import tiling_of
from tunery_rules.cuda.tensor.hints import MmaHint, WmmaHint
from tunery_rules.cuda.tensor.policy import conflicts_of, registers_of
from tunery_rules.hints import InvalidHint

T4, A100, H100 = map(catalogue_device, ("t4", "a100", "h100"))
RULES = ("cuda_mma", "cuda_wmma")
MATMULS = ["nt", "nn", "bias_silu", "dynamic", "ragged", "skinny"]
PRODUCTS = [f"matmul_f16_{name}" for name in MATMULS]
PRODUCTS += ["matmul_bf16", "matmul_int4", "matmul_int8", "batch_matmul_f16", "conv2d_f16"]


def bench(name):
    return (ROOT / f"benchmarks/workloads/{name}.py").read_text()


def sass(module, folder):
    (folder / "kernel.cubin").write_bytes(module.binary.cubin)
    tool = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    return subprocess.check_output([tool, "--print-code", folder / "kernel.cubin"], text=True)


def checked(script, oracle, device, hint, **shape):
    """The emulator's report, and the source."""
    analysis, kernel = analysis_of(script, **shape), lowered(script, device, hint, **shape)
    arguments = arguments_for(analysis.func, analysis.sizes)
    expected = oracle(*widened(arguments))
    report = run_lowered(kernel, device, arguments)
    assert_close(arguments[-1], expected)
    return report, kernel.source


@pytest.mark.parametrize("device", [A100, H100], ids=lambda device: device.name)
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.every(11, rest=3)
def test_the_top_pick_of_a_large_product_uses_tensor_cores_and_spills_nothing(name, device, tmp_path):
    """Where that is a `wgmma` kernel, so does the first that a search falls back on."""
    script, shape = bench(name), {"m": 256} if "dynamic" in name else {}
    hints = [candidate.hint for candidate in planning.plan(analysis_of(script, **shape), device).candidates]
    kind = "I" if name == "matmul_int8" else "H"
    picks = {f"{kind}MMA": next(h for h in hints if h["rule"] != "cuda_wgmma")}
    picks |= {f"{kind}GMMA": hints[0]} if hints[0]["rule"] == "cuda_wgmma" else {}
    for instruction, hint in picks.items():
        module = compiled(script, device, hint, **shape)
        assert re.search(rf"\b{instruction}\.", sass(module, tmp_path)) and not module.binary.slowdowns
        assert {(used.spill_bytes, used.local_bytes) for used in module.binary.resources.values()} == {(0, 0)}


@pytest.mark.parametrize("device", [T4, H100], ids=lambda device: device.name)
@pytest.mark.parametrize("name", [*PRODUCTS, "matmul_int8_ragged"])
@pytest.mark.every(9, rest=3)
def test_both_rules_match_numpy_on_the_samples(name, device):
    script, shape = sample(name), {"m": 37} if "dynamic" in name else {}
    plan = planning.plan(analysis_of(script, **shape), device)
    for rule in RULES:
        if device is T4 and name == "matmul_bf16":
            assert plan.not_applicable[rule] == "the tensor cores of t4 (sm_75) have no bfloat16"
        else:
            hint = next(candidate.hint for candidate in plan.candidates if candidate.hint["rule"] == rule)
            checked(script, ORACLES[name], device, hint, **shape)


@pytest.mark.parametrize("name", ["matmul_f16_nt", "matmul_int8"])
@pytest.mark.every(2)
def test_a_t4_gets_only_what_it_has(name, tmp_path):
    hints = [
        c.hint for c in planning.plan(analysis_of(bench(name)), T4).candidates if c.hint["rule"] in RULES
    ]
    assert not any(hint["use_async"] for hint in hints)
    assert {tuple(hint["intrin"]["shape"]) for hint in hints} <= {(16, 16, 16), (16, 8, 8), (8, 8, 16)}
    module = compiled(bench(name), T4, hints[0])
    assert re.search(r"HMMA\.1688|IMMA\.8816", sass(module, tmp_path))
    for change, reason in [
        ({"use_async": True}, "use_async needs sm_80; t4 is sm_75"),
        ({"intrin": {"shape": [16, 8, 16]}}, "a_fragments, b_fragments and sums are m16n8k16"),
        (
            {"block": [256, 256], "warp": [64, 64], "rstep": 128},
            r"needs \d+ B of shared memory; t4 has 65536 B",
        ),
    ]:
        with pytest.raises(InvalidHint, match=reason):
            planning.schedule(analysis_of(bench(name)), T4, hints[0] | {"rule": "cuda_mma"} | change)


@pytest.mark.thorough
def test_the_top_pick_is_swizzled_and_pipelined_and_free_of_conflicts(tmp_path):
    hint = top_hint(bench("matmul_f16_nt"), A100)
    assert hint["permuted_layout"] and hint["use_async"] and hint["pipeline_stage"] >= 3
    code = sass(compiled(bench("matmul_f16_nt"), A100, hint), tmp_path)
    assert set(re.findall(r"STG\S*", code)) == {"STG.E.128"}
    assert {copy.rpartition(".")[2] for copy in re.findall(r"LDGSTS\S*", code)} == {"128"}

    def conflicts(hint):
        report, _ = checked(sample("matmul_f16_nt"), ORACLES["matmul_f16_nt"], A100, hint)
        assert report.stores[2].widths == {16}
        tiling = tiling_of(
            only_stage(analysis_of(sample("matmul_f16_nt"))), A100, planning.parse_hint(hint)[1]
        )
        assert max(map(conflicts_of, tiling.tiles)) == report.worst_by_instruction["ldmatrix"]
        return report.worst_by_instruction["ldmatrix"], report.worst_by_instruction["cp.async"]

    plain = hint | {"permuted_layout": False}
    assert conflicts(hint) == conflicts(plain | {"strides": {"a": 8, "b": 8}}) == (1, 1)
    assert conflicts(plain) == (8, 1)


def test_eight_bit_tiles_are_free_of_conflicts_too():
    report, _ = checked(
        sample("matmul_int8"), ORACLES["matmul_int8"], A100, top_hint(bench("matmul_int8"), A100)
    )
    assert report.worst_by_instruction["ldmatrix"] == report.worst_by_instruction["cp.async"] == 1


@functools.cache
def subject():
    """A convolution has every axis that a field can move. Both operands are constant, and it sums in fp16."""
    x, w = te.placeholder((1, 12, 12, 16), "float16"), te.placeholder((3, 3, 16, 96), "float16")
    return script_of([x, w], topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "float16"), [0, 1])


@functools.cache
def outcome(text):
    rng, func = np.random.default_rng(0), analysis_of(subject()).func
    arguments = [rng.integers(-3, 4, a.shape).astype(a.dtype) for a in arguments_for(func)]
    expected = ORACLES["conv2d_f16"](*widened(arguments))
    kernel = lowered(subject(), A100, json.loads(text))
    run_lowered(kernel, A100, arguments)
    np.testing.assert_array_equal(arguments[-1], expected)
    return kernel.source


BASE = {"block": [64, 32], "warp": [32, 16], "rstep": 32, "pipeline_stage": 2, "use_async": True}
CHANGES = {
    "block": [[32, 96]],
    "warp": [[16, 32]],
    "rstep": [48],
    "raxis_order": [[1, 0, 2]],
    "intrin": [{"accumulator": "float16"}, {"trans_a": True}, {"trans_b": True}],
    "vectorize": [{"a": 4}, {"b": 1}, {"out": 2}],
    "strides": [{"a": 8}, {"b": 24}, {"out": 0}],
    "shared_scope": ["static"],
    "pipeline_stage": [1, 4],
    "use_async": [False],
    "rasterization": [{"order": "row", "panel": 2}, {"order": "column", "panel": 2}],
    "block_reduction_depth": [2],
    "split_k": [4],
    "input_transform": [1],
    "weight_transform": [1],
}
MMA_CHANGES = CHANGES | {
    "intrin": [*CHANGES["intrin"], {"shape": [16, 8, 8]}],
    "input_transform": [1, 2],
    "weight_transform": [1, 2],
    "permuted_layout": [True],
    "cached_tensors": [["a", "b"], ["a", "out"], ["b", "out"]],
}


def test_every_field_has_a_change():
    """But the one that needs quantised weights, which has tests of its own."""
    assert set(CHANGES) == set(WmmaHint.model_fields)
    assert {*MMA_CHANGES, "unpack_in_registers"} == set(MmaHint.model_fields)


@pytest.mark.parametrize(
    ("rule", "field"),
    [("cuda_wmma", field) for field in CHANGES] + [("cuda_mma", field) for field in MMA_CHANGES],
)
@pytest.mark.every(3, rest=2)
def test_a_field_changes_the_code_and_keeps_the_result(rule, field):
    base, values = {"rule": rule, **BASE}, (MMA_CHANGES if rule == "cuda_mma" else CHANGES)[field]
    hints = [base, *(base | {field: value} for value in values)]
    assert len({outcome(json.dumps(hint)) for hint in hints}) == len(hints)


def test_the_input_dtypes_are_a_choice_where_several_hold_the_operands():
    script, oracle = product(32, 32, 64, ("int8", "int8", "float32", "float32"))
    for dtype in ("float16", "bfloat16"):
        _, source = checked(script, oracle, A100, {"rule": "cuda_mma", "intrin": {"inputs": [dtype] * 2}})
        assert ("f32.bf16.bf16.f32" in source) == (dtype == "bfloat16")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"warp": [48, 16]}, r"warp \[48, 16\] doesn't divide block \[64, 32\]"),
        ({"permuted_layout": True, "rstep": 48}, r"a's tile \(of \w+\) can't be permuted: its rows are 96 B"),
        ({"permuted_layout": True, "strides": {"b": 8}}, "b's tile .* both permuted and padded"),
        ({"strides": {"a": 4}}, "padded by a multiple of 8 elements"),
        ({"intrin": {"accumulator": "float16"}}, "the function's sum needs float32, not float16"),
        ({"intrin": {"inputs": ["bfloat16", "bfloat16"]}}, "the operands don't fit bfloat16"),
        ({"use_async": False, "pipeline_stage": 3}, "more than 2 stages needs use_async"),
        ({"block_reduction_depth": 4}, "rstep must be a multiple of 64"),
        ({"raxis_order": [0, 0]}, "raxis_order must list each of the reduction's 1 axes"),
        ({"weight_transform": 1}, "layout_free_buffers"),
        ({"vectorize": {"out": 8}}, "written 4 elements at a time, not 8"),
        ({"shared_scope": "static", "rstep": 256}, "B of static shared memory"),
        ({"block": [256, 256], "warp": [128, 128]}, r"needs about \d+ registers"),
    ],
)
def test_a_hint_that_does_not_fit_says_why(change, reason):
    with pytest.raises(InvalidHint, match=reason):
        planning.schedule(
            analysis_of(sample("matmul_f16_ragged")), A100, {"rule": "cuda_mma", **BASE, **change}
        )


def summed(left, right, term):
    a, b, r = te.placeholder((32, 32), left), te.placeholder((32, 32), right), te.reduce_axis((0, 32))
    return script_of([a, b], te.compute((32, 32), lambda i, j: te.sum(term(a[i, r], b[j, r]), r)), [])


@pytest.mark.parametrize(
    ("left", "right", "term"),
    [
        ("float32", "float32", lambda a, b: a * b),
        ("float16", "bfloat16", lambda a, b: a.astype("float32") * b.astype("float32")),
        ("float16", "float16", lambda a, b: a.astype("float64") * b.astype("float64")),
        ("float16", "float16", lambda a, b: tirx.abs(a - b)),
        ("int8", "int8", lambda a, b: (a * b).astype("int32")),
        ("int8", "int8", lambda a, b: a.astype("int64") * b.astype("int64")),
        ("int8", "int8", lambda a, b: (a.astype("int32") - 3) * b.astype("int32")),
    ],
)
def test_tensor_cores_never_change_what_the_function_computes(left, right, term):
    refusals = planning.plan(analysis_of(summed(left, right, term)), A100).not_applicable
    assert all(re.search("tensor cores give that only for|not a plain sum", refusals[rule]) for rule in RULES)


def test_operands_are_repacked_only_when_asked_and_before_all_else():
    script = sample("conv2d_f16")
    analysis = analysis_of(script)
    assert not any(c.hint.get("weight_transform") for c in planning.plan(analysis, A100).candidates)
    hint = next(
        c.hint for c in planning.plan(analysis, A100, pack=True).candidates if c.hint.get("weight_transform")
    )
    assert list(planning.schedule(analysis, A100, hint).mod["main"].attrs["tunery.packs"]) == [1]
    packer, *others = lowered(script, A100, hint).program(arguments_for(analysis.func)).launches
    assert 1 in packer.operands and not any(1 in launch.operands for launch in others)


@pytest.mark.thorough
def test_each_product_of_a_function_gets_tensor_cores():
    x, w, v = (te.placeholder(shape, "float16") for shape in ((256, 256), (256, 256), (256, 256)))
    hidden = topi.tanh(topi.nn.dense(x, w, out_dtype="float32")).astype("float16")
    script = script_of([x, w, v], topi.nn.dense(hidden, v, out_dtype="float32"), [])
    arguments = arguments_for(analysis_of(script).func)
    a, b, c, _ = widened(arguments)
    run_emulated(script, A100, hint := top_hint(script, A100), arguments)
    np.testing.assert_allclose(arguments[-1], np.tanh(a @ b.T).astype(np.float16) @ c.T, atol=0.01)
    kernels = lowered(script, A100, hint).source.split("__global__")
    assert sum("mma" in kernel for kernel in kernels[-2:]) == 2


@pytest.mark.parametrize("rule", RULES)
def test_the_table_of_fragments_is_kept_and_agrees_with_the_policy(rule):
    analysis, hint = analysis_of(bench("matmul_f16_nn")), top_hint(bench("matmul_f16_nn"), A100, rule)
    table = json.loads(planning.schedule(analysis, A100, hint).mod["main"].attrs["tunery.facts"])["fragments"]
    tiling = tiling_of(only_stage(analysis), A100, planning.parse_hint(hint)[1])
    expected = {f.role: (list(f.shape), f.layout, f.registers) for f in tiling.fragments}
    assert {row["role"]: (row["shape"], row["layout"], row["registers"]) for row in table} == expected
    (used,) = compiled(bench("matmul_f16_nn"), A100, hint).binary.resources.values()
    assert abs(registers_of(tiling) - used.registers) <= 32


@pytest.mark.parametrize("name", ["matmul_f16_nt", "matmul_f16_skinny", "conv2d_f16"])
def test_the_first_twenty_are_diverse(name):
    hints = [candidate.hint for candidate in planning.plan(analysis_of(bench(name)), A100).candidates[:20]]

    def values(field):
        return len({str(hint.get(field)) for hint in hints})

    assert values("block") >= 6 and values("warp") >= 4
    assert min(map(values, ("rule", "rstep", "pipeline_stage"))) >= 2
    assert name != "matmul_f16_skinny" or min(map(values, ("split_k", "block_reduction_depth"))) >= 2

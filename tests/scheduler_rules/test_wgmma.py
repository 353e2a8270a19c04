import contextlib
import functools
import json
import re

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

from tests.emulator.kernels import run
from tests.scheduler_rules.tensor_products import product, script_of
from tests.scheduler_rules.test_tensor_rules import PRODUCTS, bench, checked, sass
from tests.support.emulated import analysis_of, compiled, lowered, top_hint
from tests.support.oracles import ORACLES
from tests.support.samples import arguments_for, assert_close, sample, widened
from tunery_core.cuda.nvrtc import CompileError, compile_source
from tunery_core.cuda.program import TensorMap
from tunery_core.gpus import card_device, catalogue, catalogue_device
from tunery_core.script.parse import parse, scheduled_script
from tunery_emulator import KernelFault, emulate
from tunery_rules import planning
from tunery_rules.cuda.tensor.hints import WgmmaHint
from tunery_rules.cuda.tensor.warpgroup import ptx
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.fragments import FragmentError, infer_fragments

H100 = catalogue_device("h100")
# Its blocks take several tiles each, even of a small product.
TINY = H100.model_copy(update={"name": "tiny", "gpu": H100.gpu.model_copy(update={"multiprocessors": 1})})
COPIED = {"rule": "cuda_wgmma", "block": [128, 64], "warpgroup": [64, 64], "pipeline_stage": 3}
BY_TMA = COPIED | {"use_tma": True, "persistent": True}
LARGE = [f"matmul_f16_{name}" for name in ("bias_silu", "nt", "nn", "dynamic", "ragged")]
LARGE += ["matmul_bf16", "batch_matmul_f16"]


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.every(7)
def test_the_top_pick_of_a_large_matmul_keeps_wgmma_in_flight_and_spills_nothing(name, tmp_path):
    script, shape = bench(name), {"m": 4096} if "dynamic" in name else {}
    module = compiled(script, H100, top_hint(script, H100, **shape), **shape)
    code, (used,) = sass(module, tmp_path), module.binary.resources.values()
    assert "HGMMA." in code and "UTMALDG" in code and "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code
    assert (used.spill_bytes, used.local_bytes, module.binary.slowdowns) == (0, 0, ())
    assert "CALL" not in code and set(re.findall(r"STG\S*", code)) <= {"STG.E.128", "STG.E.64"}
    # Two warpgroups would wait forever for registers that the block never had.
    taken, kept = (int(re.search(rf"setmaxnreg.{way}\S* (\d+)", module.source)[1]) for way in ("inc", "dec"))
    assert 2 * taken + kept <= 3 * used.registers


def test_the_widest_instruction_compiles_where_two_blocks_share_the_registers():
    widest = BY_TMA | {"block": [64, 256], "warpgroup": [64, 256], "pipeline_stage": 2}
    binary = compiled(SUBJECT[0], H100, widest).binary
    assert [used.spill_bytes for used in binary.resources.values()] == [0] and binary.slowdowns == ()


@pytest.mark.parametrize("shape", [(64, 31, 96), (128, 127, 200), (128, 17, 1000)])
def test_wgmma_stays_in_flight_with_whole_rows_and_odd_columns(shape):
    script, _ = product(*shape, flip_b=False)
    assert compiled(script, H100, COPIED | {"block": [64, 64]}).binary.slowdowns == ()


@pytest.mark.thorough
def test_the_assemblers_reason_for_giving_up_is_kept():
    source = 'extern "C" __device__ void absent(); extern "C" __global__ void calls() { absent(); }'
    with pytest.raises(CompileError, match="Unresolved extern function 'absent'"):
        compile_source(source, "sm_90a")


@pytest.mark.thorough
def test_the_assemblers_warning_of_serialized_wgmma_is_noticed():
    source = kernel_of(json.dumps(COPIED)).source
    assert compile_source(source, "sm_90a").slowdowns == ()
    touched = source.replace("tunery_wgmma_commit();", "sums0_ptr[0] *= 2; tunery_wgmma_commit();")
    assert re.search("serialized|injected", " ".join(compile_source(touched, "sm_90a").slowdowns))


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.every(10)
def test_the_best_kernel_of_each_loader_matches_numpy_on_the_samples(name):
    script, shape = sample(name), {"m": 37} if "dynamic" in name else {}
    (rule, _), analysis = planning.parse_hint(COPIED), analysis_of(script, **shape)
    seconds = {}
    for hint in rule.propose(analysis, H100):
        with contextlib.suppress(InvalidHint):
            seconds[hint] = rule.estimate(analysis, H100, hint)
    best = {hint.use_tma: hint for hint in sorted(seconds, key=seconds.get, reverse=True)}
    assert set(best) == ({False} if name in ("matmul_int4", "conv2d_f16") else {False, True})
    for hint in best.values():
        _, source = checked(script, ORACLES[name], H100, planning.hint_data(rule, hint), **shape)
        assert "wgmma.mma_async" in source and ("cp.async.bulk" in source) == hint.use_tma


# Ragged, batched, and with both operands along the output's axes.
SUBJECT = product(136, 72, 264, batch=2, flip_a=True, flip_b=False, ending="bias")


@functools.cache
def kernel_of(text):
    return lowered(SUBJECT[0], TINY, json.loads(text))


def is_exact(hint, *edit):
    kernel, rng = kernel_of(json.dumps(hint)), np.random.default_rng(0)
    source = re.sub(*edit, kernel.source) if edit else kernel.source
    assert (source != kernel.source) == bool(edit)
    arguments = [
        rng.integers(-3, 4, a.shape).astype(a.dtype) for a in arguments_for(analysis_of(SUBJECT[0]).func)
    ]
    expected = SUBJECT[1](*widened(arguments))
    emulate(source, kernel.program(arguments), arguments)
    return np.array_equal(arguments[-1], expected)


CHANGES = {
    "block": {"block": [64, 128]},
    "warpgroup": {"warpgroup": [128, 64]},
    "rstep": {"rstep": 128},
    "pipeline_stage": {"pipeline_stage": 4},
    "rasterization": {"rasterization": {"order": "row", "panel": 2}},
    "split_k": {"split_k": 2, "persistent": False},
    "persistent": {"persistent": False},
    "use_tma": {"use_tma": False, "persistent": False},
}


@pytest.mark.parametrize("field", CHANGES)
@pytest.mark.thorough
def test_a_field_changes_the_code_and_keeps_the_result(field):
    assert {*CHANGES, "raxis_order"} == set(WgmmaHint.model_fields)
    changed = BY_TMA | CHANGES[field]
    assert is_exact(BY_TMA) and is_exact(changed)
    assert kernel_of(json.dumps(changed)).source != kernel_of(json.dumps(BY_TMA)).source


def test_a_wrong_descriptor_gives_a_wrong_result():
    assert is_exact(COPIED) and not is_exact(COPIED, r"\(step \* 128\)(\)*;)", r"(step / 2 * 128)\1")


@pytest.mark.parametrize(
    ("hint", "old", "new", "reason"),
    [
        (COPIED, r"tunery_wgmma_wait_0\(\);", "", "a sum of a wgmma that it has not waited for"),
        (BY_TMA, r"tunery_wgmma_wait_1\(\);", "", "a wgmma of warp . reads, and that warp has not waited"),
        (COPIED, r"tunery_fence_proxy\(\);", "", "no fence.proxy.async between them"),
        (BY_TMA, r"tunery_wgmma_fence\(\);", "", "no wgmma.fence since"),
        (
            BY_TMA,
            r"(wait_for_phase.*\n)( *tunery_wgmma_fence)",
            r"wgmma_fence();\2",
            "TMA copies|nothing has",
        ),
    ],
)
def test_the_emulator_catches_a_planted_fault(hint, old, new, reason):
    with pytest.raises(KernelFault, match=reason):
        is_exact(hint, old, new)


@pytest.mark.parametrize(
    ("hint", "old", "new", "reason"),
    [
        (COPIED, r"tunery_wgmma_wait_1\(\);", "", "that warp has not waited for it"),
        (COPIED, "1ull << 62", "2ull << 62", "a wgmma of warp . reads|nothing has written"),
        (COPIED, r"tunery_wgmma_commit\(\);", "", "has not waited for"),
        (
            COPIED,
            r"tunery_wait_for_copies_0\(\);(\s*tunery_fence)",
            r"\1",
            "a cp.async that it has not waited",
        ),
        (
            COPIED,
            r"(tunery_wait_for_copies_0\(\);)(\s*tunery_fence_proxy\(\);)",
            r"\2\1",
            "no fence.proxy.async",
        ),
        (COPIED, r"__syncthreads\(\);", "", "nothing has written|no barrier"),
        (COPIED, r"(tunery_fence_proxy\(\);)(\s*__syncthreads\(\);)", r"\2\1", None),
        (
            BY_TMA,
            r"(wait_for_phase.*\n)( *tunery_expect)",
            r"fence_proxy();\2",
            "arrives at|TMA copies|wgmma of",
        ),
        (BY_TMA, r"(init_mbarrier.*), 8\);", r"\1, 4);", "race|deadlock"),
        (BY_TMA, r"(init_mbarrier.*), 8\);", r"\1, 9);", "deadlock"),
        (BY_TMA, r"8192, 1024\)", "8192, 2048)", "which TMA copies there|nothing has written"),
        (BY_TMA, r"24576\);", "24560);", "deadlock"),
        (BY_TMA, r"__syncthreads\(\);", "", "nothing has|no barrier"),
    ],
)
@pytest.mark.thorough
def test_the_emulator_judges_further_edits(hint, old, new, reason):
    with pytest.raises(KernelFault, match=reason) if reason else contextlib.nullcontext():
        assert is_exact(hint, old, new)


@pytest.mark.parametrize("name", catalogue())
def test_only_hopper_is_given_wgmma(name):
    device, analysis = catalogue_device(name), analysis_of(SUBJECT[0])
    if name in ("h100", "h200"):
        assert device.target["arch"] == "sm_90a" and planning.schedule(analysis, device, COPIED)
        return
    with pytest.raises(InvalidHint, match=f"only sm_90a has wgmma; {name} is sm_"):
        planning.schedule(analysis, device, COPIED)
    with pytest.raises(NotApplicable):
        list(planning.parse_hint(COPIED)[0].propose(analysis, device))


def test_a_later_card_has_no_wgmma():
    later = card_device(H100.gpu.model_copy(update={"arch": 100}))
    with pytest.raises(InvalidHint, match="only sm_90a has wgmma"):
        planning.schedule(analysis_of(SUBJECT[0]), later, COPIED)


@pytest.mark.thorough
def test_further_products_get_wgmma_only_under_this_rule_and_may_read_a_workspace():
    inputs = [te.placeholder((256, 256), dtype) for dtype in ["float16"] * 3 + ["bfloat16"] * 2]
    x, w, v, p, q = inputs
    chained = topi.nn.dense(topi.nn.dense(x, w), v, out_dtype="float32")
    script = script_of(inputs, chained + topi.nn.dense(p, q, out_dtype="float32"), [])
    assert "wgmma" not in lowered(script, TINY, {"rule": "cuda_mma"}).source
    kernel, rng = lowered(script, TINY, BY_TMA), np.random.default_rng(0)
    assert compile_source(kernel.source, "sm_90a").slowdowns == ()
    arguments = [
        rng.integers(-2, 3, a.shape).astype(a.dtype) for a in arguments_for(analysis_of(script).func)
    ]
    program = kernel.program(arguments)
    assert [sum(isinstance(o, TensorMap) for o in launch.operands) for launch in program.launches[:3]] == [
        2
    ] * 3
    x, w, v, p, q, _ = widened(arguments)
    emulate(kernel.source, program, arguments)
    np.testing.assert_array_equal(arguments[-1], x @ w.T @ v.T + p @ q.T)


def test_the_sigmoid_without_a_branch_is_as_exact_as_a_division():
    x = np.concatenate([np.linspace(-87, 87, 59), [0, np.inf, -np.inf, np.nan, 1e30]]).astype("float32")
    out, definition = np.zeros_like(x), ptx.sigmoid(tirx.const(0, "float32")).args[-1].value
    run("out[t] = tunery_sigmoid(x[t]);", threads=64, preamble=definition, x=x, out=out)
    np.testing.assert_allclose(out, 1 / (1 + np.exp(-x.astype("float64"))), rtol=2**-22)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"warpgroup": [48, 64]}, r"warpgroup \[48, 64\] doesn't divide block \[128, 64\]"),
        ({"warpgroup": [32, 64]}, "a multiple of 64 rows"),
        ({"warpgroup": [64, 32]}, "runs along the output's columns, so a warpgroup takes a multiple of 64"),
        ({"persistent": True}, "persistent needs use_tma"),
        ({"pipeline_stage": 2}, "at least 3 stages"),
        ({"rstep": 256, "pipeline_stage": 4}, r"needs \d+ B of shared memory"),
        ({"block": [256, 256], "warpgroup": [64, 256], "use_tma": True}, r"needs about \d+ registers"),
    ],
)
def test_a_hint_that_does_not_fit_says_why(change, reason):
    with pytest.raises(InvalidHint, match=reason):
        planning.schedule(analysis_of(SUBJECT[0]), H100, COPIED | change)


def test_tma_is_refused_for_rows_that_it_cannot_address():
    with pytest.raises(InvalidHint, match="are not a multiple of 16 B apart"):
        planning.schedule(analysis_of(product(64, 64, 68)[0]), H100, BY_TMA)


@functools.cache
def script_by_tma():
    return scheduled_script(planning.schedule(analysis_of(SUBJECT[0]), TINY, BY_TMA).mod["main"])


def test_stock_tvm_builds_the_script_with_its_tensor_maps():
    module = tirx.build(parse(script_by_tma()), tvm.target.Target(H100.target, host="llvm"))
    assert "runtime.cuTensorMapEncodeTiled" in module.inspect_source()
    ours, source = kernel_of(json.dumps(BY_TMA)), module.imports[0].inspect_source()
    arguments = arguments_for(analysis_of(SUBJECT[0]).func)
    expected, program = SUBJECT[1](*widened(arguments)), ours.program(arguments)
    assert f"i64 {program.launches[0].dynamic_shared_bytes}," in module.inspect_source()
    emulate(source, program, arguments)
    assert_close(arguments[-1], expected)


def test_the_fragment_pass_knows_wgmma():
    table = json.loads(parse(script_by_tma()).attrs["tunery.facts"])["fragments"]
    assert [(row["role"], row["shape"], row["layout"], row["registers"]) for row in table] == [
        ("a", [64, 64, 16], "col_major", 0),
        ("b", [64, 64, 16], "row_major", 0),
        ("accumulator", [64, 64, 16], None, 32),
    ]
    with pytest.raises(FragmentError, match="wgmma on sm_89 has no shape"):
        infer_fragments(parse(script_by_tma()), 89)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"tunery_wgmma_fence"', '"nothing"', "has no wgmma.fence before it"),
        ('"tunery_wgmma_commit"', '"nothing"', "before it is committed"),
        ('"tunery_wgmma_wait_0"', '"nothing"', "is never waited for"),
        ("align=1024", "align=128", "may be no multiple of 1024 B"),
        ("8192, 1024,", "8192, 1000,", "an offset of 1000 B"),
        ("k16_float16", "k16_bfloat16", "holds float16, but is multiplied as bfloat16"),
        ("m64n64k16", "m64n128k16", "must be a local array of m64n128k16's 64 sums"),
    ],
)
@pytest.mark.every(3)
def test_the_fragment_pass_refuses_a_misuse(old, new, reason):
    with pytest.raises(FragmentError, match=reason):
        infer_fragments(parse(script_by_tma().replace(old, new)), 90)

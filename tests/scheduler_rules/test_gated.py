"""Two products of one input and a function of both sums: one loop nest on a CPU, and one launch on a GPU.

A longer run: pytest tests/scheduler_rules/test_gated.py --cases 1000
"""

import contextlib
import random

import numpy as np
import pytest
from tvm import te, tirx, topi

from tests.scheduler_rules import tensor_products
from tests.scheduler_rules.operators import dimensions
from tests.scheduler_rules.test_tensor_properties import exact_arguments
from tests.scheduler_rules.test_tiled_rules import any_hint
from tests.support import emulated
from tests.support.emulated import analysis_of, lowered, run_lowered
from tests.support.samples import CPU, assert_close, call, compiled, script_of, widened
from tunery_core.gpus import catalogue_device
from tunery_core.ir import touched
from tunery_rules import planning
from tunery_rules.analysis.gated import gated_products
from tunery_rules.analysis.quantized import quantized_products
from tunery_rules.hints import InvalidHint
from tunery_rules.registry import RULE_SETS, rules

A100, H100 = catalogue_device("a100"), catalogue_device("h100")
SIZES = [2, 8, 17, 24, 40, 64, 72, 130]
PANELS = {"rule": "cpu_panels", "block": [8, 32], "step": [4, 16], "vectorize": 8, "rstep": 16}
MMA = {"rule": "cuda_mma", "use_async": True, "pipeline_stage": 3, "rstep": 64, "permuted_layout": True}
WGMMA = {"rule": "cuda_wgmma", "block": [64, 128], "warpgroup": [64, 128], "pipeline_stage": 3}
TMA = WGMMA | {"use_tma": True, "persistent": True}
# In TE, and in NumPy. None is symmetric, so two sums that changed places show.
GATES = {
    "silu": (lambda g, u: g * tirx.sigmoid(g) * u, lambda g, u: g * (1 + np.tanh(g / 2)) / 2 * u),
    "tanh": (lambda g, u: g * tirx.tanh(u), lambda g, u: g * np.tanh(u)),
    "relu": (lambda g, u: tirx.max(g, 0) * u, lambda g, u: np.maximum(g, 0) * u),
    "difference": (lambda g, u: g - u * 2, lambda g, u: g - u * 2),
}


def gated(m, n, k, dtype="float16", gate="silu", batch=1, flips=(False, True, True), bias=False, free=()):
    """`flips` transposes the input and each weight. With `bias`, the second sum is scaled too."""
    wide = "int32" if dtype == "int8" else "float32"
    x = te.placeholder((batch, k, m) if flips[0] else (batch, m, k), dtype, "x")
    weights = [te.placeholder((batch, n, k) if flip else (batch, k, n), dtype, "w") for flip in flips[1:]]
    shift = te.placeholder((n,), wide, "shift")

    def product(w, flip, scale):
        def element(h, i, j):
            a, b = x[h, r, i] if flips[0] else x[h, i, r], w[h, j, r] if flip else w[h, r, j]
            return te.sum(a.astype(wide) * b.astype(wide) * scale, r)

        r = te.reduce_axis((0, k))
        return te.compute((batch, m, n), element, "total")

    def oracle(x, first, second, shift, _):
        x, first, second = (
            a.swapaxes(1, 2) if f else a for a, f in zip((x, first, second), flips, strict=True)
        )
        return GATES[gate][1](x @ first + shift * bias, x @ second * (1 + bias))

    g, u = map(product, weights, flips[1:], (1, 1 + bias))
    g = g + shift if bias else g
    out = te.compute(g.shape, lambda *at: GATES[gate][0](g(*at), u(*at)), "out")
    out = out if dtype == "int8" else out.astype(dtype)
    return tensor_products.script_of([x, *weights, shift], out, list(free)), oracle


def random_gated(rng, shape, dtypes, mixed=False):
    dtype, flips = rng.choice(dtypes), [rng.random() < share for share in (0.25, 0.6, 0.6)]
    gate = rng.choice(["relu", "difference"] if dtype == "int8" else list(GATES))
    flips[2] = flips[2 if mixed else 1]
    extents, batch, bias = dimensions(rng, 3, shape, SIZES), rng.choice([1, 1, 2]), rng.random() < 0.5
    return gated(*extents, dtype, gate, batch, flips, bias, rng.choice([(), (1,), (1, 2)]))


def check(script, oracle, device, hint, other_sizes=(), **shape):
    """On a GPU, the launches and the emulator's report."""
    analysis, found = analysis_of(script, **shape), None
    kernel = compiled(analysis, hint) if device is CPU else lowered(script, device, hint, **shape)
    for sizes in [analysis.sizes, *other_sizes]:
        arguments = exact_arguments(analysis.func, sizes, 0)
        expected = oracle(*widened(arguments))
        # An int32 gate wraps.
        expected = expected.astype("int32") if arguments[-1].dtype == "int32" else expected
        if device is CPU:
            call(kernel, arguments)
        else:
            found = len(kernel.program(arguments).launches), run_lowered(kernel, device, arguments)
        assert_close(arguments[-1], expected)
    return found


def test_on_a_cpu_neither_sum_is_stored():
    script, oracle = gated(18, 44, 40, "float32", flips=(False, True, False), bias=True)
    func = planning.schedule(analysis_of(script), CPU, PANELS).mod["main"]
    assert all(len(buffer.shape) == 1 for buffer in set(touched(func.body)) - set(func.params))
    check(script, oracle, CPU, PANELS)
    # Only one of the two can be read in place.
    check(*gated(18, 48, 40, "float32", flips=(False, True, False)), CPU, PANELS | {"cached_tensors": []})


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(
    "hint",
    [
        MMA,
        MMA | {"cached_tensors": ["a", "b"]},
        {"rule": "cuda_wmma", "strides": {"a": 8, "b": 8}},
        {"rule": "cuda_contraction"},
        WGMMA,
        TMA,
    ],
)
@pytest.mark.every(5)
def test_on_a_gpu_it_is_one_launch(hint, transposed):
    launches, _ = check(*gated(70, 88, 136, flips=(False, transposed, transposed), bias=True), H100, hint)
    assert launches == 1


@pytest.mark.parametrize(
    ("hint", "launches"),
    [
        (MMA | {"split_k": 2}, 4),
        (MMA | {"warp": [32, 16]}, 2),
        (MMA | {"weight_transform": 2}, 3),
        (WGMMA | {"warpgroup": [64, 64]}, 2),
        ({"rule": "cuda_contraction", "block": [16, 16], "step": [1, 1]}, 2),
        ({"rule": "cuda_reduction"}, 1),
        ({"rule": "cuda_reduction", "split_k": 2}, 4),
    ],
)
@pytest.mark.every(7)
def test_a_hint_that_doesnt_fit_one_tile_still_holds(hint, launches):
    assert check(*gated(20, 24, 72, free=(2,)), H100, hint)[0] == launches


@pytest.mark.parametrize("device", [A100, H100], ids=lambda device: device.name)
@pytest.mark.thorough
def test_the_top_pick_of_a_large_one_is_one_launch_with_no_spill_or_conflict(device):
    script, _ = gated(2048, 14336, 4096)
    binary = emulated.compiled(script, device, hint := emulated.top_hint(script, device)).binary
    (used,) = binary.resources.values()
    assert (used.spill_bytes, used.local_bytes, binary.slowdowns) == (0, 0, ())
    assert hint["rule"] == ("cuda_wgmma" if device is H100 else "cuda_mma")
    launches, report = check(*gated(64, 136, 128), device, hint)
    assert (launches, report.worst_conflict) == (1, 1)


def relu(x):
    return np.maximum(x, 0)


def layers(dot, positive):
    """Each function, and how many gated products it has."""
    return {
        "a third product follows": (lambda x, y, u, v: dot(positive(dot(x, u)) * dot(x, v), u), 1),
        "a third product joins": (lambda x, y, u, v: (dot(x, u) - dot(y, v)) * dot(x, v), 1),
        "three of one input": (lambda x, y, u, v: positive(dot(x, u)) * dot(x, v) - dot(x, y), 1),
        "two in turn": (lambda x, y, u, v: dot(h := dot(x, u) - dot(x, v), y) - dot(h, u), 2),
        "other inputs": (lambda x, y, u, v: dot(x, u) * dot(y, v), 0),
        "one feeds the other": (lambda x, y, u, v: (g := dot(x, u)) - dot(x, g), 0),
        "one is used elsewhere": (lambda x, y, u, v: dot((g := dot(x, u)) - dot(x, v), g), 0),
    }


@pytest.mark.parametrize("name", layers(np.matmul, relu))
@pytest.mark.every(4)
def test_it_is_recognised_by_structure_among_other_products(name):
    compute, count = layers(topi.matmul, topi.nn.relu)[name]
    script, oracle = script_of(compute, *[(12, 12)] * 4), layers(np.matmul, relu)[name][0]
    assert len(gated_products(analysis_of(script))) == count
    for device, hint in ((CPU, PANELS), (A100, {"rule": "cuda_contraction", "block": [16, 32]})):
        groups = RULE_SETS[device.kind].groups(analysis_of(script))
        assert sum(len(gated_products(group)) for group in groups) == count
        check(script, lambda *arguments: oracle(*arguments[:-1]), device, hint)


@pytest.mark.thorough
def test_an_epilogue_whose_result_nothing_reads_still_compiles():
    script = script_of(lambda x, u, v: (h := topi.matmul(x, u) * topi.matmul(x, v)) - h, *[(12, 12)] * 3)
    for device, hint in ((CPU, PANELS), (A100, {"rule": "cuda_contraction"})):
        check(script, lambda x, *_: np.zeros_like(x), device, hint)


@pytest.mark.seeds(one_in=4)
def test_no_cpu_kernel_is_wrong(seed):
    rng, shape = random.Random(seed), {}
    script, oracle = random_gated(rng, shape, ["float32", "float32", "float16", "int8"], mixed=True)
    analysis, hint = analysis_of(script, **shape), None
    assert len(RULE_SETS["cpu"].groups(analysis)) == 1 or quantized_products(analysis)
    while hint is None:
        with contextlib.suppress(InvalidHint):
            planning.estimate(analysis, CPU, drawn := any_hint(rng, "cpu_panels"))
            hint = drawn
    check(script, oracle, CPU, hint, [{symbol: rng.choice(SIZES) for symbol in analysis.sizes}], **shape)


def fits(rule, analysis, hint):
    with contextlib.suppress(InvalidHint):
        return rule.estimate(analysis, H100, hint) > 0
    return False


@pytest.mark.seeds(one_in=4)
def test_no_gpu_kernel_is_wrong(seed):
    rng = random.Random(seed)
    rule = rules()[["cuda_wgmma", "cuda_mma", "cuda_contraction", "cuda_wgmma", "cuda_wmma"][seed % 5]]
    dtypes = ["float16", "float16", "bfloat16", *["int8"] * (rule.name != "cuda_wgmma")]
    proposed, hint = [], None
    # Two accumulators and a ragged epilogue may need more registers than any of a rule's hints has.
    for _ in range(5):
        script, oracle = random_gated(rng, shape := {}, dtypes)
        analysis = analysis_of(script, **shape)
        if proposed := [own for own in rule.propose(analysis, H100) if fits(rule, analysis, own)]:
            break
    for attempt in range(200):
        if hint is None:
            drawn = planning.hint_data(rule, rng.choice(proposed))
        elif attempt < 8 and rule.name != "cuda_contraction":
            drawn = tensor_products.changed(rng, hint)
        else:
            break
        with contextlib.suppress(InvalidHint):
            planning.schedule(analysis, H100, drawn)
            hint = drawn
    print(script, shape, hint)
    others = [{symbol: rng.choice([1, *SIZES]) for symbol in analysis.sizes}] * bool(shape)
    check(script, oracle, H100, hint, others, **shape)

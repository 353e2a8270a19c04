"""`cpu_panels` with its weights packed ahead of the calls."""

import contextlib
import random

import pytest
from tvm import te

from tests.scheduler_rules import tensor_products
from tests.scheduler_rules.tensor_products import script_of
from tests.scheduler_rules.test_gated import random_gated
from tests.scheduler_rules.test_tiled_rules import any_hint, convolution, matmul
from tests.support.samples import CPU, analysis_of, arguments_for, assert_close, compiled, widened
from tunery_backends.cpu.runner import CpuRunner
from tunery_core.ir import LAYOUT_FREE
from tunery_core.packing import packs_of
from tunery_core.script.parse import parse
from tunery_rules import planning
from tunery_rules.hints import InvalidHint

PACKED = {
    "rule": "cpu_panels",
    "block": [8, 32],
    "step": [4, 16],
    "vectorize": 8,
    "rstep": 16,
    "weight_transform": 1,
}


@pytest.mark.seeds(one_in=2)
def test_no_kernel_is_wrong(seed):
    rng, module = random.Random(seed), None
    while module is None:
        operator = rng.choice([matmul, convolution, lambda *given: random_gated(*given, ["float32"], True)])
        script, oracle = operator(rng, shape := {})
        analysis = analysis_of(
            parse(script).with_attr(LAYOUT_FREE, [1, 2][: 2 - (operator in (matmul, convolution))]).script(),
            **shape,
        )
        for hint in (any_hint(rng, "cpu_panels") | {"weight_transform": 1} for _ in range(10)):
            with contextlib.suppress(InvalidHint):
                module = module or compiled(analysis, hint)
    arguments = arguments_for(analysis.func, analysis.sizes, seed)
    assert module.packers
    assert_close(CpuRunner().run(module, arguments)[-1], oracle(*widened(arguments)))


def linear(dtype, then):
    x, w, k = (
        te.placeholder((24, 32), "float32", "x"),
        te.placeholder((32, 32), dtype, "w"),
        te.reduce_axis((0, 32)),
    )
    y = te.compute((24, 32), lambda i, j: te.sum(x[i, k] * w[j, k].astype("float32"), k), "y")
    return analysis_of(script_of([x, w], then(y, w), [1]))


def test_narrow_weights_stay_narrow():
    analysis = linear("float16", lambda y, _: y)
    (pack,) = packs_of(planning.schedule(analysis, CPU, PACKED).mod["main"])
    assert (pack.position, pack.dtype, pack.length) == (1, "float16", 32 * 32)
    x, w, _ = arguments = arguments_for(analysis.func)
    assert_close(CpuRunner().run(compiled(analysis, PACKED), arguments)[-1], x.astype(float) @ w.T)


def again(y, w):
    k = te.reduce_axis((0, 32))
    return te.compute(y.shape, lambda i, j: te.sum(y[i, k] * w[k, j], k), "z")


@pytest.mark.parametrize(
    "then", [again, lambda y, w: te.compute(y.shape, lambda i, j: y[i, j] + w[0, j], "z")]
)
def test_weights_that_something_else_reads_are_not_packed(then):
    analysis = linear("float32", then)
    assert not any("weight_transform" in c.hint for c in planning.plan(analysis, CPU, pack=True).candidates)
    with pytest.raises(InvalidHint, match="nothing else reads"):
        planning.estimate(analysis, CPU, PACKED)


def test_a_ragged_panel_of_bfloat16_is_cleared():
    script, oracle = tensor_products.product(
        5, 21, 9, ("bfloat16", "bfloat16", "float32", "float32"), constants=(1,)
    )
    arguments = arguments_for((analysis := analysis_of(script)).func)
    assert_close(CpuRunner().run(compiled(analysis, PACKED), arguments)[-1], oracle(*widened(arguments)))

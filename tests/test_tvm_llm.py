"""The kernels that TVM generates for language models give what their stock builds give."""

import dataclasses

import pytest

import tunery
from benchmarks.tvm_llm import compare, stock_build
from benchmarks.tvm_llm_kernels import Model, calls
from tests.support.results import result_for

SMALL = Model(query_heads=4, heads=2, width=16, batch=2, context=40, tokens=6, dtype="float32")
# Attention with RoPE on the way adds nothing to the rest, and plain decoding has a test of its own.
NAMES = [name for name in calls(SMALL) if "_rope_" not in name and name != "decode"]
SLOW = ("decode", "prefill", "tree")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * name.startswith(SLOW)) for name in NAMES]
)
@pytest.mark.every(5, rest=3)
def test_the_first_hint_matches_the_stock_build(name):
    call = calls(SMALL)[name]()
    compare(call, result_for(call.func.script(), **call.shape).build(), stock_build(call), SMALL.dtype)


@pytest.mark.thorough
def test_attention_over_a_page_table_is_tuned_on_a_real_call(caplog):
    call = calls(dataclasses.replace(SMALL, dtype="float16"))["decode"]()
    result = tunery.tune(call.func, "cpu", shape=call.shape, inputs=call.arguments, trials=1)
    assert result.rule == "cpu_inner_sums" and "read as the serial function" in caplog.text
    assert "is_scheduled" in tunery.explain(call.func, "cpu", shape=call.shape).notice
    compare(call, result.build(), stock_build(call), "float16")

"""A symbolic size of 0 gives what NumPy gives, whichever rule made the kernel."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, te, tirx, topi

import tunery
from tests.support.gpu import H100
from tests.support.indexed import ZERO, F, script
from tests.support.oracles import softmax
from tests.support.results import hints_for, loaded, result_for
from tests.support.samples import CPU, assert_close, script_of

N = te.var("n", "int64")


def attention(q, k, v):
    return topi.matmul(topi.nn.softmax(topi.matmul(q, k, transp_b=True)), v)


# With each one's arguments at a size, and NumPy's answer.
CASES = {
    "sum": (lambda x: topi.sum(x, 1), lambda n: [(8, n)], lambda x: x.sum(1)),
    "max": (lambda x: topi.max(x, 0), lambda n: [(n, 8)], lambda x: x.max(0, initial=np.finfo(F).min)),
    "matmul": (lambda a, b: topi.matmul(a, b) + 1, lambda n: [(32, n), (n, 48)], lambda a, b: a @ b + 1),
    "append": (lambda *x: topi.concatenate(x), lambda n: [(n, 8), (3, 8)], lambda *x: np.concatenate(x)),
    "attention": (
        attention,
        lambda n: [(4, 16), (n, 16), (n, 8)],
        lambda q, k, v: softmax(q @ k.T) @ v if len(k) else np.zeros((4, 8)),
    ),
}


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.every(3, rest=2)
def test_every_rule_gives_numpys_answer_at_size_zero(name, device, tmp_path):
    compute, shapes, oracle = CASES[name]
    text, rng = script_of(compute, *shapes(N)), np.random.default_rng(0)
    first = {hint["rule"]: hint for hint in reversed(hints_for(text, device, n=64))}
    for rule, hint in first.items():
        result = result_for(text, hint, device, n=64)
        saved = result.save(tmp_path / rule)
        for kernel in [result.build(), *([] if device.gpu else [loaded(saved)])]:
            for n in (0, 5):
                arrays = [rng.standard_normal(shape).astype(F) for shape in shapes(n)]
                true = oracle(*arrays)
                kernel(*arrays, out := np.full(true.shape, np.nan, F))
                assert_close(out, true)


@pytest.mark.parametrize("rows", [16, 32])
def test_a_scratch_array_has_no_negative_size(rows):
    compute, shapes, _ = CASES["matmul"]
    hint = {"rule": "cpu_panels", "block": [rows, 16], "step": [2, 16], "vectorize": 4, "rstep": 64}
    kernel = result_for(script_of(compute, *shapes(N)), hint, n=64).build()
    for n in (0, 70):
        kernel(*(np.ones(shape, F) for shape in shapes(n)), out := np.zeros((32, 48), F))
        assert (out == n + 1).all()


@pytest.mark.parametrize("question", [{"target": "cpu"}, {"target": "h100", "emulate": True}], ids=str)
@pytest.mark.every(2)
def test_so_does_a_model(question):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4, tirx.Var("n", "int64")], F))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.sum(relax.op.exp(x), 1))
    tuned = tunery.tune_module(builder.get(), **question, shape={"n": 64}, trials=1)
    built = tvm.compile(tuned, tuned.attrs["target"])
    if "emulate" in question:
        assert "_if_empty" in tuned.script()
        return
    machine = relax.VirtualMachine(built, tvm.cpu())
    for n in (5, 0):
        assert machine["main"](tvm.runtime.tensor(np.zeros((4, n), F))).numpy().tolist() == [n] * 4


def test_an_empty_torch_tensor_has_no_address_and_needs_none():
    kernel = result_for(script_of(lambda x: topi.sum(x, 1), (8, N)), n=64).build()
    for x in (torch.empty(8, 0), torch.ones(8, 9)[:, 3:3]):
        kernel(x, out := torch.ones(8))
        assert not out.any()


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize(
    "nest",
    [
        ("4", "S", "out[i] = table[T.max(T.min(ids[i], n - 1), 0)]"),
        ("4", "S", "out[i] = table[n - 1]"),
        ("4, n", "SR", "with T.init():", "    out[i] = table[0]", "out[i] = T.max(out[i], table[j])"),
    ],
    ids=["clamped", "last", "start"],
)
def test_nothing_is_read_from_an_empty_array(nest, device):
    text = script({"ids": ("4", "int32"), "table": ("n", F), "out": ("4", F)}, nest, sizes="n")
    kernel = result_for(text, device=device, n=8).build()
    with pytest.raises(tunery.BadInput, match="out of bounds"):
        kernel(np.zeros(4, "int32"), np.ones(0, F), np.zeros(4, F))


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
def test_an_empty_step_runs_only_the_starts_of_its_reductions(device):
    text = (
        script({"x": ("4, n", F), "out": ("4", F), "count": ("4", F)}, sizes="n")
        + f"""\
    for i0, i1 in T.grid(4, n):
        term: T.let[T.float32] = x[i0, i1]
        count[i0] = count[i0] + T.float32(1)
        with T.sblock("sum"):
            i, j = T.axis.remap("SR", [i0, i1])
            with T.init():
                out[i] = {ZERO}
            out[i] = out[i] + term
"""
    )
    kernel, out, count = result_for(text, device=device, n=8).build(), np.ones(4, F), np.zeros(4, F)
    kernel(np.ones((4, 0), F), out, count)
    assert not out.any() and not count.any()

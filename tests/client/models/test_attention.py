"""However a model spells an attention, it is one kernel, with no copy around it and the source's numbers."""

import math

import numpy as np
import pytest
import torch
import tvm
from numpy.testing import assert_allclose
from torch.nn.functional import scaled_dot_product_attention as sdpa
from tvm import relax, tirx
from tvm.relax import op

from tests.support.models import OnnxGraph, encoder, relax_module, run
from tests.support.samples import analysis_of
from tunery.models.tuning import CheckedModel
from tunery_core.ir import symbols
from tunery_models import attention
from tunery_models.checking.check import Check
from tunery_models.checking.inputs import given_inputs
from tunery_models.kernels import kernels_of
from tunery_models.lowering import fused, fusions, grouped, lower
from tunery_models.onnx.file import load_onnx
from tunery_models.pytorch.source import TorchSource
from tunery_models.relax_source import RelaxSource
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.function import analyze

BATCH, TOKENS, HEADS, WIDTH = 2, 10, 4, 8
LOWEST = float(np.finfo("float32").min)


def assert_fused(model, limits=0, shape=None, inputs=None, others=0):
    """`Check` builds it, and compares it with its source."""
    kinds = {tvm.IRModule: lambda mod: RelaxSource(mod, "main"), torch.export.ExportedProgram: TorchSource.of}
    source = kinds.get(type(model), lambda source: source)(model)
    lowered = lower(source.module)
    Check(source, lowered, given_inputs(source, inputs)[0], shape or source.sizes)
    kernels = [name.name_hint for name, func in lowered.functions_items() if isinstance(func, tirx.PrimFunc)]
    assert len(kernels) == 1 + others
    kernel = lowered["fused_attention"]
    found = whole_attention(analyze(kernel, [BATCH] * len(symbols(kernel))))
    assert len(found.mask.limits) == limits
    return found


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_an_empty_row():
    seen = normal(BATCH, 1, TOKENS, TOKENS) > -0.5
    seen[:, :, 3] = False
    return seen


def as_bias(seen):
    return np.where(seen, 0, -np.inf).astype("float32")


def repeat_kv(x, times):
    batch, heads, tokens, width = x.shape
    return x[:, :, None].expand(batch, heads, times, tokens, width).reshape(batch, -1, tokens, width)


def by_hand(q, k, v, change):
    k, v = (repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = change(q @ k.transpose(-1, -2) / math.sqrt(WIDTH))
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def above_the_diagonal(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


def causal(scores):
    return scores.masked_fill(above_the_diagonal(scores), -math.inf)


def windowed(scores):
    places = torch.arange(scores.shape[-1])
    back = places[:, None] - places
    return scores + torch.where((back >= 0) & (back < 3), 0.0, LOWEST)


def filled(scores):
    return scores + torch.full(scores.shape[-2:], -math.inf).triu(1)


def with_its_own_softmax(q, k, v):
    scores = causal(q @ k.transpose(-1, -2))
    powers = (scores - scores.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


TABLE = torch.ones(1, 1, 32, 32).tril()


def from_a_table(scores):
    return scores.masked_fill(TABLE[:, :, : scores.shape[2], : scores.shape[3]] == 0, -math.inf)


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def program(attend, kv_heads=HEADS, mask=None, dtype=torch.float32, dynamic=(), batch=BATCH):
    def forward(*inputs):
        heads = (x.unflatten(-1, (-1, WIDTH)).transpose(1, 2) for x in inputs[:3])
        return attend(*heads, *inputs[3:]).transpose(1, 2).flatten(2)

    widths = (heads * WIDTH for heads in (HEADS, kv_heads, kv_heads))
    inputs = [torch.from_numpy(normal(n + 1, batch, TOKENS, w)[0]).to(dtype) for n, w in enumerate(widths)]
    inputs += [] if mask is None else [torch.from_numpy(mask)]
    shapes = [tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for _ in inputs)] if dynamic else None
    return torch.export.export(Forward(forward), tuple(inputs), dynamic_shapes=shapes)


def sdpa_with(**options):
    return lambda *inputs: sdpa(*inputs, **options)


def by_hand_with(change):
    return lambda q, k, v, *mask: by_hand(q, k, v, lambda scores: change(scores, *mask))


# With the number of limits that the kernel knows its keys to have.
PROGRAMS = {
    "one text": (0, sdpa_with(scale=0.3), {"batch": 1}),
    "a boolean mask": (0, sdpa, {"mask": with_an_empty_row()}),
    "an additive mask": (0, sdpa, {"mask": as_bias(with_an_empty_row())}),
    "grouped heads": (1, sdpa_with(is_causal=True, enable_gqa=True), {"kv_heads": 2, "dynamic": [0, 1]}),
    "float16": (1, sdpa_with(is_causal=True), {"dtype": torch.float16}),
    "masked_fill": (1, by_hand_with(causal), {"kv_heads": 1, "dynamic": [1]}),
    "float16 by hand": (1, by_hand_with(causal), {"kv_heads": 2, "dtype": torch.float16}),
    "a soft cap": (1, by_hand_with(lambda scores: causal((scores / 2).tanh() * 2)), {"kv_heads": 2}),
    "a window": (2, by_hand_with(windowed), {}),
    "a triangle of infinities": (1, by_hand_with(filled), {"dynamic": [1]}),
    "its own softmax": (1, with_its_own_softmax, {}),
    "a table of masks": (1, by_hand_with(from_a_table), {"dynamic": [1]}),
    "padding": (
        1,
        by_hand_with(lambda scores, seen: causal(scores.masked_fill(~seen, LOWEST))),
        {"mask": with_an_empty_row()},
    ),
}


@pytest.mark.every(6, rest=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_pytorchs_attention_is_one_kernel(name):
    limits, attend, options = PROGRAMS[name]
    found = assert_fused(program(attend, **options), limits)
    assert found.extents[0] == options.get("batch", BATCH) * options.get("kv_heads", HEADS)
    # Or tensor cores could not take them.
    assert {str(x.ty.dtype) for x in (found.q, found.k, found.v)} == {
        "float16" if "dtype" in options else "float32"
    }


@pytest.mark.thorough
def test_keys_and_values_that_two_attentions_share_stay_narrow():
    twice = program(lambda q, k, v: sdpa(q, k, v) - sdpa(k, q, v), dtype=torch.float16)
    kernels = [k for k in kernels_of(lower(TorchSource.of(twice).module), {}) if "attention" in k.name]
    found = [whole_attention(analysis_of(kernel.script)) for kernel in kernels]
    assert sum(kernel.calls for kernel in kernels) == 2
    assert {str(x.ty.dtype) for own in found for x in (own.q, own.k, own.v)} == {"float16"}


def onnx_inputs(dtype="float32", kv_heads=HEADS, **others):
    heads = {"q": HEADS, "k": kv_heads, "v": kv_heads}
    return OnnxGraph(**{x: (dtype, [BATCH, TOKENS, n * WIDTH]) for x, n in heads.items()}, **others)


def exported_by_transformers(path, dtype="float32", guarded=False):
    g = onnx_inputs(dtype, mask=("bool", [BATCH, 1, TOKENS, TOKENS]))

    def heads(x, order):
        return g("Transpose", g("Reshape", x, g.constant([0, 0, HEADS, WIDTH], "int64")), perm=order)

    root, zero = g.constant(WIDTH**-0.25, dtype), g.constant([0], dtype)
    scores = g("MatMul", g("Mul", heads("q", [0, 2, 1, 3]), root), g("Mul", heads("k", [0, 2, 3, 1]), root))
    hidden = g.constant([-np.inf if guarded else np.finfo(dtype).min], dtype)
    weights = g("Softmax", g("Add", scores, g("Where", "mask", zero, hidden)))
    weights = g("Where", g("IsNaN", weights), zero, weights) if guarded else weights
    mixed = g("Transpose", g("MatMul", weights, heads("v", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return g.save(path, mixed)


@pytest.mark.every(2)
@pytest.mark.parametrize(("dtype", "guarded"), [("float32", True), ("float16", False)])
def test_an_exported_attention_is_one_kernel(tmp_path, dtype, guarded):
    source = load_onnx(exported_by_transformers(tmp_path / "m.onnx", dtype, guarded), {})
    assert_fused(source, inputs={"mask": with_an_empty_row()})


OPERATORS = {
    "causal, with grouped heads": {"is_causal": 1, "kv_num_heads": 2},
    "a soft cap": {"softcap": 2.0, "scale": 0.5},
    "a boolean mask": {"mask": "bool"},
    "causal, with a bias": {"mask": "float32", "is_causal": 1},
    "float16": {"dtype": "float16", "is_causal": 1},
}


@pytest.mark.every(5)
@pytest.mark.parametrize("name", OPERATORS)
def test_onnxs_operator_is_one_kernel(tmp_path, name):
    given = {"q_num_heads": HEADS, "kv_num_heads": HEADS} | OPERATORS[name]
    mask = {"mask": (given.pop("mask"), [BATCH, 1, TOKENS, TOKENS])} if "mask" in given else {}
    g = onnx_inputs(given.pop("dtype", "float32"), given["kv_num_heads"], **mask)
    path = g.save(tmp_path / "m.onnx", g("Attention", "q", "k", "v", *mask, **given), opset=23)
    seen = with_an_empty_row()
    inputs = {x: seen if dtype == "bool" else as_bias(seen) for x, (dtype, _) in mask.items()}
    # The operator looks for empty rows in the mask, which it first makes a bias.
    others = sum(1 + (dtype == "bool") for dtype, _ in mask.values())
    assert_fused(load_onnx(path, {}), given.get("is_causal", 0), inputs=inputs, others=others)


@pytest.mark.every(2)
@pytest.mark.parametrize("mask", ["bias", "BottomRight"])
def test_relaxs_operator_is_one_kernel_at_any_length(mask):
    def body(q, k, v, bias):
        if mask == "bias":
            return op.nn.attention_bias(q, k, v, bias)
        return op.nn.attention(q, k, v, causal_mask=mask)

    m, n = tirx.Var("m", "int64"), tirx.Var("n", "int64")
    q, kv = ([BATCH, length, HEADS, WIDTH] for length in (m, n))
    mod = relax_module(body, q=q, k=kv, v=kv, bias=[BATCH, 1, m, n])
    assert_fused(mod, int(mask != "bias"), {"m": 5, "n": 9})


def attended(q, k, v):
    weights = relax.BlockBuilder.current().emit(op.nn.softmax(op.matmul(q, op.permute_dims(k))))
    return op.matmul(weights, v), weights


def test_a_length_that_is_a_sum_of_two():
    def body(q, past):
        keys = relax.BlockBuilder.current().emit(op.concat([past, q]))
        return attended(q, keys, keys)[0]

    m, n = tirx.Var("m", "int64"), tirx.Var("n", "int64")
    model = CheckedModel(relax_module(body, q=[m, WIDTH], past=[n, WIDTH]), {"m": 3, "n": 6}, None)
    _, kernel = model.tally.kernels
    assert whole_attention(analysis_of(kernel.script, **kernel.shape)).extents == (1, 3, 9, 8, 8)


def test_the_parts_of_one_projection_are_read_where_they_lie():
    def body(x):
        parts = relax.BlockBuilder.current().emit(op.split(x, 3, -1))
        return attended(parts[0], parts[1], parts[2])[0]

    assert_fused(relax_module(body, x=[TOKENS, 3 * WIDTH]))


def test_an_attention_that_divides_last():
    def body(q, k, v):
        emit = relax.BlockBuilder.current().emit
        scores = emit(op.matmul(q, op.permute_dims(k)))
        powers = emit(op.exp(scores - op.max(scores, -1, keepdims=True)))
        return op.matmul(powers, v) / op.sum(powers, -1, keepdims=True)

    assert_fused(relax_module(body, q=[5, WIDTH], k=[TOKENS, WIDTH], v=[TOKENS, 6]))


OTHERS = {
    "weights that are an output too": lambda x: relax.Tuple(attended(x, x, x)),
    "weights that are used again": lambda x: op.concat(attended(x, x, x)),
    "a softmax along the queries": lambda x: op.matmul(op.nn.softmax(op.matmul(x, x), 0), x),
    "no softmax": lambda x: op.matmul(op.exp(op.matmul(x, x) / relax.const(9.0)), x),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_whole_attention_stays_apart(name):
    kernels = kernels_of(lower(relax_module(OTHERS[name], x=[WIDTH, WIDTH])), {})
    assert len(kernels) > 1 and not any("attention" in kernel.name for kernel in kernels)


def test_the_recogniser_is_asked_once_for_layers_that_are_alike(monkeypatch):
    def body(x):
        for _ in range(6):
            x = relax.BlockBuilder.current().emit(attended(x, x, x)[0])
        return x

    asked, ask = [], attention.kernel_of
    monkeypatch.setattr(attention, "kernel_of", lambda *given: asked.append(given) or ask(*given))
    (kernel,) = kernels_of(lower(relax_module(body, x=[TOKENS, WIDTH])), {})
    assert (kernel.calls, len(asked)) == (6, 1)


@pytest.mark.every(2)
@pytest.mark.parametrize("role", ["queries", "values"])
def test_an_attention_that_feeds_another_runs_once(role):
    def body(x):
        emit = relax.BlockBuilder.current().emit

        def inner():
            return emit(op.permute_dims(attended(x, x, x)[0]))

        weights = emit(op.nn.softmax(op.matmul(inner() if role == "queries" else x, x)))
        return op.matmul(weights, inner() if role == "values" else x)

    kernels = kernels_of(lower(relax_module(body, x=[WIDTH, WIDTH])), {})
    assert ["attention" in kernel.name for kernel in kernels for _ in range(kernel.calls)] == [True, True]


def test_an_attention_and_its_steps_can_be_kept_apart_at_any_length():
    def body(x):
        return attended(x, x, relax.BlockBuilder.current().emit(op.exp(op.negative(x))))[0]

    groups, x = grouped(relax_module(body, x=[tirx.Var("n", "int64"), WIDTH])), normal(5, WIDTH)
    assert len(fusions(groups)) == 2
    assert_allclose(run(fused(groups, fusions(groups)), x), run(fused(groups), x), rtol=1e-5)


@pytest.mark.thorough
def test_an_attention_that_is_kept_apart_is_its_three_steps(tmp_path):
    groups = grouped(load_onnx(encoder(tmp_path / "m.onnx"), {"batch": [1], "tokens": [6]}).module)
    parts, apart = fusions(groups)["fused_attention"], fused(groups, ["fused_attention"])
    names = {name for kernel in kernels_of(apart, {}) for name in kernel.functions}
    assert len(parts) == 3 and names.issuperset(parts) and "fused_attention" not in names
    ids, mask = np.array([[[3, 49, 2, 0, 7, 7]], [[1, 1, 1, 1, 0, 0]]])
    assert_allclose(run(apart, ids, mask), run(fused(groups), ids, mask), atol=1e-5)

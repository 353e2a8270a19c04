"""`tune_module` takes an exported program, and holds it to PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tunery
from tests.support.models import checked, run
from tunery_core.arrays import as_array
from tunery_models.pytorch.loops.scalars import call
from tunery_models.pytorch.loops.values import permuted, pointwise
from tunery_models.pytorch.operators.table import CONVERTERS


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def exported(function, *inputs, dynamic=False):
    shapes = [{1: torch.export.Dim.AUTO}] * len(inputs) if dynamic else None
    return torch.export.export(Calling(function).eval(), inputs, dynamic_shapes=shapes)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def same_segment(ids):
    segments = (ids != 1).cumsum(-1)
    return segments[:, None, :] == segments[:, :, None]


def convolutional(dtype):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers).to(dtype), normal(1, 3, 8, 8, dtype=dtype)


def transformer(dtype):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 4).to(dtype), normal(2, 7, 32, dtype=dtype)


PROGRAMS = {
    "a sum of bytes": lambda: (lambda x: x.cumsum(-1), torch.ones(1, 300, dtype=torch.uint8)),
    "a sum of bools": lambda: (same_segment, torch.arange(8)[None] % 3),
    "an empty cache": lambda: (lambda x: torch.cat([torch.tensor([]), x], -2), normal(1, 3, 4, 8)),
    "bfloat16 weights": lambda: (nn.Linear(600, 8).bfloat16(), normal(2, 600, dtype=torch.bfloat16)),
    "a fraction of integers": lambda: (lambda x: x * 0.5 + x / 4, torch.arange(6)),
    "integers and fractions compared": lambda: (
        lambda x: (x >= 2.5) * 1 + (x == 2.5) * 2 + (x < -0.5) * 4 + (x > x * 0.6) * 8,
        torch.arange(-3, 6),
    ),
    "a choice among negative indices": lambda: (
        lambda x, y: x[torch.where(y < 0, -1, y)] + 2 * x[torch.where(y < 0, y + 1, y)],
        normal(6),
        torch.arange(-3, 6),
    ),
    "small logarithms and powers": lambda: (
        lambda x: torch.log1p(x) / x + torch.expm1(x) / x,
        torch.tensor([1e-20, -1e-8, 1e-3, -0.5, 0.99, 1.01]),
    ),
    "rounded quotients": lambda: (
        lambda x: x // 3 + 10 * torch.div(x, 3, rounding_mode="trunc") + 100 * (x * 0.75 // -2),
        torch.arange(-7, 8),
    ),
    "extremes and their places": lambda: (
        lambda x: x.amax((0, 2)) + x.amin() + sum(x[0].max(-1)) * sum(x[1].min(1, keepdim=True)).T,
        normal(2, 3, 5).round(),
    ),
    "an infinite fill": lambda: (
        lambda x: x.maximum(torch.full_like(x, -torch.inf)).minimum(torch.full((3,), torch.inf)),
        normal(2, 3, dtype=torch.float16),
    ),
    "a scaled sum": lambda: (lambda x, y: torch.sub(x, y, alpha=3), normal(5), normal(5).exp()),
    "branches": lambda: (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), normal(3)),
    "a pool's places": lambda: (
        lambda x: functional.max_pool2d(x, 2, return_indices=True)[1],
        normal(1, 2, 4, 4),
    ),
    "a view that only the example's strides allow": lambda: (lambda x: x.T.view(-1) * 2, normal(3, 5).T),
    "an example with gaps and one that repeats": lambda: (
        lambda x, y: (x + y).cumsum(0),
        normal(4, 10)[:, ::2],
        normal(5).expand(4, 5),
    ),
    "a write to a copy": lambda: (
        lambda x, y: x.clone().index_put_((y, y), x[0, 0]),
        normal(3, 3),
        torch.arange(2),
    ),
    "rows and columns added and copied": lambda: (
        lambda x, y: (
            x.index_add(0, y, x[:3], alpha=2).index_add(1, y, x[:, 1:]).index_copy(1, y[:2], x[:, :2])
        ),
        normal(5, 4),
        torch.tensor([3, 0, 3]),
    ),
    "indices apart, together, negative and broadcast": lambda: (
        lambda x, y: torch.ops.aten.index_put(
            torch.ops.aten.index_put(x, [y, None, y[:, None]], x[0, :, 0], True),
            [None, y, y - 2],
            x[:, 0, :2],
        ),
        normal(4, 3, 5),
        torch.tensor([2, -1]),
    ),
    "a scatter with more values than indices": lambda: (
        lambda x, y: x.scatter(1, y, x * 2),
        normal(3, 4),
        torch.tensor([[2, 0], [1, 3]]),
    ),
    "scatters that reduce": lambda: (
        lambda x, y: x.scatter_add(1, y, x).scatter_reduce(0, y, x * 2, "amax"),
        normal(3, 4),
        torch.tensor([[2, 2, 0], [1, 2, 1]]),
    ),
    "float16 convolutions": lambda: convolutional(torch.float16),
    "bfloat16 convolutions": lambda: convolutional(torch.bfloat16),
    "a bfloat16 transformer": lambda: transformer(torch.bfloat16),
}


@pytest.mark.every(6, rest=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_pytorch_does(name):
    torch.manual_seed(0)
    function, *inputs = PROGRAMS[name]()
    (got,) = checked(exported(function, *inputs)).unscheduled.run("main", [as_array(x) for x in inputs])
    expected = as_array(function(*inputs))
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    tolerance = {"bfloat16": 6e-2, "float16": 4e-3, "float32": 1e-6}.get(got.dtype.name, 0)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=tolerance)


SLICES = {
    "the last token": lambda x: x[:, -1:, :],
    "differences": lambda x: torch.diff(x.transpose(1, 2), dim=-1),
    "every other one": lambda x: x[:, 1:-1:2] / x.shape[1],
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SLICES)
def test_a_dynamic_length_is_tuned_for_the_examples_and_stays_right_at_others(name):
    reports, program = [], exported(SLICES[name], normal(1, 8, 16), dynamic=True)
    tuned = tunery.tune_module(program, "cpu", trials=1, report=reports.append)
    assert not reports[0].misses
    for length in (7, 8, 20):
        x = normal(1, length, 16)
        np.testing.assert_allclose(run(tuned, x.numpy())[0], SLICES[name](x), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "length", "condition"),
    [
        (lambda x: x[:, :4] * 2, 3, r"x.shape\[1\] >= 4"),
        (lambda x: x - 1 if x.shape[1] % 2 else x + 1, 7, r"Mod\(x.shape\[1\], 2\)"),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_a_size_that_the_export_has_ruled_out_raises(function, length, condition, saved, tmp_path):
    program = exported(function, normal(2, 6), dynamic=True)
    if saved:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    model = checked(program).unscheduled
    np.testing.assert_array_equal(model.run("main", [normal(2, 8).numpy()])[0], function(normal(2, 8)))
    with pytest.raises(RuntimeError, match=f"exported only for sizes with .*{condition}"):
        model.run("main", [normal(2, length).numpy()])


def test_a_fault_that_shows_only_on_the_example_inputs_is_caught(monkeypatch):
    def rounded(out, x):
        return pointwise(lambda element: call("exp", element) - 1, x)

    monkeypatch.setitem(CONVERTERS, "expm1", rounded)
    with pytest.raises(tunery.BadInput, match="first at the operator expm1"):
        checked(exported(torch.expm1, normal(8) * 1e-8))


def test_a_write_to_an_input_or_a_buffer_is_refused_by_name():
    def cached(cache, x):
        cache[2:3] = x
        return x * 2

    with pytest.raises(tunery.BadInput, match="writes to its input x in place, by slice_scatter"):
        tunery.tune_module(exported(cached, torch.zeros(4, 8), torch.ones(1, 8)), "cpu")
    with pytest.raises(tunery.BadInput, match=r"writes to its buffer running_mean .*batch_norm.*eval\(\)"):
        tunery.tune_module(torch.export.export(nn.BatchNorm1d(3), (normal(4, 3),)), "cpu")


@pytest.mark.every(3)
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: functional.dropout(x.exp(), training=True).sin(), "operator native_dropout.*random"),
        (lambda x: x.nonzero(), "can't import its operator nonzero"),
        (lambda x: torch.special.digamma(x), "can't import its operator digamma"),
    ],
)
def test_an_operator_that_cant_be_imported_is_named(function, cause):
    program, state = exported(function, normal(1, 2, 4, 4)), torch.get_rng_state()
    with pytest.raises(tunery.BadInput, match=cause):
        tunery.tune_module(program, "cpu")
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.thorough
def test_a_fault_in_a_converter_is_named_with_its_layer(monkeypatch):
    right = CONVERTERS["mm"]
    monkeypatch.setitem(CONVERTERS, "mm", lambda out, a, b: right(out, permuted(a, [1, 0]), b))
    layers = nn.Sequential(nn.Linear(4, 4), Calling(lambda x: x.T @ x), nn.Tanh())
    with pytest.raises(tunery.BadInput, match=r"operator mm \(mm, in function\.1\).* PyTorch gives"):
        tunery.tune_module(exported(layers, normal(4, 4)), "cpu", inputs={"x": normal(4, 4)})


@pytest.mark.thorough
def test_an_embedding_refuses_a_negative_index_as_pytorch_does():
    model = checked(exported(nn.Embedding(10, 4), torch.zeros(3, dtype=torch.long))).unscheduled
    for bad in (-1, 10, 2**32 + 1):
        with pytest.raises(IndexError, match=f"the index {bad},"):
            model.run("main", [np.array([1, bad, 2])])


@pytest.mark.every(2)
@pytest.mark.parametrize("function", [lambda x, i: x.scatter(1, i, x * 2), lambda x, i: x.gather(-1, i)])
def test_a_scatter_and_a_gather_refuse_a_negative_index_as_pytorch_does(function):
    x, places = normal(2, 6), torch.arange(6).repeat(2, 1)
    model = checked(exported(function, x, places)).unscheduled
    with pytest.raises(IndexError, match="the index -1,"):
        model.run("main", [x.numpy(), places.numpy() - 1])


def test_a_module_is_told_to_export_itself():
    with pytest.raises(tunery.BadInput, match=r"torch\.export\.export"):
        tunery.tune_module(nn.Linear(2, 2), "cpu")

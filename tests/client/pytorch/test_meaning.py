"""A compiled function does what eager PyTorch does, to its inputs too."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from tests.support.pytorch import copies_of
from tunery.pytorch import FallbackWarning
from tunery_models.pytorch.operators import table

pytestmark = pytest.mark.usefixtures("no_jobs")


def assert_as_eager(ours, function, *arguments, calls=2):
    """The first call is the check, and the second is like any later one."""
    mine, theirs = copies_of(arguments), copies_of(arguments)
    for _ in range(calls):
        assert_close((ours(*mine), mine), (function(*theirs), theirs), equal_nan=True)


def left_in(reports):
    return [operator.split()[0] for report in reports for operator in report.in_pytorch]


def cached(cache, x):
    cache[2:3] += x
    return x * 2


def swapped(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def segments(ids):
    numbers = (ids != 1).cumsum(-1)
    return numbers[:, None, :] == numbers[:, :, None]


def through_a_view(x, y):
    x.t()[1].mul_(y)
    return x[0], x


PROGRAMS = {
    "a write to an input": lambda: (cached, torch.zeros(4, 8), torch.ones(1, 8)),
    "two inputs swapped": lambda: (swapped, torch.randn(5), torch.randn(5)),
    "a write through a view": lambda: (through_a_view, torch.randn(3, 4), torch.randn(3)),
    "a write to an input with gaps": lambda: (cached, torch.randn(4, 16)[:, ::2], torch.ones(1, 8)),
    "a sum of bytes": lambda: (lambda x: x.cumsum(-1), torch.ones(1, 300, dtype=torch.uint8)),
    "a sum of bools": lambda: (segments, torch.arange(8)[None] % 3),
    "an empty cache": lambda: (lambda x: torch.cat([torch.tensor([]), x], -2), torch.randn(1, 3, 4, 8)),
    "bfloat16 weights": lambda: (nn.Linear(8, 8).bfloat16(), torch.ones(2, 8).bfloat16()),
    "a strange address": lambda: (lambda x: x.exp().sum(1), torch.randn(65)[1:].view(4, 16)),
    "a transposed and an expanded input": lambda: (
        torch.mul,
        torch.randn(4, 3).t(),
        torch.randn(4).expand(3, 4),
    ),
    "an empty batch": lambda: (nn.Linear(4, 3), torch.randn(0, 4)),
}


@pytest.mark.every(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_wholly_in_kernels_and_does_what_eager_does(name, compiled, reports):
    function, *inputs = PROGRAMS[name]()
    assert_as_eager(compiled(function), function, *inputs)
    assert reports and not left_in(reports)


@pytest.mark.every(2)
@pytest.mark.parametrize("function", [lambda x: torch.diff(x, dim=-1), lambda x: x[:, -1:] * x.shape[1]])
def test_a_dynamic_length_compiles_once(function, compiled, reports):
    ours = compiled(function, dynamic=True)
    for length in (8, 3, 50):
        assert_as_eager(ours, function, torch.randn(1, length))
    assert len(reports) == 1 and not left_in(reports)


def test_a_batch_norm_in_training_moves_its_statistics_once_for_each_call(compiled, reports):
    ours, x = nn.BatchNorm1d(3), torch.randn(6, 3)
    theirs, function = copy.deepcopy(ours), compiled(ours)
    for _ in range(2):
        assert_close((function(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
    assert ours.num_batches_tracked == 2 and not left_in(reports)


def test_inputs_that_overlap_in_a_later_call(compiled):
    def shifted(x, y):
        x.add_(1)
        return x * y

    ours, mine = compiled(shifted), torch.arange(8.0)
    ours(torch.randn(6), torch.randn(6))
    theirs = mine.clone()
    assert_close((ours(mine[:6], mine[2:]), mine), (shifted(theirs[:6], theirs[2:]), theirs))


def test_inputs_that_overlap_in_the_first_call_and_otherwise_later(compiled):
    def shifted(x, y):
        x.add_(1)
        return x * y

    ours, mine, theirs = compiled(shifted), torch.arange(8.0), torch.arange(8.0)
    with pytest.warns(FallbackWarning, match="overlaps another"):
        assert_close(ours(mine[:4], mine[2:6]), shifted(theirs[:4], theirs[2:6]))
    assert_close((ours(mine[:4], mine[1:5]), mine), (shifted(theirs[:4], theirs[1:5]), theirs))
    assert_as_eager(ours, shifted, torch.randn(4), torch.randn(4))


@pytest.mark.parametrize("rows", [0, 1])
def test_a_result_too_short_for_its_stride_to_matter_comes_from_kernels(rows, compiled, monkeypatch):
    def function(x):
        return x * 2, (x * 2)[:rows, 0]

    monkeypatch.delattr("tunery.pytorch.checked.Checked._in_pytorch")
    assert_as_eager(compiled(function), function, torch.randn(2, 4))


class Tagged(torch.Tensor):
    pass


def test_a_subclass_of_tensor(compiled, reports):
    ours, x = compiled(lambda x: x * 2 + 1), torch.randn(4).as_subclass(Tagged)
    for result in ours(x), ours(x):
        assert type(result) is Tagged and torch.allclose(result, x * 2 + 1)
    assert reports and not left_in(reports)


def test_options_that_are_changed_and_passed_again(reports):
    options, later = {"report": reports.append}, []
    torch.compile(lambda x: x.sinh() + 3, backend="tunery", options=options)(torch.ones(3))
    options["report"] = later.append
    torch.compile(lambda x: x.sinh() + 4, backend="tunery", options=options)(torch.ones(3))
    assert len(reports) == len(later) == 1


def test_autograd_is_told_of_a_write_in_place(compiled):
    ours, cache = compiled(lambda cache, at, x: cache.index_copy_(0, at, x).sum()), torch.zeros(4, 2)
    for _ in range(2):
        before = cache._version
        ours(cache, torch.tensor([1]), torch.ones(1, 2))
        assert cache._version > before


def test_results_are_each_calls_own(compiled):
    ours, x = compiled(lambda x: (x + 1, x + 1, torch.zeros(3))), torch.zeros(3)
    results = [result for _ in range(3) for result in ours(x)]
    assert len({result.data_ptr() for result in results}) == 9
    assert results[0].resize_(100).shape == (100,)


@pytest.mark.thorough
def test_autocast_and_inference_mode(compiled):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(3, 8)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_as_eager(compiled(model), model, x)


def test_an_index_out_of_range_raises_in_any_call(compiled):
    ours = compiled(nn.Embedding(10, 4))
    for ids, fails in ([1, 10], True), ([1, 2], False), ([1, 10], True), ([-1, 2], True):
        if fails:
            with pytest.raises(IndexError):
                ours(torch.tensor(ids))
        else:
            assert ours(torch.tensor(ids)).shape == (2, 4)


CALLS = []


@torch.library.custom_op("tunery_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    """Its strides are not the ones that it declares."""
    CALLS.append(1)
    return (x + 1).t().contiguous().t()


counted.register_fake(torch.empty_like)


def test_what_tunery_lacks_stays_in_pytorch_is_named_and_runs_once(compiled, reports):
    def function(x):
        return torch.special.digamma(counted(x.exp()) * 2).sum(0) + x

    ours, x = compiled(function), torch.rand(3, 5)
    want, CALLS[:] = function(x), []
    assert_close([ours(x), ours(x)], [want, want])
    assert len(CALLS) == 2 and left_in(reports) == ["counted", "digamma"]


@pytest.mark.thorough
def test_random_numbers_are_drawn_once_and_in_order(compiled, reports):
    def function(x):
        return (x + torch.rand(4)).sin() * torch.randn(4)

    drawn = []
    for own in (compiled(function), function):
        torch.manual_seed(1)
        drawn.append([own(torch.ones(4)), own(torch.ones(4)), torch.rand(1)])
    assert_close(*drawn)
    assert left_in(reports) == ["rand", "randn"]


@pytest.mark.thorough
def test_sizes_that_data_decides_and_dynamic_ones_beside_them(compiled, reports):
    def function(cache, x):
        cache += 1
        joined = torch.cat([x, x[:1]]).exp()
        return torch.special.digamma(joined).mean(0), (joined[joined > 1] * 2).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function, dynamic=True)
        for rows in (5, 9):
            assert_as_eager(ours, function, torch.zeros(2), torch.randn(rows, 3))
    assert len(reports) == 1 and "index" in left_in(reports) and "exp" not in left_in(reports)


def test_a_mismatch_is_named_and_the_graph_runs_in_pytorch(compiled, monkeypatch):
    def function(cache, x):
        cache += 1
        return functional.softmax((x @ x).tanh(), -1) @ x.sin()

    monkeypatch.setitem(table.CONVERTERS, "sin", table.CONVERTERS["cos"])
    ours, cache, x = compiled(function), torch.zeros(2), torch.randn(4, 4)
    with pytest.warns(FallbackWarning, match=r"doesn't match eager PyTorch, first at sin \(sin\)"):
        first = ours(cache, x)
    assert_close([first, ours(cache, x), cache], [function(torch.zeros(2), x)] * 2 + [torch.full((2,), 2.0)])


def test_graphs_that_need_gradients_run_in_pytorch_with_one_notice(compiled, reports):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.exp().sum()

    x = torch.randn(4, requires_grad=True)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="needs gradients") as notices:
        compiled(function)(x).backward()
    assert_close(x.grad, x.sin().exp() * x.cos())
    assert len(notices) == 1 and not reports


@pytest.mark.thorough
def test_a_view_of_an_input_whose_gaps_are_dynamic(compiled, reports):
    def function(x):
        return x[1:], x.sin()

    ours = compiled(function, dynamic=True)
    for rows, pitch in (4, 9), (6, 13):
        assert_as_eager(ours, function, torch.randn(rows, pitch)[:, :5])
    assert len(reports) == 1 and not left_in(reports)

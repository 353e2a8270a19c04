"""What follows from weights is worked out once, and again whenever they change."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tunery.pytorch.weights import Derived, Folded, can_watch


def scaled_by_numpy(weight):
    weight.detach().numpy()[0] += 1


def replaced_data(weight):
    weight.data = weight.data * 3


CHANGES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data.add_(1),
    "through a view of data": lambda weight: weight.data[0].sub_(7),
    "other data": replaced_data,
    "through NumPy": scaled_by_numpy,
    "as an out": lambda weight: torch.neg(weight.data, out=weight.data),
}


def doubling():
    made = []
    return Folded(
        [Derived([at], lambda weights, at=at: made.append(at) or weights[at] * 2) for at in (0, 1)]
    ), made


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_renews_just_what_follows_from_it(name):
    (folded, made), weights = doubling(), [nn.Parameter(torch.randn(3, 2)) for _ in range(2)]
    for _ in range(3):
        folded(*weights)
    assert made == [0, 1]
    for _ in range(2):
        CHANGES[name](weights[1])
        assert_close(folded(*weights), [weight * 2 for weight in weights])
    assert made == [0, 1, 1, 1]


def test_a_change_is_not_hidden_by_another_graph_that_has_seen_it():
    (first, _), (second, _), weights = doubling(), doubling(), [torch.randn(3), torch.randn(3)]
    first(*weights)
    weights[0].data.add_(1)
    second(*weights)
    assert_close(first(*weights)[0], weights[0] * 2)


def test_memory_that_numpy_has_too_is_never_trusted():
    (folded, made), weights = doubling(), [torch.randn(3), torch.randn(3)]
    array = weights[0].numpy()
    assert [can_watch(weight) for weight in weights] == [False, True]
    folded(*weights)
    folded(*weights)
    array[1] = 5
    assert folded(*weights)[0][1] == 10 and made == [0, 1, 0]


def test_layers_that_share_a_graph_keep_their_own_until_they_go():
    (folded, made), layers = doubling(), [[torch.randn(3), torch.randn(3)] for _ in range(2)]
    for weights in layers * 3:
        assert_close(folded(*weights)[1], weights[1] * 2)
    kept = weakref.ref(folded(*weights)[0])
    del layers, weights
    gc.collect()
    assert len(made) == 4 and kept() is None


@pytest.mark.thorough
def test_packed_and_folded_weights_follow_every_change(compiled, reports):
    model = nn.Sequential(nn.Linear(640, 512), nn.BatchNorm1d(512)).eval()
    ours, x = compiled(model, trials=4), torch.randn(12, 640)
    assert_close(ours(x), model(x))
    assert reports[0].kernels[0].result.packing
    for change in CHANGES.values():
        for weight in (model[0].weight, model[1].running_mean):
            change(weight)
            assert_close(ours(x), model(x), rtol=1e-4, atol=1e-2)
    model.load_state_dict(nn.Sequential(nn.Linear(640, 512), nn.BatchNorm1d(512)).state_dict(), assign=True)
    assert_close(ours(x), model(x))
    assert len(reports) == 1

"""Which operators share a kernel, and which kernels share a script."""

import pytest
import torch
from torch.nn import functional

from tests.support.pytorch import Lowered, assert_as_eager

torch.manual_seed(0)
X, UP, GATE, BIAS = torch.randn(2, 5, 16), torch.randn(16, 16) / 4, torch.randn(16, 16) / 4, torch.randn(16)


def program_of(function, *arguments, **options):
    assert_as_eager(lowered := Lowered(function, **options), *arguments, rtol=1e-5, atol=1e-5)
    return lowered.program


def _attention(x):
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return ((heads @ heads.mT / 3).softmax(-1) @ heads).transpose(1, 2).flatten(2)


ONE_KERNEL = {
    "an epilogue": (lambda x, w, b: functional.gelu(functional.linear(x, w, b)) + x, X, UP, BIAS),
    "a gated product": (lambda x, up, gate: functional.silu(x @ gate) * (x @ up), X, UP, GATE),
    "a norm": (lambda x, w: functional.layer_norm(x * 2, [16], w, w).relu(), X, BIAS),
    "an attention": (_attention, X),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    assert len(program_of(*ONE_KERNEL[name]).steps) == 1


def test_repeated_layers_are_one_script():
    steps = program_of(lambda x, a, b: (((x @ a).relu() @ b).relu() @ a).relu(), X, UP, GATE).steps
    assert (len(steps), len({step.script for step in steps})) == (3, 1)


def test_what_follows_from_weights_needs_no_kernel():
    program = program_of(lambda x, a, b: x @ (a @ b).tanh(), X, UP, GATE, weights=(1, 2))
    assert [len(step.tensors) for step in program.steps] == [3]


def test_a_cache_is_updated_where_it_lies():
    def step(cache, at, new):
        return cache.index_copy_(1, at, new).sum(1)

    program = program_of(step, X, torch.tensor([3]), torch.randn(2, 1, 16))
    assert len(program.steps) == 2
    assert program.memories[program.writes[0]].source.number == 0


def test_a_cache_whose_old_value_is_needed_is_copied():
    def step(cache, at, new):
        old = cache * 1
        return cache.index_copy_(1, at, new) - old

    program = program_of(step, X, torch.tensor([3]), torch.randn(2, 1, 16))
    assert program.memories[program.writes[0]].source is None

"""A decoder's kernels in bfloat16 get their own rules for a GPU, and are checked in the emulator."""

import pytest
import torch
from torch import nn
from torch.nn import functional

# Products that are any smaller take no longer than a launch, by any rule.
WIDTH, HEAD, TOKENS = 256, 64, 64


class Decoder(nn.Module):
    """Four heads of queries share one of keys, which are their own values."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.queries, self.gate, self.up = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x, cache, places):
        x = self.norm(x)
        q = self.queries(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        first, second = x[:, None, :, :HEAD].chunk(2, -1)
        cache.index_copy_(2, places, torch.cat([-second, first], -1) * places[:, None].sin().to(x.dtype))
        seen = torch.arange(cache.shape[2]) <= places[:, None]
        mixed = functional.scaled_dot_product_attention(q, cache, cache, seen, enable_gqa=True)
        mixed = mixed.transpose(1, 2).flatten(2)
        return functional.silu(self.gate(mixed)) * self.up(mixed)


@pytest.mark.thorough
@pytest.mark.parametrize(("tokens", "products"), [(TOKENS, "mma"), (1, "cuda_reduction")])
def test_every_kernel_is_verified_by_its_rule(tokens, products):
    reports = []
    options = {"target": "h100", "emulate": True, "trials": 1, "report": reports.append}
    torch.compiler.reset()
    model = torch.compile(Decoder().bfloat16(), backend="tunery", options=options)
    with torch.no_grad():
        x, cache = torch.ones(1, tokens, WIDTH), torch.zeros(1, 1, TOKENS + 3, HEAD)
        model(x.bfloat16(), cache.bfloat16(), torch.arange(tokens))
    (report,) = reports
    assert not report.in_pytorch and not report.misses
    assert {kernel.result.verified_on for kernel in report.kernels} == {"emulator"}

    def rules(word):
        return [kernel.result.rule for kernel in report.kernels if word in kernel.name]

    assert rules("attention") in (["cuda_attention_mma"], ["cuda_attention_wgmma"])
    assert rules("index_copy") == ["cuda_update"]
    assert [rule.endswith(products) for rule in rules("mm")] == [True, True]

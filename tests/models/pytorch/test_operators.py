"""Each operator gives what eager PyTorch gives, in kernels alone."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.pytorch import Lowered, assert_as_eager
from tunery_models.pytorch.loops.values import Unsupported

_RANDOM = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=_RANDOM)


def places(stop, *shape):
    return torch.randint(stop, shape, generator=_RANDOM)


X, Y, ROW, IMAGES, VOLUME = floats(4, 6), floats(4, 6), floats(6), floats(2, 4, 7, 6), floats(1, 2, 5, 4, 6)
LAST = IMAGES.contiguous(memory_format=torch.channels_last)
ODD = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 3e38])
WHOLE = torch.tensor([0, 1, -1, 127, -128, 2**31 - 1, -(2**31), 77])
LABELS, STARTS = torch.tensor([5, 0, 2, 2]), torch.tensor([0, 3, 3, 7])


def _training_norm(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True, momentum=0.3)


def _on_the_diagonal(x):
    x = x * 2
    x.diagonal(1).add_(5)
    return x.fill_diagonal_(7)


def _masked_rows(x, row):
    x = x.clone()
    x[x[:, 0] > 0] = row
    return x


def _packed(attend):
    """A fast path of `torch.nn`, with its weights as arguments."""
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    weights = [floats(*x.shape) / 3 for x in layer.parameters()]
    return attend, floats(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]), *weights


def _heads(x, hidden, *weights):
    return torch._native_multi_head_attention(x, x, x, 8, 2, *weights[:4], hidden, True, True, 1)


def _encoder(x, hidden, *weights):
    options, norms, fed = (True, True, 1e-5), weights[8:], weights[4:8]
    return torch._transformer_encoder_layer_fwd(x, 8, 2, *weights[:4], *options, *norms, *fed, hidden, 1)


# A function and its arguments.
CASES = {
    "times zero": (lambda x: x * 0, ODD),
    "over zero": (lambda x: (x / 0, x / torch.full_like(x, -0.0)), ODD),
    "terms that cancel": (lambda x: (x - x, x + 1e8 - 1e8, x + (x.round() - x)), ODD),
    "extremes of nan": (lambda x: (x.relu(), x.clamp(-1, 1), x.fmax(x.flip(0)), x.max(0)[:]), ODD),
    "signs": (lambda x: (x[1:].signbit(), x.sign(), 1 / -x), ODD),
    "rounding": (lambda x: (x.round(decimals=1), x // 0.3, x % -0.7, x.fmod(0.7)), X),
    "an operand that is dropped": (lambda x: (x.sum(0) ** 0, torch.addmm(x.sum(), x, x.T, beta=0)), X),
    "a hash": (lambda x: ((x * 6364136223846793005 + 1) % 1009, (x.int() * 65599).long() // 7), WHOLE),
    "narrow integers": (lambda x: ((x.byte() + 200).float(), x.char() * 3, x.char() // -3), WHOLE),
    "shifts": (lambda x: (x << 33, x >> 70, 2 ** (x % 9)), WHOLE),
    "promotion": (lambda n, x: (n * 0.5, n / 3, n + x[0].double(), x.half() * x[0], n > 0.5), WHOLE, ROW[:1]),
    "bfloat16": (lambda x: (F.gelu(x), x.softmax(1), x @ x.T, x.sum(0)), X.bfloat16()),
    "float16": (lambda x: (F.silu(x), x.var(1), x * 1e5), X.half()),
    "empty": (lambda x: (x.sum(0), x.mean(0), x.T @ x, x + 1), X[:0]),
    "no axes": (lambda x: (x.sum(), x.softmax(0), x.cumsum(0), x.argmax(), x.flip(0)), X[0, 0]),
    "norms": (lambda x: (F.instance_norm(x), F.group_norm(x, 2), F.rms_norm(x, [6])), LAST),
    "local response": (lambda x: F.local_response_norm(x, 3), IMAGES),
    "training batch norm": (_training_norm, IMAGES, floats(4), floats(4).abs()),
    "cross entropy": (lambda x, y, w: F.cross_entropy(x, y, w.abs(), ignore_index=0), X, LABELS, ROW),
    "losses": (lambda x, y: (F.huber_loss(x, y), F.kl_div(x, y.softmax(1), reduction="sum")), X, Y),
    "grouped convolution": (
        lambda x, w: F.conv2d(x, w, None, (2, 1), 2, (1, 2), 2),
        LAST,
        floats(6, 2, 3, 2),
    ),
    "transposed convolution": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 3), (3, 1), (1, 2), 2, (2, 1)),
        IMAGES,
        floats(4, 3, 3, 2),
        ROW,
    ),
    "3-D transposed": (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1), VOLUME, floats(2, 3, 3, 2, 3)),
    "max pool": (lambda x: F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True), LAST),
    "average pool": (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), VOLUME),
    "adaptive pools": (
        lambda x: (F.adaptive_avg_pool2d(x, 4), F.adaptive_max_pool2d(x, (3, 4), True)),
        IMAGES,
    ),
    "bilinear resize": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES),
    "nearest resize": (lambda x: (F.interpolate(x, (9, 4)), F.interpolate(x, scale_factor=2)), IMAGES),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "fold": (lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), (7, 6), 3, 1, 1, 2), IMAGES),
    "edges": (lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate")], IMAGES),
    "moves": (lambda x: (x.roll(2, 1), x.triu(1), x[0].diag(), x.repeat_interleave(2, 0)), X),
    "diagonals": (_on_the_diagonal, X),
    "strides": (lambda x: (x.as_strided((3, 2), (2, 5)) + 1, (x.T * 2).as_strided((2, 2), (1, 7), 3) + 1), X),
    "einsum": (lambda x, y: torch.einsum("bchw,cw->hb", x, y), IMAGES, X),
    "bilinear layer": (F.bilinear, X, Y, floats(3, 6, 6)),
    "summed products": (lambda x, y: torch.addbmm(y[0, 0], x[0], x[1].mT, alpha=2), IMAGES, X),
    "distances": (lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, 1)), X, Y),
    "scans": (lambda x: (x.cumsum(0), x.cumprod(1), x.topk(2)[:], x.sort(0)[:]), X),
    "running extremes": (lambda x: (x.cummax(0)[:], x.flip(0).cummin(0)[:], x[1:].cummax(0)[:]), ODD),
    "scatters": (
        lambda x, at, y: [x.scatter_reduce(1, at, y, how, include_self=False) for how in ("amax", "mean")],
        X,
        places(6, 4, 5),
        Y,
    ),
    "index reduce": (lambda x, at: x.index_reduce(0, at, x, "prod"), X, places(4, 4)),
    "masked scatter": (lambda x, y: x.masked_scatter(x[0] > 0, y), X, Y),
    "masked rows": (_masked_rows, X, ROW),
    "bags": (
        lambda at, x, starts: [
            F.embedding_bag(at, x, starts, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")
        ],
        places(4, 9),
        X,
        STARTS,
    ),
    "index fill": (lambda x, at: x.T.index_fill(0, at - 3, 2), X, LABELS),
    "repeats": (lambda x, times: x.repeat_interleave(times, 0, output_size=9), X, LABELS),
    "searches": (lambda x, y: (torch.isin(x, y), torch.searchsorted(y, x, right=True)), WHOLE, STARTS),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True), IMAGES),
    "fast attention": _packed(_heads),
    "fast encoder": _packed(_encoder),
}


@pytest.mark.every(5, rest=3)
@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_pytorch_gives(name):
    function, *arguments = CASES[name]
    is_single = arguments[0].dtype == torch.float32
    assert_as_eager(Lowered(function), *arguments, **({"rtol": 1e-5, "atol": 1e-5} if is_single else {}))


DYNAMIC = {
    "a float of sizes": lambda x: x * x.shape[-1] ** -0.5 + x.shape[2] / x.shape[3],
    "a resize": lambda x: F.interpolate(x, (5, 9), mode="bilinear"),
    "an adaptive pool": lambda x: F.adaptive_max_pool2d(x, (3, 4), True),
    "a training norm": lambda x: F.batch_norm(x, x[0, :, 0, 0] * 1, x[0, :, 0, 1].abs(), training=True),
    "a dynamic margin": lambda x: F.pad(x, (x.shape[2] // 2, 1)),
    "the last rows": lambda x: (x[:, :, -3:] + 1, x.select(2, x.shape[2] - 2) + 1),
}


@pytest.mark.every(3)
@pytest.mark.parametrize("name", DYNAMIC)
def test_one_program_serves_other_sizes(name):
    lowered = Lowered(DYNAMIC[name], dynamic=True)
    assert_as_eager(lowered, IMAGES, rtol=1e-5, atol=1e-5)
    larger = floats(3, 5, 11, 13)
    assert lowered.admits(larger)
    assert_as_eager(lowered, larger, rtol=1e-5, atol=1e-5)


def test_a_size_that_a_decomposition_fixes_is_fixed_throughout():
    assert_as_eager(Lowered(torch.bucketize, dynamic=True), floats(3, 3), torch.tensor([-0.5, 0.0, 0.5]))


@pytest.mark.parametrize("scheduled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_long_sum_loses_no_digits(scheduled):
    x = torch.rand(10**7, generator=torch.Generator().manual_seed(0)) + 1
    torch.testing.assert_close(
        Lowered(torch.mean, scheduled=scheduled)(x), x.double().mean().float(), rtol=2e-7, atol=0
    )


PICKS = {
    "embedding": (lambda x, at: F.embedding(at, x), -1),
    "an inner axis": (lambda x, at: (x + 1).view(2, 2, 6)[:, at], 2),
    "from the end": (lambda x, at: x[at], -5),
    "an axis of one": (lambda x, at: x[:1].index_select(0, at), 1),
    "a scatter": (lambda x, at: x.index_add(1, at, x[:, :2]), 6),
}


@pytest.mark.every(2)
@pytest.mark.parametrize("name", PICKS)
def test_an_index_out_of_range_raises(name):
    function, outside = PICKS[name]
    assert_as_eager(lowered := Lowered(function), X, torch.tensor([0, 0]))
    with pytest.raises(IndexError):
        lowered(X, torch.tensor([0, outside]))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.lgamma, "no formula for lgamma"),
        (torch.rand_like, "random"),
        (lambda x: x.as_strided((2,), (1,), 1) + 1, "where an input lies"),
    ],
)
def test_a_refusal_says_why(function, reason):
    with pytest.raises(Unsupported, match=reason):
        Lowered(function)(X)
